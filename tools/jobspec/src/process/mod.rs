//! What the process options mean: how a job's tasks are started, and what they inherit from the submitter.

pub mod cpu_bind;
pub mod devices;
pub mod distribution;
pub mod inheritance;
pub mod streams;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_sched::{JobKind, JobSpec, MAX_JOB_NAME_BYTES, Mpi, Submission, WarningSignal, units};
use bstr::BString;

use crate::values::signal_number;
use crate::{Error, Frontend};

/// How long before the time limit the signal of `--signal` is sent, if it has no `@SECONDS`.
const DEFAULT_SIGNAL_LEAD_TIME: Duration = Duration::from_secs(60);

/// Builds a job that runs `command` as this process would, with its directory, environment, umask and soft
/// limits.
pub fn inherit(
    kind: JobKind,
    command: &[OsString],
    frontend: Frontend,
) -> Result<Submission, Error> {
    let mut job = inheritance::new_job(kind, frontend);
    set_directory(&mut job, None)?;
    set_command(&mut job.spec, command);
    Ok(job)
}

/// Makes the job run in `directory`, or by default in the current one.
pub fn set_directory(job: &mut Submission, directory: Option<&Path>) -> Result<(), Error> {
    let path = directory.map_or_else(std::env::current_dir, std::path::absolute);
    let explain = |error| {
        Error::Other(format!(
            "cannot find the current directory: {error}; change to another"
        ))
    };
    let path = bytes(path.map_err(explain)?);
    if directory.is_some() {
        let environment = &mut job.inherited.environment;
        environment.retain(|(name, _)| name != "PWD");
        environment.push(("PWD".into(), path.clone()));
    }
    job.spec.process.directory = path;
    Ok(())
}

/// Makes a path that is relative to the job's working directory absolute.
pub fn in_directory(job: &Submission, path: &Option<PathBuf>) -> Option<BString> {
    let directory = Path::new(OsStr::from_bytes(&job.spec.process.directory));
    path.as_ref().map(|path| bytes(directory.join(path)))
}

/// Sets the job's command. A job without a name is named after the program.
pub fn set_command(spec: &mut JobSpec, command: &[OsString]) {
    if spec.name.is_empty() {
        let program = command.first().map(Path::new).and_then(Path::file_name);
        let name = program.unwrap_or_default().to_string_lossy();
        spec.name = name[..name.floor_char_boundary(MAX_JOB_NAME_BYTES)].into();
    }
    spec.process.command = command.iter().map(bytes).collect();
}

/// Makes the job run `line` with the shell. A job without a name is named `wrap`, as by sbatch.
pub fn set_shell_line(spec: &mut JobSpec, line: &OsStr) {
    if spec.name.is_empty() {
        spec.name = "wrap".into();
    }
    spec.process.command = vec!["/bin/sh".into(), "-c".into(), bytes(line)];
}

/// Parses `--mpi`, and also accepts Slurm's names for the interfaces.
pub fn parse_mpi(word: &str) -> Result<Mpi, &'static str> {
    match &*word.to_ascii_lowercase() {
        "auto" => Ok(Mpi::Auto),
        "pmi" | "pmi2" => Ok(Mpi::Pmi),
        "pmix" | "pmix_v4" | "pmix_v5" | "pmix_v6" => Ok(Mpi::Pmix),
        "none" => Ok(Mpi::None),
        "torch" => Ok(Mpi::Torch),
        _ => Err("use auto, pmi, pmix, torch or none"),
    }
}

/// Parses `[B:]SIGNAL[@SECONDS]`. Slurm's flag `R:`, which concerns reservations, is accepted and ignored.
pub fn parse_warning_signal(text: &str) -> Result<WarningSignal, String> {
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

pub fn bytes(text: impl Into<OsString>) -> BString {
    text.into().into_vec().into()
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
