//! Chooses the particular cores and GPUs that each attempt gets. The log records only their counts.

use std::collections::{BTreeMap, BTreeSet};

use banyan_base::NodeId;
use banyan_protocol::topology::{CpuCore, Topology};

/// One of the cores that the scheduler counts for this node. Slots share hardware if the node's configuration
/// declares more cores than the node has hardware threads.
#[derive(Clone, Debug, PartialEq)]
pub struct CoreSlot {
    /// The core, or single hardware thread, behind this slot.
    pub core: CpuCore,
    /// How many earlier slots have the same hardware. Always 0 unless the node is oversubscribed.
    round: usize,
}

impl CoreSlot {
    /// Identifies the slot by its hardware, so the id stays valid if a restarted agent lists the slots in
    /// another order.
    fn id(&self) -> (Option<u32>, usize) {
        (self.core.threads.first().copied(), self.round)
    }
}

/// The cores and GPUs of one attempt, for as long as it has processes.
#[derive(Debug, Default)]
pub struct Assignment {
    pub slots: Vec<CoreSlot>,
    /// Indices into [`Topology::gpus`]. An index past the end is a GPU that is configured but not detected.
    pub gpus: Vec<u32>,
    /// If the attempt has only shards of its one GPU: the scheduler's key for that GPU.
    pub shared_gpu: Option<u32>,
    /// Whether the attempt is suspended, so that another may have its slots.
    pub is_suspended: bool,
}

/// The slots and GPUs that are assigned to other attempts.
#[derive(Default)]
pub struct ResourcesInUse {
    /// For each slot: how many attempts run on it, and how many are suspended there.
    slots: BTreeMap<(Option<u32>, usize), (u32, u32)>,
    gpus: BTreeSet<u32>,
    /// The GPU for each of the scheduler's keys.
    shared_gpus: BTreeMap<u32, u32>,
}

impl<'a> FromIterator<&'a Assignment> for ResourcesInUse {
    fn from_iter<I: IntoIterator<Item = &'a Assignment>>(assignments: I) -> Self {
        let mut used = Self::default();
        for assignment in assignments {
            for slot in &assignment.slots {
                let (running, suspended) = used.slots.entry(slot.id()).or_default();
                *(if assignment.is_suspended {
                    suspended
                } else {
                    running
                }) += 1;
            }
            used.gpus.extend(&assignment.gpus);
            used.shared_gpus
                .extend(assignment.shared_gpu.zip(assignment.gpus.first().copied()));
        }
        used
    }
}

/// All slots of a node, in the order in which they are assigned. If the node declares more cores than it has,
/// each hardware thread becomes a slot. If those are still too few, threads are used more than once.
pub fn of_node(topology: &Topology, node: NodeId) -> Vec<CoreSlot> {
    let count = topology
        .declared
        .map_or(topology.cores.len(), |declared| declared as usize);
    let mut cores = topology.cores.clone();
    if count > cores.len() {
        cores.clear();
        for core in &topology.cores {
            let singles = core.threads.iter().map(|&thread| vec![thread]);
            cores.extend(singles.map(|threads| CpuCore { threads, ..*core }));
        }
    }
    if cores.is_empty() {
        return Vec::new();
    }
    // Agents that share a host take consecutive ranges of its cores, by node id. Each time that the ranges
    // wrap past the last core, their start shifts by one core. Without that shift, agents that each declare
    // all the cores would all start on core 0.
    let slots_before = node.0 as usize * count;
    let first = match (count > cores.len(), topology.is_shared) {
        (true, _) => node.0 as usize,
        (false, true) => slots_before + slots_before / cores.len(),
        (false, false) => 0,
    };
    let slot = |index: usize| CoreSlot {
        core: cores[(first + index) % cores.len()].clone(),
        round: index / cores.len(),
    };
    (0..count).map(slot).collect()
}

/// Whether each slot has hardware of its own on this machine. If not, binding a task to its slots could slow
/// the task down.
pub fn are_dedicated(topology: &Topology, slots: &[CoreSlot]) -> bool {
    !topology.is_foreign && slots.last().is_some_and(|slot| slot.round == 0)
}

