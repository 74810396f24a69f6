//! Everything that clients have done to the store and seen of it, in the order in which it happened.

use std::sync::Arc;

use banyan_api::message::{Error, ErrorKind};
use banyan_store::{Applied, Events, Scope};
use porcupine_rs::{Operation, check_operations};

use super::model::{Act, Evidence, Sight, StoreModel, Watched, Write};
use super::{Invariant, Verdict};
use crate::Node;

/// Counts what has been recorded. One thread runs everything, so this is the order of real time.
pub(crate) type Moment = i64;

const NEVER: Moment = Moment::MAX;

/// Names a write that is under way.
pub(crate) struct Ticket(usize);

#[derive(Debug)]
struct Record {
    began: Moment,
    ended: Moment,
    /// `None` for a write that was refused.
    act: Option<Act>,
}

#[derive(Default)]
pub(crate) struct History {
    clock: Moment,
    records: Vec<Record>,
    watched: Vec<Watched>,
    /// When each write was acknowledged, through which agent, and with what revision.
    acknowledged: Vec<(Moment, Node, u64)>,
    revision: u64,
}

impl History {
    pub fn now(&mut self) -> Moment {
        self.clock += 1;
        self.clock
    }

    /// The highest that a client has been told of.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Until it ends, and for ever if that says nothing, the write may take effect or not.
    pub fn begin_write(&mut self, write: Write) -> Ticket {
        let began = self.now();
        self.records.push(Record {
            began,
            ended: NEVER,
            act: Some(Act::Write(write, None)),
        });
        Ticket(self.records.len() - 1)
    }

    pub fn end_write(&mut self, ticket: Ticket, agent: Node, result: &Result<Applied, Error>) {
        let now = self.now();
        let record = &mut self.records[ticket.0];
        match (result, &mut record.act) {
            (Ok(applied), Some(Act::Write(_, outcome))) => {
                (record.ended, *outcome) = (now, Some(applied.clone()))
            }
            (Err(error), act) if matches!(error.kind, ErrorKind::Refused | ErrorKind::Denied) => {
                *act = None
            }
            _ => {}
        }
        if let &Ok(Applied::Committed { revision, .. }) = result {
            self.acknowledged.push((now, agent, revision));
            self.revision = self.revision.max(revision);
        }
    }

    pub fn read(&mut self, began: Moment, revision: Option<u64>, sight: Sight) {
        self.revision = self.revision.max(revision.unwrap_or(0));
        self.record(began, Act::Read(revision, sight));
    }

    /// It may show any moment of the past, but none before a write through the same agent.
    pub fn read_cache(
        &mut self,
        began: Moment,
        agent: Node,
        revision: u64,
        sight: Sight,
    ) -> Verdict {
        let mut writes = self.acknowledged.iter();
        let missed = writes.any(|&(at, by, made)| at < began && by == agent && made > revision);
        Invariant::NothingLost.require(!missed, || {
            format!("n{agent} gave {sight:?} of revision {revision} after its own later write")
        })?;
        self.read(0, Some(revision), sight);
        Ok(())
    }

    pub fn watch(&mut self, scope: &Scope, after: u64, page: &Events) -> Verdict {
        let revisions = page.events.iter().map(|event| event.revision);
        let bounded = [after].into_iter().chain(revisions);
        let is_in_order = bounded.chain([page.through + 1]).is_sorted_by(|a, b| a < b);
        Invariant::WholeWatch.require(is_in_order, || {
            format!("a watch at revision {after} was given {page:?}")
        })?;
        self.revision = self.revision.max(page.through);
        self.watched.push(Watched {
            scope: scope.clone(),
            after,
            page: page.clone(),
        });
        Ok(())
    }

    /// A forced recovery leaves out some revisions.
    pub fn recover(&mut self) {
        let began = self.now();
        self.record(began, Act::Skip);
    }

    pub fn check(&self) -> Verdict {
        if self.is_linearizable(self.watched.clone()) {
            return Ok(());
        }
        (self.records.iter()).for_each(|record| tracing::info!("{record:?}"));
        (self.watched.iter()).for_each(|watched| tracing::info!("{watched:?}"));
        Err(match self.is_linearizable(Vec::new()) {
            true => Invariant::WholeWatch.broken("no order of the writes gives what watches saw"),
            false => Invariant::NothingLost.broken(format!(
                "the {} reads and writes of the store are not linearizable",
                self.records.len()
            )),
        })
    }

