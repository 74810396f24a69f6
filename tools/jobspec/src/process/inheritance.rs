//! What a job inherits from its submitter, and how `--export` and `--propagate` restrict that.

use banyan_protocol::slurm;
use banyan_sched::{Environment, Inherited, JobKind, Rlimit, Submission};
use bstr::{BString, ByteSlice};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::stat::{Mode, umask};

use super::bytes;
use crate::Frontend;

/// The resource limits that tasks inherit. They are the same as in Slurm.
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

/// Reads what a job inherits from this process by default: its environment and its soft limits.
pub fn read_inherited() -> Inherited {
    let environment = std::env::vars_os()
        .map(|(name, value)| (bytes(name), bytes(value)))
        .filter(|(name, _)| !slurm::is_job_variable(name));
    Inherited {
        environment: environment.collect(),
        limits: default_limits(),
        ..Inherited::default()
    }
}

/// Builds a job with this process's environment, umask and soft limits. It has no command or directory yet.
pub fn new_job(kind: JobKind, frontend: Frontend) -> Submission {
    let mut job = Submission {
        inherited: (frontend.inherited)(),
        ..Submission::default()
    };
    job.spec.kind = kind;
    job.spec.process.umask = Some(current_umask());
    job
}

fn current_umask() -> u32 {
    // The only call that reads the mask also sets it.
    let mask = umask(Mode::all());
    umask(mask);
    mask.bits()
}

/// RDMA locks the memory that it registers, and a login shell often has a low limit on locked memory. So
/// unless `--propagate` says otherwise, tasks may lock as much as their node allows.
fn default_limits() -> Vec<Rlimit> {
    let mut limits = soft_limits();
    if let Some(limit) = limits.iter_mut().find(|limit| limit.resource == "MEMLOCK") {
        limit.soft = None;
    }
    limits
}

fn soft_limits() -> Vec<Rlimit> {
    let limits = INHERITED_LIMITS.iter().filter_map(|&(name, resource)| {
        let (soft, _) = getrlimit(resource).ok()?;
        Some(Rlimit {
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
    /// Parses `ALL`, `NONE` or a comma-separated list of limits.
    pub fn parse(list: &str) -> Result<Self, String> {
        let known = INHERITED_LIMITS.map(|(name, _)| name);
        let mut names = Vec::new();
        for word in list.to_ascii_uppercase().split(',') {
            match word.trim().trim_start_matches("RLIMIT_") {
                "ALL" => names.extend(known),
                "NONE" => {}
                word if let Some(&name) = known.iter().find(|&&name| name == word) => {
                    names.push(name)
                }
                word => {
                    let known = known.join(",");
                    return Err(format!(
                        "{word:?} is not a limit; use ALL, NONE, or some of {known}"
                    ));
                }
            }
        }
        Ok(Self(names))
    }

    /// This process's soft limits for the named resources.
    pub fn limits(&self) -> Vec<Rlimit> {
        let mut limits = soft_limits();
        limits.retain(|rlimit| self.0.contains(&rlimit.resource.as_str()));
        limits
    }
}

/// The value of `--export`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Export {
    /// Whether the list contains `ALL`.
    has_all: bool,
    /// The variables to pass on with the submitter's values.
    names: Vec<BString>,
    /// The `NAME=VALUE` entries.
    values: Environment,
}

impl Export {
    /// Parses the list. As in Slurm, quotes protect a comma in a value, and remain part of the value.
    pub fn parse(list: BString) -> Result<Self, &'static str> {
        let mut export = Self::default();
        if list.eq_ignore_ascii_case(b"NONE") || list.eq_ignore_ascii_case(b"NIL") {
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

    /// Whether a batch script with this value of `--export` gets the user's login environment in place of the
    /// submitter's variables.
    pub fn implies_login(list: &[u8]) -> bool {
        !list.eq_ignore_ascii_case(b"NIL")
            && Self::parse(list.into()).is_ok_and(|export| !export.has_all)
    }

    /// Keeps in `inherited` only the variables that are exported, and returns the `NAME=VALUE` entries to
    /// set.
    ///
    /// With `ALL,NAME=VALUE`, the submitter's own value of NAME wins for a foreground job, as in srun. For a
    /// queued job VALUE wins, as in sbatch.
    pub fn apply(mut self, kind: JobKind, inherited: &mut Environment) -> Environment {
        if !self.has_all {
            inherited.retain(|(name, _)| name.starts_with(b"BANYAN_") || self.names.contains(name));
        } else if kind == JobKind::Foreground {
            self.values
                .retain(|(name, _)| inherited.iter().all(|(existing, _)| existing != name));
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
            let submitter = [("A", "1"), ("B", "2"), ("BANYAN_X", "3")];
            let mut kept = Vec::from(submitter.map(|(name, value)| (name.into(), value.into())));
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
