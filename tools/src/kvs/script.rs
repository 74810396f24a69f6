//! Parsing the transaction that `kvs txn` reads from standard input.

use std::path::PathBuf;

use banyan_store::{Condition, MAX_TXN_BYTES, MAX_TXN_STEPS, Op, Refusal, Value};
use bstr::ByteSlice;

/// The syntax, for `--help`. Error messages quote the forms from it too.
pub const HELP: &str = "\
Each line is one of these, with words quoted as in a shell. Blank lines and # comments are skipped.
  if-absent KEY
  if-present KEY
  if-value KEY VALUE
  put KEY VALUE
  put-file KEY FILE
  rm KEY
  rm -r PREFIX";

/// The limit on the length of the input. It leaves room for the quotes and comments of the largest
/// transaction.
pub const MAX_BYTES: usize = 8 * MAX_TXN_BYTES;

/// One line of a transaction.
#[derive(Debug, PartialEq)]
pub enum Statement {
    /// A condition on a key.
    Require(String, Condition),
    /// A change that needs no upload.
    Apply(Op),
    /// Stores a file's contents under a key.
    PutFile(String, PathBuf),
}

/// Why a transaction's text is refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The number of an invalid line, and what is wrong with it.
    #[error("line {0} of the transaction: {1}; nothing was changed")]
    Line(usize, String),
    /// The transaction has too many bytes or steps.
    #[error(transparent)]
    Limit(Refusal),
}

/// Parses all lines, and skips blank lines and comments.
pub fn parse(text: &[u8]) -> Result<Vec<Statement>, Error> {
    if text.len() > MAX_BYTES {
        return Err(Error::Limit(Refusal::Bytes));
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut steps = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        steps.extend(parse_line(line).map_err(|cause| Error::Line(number, cause))?);
    }
    match steps.len() {
        ..=MAX_TXN_STEPS => Ok(steps),
        _ => Err(Error::Limit(Refusal::Steps)),
    }
}

fn parse_line(line: &[u8]) -> Result<Option<Statement>, String> {
    let line = (line.to_str().ok().filter(|line| !line.contains('\0')))
        .ok_or("it is not UTF-8 text; save it as that, and use put-file for other bytes")?;
    if line.contains('\r') {
        return Err("it has a carriage return within it; end lines with LF or CRLF".into());
    }
    let words =
        shlex::split(line).ok_or("a quote is not closed, or the line ends with a backslash")?;
    let Some((verb, operands)) = words.split_first() else {
        return Ok(None);
    };
    let key = |text: &str| super::key(text).map_err(|error| error.to_string());
    let bytes = |value: &str| value.to_owned().into();
    let operands = Vec::from_iter(operands.iter().map(String::as_str));
    Ok(Some(match (&*verb.to_ascii_lowercase(), &*operands) {
        ("if-absent", [name]) => Statement::Require(key(name)?, Condition::Absent),
        ("if-present", [name]) => Statement::Require(key(name)?, Condition::Present),
        ("if-value", [name, old]) => {
            Statement::Require(key(name)?, Condition::Is(Value::of(bytes(old))))
        }
        ("put", [name, value]) => Statement::Apply(Op::Put(key(name)?, bytes(value))),
        ("put-file", [_, "-"]) => return Err("standard input is the transaction itself".into()),
        ("put-file", [name, file]) => Statement::PutFile(key(name)?, file.into()),
        ("rm", [name]) if *name != "-r" => Statement::Apply(Op::Remove(key(name)?)),
        ("rm", ["-r" | "-R", prefix]) => Statement::Apply(Op::RemovePrefix(key(prefix)?)),
        (verb, _) => return Err(usage_message(verb)),
    }))
}

fn usage_message(verb: &str) -> String {
    let forms = HELP.lines().skip(1).map(str::trim);
    let forms = Vec::from_iter(forms.filter(|form| form.split(' ').next() == Some(verb)));
    match forms.is_empty() {
        true => format!("{verb:?} is not if-absent, if-present, if-value, put, put-file or rm"),
        false => format!(
            "write `{}`, and quote each argument that has spaces",
            forms.join("` or `")
        ),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let clean = parse(b"if-absent a\nput a 'x y'\nrm -r b/\n").unwrap();
        let saved = "\u{feff}IF-ABSENT a \r\n\r\n# why\r\n\tPut a \"x y\"\r\nrm -r b/";
        assert_eq!(parse(saved.as_bytes()).unwrap(), clean);
        assert_eq!(
            clean[1],
            Statement::Apply(Op::Put("a".into(), "x y".into()))
        );
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        let cases: [(&[u8], &str); 7] = [
            (b"put a two words", "write `put KEY VALUE`, and quote"),
            (b"rm -r", "write `rm KEY` or `rm -r PREFIX`"),
            (b"rm -r ''", "a key has from 1 to"),
            (b"set a b", "\"set\" is not"),
            (b"put a 'open", "a quote is not closed"),
            (b"put a \xff", "not UTF-8"),
            (b"put a 1\rput b 2", "carriage return"),
        ];
        for (line, cause) in cases {
            let error = parse(&[b"rm x\n", line].concat()).unwrap_err().to_string();
            assert!(
                error.starts_with("line 2 ") && error.contains(cause),
                "{error}"
            );
        }
    }

    proptest! {
        #[test]
        fn any_quoted_text_comes_through(key in "[^\0\r\n]{1,20}", value in "[^\0\r\n]{0,20}") {
            let line = shlex::try_join(["put", &key, &value]).unwrap();
            prop_assert_eq!(parse(line.as_bytes()), Ok(vec![Statement::Apply(Op::Put(key, value.into()))]));
        }

        #[test]
        fn no_input_gives_more_steps_than_lines(text: Vec<u8>) {
            prop_assert!(parse(&text).map_or(0, |steps| steps.len()) <= text.lines().count());
        }
    }
}
