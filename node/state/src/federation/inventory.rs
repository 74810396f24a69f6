//! The nodes that a child offers to its parent. The inventory has each node's `Profile`: its name and what it
//! offers to jobs. It is in the parent's log, because it decides which jobs the parent accepts. The nodes'
//! current statuses are soft state of the parent's leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use banyan_api::view::NodeState;
use banyan_base::{NodeId, NodeSet};
use banyan_sched::{
    ClusterVersion, KeeperId, LinkId, Node, NodeCatalog, Profile, Resources, Target, hostlist,
};
use serde::{Deserialize, Serialize};

use super::join::MAX_DEPTH;
use super::messages::PeerMessage;
use crate::State;
use crate::links::{Link, LinkStage};

/// The most nodes that a child offers, including those of its own children. Any more are left out.
const MAX_OFFERED_NODES: usize = 65_536;
const NODES_PER_MESSAGE: usize = 128;

/// The leader's view of each linked instance.
pub type PeerViews = BTreeMap<LinkId, PeerView>;

/// What the leader has last heard from one linked instance. This is soft state.
#[derive(Debug, Default)]
pub struct PeerView {
    /// Whether the instance still answers.
    pub liveness: Liveness,
    /// The [`Link::inventory_version`] that `statuses` refers to.
    pub inventory_version: u64,
    /// The status of each node in [`Link::nodes`], in the same order.
    pub statuses: Vec<NodeStatus>,
    /// How many jobs wait in the instance's queue.
    pub queued: u64,
}

/// How long a linked instance has been silent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Liveness {
    /// The instance has been silent for no longer than a failover takes.
    #[default]
    Alive,
    /// The instance has been silent for longer than a failover takes, and gets no new jobs.
    Silent,
    /// The instance has been silent for so long that its nodes count as down.
    Lost,
}

/// The current status of one node, local or in a child.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Whether the node is up, suspect or down.
    pub state: NodeState,
    /// Whether the node is drained.
    pub drained: bool,
    /// Why the node is drained or down.
    pub reason: Option<String>,
    /// Whether the instance that reads this status may place jobs on the node.
    #[serde(rename = "is_open")]
    pub accepts_jobs: bool,
    /// The node's resources that no job holds.
    pub free: Resources,
}

impl PeerView {
    /// The greatest length of [`Self::statuses`].
    pub const MAX_STATUSES: usize = MAX_OFFERED_NODES;

    /// Whether `statuses` refers to the nodes that `link` has now.
    fn is_current(&self, link: &Link) -> bool {
        (self.inventory_version, self.statuses.len()) == (link.inventory_version, link.nodes.len())
    }
}

impl Link {
    /// The child's nodes with their statuses, from the index `first` on. Without a current `view`, every node
    /// is suspect and accepts no jobs.
    pub(crate) fn node_statuses<'a>(
        &'a self,
        view: Option<&'a PeerView>,
        first: usize,
    ) -> impl Iterator<Item = (&'a Arc<Profile>, NodeStatus)> {
        let liveness = view.map_or(Liveness::Alive, |view| view.liveness);
        let view = view.filter(|view| view.is_current(self));
        let nodes = self.nodes.iter().enumerate().skip(first);
        nodes.map(move |(index, profile)| {
            let mut status = match view {
                Some(view) => view.statuses[index].clone(),
                None => NodeStatus {
                    state: NodeState::Suspect,
                    drained: false,
                    reason: None,
                    accepts_jobs: false,
                    free: Resources::default(),
                },
            };
            status.free.limit_to(&profile.capacity);
            status.accepts_jobs &= liveness == Liveness::Alive && self.stage == LinkStage::Joined;
            if liveness != Liveness::Alive {
                status.state = match liveness {
                    Liveness::Lost => NodeState::Down,
                    _ => NodeState::Suspect,
                };
                status.reason = Some(format!("instance {} is unreachable", self.name));
            }
            (profile, status)
        })
    }

    fn sched_nodes<'a>(&'a self, view: Option<&'a PeerView>) -> impl Iterator<Item = Node> {
        self.node_statuses(view, 0).map(|(profile, status)| Node {
            id: NodeId::from_position(0),
            profile: profile.clone(),
            keeper: status.accepts_jobs.then_some(KeeperId(0)),
            free: status.free,
        })
    }
}

fn sorted_by_name<T>(mut nodes: Vec<T>, name: impl Fn(&T) -> &str) -> Vec<T> {
    nodes.sort_by(|a, b| hostlist::natural_order(name(a), name(b)));
    nodes
}

