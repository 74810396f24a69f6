//! Nodes as the scheduler sees them.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use banyan_base::NodeId;
use serde::{Deserialize, Serialize};

use crate::{
    Gres, Hardware, KeeperId, MAX_CORES, MAX_CPUS, MAX_PARTITIONS, MAX_PER_NODE, NodeDetails,
    Resources, Rules, hostlist,
};

/// The name under which GPUs are counted.
pub const GPU: &str = "gpu";

/// What a node offers to jobs: its hardware, after the site's rules have been applied.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The node's name.
    pub name: String,
    /// The resources that jobs can have.
    pub capacity: Resources,
    /// The number of hardware threads per core.
    pub threads_per_core: u32,
    /// `None` for a node that cannot run jobs with [`Refinements`](crate::Refinements).
    pub details: Option<NodeDetails>,
    /// The model of each generic resource that has one, by the resource's name. This includes GPUs.
    pub models: BTreeMap<String, String>,
    /// The node's features, sorted.
    pub features: Vec<String>,
    /// Nodes of lower weight are allocated first.
    pub weight: u32,
    /// The index of the node's switch in [`Rules::switches`].
    pub switch: Option<u32>,
    /// A bit mask: bit `i` is set if the node is in partition `i` of [`Rules::partitions`].
    pub partitions: u64,
}

fn gres_entry(gres: &Gres) -> (&str, (u64, Option<String>)) {
    (&gres.name, (gres.count, gres.model.clone()))
}

fn partition_mask(name: &str, rules: &Rules) -> u64 {
    let node_sets = rules.partitions.iter().map(|partition| &partition.nodes);
    let containing = (0..MAX_PARTITIONS)
        .zip(node_sets)
        .filter(|(_, nodes)| nodes.as_ref().is_none_or(|nodes| nodes.contains(name)));
    containing.map(|(index, _)| 1 << index).sum()
}

impl Profile {
    /// Applies the rules that match the node `name` to the hardware that its agent has reported.
    pub fn new(name: &str, hardware: &Hardware, rules: &Rules) -> Self {
        let (given, mut hardware) = (&hardware.gres, hardware.clone());
        let mut gres = BTreeMap::from([(GPU, (hardware.gpus.into(), hardware.gpu_model.take()))]);
        let (mut reserved, mut weight) = (rules.reserved_memory, 1);
        let mut features = hardware.features.clone();
        gres.extend(given.iter().map(gres_entry));
        for rule in rules.nodes.iter().filter(|rule| rule.names.contains(name)) {
            let cores = rule.cores.filter(|_| !hardware.is_declared);
            hardware.cores = cores.unwrap_or(hardware.cores);
            hardware.threads_per_core = rule.threads_per_core.unwrap_or(hardware.threads_per_core);
            hardware.memory = rule.memory.unwrap_or(hardware.memory);
            reserved = rule.reserved_memory.unwrap_or(reserved);
            weight = rule.weight.unwrap_or(weight);
            features.extend(rule.features.iter().cloned());
            gres.extend(rule.gres.iter().map(gres_entry));
        }
        features.sort();
        features.dedup();
        gres.retain(|_, (count, _)| *count > 0);
        let counts = gres.iter().map(|(&name, &(count, _))| (name.into(), count));
        let mut others = BTreeMap::from_iter(counts);
        let gpus = others.remove(GPU).unwrap_or(0);
        let models = (gres.into_iter())
            .filter_map(|(gres_name, (_, model))| Some((gres_name.into(), model?)));
        let mut switches = rules.switches.iter();
        let switch = switches.position(|switch| switch.nodes.contains(name));
        Self {
            name: name.into(),
            capacity: Resources {
                cores: hardware.cores.min(MAX_CORES),
                gpus: gpus.min(MAX_PER_NODE.into()) as u32,
                memory: hardware.memory.saturating_sub(reserved),
                others,
                ..Resources::default()
            },
            threads_per_core: hardware.threads_per_core.max(1),
            details: hardware.details,
            models: models.collect(),
            features,
            weight,
            switch: switch.map(|index| index as u32),
            partitions: partition_mask(name, rules),
        }
    }

