//! A job's resource request: nodes, tasks, CPUs, memory, GPUs and licences.

use serde::{Deserialize, Serialize};

use crate::refinements::MAX_LIST_ENTRIES;
use crate::{Constraint, DeviceChoice, Refinements, Sparse, hostlist};

/// The most tasks of one job.
pub const MAX_TASKS: u32 = 10_000_000;
/// The most tasks, and the most GPUs, that one job has on one node.
pub const MAX_PER_NODE: u32 = u16::MAX as u32;
/// The most kinds of generic resources and licences that one job may name.
const MAX_KINDS: usize = 64;

/// The resources that a job asks for, and the nodes that it may take them from.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ResourceRequest {
    /// The number of nodes, or the minimum if `max_nodes` is set. If unset, as many as the tasks need.
    pub nodes: Option<u32>,
    /// The upper end of a range of nodes. The job gets as many as are free when it starts, up to this.
    pub max_nodes: Option<u32>,
    /// The total number of tasks. If unset, each node has `tasks_per_node` tasks, or else one.
    pub tasks: Option<u32>,
    /// The number of tasks on each node. If `tasks` is set, this is only a maximum.
    pub tasks_per_node: Option<u32>,
    /// CPUs for each task. A CPU is a core, unless `threads_per_core` says otherwise.
    pub cpus_per_task: u32,
    /// Use only nodes with at least this many hardware threads per core, and count this many threads of each
    /// core as CPUs.
    pub threads_per_core: Option<u32>,
    /// The memory that the job needs.
    pub memory: Memory,
    /// The GPUs that the job needs.
    pub gpus: Option<Box<Gpus>>,
    /// The generic resources, other than GPUs, that the job needs on each node.
    pub gres: Vec<Gres>,
    /// The licences that the job needs, counted once for the whole job.
    pub licenses: Vec<Gres>,
    /// A hostlist. The job gets all of these nodes, and others if it needs more. If the list has more nodes
    /// than `nodes` or `tasks` allows, the job gets only nodes from the list.
    pub hosts: Option<String>,
    /// If not empty: the exact number of tasks on each node of `hosts`. `hosts` must then name no node twice,
    /// and gives the order of the job's nodes.
    pub host_tasks: Vec<u32>,
    /// A hostlist of nodes that the job must not get.
    pub excluded: Option<String>,
    /// The features that the nodes must have, as the text of a [`Constraint`].
    pub constraint: Option<String>,
    /// Whether other jobs may use the job's nodes too.
    pub sharing: Sharing,
    /// The parts of the request that few jobs use.
    pub refinements: Sparse<Refinements>,
}

impl Default for ResourceRequest {
    fn default() -> Self {
        Self {
            nodes: None,
            max_nodes: None,
            tasks: None,
            tasks_per_node: None,
            cpus_per_task: 1,
            threads_per_core: None,
            memory: Memory::default(),
            gpus: None,
            gres: Vec::new(),
            licenses: Vec::new(),
            hosts: None,
            host_tasks: Vec::new(),
            excluded: None,
            constraint: None,
            sharing: Sharing::default(),
            refinements: Sparse::default(),
        }
    }
}

/// How much memory a job asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Memory {
    /// On each node: `the node's memory × the job's cores there / the node's cores`.
    #[default]
    Proportional,
    /// This many MiB on each node.
    PerNode(u64),
    /// This many MiB for each CPU.
    PerCpu(u64),
    /// All the memory of each node.
    All,
}

impl Memory {
    /// Whether this is an amount of 0. Such a job holds no memory, and its nodes set it no limit.
    pub fn is_zero(self) -> bool {
        matches!(self, Self::PerNode(0) | Self::PerCpu(0))
    }
}

/// The GPUs that a job asks for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gpus {
    /// The number of GPUs.
    pub count: u32,
    /// Whether `count` is for the whole job, for each node or for each task.
    pub per: Per,
    /// The required model, if any.
    pub model: Option<String>,
}

/// What a number of GPUs is counted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Per {
    /// The whole job, with at least one GPU on each node.
    Job,
    /// Each node.
    Node,
    /// Each task.
    Task,
}

/// An amount of a generic resource or of a licence, as in `fpga:2` or `gpu:a100:4`.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gres {
    /// The resource's name.
    pub name: String,
    /// The resource's model. A licence has none.
    pub model: Option<String>,
    /// The number of units.
    pub count: u64,
}

