//! Copies of the log's state are compared while they change, before a snapshot can hide a difference.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use banyan_node::state::State;
use banyan_overlay::{Generation, frame};
use banyan_store::Store;
use bytes::Bytes;

use super::{Invariant, Verdict};
use crate::{Node, Time, secs};

/// Whole states are compared this seldom, as that takes encoding them.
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

impl Sample {
    pub fn new(state: &State) -> Self {
        Self {
            state: state.clone(),
            encoded: OnceCell::new(),
        }
    }

    pub fn equals(&self, state: &State) -> bool {
        let (one, other) = (&self.state.store, &state.store);
        let encoded = self
            .encoded
            .get_or_init(|| encode_without_store(&self.state));
        *encoded == encode_without_store(state)
            && one.revision() == other.revision()
            && one.pins().eq(other.pins())
            && one.keys().under("").eq(other.keys().under(""))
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
        Invariant::SameState.require(known == counts, || differs(first))?;
        match &self.sample {
            Some((_, first, sample)) if position(&sample.state) == at => {
                return Invariant::SameState.require(sample.equals(state), || differs(*first));
            }
            Some((taken, ..)) if now < *taken + SAMPLE_INTERVAL => {}
            _ if first == node => self.sample = Some((now, node, Sample::new(state))),
            _ => {}
        }
        Ok(())
    }
}
