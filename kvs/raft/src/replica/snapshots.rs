//! Decides when a checkpoint is due, and sends one as a snapshot to a member that needs compacted entries.
//!
//! The leader offers a snapshot, and the member fetches it a chunk at a time, asking again for any chunk that
//! does not arrive. If the member stops asking, the leader repeats the offer, and a member that still has
//! part of that snapshot continues where it was. While the member's owner (the code that drives it) fetches
//! the blobs that the snapshot names, the member keeps the transfer alive by asking for the empty chunk at
//! the snapshot's end.

use std::collections::BTreeMap;

use bytes::Bytes;
use raft::eraftpb::{self, MessageType};
use raft::{ProgressState, SnapshotStatus};

use super::log::snapshot_of;
use super::{Output, Replica};
use crate::message::Body;
use crate::stored::Checkpoint;
use crate::{MemberId, Message};

/// A checkpoint is due after max(this, size of the last checkpoint) bytes of entries.
const COMPACTION_BYTES: u64 = 16 << 20;
/// While a checkpoint is requested but not yet written, large commands should wait once this many bytes of
/// entries have been applied since the request.
const BACKPRESSURE_BYTES: u64 = 12 << 20;
/// Like [`BACKPRESSURE_BYTES`], but past this limit no entry at all is accepted. That bounds the data that
/// waits for the owner's disk.
const OVERRUN_BYTES: u64 = 48 << 20;
const CHUNK_BYTES: usize = 256 << 10;
/// A member ignores the offer of a snapshot that is larger than this.
const MAX_SNAPSHOT_BYTES: u64 = 16 << 30;
/// A member asks again for a chunk after this many Raft ticks.
const REFETCH_TICKS: u32 = 3;
/// The leader repeats its offer after this many Raft ticks without a request for a chunk.
const REOFFER_TICKS: u32 = 10;
/// The leader and the member each free their copy of a snapshot after this many Raft ticks without use.
const TRANSFER_IDLE_TICKS: u32 = 30;

/// The point in the log at which the owner is asked to save its state. Pass it to [`Replica::checkpoint`].
#[derive(Debug)]
pub struct CheckpointRequest(Checkpoint);

/// The progress of this replica's checkpoints, and of the snapshots that it sends or receives.
#[derive(Default)]
pub(super) struct Snapshots {
    stage: CheckpointStage,
    /// Whether the owner has called [`Replica::request_checkpoint`].
    is_requested: bool,
    pub compaction_bytes: u64,
    /// The size of the entries applied since the last checkpoint was requested.
    pub applied_bytes: u64,
    /// The index of the last checkpoint that was written. `checkpoint_bytes` is the size of its state.
    checkpoint_index: u64,
    checkpoint_bytes: u64,
    next_serial: u64,
    /// The snapshot to offer to the next member that needs one.
    latest: Option<OutgoingSnapshot>,
    outgoing: BTreeMap<MemberId, OutgoingSnapshot>,
    incoming: Option<IncomingSnapshot>,
}

/// How far the next checkpoint has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum CheckpointStage {
    #[default]
    Idle,
    /// The owner has been asked to encode its state.
    Requested,
    /// The encoded state is queued for the disk, or being written.
    Writing,
}

#[derive(Clone)]
struct OutgoingSnapshot {
    serial: u64,
    checkpoint: Checkpoint,
    state: Bytes,
    /// Whether the member has asked for the last chunk.
    is_fetched: bool,
    idle_ticks: u32,
}

struct IncomingSnapshot {
    id: SnapshotId,
    checkpoint: Checkpoint,
    size_bytes: u64,
    /// The bytes received so far.
    state: Vec<u8>,
    /// The whole state, moved out of `state` when the owner was told of the snapshot.
    complete_state: Option<Bytes>,
    idle_ticks: u32,
}

/// Identifies one encoding of a snapshot: two snapshots at the same index need not have the same bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SnapshotId {
    pub leader: MemberId,
    pub term: u64,
    pub serial: u64,
}

