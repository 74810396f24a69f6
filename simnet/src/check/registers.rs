//! Stored values and drains: a read may give only what no acknowledged write had replaced.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::{Invariant, Verdict};
use crate::Time;
use crate::client::Id;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Stored(String),
    /// Has a value while the named node is drained.
    Drain(String),
}

struct Write {
    /// The command whose answer acknowledges it.
    by: Option<Id>,
    value: Option<Bytes>,
    began: Time,
    /// When it was acknowledged or first read. Until then it may take effect at any time, or never.
    done: Option<Time>,
}

#[derive(Default)]
pub(super) struct Registers(BTreeMap<Key, Vec<Write>>);

impl Registers {
    pub fn stored_keys(&self) -> Vec<String> {
        self.0
            .keys()
            .filter_map(|key| {
                if let Key::Stored(key) = key {
                    Some(key.clone())
                } else {
                    None
                }
            })
            .collect()
    }

    pub fn write(&mut self, now: Time, by: Option<Id>, key: Key, value: Option<Bytes>) {
        let initial = || {
            vec![Write {
                by: None,
                value: None,
                began: Time::ZERO,
                done: Some(Time::ZERO),
            }]
        };
        let began = now + Time::from_nanos(1);
        self.0.entry(key).or_insert_with(initial).push(Write {
            by,
            value,
            began,
            done: None,
        });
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

    pub fn read(&mut self, during: Range<Time>, key: &Key, value: &Option<Bytes>) -> Verdict {
        let stale = || {
            format!(
                "a read begun at {:?} found {key:?} to be {value:?}",
                during.start
            )
        };
        let Some(writes) = self.0.get_mut(key) else {
            return Invariant::NothingLost.require(value.is_none(), stale);
        };
        let settled = writes
            .iter()
            .filter(|write| write.done.is_some_and(|done| done <= during.start));
        let horizon = settled.map(|write| write.began).max().unwrap_or_default();
        let is_source = |write: &&mut Write| {
            write.value == *value && write.done.is_none_or(|done| done >= horizon)
        };
        let mut sources = writes.iter_mut().filter(is_source);
        let source = sources
            .next()
            .ok_or_else(|| Invariant::NothingLost.broken(stale()))?;
        if sources.next().is_none() {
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
    fn a_value_is_stale_once_a_later_one_has_been_acknowledged_or_read() {
        let key = Key::Stored("k".to_owned());
        let (old, new) = (Some(Bytes::from("old")), Some(Bytes::from("new")));
        let mut registers = Registers::default();
        registers.write(secs(1), Some(Id(0)), key.clone(), old.clone());
        registers.acknowledge(secs(2), Id(0));
        registers.write(secs(3), Some(Id(1)), key.clone(), new.clone());
        let mut read = |at, value| registers.read(secs(at)..secs(at + 1), &key, value).is_ok();
        assert!(!read(4, &None));
        assert!(read(4, &old));
        assert!(read(6, &new));
        assert!(!read(8, &old));
    }
}
