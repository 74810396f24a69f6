//! The Slurm variables that a keeper gives to the processes of an attempt.

use banyan_pmi::MpiJob;
use banyan_sched::{Environment, JobKind, Mpi, Role, Sharing, value_of};
use bstr::BString;

use super::{
    ID_OFFSET, JOB_ID, OFFSET_OF_SRUN, TASK_PID, Variables, format_per_node, is_job_variable, job,
};
use crate::{NodeContext, RunRequest};

/// Linux starts no program that has a variable of more than 128 KiB.
const MAX_VALUE_BYTES: usize = 120 << 10;
/// These describe a job's part of one node.
const NODE_VARIABLES: [&str; 4] = [
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    JOB_GPUS,
    "SLURM_NODEID",
];
const JOB_GPUS: &str = "SLURM_JOB_GPUS";
/// These describe one task or one step, so no other step inherits them.
const TASK_VARIABLES: [&str; 7] = [
    "SLURM_GTIDS",
    "SLURM_LOCALID",
    "SLURM_PROCID",
    "SLURM_STEPID",
    "SLURM_STEP_GPUS",
    "SLURM_STEP_ID",
    TASK_PID,
];
/// If a task starts `mpirun`, Slurm's variables would make `mpirun` call `srun`. These defaults keep MPICH,
/// Intel MPI, Open MPI 4 and Open MPI 5 on the launchers that they use outside Slurm.
const MPIRUN_DEFAULTS: [(&str, &str); 7] = [
    ("HYDRA_LAUNCHER", "ssh"),
    ("HYDRA_RMK", "user"),
    ("I_MPI_HYDRA_BOOTSTRAP", "ssh"),
    ("OMPI_MCA_plm", "^slurm"),
    ("OMPI_MCA_ras", "^slurm"),
    ("PRTE_MCA_plm", "^slurm"),
    ("PRTE_MCA_ras", "^slurm"),
];

/// What Slurm would call the processes of an attempt. This decides which variables they get.
#[derive(Clone, Copy, PartialEq)]
pub enum SlurmKind {
    /// The script of `batch`.
    Script,
    /// The command of `alloc`, which Slurm does not count as a task.
    Command,
    /// A `run` inside `batch` or `alloc`.
    Step,
    /// An `exec` inside `batch` or `alloc`. Like a login to one of the job's nodes, it gets no per-task variables.
    Shell,
    /// A job of `srun`, or any other job of an instance that runs inside a job. It gets its own `SLURM_JOB_ID`. A script that
    /// found no id, or the enclosing job's, might remove the scratch directories of other jobs.
    Job,
}

/// The cores and GPUs that the keeper has assigned to an attempt on its node.
pub struct NodeResources<'a> {
    /// The number of cores.
    pub cores: usize,
    /// The list of GPUs, as their runtime names them.
    pub gpus: &'a str,
}

impl SlurmKind {
    /// Classifies an attempt. Returns `None` for a job that gets no Slurm variables.
    pub fn of(run_request: &RunRequest, node_context: &NodeContext) -> Option<Self> {
        let spec = &run_request.spec;
        let is_in_allocation = value_of(&node_context.allocation, JOB_ID).is_some()
            && (spec.remote_origin.is_none() || spec.is_local_part());
        let mut variables = spec.process.variables.iter();
        let is_of_srun =
            variables.any(|(name, value)| name == ID_OFFSET && value == OFFSET_OF_SRUN);
        match (spec.process.role, spec.kind) {
            (Role::Relay(_), _) => None,
            // This is the shell of `srun --pty`, which Slurm counts as a task.
            (Role::Subinstance, JobKind::Foreground) if is_of_srun => Some(Self::Job),
            (Role::Subinstance, JobKind::Foreground) => Some(Self::Command),
            (Role::Subinstance, _) => Some(Self::Script),
            (_, JobKind::Foreground) if is_in_allocation => Some(Self::Step),
            (_, JobKind::Exec) if is_in_allocation => Some(Self::Shell),
            _ => value_of(&spec.process.variables, ID_OFFSET).map(|_| Self::Job),
        }
    }

