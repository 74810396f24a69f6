//! Orders to the keepers, repeated until they are confirmed, and the ends that come back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_overlay::{Destination, Rank, RankSet};
use banyan_sched::{Attempt, AttemptId, Failure, JobId, Layout, NodeId, ShareEnd, Trouble, Turn};

use super::orders::{self, Unsent};
use super::window::Window;
use super::{Context, Gate};
use crate::core::post::Post;
use crate::protocol::{ForKeeper, Inventory, node_of, rank_of};
use crate::state::{Command, Ending, State};

/// An order that was sent more recently than this is not repeated on the beat.
const REPEAT_AFTER: Duration = Duration::from_millis(500);
/// A longer order goes through the [`Window`].
const SMALL_ORDER_BYTES: usize = 8 << 10;
/// Bounds an entry: each end may carry a path, and the usage of each of its nodes.
const MAX_ENDS_PER_ENTRY: usize = 96;
const MAX_NODES_PER_END: usize = 128;
const MAX_STARTS_PER_ENTRY: usize = 4096;

struct Unconfirmed {
    /// Nodes that may lack the attempt's latest directive.
    behind: RankSet,
    /// Those that have not been heard to hold it at all, if it began under this leader.
    unstarted: RankSet,
    sent: Instant,
}

pub struct Dispatch {
    unconfirmed: BTreeMap<JobId, Unconfirmed>,
    /// Jobs with a directive that has not been sent.
    directed: BTreeSet<JobId>,
    /// Nodes with a new path, which get all that they have not confirmed.
    rerouted: RankSet,
    window: Window,
    /// When attempts that were granted ahead started, until the log has that.
    starts: BTreeMap<AttemptId, Instant>,
    ends: BTreeMap<AttemptId, Vec<Ending>>,
    /// The first of each attempt that is not yet in the log.
    failures: BTreeMap<AttemptId, (Rank, Failure)>,
    /// The front of the queue, as it was last seen.
    first_turn: Option<Turn>,
    gate: Gate,
}

fn remaining(attempt: &Attempt) -> RankSet {
    attempt
        .remaining
        .keys()
        .map(|&node| rank_of(node))
        .collect()
}

/// A node that has ended may since have died, and cannot then tell a fence that waits for it.
pub fn tell_departed(cx: &mut Context, to: &RankSet, id: AttemptId, awaited: &RankSet) {
    let Some(attempt) = cx.state.jobs.attempt(id) else {
        return cx.order_forget(to.clone(), id);
    };
    let has_ended = |&rank: &Rank| !node_of(rank).is_afar() && attempt.has_ended_on(node_of(rank));
    let departed: RankSet = awaited.iter().filter(has_ended).collect();
    if !departed.is_empty() {
        cx.overlay
            .tell_keepers(to.clone(), &ForKeeper::Departed(id, departed), false);
    }
}

impl Dispatch {
    pub fn new(now: Instant, state: &State) -> Self {
        let unconfirmed = state.jobs.running().map(|attempt| {
            (
                attempt.id.job,
                Unconfirmed {
                    behind: remaining(attempt),
                    unstarted: RankSet::default(),
                    sent: now,
                },
            )
        });
        let (directed, rerouted, ends, failures, gate) = Default::default();
        Self {
            unconfirmed: unconfirmed.collect(),
            directed,
            rerouted,
            window: Window::default(),
            starts: BTreeMap::new(),
            ends,
            failures,
            first_turn: None,
            gate,
        }
    }

    /// Whether the node went silent before it was heard to have the attempt.
    pub fn is_unstarted(&self, job: JobId, rank: Rank) -> bool {
        self.unconfirmed
            .get(&job)
            .is_some_and(|unconfirmed| unconfirmed.unstarted.contains(rank))
    }

    pub fn handle_directed(&mut self, cx: &Context, job: JobId) {
        let attempt = cx.state.jobs.get(job).and_then(|(job, _)| job.attempt());
        let Some(attempt) = attempt.filter(|it| !it.is_lent()) else {
            return;
        };
        let behind = remaining(attempt);
        let unstarted = match self.unconfirmed.remove(&job) {
            _ if attempt.directive.revision == 0 => behind.clone(),
            known => known.map(|known| known.unstarted).unwrap_or_default(),
        };
        self.unconfirmed.insert(
            job,
            Unconfirmed {
                behind,
                unstarted,
                sent: cx.now,
            },
        );
        self.directed.insert(job);
    }

