//! The options of a command line with their defaults, which come from the `BANYAN_DEFAULT_*` and `SBATCH_*`
//! environment variables, or from the enclosing `batch` or `alloc` job.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use banyan_protocol::subinstance::ALLOC_ID;
use banyan_sched::MAX_COMPONENTS;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use crate::components::{SEPARATOR, is_per_component, is_shape};
use crate::options::{Job, OPTIONS, Step};
use crate::{Frontend, Layer, OptionParser, SubmitArgs, values};

/// No variable that Banyan sets for a task has this prefix, so a job's size never becomes a default for
/// the jobs that it submits.
const PREFIX: &str = "BANYAN_DEFAULT_";
/// The options that have no default variable, as they identify one job or say how jobs are submitted.
const NO_DEFAULTS: [&str; 4] = ["from", "json", "key", "wrap"];
/// The options whose default variables do not apply inside a subinstance.
#[rustfmt::skip]
const OUTER_DEFAULTS: [&str; 11] = [
    "bb", "bbf", "contiguous", "mail_type", "mail_user", "oversubscribe", "partition", "prefer", "replace_nodes",
    "reservation", "switches",
];
/// The variables of sbatch whose options only some commands have, and so are not in [`OPTIONS`].
const OTHER_SBATCH_VARIABLES: [(&str, &str); 2] = [
    ("SBATCH_GET_USER_ENV", "get_user_env"),
    ("SBATCH_WAIT", "wait"),
];

/// The most parts that `:` may separate on the command line of `run`.
const MAX_PARTS: usize = 256;

/// The environment variables, by name.
pub type Variables = BTreeMap<String, OsString>;

/// The options `T` as they were typed on the command line, before defaults are applied. Use this type in
/// place of `T` in a clap command, and call [`Self::resolve`] to get the `T`.
///
/// The order of precedence is: the command line, `BANYAN_DEFAULT_*`, `SBATCH_*`, and the base layer.
pub struct CommandLine<T> {
    parser: OptionParser<T>,
    layer: Layer,
    /// The options of lowest precedence, which are a script's directives.
    base_layer: Layer,
    /// For each component of a heterogeneous job after the first: what was typed for that component alone.
    later_layers: Vec<Layer>,
    /// Like `later_layers`, for the options of lowest precedence.
    later_base_layers: Vec<Layer>,
}

impl<T> Clone for CommandLine<T> {
    fn clone(&self) -> Self {
        Self {
            parser: self.parser.clone(),
            layer: self.layer.clone(),
            base_layer: self.base_layer.clone(),
            later_layers: self.later_layers.clone(),
            later_base_layers: self.later_base_layers.clone(),
        }
    }
}

/// The options `T` with their defaults.
pub struct Resolved<T> {
    /// The parsed options.
    pub options: T,
    /// The options of each component of a heterogeneous job after the first.
    pub components: Vec<T>,
    /// The options of the first component as one layer, so that further options can be put on top.
    pub layer: Layer,
    /// The parser for such further options.
    pub parser: OptionParser<T>,
}

impl<T: Args> CommandLine<T> {
    /// A command line that another parser than clap has read. `base_layer` has the lowest precedence.
    pub fn from_layers(parser: OptionParser<T>, layer: Layer, base_layer: Layer) -> Self {
        Self {
            parser,
            layer,
            base_layer,
            later_layers: Vec::new(),
            later_base_layers: Vec::new(),
        }
    }

    /// Adds the typed options of the next component of a heterogeneous job.
    pub fn add_component(&mut self, mut layer: Layer) {
        self.add_below(layer.take(|id| !is_per_component(id)));
        self.later_layers.push(layer);
    }

    /// Like [`Self::add_component`], for the options of lowest precedence.
    pub fn add_base_component(&mut self, mut layer: Layer) {
        let whole = layer.take(|id| !is_per_component(id));
        self.base_layer = self
            .parser
            .merge(whole, std::mem::take(&mut self.base_layer));
        self.later_base_layers.push(layer);
    }

