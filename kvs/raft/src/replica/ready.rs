//! Turns each `Ready` of the `raft` crate into outputs, in the order that this crate's documentation states.

use std::mem;

use bytes::Bytes;
use raft::eraftpb::MessageType;

use super::{Output, Replica};
use crate::entry::Entry;
use crate::message::{decode_read_context, encode_read_context};
use crate::stored::HardState;
use crate::{MemberChange, MemberId, Membership, Message, Written};

impl Replica {
    /// The next thing for the owner to do. Call this until it returns `None`. Any number of inputs may come
    /// first, and all the changes that they cause then share one write.
    pub fn poll_output(&mut self) -> Option<Output> {
        loop {
            if let Some(output) = self.outputs.pop_front().or_else(|| self.poll_state()) {
                return Some(output);
            }
            self.start_deferred_work();
            if !self.raw_node.has_ready() {
                break;
            }
            self.take_ready();
        }
        if let Some(request) = self.poll_checkpoint_request() {
            return Some(Output::WantCheckpoint(request));
        }
        if let Some(update) = self.write_queue.due_update()
            && mem::take(&mut self.ack_tracker.is_unwritten)
        {
            update.acked = Some(self.ack_tracker.acked.clone());
        }
        let hard_state = self.hard_state();
        let write = self.write_queue.poll_write(hard_state, self.last_ready);
        write.map(Output::Write)
    }

    /// Handles the confirmation of an [`Output::Write`]. A confirmation that is meant for another replica is
    /// ignored.
    pub fn handle_written(&mut self, written: Written) {
        let Some(ready) = self.write_queue.handle_written(&written) else {
            return;
        };
        self.raw_node.on_persist_ready(ready);
        self.report_applied();
        self.outputs
            .extend(self.write_queue.take_sendable().map(Output::Send));
        if let Some((checkpoint, state)) = written.checkpoint {
            self.handle_checkpoint_written(checkpoint, state);
        }
    }

    /// Starts the work that was put off so that many inputs could share it: a sole voter's election, the
    /// sending of new entries, and a round of reads.
    fn start_deferred_work(&mut self) {
        let voters = &self.membership.voters;
        if voters.len() == 1 && voters.contains(&self.id()) && self.leader().is_none() {
            // Entries that are yet to be applied may add voters.
            if self.applied == self.raw_node.raft.raft_log.committed {
                self.campaign();
            }
        }
        if mem::take(&mut self.has_unsent) && self.is_leader() {
            self.raw_node.raft.bcast_append();
        }
        // `raft` drops a read that comes before the leader has committed an entry of its own term.
        if self.is_leader()
            && self.raw_node.raft.commit_to_current_term()
            && let Some(round) = self.reads.start_round()
        {
            self.raw_node.read_index(encode_read_context(round));
        }
    }

    /// Takes one `Ready` from `raft`, and queues its entries, committed entries, reads and messages.
    pub(super) fn take_ready(&mut self) {
        self.record_acks();
        let mut ready = self.raw_node.ready();
        self.last_ready = ready.number();
        let HardState { term, vote, .. } = self.hard_state();
        if mem::replace(&mut self.term_and_vote, (term, vote)) != (term, vote) {
            self.write_queue.queue_term();
        }
        if let Some(first) = ready.entries().first() {
            let entries: Vec<_> = ready.entries().iter().map(Entry::from_raft).collect();
            self.raw_node.mut_store().append(first.index, &entries);
            self.write_queue.queue_entries(first.index, &entries);
        }
        for entry in ready.committed_entries() {
            let committed = (entry.index, Entry::from_raft(entry));
            self.committed.push_back(committed);
        }
        for read in ready.read_states() {
            if let Some(round) = decode_read_context(&read.request_ctx) {
                self.reads.confirm(round, read.index);
            }
        }
        let messages = [ready.take_messages(), ready.take_persisted_messages()];
        self.raw_node.advance_append_async(ready);
        if self.write_queue.is_idle() {
            self.raw_node.on_persist_ready(self.last_ready);
        }
        for message in messages.iter().flatten() {
            if message.msg_type == MessageType::MsgSnapshot {
                self.offer_snapshot(MemberId(message.to), message.term);
            } else if let Some(message) = Message::from_raft(message) {
                self.send(message);
            }
        }
    }

    /// Sends `message` now, or once the write that it depends on is done.
    pub(super) fn send(&mut self, mut message: Message) {
        self.attach_acked(&mut message);
        let sendable = self.write_queue.pass_or_defer(message);
        self.outputs.extend(sendable.map(Output::Send));
    }

    /// The next output that changes or reads the owner's state. `applied` and `membership` change only here,
    /// so they always match the outputs that the owner has been given.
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
        self.reads.poll(self.applied).map(Output::ReadReady)
    }

    /// A membership change is not applied until the commit index on disk covers it. Once a removal is
    /// applied, the owner may shut down the removed member. If this member then restarted and forgot the
    /// removal, it would wait for a vote from the removed member.
    fn next_to_apply(&mut self) -> Option<(u64, Entry)> {
        let (index, entry) = self.committed.front()?;
        if entry.change.is_some() && self.write_queue.durable_commit() < *index {
            if self.write_queue.commit() < *index {
                self.write_queue.queued();
            }
            return None;
        }
        self.committed.pop_front()
    }

    fn apply(&mut self, index: u64, entry: Entry) -> Bytes {
        (self.applied, self.applied_term) = (index, entry.term);
        self.snapshots.applied_bytes += entry.size_bytes();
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
        match self.raw_node.apply_conf_change(&change.to_raft()) {
            Ok(state) => self.membership = Membership::from_raft(&state),
            Err(error) => tracing::warn!(?change, %error, "skipped a change of members"),
        }

        // A member can win an election while its own removal is still uncommitted.
        if change == MemberChange::Remove(self.id()) {
            self.step_down();
        }
    }

    /// Tells `raft` the applied index. While that index comes from a snapshot that is not yet on disk, the
    /// report is put off, as `raft` would reject it.
    fn report_applied(&mut self) {
        if self.applied <= self.raw_node.raft.raft_log.persisted {
            self.raw_node.advance_apply_to(self.applied);
        }
    }

    fn hard_state(&self) -> HardState {
        let raft = &self.raw_node.raft;
        HardState {
            term: raft.term,
            vote: (raft.vote != raft::INVALID_ID).then_some(MemberId(raft.vote)),
            commit: raft.raft_log.committed,
        }
    }
}