    pub fn handle_over(&mut self, cx: &mut Context, attempt: AttemptId, layout: &Layout) {
        self.unconfirmed.remove(&attempt.job);
        self.window.confirm(attempt.job);
        if !layout.nodes().any(NodeId::is_afar) {
            cx.order_forget(layout.nodes().map(rank_of).collect(), attempt);
        }
    }

    pub fn handle_inventory(&mut self, cx: &Context, rank: Rank, inventory: &Inventory) {
        inventory
            .attempts
            .iter()
            .for_each(|held| self.confirm(cx, &rank.into(), held.attempt, Some(held.revision)));
        // A new keeper answers each order for the old one with an inventory, until the log names it.
        let named = cx.state.nodes.get(rank).and_then(|(_, it)| it.keeper);
        if named == Some(inventory.keeper) {
            self.rerouted.insert(rank);
        }
    }

    pub fn handle_holding(
        &mut self,
        cx: &mut Context,
        ranks: &RankSet,
        id: AttemptId,
        revision: u32,
    ) {
        match cx.state.jobs.attempt(id) {
            Some(_) => self.confirm(cx, ranks, id, Some(revision)),
            None => cx.order_forget(ranks.clone(), id),
        }
    }

    pub fn handle_started(&mut self, cx: &Context, id: AttemptId, ago: Duration) {
        if (cx.state.jobs.attempt(id)).is_some_and(|attempt| attempt.directive.is_queued) {
            self.starts
                .insert(id, cx.now.checked_sub(ago).unwrap_or(cx.now));
        }
    }

    pub fn handle_ended(
        &mut self,
        cx: &mut Context,
        ranks: &RankSet,
        id: AttemptId,
        mut end: ShareEnd,
    ) {
        let Some(attempt) = cx.state.jobs.attempt(id) else {
            return cx.order_forget(ranks.clone(), id);
        };
        self.confirm(cx, ranks, id, None);
        let usage = std::mem::take(&mut end.usage);
        for rank in ranks
            .iter()
            .filter(|&rank| attempt.is_news(node_of(rank), &end))
        {
            let ends = self.ends.entry(id).or_default();
            let has_room = |it: &&mut Ending| it.end == end && it.nodes.len() < MAX_NODES_PER_END;
            match ends.iter_mut().rev().find(has_room) {
                Some(ending) => _ = ending.nodes.insert(rank, usage),
                None => ends.push(Ending {
                    attempt: id,
                    end: end.clone(),
                    nodes: [(rank, usage)].into(),
                }),
            }
        }
    }

    pub fn handle_failed(&mut self, cx: &mut Context, from: Rank, id: AttemptId, failure: Failure) {
        match cx.state.jobs.attempt(id).map(Attempt::may_fail) {
            Some(true) => _ = self.failures.entry(id).or_insert((from, failure)),
            Some(false) => {}
            None => cx.order_forget(from.into(), id),
        }
    }

    /// `revision` is `None` for nodes that have ended. They need no directive any more, but for the writer.
    fn confirm(&mut self, cx: &Context, ranks: &RankSet, id: AttemptId, revision: Option<u32>) {
        let (Some(attempt), Some(unconfirmed)) =
            (cx.state.jobs.attempt(id), self.unconfirmed.get_mut(&id.job))
        else {
            return;
        };
        unconfirmed.unstarted -= ranks;
        self.window.confirm(id.job);
        match revision {
            None => {
                let writer = RankSet::from_iter(attempt.directive.writer.map(rank_of));
                unconfirmed.behind -= &(ranks - &writer);
            }
            Some(revision) if revision == attempt.directive.revision => unconfirmed.behind -= ranks,
            Some(_) => {}
        }
        if unconfirmed.behind.is_empty() {
            self.unconfirmed.remove(&id.job);
        }
    }

    pub fn handle_beat(&mut self, cx: &Context) {
        self.window.handle_beat();
        let overdue = self
            .unconfirmed
            .iter()
            .filter(|(_, unconfirmed)| cx.now >= unconfirmed.sent + REPEAT_AFTER);
        self.directed.extend(overdue.map(|(&job, _)| job));
    }

