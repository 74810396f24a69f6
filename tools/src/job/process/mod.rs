//! The options that say how a job's tasks are started, and what they inherit from the submitter.

mod cpu_bind;
mod distribution;
mod inheritance;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_sched::{
    Distribution, JobKind, Mpi, Process, Stdin, Submission, Warning, pattern, units,
};
use bstr::{BString, ByteSlice};
use clap::Args;
use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};

use self::cpu_bind::CpuBind;
pub use self::distribution::nodelist;
pub use self::inheritance::inherit;
use self::inheritance::{Export, Propagate};
use super::control::signal_number;
use crate::failure::{Failure, Outcome};
use crate::run::terminal;

/// How long before the time limit `--signal` comes, unless it says.
const DEFAULT_WARNING: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct ProcessOptions {
    /// How ranks are dealt to nodes: block, cyclic, plane=SIZE, or arbitrary for one to each entry of -w
    #[arg(short = 'm', long, value_name = "METHOD", default_value = "block", value_parser = distribution::parse)]
    distribution: Distribution,
    /// Where tasks run: none, threads, cores, sockets, map_cpu:LIST or mask_cpu:LIST; add verbose to be told
    #[arg(long, value_name = "[verbose,]TYPE", value_parser = cpu_bind::parse)]
    cpu_bind: Option<CpuBind>,
    /// What MPI libraries are offered: auto, pmi, pmix or none
    #[arg(long, value_name = "KIND", default_value = "auto", value_parser = mpi)]
    mpi: Mpi,
    /// Send this signal ahead of the time limit, by default 60 s; with B: not to the tasks' children
    #[arg(long, value_name = "[B:]SIGNAL[@SECONDS]", value_parser = warning)]
    signal: Option<Warning>,
    /// End the job as soon as a task fails
    #[arg(short = 'K', long, value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    kill_on_bad_exit: Option<bool>,
    // To clap, srun's -K0 and -K1 are two flags each.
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
    /// Each task reads this file; or for `run`, who reads its input: all, none or a rank [default: 0]
    #[arg(short = 'i', long, value_name = "PATTERN", value_parser = file_pattern())]
    input: Option<BString>,
    /// Write standard output, and without -e standard error, to this file, such as out-%j.txt; or
    /// keep none, or for `run` one rank's
    #[arg(short = 'o', long, value_name = "PATTERN", value_parser = file_pattern())]
    output: Option<BString>,
    /// The same for standard error
    #[arg(short = 'e', long, value_name = "PATTERN", value_parser = file_pattern())]
    error: Option<BString>,
    /// Whether those files are emptied first [default: only in the job's first attempt]
    #[arg(long, value_name = "append|truncate", value_parser = truncates)]
    open_mode: Option<bool>,
    /// Start each line of output with its task's rank
    #[arg(short = 'l', long)]
    label: bool,
    /// Run rank 0 on a terminal that is joined to this one, and discard the other ranks' output
    #[arg(long, conflicts_with_all = ["input", "output", "error", "label"])]
    pty: bool,
    /// Run this before each task, and obey its lines `export NAME=VALUE`, `unset NAME` and `print TEXT`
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

/// Slurm's names count too.
fn mpi(word: &str) -> Result<Mpi, &'static str> {
    match &*word.to_ascii_lowercase() {
        "auto" => Ok(Mpi::Auto),
        "pmi" | "pmi2" => Ok(Mpi::Pmi),
        "pmix" | "pmix_v4" | "pmix_v5" | "pmix_v6" => Ok(Mpi::Pmix),
        "none" => Ok(Mpi::None),
        _ => Err("use auto, pmi, pmix or none"),
    }
}

/// `R:` is about Slurm's reservations, so it changes nothing.
fn warning(text: &str) -> Result<Warning, String> {
    let (flags, text) = match text.split_once(':') {
        Some((flags, rest)) if flags.chars().all(|flag| "BRbr".contains(flag)) => (flags, rest),
        _ => ("", text),
    };
    let (signal, ahead) = match text.split_once('@') {
        Some((signal, ahead)) => (
            signal,
            units::parse_duration(ahead).map_err(|it| it.to_string())?,
        ),
        None => (text, DEFAULT_WARNING),
    };
    Ok(Warning {
        signal: signal_number(signal)?,
        ahead,
        spares_children: flags.contains(['B', 'b']),
    })
}

fn truncates(mode: &str) -> Result<bool, &'static str> {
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

