//! Dependencies on a child's jobs, at both ends of the link. `federation::probes` describes the protocol.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::dependency_index::{ConditionStatus, evaluate_condition};
use crate::table::JobTable;
use crate::{
    ChildName, Condition, Dependency, JobFact, JobHistory, JobId, JobMessage, JobSelector, LinkId,
    Milestone, ProbeAnswer, ProbeId, ProbeRequest, Stamp,
};

/// The parent's end.
impl JobTable {
    /// Lets jobs depend on the jobs of this child, until [`Self::end_probes`].
    pub fn allow_probes(&mut self, child: ChildName, link: LinkId) {
        self.sent_probes.children.insert(child, link);
    }

    /// Refuses a dependency that names a child which does not allow that, or that needs too many probes.
    /// `groups` has the uid and the number of jobs for each submission that is to get the dependency.
    pub(in crate::table) fn check_probes(
        &self,
        dependency: &Dependency,
        groups: impl IntoIterator<Item = (u32, u64)>,
    ) -> Result<(), String> {
        let mut count = 0;
        for child in dependency.children() {
            if !self.sent_probes.children.contains_key(&child) {
                return Err(format!(
                    "there is no child {child} whose jobs can be depended on; it must join with --allow-calls, which needs cluster version 2"
                ));
            }
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        let (mut wanted, is_per_member) = (BTreeMap::new(), dependency.is_per_member());
        for (uid, jobs) in groups {
            *wanted.entry(uid).or_default() += count * if is_per_member { jobs } else { 1 };
        }
        self.sent_probes.check_room(wanted)
    }

    /// If a condition of `waiter` is about a child's job, opens a probe for it, and returns the probe's target.
    pub(in crate::table) fn open_probe(
        &mut self,
        waiter: JobId,
        condition: Condition,
    ) -> Option<JobId> {
        let Condition::InChild(child, milestone, job) = condition else {
            return None;
        };
        let (waiter, definition) = self.get(waiter)?;
        let request = ProbeRequest {
            job,
            milestone: milestone.unwrap_or(Milestone::Completed),
            member: waiter.index.filter(|_| milestone.is_none()),
        };
        let (link, uid) = (*self.sent_probes.children.get(&child)?, definition.user.uid);
        let id = self.sent_probes.add(link, uid);
        self.send_message(link, JobMessage::Probe(id, request));
        Some(id.target())
    }

    /// Withdraws the probes for which no job waits any more.
    pub(in crate::table) fn withdraw_probes(&mut self) {
        for id in self.dependencies.take_abandoned_probes() {
            if let Some(link) = self.sent_probes.link_of(id) {
                self.send_message(link, JobMessage::WithdrawProbe(id));
            }
        }
    }

    /// Applies a child's [`JobMessage::ProbeAnswer`].
    pub fn handle_probe_answer(
        &mut self,
        stamp: Stamp,
        from: LinkId,
        id: ProbeId,
        answer: ProbeAnswer,
    ) {
        if self.sent_probes.link_of(id) != Some(from) {
            return;
        }
        match answer {
            ProbeAnswer::Met(wait) => self.close_probe(stamp, id, Ok(wait)),
            ProbeAnswer::Unsatisfiable => {
                self.close_probe(stamp, id, Err(JobFact::DependencyFailed))
            }
            ProbeAnswer::Unknown => self.close_probe(stamp, id, Err(JobFact::DependencyUnknown)),
        }
    }

    /// Forgets the probes on a link that has ended, at either end. Their conditions can no longer be met.
    pub fn end_probes(&mut self, stamp: Stamp, link: LinkId) {
        self.held_probes.remove_link(link);
        let children = self.sent_probes.children.iter();
        let others = children.filter(|(_, other)| **other != link);
        self.sent_probes.children = others.map(|(&name, &link)| (name, link)).collect();
        for id in self.sent_probes.on_link(link) {
            self.close_probe(stamp, id, Err(JobFact::DependencyUnlinked));
        }
    }

    /// `outcome` is the time until the probe's condition is met, or else gives the reason why it never will be.
    fn close_probe(
        &mut self,
        stamp: Stamp,
        id: ProbeId,
        outcome: Result<Duration, fn(Condition) -> JobFact>,
    ) {
        self.sent_probes.remove(id);
        let status = |condition| match outcome {
            Ok(wait) => ConditionStatus::Met(stamp.wall.after(wait), condition),
            Err(_) => ConditionStatus::Unsatisfiable(condition),
        };
        for dependency in self.dependencies.waiting_on(id.target()) {
            let conditions = (self.dependencies).take_open_conditions(dependency, id.target());
            let statuses = conditions.into_iter().flatten().map(status).collect();
            let fact = outcome.err().unwrap_or(JobFact::DependencyFailed);
            self.apply_condition_statuses(stamp, dependency, statuses, fact);
        }
    }
}

/// The child's end.
impl JobTable {
    /// Applies the parent's [`JobMessage::Probe`].
    pub fn handle_probe(
        &mut self,
        stamp: Stamp,
        history: &impl JobHistory,
        from: LinkId,
        id: ProbeId,
        request: ProbeRequest,
    ) {
        let ProbeRequest { job, member, .. } = request;
        let is_known = self.resolve(history, job).is_some_and(|ids| {
            let is_array = job.index.is_none() && ids.start != job.id.0;
            member.is_none() || is_array
        });
        if !is_known || self.held_probes.is_full() {
            return self.send_message(from, JobMessage::ProbeAnswer(id, ProbeAnswer::Unknown));
        }
        let index = member.or(job.index);
        let condition = Condition::Job(request.milestone, JobSelector { index, ..job });
        // The waiter's id matters only to other kinds of condition.
        let target = self.condition_target(history, JobId::default(), condition);
        let progress = target.and_then(|target| self.progress_with_history(history, target));
        // As within one instance, the condition is met if `aftercorr` finds no matching member.
        let answer = progress.map_or(Some(ProbeAnswer::Met(Duration::ZERO)), |progress| {
            answer_for(stamp, evaluate_condition(condition, progress))
        });
        match (answer, target) {
            (Some(answer), _) => self.send_message(from, JobMessage::ProbeAnswer(id, answer)),
            (None, Some(target)) => self.held_probes.add(from, id, target, condition),
            (None, None) => {}
        }
    }

