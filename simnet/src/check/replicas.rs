//! Compares the replicas' states during the run, before a snapshot can overwrite a difference.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use banyan_base::cbor;
use banyan_overlay::Generation;
use banyan_state::State;
use banyan_store::Store;
use bytes::Bytes;
use ciborium::Value;

use super::{Invariant, SimResult};
use crate::{Node, Time, secs};

/// The shortest interval between two samples of a whole state. Samples are rare, as comparing states means
/// encoding them. States grow during a run, so the actual interval is
/// `max(SAMPLE_INTERVAL, time of the last sample / 4)`.
const SAMPLE_INTERVAL: Duration = secs(1);

/// The first replica to reach a log position has its state's counters recounted, unless unended jobs + nodes
/// exceeds this number. Only the scenarios that measure speed are that large.
const MAX_SIZE_TO_RECOUNT: usize = 1000;

pub(super) type LogPosition = (Generation, u64);

/// Five counters of a state that are cheap to read, and that most entries change.
type Counts = [u64; 5];

#[derive(Default)]
pub(super) struct ReplicaChecker {
    /// Each replica's log position after its last turn.
    positions: BTreeMap<Node, LogPosition>,
    /// The first replica that reached each position, and its counters there.
    counts: BTreeMap<LogPosition, (Node, Counts)>,
    /// The latest whole state that was saved for comparison, with when and from which replica it was taken.
    sample: Option<(Time, Node, StateSample)>,
}

/// A copy of one replica's state, to compare other replicas with.
pub(super) struct StateSample {
    state: State,
    encoded: OnceCell<Bytes>,
}

pub(super) fn log_position(state: &State) -> LogPosition {
    (state.generation(), state.index())
}

/// Leaves out the store, whose encoding includes the root of the store's index only on replicas that have
/// built the index.
fn encode_without_store(state: &State) -> Bytes {
    let mut state = state.clone();
    state.set_store(Store::default());
    cbor::encode(&state)
}

/// The path to the first difference between two values.
fn first_difference(one: &Value, other: &Value) -> String {
    let inner = match (one, other) {
        (Value::Map(one), Value::Map(other)) => (one.iter().zip(other))
            .find(|(one, other)| one != other)
            .filter(|(one, other)| one.0 == other.0)
            .map(|(one, other)| format!("{:?} {}", one.0, first_difference(&one.1, &other.1))),
        (Value::Array(one), Value::Array(other)) => (one.iter().zip(other))
            .find(|(one, other)| one != other)
            .map(|(one, other)| first_difference(one, other)),
        _ => None,
    };
    inner.unwrap_or_else(|| {
        let (one, other) = (format!("{one:?}"), format!("{other:?}"));
        format!("is {one:.200} or {other:.200}")
    })
}

impl StateSample {
    fn describe_difference(&self, state: &State) -> String {
        let decode = |state| cbor::decode(&encode_without_store(state)).unwrap_or(Value::Null);
        match (decode(&self.state), decode(state)) {
            (one, other) if one == other => "the store".to_owned(),
            (one, other) => first_difference(&one, &other),
        }
    }

    pub fn new(state: &State) -> Self {
        Self {
            state: state.clone(),
            encoded: OnceCell::new(),
        }
    }

    pub fn equals(&self, state: &State) -> bool {
        let [one, other] = [&self.state, state].map(|state| state.store().keys().with_prefix(""));
        self.equals_ignoring_keys(state) && one.eq(other)
    }

    /// Like [`Self::equals`], but ignores the keys if either state has none. A replica that has just decoded
    /// a checkpoint has no keys until it has read the store's index.
    fn may_equal(&self, state: &State) -> bool {
        let lacks_keys = |state: &State| state.store().keys().with_prefix("").next().is_none();
        match lacks_keys(&self.state) || lacks_keys(state) {
            true => self.equals_ignoring_keys(state),
            false => self.equals(state),
        }
    }

    fn equals_ignoring_keys(&self, state: &State) -> bool {
        let (one, other) = (&self.state.store(), &state.store());
        let encode = || encode_without_store(&self.state);
        *self.encoded.get_or_init(encode) == encode_without_store(state)
            && one.revision() == other.revision()
            && one.pins().eq(other.pins())
    }
}

impl ReplicaChecker {
    pub fn check(&mut self, now: Time, node: Node, state: &State) -> SimResult {
        let at = log_position(state);
        if self.positions.insert(node, at) == Some(at) || state.instance().is_none() {
            return Ok(());
        }
        let differs =
            |first: Node| format!("n{first} and n{node} differ after entry {}", state.index());
        let counts = [
            state.job_events().cursor(),
            state.store().revision(),
            state.jobs().pending().len() as u64,
            state.jobs().active().len() as u64,
            state.nodes().member_list().version(),
        ];
        let &mut (first, known) = self.counts.entry(at).or_insert((node, counts));
        Invariant::SameState.require(known == counts, || {
            format!("{}: {known:?} or {counts:?}", differs(first))
        })?;
        let jobs = state.jobs().pending().len() + state.jobs().active().len();
        if first == node && jobs + state.nodes().all().len() <= MAX_SIZE_TO_RECOUNT {
            state.check_invariants().map_err(|why| {
                Invariant::SameState
                    .violation(format!("on n{node} after entry {}: {why}", state.index()))
            })?;
        }
        match &self.sample {
            Some((_, first, sample)) if log_position(&sample.state) == at => {
                return Invariant::SameState.require(sample.may_equal(state), || {
                    format!("{}: {}", differs(*first), sample.describe_difference(state))
                });
            }
            Some((taken, ..)) if now < *taken + SAMPLE_INTERVAL.max(*taken / 4) => {}
            _ if first == node => self.sample = Some((now, node, StateSample::new(state))),
            _ => {}
        }
        Ok(())
    }
}
