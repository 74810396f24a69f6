//! Divides an attempt's cores among its tasks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use banyan_protocol::topology::CpuCore;
use banyan_sched::{Binding, CpuOrder, ResourceRequest, Sharing};

use crate::core_slots::CoreSlot;

/// What a job counts as one CPU.
#[derive(Clone, Copy)]
struct Cpu<'a> {
    core: &'a CpuCore,
    /// The index of one of the core's hardware threads, or `None` for the whole core.
    thread: Option<usize>,
}

/// For a job that is spread over the sockets: how many cores it takes from one socket before it goes on to
/// the next.
pub fn cores_per_turn(request: &ResourceRequest) -> Option<usize> {
    let tasks = match request.refinements.socket_order {
        CpuOrder::Block => request.refinements.tasks_per_socket?,
        CpuOrder::Cyclic => 1,
        CpuOrder::FullyCyclic => return Some(1),
    };
    let cpus = tasks as usize * request.cpus_held_per_task() as usize;
    Some(cpus.div_ceil(request.threads_per_core.unwrap_or(1).max(1) as usize))
}

/// The hardware threads that each task is bound to, by local rank.
pub fn by_task<'a>(
    request: &ResourceRequest,
    binding: &Binding,
    slots: &'a [CoreSlot],
    tasks: usize,
    warnings: &mut Vec<String>,
) -> Vec<Vec<u32>> {
    match binding {
        Binding::None => return vec![Vec::new(); tasks],
        Binding::Listed(sets) => return sets.iter().cycle().take(tasks).cloned().collect(),
        Binding::Auto | Binding::Threads | Binding::Cores | Binding::Sockets => {}
    }
    let refinements = &request.refinements;
    let per_core = request.threads_per_core.unwrap_or(1) as usize;
    let total = slots.len() * per_core;
    let mut by_socket = BTreeMap::<u32, usize>::new();
    for slot in slots {
        *by_socket.entry(slot.core.socket).or_default() += per_core;
    }
    let max_tasks = refinements.tasks_per_socket.unwrap_or(u32::MAX) as usize;
    let keeps_limit = |per_task: usize| {
        let usable = by_socket
            .values()
            .map(|&cpus| cpus.min(max_tasks * per_task));
        usable.sum::<usize>() >= tasks * per_task
    };
    let held = request.cpus_held_per_task() as usize;
    // By default, tasks divide among themselves the CPUs that the job has got for another reason.
    let has_extra = request.sharing == Sharing::Exclusive
        || (request.cpus_per_task == 1
            && refinements.min_cpus.or(refinements.cpus_per_gpu).is_some());
    let per_task = match binding {
        Binding::Auto if tasks * held > total => total,
        Binding::Auto if has_extra => {
            let most = total / tasks.max(1);
            (held..=most)
                .rfind(|&cpus| keeps_limit(cpus))
                .unwrap_or(most)
        }
        _ => held,
    };
    let cpus = list_cpus(request, slots, per_task);
    let dealt = match cores_per_turn(request).is_some() && tasks * per_task <= total {
        true if keeps_limit(per_task) => deal_to_sockets(request, cpus, tasks, per_task, max_tasks),
        // The scheduler rules this out, unless the node declares cores that it lacks, or the job has chosen its
        // cores by a list of CPUs.
        true => {
            warnings.push(
                "--ntasks-per-socket is exceeded, as the job's cores are in too few sockets".into(),
            );
            deal_to_sockets(request, cpus, tasks, per_task, tasks)
        }
        // The CPUs of an overcommitted job are used more than once.
        false => {
            let mut cpus = cpus.into_iter().cycle();
            Vec::from_iter((0..tasks).map(|_| cpus.by_ref().take(per_task).collect()))
        }
    };
    let threads = |Cpu { core, thread }| match (binding, thread) {
        (Binding::Sockets, _) => {
            let cores = slots.iter().map(|slot| &slot.core);
            let neighbours = cores.filter(|other| other.socket == core.socket);
            neighbours.flat_map(|other| other.threads.clone()).collect()
        }
        (Binding::Cores, _) | (Binding::Auto, None) => core.threads.clone(),
        _ => Vec::from_iter(
            core.threads
                .iter()
                .copied()
                .cycle()
                .nth(thread.unwrap_or(0)),
        ),
    };
    let threads_of = |mut cpus: Vec<Cpu<'a>>| {
        if *binding == Binding::Sockets {
            // One CPU stands for its whole socket.
            cpus.sort_by_key(|cpu| cpu.core.socket);
            cpus.dedup_by_key(|cpu| cpu.core.socket);
        }
        BTreeSet::from_iter(cpus.into_iter().flat_map(threads))
    };
    Vec::from_iter(
        dealt
            .into_iter()
            .map(|cpus| Vec::from_iter(threads_of(cpus))),
    )
}

/// The job's CPUs, in the order in which tasks of `per_task` CPUs take them.
fn list_cpus<'a>(
    request: &ResourceRequest,
    slots: &'a [CoreSlot],
    per_task: usize,
) -> Vec<Cpu<'a>> {
    let per_core = request.threads_per_core;
    let threads = (0..per_core.unwrap_or(1) as usize).map(|index| per_core.map(|_| index));
    let cpus_of = |slot: &'a CoreSlot| {
        let core = &slot.core;
        threads.clone().map(move |thread| Cpu { core, thread })
    };
    let mut cpus = Vec::from_iter(slots.iter().flat_map(cpus_of));
    let threads_per_turn = match request.refinements.core_order {
        CpuOrder::Block => return cpus,
        CpuOrder::Cyclic => per_task.max(1),
        CpuOrder::FullyCyclic => 1,
    };
    cpus.sort_by_key(|cpu| (cpu.core.socket, cpu.thread.unwrap_or(0) / threads_per_turn));
    cpus
}

/// Gives each task `per_task` of the `cpus`, following the job's order of sockets. It takes the CPUs of at
/// most `max_tasks` tasks from each socket.
fn deal_to_sockets<'a>(
    request: &ResourceRequest,
    mut cpus: Vec<Cpu<'a>>,
    tasks: usize,
    per_task: usize,
    max_tasks: usize,
) -> Vec<Vec<Cpu<'a>>> {
    let order = request.refinements.socket_order;
    cpus.sort_by_key(|cpu| cpu.core.socket);
    let by_socket = cpus.chunk_by(|a, b| a.core.socket == b.core.socket);
    // The free CPUs of each socket. The socket whose turn it is comes first.
    let mut sockets = VecDeque::from_iter(
        by_socket.map(|cpus| VecDeque::from_iter(cpus.iter().copied().take(max_tasks * per_task))),
    );
    let next_task = |_| {
        if order != CpuOrder::FullyCyclic {
            let whole = sockets.iter().position(|free| free.len() >= per_task);
            sockets.rotate_left(whole.unwrap_or(0));
        }
        let mut taken = Vec::new();
        while taken.len() < per_task
            && let Some(turn) = sockets.iter().position(|free| !free.is_empty())
        {
            sockets.rotate_left(turn);
            taken.extend(sockets[0].pop_front());
            let is_turn_over = match order {
                CpuOrder::Block => false,
                CpuOrder::Cyclic => taken.len() == per_task,
                CpuOrder::FullyCyclic => true,
            };
            sockets.rotate_left(is_turn_over.into());
        }
        taken
    };
    (0..tasks).map(next_task).collect()
}
