//! The store as one map that changes one step at a time, for the checker of linearizability.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use banyan_store::{Applied, Condition, Events, Op, Scope, Txn, Value};
use bytes::Bytes;

type Keys = BTreeMap<String, Value>;
/// A key and its new value.
type Change = (String, Option<Value>);

#[derive(Clone, Debug)]
enum Edit {
    Set(String, Option<Value>),
    RemovePrefix(String),
    ReplaceAll(Keys),
}

#[derive(Clone, Debug)]
pub(crate) struct Write {
    conditions: Vec<(String, Condition)>,
    edits: Vec<Edit>,
}

/// What a read found.
#[derive(Clone, Debug)]
pub(crate) enum Sight {
    Key(String, Option<Value>),
    /// All keys with this prefix, without it.
    Under(String, Keys),
}

#[derive(Clone, Debug)]
pub(super) enum Act {
    /// With its answer, if it had one.
    Write(Write, Option<Applied>),
    /// With the revision, if the answer gave one.
    Read(Option<u64>, Sight),
    /// The revision leaps.
    Skip,
    /// Follows every answer. A write that never took effect is placed after it.
    End,
}

/// One answer to a watch.
#[derive(Clone, Debug)]
pub(super) struct Watched {
    pub scope: Scope,
    pub after: u64,
    pub page: Events,
}

/// What the whole history says about each revision. By it the model refuses a step at once that a
/// later answer would refute, which spares the checker every subset of the steps in between.
#[derive(Debug)]
pub(super) struct Evidence {
    watched: Vec<Watched>,
    /// Those of acknowledged writes.
    claimed: BTreeSet<u64>,
    /// How many answers gave each.
    mentions: BTreeMap<u64, usize>,
    last: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct State {
    keys: Arc<Keys>,
    /// Unknown from a leap until the next answer that gives it.
    revision: Option<u64>,
    /// How many of the answers that gave it have been placed.
    mentions: usize,
    has_ended: bool,
}

/// The name of a user's blob differs from its plain hash.
fn are_alike(one: Option<&Value>, other: Option<&Value>) -> bool {
    (one.zip(other)).map_or(one == other, |(one, other)| one.has_content_of(other))
}

impl Act {
    fn revision(&self) -> Option<u64> {
        match *self {
            Self::Read(revision, _) => revision,
            Self::Write(_, Some(Applied::Committed { revision, .. })) => Some(revision),
            _ => None,
        }
    }
}

impl Write {
    /// With `prefix` before each key.
    pub fn of(txn: &Txn, prefix: &str) -> Self {
        let whole = |key: String| prefix.to_owned() + &key;
        let edit = |op: &Op| match op.clone() {
            Op::Put(key, bytes) => Edit::Set(whole(key), Some(Value::of(bytes))),
            Op::Remove(key) => Edit::Set(whole(key), None),
            Op::RemovePrefix(prefix) => Edit::RemovePrefix(whole(prefix)),
            Op::Link { .. } => panic!("an errand makes its own uploads"),
        };
        Self {
            conditions: (txn.conditions.iter().cloned())
                .map(|(key, condition)| (whole(key), condition))
                .collect(),
            edits: txn.ops.iter().map(edit).collect(),
        }
    }

    pub fn replacing_all_by(values: &BTreeMap<String, Bytes>) -> Self {
        let keys = (values.iter()).map(|(key, bytes)| (key.clone(), Value::of(bytes.clone())));
        Self {
            conditions: Vec::new(),
            edits: vec![Edit::ReplaceAll(keys.collect())],
        }
    }

    fn first_unmet(&self, keys: &Keys) -> Option<usize> {
        self.conditions.iter().position(|(key, it)| match it {
            Condition::Absent => keys.contains_key(key),
            Condition::Present => !keys.contains_key(key),
            Condition::Is(value) => !are_alike(keys.get(key), Some(value)),
        })
    }

