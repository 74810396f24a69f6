//! How many of a job's tasks fit on one node, and which resources they take there.

use crate::{GPU, Gres, MAX_PER_NODE, Memory, Per, Profile, ResourceRequest, Resources, Sharing};

impl ResourceRequest {
    /// The resources that `tasks` tasks with `gpus` GPUs take on a node of this profile.
    pub fn resources_for(&self, profile: &Profile, tasks: u32, gpus: u32) -> Resources {
        let mut resources = match self.sharing {
            Sharing::Overlap => return Resources::default(),
            Sharing::Exclusive => profile.capacity.clone(),
            Sharing::Shared => Resources {
                cores: self.cores_for(tasks).try_into().unwrap_or(u32::MAX),
                gpus,
                ..Resources::from_gres(&self.gres)
            },
        };
        let capacity = &profile.capacity;
        resources.memory = match self.memory {
            Memory::Proportional => {
                capacity.memory.saturating_mul(resources.cores.into())
                    / u64::from(capacity.cores.max(1))
            }
            Memory::PerNode(_) | Memory::PerCpu(_) => self.min_memory_for(tasks),
            Memory::All => capacity.memory,
        };
        resources
    }

    pub(crate) fn cpus_for(&self, tasks: u32) -> u64 {
        u64::from(tasks) * u64::from(self.cpus_per_task)
    }

    /// The fewest MiB of memory that `tasks` tasks need on one node, whatever the node's size.
    pub(crate) fn min_memory_for(&self, tasks: u32) -> u64 {
        match self.memory {
            Memory::PerNode(memory) => memory,
            Memory::PerCpu(memory) => memory.saturating_mul(self.cpus_for(tasks)),
            Memory::Proportional | Memory::All => 0,
        }
    }

    /// The fewest tasks that the job has on any of its nodes.
    pub(crate) fn min_tasks_per_node(&self) -> u32 {
        (self.tasks_per_node.filter(|_| self.tasks.is_none())).unwrap_or(1)
    }

    /// The fewest GPUs that `tasks` tasks need on one node.
    pub(crate) fn gpus_for(&self, tasks: u32) -> u32 {
        self.gpus.as_deref().map_or(0, |gpus| match gpus.per {
            Per::Job => 1,
            Per::Node => gpus.count,
            Per::Task => gpus.count.saturating_mul(tasks),
        })
    }

    /// Whether the node has enough threads per core, and the requested models of GPUs and generic resources.
    pub(super) fn matches_hardware(&self, profile: &Profile) -> bool {
        profile.threads_per_core >= self.threads_per_core.unwrap_or(1)
            && (self.gpus.iter()).all(|gpus| profile.has_model(GPU, gpus.model.as_deref()))
            && (self.gres.iter()).all(|gres| profile.has_model(&gres.name, gres.model.as_deref()))
    }

    /// The largest number of tasks for which [`Self::resources_for`] fits in `free`.
    pub(super) fn max_tasks_within(&self, profile: &Profile, free: &Resources) -> u32 {
        let capacity = &profile.capacity;
        let is_node_idle = || {
            free.cores >= capacity.cores
                && free.gpus >= capacity.gpus
                && free.others == capacity.others
        };
        let is_short = |gres: &Gres| free.count_of(&gres.name) < gres.count;
        if (self.sharing == Sharing::Exclusive && !is_node_idle())
            || free.gpus < self.gpus_for(1)
            || self.gres.iter().any(is_short)
        {
            return 0;
        }
        let threads = u64::from(self.threads_per_core.unwrap_or(1));
        let cpus_in_memory = match self.memory {
            _ if free.memory >= capacity.memory
                && matches!(self.memory, Memory::Proportional | Memory::All) =>
            {
                u64::MAX
            }
            Memory::Proportional if self.sharing != Sharing::Exclusive => {
                // Find the largest `cores` with `capacity.memory * cores / capacity.cores <= free.memory`,
                // where the division rounds down.
                let parts = (free.memory + 1).saturating_mul(capacity.cores.into());
                parts.saturating_sub(1) / capacity.memory * threads
            }
            Memory::PerNode(memory) if memory <= free.memory => u64::MAX,
            Memory::PerCpu(memory) => free.memory.checked_div(memory).unwrap_or(u64::MAX),
            Memory::Proportional | Memory::PerNode(_) | Memory::All => 0,
        };
        let cpus = cpus_in_memory.min(u64::from(free.cores) * threads);
        let tasks_with_gpus = (self.gpus.as_deref().filter(|gpus| gpus.per == Per::Task))
            .map_or(u32::MAX, |gpus| free.gpus / gpus.count.max(1));
        let max_tasks = MAX_PER_NODE.min(tasks_with_gpus);
        (cpus / u64::from(self.cpus_per_task.max(1))).min(max_tasks.into()) as u32
    }
}
