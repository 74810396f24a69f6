//! Takes a job's burst buffer from the wait for space, through staging in, to staging out.

use super::JobTable;
use crate::{
    Allocation, BufferStage, EndCause, Event, FailureCause, HeldBuffer, JobFact, JobId, JobState,
    Outcome, Phase, Rules, Stamp,
};

impl JobTable {
    /// The burst buffers that jobs hold, by job.
    pub fn buffers(&self) -> impl Iterator<Item = (JobId, &HeldBuffer)> {
        self.buffers.held.iter().map(|(&id, buffer)| (id, buffer))
    }

    /// The job's burst buffer, if it holds one.
    pub fn buffer(&self, id: JobId) -> Option<&HeldBuffer> {
        self.buffers.held.get(&id)
    }

    /// Whether any job holds a burst buffer, or needs one.
    pub fn uses_buffers(&self) -> bool {
        let needs_one = |id| {
            self.spec(id)
                .is_some_and(|spec| spec.burst_buffer.is_some())
        };
        !self.buffers.held.is_empty() || self.pending().any(needs_one)
    }

    /// The job's entry among those that wait for space, and whether it belongs there.
    pub(super) fn buffer_wait(&self, id: JobId) -> Option<((u32, JobId), bool)> {
        let (job, definition) = self.get(id)?;
        let is_ready = job.deferred.as_deref().is_some_and(|deferred| {
            deferred.needs_buffer
                && !deferred.is_held
                && deferred.begin.is_none()
                && deferred.dependency_id.is_none()
        });
        Some((
            (definition.user.uid, id),
            is_ready && !self.buffers.held.contains_key(&id),
        ))
    }

    /// Call this when the job's deferral has changed.
    pub(super) fn index_buffer_wait(&mut self, id: JobId) {
        match self.buffer_wait(id) {
            Some((entry, true)) => _ = self.buffers.waiting.insert(entry),
            Some((entry, false)) => _ = self.buffers.waiting.remove(&entry),
            None => {}
        }
        self.has_buffer_news = true;
    }

    /// Gives space to the jobs that wait for it. Call this at the end of each log entry.
    pub fn grant_buffers(&mut self, stamp: Stamp, rules: &Rules) {
        let Some(site) = rules
            .burst_buffer
            .as_ref()
            .filter(|_| std::mem::take(&mut self.has_buffer_news))
        else {
            return;
        };
        let request_of = |table: &Self, id| table.spec(id)?.burst_buffer.as_deref().cloned();
        for id in self.buffers.grants(site, |id| {
            request_of(self, id).map_or(0, |request| request.size)
        }) {
            if let Some((request, (_, definition))) = request_of(self, id).zip(self.get(id)) {
                let buffer = HeldBuffer {
                    user: definition.user.clone(),
                    request,
                    stage: BufferStage::StagingIn,
                    has_run: false,
                };
                self.buffers.waiting.remove(&(buffer.user.uid, id));
                self.buffers.held.insert(id, buffer);
                self.push_event(stamp, id, Event::StageIn);
            }
        }
    }

    /// Handles the end of the site's program for this stage of the job's buffer. `failure` says what went wrong.
    /// The space is free after a stage-out, even if that has failed.
    pub fn complete_staging(
        &mut self,
        stamp: Stamp,
        id: JobId,
        stage: BufferStage,
        failure: Option<String>,
    ) {
        let Some(buffer) = self
            .buffers
            .held
            .get_mut(&id)
            .filter(|buffer| buffer.stage == stage)
        else {
            return;
        };
        match (stage, failure) {
            (BufferStage::Ready, _) => {}
            (BufferStage::StagingIn, None) => {
                buffer.stage = BufferStage::Ready;
                self.update_deferred(id, |deferred| deferred.needs_buffer = false);
            }
            (BufferStage::StagingIn, Some(failure)) => {
                self.end_with_fact(stamp, id, EndCause::Spawn, JobFact::StageInFailed(failure))
            }
            (BufferStage::StagingOut, failure) => {
                self.buffers.held.remove(&id);
                self.has_buffer_news = true;
                if let Some(Phase::StagingOut(outcome)) = self.job(id).map(|job| &job.phase) {
                    let mut outcome = outcome.clone();
                    if let Some(failure) = failure {
                        let reason = self.reason(JobFact::StageOutFailed(failure));
                        self.push_event(
                            stamp,
                            id,
                            Event::EndCause(EndCause::Output, reason.clone()),
                        );
                        if outcome.state == JobState::Completed {
                            (outcome.state, outcome.cause) =
                                (JobState::Failed, Some(FailureCause::Launch));
                            outcome.reason = Some(reason);
                        }
                    }
                    self.deactivate(id);
                    self.finish(stamp, id, outcome);
                }
            }
        }
    }

    /// Begins to stage out the buffer of a job that is about to end. Returns the outcome if the job ends now. A
    /// job that has just run does not: whoever waits for it must find its results.
    pub(super) fn stage_out(
        &mut self,
        stamp: Stamp,
        id: JobId,
        outcome: Outcome,
    ) -> Option<Outcome> {
        let job = self.jobs.get(&id);
        let has_run = job.is_some_and(|job| job.has_started());
        let Some(buffer) = self.buffers.held.get_mut(&id) else {
            return Some(outcome);
        };
        (buffer.stage, buffer.has_run) = (BufferStage::StagingOut, has_run);
        let allocation = self.allocation(id).filter(|_| outcome.usage.is_some());
        let Some(&Allocation {
            ref partition,
            time_limit,
            ..
        }) = allocation
        else {
            return Some(outcome);
        };
        let allocation = Allocation {
            partition: partition.clone(),
            time_limit,
            ..Allocation::default()
        };
        self.activate(id, allocation);
        if let Some(job) = self.job_mut(id) {
            job.phase = Phase::StagingOut(outcome);
            job.record_event(stamp, Event::StageOut);
        }
        None
    }
}
