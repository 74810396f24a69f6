//! A read-only view into the agent, for the simulator's checker.

use banyan_overlay::Overlay;
use banyan_protocol::Direct;
use banyan_raft::Replica;
use banyan_state::{Entry, State, StateEffect};

use super::Agent;
use crate::io::NodeMeta;

/// References to the parts of one agent that the checker examines.
pub struct Inspection<'a> {
    /// The agent's node id, tree edges, member list and suspicions.
    pub overlay: &'a Overlay<Direct>,
    /// The agent's instance and generation.
    pub meta: &'a NodeMeta,
    /// The term in which the agent leads, if it does.
    pub leader_term: Option<u64>,
    /// The agent's replica of the log, if it has one.
    pub replica: Option<&'a Replica>,
    /// The replicated state, as far as that replica has applied the log.
    pub state: Option<&'a State>,
}

/// An entry that an agent has applied, and what came of it.
pub struct AppliedEntry {
    /// The entry.
    pub entry: Entry,
    /// Its effects.
    pub effects: Vec<StateEffect>,
    /// The state after it.
    pub state: State,
}

impl Agent {
    /// From now on, keeps each applied entry for [`Self::take_applied`]. One call of [`Self::poll_output`] may
    /// apply several, so [`Self::inspect`] does not show the state after each.
    pub fn keep_applied(&mut self) {
        self.applied = Some(Vec::new());
    }

    /// Takes the entries that were applied since the last call. Empty without [`Self::keep_applied`].
    pub fn take_applied(&mut self) -> Vec<AppliedEntry> {
        self.applied
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// Exposes the agent's internals, so that invariants can be checked.
    pub fn inspect(&self) -> Inspection<'_> {
        Inspection {
            overlay: &self.overlay,
            meta: &self.meta,
            leader_term: self.raft.as_ref().and_then(|log| log.leader_term()),
            replica: self.replica(),
            state: self.state(),
        }
    }
}
