//! The job ids on a command line, such as `7`, `7_3`, `7_[1-5,9]` and `7.0`.

use std::str::FromStr;

use banyan_sched::{Array, JobId, JobPath, JobSelector, StepRecord, units};

/// A job, an array or some members of an array, in any instance.
#[derive(Clone, Debug, PartialEq)]
pub struct JobName {
    /// The job that the named jobs run inside, or the root.
    pub instance: JobPath,
    /// The id of the job or array in that instance.
    pub id: JobId,
    /// Whether the id ends in `.batch`, which `sacct` adds for a job's script.
    pub is_script: bool,
    members: Members,
}

#[derive(Clone, Debug, PartialEq)]
enum Members {
    All,
    One(u32),
    /// Those of these indices that the array has.
    Range(Array),
}

impl JobName {
    /// The name of `job` itself, which is a job of `instance`.
    pub fn new(instance: JobPath, job: JobSelector) -> Self {
        let members = job.index.map_or(Members::All, Members::One);
        Self {
            instance,
            id: job.id,
            is_script: false,
            members,
        }
    }

    /// The selector within the name's instance, or `None` for a range of members.
    pub fn selector(&self) -> Option<JobSelector> {
        let index = match self.members {
            Members::All => None,
            Members::One(index) => Some(index),
            Members::Range(_) => return None,
        };
        Some(JobSelector { id: self.id, index })
    }

    /// Whether the name includes the member of its array with this index. `None` is a job outside an array.
    pub fn includes(&self, index: Option<u32>) -> bool {
        match &self.members {
            Members::All => true,
            Members::One(named) => index == Some(*named),
            Members::Range(range) => index.is_some_and(|index| range.position(index).is_some()),
        }
    }

    /// Whether the name includes this job of its instance, which may be a member of an array.
    pub fn names_job(&self, id: JobId, array: Option<(JobId, u32)>) -> bool {
        match array {
            Some((array, index)) if array == self.id => self.includes(Some(index)),
            _ => id == self.id && self.includes(None),
        }
    }

    /// Like [`Self::names_job`], for a step in the log of the job that the name's instance runs in.
    pub fn names_step(&self, step: &StepRecord) -> bool {
        let array = (step.array).map(|(array, index)| (JobId::from_step(array), index));
        self.names_job(JobId::from_step(step.number), array)
    }

    /// Whether the name ends in `.0`. For Slurm's commands, that is the tasks of a job without a subinstance.
    pub fn is_first_step(&self) -> bool {
        !self.instance.is_root() && self.names_job(JobId::from_step(0), None)
    }
}

impl FromStr for JobName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let script_of = text.strip_suffix(".batch");
        let text = script_of.unwrap_or(text);
        let halves = text
            .strip_suffix(']')
            .and_then(|text| text.split_once("_["));
        let (path, range) = halves.unzip();
        let path: JobPath = path.unwrap_or(text).parse()?;
        let range = range.map(units::parse_array).transpose();
        let (instance, job) = path.split_last().ok_or("the id is empty")?;
        let members = match (job.index, range.map_err(|error| error.to_string())?) {
            (None, None) => Members::All,
            (Some(index), None) => Members::One(index),
            (None, Some(range)) => Members::Range(range),
            (Some(_), Some(_)) => return Err("a member of an array has no members".into()),
        };
        Ok(Self {
            instance,
            id: job.id,
            is_script: script_of.is_some(),
            members,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_includes_only_its_members() {
        let name: JobName = "7.2_[1-5:2,9%4]".parse().unwrap();
        assert_eq!((name.instance.to_string(), name.id.step()), ("7".into(), 2));
        let included = (0..12).filter(|&index| name.includes(Some(index)));
        assert_eq!(Vec::from_iter(included), [1, 3, 5, 9]);
        assert!(!name.includes(None));
    }

    #[test]
    fn broken_ranges_are_refused() {
        for text in ["7_[]", "7_[1", "7_[2-1]", "7_1_[2]", "7_[1].0", "_[1]"] {
            assert!(text.parse::<JobName>().is_err(), "{text}");
        }
    }
}
