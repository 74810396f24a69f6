//! Records every read, write and watch of the store in order, and checks that the history is linearizable.

use std::sync::Arc;

use banyan_api::message::Error;
use banyan_store::{Applied, Events, Scope};
use porcupine_rs::{Operation, check_operations};

use super::kvs_model::{
    KvsWrite, ModelOp, Observation, RevisionConstraints, StoreModel, WatchReply,
};
use super::{Invariant, SimResult, is_refusal};
use crate::Node;

/// A counter that grows with each recorded step. One thread runs everything, so the counter gives the true
/// order of the steps.
pub(crate) type LogicalTime = i64;

const NEVER: LogicalTime = LogicalTime::MAX;

/// Identifies a write that is in flight.
pub(crate) struct WriteId(usize);

#[derive(Debug)]
struct OpRecord {
    began: LogicalTime,
    ended: LogicalTime,
    /// `None` for a write that was refused.
    op: Option<ModelOp>,
}

#[derive(Default)]
pub(crate) struct KvsHistory {
    clock: LogicalTime,
    records: Vec<OpRecord>,
    watch_replies: Vec<WatchReply>,
    /// When each write was acknowledged, through which agent, and with what revision.
    acknowledged: Vec<(LogicalTime, Node, u64)>,
    revision: u64,
}

impl KvsHistory {
    pub fn next_time(&mut self) -> LogicalTime {
        self.clock += 1;
        self.clock
    }

    /// The highest revision that any client has been told of.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Records the start of a write. The write may take effect at any later time or never, until
    /// [`Self::end_write`] records a definite outcome.
    pub fn begin_write(&mut self, write: KvsWrite) -> WriteId {
        let began = self.next_time();
        self.records.push(OpRecord {
            began,
            ended: NEVER,
            op: Some(ModelOp::Write(write, None)),
        });
        WriteId(self.records.len() - 1)
    }

    pub fn end_write(&mut self, write_id: WriteId, agent: Node, result: &Result<Applied, Error>) {
        let now = self.next_time();
        let record = &mut self.records[write_id.0];
        match (result, &mut record.op) {
            (Ok(applied), Some(ModelOp::Write(_, outcome))) => {
                (record.ended, *outcome) = (now, Some(applied.clone()))
            }
            (Err(error), op) if is_refusal(error) => *op = None,
            _ => {}
        }
        if let &Ok(Applied::Committed { revision, .. }) = result {
            self.acknowledged.push((now, agent, revision));
            self.revision = self.revision.max(revision);
        }
    }

    pub fn record_read(
        &mut self,
        began: LogicalTime,
        revision: Option<u64>,
        observation: Observation,
    ) {
        self.revision = self.revision.max(revision.unwrap_or(0));
        self.record(began, ModelOp::Read(revision, observation));
    }

    /// A cached read may return any past revision. But this check fails if the read misses a write that was
    /// acknowledged through the same agent before the read began.
    pub fn record_cached_read(
        &mut self,
        began: LogicalTime,
        agent: Node,
        revision: u64,
        observation: Observation,
    ) -> SimResult {
        let mut writes = self.acknowledged.iter();
        let missed =
            writes.any(|&(at, via, written)| at < began && via == agent && written > revision);
        Invariant::NothingLost.require(!missed, || {
            format!(
                "n{agent} gave {observation:?} of revision {revision} after its own later write"
            )
        })?;
        self.record_read(0, Some(revision), observation);
        Ok(())
    }

    pub fn record_watch(&mut self, scope: &Scope, after: u64, page: &Events) -> SimResult {
        let revisions = page.events.iter().map(|event| event.revision);
        let bounded = [after].into_iter().chain(revisions);
        let is_in_order = bounded.chain([page.through + 1]).is_sorted_by(|a, b| a < b);
        Invariant::WholeWatch.require(is_in_order, || {
            format!("a watch at revision {after} was given {page:?}")
        })?;
        self.revision = self.revision.max(page.through);
        self.watch_replies.push(WatchReply {
            scope: scope.clone(),
            after,
            page: page.clone(),
        });
        Ok(())
    }

    /// Records a forced recovery, which skips some revisions.
    pub fn record_recovery(&mut self) {
        let began = self.next_time();
        self.record(began, ModelOp::SkipRevisions);
    }

    /// Checks the whole history. If the history is linearizable only when the watches are left out, the
    /// violation is `WholeWatch` and not `NothingLost`.
    pub fn check(&self) -> SimResult {
        if self.is_linearizable(self.watch_replies.clone()) {
            return Ok(());
        }
        for record in &self.records {
            tracing::info!("{record:?}");
        }
        for reply in &self.watch_replies {
            tracing::info!("{reply:?}");
        }
        Invariant::NothingLost.require(self.is_linearizable(Vec::new()), || {
            let count = self.records.len();
            format!("the {count} reads and writes of the store are not linearizable")
        })?;
        Err(Invariant::WholeWatch.violation("no order of the writes gives what watches saw"))
    }

    fn record(&mut self, began: LogicalTime, model_op: ModelOp) {
        let (ended, op) = (self.next_time(), Some(model_op));
        self.records.push(OpRecord { began, ended, op });
    }

    fn is_linearizable(&self, watch_replies: Vec<WatchReply>) -> bool {
        let ops = self.records.iter().flat_map(|record| &record.op);
        let constraints = Arc::new(RevisionConstraints::new(ops, watch_replies, self.revision));
        let end = OpRecord {
            began: self.clock + 1,
            ended: self.clock + 2,
            op: Some(ModelOp::End),
        };
        let operations = self.records.iter().chain([&end]).filter_map(|record| {
            Some(Operation::<StoreModel> {
                client_id: None,
                call_time: record.began,
                return_time: record.ended,
                op: (record.op.clone()?, constraints.clone()),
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

    fn observation(text: &'static str) -> Observation {
        Observation::Key("k".into(), value(text))
    }

    fn begin_put(history: &mut KvsHistory, text: &'static str) -> WriteId {
        history.begin_write(KvsWrite::from_txn(
            &Txn {
                conditions: Vec::new(),
                ops: vec![Op::Put("k".into(), text.into())],
            },
            "",
        ))
    }

    /// "old" and then "new" are acknowledged through n0, and "open" is never answered.
    fn history_with_writes() -> KvsHistory {
        let mut history = KvsHistory::default();
        begin_put(&mut history, "open");
        for (revision, text) in [(1, "old"), (2, "new")] {
            let write_id = begin_put(&mut history, text);
            let changes = 1;
            history.end_write(write_id, 0, &Ok(Applied::Committed { revision, changes }));
        }
        history
    }

    fn violated_invariant(result: SimResult) -> Option<Invariant> {
        result.err().map(|violation| violation.invariant)
    }

    #[test]
    fn a_write_without_an_answer_may_take_effect_late_but_not_be_undone() {
        let check = |reads: &[(u64, &'static str)]| {
            let mut history = history_with_writes();
            for &(revision, text) in reads {
                let began = history.next_time();
                history.record_read(began, Some(revision), observation(text));
            }
            violated_invariant(history.check())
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
            let mut history = history_with_writes();
            let began = history.next_time();
            let result = history.record_cached_read(began, agent, 1, observation(text));
            violated_invariant(result.and_then(|()| history.check()))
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
            let mut history = history_with_writes();
            let result = history.record_watch(&Scope::Key("k".into()), 0, &page);
            violated_invariant(result.and_then(|()| history.check()))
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
