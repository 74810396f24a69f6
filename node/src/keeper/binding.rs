//! What each task of an attempt may use: its hardware threads and its GPUs.

use std::collections::BTreeSet;
use std::iter::repeat_n;

use banyan_sched::{Binding, Environment, JobKind, JobSpec, Per, Role, Share, Sharing};

use super::seats::{self, Holding, Seat, Taken};
use crate::topology::{Core, Topology};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const CUDA_ORDER: &str = "CUDA_DEVICE_ORDER";

/// One node's part of an attempt, and its place on the hardware.
#[derive(Default)]
pub struct Placement {
    pub holding: Holding,
    /// All its hardware threads, if they are real and its own.
    pub threads: Vec<u32>,
    /// By local rank. A task that is not bound has none.
    pub cpus: Vec<Vec<u32>>,
    /// By local rank.
    pub gpu_variables: Vec<Environment>,
    /// All its GPUs as their runtime names them, joined by commas.
    pub gpu_names: String,
    /// Why the tasks are not bound as the job asks.
    pub complaint: Option<String>,
}

pub fn place(spec: &JobSpec, share: Share, topology: &Topology, taken: &Taken) -> Placement {
    let is_guest = spec.kind == JobKind::Exec || spec.shape.sharing == Sharing::Overlap;
    let all = seats::of_node(topology, share.node);
    let are_real = seats::are_real(topology, &all);
    let named = match &spec.process.binding {
        Binding::Listed(sets) => {
            BTreeSet::from_iter(sets.iter().take(share.tasks as usize).flatten().copied())
        }
        _ => BTreeSet::new(),
    };
    let holding = match is_guest {
        true => Holding::default(),
        false => hold(spec, share, taken.free(all), &named, taken),
    };
    let own = BTreeSet::from_iter(
        holding
            .seats
            .iter()
            .flat_map(|it| &it.core.threads)
            .copied(),
    );
    let stranger = named.difference(&own).next();
    let binding = match &spec.process.binding {
        Binding::Listed(_) if stranger.is_some() => &Binding::Auto,
        binding => binding,
    };
    let binding = match binding {
        Binding::Auto if !are_real => &Binding::None,
        binding => binding,
    };
    let visible = match spec.kind {
        JobKind::Exec => (0..topology.gpus.len() as u32).collect(),
        _ if is_guest => (0..share.gpus).collect(),
        _ => holding.gpus.clone(),
    };
    let threads = Vec::from_iter(own.iter().copied().filter(|_| are_real));
    let (cpus, gpu_variables) = match spec.process.role {
        // Its one process has all, to give out again.
        Role::Nest => (vec![threads.clone()], vec![variables(&visible, topology)]),
        _ => (
            bind(spec, binding, &holding.seats, share.tasks as usize),
            show_gpus(spec, &visible, share.tasks as usize, topology),
        ),
    };
    Placement {
        threads,
        cpus,
        gpu_variables,
        gpu_names: names(&visible, topology),
        complaint: stranger.map(|cpu| {
            format!(
                "--cpu-bind is ignored, as CPU {cpu} is not the job's; --exclusive gives it all"
            )
        }),
        holding,
    }
}

fn hold(
    spec: &JobSpec,
    share: Share,
    free: Vec<Seat>,
    named: &BTreeSet<u32>,
    taken: &Taken,
) -> Holding {
    let needed = spec.shape.cores_for(share.tasks) as usize;
    Holding {
        seats: match spec.shape.sharing {
            Sharing::Exclusive if free.len() >= needed => free,
            _ => seats::choose(free, needed, named),
        },
        gpus: taken.free_gpus().take(share.gpus as usize).collect(),
    }
}

