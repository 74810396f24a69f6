//! Finds out what the node has.

mod cores;
mod given;
mod gpus;
#[cfg(feature = "hwloc")]
mod hwloc;
mod memory;
mod nvidia;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;

use banyan_sched::{Hardware, MAX_CORES};

pub use self::given::Given;
pub use self::memory::kibibytes;
use crate::driver::affinity::Affinity;
use crate::driver::{AgentOptions, Error};
use crate::topology::{Core, Topology};

/// What can be learned of a machine. Tests make one up.
struct Machine<'a> {
    /// Where `proc`, `sys` and `dev` are.
    root: &'a Path,
    /// The hardware threads that the agent may run on.
    allowed: Vec<u32>,
    /// Reads the agent's environment.
    variable: &'a dyn Fn(&str) -> Option<String>,
}

/// What a topology file says.
struct Description {
    cores: Vec<Core>,
    /// In MiB.
    memory: Option<u64>,
}

/// No other thread may exist yet.
pub fn survey(options: &AgentOptions) -> Result<(Hardware, Topology), Error> {
    let machine = Machine {
        root: Path::new("/"),
        allowed: Affinity::own().map_err(Error::system("count the cores"))?,
        variable: &|name| std::env::var(name).ok(),
    };
    machine.prepare_nvidia();
    let description = options.topology.as_deref().map(load).transpose()?;
    let (mut hardware, mut topology) = machine.survey(options.cores, description);
    if let Some(given) = &options.given {
        given.narrow(&mut hardware, &mut topology);
    }
    // Such an agent can reach only those on its own host.
    topology.is_shared |= options.listen.is_loopback();
    Ok((hardware, topology))
}

#[cfg(feature = "hwloc")]
use hwloc::load;

#[cfg(not(feature = "hwloc"))]
fn load(_: &Path) -> Result<Description, Error> {
    Err(Error::NoHwloc)
}

impl Machine<'_> {
    fn survey(
        &self,
        declared: Option<u32>,
        description: Option<Description>,
    ) -> (Hardware, Topology) {
        let Description { mut cores, memory } = description.unwrap_or_else(|| Description {
            cores: self.cores(),
            memory: None,
        });
        cores.truncate(MAX_CORES as usize);
        let fewest_threads = cores.iter().map(|core| core.threads.len() as u32).min();
        let gpus = self.gpus();
        let hardware = Hardware {
            cores: declared.unwrap_or(cores.len() as u32),
            is_declared: declared.is_some(),
            threads_per_core: fewest_threads.filter(|_| declared.is_none()).unwrap_or(1),
            memory: memory.unwrap_or_else(|| self.memory()),
            gpus: gpus.names.len() as u32,
            gpu_model: gpus.model,
            ..Hardware::default()
        };
        let is_allowed = |thread| self.allowed.binary_search(thread).is_ok();
        let topology = Topology {
            is_foreign: !cores.iter().flat_map(|core| &core.threads).all(is_allowed),
            is_shared: declared.is_some(),
            cores,
            declared,
            gpus: gpus.names,
            is_rocm: gpus.is_rocm,
            is_cuda: gpus.is_cuda,
        };
        (hardware, topology)
    }

    /// Containers hide much, so a file that cannot be read counts as empty.
    fn read(&self, path: impl AsRef<Path>) -> String {
        let text = fs::read(self.root.join(path)).unwrap_or_default();
        String::from_utf8_lossy(&text).trim().to_owned()
    }

    /// The names in a directory, in order.
    fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(path))
            .into_iter()
            .flatten()
            .flatten();
        let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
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
