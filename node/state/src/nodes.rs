//! The nodes of the instance: the member list that all agents have, and the details that only replicas have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use banyan_api::message::{Error, ErrorKind};
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{ClusterMember, Contact, MAX_NODES, MemberList, PeerId};
use banyan_protocol::JoinRequest;
use banyan_protocol::health::HealthReport;
use banyan_sched::{
    Hardware, KeeperId, Node, NodeCatalog, NodeDetails, Profile, Resources, Rules, hostlist,
};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;
use crate::{Drain, NodeReason};

/// What the replicas know of a node in addition to its [`ClusterMember`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeRecord {
    /// The hardware that the node's agent has detected.
    pub hardware: Hardware,
    /// The node as the scheduler sees it, derived from the hardware and the instance's rules.
    pub profile: Arc<Profile>,
    /// The process id of the node's agent.
    pub pid: u32,
    /// The keeper that the node had when it was last marked up.
    pub keeper: Option<KeeperId>,
    /// Present while the node is drained.
    pub drained: Option<Drain>,
    /// Why the node is down.
    pub down_reason: Option<NodeReason>,
}

/// A node to be marked up. Part of [`Command::NodesUp`](crate::Command::NodesUp).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeUp {
    /// The node's id.
    #[serde(rename = "rank")]
    pub node: NodeId,
    /// The peer id, boot number and address of the node's agent.
    pub contact: Contact,
    /// The keeper that now runs on the node.
    pub keeper: KeeperId,
    /// The node's details, which are stored from cluster version 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<NodeDetails>,
}

/// The latest health report of each node. This is the leader's soft state.
pub type HealthReports = BTreeMap<NodeId, HealthReport>;

/// The result of checking a [`JoinRequest`].
#[derive(Debug, PartialEq)]
pub enum JoinCheck {
    /// The member list already has this boot of the agent, under this name and with this node id.
    AlreadyMember(NodeId),
    /// The agent would be admitted.
    Allowed,
    /// The requested name belongs to this node, which is up and has another agent at another address.
    NameInUse(NodeId),
    /// The agent can never be admitted. The message says why.
    Refused(String),
}

/// All of the instance's own nodes, which can be looked up by node id, by peer id and by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeTable {
    #[serde(rename = "roster")]
    member_list: MemberList,
    records: OrdMap<NodeId, NodeRecord>,
    by_peer: OrdMap<PeerId, NodeId>,
    /// All nodes, in the natural order of their names.
    by_name: Arc<Vec<NodeId>>,
    all: NodeSet,
    up: NodeSet,
    voters: NodeSet,
}

impl NodeCatalog for NodeTable {
    fn profile(&self, node: NodeId) -> Option<&Arc<Profile>> {
        self.records.get(&node).map(|record| &record.profile)
    }
}

impl NodeTable {
    /// All nodes, sorted by name, for checking whether a job could ever fit. No node in the result has a
    /// keeper or free resources.
    pub fn sched_nodes(&self) -> Vec<Node> {
        let node = |&node_id: &NodeId| {
            Some(Node {
                id: node_id,
                profile: self.records.get(&node_id)?.profile.clone(),
                keeper: None,
                free: Resources::default(),
            })
        };
        self.by_name.iter().filter_map(node).collect()
    }

    /// The member list, of which every agent gets a copy.
    pub fn member_list(&self) -> &MemberList {
        &self.member_list
    }

    /// Every node.
    pub fn all(&self) -> &NodeSet {
        &self.all
    }

    /// The nodes that are not down.
    pub fn up(&self) -> &NodeSet {
        &self.up
    }

    /// The nodes that are marked down.
    pub fn down(&self) -> NodeSet {
        &self.all - &self.up
    }

