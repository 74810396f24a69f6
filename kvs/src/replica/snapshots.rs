//! Checkpoints, and moving one to a member whose entries are gone.
//!
//! The leader offers a snapshot, and the member fetches it a chunk at a time, asking again for one
//! that does not come. If the member stops asking, the leader offers afresh, and a member that
//! still has part of that snapshot carries on where it was. While its owner gets the blobs that
//! the snapshot names, the member keeps asking for the empty chunk at its end.

use std::collections::BTreeMap;

use bytes::Bytes;
use raft::eraftpb::{self, MessageType};
use raft::{ProgressState, SnapshotStatus};

use super::log::snapshot_of;
use super::{Output, Replica};
use crate::message::Body;
use crate::stored::Checkpoint;
use crate::{MemberId, Message};

/// A checkpoint is due after this many bytes of entries, or the size of the last if that is more.
const COMPACTION_BYTES: u64 = 16 << 20;
/// Once this much has been applied since the image for a checkpoint that is still not written,
/// bulk should wait…
const CROWDED_BYTES: u64 = 12 << 20;
/// …and after this much no entry is taken. That bounds what waits for the owner's disk.
const OVERRUN_BYTES: u64 = 48 << 20;
const CHUNK_BYTES: usize = 256 << 10;
/// A larger offer is ignored.
const MAX_SNAPSHOT_BYTES: u64 = 16 << 30;
/// A member asks again for a chunk after this long.
const REFETCH_TICKS: u32 = 3;
/// The leader offers afresh after this long without a fetch.
const REOFFER_TICKS: u32 = 10;
/// Either side frees the bytes of a transfer after this long without use.
const RELEASE_TICKS: u32 = 30;

/// The place in the log that an image stands for.
#[derive(Debug)]
pub struct Mark(Checkpoint);

pub(super) struct Snapshots {
    stage: Stage,
    is_requested: bool,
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
    is_fetched: bool,
    idle_ticks: u32,
}

struct Incoming {
    source: Source,
    checkpoint: Checkpoint,
    size_bytes: u64,
    state: Vec<u8>,
    /// All of `state`, once the owner has been offered it.
    whole: Option<Bytes>,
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
            is_requested: false,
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

    pub fn is_overrun(&self) -> bool {
        self.stage != Stage::Idle && self.applied_bytes > OVERRUN_BYTES
    }

    pub fn holds_bytes(&self) -> bool {
        self.latest.is_some() || !self.outgoing.is_empty() || self.incoming.is_some()
    }
}

impl Replica {
    /// Answers [`Output::WantImage`], however much later.
    pub fn checkpoint(&mut self, Mark(checkpoint): Mark, state: Bytes) {
        // There is no term if a leader's snapshot has overtaken the image.
        if self.node.store().term_at(checkpoint.index).is_none() {
            self.snapshots.stage = Stage::Idle;
            return;
        }
        self.disk.queued().checkpoint = Some((checkpoint, state));
        self.snapshots.stage = Stage::Writing;
    }

    /// Makes a checkpoint due, however few entries there are.
    pub fn request_checkpoint(&mut self) {
        self.snapshots.is_requested = true;
    }

    /// Whether checkpoints are falling behind, so that large commands should wait.
    pub fn is_crowded(&self) -> bool {
        self.snapshots.stage != Stage::Idle && self.snapshots.applied_bytes > CROWDED_BYTES
    }

    /// The index of the [`Output::Offered`] that awaits an answer.
    pub fn offer(&self) -> Option<u64> {
        let incoming = self.snapshots.incoming.as_ref()?;
        incoming.whole.as_ref().map(|_| incoming.checkpoint.index)
    }

    /// Takes the state of [`Self::offer`] in place of the log, unless that has caught up meanwhile.
    pub fn accept_offer(&mut self) {
        if let Some(incoming) = self.snapshots.incoming.take()
            && let Some(state) = incoming.whole
        {
            self.install(incoming.source, incoming.checkpoint, state);
        }
    }