    /// Default values of variables, which the submitter's own environment overrides.
    pub fn default_variables(self) -> Environment {
        // A subinstance has its own settings for an `mpirun` in the job's command.
        let is_subinstance = matches!(self, Self::Script | Self::Command);
        let mpirun = MPIRUN_DEFAULTS.iter().filter(|_| !is_subinstance);
        // Scripts rely on Slurm to set TMPDIR.
        let defaults = (mpirun.chain(&[("TMPDIR", "/tmp")]))
            .chain((self == Self::Script).then_some(&("ENVIRONMENT", "BATCH")));
        (defaults.map(|&(name, value)| (name.into(), value.into()))).collect()
    }

    /// The variables that all tasks on this node share. If a name occurs twice, the later value counts.
    pub fn node_variables(
        self,
        run_request: &RunRequest,
        node_context: &NodeContext,
        job: &MpiJob,
        mpi: Mpi,
        node_resources: &NodeResources,
    ) -> Environment {
        let mut variables = match self {
            Self::Script | Self::Command | Self::Job => job::job_variables(run_request),
            Self::Step => inherited_variables(run_request, node_context, &[JOB_GPUS]),
            Self::Shell => inherited_variables(run_request, node_context, &NODE_VARIABLES),
        };
        if self != Self::Command {
            let origin_name = run_request.origin_node_name(&node_context.name);
            let node = job::local_nodelist(run_request, &origin_name);
            variables.set("TOPOLOGY_ADDR", &node);
            variables.set("TOPOLOGY_ADDR_PATTERN", "node");
            variables.0.push(("SLURMD_NODENAME".into(), node.into()));
        }
        if self.has_ranks() {
            let may_use_node = self == Self::Step
                && run_request.spec.request.sharing == Sharing::Overlap
                && value_of(&run_request.spec.process.variables, "SLURM_CPUS_PER_TASK").is_none();
            // An overlapping step is assigned no cores. Unless it has `-c`, it may use all of the job's.
            let topology = &node_context.topology;
            let cores = match may_use_node {
                true => (topology.declared).map_or(topology.cores.len() as u64, u64::from),
                false => node_resources.cores as u64,
            };
            set_node_variables(&mut variables, run_request, job, cores);
        }
        match self {
            Self::Step => {
                let step = run_request.origin_attempt.job.step();
                set_step_variables(&mut variables, run_request, mpi, step);
                // The step's client has set these for its options.
                let given = run_request.spec.process.variables.iter();
                (variables.0).extend(given.filter(|(name, _)| is_job_variable(name)).cloned());
            }
            Self::Job => set_step_variables(&mut variables, run_request, mpi, 0),
            Self::Script | Self::Command | Self::Shell => {}
        }
        if !node_resources.gpus.is_empty() && self != Self::Shell {
            let name = match run_request.spec.process.role == Role::Subinstance {
                true => "JOB_GPUS",
                false => "STEP_GPUS",
            };
            variables.set(name, node_resources.gpus);
        }
        variables.without_long_values(MAX_VALUE_BYTES)
    }

    /// The variables that one task gets in addition to [`Self::node_variables`].
    pub fn task_variables(self, rank: u32, local_rank: usize) -> Environment {
        let mut variables = Variables::default();
        if self.has_ranks() {
            variables.set("PROCID", rank);
            variables.set("LOCALID", local_rank);
            variables.0.push((TASK_PID.into(), "".into()));
        }
        variables.0
    }

    fn has_ranks(self) -> bool {
        matches!(self, Self::Script | Self::Step | Self::Job)
    }
}

