//! The last step of applying any entry: passing on the messages and effects that the job table has queued.

use banyan_api::view::JobChange;
use banyan_sched::{AttemptId, ClusterVersion, Effect as JobEffect, JobSpec, Phase, Transition};

use crate::{State, StateEffect};

impl State {
    /// Finishes an entry: queues the job table's messages for linked instances, records job state changes,
    /// and returns all effects.
    pub(super) fn take_effects(&mut self) -> Vec<StateEffect> {
        let (mut effects, mut transitions) = (Vec::new(), Vec::new());
        // Handling messages can cause effects, and flushing effects can cause messages.
        loop {
            self.flush_job_messages();
            self.replace_lost_nodes();
            let (more_effects, more_transitions) = self.jobs.flush_effects(self.stamp, &self.nodes);
            effects.extend(more_effects);
            transitions.extend(more_transitions);
            if !self.jobs.has_messages() {
                break;
            }
        }
        self.jobs.grant_buffers(self.stamp, &self.settings.rules);
        for effect in &effects {
            if let JobEffect::DesiredStateChanged(job)
            | JobEffect::AttemptEnded(AttemptId { job, .. }, _) = *effect
            {
                self.review_limit_warning(job);
            }
        }
        self.mail_transitions(&transitions);
        for effect in effects {
            if let JobEffect::AttemptEnded(AttemptId { job, .. }, _) = effect {
                match self.spec_of(job).is_some_and(JobSpec::is_local_part) {
                    true => self.output.remove(job),
                    false => self.output.close(job),
                }
            }
            self.effects.push(StateEffect::Job(effect));
        }
        for charge in self.jobs.take_charges() {
            if self.version() >= ClusterVersion::V2 {
                (self.usage).charge(&charge, self.stamp.uptime, &mut self.new_blobs);
            }
            self.effects.push(StateEffect::Charged(Box::new(charge)));
        }
        for transition in transitions {
            if let Some(change) = self.job_change(transition) {
                (self.job_events).push(self.stamp.uptime, change, &mut self.new_blobs);
            }
        }
        std::mem::take(&mut self.effects)
    }

    fn job_change(&self, (id, state, attempt): Transition) -> Option<JobChange> {
        let (job, definition) = self.jobs.get(id)?;
        let (cause, exit) = match &job.phase {
            Phase::Ended(outcome) if state.has_ended() => (outcome.cause, outcome.exit),
            _ => (None, None),
        };
        Some(JobChange {
            cursor: 0,
            time: self.stamp.wall,
            id,
            array: job.index.map(|index| (job.submission, index)),
            name: definition.spec.name.clone(),
            user: definition.user.name.clone(),
            state,
            attempt,
            cause,
            exit,
        })
    }
}
