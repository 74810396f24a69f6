//! Splits a command line into options and operands as `getopt_long` does, which Slurm's commands use.

use std::ffi::OsString;

use lexopt::Arg;

/// Whether an option has a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Takes {
    /// It has none.
    Nothing,
    /// It must have one, in the same word or in the next.
    Value,
    /// It may have one, but only in the same word, as in `-K1` or `--nice=5`.
    OptionalValue,
}

/// One option of a command: its long name, its letter, and whether it has a value.
pub type OptionSpec = (&'static str, Option<char>, Takes);

/// Where a command's options may stand.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// Anywhere, also after operands.
    Mixed,
    /// Only before the first operand, because the operands are another command.
    OptionsFirst,
}

/// A parsed command line.
#[derive(Debug, Default, PartialEq)]
pub struct Arguments {
    /// The options in the order given, each by its full long name, with its value.
    pub options: Vec<(&'static str, Option<OsString>)>,
    /// The other words.
    pub operands: Vec<OsString>,
}

/// Parses `words`, which do not include the command's name. A long option may be shortened to any unique
/// prefix. The error is the message of `getopt_long`, without the command's name.
pub fn parse(
    specs: &[OptionSpec],
    order: Order,
    words: impl IntoIterator<Item = OsString>,
) -> Result<Arguments, String> {
    let (mut parser, mut arguments) = (lexopt::Parser::from_args(words), Arguments::default());
    parser.set_short_equals(false);
    while let Some(word) = parser.next().map_err(|error| error.to_string())? {
        let (&(long, _, takes), letter) = match word {
            Arg::Short(letter) => {
                let spec = specs.iter().find(|spec| spec.1 == Some(letter));
                (
                    spec.ok_or(format!("invalid option -- '{letter}'"))?,
                    Some(letter),
                )
            }
            Arg::Long(prefix) => (find_long(specs, prefix)?, None),
            Arg::Value(operand) => {
                arguments.operands.push(operand);
                if order == Order::OptionsFirst {
                    (arguments.operands).extend(parser.raw_args().into_iter().flatten());
                }
                continue;
            }
        };
        let value = match (takes, letter) {
            (Takes::Nothing, None) if parser.optional_value().is_some() => {
                return Err(format!("option '--{long}' doesn't allow an argument"));
            }
            (Takes::Nothing, _) => None,
            (Takes::OptionalValue, _) => parser.optional_value(),
            (Takes::Value, _) => Some(parser.value().map_err(|_| match letter {
                Some(letter) => format!("option requires an argument -- '{letter}'"),
                None => format!("option '--{long}' requires an argument"),
            })?),
        };
        arguments.options.push((long, value));
    }
    Ok(arguments)
}

fn find_long<'a>(specs: &'a [OptionSpec], prefix: &str) -> Result<&'a OptionSpec, String> {
    let matches = Vec::from_iter(specs.iter().filter(|spec| spec.0.starts_with(prefix)));
    match (matches.iter().find(|spec| spec.0 == prefix), &matches[..]) {
        (Some(spec), _) | (None, [spec]) => Ok(spec),
        (None, []) => Err(format!("unrecognized option '--{prefix}'")),
        (None, _) => {
            let names = String::from_iter(matches.iter().map(|spec| format!(" '--{}'", spec.0)));
            Err(format!(
                "option '--{prefix}' is ambiguous; possibilities:{names}"
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPECS: [OptionSpec; 4] = [
        ("jobs", Some('j'), Takes::OptionalValue),
        ("noheader", Some('h'), Takes::Nothing),
        ("node", None, Takes::Value),
        ("nodelist", Some('w'), Takes::Value),
    ];

    /// The result as one line: each option as `name=value`, and then the operands.
    fn read(order: Order, line: &str) -> Result<String, String> {
        let arguments = parse(&SPECS, order, line.split(' ').map(OsString::from))?;
        let options = (arguments.options.into_iter())
            .map(|(name, value)| format!("{name}={}", value.unwrap_or_default().display()));
        let operands = arguments
            .operands
            .iter()
            .map(|word| word.display().to_string());
        Ok(Vec::from_iter(options.chain(operands)).join(" "))
    }

    #[test]
    fn prefixes_clusters_and_optional_values_are_read() {
        let read = |line| read(Order::Mixed, line).unwrap();
        assert_eq!(
            read("-hw=n1 --job 7 -j8"),
            "noheader= nodelist==n1 jobs= jobs=8 7"
        );
        assert_eq!(read("--node -h --nodel=a -- -h"), "node=-h nodelist=a -h");
    }

    #[test]
    fn a_command_keeps_its_own_options() {
        assert_eq!(
            read(Order::OptionsFirst, "-h ls -w --").unwrap(),
            "noheader= ls -w --"
        );
    }

    #[test]
    fn errors_are_those_of_getopt() {
        for (line, message) in [
            ("-x", "invalid option -- 'x'"),
            ("--x", "unrecognized option '--x'"),
            ("-w", "option requires an argument -- 'w'"),
            ("--noh=1", "option '--noheader' doesn't allow an argument"),
            (
                "--nod",
                "option '--nod' is ambiguous; possibilities: '--node' '--nodelist'",
            ),
        ] {
            assert_eq!(read(Order::Mixed, line), Err(message.into()));
        }
    }
}
