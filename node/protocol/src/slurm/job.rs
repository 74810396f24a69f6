//! The Slurm variables that describe a whole job, as far as they follow from its run request.

use banyan_sched::{
    CpuOrder, Distribution, JobId, Memory, Per, Refinements, ResourceRequest, Sharing, hostlist,
    value_of,
};

use super::{CLUSTER_NAME, ID_OFFSET, Variables, format_per_node, slot_count};
use crate::RunRequest;

/// The variables that are the same on all nodes of a job.
///
/// Slurm sets some of them only if the user gave an option. Where the resource request does not show whether
/// the option was given, the client has set the variable as a marker. The variable's value is still computed
/// here, as the submit hook or `banyan update` may have changed the request since.
pub(super) fn job_variables(run_request: &RunRequest) -> Variables {
    let (request, process) = (&run_request.spec.request, &run_request.spec.process);
    let is_set = |name| value_of(&process.variables, name).is_some();
    let offset = value_of(&process.variables, ID_OFFSET)
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    let slurm_id = |job: JobId| job.0.wrapping_add(offset.unwrap_or(0));
    let mut variables = Variables::default();

    // Open MPI aborts if it finds the node list without the old spelling of the id, `SLURM_JOBID`.
    let id = slurm_id(run_request.origin_attempt.job);
    variables.set_all(&["JOB_ID", "JOBID"], id);
    let nodelist = local_nodelist(run_request, &run_request.nodelist);
    variables.set_all(&["JOB_NODELIST", "NODELIST"], nodelist);
    let counts = || task_counts(run_request);
    variables.set_all(&["JOB_NUM_NODES", "NNODES"], counts().count());
    variables.set("CLUSTER_NAME", CLUSTER_NAME);
    variables.set("JOB_NAME", run_request.spec.name.replace('\0', ""));
    variables.set("JOB_PARTITION", &run_request.partition);
    let labels = &run_request.spec.labels;
    for (name, label) in [("JOB_ACCOUNT", &labels.account), ("JOB_QOS", &labels.qos)] {
        variables.set_some(name, label.as_ref().map(|text| text.replace('\0', "")));
    }
    variables.set("JOB_USER", &run_request.user.name);
    variables.set("JOB_UID", run_request.user.uid);
    variables.set("JOB_GID", run_request.user.gid);
    if !is_set("SLURM_SUBMIT_DIR") {
        variables.set_bytes("SUBMIT_DIR", process.directory.clone());
    }
    if let Some((array, index)) = run_request.array {
        variables.set("ARRAY_JOB_ID", slurm_id(array));
        variables.set("ARRAY_TASK_ID", index);
    }
    if let attempt @ 2.. = run_request.origin_attempt.number {
        variables.set("RESTART_COUNT", attempt - 1);
    }

    // The leader has set this for an exclusive job, as only it knows the sizes of the nodes.
    if request.sharing != Sharing::Exclusive || !is_set("SLURM_TASKS_PER_NODE") {
        let slots = (run_request.layout.shares())
            .map(|share| slot_count(request, share.tasks, request.cores_of(share)));
        variables.set("TASKS_PER_NODE", format_per_node(slots));
    }
    if request.tasks.or(request.tasks_per_node).is_some() {
        variables.set_all(&["NTASKS", "NPROCS"], counts().sum::<u32>());
    }
    variables.set_some("NTASKS_PER_NODE", request.tasks_per_node);
    // An exclusive job has whole nodes, whose sizes only the leader knows.
    if request.sharing != Sharing::Exclusive {
        let shares = run_request.layout.shares();
        let cpus = shares.map(|share| cpu_count(request, request.cores_of(share)));
        variables.set("JOB_CPUS_PER_NODE", format_per_node(cpus));
    }
    variables.set_some("THREADS_PER_CORE", request.threads_per_core);
    match request.memory {
        Memory::PerNode(mib) => variables.set("MEM_PER_NODE", mib),
        Memory::PerCpu(mib) => variables.set("MEM_PER_CPU", mib),
        Memory::Proportional | Memory::All => {}
    }

    set_refinement_variables(&mut variables, request);
    set_per_task_variables(&mut variables, request, is_set("SLURM_CPUS_PER_TASK"));
    if let Some(gpus) = &request.gpus {
        let name = match gpus.per {
            Per::Job => "GPUS",
            Per::Node => "GPUS_PER_NODE",
            Per::Task => "GPUS_PER_TASK",
        };
        let model = gpus.model.as_ref().map(|model| format!("{model}:"));
        variables.set(name, format!("{}{}", model.unwrap_or_default(), gpus.count));
    }
    let licenses = (request.licenses.iter()).map(|kind| format!("{}:{}", kind.name, kind.count));
    variables.set_list("JOB_LICENSES", licenses.collect());

    let distribution = match process.distribution {
        Distribution::Block => is_set("SLURM_DISTRIBUTION").then_some("block"),
        Distribution::Cyclic => Some("cyclic"),
        Distribution::Arbitrary(_) => Some("arbitrary"),
        Distribution::Plane(size) => {
            variables.set("DIST_PLANESIZE", size);
            Some("plane")
        }
    };
    let levels = distribution_levels(&request.refinements);
    variables.set_some(
        "DISTRIBUTION",
        distribution.map(|first| format!("{first}{levels}")),
    );
    variables
}

