//! What `srun` and `salloc` say about their job, and the statuses with which they exit.

use std::time::Duration;

use banyan_api::view::JobInfo;
use banyan_protocol::task_exit::TaskExit;
use banyan_sched::{Exit, FailureCause, JobId, JobState};
use tokio::time::Instant;

use super::task_exits::TaskExits;
use super::{Program, errors};
use crate::console;
use crate::failure::Failure;
use crate::run::{Reporter, TaskReport};

/// Slurm's words for one job or step.
pub struct SlurmReporter {
    program: Program,
    /// The job in which a step is created, or `None` for a new job.
    step_of: Option<String>,
    is_quiet: bool,
    has_waited: bool,
    granted: Option<JobId>,
    exits: TaskExits,
}

impl SlurmReporter {
    /// `step_of` is the job in which a step is created, or `None` for a new job.
    pub fn new(program: Program, step_of: Option<String>, is_quiet: bool) -> Self {
        Self {
            program,
            step_of,
            is_quiet,
            has_waited: false,
            granted: None,
            exits: TaskExits::default(),
        }
    }

    /// Has the remaining tasks killed this long after the first has exited.
    pub fn with_wait(self, wait: Option<Duration>) -> Self {
        Self {
            exits: TaskExits::new(wait),
            ..self
        }
    }

    /// Says that `salloc` has given up its job, if it got one.
    pub fn report_release(&self) {
        if let Some(id) = self.granted.filter(|_| !self.is_quiet) {
            console::warn(&format!("Relinquishing job allocation {id}"));
        }
    }

    fn action(&self) -> String {
        match (&self.step_of, self.program) {
            (Some(job), _) => format!("Unable to create step for job {job}"),
            (None, Program::Salloc) => "Job submit/allocate failed".into(),
            (None, _) => "Unable to allocate resources".into(),
        }
    }
}

impl Reporter for SlurmReporter {
    fn waiting(&mut self, id: JobId, reason: String) -> Vec<String> {
        let mut lines = Vec::new();
        if self.step_of.is_none() && !std::mem::replace(&mut self.has_waited, true) {
            lines.extend(
                (self.program == Program::Salloc).then(|| format!("Pending job allocation {id}")),
            );
            lines.push(format!("job {id} queued and waiting for resources"));
        }
        lines.push(reason);
        lines.retain(|_| !self.is_quiet);
        lines
    }

    fn started(&mut self, id: JobId, nodelist: &str) -> Vec<String> {
        let mut lines = Vec::from_iter(
            self.has_waited
                .then(|| format!("job {id} has been allocated resources")),
        );
        if self.program == Program::Salloc {
            self.granted = Some(id);
            lines.push(format!("Granted job allocation {id}"));
            lines.push(format!("Nodes {nodelist} are ready for job"));
        }
        lines.retain(|_| !self.is_quiet);
        lines
    }

    fn task_exited(&mut self, exit: TaskExit) {
        self.exits.add(Instant::now(), exit);
    }

    fn next_task_report(&self) -> Option<Instant> {
        self.exits.next_report()
    }

    fn report_tasks(&mut self) -> TaskReport {
        self.exits.report(Instant::now())
    }

    fn failed(&mut self, job: &JobInfo, failure: Failure) -> Failure {
        if (job.reason.as_ref()).is_some_and(|reason| reason.ends_with("--immediate")) {
            return Failure::new(format!("{}: Requested nodes are busy", self.action()))
                .with_status(errors::status_from_variable("SLURM_EXIT_IMMEDIATE"));
        }
        let status = match (job.state, job.cause, job.exit) {
            (_, Some(FailureCause::Oom), _) => 1,
            // A task that could not be started exits with the number of the error.
            (_, Some(FailureCause::Launch), Some(Exit::Code(127))) => libc::ENOENT as u8,
            (_, Some(FailureCause::Launch), Some(Exit::Code(126))) => libc::EACCES as u8,
            (_, Some(FailureCause::Exit | FailureCause::Signal), _) => failure.status,
            (JobState::Timeout | JobState::Cancelled | JobState::Preempted, _, Some(exit)) => {
                exit.status().max(1)
            }
            _ => errors::status_of_errors(),
        };
        match job.reason.as_deref() {
            Some(reason) if job.state == JobState::Failed && self.exits.explains(reason) => {
                Failure::silent(status)
            }
            _ => failure.with_status(status),
        }
    }

    fn refused(&mut self, failure: Failure) -> Failure {
        errors::refusal(&self.action(), failure)
    }
}
