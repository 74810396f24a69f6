//! Looking at the cluster from outside, which takes no time and disturbs nothing.

use std::collections::BTreeMap;
use std::ops::Range;

use banyan_node::core::Inspection;
use banyan_node::hooks::HookKind;
use banyan_store::Hash;
use bytes::Bytes;

use super::Net;
use crate::check::parent_of;
use crate::machine::node_at;
use crate::{Node, Traffic};

impl Net {
    /// Every machine of the instance.
    pub fn all(&self) -> Range<Node> {
        self.sites[self.site().0].0.clone()
    }

    /// The machines that have an agent.
    pub fn running(&self) -> impl DoubleEndedIterator<Item = Node> {
        self.all().filter(|&node| self.is_running(node))
    }

    /// Whether the machine has an agent.
    pub fn is_running(&self, node: Node) -> bool {
        self.machines[node].has_agent()
    }

    /// Whether the machine has a keeper.
    pub fn has_keeper(&self, node: Node) -> bool {
        self.machines[node].has_keeper()
    }

    /// How the machine's last agent ended, if it did so by itself.
    pub fn exit(&self, node: Node) -> Option<&Result<(), String>> {
        self.machines[node].exit.as_ref()
    }

    /// The insides of the machine's agent.
    pub fn inspect(&self, node: Node) -> Option<Inspection<'_>> {
        self.machines[node].inspect()
    }

    /// The agent that leads in the latest term, if any leads.
    pub fn leader(&self) -> Option<Node> {
        let claim = |node| {
            self.inspect(node)
                .and_then(|agent| Some((agent.state?.generation, agent.leads_in?, node)))
        };
        self.all().filter_map(claim).max().map(|(_, _, node)| node)
    }

    /// The leader.
    ///
    /// # Panics
    /// If there is none.
    pub fn root(&self) -> Node {
        self.leader().expect("nobody leads")
    }

    /// The node's parent, if both hold the edge.
    pub fn parent(&self, node: Node) -> Option<Node> {
        parent_of(&self.machines, node)
    }

    /// The voters, as the leader knows them. None while nobody leads.
    pub fn voters(&self) -> Vec<Node> {
        let Some(state) = self.leader().and_then(|leader| self.inspect(leader)?.state) else {
            return Vec::new();
        };
        let members = state
            .nodes
            .voters()
            .iter()
            .filter_map(|rank| state.nodes.get(rank));
        let mut voters: Vec<_> = members
            .map(|(member, _)| node_at(member.contact.address))
            .collect();
        voters.sort_unstable();
        voters
    }

    /// Whether the roster of `observer` has `node` as up.
    pub fn sees_up(&self, observer: Node, node: Node) -> bool {
        self.inspect(observer).is_some_and(|agent| {
            agent
                .overlay
                .roster()
                .iter()
                .any(|(_, member)| member.up && node_at(member.contact.address) == node)
        })
    }

    /// Whether `observer` suspects `node`, whose agent runs.
    pub fn suspects(&self, observer: Node, node: Node) -> bool {
        let rank = self.inspect(node).and_then(|agent| agent.overlay.rank());
        self.inspect(observer)
            .zip(rank)
            .is_some_and(|(agent, rank)| agent.overlay.suspects().contains(rank))
    }

    /// How many tasks of the instance's jobs have ever started, wherever that was.
    pub fn tasks_started(&self) -> usize {
        self.shared.ledger.tasks.count()
    }

    /// The jobs' output files.
    pub fn files(&self) -> &crate::SharedFiles {
        &self.shared.files
    }

    /// How many hooks of a kind have ever started on the machine.
    pub fn hooks_started(&self, node: Node, kind: HookKind) -> usize {
        self.shared.ledger.stays.count(node, kind)
    }

    /// What each machine has had to handle.
    pub fn traffic(&self) -> &[Traffic] {
        &self.shared.network.traffic
    }

    /// The connections that the machine's agent has, or is making.
    pub fn connection_count(&self, node: Node) -> usize {
        self.shared.network.connection_count(node)
    }

    /// The highest revision of the store that a client has been told of.
    pub fn revision(&self) -> u64 {
        self.shared.ledger.history.borrow().revision()
    }

    /// The blobs on the machine's disk.
    pub fn blobs(&self, node: Node) -> &BTreeMap<Hash, Bytes> {
        &self.machines[node].disk.shelf.blobs
    }

    /// Logs what the leader has of jobs and loans.
    pub(crate) fn log_jobs(&self) {
        let Some(state) = self.leader().and_then(|leader| self.inspect(leader)?.state) else {
            return;
        };
        for (id, job) in state.jobs.range(0..u64::MAX) {
            let spec = state.jobs.submitted(job).map(|of| of.spec);
            tracing::info!("{:?} has job {id}: {job:?} {spec:?}", self.site());
        }
        (state.jobs.loans()).for_each(|loan| tracing::info!("{:?} has {loan:?}", self.site()));
    }

    /// Whether the machine's disk has a copy of the log.
    pub(crate) fn holds_log(&self, node: Node) -> bool {
        self.machines[node].disk.files.log.is_some()
    }

    /// How many founders have a seat in the council that they never took.
    pub(crate) fn absent_founders(&self) -> u32 {
        let state = self.leader().and_then(|leader| self.inspect(leader)?.state);
        let seats = state
            .iter()
            .flat_map(|state| state.council.seats().values());
        seats.filter(|seat| seat.peer.is_none()).count() as u32
    }

    /// Whether every seed has the instance on its disk.
    pub(crate) fn is_founded(&self) -> bool {
        let mut seeds = self.machines[self.all()]
            .iter()
            .take(self.shared.config.seeds);
        seeds.all(|machine| machine.disk.files.memory.instance.is_some())
    }
}
