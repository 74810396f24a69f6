//! Every option of `sbatch`, `srun` and `salloc`, and what becomes of it.

use self::Treatment::{Alias, JobOnly, Native, NoEffect, Only, Own, Refused};
use super::Program::{self, Salloc, Sbatch, Srun};
use crate::slurm::getopt::Takes::{self, Nothing, OptionalValue, Value};

/// What becomes of an option.
#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    /// It is the native option of the same name.
    Native,
    /// Like `Native`, but it describes an allocation. As in Slurm, a step accepts it, and takes no notice.
    JobOnly,
    /// It is another spelling of this option.
    Alias(&'static str),
    /// It has no native option of its name, and is handled in this module. The text is for `--help`.
    Own(&'static str),
    /// It cannot change a result here.
    NoEffect,
    /// It cannot change a result here with these values, and is refused with any other. The empty string
    /// stands for no value.
    Only(&'static [&'static str]),
    /// Banyan cannot honour it, for this reason.
    Refused(&'static str),
}

/// An option's long name, its letter, whether it has a value, the programs that have it, and its treatment.
pub struct Row(
    pub &'static str,
    pub Option<char>,
    pub Takes,
    pub &'static [Program],
    pub Treatment,
);

const ALL: &[Program] = &[Sbatch, Srun, Salloc];
const SBATCH: &[Program] = &[Sbatch];
const SRUN: &[Program] = &[Srun];
const SALLOC: &[Program] = &[Salloc];
const SBATCH_SRUN: &[Program] = &[Sbatch, Srun];
const SBATCH_SALLOC: &[Program] = &[Sbatch, Salloc];
const SRUN_SALLOC: &[Program] = &[Srun, Salloc];

const NO_CONTAINERS: Treatment = Refused("start the container's runtime as the job's command");
const NO_FREQUENCIES: Treatment = Refused("Banyan does not set clock frequencies");
const NO_SPECIAL_CORES: Treatment =
    Refused("no cores are set aside for the system; use --exclusive");
const OWN_USER: Treatment = Refused("a job runs as the user who submits it");

/// The options, in alphabetical order.
#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    Row("account", Some('A'), Value, ALL, JobOnly),
    Row("acctg-freq", None, Value, ALL, NoEffect),
    Row("array", Some('a'), Value, SBATCH, Native),
    Row("async", None, Nothing, SRUN, Refused("use `banyan submit` inside the job")),
    Row("batch", None, Value, SBATCH, Refused("the script runs on the job's first node")),
    Row("bb", None, Value, ALL, JobOnly),
    Row("bbf", None, Value, ALL, JobOnly),
    Row("bcast", None, OptionalValue, SRUN, Refused("copy the program with sbcast first")),
    Row("bcast-exclude", None, Value, SRUN, NoEffect),
    Row("begin", Some('b'), Value, ALL, JobOnly),
    Row("bell", None, Nothing, SALLOC, NoEffect),
    Row("chdir", Some('D'), Value, ALL, Native),
    Row("cluster", None, Value, ALL, Alias("clusters")),
    Row("cluster-constraint", None, Value, ALL, Refused("clusters have no features; use -C")),
    Row("clusters", Some('M'), Value, ALL, Own("The cluster: banyan, or for sbatch a child")),
    Row("comment", None, Value, ALL, Native),
    Row("compress", None, OptionalValue, SRUN, NoEffect),
    Row("consolidate-segments", None, Nothing, ALL, NoEffect),
    Row("constraint", Some('C'), Value, ALL, Native),
    Row("container", None, Value, ALL, NO_CONTAINERS),
    Row("container-id", None, Value, ALL, NO_CONTAINERS),
    Row("contiguous", None, Nothing, ALL, JobOnly),
    Row("core-spec", Some('S'), Value, ALL, NO_SPECIAL_CORES),
    Row("cores-per-socket", None, Value, ALL, JobOnly),
    Row("cpu-bind", None, Value, SRUN, Native),
    Row("cpu-freq", None, Value, ALL, NO_FREQUENCIES),
    Row("cpu_bind", None, Value, SRUN, Alias("cpu-bind")),
    Row("cpus-per-gpu", None, Value, ALL, Native),
    Row("cpus-per-task", Some('c'), Value, ALL, Native),
    Row("deadline", None, Value, ALL, JobOnly),
    Row("delay-boot", None, Value, ALL, NoEffect),
    Row("dependency", Some('d'), Value, ALL, JobOnly),
    Row("disable-status", Some('X'), Nothing, SRUN, NoEffect),
    Row("distribution", Some('m'), Value, ALL, Native),
    Row("epilog", None, Value, SRUN, Own("Run this program here after the tasks, with their command as its arguments")),
    Row("error", Some('e'), Value, SBATCH_SRUN, Native),
    Row("exact", None, Nothing, SRUN, Native),
    Row("exclude", Some('x'), Value, ALL, Native),
    Row("exclusive", None, OptionalValue, ALL, Native),
    Row("export", None, Value, SBATCH_SRUN, Native),
    Row("export-file", None, Value, SBATCH, Own("Take the job's variables from this file or descriptor, separated by NUL bytes")),
    Row("external-launcher", None, Nothing, SRUN, Own("Start a step that holds nothing, and may use all that the job has")),
    Row("extra", None, Value, ALL, NoEffect),
    Row("extra-node-info", Some('B'), Value, ALL, JobOnly),
    Row("get-user-env", None, OptionalValue, SBATCH, Native),
    Row("get-user-env", None, OptionalValue, SALLOC, OWN_USER),
    Row("gid", None, Value, SBATCH_SALLOC, OWN_USER),
    Row("gpu-bind", None, Value, ALL, Native),
    Row("gpu-freq", None, Value, ALL, NO_FREQUENCIES),
    Row("gpus", Some('G'), Value, ALL, Native),
    Row("gpus-per-node", None, Value, ALL, Native),
    Row("gpus-per-socket", None, Value, ALL, Native),
    Row("gpus-per-task", None, Value, ALL, Native),
    Row("gres", None, Value, ALL, Native),
    Row("gres-flags", None, Value, ALL, NoEffect),
    Row("help", Some('h'), Nothing, ALL, Own("Print this help")),
    Row("het-group", None, Value, SRUN, Native),
    Row("hint", None, Value, ALL, Native),
    Row("hold", Some('H'), Nothing, ALL, JobOnly),
    Row("ignore-pbs", None, Nothing, SBATCH, Own("Do not warn of #PBS and #BSUB lines, which are never read")),
    Row("ignore-signals", None, Value, SRUN, Refused("srun passes its signals on to the tasks")),
    Row("immediate", Some('I'), OptionalValue, SRUN_SALLOC, Native),
    Row("input", Some('i'), Value, SBATCH_SRUN, Native),
    Row("job-name", Some('J'), Value, ALL, Native),
    Row("jobid", None, Value, SRUN, Own("Start a step in this running job [default: $SLURM_JOB_ID]")),
    Row("kill-command", Some('K'), OptionalValue, SALLOC, Only(&["", "15", "term", "sigterm"])),
    Row("kill-on-bad-exit", Some('K'), OptionalValue, SRUN, Native),
    Row("kill-on-invalid-dep", None, Value, SBATCH, Only(&["yes"])),
    Row("label", Some('l'), Nothing, SRUN, Native),
    Row("licenses", Some('L'), Value, ALL, JobOnly),
    Row("mail-type", None, Value, ALL, JobOnly),
    Row("mail-user", None, Value, ALL, JobOnly),
    Row("mcs-label", None, Value, ALL, Refused("there are no security labels; use --exclusive=user")),
    Row("mem", None, Value, ALL, Native),
    Row("mem-bind", None, Value, ALL, Native),
    Row("mem-per-cpu", None, Value, ALL, Native),
    Row("mem-per-gpu", None, Value, ALL, Native),
    Row("mem-update", None, Value, ALL, Refused("a running job's memory cannot change")),
    Row("mincpus", None, Value, ALL, JobOnly),
    Row("mpi", None, Value, SRUN, Native),
    Row("msg-timeout", None, Value, SRUN, NoEffect),
    Row("multi-prog", None, Nothing, SRUN, Own("The command is a file that gives each rank its program")),
    Row("network", None, Value, ALL, Refused("Banyan does not manage the network")),
    Row("nice", None, OptionalValue, ALL, JobOnly),
    Row("no-allocate", Some('Z'), Nothing, SRUN, Refused("use `banyan exec`")),
    Row("no-bell", None, Nothing, SALLOC, NoEffect),
    Row("no-kill", Some('k'), OptionalValue, ALL, Native),
    Row("no-requeue", None, Nothing, SBATCH, Native),
    Row("no-shell", None, Nothing, SALLOC, Own("Run no command, and exit once the job has its nodes")),
    Row("nodefile", Some('F'), Value, ALL, Native),
    Row("nodelist", Some('w'), Value, ALL, Native),
    Row("nodes", Some('N'), Value, ALL, Native),
    Row("ntasks", Some('n'), Value, ALL, Native),
    Row("ntasks-per-core", None, Value, ALL, Native),
    Row("ntasks-per-gpu", None, Value, ALL, Native),
    Row("ntasks-per-node", None, Value, ALL, Native),
    Row("ntasks-per-socket", None, Value, ALL, JobOnly),
    Row("oom-kill-step", None, OptionalValue, ALL, Only(&["", "1"])),
    Row("open-mode", None, Value, SBATCH_SRUN, Native),
    Row("output", Some('o'), Value, SBATCH_SRUN, Native),
    Row("overcommit", Some('O'), Nothing, ALL, Native),
    Row("overlap", None, Nothing, SRUN, Native),
    Row("oversubscribe", Some('s'), Nothing, ALL, JobOnly),
    Row("parsable", None, Nothing, SBATCH, Own("Print only the job's id")),
    Row("partition", Some('p'), Value, ALL, JobOnly),
    Row("prefer", None, Value, ALL, JobOnly),
    Row("preserve-env", Some('E'), Nothing, SRUN, Own("Pass SLURM_NTASKS and SLURM_NNODES on to a step unchanged")),
    Row("priority", None, Value, ALL, Refused("use --nice")),
    Row("profile", None, Value, ALL, Only(&["none"])),
    Row("prolog", None, Value, SRUN, Own("Run this program here before the tasks, with their command as its arguments")),
    Row("propagate", None, OptionalValue, SBATCH_SRUN, Native),
    Row("pty", None, OptionalValue, SRUN, Native),
    Row("qos", Some('q'), Value, ALL, JobOnly),
    Row("quiet", Some('Q'), Nothing, ALL, Own("Print only errors")),
    Row("quit-on-interrupt", None, Nothing, SRUN, NoEffect),
    Row("reboot", None, Nothing, ALL, Refused("use `banyan node reboot`")),
    Row("relative", Some('r'), Value, SRUN, Own("Start the step on the job's nodes from this position on")),
    Row("replace-nodes", None, Nothing, SBATCH_SALLOC, Native),
    Row("requeue", None, OptionalValue, SBATCH, Native),
    Row("reservation", None, Value, ALL, JobOnly),
    Row("resources", None, Value, ALL, Refused("use --licenses")),
    Row("resv-ports", None, OptionalValue, ALL, Only(&["0"])),
    Row("runtime", None, Value, ALL, NO_CONTAINERS),
    Row("segment", None, Value, ALL, NoEffect),
    Row("send-libs", None, OptionalValue, SRUN, NoEffect),
    Row("signal", None, Value, ALL, JobOnly),
    Row("slurmd-debug", None, Value, SRUN, NoEffect),
    Row("sockets-per-node", None, Value, ALL, JobOnly),
    Row("spread-job", None, Nothing, ALL, Refused("the instance's settings choose among the nodes; use -w, -N or -C")),
    Row("spread-segments", None, Nothing, ALL, NoEffect),
    Row("stepmgr", None, Nothing, ALL, NoEffect),
    Row("switches", None, Value, ALL, JobOnly),
    Row("task-epilog", None, Value, SRUN, Native),
    Row("task-prolog", None, Value, SRUN, Native),
    Row("tasks-per-node", None, Value, ALL, Alias("ntasks-per-node")),
    Row("test-only", None, Nothing, SBATCH_SRUN, Native),
    Row("thread-spec", None, Value, ALL, NO_SPECIAL_CORES),
    Row("threads", Some('T'), Value, SRUN, NoEffect),
    Row("threads-per-core", None, Value, ALL, Native),
    Row("time", Some('t'), Value, ALL, Native),
    Row("time-min", None, Value, ALL, JobOnly),
    Row("tmp", None, Value, ALL, JobOnly),
    Row("treewidth", None, Value, SRUN, NoEffect),
    Row("tres-bind", None, Value, ALL, Own("gres/gpu:TYPE, which is --gpu-bind=TYPE")),
    Row("tres-per-task", None, Value, ALL, Own("A list of cpu=COUNT and gres/gpu[:MODEL]=COUNT for each task")),
    Row("uid", None, Value, SBATCH_SALLOC, OWN_USER),
    Row("unbuffered", Some('u'), Nothing, SRUN, Native),
    Row("usage", None, Nothing, ALL, Own("Print a list of the options")),
    Row("use-min-nodes", None, Nothing, ALL, Own("Take the lower end of a range of nodes")),
    Row("verbose", Some('v'), Nothing, ALL, NoEffect),
    Row("version", Some('V'), Nothing, ALL, Own("Print the version")),
    Row("wait", Some('W'), Nothing, SBATCH, Native),
    Row("wait", Some('W'), Value, SRUN, Own("Kill the other tasks this many seconds after the first has exited; 0 is never")),
    Row("wait-all-nodes", None, Value, SBATCH_SALLOC, NoEffect),
    Row("wait-for-children", None, Nothing, SRUN, Refused("let the task wait for its children")),
    Row("wckey", None, Value, ALL, JobOnly),
    Row("whole", None, Nothing, SRUN, NoEffect),
    Row("wrap", None, Value, SBATCH, Own("Queue a script that runs this line with /bin/sh")),
    Row("x11", None, OptionalValue, SRUN_SALLOC, JobOnly),
];

impl Program {
    /// The program's options.
    pub fn rows(self) -> impl Iterator<Item = &'static Row> {
        ROWS.iter().filter(move |row| row.3.contains(&self))
    }

    /// The program's option with this long name.
    pub fn row(self, name: &str) -> Option<&'static Row> {
        self.rows().find(|row| row.0 == name)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_program_has_a_name_or_a_letter_twice() {
        for program in ALL {
            let (mut names, mut letters) = (BTreeSet::new(), BTreeSet::new());
            for &Row(name, letter, _, _, treatment) in program.rows() {
                assert!(names.insert(name), "{name}");
                assert!(letter.is_none_or(|letter| letters.insert(letter)), "{name}");
                if let Alias(other) = treatment {
                    assert!(program.row(other).is_some(), "{name}");
                }
            }
        }
    }
}
