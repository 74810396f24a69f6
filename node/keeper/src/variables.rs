//! Builds the environment variables of tasks and hooks.

use banyan_pmi::pmix::FABRIC_KEY_VARIABLE;
use banyan_pmi::{LocalTask, MpiJob, PROGRAM_VARIABLE};
use banyan_protocol::slurm::tasks::{NodeResources, SlurmKind};
use banyan_protocol::task_exit::REPORTED_EXITS;
use banyan_protocol::{NodeContext, PrepareRequest, RunRequest, slurm, subinstance};
use banyan_sched::{Environment, GroupRole, JobPath, Mpi, Process, value_of};
use bstr::BString;

use crate::binding::NodeBinding;

/// Variables that describe the job in which the submitter runs, if any, and would mislead the new job.
const MISLEADING_PREFIXES: [&str; 9] = [
    PROGRAM_VARIABLE,
    "BANYAN_ARRAY_",
    "BANYAN_CGROUP",
    slurm::ENCLOSING_JOB_ID,
    slurm::ID_OFFSET,
    "GPU_DEVICE_ORDINAL",
    "HIP_VISIBLE_DEVICES",
    "OMPI_PARENT_PORT",
    "ROCR_VISIBLE_DEVICES",
];
/// Settings of libpmix under which a task could not talk to Banyan's PMIx host.
const PMIX_CONNECTION_SETTINGS: [&str; 3] = ["PMIX_MCA_gds", "PMIX_MCA_psec", "PMIX_MCA_ptl"];
const HOOK_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The whole environment of a hook. Nothing in it comes from the job's own environment.
pub fn for_hook(
    request: &PrepareRequest,
    context: &NodeContext,
    nodelist: Option<&String>,
) -> Environment {
    let mut environment = vec![
        variable("PATH", HOOK_PATH),
        variable(
            subinstance::JOB_ID,
            subinstance::id_prefix(&context.allocation).join(request.listed_job.into()),
        ),
        variable("BANYAN_JOB_USER", &request.user.name),
        variable("BANYAN_JOB_UID", request.user.uid),
        variable("BANYAN_NODE", &context.name),
    ];
    environment.extend(nodelist.map(|nodelist| variable("BANYAN_NODELIST", nodelist)));
    environment
}

/// The submitter's variables that the job keeps.
fn inherited(environment: &Environment, mpi: Mpi) -> impl Iterator<Item = &(BString, BString)> {
    let submitter_is_task = (environment.iter())
        .any(|(name, value)| name == "PMIX_NAMESPACE" && value.starts_with(b"banyan-"));
    environment.iter().filter(move |(name, value)| {
        let starts_with = |prefix: &&str| name.starts_with(prefix.as_bytes());
        // If the submitter is itself a task, Banyan gave it these variables along with PMIx. Without PMIx,
        // `OMPI_MCA_schizo=ompi` makes Open MPI abort if Slurm's variables are set. The directories that the
        // `*_backing_directory` variables name are removed when the submitter's job ends.
        let came_with_pmix = || {
            (name == "OMPI_MCA_schizo" && value == "ompi")
                || name == FABRIC_KEY_VARIABLE
                || (name.starts_with(b"OMPI_MCA_") && name.ends_with(b"_backing_directory"))
        };
        !(MISLEADING_PREFIXES.iter().any(starts_with)
            || subinstance::VARIABLES.iter().any(|own| name == own)
            || slurm::is_job_variable(name)
            || banyan_pmi::is_launcher_variable(name)
            || (mpi.has_pmix() && PMIX_CONNECTION_SETTINGS.iter().any(starts_with))
            || (submitter_is_task && came_with_pmix()))
    })
}

