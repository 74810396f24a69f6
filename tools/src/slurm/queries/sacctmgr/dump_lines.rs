//! The syntax of a dump, whose lines have the form `TITLE - NAME:KEY=VALUE:KEY=VALUE`.
//!
//! A `#` outside quotes begins a comment. `\#` and `\\` stand for `#` and `\`, and a `\` at the end of a line
//! continues the line.

use std::borrow::Cow;

use crate::slurm::queries::syntax::keyword;

/// A line that is neither blank nor a comment.
#[derive(Debug, PartialEq)]
pub struct Line {
    /// `QOS`, `Cluster`, `Parent`, `Account` or `User`.
    pub title: &'static str,
    /// The name, and then each `KEY=VALUE`. They still have their quotes, and none is blank.
    pub words: Vec<String>,
}

/// Parses each line of `text` that says something, and pairs it with its number.
pub fn parse(text: &str) -> impl Iterator<Item = (usize, Result<Line, String>)> {
    let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    std::iter::from_fn(move || {
        loop {
            let (number, first) = lines.next()?;
            let (mut line, mut last) = (Cow::Borrowed(first), first);
            // After a carriage return, a comment could hide what was meant as further lines.
            let is_comment =
                first.trim_start().starts_with('#') && !has_inner_carriage_return(first);
            if is_comment || first.trim().is_empty() {
                continue;
            }
            while (last.len() - last.trim_end_matches('\\').len()) % 2 == 1 {
                last = lines.next().unwrap_or_default().1;
                line.to_mut().pop();
                line.to_mut().push_str(last);
            }
            return Some((number, parse_line(&line)));
        }
    })
}

fn has_inner_carriage_return(line: &str) -> bool {
    line.trim_end().contains('\r')
}

fn parse_line(line: &str) -> Result<Line, String> {
    const TITLES: &[(&str, usize)] = &[
        ("QOS", 3),
        ("Cluster", 7),
        ("Parent", 6),
        ("Account", 7),
        ("User", 4),
    ];
    const FORM: &str =
        "a line must begin with QOS, Cluster, Parent, Account or User, and then \" - \" and a name";
    if has_inner_carriage_return(line) {
        return Err("the line has a carriage return inside; lines must end in LF or CRLF".into());
    }
    let (title, rest) = line.split_once('-').ok_or(FORM)?;
    let title = keyword(title.trim(), TITLES).ok_or(FORM)?;
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    let mut letters = rest.chars().peekable();
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('\\', _) => word.push(
                letters
                    .next_if(|next| "\\#".contains(*next))
                    .unwrap_or(letter),
            ),
            ('#', None) => break,
            (':', None) if words.is_empty() || !is_inside_value(&word, letters.peek()) => {
                words.push(std::mem::take(&mut word));
            }
            _ => {
                let begins_value = || {
                    word.trim_end()
                        .chars()
                        .next_back()
                        .is_none_or(|last| "=,".contains(last))
                };
                quote = match quote {
                    None => Some(letter).filter(|letter| "'\"".contains(*letter) && begins_value()),
                    Some(open) => Some(open).filter(|&open| open != letter),
                };
                word.push(letter);
            }
        }
    }
    words.push(word);
    if let Some(quote) = quote {
        return Err(format!("the quote {quote} is not closed"));
    } else if words[0].trim_matches([' ', '\t', '\'', '"']).is_empty() {
        return Err(FORM.into());
    }
    words.retain(|word| !word.trim().is_empty());
    Ok(Line { title, words })
}

/// Whether a colon after `word` belongs to a time such as `1:30:00`, or to a resource such as `gres/gpu:a100`.
fn is_inside_value(word: &str, next: Option<&char>) -> bool {
    let last_item = word.rsplit([',', '=', ':']).next().unwrap_or_default();
    let is_time = word.ends_with(|last: char| last.is_ascii_digit())
        && next.is_some_and(char::is_ascii_digit);
    is_time
        || last_item
            .get(..5)
            .is_some_and(|start| start.eq_ignore_ascii_case("gres/"))
}

/// Puts a text in quotes. Slurm's syntax cannot hold both kinds of quote, so a `'` may become a `` ` ``.
pub fn quoted(text: &str) -> String {
    let text = text.replace('\\', "\\\\").replace('#', "\\#");
    match text.contains('\'') && !text.contains('"') {
        true => format!("\"{text}\""),
        false => format!("'{}'", text.replace('\'', "`")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::slurm::queries::sacctmgr::Word;

    fn words(text: &str) -> Vec<String> {
        let lines = parse(text).flat_map(|(_, line)| line.unwrap().words);
        lines
            .map(|word| Word::parse(&word).value.to_owned())
            .collect()
    }

    #[test]
    fn only_some_colons_separate_words() {
        let line = "User - ada:MaxWall=1:30:00:GrpTRES=cpu=1,gres/gpu:a100=2:Comment='a:b # c'::Org=o'neil # d:e";
        assert_eq!(
            words(line),
            [
                "ada",
                "1:30:00",
                "cpu=1,gres/gpu:a100=2",
                "a:b # c",
                "o'neil"
            ]
        );
    }

    #[test]
    fn lines_keep_their_numbers() {
        let text = "\u{feff}# a \\\r\n\r\nuser - a:\\\r\n QOS=b\r\nUser - 'b\nUsers - c\nUser - ''";
        let lines = Vec::from_iter(parse(text).map(|(number, line)| (number, line.is_ok())));
        assert_eq!(lines, [(3, true), (5, false), (6, false), (7, false)]);
    }

    #[test]
    fn a_comment_hides_no_lines_that_end_in_a_carriage_return() {
        let (number, line) = parse("# a dump\rCluster - tux\r").next().unwrap();
        assert!(number == 1 && line.unwrap_err().contains("carriage return"));
    }

    proptest! {
        #[test]
        fn a_text_reads_as_it_is_written(text in r#"[a1é :#,=\\'"-]{0,12}"#, other in r"[a :#\\']{0,6}") {
            let line = format!("Account - 'a':Description={}:Organization={}", quoted(&text), quoted(&other));
            let text = if text.contains('"') { text.replace('\'', "`") } else { text };
            prop_assert_eq!(words(&line), ["a".to_owned(), text, other]);
        }

        #[test]
        fn any_line_is_refused_or_has_a_name(text in r#"(User - |QOS-|gres/|[é1 :#=,\\'"\r\n]){0,16}"#) {
            for line in parse(&text).filter_map(|(_, line)| line.ok()) {
                prop_assert!(!line.words.is_empty() && line.words.iter().all(|word| !word.trim().is_empty()));
            }
        }
    }
}
