//! The sequential model of the store, against which `porcupine-rs` checks linearizability. The model is one
//! map with a revision.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use banyan_store::{Applied, Condition, Events, Op, Scope, Txn, Value};
use bytes::Bytes;

type Keys = BTreeMap<String, Value>;
/// A key and its new value.
type KeyChange = (String, Option<Value>);

#[derive(Clone, Debug)]
enum Edit {
    Set(String, Option<Value>),
    RemovePrefix(String),
    ReplaceAll(Keys),
}

#[derive(Clone, Debug)]
pub(crate) struct KvsWrite {
    conditions: Vec<(String, Condition)>,
    edits: Vec<Edit>,
}

/// What a read found.
#[derive(Clone, Debug)]
pub(crate) enum Observation {
    Key(String, Option<Value>),
    /// A prefix, and all keys under it with the prefix removed.
    Prefix(String, Keys),
}

#[derive(Clone, Debug)]
pub(super) enum ModelOp {
    /// A write, and its reply if it got one.
    Write(KvsWrite, Option<Applied>),
    /// A read, and its revision if the reply gave one.
    Read(Option<u64>, Observation),
    /// The revision jumps ahead by an unknown amount, as in a forced recovery.
    SkipRevisions,
    /// Comes after every reply. If a write never took effect, `porcupine-rs` orders it after this operation.
    End,
}

/// One reply to a watch.
#[derive(Clone, Debug)]
pub(super) struct WatchReply {
    pub scope: Scope,
    pub after: u64,
    pub page: Events,
}

/// What the whole history says about each revision. If a later reply would contradict an operation, these
/// constraints let the model reject the operation at once. Otherwise `porcupine-rs` would try every subset of
/// the operations in between.
#[derive(Debug)]
pub(super) struct RevisionConstraints {
    watch_replies: Vec<WatchReply>,
    /// The revisions that acknowledged writes have made.
    acknowledged: BTreeSet<u64>,
    /// How many replies gave each revision.
    reply_counts: BTreeMap<u64, usize>,
    last_revision: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct State {
    keys: Arc<Keys>,
    /// `None` from a `SkipRevisions` until the next reply that gives a revision.
    revision: Option<u64>,
    /// How many of the replies that gave the current revision `porcupine-rs` has so far placed in the
    /// sequential order that it is trying. All of them must be placed before the revision changes.
    replies_placed: usize,
    has_ended: bool,
}

/// Compares by content, because the hash that names a user's blob differs from the plain hash of its bytes.
fn have_same_content(one: Option<&Value>, other: Option<&Value>) -> bool {
    (one.zip(other)).map_or(one == other, |(one, other)| one.has_content_of(other))
}

impl ModelOp {
    fn revision(&self) -> Option<u64> {
        match *self {
            Self::Read(revision, _) => revision,
            Self::Write(_, Some(Applied::Committed { revision, .. })) => Some(revision),
            _ => None,
        }
    }
}

impl KvsWrite {
    /// The write that `txn` makes, with `prefix` added to each key.
    pub fn from_txn(txn: &Txn, prefix: &str) -> Self {
        let prefixed = |key: String| prefix.to_owned() + &key;
        let edit = |op: &Op| match op.clone() {
            Op::Put(key, bytes) => Edit::Set(prefixed(key), Some(Value::of(bytes))),
            Op::Remove(key) => Edit::Set(prefixed(key), None),
            Op::RemovePrefix(prefix) => Edit::RemovePrefix(prefixed(prefix)),
            Op::Link { .. } => panic!("an operation makes its own uploads"),
        };
        Self {
            conditions: (txn.conditions.iter().cloned())
                .map(|(key, condition)| (prefixed(key), condition))
                .collect(),
            edits: txn.ops.iter().map(edit).collect(),
        }
    }

    pub fn replace_all(values: &BTreeMap<String, Bytes>) -> Self {
        let keys = (values.iter()).map(|(key, bytes)| (key.clone(), Value::of(bytes.clone())));
        Self {
            conditions: Vec::new(),
            edits: vec![Edit::ReplaceAll(keys.collect())],
        }
    }

    fn first_unmet_condition(&self, keys: &Keys) -> Option<usize> {
        let mut conditions = self.conditions.iter();
        conditions.position(|(key, condition)| match condition {
            Condition::Absent => keys.contains_key(key),
            Condition::Present => !keys.contains_key(key),
            Condition::Is(value) => !have_same_content(keys.get(key), Some(value)),
        })
    }