/// Sets the variables of the rarer options that a job or a step has.
pub(super) fn set_refinement_variables(variables: &mut Variables, request: &ResourceRequest) {
    let refinements = &request.refinements;
    variables.set_some("CPUS_PER_GPU", refinements.cpus_per_gpu);
    variables.set_some("MEM_PER_GPU", request.memory_per_gpu());
    variables.set_some("NTASKS_PER_CORE", refinements.tasks_per_core);
    variables.set_some("NTASKS_PER_GPU", refinements.tasks_per_gpu);
    variables.set_some("NTASKS_PER_SOCKET", refinements.tasks_per_socket);
    variables.set_some("OVERCOMMIT", refinements.overcommits.then_some(1));
}

/// What follows the first method in the value of `-m`, such as `:cyclic,pack`.
fn distribution_levels(refinements: &Refinements) -> String {
    let name = |order| match order {
        CpuOrder::Block => ":block",
        CpuOrder::Cyclic => ":cyclic",
        CpuOrder::FullyCyclic => ":fcyclic",
    };
    let orders = [refinements.socket_order, refinements.core_order];
    let last = orders.iter().rposition(|&order| order != CpuOrder::Block);
    let levels = orders.into_iter().take(last.map_or(0, |last| last + 1));
    let packing = (refinements.packs_tasks).map(|packs| if packs { ",pack" } else { ",nopack" });
    levels.map(name).chain(packing).collect()
}

/// Sets the variables for the resources of one task. For a task with one CPU, the CPU count is left out
/// unless `always_set_cpus` is true.
pub(super) fn set_per_task_variables(
    variables: &mut Variables,
    request: &ResourceRequest,
    always_set_cpus: bool,
) {
    let mut resources = Vec::new();
    if request.cpus_per_task > 1 || always_set_cpus {
        variables.set("CPUS_PER_TASK", request.cpus_per_task);
        resources.push(format!("cpu={}", request.cpus_per_task));
    }
    if let Some(gpus) = request.gpus.as_ref().filter(|gpus| gpus.per == Per::Task) {
        let model = gpus.model.as_ref().map(|model| format!(":{model}"));
        let model = model.unwrap_or_default();
        resources.push(format!("gres/gpu{model}={}", gpus.count));
    }
    variables.set_list("TRES_PER_TASK", resources);
}

/// The number of tasks on each node.
pub(super) fn task_counts(run_request: &RunRequest) -> impl Iterator<Item = u32> {
    run_request.layout.shares().map(|share| share.tasks)
}

/// How many CPUs the job sees in `cores` cores: `cores × threads_per_core`, where `threads_per_core` is 1
/// unless the job asked for another number.
pub(super) fn cpu_count(request: &ResourceRequest, cores: u64) -> u64 {
    cores * u64::from(request.threads_per_core.unwrap_or(1))
}

/// Translates a hostlist from the names at the job's origin to the names in a subinstance inside the job.
pub(super) fn local_nodelist(run_request: &RunRequest, nodelist: &str) -> String {
    match &run_request.spec.remote_origin {
        Some(remote_origin) if remote_origin.span.is_none() => {
            nodelist.replace(&remote_origin.prefix, "")
        }
        _ => hostlist::flattened(nodelist),
    }
}