impl State {
    /// This instance's nodes and its children's, sorted by name, for checking whether a job could ever fit.
    pub fn all_nodes(&self) -> Vec<Node> {
        self.with_child_nodes(self.nodes.sched_nodes(), &PeerViews::new())
    }

    /// Adds the children's nodes to `nodes`, which are this instance's own.
    pub(crate) fn with_child_nodes(
        &self,
        mut nodes: Vec<Node>,
        peer_views: &PeerViews,
    ) -> Vec<Node> {
        let local_count = nodes.len();
        for (id, link) in self.federation.children() {
            nodes.extend(link.sched_nodes(peer_views.get(&id)));
        }
        if nodes.len() == local_count {
            return nodes;
        }
        sorted_by_name(nodes, |node| &node.profile.name)
    }

    /// The places where this instance's jobs can run: its own nodes first, and then each child.
    pub fn targets(&self, usable: &NodeSet, peer_views: &PeerViews) -> Vec<Target> {
        let (mut nodes, subinstance_nodes) = (self.sched_nodes(usable), self.subinstance_nodes());
        for node in &mut nodes {
            node.keeper
                .take_if(|_| subinstance_nodes.contains(&node.id));
        }
        let local = Target {
            link: LinkId::LOCAL,
            prefix: String::new(),
            nodes,
            inventory_version: None,
            queued: Some(0),
        };
        let children = self.federation.children().map(|(id, link)| {
            let view = peer_views.get(&id);
            let is_known =
                |view: &&PeerView| view.is_current(link) || view.liveness != Liveness::Alive;
            Target {
                link: id,
                prefix: format!("{}/", link.name),
                nodes: link.sched_nodes(view).collect(),
                inventory_version: (self.version() >= ClusterVersion::V2)
                    .then_some(link.inventory_version),
                queued: view.filter(is_known).map(|view| view.queued),
            }
        });
        [local].into_iter().chain(children).collect()
    }

    /// The local nodes that run a subinstance which has joined this instance as a child. The subinstance
    /// holds these nodes until the jobs that it was started for have ended. If one of those jobs waited for
    /// these nodes, it would wait for ever.
    fn subinstance_nodes(&self) -> BTreeSet<NodeId> {
        let node_lists = self.federation.children().filter_map(|(_, link)| {
            let job = link
                .enclosing_job
                .filter(|&id| self.jobs.is_subinstance(id))?;
            let layout = &self.jobs.get(job)?.0.attempt()?.layout;
            // The child's enclosing job may be a job of another instance that has the same id, so check that
            // the child has the job's first node.
            let first = self.nodes.profile(layout.nodes().next()?)?;
            let name = format!("{}/{}", link.name, first.name);
            let has_first = link.nodes.iter().any(|profile| profile.name == name);
            has_first.then(|| layout.nodes())
        });
        node_lists.flatten().collect()
    }

    /// The status of one of this instance's own nodes.
    pub(crate) fn node_status(&self, node: NodeId, usable: &NodeSet) -> Option<NodeStatus> {
        let (member, record) = self.nodes.get(node)?;
        let drain = record.drained.as_ref();
        Some(NodeStatus {
            state: match (member.up, usable.contains(node)) {
                (false, _) => NodeState::Down,
                (true, false) => NodeState::Suspect,
                (true, true) => NodeState::Up,
            },
            drained: drain.is_some(),
            reason: drain
                .and_then(|drain| drain.reason.as_ref())
                .or(record.down_reason.as_ref())
                .map(ToString::to_string),
            accepts_jobs: usable.contains(node) && self.available_keeper(node).is_some(),
            free: self.jobs.free_resources(node, &record.profile.capacity),
        })
    }

    /// The status that a parent is told. Nothing of a reserved node is free for its jobs.
    fn offered_status(&self, node: NodeId, usable: &NodeSet) -> Option<NodeStatus> {
        let mut status = self.node_status(node, usable)?;
        if self.jobs.is_reserved(node, self.stamp.wall) {
            status.free = Resources::default();
        }
        Some(status)
    }

