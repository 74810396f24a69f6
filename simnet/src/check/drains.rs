//! Checks that a node listing never shows a drain state which an acknowledged change had already replaced.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Invariant, SimResult};
use crate::Time;
use crate::client::CommandId;

/// One change of a node's drain state.
#[derive(Default)]
struct DrainWrite {
    /// The command whose reply acknowledges the write. `None` if the instance makes the change by itself.
    command: Option<CommandId>,
    is_drained: bool,
    /// Whether the command may succeed without changing the drain state.
    is_optional: bool,
    began: Time,
    /// When the write was acknowledged or first read. Until then it may take effect at any time, or never.
    done_at: Option<Time>,
}

/// The writes to each node's drain state, by node name.
#[derive(Default)]
pub(super) struct DrainHistory(BTreeMap<String, Vec<DrainWrite>>);

impl DrainHistory {
    pub fn write(&mut self, now: Time, command: Option<CommandId>, node: String, is_drained: bool) {
        self.add(now, command, node, is_drained);
    }

    /// Like [`Self::write`], for a write that may leave the drain state as it is.
    pub fn may_write(
        &mut self,
        now: Time,
        command: Option<CommandId>,
        node: String,
        is_drained: bool,
    ) {
        self.add(now, command, node, is_drained).is_optional = true;
    }

    fn add(
        &mut self,
        now: Time,
        command: Option<CommandId>,
        node: String,
        is_drained: bool,
    ) -> &mut DrainWrite {
        let undrained = DrainWrite {
            done_at: Some(Time::ZERO),
            ..DrainWrite::default()
        };
        let writes = self.0.entry(node).or_insert_with(|| vec![undrained]);
        writes.push_mut(DrainWrite {
            command,
            is_drained,
            began: now + Time::from_nanos(1),
            ..DrainWrite::default()
        })
    }

    /// Marks the node's reboots that began no later than `during.start` as finished at `during.end`.
    pub fn end_reboots(&mut self, during: Range<Time>, node: &str) {
        for write in self.0.get_mut(node).into_iter().flatten() {
            if write.is_optional && write.command.is_none() && write.began <= during.start {
                write.done_at.get_or_insert(during.end);
            }
        }
    }

    /// Whether the node may have been drained during `span`.
    pub fn may_have_drained(&self, node: &str, span: &Range<Time>) -> bool {
        let mut writes = self.0.get(node).into_iter().flatten();
        writes.any(|write| {
            write.is_drained && write.done_at.is_none_or(|done_at| done_at >= span.start)
        })
    }

    pub fn acknowledge(&mut self, now: Time, command: CommandId) {
        let writes = self.0.values_mut().flatten();
        for write in writes.filter(|write| write.command == Some(command)) {
            write.done_at.get_or_insert(now);
        }
    }

    pub fn refuse(&mut self, command: CommandId) {
        self.0
            .values_mut()
            .for_each(|writes| writes.retain(|write| write.command != Some(command)));
    }

    /// Checks a node listing that was made in the time `during`, and that shows `is_drained` for the node. At
    /// least one write must have set that value, and not have been replaced before the listing began.
    pub fn read(&mut self, during: Range<Time>, node: &str, is_drained: bool) -> SimResult {
        let began = during.start;
        let stale = || format!("a read begun at {began:?} found {node} drained: {is_drained}");
        let Some(writes) = self.0.get_mut(node) else {
            return Invariant::NothingLost.require(!is_drained, stale);
        };
        let required = writes.iter().filter(|write| !write.is_optional);
        let completed = required.filter(|write| write.done_at.is_some_and(|done| done <= began));
        let horizon = completed.map(|write| write.began).max().unwrap_or_default();
        let is_source = |write: &&mut DrainWrite| {
            write.is_drained == is_drained && write.done_at.is_none_or(|done| done >= horizon)
        };
        let mut sources = writes.iter_mut().filter(is_source);
        let source = sources
            .next()
            .ok_or_else(|| Invariant::NothingLost.violation(stale()))?;
        // If only one write explains the value, that write has now taken effect. A reboot is the exception:
        // it both drains and undrains, and may do so again after this read.
        if sources.next().is_none() && (source.command.is_some() || !source.is_optional) {
            source.is_optional = false;
            source.done_at.get_or_insert(during.end);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secs;

    #[test]
    fn a_drain_is_stale_once_its_end_has_been_acknowledged_or_read() {
        let mut drain_history = DrainHistory::default();
        drain_history.write(secs(1), Some(CommandId(0)), "n0".into(), true);
        drain_history.acknowledge(secs(2), CommandId(0));
        assert!(drain_history.read(secs(3)..secs(4), "n0", false).is_err());
        drain_history.write(secs(4), Some(CommandId(1)), "n0".into(), false);
        let mut read = |at, value| {
            drain_history
                .read(secs(at)..secs(at + 1), "n0", value)
                .is_ok()
        };
        assert!(read(5, true));
        assert!(read(6, false));
        assert!(!read(8, true));
    }

    #[test]
    fn node_down_may_drain_a_node_but_not_after_its_answer() {
        let mut drain_history = DrainHistory::default();
        drain_history.may_write(secs(1), Some(CommandId(0)), "n0".into(), true);
        drain_history.acknowledge(secs(2), CommandId(0));
        assert!(drain_history.read(secs(3)..secs(4), "n0", false).is_ok());
        drain_history.write(secs(5), Some(CommandId(1)), "n0".into(), false);
        drain_history.acknowledge(secs(6), CommandId(1));
        assert!(drain_history.read(secs(7)..secs(8), "n0", true).is_err());
    }
}
