//! Decides which hardware threads, memory and GPUs each task of an attempt may use on this node.

mod cpus;
mod gpus;
mod numa;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use banyan_protocol::topology::Topology;
use banyan_sched::{
    Binding, DeviceBinding, Environment, JobKind, JobSpec, NodeShare, Role, Sharing,
};

use crate::core_slots::{self, Assignment, ResourcesInUse};
use crate::io::MemoryPolicy;

/// The cores and GPUs that an attempt has on this node, and how they are divided among its tasks.
#[derive(Default)]
pub struct NodeBinding {
    pub assignment: Assignment,
    /// All hardware threads of the assigned cores. Empty if the node's cores are not
    /// [dedicated](core_slots::are_dedicated).
    pub hardware_threads: Vec<u32>,
    /// The hardware threads of each task, by local rank. The list is empty for a task that is not bound.
    pub task_cpus: Vec<Vec<u32>>,
    /// The NUMA nodes of each task's memory, by local rank. Empty if the job's memory is not bound.
    pub task_memory: Vec<MemoryPolicy>,
    /// The variables that show each task its GPUs, by local rank.
    pub gpu_variables: Vec<Environment>,
    /// The names of each task's GPUs, joined by commas, by local rank.
    task_gpu_names: Vec<String>,
    /// The names by which CUDA or ROCm knows the attempt's GPUs, joined by commas.
    pub gpu_names: String,
    /// The ways in which the tasks are not bound as the job asks.
    pub warnings: Vec<String>,
}

/// Assigns free cores and GPUs to an attempt's share of this node, and divides them among its tasks. An exec
/// or a job with `--overlap` is assigned nothing, as it uses the cores of other jobs. `shared_gpu` is the
/// scheduler's key for the GPU of a job with shards.
pub fn bind_tasks(
    spec: &JobSpec,
    share: NodeShare,
    shared_gpu: Option<u32>,
    topology: &Topology,
    resources_in_use: &ResourcesInUse,
) -> NodeBinding {
    let overlaps_other_jobs =
        spec.kind == JobKind::Exec || spec.request.sharing == Sharing::Overlap;
    let all_slots = core_slots::of_node(topology, share.node);
    let are_dedicated = core_slots::are_dedicated(topology, &all_slots);
    let listed_cpus = match &spec.process.binding {
        Binding::Listed(sets) => {
            BTreeSet::from_iter(sets.iter().take(share.tasks as usize).flatten().copied())
        }
        _ => BTreeSet::new(),
    };
    let mut assignment = Assignment::default();
    if !overlaps_other_jobs {
        let needed = spec.request.cores_of(share) as usize;
        let wanted = if spec.request.sharing == Sharing::Exclusive {
            usize::MAX
        } else {
            needed
        };
        let free = resources_in_use.free_slots(
            all_slots,
            wanted,
            spec.request.refinements.jobs_per_core.is_some(),
        );
        assignment.slots = match spec.request.sharing {
            Sharing::Exclusive if free.len() >= needed => free,
            _ => match cpus::cores_per_turn(&spec.request).filter(|_| listed_cpus.is_empty()) {
                Some(per_turn) => {
                    let limit = spec.request.max_cores_per_socket().unwrap_or(u64::MAX);
                    core_slots::choose_across_sockets(free, needed, per_turn, limit as usize)
                }
                None => core_slots::choose(free, needed, &listed_cpus),
            },
        };
        assignment.gpus = Vec::from_iter(resources_in_use.free_gpus().take(share.gpus as usize));
        assignment
            .gpus
            .extend(shared_gpu.and_then(|key| resources_in_use.shared_gpu(key)));
        assignment.shared_gpu = shared_gpu;
    }
    let threads = assignment.slots.iter().flat_map(|slot| &slot.core.threads);
    let assigned_threads = BTreeSet::from_iter(threads.copied());
    let unassigned_cpu = listed_cpus.difference(&assigned_threads).next();
    let numa_binding = spec.request.refinements.numa_binding.as_ref();
    let binds_to_numa = numa_binding.is_some();
    let binding = match &spec.process.binding {
        Binding::Listed(_) if unassigned_cpu.is_some() && are_dedicated => &Binding::Auto,
        Binding::Listed(_) if unassigned_cpu.is_some() => &Binding::None,
        Binding::Auto if !are_dedicated && !binds_to_numa => &Binding::None,
        binding => binding,
    };
    let visible_gpus = match spec.kind {
        JobKind::Exec => (0..topology.gpus.len() as u32).collect(),
        _ if overlaps_other_jobs => (0..share.gpus).collect(),
        _ => assignment.gpus.clone(),
    };
    let hardware_threads =
        Vec::from_iter(assigned_threads.iter().copied().filter(|_| are_dedicated));
    let mut warnings = Vec::from_iter(unassigned_cpu.map(|cpu| {
        format!("--cpu-bind is ignored, as CPU {cpu} is not the job's; --exclusive gives it all")
    }));
    let (task_cpus, task_memory, task_gpus) = match spec.process.role {
        // A subinstance's single process gets all the cores and GPUs, and hands them out to the jobs inside.
        Role::Subinstance => (
            vec![hardware_threads.clone()],
            Vec::new(),
            vec![visible_gpus.clone()],
        ),
        _ => {
            let (request, slots) = (&spec.request, &assignment.slots);
            let mut cpus =
                cpus::by_task(request, binding, slots, share.tasks as usize, &mut warnings);
            if let Some(numa_binding) = numa_binding {
                numa::bind_cpus(&numa_binding.choice, slots, &mut cpus, &mut warnings);
            }
            let memory = numa::memory_by_task(request, &cpus, topology);
            let gpus = gpus::by_task(request, &visible_gpus, &cpus, topology, &mut warnings);
            (cpus, memory, gpus)
        }
    };
    warnings.dedup();
    NodeBinding {
        hardware_threads,
        task_cpus,
        task_memory,
        gpu_variables: Vec::from_iter(task_gpus.iter().map(|gpus| gpus::variables(gpus, topology))),
        task_gpu_names: Vec::from_iter(
            task_gpus
                .iter()
                .map(|gpus| gpus::join_names(gpus, topology)),
        ),
        gpu_names: gpus::join_names(&visible_gpus, topology),
        warnings,
        assignment,
    }
}

