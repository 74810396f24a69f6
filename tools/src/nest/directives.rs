//! The options in a script's `#BANYAN` and `#SBATCH` lines.

use bstr::ByteSlice;

const MARKS: [&str; 2] = ["#BANYAN", "#SBATCH"];

/// The words of one line.
#[derive(Debug, PartialEq)]
pub struct Directive {
    pub line: usize,
    pub words: Vec<String>,
}

/// The number of a line, and what is wrong with it.
type Fault = (usize, &'static str);

/// The mark of a directive, and what follows it.
fn marked(line: &[u8]) -> Option<(&'static str, &[u8])> {
    let found =
        (MARKS.into_iter()).find_map(|mark| Some((mark, line.strip_prefix(mark.as_bytes())?)));
    found.filter(|(_, rest)| {
        (rest.chars().next()).is_none_or(|next| next.is_whitespace() || next == '-')
    })
}

/// As for sbatch, directives count only up to the first line that is neither blank nor a comment.
fn is_heading((_, text): &(usize, &[u8])) -> bool {
    matches!(text.trim_ascii_start().first(), None | Some(b'#'))
}

/// The numbered lines in which directives count, without their ends.
pub fn heading(script: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    (1..).zip(script.lines()).take_while(is_heading)
}

/// The line and the mark of the first directive that counts.
pub fn first(script: &[u8]) -> Option<(usize, &'static str)> {
    heading(script).find_map(|(line, text)| Some((line, marked(text)?.0)))
}

/// It also gives the number of the first directive that comes too late.
pub fn read(script: &[u8]) -> Result<(Vec<Directive>, Option<usize>), Fault> {
    let (mut lines, mut directives) = ((1..).zip(script.lines()), Vec::new());
    for (line, text) in lines.by_ref().take_while(is_heading) {
        if let Some((_, rest)) = marked(text) {
            let words = split(rest).map_err(|fault| (line, fault))?;
            directives.push(Directive { line, words });
        }
    }
    Ok((
        directives,
        lines
            .find(|(_, text)| marked(text).is_some())
            .map(|(line, _)| line),
    ))
}

/// Unlike a shell, sbatch also takes a `#` within a word for the start of a comment.
fn split(text: &[u8]) -> Result<Vec<String>, &'static str> {
    let (mut quote, mut is_escaped, mut end) = (None, false, text.len());
    for (at, _, character) in text.char_indices() {
        match character {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = quote != Some('\''),
            '\'' | '"' if quote.is_none() => quote = Some(character),
            _ if quote.is_some() => quote = quote.filter(|&open| open != character),
            '#' => {
                end = at;
                break;
            }
            _ if character.is_whitespace() && !character.is_ascii() => {
                return Err("it has a no-break or other special space; type a plain one");
            }
            _ => {}
        }
    }
    let text = (text[..end].to_str()).map_err(|_| "it is not UTF-8; save the script as that")?;
    shlex::split(text).ok_or("a quote is never closed")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn directives_stand_at_the_start_of_lines_before_the_first_command() {
        let script = "#!/bin/sh\n#SBATCH -J 'a b' # why\n\n  # note\n##SBATCH -N 9\n #SBATCH -N 9\n\
                      #SBATCHED\n#BANYAN-o x\\#y#z\necho\n#SBATCH -N 9\n";
        let (directives, late) = read(script.as_bytes()).unwrap();
        let found = Vec::from_iter(directives.iter().map(|it| (it.line, it.words.join("|"))));
        assert_eq!(
            (found, late),
            (vec![(2, "-J|a b".into()), (8, "-o|x#y".into())], Some(10))
        );
        assert_eq!(
            read(b"#!/bin/sh\n#SBATCH -J \"a"),
            Err((2, "a quote is never closed"))
        );
    }

    #[test]
    fn what_only_looks_right_is_named() {
        for (line, cause) in [
            ("#SBATCH\u{a0}-n 2".as_bytes(), "no-break"),
            ("#SBATCH -o out\u{a0}".as_bytes(), "no-break"),
            (b"#SBATCH -o caf\xe9", "UTF-8"),
        ] {
            assert!(read(line).unwrap_err().1.contains(cause), "{line:?}");
        }
        assert!(read(b"#SBATCH -J 'a\xc2\xa0b' # caf\xe9\xc2\xa0").is_ok());
    }

    proptest! {
        #[test]
        fn quoted_words_are_read_back(words in prop::collection::vec("[a-z '\"#$=é-]{0,6}", 0..4)) {
            let line = shlex::try_join(words.iter().map(String::as_str)).unwrap();
            let (directives, _) = read(format!("#!/bin/sh\n#SBATCH {line}\n").as_bytes()).unwrap();
            prop_assert_eq!(directives, [Directive { line: 2, words }]);
        }
    }
}