    /// Whether the node exists, and is not down.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.up.contains(node)
    }

    /// Whether the agent has a node, and that node is not down.
    pub fn is_peer_up(&self, peer: PeerId) -> bool {
        self.node_of_peer(peer).is_some_and(|node| self.is_up(node))
    }

    /// The peer id, boot number and address of a node's agent.
    pub fn contact(&self, node: NodeId) -> Option<Contact> {
        Some(self.member_list.get(node)?.contact)
    }

    /// A node's entry in the member list, and its record.
    pub fn get(&self, node: NodeId) -> Option<(&ClusterMember, &NodeRecord)> {
        Some((self.member_list.get(node)?, self.records.get(&node)?))
    }

    /// Every node with its record.
    pub(crate) fn records(&self) -> impl Iterator<Item = (NodeId, &NodeRecord)> {
        self.records.iter().map(|(&node, record)| (node, record))
    }

    /// The keeper that the node had when it was last marked up.
    pub(crate) fn keeper(&self, node: NodeId) -> Option<KeeperId> {
        self.get(node)?.1.keeper
    }

    /// A node's name, or `?` if it has been removed.
    pub fn name(&self, node: NodeId) -> &str {
        self.member_list
            .get(node)
            .map_or("?", |member| &member.name)
    }

    /// The names of `nodes`, as a hostlist.
    pub fn hostlist(&self, nodes: &NodeSet) -> String {
        hostlist::fold(self.sorted_by_name(nodes).map(|node| self.name(node)))
    }

    /// The ids in `nodes`, in the natural order of the nodes' names.
    pub(crate) fn sorted_by_name(&self, nodes: &NodeSet) -> impl Iterator<Item = NodeId> {
        let all = self.by_name.iter().copied();
        all.filter(|&node| nodes.contains(node))
    }

    /// The node of an agent.
    pub fn node_of_peer(&self, peer: PeerId) -> Option<NodeId> {
        self.by_peer.get(&peer).copied()
    }

    /// The node with this name.
    pub fn find(&self, name: &str) -> Result<NodeId, Error> {
        if let Ok(position) = self.position(name) {
            return Ok(self.by_name[position]);
        }
        let message = match name.split_once('/') {
            Some((child, _)) => format!(
                "{name:?} is no node of this instance's own; do that in the child {child:?}"
            ),
            None => format!("there is no node {name:?}; `banyan nodes` lists them"),
        };
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// The nodes of a hostlist.
    pub fn find_all(&self, hosts: &str) -> Result<NodeSet, Error> {
        let names = hostlist::expand(hosts).map_err(Error::refused)?;
        names.iter().map(|name| self.find(name)).collect()
    }

    /// Checks whether the requesting agent can join under the name that it asks for.
    pub fn check_join(&self, request: &JoinRequest) -> JoinCheck {
        let JoinRequest { name, contact, .. } = request;
        let with_member = |node| Some((node, self.member_list.get(node)?));
        let same_peer = self.node_of_peer(contact.peer).and_then(with_member);
        let same_name = self.find(name).ok().and_then(with_member);
        let is_elsewhere =
            |known: Contact| known.peer != contact.peer && known.address != contact.address;
        if let Err(error) = hostlist::check_name(name) {
            return JoinCheck::Refused(error.to_string());
        }
        match (same_peer, same_name) {
            (Some((_, member)), _) if member.contact.boot > contact.boot => {
                JoinCheck::Refused(format!(
                    "the state directory is a copy of that of {}, which has started again since; empty it, and this node joins as itself",
                    member.name
                ))
            }
            (Some((node, member)), _)
                if member.contact.boot == contact.boot && member.name == *name =>
            {
                JoinCheck::AlreadyMember(node)
            }
            (_, Some((node, member))) if member.up && is_elsewhere(member.contact) => {
                JoinCheck::NameInUse(node)
            }
            (None, None) if self.all.len() >= MAX_NODES as usize => {
                JoinCheck::Refused(format!("the instance is at its limit of {MAX_NODES} nodes"))
            }
            _ => JoinCheck::Allowed,
        }
    }

    /// Adds an agent to the member list, or updates its entry. A node whose agent has restarted stays up, so
    /// that a quick restart disturbs nothing. [`Self::check_join`] must have allowed the request.
    pub(crate) fn admit(&mut self, request: JoinRequest, rules: &Rules) {
        let JoinRequest { name, contact, .. } = request;
        let same_peer = self.node_of_peer(contact.peer);
        let node = same_peer
            .or(self.find(&name).ok())
            .unwrap_or_else(|| self.lowest_free_id());
        let up = same_peer.is_some() && self.up.contains(node);
        let hardware = Hardware {
            details: self.details(node),
            ..request.hardware
        };
        let record = NodeRecord {
            profile: Arc::new(Profile::new(&name, &hardware, rules)),
            hardware,
            pid: request.pid,
            ..self.records.get(&node).cloned().unwrap_or_default()
        };
        self.remove_from_indices(node);
        let position = self.position(&name).unwrap_or_else(|position| position);
        Arc::make_mut(&mut self.by_name).insert(position, node);
        let member = ClusterMember {
            name,
            contact,
            up,
            voter: self.voters.contains(node),
        };
        self.member_list.set(node, Some(member));
        self.records.insert(node, record);
        self.by_peer.insert(contact.peer, node);
        self.all.insert(node);
        if !up {
            self.up.remove(node);
        }
    }

    pub(crate) fn remove(&mut self, node: NodeId) {
        self.remove_from_indices(node);
        self.member_list.set(node, None);
        self.records.remove(&node);
        for set in [&mut self.all, &mut self.up, &mut self.voters] {
            set.remove(node);
        }
    }

    /// Whether the node is already up with this contact and keeper, so that marking it up is a no-op.
    pub fn is_marked_up(&self, node_up: &NodeUp) -> bool {
        self.get(node_up.node).is_some_and(|(member, record)| {
            member.up && member.contact == node_up.contact && record.keeper == Some(node_up.keeper)
        })
    }

    /// Whether the member list has this boot of this agent under this node id.
    pub fn is_listed(&self, node_up: &NodeUp) -> bool {
        let NodeUp { node, contact, .. } = *node_up;
        self.contact(node)
            .is_some_and(|listed| (listed.peer, listed.boot) == (contact.peer, contact.boot))
    }

    /// Marks a node up. Its agent must [be in the member list](Self::is_listed).
    pub(crate) fn mark_up(&mut self, node_up: &NodeUp) {
        self.member_list.update(node_up.node, |member| {
            (member.up, member.contact) = (true, node_up.contact)
        });
        self.update(node_up.node, |record| {
            (record.keeper, record.down_reason) = (Some(node_up.keeper), None)
        });
        self.up.insert(node_up.node);
    }

    /// The details that were last stored for the node.
    pub fn details(&self, node: NodeId) -> Option<NodeDetails> {
        self.records.get(&node)?.hardware.details
    }

    /// Stores the details of a node. Returns whether they have changed.
    pub(crate) fn set_details(&mut self, node: NodeId, details: Option<NodeDetails>) -> bool {
        let is_new = self.details(node) != details;
        if is_new {
            self.update(node, |record| {
                record.hardware.details = details;
                Arc::make_mut(&mut record.profile).details = details;
            });
        }
        is_new
    }

    pub(crate) fn mark_down(&mut self, node: NodeId, reason: &NodeReason) {
        self.member_list.update(node, |member| member.up = false);
        self.update(node, |record| record.down_reason = Some(reason.clone()));
        self.up.remove(node);
    }

    pub(crate) fn update(&mut self, node: NodeId, change: impl FnOnce(&mut NodeRecord)) {
        self.records.get_mut(&node).map(change);
    }

    /// Recomputes each node's profile, after a change of the rules.
    pub(crate) fn apply_rules(&mut self, rules: &Rules) {
        for node in self.all.clone().iter() {
            let name = self.name(node).to_owned();
            self.update(node, |record| {
                record.profile = Arc::new(Profile::new(&name, &record.hardware, rules))
            });
        }
    }

    /// The node of each agent in `peers`. Agents that are not in the member list are skipped.
    pub(crate) fn nodes_of_peers(&self, peers: BTreeSet<PeerId>) -> NodeSet {
        NodeSet::from_iter(peers.into_iter().filter_map(|peer| self.node_of_peer(peer)))
    }

    pub(crate) fn set_voters(&mut self, peers: BTreeSet<PeerId>) {
        let voters = self.nodes_of_peers(peers);
        for node in self.voters.iter().chain(voters.iter()) {
            self.member_list
                .update(node, |member| member.voter = voters.contains(node));
        }
        self.voters = voters;
    }

    /// The nodes that vote.
    pub fn voters(&self) -> &NodeSet {
        &self.voters
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let counts = [self.records.len(), self.by_peer.len(), self.by_name.len()];
        ensure(
            counts == [self.all.len(); 3],
            "the indices of the nodes differ in size",
        )?;
        ensure(
            (&self.up - &self.all).is_empty() && (&self.voters - &self.all).is_empty(),
            "an unknown node is up or votes",
        )?;
        let is_indexed = |node: NodeId| {
            self.get(node).is_some_and(|(member, _)| {
                self.all.contains(node)
                    && self.node_of_peer(member.contact.peer) == Some(node)
                    && member.up == self.up.contains(node)
                    && member.voter == self.voters.contains(node)
            })
        };
        if let Some(NodeId(node)) = self.by_name.iter().find(|&&node| !is_indexed(node)) {
            return Err(format!(
                "the member list and the indices disagree about node {node}"
            ));
        }
        let is_before =
            |&a: &NodeId, &b: &NodeId| hostlist::natural_order(self.name(a), self.name(b)).is_lt();
        ensure(
            self.by_name.is_sorted_by(is_before),
            "the nodes are not sorted by name",
        )
    }

    /// The index of the name in `by_name`, or else the index at which it would be inserted.
    fn position(&self, name: &str) -> Result<usize, usize> {
        self.by_name
            .binary_search_by(|&node| hostlist::natural_order(self.name(node), name))
    }

    fn lowest_free_id(&self) -> NodeId {
        let count = self.all.len() as u32;
        let has_holes = self.all.last().is_some_and(|last| last.0 >= count);
        let hole = || (0..count).find(|&id| !self.all.contains(NodeId(id)));
        NodeId(has_holes.then(hole).flatten().unwrap_or(count))
    }

    /// Removes the node from `by_peer` and `by_name`.
    fn remove_from_indices(&mut self, node: NodeId) {
        if let Some(member) = self.member_list.get(node) {
            self.by_peer.remove(&member.contact.peer);
            if let Ok(position) = self.position(&member.name) {
                Arc::make_mut(&mut self.by_name).remove(position);
            }
        }
    }
}