impl NodeBinding {
    /// The lines that the job's verbose bindings print for one task.
    pub fn describe(&self, spec: &JobSpec, rank: u32, local_rank: usize) -> Vec<String> {
        let refinements = &spec.request.refinements;
        let is_verbose = |binding: &Option<DeviceBinding>| {
            spec.process.role == Role::Tasks
                && binding.as_ref().is_some_and(|binding| binding.is_verbose)
        };
        let mut lines = Vec::new();
        if spec.process.shows_binding {
            lines.push(match &self.task_cpus[local_rank][..] {
                [] => format!("rank {rank} is not bound"),
                cpus => format!("rank {rank} is bound to {}", numbered("CPU", cpus)),
            });
        }
        if is_verbose(&refinements.memory_binding) {
            let policy = self
                .task_memory
                .get(local_rank)
                .copied()
                .unwrap_or_default();
            let nodes = numbered("NUMA node", &Vec::from_iter(bits(policy.nodes)));
            lines.push(match policy {
                MemoryPolicy { nodes: 0, .. } => format!("rank {rank} may use any memory"),
                _ if policy.is_preference => format!("rank {rank} prefers the memory of {nodes}"),
                _ => format!("rank {rank} uses the memory of {nodes}"),
            });
        }
        if is_verbose(&refinements.gpu_binding) {
            lines.push(match &*self.task_gpu_names[local_rank] {
                "" => format!("rank {rank} sees no GPU"),
                names => format!("rank {rank} sees GPU {names}"),
            });
        }
        lines
    }
}

/// Ascending numbers after their noun, such as `CPU 3` or `CPUs 0-2,8`.
fn numbered(noun: &str, numbers: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges = Vec::from_iter(numbers.chunk_by(|a, b| a + 1 == *b).map(range)).join(",");
    match numbers {
        [_] => format!("{noun} {ranges}"),
        _ => format!("{noun}s {ranges}"),
    }
}

/// The numbers of the bits that are set in `mask`, ascending.
fn bits(mask: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |bit| mask >> bit & 1 == 1)
}
