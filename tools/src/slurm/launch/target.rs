//! Finding the job that `srun` and `sbcast` act in.

use std::ffi::OsString;

use banyan_protocol::slurm::{self, ENCLOSING_JOB_ID};
use banyan_protocol::subinstance::JOB_ID;
use banyan_sched::JobPath;

use crate::failure::{Failure, Outcome};
use crate::subinstance::{EnclosingJob, TAKES_NO_STEPS};

/// Where the tasks run.
#[derive(PartialEq)]
pub enum Target {
    /// In a job of their own.
    NewJob,
    /// In a step of the job that this process runs in.
    EnclosingJob,
    /// In a step of another job.
    Job(JobPath),
}

/// Decides where the tasks run. `typed` is the value of `--jobid`.
pub fn find_target(typed: Option<&OsString>) -> Outcome<Target> {
    let variable = job_id_variable().filter(|_| !has_foreign_variables());
    let Some(id) = typed.cloned().or(variable) else {
        return Ok(Target::NewJob);
    };
    let id = id.to_string_lossy();
    refuse_foreign_id(&id)?;
    let is_own = std::env::var(JOB_ID).is_ok_and(|own| own == id)
        || (slurm::has_offset(&id) && job_id_variable().is_some_and(|own| own == *id));
    match (is_own, EnclosingJob::current()) {
        (true, Some(_)) => Ok(Target::EnclosingJob),
        (true, None) => Err(Failure::new(format!(
            "Unable to create step for job {id}: it {TAKES_NO_STEPS}; for a new job, unset SLURM_JOB_ID and SLURM_JOBID"
        ))),
        (false, _) => (id.parse().map(Target::Job))
            .map_err(|_| Failure::new(format!("Invalid numeric value \"{id}\" for --jobid."))),
    }
}

/// The value of `SLURM_JOB_ID`.
fn job_id_variable() -> Option<OsString> {
    let mut values = ["SLURM_JOB_ID", "SLURM_JOBID"].into_iter();
    values.find_map(|name| std::env::var_os(name).filter(|id| !id.is_empty()))
}

/// Whether this process is the command of a `banyan start` that runs inside a job. Slurm's variables then
/// describe that job and its cluster, and not the instance that the command addresses.
pub fn has_foreign_variables() -> bool {
    let id = job_id_variable();
    id.is_some() && id == std::env::var_os(ENCLOSING_JOB_ID) && EnclosingJob::current().is_none()
}

/// Fails if `id` begins with such a foreign `SLURM_JOB_ID`. The same number may be a job of the instance that the
/// command addresses, and nothing tells which of the two is meant.
pub fn refuse_foreign_id(id: &str) -> Outcome {
    let job = id.split(['_', '.']).next().unwrap_or_default();
    match job_id_variable().is_some_and(|own| own == job) && has_foreign_variables() {
        true => Err(Failure::new(format!(
            "Invalid job id specified: {job} is the job that this `banyan start` runs in, which belongs to another cluster; if you mean a job of this instance, unset SLURM_JOB_ID and SLURM_JOBID"
        ))),
        false => Ok(()),
    }
}