    /// Reads the further components in `OPTIONS : OPTIONS COMMAND`, which clap has taken for the command. `check`
    /// may refuse the options of each.
    pub fn split_components(
        &mut self,
        check: impl Fn(&Layer) -> Result<(), String>,
    ) -> Result<(), String> {
        while let [first, words @ ..] = self.layer.operands("command")
            && first == SEPARATOR
            && self.later_layers.len() < MAX_COMPONENTS
        {
            let layer = self.parser.layer_from_words(words)?;
            check(&layer)?;
            self.layer.remove("command");
            self.add_component(layer);
        }
        Ok(())
    }

    /// The words of the command.
    pub fn command(&self) -> &[OsString] {
        self.layer.operands("command")
    }

    /// Splits `OPTIONS COMMAND : OPTIONS COMMAND` into one command line for each part, with only the options that
    /// were typed in it. `words` are those that this was parsed from. A `:` after `--` is an ordinary argument.
    pub fn split_parts(mut self, words: &[OsString]) -> Result<Vec<Self>, String> {
        let (mut parts, mut words) = (Vec::new(), words);
        loop {
            let start = words.len().saturating_sub(self.command().len());
            let end = words
                .iter()
                .skip(start.saturating_sub(1))
                .position(|word| word == "--");
            let command = &words[start..end.map_or(words.len(), |end| {
                (start.saturating_sub(1) + end).max(start)
            })];
            let Some(length) = command.iter().position(|word| word == SEPARATOR) else {
                parts.push(self);
                return Ok(parts);
            };
            let hint = "for an argument that is a colon, put -- before the command";
            if length == 0 || parts.len() + 1 == MAX_PARTS {
                return Err(format!(
                    "a job has from 1 to {MAX_PARTS} parts, each with a command; {hint}"
                ));
            }
            words = &words[start + length + 1..];
            let layer = self.parser.layer_from_words(words);
            let layer = layer.map_err(|error| format!("after ':': {error}; {hint}"))?;
            let next = Self::from_layers(self.parser.clone(), layer, Layer::default());
            self.set("command", &command[..length]);
            parts.push(std::mem::replace(&mut self, next));
        }
    }

    /// Whether any option other than these was typed.
    pub fn has_other_options(&self, ids: &[&str]) -> bool {
        let mut others = self.parser.options().map(|arg| arg.get_id().as_str());
        others.any(|id| self.layer.has(id) && !ids.contains(&id))
    }

    /// Takes the typed options of an earlier part of the command line, except those of its size and nodes.
    pub fn carry_over(&mut self, earlier: &Self) {
        let is_carried = |id: &str| !is_shape(id) && !["command", "het_group"].contains(&id);
        self.add_below(earlier.layer.clone().take(is_carried));
    }

    /// Removes from the base layer the options that a step inherits from its job.
    pub fn forget_inherited(&mut self) {
        let inherited = OPTIONS
            .iter()
            .filter(|option| option.step == Step::Inherits);
        inherited.for_each(|option| self.base_layer.remove(option.id));
    }

    /// The options that were typed.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// Sets the option `id` as if it had been typed last.
    pub fn set<V: AsRef<OsStr>>(&mut self, id: &str, values: impl IntoIterator<Item = V>) {
        let upper = self.single(id, values);
        self.layer = self.parser.merge(std::mem::take(&mut self.layer), upper);
    }

    /// Sets the option `id` as if it had been typed, unless it or a conflicting option was typed.
    pub fn set_if_absent<V: AsRef<OsStr>>(
        &mut self,
        id: &str,
        values: impl IntoIterator<Item = V>,
    ) {
        self.add_below(self.single(id, values));
    }

    /// Sets the option `id` with the lowest precedence of all.
    pub fn set_default<V: AsRef<OsStr>>(&mut self, id: &str, values: impl IntoIterator<Item = V>) {
        let lower = self.single(id, values);
        self.base_layer = (self.parser).merge(lower, std::mem::take(&mut self.base_layer));
    }

    /// Removes the option `id` from the typed options and from the base layer.
    pub fn remove(&mut self, id: &str) {
        self.layer.remove(id);
        self.base_layer.remove(id);
    }

    /// A layer with only the option `id`. A flag takes no `values`.
    fn single<V: AsRef<OsStr>>(&self, id: &str, values: impl IntoIterator<Item = V>) -> Layer {
        let mut layer = Layer::default();
        match self.parser.arg(id) {
            Some(arg) if arg.get_action().takes_values() => layer.set(arg, values),
            Some(arg) => self.parser.set_flag(&mut layer, arg, true),
            None => {}
        }
        layer
    }

