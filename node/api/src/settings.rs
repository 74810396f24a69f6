//! The settings that apply to a whole instance.

use std::time::Duration;

use banyan_sched::{ClusterVersion, Group, Rules, User};
use serde::{Deserialize, Serialize};

use crate::quota::Quotas;

const DEFAULT_OUTPUT_RETENTION: Duration = Duration::from_secs(30 * 86_400);

/// An instance's settings. They are part of the replicated state, and
/// [`Change::Configure`](crate::message::Change::Configure) replaces them as a whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// How many children a node ideally has in the tree, from 2 to [`Self::MAX_FANOUT`].
    pub fanout: u32,
    /// The number of voters, once there are that many nodes: 1, 3 or 5.
    pub council: u32,
    /// The hostlist of the nodes that may vote or own services. `None` means all.
    pub council_nodes: Option<String>,
    /// The names or uids of the users who may control any job, and drain nodes.
    pub operators: Vec<String>,
    /// The groups whose members are operators too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operator_groups: Vec<Group>,
    /// How long a node may take to return from a reboot.
    pub reboot_timeout: Duration,
    /// The longest time for which a running job waits for a node that is down.
    pub node_grace: Duration,
    /// How many bytes of one job's output are stored.
    pub output_limit: u64,
    /// How long stored output is kept after its job has ended, unless [`Rules::retention`] is shorter.
    #[serde(skip_serializing_if = "Settings::is_default_output_retention")]
    pub output_retention: Duration,
    /// What each user may store.
    #[serde(skip_serializing_if = "Quotas::is_default")]
    pub quotas: Quotas,
    /// The absolute path of the program that sends jobs' mail. Without one, jobs send none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail_program: Option<String>,
    /// How many of the latest ended jobs stay in the job table. The simulator lowers it to test the history.
    pub recent_jobs: u32,
    /// How many job ids a new instance skips. The instance inside a requeued job skips those of the job's
    /// earlier attempts. That instance has one voter, so no replica of an older release needs to know this.
    #[serde(skip_serializing_if = "banyan_sched::is_default")]
    pub skipped_ids: u64,
    /// How jobs are scheduled.
    pub rules: Rules,
}

impl Settings {
    /// The largest `fanout`.
    pub const MAX_FANOUT: u32 = 1024;
    /// The allowed values of `council`.
    pub const COUNCIL_SIZES: [u32; 3] = [1, 3, 5];

    /// Whether `retention` is the default of `output_retention`.
    fn is_default_output_retention(retention: &Duration) -> bool {
        *retention == DEFAULT_OUTPUT_RETENTION
    }

    /// Whether `operators` names the user, or `operator_groups` one of the user's groups.
    pub fn has_operator(&self, user: &User) -> bool {
        (self.operators.iter()).any(|operator| user.matches_name_or_uid(operator))
            || self.operator_groups.iter().any(|group| user.is_in(group))
    }

    /// The lowest cluster version that can follow these settings.
    pub fn version(&self) -> ClusterVersion {
        match self.quotas.is_default()
            && self.operator_groups.is_empty()
            && self.mail_program.is_none()
            && Self::is_default_output_retention(&self.output_retention)
        {
            true => self.rules.version(),
            false => ClusterVersion::V2,
        }
    }

    /// The programs that the owners of the services `mail` and `stage` run.
    pub fn site_programs(&self) -> impl Iterator<Item = &String> {
        let buffer = self.rules.burst_buffer.iter();
        let staging = buffer.flat_map(|rules| [&rules.stage_in, &rules.stage_out]);
        self.mail_program.iter().chain(staging)
    }

    /// Every mention of a group: those of the operators, and then those of each partition.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        let partitions = self.rules.partitions.iter();
        let allowed = partitions.flat_map(|partition| &partition.accounting.groups);
        self.operator_groups.iter().chain(allowed)
    }

    /// Like [`Self::groups`], to change them.
    pub fn groups_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        let partitions = self.rules.partitions.iter_mut();
        let allowed = partitions.flat_map(|partition| &mut partition.accounting.groups);
        self.operator_groups.iter_mut().chain(allowed)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fanout: 16,
            council: 3,
            council_nodes: None,
            operators: Vec::new(),
            operator_groups: Vec::new(),
            reboot_timeout: Duration::from_secs(900),
            node_grace: Duration::from_secs(300),
            output_limit: 10 << 20,
            output_retention: DEFAULT_OUTPUT_RETENTION,
            quotas: Quotas::default(),
            mail_program: None,
            recent_jobs: 1024,
            skipped_ids: 0,
            rules: Rules::default(),
        }
    }
}
