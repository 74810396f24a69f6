//! How many of a job's tasks fit on one node, and which resources they take there.

use crate::fractions::PARTS_PER_CORE;
use crate::{
    GPU, Gres, MAX_OVERCOMMITTED_TASKS, MAX_PER_NODE, Memory, Per, Profile, ResourceKind,
    ResourceRequest, Resources, SHARD, Sharing,
};

/// The most tasks and GPUs of one job that fit on a node.
#[derive(Default)]
pub(super) struct Room {
    pub tasks: u32,
    pub gpus: u32,
}

impl ResourceRequest {
    /// The resources that `tasks` tasks with `gpus` GPUs take on a node of this profile.
    pub fn resources_for(&self, profile: &Profile, tasks: u32, gpus: u32) -> Resources {
        let mut resources = match self.sharing {
            Sharing::Overlap => return Resources::default(),
            Sharing::Exclusive => profile.capacity.clone(),
            Sharing::Shared => Resources {
                cores: (self.cores_with_gpus(tasks, gpus).try_into()).unwrap_or(u32::MAX),
                gpus,
                ..Resources::from_gres(&self.gres)
            },
        };
        let capacity = &profile.capacity;
        resources.memory = match self.memory {
            Memory::Proportional if self.memory_per_gpu().is_none() => {
                capacity.memory.saturating_mul(resources.cores.into()) / self.core_places(capacity)
            }
            Memory::All => capacity.memory,
            _ => self.memory_with_gpus(tasks, gpus),
        };
        if self.sharing == Sharing::Shared {
            let for_sockets = self.cores_for_sockets(profile, tasks).try_into();
            resources.cores = resources.cores.max(for_sockets.unwrap_or(u32::MAX));
        }
        resources.owner = self.refinements.owner;
        if let Some(jobs) = self.refinements.jobs_per_core {
            resources.fractions.core_parts =
                u64::from(resources.cores) * (PARTS_PER_CORE / u64::from(jobs));
        }
        if let Some(count) = self.shards().filter(|_| self.sharing == Sharing::Shared) {
            resources.fractions.shards.insert(0, count);
        }
        resources
    }

    /// Among how many cores of such jobs a node's memory is divided by default.
    fn core_places(&self, capacity: &Resources) -> u64 {
        u64::from(capacity.cores.max(1)) * u64::from(self.refinements.jobs_per_core.unwrap_or(1))
    }

    /// How many shards of one GPU the job needs on each node.
    pub fn shards(&self) -> Option<u64> {
        let mut kinds = self.gres.iter().filter(|_| self.refinements.shares_gpu);
        kinds.find(|gres| gres.name == SHARD).map(|gres| gres.count)
    }

    /// How many CPUs each core counts as.
    pub(super) fn cpus_per_core(&self) -> u32 {
        self.threads_per_core.unwrap_or(1).max(1)
    }

    /// The CPUs that each task has to itself: `cpus_per_task`, or more if that would put too many tasks on a
    /// core.
    pub fn cpus_held_per_task(&self) -> u32 {
        let (cpus, per_core) = (self.cpus_per_task.max(1), self.cpus_per_core());
        match self.refinements.tasks_per_core {
            None => cpus,
            Some(..=1) => cpus.div_ceil(per_core).saturating_mul(per_core),
            Some(tasks) => cpus.max(per_core.div_ceil(tasks)),
        }
    }

    /// How many of a node's `tasks` get CPUs of their own.
    pub(super) fn tasks_with_cpus(&self, tasks: u32) -> u32 {
        match self.refinements.overcommits {
            true => tasks.min(1),
            false => tasks,
        }
    }

    /// The CPUs that the job needs on a node where it has `gpus` GPUs, however few tasks it has there.
    fn min_cpus_with(&self, gpus: u32) -> u64 {
        let for_gpus = u64::from(gpus) * u64::from(self.cpus_per_gpu().unwrap_or(0));
        for_gpus.max(self.refinements.min_cpus.unwrap_or(0).into())
    }

    fn cpus_with_gpus(&self, tasks: u32, gpus: u32) -> u64 {
        (self.cpus_for_tasks(self.tasks_with_cpus(tasks))).max(self.min_cpus_with(gpus))
    }

    /// The fewest cores that `tasks` tasks need, on any number of nodes.
    pub(crate) fn min_cores_for(&self, tasks: u32) -> u64 {
        let cpus = u64::from(self.tasks_with_cpus(tasks)) * u64::from(self.cpus_held_per_task());
        (cpus.max(self.min_cpus_with(self.gpus_for(tasks)))).div_ceil(self.cpus_per_core().into())
    }

    pub(crate) fn cores_with_gpus(&self, tasks: u32, gpus: u32) -> u64 {
        (self.cpus_with_gpus(tasks, gpus)).div_ceil(self.cpus_per_core().into())
    }

    fn cpus_per_gpu(&self) -> Option<u32> {
        self.gpus.as_ref().and(self.refinements.cpus_per_gpu)
    }

    /// The MiB for each GPU, if that is how the job's memory is counted.
    pub fn memory_per_gpu(&self) -> Option<u64> {
        let applies = self.gpus.is_some() && self.memory == Memory::Proportional;
        self.refinements.memory_per_gpu.filter(|_| applies)
    }

    /// The fewest MiB of memory that `tasks` tasks need on one node, whatever the node's size.
    pub(crate) fn min_memory_for(&self, tasks: u32) -> u64 {
        self.memory_with_gpus(tasks, self.gpus_for(tasks))
    }

    fn memory_with_gpus(&self, tasks: u32, gpus: u32) -> u64 {
        match self.memory {
            Memory::PerNode(memory) => memory,
            Memory::PerCpu(memory) => memory.saturating_mul(self.cpus_with_gpus(tasks, gpus)),
            Memory::Proportional => {
                (self.memory_per_gpu().unwrap_or(0)).saturating_mul(gpus.into())
            }
            Memory::All => 0,
        }
    }

