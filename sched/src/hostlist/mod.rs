//! Lists of node names in the compact form `n[0-3,7],gpu[01-16]`, as Flux RFC 29 defines it.
//!
//! That is the form in which lists are stored and sent. What a user types goes through [`from_typed`] or
//! [`expand_typed`] first.

mod typed;

use std::cmp::Ordering;
use std::fmt::Write;

pub use self::typed::{expand_typed, from_typed};

/// The most names in one list.
pub const MAX_HOSTS: usize = 100_000;
/// The longest node name.
pub const MAX_NAME_BYTES: usize = 64;
/// The longest entry of a list, which leaves room for a full DNS name and a port.
const MAX_ENTRY_BYTES: usize = 260;
/// Any number of this many digits fits in a `u64`.
const MAX_DIGITS: usize = 18;
/// How much of a faulty text an error quotes.
const MAX_QUOTED_CHARS: usize = 80;

/// A faulty hostlist or node name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {what} {quoted:?} {kind}")]
pub struct Error {
    what: &'static str,
    quoted: String,
    kind: ErrorKind,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum ErrorKind {
    #[error("has a '[' that is never closed")]
    Unclosed,
    #[error("has a ']' without a '['")]
    Unopened,
    #[error("has more than one pair of brackets in one name")]
    SecondBracket,
    #[error("has {0:?} in brackets, where a number or a range such as 0-3 belongs")]
    NotARange(String),
    #[error("has the range {0}-{1}, which runs backwards")]
    Backwards(u64, u64),
    #[error("contains {0:?}, which no name may")]
    Character(char),
    #[error("names more than {MAX_HOSTS} hosts")]
    TooMany,
    #[error("has a name of more than {MAX_ENTRY_BYTES} bytes")]
    LongEntry,
    #[error("is longer than {MAX_NAME_BYTES} bytes")]
    LongName,
    #[error("is empty")]
    Empty,
    #[error("starts with {0:?} instead of a letter, a digit or '_'")]
    Start(char),
    #[error("contains {0:?}, but may have only letters, digits, '.', '-' and '_'")]
    NameCharacter(char),
}

impl ErrorKind {
    fn into_error(self, what: &'static str, text: &str) -> Error {
        Error {
            what,
            quoted: truncate_for_error(text),
            kind: self,
        }
    }
}

fn truncate_for_error(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Names that differ only in a number, or a single name if `numbers` is `None`.
struct Run<'a> {
    /// What comes before the number, or the whole name if there is no number.
    prefix: &'a str,
    numbers: Option<Range>,
    suffix: &'a str,
}

#[derive(Clone, Copy)]
struct Range {
    first: u64,
    last: u64,
    /// Numbers are padded with zeros to this many digits.
    width: usize,
}

/// Refuses the same lists as [`expand`]. The cost grows with the length of the text, not with the number of
/// names.
pub fn check(list: &str) -> Result<(), Error> {
    parse(list).map(drop)
}

/// The names in `list`, in order and with any duplicates.
pub fn expand(list: &str) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for run in parse(list)? {
        let Run { prefix, suffix, .. } = run;
        match run.numbers {
            None => names.push(prefix.to_owned()),
            Some(Range { first, last, width }) => {
                names.extend((first..=last).map(|n| format!("{prefix}{n:0width$}{suffix}")));
            }
        }
    }
    Ok(names)
}

/// The same list with `prefix` before each name.
pub fn prefixed(prefix: &str, list: &str) -> String {
    Vec::from_iter(expressions(list).map(|expression| format!("{prefix}{expression}"))).join(",")
}

/// Splits a list at the commas that are outside brackets, and leaves out empty pieces.
fn expressions(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let pieces = list.split(move |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    });
    pieces.filter(|expression| !expression.is_empty())
}

fn parse(list: &str) -> Result<Vec<Run<'_>>, Error> {
    parse_runs(list).map_err(|kind| kind.into_error("hostlist", list))
}

fn parse_runs(list: &str) -> Result<Vec<Run<'_>>, ErrorKind> {
    if let Some(character) = list.chars().find(|c| !c.is_ascii_graphic()) {
        return Err(ErrorKind::Character(character));
    }
    let mut runs = Vec::new();
    let mut count = 0;
    for expression in expressions(list) {
        parse_expression(expression, |run| {
            let (names, digits) = run.numbers.map_or((1, 0), |Range { first, last, width }| {
                (last - first + 1, width.max(last.to_string().len()))
            });
            count += names;
            if count > MAX_HOSTS as u64 {
                return Err(ErrorKind::TooMany);
            }
            if run.prefix.len() + digits + run.suffix.len() > MAX_ENTRY_BYTES {
                return Err(ErrorKind::LongEntry);
            }
            runs.push(run);
            Ok(())
        })?;
    }
    Ok(runs)
}