    fn carry_out(&self, keys: &mut Keys) -> Vec<Change> {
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
    fn changes(&self, keys: &Keys) -> Vec<Change> {
        match self {
            Self::Set(key, None) if !keys.contains_key(key) => Vec::new(),
            Self::Set(key, value) => vec![(key.clone(), value.clone())],
            Self::RemovePrefix(prefix) => {
                let doomed = keys.keys().filter(|key| key.starts_with(prefix));
                doomed.map(|key| (key.clone(), None)).collect()
            }
            Self::ReplaceAll(new) => BTreeSet::from_iter(keys.keys().chain(new.keys()))
                .into_iter()
                .filter(|&key| keys.get(key) != new.get(key))
                .map(|key| (key.clone(), new.get(key).cloned()))
                .collect(),
        }
    }
}

impl Watched {
    fn agrees(&self, revision: u64, (key, value): &Change) -> bool {
        let Events { events, through } = &self.page;
        if revision <= self.after || revision > *through {
            return true;
        }
        let event = events.iter().find(|event| event.revision == revision);
        match event {
            Some(event) => {
                self.scope.covers(key)
                    && *event.key == **key
                    && are_alike(event.value.as_ref(), value.as_ref())
            }
            None => !self.scope.covers(key),
        }
    }
}

impl Evidence {
    pub fn new<'a>(acts: impl Iterator<Item = &'a Act>, watched: Vec<Watched>, last: u64) -> Self {
        let (mut claimed, mut mentions) = (BTreeSet::new(), BTreeMap::new());
        for act in acts {
            if let Act::Write(_, Some(Applied::Committed { revision, changes })) = *act {
                claimed.extend(revision.saturating_sub(changes) + 1..=revision);
            }
            if let Some(revision) = act.revision() {
                *mentions.entry(revision).or_default() += 1;
            }
        }
        Self {
            watched,
            claimed,
            mentions,
            last,
        }
    }

    fn was_watched(&self, after: u64, changes: &[Change]) -> bool {
        (after + 1..).zip(changes).all(|(revision, change)| {
            (self.watched.iter()).all(|watched| watched.agrees(revision, change))
        })
    }

    /// Whether a write without an answer can have made these changes.
    fn has_room(&self, after: u64, count: u64) -> bool {
        after < self.last && !(after + 1..=after + count).any(|it| self.claimed.contains(&it))
    }
}

impl State {
    fn after(&self, act: &Act, evidence: &Evidence) -> Option<Self> {
        let mut next = self.clone();
        match act {
            _ if self.has_ended => return Some(next),
            Act::End => next.has_ended = true,
            Act::Skip => next.revision = None,
            Act::Read(_, sight) if self.shows(sight) => {}
            Act::Read(..) => return None,
            Act::Write(write, answer) => next = next.write(write, answer.as_ref(), evidence)?,
        }
        if let Some(left) = self.revision.filter(|&it| next.revision != Some(it)) {
            let owed = evidence.mentions.get(&left).copied().unwrap_or(0);
            (std::mem::take(&mut next.mentions) == owed).then_some(())?;
        }
        if let Some(revision) = act.revision() {
            (*next.revision.get_or_insert(revision) == revision).then_some(())?;
            next.mentions += 1;
        }
        Some(next)
    }

    fn shows(&self, sight: &Sight) -> bool {
        match sight {
            Sight::Key(key, value) => are_alike(self.keys.get(key), value.as_ref()),
            Sight::Under(prefix, seen) => {
                let mut own = (self.keys.iter())
                    .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value)));
                own.clone().count() == seen.len()
                    && own.all(|(key, value)| are_alike(seen.get(key), Some(value)))
            }
        }
    }

    fn write(
        mut self,
        write: &Write,
        answer: Option<&Applied>,
        evidence: &Evidence,
    ) -> Option<Self> {
        if let Some(unmet) = write.first_unmet(&self.keys) {
            return (answer == Some(&Applied::Unmet(unmet as u32))).then_some(self);
        }
        let made = write.carry_out(Arc::make_mut(&mut self.keys));
        let (before, count) = (self.revision, made.len() as u64);
        self.revision = before.map(|before| before + count);
        let fits = match answer {
            Some(&Applied::Committed { changes, .. }) => changes == count,
            Some(_) => false,
            None => count > 0 && before.is_none_or(|before| evidence.has_room(before, count)),
        };
        (fits && before.is_none_or(|before| evidence.was_watched(before, &made))).then_some(self)
    }
}

#[derive(Clone)]
pub(super) struct StoreModel;

impl porcupine_rs::Model for StoreModel {
    type State = State;
    type Op = (Act, Arc<Evidence>);
    type Metadata = ();

    fn init() -> State {
        State {
            keys: Arc::default(),
            revision: Some(0),
            mentions: 0,
            has_ended: false,
        }
    }

    fn step(state: &State, (act, evidence): &Self::Op) -> (bool, State) {
        match state.after(act, evidence) {
            Some(next) => (true, next),
            None => (false, state.clone()),
        }
    }
}