/// The variables that all tasks on a node share. If a name appears twice, the later value counts.
pub fn for_node(
    request: &RunRequest,
    context: &NodeContext,
    job: &MpiJob,
    mpi: Mpi,
    binding: &NodeBinding,
) -> Environment {
    let (spec, map) = (&request.spec, &job.rank_map);
    let (kind, identity) = (SlurmKind::of(request, context), request.identity(context));
    let full_id = |instance: JobPath| instance.join(request.attempt.job.into());
    let job_variables = (spec.process.variables.iter())
        .filter(|(name, _)| name != slurm::ID_OFFSET && name != REPORTED_EXITS);
    let mut environment = kind.map(SlurmKind::default_variables).unwrap_or_default();
    let inherited = inherited(&request.inherited.environment, mpi);
    environment.extend(inherited.chain(job_variables).cloned());
    environment.extend([
        variable(subinstance::JOB_ID, identity.id),
        variable(
            subinstance::LOCAL_JOB_ID,
            full_id(subinstance::id_prefix(&context.allocation)),
        ),
        variable(subinstance::JOB_NAME, identity.name),
        variable(subinstance::ATTEMPT, request.origin_attempt.number),
        variable("BANYAN_PARTITION", &request.partition),
        variable("BANYAN_SIZE", map.size()),
        variable("BANYAN_LOCAL_SIZE", map.tasks[job.position as usize]),
        variable("BANYAN_CPUS_PER_TASK", spec.request.cpus_per_task),
        variable("BANYAN_NODE", request.origin_node_name(&context.name)),
        variable("BANYAN_NODE_INDEX", job.position),
        variable("BANYAN_NODE_COUNT", map.nodes()),
        variable("BANYAN_NODELIST", &request.nodelist),
        ("BANYAN_SOCKET".into(), context.socket.clone()),
        ("PWD".into(), spec.process.directory.clone()),
    ]);
    environment.extend(spec.group.map(|role| match role {
        GroupRole::Component { offset: 0, count } => variable(subinstance::COMPONENT_COUNT, count),
        _ => variable(subinstance::PRIMARY_ID, role.primary(request.attempt.job).0),
    }));
    let is_step = request.is_step(context);
    let of_enclosing_job = context.allocation.iter().filter(|(name, _)| {
        let is_for_steps = subinstance::SHARED_WITH_STEPS
            .iter()
            .any(|shared| name == shared);
        !slurm::is_job_variable(name) && (is_step || !is_for_steps)
    });
    environment.extend(of_enclosing_job.cloned());
    let (path, submitter) = (
        value_of(&environment, "PATH"),
        &request.inherited.environment,
    );
    let path = subinstance::search_path(path, submitter, &context.allocation);
    environment.extend(path.map(|path| ("PATH".into(), path)));
    // An exec has no id, so its path stays that of the enclosing job.
    let path = subinstance::path_in(&context.allocation, subinstance::JOB_PATH);
    let path = path.filter(|_| request.attempt.job.is_listed());
    environment.extend(path.map(|path| variable(subinstance::JOB_PATH, full_id(path))));
    environment.extend((identity.step).map(|step| variable(subinstance::STEP_ID, step)));
    if let Some((array, index)) = identity.array {
        environment.extend([
            variable("BANYAN_ARRAY_ID", array),
            variable("BANYAN_ARRAY_INDEX", index),
        ]);
    }
    if let Some(kind) = kind {
        let resources = NodeResources {
            cores: binding.assignment.slots.len(),
            gpus: &binding.gpu_names,
        };
        environment.extend(kind.node_variables(request, context, job, mpi, &resources));
    }
    environment.extend(mpi.has_pmi().then(|| variable("PMI_SIZE", map.size())));
    let is_spawned = mpi.has_pmi() && spec.process.world.family.is_some();
    environment.extend(is_spawned.then(|| variable("PMI_SPAWNED", 1)));
    environment
}

/// The variables that one task has in addition to those of [`for_node`].
pub fn for_task(
    process: &Process,
    task: &LocalTask,
    local_rank: usize,
    mpi: Mpi,
    kind: Option<SlurmKind>,
) -> Environment {
    let rank = task.rank;
    let mut environment = vec![
        variable("BANYAN_RANK", rank),
        variable("BANYAN_LOCAL_RANK", local_rank),
    ];
    let has_programs = !process.world.programs.is_empty();
    environment.extend(has_programs.then(|| variable(PROGRAM_VARIABLE, task.program)));
    // A daemon takes this for its place in the list of nodes that `mpirun` has given to `srun`.
    environment.extend(process.is_launcher.then(|| variable("SLURM_NODEID", rank)));
    environment.extend(mpi.has_pmi().then(|| variable("PMI_RANK", rank)));
    if let Some(kind) = kind {
        environment.extend(kind.task_variables(rank, local_rank));
    }
    environment
}

fn variable(name: &str, value: impl ToString) -> (BString, BString) {
    (name.into(), value.to_string().into())
}
