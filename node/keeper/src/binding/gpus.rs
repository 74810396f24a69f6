//! Divides an attempt's GPUs among its tasks, and builds the variables that show a task its GPUs.

use banyan_protocol::topology::Topology;
use banyan_sched::{DeviceChoice, Environment, Per, ResourceRequest};

use super::bits;

pub const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
pub const ROCR_VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";
pub const CUDA_DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

/// The GPUs that each task sees, by local rank. `gpus` are the attempt's, and `task_cpus` has the ascending
/// hardware threads of each task.
pub fn by_task(
    request: &ResourceRequest,
    gpus: &[u32],
    task_cpus: &[Vec<u32>],
    topology: &Topology,
    warnings: &mut Vec<String>,
) -> Vec<Vec<u32>> {
    let per_task = request
        .gpus
        .as_ref()
        .filter(|wanted| wanted.per == Per::Task);
    let default = per_task.map_or(DeviceChoice::All, |wanted| {
        DeviceChoice::PerTask(wanted.count)
    });
    let choice = match request
        .refinements
        .gpu_binding
        .as_ref()
        .map(|binding| &binding.choice)
    {
        _ if gpus.is_empty() => &DeviceChoice::All,
        None | Some(DeviceChoice::Default) => &default,
        Some(choice) => choice,
    };
    // How many tasks each of `gpus` has been given to. The closure below returns indices into `gpus`.
    let mut uses = vec![0_u32; gpus.len()];
    let mut choose = |local_rank: usize, cpus: &[u32]| -> Vec<usize> {
        let (all, is_near) = (0..gpus.len(), |index: usize| {
            is_near(gpus[index], cpus, topology)
        });
        let mut least_used = |count: u32, tasks_each: u32| {
            let mut order = Vec::from_iter(all.clone());
            order.sort_by_cached_key(|&index| (uses[index] / tasks_each.max(1), !is_near(index)));
            order.truncate(count as usize);
            order.sort_unstable();
            order.iter().for_each(|&index| uses[index] += 1);
            order
        };
        match choice {
            DeviceChoice::Near if all.clone().any(is_near) => {
                all.filter(|&index| is_near(index)).collect()
            }
            DeviceChoice::Default | DeviceChoice::All | DeviceChoice::Near => all.collect(),
            DeviceChoice::ByRank => vec![local_rank % gpus.len()],
            DeviceChoice::PerTask(count) => least_used(*count, 1),
            DeviceChoice::Shared(tasks) => least_used(1, *tasks),
            DeviceChoice::Masks(masks) => {
                let mask = masks.iter().copied().cycle().nth(local_rank).unwrap_or(0);
                let listed = bits(mask).map(|index| index as usize);
                let mut listed = Vec::from_iter(listed.filter(|index| all.contains(index)));
                if listed.is_empty() {
                    warnings.push(
                        "--gpu-bind names none of the job's GPUs, so the first is used".into(),
                    );
                    listed.push(0);
                }
                listed
            }
        }
    };
    let of_task = |(local_rank, cpus): (usize, &Vec<u32>)| {
        Vec::from_iter(
            choose(local_rank, cpus)
                .into_iter()
                .map(|index| gpus[index]),
        )
    };
    task_cpus.iter().enumerate().map(of_task).collect()
}

/// Whether the GPU is attached to the socket or NUMA node of one of the ascending `cpus`.
fn is_near(gpu: u32, cpus: &[u32], topology: &Topology) -> bool {
    let name = topology.gpus.get(gpu as usize);
    let local = name.and_then(|name| topology.gpu_cpus.get(name));
    (local.into_iter().flatten()).any(|cpu| cpus.binary_search(cpu).is_ok())
}

/// The names by which CUDA or ROCm knows these GPUs, joined by commas.
pub fn join_names(gpus: &[u32], topology: &Topology) -> String {
    // GPUs that are configured but were not detected get the numbers after those of the detected ones.
    let found = &topology.gpus;
    let numbers = found.iter().filter_map(|name| name.parse::<usize>().ok());
    let after_highest = numbers.max().map_or(0, |last| last.saturating_add(1));
    let next = after_highest.max(found.len());
    let name = |&gpu: &u32| match found.get(gpu as usize) {
        Some(name) => name.clone(),
        None => next.saturating_add(gpu as usize - found.len()).to_string(),
    };
    Vec::from_iter(gpus.iter().map(name)).join(",")
}

/// The variables that make these GPUs, and no others, visible.
pub fn variables(gpus: &[u32], topology: &Topology) -> Environment {
    let names = join_names(gpus, topology);
    // AMD's runtime, HIP, reads two variables. It applies ROCR_VISIBLE_DEVICES first, and takes
    // CUDA_VISIBLE_DEVICES as indices into the GPUs that remain.
    let cuda = match topology.is_rocm {
        true => Vec::from_iter((0..gpus.len()).map(|index| index.to_string())).join(","),
        false => names.clone(),
    };
    let mut variables = vec![(CUDA_VISIBLE_DEVICES.into(), cuda.into())];
    // Some programs for NVIDIA's GPUs refuse to run if ROCR_VISIBLE_DEVICES is set.
    if !topology.is_cuda {
        variables.push((ROCR_VISIBLE_DEVICES.into(), names.into()));
    }
    // Unless CUDA numbers the GPUs in PCI bus order, one number could mean different cards to different jobs.
    if !topology.is_rocm && !gpus.is_empty() {
        variables.push((CUDA_DEVICE_ORDER.into(), "PCI_BUS_ID".into()));
    }
    variables
}
