//! The variables that describe a whole job, as far as its order tells them.

use banyan_sched::{Distribution, JobId, Memory, Per, Shape, Sharing, hostlist};

use super::{ID_OFFSET, Variables, per_node, value_of};
use crate::protocol::Order;

/// Some are set only if an option was given. Where the job's shape cannot tell, its client has set
/// them, but the site's hook or `update` may have changed the value since.
pub(super) fn describe(order: &Order) -> Variables {
    let (shape, process) = (&order.spec.shape, &order.spec.process);
    let is_set = |name| value_of(&process.variables, name).is_some();
    let offset = value_of(&process.variables, ID_OFFSET)
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    let number = |job: JobId| job.0.wrapping_add(offset.unwrap_or(0));
    let mut variables = Variables::default();

    // Open MPI aborts if it finds the nodes without the old spelling of the id.
    let (nodelist, nodes) = (local_names(order, &order.nodelist), tasks(order).count());
    for (names, value) in [
        (["JOB_ID", "JOBID"], number(order.known_as.job).to_string()),
        (["JOB_NODELIST", "NODELIST"], nodelist),
        (["JOB_NUM_NODES", "NNODES"], nodes.to_string()),
    ] {
        names.iter().for_each(|name| variables.set(name, &value));
    }
    variables.set("CLUSTER_NAME", "banyan");
    variables.set("JOB_NAME", order.spec.name.replace('\0', ""));
    variables.set("JOB_PARTITION", &order.partition);
    variables.set("JOB_USER", &order.user.name);
    variables.set("JOB_UID", order.user.uid);
    variables.set("JOB_GID", order.user.gid);
    if !is_set("SLURM_SUBMIT_DIR") {
        variables.set_bytes("SUBMIT_DIR", process.directory.clone());
    }
    if let Some((array, index)) = order.array {
        variables.set("ARRAY_JOB_ID", number(array));
        variables.set("ARRAY_TASK_ID", index);
    }
    if let attempt @ 2.. = order.known_as.number {
        variables.set("RESTART_COUNT", attempt - 1);
    }

    variables.set("TASKS_PER_NODE", per_node(tasks(order).map(u64::from)));
    if shape.tasks.or(shape.tasks_per_node).is_some() {
        let total: u32 = tasks(order).sum();
        variables.set("NTASKS", total);
        variables.set("NPROCS", total);
    }
    variables.set_some("NTASKS_PER_NODE", shape.tasks_per_node);
    // Only the leader knows how large whole nodes are.
    if shape.sharing != Sharing::Exclusive {
        let counts = tasks(order).map(|tasks| cpus(shape, shape.cores_for(tasks)));
        variables.set("JOB_CPUS_PER_NODE", per_node(counts));
    }
    variables.set_some("THREADS_PER_CORE", shape.threads_per_core);
    match shape.memory {
        Memory::PerNode(mib) => variables.set("MEM_PER_NODE", mib),
        Memory::PerCpu(mib) => variables.set("MEM_PER_CPU", mib),
        Memory::Proportional | Memory::All => {}
    }

    describe_each_task(&mut variables, shape, is_set("SLURM_CPUS_PER_TASK"));
    if let Some(gpus) = &shape.gpus {
        let name = match gpus.per {
            Per::Job => "GPUS",
            Per::Node => "GPUS_PER_NODE",
            Per::Task => "GPUS_PER_TASK",
        };
        let model = gpus.model.as_ref().map(|model| format!("{model}:"));
        variables.set(name, format!("{}{}", model.unwrap_or_default(), gpus.count));
    }
    let licenses = (shape.licenses.iter()).map(|kind| format!("{}:{}", kind.name, kind.count));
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
    variables.set_some("DISTRIBUTION", distribution);
    variables
}

/// What one task has. A single CPU is named only if `names_cpus`.
pub(super) fn describe_each_task(variables: &mut Variables, shape: &Shape, names_cpus: bool) {
    let mut resources = Vec::new();
    if shape.cpus_per_task > 1 || names_cpus {
        variables.set("CPUS_PER_TASK", shape.cpus_per_task);
        resources.push(format!("cpu={}", shape.cpus_per_task));
    }
    if let Some(gpus) = shape.gpus.as_ref().filter(|gpus| gpus.per == Per::Task) {
        let model = gpus.model.as_ref().map(|model| format!(":{model}"));
        resources.push(format!(
            "gres/gpu{}={}",
            model.unwrap_or_default(),
            gpus.count
        ));
    }
    variables.set_list("TRES_PER_TASK", resources);
}

/// How many each node has.
pub(super) fn tasks(order: &Order) -> impl Iterator<Item = u32> {
    order.layout.shares().map(|share| share.tasks)
}

/// How many CPUs so many cores are to a job.
pub(super) fn cpus(shape: &Shape, cores: u64) -> u64 {
    cores * u64::from(shape.threads_per_core.unwrap_or(1))
}

/// Nodes as the instance inside a job calls them, given the names that the job's home has for them.
pub(super) fn local_names(order: &Order, nodelist: &str) -> String {
    match &order.spec.guest {
        Some(guest) if guest.span.is_none() => nodelist.replace(&guest.prefix, ""),
        _ => hostlist::flattened(nodelist),
    }
}
