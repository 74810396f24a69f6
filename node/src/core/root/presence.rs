//! Which nodes are there: marking them up when they have reconciled, and down when they are gone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_overlay::{Contact, Rank, RankSet};
use banyan_sched::ClusterVersion;
use tracing::info;

use super::pulses::Chart;
use super::{Context, Gate};
use crate::core::post::Post;
use crate::protocol::{ForKeeper, Report, ToAgent, node_of};
use crate::state::{Arrival, Command, Parents};

/// A node that is detached for this long is down, whatever the mesh says.
const ABSENT_LIMIT: Duration = Duration::from_secs(10);
/// How often absent nodes are judged.
const JUDGE_EVERY: Duration = Duration::from_millis(200);
/// A new leader starts no job for so long, or until all nodes have reported. With only some of them, a
/// wide job would lose its reservation to the jobs behind it.
const ROLL_CALL: Duration = Duration::from_millis(300);
const MAX_BATCH: usize = 4096;

#[derive(Default)]
enum RollCall {
    #[default]
    Ahead,
    Until(Instant),
    Over,
}

#[derive(Default)]
pub struct Presence {
    /// The latest report of each node that is attached and has reconciled, with its serial.
    reports: BTreeMap<Rank, (Arrival, u64)>,
    parents: BTreeMap<Rank, Option<Rank>>,
    /// The keys of `reports`.
    reported: RankSet,
    /// Those of them that the roster agrees with.
    ready: RankSet,
    /// Nodes with epilogs that the log does not know. They are up, for the sake of their other jobs.
    tidying: RankSet,
    /// Those whose keepers do not support [`ClusterVersion::LATEST`].
    old_keepers: RankSet,
    pub chart: Chart,
    /// Those that are ready, and not suspected, tidying or of doubtful health.
    usable: RankSet,
    /// Nodes that are up but detached, and since when.
    absent: RankSet,
    absent_since: BTreeMap<Rank, Instant>,
    judge_at: Option<Instant>,
    roll_call: RollCall,
    gate: Gate,
}

impl Presence {
    pub fn usable(&self) -> &RankSet {
        &self.usable
    }

    pub fn old_keepers(&self) -> &RankSet {
        &self.old_keepers
    }

    /// The highest version that the node's agent supports, if that is attached and has reconciled.
    pub fn version_of(&self, rank: Rank) -> Option<ClusterVersion> {
        let vitals = self.chart.pulses.get(&rank);
        (vitals.filter(|_| self.ready.contains(rank))).map(|vitals| vitals.version)
    }

    pub fn parents(&self) -> &Parents {
        &self.parents
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.roll_call {
            RollCall::Until(end) => Some(self.judge_at.map_or(end, |at| at.min(end))),
            _ => self.judge_at,
        }
    }

    /// Tells the node to drop what it should not hold, and says whether it has reconciled.
    pub fn handle_report(&mut self, cx: &mut Context, rank: Rank, report: &Report) -> bool {
        let Report {
            contact,
            serial,
            parent,
            fanout,
            ref vitals,
            ref inventory,
        } = *report;
        let arrival = Arrival {
            rank,
            contact,
            keeper: inventory.keeper,
        };
        if !cx.state.nodes.lists(&arrival) {
            let is_superseded = cx.state.nodes.get(rank).is_some_and(|(member, _)| {
                member.contact.peer == contact.peer && member.contact.boot > contact.boot
            });
            if !is_superseded {
                cx.overlay.tell_agents(rank, ToAgent::Rejoin(contact.peer));
            }
            return false;
        }
        if self
            .reports
            .get(&rank)
            .is_some_and(|(known, newest)| known.contact == contact && *newest > serial)
        {
            return false;
        }
        self.forget(rank);
        self.chart.handle_vitals(cx, rank, vitals.clone());
        match inventory.version < ClusterVersion::LATEST {
            true => self.old_keepers.insert(rank),
            false => self.old_keepers.remove(rank),
        };
        if fanout != Some(cx.state.settings.fanout) {
            cx.overlay
                .tell_agents(rank, ToAgent::Fanout(cx.state.settings.fanout));
        }
        let mut is_clean = true;
        for held in &inventory.attempts {
            let attempt = cx.state.jobs.attempt(held.attempt);
            let is_expected = attempt
                .and_then(|attempt| attempt.remaining.get(&node_of(rank)))
                .is_some_and(|share| share.0 == inventory.keeper);
            if attempt.is_none() || (held.is_alive && !is_expected) {
                cx.order_forget(rank.into(), held.attempt);
                is_clean &= !held.is_alive;
            }
        }
        if let Some((reason, (_, record))) =
            inventory.sickness.clone().zip(cx.state.nodes.get(rank))
        {
            if record.drained.is_some() {
                cx.overlay.tell_keepers(rank, &ForKeeper::Drained, false);
            } else {
                cx.propose(Command::Sicken(rank, reason));
                is_clean = false;
            }
        }
        for &launch in &inventory.stays {
            let (jobs, node) = (&cx.state.jobs, node_of(rank));
            if !jobs.wants(launch, node) && !jobs.has_hold(launch, node) {
                cx.order_dismiss(rank.into(), launch);
                self.tidying.insert(rank);
            }
        }
        if is_clean {
            self.reports.insert(rank, (arrival, serial));
            self.parents.insert(rank, parent);
            self.reported.insert(rank);
        }
        is_clean
    }

