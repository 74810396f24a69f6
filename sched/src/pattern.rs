//! Patterns for the names of output files, with sbatch's replacement symbols, such as `out-%j.txt`.

use bstr::{BStr, BString, ByteSlice};

/// The longest pattern. The system cannot open a longer path.
pub const MAX_PATTERN_BYTES: usize = 4095;
/// The most digits that a number is padded to.
const MAX_WIDTH: usize = 10;
/// What sbatch gives for `%a` outside an array.
pub const NO_INDEX: u32 = u32::MAX - 1;
const SYMBOLS: &str = "AabJjNnrstux";

/// The job that a task belongs to, as its user knows it. For a step, this is the enclosing job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobIdentity {
    /// `%j`: the job's full id.
    pub id: String,
    /// `%A` and `%a`: the full id of the job's array, and the job's index. `%b` is the index's last digit.
    pub array: Option<(String, u32)>,
    /// `%x`: the job's name.
    pub name: String,
    /// `%s`: the step's number. `%J` is `%j.%s` in a step, and otherwise `%j`.
    pub step: Option<u64>,
    /// `%r`: how often the job has been requeued.
    pub restarts: u32,
}

/// The values that the symbols stand for.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a> {
    /// The symbols that describe the job and the step.
    pub job: &'a JobIdentity,
    /// `%u`.
    pub user: &'a str,
    /// `%N`.
    pub node: &'a str,
    /// `%n`: the node's position in the job.
    pub node_index: u32,
    /// `%t`: the task's rank.
    pub task: u32,
}

/// Why a pattern cannot name a file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The pattern is empty.
    #[error("the file name is empty")]
    Empty,
    /// The pattern is too long.
    #[error("the file name is longer than {MAX_PATTERN_BYTES} bytes")]
    TooLong,
    /// The pattern contains a NUL byte.
    #[error("the file name {0:?} contains a NUL byte")]
    Nul(BString),
    /// The pattern has an unknown letter after a `%`.
    #[error("the file name {0:?} has the unknown symbol %{1}; write %% for a percent sign")]
    Unknown(BString, char),
}

enum Piece<'a> {
    Text(&'a [u8]),
    Symbol { letter: char, width: usize },
}

/// Checks a pattern before a job is accepted.
pub fn check(pattern: &BStr) -> Result<(), Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(Error::TooLong);
    }
    if pattern.iter().all(|&byte| byte == b'\\') {
        return Err(Error::Empty);
    }
    if pattern.contains(&0) {
        return Err(Error::Nul(pattern.into()));
    }
    for piece in pieces(pattern) {
        if let Piece::Symbol { letter, .. } = piece
            && !SYMBOLS.contains(letter)
        {
            return Err(Error::Unknown(pattern.into(), letter));
        }
    }
    Ok(())
}

/// The file name for one task.
pub fn expand(pattern: &BStr, fields: &Fields) -> BString {
    expand_except(pattern, fields, "")
}

/// Whether the pattern has any of the symbols with these letters.
pub fn has_symbol(pattern: &BStr, letters: &str) -> bool {
    let is_wanted =
        |piece: &Piece| matches!(piece, Piece::Symbol { letter, .. } if letters.contains(*letter));
    pieces(pattern).iter().any(is_wanted)
}

/// Like [`expand`], but leaves in place the symbols whose letters are in `unknown`.
pub fn expand_except(pattern: &BStr, fields: &Fields, unknown: &str) -> BString {
    let mut path = BString::default();
    for piece in pieces(pattern) {
        match piece {
            Piece::Text(text) => path.extend_from_slice(text),
            Piece::Symbol { letter, width } if unknown.contains(letter) => {
                let width = match width {
                    0 => String::new(),
                    _ => width.to_string(),
                };
                path.extend(format!("%{width}{letter}").bytes())
            }
            Piece::Symbol { letter, width } => path.extend(fields.value(letter, width).bytes()),
        }
    }
    path
}

/// Splits a pattern into literal text and symbols.
fn pieces(pattern: &[u8]) -> Vec<Piece<'_>> {
    // As in sbatch, a backslash anywhere turns all symbols off and is itself dropped.
    if pattern.contains(&b'\\') {
        return pattern.split_str("\\").map(Piece::Text).collect();
    }
    let mut pieces = Vec::new();
    let mut rest = pattern;
    while let Some((text, after)) = rest.split_once_str("%") {
        pieces.push(Piece::Text(text));
        let (digits, tail) =
            after.split_at(after.iter().take_while(|b| b.is_ascii_digit()).count());
        let (piece, next) = match tail {
            [letter, next @ ..] if letter.is_ascii_alphabetic() => {
                let width = digits.iter().fold(0, |width, digit| {
                    (width * 10 + usize::from(digit - b'0')).min(MAX_WIDTH)
                });
                let letter = char::from(*letter);
                (Piece::Symbol { letter, width }, next)
            }
            _ => (Piece::Text(b"%"), after.strip_prefix(b"%").unwrap_or(after)),
        };
        pieces.push(piece);
        rest = next;
    }
    pieces.push(Piece::Text(rest));
    pieces
}