/// Whether a job shares its nodes with other jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Sharing {
    /// Other jobs may use whatever this job leaves free.
    #[default]
    Shared,
    /// The job takes all cores, GPUs and generic resources of its nodes.
    Exclusive,
    /// The job is allocated nothing on its nodes, and so never waits for other jobs to free them.
    Overlap,
}

impl ResourceRequest {
    /// The fewest cores that `tasks` tasks need on one node.
    pub fn cores_for(&self, tasks: u32) -> u64 {
        self.cores_with_gpus(tasks, self.gpus_for(tasks))
    }

    /// Whether the request sets the job's size, through its nodes, tasks, node list or GPUs.
    pub fn has_size(&self) -> bool {
        self.nodes.is_some() || self.tasks.is_some() || self.hosts.is_some() || self.gpus.is_some()
    }

    /// The fewest cores that the job needs, over all its nodes.
    pub(crate) fn min_cores(&self) -> u64 {
        let by_nodes = u64::from(self.nodes.unwrap_or(1))
            .saturating_mul(self.cores_for(self.min_tasks_per_node()));
        by_nodes.max(self.min_cores_for(self.tasks.unwrap_or(0)))
    }

    /// Refuses a request that no nodes could meet. The error is a message for the user.
    pub fn check(&self) -> Result<(), String> {
        let gpus = self.gpus.as_deref();
        let sizes = [
            self.nodes,
            self.max_nodes,
            self.tasks,
            self.tasks_per_node,
            Some(self.cpus_per_task),
            self.threads_per_core,
            gpus.map(|gpus| gpus.count),
        ];
        let mut sizes = sizes.iter().flatten().chain(&self.host_tasks);
        let room = (self.max_nodes.or(self.nodes).zip(self.tasks_per_node))
            .map(|(nodes, tasks)| u64::from(nodes) * u64::from(tasks));
        let message = if sizes.any(|size| !(1..=MAX_TASKS).contains(size)) {
            format!("a job has from 1 to {MAX_TASKS} nodes, tasks, CPUs per task and GPUs")
        } else if self.max_nodes.is_some() && self.nodes.is_none_or(|n| Some(n) > self.max_nodes) {
            "the job's range of nodes must go from the least to the most".into()
        } else if self.tasks.is_some() && self.tasks < self.nodes {
            "the job has fewer tasks than nodes".into()
        } else if let Some((tasks, room)) = self.tasks.zip(room)
            && u64::from(tasks) > room
        {
            format!("the job has {tasks} tasks, but its nodes and tasks per node allow {room}")
        } else if self.tasks.is_none() && room > Some(MAX_TASKS.into()) {
            format!("a job has at most {MAX_TASKS} tasks")
        } else if gpus
            .is_some_and(|wanted| wanted.per == Per::Job && Some(wanted.count) < self.nodes)
        {
            "the job has fewer GPUs than nodes, and each node needs one".into()
        } else if self.gres.len() + self.licenses.len() > MAX_KINDS {
            format!("a job names at most {MAX_KINDS} kinds of resources and licences")
        } else if let Some(name) = duplicate_name(&self.gres).or(duplicate_name(&self.licenses)) {
            format!("the job asks for {name:?} twice")
        } else {
            self.check_constraints()?;
            self.refinements.check(self)?;
            return self.check_hosts();
        };
        Err(message)
    }

    fn check_constraints(&self) -> Result<(), String> {
        let most_nodes = self
            .max_nodes
            .or(self.nodes)
            .into_iter()
            .chain(self.tasks)
            .min();
        for text in self.constraint.iter().chain(&self.refinements.preferred) {
            let counted = text.parse::<Constraint>()?.counted_nodes();
            if let Some(most) = most_nodes.filter(|&most| u64::from(most) < counted) {
                return Err(format!(
                    "{text:?} counts {counted} nodes, but the job has at most {most}"
                ));
            } else if counted > 0 && self.refinements.is_contiguous {
                return Err("--contiguous cannot be combined with counts of features".into());
            }
        }
        Ok(())
    }

    /// Whether the job counts nodes by feature, which cluster version 1 cannot do.
    pub(crate) fn counts_features(&self) -> bool {
        self.constraint
            .as_ref()
            .is_some_and(|text| text.contains('*'))
    }

