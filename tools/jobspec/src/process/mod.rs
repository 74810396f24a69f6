//! The options that say how a job's tasks are started, and what they inherit from the submitter.

mod cpu_bind;
mod distribution;
mod inheritance;
mod streams;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_sched::{
    Distribution, JobKind, Mpi, Process, Submission, WarningSignal, pattern, units,
};
use bstr::BString;
use clap::Args;
use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};

use self::cpu_bind::CpuBind;
use self::inheritance::{Export, Propagate};
pub use self::inheritance::{inherit, read_inherited};
use self::streams::Streams;
use crate::values::signal_number;
use crate::{Error, Frontend};

/// How long before the time limit the signal of `--signal` is sent, if it has no `@SECONDS`.
const DEFAULT_SIGNAL_LEAD_TIME: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct ProcessOptions {
    /// How ranks are placed on nodes: block, cyclic, plane=SIZE, or arbitrary for one per entry of -w
    #[arg(short = 'm', long, value_name = "METHOD", default_value = "block", value_parser = distribution::parse)]
    distribution: Distribution,
    /// Bind tasks to CPUs: none, threads, cores, sockets, map_cpu:LIST or mask_cpu:LIST; verbose
    /// reports each binding
    #[arg(long, value_name = "[verbose,]TYPE", value_parser = cpu_bind::parse)]
    cpu_bind: Option<CpuBind>,
    /// The interface offered to MPI libraries: auto, pmi, pmix or none
    #[arg(long, value_name = "KIND", default_value = "auto", value_parser = mpi)]
    mpi: Mpi,
    /// Send this signal SECONDS before the time limit, by default 60; with B:, the tasks' children
    /// do not get it
    #[arg(long, value_name = "[B:]SIGNAL[@SECONDS]", value_parser = parse_warning_signal)]
    signal: Option<WarningSignal>,
    /// End the job as soon as a task fails
    #[arg(short = 'K', long, value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    kill_on_bad_exit: Option<bool>,
    // Clap reads srun's -K0 and -K1 as -K followed by the flag -0 or -1.
    #[arg(short = '0', hide = true, requires = "kill_on_bad_exit")]
    k0: bool,
    #[arg(short = '1', hide = true, requires = "kill_on_bad_exit")]
    k1: bool,
    /// The tasks' working directory [default: this one]
    #[arg(short = 'D', long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// Which variables tasks get: ALL, NONE, or a list of ALL, NAME and NAME=VALUE [default: ALL]
    #[arg(long, value_name = "LIST", value_parser = OsStringValueParser::new().map(bytes).try_map(Export::parse))]
    export: Option<Export>,
    /// Which soft limits tasks get: ALL, NONE, or a list such as STACK,MEMLOCK [default: all but MEMLOCK]
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "ALL")]
    #[arg(value_parser = Propagate::parse)]
    propagate: Option<Propagate>,
    /// A file for each task's standard input; or, for `run`, which tasks get its input: all, none or
    /// a rank [default: 0]
    #[arg(short = 'i', long, value_name = "PATTERN", value_parser = file_pattern())]
    input: Option<BString>,
    /// Write standard output, and without -e standard error, to this file, such as out-%j.txt; none
    /// discards it, and for `run` a rank keeps only that rank's output
    #[arg(short = 'o', long, value_name = "PATTERN", value_parser = file_pattern())]
    output: Option<BString>,
    /// Like --output, for standard error
    #[arg(short = 'e', long, value_name = "PATTERN", value_parser = file_pattern())]
    error: Option<BString>,
    /// Whether the output files are emptied first [default: only in the job's first attempt]
    #[arg(long, value_name = "append|truncate", value_parser = parse_open_mode)]
    open_mode: Option<bool>,
    /// Start each line of output with its task's rank
    #[arg(short = 'l', long)]
    label: bool,
    /// Run rank 0 on a terminal that is connected to this one, and discard the other ranks' output
    #[arg(long, conflicts_with_all = ["input", "output", "error", "label"])]
    pty: bool,
    /// Run this before each task; it may print `export NAME=VALUE`, `unset NAME` and `print TEXT` lines
    #[arg(long, value_name = "PROGRAM")]
    task_prolog: Option<PathBuf>,
    /// Run this after each task, for at most 5 s
    #[arg(long, value_name = "PROGRAM")]
    task_epilog: Option<PathBuf>,
    /// Run this line with /bin/sh instead of a COMMAND
    #[arg(long, value_name = "LINE", conflicts_with = "command")]
    wrap: Option<OsString>,
    /// The program that each task runs, and its arguments
    #[arg(required_unless_present = "wrap", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Parses `--mpi`, and also accepts Slurm's names for the interfaces.
fn mpi(word: &str) -> Result<Mpi, &'static str> {
    match &*word.to_ascii_lowercase() {
        "auto" => Ok(Mpi::Auto),
        "pmi" | "pmi2" => Ok(Mpi::Pmi),
        "pmix" | "pmix_v4" | "pmix_v5" | "pmix_v6" => Ok(Mpi::Pmix),
        "none" => Ok(Mpi::None),
        _ => Err("use auto, pmi, pmix or none"),
    }
}

