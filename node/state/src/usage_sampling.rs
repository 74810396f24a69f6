//! Tells the usage totals what the nodes and the running jobs are doing now.
//!
//! The state does not change between entries. So a sample that is taken just *before* an entry is right for
//! all the time since the previous entry, however long. Entries that follow closely on a sample take none.

use std::time::Duration;

use banyan_api::usage::{UsageCursor, UsagePage, UsageRequest};
use banyan_base::NodeSet;
use banyan_sched::{ClusterVersion, Reservation, ResourceAmounts, ResourceKind, Resources, Stamp};

use crate::{BlobResult, DrainUntil, Fetch, MachineLevels, Reboot, State};

/// The least time between samples.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(10);
/// A sample looks at every node, so the time between samples is also at least this much for each node.
const SAMPLE_INTERVAL_PER_NODE: Duration = Duration::from_micros(100);
/// The leader causes a sample at least this often. The time from the last sample to an outage counts as down.
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(600);

fn add_to(level: &mut ResourceAmounts, resources: &Resources) {
    for (kind, amount) in [
        (ResourceKind::Cpus, resources.cores.into()),
        (ResourceKind::Memory, resources.memory),
        (ResourceKind::Gpus, resources.gpus.into()),
    ] {
        level[kind] = level[kind].saturating_add(amount);
    }
}

impl State {
    /// Takes a sample if one is due. Call it before an entry changes anything.
    pub(crate) fn sample_machine(&mut self) {
        let interval = SAMPLE_INTERVAL_PER_NODE * self.nodes.all().len() as u32;
        let elapsed = self.usage.time_since_sample(self.stamp.uptime);
        if self.version() >= ClusterVersion::V2
            && elapsed.is_none_or(|elapsed| elapsed >= interval.max(MIN_SAMPLE_INTERVAL))
        {
            let levels = self.machine_levels();
            self.usage.sample(self.stamp, levels, &mut self.new_blobs);
        }
    }

    /// Whether there has been no sample for so long that the leader should propose an entry.
    pub(crate) fn is_sample_overdue(&self, now: Stamp) -> bool {
        let elapsed = self.usage.time_since_sample(now.uptime);
        elapsed.is_some_and(|elapsed| elapsed >= MAX_SAMPLE_INTERVAL)
    }

    fn machine_levels(&self) -> MachineLevels {
        let mut levels = MachineLevels::default();
        let is_wanted =
            (self.jobs).has_jobs_waiting_for_resources(&self.settings.rules, self.stamp.uptime);
        let [mut in_reservations, mut in_maintenance] = <[NodeSet; 2]>::default();
        for Reservation { spec, nodes, .. } in self.jobs.reservations() {
            if spec.cores_per_node.is_none() && spec.times.span_at(self.stamp.wall).is_some() {
                *(if spec.is_maintenance {
                    &mut in_maintenance
                } else {
                    &mut in_reservations
                }) |= nodes;
            }
        }
        for (node, record) in self.nodes.records() {
            let capacity = &record.profile.capacity;
            add_to(&mut levels.capacity, capacity);
            let is_rebooting = matches!(self.reboots.get(&node), Some(Reboot::Issued { .. }));
            let level = match &record.drained {
                _ if is_rebooting => &mut levels.maintenance,
                _ if !self.nodes.is_up(node) => &mut levels.down,
                Some(drain) if drain.is_fault || drain.until == DrainUntil::Healthy => {
                    &mut levels.down
                }
                Some(_) => &mut levels.maintenance,
                None if in_maintenance.contains(node) => &mut levels.maintenance,
                None if is_wanted || in_reservations.contains(node) => &mut levels.reserved,
                None => continue,
            };
            add_to(level, &self.jobs.free_resources(node, capacity));
        }
        levels
    }

    /// Answers [`Query::Usage`](banyan_api::message::Query::Usage).
    pub(crate) fn usage_page(
        &self,
        request: &UsageRequest,
        from: &UsageCursor,
        now: Stamp,
        fetch: Fetch,
    ) -> BlobResult<UsagePage> {
        let running = self.jobs.running_charges(now.uptime);
        let levels = || self.machine_levels();
        self.usage.page(request, from, now, running, levels, fetch)
    }
}
