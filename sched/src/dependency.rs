//! Job dependencies, parsed and printed in the syntax of Slurm's `--dependency`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{JobSelector, units};

/// The most jobs that one dependency names.
pub const MAX_CONDITIONS: usize = 10_000;

/// The conditions on other jobs that must be met before a job may start, such as `afterok:1,afterany:2`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dependency {
    /// Whether any one condition is enough (`?`). Otherwise all must be met (`,`).
    pub is_any: bool,
    /// The conditions.
    pub conditions: Vec<Condition>,
}

/// One condition of a [`Dependency`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    /// The job, or every member of the array, has reached the milestone.
    Job(Milestone, JobSelector),
    /// `aftercorr`: the member of this array that has the same index as the waiting job has completed.
    Corresponding(JobSelector),
    /// Every earlier job of the same name and user has ended.
    Singleton,
}

/// How far another job must have come to meet a [`Condition::Job`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Milestone {
    /// `after`: the job started, or ended without starting, at least this long ago.
    Begun(Duration),
    /// `afterany`: the job has ended.
    Ended,
    /// `afterok`: the job has completed.
    Completed,
    /// `afternotok`: the job has ended, and did not complete. For an array, all members must have ended, and
    /// one that did not complete is enough.
    Unsuccessful,
}

impl Dependency {
    /// Whether each member of an array needs conditions of its own, as it does with `aftercorr`.
    pub(crate) fn is_per_member(&self) -> bool {
        let is_corresponding = |condition| matches!(condition, &Condition::Corresponding(_));
        self.conditions.iter().any(is_corresponding)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let has_long_delay = |condition: &Condition| match *condition {
            Condition::Job(Milestone::Begun(delay), _) => delay > units::MAX_DURATION,
            _ => false,
        };
        if self.conditions.len() > MAX_CONDITIONS {
            return Err(format!("a dependency names at most {MAX_CONDITIONS} jobs"));
        }
        match self.conditions.iter().any(has_long_delay) {
            true => Err("the delay of a dependency is at most ten years".into()),
            false => Ok(()),
        }
    }
}

impl FromStr for Dependency {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (is_any, mut conditions) = (text.contains('?'), Vec::new());
        if is_any && text.contains(',') {
            return Err(
                "join conditions with ',' for all or with '?' for any, but not both".into(),
            );
        }
        for part in (text.split([',', '?']).map(str::trim)).filter(|part| !part.is_empty()) {
            // As in Slurm, a bare id is afterany.
            let (kind, jobs) = match part.split_once(':') {
                _ if part.starts_with(|c: char| c.is_ascii_digit()) => ("afterany", part),
                Some(halves) => halves,
                None => (part, ""),
            };
            let kind = kind.to_ascii_lowercase();
            for job in jobs.split(':').take(MAX_CONDITIONS + 1 - conditions.len()) {
                conditions.push(parse_condition(&kind, job.trim())?);
            }
        }
        let dependency = Self { is_any, conditions };
        dependency.check().map(|()| dependency)
    }
}

fn parse_condition(kind: &str, job: &str) -> Result<Condition, String> {
    let parse_job = |job: &str| match job {
        "" => Err(format!("{kind} needs the id of a job, as in {kind}:7")),
        _ => job.parse::<JobSelector>(),
    };
    let milestone = match kind {
        "singleton" if job.is_empty() => return Ok(Condition::Singleton),
        "aftercorr" => return parse_job(job).map(Condition::Corresponding),
        "after" => {
            let (job, delay) = job.split_once('+').unwrap_or((job, "0"));
            let delay = units::parse_time_limit(delay).map_err(|error| error.to_string())?;
            let milestone = Milestone::Begun(delay.unwrap_or_default());
            return Ok(Condition::Job(milestone, parse_job(job)?));
        }
        "afterany" => Milestone::Ended,
        "afterok" => Milestone::Completed,
        "afternotok" => Milestone::Unsuccessful,
        _ => {
            return Err(format!(
                "{kind:?} is not after, afterany, afterok, afternotok, aftercorr or singleton"
            ));
        }
    };
    Ok(Condition::Job(milestone, parse_job(job)?))
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Job(Milestone::Begun(Duration::ZERO), job) => write!(f, "after:{job}"),
            Self::Job(Milestone::Begun(delay), job) => {
                write!(f, "after:{job}+{}", units::format_duration(delay))
            }
            Self::Job(Milestone::Ended, job) => write!(f, "afterany:{job}"),
            Self::Job(Milestone::Completed, job) => write!(f, "afterok:{job}"),
            Self::Job(Milestone::Unsuccessful, job) => write!(f, "afternotok:{job}"),
            Self::Corresponding(job) => write!(f, "aftercorr:{job}"),
            Self::Singleton => f.write_str("singleton"),
        }
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = Vec::from_iter(self.conditions.iter().map(Condition::to_string));
        f.write_str(&conditions.join(if self.is_any { "?" } else { "," }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn slurms_forms_are_read() {
        for (text, canonical) in [
            (
                "afterok:1:2_3,AfterAny:4",
                "afterok:1,afterok:2_3,afterany:4",
            ),
            ("afternotok:1?singleton", "afternotok:1?singleton"),
            ("after:1+90:2", "after:1+1h30m,after:2"),
            ("7, aftercorr:8,", "afterany:7,aftercorr:8"),
            ("", ""),
        ] {
            assert_eq!(text.parse::<Dependency>().unwrap().to_string(), canonical);
        }
        let many = format!("afterok{}", ":1".repeat(MAX_CONDITIONS + 1));
        for text in [
            "afterok",
            "afterok:",
            "afterok:1+2",
            "1,2?3",
            "before:1",
            &many,
        ] {
            assert!(text.parse::<Dependency>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn what_is_read_reads_back(text in "((after|afterok|singleton|)[:+_0-9é]{0,5}[,?]?){0,3}") {
            if let Ok(read) = text.parse::<Dependency>() {
                let again: Dependency = read.to_string().parse().unwrap();
                prop_assert_eq!(again.conditions, read.conditions);
            }
        }
    }
}
