//! Batches a replica's changes into writes, and holds back each message until the write it needs is done.

use std::collections::VecDeque;
use std::mem;

use crate::entry::Entry;
use crate::stored::HardState;
use crate::write::{LogUpdate, WriteAction, WriteId};
use crate::{MemberId, Message, StoredLog, Write, Written};

/// Past this many messages waiting for the disk, the oldest is dropped.
const MAX_DEFERRED_MESSAGES: usize = 256;

/// Past this many bytes of entries waiting for the disk, no more are accepted from the leader.
const MAX_QUEUED_BYTES: u64 = 32 << 20;

/// Allows one outstanding write at a time, and meanwhile gathers the changes for the next write. Writes are
/// numbered from 1.
pub(super) struct WriteQueue {
    /// The id of the latest write that was given to the owner.
    last_write_id: WriteId,
    outstanding: Option<OutstandingWrite>,
    /// The changes for the next write, or `None` if no write is needed.
    queued: Option<LogUpdate>,
    queued_bytes: u64,
    /// The number of the write that creates the log, or 0 if the log existed already.
    creating_write: u64,
    /// The number of the write that stores the current term and vote.
    term_write: u64,
    /// The number of the write that stores the latest entries or snapshot.
    log_write: u64,
    /// The commit index in the latest write that was given to the owner.
    commit: u64,
    /// The commit index in the latest write that is on disk.
    durable_commit: u64,
    /// Messages that are held back, each with the number of the write that it waits for.
    deferred: VecDeque<(u64, Message)>,
}

/// A write that the owner has been given, and has not yet confirmed.
struct OutstandingWrite {
    /// The number of the latest `Ready` of `raft` that this write covers.
    ready: u64,
    age_ticks: u32,
}

impl WriteQueue {
    pub fn new(member: MemberId, replica_nonce: u64, commit: u64) -> Self {
        Self {
            last_write_id: WriteId {
                member,
                replica_nonce,
                number: 0,
            },
            outstanding: None,
            queued: None,
            queued_bytes: 0,
            creating_write: 0,
            term_write: 0,
            log_write: 0,
            commit,
            durable_commit: commit,
            deferred: VecDeque::new(),
        }
    }

    pub fn create(&mut self, stored: StoredLog) -> Write {
        let write = self.start_write(WriteAction::Create(stored), 0);
        self.creating_write = self.last_write_id.number;
        self.term_write = self.last_write_id.number;
        write
    }

    /// The changes for the next write. Calling this makes that write happen, even if nothing is added.
    pub fn queued(&mut self) -> &mut LogUpdate {
        self.queued.get_or_insert_default()
    }

    /// Like [`Self::queued`], for a change to the log. Votes and acknowledgements now wait for that write.
    pub fn queue_log(&mut self) -> &mut LogUpdate {
        self.log_write = self.last_write_id.number + 1;
        self.queued()
    }

    pub fn queue_entries(&mut self, index: u64, entries: &[Entry]) {
        self.queued_bytes += entries.iter().map(Entry::size_bytes).sum::<u64>();
        self.queue_log().append(index, entries);
    }

    /// Queues a write for a new term or vote. All messages now wait for that write.
    pub fn queue_term(&mut self) {
        self.term_write = self.last_write_id.number + 1;
        self.queued();
    }

    /// The changes in the write that [`Self::poll_write`] would return now.
    pub fn due_update(&mut self) -> Option<&mut LogUpdate> {
        self.queued.as_mut().filter(|_| self.outstanding.is_none())
    }

    pub fn poll_write(&mut self, hard_state: HardState, ready: u64) -> Option<Write> {
        if self.outstanding.is_some() {
            return None;
        }
        let update = self.queued.take()?;
        self.queued_bytes = 0;
        self.commit = hard_state.commit;
        Some(self.start_write(WriteAction::Update(hard_state, update), ready))
    }

    /// Returns the number of the latest `Ready` that is now on disk, or `None` if `written` does not confirm
    /// the outstanding write.
    pub fn handle_written(&mut self, written: &Written) -> Option<u64> {
        if written.id != Some(self.last_write_id) {
            return None;
        }
        self.durable_commit = self.commit;
        self.outstanding.take().map(|write| write.ready)
    }

    /// Returns `message` if it may be sent now, and otherwise keeps it for [`Self::take_sendable`].
    pub fn pass_or_defer(&mut self, message: Message) -> Option<Message> {
        let needed_write = if message.needs_durable_log() {
            self.term_write.max(self.log_write)
        } else {
            self.term_write
        };
        if needed_write <= self.last_completed_write() {
            return Some(message);
        }
        if self.deferred.len() == MAX_DEFERRED_MESSAGES {
            self.deferred.pop_front();
        }
        self.deferred.push_back((needed_write, message));
        None
    }

    pub fn take_sendable(&mut self) -> impl Iterator<Item = Message> + use<> {
        let completed_write = self.last_completed_write();
        let (sendable, still_deferred): (VecDeque<_>, _) = mem::take(&mut self.deferred)
            .into_iter()
            .partition(|(needed_write, _)| *needed_write <= completed_write);
        self.deferred = still_deferred;
        sendable.into_iter().map(|(_, message)| message)
    }

    pub fn raft_tick(&mut self) {
        if let Some(write) = &mut self.outstanding {
            write.age_ticks = write.age_ticks.saturating_add(1);
        }
    }

    /// For how many ticks the current write has been outstanding. Ticks are counted instead of time so that a
    /// pause of the whole process is not blamed on the disk.
    pub fn waited_ticks(&self) -> u32 {
        self.outstanding.as_ref().map_or(0, |write| write.age_ticks)
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding.is_none() && self.queued.is_none()
    }

    pub fn is_backed_up(&self) -> bool {
        self.queued_bytes > MAX_QUEUED_BYTES
    }

    pub fn has_log(&self) -> bool {
        self.last_completed_write() >= self.creating_write
    }

    pub fn commit(&self) -> u64 {
        self.commit
    }

    pub fn durable_commit(&self) -> u64 {
        self.durable_commit
    }

    fn last_completed_write(&self) -> u64 {
        self.last_write_id.number - u64::from(self.outstanding.is_some())
    }

    fn start_write(&mut self, action: WriteAction, ready: u64) -> Write {
        self.last_write_id.number += 1;
        self.outstanding = Some(OutstandingWrite {
            ready,
            age_ticks: 0,
        });
        Write {
            id: Some(self.last_write_id),
            action,
        }
    }
}