impl Snapshots {
    pub fn new(checkpoint_index: u64, checkpoint_bytes: u64) -> Self {
        Self {
            compaction_bytes: COMPACTION_BYTES,
            checkpoint_index,
            checkpoint_bytes,
            ..Self::default()
        }
    }

    pub fn is_overrun(&self) -> bool {
        self.lags_by(OVERRUN_BYTES)
    }

    /// Whether a checkpoint is under way, and more than `bytes` have been applied since it was requested.
    fn lags_by(&self, bytes: u64) -> bool {
        self.stage != CheckpointStage::Idle && self.applied_bytes > bytes
    }

    pub fn has_transfers(&self) -> bool {
        self.latest.is_some() || !self.outgoing.is_empty() || self.incoming.is_some()
    }
}

impl Replica {
    /// Answers [`Output::WantCheckpoint`] with the encoded state. The answer may come any time later.
    pub fn checkpoint(&mut self, CheckpointRequest(checkpoint): CheckpointRequest, state: Bytes) {
        // The log has no term at that index if a later snapshot from the leader was installed meanwhile.
        if self.raw_node.store().term_at(checkpoint.index).is_none() {
            self.snapshots.stage = CheckpointStage::Idle;
            return;
        }
        self.write_queue.queued().checkpoint = Some((checkpoint, state));
        self.snapshots.stage = CheckpointStage::Writing;
    }

    /// Makes a checkpoint due, however few entries there are.
    pub fn request_checkpoint(&mut self) {
        self.snapshots.is_requested = true;
    }

    /// Whether checkpoints are falling behind, so that large commands should wait.
    pub fn is_checkpoint_lagging(&self) -> bool {
        self.snapshots.lags_by(BACKPRESSURE_BYTES)
    }

    /// The index of the snapshot from [`Output::SnapshotReceived`], while it awaits the owner's answer.
    pub fn offered_snapshot(&self) -> Option<u64> {
        let incoming = self.snapshots.incoming.as_ref()?;
        let is_complete = incoming.complete_state.is_some();
        is_complete.then_some(incoming.checkpoint.index)
    }

    /// Replaces the log with the [offered snapshot](Self::offered_snapshot), unless the log has caught up
    /// meanwhile.
    pub fn accept_snapshot(&mut self) {
        if let Some(incoming) = self.snapshots.incoming.take()
            && let Some(state) = incoming.complete_state
        {
            self.install_snapshot(incoming.id, incoming.checkpoint, state);
        }
    }

    /// Discards the [offered snapshot](Self::offered_snapshot). The leader then offers a later one.
    pub fn decline_snapshot(&mut self) {
        self.snapshots.incoming = None;
    }

    pub(super) fn poll_checkpoint_request(&mut self) -> Option<CheckpointRequest> {
        let is_needed = self.is_leader() && self.raw_node.store().is_snapshot_wanted();
        let snapshots = &mut self.snapshots;
        let limit_bytes = snapshots.compaction_bytes.max(snapshots.checkpoint_bytes);
        let is_due = is_needed || snapshots.is_requested || snapshots.applied_bytes > limit_bytes;
        if !is_due
            || snapshots.stage != CheckpointStage::Idle
            || self.is_paused
            || self.applied == 0
        {
            return None;
        }
        (snapshots.stage, snapshots.is_requested) = (CheckpointStage::Requested, false);
        snapshots.applied_bytes = 0;
        Some(CheckpointRequest(Checkpoint {
            index: self.applied,
            term: self.applied_term,
            membership: self.membership.clone(),
        }))
    }

