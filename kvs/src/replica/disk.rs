//! The queue before the disk, and the messages that wait for it.

use std::collections::VecDeque;
use std::mem;

use crate::entry::Entry;
use crate::stored::HardState;
use crate::write::{Action, Ticket, Update};
use crate::{MemberId, Message, Stored, Write, Written};

/// Past this many messages waiting for the disk, the oldest is dropped.
const MAX_HELD_MESSAGES: usize = 256;

/// Past this many bytes of entries waiting for the disk, no more are taken.
const MAX_QUEUED_BYTES: u64 = 32 << 20;

/// Keeps one write outstanding and gathers the next. Writes are numbered from 1.
pub(super) struct Disk {
    /// That of the latest write given out.
    ticket: Ticket,
    outstanding: Option<Outstanding>,
    queued: Option<Update>,
    queued_bytes: u64,
    /// The write that creates the log, or 0.
    creating_write: u64,
    /// The write that holds the current term and vote.
    term_write: u64,
    /// The write that holds the end of the log.
    log_write: u64,
    /// The commit index in the latest write given out.
    commit: u64,
    /// That in the latest write done.
    durable_commit: u64,
    /// Each with the write that it waits for.
    held: VecDeque<(u64, Message)>,
}

struct Outstanding {
    /// The latest of raft's `Ready`s that this write covers.
    ready: u64,
    age_ticks: u32,
}

impl Disk {
    pub fn new(member: MemberId, run: u64, commit: u64) -> Self {
        Self {
            ticket: Ticket {
                member,
                run,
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
            held: VecDeque::new(),
        }
    }

    pub fn create(&mut self, stored: Stored) -> Write {
        let write = self.give_out(Action::Create(stored), 0);
        self.creating_write = self.ticket.number;
        self.term_write = self.ticket.number;
        write
    }

    /// The next write. Asking for it is enough to make it happen.
    pub fn queued(&mut self) -> &mut Update {
        self.queued.get_or_insert_default()
    }

    /// The next write, to which acknowledgements must now defer.
    pub fn queue_log(&mut self) -> &mut Update {
        self.log_write = self.ticket.number + 1;
        self.queued()
    }

    pub fn queue_entries(&mut self, index: u64, entries: &[Entry]) {
        self.queued_bytes += entries.iter().map(Entry::weight_bytes).sum::<u64>();
        self.queue_log().append(index, entries);
    }

    pub fn queue_term(&mut self) {
        self.term_write = self.ticket.number + 1;
        self.queued();
    }

    /// The write that [`Self::poll_write`] would give now.
    pub fn due(&mut self) -> Option<&mut Update> {
        self.queued.as_mut().filter(|_| self.outstanding.is_none())
    }

    pub fn poll_write(&mut self, hard: HardState, ready: u64) -> Option<Write> {
        if self.outstanding.is_some() {
            return None;
        }
        let update = self.queued.take()?;
        self.queued_bytes = 0;
        self.commit = hard.commit;
        Some(self.give_out(Action::Update(hard, update), ready))
    }

    /// The latest `Ready` that is now on disk, unless `written` answers some other write.
    pub fn handle_written(&mut self, written: &Written) -> Option<u64> {
        if written.ticket != Some(self.ticket) {
            return None;
        }
        self.durable_commit = self.commit;
        self.outstanding.take().map(|write| write.ready)
    }

    /// Gives `message` back if it may be sent now, and otherwise keeps it for [`Self::release`].
    pub fn admit(&mut self, message: Message) -> Option<Message> {
        let needed = if message.vouches_for_log() {
            self.term_write.max(self.log_write)
        } else {
            self.term_write
        };
        if needed <= self.done() {
            return Some(message);
        }
        if self.held.len() == MAX_HELD_MESSAGES {
            self.held.pop_front();
        }
        self.held.push_back((needed, message));
        None
    }

    pub fn release(&mut self) -> impl Iterator<Item = Message> + use<> {
        let done = self.done();
        let (free, held): (VecDeque<_>, _) = mem::take(&mut self.held)
            .into_iter()
            .partition(|(needed, _)| *needed <= done);
        self.held = held;
        free.into_iter().map(|(_, message)| message)
    }

    pub fn tick(&mut self) {
        if let Some(write) = &mut self.outstanding {
            write.age_ticks = write.age_ticks.saturating_add(1);
        }
    }

    /// For how long the outstanding write has been so. Ticks do not count a pause of the whole
    /// process against the disk.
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
        self.done() >= self.creating_write
    }

    pub fn commit(&self) -> u64 {
        self.commit
    }

    pub fn durable_commit(&self) -> u64 {
        self.durable_commit
    }

    fn done(&self) -> u64 {
        self.ticket.number - u64::from(self.outstanding.is_some())
    }

    fn give_out(&mut self, action: Action, ready: u64) -> Write {
        self.ticket.number += 1;
        self.outstanding = Some(Outstanding {
            ready,
            age_ticks: 0,
        });
        Write {
            ticket: Some(self.ticket),
            action,
        }
    }
}