    /// Applies the parent's [`JobMessage::WithdrawProbe`].
    pub fn handle_probe_withdrawal(&mut self, from: LinkId, id: ProbeId) {
        if self.held_probes.remove(from, id) {
            self.send_message(from, JobMessage::ProbeAnswer(id, ProbeAnswer::Unknown));
        }
    }

    /// Answers the probes that are decided now that `target` has started or ended.
    pub(in crate::table) fn answer_probes(&mut self, stamp: Stamp, target: JobId) {
        for (link, id, condition) in self.held_probes.on_target(target) {
            if let Some(progress) = self.progress(target)
                && let Some(answer) = answer_for(stamp, evaluate_condition(condition, progress))
            {
                self.held_probes.remove(link, id);
                self.send_message(link, JobMessage::ProbeAnswer(id, answer));
            }
        }
    }
}

/// The answer to a probe, or `None` while its condition is open.
fn answer_for(stamp: Stamp, status: ConditionStatus) -> Option<ProbeAnswer> {
    match status {
        ConditionStatus::Open => None,
        ConditionStatus::Met(time, _) => {
            let micros = u64::try_from(time.0.saturating_sub(stamp.wall.0)).unwrap_or(0);
            Some(ProbeAnswer::Met(Duration::from_micros(micros)))
        }
        ConditionStatus::Unsatisfiable(_) => Some(ProbeAnswer::Unsatisfiable),
    }
}
