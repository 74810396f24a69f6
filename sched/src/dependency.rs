//! Job dependencies, parsed and printed in the syntax of Slurm's `--dependency`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ChildName, ClusterVersion, JobPath, JobSelector, units};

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
    /// Like `Job`, or without a milestone like `Corresponding`, for a job of a child instance.
    InChild(ChildName, Option<Milestone>, JobSelector),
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
    /// The lowest cluster version that knows all the conditions.
    pub fn version(&self) -> ClusterVersion {
        match self.children().next() {
            Some(_) => ClusterVersion::V2,
            None => ClusterVersion::V1,
        }
    }

    /// The child of each condition that is about a child's job.
    pub(crate) fn children(&self) -> impl Iterator<Item = ChildName> {
        self.conditions
            .iter()
            .filter_map(|condition| match condition {
                Condition::InChild(child, ..) => Some(*child),
                _ => None,
            })
    }

    /// Whether each member of an array needs conditions of its own, as it does with `aftercorr`.
    pub(crate) fn is_per_member(&self) -> bool {
        let is_corresponding = |condition| {
            matches!(
                condition,
                &(Condition::Corresponding(_) | Condition::InChild(_, None, _))
            )
        };
        self.conditions.iter().any(is_corresponding)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let has_long_delay = |condition: &Condition| match *condition {
            Condition::Job(Milestone::Begun(delay), _)
            | Condition::InChild(_, Some(Milestone::Begun(delay)), _) => {
                delay > units::MAX_DURATION
            }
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
                None if part.contains('/') => ("afterany", part),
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
    if let Some((child, job)) = job.split_once('/') {
        return parse_child_condition(kind, child, job);
    }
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

fn parse_child_condition(kind: &str, child: &str, job: &str) -> Result<Condition, String> {
    let child = ChildName::try_from(child.to_owned())?;
    if job.contains('/') {
        return Err("a dependency can name a job of a child, but not of a child's child".into());
    }
    // The child's ids are plain numbers, even if this instance runs inside a job.
    match JobPath::ROOT.naming_jobs(|| parse_condition(kind, job))? {
        Condition::Job(milestone, job) => Ok(Condition::InChild(child, Some(milestone), job)),
        Condition::Corresponding(job) => Ok(Condition::InChild(child, None, job)),
        Condition::Singleton | Condition::InChild(..) => Err(format!("{kind} names no job")),
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (milestone, job) = match *self {
            Self::Job(milestone, job) => (Some(milestone), job.to_string()),
            Self::Corresponding(job) => (None, job.to_string()),
            Self::InChild(child, milestone, job) => {
                (milestone, format!("{child}/{}", JobPath::from(job)))
            }
            Self::Singleton => return f.write_str("singleton"),
        };
        match milestone {
            Some(Milestone::Begun(Duration::ZERO)) => write!(f, "after:{job}"),
            Some(Milestone::Begun(delay)) => {
                write!(f, "after:{job}+{}", units::format_duration(delay))
            }
            Some(Milestone::Ended) => write!(f, "afterany:{job}"),
            Some(Milestone::Completed) => write!(f, "afterok:{job}"),
            Some(Milestone::Unsuccessful) => write!(f, "afternotok:{job}"),
            None => write!(f, "aftercorr:{job}"),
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
            (
                "after:east/1+5:2, west/3_4",
                "after:east/1+5m,after:2,afterany:west/3_4",
            ),
            ("aftercorr:east/8", "aftercorr:east/8"),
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
            "afterok:/1",
            "afterok:east/",
            "afterok:east/1.0",
            "afterok:eu/east/1",
            "singleton:east/",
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
