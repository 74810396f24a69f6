//! Slurm's environment variables: which jobs get them, and who works out each.
//!
//! | who | adds |
//! | --- | --- |
//! | the client | what was typed, and where |
//! | the [`leader`] | what needs the replicated state |
//! | the keeper | the rest that describes the whole job, and what differs between nodes and [`tasks`] |
//! | the instance inside a batch job | the script's process id |
//!
//! No job has any of them from its submitter.

mod job;
pub(crate) mod leader;
pub(crate) mod tasks;

use std::os::unix::ffi::OsStringExt;

use banyan_sched::Environment;
use bstr::BString;

/// Scripts name their scratch directories after it, so no two jobs may have the same.
pub const JOB_ID: &str = "SLURM_JOB_ID";
/// Among a job's own variables: what is added to its id to give its [`JOB_ID`]. Only the jobs of an
/// instance that runs inside another job have it, and no task sees it.
pub(crate) const ID_OFFSET: &str = "BANYAN_ID_OFFSET";
/// For the tasks of such an instance: the id of the job around it.
pub(crate) const ENCLOSING_JOB_ID: &str = "BANYAN_ENCLOSING_JOB_ID";

/// How the names begin, after `SLURM_`, that Slurm sets for a job, a step or a task. Others, such as
/// `SLURM_CONF`, are the user's settings.
#[rustfmt::skip]
const OF_JOBS: [&str; 49] = [
    "ACCTG_FREQ", "ARBITRARY_NODELIST", "ARRAY_", "CLUSTER_NAME", "CONTAINER", "CPU_BIND", "CPU_FREQ_REQ",
    "CPUS_", "DIST_PLANESIZE", "DISTRIBUTION", "EXPORT_ENV", "GET_USER_ENV", "GPU_", "GPUS", "GTIDS", "HET_",
    "JOB_", "JOBID", "LAUNCH_NODE_", "LOCALID", "MEM_", "NETWORK", "NNODES", "NODE_ALIASES", "NODEID",
    "NODELIST", "NPROCS", "NTASKS", "OOM", "OPEN_MODE", "OVERCOMMIT", "PMI", "PRIO_PROCESS", "PROCID",
    "PROFILE", "PTY_", "RESTART_COUNT", "RLIMIT_", "SCRIPT_CONTEXT", "SHARDS_", "SRUN_COMM_", "STEP",
    "SUBMIT_", "TASK", "THREADS_PER_CORE", "TOPOLOGY_", "TRES_", "UMASK", "WORKING_CLUSTER",
];

/// Whether a variable of this name describes some job, step or task of Slurm's kind.
pub fn describes_job(name: &[u8]) -> bool {
    let is_of_jobs = |rest: &[u8]| OF_JOBS.iter().any(|stem| rest.starts_with(stem.as_bytes()));
    name.starts_with(b"SLURMD_") || name.strip_prefix(b"SLURM_").is_some_and(is_of_jobs)
}

/// Completes [`Site::allocation`](crate::protocol::Site::allocation) from the agent's own environment.
/// It is empty afterwards only if the agent runs in no job.
pub(crate) fn with_enclosing_job(mut allocation: Environment) -> Environment {
    let own =
        std::env::vars_os().map(|(name, value)| (name.into_vec().into(), value.into_vec().into()));
    let own = Environment::from_iter(own);
    let id = value_of(&own, JOB_ID).or_else(|| value_of(&own, "BANYAN_JOB_ID"));
    let id = id.map(|id| (ENCLOSING_JOB_ID.into(), id.clone()));
    // Only in `batch` and `alloc` is a `run` a step of that job.
    if !allocation.is_empty() {
        let is_for_steps = |name: &[u8]| describes_job(name) && !tasks::is_of_script(name);
        allocation.extend(own.into_iter().filter(|(name, _)| is_for_steps(name)));
    }
    allocation.extend(id);
    allocation
}

/// Of two values for one name, the later counts.
fn value_of<'a>(environment: &'a Environment, name: &str) -> Option<&'a BString> {
    let found = environment.iter().rfind(|(other, _)| other == name);
    found.map(|(_, value)| value)
}

/// Variables that are being gathered.
#[derive(Default)]
struct Variables(Environment);

impl Variables {
    /// `name` comes after `SLURM_`.
    fn set(&mut self, name: &str, value: impl ToString) {
        self.set_bytes(name, value.to_string().into());
    }

    fn set_bytes(&mut self, name: &str, value: BString) {
        self.0.push((format!("SLURM_{name}").into(), value));
    }

    fn set_some(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    /// An empty list sets nothing.
    fn set_list(&mut self, name: &str, items: Vec<String>) {
        self.set_some(name, (!items.is_empty()).then(|| items.join(",")));
    }

    /// Those whose values have at most `max_bytes`.
    fn within(mut self, max_bytes: usize) -> Environment {
        self.0.retain(|(_, value)| value.len() <= max_bytes);
        self.0
    }
}

/// A count for each node, as in `2(x3),1`.
fn per_node(counts: impl Iterator<Item = u64>) -> String {
    let counts = Vec::from_iter(counts);
    let runs = counts.chunk_by(u64::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        nodes => format!("{}(x{nodes})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_neighbours_are_counted() {
        assert_eq!(per_node([2, 2, 2, 1, 2].into_iter()), "2(x3),1,2");
    }

    #[test]
    fn settings_describe_no_job() {
        for name in [
            "SLURM_CONF",
            "SLURM_TIME_FORMAT",
            "SLURM_HOSTFILE",
            "JOB_ID",
        ] {
            assert!(!describes_job(name.as_bytes()), "{name}");
        }
    }
}