    pub(super) fn handle_checkpoint_written(&mut self, checkpoint: Checkpoint, state: Bytes) {
        // Entries after the previous checkpoint stay in memory if some member lacks them, so that a member
        // which is only a little behind needs no snapshot.
        let members = self.raw_node.raft.prs().iter();
        let min_matched = members.map(|(_, progress)| progress.matched).min();
        let snapshots = &mut self.snapshots;
        let last_unneeded = snapshots.checkpoint_index.max(min_matched.unwrap_or(0));
        let log = self.raw_node.mut_store();
        log.compact_through(last_unneeded.min(checkpoint.index));

        self.outputs
            .push_back(Output::Checkpointed(checkpoint.index));
        snapshots.checkpoint_index = checkpoint.index;
        snapshots.checkpoint_bytes = state.len() as u64;
        if snapshots.stage == CheckpointStage::Writing {
            snapshots.stage = CheckpointStage::Idle;
        }
        if log.is_snapshot_wanted() {
            log.set_available_snapshot(Some(checkpoint.clone()));
            snapshots.next_serial += 1;
            snapshots.latest = Some(OutgoingSnapshot {
                serial: snapshots.next_serial,
                checkpoint,
                state,
                is_fetched: false,
                idle_ticks: 0,
            });
            self.has_unsent = true;
        }
    }

    pub(super) fn offer_snapshot(&mut self, to: MemberId, term: u64) {
        let Some(latest) = &mut self.snapshots.latest else {
            self.raw_node.report_snapshot(to.0, SnapshotStatus::Failure);
            return;
        };
        latest.idle_ticks = 0;
        let offer = Body::SnapshotOffer {
            serial: latest.serial,
            checkpoint: latest.checkpoint.clone(),
            size_bytes: latest.state.len() as u64,
        };
        self.snapshots.outgoing.insert(to, latest.clone());
        self.send_body(to, term, offer);
    }

    pub(super) fn handle_fetch(&mut self, from: MemberId, term: u64, serial: u64, offset: u64) {
        let is_current = term == self.term();
        let Some(outgoing) = self.snapshots.outgoing.get_mut(&from) else {
            return;
        };
        if !is_current || serial != outgoing.serial || offset > outgoing.state.len() as u64 {
            return;
        }
        outgoing.idle_ticks = 0;
        let start = offset as usize;
        let end = outgoing.state.len().min(start + CHUNK_BYTES);
        outgoing.is_fetched |= end == outgoing.state.len();
        let chunk = Body::SnapshotChunk {
            serial,
            offset,
            data: outgoing.state.slice(start..end),
        };
        self.send_body(from, term, chunk);
    }

    pub(super) fn handle_snapshot_offer(
        &mut self,
        id: SnapshotId,
        checkpoint: Checkpoint,
        size_bytes: u64,
    ) {
        if id.term < self.term() || size_bytes > MAX_SNAPSHOT_BYTES {
            return;
        }
        if !self.needs_snapshot(&checkpoint) {
            return self.install_snapshot(id, checkpoint, Bytes::new());
        }
        let incoming = &mut self.snapshots.incoming;
        if incoming.as_ref().is_none_or(|current| current.id != id) {
            *incoming = Some(IncomingSnapshot {
                id,
                checkpoint,
                size_bytes,
                state: Vec::new(),
                complete_state: None,
                idle_ticks: 0,
            });
        }
        self.fetch_next_chunk();
    }

    pub(super) fn handle_chunk(&mut self, id: SnapshotId, offset: u64, data: &[u8]) {
        let incoming = self.snapshots.incoming.as_mut();
        let Some(incoming) = incoming.filter(|incoming| incoming.id == id) else {
            return;
        };
        if incoming.complete_state.is_some() {
            incoming.idle_ticks = 0;
            return;
        }
        let received_bytes = incoming.state.len() as u64;
        let fits = (1..=incoming.size_bytes - received_bytes).contains(&(data.len() as u64));
        if offset == received_bytes && fits {
            incoming.state.extend_from_slice(data);
            incoming.idle_ticks = 0;
            self.fetch_next_chunk();
        }
    }

