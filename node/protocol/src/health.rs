//! What an agent reports about its node: a [`HealthReport`] whenever that changes, and a [`Diagnosis`] on
//! request.

use std::time::Duration;

use banyan_api::operations::{Containment, NodeHealth};
use banyan_api::settings::Settings;
use banyan_base::cbor;
use banyan_sched::{ClusterVersion, Timestamp};
use banyan_store::Hash;
use serde::{Deserialize, Serialize};

/// The release of this binary.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Facts about an agent's setup that the leader needs to know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    /// Whether the agent's state is meant to be durable, but its directory is on a file system in memory.
    pub is_volatile: bool,
    /// Whether the agent has a command that reboots the node.
    pub can_reboot: bool,
    /// How often the agent runs its health script, if it has one.
    pub health_interval: Option<Duration>,
}

/// A node's load and memory, as its kernel reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadSample {
    /// The load average over a minute.
    pub load: f64,
    /// The memory that is available for new processes.
    pub available_mib: u64,
}

/// An agent's report on the condition of its node. The leader keeps the latest one as soft state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthReport {
    /// Orders the reports: the agent's boot number, and a counter that grows during that boot.
    pub serial: (u64, u64),
    /// The highest cluster version that the agent supports.
    pub version: ClusterVersion,
    /// How the agent is set up.
    #[serde(rename = "outfit")]
    pub capabilities: Capabilities,
    /// How the node's keeper confines jobs.
    pub containment: Containment,
    /// A recent sample of load and memory.
    pub sample: LoadSample,
    /// The latest result of the health script. An error is the reason to drain the node.
    #[serde(rename = "verdict")]
    pub script_result: Option<Result<(), String>>,
}

impl HealthReport {
    /// The result of the node's health script, or `None` if it has no such script.
    pub fn health(&self) -> Option<NodeHealth> {
        let interval = self.capabilities.health_interval;
        interval.map(|_| match self.script_result {
            None => NodeHealth::Unchecked,
            Some(Ok(())) => NodeHealth::Passed,
            Some(Err(_)) => NodeHealth::Failed,
        })
    }
}

/// The results of the checks that an agent runs on its node when the leader asks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    /// The agent's [`RELEASE`].
    pub release: String,
    /// The time on the node's wall clock.
    pub clock: Timestamp,
    /// The [`settings_digest`] of the settings in the agent's configuration file, if it has such a file.
    pub settings: Option<Hash>,
    /// The fanout, if that file names one.
    pub fanout: Option<u32>,
    /// The problems that the agent found by itself, each as the name of the check and a description.
    pub problems: Vec<(String, String)>,
}

/// A hash of the settings, for comparing a configuration file with the instance. It leaves out `fanout`,
/// `recent_jobs`, `skipped_ids` and the ids of groups, because the instance's values of those need not come from
/// the file.
pub fn settings_digest(settings: &Settings) -> Hash {
    let mut settings = Settings {
        fanout: 0,
        recent_jobs: 0,
        skipped_ids: 0,
        ..settings.clone()
    };
    settings.groups_mut().for_each(|group| group.gid = None);
    Hash::of(&cbor::encode(&settings))
}