fn bind(spec: &JobSpec, binding: &Binding, seats: &[Seat], tasks: usize) -> Vec<Vec<u32>> {
    // What the job counts as CPUs: a core, and which of its threads if not all.
    let per_core = spec.shape.threads_per_core;
    let turns = (0..per_core.unwrap_or(1) as usize).map(|turn| per_core.map(|_| turn));
    let cores = seats.iter().map(|seat| &seat.core);
    let cpus = Vec::from_iter(
        cores
            .clone()
            .flat_map(|core| turns.clone().map(move |it| (core, it))),
    );
    // Tasks that have the node to themselves share out all of it.
    let each = match (binding, spec.shape.sharing) {
        (Binding::Auto, Sharing::Exclusive) => cpus.len() / tasks.max(1),
        _ => spec.shape.cpus_per_task as usize,
    };
    let threads = |&(core, turn): &(&Core, Option<usize>)| match (binding, turn) {
        (Binding::Sockets, _) => {
            let neighbours = cores.clone().filter(|it| it.socket == core.socket);
            neighbours.flat_map(|it| it.threads.clone()).collect()
        }
        (Binding::Cores, _) | (Binding::Auto, None) => core.threads.clone(),
        _ => Vec::from_iter(core.threads.iter().copied().cycle().nth(turn.unwrap_or(0))),
    };
    let of_task = |task: usize| match binding {
        Binding::None => Vec::new(),
        Binding::Listed(sets) => sets.iter().cycle().nth(task).cloned().unwrap_or_default(),
        _ => {
            let own = cpus.iter().skip(task * each).take(each);
            Vec::from_iter(BTreeSet::from_iter(own.flat_map(threads)))
        }
    };
    (0..tasks).map(of_task).collect()
}

fn show_gpus(spec: &JobSpec, gpus: &[u32], tasks: usize, topology: &Topology) -> Vec<Environment> {
    match spec.shape.gpus.as_deref().filter(|it| it.per == Per::Task) {
        Some(each) => {
            let hands = gpus
                .chunks(each.count.max(1) as usize)
                .chain(repeat_n(&[][..], tasks));
            hands
                .take(tasks)
                .map(|own| variables(own, topology))
                .collect()
        }
        None => vec![variables(gpus, topology); tasks],
    }
}

fn names(gpus: &[u32], topology: &Topology) -> String {
    // GPUs that only the configuration knows are numbered on from those that were found.
    let found = &topology.gpus;
    let numbers = found.iter().filter_map(|name| name.parse::<usize>().ok());
    let next = numbers
        .max()
        .map_or(0, |last| last.saturating_add(1))
        .max(found.len());
    let name = |&gpu: &u32| match found.get(gpu as usize) {
        Some(name) => name.clone(),
        None => next.saturating_add(gpu as usize - found.len()).to_string(),
    };
    Vec::from_iter(gpus.iter().map(name)).join(",")
}

fn variables(gpus: &[u32], topology: &Topology) -> Environment {
    let names = names(gpus, topology);
    // HIP obeys both, and applies CUDA's variable to what the other has left.
    let cuda = match topology.is_rocm {
        true => Vec::from_iter((0..gpus.len()).map(|it| it.to_string())).join(","),
        false => names.clone(),
    };
    let mut variables = vec![(CUDA.into(), cuda.into())];
    // Some programs for NVIDIA's GPUs refuse to run beside AMD's variable.
    if !topology.is_cuda {
        variables.push((ROCR.into(), names.into()));
    }
    // In any other order, the same number could be another card to another job.
    if !topology.is_rocm && !gpus.is_empty() {
        variables.push((CUDA_ORDER.into(), "PCI_BUS_ID".into()));
    }
    variables
}