fn parse_expression<'a>(
    expression: &'a str,
    mut add: impl FnMut(Run<'a>) -> Result<(), ErrorKind>,
) -> Result<(), ErrorKind> {
    let (prefix, rest) = expression.split_once('[').unzip();
    let prefix = prefix.unwrap_or(expression);
    if prefix.contains(']') {
        return Err(ErrorKind::Unopened);
    }
    let Some(rest) = rest else {
        return add(Run {
            prefix,
            numbers: None,
            suffix: "",
        });
    };
    let (ranges, suffix) = rest.split_once(']').ok_or(ErrorKind::Unclosed)?;
    if ranges.contains('[') || suffix.contains('[') {
        return Err(ErrorKind::SecondBracket);
    }
    if suffix.contains(']') {
        return Err(ErrorKind::Unopened);
    }
    // The first number's zero padding also applies to all the others.
    let mut list_width = None;
    for text in ranges.split(',') {
        let mut range = parse_range(text)?;
        range.width = range.width.max(*list_width.get_or_insert(range.width));
        add(Run {
            prefix,
            numbers: Some(range),
            suffix,
        })?;
    }
    Ok(())
}

fn parse_range(text: &str) -> Result<Range, ErrorKind> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (parse_number(low), parse_number(high)) {
        (Some(first), Some(last)) if first <= last => Ok(Range {
            first,
            last,
            width: padded_width(low),
        }),
        (Some(first), Some(last)) => Err(ErrorKind::Backwards(first, last)),
        _ => Err(ErrorKind::NotARange(truncate_for_error(text))),
    }
}

fn parse_number(digits: &str) -> Option<u64> {
    let is_plain = digits.len() <= MAX_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| is_plain)
}

/// The width that leading zeros call for, or 1 if there are none.
fn padded_width(digits: &str) -> usize {
    if digits.starts_with('0') {
        digits.len()
    } else {
        1
    }
}

/// A short hostlist that expands to exactly these names, in this order.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut groups: Vec<Group> = Vec::new();
    for name in names {
        let group = Group::from_name(name);
        if !groups.last_mut().is_some_and(|last| last.try_merge(&group)) {
            groups.push(group);
        }
    }
    Vec::from_iter(groups.iter().map(Group::render)).join(",")
}

/// One comma-separated expression of a folded list. `ranges` is empty for a name without a number.
struct Group<'a> {
    prefix: &'a str,
    /// The first number as it was written.
    digits: &'a str,
    ranges: Vec<(u64, u64)>,
    suffix: &'a str,
}

impl<'a> Group<'a> {
    /// Splits `name` around its last number.
    fn from_name(name: &'a str) -> Self {
        let head = name.trim_end_matches(|c: char| !c.is_ascii_digit());
        let prefix = head.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &head[prefix.len()..];
        let ranges = parse_number(digits).map(|n| (n, n)).into_iter().collect();
        Self {
            prefix,
            digits,
            ranges,
            suffix: &name[head.len()..],
        }
    }

    /// Appends `next`, which is a single name, if that name differs from the group's only in its number, and
    /// has the same padding. Returns whether the name was appended.
    fn try_merge(&mut self, next: &Self) -> bool {
        let (Some((_, last)), Some(&(n, _))) = (self.ranges.last_mut(), next.ranges.first()) else {
            return false;
        };
        let width = padded_width(self.digits);
        if (self.prefix, self.suffix) != (next.prefix, next.suffix)
            || format!("{n:0width$}") != next.digits
        {
            return false;
        }
        if n == *last + 1 {
            *last = n;
        } else {
            self.ranges.push((n, n));
        }
        true
    }

    fn render(&self) -> String {
        let Self {
            prefix,
            digits,
            ranges,
            suffix,
        } = self;
        if ranges.len() <= 1 && ranges.iter().all(|(first, last)| first == last) {
            return format!("{prefix}{digits}{suffix}");
        }
        let width = padded_width(digits);
        let mut text = (*prefix).to_owned();
        for (index, (first, last)) in ranges.iter().enumerate() {
            let separator = if index == 0 { '[' } else { ',' };
            // Writing to a string cannot fail.
            let _ = write!(text, "{separator}{first:0width$}");
            if last > first {
                let _ = write!(text, "-{last:0width$}");
            }
        }
        text + "]" + suffix
    }
}

/// Compares names in the order that people expect: `n2` comes before `n10`. Only equal names tie.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    sort_keys(a).cmp(sort_keys(b)).then_with(|| a.cmp(b))
}

/// Cuts `name` into runs of digits and of other bytes, as keys that sort numbers by value.
fn sort_keys(name: &str) -> impl Iterator<Item = (bool, usize, &[u8])> {
    let is_alike = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
    name.as_bytes().chunk_by(is_alike).map(|piece| {
        if piece[0].is_ascii_digit() {
            let zeros = piece.iter().take_while(|&&digit| digit == b'0').count();
            (false, piece.len() - zeros, &piece[zeros..])
        } else {
            (true, 0, piece)
        }
    })
}

