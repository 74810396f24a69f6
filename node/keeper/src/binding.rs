//! Decides which hardware threads and GPUs each task of an attempt may use on this node.

use std::collections::BTreeSet;

use banyan_protocol::topology::{CpuCore, Topology};
use banyan_sched::{Binding, Environment, JobKind, JobSpec, NodeShare, Per, Role, Sharing};

use crate::core_slots::{self, Assignment, CoreSlot, ResourcesInUse};

const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const ROCR_VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";
const CUDA_DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

/// The cores and GPUs that an attempt has on this node, and how they are divided among its tasks.
#[derive(Default)]
pub struct NodeBinding {
    pub assignment: Assignment,
    /// All hardware threads of the assigned cores. Empty if the node's cores are not
    /// [dedicated](core_slots::are_dedicated).
    pub hardware_threads: Vec<u32>,
    /// The hardware threads of each task, by local rank. The list is empty for a task that is not bound.
    pub task_cpus: Vec<Vec<u32>>,
    /// The variables that show each task its GPUs, by local rank.
    pub gpu_variables: Vec<Environment>,
    /// The names by which CUDA or ROCm knows the attempt's GPUs, joined by commas.
    pub gpu_names: String,
    /// Why the tasks are not bound as the job asks, if they are not.
    pub warning: Option<String>,
}

/// Assigns free cores and GPUs to an attempt's share of this node, and divides them among its tasks. An exec
/// or a job with `--overlap` is assigned nothing, as it uses the cores of other jobs.
pub fn bind_tasks(
    spec: &JobSpec,
    share: NodeShare,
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
        let free = resources_in_use.free_slots(all_slots);
        let needed = spec.request.cores_for(share.tasks) as usize;
        assignment.slots = match spec.request.sharing {
            Sharing::Exclusive if free.len() >= needed => free,
            _ => core_slots::choose(free, needed, &listed_cpus),
        };
        assignment.gpus = Vec::from_iter(resources_in_use.free_gpus().take(share.gpus as usize));
    }
    let threads = assignment.slots.iter().flat_map(|slot| &slot.core.threads);
    let assigned_threads = BTreeSet::from_iter(threads.copied());
    let unassigned_cpu = listed_cpus.difference(&assigned_threads).next();
    let binding = match &spec.process.binding {
        Binding::Listed(_) if unassigned_cpu.is_some() && are_dedicated => &Binding::Auto,
        Binding::Listed(_) if unassigned_cpu.is_some() => &Binding::None,
        Binding::Auto if !are_dedicated => &Binding::None,
        binding => binding,
    };
    let visible_gpus = match spec.kind {
        JobKind::Exec => (0..topology.gpus.len() as u32).collect(),
        _ if overlaps_other_jobs => (0..share.gpus).collect(),
        _ => assignment.gpus.clone(),
    };
    let hardware_threads =
        Vec::from_iter(assigned_threads.iter().copied().filter(|_| are_dedicated));
    let (task_cpus, gpu_variables) = match spec.process.role {
        // A subinstance's single process gets all the cores and GPUs, and hands them out to the jobs inside.
        Role::Subinstance => (
            vec![hardware_threads.clone()],
            vec![variables_for_gpus(&visible_gpus, topology)],
        ),
        _ => (
            cpus_by_task(spec, binding, &assignment.slots, share.tasks as usize),
            gpu_variables_by_task(spec, &visible_gpus, share.tasks as usize, topology),
        ),
    };
    NodeBinding {
        hardware_threads,
        task_cpus,
        gpu_variables,
        gpu_names: join_gpu_names(&visible_gpus, topology),
        warning: unassigned_cpu.map(|cpu| {
            format!(
                "--cpu-bind is ignored, as CPU {cpu} is not the job's; --exclusive gives it all"
            )
        }),
        assignment,
    }
}

