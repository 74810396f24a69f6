//! A command's table of options, from which come its parser, its input variables and its help.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::time::Duration;

use super::cluster::Cluster;
use super::sizes;
use super::values;
use crate::console;
use crate::failure::{Context, Failure, Outcome};
use crate::runtime::block_on;
use crate::slurm::getopt::{self, OptionSpec, Order, Takes};
use crate::slurm::{cluster_name, clusters};

/// What a command does with one of Slurm's options.
#[derive(Clone, Copy)]
pub enum Support {
    /// It has the effect that this text describes.
    Does(&'static str),
    /// It cannot change a result here.
    Accepted,
    /// It is an error, for this reason.
    Refused(&'static str),
}

/// One option: its form, its letter or a space, its input variable or an empty string, and its support. The
/// form is like `all`, `user|users=LIST` or `jobs[=LIST]`, and the code knows the option by its first name.
pub type Row = (&'static str, char, &'static str, Support);

/// The support of `--json` and `--yaml`.
pub const NO_JSON: Support =
    Support::Refused("`banyan jobs --json` and `banyan nodes --json` print Banyan's own JSON");

/// The options that every command has, unless its own table has one of the same name.
#[rustfmt::skip]
const COMMON: [Row; 4] = [
    ("help", ' ', "", Support::Does("Print this help")),
    ("usage", ' ', "", Support::Accepted),
    ("verbose", 'v', "", Support::Accepted),
    ("version", 'V', "", Support::Does("Print the version")),
];

/// The command line of one command.
pub struct Syntax {
    /// The command's name.
    pub name: &'static str,
    /// What follows the options in the line of usage, and then any further lines of help.
    pub operands: &'static str,
    /// The command's own options.
    pub options: &'static [Row],
}

/// The options and operands that a command was given.
#[derive(Clone)]
pub struct Options {
    /// Those from input variables come first, and are left out if the command line has them too.
    given: Vec<(&'static str, String)>,
    /// The other words.
    pub operands: Vec<String>,
}

impl Syntax {
    /// Parses `words` and runs `command` for each cluster of `-M`, unless they ask only for the help or the version.
    pub fn run(
        &self,
        words: Vec<OsString>,
        command: impl AsyncFn(Options, Cluster) -> Outcome,
    ) -> Outcome {
        let options = self.parse(words)?;
        if options.has("help") || options.has("usage") {
            return console::print(self.help());
        } else if options.has("version") {
            return crate::slurm::print_version();
        }
        // `None` stands for the instance itself.
        let mut children = Vec::new();
        for name in options.list("clusters") {
            let child = clusters::is_child(name).then_some(name);
            children.extend((!children.contains(&child)).then_some(child));
        }
        children.extend(children.is_empty().then_some(None));
        if children.len() > 1 && (self.name == "scontrol" || options.has("iterate")) {
            return Err(Failure::new("only one cluster can be used at a time"));
        }
        sizes::set_units(options.value("units"), options.has("noconvert"))?;
        block_on(async {
            for name in children.iter().flatten() {
                let message = |known| format!("No cluster '{name}' known by database; {known}");
                clusters::require_child(&Cluster::current().instances, name, message).await?;
            }
            let mut worst = Ok(());
            for (index, child) in children.into_iter().enumerate() {
                if index > 0 && ["sinfo", "squeue", "sshare"].contains(&self.name) {
                    console::print("\n")?;
                }
                clusters::set_addressed_child(child);
                let outcome = command(options.clone(), Cluster::current().or_child(child)).await;
                worst = Failure::worse(worst, outcome);
            }
            worst
        })
    }

    fn rows(&self) -> impl Iterator<Item = &Row> {
        let is_new = |common: &&Row| self.options.iter().all(|own| own.0 != common.0);
        self.options.iter().chain(COMMON.iter().filter(is_new))
    }

    fn parse(&self, words: Vec<OsString>) -> Outcome<Options> {
        let specs = self.rows().flat_map(|&(form, letter, ..)| {
            let letter = Some(letter).filter(|&letter| letter != ' ');
            names(form).map(move |name| (name, letter, takes(form)))
        });
        let specs = Vec::<OptionSpec>::from_iter(specs);
        let arguments = getopt::parse(&specs, Order::Mixed, words).map_err(|message| {
            console::warn(&message);
            complain(&format!(
                "Try \"{} --help\" for more information",
                self.name
            ))
        })?;
        let text = |word: OsString| word.to_string_lossy().into_owned();
        let mut given = Vec::new();
        for (name, value) in arguments.options {
            let row = self.rows().find(|row| names(row.0).any(|own| own == name));
            given.extend(row.map(|row| (row, value.map(text).unwrap_or_default())));
        }
        for row in self.rows().filter(|row| !row.2.is_empty()) {
            let is_off = |value: &String| {
                let words = ["0", "f", "false", "no"];
                value.is_empty()
                    || takes(row.0) == Takes::Nothing
                        && words.iter().any(|word| value.eq_ignore_ascii_case(word))
            };
            if let Some(value) = std::env::var_os(row.2).map(text)
                && !is_off(&value)
                && given.iter().all(|(other, _)| other.0 != row.0)
            {
                given.insert(0, (row, value));
            }
        }
        let given = given.into_iter().map(|(&(form, .., support), value)| {
            let name = names(form).next().unwrap_or_default();
            match support {
                Support::Refused(reason) => {
                    Err(Failure::new(format!("--{name} is not supported: {reason}")))
                }
                Support::Does(_) | Support::Accepted => Ok((name, value)),
            }
        });
        Ok(Options {
            given: given.collect::<Outcome<_>>()?,
            operands: arguments.operands.into_iter().map(text).collect(),
        })
    }

    /// The text of `--help`.
    pub fn help(&self) -> String {
        let mut help = format!("Usage: {} [OPTIONS] {}\n\n", self.name, self.operands);
        let (mut accepted, mut refused) = (Vec::new(), Vec::new());
        for &(form, letter, _, support) in self.rows() {
            let name = format!("--{}", names(form).next().unwrap_or_default());
            match support {
                Support::Does(effect) => {
                    let letter = match letter {
                        ' ' => String::new(),
                        letter => format!("-{letter},"),
                    };
                    let long = name + form.find(['=', '[']).map_or("", |start| &form[start..]);
                    help += &format!("  {letter:3} {long:24} {effect}\n");
                }
                Support::Accepted => accepted.push(name),
                Support::Refused(_) => refused.push(name),
            }
        }
        for (title, names) in [("Also accepted", accepted), ("Not supported", refused)] {
            if !names.is_empty() {
                help += &format!("\n{title}: {}\n", names.join(" "));
            }
        }
        help
    }
}

fn names(form: &'static str) -> impl Iterator<Item = &'static str> {
    form.split(['=', '['])
        .take(1)
        .flat_map(|names| names.split('|'))
}

fn takes(form: &str) -> Takes {
    match (form.contains('['), form.contains('=')) {
        (true, _) => Takes::OptionalValue,
        (false, true) => Takes::Value,
        (false, false) => Takes::Nothing,
    }
}

impl Options {
    /// Whether the option was given.
    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// The last value of the option. It is empty if the option was given without one.
    pub fn value(&self, name: &str) -> Option<&str> {
        Some(self.last_of(&[name])?.1)
    }

    /// Whichever of these options was given last, with its value.
    pub fn last_of(&self, names: &[&str]) -> Option<(&'static str, &str)> {
        let (name, value) = self.given.iter().rfind(|(name, _)| names.contains(name))?;
        Some((name, value))
    }

    /// Each use of one of these options, in order, with its value.
    pub fn all_of(&self, names: &[&str]) -> impl Iterator<Item = (&'static str, &str)> {
        let given = self.given.iter().filter(|(name, _)| names.contains(name));
        given.map(|(name, value)| (*name, value.as_str()))
    }

    /// The items of all values of an option that takes a list.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.given.iter().filter(|(other, _)| *other == name);
        values.flat_map(|(_, value)| split_list(value)).collect()
    }

    /// Parses the option's last value, if it was given.
    pub fn parsed<T, E: std::fmt::Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Outcome<Option<T>> {
        let value = self.value(name).map(|text| {
            parse(text).map_err(|error| Failure::new(format!("Invalid --{name} {text}: {error}")))
        });
        value.transpose()
    }

    /// Calls `print` once, or with `--iterate` for ever. It gets the lines that come before the header, such as
    /// the cluster's name and the time.
    pub async fn print_listing(&self, print: impl AsyncFn(String) -> Outcome) -> Outcome {
        let interval = self.parsed("iterate", str::parse::<std::num::NonZeroU32>)?;
        loop {
            let mut text = String::new();
            if !self.has("noheader") && (interval.is_some() || self.has("long")) {
                text += &format!("{}\n", values::date_line());
            }
            if !self.has("noheader") && self.has("clusters") {
                text += &format!("CLUSTER: {}\n", cluster_name());
            }
            print(text).await?;
            let Some(seconds) = interval else {
                return Ok(());
            };
            console::print("\n")?;
            tokio::time::sleep(Duration::from_secs(seconds.get().into())).await;
        }
    }
}

/// Whether `name` begins with `word`, in either case.
pub fn begins(name: &str, word: &str) -> bool {
    (name.get(..word.len())).is_some_and(|start| start.eq_ignore_ascii_case(word))
}

/// The first of `keywords` that `word` abbreviates. Each comes with the length of its shortest abbreviation.
pub fn keyword(word: &str, keywords: &[(&'static str, usize)]) -> Option<&'static str> {
    let matches =
        |&&(name, shortest): &&(&str, usize)| word.len() >= shortest && begins(name, word);
    keywords.iter().find(matches).map(|&(name, _)| name)
}

/// The failure for something of Slurm's that Banyan lacks.
pub fn unsupported(what: &str) -> Failure {
    Failure::new(format!("{what} is not supported by Banyan"))
}

/// Runs each line of standard input as a command, until `execute` breaks. The status is that of the last
/// failure.
pub async fn read_commands(
    program: &str,
    mut execute: impl AsyncFnMut(&[String]) -> Outcome<ControlFlow<()>>,
) -> Outcome {
    let (mut outcome, mut words) = (Ok(()), Vec::new());
    loop {
        if std::io::stdin().is_terminal() {
            console::print(format!("{program}: "))?;
        }
        let mut line = String::new();
        if (std::io::stdin().read_line(&mut line)).cannot("read a command")? == 0 {
            return outcome;
        } else if line.trim() != "!!" {
            words = shlex::split(&line).unwrap_or(vec![line]);
        }
        if words.is_empty() {
            continue;
        }
        match execute(&words).await {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(())) => return outcome,
            Err(failure) => {
                (failure.message.iter()).for_each(|message| report_error(message));
                outcome = Err(Failure::silent(failure.status));
            }
        }
    }
}

/// Splits a list at the commas that are not inside brackets, and leaves out empty items.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let items = list.split(move |c| {
        is_inside = c == '[' || (is_inside && c != ']');
        c == ',' && !is_inside
    });
    items.map(str::trim).filter(|item| !item.is_empty())
}

/// Writes a line to standard error without the command's name, as Slurm does with some errors, and returns a
/// failure with status 1.
pub fn complain(line: &str) -> Failure {
    let line = console::escape(line) + "\n";
    // There is nowhere left to report that this failed.
    let _ = console::write(banyan_api::stream::OutputChannel::Stderr, line.as_bytes());
    Failure::silent(1)
}

/// Writes `NAME: fatal: MESSAGE` to standard error, and returns a failure with status 1.
pub fn fatal(message: &str) -> Failure {
    console::warn(&format!("fatal: {message}"));
    Failure::silent(1)
}

/// Writes `NAME: error: MESSAGE` to standard error, for an error after which the command goes on.
pub fn report_error(message: &str) {
    console::warn(&format!("error: {message}"));
}
