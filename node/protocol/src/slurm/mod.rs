//! Slurm's environment variables: which jobs get them, and who computes each.
//!
//! | who | adds |
//! | --- | --- |
//! | the client | the options that were given, and where the job was submitted |
//! | the [`leader`] | the variables that need the replicated state |
//! | the keeper | the other variables of the whole job, and those that differ between nodes and [`tasks`] |
//! | the subinstance of a batch job | the script's process id |
//!
//! A job never inherits any of these variables from another job. A step inherits them from its script.

mod job;
pub mod leader;
pub mod tasks;

use banyan_sched::{Environment, ResourceRequest, value_of};
use bstr::BString;

/// The name of every cluster.
pub const CLUSTER_NAME: &str = "banyan";
/// The range of id offsets. They have 19 digits, which is far above any id from Slurm or from an outermost
/// instance. An offset plus a job id still fits in a shell's signed 64-bit arithmetic.
const ID_OFFSETS: std::ops::Range<u64> = 10_u64.pow(18)..9 * 10_u64.pow(18);
/// The job's id. Scripts name their scratch directories after it, so no two jobs may have the same value.
const JOB_ID: &str = "SLURM_JOB_ID";
/// The variable in a job's spec that holds an offset: `SLURM_JOB_ID` = job id + offset. Only the jobs of an
/// instance that runs inside another job have an offset, which keeps their ids apart from those of other
/// instances. A job of `srun` has an offset too, if only of 0. No task sees this variable.
pub const ID_OFFSET: &str = "BANYAN_ID_OFFSET";
/// The [`ID_OFFSET`] that `srun` gives a new job. An instance inside a job adds its own after it.
pub const OFFSET_OF_SRUN: &str = "0";
/// A task's own process id. The keeper's logic gives it no value, and the new process fills that in.
pub const TASK_PID: &str = "SLURM_TASK_PID";
/// Set for a batch job whose script gets the user's login environment.
pub const GET_USER_ENV: &str = "SLURM_GET_USER_ENV";
/// For the tasks of an instance that runs inside a job: the id of that enclosing job.
pub const ENCLOSING_JOB_ID: &str = "BANYAN_ENCLOSING_JOB_ID";

/// The prefixes, after `SLURM_`, of the variables that Slurm sets for a job, a step or a task. Other
/// variables, such as `SLURM_CONF`, are the user's settings.
#[rustfmt::skip]
const JOB_VARIABLE_PREFIXES: [&str; 49] = [
    "ACCTG_FREQ", "ARBITRARY_NODELIST", "ARRAY_", "CLUSTER_NAME", "CONTAINER", "CPU_BIND", "CPU_FREQ_REQ",
    "CPUS_", "DIST_PLANESIZE", "DISTRIBUTION", "EXPORT_ENV", "GET_USER_ENV", "GPU_", "GPUS", "GTIDS", "HET_",
    "JOB_", "JOBID", "LAUNCH_NODE_", "LOCALID", "MEM_", "NETWORK", "NNODES", "NODE_ALIASES", "NODEID",
    "NODELIST", "NPROCS", "NTASKS", "OOM", "OPEN_MODE", "OVERCOMMIT", "PMI", "PRIO_PROCESS", "PROCID",
    "PROFILE", "PTY_", "RESTART_COUNT", "RLIMIT_", "SCRIPT_CONTEXT", "SHARDS_", "SRUN_COMM_", "STEP",
    "SUBMIT_", "TASK", "THREADS_PER_CORE", "TOPOLOGY_", "TRES_", "UMASK", "WORKING_CLUSTER",
];

/// Whether Slurm sets a variable of this name to describe a job, a step or a task.
pub fn is_job_variable(name: &[u8]) -> bool {
    let has_job_prefix = |rest| starts_with_any(rest, &JOB_VARIABLE_PREFIXES);
    name.starts_with(b"SLURMD_") || name.strip_prefix(b"SLURM_").is_some_and(has_job_prefix)
}

/// Whether `id` is the `SLURM_JOB_ID` of a job in an instance that runs inside another job.
pub fn has_offset(id: &str) -> bool {
    id.parse().is_ok_and(|id: u64| id >= ID_OFFSETS.start)
}