    fn apply(&self, keys: &mut Keys) -> Vec<KeyChange> {
        let mut changes = Vec::new();
        for edit in &self.edits {
            for (key, value) in edit.changes(keys) {
                match &value {
                    Some(value) => keys.insert(key.clone(), value.clone()),
                    None => keys.remove(&key),
                };
                changes.push((key, value));
            }
        }
        changes
    }
}

impl Edit {
    fn changes(&self, keys: &Keys) -> Vec<KeyChange> {
        match self {
            Self::Set(key, None) if !keys.contains_key(key) => Vec::new(),
            Self::Set(key, value) => vec![(key.clone(), value.clone())],
            Self::RemovePrefix(prefix) => {
                let removed = keys.keys().filter(|key| key.starts_with(prefix));
                removed.map(|key| (key.clone(), None)).collect()
            }
            Self::ReplaceAll(new) => BTreeSet::from_iter(keys.keys().chain(new.keys()))
                .into_iter()
                .filter(|&key| keys.get(key) != new.get(key))
                .map(|key| (key.clone(), new.get(key).cloned()))
                .collect(),
        }
    }
}

impl WatchReply {
    fn is_consistent_with(&self, revision: u64, (key, value): &KeyChange) -> bool {
        let Events { events, through } = &self.page;
        if revision <= self.after || revision > *through {
            return true;
        }
        match events.iter().find(|event| event.revision == revision) {
            Some(event) => {
                self.scope.covers(key)
                    && *event.key == **key
                    && have_same_content(event.value.as_ref(), value.as_ref())
            }
            None => !self.scope.covers(key),
        }
    }
}

impl RevisionConstraints {
    pub fn new<'a>(
        ops: impl Iterator<Item = &'a ModelOp>,
        watch_replies: Vec<WatchReply>,
        last_revision: u64,
    ) -> Self {
        let (mut acknowledged, mut reply_counts) = (BTreeSet::new(), BTreeMap::new());
        for model_op in ops {
            if let ModelOp::Write(_, Some(Applied::Committed { revision, changes })) = *model_op {
                acknowledged.extend(revision.saturating_sub(changes) + 1..=revision);
            }
            if let Some(revision) = model_op.revision() {
                *reply_counts.entry(revision).or_default() += 1;
            }
        }
        Self {
            watch_replies,
            acknowledged,
            reply_counts,
            last_revision,
        }
    }

    fn matches_watches(&self, after: u64, changes: &[KeyChange]) -> bool {
        (after + 1..).zip(changes).all(|(revision, change)| {
            let mut replies = self.watch_replies.iter();
            replies.all(|reply| reply.is_consistent_with(revision, change))
        })
    }

    /// Whether an unanswered write can have made the `count` revisions that follow `after`.
    fn has_free_revisions(&self, after: u64, count: u64) -> bool {
        after < self.last_revision
            && !(after + 1..=after + count).any(|revision| self.acknowledged.contains(&revision))
    }
}

impl State {
    /// The state after `model_op`, or `None` if the operation cannot happen in this state.
    fn step(&self, model_op: &ModelOp, constraints: &RevisionConstraints) -> Option<Self> {
        let mut next = self.clone();
        match model_op {
            _ if self.has_ended => return Some(next),
            ModelOp::End => next.has_ended = true,
            ModelOp::SkipRevisions => next.revision = None,
            ModelOp::Read(_, observation) if self.matches(observation) => {}
            ModelOp::Read(..) => return None,
            ModelOp::Write(write, answer) => {
                next = next.write(write, answer.as_ref(), constraints)?
            }
        }
        if let Some(old_revision) = self.revision
            && next.revision != self.revision
        {
            let expected = constraints.reply_counts.get(&old_revision);
            if std::mem::take(&mut next.replies_placed) != expected.copied().unwrap_or(0) {
                return None;
            }
        }
        if let Some(revision) = model_op.revision() {
            if *next.revision.get_or_insert(revision) != revision {
                return None;
            }
            next.replies_placed += 1;
        }
        Some(next)
    }

    fn matches(&self, observation: &Observation) -> bool {
        match observation {
            Observation::Key(key, value) => have_same_content(self.keys.get(key), value.as_ref()),
            Observation::Prefix(prefix, seen) => {
                let mut own = (self.keys.iter())
                    .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value)));
                own.clone().count() == seen.len()
                    && own.all(|(key, value)| have_same_content(seen.get(key), Some(value)))
            }
        }
    }

    fn write(
        mut self,
        write: &KvsWrite,
        answer: Option<&Applied>,
        constraints: &RevisionConstraints,
    ) -> Option<Self> {
        if let Some(unmet) = write.first_unmet_condition(&self.keys) {
            return (answer == Some(&Applied::Unmet(unmet as u32))).then_some(self);
        }
        let made = write.apply(Arc::make_mut(&mut self.keys));
        let (before, count) = (self.revision, made.len() as u64);
        self.revision = before.map(|before| before + count);
        let fits = match answer {
            Some(&Applied::Committed { changes, .. }) => changes == count,
            Some(_) => false,
            None => {
                count > 0
                    && before.is_none_or(|before| constraints.has_free_revisions(before, count))
            }
        };
        (fits && before.is_none_or(|before| constraints.matches_watches(before, &made)))
            .then_some(self)
    }
}

#[derive(Clone)]
pub(super) struct StoreModel;

impl porcupine_rs::Model for StoreModel {
    type State = State;
    type Op = (ModelOp, Arc<RevisionConstraints>);
    type Metadata = ();

    fn init() -> State {
        State {
            keys: Arc::default(),
            revision: Some(0),
            replies_placed: 0,
            has_ended: false,
        }
    }

    fn step(state: &State, (model_op, constraints): &Self::Op) -> (bool, State) {
        match state.step(model_op, constraints) {
            Some(next) => (true, next),
            None => (false, state.clone()),
        }
    }
}