/// Checks a node name that may have the prefix of a child instance, such as `east/n2`.
pub fn check_path(path: &str) -> Result<(), Error> {
    path.split('/').try_for_each(check_name)
}

/// Turns `east/n2` into `east-n2`. File names, MPI libraries and subinstances get children's nodes in this
/// form.
pub fn flattened(list: &str) -> String {
    list.replace('/', "-")
}

/// Checks that `name` is a valid node name, and so is safe in a hostlist, a path and a command line.
pub fn check_name(name: &str) -> Result<(), Error> {
    let is_stray = |&c: &char| !c.is_ascii_alphanumeric() && !".-_".contains(c);
    let kind = match (name.chars().next(), name.chars().find(is_stray)) {
        (None, _) => ErrorKind::Empty,
        (_, Some(stray)) => ErrorKind::NameCharacter(stray),
        (Some(first @ ('.' | '-')), _) => ErrorKind::Start(first),
        _ if name.len() > MAX_NAME_BYTES => ErrorKind::LongName,
        _ => return Ok(()),
    };
    Err(kind.into_error("node name", name))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_expand_in_order() {
        for (list, names) in [
            ("", ""),
            ("login,,n3,", "login n3"),
            ("n[0-2,7],gpu[09-11]", "n0 n1 n2 n7 gpu09 gpu10 gpu11"),
            ("n[9-10]-ib", "n9-ib n10-ib"),
            ("n[007,3,10-11]", "n007 n003 n010 n011"),
            ("n[8,09]", "n8 n09"),
            ("[4,4,1]", "4 4 1"),
            ("10.0.0.[1-2]:7475", "10.0.0.1:7475 10.0.0.2:7475"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn errors_quote_the_list_and_say_what_is_wrong() {
        for (list, expected) in [
            ("n[0-3", "never closed"),
            ("n0]", "without a '['"),
            ("n[1]]", "without a '['"),
            ("r[1-2]n[1-2]", "more than one pair"),
            ("n[]", "\"\" in brackets"),
            ("n[1-x]", "\"1-x\" in brackets"),
            ("n[+1]", "\"+1\" in brackets"),
            ("n[3-1]", "backwards"),
            ("n1, n2", "contains ' '"),
            ("n[0-999999999999999999]", "more than 100000"),
            ("a[1-100000],b", "more than 100000"),
        ] {
            let error = expand(list).unwrap_err().to_string();
            assert!(error.contains(list) && error.contains(expected), "{error}");
        }
        assert_eq!(expand("a[1-100000]").unwrap().len(), MAX_HOSTS);
        assert!(expand(&"x".repeat(5000)).unwrap_err().to_string().len() < 200);
    }

    #[test]
    fn folding_joins_neighbours() {
        for list in [
            "",
            "n1",
            "n[0-3,7],gpu[08-11],login",
            "n[3,2,2]",
            "n[9-10]x",
            "n10,n09",
        ] {
            assert_eq!(fold(expand(list).unwrap().iter().map(String::as_str)), list);
        }
    }

    #[test]
    fn numbers_sort_by_value() {
        let mut names = ["n10", "n2", "gpu1", "n02", "n", "n2a"];
        names.sort_by(|a, b| natural_order(a, b));
        assert_eq!(names, ["gpu1", "n", "n02", "n2", "n2a", "n10"]);
    }

    #[test]
    fn node_names_are_plain() {
        for name in ["n0", "_a.b-c", "7", &"n".repeat(64)] {
            assert_eq!(check_name(name), Ok(()));
        }
        for name in ["", "-n", "..", "a/b", "n[1]", "a b", "né", &"n".repeat(65)] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }

    proptest! {
        #[test]
        fn folding_loses_nothing(names in vec("n?[019]{1,3}x?|[ab]|n9{17,20}", 0..30)) {
            prop_assert_eq!(
                expand(&fold(names.iter().map(String::as_str))).unwrap(),
                names
            );
        }

        #[test]
        fn whatever_expands_folds_back(list in "[n0-3,\\[\\]-]{0,10}|\\PC{0,5}") {
            if let Ok(names) = expand(&list) {
                prop_assert_eq!(
                    expand(&fold(names.iter().map(String::as_str))).unwrap(),
                    names
                );
            }
        }

        #[test]
        fn the_order_is_total(mut names in vec("[n.0-2]{0,4}", 0..30)) {
            names.sort_by(|a, b| natural_order(a, b));
            for (index, a) in names.iter().enumerate() {
                for b in &names[index..] {
                    let expected = if a == b {
                        Ordering::Equal
                    } else {
                        Ordering::Less
                    };
                    prop_assert_eq!(natural_order(a, b), expected);
                    prop_assert_eq!(natural_order(b, a), expected.reverse());
                }
            }
        }
    }
}
