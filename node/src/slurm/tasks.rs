//! What a keeper gives to the processes of an attempt.

use banyan_pmi::Job;
use banyan_sched::{Environment, JobKind, Mpi, Role};

use super::{ID_OFFSET, JOB_ID, Variables, describes_job, job, per_node, value_of};
use crate::protocol::{Order, Site};

/// Linux starts no program that has a variable of more than 128 KiB.
const MAX_VALUE_BYTES: usize = 120 << 10;
/// A batch script has these as a task on its node, and its steps do not inherit them.
const OF_SCRIPT: [&str; 9] = [
    "SLURMD_NODENAME",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_GTIDS",
    "SLURM_JOB_GPUS",
    "SLURM_LOCALID",
    "SLURM_NODEID",
    "SLURM_PROCID",
    "SLURM_TOPOLOGY_ADDR",
];
/// An `mpirun` that a task starts would take Slurm's variables for a reason to call `srun`. These keep
/// MPICH, Intel MPI, Open MPI 4 and Open MPI 5 to what they do without those.
const MPIRUN_DEFAULTS: [(&str, &str); 7] = [
    ("HYDRA_LAUNCHER", "ssh"),
    ("HYDRA_RMK", "user"),
    ("I_MPI_HYDRA_BOOTSTRAP", "ssh"),
    ("OMPI_MCA_plm", "^slurm"),
    ("OMPI_MCA_ras", "^slurm"),
    ("PRTE_MCA_plm", "^slurm"),
    ("PRTE_MCA_ras", "^slurm"),
];

pub(super) fn is_of_script(name: &[u8]) -> bool {
    OF_SCRIPT.iter().any(|own| name.starts_with(own.as_bytes()))
}

/// What Slurm would call the processes of an attempt.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The script of `batch`.
    Script,
    /// The command of `alloc`, which is no task.
    Command,
    /// A `run` inside one of those.
    Step,
    /// An `exec` there. It is the remote shell of `mpirun`, whose ranks inherit its variables, so it
    /// has none of a task.
    Shell,
    /// Any other job of an instance inside a job. It has an id of its own, as a script that finds none,
    /// or that of the job outside, may remove the scratch directories of others.
    Job,
}

/// What an attempt has of its node.
pub struct Held<'a> {
    pub cores: usize,
    /// As their runtime names them.
    pub gpus: &'a str,
}

impl Kind {
    /// `None` for a job that gets no variable of Slurm's.
    pub fn of(order: &Order, site: &Site) -> Option<Self> {
        let spec = &order.spec;
        let is_in_allocation = value_of(&site.allocation, JOB_ID).is_some()
            && (spec.guest.is_none() || spec.is_own_part());
        match (spec.process.role, spec.kind) {
            (Role::Relay(_), _) => None,
            (Role::Nest, JobKind::Foreground) => Some(Self::Command),
            (Role::Nest, _) => Some(Self::Script),
            (_, JobKind::Foreground) if is_in_allocation => Some(Self::Step),
            (_, JobKind::Exec) if is_in_allocation => Some(Self::Shell),
            _ => value_of(&spec.process.variables, ID_OFFSET).map(|_| Self::Job),
        }
    }

    /// What the submitter's own variables win over.
    pub fn defaults(self) -> Environment {
        // The instance inside a job has settings for the `mpirun` of its command.
        let is_nest = matches!(self, Self::Script | Self::Command);
        let defaults = MPIRUN_DEFAULTS.iter().filter(|_| !is_nest);
        (defaults.map(|&(name, value)| (name.into(), value.into()))).collect()
    }

    /// What all tasks on a node have. Of two values for one name, the later counts.
    pub fn of_share(
        self,
        order: &Order,
        site: &Site,
        job: &Job,
        mpi: Mpi,
        held: &Held,
    ) -> Environment {
        let mut variables = match self {
            Self::Script | Self::Command | Self::Job => job::describe(order),
            Self::Step | Self::Shell => {
                let all = site.allocation.iter();
                Variables(
                    all.filter(|(name, _)| describes_job(name))
                        .cloned()
                        .collect(),
                )
            }
        };
        if self != Self::Command {
            let node = job::local_names(order, &order.name_of(&site.name));
            variables.set("TOPOLOGY_ADDR", &node);
            variables.set("TOPOLOGY_ADDR_PATTERN", "node");
            variables.0.push(("SLURMD_NODENAME".into(), node.into()));
        }
        if self.has_ranks() {
            describe_node(&mut variables, order, job, held);
        }
        match self {
            Self::Step => describe_step(&mut variables, order, mpi, order.known_as.job.0 - 1),
            Self::Job => describe_step(&mut variables, order, mpi, 0),
            Self::Script | Self::Command | Self::Shell => {}
        }
        if !held.gpus.is_empty() && self != Self::Shell {
            let is_nest = order.spec.process.role == Role::Nest;
            variables.set(if is_nest { "JOB_GPUS" } else { "STEP_GPUS" }, held.gpus);
        }
        variables.within(MAX_VALUE_BYTES)
    }

    /// What one task has on top of that.
    pub fn of_task(self, rank: u32, local_rank: usize) -> Environment {
        let mut variables = Variables::default();
        if self.has_ranks() {
            variables.set("PROCID", rank);
            variables.set("LOCALID", local_rank);
        }
        variables.0
    }

    fn has_ranks(self) -> bool {
        matches!(self, Self::Script | Self::Step | Self::Job)
    }
}

fn describe_node(variables: &mut Variables, order: &Order, job: &Job, held: &Held) {
    let ranks = job.map.ranks_of(job.position);
    variables.set("NODEID", job.position);
    variables.set(
        "GTIDS",
        Vec::from_iter(ranks.iter().map(u32::to_string)).join(","),
    );
    if let Some(share) = order.layout.share(job.position as usize) {
        let shape = &order.spec.shape;
        let cores = shape.cores_for(share.tasks).max(held.cores as u64);
        variables.set("CPUS_ON_NODE", job::cpus(shape, cores));
        variables.set_some("GPUS_ON_NODE", (share.gpus > 0).then_some(share.gpus));
    }
}

/// As under `srun`, the counts are the step's, but the list of nodes stays the job's.
fn describe_step(variables: &mut Variables, order: &Order, mpi: Mpi, step: u64) {
    let (nodes, tasks) = (job::tasks(order).count(), job::tasks(order).sum::<u32>());
    let each = per_node(job::tasks(order).map(u64::from));
    for (names, value) in [
        (
            &["NTASKS", "NPROCS", "STEP_NUM_TASKS"][..],
            tasks.to_string(),
        ),
        (&["NNODES", "STEP_NUM_NODES"], nodes.to_string()),
        (&["TASKS_PER_NODE", "STEP_TASKS_PER_NODE"], each),
        (&["STEP_NODELIST"], job::local_names(order, &order.nodelist)),
    ] {
        names.iter().for_each(|name| variables.set(name, &value));
    }
    let names_cpus = value_of(&variables.0, "SLURM_CPUS_PER_TASK").is_some();
    variables
        .0
        .retain(|(name, _)| name != "SLURM_TRES_PER_TASK");
    job::describe_each_task(variables, &order.spec.shape, names_cpus);
    // Open MPI aborts in a step that has an id and no PMIx.
    if mpi.has_pmix() {
        variables.set("STEP_ID", step);
        variables.set("STEPID", step);
    }
}
