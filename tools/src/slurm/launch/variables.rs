//! The environment variables that give options to `sbatch`, `srun` and `salloc`.

use std::ffi::OsString;

use super::Program;
use crate::slurm::getopt::Takes;

/// The variables that all three programs read, without the prefix `SBATCH_`, `SLURM_` or `SALLOC_`, each
/// with its option.
#[rustfmt::skip]
const COMMON: &[(&str, &str)] = &[
    ("ACCOUNT", "account"), ("BURST_BUFFER", "bb"), ("CLUSTERS", "clusters"), ("CONSTRAINT", "constraint"),
    ("CORE_SPEC", "core-spec"), ("CPUS_PER_GPU", "cpus-per-gpu"), ("EXCLUSIVE", "exclusive"),
    ("GPU_BIND", "gpu-bind"), ("GPU_FREQ", "gpu-freq"), ("GPUS", "gpus"), ("GPUS_PER_NODE", "gpus-per-node"),
    ("GPUS_PER_TASK", "gpus-per-task"), ("GRES", "gres"), ("HINT", "hint"), ("MEM_BIND", "mem-bind"),
    ("MEM_PER_CPU", "mem-per-cpu"), ("MEM_PER_GPU", "mem-per-gpu"), ("MEM_PER_NODE", "mem"),
    ("NETWORK", "network"), ("NO_KILL", "no-kill"), ("OVERCOMMIT", "overcommit"), ("PARTITION", "partition"),
    ("PROFILE", "profile"), ("QOS", "qos"), ("REQ_SWITCH", "switches"), ("RESERVATION", "reservation"),
    ("SIGNAL", "signal"), ("SPREAD_JOB", "spread-job"), ("THREAD_SPEC", "thread-spec"),
    ("THREADS_PER_CORE", "threads-per-core"), ("TIMELIMIT", "time"), ("TRES_BIND", "tres-bind"),
    ("TRES_PER_TASK", "tres-per-task"), ("USE_MIN_NODES", "use-min-nodes"), ("WCKEY", "wckey"),
];

#[rustfmt::skip]
const SBATCH: &[(&str, &str)] = &[
    ("SBATCH_ARRAY_INX", "array"), ("SBATCH_BATCH", "batch"), ("SBATCH_CONTAINER", "container"),
    ("SBATCH_DISTRIBUTION", "distribution"), ("SBATCH_ERROR", "error"), ("SBATCH_EXPORT", "export"),
    ("SBATCH_GET_USER_ENV", "get-user-env"), ("SBATCH_IGNORE_PBS", "ignore-pbs"), ("SBATCH_INPUT", "input"),
    ("SBATCH_JOB_NAME", "job-name"), ("SBATCH_NO_REQUEUE", "no-requeue"), ("SBATCH_OPEN_MODE", "open-mode"),
    ("SBATCH_OUTPUT", "output"), ("SBATCH_REQUEUE", "requeue"), ("SBATCH_RUNTIME", "runtime"),
    ("SBATCH_WAIT", "wait"),
];

#[rustfmt::skip]
const SALLOC: &[(&str, &str)] = &[
    ("SALLOC_CONTAINER", "container"), ("SALLOC_IMMEDIATE", "immediate"), ("SALLOC_KILL_CMD", "kill-command"),
    ("SALLOC_RUNTIME", "runtime"),
];

/// `sbatch` and `salloc` read these two variables of `srun` as well.
const SHARED_WITH_SRUN: &[(&str, &str)] = &[("SLURM_CLUSTERS", "clusters"), ("SLURM_HINT", "hint")];

