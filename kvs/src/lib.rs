//! The replicated log: Raft as a state machine without I/O, and the file that keeps it.
//!
//! A [`Replica`] takes messages, timeouts and finished writes, and gives [`Output`]s. Commands and
//! the state that they build are opaque bytes here. A [`LogFile`] carries out its [`Write`]s, and
//! [`BlobFiles`] keeps the blobs that the state names.
//!
//! # The order of persisting, sending and applying
//!
//! 1. Writes reach the disk one at a time and in order, each synced and atomic. Whatever arises
//!    while one is outstanding shares the next.
//! 2. No message leaves before the term and vote under which it was made are on disk.
//! 3. A message that vouches for the log (a vote, a request for one, an acknowledgement of
//!    entries) also waits until that log is on disk. Others do not: a leader sends entries while
//!    it writes them, and counts itself towards the majority only once they are written.
//! 4. An entry is applied once it is committed and on this member's disk. A change of members
//!    takes effect when it is applied, which also waits until the disk knows it as committed.
//! 5. Entries leave the disk only in the write that stores a checkpoint which covers them. The
//!    owner gives a checkpoint, or accepts a leader's, only once all that it names is durable.
//!
//! The commit index rides along with other writes, or follows a little later, so a restarted
//! member may at first apply less than it had.

mod blobs;
mod entry;
mod file;
mod member;
mod message;
mod replica;
mod reserve;
mod stored;
#[cfg(test)]
mod tests;
mod write;

pub use blobs::{BlobFiles, is_panic_contained};
pub use entry::MAX_COMMAND_BYTES;
pub use file::{Error, LogFile};
pub use member::{MemberChange, MemberId, Membership};
pub use message::{Message, Position};
pub use replica::{Mark, Output, Replica, Testimony};
pub use reserve::{Reserve, is_out_of_room};
pub use stored::Stored;
pub use write::{Write, Written};
