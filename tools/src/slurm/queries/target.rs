//! The ids of jobs and steps, as Slurm's commands take them.

use super::job::Job;
use crate::job::JobName;

/// One id on a command line.
#[derive(Clone)]
pub struct Target {
    /// The id as it was given.
    pub text: String,
    /// The job, the array or the members.
    pub job: JobName,
    /// For an id such as `7+1`: the offset that the job must have in a heterogeneous job.
    pub offset: Option<u16>,
    /// The step of those jobs, if the id has one.
    pub step: Option<StepName>,
}

impl Target {
    /// Whether the id stands for `job`, or for one of its steps.
    pub fn names(&self, job: &Job) -> bool {
        let has_offset = |offset| job.component().is_some_and(|own| own.offset == offset);
        job.has_name(&self.job) && self.offset.is_none_or(has_offset)
    }
}

/// Turns an id such as `7+1.0` into `8.0` and the offset 1. Any other id stays as it is.
pub fn split_offset(text: &str) -> Option<(String, Option<u16>)> {
    let Some((primary, rest)) = text.split_once('+') else {
        return Some((text.into(), None));
    };
    let (offset, step) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
    let offset: u16 = offset.parse().ok().filter(|_| !offset.starts_with('+'))?;
    let id = primary.parse::<u64>().ok()?.checked_add(offset.into())?;
    Some((format!("{id}{step}"), Some(offset)))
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
