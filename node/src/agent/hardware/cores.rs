//! Detects cores and their hardware threads from sysfs.

use std::collections::BTreeMap;

use banyan_protocol::topology::CpuCore;

use super::Machine;

impl Machine<'_> {
    pub(super) fn cores(&self) -> Vec<CpuCore> {
        // A core's id is not unique on every architecture, but the list of its threads is.
        let mut cores = BTreeMap::<String, CpuCore>::new();
        for &cpu in &self.allowed_cpus {
            let read = |name| self.read(format!("sys/devices/system/cpu/cpu{cpu}/topology/{name}"));
            let siblings = Some(read("thread_siblings_list")).filter(|list| !list.is_empty());
            let core = cores
                .entry(siblings.unwrap_or(cpu.to_string()))
                .or_insert_with(|| CpuCore {
                    socket: read("physical_package_id").parse().unwrap_or(0),
                    numa_node: self.numa_node(cpu).unwrap_or(0),
                    threads: Vec::new(),
                });
            core.threads.push(cpu);
        }
        let mut cores = Vec::from_iter(cores.into_values());
        cores.sort_by_key(|core| (core.socket, core.threads[0]));
        cores
    }

    fn numa_node(&self, cpu: u32) -> Option<u32> {
        let entries = self.list(&format!("sys/devices/system/cpu/cpu{cpu}"));
        (entries.iter()).find_map(|name| name.strip_prefix("node")?.parse().ok())
    }

    /// The allowed hardware threads that are near the PCI device with this directory in sysfs.
    pub(super) fn cpus_near(&self, device: &str) -> Vec<u32> {
        let list = self.read(format!("{device}/local_cpulist"));
        let ranges = Vec::from_iter(list.split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
        }));
        let is_listed = |cpu: &u32| ranges.iter().any(|range| range.contains(cpu));
        self.allowed_cpus
            .iter()
            .copied()
            .filter(is_listed)
            .collect()
    }
}
