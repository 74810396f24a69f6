//! The file of `--multi-prog`, which gives each rank its program. It becomes a shell script that picks
//! the program by the task's rank, and replaces itself with it.

use std::ffi::OsString;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use banyan_sched::{JobSpec, MAX_TASKS, MpiWorld};

use crate::failure::{Context, Failure, Outcome};

/// The limit on the file, and on the script, which is one argument of the tasks' command.
const MAX_BYTES: usize = 120 << 10;
const RANK: &str = "BANYAN_RANK";

/// A parsed file.
#[derive(Debug)]
pub struct MultiProg {
    /// The ranks that the lines name. `None` if a line is for all other ranks.
    ranks: Option<Vec<RangeInclusive<u32>>>,
    script: String,
    /// Each line is one program.
    world: MpiWorld,
}

impl MultiProg {
    /// Reads and parses the file.
    pub fn read(path: &Path) -> Outcome<Self> {
        let mut text = String::new();
        let read = |file: std::fs::File| file.take(MAX_BYTES as u64 + 1).read_to_string(&mut text);
        let action = format!("use the configuration file {}", path.display());
        std::fs::File::open(path).and_then(read).cannot(&action)?;
        Self::parse(&text).cannot(&action)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (mut all_ranks, mut script) = (Some(Vec::new()), String::new());
        let mut world = MpiWorld::default();
        let text = text
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        for (number, line) in (1..).zip(text.replace("\\\n", "").lines()) {
            if line.trim_start().starts_with('#') || line.trim().is_empty() {
                continue;
            }
            if all_ranks.is_none() {
                return Err(format!(
                    "line {number} comes after the line for *, which must be the last"
                ));
            }
            let invalid = || format!("line {number} is not RANKS PROGRAM [ARG...]");
            let (ranks, command) = line
                .trim()
                .split_once(char::is_whitespace)
                .ok_or_else(invalid)?;
            let program = world.programs.last().map_or(0, |&(_, earlier)| earlier + 1);
            let offset = if ranks == "*" {
                all_ranks = None;
                world.programs.push((0..=MAX_TASKS, program));
                RANK.to_owned()
            } else {
                let ranges = parse_ranks(ranks).ok_or_else(invalid)?;
                all_ranks
                    .iter_mut()
                    .for_each(|all| all.extend(ranges.clone()));
                world
                    .programs
                    .extend(ranges.iter().map(|ranks| (ranks.clone(), program)));
                offset_expression(&ranges)
            };
            let words = shell_words(command).ok_or_else(invalid)?;
            script += &format!("set -- $(({offset})) \"$@\"; [ $1 -lt 0 ] || {{\n");
            script += &format!("BANYAN_OFFSET=$1; shift; exec {words} \"$@\"; }}; shift\n");
        }
        if text.len().max(script.len()) > MAX_BYTES {
            return Err("it is too long".into());
        }
        let mut sorted = Vec::from_iter(world.programs.iter().map(|(ranks, _)| ranks));
        // The range of `*` overlaps all others.
        sorted.truncate(sorted.len().saturating_sub(all_ranks.is_none().into()));
        sorted.sort_by_key(|ranks| ranks.start());
        if let Some(pair) = sorted
            .windows(2)
            .find(|pair| pair[0].end() >= pair[1].start())
        {
            return Err(format!("it names rank {} twice", pair[1].start()));
        } else if script.is_empty() {
            return Err("it has no line RANKS PROGRAM [ARG...]".into());
        }
        script += "echo No executable program specified for this task >&2; exit 1\n";
        Ok(Self {
            ranks: all_ranks,
            script,
            world,
        })
    }

    /// The number of tasks that the file calls for, unless it has a line for all other ranks.
    pub fn task_count(&self) -> Option<u32> {
        let ranges = self.ranks.iter().flatten();
        ranges.map(|range| range.end() + 1).max()
    }

    /// Gives the job, whose command is [`Self::command`], the numbers of its programs.
    pub fn apply(self, spec: &mut JobSpec) -> Outcome {
        self.check(spec.request.tasks)?;
        *spec.process.world = self.world;
        Ok(())
    }

