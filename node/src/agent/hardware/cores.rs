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
                    threads: Vec::new(),
                });
            core.threads.push(cpu);
        }
        let mut cores = Vec::from_iter(cores.into_values());
        cores.sort_by_key(|core| (core.socket, core.threads[0]));
        cores
    }
}
