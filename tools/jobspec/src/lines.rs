//! Turns lines of JSON into jobs, for `submit --from`.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use banyan_api::message::MAX_CALL_BYTES;
use banyan_base::cbor;
use banyan_sched::{Environment, Inherited, Process, Submission, value_of};
use bstr::{BString, ByteSlice};
use serde_json::{Map, Value};

use crate::layers::scalar_text;
use crate::{Frontend, Layer, OptionParser, SubmitArgs, SubmitMode};

/// A longer line would not fit in a call.
const MAX_LINE_BYTES: usize = MAX_CALL_BYTES;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The options that apply to the whole input, and that a line may not set.
const STREAM_OPTIONS: [&str; 2] = ["from", "json"];

/// A line that is not blank.
pub struct Line {
    /// The line's number in the input, from 1.
    pub number: u64,
    /// The line's job, or why the line is refused.
    pub job: Result<ParsedJob, String>,
}

/// The job of one line, ready to be sent.
pub struct ParsedJob {
    /// The job, without the part that is in `inherited`.
    pub submission: Submission<()>,
    /// Whether to queue the job, also wait for it, or only test it.
    pub mode: SubmitMode,
    /// What the job inherits from the submitter, such as the environment. Consecutive lines with equal values
    /// share one `Arc`.
    pub inherited: Arc<Inherited>,
    /// The encoded size of `submission`.
    pub encoded_bytes: usize,
}

/// An iterator over the lines of `--from`, which parses each into a job.
pub struct Reader {
    /// `None` after an error that makes all later lines unreliable.
    input: Option<BufReader<Box<dyn Read + Send>>>,
    parser: OptionParser<SubmitArgs>,
    defaults: Layer,
    frontend: Frontend,
    check_program: fn(&Process) -> Result<(), String>,
    line_number: u64,
    /// Whether a line that is not blank has been read.
    has_begun: bool,
    inherited: Arc<Inherited>,
    /// The program, the directory and the job's own PATH that `check_program` last accepted.
    checked_program: [Option<BString>; 3],
}

impl Reader {
    /// `defaults` are the options that each line can override. `check_program` may refuse a job, and is called
    /// whenever the program, the directory or PATH differs from those that it last accepted.
    pub fn new(
        input: Box<dyn Read + Send>,
        parser: OptionParser<SubmitArgs>,
        mut defaults: Layer,
        frontend: Frontend,
        check_program: fn(&Process) -> Result<(), String>,
    ) -> Self {
        STREAM_OPTIONS.iter().for_each(|id| defaults.remove(id));
        Self {
            input: Some(BufReader::new(input)),
            parser,
            defaults,
            frontend,
            check_program,
            line_number: 0,
            has_begun: false,
            inherited: Arc::default(),
            checked_program: Default::default(),
        }
    }

    /// Reads the next line. One that is too long is cut to `MAX_LINE_BYTES + 1`, bytes, so that the caller
    /// can detect it.
    fn read_line(&mut self) -> std::io::Result<Option<Vec<u8>>> {
        let Some(input) = &mut self.input else {
            return Ok(None);
        };
        let mut line = Vec::new();
        let limit = MAX_LINE_BYTES as u64 + 1;
        input.take(limit).read_until(b'\n', &mut line)?;
        if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") && !line.contains(&0) {
            input.skip_until(b'\n')?;
        }
        Ok(Some(line).filter(|line| !line.is_empty()))
    }

    fn give_up(&mut self, cause: &str) -> String {
        self.input = None;
        format!("{cause}; nothing more is read")
    }

    fn job(&mut self, text: &[u8]) -> Result<ParsedJob, String> {
        let mut object: Map<String, Value> = match serde_json::from_slice(text) {
            Ok(Value::Object(object)) => object,
            Ok(_) => {
                return Err(r#"this is not a JSON object such as {"command": ["true"]}"#.into());
            }
            Err(error) => {
                let message = error.to_string().replace("line 1 column", "column");
                return Err(format!("this is not valid JSON: {message}"));
            }
        };
        if let Some(key) = STREAM_OPTIONS.iter().find(|&&key| object.contains_key(key)) {
            return Err(format!(
                "{key:?} is an option of the stream, and not of a job"
            ));
        }
        let variables = variables(object.remove("env").unwrap_or_default())
            .map_err(|message| format!("bad value for \"env\": {message}"))?;
        let layer = self.parser.layer_from_json(&object, &["env"])?;
        let is_set = |id| layer.has(id) || self.defaults.has(id);
        if !is_set("command") && !is_set("wrap") {
            return Err(r#"the job has neither "command" nor "wrap""#.into());
        }
        let args = self.parser.parse(&self.defaults, &layer)?;
        let (submission, mode) = args.single.into_submission(self.frontend)?;
        let (mut submission, mut inherited) = submission.replace_inherited(());
        let job_variables = &mut submission.spec.process.variables;
        if object.contains_key("chdir") {
            // Move PWD from the inherited environment to the job's own variables. Jobs in different
            // directories then inherit the same environment, and can share a call and one stored copy of that
            // environment.
            let environment = &mut inherited.environment;
            job_variables.splice(..0, environment.extract_if(.., |(name, _)| name == "PWD"));
        }
        job_variables.extend(variables);
        let process = &submission.spec.process;
        let program = [
            process.command.first().cloned(),
            Some(process.directory.clone()),
            value_of(&process.variables, "PATH").cloned(),
        ];
        if program != self.checked_program {
            (self.check_program)(process)?;
            self.checked_program = program;
        }
        if *self.inherited != inherited {
            self.inherited = Arc::new(inherited);
        }
        Ok(ParsedJob {
            encoded_bytes: cbor::encoded_size(&submission),
            submission,
            mode,
            inherited: self.inherited.clone(),
        })
    }
}

impl Iterator for Reader {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        let job = loop {
            self.line_number += 1;
            let line = match self.read_line() {
                Ok(line) => line?,
                Err(error) => break Err(self.give_up(&format!("cannot read it: {error}"))),
            };
            // Any line may start with a byte-order mark, because the input may be several files joined with
            // `cat`.
            let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
            let text = text.trim_ascii();
            if text.is_empty() && line.len() <= MAX_LINE_BYTES {
                continue;
            }
            let is_first = !std::mem::replace(&mut self.has_begun, true);
            break match detect_wrong_format(text, is_first) {
                Some(cause) => Err(self.give_up(cause)),
                None if line.len() > MAX_LINE_BYTES => {
                    Err(format!("a line has at most {MAX_LINE_BYTES} bytes"))
                }
                None => self.job(text),
            };
        };
        let number = self.line_number;
        Some(Line { number, job })
    }
}

