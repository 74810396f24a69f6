//! [`Overlay`], which joins the peer connections, member list, mesh, tree and tick into one state machine.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::mesh::{self, Mesh};
use crate::net::{self, Address, Channel, Command};
use crate::peers::{self, Peers};
use crate::tick::Ticker;
use crate::tree::{self, Reparent, Tree, TreeContext, TreePosition};
use crate::{
    ConflictingAgent, Contact, Destination, DuplicateIdentity, Edge, Generation, Greeting,
    InstanceId, LeaderHint, MemberList, PageCache, PeerId, RecoverySource, SeedAnswer, WireMessage,
};

/// A timer that fires this late shows that the agent itself did not run.
const PAUSE_THRESHOLD: Duration = Duration::from_millis(250);

/// What the leader gives a node that it lets join the instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeAdmission {
    /// The id that the node is given.
    #[serde(rename = "rank")]
    pub node: NodeId,
    /// The tree's fanout.
    pub fanout: u32,
    /// The leader that admits the node.
    pub leader: LeaderHint,
    /// The node's ideal ancestors and some other nodes. The new node can ask any of these to be its parent
    /// before it has a member list.
    #[serde(rename = "adopters")]
    pub parent_hints: Vec<(NodeId, Contact)>,
}

/// What the overlay tells its owner, which is the code that drives it. `D` is the owner's type for direct
/// messages between two agents.
#[derive(Debug)]
pub enum Event<D> {
    /// A message that the given agent sent with [`Overlay::send_direct`].
    Direct(Contact, D),
    /// A payload that each of these nodes sent with [`Overlay::send`].
    Packet(NodeSet, Bytes),
    /// There is a new path to the root. Any payload that was sent through the tree and is not yet
    /// acknowledged may have been lost.
    Rerouted,
    /// The member list has changed.
    MemberList,
    /// Time for periodic work.
    Tick,
    /// This agent did not run for about this long.
    Paused(Duration),
    /// The answer to [`Overlay::dial_seed`].
    Seed(usize, SeedAnswer),
    /// An agent of this instance, but of another generation, has just been refused.
    GenerationConflict(Box<ConflictingAgent>),
    /// The node named here is alive and has the same peer id as this agent. That node is in the member list
    /// or has run for longer, so this agent is the one that must give way.
    DuplicateIdentity(DuplicateIdentity),
}

#[derive(Serialize, Deserialize)]
enum Message<D> {
    Mesh(mesh::Message),
    Tree(tree::Message),
    Direct(D),
}

impl<D: WireMessage> WireMessage for Message<D> {
    fn channel(&self) -> Channel {
        match self {
            Self::Mesh(message) => message.channel(),
            Self::Tree(message) => message.channel(),
            Self::Direct(message) => message.channel(),
        }
    }

    fn expects_answer(&self) -> bool {
        match self {
            Self::Mesh(message) => message.expects_answer(),
            Self::Tree(message) => message.expects_answer(),
            Self::Direct(message) => message.expects_answer(),
        }
    }
}

/// The parts of the overlay that exist only while the agent has a node id.
struct Admitted {
    mesh: Mesh,
    tree: Tree,
}

/// One agent's part of the overlay. It carries payloads through the tree, and messages directly to other
/// agents. Until [`Self::admit`] gives the agent a node id, only direct messages work.
///
/// It does no I/O. Its owner drives it in a loop:
///
/// 1. Pass network events to [`Self::handle_net`], and call [`Self::handle_timeout`] at the time that
///    [`Self::poll_timeout`] gives.
/// 2. Handle each event from [`Self::poll_event`], and send with [`Self::send`] and [`Self::send_direct`].
/// 3. Call [`Self::flush`], and give the network each command from [`Self::poll_command`].
pub struct Overlay<D> {
    peers: Peers<Message<D>>,
    admitted: Option<Admitted>,
    /// How many times the agent has been given a node id since it started. Each time makes a new `Tree`. This
    /// count is the top 16 bits of that tree's serial numbers, so that they exceed those of all earlier
    /// trees.
    admission_count: u64,
    member_list: MemberList,
    pages: PageCache,
    ticker: Ticker,
    rng: fastrand::Rng,
    events: VecDeque<Event<D>>,
}

impl<D: WireMessage> Overlay<D> {
    /// The overlay of an agent that has no node id yet. `seed` seeds its random choices.
    pub fn new(
        now: Instant,
        peer: PeerId,
        listen: SocketAddr,
        greeting: Greeting,
        pages: PageCache,
        seed: u64,
    ) -> Self {
        Self {
            peers: Peers::new(now, peer, listen, greeting),
            admitted: None,
            admission_count: 0,
            member_list: MemberList::default(),
            pages,
            ticker: Ticker::new(now),
            rng: fastrand::Rng::with_seed(seed),
            events: VecDeque::new(),
        }
    }

