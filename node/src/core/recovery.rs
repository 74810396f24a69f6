//! Forced recovery: one survivor's copy of the log becomes the whole council.

use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Error, Response};
use banyan_api::view::Recovery;
use banyan_kvs::{Image, Stored};
use banyan_overlay::frame;
use tracing::warn;

use super::{Core, Now};
use crate::state::State;

/// A leader that has just lost its majority steps down within this time.
const LEADER_DOUBT: Duration = Duration::from_secs(3);

/// A client's wish to recover.
#[derive(Clone, Copy)]
pub struct Request {
    pub call: CallId,
    pub force: bool,
    pub asked_at: Instant,
}

impl Core {
    pub(super) fn handle_recover(&mut self, now: Now, request: Request) {
        let result = if !self.overlay.is_attached() {
            self.recover(now.instant, request.force)
                .map(Response::Recovery)
        } else if now.instant < request.asked_at + LEADER_DOUBT && self.recovery.is_none() {
            return self.recovery = Some(request);
        } else {
            Err(Error::refused(
                "the instance has a leader, and so needs no recovery",
            ))
        };
        self.clients.answer(request.call, result);
    }

    pub(super) fn retry_recovery(&mut self, now: Now) {
        if let Some(request) = self
            .recovery
            .take()
            .filter(|request| self.clients.is_waiting(request.call))
        {
            self.handle_recover(now, request);
        }
    }

    fn recover(&mut self, now: Instant, force: bool) -> Result<Recovery, Error> {
        let mut state = self.surviving_state()?;
        let peer = self.overlay.contact().peer;
        let others = state
            .nodes
            .voters()
            .iter()
            .filter(|&rank| Some(rank) != state.nodes.of_peer(peer));
        let recovery = Recovery {
            node: self.name.clone(),
            position: state.index,
            time: state.stamp.wall,
            voters: others.map(|rank| state.nodes.name(rank).into()).collect(),
            pending_jobs: state.jobs.pending().count() as u64,
            running_jobs: state.jobs.running().count() as u64,
        };
        if force {
            warn!(
                "recovering the instance from this node's log, which ends at entry {}",
                state.index
            );
            let id = self.draw_member_id();
            state.recover(self.rng.u32(..), id, peer);
            self.overlay.depart(now);
            self.create_log(now, Stored::recovered(id, state.index, state.encode()));
        }
        Ok(recovery)
    }

    /// With every entry that this copy has: one that is not known to be committed may still have
    /// been acknowledged.
    fn surviving_state(&self) -> Result<State, Error> {
        let no_copy = || {
            let roster = self.overlay.roster();
            let named = roster
                .iter()
                .filter(|(_, member)| member.voter)
                .map(|(_, member)| member.name.clone());
            let mut voters: Vec<_> = named.collect();
            if voters.is_empty() {
                voters = self
                    .memory
                    .council
                    .iter()
                    .map(|voter| voter.address.to_string())
                    .collect();
            }
            let hint = if voters.is_empty() {
                String::new()
            } else {
                format!(" ({})", voters.join(", "))
            };
            Error::refused(format!(
                "{} holds no copy of the log; recover on a surviving voter{hint}",
                self.name
            ))
        };
        let log = self.log.as_ref().ok_or_else(no_copy)?;
        let mut state = log.state.clone();
        for (index, command) in log.replica.unapplied() {
            let entry = frame::decode(&command).map_err(|e| {
                Error::refused(format!("entry {index} of the log cannot be read: {e}"))
            })?;
            state.apply(index, entry);
        }
        state.instance.ok_or_else(no_copy)?;
        Ok(state)
    }
}
