//! The resources of a host that a launcher has given to an agent. The launcher is whatever starts the agents
//! of an instance inside a job, such as Slurm or another Banyan instance.

use banyan_protocol::topology::Topology;
use banyan_sched::{Environment, GPU, Gres, Hardware};
use serde::{Deserialize, Serialize};

/// The resources that a launcher has given to an agent. Where the launcher names no amount, the agent
/// divides the hardware that it detects with the other agents on its host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LauncherShare {
    /// The number of cores.
    pub cores: Option<u32>,
    /// The number of hardware threads, if the launcher counts those and not cores.
    pub cpus: Option<u32>,
    /// The number of hardware threads in each core.
    pub threads_per_core: Option<u32>,
    /// This agent's memory, in MiB.
    pub memory: Option<u64>,
    /// The memory that all agents on the host have together, in MiB.
    pub node_memory: Option<u64>,
    /// The generic resources, GPUs included.
    pub gres: Option<Vec<Gres>>,
    /// The names of those GPUs, as in `CUDA_VISIBLE_DEVICES` or `ROCR_VISIBLE_DEVICES`.
    pub gpu_names: Vec<String>,
    /// The node's features.
    pub features: Vec<String>,
    /// How many other agents are on the same host.
    pub neighbours: u32,
    /// Of the other agents that detect the same cores and GPUs: how many come before this one, and how many
    /// after it.
    #[serde(rename = "rivals")]
    pub hardware_sharers: [u32; 2],
    /// The variables that describe the enclosing job. They go into
    /// [`NodeContext::allocation`](banyan_protocol::NodeContext::allocation).
    pub allocation: Environment,
}

impl LauncherShare {
    /// Reduces the detected hardware to what this agent may use.
    pub(super) fn restrict(&self, hardware: &mut Hardware, topology: &mut Topology) {
        let [before, after] = self.hardware_sharers;
        let sharers = before + 1 + after;
        // The first agents get the remainder, one each: 8 cores among 3 agents are split as 3, 3 and 2.
        let start_of =
            |total: u32, index: u32| total / sharers * index + index.min(total % sharers);
        let share = |total: u32| start_of(total, before)..start_of(total, before + 1);
        if !hardware.is_declared {
            let threads = hardware.threads_per_core.max(1);
            let given = self.cores.or(self.cpus.map(|cpus| cpus.div_ceil(threads)));
            hardware.cores = given.unwrap_or((share(hardware.cores).len() as u32).max(1));
            hardware.is_declared = true;
        }
        hardware.threads_per_core = self.threads_per_core.unwrap_or(hardware.threads_per_core);
        hardware.memory = self.memory.unwrap_or(
            self.node_memory.unwrap_or(hardware.memory) / u64::from(self.neighbours + 1),
        );
        hardware.features = self.features.clone();
        topology.gpus = match &self.gres {
            Some(gres) => {
                hardware.gres = gres.clone();
                let gpus = gres.iter().find(|resource| resource.name == GPU);
                let count = gpus.map_or(0, |gpus| gpus.count as usize);
                self.gpu_names.iter().take(count).cloned().collect()
            }
            None => share(hardware.gpus)
                .map(|index| topology.gpus[index as usize].clone())
                .collect(),
        };
        hardware.gpus = topology.gpus.len() as u32;
        if hardware.cores as usize != topology.cores.len() {
            (topology.declared, topology.is_shared) = (Some(hardware.cores), true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agents_that_find_the_same_hardware_divide_it() {
        let parts = [[0, 2], [1, 1], [2, 0]].map(|hardware_sharers| {
            let mut hardware = Hardware {
                cores: 8,
                memory: 900,
                gpus: 2,
                ..Hardware::default()
            };
            let mut topology = Topology {
                gpus: vec!["4".into(), "7".into()],
                ..Topology::default()
            };
            LauncherShare {
                neighbours: 2,
                hardware_sharers,
                ..LauncherShare::default()
            }
            .restrict(&mut hardware, &mut topology);
            (hardware.cores, hardware.memory, topology.gpus.concat())
        });
        assert_eq!(
            parts,
            [
                (3, 300, "4".into()),
                (3, 300, "7".into()),
                (2, 300, String::new())
            ]
        );
    }
}
