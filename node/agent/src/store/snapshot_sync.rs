//! Keeps a replica's blobs in step with its log.
//!
//! A checkpoint is written only once its blobs are durable, and a leader's snapshot is accepted only once its
//! blobs have been fetched and are durable too. Each replica collects garbage by itself, right after a
//! checkpoint. That needs no coordination, as whatever readers and writers still need is pinned in the state.
//!
//! A checkpoint has only the root of the store's index, so a decoded state is not usable until a
//! [`StateLoader`] has read its keys from the blobs. Three sequences run here, and each step waits for the
//! replica or the blob store:
//!
//! ```text
//! Writing a checkpoint
//!   handle_checkpoint_request   the blob store saves the state's blobs
//!   handle_saved                the replica writes the checkpoint
//!   handle_checkpointed         a garbage collection may begin
//!
//! Loading this node's own checkpoint
//!   handle_restore              the replica stops applying entries, and the keys are read
//!   handle_checkpoint_loaded    the state gets its keys, and the replica goes on
//!
//! Taking a leader's snapshot
//!   handle_snapshot_offer       its blobs are fetched and its keys read; the old state stays in use
//!   handle_snapshot_loaded      the replica accepts or declines it
//!   handle_restore              the loaded state replaces the old one
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_api::message::CallId;
use banyan_api::view::MaintenanceReport;
use banyan_base::cbor;
use banyan_overlay::Contact;
use banyan_protocol::MaintenanceRequest;
use banyan_raft::{CheckpointRequest, Replica};
use banyan_state::State;
use banyan_store::blob_store::{BlobTask, BlobTaskId, BlobTaskOutcome, StorageHealth};
use tracing::info;

use super::blobs::{Blobs, TaskResult};
use super::loader::{LoadResult, StateLoader};
use super::maintenance::Maintenance;
use super::repair::Repair;

/// How often a nearly full disk is searched for garbage, if anything has changed.
const LOW_SPACE_GC_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct SnapshotSync {
    /// The checkpoint that is being written.
    saving: Option<PendingCheckpoint>,
    /// This node's own checkpoint. Until it is loaded, no entry is applied.
    own_checkpoint: Option<StateLoader>,
    /// A leader's snapshot and its log index, while its blobs are being fetched.
    offered_snapshot: Option<(u64, StateLoader)>,
    /// That snapshot once it is loaded, until it replaces the state.
    accepted_snapshot: Option<(u64, State)>,
    maintenance: Maintenance,
    /// When a collection was last started because of low space, and the last log index that was applied then.
    last_low_space_gc: Option<(Instant, u64)>,
    events: Vec<SyncEvent>,
}

struct PendingCheckpoint {
    index: u64,
    state: Arc<State>,
    step: CheckpointStep,
}

enum CheckpointStep {
    /// The blob store is saving the blobs. With no task id, the save has failed and the next tick retries it.
    SavingBlobs(CheckpointRequest, Option<BlobTaskId>),
    /// The blobs are durable, and the checkpoint is being written to the log's file.
    Writing { is_gc_due: bool },
}

pub enum SyncEvent {
    MaintenanceDone(Contact, CallId, Box<MaintenanceReport>),
    /// This node's checkpoint cannot be loaded, and there is a leader that can send a snapshot instead.
    CheckpointUnreadable,
}

impl SnapshotSync {
    /// The repairs under way, each of which must hear of every blob that is fetched.
    pub fn repairs(&mut self) -> impl Iterator<Item = &mut Repair> {
        let offered = self.offered_snapshot.as_mut().map(|(_, loader)| loader);
        let loaders = self.own_checkpoint.iter_mut().chain(offered);
        loaders
            .filter_map(StateLoader::repair)
            .chain(self.maintenance.repair())
    }

    fn loaders(&mut self) -> impl Iterator<Item = &mut StateLoader> {
        let offered = self.offered_snapshot.as_mut().map(|(_, loader)| loader);
        self.own_checkpoint.iter_mut().chain(offered)
    }

    /// The state of a leader's snapshot, while its blobs are being fetched.
    pub fn offered_state(&self) -> Option<&State> {
        Some(&self.offered_snapshot.as_ref()?.1.state)
    }

    /// How many nodes of the index's Merkle tree could not be read, or `None` while that is not known.
    pub fn lost_index_nodes(&self) -> Option<u64> {
        let own = self.own_checkpoint.as_ref();
        own.map_or(Some(0), |own| Some(own.missing.as_ref()?.len() as u64))
    }

