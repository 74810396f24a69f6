//! Options from several sources, laid over each other and parsed as one command line.
//!
//! So an option is defined once, and means the same in a variable, in a line of JSON and when typed.

use std::ffi::{OsStr, OsString};
use std::marker::PhantomData;

use bstr::ByteSlice;
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, Id};

use crate::cli;

/// The options from one source.
#[derive(Default)]
pub struct Layer(Vec<Setting>);

struct Setting {
    id: Id,
    /// As they would be typed. With none, the option is unset whatever lower layers say.
    words: Vec<OsString>,
    /// The variable that it came from.
    variable: Option<String>,
}

/// Building one costs far more than using it.
pub struct Parser<T> {
    command: Box<Command>,
    parsed: PhantomData<fn() -> T>,
}

impl Layer {
    /// Gives an option its values, or a command its words.
    pub fn set<V: AsRef<OsStr>>(&mut self, arg: &Arg, values: impl IntoIterator<Item = V>) {
        let prefix = arg.get_long().map(|long| format!("--{long}="));
        let word = |value: V| {
            OsString::from_iter([prefix.as_deref().unwrap_or("").as_ref(), value.as_ref()])
        };
        self.push(arg, values.into_iter().map(word).collect());
    }

    /// Takes back what lower layers say of an option.
    pub fn unset(&mut self, arg: &Arg) {
        self.push(arg, Vec::new());
    }

    /// Says where the latest setting came from.
    pub fn credit(&mut self, variable: &str) {
        if let Some(setting) = self.0.last_mut() {
            setting.variable = Some(variable.to_owned());
        }
    }

    pub fn has(&self, id: &str) -> bool {
        self.0
            .iter()
            .any(|setting| setting.id == id && !setting.words.is_empty())
    }

    /// The first word of the operands of that id.
    pub fn first_operand(&self, id: &str) -> Option<&OsString> {
        self.0
            .iter()
            .find(|setting| setting.id == id)?
            .words
            .first()
    }

    /// What an option was last given.
    pub fn value(&self, id: &str) -> Option<&[u8]> {
        let word = self
            .0
            .iter()
            .rfind(|setting| setting.id == id)?
            .words
            .last()?;
        Some(word.as_encoded_bytes().split_once_str("=")?.1)
    }

    pub fn remove(&mut self, id: &str) {
        self.0.retain(|setting| setting.id != id);
    }

    fn push(&mut self, arg: &Arg, words: Vec<OsString>) {
        self.0.push(Setting {
            id: arg.get_id().clone(),
            words,
            variable: None,
        });
    }
}

impl<T: Args> Default for Parser<T> {
    fn default() -> Self {
        let command = Command::new("banyan").no_binary_name(true);
        let mut command = T::augment_args(command.disable_help_flag(true)).args_override_self(true);
        command.build();
        Self {
            command: Box::new(command),
            parsed: PhantomData,
        }
    }
}

impl<T: Args> Parser<T> {
    pub fn options(&self) -> impl Iterator<Item = &Arg> {
        self.command.get_arguments()
    }

    /// The option of that long name.
    pub fn option(&self, long: &str) -> Option<&Arg> {
        self.options().find(|arg| arg.get_long() == Some(long))
    }

    /// Gives an option without a value, or else its opposite if it has one, as `--requeue` does.
    pub fn switch(&self, layer: &mut Layer, arg: &Arg, is_on: bool) {
        let long = arg.get_long().unwrap_or_default();
        if is_on {
            let word = arg
                .get_short()
                .map_or(format!("--{long}"), |short| format!("-{short}"));
            return layer.push(arg, vec![word.into()]);
        }
        match self.option(&format!("no-{long}")) {
            Some(opposite) => self.switch(layer, opposite, true),
            None => layer.unset(arg),
        }
    }

    /// What was typed for `T`.
    pub fn typed(&self, matches: &ArgMatches) -> Layer {
        let mut layer = Layer::default();
        for arg in self.options() {
            let id = arg.get_id().as_str();
            match matches.value_source(id) {
                Some(ValueSource::CommandLine) if arg.get_action().takes_values() => {
                    layer.set(arg, matches.get_raw(id).into_iter().flatten())
                }
                Some(ValueSource::CommandLine) => self.switch(&mut layer, arg, true),
                _ => {}
            }
        }
        layer
    }

    /// The options among some words of a command line.
    pub fn words(&mut self, words: &[String]) -> Result<Layer, String> {
        let matches = self.command.try_get_matches_from_mut(words);
        Ok(self.typed(&matches.map_err(|error| cli::complaint(&error))?))
    }

    /// One layer in which `upper` wins over `lower`.
    pub fn merge(&self, mut lower: Layer, upper: Layer) -> Layer {
        lower.0.retain(|it| !self.is_covered(it, &upper));
        lower.0.extend(upper.0);
        lower
    }

    /// Parses `upper`, and what it leaves of `lower`.
    pub fn parse(&mut self, lower: &Layer, upper: &Layer) -> Result<T, String> {
        let left = lower.0.iter().filter(|it| !self.is_covered(it, upper));
        let settings = Vec::from_iter(left.chain(&upper.0));
        let operand = self.command.get_positionals().next().map(Arg::get_id);
        let (operands, options): (Vec<&Setting>, Vec<&Setting>) =
            settings.iter().partition(|it| Some(&it.id) == operand);
        let end_of_options = OsString::from("--");
        let words = (options.iter().flat_map(|it| &it.words))
            .chain([&end_of_options])
            .chain(operands.iter().flat_map(|it| &it.words));
        (self.command.try_get_matches_from_mut(words))
            .and_then(|mut matches| T::from_arg_matches_mut(&mut matches))
            .map_err(|error| self.explain(&error, &settings))
    }

    /// Whether `upper` has the same option, or one that excludes it.
    fn is_covered(&self, setting: &Setting, upper: &Layer) -> bool {
        let excludes = |a: &Id, b: &Id| {
            let rivals = self.arg(a).map(|a| self.command.get_arg_conflicts_with(a));
            rivals.iter().flatten().any(|rival| rival.get_id() == b)
        };
        upper.0.iter().any(|Setting { id, words, .. }| {
            *id == setting.id
                || !words.is_empty() && (excludes(id, &setting.id) || excludes(&setting.id, id))
        })
    }

    pub fn arg(&self, id: impl AsRef<str>) -> Option<&Arg> {
        self.options().find(|arg| arg.get_id() == id.as_ref())
    }

    fn explain(&self, error: &clap::Error, settings: &[&Setting]) -> String {
        let blamed = error.get(ContextKind::InvalidArg).map(ToString::to_string);
        let mut culprits = (settings.iter().rev())
            .filter(|setting| self.arg(&setting.id).map(Arg::to_string) == blamed);
        match culprits.next().and_then(|it| it.variable.as_ref()) {
            Some(variable) => format!("in the variable {variable}: {}", cli::complaint(error)),
            None => cli::complaint(error),
        }
    }
}