    /// The number of tasks that must stay together on a node, because they share one of the job's GPUs.
    pub(super) fn tasks_per_group(&self) -> u32 {
        let is_total = self.gpus.as_ref().is_some_and(|gpus| gpus.per == Per::Job);
        let tasks = self.refinements.tasks_per_gpu.filter(|_| is_total);
        tasks.unwrap_or(1).max(1)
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

    /// Whether the node is of the kind that the job asks for, whatever is free there.
    pub(super) fn matches_hardware(&self, profile: &Profile) -> bool {
        let refinements = &*self.refinements;
        let meets_refinements = || {
            profile.details.is_some()
                && Some(profile.sockets()) >= refinements.min_sockets
                && Some(profile.cores_per_socket()) >= refinements.min_cores_per_socket
                && Some(profile.tmp()) >= refinements.min_tmp
        };
        profile.threads_per_core >= self.threads_per_core.unwrap_or(1)
            && (self.gpus.iter()).all(|gpus| profile.has_model(GPU, gpus.model.as_deref()))
            && (self.gres.iter()).all(|gres| profile.has_model(&gres.name, gres.model.as_deref()))
            && (!self.refinements.is_set() || meets_refinements())
    }

    /// The largest numbers of tasks and GPUs for which [`Self::resources_for`] fits in `free`.
    pub(super) fn room_within(&self, profile: &Profile, free: &Resources) -> Room {
        let (capacity, refinements) = (&profile.capacity, &*self.refinements);
        let is_node_idle = || {
            free.cores >= capacity.cores
                && free.gpus >= capacity.gpus
                && free.others == capacity.others
        };
        let is_short = |gres: &Gres| free.count_of(&gres.name) < gres.count;
        if (self.sharing == Sharing::Exclusive && !is_node_idle())
            || !free.admits(
                refinements.owner,
                refinements.jobs_per_core.is_some(),
                capacity,
            )
            || self.gres.iter().any(is_short)
            || self
                .shards()
                .is_some_and(|count| free.gpu_for_shards(count, capacity).is_none())
        {
            return Room::default();
        }
        let to_share = refinements.jobs_per_core.map(|jobs| Resources {
            cores: free.cores_to_share(jobs, capacity),
            ..free.clone()
        });
        let free = to_share.as_ref().unwrap_or(free);
        let limited = refinements.per_node_limits.map(|most| Resources {
            cores: most[ResourceKind::Cpus].min(free.cores.into()) as u32,
            gpus: most[ResourceKind::Gpus].min(free.gpus.into()) as u32,
            memory: most[ResourceKind::Memory].min(free.memory),
            ..Resources::default()
        });
        let free = limited.as_ref().unwrap_or(free);
        if self.sharing == Sharing::Exclusive
            && (free.cores < capacity.cores || free.gpus < capacity.gpus)
        {
            return Room::default();
        }
        let cpus = self.cpus_within(capacity, free);
        let gpu_limits = [
            cpus.checked_div(self.cpus_per_gpu().unwrap_or(0).into()),
            free.memory.checked_div(self.memory_per_gpu().unwrap_or(0)),
        ];
        let gpus = (gpu_limits.into_iter().flatten()).fold(free.gpus.into(), u64::min) as u32;
        if gpus < self.gpus_for(1) || cpus < refinements.min_cpus.unwrap_or(0).into() {
            return Room::default();
        }
        let for_cpus = match self.tasks_within(profile, cpus, free.cores) {
            // All these tasks share the CPUs of one task, and so its socket.
            1.. if refinements.overcommits => {
                MAX_OVERCOMMITTED_TASKS.min(refinements.tasks_per_socket.unwrap_or(u32::MAX))
            }
            tasks => tasks.min(MAX_PER_NODE.into()) as u32,
        };
        let for_gpus = self.gpus.as_deref().and_then(|wanted| match wanted.per {
            Per::Task => Some(gpus / wanted.count.max(1)),
            Per::Node => Some(refinements.tasks_per_gpu?.saturating_mul(wanted.count)),
            Per::Job => Some(refinements.tasks_per_gpu?.saturating_mul(gpus)),
        });
        let per_socket = refinements.tasks_per_socket;
        let for_sockets = per_socket.map(|tasks| tasks.saturating_mul(profile.sockets()));
        let tasks = (for_gpus.into_iter().chain(for_sockets)).fold(for_cpus, u32::min);
        Room { tasks, gpus }
    }

    /// The most CPUs that fit in `free`, together with the memory that comes with them.
    fn cpus_within(&self, capacity: &Resources, free: &Resources) -> u64 {
        let threads = u64::from(self.cpus_per_core());
        let cpus_in_memory = match self.memory {
            _ if self.memory_per_gpu().is_some() => u64::MAX,
            Memory::Proportional | Memory::All if free.memory >= capacity.memory => u64::MAX,
            Memory::Proportional if self.sharing != Sharing::Exclusive => {
                // Find the largest `cores` with `capacity.memory * cores / capacity.cores <= free.memory`,
                // where the division rounds down.
                let parts = (free.memory + 1).saturating_mul(self.core_places(capacity));
                parts.saturating_sub(1) / capacity.memory * threads
            }
            Memory::PerNode(memory) if memory <= free.memory => u64::MAX,
            Memory::PerCpu(memory) => free.memory.checked_div(memory).unwrap_or(u64::MAX),
            Memory::Proportional | Memory::PerNode(_) | Memory::All => 0,
        };
        cpus_in_memory.min(u64::from(free.cores) * threads)
    }
}