    /// The disk error that keeps this node's checkpoint from loading, if any. Such an error does not mean
    /// that a blob is missing.
    pub fn load_failure(&self) -> Option<&str> {
        self.own_checkpoint.as_ref()?.failure.as_deref()
    }

    pub fn handle_maintenance_request(&mut self, from: Contact, request: MaintenanceRequest) {
        if let Some(report) = self.maintenance.handle_request(from, request) {
            let event = SyncEvent::MaintenanceDone(from, request.call, Box::new(report));
            self.events.push(event);
        }
    }

    fn is_loading(&self) -> bool {
        self.own_checkpoint.is_some()
            || self.offered_snapshot.is_some()
            || self.accepted_snapshot.is_some()
    }

    pub fn handle_checkpoint_request(
        &mut self,
        replica: &Replica,
        state: &State,
        blobs: &mut Blobs,
        request: CheckpointRequest,
    ) {
        let state = Arc::new(state.clone());
        let task_id = blobs.start_task(BlobTask::Save(state.clone()));
        self.saving = Some(PendingCheckpoint {
            index: replica.applied(),
            state,
            step: CheckpointStep::SavingBlobs(request, Some(task_id)),
        });
    }

    /// Lets a collection follow the checkpoint, unless a state is being loaded or recovered. The blobs that
    /// arrive for such a state are not yet named by this replica's current state, and would be collected.
    pub fn handle_checkpointed(
        &mut self,
        present: &State,
        blobs: &mut Blobs,
        index: u64,
        is_recovering: bool,
    ) {
        let is_written = |checkpoint: &mut PendingCheckpoint| {
            checkpoint.index == index && matches!(checkpoint.step, CheckpointStep::Writing { .. })
        };
        if let Some(checkpoint) = self.saving.take_if(is_written)
            && let CheckpointStep::Writing { is_gc_due } = checkpoint.step
            && !self.is_loading()
            && !is_recovering
        {
            let saved = checkpoint.state;
            self.maintenance
                .handle_checkpointed(blobs, index, saved, present, is_gc_due);
        }
    }

    pub fn handle_snapshot_offer(&mut self, index: u64, state: State) {
        self.offered_snapshot = Some((index, StateLoader::for_snapshot(state)));
    }

    /// Replaces the state with the checkpoint or snapshot at `index`. An accepted snapshot has its keys
    /// already. Any other state is decoded from `bytes`, and entries must wait until its keys are loaded.
    pub fn handle_restore(
        &mut self,
        replica: &mut Replica,
        state: &mut State,
        blobs: &mut Blobs,
        index: u64,
        bytes: &[u8],
    ) -> Result<(), cbor::Malformed> {
        *state = match self.accepted_snapshot.take() {
            Some((accepted, state)) if accepted == index => state,
            _ => cbor::decode(bytes)?,
        };
        self.own_checkpoint =
            (!state.store().is_loaded()).then(|| StateLoader::for_checkpoint(blobs, state.clone()));
        replica.set_paused(self.own_checkpoint.is_some());
        // The repair runs once the keys are loaded.
        self.maintenance.start_repair();
        Ok(())
    }

    /// Passes the result of a blob store's task to whatever started it: a loader's repair, the checkpoint
    /// that is being saved, a loader's read of the index, or maintenance. Maintenance ignores a task that is
    /// not its own, such as that of a loader which has been dropped.
    pub fn handle_blob_task_done(
        &mut self,
        replica: &mut Replica,
        state: &mut State,
        done: BlobTaskId,
        result: TaskResult,
    ) {
        let is_saved = |checkpoint: &mut PendingCheckpoint| matches!(checkpoint.step, CheckpointStep::SavingBlobs(_, task_id) if task_id == Some(done));
        let repair = self
            .loaders()
            .find_map(|loader| loader.repair().filter(|repair| repair.awaits(done)));
        if let Some(repair) = repair {
            repair.handle_done(result);
        } else if let Some(checkpoint) = self.saving.take_if(is_saved) {
            self.handle_saved(replica, checkpoint, result);
        } else if let Some(own) = &mut self.own_checkpoint
            && own.awaits(done)
        {
            if let Some(loaded) = own.handle_done(result) {
                self.handle_checkpoint_loaded(replica, state, loaded);
            }
        } else if let Some((_, offer)) = &mut self.offered_snapshot
            && offer.awaits(done)
        {
            if let Some(loaded) = offer.handle_done(result) {
                self.handle_snapshot_loaded(replica, loaded);
            }
        } else {
            self.maintenance.handle_done(done, result);
        }
    }

