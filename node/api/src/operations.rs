//! What an operator sees of an instance: its events, the health of its nodes, and diagnosed problems.

use banyan_sched::Timestamp;
use serde::{Deserialize, Serialize};

/// Something that has happened to the instance or its nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterEventInfo {
    /// The event's place in the event log. Ask for the events after this cursor to get the next one.
    pub cursor: u64,
    /// When the event happened.
    pub time: Timestamp,
    /// One word, such as `join` or `drain`.
    pub event: String,
    /// The nodes that the event happened to, as a hostlist.
    pub nodes: String,
    /// Why the event happened, as a phrase.
    pub cause: String,
}

/// The latest result of a node's health script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeHealth {
    /// The script has not run to its end since the agent started.
    Unchecked,
    /// The script passed.
    Passed,
    /// The script failed.
    Failed,
}

/// How a node confines its jobs to their allocations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Containment {
    /// Only by the CPU affinity that the tasks start with.
    #[default]
    Affinity,
    /// By a cgroup for each job.
    Cgroup,
}

/// A problem that a diagnosis has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// One word for what was checked, such as `clock`.
    pub check: String,
    /// The nodes that have the problem, as a hostlist.
    pub nodes: String,
    /// What is wrong there, and what to do.
    pub problem: String,
}

impl Finding {
    /// A finding of `check` on these nodes.
    pub fn new(check: &str, nodes: impl Into<String>, problem: impl ToString) -> Self {
        Self {
            check: check.into(),
            nodes: nodes.into(),
            problem: problem.to_string(),
        }
    }
}
