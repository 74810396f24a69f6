//! Copies of the log's state are compared while they change, before a snapshot can hide a difference.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use banyan_node::state::State;
use banyan_overlay::{Generation, frame};
use banyan_store::Store;
use bytes::Bytes;
use ciborium::Value;

use super::{Invariant, Verdict};
use crate::{Node, Time, secs};

/// Whole states are compared seldom, as that takes encoding them. They grow during a run, so the
/// interval is also at least a quarter of the time that has passed.
const SAMPLE_INTERVAL: Duration = secs(1);

pub(super) type Position = (Generation, u64);

/// Counts that cost nothing to read, and that most entries change.
type Counts = [u64; 5];

#[derive(Default)]
pub(super) struct Replicas {
    /// Where each replica was after its last turn.
    positions: BTreeMap<Node, Position>,
    counts: BTreeMap<Position, (Node, Counts)>,
    sample: Option<(Time, Node, Sample)>,
}

/// A state to compare others with.
pub(super) struct Sample {
    state: State,
    encoded: OnceCell<Bytes>,
}

pub(super) fn position(state: &State) -> Position {
    (state.generation, state.index)
}

/// A store encodes the root of its keys only where they happen to have been sealed.
fn encode_without_store(state: &State) -> Bytes {
    let mut state = state.clone();
    state.store = Store::default();
    frame::encode(&state)
}

/// The path to the first difference between two values.
fn difference(one: &Value, other: &Value) -> String {
    let inner = match (one, other) {
        (Value::Map(one), Value::Map(other)) => (one.iter().zip(other))
            .find(|(one, other)| one != other)
            .filter(|(one, other)| one.0 == other.0)
            .map(|(one, other)| format!("{:?} {}", one.0, difference(&one.1, &other.1))),
        (Value::Array(one), Value::Array(other)) => (one.iter().zip(other))
            .find(|(one, other)| one != other)
            .map(|(one, other)| difference(one, other)),
        _ => None,
    };
    inner.unwrap_or_else(|| {
        format!(
            "is {:.200} or {:.200}",
            format!("{one:?}"),
            format!("{other:?}")
        )
    })
}

impl Sample {
    fn describe_difference(&self, state: &State) -> String {
        let decode = |state| frame::decode(&encode_without_store(state)).unwrap_or(Value::Null);
        match (decode(&self.state), decode(state)) {
            (one, other) if one == other => "the store".to_owned(),
            (one, other) => difference(&one, &other),
        }
    }

    pub fn new(state: &State) -> Self {
        Self {
            state: state.clone(),
            encoded: OnceCell::new(),
        }
    }

    pub fn equals(&self, state: &State) -> bool {
        let [one, other] = [&self.state, state].map(|state| state.store.keys().under(""));
        self.equals_but_for_keys(state) && one.eq(other)
    }

    /// A replica that has just decoded a checkpoint has no keys, until it has read their index.
    fn may_equal(&self, state: &State) -> bool {
        let lacks_keys = |state: &State| state.store.keys().under("").next().is_none();
        match lacks_keys(&self.state) || lacks_keys(state) {
            true => self.equals_but_for_keys(state),
            false => self.equals(state),
        }
    }

    fn equals_but_for_keys(&self, state: &State) -> bool {
        let (one, other) = (&self.state.store, &state.store);
        let encoded = self
            .encoded
            .get_or_init(|| encode_without_store(&self.state));
        *encoded == encode_without_store(state)
            && one.revision() == other.revision()
            && one.pins().eq(other.pins())
    }
}

impl Replicas {
    pub fn check(&mut self, now: Time, node: Node, state: &State) -> Verdict {
        let at = position(state);
        if self.positions.insert(node, at) == Some(at) || state.instance.is_none() {
            return Ok(());
        }
        let differs =
            |first: Node| format!("n{first} and n{node} differ after entry {}", state.index);
        let counts = [
            state.feed.cursor(),
            state.store.revision(),
            state.jobs.pending().len() as u64,
            state.jobs.active().len() as u64,
            state.nodes.roster().version(),
        ];
        let &mut (first, known) = self.counts.entry(at).or_insert((node, counts));
        Invariant::SameState.require(known == counts, || {
            format!("{}: {known:?} or {counts:?}", differs(first))
        })?;
        match &self.sample {
            Some((_, first, sample)) if position(&sample.state) == at => {
                return Invariant::SameState.require(sample.may_equal(state), || {
                    format!("{}: {}", differs(*first), sample.describe_difference(state))
                });
            }
            Some((taken, ..)) if now < *taken + SAMPLE_INTERVAL.max(*taken / 4) => {}
            _ if first == node => self.sample = Some((now, node, Sample::new(state))),
            _ => {}
        }
        Ok(())
    }
}
