//! What a job has from its submitter, and how `--export` and `--propagate` narrow that.

use std::ffi::OsString;
use std::path::Path;

use banyan_node::slurm;
use banyan_sched::{
    Environment, Inherited, JobKind, JobSpec, Limit, MAX_JOB_NAME_BYTES, Process, Submission,
};
use bstr::{BString, ByteSlice};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::stat::{Mode, umask};

use super::bytes;
use crate::failure::{Context, Outcome};

/// The limits that Slurm, too, passes on.
const INHERITED_LIMITS: [(&str, Resource); 10] = [
    ("AS", Resource::RLIMIT_AS),
    ("CORE", Resource::RLIMIT_CORE),
    ("CPU", Resource::RLIMIT_CPU),
    ("DATA", Resource::RLIMIT_DATA),
    ("FSIZE", Resource::RLIMIT_FSIZE),
    ("MEMLOCK", Resource::RLIMIT_MEMLOCK),
    ("NOFILE", Resource::RLIMIT_NOFILE),
    ("NPROC", Resource::RLIMIT_NPROC),
    ("RSS", Resource::RLIMIT_RSS),
    ("STACK", Resource::RLIMIT_STACK),
];

/// A job that runs `command` as this process would: in its directory unless given another, and
/// with its environment, umask and soft limits.
pub fn inherit(
    kind: JobKind,
    command: Vec<OsString>,
    directory: Option<&Path>,
) -> Outcome<Submission> {
    let path = directory.map_or_else(std::env::current_dir, std::path::absolute);
    let path = bytes(path.cannot("find the current directory")?);
    let mut environment: Vec<_> = std::env::vars_os()
        .map(|(name, value)| (bytes(name), bytes(value)))
        .filter(|(name, _)| !slurm::describes_job(name))
        .collect();
    if directory.is_some() {
        environment.retain(|(name, _)| name != "PWD");
        environment.push(("PWD".into(), path.clone()));
    }
    let program = command
        .first()
        .and_then(|program| Path::new(program).file_name());
    let mut name = program.unwrap_or_default().to_string_lossy().into_owned();
    name.truncate(name.floor_char_boundary(MAX_JOB_NAME_BYTES));
    let process = Process {
        command: command.into_iter().map(bytes).collect(),
        directory: path,
        umask: Some(current_umask()),
        ..Process::default()
    };
    Ok(Submission {
        spec: JobSpec {
            name,
            kind,
            process,
            ..JobSpec::default()
        },
        inherited: Inherited {
            environment,
            limits: default_limits(),
            ..Inherited::default()
        },
        ..Submission::default()
    })
}

fn current_umask() -> u32 {
    // The only call that reads the mask also sets it.
    let mask = umask(Mode::all());
    umask(mask);
    mask.bits()
}

/// RDMA locks the memory that it registers, and a login shell may lock little. So unless `--propagate`
/// says otherwise, tasks may lock as much as their node allows.
fn default_limits() -> Vec<Limit> {
    let mut limits = soft_limits();
    (limits
        .iter_mut()
        .filter(|limit| limit.resource == "MEMLOCK"))
    .for_each(|limit| limit.soft = None);
    limits
}

fn soft_limits() -> Vec<Limit> {
    let limits = INHERITED_LIMITS.iter().filter_map(|&(name, resource)| {
        let (soft, _) = getrlimit(resource).ok()?;
        Some(Limit {
            resource: name.to_owned(),
            soft: (soft != RLIM_INFINITY).then_some(soft),
        })
    });
    limits.collect()
}

/// The value of `--propagate`: the names of limits.
#[derive(Clone)]
pub struct Propagate(Vec<&'static str>);

impl Propagate {
    pub fn parse(list: &str) -> Result<Self, String> {
        let known = INHERITED_LIMITS.map(|(name, _)| name);
        let mut names = Vec::new();
        for word in list.to_ascii_uppercase().split(',') {
            match word.trim().trim_start_matches("RLIMIT_") {
                "ALL" => names.extend(known),
                "NONE" => {}
                word => names.push(known.into_iter().find(|&name| name == word).ok_or_else(
                    || {
                        format!(
                            "{word:?} is not a limit; use ALL, NONE, or some of {}",
                            known.join(",")
                        )
                    },
                )?),
            }
        }
        Ok(Self(names))
    }

    /// Those of this process.
    pub fn limits(&self) -> Vec<Limit> {
        let mut limits = soft_limits();
        limits.retain(|limit| self.0.contains(&limit.resource.as_str()));
        limits
    }
}

/// The value of `--export`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Export {
    has_all: bool,
    names: Vec<BString>,
    values: Environment,
}

impl Export {
    /// As in Slurm, quotes keep a comma within a value, and remain part of it.
    pub fn parse(list: BString) -> Result<Self, &'static str> {
        let mut export = Self::default();
        if list.eq_ignore_ascii_case(b"NONE") {
            return Ok(export);
        }
        let mut quote = None;
        let entries = list.split(|&byte| {
            match (quote, byte) {
                (None, b'"' | b'\'') => quote = Some(byte),
                (Some(open), _) if open == byte => quote = None,
                _ => {}
            }
            byte == b',' && quote.is_none()
        });
        for entry in entries {
            match entry.split_once_str("=") {
                Some(([], _)) => return Err("a variable needs a name before its ="),
                Some((name, value)) => export.values.push((name.into(), value.into())),
                None if entry.eq_ignore_ascii_case(b"ALL") => export.has_all = true,
                None if entry.eq_ignore_ascii_case(b"NONE") => {
                    return Err(
                        "NONE stands alone; a list without ALL passes on only what it names",
                    );
                }
                None => export.names.push(entry.into()),
            }
        }
        Ok(export)
    }

    /// Gives the variables that the job sets for itself. Beside `ALL`, srun lets the submitter's
    /// own value win, and sbatch the given one.
    pub fn apply(mut self, kind: JobKind, inherited: &mut Environment) -> Environment {
        if !self.has_all {
            inherited.retain(|(name, _)| name.starts_with(b"BANYAN_") || self.names.contains(name));
        } else if kind == JobKind::Foreground {
            self.values
                .retain(|(name, _)| inherited.iter().all(|(own, _)| own != name));
        }
        self.values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_export_keeps_and_sets_variables() {
        let (run, submit) = (JobKind::Foreground, JobKind::default());
        for (list, kind, expected) in [
            ("ALL", run, "A=1 B=2 BANYAN_X=3"),
            ("none", run, "BANYAN_X=3"),
            ("B,MISSING,A=x=y,", run, "B=2 BANYAN_X=3 A=x=y"),
            ("C='x,y',D=", run, "BANYAN_X=3 C='x,y' D="),
            ("ALL,A=9,C=9", run, "A=1 B=2 BANYAN_X=3 C=9"),
            ("A=9,ALL", submit, "A=1 B=2 BANYAN_X=3 A=9"),
        ] {
            let own = [("A", "1"), ("B", "2"), ("BANYAN_X", "3")];
            let mut kept = Vec::from(own.map(|(name, value)| (name.into(), value.into())));
            let set = Export::parse(list.into()).unwrap().apply(kind, &mut kept);
            let all = kept
                .iter()
                .chain(&set)
                .map(|(name, value)| format!("{name}={value}"));
            assert_eq!(Vec::from_iter(all).join(" "), expected, "{list}");
        }
        for list in ["NONE,A", "=1"] {
            assert!(Export::parse(list.into()).is_err(), "{list}");
        }
    }
}
