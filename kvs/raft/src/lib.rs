//! The replicated log: Raft as a state machine without I/O.
//!
//! A [`Replica`] takes messages, timeouts and finished writes, and returns [`Output`]s. The code that drives
//! a replica is called its *owner*. Commands, and the state that the owner builds from them, are opaque bytes
//! here. The crate `banyan-disk` carries out the replica's [`Write`]s.
//!
//! # The order of persisting, sending and applying
//!
//! 1. Writes reach the disk one at a time and in order, each synced and atomic. All changes that arise
//!    while a write is outstanding go into the next write.
//! 2. No message leaves before the term and vote under which it was made are on disk.
//! 3. A message that makes a claim about the sender's log (a vote, a request for a vote, an acknowledgement
//!    of entries) also waits until that log is on disk. Other messages do not: a leader sends entries while
//!    it writes them, and counts itself towards the majority only once they are written.
//! 4. An entry is applied once it is committed and on this member's disk. A membership change takes effect
//!    when it is applied, and is not applied until the commit index on disk covers it.
//! 5. Entries leave the disk only in the write that stores a checkpoint which covers them. The owner
//!    supplies a checkpoint, or accepts a leader's snapshot, only once every blob that it names is durable.
//!
//! A new commit index is stored as part of the next write or, if none comes soon, in a write of its own. So a
//! restarted member may at first apply fewer entries than it had applied before.

mod entry;
mod member;
mod message;
mod replica;
mod stored;
#[cfg(test)]
mod tests;
mod write;

pub use entry::MAX_COMMAND_BYTES;
pub use member::{MemberChange, MemberId, Membership};
pub use message::{LogPosition, Message};
pub use replica::{CheckpointRequest, LogSummary, Output, Replica};
pub use stored::StoredLog;
pub use write::{Write, Written};

/// The parts of a [`StoredLog`] and of a [`Write`], for the code that keeps them in a file.
pub mod storage {
    pub use crate::entry::Entry;
    pub use crate::replica::AckedEntries;
    pub use crate::stored::{Checkpoint, HardState};
    pub use crate::write::{LogUpdate, WriteAction, WriteId};
}