    /// Where others can reach this agent, as far as it knows.
    pub fn contact(&self) -> Contact {
        self.peers.contact()
    }

    /// This node's id, once it has been admitted.
    pub fn node_id(&self) -> Option<NodeId> {
        self.tree().map(Tree::node_id)
    }

    /// This agent's copy of the member list.
    pub fn member_list(&self) -> &MemberList {
        &self.member_list
    }

    /// The latest leader that this agent has heard of.
    pub fn leader(&self) -> Option<LeaderHint> {
        self.mesh().map(Mesh::leader)
    }

    /// Whether this node has a path to the root, or is the root.
    pub fn is_attached(&self) -> bool {
        self.tree().is_some_and(Tree::is_attached)
    }

    /// Whether this node is the root.
    pub fn is_root(&self) -> bool {
        self.tree().is_some_and(Tree::is_root)
    }

    /// Whether this agent has no node id, or is searching for a parent because it has none that answers.
    pub fn is_orphaned(&self) -> bool {
        self.tree().is_none_or(Tree::is_orphaned)
    }

    /// Whether the instance is stopping.
    pub fn is_halting(&self) -> bool {
        self.tree().is_some_and(Tree::is_halting)
    }

    /// The edge to this node's parent.
    pub fn parent(&self) -> Option<Edge> {
        self.tree()?.parent()
    }

    /// This node's latest change of parent, while the leader may not have heard of it.
    pub fn recent_reparent(&self, now: Instant) -> Option<Reparent> {
        self.tree()?.recent_reparent(now)
    }

    /// The fanout from which this node computes its ideal parent.
    pub fn fanout(&self) -> Option<u32> {
        self.tree().map(Tree::fanout)
    }

    /// Changes the fanout. The current edges stay until each node has found its new ideal parent.
    pub fn set_fanout(&mut self, fanout: u32) {
        if let Some(admitted) = &mut self.admitted {
            admitted.tree.set_fanout(fanout);
        }
    }

    /// The edges to this node's children.
    pub fn children(&self) -> impl Iterator<Item = Edge> {
        self.tree().into_iter().flat_map(Tree::children)
    }

    /// This node and all nodes below it in the tree.
    pub fn subtree(&self) -> Option<&NodeSet> {
        self.tree().map(Tree::subtree)
    }

    /// The nodes that are up, but have failed a probe and have not refuted the suspicion.
    pub fn suspects(&self) -> NodeSet {
        self.mesh().map(Mesh::suspects).unwrap_or_default()
    }

    /// Whether `node` is suspect and its time to refute the suspicion has run out.
    pub fn is_confirmed_suspect(&self, now: Instant, node: NodeId) -> bool {
        self.mesh().is_some_and(|mesh| mesh.is_confirmed(now, node))
    }

    /// The number of connections that are open or being made.
    pub fn connection_count(&self) -> usize {
        self.peers.connection_count()
    }

    /// Whether there is an open connection to `peer`, and no answer from it is overdue.
    pub fn is_connected(&self, now: Instant, peer: PeerId) -> bool {
        self.peers.is_connected(now, peer)
    }

    /// From now on, talks only to agents of this instance and generation, and to agents that have not joined
    /// an instance. `abandoned` is an earlier generation that an administrator has given up in favour of
    /// `generation`. This agent announces it in the greeting with which each connection begins.
    pub fn set_instance(
        &mut self,
        instance: InstanceId,
        generation: Generation,
        abandoned: Option<Generation>,
    ) {
        self.peers.set_instance(instance, generation, abandoned);
    }

    /// The replica from which this agent's generation was recovered, if the agent knows it.
    pub fn recovery_source(&self) -> Option<RecoverySource> {
        self.peers.greeting().recovery_source
    }

    /// Sets the recovery source that all later greetings announce.
    pub fn set_recovery_source(&mut self, source: Option<RecoverySource>) {
        self.peers.set_recovery_source(source);
    }

    /// Some of the agents of other generations that this agent has met recently.
    pub fn conflicting_agents(&self) -> impl Iterator<Item = &ConflictingAgent> {
        self.peers.conflicting_agents()
    }

    /// Dials each of [`Self::conflicting_agents`]. Each one that is still in another generation gives a new
    /// [`Event::GenerationConflict`].
    pub fn redial_conflicting_agents(&mut self, now: Instant) {
        self.peers.redial_conflicting_agents(now);
    }

