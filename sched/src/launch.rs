//! The types that describe a launch, which takes a job from the queue to the start of its tasks. During a
//! launch the nodes prepare, and those that fail are replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use banyan_base::NodeId;
use serde::{Deserialize, Serialize};

use crate::{AttemptId, ClusterVersion, JobFact, JobId, JobReason, KeeperId, Layout, Resources};

/// Identifies one launch of a job. A job that goes back to the queue gets a new launch, without using up an
/// attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaunchId {
    /// The job.
    pub job: JobId,
    /// The launch's number, counted from 1.
    pub number: u32,
}

impl fmt::Display for LaunchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "launch {} of job {}", self.number, self.job)
    }
}

/// The state of a job between the scheduler's choice of nodes and the start of its tasks.
///
/// [`JobTable::begin_launch`](crate::JobTable::begin_launch) creates it. Candidates are then dropped and
/// added, until [`JobTable::complete_launch`](crate::JobTable::complete_launch) starts the tasks or the job
/// goes back to the queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The launch's id.
    pub id: LaunchId,
    /// How many nodes the scheduler chose, without spares.
    #[serde(rename = "width")]
    pub node_count: u32,
    /// The largest number of tasks that the scheduler gave one node. A replacement node gets resources for at
    /// most this many tasks.
    #[serde(rename = "most_tasks")]
    pub max_tasks_per_node: u32,
    /// The largest number of GPUs that the scheduler gave one node.
    #[serde(rename = "most_gpus")]
    pub max_gpus_per_node: u32,
    /// The partition and the constraint alternative that all the nodes must match.
    #[serde(rename = "way")]
    pub choice: Choice,
    /// The nodes that are preparing, or are ready.
    pub candidates: BTreeMap<NodeId, Candidate>,
    /// The nodes that were dropped. This launch does not try them again.
    pub dropped: BTreeSet<NodeId>,
    /// Whether any node was dropped because it missed the launch timeout or did not answer.
    pub has_stalled: bool,
    /// Whether the launch waits for other jobs to make room, and so has not asked its nodes to prepare.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub awaits_room: bool,
    /// For a remote job that waits for its start approval, or a component that waits for the other components:
    /// the layout with which its tasks will start.
    #[serde(rename = "poised", default)]
    pub prepared: Option<Layout>,
}

/// A node of a [`Launch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    /// The keeper that prepares the node.
    pub keeper: KeeperId,
    /// How many tasks the node has room for.
    pub tasks: u32,
    /// How many GPUs are allocated for those tasks.
    pub gpus: u32,
    /// The resources that are allocated on the node.
    #[serde(rename = "held")]
    pub resources: Resources,
    /// Whether the node is a spare, which gets tasks only if the job's other nodes are not enough.
    pub is_spare: bool,
}

/// Why a node is dropped from a launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LaunchFault {
    /// The node's prolog failed, as the message says. This is the only fault that drains the node.
    Prolog(String),
    /// The node cannot enter the job's working directory, as the message says.
    Directory(String),
    /// The node missed the job's launch timeout.
    Late,
    /// The node's keeper does not answer.
    Silent,
    /// The node is down or has a new keeper.
    Lost(JobReason),
}

impl LaunchFault {
    pub(crate) fn reason(&self, version: ClusterVersion) -> JobReason {
        match self {
            Self::Prolog(text) | Self::Directory(text) => text.as_str().into(),
            Self::Late => JobReason::new(JobFact::CandidateLate, version),
            Self::Silent => JobReason::new(JobFact::CandidateSilent, version),
            Self::Lost(reason) => reason.clone(),
        }
    }
}

/// How a job deals with failures of its nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resilience {
    /// Which node failures the job survives.
    pub tolerate: Tolerate,
    /// How many extra nodes prepare. The job gets only as many as are free, and never waits for them.
    pub spare: Spare,
    /// How long a node may take to get ready. If unset, only the node's own timeouts apply.
    pub launch_timeout: Option<Duration>,
    /// Whether an extension is queued for the nodes that the job loses while it runs. Needs cluster version 2.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub replaces_nodes: bool,
}

/// Which node failures a job survives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tolerate {
    /// The first node failure fails the job.
    None,
    /// A node that fails before the tasks start is replaced.
    #[default]
    Start,
    /// Like `Start`, and the job also runs on without a node that is lost later.
    All,
}

/// How many spare nodes a job asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Spare {
    /// A fixed number of nodes.
    Count(u32),
    /// A percentage of the job's node count, rounded up.
    Percent(u32),
}

impl Default for Spare {
    fn default() -> Self {
        Self::Count(0)
    }
}

impl Spare {
    /// The number of spares for a job of `nodes` nodes.
    pub fn count_for(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(percent) => (nodes * percent as usize).div_ceil(100),
        }
    }
}

impl std::str::FromStr for Spare {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let spare = match text.strip_suffix('%') {
            Some(percent) => percent.parse().map(Self::Percent),
            None => text.parse().map(Self::Count),
        };
        spare.map_err(|_| "give a whole number of nodes, such as 2, or a share, such as 10%")
    }
}

/// One combination of a partition and a constraint alternative in which a job can run. All nodes of a job are
/// chosen for the same combination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    /// The partition's index in [`Rules::partitions`](crate::Rules::partitions).
    pub partition: usize,
    /// Which of the [`Constraint::alternatives`](crate::Constraint::alternatives) the nodes must meet.
    pub alternative: usize,
}

/// A proposal to launch a job. Applying it checks again that the job may start, and that the resources are
/// free.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The job.
    pub job: JobId,
    /// The job's [`Job::update_id`](crate::Job::update_id) when it was placed. If the job is updated
    /// meanwhile, the placement is void.
    #[serde(rename = "amendment")]
    pub update_id: u64,
    /// The partition and the constraint alternative that the nodes were chosen for.
    #[serde(rename = "way")]
    pub choice: Choice,
    /// The nodes, and the tasks on each.
    pub layout: Layout,
    /// Further nodes that prepare, in case some nodes of `layout` fail.
    pub spares: Layout,
    /// Whether the job is [prefilled](crate::Attempt::is_prefilled), so that its resources need not be free
    /// yet.
    #[serde(rename = "is_ahead", default)]
    pub is_prefilled: bool,
    /// The reservation in which the job runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
    /// For a job with `--time-min`: a shorter time limit, with which it can start now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<Duration>,
    /// The attempts whose resources the job needs. They are preempted, unless they are leaving anyway.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub victims: Vec<AttemptId>,
    /// For the primary of a heterogeneous job: the placements of the other components, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<Placement>,
}

/// The resources of a node that was dropped from a launch. They stay allocated until the node's epilog has
/// run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EpilogAllocation {
    /// The keeper that must report that the epilog has run.
    pub keeper: KeeperId,
    /// The resources that stay allocated.
    #[serde(rename = "held")]
    pub resources: Resources,
    /// Whether the node's prolog failed. That has drained the node already, and an operator may have undone
    /// the drain since, so the report that the epilog has run must not drain the node again.
    #[serde(rename = "is_blamed")]
    pub prolog_failed: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentage_of_spares_is_rounded_up() {
        let of_twelve = |text: &str| text.parse().map(|spare: Spare| spare.count_for(12)).ok();
        let texts = ["2", "10%", "0%", "100%", "-1", "%", "1.5%", "2%%"];
        let counts = [Some(2), Some(2), Some(0), Some(12), None, None, None, None];
        assert_eq!(texts.map(of_twelve), counts);
    }
}
