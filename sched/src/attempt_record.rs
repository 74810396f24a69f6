//! The record of what one attempt held and used, which stays with the job and goes into the history.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{BillingWeights, EndCause, Exit, Timestamp, Usage};

/// What one attempt held, and for how long. Only attempts that begin under cluster version 2 or later have a
/// record.
///
/// Nearly every job has a record, so the stored names are single letters. Generic resources and licences are
/// not repeated here: the job's spec has them.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    /// The attempt's number as users see it, from 1.
    #[serde(rename = "a")]
    pub number: u32,
    /// The name of the partition.
    #[serde(rename = "p")]
    pub partition: String,
    /// How many nodes the attempt began with.
    #[serde(rename = "n")]
    pub nodes: u32,
    /// Those nodes, as a hostlist. Empty if the hostlist is longer than 1 KiB. The job's start event always
    /// has the full list.
    #[serde(rename = "l")]
    pub nodelist: String,
    /// The cores on all those nodes. Like `gpus` and `memory`, this is 0 for a delegated attempt, whose
    /// resources are in the records of the child instances.
    #[serde(rename = "c")]
    pub cores: u64,
    /// The GPUs on all those nodes.
    #[serde(rename = "g")]
    pub gpus: u64,
    /// The MiB of memory on all those nodes.
    #[serde(rename = "m")]
    pub memory: u64,
    /// The weights by which the attempt is charged, unless they are the default.
    #[serde(rename = "i")]
    pub billing_weights: Option<Box<BillingWeights>>,
    /// When the tasks started. For a prefilled attempt whose node never reported a start, this is when the
    /// attempt was sent to the node.
    #[serde(rename = "b")]
    pub began: Timestamp,
    /// The reservation in which the attempt runs.
    #[serde(rename = "r")]
    pub reservation: Option<Box<str>>,
    /// For how many seconds the attempt has been suspended, without a suspension that is under way.
    #[serde(rename = "s")]
    pub suspended_seconds: u32,
    /// When the attempt ended. Until then, this and the fields below are empty.
    #[serde(rename = "e")]
    pub ended: Option<Timestamp>,
    /// What the tasks used.
    #[serde(rename = "u")]
    pub usage: Usage,
    /// The worst exit of any task.
    #[serde(rename = "x")]
    pub exit: Option<Exit>,
    /// What went wrong. `None` if the tasks simply exited.
    #[serde(rename = "w")]
    pub end_cause: Option<EndCause>,
}

impl AttemptRecord {
    pub(crate) fn add_suspension(&mut self, time: Duration) {
        let seconds = time.as_secs_f64().round() as u32;
        self.suspended_seconds = self.suspended_seconds.saturating_add(seconds);
    }
}
