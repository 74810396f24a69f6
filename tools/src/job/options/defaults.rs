//! Defaults for options, from environment variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use banyan_node::nest::ALLOC_ID;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::{Layer, Parser};
use crate::failure::{Failure, Outcome};
use crate::job::SubmitArgs;
use crate::{cli, console};

/// No variable that a task is given starts like this, so a job's size is no default for the next.
const PREFIX: &str = "BANYAN_DEFAULT_";
/// These say which job it is, or how it is handed in.
const NO_DEFAULTS: [&str; 4] = ["from", "json", "key", "wrap"];
const SBATCH_VARIABLES: [(&str, &str); 24] = [
    ("SBATCH_ARRAY_INX", "array"),
    ("SBATCH_CONSTRAINT", "constraint"),
    ("SBATCH_DISTRIBUTION", "distribution"),
    ("SBATCH_ERROR", "error"),
    ("SBATCH_EXCLUSIVE", "exclusive"),
    ("SBATCH_EXPORT", "export"),
    ("SBATCH_GPUS", "gpus"),
    ("SBATCH_GPUS_PER_NODE", "gpus-per-node"),
    ("SBATCH_GPUS_PER_TASK", "gpus-per-task"),
    ("SBATCH_GRES", "gres"),
    ("SBATCH_INPUT", "input"),
    ("SBATCH_JOB_NAME", "job-name"),
    ("SBATCH_MEM_PER_CPU", "mem-per-cpu"),
    ("SBATCH_MEM_PER_NODE", "mem"),
    ("SBATCH_NO_KILL", "no-kill"),
    ("SBATCH_NO_REQUEUE", "no-requeue"),
    ("SBATCH_OPEN_MODE", "open-mode"),
    ("SBATCH_OUTPUT", "output"),
    ("SBATCH_PARTITION", "partition"),
    ("SBATCH_REQUEUE", "requeue"),
    ("SBATCH_SIGNAL", "signal"),
    ("SBATCH_THREADS_PER_CORE", "threads-per-core"),
    ("SBATCH_TIMELIMIT", "time"),
    ("SBATCH_WAIT", "wait"),
];

pub type Variables = BTreeMap<String, OsString>;

/// The options `T` as they were typed, still without their defaults.
pub struct Typed<T> {
    parser: Parser<T>,
    layer: Layer,
    /// What even the variables win over.
    lowest: Layer,
}

impl<T: Args> Typed<T> {
    /// What was typed.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// Acts as if an option had been typed, unless it was.
    pub fn suggest<V: AsRef<OsStr>>(&mut self, id: &str, values: impl IntoIterator<Item = V>) {
        let mut lower = Layer::default();
        match self.parser.arg(id) {
            Some(arg) if arg.get_action().takes_values() => lower.set(arg, values),
            Some(arg) => self.parser.switch(&mut lower, arg, true),
            None => {}
        }
        self.layer = self.parser.merge(lower, std::mem::take(&mut self.layer));
    }

    /// Takes the options that all others win over.
    pub fn underlay<E>(
        &mut self,
        read: impl FnOnce(&mut Parser<T>) -> Result<Layer, E>,
    ) -> Result<(), E> {
        read(&mut self.parser).map(|layer| self.lowest = layer)
    }

    /// The options with the defaults of this process.
    pub fn resolve(self) -> Outcome<T> {
        self.into_defaults().map(|(options, ..)| options)
    }

    /// Also gives the means to lay more options over them.
    pub fn into_defaults(self) -> Outcome<(T, Parser<T>, Layer)> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        self.with(&variables.collect()).map_err(Failure::usage)
    }

    pub(super) fn with(self, variables: &Variables) -> Result<(T, Parser<T>, Layer), String> {
        let Self {
            mut parser,
            layer,
            lowest,
        } = self;
        let mut defaults = own(&parser, variables)?;
        // In an allocation, that partition and sbatch's variables were meant for the instance outside.
        if variables.contains_key(ALLOC_ID) {
            defaults.remove("partition");
        } else {
            defaults = parser.merge(slurms(&parser, variables)?, defaults);
        }
        let all = parser.merge(parser.merge(lowest, defaults), layer);
        Ok((parser.parse(&Layer::default(), &all)?, parser, all))
    }
}

fn own<T: Args>(parser: &Parser<T>, variables: &Variables) -> Result<Layer, String> {
    let mut layer = Layer::default();
    for (name, value) in variables {
        let Some(long) = name.strip_prefix(PREFIX) else {
            continue;
        };
        let long = long.to_lowercase().replace('_', "-");
        // `submit` has every option of `run`.
        let all = Parser::<SubmitArgs>::default();
        let known = all.options().filter_map(|arg| arg.get_long());
        let nearest = cli::nearest(&long, known.filter(|it| !NO_DEFAULTS.contains(it)));
        if nearest == long {
            set(&mut layer, parser, &long, (name, value))?;
        } else {
            let nearest = nearest.to_uppercase().replace('-', "_");
            console::warn(&format!(
                "ignoring {name}; the nearest known variable is {PREFIX}{nearest}"
            ));
        }
    }
    Ok(layer)
}

fn slurms<T: Args>(parser: &Parser<T>, variables: &Variables) -> Result<Layer, String> {
    let mut layer = Layer::default();
    // Within a job of Slurm's they describe that cluster, and not the instance inside the job. Only in a
    // job of an outermost instance are the two ids the same.
    let is_enclosed = (variables.get("SLURM_JOB_ID"))
        .is_some_and(|id| Some(id) != variables.get("BANYAN_JOB_ID"));
    if parser.option("array").is_some() && !is_enclosed {
        for (name, long) in SBATCH_VARIABLES {
            if let Some(variable) = variables.get_key_value(name) {
                set(&mut layer, parser, long, variable)?;
            }
        }
    }
    Ok(layer)
}

fn set<T: Args>(
    layer: &mut Layer,
    parser: &Parser<T>,
    long: &str,
    (name, value): (&String, &OsString),
) -> Result<(), String> {
    let Some(arg) = parser.option(long).filter(|_| !value.is_empty()) else {
        return Ok(());
    };
    if arg.get_action().takes_values() {
        layer.set(arg, [value]);
    } else {
        let is_on = cli::truth(&value.to_string_lossy());
        let is_on = is_on.map_err(|fault| format!("in the variable {name}: {fault}"))?;
        parser.switch(layer, arg, is_on);
    }
    layer.credit(name);
    Ok(())
}

impl<T: Args> Args for Typed<T> {
    fn augment_args(command: Command) -> Command {
        T::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        T::augment_args_for_update(command)
    }
}

impl<T: Args> FromArgMatches for Typed<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let parser = Parser::default();
        let layer = parser.typed(matches);
        Ok(Self {
            parser,
            layer,
            lowest: Layer::default(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let lower = std::mem::take(&mut self.layer);
        self.layer = self.parser.merge(lower, self.parser.typed(matches));
        Ok(())
    }
}
