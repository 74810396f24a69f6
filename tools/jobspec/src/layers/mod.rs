//! Merging options from several sources, and parsing the result as one command line.
//!
//! An option is thus defined once, and means the same in a variable, in a line of JSON and when typed.

mod json;

use std::ffi::{OsStr, OsString};
use std::marker::PhantomData;

use bstr::ByteSlice;
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, Id};

pub use self::json::{command_words, scalar_text};
use crate::values;

/// The options from one source, such as the command line. An upper layer overrides the lower ones.
#[derive(Clone, Default)]
pub struct Layer(Vec<Setting>);

/// One option of a [`Layer`].
#[derive(Clone)]
struct Setting {
    id: Id,
    /// The option as it would be typed, such as `--time=5`. An empty list unsets the option.
    words: Vec<OsString>,
    /// The environment variable that the option came from, for error messages.
    variable: Option<String>,
}

/// Builds and merges [`Layer`]s for the clap options `T`, and parses them into a `T`. Creating a parser
/// costs far more than using one, so reuse it.
pub struct OptionParser<T> {
    command: Box<Command>,
    parsed: PhantomData<fn() -> T>,
}

/// Whether the option's values add up to one list if a source repeats it, as those of `--mail-type` do.
fn is_cumulative(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append) && !arg.is_positional()
}

impl Layer {
    /// Sets the values of an option, or the words of a positional argument. The values of a cumulative option
    /// are added to its list.
    pub fn set<V: AsRef<OsStr>>(&mut self, arg: &Arg, values: impl IntoIterator<Item = V>) {
        if !is_cumulative(arg) {
            return self.set_words(arg, values);
        }
        let id = arg.get_id().as_str();
        let mut items = Vec::from_iter(self.text(id).map(OsString::from));
        items.extend(values.into_iter().map(|value| value.as_ref().to_owned()));
        self.remove(id);
        self.set_words(arg, [items.join(OsStr::new(","))]);
    }

    fn set_words<V: AsRef<OsStr>>(&mut self, arg: &Arg, values: impl IntoIterator<Item = V>) {
        let prefix = arg.get_long().map(|long| format!("--{long}="));
        let word = |value: V| {
            OsString::from_iter([prefix.as_deref().unwrap_or("").as_ref(), value.as_ref()])
        };
        self.push(arg, values.into_iter().map(word).collect());
    }

    /// Unsets an option, whatever lower layers say.
    pub fn unset(&mut self, arg: &Arg) {
        self.push(arg, Vec::new());
    }

    /// Records that the most recently added option came from `variable`.
    pub fn set_source_variable(&mut self, variable: &str) {
        if let Some(setting) = self.0.last_mut() {
            setting.variable = Some(variable.to_owned());
        }
    }

    /// Whether this layer sets the option `id`.
    pub fn has(&self, id: &str) -> bool {
        self.settings(id).any(|setting| !setting.words.is_empty())
    }

    /// Whether this layer sets or unsets the option `id`.
    pub fn mentions(&self, id: &str) -> bool {
        self.settings(id).next().is_some()
    }

    /// The first word of the positional argument `id`.
    pub fn first_operand(&self, id: &str) -> Option<&OsString> {
        self.settings(id).next()?.words.first()
    }

    /// All words of the positional argument `id`.
    pub(crate) fn operands(&self, id: &str) -> &[OsString] {
        self.settings(id)
            .next()
            .map_or(&[], |setting| &setting.words)
    }

    /// The last value that the option `id` was given.
    pub fn value(&self, id: &str) -> Option<&[u8]> {
        let word = self.settings(id).last()?.words.last()?;
        Some(word.as_encoded_bytes().split_once_str("=")?.1)
    }

    /// Like [`Self::value`], for a value in UTF-8.
    pub fn text(&self, id: &str) -> Option<&str> {
        self.value(id)?.to_str().ok()
    }

    /// Removes the option `id` from this layer. Unlike [`Self::unset`], this lets lower layers apply.
    pub fn remove(&mut self, id: &str) {
        self.0.retain(|setting| setting.id != id);
    }

    /// Removes the options whose ids `is_taken` selects, and returns them as a layer.
    pub(crate) fn take(&mut self, is_taken: impl Fn(&str) -> bool) -> Self {
        Self(
            self.0
                .extract_if(.., |setting| is_taken(setting.id.as_str()))
                .collect(),
        )
    }

    fn settings(&self, id: &str) -> impl Iterator<Item = &Setting> {
        self.0.iter().filter(move |setting| setting.id == id)
    }

    fn push(&mut self, arg: &Arg, words: Vec<OsString>) {
        self.0.push(Setting {
            id: arg.get_id().clone(),
            words,
            variable: None,
        });
    }
}

impl<T> Clone for OptionParser<T> {
    fn clone(&self) -> Self {
        Self {
            command: self.command.clone(),
            parsed: PhantomData,
        }
    }
}

impl<T: Args> Default for OptionParser<T> {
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

impl<T: Args> OptionParser<T> {
    /// All arguments of `T`.
    pub fn options(&self) -> impl Iterator<Item = &Arg> {
        self.command.get_arguments()
    }