    pub(super) fn tick_snapshots(&mut self) {
        self.tick_outgoing();
        if let Some(incoming) = &mut self.snapshots.incoming {
            incoming.idle_ticks += 1;
            if incoming.idle_ticks > TRANSFER_IDLE_TICKS {
                self.snapshots.incoming = None;
            } else if incoming.idle_ticks.is_multiple_of(REFETCH_TICKS) {
                self.fetch_next_chunk();
            }
        }
    }

    fn tick_outgoing(&mut self) {
        let (latest, outgoing) = (&mut self.snapshots.latest, &mut self.snapshots.outgoing);
        outgoing.retain(|member, transfer| {
            transfer.idle_ticks += 1;
            let progress = self.raw_node.raft.prs().get(member.0);
            let is_needed =
                progress.is_some_and(|progress| progress.state == ProgressState::Snapshot);
            let is_stuck = transfer.idle_ticks > REOFFER_TICKS;
            if is_needed && is_stuck {
                self.raw_node
                    .report_snapshot(member.0, SnapshotStatus::Failure);
                // If the member fetched the whole snapshot and then stopped, it has declined the snapshot,
                // because some blobs that the snapshot names have been collected. Drop the snapshot, so that
                // a later one is made.
                let is_same = |latest: &mut OutgoingSnapshot| latest.serial == transfer.serial;
                if transfer.is_fetched && latest.take_if(is_same).is_some() {
                    self.raw_node.mut_store().set_available_snapshot(None);
                }
            }
            is_needed && !is_stuck
        });
        if let Some(unused) = latest.as_mut().filter(|_| outgoing.is_empty()) {
            unused.idle_ticks += 1;
            if unused.idle_ticks > TRANSFER_IDLE_TICKS {
                *latest = None;
                self.raw_node.mut_store().set_available_snapshot(None);
            }
        }
    }

    /// Asks the leader for the next chunk, or gives the snapshot to the owner if it has just become complete.
    fn fetch_next_chunk(&mut self) {
        let Some(incoming) = &mut self.snapshots.incoming else {
            return;
        };
        let offset = match &incoming.complete_state {
            Some(state) => state.len() as u64,
            None => incoming.state.len() as u64,
        };
        if incoming.complete_state.is_none() && offset == incoming.size_bytes {
            let state = Bytes::from(std::mem::take(&mut incoming.state));
            incoming.complete_state = Some(state.clone());
            let index = incoming.checkpoint.index;
            self.outputs
                .push_back(Output::SnapshotReceived { index, state });
        } else {
            let (id, serial) = (incoming.id, incoming.id.serial);
            self.send_body(id.leader, id.term, Body::SnapshotFetch { serial, offset });
        }
    }

    fn needs_snapshot(&self, checkpoint: &Checkpoint) -> bool {
        let log = &self.raw_node.raft.raft_log;
        checkpoint.index > log.committed && !log.match_term(checkpoint.index, checkpoint.term)
    }

    /// Passes the snapshot to `raft`, and queues it for the disk if `raft` uses it. In either case `raft`
    /// tells the leader how far this member's log now goes.
    fn install_snapshot(&mut self, id: SnapshotId, checkpoint: Checkpoint, state: Bytes) {
        let mut message = eraftpb::Message {
            msg_type: MessageType::MsgSnapshot,
            from: id.leader.0,
            to: self.id().0,
            term: id.term,
            ..eraftpb::Message::default()
        };
        if checkpoint.index > self.raw_node.raft.raft_log.committed {
            message.set_snapshot(snapshot_of(&checkpoint));
        }
        self.step(message);
        if self.raw_node.snap().is_some() {
            self.raw_node.mut_store().reset_to(&checkpoint);
            let write = self.write_queue.queue_log();
            write.install(checkpoint.clone(), state.clone());
            self.committed.clear();
            self.restore = Some((checkpoint, state));
            self.take_ready();
        }
    }

    fn send_body(&mut self, to: MemberId, term: u64, body: Body) {
        self.send(Message {
            from: self.id(),
            to,
            term,
            body,
            acked: Default::default(),
        });
    }
}
