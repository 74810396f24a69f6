//! Divides the machine's time into five parts that add up to its capacity.

use banyan_sched::ResourceKind;

use super::{ResourceMillis, RowKind, UsageTable};

/// How the time of an instance's own nodes was spent. Only CPUs, memory and GPUs are counted. For each of them,
/// the five other fields add up to `capacity`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MachineTime {
    /// All that the nodes had.
    pub capacity: ResourceMillis,
    /// What jobs were charged for.
    pub allocated: ResourceMillis,
    /// What none of the other parts covers.
    pub idle: ResourceMillis,
    /// What was free on usable nodes while eligible jobs waited.
    pub reserved: ResourceMillis,
    /// What was free on nodes that an operator had drained, or that were rebooting.
    pub maintenance: ResourceMillis,
    /// What was free on nodes that were down or drained by a fault, or while the instance was not running.
    pub down: ResourceMillis,
}

impl MachineTime {
    /// Adds `hours` hours, each of which has these sums of rows. Charges are measured by the nodes and the
    /// rest by the leader, so the parts may overlap. They then take what is left of the capacity in turn.
    fn add_hours(&mut self, hours: u32, sums: &[ResourceMillis; RowKind::ALL.len()]) {
        for resource in ResourceKind::ALL {
            let sum = |kind: RowKind| sums[kind as usize][resource];
            let add = |part: &mut ResourceMillis, amount: u128| {
                part[resource] = part[resource].saturating_add(amount.saturating_mul(hours.into()))
            };
            let mut left = sum(RowKind::Capacity);
            add(&mut self.capacity, left);
            let charged = sum(RowKind::OwnJobs).saturating_add(sum(RowKind::LocalParts));
            for (part, wanted) in [
                (&mut self.allocated, charged),
                (&mut self.down, sum(RowKind::Down)),
                (&mut self.maintenance, sum(RowKind::Maintenance)),
                (&mut self.reserved, sum(RowKind::Reserved)),
                (&mut self.idle, u128::MAX),
            ] {
                add(part, wanted.min(left));
                left -= wanted.min(left);
            }
        }
    }
}

impl UsageTable {
    /// For a report on the machine: its time. Each hour is divided on its own, so the reports of consecutive
    /// periods add up. The work depends on the number of rows, and not on the number of hours.
    pub fn machine_time(&self) -> MachineTime {
        let mut edges = Vec::from_iter(self.rows().flat_map(|(key, totals)| {
            let edges = [(key.hours.first, true), (key.hours.end, false)];
            edges.map(|(hour, begins)| (hour, begins, key.kind, totals.time))
        }));
        edges.sort_unstable_by_key(|&(hour, ..)| hour);
        let (mut machine, mut last) = (MachineTime::default(), 0);
        let mut sums = [ResourceMillis::default(); RowKind::ALL.len()];
        for (hour, begins, kind, time) in edges {
            if hour > last {
                machine.add_hours(hour - last, &sums);
                last = hour;
            }
            for resource in ResourceKind::ALL {
                let sum = &mut sums[kind as usize][resource];
                *sum = match begins {
                    true => sum.wrapping_add(time[resource]),
                    false => sum.wrapping_sub(time[resource]),
                };
            }
        }
        machine
    }
}