    /// Finds an option by its long name.
    pub fn option(&self, long: &str) -> Option<&Arg> {
        self.options().find(|arg| arg.get_long() == Some(long))
    }

    /// Switches a flag on or off in `layer`. To switch `--x` off, it sets `--no-x` if that exists, and
    /// otherwise unsets `--x`.
    pub fn set_flag(&self, layer: &mut Layer, arg: &Arg, is_on: bool) {
        let long = arg.get_long().unwrap_or_default();
        if is_on {
            let short = arg.get_short().map(|short| format!("-{short}"));
            let word = short.unwrap_or_else(|| format!("--{long}"));
            return layer.push(arg, vec![word.into()]);
        }
        match self.option(&format!("no-{long}")) {
            Some(opposite) => self.set_flag(layer, opposite, true),
            None => layer.unset(arg),
        }
    }

    /// Collects the options of `T` that were typed on the command line, without clap's defaults.
    pub fn layer_from_matches(&self, matches: &ArgMatches) -> Layer {
        let mut layer = Layer::default();
        for arg in self.options() {
            let id = arg.get_id().as_str();
            match matches.value_source(id) {
                Some(ValueSource::CommandLine) if arg.get_action().takes_values() => {
                    layer.set(arg, matches.get_raw(id).into_iter().flatten())
                }
                Some(ValueSource::CommandLine) => self.set_flag(&mut layer, arg, true),
                _ => {}
            }
        }
        layer
    }

    /// Parses command-line words, such as those of a `#SBATCH` line, into a layer.
    pub fn layer_from_words(&mut self, words: &[impl AsRef<OsStr>]) -> Result<Layer, String> {
        let matches = self
            .command
            .try_get_matches_from_mut(words.iter().map(AsRef::as_ref));
        Ok(self.layer_from_matches(&matches.map_err(|error| values::error_message(&error))?))
    }

    /// Merges two layers, with `upper` overriding `lower`.
    pub fn merge(&self, mut lower: Layer, upper: Layer) -> Layer {
        let remains = |setting: &Setting| !self.is_overridden(setting, &upper);
        lower.0.retain(remains);
        lower.0.extend(upper.0);
        lower
    }

    /// Like [`Self::merge`], for two lines of one source, in which cumulative options add up.
    pub fn merge_lines(&self, earlier: Layer, mut later: Layer) -> Layer {
        for arg in self.options().filter(|arg| is_cumulative(arg)) {
            if let Some(list) = earlier.text(arg.get_id().as_str()) {
                later.set(arg, [list]);
            }
        }
        self.merge(earlier, later)
    }

    /// Parses the options of `upper`, together with those of `lower` that `upper` does not override.
    pub fn parse(&mut self, lower: &Layer, upper: &Layer) -> Result<T, String> {
        let remains = |setting: &&Setting| !self.is_overridden(setting, upper);
        let settings = Vec::from_iter(lower.0.iter().filter(remains).chain(&upper.0));
        let operand = self.command.get_positionals().next().map(Arg::get_id);
        let (operands, options): (Vec<&Setting>, Vec<&Setting>) = settings
            .iter()
            .partition(|setting| Some(&setting.id) == operand);
        let end_of_options = OsString::from("--");
        let words = (options.iter().flat_map(|setting| &setting.words))
            .chain([&end_of_options])
            .chain(operands.iter().flat_map(|setting| &setting.words));
        (self.command.try_get_matches_from_mut(words))
            .and_then(|mut matches| T::from_arg_matches_mut(&mut matches))
            .map_err(|error| self.error_message(&error, &settings))
    }

    /// Whether `upper` has the same option as `setting`, or one that conflicts with it.
    fn is_overridden(&self, setting: &Setting, upper: &Layer) -> bool {
        let excludes = |a: &Id, b: &Id| {
            let conflicts = self.arg(a).map(|a| self.command.get_arg_conflicts_with(a));
            conflicts.iter().flatten().any(|other| other.get_id() == b)
        };
        upper.0.iter().any(|Setting { id, words, .. }| {
            *id == setting.id
                || !words.is_empty() && (excludes(id, &setting.id) || excludes(&setting.id, id))
        })
    }

    /// Finds an argument by its clap id, which is the name of its field.
    pub fn arg(&self, id: impl AsRef<str>) -> Option<&Arg> {
        self.options().find(|arg| arg.get_id() == id.as_ref())
    }

    /// Clap's message, with the name of the variable if the bad option came from one.
    fn error_message(&self, error: &clap::Error, settings: &[&Setting]) -> String {
        let invalid_arg = error.get(ContextKind::InvalidArg).map(ToString::to_string);
        let mut sources = (settings.iter().rev())
            .filter(|setting| self.arg(&setting.id).map(Arg::to_string) == invalid_arg);
        let message = values::error_message(error);
        match sources.next().and_then(|setting| setting.variable.as_ref()) {
            Some(variable) => format!("in the variable {variable}: {message}"),
            None => message,
        }
    }
}
