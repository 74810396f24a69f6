//! What was done to each machine and when, and how long the log had it as down.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::client::Id;
use crate::{Ailment, Node, Time, secs};

/// Both ends belong to it.
pub(crate) type Span = Range<Time>;

/// The end of a span that still lasts.
pub(crate) const OPEN: Time = Time::MAX;

/// How long after a fault its node may still be out of reach. A leader waits as long for a node
/// that has left the tree.
pub(super) const AFTERMATH: Duration = secs(10);

pub(super) fn overlap(one: &Span, other: &Span) -> bool {
    one.start <= other.end && other.start <= one.end
}

/// The least true time in which any machine's clock measures `duration`.
pub(super) fn on_fastest_clock(duration: Duration) -> Duration {
    duration.mul_f64(0.98)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    AgentGone,
    AgentFrozen,
    KeeperFrozen,
    Starved,
    Disk,
    Weather,
    BrokenConnections,
    Cut,
    /// A partition that leaves the node with all voters of its instance.
    DistantCut,
    Ailment(Ailment),
    /// It lasts until the log names a live keeper, as jobs may be given to the dead one until then.
    KeeperGone,
    /// By an operator. It lasts until that command has its answer.
    GivenUp(Id),
    /// The instance is rebuilt from one voter's log.
    Recovery,
}

impl Fault {
    /// Whether a job loses the node at once.
    fn is_fatal(self) -> bool {
        matches!(self, Self::KeeperGone | Self::GivenUp(_) | Self::Recovery)
    }

    /// Whether it can keep the node from answering its leader.
    fn hinders(self) -> bool {
        !matches!(self, Self::DistantCut | Self::Ailment(_))
    }
}

#[derive(Default)]
pub(crate) struct Faults {
    records: Vec<(Node, Fault, Span)>,
    down: BTreeMap<Node, Vec<Span>>,
}

impl Faults {
    /// Does nothing if the fault lasts already.
    pub fn begin(&mut self, now: Time, node: Node, fault: Fault) {
        if !self.lasting(fault).any(|other| other == node) {
            self.records.push((node, fault, now..OPEN));
        }
    }

    /// Ends those of the lasting faults that `is_over` picks.
    pub fn end(&mut self, now: Time, mut is_over: impl FnMut(Node, Fault) -> bool) {
        for (node, fault, span) in &mut self.records {
            if span.end == OPEN && is_over(*node, *fault) {
                span.end = now;
            }
        }
    }

    pub fn set(&mut self, now: Time, node: Node, fault: Fault, lasts: bool) {
        match lasts {
            true => self.begin(now, node, fault),
            false => self.end(now, |other, kind| (other, kind) == (node, fault)),
        }
    }

    /// For a fault that is over as it begins.
    pub fn strike(&mut self, now: Time, node: Node, fault: Fault) {
        self.records.push((node, fault, now..now));
    }

    pub(super) fn set_down(&mut self, now: Time, node: Node, is_down: bool) {
        if is_down {
            self.down.entry(node).or_default().push(now..OPEN);
        } else if let Some(span) = self.down.get_mut(&node).and_then(|spans| spans.last_mut()) {
            span.end = span.end.min(now);
        }
    }

    /// Whether a job that had the node during `span`, and waits `grace` for it, may have lost it.
    pub(super) fn explain_loss(&self, node: Node, span: &Span, grace: Duration) -> bool {
        let has_outlasted_grace = self.down_during(node, span).is_some_and(|down| {
            down.end - down.start >= on_fastest_clock(grace) && self.hinder(node, &down)
        });
        has_outlasted_grace || self.on(node, span).any(Fault::is_fatal)
    }

    /// Whether the node may have failed a launch during `span`.
    pub(super) fn explain_failed_launch(&self, node: Node, span: &Span) -> bool {
        let is_ailment = |fault| matches!(fault, Fault::Ailment(_));
        self.hinder(node, span) || self.on(node, span).any(is_ailment)
    }

    /// Whether tasks that ran on the node during `span` may have been given up before their end.
    pub(super) fn explain_abandonment(&self, node: Node, span: &Span) -> bool {
        let is_cause =
            |fault: Fault| fault.is_fatal() || fault == Fault::Ailment(Ailment::Unkillable);
        self.down_during(node, span).is_some() || self.on(node, span).any(is_cause)
    }

    /// Whether any node that `counts` picks had a fault during `span`, or shortly before.
    pub(super) fn trouble_any(&self, span: &Span, counts: impl Fn(Node) -> bool) -> bool {
        let span = with_aftermath(span);
        self.records.iter().any(|(node, fault, lasted)| {
            counts(*node) && !matches!(fault, Fault::Ailment(_)) && overlap(lasted, &span)
        })
    }

    /// Whether the node's disk was slow or short of room during `span`, or just before.
    pub(super) fn spoil_disk(&self, node: Node, span: &Span) -> bool {
        (self.on(node, &with_aftermath(span))).any(|fault| fault == Fault::Disk)
    }

    /// Whether any node had this fault during `span`.
    pub(super) fn struck(&self, fault: Fault, span: &Span) -> bool {
        (self.records.iter()).any(|(_, kind, lasted)| *kind == fault && overlap(lasted, span))
    }

    fn lasting(&self, fault: Fault) -> impl Iterator<Item = Node> {
        (self.records.iter())
            .filter(move |(_, kind, span)| *kind == fault && span.end == OPEN)
            .map(|&(node, ..)| node)
    }

    fn hinder(&self, node: Node, span: &Span) -> bool {
        self.on(node, &with_aftermath(span)).any(Fault::hinders)
    }

    fn on(&self, node: Node, span: &Span) -> impl Iterator<Item = Fault> {
        (self.records.iter())
            .filter(move |(other, _, lasted)| *other == node && overlap(lasted, span))
            .map(|&(_, fault, _)| fault)
    }

    /// From the first to the last moment, as a leader may not notice a brief return.
    fn down_during(&self, node: Node, span: &Span) -> Option<Span> {
        let mut downs = self
            .down
            .get(&node)?
            .iter()
            .filter(|down| overlap(down, span));
        let first = downs.next()?;
        Some(first.start..downs.next_back().unwrap_or(first).end.min(span.end))
    }
}

/// The times at which a fault can have left its mark on `span`.
fn with_aftermath(span: &Span) -> Span {
    span.start.saturating_sub(AFTERMATH)..span.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_explains_a_loss_only_on_its_node_and_in_its_time() {
        let mut faults = Faults::default();
        faults.begin(secs(100), 1, Fault::KeeperGone);
        faults.set(secs(101), 1, Fault::KeeperGone, false);
        let explains =
            |node, from, to| faults.explain_loss(node, &(secs(from)..secs(to)), secs(30));
        assert!(explains(1, 90, 110));
        assert!(!explains(2, 90, 110) && !explains(1, 90, 99) && !explains(1, 102, 110));
    }

    #[test]
    fn a_node_that_is_down_is_lost_only_after_the_grace_and_for_a_fault() {
        let mut faults = Faults::default();
        faults.begin(secs(100), 1, Fault::Cut);
        (1..=2).for_each(|node| faults.set_down(secs(103), node, true));
        let explains = |node, to| faults.explain_loss(node, &(secs(90)..secs(to)), secs(30));
        assert!(explains(1, 133));
        assert!(!explains(1, 130) && !explains(2, 133));
    }
}