    /// Takes the node id in `admission`, and starts to search for a parent. If the agent has that id already,
    /// only the leader and the parent hints are updated.
    pub fn admit(&mut self, now: Instant, admission: NodeAdmission) {
        let (node, leader) = (admission.node, admission.leader);
        if let Some(Admitted { mesh, tree }) = &mut self.admitted
            && tree.node_id() == node
        {
            mesh.update_leader(leader);
            return tree.set_hints(now, admission.parent_hints);
        }
        self.leave(now);
        self.peers.set_node_id(Some(node));
        self.admission_count += 1;
        let position = TreePosition {
            node,
            fanout: admission.fanout.max(2),
            hints: admission.parent_hints,
        };
        let tree = Tree::new(now, position, self.admission_count << 48, self.rng.fork());
        let mesh = Mesh::new(node, self.contact().boot, leader);
        self.admitted = Some(Admitted { mesh, tree });
        self.propagate_timeout_margin();
    }

    /// Gives up the node id and the member list, and tells the parent and the children that their edges have
    /// ended.
    pub fn leave(&mut self, now: Instant) {
        self.flush(now);
        if let Some(admitted) = &mut self.admitted {
            admitted.tree.leave();
        }
        self.handle_tree_outputs(now);
        self.admitted = None;
        self.peers.set_node_id(None);
        self.member_list = MemberList::default();
    }

    /// Makes this node the root for the Raft term `term`. With `None`, it stops being the root.
    pub fn set_leader_term(&mut self, now: Instant, term: Option<u64>) {
        let contact = self.contact();
        let Some(Admitted { mesh, tree }) = &mut self.admitted else {
            return;
        };
        tree.stop_being_root();
        if let Some(term) = term {
            let leader = LeaderHint {
                term,
                node: tree.node_id(),
                contact,
            };
            mesh.become_leader(leader);
            mesh.restart_suspicion_timers(now);
            tree.become_root(leader);
        }
    }

    /// On the root: adopts `member_list` if it is newer, and sends it down the tree.
    pub fn publish_member_list(&mut self, member_list: &MemberList) {
        if member_list.version() > self.member_list.version() {
            self.member_list = member_list.clone();
            self.handle_member_list();
        }
    }

    /// On the root: tells every node that the instance is stopping.
    pub fn halt(&mut self) {
        if let Some(admitted) = &mut self.admitted {
            admitted.tree.halt();
        }
    }

    /// Sends a payload through the tree, which may lose or repeat it. Equal short payloads for the root may
    /// arrive as one, with several senders. A `bulk` payload travels behind other traffic.
    pub fn send(&mut self, to: Destination, payload: Bytes, bulk: bool) {
        if let Some(admitted) = &mut self.admitted {
            admitted.tree.send_packet(to, payload, bulk);
        }
    }

    /// Sends a message straight to another agent.
    pub fn send_direct(&mut self, now: Instant, to: Contact, message: D) {
        self.peers.send(now, to, &Message::Direct(message));
    }

    /// Finds out who listens at `address`. Answered by one [`Event::Seed`] with this `index`.
    pub fn dial_seed(&mut self, now: Instant, index: usize, address: Address) {
        self.peers.dial_seed(now, index, address);
    }

    /// Closes the connections to `peer`, unless the tree uses them.
    pub fn disconnect(&mut self, peer: PeerId) {
        let is_to_peer = |edge: Edge| edge.contact.peer == peer;
        if !self.children().chain(self.parent()).any(is_to_peer) {
            self.peers.disconnect(peer);
        }
    }

    /// Handles an event from the network.
    pub fn handle_net(&mut self, now: Instant, event: net::Event) {
        let contact = self.contact();
        self.peers.handle_event(now, event, &self.member_list);
        self.handle_peer_events(now);
        // An agent that listens on a wildcard address learns its real address from the first remote peer. A
        // leader then announces the new address, and any other node repeats what it has sent to the root.
        if self.contact() != contact {
            match self.tree().and_then(Tree::term) {
                Some(term) => self.set_leader_term(now, Some(term)),
                None if self.is_attached() => self.events.push_back(Event::Rerouted),
                None => {}
            }
        }
    }