impl ResourcesInUse {
    fn users_of(&self, slot: &CoreSlot) -> (u32, u32) {
        self.slots.get(&slot.id()).copied().unwrap_or_default()
    }

    /// The slots from which an attempt that needs `count` chooses: all that nobody has, and only as many others as
    /// it lacks. Those are the slots of suspended attempts or, if it `shares_cores`, the least busy ones.
    pub fn free_slots(
        &self,
        mut slots: Vec<CoreSlot>,
        count: usize,
        shares_cores: bool,
    ) -> Vec<CoreSlot> {
        let mut others = Vec::from_iter(slots.extract_if(.., |slot| self.users_of(slot) != (0, 0)));
        others.retain(|slot| shares_cores || self.users_of(slot).0 == 0);
        others.sort_by_key(|slot| self.users_of(slot));
        slots.extend(others.into_iter().take(count.saturating_sub(slots.len())));
        slots
    }

    /// The GPU that the scheduler's `key` stands for, which is a free one if no attempt has shards of it yet.
    pub fn shared_gpu(&self, key: u32) -> Option<u32> {
        self.shared_gpus
            .get(&key)
            .copied()
            .or_else(|| self.free_gpus().next())
    }

    /// The free GPU indices in order. The iterator never ends, as the configuration may declare undetected
    /// GPUs.
    pub fn free_gpus(&self) -> impl Iterator<Item = u32> {
        (0..).filter(|gpu| !self.gpus.contains(gpu))
    }
}

/// Chooses `count` of the `free` slots. It prefers slots that have one of the `listed_cpus` (from
/// `--cpu-bind`), then slots with a lower `round`, and then the fullest socket that still has `count` free
/// slots. It returns no slots if too few are free, which can happen when the configuration declares more
/// cores than exist.
pub fn choose(mut free: Vec<CoreSlot>, count: usize, listed_cpus: &BTreeSet<u32>) -> Vec<CoreSlot> {
    if free.len() < count {
        return Vec::new();
    }
    let mut free_by_socket = BTreeMap::<u32, usize>::new();
    for slot in &free {
        *free_by_socket.entry(slot.core.socket).or_default() += 1;
    }
    let sockets = free.iter().map(|slot| slot.core.socket);
    let best_socket = sockets
        .filter(|socket| free_by_socket[socket] >= count)
        .min_by_key(|socket| free_by_socket[socket]);
    free.sort_by_key(|CoreSlot { core, round }| {
        let is_listed = *round == 0 && core.threads.iter().any(|cpu| listed_cpus.contains(cpu));
        (!is_listed, *round, Some(core.socket) != best_socket)
    });
    free.truncate(count);
    free
}

/// Like [`choose`], but takes `per_turn` slots from each socket in turn. It takes more than `limit` from a
/// socket only if the other sockets have too few. The result is ordered by socket.
pub fn choose_across_sockets(
    free: Vec<CoreSlot>,
    count: usize,
    per_turn: usize,
    limit: usize,
) -> Vec<CoreSlot> {
    if free.len() < count {
        return Vec::new();
    }
    let mut seen_by_socket = BTreeMap::<u32, usize>::new();
    let mut by_turn = Vec::from_iter(free.into_iter().map(|slot| {
        let seen = seen_by_socket.entry(slot.core.socket).or_default();
        *seen += 1;
        (
            (*seen > limit, slot.round, (*seen - 1) / per_turn.max(1)),
            slot,
        )
    }));
    by_turn.sort_by_key(|&(turn, _)| turn);
    let mut chosen = Vec::from_iter(by_turn.into_iter().take(count).map(|(_, slot)| slot));
    chosen.sort_by_key(|slot| slot.core.socket);
    chosen
}

