//! Read-only views of the cluster. They take no virtual time and send no messages.

use std::collections::BTreeMap;
use std::ops::Range;

use banyan_agent::Inspection;
use banyan_protocol::hooks::HookKind;
use banyan_state::State;
use banyan_store::Hash;
use bytes::Bytes;

use super::{Config, Sim};
use crate::check::parent_of;
use crate::machine::{StateFiles, node_at};
use crate::{Node, Traffic};

impl Sim {
    /// Every machine of the current instance.
    pub fn all_nodes(&self) -> Range<Node> {
        self.instances[self.current_instance().0].0.clone()
    }

    /// The machines of the current instance whose agent is running.
    pub fn running_nodes(&self) -> impl DoubleEndedIterator<Item = Node> {
        self.all_nodes().filter(|&node| self.is_running(node))
    }

    /// Whether the machine's agent is running. A frozen agent counts.
    pub fn is_running(&self, node: Node) -> bool {
        self.machines[node].has_agent()
    }

    /// Whether the machine has a keeper.
    pub fn has_keeper(&self, node: Node) -> bool {
        self.machines[node].has_keeper()
    }

    /// The result with which the machine's last agent exited. `None` if it still runs or was killed.
    pub fn agent_exit(&self, node: Node) -> Option<&Result<(), String>> {
        self.machines[node].exit.as_ref()
    }

    /// The internal state of the machine's agent, if that is running.
    pub fn inspect(&self, node: Node) -> Option<Inspection<'_>> {
        self.machines[node].inspect()
    }

    pub(crate) fn config(&self) -> &Config {
        &self.shared.config
    }

    pub(crate) fn state_files(&self, node: Node) -> &StateFiles {
        &self.machines[node].disk.files
    }

    /// The replicated state of the machine's agent, if that is running and is a replica.
    pub(crate) fn state_of(&self, node: Node) -> Option<&State> {
        self.inspect(node)?.state
    }

    pub(crate) fn leader_state(&self) -> Option<&State> {
        self.state_of(self.leader()?)
    }

    /// Of the agents that believe they lead, the one with the latest generation and term.
    pub fn leader(&self) -> Option<Node> {
        let leadership = |node| {
            let agent = self.inspect(node)?;
            Some((agent.state?.generation(), agent.leader_term?, node))
        };
        let (_, _, node) = self.all_nodes().filter_map(leadership).max()?;
        Some(node)
    }

    /// Like [`Self::leader`], for a test that knows there is one.
    ///
    /// # Panics
    /// If there is no leader.
    pub fn expect_leader(&self) -> Node {
        self.leader().expect("nobody leads")
    }

    /// The node's parent in the tree, if both ends agree that the edge exists.
    pub fn parent(&self, node: Node) -> Option<Node> {
        parent_of(&self.machines, node)
    }

    /// The machines that are voters in the leader's state, in ascending order. Empty while there is no
    /// leader.
    pub fn voters(&self) -> Vec<Node> {
        let Some(state) = self.leader_state() else {
            return Vec::new();
        };
        let ids = state.nodes().voters().iter();
        let members = ids.filter_map(|id| state.nodes().get(id));
        let mut voters = Vec::from_iter(members.map(|(member, _)| node_at(member.contact.address)));
        voters.sort_unstable();
        voters
    }

    /// Whether the member list of `observer` shows `node` as up.
    pub fn sees_up(&self, observer: Node, node: Node) -> bool {
        self.inspect(observer).is_some_and(|agent| {
            let mut members = agent.overlay.member_list().iter();
            members.any(|(_, member)| member.up && node_at(member.contact.address) == node)
        })
    }

    /// Whether `observer` suspects `node`. Always false unless both agents are running.
    pub fn suspects(&self, observer: Node, node: Node) -> bool {
        let node_id = self.inspect(node).and_then(|agent| agent.overlay.node_id());
        self.inspect(observer)
            .zip(node_id)
            .is_some_and(|(agent, node)| agent.overlay.suspects().contains(node))
    }

    /// How many tasks of the current instance's jobs have started so far, including tasks that ran in other
    /// instances.
    pub fn tasks_started(&self) -> usize {
        self.shared.checker.tasks.count()
    }

    /// The jobs' output files.
    pub fn files(&self) -> &crate::SharedFiles {
        &self.shared.files
    }

    /// The same file system, for a story that changes a job's files behind its back.
    pub fn files_mut(&mut self) -> &mut crate::SharedFiles {
        &mut self.shared.files
    }

    /// How many hooks of a kind have ever started on the machine.
    pub fn hooks_started(&self, node: Node, kind: HookKind) -> usize {
        self.shared.checker.hooks.count(node, kind)
    }

    /// The network traffic of each machine, indexed by [`Node`].
    pub fn traffic(&self) -> &[Traffic] {
        &self.shared.network.traffic
    }

    /// How many connections the machine's agent has, including those still in their handshake.
    pub fn connection_count(&self, node: Node) -> usize {
        self.shared.network.connection_count(node)
    }

    /// The highest revision of the store that a client has been told of.
    pub fn revision(&self) -> u64 {
        self.shared.checker.kvs_history.borrow().revision()
    }

    /// The blobs on the machine's disk.
    pub fn blobs(&self, node: Node) -> &BTreeMap<Hash, Bytes> {
        &self.machines[node].disk.blob_storage.blobs
    }

    /// Logs the leader's jobs and delegations, to help explain a failure.
    pub(crate) fn log_jobs(&self) {
        let Some(state) = self.leader_state() else {
            return;
        };
        let instance = self.current_instance();
        for (id, job) in state.jobs().range(0..u64::MAX) {
            let spec = state
                .jobs()
                .definition(job)
                .map(|definition| definition.spec);
            tracing::info!("{instance:?} has job {id}: {job:?} {spec:?}");
        }
        for delegation in state.jobs().delegations() {
            tracing::info!("{instance:?} has {delegation:?}");
        }
    }

    /// Whether the machine's disk has a replica of the log.
    pub(crate) fn has_log(&self, node: Node) -> bool {
        self.state_files(node).log.is_some()
    }

    /// Whether the machine's disk has the id of an instance.
    pub(crate) fn has_instance_id(&self, node: Node) -> bool {
        self.state_files(node).node_meta.instance.is_some()
    }

    /// How many founders are listed as Raft members but have never joined.
    pub(crate) fn absent_founders(&self) -> u32 {
        self.leader_state().map_or(0, |state| {
            let members = state.council().members().values();
            members.filter(|member| member.peer.is_none()).count() as u32
        })
    }

    /// Whether every seed has the instance id on its disk.
    pub(crate) fn is_founded(&self) -> bool {
        let mut seeds = self.all_nodes().take(self.config().seed_nodes);
        seeds.all(|node| self.has_instance_id(node))
    }
}
