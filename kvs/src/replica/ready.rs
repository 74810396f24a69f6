//! Turns what `raft` has ready into outputs, in the order that the crate's documentation states.

use std::mem;
use std::time::Instant;

use bytes::Bytes;
use raft::eraftpb::MessageType;

use super::{Output, Replica};
use crate::entry::Entry;
use crate::message::{context_of_read, read_of_context};
use crate::stored::HardState;
use crate::{MemberChange, MemberId, Membership, Message, Written};

impl Replica {
    /// The next thing to do. Call it until it gives `None`, after any number of inputs: all that
    /// they caused shares one write.
    pub fn poll_output(&mut self, _now: Instant) -> Option<Output> {
        loop {
            if let Some(output) = self.outputs.pop_front().or_else(|| self.poll_state()) {
                return Some(output);
            }
            self.start_deferred_work();
            if !self.node.has_ready() {
                break;
            }
            self.take_ready();
        }
        if let Some(mark) = self.poll_want_image() {
            return Some(Output::WantImage(mark));
        }
        if let Some(update) = self.disk.due()
            && mem::take(&mut self.witness.is_unwritten)
        {
            update.held = Some(self.witness.held.clone());
        }
        let write = self.disk.poll_write(self.hard_state(), self.last_ready);
        write.map(Output::Write)
    }

    /// Takes the answer to an [`Output::Write`]. One meant for another replica is ignored.
    pub fn handle_written(&mut self, _now: Instant, written: Written) {
        let Some(ready) = self.disk.handle_written(&written) else {
            return;
        };
        self.node.on_persist_ready(ready);
        self.report_applied();
        self.outputs.extend(self.disk.release().map(Output::Send));
        if let Some((checkpoint, state)) = written.checkpoint {
            self.handle_checkpoint_written(checkpoint, state);
        }
    }

    /// Starts what was put off so that many calls could share it.
    fn start_deferred_work(&mut self) {
        let voters = &self.membership.voters;
        if voters.len() == 1 && voters.contains(&self.id()) && self.leader().is_none() {
            // Entries that are yet to be applied may add voters.
            if self.applied == self.node.raft.raft_log.committed {
                self.campaign();
            }
        }
        if mem::take(&mut self.has_unsent) && self.is_leader() {
            self.node.raft.bcast_append();
        }
        // `raft` drops a read that comes before the leader has committed in its own term.
        if self.is_leader()
            && self.node.raft.commit_to_current_term()
            && let Some(round) = self.reads.start_round()
        {
            self.node.read_index(context_of_read(round));
        }
    }

    pub(super) fn take_ready(&mut self) {
        self.note_progress();
        let mut ready = self.node.ready();
        self.last_ready = ready.number();
        let hard = self.hard_state();
        if mem::replace(&mut self.ballot, (hard.term, hard.vote)) != (hard.term, hard.vote) {
            self.disk.queue_term();
        }
        if let Some(first) = ready.entries().first() {
            let entries: Vec<_> = ready.entries().iter().map(Entry::from_raft).collect();
            self.node.mut_store().append(first.index, &entries);
            self.disk.queue_entries(first.index, &entries);
        }
        for entry in ready.committed_entries() {
            let committed = (entry.index, Entry::from_raft(entry));
            self.committed.push_back(committed);
        }
        for read in ready.read_states() {
            if let Some(round) = read_of_context(&read.request_ctx) {
                self.reads.confirm(round, read.index);
            }
        }
        let messages = [ready.take_messages(), ready.take_persisted_messages()];
        self.node.advance_append_async(ready);
        if self.disk.is_idle() {
            self.node.on_persist_ready(self.last_ready);
        }
        for message in messages.iter().flatten() {
            if message.msg_type == MessageType::MsgSnapshot {
                self.offer_snapshot(MemberId(message.to), message.term);
            } else if let Some(message) = Message::from_raft(message) {
                self.send(message);
            }
        }
    }

    pub(super) fn send(&mut self, mut message: Message) {
        self.testify_in(&mut message);
        let admitted = self.disk.admit(message);
        self.outputs.extend(admitted.map(Output::Send));
    }

    /// The next output that concerns the owner's state. `applied` and `membership` move only
    /// here, so they always describe what the owner has been given.
    fn poll_state(&mut self) -> Option<Output> {
        if let Some((checkpoint, state)) = self.restore.take() {
            let index = checkpoint.index;
            (self.applied, self.applied_term) = (index, checkpoint.term);
            self.membership = checkpoint.membership;
            self.snapshots.applied_bytes = 0;
            self.report_applied();
            return Some(Output::Restore { index, state });
        }
        if self.is_paused {
            return None;
        }
        while let Some((index, entry)) = self.next_to_apply() {
            let command = self.apply(index, entry);
            if !command.is_empty() {
                return Some(Output::Apply { index, command });
            }
        }
        self.reads.poll(self.applied).map(Output::Readable)
    }

    /// A change of members waits until the disk knows it as committed. The owner may dismiss the
    /// member that it removes, and a restart that forgot the change would wait for that one's vote.
    fn next_to_apply(&mut self) -> Option<(u64, Entry)> {
        let (index, entry) = self.committed.front()?;
        if entry.change.is_some() && self.disk.durable_commit() < *index {
            if self.disk.commit() < *index {
                self.disk.queued();
            }
            return None;
        }
        self.committed.pop_front()
    }

    fn apply(&mut self, index: u64, entry: Entry) -> Bytes {
        (self.applied, self.applied_term) = (index, entry.term);
        self.snapshots.applied_bytes += entry.weight_bytes();
        if let Some(change) = entry.change {
            self.apply_change(change);
        }
        self.report_applied();
        entry.command
    }

    fn apply_change(&mut self, change: MemberChange) {
        if !self.membership.allows(change) {
            return;
        }
        match self.node.apply_conf_change(&change.to_raft()) {
            Ok(state) => self.membership = Membership::from_raft(&state),
            Err(error) => tracing::warn!(?change, %error, "skipped a change of members"),
        }

        // A member can win an election while its own removal is still uncommitted.
        if change == MemberChange::Remove(self.id()) {
            self.step_down();
        }
    }

    /// `raft` refuses to hear of a snapshot being applied before it is on disk.
    fn report_applied(&mut self) {
        if self.applied <= self.node.raft.raft_log.persisted {
            self.node.advance_apply_to(self.applied);
        }
    }

    fn hard_state(&self) -> HardState {
        let raft = &self.node.raft;
        HardState {
            term: raft.term,
            vote: (raft.vote != raft::INVALID_ID).then_some(MemberId(raft.vote)),
            commit: raft.raft_log.committed,
        }
    }
}