    pub fn settle(&mut self, cx: &mut Context, old_keepers: &RankSet) {
        let (directed, rerouted) = (
            std::mem::take(&mut self.directed),
            std::mem::take(&mut self.rerouted),
        );
        while let Some(job) = self.window.next() {
            if let Some(unconfirmed) = self.unconfirmed.get_mut(&job) {
                unconfirmed.sent = cx.now;
                let behind = unconfirmed.behind.clone();
                self.send_order(cx, job, &behind, old_keepers);
            }
        }
        let mut orders = Vec::new();
        if !rerouted.is_empty() {
            let others = self
                .unconfirmed
                .iter()
                .filter(|it| !directed.contains(it.0));
            orders.extend(others.map(|(&job, unconfirmed)| (job, &unconfirmed.behind & &rerouted)));
        }
        for job in directed {
            if let Some(unconfirmed) = self.unconfirmed.get_mut(&job) {
                unconfirmed.sent = cx.now;
                orders.push((job, unconfirmed.behind.clone()));
            }
        }
        for (job, ranks) in orders {
            if !self.window.is_waiting(job) {
                self.send_order(cx, job, &ranks, old_keepers);
            }
        }
        self.take_back_overtaken(cx);
        // A start, an end or a failure that the log does not take now is repeated by its keeper.
        if self.gate.is_open(cx) {
            let starts = std::mem::take(&mut self.starts).into_iter();
            let starts = Vec::from_iter(starts.map(|(id, start)| (id, cx.now - start)));
            for starts in starts.chunks(MAX_STARTS_PER_ENTRY) {
                self.gate.propose(cx, Command::Started(starts.to_vec()));
            }
            for (id, (rank, failure)) in std::mem::take(&mut self.failures) {
                self.gate.propose(cx, Command::Fail(id, rank, failure));
            }
            let ends = Vec::from_iter(std::mem::take(&mut self.ends).into_values().flatten());
            for ends in ends.chunks(MAX_ENDS_PER_ENTRY) {
                self.gate.propose(cx, Command::Ended(ends.to_vec()));
            }
        }
    }

    /// If this is lost, the nodes soon run those jobs or give them back anyway. A job that has itself
    /// come back is no reason for it, or each return would bring on more.
    fn take_back_overtaken(&mut self, cx: &mut Context) {
        let jobs = &cx.state.jobs;
        let known = std::mem::replace(&mut self.first_turn, jobs.first_turn());
        if let Some(turn) = self.first_turn
            && known.is_none_or(|known| turn < known)
            && jobs.nodes_ahead().next().is_some()
            && jobs.get(turn.1).is_some_and(|(job, _)| job.returns == 0)
        {
            let ranks = RankSet::from_iter(jobs.nodes_ahead().map(rank_of));
            cx.overlay
                .tell_keepers(ranks, &ForKeeper::GiveBack(turn), false);
        }
    }

    /// Only a node whose share the log still counts may be told to run it.
    fn send_order(
        &mut self,
        cx: &mut Context,
        id: JobId,
        ranks: &RankSet,
        old_keepers: &RankSet,
    ) -> Option<()> {
        let attempt = cx.state.jobs.get(id)?.0.attempt()?;
        let has_share = |&rank: &Rank| attempt.remaining.contains_key(&node_of(rank));
        let ranks = RankSet::from_iter(ranks.iter().filter(has_share));
        ranks.last()?;
        let has_old_keeper = !(&ranks & old_keepers).is_empty();
        match orders::encode(cx, id, &ranks, has_old_keeper) {
            Ok(payload) if payload.len() > SMALL_ORDER_BYTES && self.window.is_full() => {
                self.window.wait(id);
            }
            Ok(payload) => {
                if payload.len() > SMALL_ORDER_BYTES {
                    self.window.sent(id, payload.len());
                }
                cx.overlay.post(Destination::Ranks(ranks), payload, false);
            }
            Err(Unsent::Over) => {}
            Err(Unsent::Coming) => _ = self.directed.insert(id),
            Err(Unsent::Never(clause)) => {
                let end = ShareEnd::troubled(Trouble::Spawn, clause);
                self.handle_ended(cx, &ranks, attempt.id, end);
            }
        }
        Some(())
    }
}
