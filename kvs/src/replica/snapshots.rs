//! Checkpoints, and moving one to a member whose entries are gone.
//!
//! The leader offers a snapshot, and the member fetches it a chunk at a time, asking again for one
//! that does not come. If the member stops asking, the leader offers afresh, and a member that
//! still has part of that snapshot carries on where it was.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use raft::eraftpb::{self, MessageType};
use raft::{ProgressState, SnapshotStatus};

use super::Replica;
use super::log::snapshot_of;
use crate::message::Body;
use crate::stored::Checkpoint;
use crate::{Image, MemberId, Message};

/// A checkpoint is due after this many bytes of entries, or the size of the last if that is more.
const COMPACTION_BYTES: u64 = 8 << 20;
const CHUNK_BYTES: usize = 256 << 10;
/// A larger offer is ignored.
const MAX_SNAPSHOT_BYTES: u64 = 16 << 30;
/// A member asks again for a chunk after this long.
const REFETCH_TICKS: u32 = 3;
/// The leader offers afresh after this long without a fetch.
const REOFFER_TICKS: u32 = 10;
/// Either side frees the bytes of a transfer after this long without use.
const RELEASE_TICKS: u32 = 30;

pub(super) struct Snapshots {
    stage: Stage,
    pub compaction_bytes: u64,
    /// The weight of the entries applied since the last checkpoint.
    pub applied_bytes: u64,
    checkpoint_index: u64,
    checkpoint_bytes: u64,
    next_serial: u64,
    /// What the next member in need is offered.
    latest: Option<Outgoing>,
    outgoing: BTreeMap<MemberId, Outgoing>,
    incoming: Option<Incoming>,
}

/// How far the next checkpoint has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Asked,
    Writing,
}

#[derive(Clone)]
struct Outgoing {
    serial: u64,
    checkpoint: Checkpoint,
    state: Bytes,
    idle_ticks: u32,
}

struct Incoming {
    source: Source,
    checkpoint: Checkpoint,
    size_bytes: u64,
    state: Vec<u8>,
    idle_ticks: u32,
}

/// Names one encoding of a snapshot: two at the same index need not have the same bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Source {
    pub leader: MemberId,
    pub term: u64,
    pub serial: u64,
}

impl Snapshots {
    pub fn new(checkpoint_index: u64, checkpoint_bytes: u64) -> Self {
        Self {
            stage: Stage::Idle,
            compaction_bytes: COMPACTION_BYTES,
            applied_bytes: 0,
            checkpoint_index,
            checkpoint_bytes,
            next_serial: 0,
            latest: None,
            outgoing: BTreeMap::new(),
            incoming: None,
        }
    }

    pub fn holds_bytes(&self) -> bool {
        self.latest.is_some() || !self.outgoing.is_empty() || self.incoming.is_some()
    }
}

impl Replica {
    /// Answers [`Output::WantImage`](super::Output::WantImage) with the state after every output
    /// polled so far.
    pub fn checkpoint(&mut self, image: Arc<dyn Image>) {
        // There is no term if a leader's snapshot has overtaken the image.
        let term = self.node.store().term_at(self.applied);
        let Some(term) = term.filter(|_| self.applied > 0) else {
            self.snapshots.stage = Stage::Idle;
            return;
        };
        let checkpoint = Checkpoint {
            index: self.applied,
            term,
            membership: self.membership.clone(),
        };
        self.disk.queued().checkpoint = Some((checkpoint, image));
        self.snapshots.stage = Stage::Writing;
        self.snapshots.applied_bytes = 0;
    }

    pub(super) fn poll_want_image(&mut self) -> bool {
        let is_needed = self.is_leader() && self.node.store().is_snapshot_wanted();
        let snapshots = &mut self.snapshots;
        let limit_bytes = snapshots.compaction_bytes.max(snapshots.checkpoint_bytes);
        let wants =
            snapshots.stage == Stage::Idle && (is_needed || snapshots.applied_bytes > limit_bytes);
        if wants {
            snapshots.stage = Stage::Asked;
        }
        wants
    }

    pub(super) fn handle_checkpoint_written(&mut self, checkpoint: Checkpoint, state: Bytes) {
        // Entries since the checkpoint before stay in memory for members that lack them, so that
        // one which is a little behind needs no snapshot.
        let progress = self.node.raft.prs().iter();
        let all_have = progress.map(|(_, member)| member.matched).min();
        let unneeded = self.snapshots.checkpoint_index.max(all_have.unwrap_or(0));
        let log = self.node.mut_store();
        log.forget_through(unneeded.min(checkpoint.index));

        let snapshots = &mut self.snapshots;
        snapshots.checkpoint_index = checkpoint.index;
        snapshots.checkpoint_bytes = state.len() as u64;
        if snapshots.stage == Stage::Writing {
            snapshots.stage = Stage::Idle;
        }
        if log.is_snapshot_wanted() {
            log.serve(Some(checkpoint.clone()));
            snapshots.next_serial += 1;
            snapshots.latest = Some(Outgoing {
                serial: snapshots.next_serial,
                checkpoint,
                state,
                idle_ticks: 0,
            });
            self.has_unsent = true;
        }
    }

