//! The agent's way to its blobs: what every part of it asks of the cache and the archive.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use banyan_overlay::Contact;
use banyan_store::archive::{Chore, Task, Ticket};
use banyan_store::faults::Faults;
use banyan_store::{Blob, Hash, Lookup, Work};
use bytes::Bytes;

#[derive(Default)]
pub struct Blobs {
    pub faults: Faults<Contact>,
    /// What the keeper waits for.
    pub for_keeper: BTreeSet<Hash>,
    tasks: VecDeque<Task>,
    chores: u64,
    /// The bytes of all blobs that the archive has been given.
    pub kept_bytes: u64,
}

impl Blobs {
    pub fn get(&mut self, now: Instant, hash: Hash) -> Lookup<Bytes> {
        self.faults.get(now, hash)
    }

    /// Takes what applying an entry has left to do.
    pub fn handle_work(&mut self, now: Instant, work: Work) {
        if let Work::Put(blob) = &work {
            self.faults.offer(now, blob);
        }
        self.ask(Task::Work(work));
    }

    pub fn keep(&mut self, blob: Blob) {
        self.ask(Task::Work(Work::Put(blob)));
    }

    pub fn begin(&mut self, chore: Chore) -> Ticket {
        self.chores += 1;
        self.ask(Task::Chore(Ticket(self.chores), chore));
        Ticket(self.chores)
    }

    pub fn ask(&mut self, task: Task) {
        if let Task::Work(Work::Put(blob)) = &task {
            self.kept_bytes += blob.bytes().len() as u64;
        }
        self.tasks.push_back(task);
    }

    pub fn poll_task(&mut self) -> Option<Task> {
        self.tasks.pop_front()
    }
}