/// The sentence of `--cpu-bind=verbose`.
pub fn describe(rank: u32, cpus: &[u32]) -> String {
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
    use banyan_sched::{Gpus, KeeperId, NodeId};

    use super::super::seats::tests::machine;
    use super::*;

    fn placed(
        topology: &Topology,
        tasks: u32,
        gpus: u32,
        edit: impl Fn(&mut JobSpec),
    ) -> Placement {
        let mut spec = JobSpec::default();
        edit(&mut spec);
        let share = Share {
            node: NodeId(0),
            keeper: KeeperId(0),
            tasks,
            gpus,
        };
        place(&spec, share, topology, &Taken::default())
    }

    /// On two sockets of two cores, of which the first has the threads 0 and 4.
    fn cpus(tasks: u32, binding: Binding, edit: impl Fn(&mut JobSpec)) -> Vec<Vec<u32>> {
        let placement = placed(&machine(2, 2, 2), tasks, 0, |spec| {
            spec.process.binding = binding.clone();
            edit(spec);
        });
        placement.cpus
    }

    fn shown(placement: &Placement, name: &str) -> Vec<String> {
        let variables = placement.gpu_variables.iter().flatten();
        variables
            .filter(|it| it.0 == name)
            .map(|it| it.1.to_string())
            .collect()
    }

    #[test]
    fn a_cpu_is_a_whole_core_unless_threads_are_counted() {
        assert_eq!(cpus(2, Binding::Auto, |_| {}), [[0, 4], [1, 5]]);
        let wide = |spec: &mut JobSpec| spec.shape.cpus_per_task = 2;
        assert_eq!(cpus(2, Binding::Auto, wide), [[0, 1, 4, 5], [2, 3, 6, 7]]);
        let threads = |count| move |spec: &mut JobSpec| spec.shape.threads_per_core = Some(count);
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
    fn listed_cpus_are_obeyed_only_if_they_are_the_jobs() {
        let listed = || Binding::Listed(vec![vec![7], vec![2]]);
        assert_eq!(cpus(3, listed(), |_| {}), [[7], [2], [7]]);
        let greedy = placed(&machine(1, 2, 1), 1, 0, |spec| {
            spec.process.binding = Binding::Listed(vec![vec![0, 1]]);
        });
        assert_eq!(greedy.cpus, [[0]]);
        assert!(greedy.complaint.unwrap().contains("CPU 1"));
    }

    #[test]
    fn an_exclusive_job_shares_out_the_node_and_an_overlapping_one_holds_nothing() {
        let exclusive = |spec: &mut JobSpec| spec.shape.sharing = Sharing::Exclusive;
        assert_eq!(
            cpus(2, Binding::Auto, exclusive),
            [[0, 1, 4, 5], [2, 3, 6, 7]]
        );
        assert_eq!(cpus(2, Binding::Cores, exclusive), [[0, 4], [1, 5]]);
        let guest = placed(&machine(1, 2, 1), 1, 1, |spec| {
            spec.shape.sharing = Sharing::Overlap
        });
        assert!(guest.holding.seats.is_empty() && guest.holding.gpus.is_empty());
        assert_eq!(guest.cpus, [[0; 0]]);
        assert_eq!(shown(&guest, CUDA), ["0"]);
    }

    #[test]
    fn cores_that_do_not_exist_bind_nobody_unasked() {
        assert_eq!(cpus(5, Binding::Auto, |_| {}), [[0; 0]; 5]);
        let crowded = Topology {
            declared: Some(3),
            ..machine(1, 2, 1)
        };
        assert_eq!(placed(&crowded, 3, 0, |_| {}).cpus, [[0; 0]; 3]);
        let asked = placed(&crowded, 3, 0, |spec| spec.process.binding = Binding::Cores);
        assert_eq!(asked.cpus, [[0], [1], [0]]);
    }

    #[test]
    fn tasks_see_their_own_gpus_or_else_their_jobs() {
        let mut node = Topology {
            gpus: vec!["2".into(), "5".into()],
            ..machine(1, 2, 1)
        };
        assert_eq!(shown(&placed(&node, 2, 0, |_| {}), CUDA), ["", ""]);
        assert_eq!(shown(&placed(&node, 2, 2, |_| {}), CUDA), ["2,5", "2,5"]);
        let exec = placed(&node, 1, 0, |spec| spec.kind = JobKind::Exec);
        assert_eq!(shown(&exec, CUDA), ["2,5"]);
        let two_each = |spec: &mut JobSpec| {
            spec.shape.gpus = Some(Box::new(Gpus {
                count: 2,
                per: Per::Task,
                model: None,
            }));
        };
        assert_eq!(shown(&placed(&node, 2, 4, two_each), CUDA), ["2,5", "6,7"]);
        node.is_cuda = true;
        let nvidia = placed(&node, 1, 2, |_| {});
        assert!(shown(&nvidia, ROCR).is_empty());
        assert_eq!(shown(&nvidia, CUDA_ORDER), ["PCI_BUS_ID"]);
        (node.is_cuda, node.is_rocm) = (false, true);
        let amd = placed(&node, 1, 2, |_| {});
        assert_eq!([shown(&amd, ROCR), shown(&amd, CUDA)], [["2,5"], ["0,1"]]);
    }
}
