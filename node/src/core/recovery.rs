//! Forced recovery: one survivor's copy of the log becomes the whole council.

use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Error, Response};
use banyan_api::view::Recovery;
use banyan_kvs::{MemberId, Stored};
use banyan_overlay::{Origin, frame};
use banyan_store::archive::{Chore, Outcome, Task, Ticket};
use tracing::warn;

use super::{Core, Now, Output};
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

/// How far a recovery has come.
pub enum Recovering {
    No,
    /// It is not yet clear whether there is a leader, or what this copy holds.
    Waiting(Request),
    /// The archive has the state of the new log, in which this agent is `member`.
    Saving {
        ticket: Ticket,
        call: CallId,
        member: MemberId,
        index: u64,
        origin: Option<Box<Origin>>,
        recovery: Box<Recovery>,
    },
}

impl Recovering {
    pub fn is_saving(&self) -> bool {
        matches!(self, Self::Saving { .. })
    }

    pub fn awaits(&self, done: Ticket) -> bool {
        matches!(self, Self::Saving { ticket, .. } if *ticket == done)
    }
}

impl Core {
    pub(super) fn handle_recover(&mut self, now: Now, request: Request) {
        let log = self.log.as_ref();
        let lost_index_nodes = log.map_or(Some(0), |log| log.custody.lost_index_nodes());
        let is_attached = self.overlay.is_attached();
        let result = match lost_index_nodes {
            _ if !matches!(self.recovery, Recovering::No) => {
                Err(Error::refused("a recovery is under way already"))
            }
            _ if is_attached && now.instant >= request.asked_at + LEADER_DOUBT => Err(
                Error::refused("the instance has a leader, and so needs no recovery"),
            ),
            _ if let Some(cause) = log.and_then(|log| log.custody.load_failure()) => {
                Err(Error::refused(format!(
                    "{} cannot load the store's keys: {cause}; mend its disk first, and the keys may all be there",
                    self.name
                )))
            }
            Some(lost) if !is_attached => self.recover(request, lost),
            _ => return self.recovery = Recovering::Waiting(request),
        };
        if let Some(result) = result.transpose() {
            self.clients
                .answer(request.call, result.map(Response::Recovery));
        }
    }

    pub(super) fn retry_recovery(&mut self, now: Now) {
        if let Recovering::Waiting(request) = self.recovery {
            self.recovery = Recovering::No;
            if self.clients.is_waiting(request.call) {
                self.handle_recover(now, request);
            }
        }
    }

    pub(super) fn handle_recovery_saved(&mut self, now: Now, outcome: Result<Outcome, String>) {
        let Recovering::Saving {
            call,
            member,
            index,
            origin,
            recovery,
            ..
        } = std::mem::replace(&mut self.recovery, Recovering::No)
        else {
            return;
        };
        let result = match outcome {
            Ok(Outcome::Saved { bytes, .. }) => {
                self.set_origin(origin.map(|origin| *origin));
                self.outputs
                    .push_back(Output::Remember(self.memory.clone()));
                self.overlay.depart(now.instant);
                self.create_log(now.instant, Stored::recovered(member, index, bytes));
                Ok(Response::Recovery(*recovery))
            }
            failure => Err(Error::refused(format!(
                "cannot write to the disk of {}: {}; nothing was changed",
                self.name,
                failure.err().unwrap_or_default()
            ))),
        };
        self.clients.answer(call, result);
    }

    /// Gives no answer yet if there is something to save first.
    fn recover(
        &mut self,
        request: Request,
        lost_index_nodes: u64,
    ) -> Result<Option<Recovery>, Error> {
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
            pending_jobs: (state.jobs.pending().count() + state.jobs.launches().count()) as u64,
            running_jobs: state.jobs.running().count() as u64,
            lost_index_nodes,
        };
        if !request.force {
            return Ok(Some(recovery));
        }
        warn!(
            "recovering the instance from this node's log, which ends at entry {}",
            state.index
        );
        let origin = self.log.as_ref().map(|log| Origin {
            generation: state.generation,
            holder: self.overlay.contact(),
            member: log.replica.id().0,
            term: log.replica.end().term,
            index: log.replica.end().index,
        });
        let member = self.draw_member_id();
        state.recover(self.rng.u32(..), member, peer);
        state
            .take_work()
            .for_each(|work| self.blobs.ask(Task::Work(work)));
        self.recovery = Recovering::Saving {
            call: request.call,
            member,
            index: state.index,
            origin: origin.map(Box::new),
            recovery: Box::new(recovery),
            ticket: self.blobs.begin(Chore::Save(Arc::new(state))),
        };
        Ok(None)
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