    fn handle_saved(
        &mut self,
        replica: &mut Replica,
        mut checkpoint: PendingCheckpoint,
        result: TaskResult,
    ) {
        let CheckpointStep::SavingBlobs(request, _) = checkpoint.step else {
            return;
        };
        checkpoint.step = match result {
            Ok(BlobTaskOutcome::Saved { bytes, is_gc_due }) => {
                replica.checkpoint(request, bytes);
                CheckpointStep::Writing { is_gc_due }
            }
            failure => {
                self.maintenance
                    .handle_save_failure(&failure.err().unwrap_or_default());
                CheckpointStep::SavingBlobs(request, None)
            }
        };
        self.saving = Some(checkpoint);
    }

    fn handle_checkpoint_loaded(
        &mut self,
        replica: &mut Replica,
        state: &mut State,
        result: LoadResult,
    ) {
        match result {
            LoadResult::Complete(store) => {
                state.set_store(*store);
                self.own_checkpoint = None;
                replica.set_paused(false);
            }
            // Keep the keys that could be read, for a forced recovery to start from.
            LoadResult::Partial(store) => state.set_store(*store),
            LoadResult::Unreadable if replica.leader().is_some() => {
                self.events.push(SyncEvent::CheckpointUnreadable)
            }
            // Without a leader to send a snapshot, this log may be the last copy. The loader tries again.
            LoadResult::Unreadable => {}
        }
    }

    fn handle_snapshot_loaded(&mut self, replica: &mut Replica, result: LoadResult) {
        // The replica may have dropped the offer while its blobs were being fetched.
        let offered = self.offered_snapshot.take();
        let Some((index, mut loader)) =
            offered.filter(|snapshot| replica.offered_snapshot() == Some(snapshot.0))
        else {
            return;
        };
        if let LoadResult::Complete(store) = result {
            loader.state.set_store(*store);
            self.accepted_snapshot = Some((index, loader.state));
            replica.accept_snapshot();
        } else {
            // Index nodes are still missing after a repair. The leader may have collected them since it made
            // the snapshot, so asking again would not help.
            info!("the leader's snapshot is out of date; waiting for a later one");
            replica.decline_snapshot();
        }
    }

    pub fn handle_tick(
        &mut self,
        replica: &mut Replica,
        now: Instant,
        blobs: &mut Blobs,
        health: &StorageHealth,
    ) {
        // An accepted snapshot that has not replaced the state by now was not needed after all.
        self.accepted_snapshot = None;
        if let Some(checkpoint) = &mut self.saving
            && let CheckpointStep::SavingBlobs(_, task_id @ None) = &mut checkpoint.step
        {
            *task_id = Some(blobs.start_task(BlobTask::Save(checkpoint.state.clone())));
        }
        self.repairs()
            .for_each(|repair| repair.handle_tick(now, blobs));
        self.loaders().for_each(StateLoader::handle_tick);
        self.maintenance.handle_tick(replica);
        let index = replica.applied();
        let is_due =
            |(at, last_index): (Instant, u64)| now >= at + LOW_SPACE_GC_EVERY && last_index < index;
        if *health == StorageHealth::NearlyFull && self.last_low_space_gc.is_none_or(is_due) {
            self.last_low_space_gc = Some((now, index));
            self.maintenance.start_gc(replica);
        }
    }

    /// Advances loading and maintenance. A node that is not a voter does not fetch the blobs of a snapshot
    /// while its disk is low on space.
    pub fn advance(
        &mut self,
        replica: &mut Replica,
        state: &State,
        now: Instant,
        blobs: &mut Blobs,
        is_low_on_space: bool,
    ) -> Vec<SyncEvent> {
        let may_fetch = !is_low_on_space || replica.membership().voters.contains(&replica.id());
        self.offered_snapshot
            .take_if(|(index, _)| replica.offered_snapshot() != Some(*index));
        let offered = self.offered_snapshot.as_mut().map(|(_, loader)| loader);
        let offered = offered.filter(|_| may_fetch);
        for loader in self.own_checkpoint.iter_mut().chain(offered) {
            loader.advance(now, blobs);
        }
        if !self.is_loading()
            && let Some((to, call, report)) = self.maintenance.advance(now, blobs, replica, state)
        {
            self.events
                .push(SyncEvent::MaintenanceDone(to, call, Box::new(report)));
        }
        std::mem::take(&mut self.events)
    }
}