    /// Lets [`Self::offer`] lapse. The leader then offers a later state.
    pub fn decline_offer(&mut self) {
        self.snapshots.incoming = None;
    }

    pub(super) fn poll_want_image(&mut self) -> Option<Mark> {
        let is_needed = self.is_leader() && self.node.store().is_snapshot_wanted();
        let snapshots = &mut self.snapshots;
        let limit_bytes = snapshots.compaction_bytes.max(snapshots.checkpoint_bytes);
        let is_due = is_needed || snapshots.is_requested || snapshots.applied_bytes > limit_bytes;
        if !is_due || snapshots.stage != Stage::Idle || self.is_paused || self.applied == 0 {
            return None;
        }
        (snapshots.stage, snapshots.is_requested) = (Stage::Asked, false);
        snapshots.applied_bytes = 0;
        Some(Mark(Checkpoint {
            index: self.applied,
            term: self.applied_term,
            membership: self.membership.clone(),
        }))
    }

    pub(super) fn handle_checkpoint_written(&mut self, checkpoint: Checkpoint, state: Bytes) {
        // Entries since the checkpoint before stay in memory for members that lack them, so that
        // one which is a little behind needs no snapshot.
        let progress = self.node.raft.prs().iter();
        let all_have = progress.map(|(_, member)| member.matched).min();
        let unneeded = self.snapshots.checkpoint_index.max(all_have.unwrap_or(0));
        let log = self.node.mut_store();
        log.forget_through(unneeded.min(checkpoint.index));

        self.outputs
            .push_back(Output::Checkpointed(checkpoint.index));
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
                is_fetched: false,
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
        if !is_current || serial != outgoing.serial || offset > outgoing.state.len() as u64 {
            return;
        }
        outgoing.idle_ticks = 0;
        let start = offset as usize;
        let end = outgoing.state.len().min(start + CHUNK_BYTES);
        outgoing.is_fetched |= end == outgoing.state.len();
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
                whole: None,
                idle_ticks: 0,
            });
        }
        self.fetch_or_offer();
    }

    pub(super) fn handle_chunk(&mut self, source: Source, offset: u64, data: &[u8]) {
        let Some(incoming) = &mut self.snapshots.incoming else {
            return;
        };
        if incoming.whole.is_some() {
            if incoming.source == source {
                incoming.idle_ticks = 0;
            }
            return;
        }
        let had_bytes = incoming.state.len() as u64;
        let fits = (1..=incoming.size_bytes - had_bytes).contains(&(data.len() as u64));
        if incoming.source == source && offset == had_bytes && fits {
            incoming.state.extend_from_slice(data);
            incoming.idle_ticks = 0;
            self.fetch_or_offer();
        }
    }

    pub(super) fn tick_snapshots(&mut self) {
        self.tick_outgoing();
        if let Some(incoming) = &mut self.snapshots.incoming {
            incoming.idle_ticks += 1;
            if incoming.idle_ticks > RELEASE_TICKS {
                self.snapshots.incoming = None;
            } else if incoming.idle_ticks.is_multiple_of(REFETCH_TICKS) {
                self.fetch_or_offer();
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
                // The member had all of it and gave up, as blobs that it names have been collected.
                if transfer.is_fetched
                    && latest.take_if(|it| it.serial == transfer.serial).is_some()
                {
                    self.node.mut_store().serve(None);
                }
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

    fn fetch_or_offer(&mut self) {
        let Some(incoming) = &mut self.snapshots.incoming else {
            return;
        };
        if incoming.whole.is_none() && incoming.state.len() as u64 == incoming.size_bytes {
            let state = Bytes::from(std::mem::take(&mut incoming.state));
            incoming.whole = Some(state.clone());
            let index = incoming.checkpoint.index;
            return self.outputs.push_back(Output::Offered { index, state });
        }
        let offset = incoming
            .whole
            .as_ref()
            .map_or(incoming.state.len(), Bytes::len) as u64;
        let Source {
            leader,
            term,
            serial,
        } = incoming.source;
        self.send_body(leader, term, Body::Fetch { serial, offset });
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
            held: Default::default(),
        });
    }
}