    pub(super) fn offer_snapshot(&mut self, to: MemberId, term: u64) {
        let Some(latest) = &mut self.snapshots.latest else {
            self.node.report_snapshot(to.0, SnapshotStatus::Failure);
            return;
        };
        latest.idle_ticks = 0;
        let offer = Body::Offer {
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
        if !is_current || serial != outgoing.serial || offset >= outgoing.state.len() as u64 {
            return;
        }
        outgoing.idle_ticks = 0;
        let start = offset as usize;
        let end = outgoing.state.len().min(start + CHUNK_BYTES);
        let chunk = Body::Chunk {
            serial,
            offset,
            data: outgoing.state.slice(start..end),
        };
        self.send_body(from, term, chunk);
    }

    pub(super) fn handle_offer(&mut self, source: Source, checkpoint: Checkpoint, size_bytes: u64) {
        if source.term < self.term() || size_bytes > MAX_SNAPSHOT_BYTES {
            return;
        }
        if !self.lacks(&checkpoint) {
            return self.install(source, checkpoint, Bytes::new());
        }
        let incoming = &mut self.snapshots.incoming;
        if incoming.as_ref().is_none_or(|had| had.source != source) {
            *incoming = Some(Incoming {
                source,
                checkpoint,
                size_bytes,
                state: Vec::new(),
                idle_ticks: 0,
            });
        }
        self.fetch_or_install();
    }

    pub(super) fn handle_chunk(&mut self, source: Source, offset: u64, data: &[u8]) {
        let Some(incoming) = &mut self.snapshots.incoming else {
            return;
        };
        let had_bytes = incoming.state.len() as u64;
        let fits = (1..=incoming.size_bytes - had_bytes).contains(&(data.len() as u64));
        if incoming.source == source && offset == had_bytes && fits {
            incoming.state.extend_from_slice(data);
            incoming.idle_ticks = 0;
            self.fetch_or_install();
        }
    }

    pub(super) fn tick_snapshots(&mut self) {
        self.tick_outgoing();
        if let Some(incoming) = &mut self.snapshots.incoming {
            incoming.idle_ticks += 1;
            if incoming.idle_ticks > RELEASE_TICKS {
                self.snapshots.incoming = None;
            } else if incoming.idle_ticks.is_multiple_of(REFETCH_TICKS) {
                self.fetch_or_install();
            }
        }
    }

    fn tick_outgoing(&mut self) {
        let Snapshots {
            latest, outgoing, ..
        } = &mut self.snapshots;
        outgoing.retain(|member, transfer| {
            transfer.idle_ticks += 1;
            let progress = self.node.raft.prs().get(member.0);
            let is_needed = progress.is_some_and(|of| of.state == ProgressState::Snapshot);
            let is_stuck = transfer.idle_ticks > REOFFER_TICKS;
            if is_needed && is_stuck {
                self.node.report_snapshot(member.0, SnapshotStatus::Failure);
            }
            is_needed && !is_stuck
        });
        if let Some(unused) = latest.as_mut().filter(|_| outgoing.is_empty()) {
            unused.idle_ticks += 1;
            if unused.idle_ticks > RELEASE_TICKS {
                *latest = None;
                self.node.mut_store().serve(None);
            }
        }
    }

    fn fetch_or_install(&mut self) {
        let Some(incoming) = self.snapshots.incoming.take() else {
            return;
        };
        let (source, offset) = (incoming.source, incoming.state.len() as u64);
        if offset == incoming.size_bytes {
            return self.install(source, incoming.checkpoint, incoming.state.into());
        }
        self.snapshots.incoming = Some(incoming);
        let serial = source.serial;
        self.send_body(source.leader, source.term, Body::Fetch { serial, offset });
    }

    fn lacks(&self, checkpoint: &Checkpoint) -> bool {
        let log = &self.node.raft.raft_log;
        checkpoint.index > log.committed && !log.match_term(checkpoint.index, checkpoint.term)
    }

    /// Shows `raft` the snapshot. It tells the leader how far the log now goes, whether or not it
    /// had a use for it.
    fn install(&mut self, source: Source, checkpoint: Checkpoint, state: Bytes) {
        let mut message = eraftpb::Message {
            msg_type: MessageType::MsgSnapshot,
            from: source.leader.0,
            to: self.id().0,
            term: source.term,
            ..eraftpb::Message::default()
        };
        if checkpoint.index > self.node.raft.raft_log.committed {
            message.set_snapshot(snapshot_of(&checkpoint));
        }
        self.step(message);
        if self.node.snap().is_some() {
            self.node.mut_store().restart_at(&checkpoint);
            let write = self.disk.queue_log();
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
        });
    }
}