    /// The statuses of the nodes that this instance offers to its parent, in the order of the inventory.
    pub fn offered_statuses(&self, usable: &NodeSet, peer_views: &PeerViews) -> Vec<NodeStatus> {
        let Some(child_policy) = self.federation.child_policy() else {
            return Vec::new();
        };
        let local_nodes = self.nodes.sched_nodes();
        let local_statuses = local_nodes
            .iter()
            .filter_map(|node| Some((&node.profile, self.offered_status(node.id, usable)?)));
        let children = self.federation.children();
        let child_statuses =
            children.flat_map(|(id, link)| link.node_statuses(peer_views.get(&id), 0));
        let offered = self.partition_mask(&child_policy.partitions);
        let open = match &self.open_partitions(child_policy)[..] {
            [] => 0,
            names => self.partition_mask(names),
        };
        let nodes = local_statuses.chain(child_statuses).collect();
        let mut nodes = sorted_by_name(nodes, |(profile, _)| &profile.name);
        nodes.retain(|(profile, _)| is_offered(profile, offered));
        nodes.truncate(MAX_OFFERED_NODES);
        let statuses = nodes.into_iter().map(|(profile, status)| NodeStatus {
            accepts_jobs: status.accepts_jobs && profile.partitions & open != 0,
            ..status
        });
        statuses.collect()
    }

    /// A mask with one bit for each named partition. All bits are set if no known partition is named.
    fn partition_mask(&self, names: &[String]) -> u64 {
        let bit = |name: &String| Some(1 << self.settings.rules.partition_index(name)?);
        let mask = names.iter().filter_map(bit).reduce(|all, bit| all | bit);
        mask.unwrap_or(u64::MAX)
    }

    /// Tells the parent which nodes have been added, changed or removed since the last call.
    pub(crate) fn send_inventory(&mut self) {
        let parent = self.federation.parent().filter(|(_, link)| link.is_live());
        let (Some((id, link)), Some(child_policy)) = (parent, self.federation.child_policy())
        else {
            return;
        };
        let offered = self.partition_mask(&child_policy.partitions);
        let mut nodes = Vec::from_iter(self.all_nodes().into_iter().map(|node| node.profile));
        nodes.retain(|profile| is_offered(profile, offered));
        nodes.truncate(MAX_OFFERED_NODES);
        let mut gone = BTreeMap::from_iter(link.nodes.iter().map(|sent| (&*sent.name, sent)));
        let new = nodes
            .iter()
            .filter(|&profile| gone.remove(&*profile.name) != Some(profile));
        let new = Vec::from_iter(new.map(|profile| Profile::clone(profile)));
        let gone = Vec::from_iter(gone.into_keys().map(str::to_owned));
        let gone = gone
            .chunks(NODES_PER_MESSAGE)
            .map(|names| PeerMessage::Nodes(Vec::new(), names.into()));
        let new = new
            .chunks(NODES_PER_MESSAGE)
            .map(|profiles| PeerMessage::Nodes(profiles.into(), Vec::new()));
        for peer_message in gone.chain(new) {
            self.queue_peer_message(id, &peer_message);
            let link = &mut self.federation.links[&id];
            link.inventory_version = link.outbox.queued_count();
        }
        self.federation.links[&id].nodes = Arc::new(nodes);
    }

    /// Sends the parent the nodes' details again, as it has dropped any that came while it had cluster
    /// version 1.
    pub(super) fn resend_details(&mut self, parent: LinkId) {
        for profile in Arc::make_mut(&mut self.federation.links[&parent].nodes) {
            Arc::make_mut(profile).details = None;
        }
        self.send_inventory();
    }

    /// Applies a child's [`PeerMessage::Nodes`]. The child's node `n1` is called `child/n1` here.
    pub(super) fn handle_inventory(&mut self, child: LinkId, new: Vec<Profile>, gone: Vec<String>) {
        let keeps_details = self.version() >= ClusterVersion::V2;
        let (link, rules) = (&mut self.federation.links[&child], &self.settings.rules);
        let rename = |name: &str| format!("{}/{name}", link.name);
        let is_valid = |profile: &Profile| {
            hostlist::check_path(&profile.name).is_ok() && is_offered(profile, u64::MAX)
        };
        let new = new.into_iter().filter(is_valid);
        let new = BTreeMap::from_iter(new.map(|profile| (rename(&profile.name), profile)));
        let gone = BTreeSet::from_iter(gone.iter().map(|name| rename(name)));
        let mut nodes = link.nodes.to_vec();
        nodes.retain(|profile| !gone.contains(&profile.name) && !new.contains_key(&profile.name));
        for (name, mut profile) in new {
            profile.details.take_if(|_| !keeps_details);
            nodes.push(Arc::new(profile.for_parent(name, rules)));
        }
        nodes.truncate(MAX_OFFERED_NODES);
        link.nodes = Arc::new(sorted_by_name(nodes, |profile| &profile.name));
        link.inventory_version = link.received;
    }
}

/// Whether the node is in a partition of the mask, and is not nested too deep to be offered.
fn is_offered(profile: &Profile, partitions: u64) -> bool {
    profile.partitions & partitions != 0 && profile.name.matches('/').count() < MAX_DEPTH
}
