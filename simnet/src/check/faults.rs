//! Records which faults each machine had and when, and for how long the log showed the machine as down.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::client::CommandId;
use crate::{Node, NodeFault, Time, secs};

/// A job whose client or file has not taken its output this long after its tasks ended counts as running.
pub(super) const FREE_READER_WAIT: Duration = Duration::from_secs(30);

/// A span of time that includes both its ends, although its type is `Range`.
pub(crate) type TimeSpan = Range<Time>;

/// The end of a span that has not ended yet.
pub(crate) const OPEN_END: Time = Time::MAX;

/// How long after a fault its node may still be unreachable. This equals the time that a leader waits for a
/// node that has left the tree.
pub(super) const RECOVERY_WINDOW: Duration = secs(10);

pub(super) fn overlaps(one: &TimeSpan, other: &TimeSpan) -> bool {
    one.start <= other.end && other.start <= one.end
}

/// The shortest true time that a machine's clock can measure as `duration`, given the clocks' drift.
pub(super) fn on_fastest_clock(duration: Duration) -> Duration {
    duration.mul_f64(0.98)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    AgentGone,
    AgentFrozen,
    KeeperFrozen,
    CpuStarved,
    Disk,
    DegradedNetwork,
    BrokenConnections,
    Cut,
    /// A network partition that leaves the node on the same side as all voters of its instance.
    CutWithQuorum,
    Node(NodeFault),
    /// The keeper has died. The fault lasts until the log names a live keeper, as jobs may be sent to the
    /// dead keeper until then.
    KeeperGone,
    /// An operator has marked the node down or removed it. The fault lasts until that command is answered.
    DeclaredDown(CommandId),
    /// The instance is rebuilt from one voter's log.
    ForcedRecovery,
}

impl Fault {
    /// Whether a job loses the node at once, without a grace.
    fn is_fatal(self) -> bool {
        matches!(
            self,
            Self::KeeperGone | Self::DeclaredDown(_) | Self::ForcedRecovery
        )
    }

    /// Whether the fault can keep the node from answering its leader.
    fn can_disconnect(self) -> bool {
        !matches!(self, Self::CutWithQuorum | Self::Node(_))
    }
}

#[derive(Default)]
pub(crate) struct FaultHistory {
    records: Vec<(Node, Fault, TimeSpan)>,
    downtimes: BTreeMap<Node, Vec<TimeSpan>>,
}

impl FaultHistory {
    /// Does nothing if the node already has this fault.
    pub fn begin(&mut self, now: Time, node: Node, fault: Fault) {
        let is_active = |(other, kind, span): &(Node, Fault, TimeSpan)| {
            (*other, *kind, span.end) == (node, fault, OPEN_END)
        };
        if !self.records.iter().any(is_active) {
            self.records.push((node, fault, now..OPEN_END));
        }
    }

    /// Ends the active faults for which `is_over` returns true.
    pub fn end(&mut self, now: Time, mut is_over: impl FnMut(Node, Fault) -> bool) {
        for (node, fault, span) in &mut self.records {
            if span.end == OPEN_END && is_over(*node, *fault) {
                span.end = now;
            }
        }
    }

    pub fn set(&mut self, now: Time, node: Node, fault: Fault, is_active: bool) {
        match is_active {
            true => self.begin(now, node, fault),
            false => self.end(now, |other, kind| (other, kind) == (node, fault)),
        }
    }

    /// Records a fault that has no duration.
    pub fn record_instant(&mut self, now: Time, node: Node, fault: Fault) {
        self.records.push((node, fault, now..now));
    }

    pub(super) fn set_down(&mut self, now: Time, node: Node, is_down: bool) {
        let downtimes = self.downtimes.entry(node).or_default();
        if is_down {
            downtimes.push(now..OPEN_END);
        } else if let Some(span) = downtimes.last_mut() {
            span.end = span.end.min(now);
        }
    }

    /// Whether a job that used the node during `span` may have lost it. Either the node had a fatal fault, or
    /// the node was down for `grace` and had a fault that can disconnect it.
    pub(super) fn explains_node_loss(&self, node: Node, span: &TimeSpan, grace: Duration) -> bool {
        let has_outlasted_grace = self.downtime_during(node, span).is_some_and(|down| {
            down.end - down.start >= on_fastest_clock(grace)
                && self.may_have_disconnected(node, &down)
        });
        has_outlasted_grace || self.faults_during(node, span).any(Fault::is_fatal)
    }