/// The hardware threads that each task is bound to, by local rank.
fn cpus_by_task(
    spec: &JobSpec,
    binding: &Binding,
    slots: &[CoreSlot],
    tasks: usize,
) -> Vec<Vec<u32>> {
    // List what the job counts as CPUs: `(core, None)` for a whole core, or `(core, Some(i))` for its
    // i-th hardware thread if the job sets `threads_per_core`.
    let per_core = spec.request.threads_per_core;
    let indices = (0..per_core.unwrap_or(1) as usize).map(|index| per_core.map(|_| index));
    let cores = slots.iter().map(|slot| &slot.core);
    let cpus_of = |core| indices.clone().map(move |index| (core, index));
    let cpus = Vec::from_iter(cores.clone().flat_map(cpus_of));
    // By default, the tasks of an exclusive job divide the whole node among themselves.
    let cpus_per_task = match (binding, spec.request.sharing) {
        (Binding::Auto, Sharing::Exclusive) => cpus.len() / tasks.max(1),
        _ => spec.request.cpus_per_task as usize,
    };
    let threads = |&(core, index): &(&CpuCore, Option<usize>)| match (binding, index) {
        (Binding::Sockets, _) => {
            let neighbours = cores.clone().filter(|other| other.socket == core.socket);
            neighbours.flat_map(|other| other.threads.clone()).collect()
        }
        (Binding::Cores, _) | (Binding::Auto, None) => core.threads.clone(),
        _ => Vec::from_iter(core.threads.iter().copied().cycle().nth(index.unwrap_or(0))),
    };
    let threads_of_task = |task: usize| match binding {
        Binding::None => Vec::new(),
        Binding::Listed(sets) => sets.iter().cycle().nth(task).cloned().unwrap_or_default(),
        _ => {
            let task_cpus = cpus.iter().skip(task * cpus_per_task).take(cpus_per_task);
            Vec::from_iter(BTreeSet::from_iter(task_cpus.flat_map(threads)))
        }
    };
    (0..tasks).map(threads_of_task).collect()
}

fn gpu_variables_by_task(
    spec: &JobSpec,
    gpus: &[u32],
    tasks: usize,
    topology: &Topology,
) -> Vec<Environment> {
    let request = spec.request.gpus.as_deref();
    let Some(per_task) = request.filter(|request| request.per == Per::Task) else {
        return vec![variables_for_gpus(gpus, topology); tasks];
    };
    let mut chunks = gpus.chunks(per_task.count.max(1) as usize);
    let next_task = |_| variables_for_gpus(chunks.next().unwrap_or_default(), topology);
    (0..tasks).map(next_task).collect()
}