/// The variables that describe the enclosing job. A submitter inside that job passes them on as its script
/// has left them, as `srun` does: a script may add an offset to its array index, for example. Of the
/// [`NODE_VARIABLES`], those in `of_node` have this node's values, and the others are left out.
fn inherited_variables(
    run_request: &RunRequest,
    node_context: &NodeContext,
    of_node: &[&str],
) -> Variables {
    let (submitter, job) = (&run_request.inherited.environment, &node_context.allocation);
    let source = match value_of(submitter, JOB_ID) == value_of(job, JOB_ID) {
        true => submitter,
        false => job,
    };
    let is_among = |names: &[&str], name: &BString| names.iter().any(|other| name == other);
    let for_job = source.iter().filter(|(name, _)| {
        is_job_variable(name)
            && !is_among(&NODE_VARIABLES, name)
            && !is_among(&TASK_VARIABLES, name)
    });
    let for_node = job.iter().filter(|(name, _)| is_among(of_node, name));
    Variables(for_job.chain(for_node).cloned().collect())
}

fn set_node_variables(
    variables: &mut Variables,
    run_request: &RunRequest,
    job: &MpiJob,
    usable_cores: u64,
) {
    let ranks = job.rank_map.ranks_of(job.position);
    variables.set("NODEID", job.position);
    let ranks = Vec::from_iter(ranks.iter().map(u32::to_string));
    variables.set("GTIDS", ranks.join(","));
    if let Some(share) = run_request.layout.share(job.position as usize) {
        let request = &run_request.spec.request;
        let cores = request.cores_of(share).max(usable_cores);
        variables.set("CPUS_ON_NODE", job::cpu_count(request, cores));
        variables.set_some("GPUS_ON_NODE", (share.gpus > 0).then_some(share.gpus));
    }
}

/// Sets the variables of a step. As under `srun`, the counts of nodes and tasks become the step's, but
/// `SLURM_NODELIST` stays the job's, unless the job is heterogeneous.
fn set_step_variables(variables: &mut Variables, run_request: &RunRequest, mpi: Mpi, step: u64) {
    let counts = || job::task_counts(run_request);
    let tasks_per_node = format_per_node(counts().map(u64::from));
    let nodelist = job::local_nodelist(run_request, &run_request.nodelist);
    let tasks: u32 = counts().sum();
    variables.set_all(&["NTASKS", "NPROCS", "STEP_NUM_TASKS"], tasks);
    variables.set_all(&["NNODES", "STEP_NUM_NODES"], counts().count());
    variables.set_all(&["TASKS_PER_NODE", "STEP_TASKS_PER_NODE"], tasks_per_node);
    // The script's values describe the first component, in which the step may not run at all.
    if value_of(&variables.0, "SLURM_HET_SIZE").is_some() {
        variables.set_all(&["JOB_NODELIST", "NODELIST"], &nodelist);
        variables.set("JOB_NUM_NODES", counts().count());
    }
    variables.set("STEP_NODELIST", nodelist);
    variables.set_some("LAUNCH_NODE_IPADDR", run_request.client_address);
    let umask = run_request.spec.process.umask;
    variables.set_some("UMASK", umask.map(|mask| format!("{mask:04o}")));
    let overcommits = run_request.spec.request.refinements.overcommits;
    variables.set_some("OVERCOMMIT", overcommits.then_some(1));
    let always_set_cpus = [&variables.0, &run_request.spec.process.variables]
        .iter()
        .any(|list| value_of(list, "SLURM_CPUS_PER_TASK").is_some());
    variables
        .0
        .retain(|(name, _)| name != "SLURM_TRES_PER_TASK");
    job::set_per_task_variables(variables, &run_request.spec.request, always_set_cpus);
    job::set_refinement_variables(variables, &run_request.spec.request);
    // Open MPI aborts in a step that has `SLURM_STEP_ID` and no PMIx.
    if mpi.has_pmix() {
        variables.set_all(&["STEP_ID", "STEPID"], step);
    }
}