impl Fields<'_> {
    fn value(&self, letter: char, width: usize) -> String {
        let JobIdentity {
            id,
            array,
            name,
            step,
            restarts,
        } = self.job;
        let (array, index) = array
            .as_ref()
            .map_or((id, NO_INDEX), |(array, index)| (array, *index));
        let number = match (letter, step) {
            ('A', _) => array.clone(),
            ('a', _) => index.to_string(),
            ('b', _) => (index % 10).to_string(),
            ('J', Some(step)) => return format!("{id:0>width$}.{step}"),
            ('J' | 'j', _) => id.clone(),
            ('n', _) => self.node_index.to_string(),
            ('r', _) => restarts.to_string(),
            ('s', Some(step)) => step.to_string(),
            ('s', None) => return "batch".to_owned(),
            ('t', _) => self.task.to_string(),
            ('N', _) => return sanitize_component(self.node),
            ('u', _) => return sanitize_component(self.user),
            ('x', _) => return sanitize_component(name),
            _ => return format!("%{letter}"),
        };
        format!("{number:0>width$}")
    }
}

/// Makes `text` safe as part of a file name. It then cannot lead to another directory, and has no characters
/// that control the terminal or reorder text.
fn sanitize_component(text: &str) -> String {
    if text.chars().all(|c| c == '.') {
        return "_".repeat(text.len().max(1));
    }
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|c: char| c == '/' || c.is_control() || reorders(c), "_")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Expands a pattern for a member of an array, after `change` has altered the job.
    fn expand_for(pattern: &str, change: impl FnOnce(&mut JobIdentity)) -> BString {
        let mut job = JobIdentity {
            id: "42".into(),
            array: Some(("30".into(), 12)),
            name: "sim".into(),
            step: None,
            restarts: 2,
        };
        change(&mut job);
        let fields = Fields {
            job: &job,
            user: "ada",
            node: "n3",
            node_index: 1,
            task: 5,
        };
        expand(pattern.into(), &fields)
    }

    #[test]
    fn symbols_are_replaced() {
        for (pattern, path) in [
            ("out-%j.txt", "out-42.txt"),
            ("%A_%a.%b", "30_12.2"),
            ("%u/%x/%N.%n.%t", "ada/sim/n3.1.5"),
            ("%j.%2r", "42.02"),
            ("%4j-%3x", "0042-sim"),
            ("%99999999999999999999999t", "0000000005"),
            ("100%%j", "100%j"),
            ("50%.%", "50%.%"),
            ("\\%j", "%j"),
        ] {
            assert_eq!(check(pattern.into()), Ok(()));
            assert_eq!(expand_for(pattern, |_| {}), path);
        }
        assert_eq!(expand_for("%A_%a", |job| job.array = None), "42_4294967294");
        assert_eq!(expand_for("%J %s", |_| {}), "42 batch");
        assert_eq!(expand_for("%3J %2s", |job| job.step = Some(7)), "042.7 07");
    }

    #[test]
    fn useless_patterns_are_refused() {
        assert_eq!(check("".into()), Err(Error::Empty));
        assert_eq!(check("a\0".into()), Err(Error::Nul("a\0".into())));
        assert_eq!(check("%3q".into()), Err(Error::Unknown("%3q".into(), 'q')));
        assert_eq!(check("a".repeat(4096).as_str().into()), Err(Error::TooLong));
    }

    proptest! {
        #[test]
        fn a_name_stays_one_harmless_component(name in "[./a%j\\n\\x00\\x1b\\u{9b}\\u{202e}]{0,4}") {
            let path = expand_for("%x", |job| job.name = name).to_string();
            prop_assert!(!["", ".", ".."].contains(&path.as_str()));
            prop_assert!(!path.contains(|c: char| c == '/' || !c.is_ascii_graphic()));
        }

        #[test]
        fn doubled_percent_signs_are_literal(text in "[%jx4/é]{1,12}") {
            let pattern = text.replace('%', "%%");
            prop_assert_eq!(check(pattern.as_str().into()), Ok(()));
            prop_assert_eq!(expand_for(&pattern, |_| {}), text);
        }
    }
}