    fn check_hosts(&self) -> Result<(), String> {
        // With only one list there is nothing to compare, so the list need not be expanded.
        if let (Some(list), None, []) | (None, Some(list), []) =
            (&self.hosts, &self.excluded, &*self.host_tasks)
        {
            return hostlist::check(list).map_err(|error| error.to_string());
        }
        let expand = |list: &Option<String>| {
            hostlist::expand(list.as_deref().unwrap_or_default()).map_err(|error| error.to_string())
        };
        let (mut hosts, excluded) = (expand(&self.hosts)?, expand(&self.excluded)?);
        let named = hosts.len();
        hosts.sort_unstable();
        hosts.dedup();
        let is_named = |name: &&String| hosts.binary_search(name).is_ok();
        if let Some(both) = excluded.iter().find(is_named) {
            return Err(format!("the job both asks for {both} and excludes it"));
        }
        let listed: u64 = self.host_tasks.iter().copied().map(u64::from).sum();
        let is_consistent = [named, hosts.len()] == [self.host_tasks.len(); 2]
            && self.tasks.map(u64::from) == Some(listed)
            && self.nodes.is_none_or(|nodes| nodes as usize == named);
        if listed > 0 && !is_consistent {
            return Err("the job's list of a node for each task does not match its size".into());
        }
        Ok(())
    }
}

impl Refinements {
    /// Refuses values that no nodes could meet, alone or together with the rest of `request`.
    fn check(&self, request: &ResourceRequest) -> Result<(), String> {
        let counts = [
            self.min_sockets,
            self.min_cores_per_socket,
            self.min_cpus,
            self.cpus_per_gpu,
            self.tasks_per_core,
            self.tasks_per_socket,
            self.tasks_per_gpu,
            self.max_threads_per_core,
            self.max_switches,
        ];
        if self.memory_per_gpu == Some(0) {
            return Err("the memory for each GPU must be at least 1 MiB".into());
        }
        let mut counts = counts.iter().flatten().chain(&self.node_counts);
        if counts.any(|count| !(1..=MAX_TASKS).contains(count)) {
            return Err(format!("a job's counts are from 1 to {MAX_TASKS}"));
        }
        self.reservation
            .iter()
            .try_for_each(|name| check_reservation_name(name))?;
        if request
            .shards()
            .is_some_and(|count| count == 0 || request.gpus.is_some())
        {
            return Err("a job asks either for whole GPUs, or for at least one shard".into());
        }
        if self.node_counts.len() > MAX_LIST_ENTRIES || !self.node_counts.is_sorted() {
            return Err(format!(
                "a job lists at most {MAX_LIST_ENTRIES} node counts, in rising order"
            ));
        }
        if !self.device_choices().all(DeviceChoice::is_valid) {
            return Err(format!(
                "a binding has at most {MAX_LIST_ENTRIES} entries, and gives each task something"
            ));
        }
        match (self.tasks_per_gpu, request.gpus.as_deref()) {
            (Some(_), None) => Err("--ntasks-per-gpu needs a number of GPUs, or -n".into()),
            (Some(each), Some(gpus)) if gpus.per == Per::Job => {
                let tasks = u64::from(each) * u64::from(gpus.count);
                match request.tasks.map(u64::from) == Some(tasks) {
                    true => Ok(()),
                    false => Err(format!(
                        "the GPUs and --ntasks-per-gpu call for {tasks} tasks, but -n differs"
                    )),
                }
            }
            _ => Ok(()),
        }
    }
}

/// Refuses a name that could not stand in a list or in a `KEY=VALUE` pair.
pub(crate) fn check_reservation_name(name: &str) -> Result<(), String> {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "_-.+".contains(character);
    match (1..=64).contains(&name.len()) && name.chars().all(is_allowed) && !name.starts_with('-') {
        true => Ok(()),
        false => Err(
            "a reservation's name has 1 to 64 letters, digits and _ - . +, and no - at its start"
                .into(),
        ),
    }
}

fn duplicate_name(list: &[Gres]) -> Option<&str> {
    let names = || list.iter().map(|gres| gres.name.as_str());
    let is_repeat = |&(index, name): &(usize, &str)| names().take(index).any(|other| other == name);
    names().enumerate().find(is_repeat).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cores_of_the_largest_request_saturate() {
        let gpus = Gpus {
            count: MAX_TASKS,
            per: Per::Node,
            model: None,
        };
        let mut request = ResourceRequest {
            nodes: Some(MAX_TASKS),
            gpus: Some(gpus.into()),
            ..ResourceRequest::default()
        };
        request.refinements.cpus_per_gpu = Some(MAX_TASKS);
        assert_eq!((request.check(), request.min_cores()), (Ok(()), u64::MAX));
    }
}
