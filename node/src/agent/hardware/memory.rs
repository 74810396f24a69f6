//! Detects how much memory the agent and its tasks may use.

use std::path::Path;

use super::{Machine, field};

/// The amount with this label in the text of `/proc/meminfo`.
pub fn meminfo_kib(info: &str, label: &str) -> Option<u64> {
    field(info, label)?.strip_suffix(" kB")?.parse().ok()
}

impl Machine<'_> {
    /// The machine's memory or the lowest cgroup limit, whichever is less, in MiB.
    pub(super) fn memory(&self) -> u64 {
        let kib = meminfo_kib(&self.read("proc/meminfo"), "MemTotal:");
        let groups = self.read("proc/self/cgroup");
        let limits = groups.lines().filter_map(|line| self.cgroup_limit(line));
        let lowest_kib = limits.map(|bytes| bytes >> 10).chain(kib).min();
        lowest_kib.unwrap_or(0) >> 10
    }

    /// The lowest limit in bytes of the cgroup in this line of `/proc/self/cgroup` and of its ancestors.
    fn cgroup_limit(&self, line: &str) -> Option<u64> {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let path = |group| Path::new(mount).join(group).join(file);
        let limit = |group| self.read(path(group)).parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    }
}