/// Of two variables for one option, the later one counts.
#[rustfmt::skip]
const SRUN: &[(&str, &str)] = &[
    ("SLURM_BCAST", "bcast"), ("SLURM_CPU_BIND", "cpu-bind"), ("SLURM_CPU_FREQ_REQ", "cpu-freq"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"), ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_DEPENDENCY", "dependency"), ("SLURM_DISTRIBUTION", "distribution"), ("SLURM_EPILOG", "epilog"),
    ("SLURM_EXACT", "exact"), ("SLURM_EXPORT_ENV", "export"), ("SRUN_EXPORT_ENV", "export"),
    ("SLURM_EXTERNAL_LAUNCHER", "external-launcher"), ("SLURM_IMMEDIATE", "immediate"),
    ("SLURM_JOB_NAME", "job-name"), ("SLURM_NNODES", "nodes"), ("SLURM_JOB_NUM_NODES", "nodes"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"), ("SLURM_LABELIO", "label"), ("SLURM_MPI_TYPE", "mpi"),
    ("SLURM_NPROCS", "ntasks"), ("SLURM_NTASKS", "ntasks"), ("SLURM_NTASKS_PER_CORE", "ntasks-per-core"),
    ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"), ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_NTASKS_PER_SOCKET", "ntasks-per-socket"), ("SLURM_OOMKILLSTEP", "oom-kill-step"),
    ("SLURM_OPEN_MODE", "open-mode"), ("SLURM_OVERLAP", "overlap"), ("SLURM_PROLOG", "prolog"),
    ("SLURM_REMOTE_CWD", "chdir"), ("SLURM_WORKING_DIR", "chdir"), ("SLURM_RESV_PORTS", "resv-ports"),
    ("SLURM_TASK_EPILOG", "task-epilog"), ("SLURM_TASK_PROLOG", "task-prolog"),
    ("SLURM_UNBUFFEREDIO", "unbuffered"), ("SLURM_WAIT", "wait"), ("SRUN_CONTAINER", "container"),
    ("SRUN_ERROR", "error"), ("SRUN_INPUT", "input"), ("SRUN_OUTPUT", "output"), ("SRUN_RUNTIME", "runtime"),
];

/// The variables that describe a job in a way that suits no step. A step has a name of its own, and inherits
/// the GPUs and hardware threads from the job itself.
const NOT_FOR_STEPS: [&str; 8] = [
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_HINT",
    "SLURM_JOB_NAME",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
];
/// The options whose value is optional, but whose variable says only whether the option is given.
const SWITCHES: [&str; 5] = ["exclusive", "get-user-env", "no-kill", "requeue", "x11"];

/// An option that a variable gives.
pub struct Setting {
    /// The variable's name.
    pub variable: String,
    /// The option's long name.
    pub option: &'static str,
    /// The option's value.
    pub value: Option<OsString>,
}

/// The options in this process's environment, in the order of rising precedence.
pub fn read(program: Program, is_step: bool) -> Vec<Setting> {
    let is_set = |(variable, option): (String, &'static str)| {
        let text = std::env::var_os(&variable)?;
        let takes = program.row(option)?.2;
        let is_switch = takes == Takes::Nothing || SWITCHES.contains(&option);
        let value = match switch_position(&text).filter(|_| is_switch) {
            Some(is_on) => is_on.then_some(None)?,
            None if takes == Takes::Nothing => return None,
            None if text.is_empty() => (takes == Takes::OptionalValue).then_some(None)?,
            None => Some(text),
        };
        Some(Setting {
            variable,
            option,
            value,
        })
    };
    names(program, is_step).filter_map(is_set).collect()
}

fn names(program: Program, is_step: bool) -> impl Iterator<Item = (String, &'static str)> {
    let (before, prefix, own) = match program {
        Program::Sbatch => (SHARED_WITH_SRUN, "SBATCH_", SBATCH),
        Program::Salloc => (SHARED_WITH_SRUN, "SALLOC_", SALLOC),
        Program::Srun => (&[][..], "SLURM_", SRUN),
    };
    let whole = |&(name, option): &(&str, &'static str)| (name.to_owned(), option);
    let common = (COMMON.iter()).map(move |&(name, option)| (format!("{prefix}{name}"), option));
    (before.iter().map(whole).chain(common))
        .chain(own.iter().map(whole))
        .chain(is_step.then(|| ("SLURM_STEP_GRES".into(), "gres")))
        .filter(move |(name, _)| !(is_step && NOT_FOR_STEPS.contains(&&**name)))
}

/// Whether a variable switches a flag on or off. An empty one switches it on.
fn switch_position(text: &OsString) -> Option<bool> {
    match &*text.to_str()?.to_ascii_lowercase() {
        "" | "yes" => Some(true),
        "no" => Some(false),
        number => number.parse::<i64>().ok().map(|number| number != 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_variable_has_an_option() {
        for program in [Program::Sbatch, Program::Srun, Program::Salloc] {
            for (variable, option) in names(program, false) {
                assert!(program.row(option).is_some(), "{variable}");
            }
        }
    }
}