#[cfg(test)]
pub mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// A machine whose threads are numbered as by Linux: the first thread of every core, then the second.
    pub fn machine(sockets: u32, cores: u32, threads: u32) -> Topology {
        let core = |index| CpuCore {
            socket: index / cores,
            numa_node: index / cores,
            threads: (0..threads)
                .map(|thread| index + thread * sockets * cores)
                .collect(),
        };
        Topology {
            cores: (0..sockets * cores).map(core).collect(),
            ..Topology::default()
        }
    }

    fn first_threads(slots: &[CoreSlot]) -> Vec<u32> {
        slots.iter().map(|slot| slot.core.threads[0]).collect()
    }

    fn with_declared_cores(count: u32, machine: Topology) -> Topology {
        Topology {
            declared: Some(count),
            is_shared: true,
            ..machine
        }
    }

    #[test]
    fn agents_on_one_host_start_on_different_cores() {
        let slots = |count, node| {
            first_threads(&of_node(
                &with_declared_cores(count, machine(1, 4, 1)),
                NodeId(node),
            ))
        };
        assert_eq!(
            [0, 1, 2].map(|node| slots(2, node)),
            [[0, 1], [2, 3], [1, 2]]
        );
        assert_eq!([0, 1, 2, 3].map(|node| slots(4, node)[0]), [0, 1, 2, 3]);
        assert_eq!(
            first_threads(&of_node(&machine(1, 4, 1), NodeId(3))),
            [0, 1, 2, 3]
        );
    }

    #[test]
    fn declared_cores_are_dedicated_as_long_as_there_are_threads() {
        let is_dedicated = |count| {
            let topology = with_declared_cores(count, machine(1, 2, 2));
            are_dedicated(&topology, &of_node(&topology, NodeId(1)))
        };
        assert_eq!([2, 4, 5].map(is_dedicated), [true, true, false]);
    }

    #[test]
    fn a_job_gets_the_fullest_socket_that_fits_it_or_the_cores_that_it_names() {
        let mut free = of_node(&machine(2, 3, 1), NodeId(0));
        free.remove(4);
        let chosen = |count, named: &[u32]| {
            first_threads(&choose(
                free.clone(),
                count,
                &named.iter().copied().collect(),
            ))
        };
        assert_eq!(chosen(2, &[]), [3, 5]);
        assert_eq!(chosen(3, &[]), [0, 1, 2]);
        assert_eq!(chosen(4, &[]), [0, 1, 2, 3]);
        assert_eq!(chosen(1, &[2]), [2]);
        assert_eq!(chosen(6, &[]), [0; 0]);
    }

    proptest! {
        #[test]
        fn nothing_is_assigned_twice_and_nothing_free_is_refused(
            (sockets, cores, threads) in (1..3_u32, 1..5_u32, 1..3_u32),
            declared in proptest::option::of(0..20_u32),
            node in 0..9_u32,
            steps in vec((1..6_usize, 0..3_usize, any::<Option<u8>>()), 1..40),
        ) {
            let topology = Topology { declared, is_shared: true, ..machine(sockets, cores, threads) };
            let slots = of_node(&topology, NodeId(node));
            let mut live: Vec<Assignment> = Vec::new();
            for (cores, gpus, ending) in steps {
                if let Some(which) = ending.filter(|_| !live.is_empty()) {
                    live.remove(usize::from(which) % live.len());
                }
                let room = slots.len() - live.iter().map(|assignment| assignment.slots.len()).sum::<usize>();
                let resources_in_use = ResourcesInUse::from_iter(&live);
                let chosen = choose(resources_in_use.free_slots(slots.clone(), cores, false), cores, &BTreeSet::new());
                prop_assert_eq!(chosen.len(), if cores <= room { cores } else { 0 });
                live.push(Assignment { slots: chosen, gpus: resources_in_use.free_gpus().take(gpus).collect(), ..Assignment::default() });

                let held = live.iter().flat_map(|assignment| &assignment.slots);
                let threads = held.flat_map(|slot| slot.core.threads.iter().map(|thread| (thread, slot.round)));
                prop_assert_eq!(threads.clone().count(), BTreeSet::from_iter(threads).len());
                let gpus = live.iter().flat_map(|assignment| &assignment.gpus);
                prop_assert_eq!(gpus.clone().count(), BTreeSet::from_iter(gpus).len());
            }
        }
    }
}
