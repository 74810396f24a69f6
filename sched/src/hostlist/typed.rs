//! Hostlists as users type them, which is as in Slurm. Unlike a stored list, a name may have several pairs of
//! brackets, as in `rack[1-2]n[01-04]`, and each range has its own zero padding: `n[01,5]` is `n01,n5`.

use super::{
    Error, ErrorKind, MAX_ENTRY_BYTES, MAX_HOSTS, Range, expand, expressions, fold, parse_range,
};

/// Literal text, and the ranges in the brackets that follow it.
struct Piece<'a> {
    text: &'a str,
    ranges: Vec<Range>,
}

/// The names in a typed list, in order and with any duplicates. The last brackets of a name vary fastest.
pub fn expand_typed(list: &str) -> Result<Vec<String>, Error> {
    expand_all(list).map_err(|kind| kind.into_error("hostlist", list))
}

/// Converts a typed list to the form that is stored and sent. A list that means the same in both forms is
/// returned as it is.
pub fn from_typed(list: &str) -> Result<String, Error> {
    let names = expand_typed(list)?;
    Ok(match expand(list).is_ok_and(|stored| stored == names) {
        true => list.to_owned(),
        false => fold(names.iter().map(String::as_str)),
    })
}

fn expand_all(list: &str) -> Result<Vec<String>, ErrorKind> {
    if let Some(character) = list.chars().find(|c| !c.is_ascii_graphic()) {
        return Err(ErrorKind::Character(character));
    }
    let mut names = Vec::new();
    for expression in expressions(list) {
        let pieces = split(expression)?;
        check_size(&pieces, MAX_HOSTS - names.len())?;
        append_names(&pieces, &mut String::new(), &mut names);
    }
    Ok(names)
}

/// Splits one expression after each pair of brackets. The last piece has no ranges.
fn split(mut expression: &str) -> Result<Vec<Piece<'_>>, ErrorKind> {
    let mut pieces = Vec::new();
    loop {
        let (text, rest) = expression.split_once('[').unzip();
        let text = text.unwrap_or(expression);
        if text.contains(']') {
            return Err(ErrorKind::Unopened);
        }
        let Some(rest) = rest else {
            let ranges = Vec::new();
            pieces.push(Piece { text, ranges });
            return Ok(pieces);
        };
        let (ranges, after) = rest.split_once(']').ok_or(ErrorKind::Unclosed)?;
        let ranges = ranges
            .split(',')
            .map(parse_range)
            .collect::<Result<_, _>>()?;
        pieces.push(Piece { text, ranges });
        expression = after;
    }
}

/// Refuses pieces that give more than `room` names, or too long a name, without building any.
fn check_size(pieces: &[Piece], room: usize) -> Result<(), ErrorKind> {
    let (mut names, mut bytes) = (1_u64, 0);
    for Piece { text, ranges } in pieces {
        let sizes = ranges.iter().map(|range| range.last - range.first + 1);
        names = names.saturating_mul(sizes.fold(0, u64::saturating_add).max(1));
        let digits = |range: &Range| range.width.max(range.last.to_string().len());
        bytes += text.len() + ranges.iter().map(digits).max().unwrap_or(0);
    }
    if names > room as u64 {
        return Err(ErrorKind::TooMany);
    }
    match bytes > MAX_ENTRY_BYTES {
        true => Err(ErrorKind::LongEntry),
        false => Ok(()),
    }
}

/// Appends every name that begins with `start` and goes on with `pieces`. The recursion is shallow, because
/// each piece adds a byte to a name of limited length.
fn append_names(pieces: &[Piece], start: &mut String, names: &mut Vec<String>) {
    let [Piece { text, ranges }, rest @ ..] = pieces else {
        return;
    };
    start.push_str(text);
    if ranges.is_empty() {
        names.push(start.clone());
    }
    let length = start.len();
    for &Range { first, last, width } in ranges {
        for number in first..=last {
            start.truncate(length);
            start.push_str(&format!("{number:0width$}"));
            append_names(rest, start, names);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_pair_of_brackets_and_every_range_is_on_its_own() {
        for (list, names) in [
            ("r[1-2]-n[01-02],x", "r1-n01 r1-n02 r2-n01 r2-n02 x"),
            ("n[007,3,10-11]", "n007 n3 n10 n11"),
            ("[1,2][3]ib", "13ib 23ib"),
        ] {
            assert_eq!(expand_typed(list).unwrap().join(" "), names);
        }
        assert_eq!(from_typed("n[1-2],n3").unwrap(), "n[1-2],n3");
        assert_eq!(from_typed("r[1-2]n[1-4]").unwrap(), "r1n[1-4],r2n[1-4]");
    }

    #[test]
    fn a_huge_list_is_refused_before_it_is_expanded() {
        for (list, expected) in [
            ("a[0-999999999999999999]".repeat(3), "more than 100000"),
            ("a[1-1000]b[1-100],c".into(), "more than 100000"),
            ("[1]".repeat(100_000), "more than 260 bytes"),
            ("a[1[2]]".into(), "in brackets"),
        ] {
            let error = expand_typed(&list).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    proptest! {
        #[test]
        fn the_stored_form_has_the_same_names(list in r"(n?(\[[0-2]{1,2}([,-][0-2]{1,2})?\])?[,\]\[]?){0,4}") {
            if let Ok(stored) = from_typed(&list) {
                prop_assert_eq!(expand(&stored), expand_typed(&list));
            }
        }
    }
}