    /// Treats the options of the base layer as typed, unless typed options override them.
    pub fn raise_base_layer(&mut self) {
        let base_layer = std::mem::take(&mut self.base_layer);
        self.add_below(base_layer);
    }

    /// Sets the options of lowest precedence to the layers that `read` returns, one for each component.
    pub fn set_base_layer(
        &mut self,
        read: impl FnOnce(&mut OptionParser<T>) -> Result<Vec<Layer>, String>,
    ) -> Result<(), String> {
        let mut layers = read(&mut self.parser)?.into_iter();
        self.base_layer = layers.next().unwrap_or_default();
        layers.for_each(|layer| self.add_base_component(layer));
        Ok(())
    }

    /// Takes the options that a job step inherits from the enclosing job, `allocation`, unless they were
    /// typed.
    pub fn inherit_from(&mut self, allocation: &Job) -> Result<(), String> {
        let inherited = OPTIONS
            .iter()
            .filter(|option| option.step == Step::Inherits)
            .filter_map(|option| option.key_and_value(allocation))
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_owned(), value));
        self.add_below(self.parser.layer_from_json(&inherited.collect(), &[])?);
        Ok(())
    }

    /// Adds the options of `lower` that no typed option overrides.
    fn add_below(&mut self, lower: Layer) {
        self.layer = self.parser.merge(lower, std::mem::take(&mut self.layer));
    }

    /// Parses the options, with defaults from this process's environment.
    pub fn resolve(self, frontend: Frontend) -> Result<Resolved<T>, String> {
        self.resolve_with_variables(&own_variables(), frontend.warn)
    }

    /// Like [`Self::resolve`], for a caller that has read the `SBATCH_*` variables itself.
    pub fn resolve_without_sbatch_variables(
        self,
        frontend: Frontend,
    ) -> Result<Resolved<T>, String> {
        let mut variables = own_variables();
        variables.retain(|name, _| !name.starts_with("SBATCH_"));
        self.resolve_with_variables(&variables, frontend.warn)
    }

    pub(crate) fn resolve_with_variables(
        self,
        variables: &Variables,
        warn: fn(&str),
    ) -> Result<Resolved<T>, String> {
        let mut parser = self.parser;
        let mut defaults = banyan_defaults(&parser, variables, warn)?;
        // Inside a subinstance, some defaults and all of sbatch's variables were meant for the enclosing
        // instance.
        if variables.contains_key(ALLOC_ID) {
            OUTER_DEFAULTS.iter().for_each(|id| defaults.remove(id));
        } else {
            defaults = parser.merge(sbatch_defaults(&parser, variables)?, defaults);
        }
        let later_count = self.later_layers.len().max(self.later_base_layers.len());
        if later_count >= MAX_COMPONENTS {
            return Err(format!(
                "a heterogeneous job has at most {MAX_COMPONENTS} components"
            ));
        }
        let mut sources = [self.base_layer, defaults, self.layer];
        let merge_all = |parser: &OptionParser<T>, sources: &[Layer]| {
            sources
                .iter()
                .cloned()
                .fold(Layer::default(), |lower, upper| parser.merge(lower, upper))
        };
        let layer = merge_all(&parser, &sources);
        let options = parser.parse(&Layer::default(), &layer)?;
        let mut components = Vec::new();
        for index in 0..later_count {
            let [base, _, typed] = &mut sources;
            for (source, later) in [(base, &self.later_base_layers), (typed, &self.later_layers)] {
                let carried = source.take(|id| !is_shape(id));
                *source = parser.merge(carried, later.get(index).cloned().unwrap_or_default());
            }
            let merged = merge_all(&parser, &sources);
            let parsed = parser.parse(&Layer::default(), &merged);
            components.push(parsed.map_err(|error| format!("component {}: {error}", index + 1))?);
        }
        Ok(Resolved {
            options,
            components,
            layer,
            parser,
        })
    }
}

fn own_variables() -> Variables {
    let variables = std::env::vars_os();
    (variables.filter_map(|(name, value)| Some((name.into_string().ok()?, value)))).collect()
}