fn join_gpu_names(gpus: &[u32], topology: &Topology) -> String {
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

fn variables_for_gpus(gpus: &[u32], topology: &Topology) -> Environment {
    let names = join_gpu_names(gpus, topology);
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

/// The line that `--cpu-bind=verbose` prints for one task.
pub fn describe_binding(rank: u32, cpus: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges = Vec::from_iter(cpus.chunk_by(|a, b| a + 1 == *b).map(range)).join(",");
    match cpus {
        [] => format!("rank {rank} is not bound"),
        [_] => format!("rank {rank} is bound to CPU {ranges}"),
        _ => format!("rank {rank} is bound to CPUs {ranges}"),
    }
}

#[cfg(test)]
mod tests {
    use banyan_base::NodeId;
    use banyan_sched::{Gpus, KeeperId, Runner};

    use super::super::core_slots::tests::machine;
    use super::*;

    fn bind_on(
        topology: &Topology,
        tasks: u32,
        gpus: u32,
        edit: impl Fn(&mut JobSpec),
    ) -> NodeBinding {
        let mut spec = JobSpec::default();
        edit(&mut spec);
        let share = NodeShare {
            node: NodeId(0),
            runner: Runner::Keeper(KeeperId(0)),
            tasks,
            gpus,
        };
        bind_tasks(&spec, share, topology, &ResourcesInUse::default())
    }

    /// Binds tasks on a node with two sockets of two cores each. The first core has threads 0 and 4.
    fn cpus(tasks: u32, binding: Binding, edit: impl Fn(&mut JobSpec)) -> Vec<Vec<u32>> {
        let node_binding = bind_on(&machine(2, 2, 2), tasks, 0, |spec| {
            spec.process.binding = binding.clone();
            edit(spec);
        });
        node_binding.task_cpus
    }

    fn values_of(node_binding: &NodeBinding, name: &str) -> Vec<String> {
        let variables = node_binding.gpu_variables.iter().flatten();
        variables
            .filter(|variable| variable.0 == name)
            .map(|variable| variable.1.to_string())
            .collect()
    }

    #[test]
    fn a_cpu_is_a_whole_core_unless_threads_are_counted() {
        assert_eq!(cpus(2, Binding::Auto, |_| {}), [[0, 4], [1, 5]]);
        let wide = |spec: &mut JobSpec| spec.request.cpus_per_task = 2;
        assert_eq!(cpus(2, Binding::Auto, wide), [[0, 1, 4, 5], [2, 3, 6, 7]]);
        let threads = |count| move |spec: &mut JobSpec| spec.request.threads_per_core = Some(count);
        assert_eq!(cpus(2, Binding::Auto, threads(1)), [[0], [1]]);
        assert_eq!(cpus(3, Binding::Auto, threads(2)), [[0], [4], [1]]);
        assert_eq!(cpus(3, Binding::Auto, threads(3)), [[0], [4], [0]]);
        assert_eq!(
            cpus(3, Binding::Cores, threads(2)),
            [[0, 4], [0, 4], [1, 5]]
        );
    }

    #[test]
    fn a_binding_may_be_narrower_or_wider() {
        assert_eq!(cpus(2, Binding::Threads, |_| {}), [[0], [1]]);
        let sockets = [&[0, 1, 4, 5][..], &[0, 1, 4, 5], &[2, 6]];
        assert_eq!(cpus(3, Binding::Sockets, |_| {}), sockets);
        assert_eq!(cpus(1, Binding::None, |_| {}), [[0; 0]]);
    }

    #[test]
    fn listed_cpus_are_used_only_if_they_are_the_jobs() {
        let listed = || Binding::Listed(vec![vec![7], vec![2]]);
        assert_eq!(cpus(3, listed(), |_| {}), [[7], [2], [7]]);
        let greedy = bind_on(&machine(1, 2, 1), 1, 0, |spec| {
            spec.process.binding = Binding::Listed(vec![vec![0, 1]]);
        });
        assert_eq!(greedy.task_cpus, [[0]]);
        assert!(greedy.warning.unwrap().contains("CPU 1"));
    }

    #[test]
    fn an_exclusive_job_divides_the_node_and_an_overlapping_one_is_assigned_nothing() {
        let exclusive = |spec: &mut JobSpec| spec.request.sharing = Sharing::Exclusive;
        assert_eq!(
            cpus(2, Binding::Auto, exclusive),
            [[0, 1, 4, 5], [2, 3, 6, 7]]
        );
        assert_eq!(cpus(2, Binding::Cores, exclusive), [[0, 4], [1, 5]]);
        let overlapping = bind_on(&machine(1, 2, 1), 1, 1, |spec| {
            spec.request.sharing = Sharing::Overlap
        });
        assert!(overlapping.assignment.slots.is_empty() && overlapping.assignment.gpus.is_empty());
        assert_eq!(overlapping.task_cpus, [[0; 0]]);
        assert_eq!(values_of(&overlapping, CUDA_VISIBLE_DEVICES), ["0"]);
    }

    #[test]
    fn oversubscribed_cores_bind_tasks_only_on_request() {
        assert_eq!(cpus(5, Binding::Auto, |_| {}), [[0; 0]; 5]);
        let crowded = Topology {
            declared: Some(3),
            ..machine(1, 2, 1)
        };
        assert_eq!(bind_on(&crowded, 3, 0, |_| {}).task_cpus, [[0; 0]; 3]);
        let asked = bind_on(&crowded, 3, 0, |spec| spec.process.binding = Binding::Cores);
        assert_eq!(asked.task_cpus, [[0], [1], [0]]);
    }

    #[test]
    fn tasks_see_their_own_gpus_or_else_their_jobs() {
        let mut node = Topology {
            gpus: vec!["2".into(), "5".into()],
            ..machine(1, 2, 1)
        };
        assert_eq!(
            values_of(&bind_on(&node, 2, 0, |_| {}), CUDA_VISIBLE_DEVICES),
            ["", ""]
        );
        assert_eq!(
            values_of(&bind_on(&node, 2, 2, |_| {}), CUDA_VISIBLE_DEVICES),
            ["2,5", "2,5"]
        );
        let exec = bind_on(&node, 1, 0, |spec| spec.kind = JobKind::Exec);
        assert_eq!(values_of(&exec, CUDA_VISIBLE_DEVICES), ["2,5"]);
        let two_each = |spec: &mut JobSpec| {
            spec.request.gpus = Some(Box::new(Gpus {
                count: 2,
                per: Per::Task,
                model: None,
            }));
        };
        assert_eq!(
            values_of(&bind_on(&node, 2, 4, two_each), CUDA_VISIBLE_DEVICES),
            ["2,5", "6,7"]
        );
        node.is_cuda = true;
        let nvidia = bind_on(&node, 1, 2, |_| {});
        assert!(values_of(&nvidia, ROCR_VISIBLE_DEVICES).is_empty());
        assert_eq!(values_of(&nvidia, CUDA_DEVICE_ORDER), ["PCI_BUS_ID"]);
        (node.is_cuda, node.is_rocm) = (false, true);
        let amd = bind_on(&node, 1, 2, |_| {});
        assert_eq!(
            [
                values_of(&amd, ROCR_VISIBLE_DEVICES),
                values_of(&amd, CUDA_VISIBLE_DEVICES)
            ],
            [["2,5"], ["0,1"]]
        );
    }
}