/// Detects a file that is not JSON Lines, and says what it is. Reading on would refuse every line or,
/// worse, queue only some of the jobs.
fn detect_wrong_format(line: &[u8], is_first: bool) -> Option<&'static str> {
    match line {
        _ if line.contains(&0) => Some("this is UTF-16 or binary data; save it as UTF-8"),
        [b'[', ..] if is_first => {
            Some("this is a JSON array; write one object a line, as `jq -c '.[]'` does")
        }
        _ if line.contains_str("}\r{") => {
            Some("its lines end in CR alone; save it with LF or CRLF")
        }
        b"{" => Some("this object spans several lines; write one object a line, as `jq -c` does"),
        _ => None,
    }
}

fn variables(env: Value) -> Result<Environment, String> {
    let variable = |(name, value): (String, Value)| {
        if name.is_empty() || name.contains('=') {
            return Err(format!("{name:?} is not a variable's name"));
        }
        let value = match value {
            Value::Number(number) => number.to_string(),
            other => scalar_text(&other).map_err(|message| format!("{name:?}: {message}"))?,
        };
        Ok((name.into(), value.into()))
    };
    match env {
        Value::Null => Ok(Vec::new()),
        Value::Object(variables) => variables.into_iter().map(variable).collect(),
        _ => Err(r#"it must be an object such as {"SEED": "7"}"#.into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::FRONTEND;

    const GOOD: &str = r#"{"command": ["true"]}"#;

    /// Returns each line's number, followed by its job's name or its error.
    fn read(input: impl Into<Vec<u8>>) -> Vec<String> {
        let input = Box::new(std::io::Cursor::new(input.into()));
        let lines = Reader::new(
            input,
            OptionParser::default(),
            Layer::default(),
            FRONTEND,
            |_| Ok(()),
        );
        let outcome = |job: Result<ParsedJob, _>| {
            job.map_or_else(|message| message, |job| job.submission.spec.name)
        };
        (lines.map(|line| format!("{} {}", line.number, outcome(line.job)))).collect()
    }

    #[test]
    fn files_are_read_as_people_save_them() {
        let text = format!("\u{feff}{GOOD}\r\n\r\n \t\n\u{feff} {GOOD} \n{GOOD}");
        assert_eq!(read(text), ["1 true", "4 true", "5 true"]);
    }

    #[test]
    fn a_bad_line_spoils_no_other() {
        for (line, expected) in [
            ("sleep 1", "not valid JSON: expected value at column 1"),
            ("[1]", "not a JSON object"),
            ("{}", "neither \"command\" nor"),
            (r#"{"command": "sleep 1"}"#, "\"wrap\" takes a line"),
            (
                r#"{"wrap": "a", "ntask": 1}"#,
                "the nearest known key is \"ntasks\"",
            ),
            (r#"{"wrap": "a", "nodes": 0}"#, "--nodes"),
            (r#"{"wrap": "a", "nodes": true}"#, "a string or a number"),
            (r#"{"wrap": "a", "hold": "maybe"}"#, "not one of true"),
            (r#"{"wrap": "a", "from": "x"}"#, "of the stream"),
            (
                r#"{"wrap": "a", "env": {"A=": 1}}"#,
                "not a variable's name",
            ),
            (&"x".repeat(2 * MAX_LINE_BYTES), "at most 786432 bytes"),
        ] {
            let lines = read(format!("{GOOD}\n{line}\n{GOOD}\n"));
            assert!(
                lines[1].starts_with("2 ") && lines[1].contains(expected),
                "{lines:?}"
            );
            assert_eq!(lines[2..], ["3 true"]);
        }
    }

    #[test]
    fn a_file_of_another_kind_is_named_once_and_queues_nothing() {
        let utf16 = format!("\u{feff}{GOOD}\n{GOOD}\n");
        let utf16 = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
        for (input, cause) in [
            (utf16, "UTF-16"),
            (format!("{GOOD}\r{GOOD}\r").into(), "CR alone"),
            (format!("\n[\n{GOOD},\n{GOOD}\n]").into(), "JSON array"),
            ("{\n \"wrap\": \"a\"\n}\n".into(), "several lines"),
        ] {
            let lines = read(input);
            assert!(lines.len() == 1 && lines[0].contains(cause), "{lines:?}");
        }
    }

    proptest! {
        #[test]
        fn every_line_gets_one_answer(offset in 1..GOOD.len(), junk in "[\\[\\]{}\":,é0 \\\\-]{1,3}") {
            let lines = read([GOOD, "\n", &GOOD[..offset], &junk, &GOOD[offset..], "\n", GOOD].concat());
            prop_assert_eq!(&lines[2..], ["3 true"]);
        }
    }
}
