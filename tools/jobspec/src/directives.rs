//! Finding a script's `#BANYAN` and `#SBATCH` lines, and splitting them into words.

use bstr::ByteSlice;

use crate::Frontend;

const PREFIXES: [&str; 2] = ["#BANYAN", "#SBATCH"];

/// One `#BANYAN` or `#SBATCH` line.
#[derive(Debug, PartialEq)]
pub struct Directive {
    /// The line's number, from 1.
    pub line: usize,
    /// Whether the prefix is `#SBATCH`.
    pub is_sbatch: bool,
    /// The words after the prefix, without their quotes.
    pub words: Vec<String>,
}

impl Directive {
    /// Whether the line begins the next component of a heterogeneous job.
    pub fn is_separator(&self) -> bool {
        matches!(&self.words[..], [word] if ["hetjob", "packjob"].contains(&&*word.to_ascii_lowercase()))
    }
}

/// The number of a line, and what is wrong with it.
type DirectiveError = (usize, &'static str);

/// If `line` is a directive, returns its prefix and the rest of the line.
fn split_prefix(line: &[u8]) -> Option<(&'static str, &[u8])> {
    let found = (PREFIXES.into_iter())
        .find_map(|prefix| Some((prefix, line.strip_prefix(prefix.as_bytes())?)));
    found.filter(|(_, rest)| {
        (rest.chars().next()).is_none_or(|next| next.is_whitespace() || next == '-')
    })
}

/// Whether the line has directives for the site's staging programs, which are not options.
pub fn is_for_burst_buffer(line: &[u8]) -> bool {
    line.starts_with(b"#BB ") || line.starts_with(b"#BB\t")
}

/// As for sbatch, directives count only up to the first line that is neither blank nor a comment.
fn is_header_line((_, text): &(usize, &[u8])) -> bool {
    matches!(text.trim_ascii_start().first(), None | Some(b'#'))
}

/// The numbered lines before the script's first command, without their line endings.
pub fn header_lines(script: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    (1..).zip(script.lines()).take_while(is_header_line)
}

/// The line number and the prefix of the first directive in the script's header.
pub fn first(script: &[u8]) -> Option<(usize, &'static str)> {
    header_lines(script).find_map(|(line, text)| Some((line, split_prefix(text)?.0)))
}

/// The beginning of a message about a line of the script `name`.
pub fn location(name: &str, line: usize) -> String {
    format!("{name}, line {line}: ")
}

/// Returns the directives in the header of the script `name`, and warns if there are more after it.
pub fn read_and_warn(
    script: &[u8],
    name: &str,
    frontend: Frontend,
) -> Result<Vec<Directive>, String> {
    let (directives, late_line) =
        read(script).map_err(|(line, error)| location(name, line) + error)?;
    if let Some(line) = late_line {
        (frontend.warn)(&(location(name, line) + "ignoring a directive after the first command"));
    }
    Ok(directives)
}

/// Returns the directives in the script's header, and the line number of the first one after the header.
fn read(script: &[u8]) -> Result<(Vec<Directive>, Option<usize>), DirectiveError> {
    let (mut lines, mut directives) = ((1..).zip(script.lines()), Vec::new());
    for (line, text) in lines.by_ref().take_while(is_header_line) {
        if let Some((prefix, rest)) = split_prefix(text) {
            let words = split(rest).map_err(|error| (line, error))?;
            directives.push(Directive {
                line,
                is_sbatch: prefix == "#SBATCH",
                words,
            });
        }
    }
    let late = lines.find(|(_, text)| split_prefix(text).is_some() || is_for_burst_buffer(text));
    Ok((directives, late.map(|(line, _)| line)))
}

/// Splits a directive into words. As in sbatch, and unlike in a shell, a `#` inside a word also starts a
/// comment.
fn split(text: &[u8]) -> Result<Vec<String>, &'static str> {
    let (mut quote, mut is_escaped, mut end) = (None, false, text.len());
    for (offset, _, character) in text.char_indices() {
        match character {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = quote != Some('\''),
            '\'' | '"' if quote.is_none() => quote = Some(character),
            _ if quote.is_some() => quote = quote.filter(|&open| open != character),
            '#' => {
                end = offset;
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
    fn a_line_for_the_burst_buffer_can_come_too_late_too() {
        let (directives, late) = read(b"#!/bin/sh\n#BB 1G\ntrue\n#BB in=/a\n").unwrap();
        assert_eq!((directives.len(), late), (0, Some(4)));
    }

    #[test]
    fn directives_stand_at_the_start_of_lines_before_the_first_command() {
        let script = "#!/bin/sh\n#SBATCH -J 'a b' # why\n\n  # note\n##SBATCH -N 9\n #SBATCH -N 9\n\
                      #SBATCHED\n#BANYAN-o x\\#y#z\necho\n#SBATCH -N 9\n";
        let (directives, late) = read(script.as_bytes()).unwrap();
        let found = Vec::from_iter(
            directives
                .iter()
                .map(|directive| (directive.line, directive.words.join("|"))),
        );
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
            prop_assert_eq!(directives, [Directive { line: 2, is_sbatch: true, words }]);
        }
    }
}