fn banyan_defaults<T: Args>(
    parser: &OptionParser<T>,
    variables: &Variables,
    warn: fn(&str),
) -> Result<Layer, String> {
    let mut layer = Layer::default();
    for (name, value) in variables {
        let Some(long) = name.strip_prefix(PREFIX) else {
            continue;
        };
        let long = long.to_lowercase().replace('_', "-");
        // Names are checked against `submit`, which has every option of `run` too.
        let submit_parser = OptionParser::<SubmitArgs>::default();
        let known = submit_parser.options().filter_map(|arg| arg.get_long());
        let nearest =
            values::closest_match(&long, known.filter(|option| !NO_DEFAULTS.contains(option)));
        if nearest == long {
            set_from_variable(&mut layer, parser, &long, name, value)?;
        } else {
            let nearest = nearest.to_uppercase().replace('-', "_");
            warn(&format!(
                "ignoring {name}; the nearest known variable is {PREFIX}{nearest}"
            ));
        }
    }
    Ok(layer)
}

fn sbatch_defaults<T: Args>(
    parser: &OptionParser<T>,
    variables: &Variables,
) -> Result<Layer, String> {
    let mut layer = Layer::default();
    // Inside a Slurm job, sbatch's variables describe the Slurm cluster, and not the instance in the job.
    // Banyan sets SLURM_JOB_ID too. If it equals BANYAN_JOB_ID, the process is in a job of an outermost
    // Banyan instance, and sbatch's variables do apply.
    let is_enclosed = (variables.get("SLURM_JOB_ID"))
        .is_some_and(|id| Some(id) != variables.get("BANYAN_JOB_ID"));
    // The variables apply only to commands that queue a job, and only those have `--array`.
    if parser.option("array").is_some() && !is_enclosed {
        let in_table = OPTIONS
            .iter()
            .filter_map(|option| Some((option.sbatch?, option.id)));
        // The variables are applied in the order of their names, so that SBATCH_REQUEUE overrides
        // SBATCH_NO_REQUEUE.
        for (name, id) in BTreeMap::from_iter(in_table.chain(OTHER_SBATCH_VARIABLES)) {
            if let Some(value) = variables.get(name) {
                let arity = parser.arg(id).and_then(Arg::get_num_args);
                let is_flag = arity.is_some_and(|range| range.min_values() == 0);
                // For sbatch, an empty value or any number but 0 turns a flag on.
                let value = match value.to_str().map(|text| (text, text.parse::<i64>())) {
                    Some((_, Ok(0))) if is_flag && id == "get_user_env" => continue,
                    Some(("", _) | (_, Ok(..0 | 1..))) if is_flag => "yes".as_ref(),
                    _ => value.as_os_str(),
                };
                set_from_variable(&mut layer, parser, &id.replace('_', "-"), name, value)?;
            }
        }
    }
    Ok(layer)
}

fn set_from_variable<T: Args>(
    layer: &mut Layer,
    parser: &OptionParser<T>,
    long: &str,
    name: &str,
    value: &OsStr,
) -> Result<(), String> {
    // A command hides the options that it refuses, and takes no default for them.
    let arg = parser.option(long).filter(|arg| !arg.is_hide_set());
    let Some(arg) = arg.filter(|_| !value.is_empty()) else {
        return Ok(());
    };
    if arg.get_action().takes_values() {
        layer.set(arg, [value]);
    } else {
        let is_on = values::parse_bool(&value.to_string_lossy());
        let is_on = is_on.map_err(|error| format!("in the variable {name}: {error}"))?;
        parser.set_flag(layer, arg, is_on);
    }
    layer.set_source_variable(name);
    Ok(())
}

impl<T: Args> Args for CommandLine<T> {
    fn augment_args(command: Command) -> Command {
        // Clap would replace the command's description with the doc comment of `T`.
        let about = command.get_about().cloned();
        T::augment_args(command).about(about.unwrap_or_default())
    }

    fn augment_args_for_update(command: Command) -> Command {
        T::augment_args_for_update(command)
    }
}

impl<T: Args> FromArgMatches for CommandLine<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let parser = OptionParser::default();
        let layer = parser.layer_from_matches(matches);
        Ok(Self::from_layers(parser, layer, Layer::default()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let upper = self.parser.layer_from_matches(matches);
        self.layer = self.parser.merge(std::mem::take(&mut self.layer), upper);
        Ok(())
    }
}
