//! What an agent says of its node: all the time, and when it is examined.

use std::time::Duration;

use banyan_api::operations::{Containment, NodeHealth};
use banyan_api::settings::Settings;
use banyan_overlay::frame;
use banyan_sched::{ClusterVersion, Timestamp};
use banyan_store::Hash;
use serde::{Deserialize, Serialize};

/// The release of this binary.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// How a node's agent is equipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outfit {
    /// Whether its state is meant to last, but lies in memory.
    pub is_volatile: bool,
    /// Whether it has a command that reboots the node.
    pub can_reboot: bool,
    /// How often its health script runs, if it has one.
    pub health_interval: Option<Duration>,
}

/// What the kernel says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The load average over a minute.
    pub load: f64,
    /// The memory that could be given out.
    pub available_mib: u64,
}

/// How a node is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vitals {
    /// The agent's boot, and a number that grows within that.
    pub serial: (u64, u64),
    /// The highest that the agent supports.
    pub version: ClusterVersion,
    /// How it is equipped.
    pub outfit: Outfit,
    /// That of its keeper.
    pub containment: Containment,
    /// A recent one.
    pub sample: Sample,
    /// What the health script last said: a failure is a reason to drain the node.
    pub verdict: Option<Result<(), String>>,
}

impl Vitals {
    /// `None` without a health script.
    pub fn health(&self) -> Option<NodeHealth> {
        self.outfit.health_interval.map(|_| match self.verdict {
            None => NodeHealth::Unchecked,
            Some(Ok(())) => NodeHealth::Passed,
            Some(Err(_)) => NodeHealth::Failed,
        })
    }
}

/// What an agent finds when it looks at its node afresh.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Examination {
    /// Its [`RELEASE`].
    pub release: String,
    /// Its wall clock.
    pub clock: Timestamp,
    /// The [`digest`] of the instance's settings as its file has them, if it has a file.
    pub settings: Option<Hash>,
    /// The fanout, if that file names one.
    pub fanout: Option<u32>,
    /// What it can tell is wrong by itself: the check, and the problem.
    pub problems: Vec<(String, String)>,
}

/// Stands for all of the settings that a file always decides.
pub fn digest(settings: &Settings) -> Hash {
    Hash::of(&frame::encode(&Settings {
        fanout: 0,
        recent_jobs: 0,
        ..settings.clone()
    }))
}
