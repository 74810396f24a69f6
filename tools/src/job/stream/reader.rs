//! Turns lines of JSON into jobs.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, stdin};
use std::path::Path;
use std::sync::Arc;

use banyan_api::client::encoded_size;
use banyan_api::message::MAX_CALL_BYTES;
use banyan_sched::{Environment, Inherited, Submission};
use bstr::{BString, ByteSlice};
use serde_json::{Map, Value};

use crate::failure::{Context, Outcome};
use crate::job::options::{Layer, Parser, json};
use crate::job::submit::{Errand, SubmitArgs};
use crate::nest;

/// A longer line could not be sent.
const MAX_LINE_BYTES: usize = MAX_CALL_BYTES;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The options that are about the whole stream.
const STREAM_OPTIONS: [&str; 2] = ["from", "json"];

/// A line that is not blank.
pub struct Line {
    pub number: u64,
    pub job: Result<Job, String>,
}

pub struct Job {
    pub submission: Submission<()>,
    pub errand: Errand,
    /// Neighbours that inherit the same share it.
    pub inherited: Arc<Inherited>,
    /// What `submission` takes in a call.
    pub bytes: usize,
}

pub struct Reader {
    /// `None` after a fault that no later line can be trusted to be free of.
    input: Option<BufReader<Box<dyn Read + Send>>>,
    parser: Parser<SubmitArgs>,
    defaults: Layer,
    number: u64,
    has_begun: bool,
    inherited: Arc<Inherited>,
    /// The last program, with its directory, that was found to be no batch script.
    vetted: Option<[BString; 2]>,
}

impl Reader {
    pub fn open(path: &Path, parser: Parser<SubmitArgs>, defaults: Layer) -> Outcome<Self> {
        let input: Box<dyn Read + Send> = match path == "-" {
            true => Box::new(stdin()),
            false => Box::new(File::open(path).cannot(format!("read {}", path.display()))?),
        };
        Ok(Self::new(input, parser, defaults))
    }

    fn new(input: Box<dyn Read + Send>, parser: Parser<SubmitArgs>, mut defaults: Layer) -> Self {
        STREAM_OPTIONS.iter().for_each(|id| defaults.remove(id));
        Self {
            input: Some(BufReader::new(input)),
            parser,
            defaults,
            number: 0,
            has_begun: false,
            inherited: Arc::default(),
            vetted: None,
        }
    }

    /// The next line, of which a long one is cut just past the limit.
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

    fn job(&mut self, text: &[u8]) -> Result<Job, String> {
        let mut object: Map<String, Value> = match serde_json::from_slice(text) {
            Ok(Value::Object(object)) => object,
            Ok(_) => {
                return Err(r#"this is not a JSON object such as {"command": ["true"]}"#.into());
            }
            Err(error) => {
                let fault = error.to_string().replace("line 1 column", "column");
                return Err(format!("this is not valid JSON: {fault}"));
            }
        };
        if let Some(key) = STREAM_OPTIONS.iter().find(|&&key| object.contains_key(key)) {
            return Err(format!(
                "{key:?} is an option of the stream, and not of a job"
            ));
        }
        let variables = variables(object.remove("env").unwrap_or_default())
            .map_err(|fault| format!("bad value for \"env\": {fault}"))?;
        let layer = self.parser.layer(&object, &["env"])?;
        if !["command", "wrap"]
            .iter()
            .any(|id| layer.has(id) || self.defaults.has(id))
        {
            return Err(r#"the job has neither "command" nor "wrap""#.into());
        }
        let args = self.parser.parse(&self.defaults, &layer)?;
        let (submission, errand) = (args.single.into_submission())
            .map_err(|failure| failure.message.unwrap_or_default())?;
        let (mut submission, mut inherited) = submission.replace_inherited(());
        let process = &submission.spec.process;
        let program =
            (process.command.first()).map(|name| [name.clone(), process.directory.clone()]);
        if program != self.vetted {
            nest::refuse_batch_script(process, "banyan batch")?;
            self.vetted = program;
        }
        let own = &mut submission.spec.process.variables;
        if object.contains_key("chdir") {
            // Or jobs in different directories could share neither a call nor an environment.
            let directory = inherited
                .environment
                .extract_if(.., |(name, _)| name == "PWD");
            own.splice(..0, directory);
        }
        own.extend(variables);
        if *self.inherited != inherited {
            self.inherited = Arc::new(inherited);
        }
        Ok(Job {
            bytes: encoded_size(&submission),
            submission,
            errand,
            inherited: self.inherited.clone(),
        })
    }
}

impl Iterator for Reader {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        let job = loop {
            self.number += 1;
            let line = match self.read_line() {
                Ok(line) => line?,
                Err(error) => break Err(self.give_up(&format!("cannot read it: {error}"))),
            };
            // On any line, as files are joined with cat.
            let text = line
                .strip_prefix(BYTE_ORDER_MARK)
                .unwrap_or(&line)
                .trim_ascii();
            if text.is_empty() && line.len() <= MAX_LINE_BYTES {
                continue;
            }
            let is_first = !std::mem::replace(&mut self.has_begun, true);
            break match other_format(text, is_first) {
                Some(cause) => Err(self.give_up(cause)),
                None if line.len() > MAX_LINE_BYTES => {
                    Err(format!("a line has at most {MAX_LINE_BYTES} bytes"))
                }
                None => self.job(text),
            };
        };
        let number = self.number;
        Some(Line { number, job })
    }
}

/// Names what a whole file is instead, if its lines would each be refused or, worse, some be queued.
fn other_format(line: &[u8], is_first: bool) -> Option<&'static str> {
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
            other => json::text(&other).map_err(|fault| format!("{name:?}: {fault}"))?,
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

    const GOOD: &str = r#"{"command": ["true"]}"#;

    /// Each line's number, and its job's name or its fault.
    fn read(input: impl Into<Vec<u8>>) -> Vec<String> {
        let input = Box::new(std::io::Cursor::new(input.into()));
        let lines = Reader::new(input, Parser::default(), Layer::default());
        let outcome = |job: Result<Job, _>| job.map_or_else(|it| it, |it| it.submission.spec.name);
        (lines.map(|line| format!("{} {}", line.number, outcome(line.job)))).collect()
    }

    #[test]
    fn files_are_read_as_people_save_them() {
        let text = format!("\u{feff}{GOOD}\r\n\r\n \t\n\u{feff} {GOOD} \n{GOOD}");
        assert_eq!(read(text), ["1 true", "4 true", "5 true"]);
    }

    #[test]
    fn a_bad_line_spoils_no_other() {
        for (line, fault) in [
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
                lines[1].starts_with("2 ") && lines[1].contains(fault),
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
        fn every_line_gets_one_answer(at in 1..GOOD.len(), junk in "[\\[\\]{}\":,é0 \\\\-]{1,3}") {
            let lines = read([GOOD, "\n", &GOOD[..at], &junk, &GOOD[at..], "\n", GOOD].concat());
            prop_assert_eq!(&lines[2..], ["3 true"]);
        }
    }
}
