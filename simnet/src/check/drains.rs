//! Drains: a listing may give only what no acknowledged change had replaced.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Invariant, Verdict};
use crate::Time;
use crate::client::Id;

struct Write {
    /// The command whose answer acknowledges it.
    by: Option<Id>,
    is_drained: bool,
    /// Whether it may leave the node as it is, although it succeeds.
    is_optional: bool,
    began: Time,
    /// When it was acknowledged or first read. Until then it may take effect at any time, or never.
    done: Option<Time>,
}

/// By the node's name.
#[derive(Default)]
pub(super) struct Drains(BTreeMap<String, Vec<Write>>);

impl Drains {
    pub fn write(&mut self, now: Time, by: Option<Id>, node: String, is_drained: bool) {
        self.add(now, by, node, is_drained, false);
    }

    pub fn may_write(&mut self, now: Time, by: Option<Id>, node: String, is_drained: bool) {
        self.add(now, by, node, is_drained, true);
    }

    fn add(
        &mut self,
        now: Time,
        by: Option<Id>,
        node: String,
        is_drained: bool,
        is_optional: bool,
    ) {
        let initial = || {
            vec![Write {
                by: None,
                is_drained: false,
                is_optional: false,
                began: Time::ZERO,
                done: Some(Time::ZERO),
            }]
        };
        let began = now + Time::from_nanos(1);
        self.0.entry(node).or_insert_with(initial).push(Write {
            by,
            is_drained,
            is_optional,
            began,
            done: None,
        });
    }

    /// The node's reboots that began before `during` were over by its end.
    pub fn end_reboots(&mut self, during: Range<Time>, node: &str) {
        for write in self.0.get_mut(node).into_iter().flatten() {
            if write.is_optional && write.by.is_none() && write.began <= during.start {
                write.done.get_or_insert(during.end);
            }
        }
    }

    pub fn acknowledge(&mut self, now: Time, by: Id) {
        for write in self
            .0
            .values_mut()
            .flatten()
            .filter(|write| write.by == Some(by))
        {
            write.done.get_or_insert(now);
        }
    }

    pub fn refuse(&mut self, by: Id) {
        self.0
            .values_mut()
            .for_each(|writes| writes.retain(|write| write.by != Some(by)));
    }

    pub fn read(&mut self, during: Range<Time>, node: &str, is_drained: bool) -> Verdict {
        let stale = || {
            format!(
                "a read begun at {:?} found {node} drained: {is_drained}",
                during.start
            )
        };
        let Some(writes) = self.0.get_mut(node) else {
            return Invariant::NothingLost.require(!is_drained, stale);
        };
        let settled = writes.iter().filter(|write| {
            !write.is_optional && write.done.is_some_and(|done| done <= during.start)
        });
        let horizon = settled.map(|write| write.began).max().unwrap_or_default();
        let is_source = |write: &&mut Write| {
            write.is_drained == is_drained && write.done.is_none_or(|done| done >= horizon)
        };
        let mut sources = writes.iter_mut().filter(is_source);
        let source = sources
            .next()
            .ok_or_else(|| Invariant::NothingLost.broken(stale()))?;
        // A reboot writes both, and may do so again after this read.
        if sources.next().is_none() && (source.by.is_some() || !source.is_optional) {
            source.is_optional = false;
            source.done.get_or_insert(during.end);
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
        let mut drains = Drains::default();
        drains.write(secs(1), Some(Id(0)), "n0".into(), true);
        drains.acknowledge(secs(2), Id(0));
        assert!(drains.read(secs(3)..secs(4), "n0", false).is_err());
        drains.write(secs(4), Some(Id(1)), "n0".into(), false);
        let mut read = |at, value| drains.read(secs(at)..secs(at + 1), "n0", value).is_ok();
        assert!(read(5, true));
        assert!(read(6, false));
        assert!(!read(8, true));
    }

    #[test]
    fn node_down_may_drain_a_node_but_not_after_its_answer() {
        let mut drains = Drains::default();
        drains.may_write(secs(1), Some(Id(0)), "n0".into(), true);
        drains.acknowledge(secs(2), Id(0));
        assert!(drains.read(secs(3)..secs(4), "n0", false).is_ok());
        drains.write(secs(5), Some(Id(1)), "n0".into(), false);
        drains.acknowledge(secs(6), Id(1));
        assert!(drains.read(secs(7)..secs(8), "n0", true).is_err());
    }
}