    /// What an earlier agent of this rank reported no longer counts.
    pub fn handle_admitted(&mut self, rank: Rank, contact: Contact) {
        if self.reports.get(&rank).is_some_and(|(known, _)| {
            (known.contact.peer, known.contact.boot) != (contact.peer, contact.boot)
        }) {
            self.forget(rank);
        }
    }

    pub fn recheck(&mut self, cx: &mut Context, rank: Rank) {
        self.forget(rank);
        cx.overlay.tell_agents(rank, ToAgent::Recheck);
    }

    pub fn handle_pause(&mut self, now: Instant) {
        self.absent_since
            .values_mut()
            .for_each(|since| *since = now);
    }

    pub fn handle_beat(&mut self, cx: &mut Context) {
        if let Some(silent) = cx
            .overlay
            .subtree()
            .map(|attached| attached - &(&self.reported - &self.tidying))
        {
            cx.overlay.tell_agents(silent, ToAgent::Recheck);
        }
    }

    /// Says whether the usable nodes have changed.
    pub fn settle(&mut self, cx: &mut Context) -> bool {
        let Some(attached) = cx.overlay.subtree() else {
            return false;
        };
        let up = cx.state.nodes.up();
        let absent = up - attached;
        for rank in (&self.reported - attached)
            .iter()
            .chain((&self.ready - up).iter())
        {
            self.forget(rank);
        }
        if absent != self.absent {
            self.absent_since = absent
                .iter()
                .map(|rank| {
                    (
                        rank,
                        self.absent_since.get(&rank).copied().unwrap_or(cx.now),
                    )
                })
                .collect();
            self.absent = absent;
        }
        let is_judging = self.judge_at.is_none_or(|at| at <= cx.now);
        if is_judging {
            self.judge_at = (!self.absent.is_empty()).then(|| cx.now + JUDGE_EVERY);
        }
        if self.gate.is_open(cx) {
            self.mark_up(cx);
            if is_judging {
                self.mark_down(cx);
            }
        }
        let mut usable = &(&self.ready - &self.tidying) - &cx.overlay.suspects();
        usable -= &self.chart.settle(cx);
        std::mem::replace(&mut self.usable, usable) != self.usable
    }

    /// Whether the scheduler may go by the usable nodes.
    pub fn has_called_roll(&mut self, cx: &Context) -> bool {
        let end = match self.roll_call {
            RollCall::Ahead => cx.now + ROLL_CALL,
            RollCall::Until(end) => end,
            RollCall::Over => return true,
        };
        let is_over = cx.now >= end || (cx.state.nodes.up() - &self.ready).is_empty();
        self.roll_call = if is_over {
            RollCall::Over
        } else {
            RollCall::Until(end)
        };
        is_over
    }

    fn mark_up(&mut self, cx: &mut Context) {
        let mut arrivals = Vec::new();
        for rank in (&self.reported - &self.ready).iter() {
            let (arrival, _) = self.reports[&rank];
            if cx.state.nodes.has_arrived(&arrival) {
                self.ready.insert(rank);
            } else if !cx.state.nodes.lists(&arrival) {
                self.forget(rank);
            } else if arrivals.len() < MAX_BATCH {
                arrivals.push(arrival);
            }
        }
        if !arrivals.is_empty() {
            self.gate.propose(cx, Command::Up(arrivals));
        }
    }

    fn mark_down(&mut self, cx: &mut Context) {
        let is_gone = |rank: Rank, since: Instant| {
            cx.now >= since + ABSENT_LIMIT || cx.overlay.is_confirmed_suspect(cx.now, rank)
        };
        let gone = self
            .absent_since
            .iter()
            .filter(|&(&rank, &since)| is_gone(rank, since));
        let gone: Vec<_> = gone
            .filter_map(|(&rank, _)| Some((rank, cx.state.nodes.get(rank)?.0.contact.boot)))
            .collect();
        if !gone.is_empty() {
            info!(
                "marking {} down",
                cx.state
                    .nodes
                    .hostlist(&gone.iter().map(|&(rank, _)| rank).collect())
            );
            self.gate.propose(cx, Command::Down(gone));
        }
    }

    fn forget(&mut self, rank: Rank) {
        self.reports.remove(&rank);
        self.parents.remove(&rank);
        self.reported.remove(rank);
        self.ready.remove(rank);
        self.tidying.remove(rank);
    }
}