/// Parses `[B:]SIGNAL[@SECONDS]`. Slurm's flag `R:`, which concerns reservations, is accepted and ignored.
fn parse_warning_signal(text: &str) -> Result<WarningSignal, String> {
    let (flags, text) = match text.split_once(':') {
        Some((flags, rest)) if flags.chars().all(|flag| "BRbr".contains(flag)) => (flags, rest),
        _ => ("", text),
    };
    let (signal, lead_time) = match text.split_once('@') {
        Some((signal, duration)) => (
            signal,
            units::parse_duration(duration).map_err(|error| error.to_string())?,
        ),
        None => (text, DEFAULT_SIGNAL_LEAD_TIME),
    };
    Ok(WarningSignal {
        signal: signal_number(signal)?,
        lead_time,
        skips_children: flags.contains(['B', 'b']),
    })
}

/// Returns true for `truncate`, and false for `append`.
fn parse_open_mode(mode: &str) -> Result<bool, &'static str> {
    match &*mode.to_ascii_lowercase() {
        "append" => Ok(false),
        "truncate" => Ok(true),
        _ => Err("use append or truncate"),
    }
}

fn file_pattern() -> impl TypedValueParser<Value = BString> {
    OsStringValueParser::new()
        .map(bytes)
        .try_map(|name| pattern::check(name.as_ref()).map(|()| name))
}

fn bytes(text: impl Into<OsString>) -> BString {
    text.into().into_vec().into()
}

impl ProcessOptions {
    /// Fills in `spec.process` and `inherited` of the submission, and the job's name if it is empty.
    /// Variables that `spec.process` already has are kept.
    ///
    /// Apply this after the other options, because `-m arbitrary` may complete the resource request.
    pub fn apply(self, submission: &mut Submission, frontend: Frontend) -> Result<(), Error> {
        let spec = &mut submission.spec;
        let kind = spec.kind;
        if self.pty && kind != JobKind::Foreground {
            return Err(Error::Usage(
                "a queued job has no terminal; use --pty with `banyan run`".into(),
            ));
        }
        if spec.name.is_empty() && self.wrap.is_some() {
            spec.name = "wrap".to_owned();
        }
        let command = self.wrap.map_or(self.command, |line| {
            vec!["/bin/sh".into(), "-c".into(), line]
        });
        let base = inherit(kind, command, self.chdir.as_deref(), frontend)
            .map_err(|error| Error::Other(error.to_string()))?;
        if spec.name.is_empty() {
            spec.name = base.spec.name;
        }
        submission.inherited = base.inherited;
        let inherited = &mut submission.inherited;
        let mut variables = match self.export {
            Some(export) => export.apply(kind, &mut inherited.environment),
            None => Vec::new(),
        };
        variables.append(&mut spec.process.variables);
        if let Some(propagate) = self.propagate {
            inherited.limits = propagate.limits();
        }

        let distribution = match self.distribution {
            Distribution::Arbitrary(_) => distribution::resolve_arbitrary(&mut spec.request)?,
            other => other,
        };
        let streams = [self.input, self.output, self.error];
        let streams = Streams::new(streams, kind, spec.request.tasks)?;
        let cpu_bind = self.cpu_bind.unwrap_or_default();
        let directory = Path::new(OsStr::from_bytes(&base.spec.process.directory));
        let script = |path: Option<PathBuf>| path.map(|path| bytes(directory.join(path)));
        let with_digit_flags = |is_on| self.k1 || (is_on && !self.k0);
        spec.process = Process {
            variables,
            distribution,
            binding: cpu_bind.binding,
            shows_binding: cpu_bind.is_verbose,
            mpi: self.mpi,
            warning: self.signal,
            kill_on_bad_exit: self.kill_on_bad_exit.is_some_and(with_digit_flags),
            truncate: self.open_mode,
            label: self.label,
            terminal: self.pty.then(frontend.window_size),
            task_prolog: script(self.task_prolog),
            task_epilog: script(self.task_epilog),
            ..base.spec.process
        };
        streams.apply(&mut spec.process);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_written_as_for_sbatch() {
        for (text, signal, seconds, skips_children) in [
            ("USR1", 10, 60, false),
            ("B:SIGTERM@90", 15, 90, true),
            ("R:12@0", 12, 0, false),
            ("usr1@1:30", 10, 90, false),
        ] {
            let lead_time = Duration::from_secs(seconds);
            assert_eq!(
                parse_warning_signal(text),
                Ok(WarningSignal {
                    signal,
                    lead_time,
                    skips_children
                })
            );
        }
        for text in ["", "X:USR1", "USR1@", "USR1@-5", "0@5"] {
            assert!(parse_warning_signal(text).is_err(), "{text}");
        }
    }
}
