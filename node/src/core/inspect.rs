//! A view into the core, for the simulator's checks.

use banyan_kvs::Replica;
use banyan_overlay::Overlay;

use super::{Core, Memory};
use crate::protocol::Direct;
use crate::state::State;

/// What one agent holds.
pub struct Inspection<'a> {
    /// Its rank, edges, roster and suspicions.
    pub overlay: &'a Overlay<Direct>,
    /// Its instance and generation.
    pub memory: &'a Memory,
    /// The term in which it leads.
    pub leads_in: Option<u64>,
    /// Its copy of the log.
    pub replica: Option<&'a Replica>,
    /// The state that it has computed from that copy.
    pub state: Option<&'a State>,
}

impl Core {
    /// See [`Inspection`].
    pub fn inspect(&self) -> Inspection<'_> {
        let log = self.log.as_ref();
        Inspection {
            overlay: &self.overlay,
            memory: &self.memory,
            leads_in: log
                .and_then(|log| log.root.as_ref())
                .map(|root| root.term()),
            replica: log.map(|log| &log.replica),
            state: log.map(|log| &log.state),
        }
    }
}