    /// Fails unless the file names exactly the ranks of `tasks` tasks, as far as both are known.
    fn check(&self, tasks: Option<u32>) -> Outcome {
        let Some((mut ranges, tasks)) = self.ranks.clone().zip(tasks) else {
            return Ok(());
        };
        ranges.sort_by_key(|range| *range.start());
        let extend = |next: u32, range: &RangeInclusive<u32>| match range.contains(&next) {
            true => range.end() + 1,
            false => next,
        };
        match (ranges.iter().fold(0, extend), self.task_count()) {
            (missing, _) if missing < tasks => Err(Failure::new(format!(
                "the configuration file has no record for task id {missing}"
            ))),
            (_, Some(count)) if count > tasks => Err(Failure::new(format!(
                "the configuration file names task id {}, but there are only {tasks} tasks",
                count - 1
            ))),
            _ => Ok(()),
        }
    }

    /// The command of every task. `arguments` are added to those in the file.
    pub fn command(&self, arguments: &[OsString]) -> Vec<OsString> {
        let words = ["/bin/sh", "-c", &self.script, "banyan"].map(OsString::from);
        [&words, arguments].concat()
    }
}

fn parse_ranks(list: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let parse = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = first.parse().ok()?..=last.parse().ok()?;
        (!range.is_empty() && *range.end() < MAX_TASKS).then_some(range)
    };
    list.split(',').map(parse).collect()
}

/// An expression of the shell for the position of the task's rank among `ranges`, or -1 if it is not in them.
fn offset_expression(ranges: &[RangeInclusive<u32>]) -> String {
    let (mut expression, mut position) = (String::new(), 0_u64);
    for range in ranges {
        let (first, last) = (range.start(), range.end());
        expression += &format!("{RANK}>={first}&&{RANK}<={last}?{RANK}-{first}+{position}:");
        position += u64::from(last - first) + 1;
    }
    expression + "-1"
}

/// Quotes a line's program and arguments for the shell. In the line, only single quotes and backslashes quote,
/// and `%t` and `%o` are the task's rank and offset. Returns `None` for a line that ends inside quotes.
fn shell_words(command: &str) -> Option<String> {
    let (mut words, mut is_quoted) = (String::new(), false);
    let mut characters = command.trim().chars().peekable();
    while let Some(character) = characters.next() {
        let literal = match character {
            '\'' => {
                is_quoted = !is_quoted;
                words += "''";
                continue;
            }
            _ if is_quoted => character,
            '\\' => characters.next()?,
            '%' if let Some(symbol) = characters.next_if(|next| "to".contains(*next)) => {
                let name = if symbol == 't' { RANK } else { "BANYAN_OFFSET" };
                words += &format!("${{{name}}}");
                continue;
            }
            _ if character.is_whitespace() => {
                words.push(' ');
                continue;
            }
            _ => character,
        };
        if literal.is_ascii() && !literal.is_ascii_alphanumeric() && !"/.-_".contains(literal) {
            words.push('\\');
        }
        words.push(literal);
    }
    (!is_quoted).then_some(words)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn run(text: &str, rank: u32) -> String {
        let words = MultiProg::parse(text).unwrap().command(&["last".into()]);
        let mut shell = std::process::Command::new(&words[0]);
        let output = shell.args(&words[1..]).env(RANK, rank.to_string()).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    #[test]
    fn each_rank_runs_the_line_that_names_it() {
        let text = "# ranks\n4,1-2 echo %t:%o '%t'\\\n more\n\n* echo other %o\n";
        assert_eq!(
            [0, 2, 4].map(|rank| run(text, rank)),
            ["other 0 last\n", "2:2 %t more last\n", "4:0 %t more last\n"]
        );
    }

    #[test]
    fn broken_lines_are_named() {
        for line in ["0", "2-1 a", "x a", "0 'a", "0 a\\", "4294967295 a"] {
            let error = MultiProg::parse(&format!("\n{line}")).unwrap_err();
            assert!(error.contains("line 2"), "{line}");
        }
    }

    #[test]
    fn a_file_with_a_line_that_would_never_run_or_with_none_is_refused() {
        for (text, cause) in [
            ("0-1 a\r1 b", "rank 1 twice"),
            ("* a\n0 b", "line 2 comes after"),
            ("# a\n", "no line"),
        ] {
            assert!(
                MultiProg::parse(text).unwrap_err().contains(cause),
                "{text}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn a_quoted_word_reaches_the_program_unchanged(word in "[ -&(-~é]{0,12}") {
            prop_assert_eq!(run(&format!("0 printf '%s|' '{word}'"), 0), format!("{word}|last|"));
        }
    }
}