    /// Whether the node may have failed a launch during `span`.
    pub(super) fn explains_failed_launch(&self, node: Node, span: &TimeSpan) -> bool {
        let is_node_fault = |fault| matches!(fault, Fault::Node(_));
        self.may_have_disconnected(node, span) || self.faults_during(node, span).any(is_node_fault)
    }

    /// Whether the leader may have given up on tasks that ran on the node during `span`, before they ended.
    pub(super) fn explains_abandoned_tasks(&self, node: Node, span: &TimeSpan) -> bool {
        let is_cause =
            |fault: Fault| fault.is_fatal() || fault == Fault::Node(NodeFault::UnkillableTasks);
        self.downtime_during(node, span).is_some() || self.faults_during(node, span).any(is_cause)
    }

    /// Whether any node for which `is_relevant` is true had a fault during `span` or shortly before. A
    /// [`NodeFault`] does not count.
    pub(super) fn any_node_had_fault(
        &self,
        span: &TimeSpan,
        is_relevant: impl Fn(Node) -> bool,
    ) -> bool {
        let span = with_recovery_window(span);
        self.records.iter().any(|(node, fault, fault_span)| {
            is_relevant(*node) && !matches!(fault, Fault::Node(_)) && overlaps(fault_span, &span)
        })
    }

    /// Whether the node's disk was slow or short of space during `span` or shortly before.
    pub(super) fn had_disk_fault(&self, node: Node, span: &TimeSpan) -> bool {
        (self.faults_during(node, &with_recovery_window(span))).any(|fault| fault == Fault::Disk)
    }

    /// Whether any node had this fault during `span`.
    pub(super) fn occurred(&self, fault: Fault, span: &TimeSpan) -> bool {
        (self.records.iter())
            .any(|(_, kind, fault_span)| *kind == fault && overlaps(fault_span, span))
    }

    fn may_have_disconnected(&self, node: Node, span: &TimeSpan) -> bool {
        self.faults_during(node, &with_recovery_window(span))
            .any(Fault::can_disconnect)
    }

    fn faults_during(&self, node: Node, span: &TimeSpan) -> impl Iterator<Item = Fault> {
        (self.records.iter())
            .filter(move |(other, _, fault_span)| *other == node && overlaps(fault_span, span))
            .map(|&(_, fault, _)| fault)
    }

    /// One span that covers all the node's downtimes that overlap `span`, cut off at `span.end`. The times
    /// between the downtimes are included, as a leader may not notice that the node was briefly back.
    fn downtime_during(&self, node: Node, span: &TimeSpan) -> Option<TimeSpan> {
        let downtimes = self.downtimes.get(&node)?;
        let mut downs = downtimes.iter().filter(|down| overlaps(down, span));
        let first = downs.next()?;
        Some(first.start..downs.next_back().unwrap_or(first).end.min(span.end))
    }
}

/// Extends `span` backwards to include the faults whose effects can last into it.
fn with_recovery_window(span: &TimeSpan) -> TimeSpan {
    span.start.saturating_sub(RECOVERY_WINDOW)..span.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_explains_a_loss_only_on_its_node_and_in_its_time() {
        let mut fault_history = FaultHistory::default();
        fault_history.begin(secs(100), 1, Fault::KeeperGone);
        fault_history.set(secs(101), 1, Fault::KeeperGone, false);
        let explains = |node, from, to| {
            fault_history.explains_node_loss(node, &(secs(from)..secs(to)), secs(30))
        };
        assert!(explains(1, 90, 110));
        assert!(!explains(2, 90, 110) && !explains(1, 90, 99) && !explains(1, 102, 110));
    }

    #[test]
    fn a_node_that_is_down_is_lost_only_after_the_grace_and_for_a_fault() {
        let mut fault_history = FaultHistory::default();
        fault_history.begin(secs(100), 1, Fault::Cut);
        (1..=2).for_each(|node| fault_history.set_down(secs(103), node, true));
        let explains =
            |node, to| fault_history.explains_node_loss(node, &(secs(90)..secs(to)), secs(30));
        assert!(explains(1, 133));
        assert!(!explains(1, 130) && !explains(2, 133));
    }
}
