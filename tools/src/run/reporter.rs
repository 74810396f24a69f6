//! What the client of a foreground job tells its user. Slurm's commands have other words and exit statuses.

use banyan_api::view::JobInfo;
use banyan_protocol::task_exit::TaskExit;
use banyan_sched::JobId;
use tokio::time::Instant;

use crate::failure::Failure;

/// What to do about the tasks that have exited.
#[derive(Default)]
pub struct TaskReport {
    /// The lines for the user.
    pub lines: Vec<String>,
    /// Whether the remaining tasks are to be killed.
    pub kills_tasks: bool,
}

/// Words the events of one foreground job.
pub trait Reporter {
    /// The lines for a job that has been pending for a while. `reason` is a sentence that names the job.
    fn waiting(&mut self, _id: JobId, reason: String) -> Vec<String> {
        vec![reason]
    }

    /// The lines for a job that has been given its nodes.
    fn started(&mut self, _id: JobId, _nodelist: &str) -> Vec<String> {
        Vec::new()
    }

    /// Takes note that the job has started. Unlike [`Self::started`], this need not wait for the names of its nodes.
    /// It may be called twice.
    fn running(&mut self, _id: JobId) {}

    /// Takes note of a task's exit, for a job that has asked to be told.
    fn task_exited(&mut self, _exit: TaskExit) {}

    /// When to call [`Self::report_tasks`], which is also called at the job's end.
    fn next_task_report(&self) -> Option<Instant> {
        None
    }

    /// What to do about the exits so far.
    fn report_tasks(&mut self) -> TaskReport {
        TaskReport::default()
    }

    /// Adapts the failure for a job that has ended without completing.
    fn failed(&mut self, _job: &JobInfo, failure: Failure) -> Failure {
        failure
    }

    /// Adapts the failure for a job that could not be queued.
    fn refused(&mut self, failure: Failure) -> Failure {
        failure
    }
}

/// The reporter of `run` and `exec`.
pub struct PlainReporter;

impl Reporter for PlainReporter {}

/// The reporter of `alloc`, which says what was granted.
pub struct AllocReporter;

impl Reporter for AllocReporter {
    fn started(&mut self, id: JobId, nodelist: &str) -> Vec<String> {
        vec![format!("job {id} was granted {nodelist}")]
    }
}