    /// Runs the tick and the timeouts that are due.
    pub fn handle_timeout(&mut self, now: Instant) {
        let late = now.saturating_duration_since(self.poll_timeout());
        if late >= PAUSE_THRESHOLD {
            warn!("this agent did not run for {late:.1?}; its node is short of CPU or was paused");
            self.events.push_back(Event::Paused(late));
            if let Some(admitted) = &mut self.admitted {
                admitted.mesh.handle_pause(now);
                admitted.tree.handle_pause(now);
            }
        }
        if let Some(count) = self.ticker.fire(now) {
            self.events.push_back(Event::Tick);
            self.peers.handle_tick(now);
            self.handle_peer_events(now);
            if let Some(Admitted { mesh, tree }) = &mut self.admitted {
                mesh.handle_tick(now, count, &self.member_list);
                let context = TreeContext::new(&self.member_list, mesh, &self.ticker);
                tree.handle_tick(now, &context);
            }
        }
        if let Some(admitted) = &mut self.admitted {
            admitted.mesh.handle_timeout(now, &self.member_list);
            admitted.tree.check_parent_deadline(now);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Instant {
        let mesh = self.mesh().and_then(Mesh::poll_timeout);
        let tree = self.tree().and_then(Tree::poll_timeout);
        let deadlines = mesh.into_iter().chain(tree);
        deadlines.fold(self.ticker.next(), Instant::min)
    }

    /// The next event for the owner.
    pub fn poll_event(&mut self, now: Instant) -> Option<Event<D>> {
        if self.events.is_empty() {
            self.admitted.as_mut()?.tree.propagate_changes();
            self.handle_tree_outputs(now);
        }
        self.events.pop_front()
    }

    /// Sends everything that is queued. Call it after handling all events, to get the largest batches.
    pub fn flush(&mut self, now: Instant) {
        let Some(Admitted { mesh, tree }) = &mut self.admitted else {
            return;
        };
        let context = TreeContext::new(&self.member_list, mesh, &self.ticker);
        tree.flush(now, &context);
        self.handle_tree_outputs(now);
        while let Some(admitted) = &mut self.admitted
            && let Some((to, message)) = admitted.mesh.poll_message(&self.member_list)
        {
            self.peers.send(now, to, &Message::Mesh(message));
        }
    }

    /// The next thing for the network to do.
    pub fn poll_command(&mut self) -> Option<Command> {
        self.peers.poll_command()
    }

    fn tree(&self) -> Option<&Tree> {
        self.admitted.as_ref().map(|admitted| &admitted.tree)
    }

    fn mesh(&self) -> Option<&Mesh> {
        self.admitted.as_ref().map(|admitted| &admitted.mesh)
    }

    fn propagate_timeout_margin(&mut self) {
        if let Some(Admitted { mesh, tree }) = &mut self.admitted {
            mesh.set_timeout_margin(self.peers.timeout_margin());
            tree.set_timeout_margin(self.peers.timeout_margin());
        }
    }

    fn handle_peer_events(&mut self, now: Instant) {
        self.propagate_timeout_margin();
        for event in self.peers.take_events() {
            match event {
                peers::Event::Message(from, message) => self.handle_message(now, from, message),
                peers::Event::Seed(index, answer) => {
                    self.events.push_back(Event::Seed(index, answer))
                }
                peers::Event::GenerationConflict(agent) => {
                    self.events.push_back(Event::GenerationConflict(agent))
                }
                peers::Event::DuplicateIdentity(identity) => {
                    self.events.push_back(Event::DuplicateIdentity(identity))
                }
                peers::Event::ConnectionChanged(peer) => {
                    if let Some(admitted) = &mut self.admitted {
                        admitted.tree.handle_connection_change(peer);
                    }
                }
            }
        }
    }

    fn handle_message(&mut self, now: Instant, from: Contact, message: Message<D>) {
        match (message, &mut self.admitted) {
            (Message::Direct(message), _) => self.events.push_back(Event::Direct(from, message)),
            (Message::Mesh(message), Some(Admitted { mesh, tree })) => {
                let leader = mesh.leader();
                mesh.handle_message(now, from, message, &self.member_list);
                if mesh.leader() != leader {
                    tree.search_now(now);
                }
            }
            (Message::Tree(message), Some(Admitted { mesh, tree })) => {
                let context = TreeContext::new(&self.member_list, mesh, &self.ticker);
                tree.handle_message(now, from, message, &context);
                self.handle_tree_outputs(now);
            }
            (Message::Mesh(_) | Message::Tree(_), None) => {}
        }
    }

    fn handle_member_list(&mut self) {
        self.events.push_back(Event::MemberList);
        if let Some(admitted) = &mut self.admitted {
            admitted.mesh.handle_member_list(&self.member_list);
        }
    }

    fn handle_tree_outputs(&mut self, now: Instant) {
        while let Some(Admitted { mesh, tree }) = &mut self.admitted
            && let Some(output) = tree.poll_output()
        {
            match output {
                tree::Output::Send(to, message) => {
                    self.peers.send(now, to, &Message::Tree(message))
                }
                tree::Output::Deliver { from, payload } => {
                    self.events.push_back(Event::Packet(from, payload))
                }
                tree::Output::Rerouted => self.events.push_back(Event::Rerouted),
                tree::Output::Silent(node) => mesh.probe(now, node, &self.member_list),
                tree::Output::TickPhase(phase) => self.ticker.align(now, phase),
                tree::Output::LeaderHint(leader) if leader.term > mesh.leader().term => {
                    mesh.update_leader(leader);
                    tree.search_now(now);
                }
                tree::Output::LeaderHint(_) => {}
                tree::Output::MemberList(delta) => {
                    self.member_list.apply(delta, &self.pages);
                    self.handle_member_list();
                }
            }
        }
    }
}
