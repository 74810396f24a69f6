//! Forced recovery: one surviving replica becomes the only voter of a new council.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::message::{Error, Response};
use banyan_api::view::RecoveryInfo;
use banyan_base::cbor;
use banyan_overlay::RecoverySource;
use banyan_raft::StoredLog;
use banyan_state::State;
use banyan_store::blob_store::{BlobRequest, BlobTask, BlobTaskOutcome};
use tracing::warn;

use super::Agent;
use crate::io::Now;
use crate::recovery::{RecoveredLog, RecoveryRequest, RecoveryState};
use crate::store::TaskResult;

/// A leader that has just lost its majority steps down within this time.
const LEADER_STEP_DOWN_WAIT: Duration = Duration::from_secs(3);

impl Agent {
    pub(super) fn handle_recover(&mut self, now: Now, request: RecoveryRequest) {
        let sync = self.raft.as_ref().map(|log| &log.snapshot_sync);
        let has_leader = self.overlay.is_attached();
        let result = if !matches!(self.recovery, RecoveryState::Idle) {
            Err(Error::refused("a recovery is under way already"))
        } else if has_leader && now.instant >= request.requested_at + LEADER_STEP_DOWN_WAIT {
            Err(Error::refused(
                "the instance has a leader, and so needs no recovery",
            ))
        } else if let Some(cause) = sync.and_then(|sync| sync.load_failure()) {
            Err(Error::refused(format!(
                "{} cannot load the store's keys: {cause}; mend its disk first, and the keys may all be there",
                self.name
            )))
        } else if !has_leader
            && let Some(lost) = sync.map_or(Some(0), |sync| sync.lost_index_nodes())
        {
            self.recover(request, lost)
        } else {
            // The leader may be about to step down, or the store's index is still being loaded.
            self.recovery = RecoveryState::Waiting(request);
            return;
        };
        if let Some(result) = result.transpose() {
            self.clients
                .answer(request.call, result.map(Response::Recovery));
        }
    }

    pub(super) fn retry_recovery(&mut self, now: Now) {
        if let RecoveryState::Waiting(request) = self.recovery {
            self.recovery = RecoveryState::Idle;
            if self.clients.is_waiting(request.call) {
                self.handle_recover(now, request);
            }
        }
    }

    pub(super) fn handle_recovery_saved(&mut self, now: Now, outcome: TaskResult) {
        let recovery = std::mem::replace(&mut self.recovery, RecoveryState::Idle);
        let RecoveryState::Saving(_, log) = recovery else {
            return;
        };
        let result = match outcome {
            Ok(BlobTaskOutcome::Saved { bytes, .. }) => {
                self.set_recovery_source(log.source);
                self.save_meta();
                self.overlay.leave(now.instant);
                let stored = StoredLog::recovered(log.member, log.index, bytes);
                self.create_log(now.instant, stored);
                Ok(Response::Recovery(log.info))
            }
            failure => Err(Error::refused(format!(
                "cannot write to the disk of {}: {}; nothing was changed",
                self.name,
                failure.err().unwrap_or_default()
            ))),
        };
        self.clients.answer(log.call, result);
    }

    /// Without `force`, returns a preview. With it, starts to save the recovered state and returns `None`:
    /// [`Self::handle_recovery_saved`] then answers the call.
    fn recover(
        &mut self,
        request: RecoveryRequest,
        lost_index_nodes: u64,
    ) -> Result<Option<RecoveryInfo>, Error> {
        let mut state = self.surviving_state()?;
        let peer = self.own_peer();
        let own = state.nodes().node_of_peer(peer);
        let voters = state.nodes().voters().iter();
        let others = voters.filter(|&node| Some(node) != own);
        let info = RecoveryInfo {
            node: self.name.clone(),
            position: state.index(),
            time: state.stamp().wall,
            voters: others.map(|node| state.nodes().name(node).into()).collect(),
            pending_jobs: (state.jobs().pending().count() + state.jobs().launches().count()) as u64,
            running_jobs: state.jobs().running().count() as u64,
            lost_index_nodes,
        };
        if !request.force {
            return Ok(Some(info));
        }
        let index = state.index();
        warn!("recovering the instance from this node's log, which ends at entry {index}");
        let source = self.replica().map(|replica| RecoverySource {
            generation: state.generation(),
            agent: self.overlay.contact(),
            member: replica.id().0,
            term: replica.last_position().term,
            index: replica.last_position().index,
        });
        let member = self.random_member_id();
        state.recover(self.rng.u32(..), member, peer);
        for work in state.take_blob_work() {
            self.blobs.enqueue(BlobRequest::Work(work));
        }
        let log = RecoveredLog {
            call: request.call,
            member,
            index: state.index(),
            source,
            info,
        };
        let task_id = self.blobs.start_task(BlobTask::Save(Arc::new(state)));
        self.recovery = RecoveryState::Saving(task_id, Box::new(log));
        Ok(None)
    }

    /// The state after every entry that this replica has. That includes entries not known to be committed,
    /// because a client may have been told that they succeeded.
    fn surviving_state(&self) -> Result<State, Error> {
        let no_copy = || {
            let members = self.overlay.member_list().iter();
            let named = members.filter(|(_, member)| member.voter);
            let mut voters = Vec::from_iter(named.map(|(_, member)| member.name.clone()));
            if voters.is_empty() {
                let saved = self.meta.council.iter();
                voters.extend(saved.map(|voter| voter.address.to_string()));
            }
            let hint = match voters.is_empty() {
                true => String::new(),
                false => format!(" ({})", voters.join(", ")),
            };
            Error::refused(format!(
                "{} holds no copy of the log; recover on a surviving voter{hint}",
                self.name
            ))
        };
        let log = self.raft.as_ref().ok_or_else(no_copy)?;
        let mut state = log.state.clone();
        for (index, command) in log.replica.unapplied() {
            let entry = cbor::decode(&command).map_err(|error| {
                Error::refused(format!("entry {index} of the log cannot be read: {error}"))
            })?;
            state.apply(index, entry);
        }
        state.instance().ok_or_else(no_copy)?;
        Ok(state)
    }
}