    /// Converts the profile of a child's node for use in the parent. `name` is the node's name in the parent,
    /// and `rules` are the parent's. The child's numbers are clamped to the usual limits.
    pub fn for_parent(mut self, name: String, rules: &Rules) -> Self {
        self.capacity.cores = self.capacity.cores.min(MAX_CORES);
        self.capacity.gpus = self.capacity.gpus.min(MAX_PER_NODE);
        (self.capacity.owner, self.capacity.fractions) = Default::default();
        self.features.sort();
        Self {
            threads_per_core: self.threads_per_core.clamp(1, MAX_CPUS),
            switch: None,
            partitions: partition_mask(&name, rules),
            name,
            ..self
        }
    }

    /// Lists the GPUs and other generic resources in `resources`, with the models that this node has.
    pub fn gres(&self, resources: &Resources) -> Vec<Gres> {
        let gpus = (resources.gpus > 0).then_some((GPU, resources.gpus.into()));
        let others = resources.others.iter();
        let others = others.map(|(name, &count)| (&**name, count));
        let to_gres = |(name, count): (&str, u64)| Gres {
            name: name.into(),
            model: self.models.get(name).cloned(),
            count,
        };
        gpus.into_iter().chain(others).map(to_gres).collect()
    }

    /// The number of sockets. It is at least 1, and no more than the cores allow.
    pub fn sockets(&self) -> u32 {
        let detected = self.details.map_or(1, |details| details.sockets);
        detected.min(self.capacity.cores).max(1)
    }

    /// The average number of cores in a socket, rounded down.
    pub fn cores_per_socket(&self) -> u32 {
        self.capacity.cores / self.sockets()
    }

    /// The most cores that one socket may have. It is at least 1.
    pub(crate) fn largest_socket(&self) -> u32 {
        let detected = self.details.map_or(0, |details| details.largest_socket);
        // A node may declare more cores than it has.
        let average = self.capacity.cores.div_ceil(self.sockets());
        detected.clamp(average, self.capacity.cores).max(1)
    }

    /// The size of the file system for temporary files in MiB, or 0 if that is not known.
    pub fn tmp(&self) -> u64 {
        self.details.map_or(0, |details| details.tmp)
    }

    /// Whether the node is in the partition with this index.
    pub fn is_in_partition(&self, partition: usize) -> bool {
        self.partitions >> partition & 1 == 1
    }

    /// Whether the node's generic resource `name` is of the requested model. True if no model is requested.
    pub(crate) fn has_model(&self, name: &str, model: Option<&str>) -> bool {
        model.is_none_or(|wanted| {
            (self.models.get(name)).is_some_and(|actual| actual.eq_ignore_ascii_case(wanted))
        })
    }
}

/// The state of a node at one moment. A list of nodes must be sorted by name, in [natural
/// order](hostlist::natural_order).
#[derive(Clone, Debug)]
pub struct Node {
    /// The node's id.
    pub id: NodeId,
    /// The node's name, capacity and other properties.
    pub profile: Arc<Profile>,
    /// The node's keeper, if the node takes new jobs: the node is up and not drained, and the leader counts
    /// it as usable.
    pub keeper: Option<KeeperId>,
    /// The resources that are not allocated to any job.
    pub free: Resources,
}

impl Node {
    pub(crate) fn takes_jobs(&self) -> bool {
        self.keeper.is_some()
    }

    /// The order in which a list of nodes must be sorted.
    pub(crate) fn by_name(&self, other: &Self) -> Ordering {
        hostlist::natural_order(&self.profile.name, &other.profile.name)
    }
}

/// The index of the node called `name` in a list that is sorted by name.
pub(crate) fn find_node(nodes: &[Node], name: &str) -> Option<usize> {
    let found = nodes.binary_search_by(|node| hostlist::natural_order(&node.profile.name, name));
    found.ok()
}

/// Looks up the instance's nodes for the job table, which stores only their ids.
pub trait NodeCatalog {
    /// The node's profile, unless the node has been removed.
    fn profile(&self, node: NodeId) -> Option<&Arc<Profile>>;

    /// Whether the node's agent and keeper both support cluster version 2.
    fn is_current(&self, node: NodeId) -> bool {
        self.profile(node)
            .is_some_and(|profile| profile.details.is_some())
    }

    /// The node's name, or `?` if the node has been removed.
    fn name(&self, node: NodeId) -> &str {
        self.profile(node).map_or("?", |profile| &profile.name)
    }

    /// The names of several nodes, as a hostlist in the same order.
    fn nodelist(&self, nodes: impl IntoIterator<Item = NodeId>) -> String {
        hostlist::fold(nodes.into_iter().map(|node| self.name(node)))
    }
}
