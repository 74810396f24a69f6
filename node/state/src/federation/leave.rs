//! How a link ends, and what happens to the jobs that were delegated over it.

use banyan_api::message::{Error, ErrorKind};
use banyan_sched::{DelegationId, JobFact, JobId, LinkId};

use super::messages::PeerMessage;
use crate::State;
use crate::answers::{Answer, ChangeResult};
use crate::links::{LinkStage, Outbox};

impl State {
    /// The delegations that have a part in the child at the other end of `link`.
    pub fn delegations_to(&self, link: LinkId) -> impl Iterator<Item = DelegationId> {
        self.jobs.delegations().filter_map(move |(id, delegation)| {
            let has_part = delegation.parts.iter().any(|part| part.link == link);
            has_part.then_some(id)
        })
    }

    /// The jobs that are delegated over a link, in either direction.
    pub fn jobs_on_link(&self, link: LinkId) -> impl Iterator<Item = JobId> {
        let delegated = self.delegations_to(link).flat_map(move |id| {
            let delegation = self.jobs.delegation(id);
            let size = delegation.map_or(0, |found| found.jobs.end - found.jobs.start);
            (0..size).filter_map(move |offset| self.jobs.delegated_job(link, id, offset))
        });
        delegated.chain(self.jobs.remote_jobs(link))
    }

    /// How many of [`Self::jobs_on_link`] are waiting, and how many are running.
    pub fn link_load(&self, link: LinkId) -> (u64, u64) {
        let (mut waiting, mut running) = (0, 0);
        for id in self.jobs_on_link(link) {
            match self.is_running(id) {
                true => running += 1,
                false => waiting += 1,
            }
        }
        (waiting, running)
    }

    pub(super) fn leave_parent(&mut self, force: bool) -> Answer {
        let not_found = || Error::new(ErrorKind::NotFound, "this instance has no parent");
        let (id, _) = self.federation.parent().ok_or_else(not_found)?;
        self.queue_peer_message(id, &PeerMessage::Leaving);
        self.return_remote_jobs(id);
        Ok(self.leave_link(id, force))
    }

    pub(super) fn drop_child(&mut self, name: &str, force: bool) -> Answer {
        let Some(id) = self.federation.find_child(name) else {
            let message = format!("there is no child {name:?}; `banyan instance list` lists them");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        Ok(self.leave_link(id, force))
    }

    /// Begins to end a link. Without `force`, the link just stops taking new jobs, and the parent's leader
    /// disconnects it once no delegation is left on it.
    pub(super) fn leave_link(&mut self, id: LinkId, force: bool) -> ChangeResult {
        match self.federation.links.get_mut(&id) {
            Some(link) if link.is_live() && !force => link.stage = LinkStage::Leaving,
            _ => self.disconnect(id, false),
        }
        let running = if force { 0 } else { self.link_load(id).1 };
        ChangeResult::Link { id, running }
    }

    /// Gives back to the parent those of its jobs that have not started.
    pub(super) fn return_remote_jobs(&mut self, parent: LinkId) {
        for id in Vec::from_iter(self.jobs.remote_jobs(parent)) {
            self.jobs.return_to_parent(self.stamp, id);
        }
    }

    /// Ends the parent's foreground jobs, whose clients cannot be reached any more.
    pub(super) fn abandon_remote_jobs(&mut self, parent: LinkId) {
        let jobs = self.jobs.remote_jobs(parent);
        for id in Vec::from_iter(jobs.filter(|&id| self.has_client(id))) {
            self.jobs.abandon(self.stamp, id, JobFact::ParentLost);
        }
    }

    /// Gives up the parts of these delegations that are in `child`, for the reason `fact(child's name)`.
    pub(super) fn lose_delegations(
        &mut self,
        child: LinkId,
        lost: Vec<DelegationId>,
        fact: fn(String) -> JobFact,
    ) {
        for delegation in lost {
            self.jobs
                .handle_lost_delegation(self.stamp, child, delegation, fact);
        }
    }

    /// Ends a link at once. Messages in its outbox still reach the other instance, but no more are queued.
    /// `is_mutual` says that the other instance has ended the link too, and then the outbox is dropped.
    pub(super) fn disconnect(&mut self, id: LinkId, is_mutual: bool) {
        self.return_remote_jobs(id);
        self.flush_job_messages();
        let Some(link) = self.federation.links.get_mut(&id) else {
            return;
        };
        let (was_parent, refusal) = match &link.stage {
            LinkStage::Disconnected { refusal, .. } => (false, refusal.clone()),
            LinkStage::Requesting(_) => (false, Some("the application was withdrawn".into())),
            LinkStage::Joined | LinkStage::Leaving => (link.is_parent(), None),
        };
        link.stage = LinkStage::Disconnected { is_mutual, refusal };
        link.nodes = Default::default();
        if is_mutual {
            link.outbox = Outbox::default();
        }
        for job in Vec::from_iter(self.jobs.remote_jobs(id)) {
            self.jobs.abandon(self.stamp, job, JobFact::ParentLeft);
        }
        self.lose_delegations(id, self.delegations_to(id).collect(), JobFact::ChildLeft);
        self.jobs.end_probes(self.stamp, id);
        if was_parent {
            self.handle_ancestors(id, Vec::new());
        }
        self.send_inventory();
    }

    /// Ends all links after a forced recovery. The lost entries may have applied or queued messages, so the
    /// two ends of a link may no longer agree on the message counts.
    pub(crate) fn disconnect_all(&mut self) {
        for id in Vec::from_iter(self.federation.links.keys().copied()) {
            self.disconnect(id, false);
            self.federation.links[&id].outbox = Outbox::default();
        }
    }
}
