//! The record of why a node is drained.

use serde::{Deserialize, Serialize};

use crate::NodeReason;

/// Why a node is drained, and what ends the drain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    /// The reason that `banyan nodes` shows.
    pub reason: Option<NodeReason>,
    /// What ends the drain, besides an operator.
    #[serde(default)]
    pub until: DrainUntil,
    /// Whether a fault caused the drain, so that the node's time counts as down and not as maintenance. It is
    /// set from cluster version 2 on.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub is_fault: bool,
}

/// What ends a [`Drain`]. An operator's `undrain` always does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum DrainUntil {
    /// Only an operator ends the drain.
    #[default]
    Undrained,
    /// The drain ends when the node's health script passes.
    Healthy,
    /// The drain ends when the node is back from its reboot.
    Rebooted,
}

impl Drain {
    pub(crate) fn new(reason: NodeReason, until: DrainUntil) -> Self {
        Self {
            reason: Some(reason),
            until,
            is_fault: false,
        }
    }
}
