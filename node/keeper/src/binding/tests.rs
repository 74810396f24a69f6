//! Tests of binding on made-up machines.

use banyan_base::NodeId;
use banyan_sched::{
    CpuOrder, DeviceBinding, DeviceChoice, Gpus, Hardware, KeeperId, NodeDetails, Per, Profile,
    Rules, Runner,
};
use proptest::prelude::*;

use super::gpus::{CUDA_DEVICE_ORDER, CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES};
use super::*;
use crate::core_slots::tests::machine;

fn share(tasks: u32, gpus: u32) -> NodeShare {
    NodeShare {
        node: NodeId(0),
        runner: Runner::Keeper(KeeperId(0)),
        tasks,
        gpus,
    }
}

fn bind_on(topology: &Topology, tasks: u32, gpus: u32, edit: impl Fn(&mut JobSpec)) -> NodeBinding {
    let mut spec = JobSpec::default();
    edit(&mut spec);
    bind_tasks(
        &spec,
        share(tasks, gpus),
        None,
        topology,
        &ResourcesInUse::default(),
    )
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
    let wide = |spec: &mut JobSpec| spec.request.cpus_per_task = 3;
    assert_eq!(cpus(1, Binding::Sockets, wide), [[0, 1, 2, 4, 5, 6]]);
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
    assert!(greedy.warnings[0].contains("CPU 1"));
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

fn device_binding(choice: DeviceChoice) -> Option<DeviceBinding> {
    Some(DeviceBinding {
        choice,
        ..DeviceBinding::default()
    })
}

#[test]
fn tasks_are_dealt_to_sockets_and_cores_in_the_order_asked_for() {
    let deal = |tasks, cpus_per_task, sockets, cores| {
        cpus(tasks, Binding::Auto, |spec| {
            (spec.request.cpus_per_task, spec.request.threads_per_core) = (cpus_per_task, Some(2));
            spec.request.refinements.socket_order = sockets;
            spec.request.refinements.core_order = cores;
        })
    };
    use CpuOrder::{Block, Cyclic, FullyCyclic};
    assert_eq!(deal(4, 1, Cyclic, Block), [[0], [2], [4], [6]]);
    assert_eq!(deal(4, 1, Block, Cyclic), [[0], [1], [4], [5]]);
    assert_eq!(deal(2, 2, Cyclic, Block), [[0, 4], [2, 6]]);
    assert_eq!(deal(2, 2, FullyCyclic, Block), [[0, 2], [4, 6]]);
    assert_eq!(deal(2, 2, Block, FullyCyclic), [[0, 1], [4, 5]]);
}

#[test]
fn a_socket_or_core_gets_no_more_tasks_than_the_job_allows() {
    let one_per_socket = |spec: &mut JobSpec| spec.request.refinements.tasks_per_socket = Some(1);
    assert_eq!(cpus(2, Binding::Auto, one_per_socket), [[0, 4], [2, 6]]);
    let exclusive = cpus(2, Binding::Cores, |spec| {
        one_per_socket(spec);
        spec.request.sharing = Sharing::Exclusive;
    });
    assert_eq!(exclusive, [[0, 4], [2, 6]]);
    let crowded = bind_on(&machine(1, 2, 1), 2, 0, one_per_socket);
    assert!(crowded.warnings[0].contains("--ntasks-per-socket"));
    let one_per_core = cpus(2, Binding::Auto, |spec| {
        spec.request.threads_per_core = Some(2);
        spec.request.refinements.tasks_per_core = Some(1);
    });
    assert_eq!(one_per_core, [[0, 4], [1, 5]]);
}

proptest! {
    /// Other jobs may take any cores but as many as the job is allocated, even after it has been placed.
    #[test]
    fn the_allocated_cores_keep_the_limit_of_each_socket(
        (tasks, limit, cpus_per_task, threads) in (1..7_u32, 1..4_u32, 1..4_u32, 1..3_u32),
        min_cpus in proptest::option::weighted(0.3, 1..12_u32),
        order in prop::sample::select(vec![CpuOrder::Block, CpuOrder::Cyclic, CpuOrder::FullyCyclic]),
        (size, missing) in (2..6_u32, 0..2_usize),
        ranks in prop::collection::vec(0..4_u32, 18),
        spread in 0..3_u32,
    ) {
        // Each task could have two sockets to itself.
        let mut topology = machine(12, size, 2);
        topology.cores.drain(..missing);
        let details = NodeDetails { sockets: 12, largest_socket: size, tmp: 0 };
        let cores = topology.cores.len() as u32;
        let hardware = Hardware { cores, details: Some(details), ..Hardware::default() };
        let mut spec = JobSpec::default();
        (spec.request.cpus_per_task, spec.request.threads_per_core) = (cpus_per_task, Some(threads));
        let refinements = &mut *spec.request.refinements;
        (refinements.tasks_per_socket, refinements.min_cpus) = (Some(limit), min_cpus);
        refinements.socket_order = order;
        let profile = Profile::new("n0", &hardware, &Rules::default());
        let held = spec.request.resources_for(&profile, tasks, 0).cores;

        let mut slots = core_slots::of_node(&topology, NodeId(0));
        slots.sort_by_key(|slot| slot.core.socket + spread * ranks[slot.core.threads[0] as usize % 18]);
        let busy = Assignment { slots: slots.split_off(held as usize), ..Assignment::default() };
        let bound = bind_tasks(&spec, share(tasks, 0), None, &topology, &ResourcesInUse::from_iter([&busy]));
        prop_assert!(bound.warnings.is_empty());
        let per_task = bound.task_cpus[0].len();
        let cpus = BTreeSet::from_iter(bound.task_cpus.concat());
        prop_assert!(per_task >= cpus_per_task as usize && cpus.len() == tasks as usize * per_task);
        for socket in 0..12 {
            let used = cpus.iter().filter(|&cpu| cpu / size % 12 == socket).count();
            prop_assert!(used <= limit as usize * per_task, "{:?}", bound.task_cpus);
        }
    }
}

#[test]
fn extra_cpus_are_divided_and_too_few_are_shared() {
    let extra = |spec: &mut JobSpec| spec.request.refinements.min_cpus = Some(4);
    assert_eq!(cpus(2, Binding::Auto, extra), [[0, 1, 4, 5], [2, 3, 6, 7]]);
    let overcommit = |spec: &mut JobSpec| spec.request.refinements.overcommits = true;
    assert_eq!(cpus(3, Binding::Auto, overcommit), [[0, 4]; 3]);
    assert_eq!(cpus(3, Binding::Threads, overcommit), [[0]; 3]);
}

#[test]
fn tasks_and_their_memory_are_bound_to_numa_nodes() {
    let bind = |cpu_choice: DeviceChoice, memory_choice: DeviceChoice| {
        let bound = bind_on(&machine(2, 2, 1), 3, 0, |spec| {
            spec.request.refinements.numa_binding = device_binding(cpu_choice.clone());
            spec.request.refinements.memory_binding = device_binding(memory_choice.clone());
        });
        let nodes = bound.task_memory.iter().map(|policy| policy.nodes);
        (bound.task_cpus.clone(), Vec::from_iter(nodes))
    };
    let near = (vec![vec![0, 1], vec![0, 1], vec![2]], vec![1, 1, 2]);
    assert_eq!(bind(DeviceChoice::Near, DeviceChoice::Near), near);
    let by_rank = (vec![vec![0, 1], vec![2], vec![0, 1]], vec![1, 2, 1]);
    assert_eq!(bind(DeviceChoice::ByRank, DeviceChoice::ByRank), by_rank);
    let listed = bind(
        DeviceChoice::Masks(vec![2]),
        DeviceChoice::Masks(vec![3, 8]),
    );
    assert_eq!(listed, (vec![vec![2]; 3], vec![3, 8, 3]));
}

#[test]
fn a_gpu_binding_prefers_the_gpus_near_each_task() {
    let names = ["0", "1", "2", "3"].map(String::from);
    let node = Topology {
        gpus: names.to_vec(),
        gpu_cpus: (names
            .into_iter()
            .zip([[2, 3], [2, 3], [0, 1], [0, 1]].map(Vec::from)))
        .collect(),
        ..machine(2, 2, 1)
    };
    for (choice, expected) in [
        (DeviceChoice::All, "0,1,2,3 0,1,2,3 0,1,2,3 0,1,2,3"),
        (DeviceChoice::Near, "2,3 2,3 0,1 0,1"),
        (DeviceChoice::Shared(1), "2 3 0 1"),
        (DeviceChoice::Shared(2), "2 2 0 0"),
        (DeviceChoice::PerTask(2), "2,3 0,1 0,1 2,3"),
        (
            DeviceChoice::Masks(vec![0b1001, 0b10, 1 << 9]),
            "0,3 1 0 0,3",
        ),
    ] {
        let bound = bind_on(&node, 4, 4, |spec| {
            spec.request.refinements.gpu_binding = device_binding(choice.clone())
        });
        assert_eq!(values_of(&bound, CUDA_VISIBLE_DEVICES).join(" "), expected);
        assert_eq!(
            bound.warnings.len(),
            usize::from(matches!(choice, DeviceChoice::Masks(_)))
        );
    }
}
