//! Detects the node's cores, memory and GPUs.

mod cores;
mod gpus;
#[cfg(feature = "hwloc")]
mod hwloc;
mod launcher_share;
mod memory;
mod nvidia;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use banyan_protocol::topology::{CpuCore, Topology};
use banyan_sched::{Hardware, MAX_CORES, NodeDetails};
use nix::sys::statvfs::statvfs;

pub use self::launcher_share::LauncherShare;
pub use self::memory::meminfo_kib;
use crate::affinity::Affinity;
use crate::{AgentOptions, Error};

/// The sources from which hardware is detected. Tests supply fake ones.
struct Machine<'a> {
    /// The directory that contains `proc`, `sys` and `dev`.
    base_dir: &'a Path,
    /// The hardware threads that the agent may run on.
    allowed_cpus: Vec<u32>,
    /// Reads the agent's environment.
    env_var: &'a dyn Fn(&str) -> Option<String>,
}

/// The hardware that a topology file describes.
struct TopologyFile {
    cores: Vec<CpuCore>,
    /// In MiB.
    memory: Option<u64>,
}

/// Detects the hardware, and applies the options that override it. The process must have no other thread
/// yet, as loading a topology file changes the environment.
pub fn detect(options: &AgentOptions) -> Result<(Hardware, Topology), Error> {
    let machine = Machine {
        base_dir: Path::new("/"),
        allowed_cpus: Affinity::current_cpus().map_err(Error::system("count the cores"))?,
        env_var: &|name| std::env::var(name).ok(),
    };
    machine.prepare_nvidia();
    let topology_file = options.topology.as_deref().map(load).transpose()?;
    let (mut hardware, mut topology) = machine.detect(options.cores, topology_file);
    if let Some(launcher_share) = &options.launcher_share {
        launcher_share.restrict(&mut hardware, &mut topology);
    }
    // An agent that listens on loopback has all its peers on this host, so they share the cores.
    topology.is_shared |= options.listen.is_loopback();
    Ok((hardware, topology))
}

#[cfg(feature = "hwloc")]
use hwloc::load;

#[cfg(not(feature = "hwloc"))]
fn load(_: &Path) -> Result<TopologyFile, Error> {
    Err(Error::NoHwloc)
}

impl Machine<'_> {
    fn detect(
        &self,
        declared: Option<u32>,
        topology_file: Option<TopologyFile>,
    ) -> (Hardware, Topology) {
        let TopologyFile { mut cores, memory } = topology_file.unwrap_or_else(|| TopologyFile {
            cores: self.cores(),
            memory: None,
        });
        cores.truncate(MAX_CORES as usize);
        let fewest_threads = cores.iter().map(|core| core.threads.len() as u32).min();
        let gpus = self.gpus();
        let mut sockets = BTreeMap::<u32, u32>::new();
        for core in &cores {
            *sockets.entry(core.socket).or_default() += 1;
        }
        let hardware = Hardware {
            cores: declared.unwrap_or(cores.len() as u32),
            is_declared: declared.is_some(),
            threads_per_core: fewest_threads.filter(|_| declared.is_none()).unwrap_or(1),
            memory: memory.unwrap_or_else(|| self.memory()),
            gpus: gpus.names.len() as u32,
            gpu_model: gpus.model,
            details: Some(NodeDetails {
                sockets: sockets.len() as u32,
                largest_socket: sockets.into_values().max().unwrap_or(0),
                tmp: self.tmp_size(),
            }),
            ..Hardware::default()
        };
        let is_allowed = |thread| self.allowed_cpus.binary_search(thread).is_ok();
        let topology = Topology {
            is_foreign: !cores.iter().flat_map(|core| &core.threads).all(is_allowed),
            is_shared: declared.is_some(),
            cores,
            declared,
            gpus: gpus.names,
            gpu_cpus: gpus.cpus,
            is_rocm: gpus.is_rocm,
            is_cuda: gpus.is_cuda,
        };
        (hardware, topology)
    }

    /// The size of the file system that has `$TMPDIR`, or else `/tmp`, in MiB.
    fn tmp_size(&self) -> u64 {
        let directory = (self.env_var)("TMPDIR").filter(|path| !path.is_empty());
        let stats = statvfs(&self.base_dir.join(directory.as_deref().unwrap_or("tmp")));
        stats.map_or(0, |stats| {
            stats.blocks().saturating_mul(stats.fragment_size()) >> 20
        })
    }

    /// Reads and trims a file. Containers hide many of these files, so an unreadable one counts as empty.
    fn read(&self, path: impl AsRef<Path>) -> String {
        let text = fs::read(self.base_dir.join(path)).unwrap_or_default();
        String::from_utf8_lossy(&text).trim().to_owned()
    }

    /// The names in a directory, in natural order.
    fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.base_dir.join(path)).into_iter().flatten();
        let name = |entry: fs::DirEntry| entry.file_name().into_string().ok();
        let mut names = Vec::from_iter(entries.flatten().filter_map(name));
        names.sort_by(|a, b| banyan_sched::hostlist::natural_order(a, b));
        names
    }
}

/// What follows `label` in the line that starts with it.
fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| line.strip_prefix(label))
        .map(str::trim)
}