    fn record(&mut self, began: Moment, act: Act) {
        let (ended, act) = (self.now(), Some(act));
        self.records.push(Record { began, ended, act });
    }

    fn is_linearizable(&self, watched: Vec<Watched>) -> bool {
        let acts = self.records.iter().flat_map(|record| &record.act);
        let evidence = Arc::new(Evidence::new(acts, watched, self.revision));
        let end = Record {
            began: self.clock + 1,
            ended: self.clock + 2,
            act: Some(Act::End),
        };
        let operations = self.records.iter().chain([&end]).filter_map(|record| {
            Some(Operation::<StoreModel> {
                client_id: None,
                call_time: record.began,
                return_time: record.ended,
                op: (record.act.clone()?, evidence.clone()),
                metadata: None,
            })
        });
        check_operations(&Vec::from_iter(operations))
    }
}

#[cfg(test)]
mod tests {
    use banyan_store::{Event, Op, Txn, Value};

    use super::*;

    fn value(text: &'static str) -> Option<Value> {
        Some(Value::of(text.into()))
    }

    fn sight(text: &'static str) -> Sight {
        Sight::Key("k".into(), value(text))
    }

    fn begin_put(history: &mut History, text: &'static str) -> Ticket {
        history.begin_write(Write::of(
            &Txn {
                conditions: Vec::new(),
                ops: vec![Op::Put("k".into(), text.into())],
            },
            "",
        ))
    }

    /// "old" and then "new" are acknowledged through n0, and "open" is never answered.
    fn written() -> History {
        let mut history = History::default();
        begin_put(&mut history, "open");
        for (revision, text) in [(1, "old"), (2, "new")] {
            let ticket = begin_put(&mut history, text);
            let changes = 1;
            history.end_write(ticket, 0, &Ok(Applied::Committed { revision, changes }));
        }
        history
    }

    fn broken(verdict: Verdict) -> Option<Invariant> {
        verdict.err().map(|violation| violation.invariant)
    }

    #[test]
    fn a_write_without_an_answer_may_take_effect_late_but_not_be_undone() {
        let check = |reads: &[(u64, &'static str)]| {
            let mut history = written();
            for &(revision, text) in reads {
                let began = history.now();
                history.read(began, Some(revision), sight(text));
            }
            broken(history.check())
        };
        assert_eq!(check(&[(2, "new")]), None);
        assert_eq!(check(&[(2, "new"), (3, "open")]), None);
        assert_eq!(check(&[(1, "old")]), Some(Invariant::NothingLost));
        let undone = [(3, "open"), (2, "new")];
        assert_eq!(check(&undone), Some(Invariant::NothingLost));
    }

    #[test]
    fn a_cached_read_may_be_stale_but_not_wrong_nor_miss_its_agents_write() {
        let check = |agent, text| {
            let mut history = written();
            let began = history.now();
            let verdict = history.read_cache(began, agent, 1, sight(text));
            broken(verdict.and_then(|()| history.check()))
        };
        assert_eq!(check(1, "old"), None);
        assert_eq!(check(1, "new"), Some(Invariant::NothingLost));
        assert_eq!(check(0, "old"), Some(Invariant::NothingLost));
    }

    #[test]
    fn a_watch_may_not_miss_repeat_or_invent_a_change() {
        let check = |events: &[(u64, &'static str)]| {
            let events = events.iter().map(|&(revision, text)| Event {
                revision,
                key: "k".into(),
                value: value(text),
            });
            let page = Events {
                events: events.collect(),
                through: 2,
            };
            let mut history = written();
            let verdict = history.watch(&Scope::Key("k".into()), 0, &page);
            broken(verdict.and_then(|()| history.check()))
        };
        assert_eq!(check(&[(1, "old"), (2, "new")]), None);
        for wrong in [
            &[(2, "new")][..],
            &[(1, "old"), (1, "old"), (2, "new")],
            &[(1, "open"), (2, "new")],
        ] {
            assert_eq!(check(wrong), Some(Invariant::WholeWatch), "{wrong:?}");
        }
    }
}
