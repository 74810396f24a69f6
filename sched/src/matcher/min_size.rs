//! Bounds on what a job will hold, for checking it against limits before it has nodes.

use std::collections::BTreeMap;

use super::NodeMatcher;
use crate::amounts::MAX_AMOUNT;
use crate::{
    JobSize, Memory, Node, Per, Profile, ResourceAmounts, ResourceKind, ResourceRequest, Resources,
    Rules, Sharing,
};

/// One profile for each kind of node. Nodes of one kind differ only in name, features, weight and switch.
pub(crate) fn distinct_profiles(nodes: &[Node]) -> Vec<&Profile> {
    let by_kind = nodes.iter().map(|node| {
        let (profile, capacity) = (&*node.profile, &node.profile.capacity);
        let amounts = (
            capacity.cores,
            capacity.gpus,
            capacity.memory,
            &capacity.others,
        );
        let layout = (
            profile.threads_per_core,
            profile.sockets(),
            profile.largest_socket(),
        );
        let details = (profile.details.is_some(), profile.tmp());
        (
            (
                amounts,
                layout,
                details,
                profile.partitions,
                &profile.models,
            ),
            profile,
        )
    });
    let mut distinct = BTreeMap::new();
    distinct.extend(by_kind);
    distinct.into_values().collect()
}

impl ResourceRequest {
    /// The most that the job could get on a node of this profile.
    pub(crate) fn largest_share(&self, profile: &Profile) -> Resources {
        let room = self.room_within(profile, &profile.capacity);
        let wanted = self.tasks.unwrap_or(self.min_tasks_per_node());
        let tasks = room
            .tasks
            .min(wanted)
            .min(self.tasks_per_node.unwrap_or(u32::MAX));
        let gpus = match self.gpus.as_deref() {
            Some(gpus) if gpus.per == Per::Job => gpus.count.min(room.gpus),
            _ => self.gpus_for(tasks),
        };
        match tasks {
            0 => Resources::default(),
            _ => self.resources_for(profile, tasks, gpus),
        }
    }
}

impl NodeMatcher<'_> {
    /// The profiles of the nodes that the job could get in any of these partitions.
    pub fn usable_profiles<'n>(
        &mut self,
        nodes: &'n [Node],
        partitions: &[usize],
        rules: &Rules,
    ) -> Vec<&'n Profile> {
        let names = Vec::from_iter(
            partitions
                .iter()
                .map(|&index| rules.partitions[index].name.clone()),
        );
        let takes_others = self.required().len() < self.max_nodes;
        let mut profiles = Vec::new();
        for choice in self.choices(&names, rules) {
            self.choose(choice, rules);
            let usable = nodes.iter().enumerate().filter(|&(position, node)| {
                (takes_others || self.requires(position))
                    && self.idle_offer(position, node).is_some()
            });
            profiles.extend(usable.map(|(_, node)| &*node.profile));
        }
        profiles
    }

    /// The least that the job holds on any nodes that are like some of `profiles`. Its billing is not set.
    pub fn min_size(&self, profiles: &[&Profile]) -> JobSize {
        use ResourceKind::{Cpus, Gpus, Jobs, Memory as Mib, Nodes};
        let request = self.request;
        let (mut smallest, mut most_tasks, mut most_gpus) = (None::<ResourceAmounts>, 1, 1);
        let mut memory_per_core = u64::MAX;
        let tasks = request.min_tasks_per_node();
        for profile in profiles
            .iter()
            .filter(|profile| request.matches_hardware(profile))
        {
            let (capacity, room) = (
                &profile.capacity,
                request.room_within(profile, &profile.capacity),
            );
            if room.tasks >= tasks {
                let resources = request.resources_for(profile, tasks, request.gpus_for(tasks));
                let own = ResourceAmounts::on_node(&resources);
                let known = smallest.unwrap_or(own);
                smallest = Some(ResourceAmounts::from_fn(|kind| known[kind].min(own[kind])));
                most_tasks =
                    most_tasks.max(room.tasks.min(request.tasks_per_node.unwrap_or(u32::MAX)));
                most_gpus = most_gpus.max(room.gpus);
                memory_per_core =
                    memory_per_core.min(capacity.memory / u64::from(capacity.cores.max(1)));
            }
        }
        let (all_tasks, per_node) = (request.tasks.unwrap_or(0), smallest.unwrap_or_default());
        let nodes = (self.node_count_range().0 as u64)
            .max(all_tasks.div_ceil(most_tasks).into())
            .max(self.job_gpus().div_ceil(most_gpus.into()));
        let mut total = ResourceAmounts::from_fn(|kind| per_node[kind].saturating_mul(nodes));
        if request.sharing != Sharing::Overlap && smallest.is_some() {
            let cores = request.min_cores();
            total[Cpus] = total[Cpus].max(cores);
            total[Gpus] = total[Gpus]
                .max(self.job_gpus())
                .max(request.gpus_for(all_tasks).into());
            let memory = match (request.memory, request.memory_per_gpu()) {
                (_, Some(each)) => each.saturating_mul(total[Gpus]),
                (Memory::Proportional, _) => memory_per_core.saturating_mul(cores),
                (Memory::PerCpu(each), _) => {
                    let cpus = u64::from(request.tasks_with_cpus(all_tasks))
                        * u64::from(request.cpus_per_task);
                    each.saturating_mul(cpus)
                }
                (Memory::PerNode(_) | Memory::All, _) => 0,
            };
            total[Mib] = total[Mib].max(memory);
        }
        (total[Jobs], total[Nodes]) = (1, nodes);
        let total = ResourceAmounts::from_fn(|kind| total[kind].min(MAX_AMOUNT));
        // Some node has at least the average.
        let most_nodes = (self.max_nodes as u64).max(nodes);
        let per_node =
            ResourceAmounts::from_fn(|kind| per_node[kind].max(total[kind] / most_nodes));
        JobSize { total, per_node }
    }
}
