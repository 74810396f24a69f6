//! The ids of jobs and steps, as Slurm's commands take them.

use crate::job::JobName;

/// One id on a command line.
#[derive(Clone)]
pub struct Target {
    /// The id as it was given.
    pub text: String,
    /// The job, the array or the members.
    pub job: JobName,
    /// The step of those jobs, if the id has one.
    pub step: Option<StepName>,
}

/// The part of an id after the job's.
#[derive(Clone)]
pub enum StepName {
    /// `.batch`: the script.
    Batch,
    /// `.extern` or `.interactive`, which no job has here.
    Absent,
    /// A number. The name is the whole id, as the native commands take it.
    Numbered(JobName),
}

/// Whether the targets name only whole jobs and arrays, and no members by their indices.
pub fn are_whole(targets: &[Target]) -> bool {
    targets.iter().all(|target| target.job.includes(None))
}