/// What `-i`, `-o` or `-e` names. As in sbatch, to a queued job `all` and a number are files.
fn stream(name: BString, kind: JobKind) -> Stdin {
    let is_attended = kind == JobKind::Foreground;
    match name.to_str().ok().and_then(|name| name.parse().ok()) {
        _ if name.eq_ignore_ascii_case(b"none") => Stdin::None,
        _ if is_attended && name.eq_ignore_ascii_case(b"all") => Stdin::All,
        Some(rank) if is_attended => Stdin::Rank(rank),
        _ => Stdin::File(name),
    }
}

/// The file that takes an output stream, and the only rank that is heard on it.
fn destination(stream: Option<Stdin>) -> (Option<BString>, Option<u32>) {
    match stream {
        None | Some(Stdin::All) => (None, None),
        Some(Stdin::None) => (Some("/dev/null".into()), None),
        Some(Stdin::Rank(rank)) => (None, Some(rank)),
        Some(Stdin::File(file)) => (Some(file), None),
    }
}

impl ProcessOptions {
    /// Fills in the process, what it inherits, and the job's name if that is empty. This comes after
    /// the other options, as a distribution may complete the shape. Variables that the process
    /// already has are kept.
    pub fn apply(self, submission: &mut Submission) -> Outcome {
        let spec = &mut submission.spec;
        let kind = spec.kind;
        if self.pty && kind != JobKind::Foreground {
            return Err(Failure::usage(
                "a queued job has no terminal; use --pty with `banyan run`",
            ));
        }
        if spec.name.is_empty() && self.wrap.is_some() {
            spec.name = "wrap".to_owned();
        }
        let command = self.wrap.map_or(self.command, |line| {
            vec!["/bin/sh".into(), "-c".into(), line]
        });
        let Submission {
            spec: plain,
            mut inherited,
            ..
        } = inherit(kind, command, self.chdir.as_deref())?;
        if spec.name.is_empty() {
            spec.name = plain.name;
        }
        let exported = self
            .export
            .map(|it| it.apply(kind, &mut inherited.environment));
        let mut variables = exported.unwrap_or_default();
        variables.append(&mut spec.process.variables);
        if let Some(propagate) = self.propagate {
            inherited.limits = propagate.limits();
        }
        submission.inherited = inherited;

        let distribution = match self.distribution {
            Distribution::Arbitrary(_) => distribution::arrange(&mut spec.shape)?,
            dealt => dealt,
        };
        let streams =
            [self.input, self.output, self.error].map(|it| it.map(|name| stream(name, kind)));
        check_ranks(&streams, spec.shape.tasks)?;
        let [input, output, error] = streams;
        let (output, output_rank) = destination(output.or(self.pty.then_some(Stdin::Rank(0))));
        let (error, error_rank) = error.map_or((None, output_rank), |it| destination(Some(it)));
        let CpuBind {
            binding,
            is_verbose,
        } = self.cpu_bind.unwrap_or_default();
        let directory = Path::new(OsStr::from_bytes(&plain.process.directory));
        let script = |path: Option<PathBuf>| path.map(|path| bytes(directory.join(path)));
        spec.process = Process {
            variables,
            distribution,
            binding,
            shows_binding: is_verbose,
            mpi: self.mpi,
            warning: self.signal,
            kill_on_bad_exit: self
                .kill_on_bad_exit
                .is_some_and(|is_on| self.k1 || (is_on && !self.k0)),
            input: input.unwrap_or_default(),
            output,
            output_rank,
            error,
            error_rank,
            truncate: self.open_mode,
            label: self.label,
            terminal: self.pty.then(terminal::window),
            task_prolog: script(self.task_prolog),
            task_epilog: script(self.task_epilog),
            ..plain.process
        };
        Ok(())
    }
}

fn check_ranks(streams: &[Option<Stdin>], tasks: Option<u32>) -> Outcome {
    for stream in streams {
        if let (&Some(Stdin::Rank(rank)), Some(tasks)) = (stream, tasks)
            && rank >= tasks
        {
            return Err(Failure::usage(format!(
                "a job of size {tasks} has no rank {rank}; for a file of that name, write ./{rank}"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_written_as_for_sbatch() {
        for (text, signal, seconds, spares_children) in [
            ("USR1", 10, 60, false),
            ("B:SIGTERM@90", 15, 90, true),
            ("R:12@0", 12, 0, false),
            ("usr1@1:30", 10, 90, false),
        ] {
            let ahead = Duration::from_secs(seconds);
            assert_eq!(
                warning(text),
                Ok(Warning {
                    signal,
                    ahead,
                    spares_children
                })
            );
        }
        for text in ["", "X:USR1", "USR1@", "USR1@-5", "0@5"] {
            assert!(warning(text).is_err(), "{text}");
        }
    }
}
