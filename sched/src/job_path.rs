//! The full id of a job, which also names the jobs that it runs inside.
//!
//! The jobs inside job 812 are `812.0`, `812.1` and so on. Within their instance they have ordinary
//! [`JobId`]s, which count from 1: `812.0` is `JobId(1)` of the instance inside job 812.

use std::fmt;
use std::str::FromStr;
use std::sync::{PoisonError, RwLock};

use crate::{JobId, JobSelector};

/// The job that encloses the instance whose [`JobId`]s this process reads and prints.
static ENCLOSING_JOB: RwLock<JobPath> = RwLock::new(JobPath::ROOT);

/// From now on, this process reads and prints a [`JobId`] as the full id of a job inside `enclosing`.
///
/// Ids occur in many messages, so this is set for the whole process, like a locale. An agent serves one
/// instance, and a command addresses one instance at a time. Returns the earlier value.
pub fn name_jobs_inside(enclosing: JobPath) -> JobPath {
    let mut current = ENCLOSING_JOB
        .write()
        .unwrap_or_else(PoisonError::into_inner);
    std::mem::replace(&mut current, enclosing)
}

/// Calls `read` with the value that [`name_jobs_inside`] has set.
fn with_enclosing_job<T>(read: impl FnOnce(&JobPath) -> T) -> T {
    read(&ENCLOSING_JOB.read().unwrap_or_else(PoisonError::into_inner))
}

/// A job, a job inside that, and so on, as in `812.3` or `7_3.0`. A path also stands for the instance inside
/// its last job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobPath(Vec<JobSelector>);

impl JobPath {
    /// The empty path, which stands for the outermost instance.
    pub const ROOT: Self = Self(Vec::new());

    /// The jobs, outermost first. Each has the id that its own instance uses.
    pub fn jobs(&self) -> &[JobSelector] {
        &self.0
    }

    /// Whether this is [`Self::ROOT`].
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// The path of `job`, which is a job of the instance that this path stands for.
    pub fn join(&self, job: JobSelector) -> Self {
        Self([&self.0[..], &[job]].concat())
    }

    /// The instance of the path's last job, and that job. `None` for [`Self::ROOT`].
    pub fn split_last(&self) -> Option<(Self, JobSelector)> {
        let (&last, enclosing) = self.0.split_last()?;
        Some((Self(enclosing.to_vec()), last))
    }

    /// The path of the first `depth` jobs.
    pub fn truncated(&self, depth: usize) -> Self {
        Self(self.0.iter().copied().take(depth).collect())
    }

    /// Calls `describe`, while ids are read and printed as those of the instance that this path stands for.
    pub fn naming_jobs<T>(self, describe: impl FnOnce() -> T) -> T {
        let earlier = name_jobs_inside(self);
        let description = describe();
        name_jobs_inside(earlier);
        description
    }
}

impl From<JobSelector> for JobPath {
    fn from(job: JobSelector) -> Self {
        Self(vec![job])
    }
}

impl JobId {
    /// For a job inside another job: the number after the dot of its full id.
    pub fn step(self) -> u64 {
        self.0.saturating_sub(1)
    }

    /// The inverse of [`Self::step`].
    pub fn from_step(step: u64) -> Self {
        Self(step.saturating_add(1))
    }

    /// The full id, as it is displayed.
    pub fn path(self) -> JobPath {
        with_enclosing_job(|enclosing| enclosing.join(self.into()))
    }

    /// Whether the id is displayed as a plain number, and not as the id of a job inside another job.
    pub fn is_outermost(self) -> bool {
        with_enclosing_job(JobPath::is_root)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        with_enclosing_job(|enclosing| match enclosing.is_root() {
            true => self.0.fmt(f),
            false => enclosing.join((*self).into()).fmt(f),
        })
    }
}

impl FromStr for JobSelector {
    type Err = String;

    /// Reads the full id of a job of the instance that [`name_jobs_inside`] has
    /// chosen.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        with_enclosing_job(|enclosing| match text.parse::<JobPath>()?.split_last() {
            Some((instance, job)) if instance == *enclosing => Ok(job),
            _ if enclosing.is_root() => Err(format!(
                "{text} runs inside another job, and only the jobs beside it can refer to it"
            )),
            _ => Err(format!(
                "{text} does not run inside job {enclosing}, whose jobs are {enclosing}.0, {enclosing}.1 and so on"
            )),
        })
    }
}

impl FromStr for JobPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(depth, part): (usize, &str)| {
            let (number, index) = part.split_once('_').unzip();
            let number = number.unwrap_or(part).parse()?;
            Ok(JobSelector {
                id: match depth {
                    0 => JobId(number),
                    _ => JobId::from_step(number),
                },
                index: index.map(str::parse).transpose()?,
            })
        };
        let jobs: Result<_, std::num::ParseIntError> =
            text.split('.').enumerate().map(parse).collect();
        jobs.map(Self).map_err(|_| {
            "a job is named by its id, such as 7, as a member of an array, such as 7_3, or as a step, such as 7.0"
        })
    }
}

impl fmt::Display for JobPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, job) in self.0.iter().enumerate() {
            match depth {
                0 => write!(f, "{}", job.id.0)?,
                _ => write!(f, ".{}", job.id.step())?,
            }
            job.index
                .iter()
                .try_for_each(|index| write!(f, "_{index}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_first_step_is_the_first_job_of_its_instance() {
        let (instance, job) = "7_3.0".parse::<JobPath>().unwrap().split_last().unwrap();
        assert_eq!((instance.to_string(), job), ("7_3".into(), JobId(1).into()));
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "7.", ".7", "7/3", "7.batch", "7_", "7_3_1", "-7"] {
            assert!(text.parse::<JobPath>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_path_is_printed_as_it_was_read(text in r"[1-9](_[0-9])?(\.[0-9](_[0-9])?){0,3}") {
            prop_assert_eq!(text.parse::<JobPath>().unwrap().to_string(), text);
        }
    }
}
