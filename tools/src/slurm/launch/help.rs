//! `--help` and `--usage`, from the table of options and the native options' own help.

use banyan_jobspec::OptionParser;
use clap::Args;

use super::Program;
use super::table::{Row, Treatment};
use crate::slurm::getopt::Takes;

/// Where the descriptions of the options begin.
const HELP_COLUMN: usize = 32;
const LINE_WIDTH: usize = 100;

fn synopsis(program: Program) -> String {
    let operands = match program {
        Program::Sbatch => "[SCRIPT [ARG...]]",
        Program::Srun => "COMMAND [ARG...]",
        Program::Salloc => "[COMMAND [ARG...]]",
    };
    format!("Usage: {} [OPTION...] {operands}\n", program.name())
}

/// What the option does, or `None` if it does nothing or is refused. `T` has the native options.
fn describe<T: Args>(parser: &OptionParser<T>, &Row(name, .., treatment): &Row) -> Option<String> {
    match treatment {
        Treatment::Native | Treatment::JobOnly => {
            Some(parser.option(name)?.get_help()?.to_string())
        }
        Treatment::Own(text) => Some(text.into()),
        Treatment::Alias(other) => Some(format!("The same as --{other}")),
        Treatment::NoEffect | Treatment::Only(_) | Treatment::Refused(_) => None,
    }
}

/// Fills lines with `words`. All lines but the first are indented to `column`, where the first is to begin.
fn fill(column: usize, words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let (mut text, mut width) = (String::new(), column);
    for word in words {
        let word = word.as_ref();
        if width > column && width + word.len() >= LINE_WIDTH {
            (text, width) = (format!("{text}\n{:column$}", ""), column);
        } else if width > column {
            (text, width) = (text + " ", width + 1);
        }
        (text, width) = (text + word, width + word.len());
    }
    text + "\n"
}

fn list<'a>(rows: impl IntoIterator<Item = &'a Row>) -> String {
    let names = rows.into_iter().map(|row| format!("--{}", row.0));
    format!("  {}", fill(2, names))
}

/// The text of `--usage`.
pub fn usage<T: Args>(program: Program) -> String {
    let parser = OptionParser::<T>::default();
    let rows = program.rows();
    synopsis(program) + &list(rows.filter(|row| describe(&parser, row).is_some()))
}

/// The text of `--help`.
pub fn help<T: Args>(program: Program) -> String {
    let (parser, mut text) = (OptionParser::<T>::default(), synopsis(program) + "\n");
    let (mut accepted, mut refused) = (Vec::new(), Vec::new());
    for row @ &Row(name, letter, takes, _, treatment) in program.rows() {
        let Some(description) = describe(&parser, row) else {
            match treatment {
                Treatment::NoEffect => accepted.push(row),
                _ => refused.push(row),
            }
            continue;
        };
        let letter = letter.map_or("   ".into(), |letter| format!("-{letter},"));
        let value = match takes {
            Takes::Nothing => "",
            Takes::Value => "=VALUE",
            Takes::OptionalValue => "[=VALUE]",
        };
        let flag = format!("  {letter} --{name}{value}");
        text += &format!("{flag:<0$} ", HELP_COLUMN - 1);
        text += &fill(HELP_COLUMN, description.split_whitespace());
    }
    format!(
        "{text}\nAccepted, and without effect here:\n{}\nRefused, unless they ask for what happens anyway:\n{}",
        list(accepted),
        list(refused)
    )
}
