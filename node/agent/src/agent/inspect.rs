//! A read-only view into the agent, for the simulator's checker.

use banyan_overlay::Overlay;
use banyan_protocol::Direct;
use banyan_raft::Replica;
use banyan_state::State;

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

impl Agent {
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
