//! Reports of steps, as the first node of a `batch` job sends them, for a chaos run.

use banyan_api::message::{Change, Request};
use banyan_sched::{JobState, StepLog, StepRecord};
use fastrand::Rng;

use crate::{CommandId, Sim, private_text};

/// Sends ever longer logs of steps for the latest `batch` job, whatever state that job is in.
pub(super) struct StepReports {
    pub rng: Rng,
    /// The command that has submitted the job.
    pub submission: Option<CommandId>,
    pub count: u64,
}

impl StepReports {
    pub fn step(&mut self, sim: &mut Sim) {
        let Some(submission) = self.submission.filter(|_| self.rng.u8(..3) == 0) else {
            return;
        };
        let (job, owner) = (sim.command(submission).job_id, sim.command(submission).user);
        let Some(job) = job else { return };
        self.count += 1;
        let mut steps = Box::<StepLog>::default();
        for (number, state) in (self.count..).zip([JobState::Failed, JobState::Running]) {
            let (command, reason) = (private_text(owner), Some(private_text(owner)));
            steps.insert(StepRecord {
                number,
                state,
                command,
                reason,
                ..StepRecord::default()
            });
        }
        // The next report uses this number, so no report gives back what an earlier one has reserved.
        steps.reserved = steps.next + self.count % 2;
        let (attempt, socket) = (
            self.rng.u32(1..=2).min(self.rng.u32(1..=2)),
            self.rng.usize(sim.all_nodes()),
        );
        let user = match self.rng.u8(..8) {
            0 => super::users::OPERATOR,
            _ => owner,
        };
        let request = Request::Change(Change::RecordSteps {
            job,
            attempt,
            steps,
        });
        sim.as_user(user, |sim| sim.begin(&[socket], request));
    }
}
