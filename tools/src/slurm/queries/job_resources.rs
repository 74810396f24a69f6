//! What a job asks for and what it has, in Slurm's terms.

use banyan_sched::{Gres, Memory, Per, Sharing};

use super::job::Job;
use super::sizes::Tres;

impl Job {
    /// How many CPUs the job counts in `cores`.
    pub fn cpus_in(&self, cores: u64) -> u64 {
        cores.saturating_mul(self.extras.request.threads_per_core.unwrap_or(1).into())
    }

    /// The fewest CPUs that the job needs on a node.
    pub fn min_cpus(&self) -> u64 {
        let request = &self.extras.request;
        let for_tasks =
            u64::from(request.cpus_per_task) * u64::from(request.tasks_per_node.unwrap_or(1));
        for_tasks.max(request.refinements.min_cpus.unwrap_or(0).into())
    }

    /// What the job asks for. If its memory depends on the nodes, that is known only once it has them.
    pub fn requested(&self) -> Tres {
        let (request, nodes) = (&self.extras.request, u64::from(self.info.nodes));
        let tasks = u64::from(self.info.tasks);
        let gpus = request.gpus.as_ref().map_or(0, |gpus| {
            u64::from(gpus.count)
                * match gpus.per {
                    Per::Job => 1,
                    Per::Node => nodes,
                    Per::Task => tasks,
                }
        });
        let refinements = &request.refinements;
        let counted_tasks = if refinements.overcommits {
            nodes
        } else {
            tasks
        };
        let cpus = (counted_tasks * u64::from(request.cpus_per_task))
            .max(nodes * u64::from(refinements.min_cpus.unwrap_or(1)))
            .max(gpus.saturating_mul(refinements.cpus_per_gpu.unwrap_or(0).into()));
        let memory_mib = match request.memory {
            Memory::Proportional if gpus > 0 && refinements.memory_per_gpu.is_some() => {
                gpus.saturating_mul(refinements.memory_per_gpu.unwrap_or(0))
            }
            Memory::PerNode(size) => size.saturating_mul(nodes),
            Memory::PerCpu(size) => size.saturating_mul(cpus),
            Memory::Proportional | Memory::All => {
                self.extras.held.map_or(0, |held| held.memory_mib)
            }
        };
        self.billed(Tres {
            cpus,
            memory_mib,
            nodes,
            billing: 0,
            gpus,
        })
    }

    /// Sets the billing, which counts whole cores.
    fn billed(&self, tres: Tres) -> Tres {
        let cores = tres.cpus.div_ceil(self.cpus_in(1).max(1));
        let in_cores = Tres {
            cpus: cores,
            ..tres
        };
        let billing = in_cores.billed(&self.extras.billing_weights).billing;
        Tres { billing, ..tres }
    }

    /// What the job was given, if it has started.
    pub fn allocated(&self) -> Option<Tres> {
        self.info.start_time?;
        Some(self.extras.held.map_or_else(
            || self.requested(),
            |held| {
                self.billed(Tres {
                    cpus: self.cpus_in(held.cores),
                    memory_mib: held.memory_mib,
                    nodes: self.info.nodes.into(),
                    billing: 0,
                    gpus: held.gpus,
                })
            },
        ))
    }

    /// What the job was given, or else what it asks for.
    pub fn tres(&self) -> Tres {
        self.allocated().unwrap_or_else(|| self.requested())
    }

    /// The MiB that the job asks for, for each CPU or on each node.
    pub fn min_memory(&self) -> u64 {
        match self.extras.request.memory {
            Memory::PerNode(size) | Memory::PerCpu(size) => size,
            Memory::Proportional => self.requested().memory_mib / u64::from(self.info.nodes.max(1)),
            Memory::All => 0,
        }
    }

    /// The generic resources that the job asks for in total, on each node or for each task.
    pub fn gres_per(&self, per: Per) -> Option<String> {
        let request = &self.extras.request;
        let gpus = request
            .gpus
            .iter()
            .filter(|gpus| gpus.per == per)
            .map(|gpus| Gres {
                name: "gpu".into(),
                model: gpus.model.clone(),
                count: gpus.count.into(),
            });
        let others = request.gres.iter().filter(|_| per == Per::Node).cloned();
        let format = |gres| format!("gres/{}", banyan_jobspec::gres::format(&[gres]));
        let items = Vec::from_iter(gpus.chain(others).map(format));
        (!items.is_empty()).then(|| items.join(","))
    }

    /// The licences that the job asks for.
    pub fn licenses(&self) -> Option<String> {
        let licenses = &self.extras.request.licenses;
        (!licenses.is_empty()).then(|| banyan_jobspec::gres::format(licenses))
    }

    /// The size of the job's burst buffer, as `--bb` takes it.
    pub fn burst_buffer(&self) -> Option<String> {
        Some(format!(
            "capacity={}",
            super::sizes::mebibytes(self.extras.buffer_size?)
        ))
    }

    /// The value of `Exclusive`.
    pub fn exclusive(&self) -> &'static str {
        match self.extras.request.sharing {
            Sharing::Exclusive => "NODE",
            _ if self.extras.request.refinements.owner.is_some() => "USER",
            _ => "NO",
        }
    }

    /// The value of `OverSubscribe`.
    pub fn oversubscribe(&self) -> &'static str {
        match self.exclusive() {
            "NODE" => "NO",
            "NO" if self.extras.request.refinements.oversubscribes => "YES",
            "NO" => "OK",
            user => user,
        }
    }
}
