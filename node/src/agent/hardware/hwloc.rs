//! Reads a machine's cores and memory from an hwloc XML file.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::path::Path;

use banyan_protocol::topology::CpuCore;
use banyan_sched::MAX_CPUS;
use hwloc2::{ObjectType, Topology, TopologyObject};

use super::TopologyFile;
use crate::Error;

/// Loads the file. This changes the environment, so the process must have no other thread yet.
pub fn load(path: &Path) -> Result<TopologyFile, Error> {
    let file = File::open(path).and_then(|file| file.metadata());
    let file = file.map_err(Error::file("read the topology", path))?;
    let malformed = || Error::TopologyMalformed(path.into());
    let topology = file.is_file().then(|| parse(path)).flatten();
    let topology = topology.ok_or_else(malformed)?;
    let threads_of = |kind| -> Vec<Vec<u32>> {
        let objects = topology.objects_with_type(&kind).unwrap_or_default();
        let sets = objects.into_iter().filter_map(|object| object.cpuset());
        let sets = sets.map(|set| set.into_iter().take_while(|&cpu| cpu < MAX_CPUS).collect());
        sets.filter(|threads: &Vec<u32>| !threads.is_empty())
            .collect()
    };
    let sockets = threads_of(ObjectType::Package);
    // The bindings panic if they are asked for the NUMA nodes themselves, which lie outside the tree.
    let all_threads = topology
        .objects_with_type(&ObjectType::PU)
        .unwrap_or_default();
    let with_numa_node =
        |thread: &TopologyObject| Some((thread.os_index(), thread.nodeset()?.into_iter().next()?));
    let numa_nodes = BTreeMap::from_iter(all_threads.into_iter().filter_map(with_numa_node));
    let core = |threads: Vec<u32>| {
        let socket = sockets.iter().position(|cpus| cpus.contains(&threads[0]));
        let socket = socket.unwrap_or(0) as u32;
        let numa_node = numa_nodes.get(&threads[0]).copied().unwrap_or(0);
        CpuCore {
            socket,
            numa_node,
            threads,
        }
    };
    let mut cores = threads_of(ObjectType::Core);
    if cores.is_empty() {
        cores = threads_of(ObjectType::PU);
    }
    if cores.is_empty() {
        return Err(malformed());
    }
    Ok(TopologyFile {
        cores: cores.into_iter().map(core).collect(),
        memory: Some(topology.object_at_root().total_memory() >> 20).filter(|&mib| mib > 0),
    })
}

/// The hwloc bindings can be given a file only through environment variables. The variables are restored
/// afterwards, as the keeper must not inherit them.
fn parse(path: &Path) -> Option<Topology> {
    let settings = [
        ("HWLOC_XMLFILE", path.as_os_str()),
        // Without this, hwloc would silently fall back to the real machine if the file is bad.
        ("HWLOC_COMPONENTS", OsStr::new("xml,stop")),
        ("HWLOC_PLUGINS_PATH", OsStr::new("")),
        ("HWLOC_HIDE_ERRORS", OsStr::new("2")),
    ];
    let before = settings.map(|(name, _)| (name, env::var_os(name)));
    for (name, value) in settings {
        set_env_var(name, Some(value));
    }
    let topology = Topology::new();
    for (name, value) in before {
        set_env_var(name, value.as_deref());
    }
    topology
}

fn set_env_var(name: &str, value: Option<&OsStr>) {
    // SAFETY: the agent has no other thread yet.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}