/// One node's entry in `SLURM_TASKS_PER_NODE`, which is how many ranks `mpirun` starts there. It is the job's
/// `tasks` on the node. But if the job gives no number of tasks, it is as many as fit in the job's `cores`.
pub fn slot_count(request: &ResourceRequest, tasks: u32, cores: u64) -> u64 {
    let room = job::cpu_count(request, cores) / u64::from(request.cpus_held_per_task());
    match request.tasks.or(request.tasks_per_node) {
        Some(_) => tasks.into(),
        None => room.max(tasks.into()),
    }
}

fn starts_with_any(name: &[u8], prefixes: &[&str]) -> bool {
    let mut prefixes = prefixes.iter();
    prefixes.any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// Returns the variables that describe the enclosing job: those in `allocation`, and more that come from the
/// agent's own environment. The result becomes [`NodeContext::allocation`](crate::NodeContext::allocation),
/// and is empty only if the agent does not run inside a job.
///
/// The values in `allocation` win. For the agent of a secondary they are those of the group's primary.
pub fn with_enclosing_job(
    agent_environment: Environment,
    mut allocation: Environment,
) -> Environment {
    let id = value_of(&allocation, JOB_ID)
        .or_else(|| value_of(&agent_environment, JOB_ID))
        .or_else(|| value_of(&agent_environment, "BANYAN_JOB_ID"));
    let id = id.map(|id| (ENCLOSING_JOB_ID.into(), id.clone()));
    // `allocation` is non-empty only in `batch` and `alloc`, where a `run` is a step of the enclosing job.
    if !allocation.is_empty() {
        let variables = agent_environment.into_iter();
        allocation.splice(..0, variables.filter(|(name, _)| is_job_variable(name)));
    }
    allocation.extend(id);
    allocation
}

/// A builder for a list of `SLURM_*` variables.
#[derive(Default)]
struct Variables(Environment);

impl Variables {
    /// Sets the variable `SLURM_{name}`.
    fn set(&mut self, name: &str, value: impl ToString) {
        self.set_bytes(name, value.to_string().into());
    }

    /// Sets several variables to the same value.
    fn set_all(&mut self, names: &[&str], value: impl ToString) {
        let value = value.to_string();
        names.iter().for_each(|name| self.set(name, &value));
    }

    fn set_bytes(&mut self, name: &str, value: BString) {
        self.0.push((format!("SLURM_{name}").into(), value));
    }

    fn set_some(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    /// Sets the variable to the items joined by commas, unless there are none.
    fn set_list(&mut self, name: &str, items: Vec<String>) {
        self.set_some(name, (!items.is_empty()).then(|| items.join(",")));
    }

    /// Returns the variables whose values have at most `max_bytes`.
    fn without_long_values(mut self, max_bytes: usize) -> Environment {
        self.0.retain(|(_, value)| value.len() <= max_bytes);
        self.0
    }
}

/// Formats one count for each node as Slurm does. For example, 2, 2, 2, 1 becomes `2(x3),1`.
fn format_per_node(counts: impl Iterator<Item = u64>) -> String {
    let counts = Vec::from_iter(counts);
    let runs = counts.chunk_by(u64::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        nodes => format!("{}(x{nodes})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}

/// Reads a count for each node, in the form `2(x3),1`. Each item is a count, and how many nodes in a row have it.
pub fn parse_per_node(list: &str) -> Option<Vec<(u32, u32)>> {
    let parse = |run: &str| {
        let (count, nodes) = run
            .trim_end_matches(')')
            .split_once("(x")
            .unwrap_or((run, "1"));
        count.parse().ok().zip(nodes.parse().ok())
    };
    list.split(',').map(parse).collect()
}

/// How many ranks the enclosing job that these variables describe has room for, if there is such a job.
pub fn total_slots(allocation: &Environment) -> Option<u32> {
    let runs = parse_per_node(str::from_utf8(value_of(allocation, "SLURM_TASKS_PER_NODE")?).ok()?)?;
    runs.iter().try_fold(0_u32, |total, (slots, nodes)| {
        total.checked_add(slots.checked_mul(*nodes)?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_neighbours_are_counted() {
        assert_eq!(format_per_node([2, 2, 2, 1, 2].into_iter()), "2(x3),1,2");
    }

    #[test]
    fn settings_describe_no_job() {
        for name in [
            "SLURM_CONF",
            "SLURM_TIME_FORMAT",
            "SLURM_HOSTFILE",
            "JOB_ID",
        ] {
            assert!(!is_job_variable(name.as_bytes()), "{name}");
        }
    }
}
