//! Binds tasks, and their memory, to NUMA nodes.

use std::collections::BTreeSet;

use banyan_protocol::topology::{CpuCore, Topology};
use banyan_sched::{DeviceChoice, ResourceRequest};

use super::bits;
use crate::core_slots::CoreSlot;
use crate::io::MemoryPolicy;

/// Replaces each task's hardware threads with all of the job's threads in the task's NUMA nodes.
pub fn bind_cpus(
    choice: &DeviceChoice,
    slots: &[CoreSlot],
    task_cpus: &mut [Vec<u32>],
    warnings: &mut Vec<String>,
) {
    let cores = Vec::from_iter(slots.iter().map(|slot| &slot.core));
    for (local_rank, cpus) in task_cpus.iter_mut().enumerate() {
        let nodes = choose(choice, local_rank, cpus, &cores);
        let chosen = cores.iter().filter(|core| mask_of(core) & nodes != 0);
        let threads = BTreeSet::from_iter(chosen.flat_map(|core| &core.threads).copied());
        match threads.is_empty() {
            true => warnings.push(
                "--cpu-bind names a NUMA node with none of the job's CPUs; --exclusive gives it all".into(),
            ),
            false => *cpus = Vec::from_iter(threads),
        }
    }
}

/// The memory policy of each task, given its hardware threads. Empty if the job's memory is not bound.
pub fn memory_by_task(
    request: &ResourceRequest,
    task_cpus: &[Vec<u32>],
    topology: &Topology,
) -> Vec<MemoryPolicy> {
    let Some(binding) = &request.refinements.memory_binding else {
        return Vec::new();
    };
    let cores = Vec::from_iter(&topology.cores);
    let policy = |(local_rank, cpus): (usize, &Vec<u32>)| {
        let nodes = choose(&binding.choice, local_rank, cpus, &cores);
        let first = bits(nodes).next().map_or(0, |node| 1 << node);
        MemoryPolicy {
            nodes: if binding.is_preference { first } else { nodes },
            is_preference: binding.is_preference,
        }
    };
    task_cpus.iter().enumerate().map(policy).collect()
}

/// The bit mask of the NUMA nodes for a task that runs on `cpus`, which are ascending. 0 means no choice.
fn choose(choice: &DeviceChoice, local_rank: usize, cpus: &[u32], cores: &[&CpuCore]) -> u64 {
    let nodes_where = |is_wanted: &dyn Fn(&CpuCore) -> bool| {
        let wanted = cores.iter().filter(|core| is_wanted(core));
        wanted.fold(0, |nodes, core| nodes | mask_of(core))
    };
    match choice {
        DeviceChoice::Near => nodes_where(&|core| {
            core.threads
                .iter()
                .any(|cpu| cpus.binary_search(cpu).is_ok())
        }),
        DeviceChoice::ByRank => {
            let all = nodes_where(&|_| true);
            let turn = local_rank % all.count_ones().max(1) as usize;
            bits(all).nth(turn).map_or(0, |node| 1 << node)
        }
        DeviceChoice::Masks(masks) => masks.iter().copied().cycle().nth(local_rank).unwrap_or(0),
        DeviceChoice::Default
        | DeviceChoice::All
        | DeviceChoice::PerTask(_)
        | DeviceChoice::Shared(_) => 0,
    }
}

/// The bit of the core's NUMA node, or 0 if a mask has no bit for that node.
fn mask_of(core: &CpuCore) -> u64 {
    1_u64.checked_shl(core.numa_node).unwrap_or(0)
}
