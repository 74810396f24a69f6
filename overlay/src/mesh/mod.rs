//! The failure detector: SWIM among a few neighbours.
//!
//! On each tick a node probes one neighbour. If no answer comes, the node probes again and asks the target's
//! other neighbours to try too. If that also fails, the node gossips a suspicion to all nodes, and the
//! suspect can refute it. The same gossip spreads the news of who leads.

mod gossip;
mod rings;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use gossip::{GossipEntry, GossipTable, MergeOutcome};
use rings::Neighbours;
pub(crate) use rings::splitmix64;
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::net::Channel;
use crate::{Contact, MemberList, WireMessage};

/// How long a probe waits for an answer before other nodes are asked to try.
const DIRECT_TIMEOUT: Duration = Duration::from_millis(250);
/// How much longer the probe then waits before its target becomes a suspect.
const INDIRECT_TIMEOUT: Duration = Duration::from_millis(500);
/// How many of a silent node's other neighbours are asked to probe it.
const INDIRECT_PROBERS: usize = 3;
/// The largest factor by which an agent lengthens its timeouts when it finds that it is itself slow.
const MAX_HEALTH_MULTIPLIER: u32 = 5;
const MAX_GOSSIP_PER_MESSAGE: usize = 4096;

/// The leader of a Raft term, as far as an agent has heard.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaderHint {
    /// The Raft term.
    pub term: u64,
    /// The leader's node id.
    #[serde(rename = "rank")]
    pub node: NodeId,
    /// The identity and address of the leader's agent.
    pub contact: Contact,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// Asks for an `Ack`. In an indirect probe, `on_behalf` is the agent that asked the sender to probe. The
    /// `Ack` echoes that field, so the sender need not remember who asked. `digest` is a hash of the sender's
    /// gossip.
    Probe {
        on_behalf: Option<Contact>,
        digest: u64,
    },
    /// The answer of `node` to a `Probe`.
    Ack {
        #[serde(rename = "rank")]
        node: NodeId,
        on_behalf: Option<Contact>,
        digest: u64,
    },
    /// Asks the receiver to probe the given agent on the sender's behalf.
    #[serde(rename = "PleaseProbe")]
    IndirectProbe(Contact),
    /// The given node has answered the indirect probe that the receiver asked for.
    #[serde(rename = "Reached")]
    IndirectAck(NodeId),
    Gossip {
        leader: Option<LeaderHint>,
        #[serde(rename = "rumours")]
        entries: Vec<GossipEntry>,
    },
}

impl WireMessage for Message {
    fn channel(&self) -> Channel {
        if matches!(self, Self::Gossip { .. }) {
            Channel::Control
        } else {
            Channel::Datagram
        }
    }

    fn expects_answer(&self) -> bool {
        matches!(self, Self::Probe { .. })
    }
}

/// A probe that has not been answered yet.
struct Probe {
    target: Contact,
    /// Whether the direct probe has timed out, and other nodes have been asked to try.
    indirect: bool,
    deadline: Instant,
}

/// This agent's part of the failure detector. It only reports suspects: the leader marks nodes down.
pub struct Mesh {
    node: NodeId,
    boot: u64,
    /// This node's neighbours, cached with the member list version that they were computed from.
    neighbours: (u64, Neighbours),
    probes: BTreeMap<NodeId, Probe>,
    gossip: GossipTable,
    leader: LeaderHint,
    /// The factor on all timeouts, like the local health multiplier of Lifeguard, an extension of SWIM. It
    /// rises when this agent runs late or is accused, and falls by one on each tick.
    health_multiplier: u32,
    timeout_margin: Duration,
    /// The nodes whose gossip entries have changed, and are yet to be sent to the neighbours.
    unsent: BTreeSet<NodeId>,
    is_leader_unsent: bool,
    outbox: VecDeque<(Contact, Message)>,
}

impl Mesh {
    pub fn new(node: NodeId, boot: u64, leader: LeaderHint) -> Self {
        Self {
            node,
            boot,
            neighbours: Default::default(),
            probes: BTreeMap::new(),
            gossip: GossipTable::default(),
            leader,
            health_multiplier: 1,
            timeout_margin: Duration::ZERO,
            unsent: BTreeSet::new(),
            is_leader_unsent: false,
            outbox: VecDeque::new(),
        }
    }

    pub fn leader(&self) -> LeaderHint {
        self.leader
    }

    pub fn set_timeout_margin(&mut self, margin: Duration) {
        self.timeout_margin = margin;
    }

    pub fn is_suspect(&self, node: NodeId) -> bool {
        self.gossip.is_suspect(node)
    }

    pub fn suspects(&self) -> NodeSet {
        self.gossip.suspects()
    }

    pub fn is_confirmed(&self, now: Instant, node: NodeId) -> bool {
        self.gossip
            .is_confirmed(now, node, |usual| self.scale_timeout(usual))
    }

    /// Adopts `leader` if its term is newer, and then passes it on to the neighbours.
    pub fn update_leader(&mut self, leader: LeaderHint) {
        if leader.term > self.leader.term {
            self.leader = leader;
            self.is_leader_unsent = true;
        }
    }

    /// Announces this agent as the leader. Unlike [`Self::update_leader`] it also accepts the current term,
    /// as a leader may learn its own address during its term.
    pub fn become_leader(&mut self, leader: LeaderHint) {
        if leader.term >= self.leader.term {
            (self.leader, self.is_leader_unsent) = (leader, true);
        }
    }

    /// Probes `node`, unless a probe of it is under way. The tree also uses this, when a parent or child
    /// falls silent.
    pub fn probe(&mut self, now: Instant, node: NodeId, member_list: &MemberList) {
        if let Some(member) = member_list.get(node)
            && member.up
            && node != self.node
            && !self.probes.contains_key(&node)
        {
            let probe = Probe {
                target: member.contact,
                indirect: false,
                deadline: now + self.scale_timeout(DIRECT_TIMEOUT),
            };
            self.probes.insert(node, probe);
            self.send_probe(member.contact, None);
        }
    }

    pub fn handle_tick(&mut self, now: Instant, tick: u64, member_list: &MemberList) {
        self.health_multiplier = (self.health_multiplier - 1).max(1);
        if let Some(successor) = self.neighbours(member_list).successor(tick) {
            self.probe(now, successor, member_list);
        }
    }

    /// Handles a pause in which this agent did not run. Hearing nothing from other nodes during the pause
    /// does not show that they have failed.
    pub fn handle_pause(&mut self, now: Instant) {
        self.health_multiplier = (self.health_multiplier + 2).min(MAX_HEALTH_MULTIPLIER);
        self.probes.clear();
        self.restart_suspicion_timers(now);
    }

    pub fn restart_suspicion_timers(&mut self, now: Instant) {
        self.gossip.restart_suspicion_timers(now);
    }

    pub fn handle_member_list(&mut self, member_list: &MemberList) {
        self.gossip.prune(member_list);
    }

    pub fn handle_message(
        &mut self,
        now: Instant,
        from: Contact,
        message: Message,
        member_list: &MemberList,
    ) {
        match message {
            Message::Probe { on_behalf, digest } => {
                let ack = Message::Ack {
                    node: self.node,
                    on_behalf,
                    digest: self.digest(),
                };
                self.send(from, ack);
                self.sync_gossip(from, digest);
            }
            Message::Ack {
                node,
                on_behalf,
                digest,
            } => {
                self.probes.remove(&node);
                if let Some(asker) = on_behalf {
                    self.send(asker, Message::IndirectAck(node));
                }
                self.sync_gossip(from, digest);
            }
            Message::IndirectProbe(target) => self.send_probe(target, Some(from)),
            Message::IndirectAck(node) => _ = self.probes.remove(&node),
            Message::Gossip { leader, entries } => {
                if let Some(leader) = leader {
                    self.update_leader(leader);
                }
                let outdated: Vec<_> = entries
                    .into_iter()
                    .filter_map(|entry| self.merge_gossip(now, entry, member_list))
                    .collect();
                self.send_gossip(from, None, &outdated);
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, member_list: &MemberList) {
        let due = self.probes.extract_if(.., |_, probe| probe.deadline <= now);
        for (node, mut probe) in Vec::from_iter(due) {
            let target = probe.target;
            if probe.indirect {
                self.suspect(now, node, target.boot, member_list);
                continue;
            }
            self.send_probe(target, None);
            let mut others = Neighbours::of(node, member_list).all();
            others.retain(|&other| other != self.node && !self.is_suspect(other));
            let helpers = others.iter().filter_map(|&other| member_list.get(other));
            for helper in helpers.take(INDIRECT_PROBERS) {
                self.send(helper.contact, Message::IndirectProbe(target));
            }
            probe.indirect = true;
            probe.deadline = now + self.scale_timeout(INDIRECT_TIMEOUT);
            self.probes.insert(node, probe);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.probes.values().map(|probe| probe.deadline).min()
    }

    /// The next message to send. All gossip that has changed since the last call goes out in one batch.
    pub fn poll_message(&mut self, member_list: &MemberList) -> Option<(Contact, Message)> {
        if self.is_leader_unsent || !self.unsent.is_empty() {
            let changed = Vec::from_iter(std::mem::take(&mut self.unsent));
            let leader = std::mem::take(&mut self.is_leader_unsent).then_some(self.leader);
            let neighbours = self.neighbours(member_list).all();
            for neighbour in neighbours.iter().filter_map(|&node| member_list.get(node)) {
                self.send_gossip(neighbour.contact, leader, &changed);
            }
        }
        self.outbox.pop_front()
    }

    fn neighbours(&mut self, member_list: &MemberList) -> &Neighbours {
        let version = member_list.version();
        if self.neighbours.0 != version {
            self.neighbours = (version, Neighbours::of(self.node, member_list));
        }
        &self.neighbours.1
    }

    fn scale_timeout(&self, usual: Duration) -> Duration {
        usual * self.health_multiplier + self.timeout_margin
    }

    /// A hash of the suspicions and the leader's term. Two agents with different digests exchange gossip.
    fn digest(&self) -> u64 {
        self.gossip.digest() ^ self.leader.term
    }

    fn send(&mut self, to: Contact, message: Message) {
        self.outbox.push_back((to, message));
    }

    fn send_probe(&mut self, target: Contact, on_behalf: Option<Contact>) {
        let digest = self.digest();
        self.send(target, Message::Probe { on_behalf, digest });
    }

    /// Sends `peer` the leader and all suspicions if the digests differ, as one side has missed some gossip.
    fn sync_gossip(&mut self, peer: Contact, their_digest: u64) {
        if their_digest != self.digest() {
            let suspects = Vec::from_iter(self.suspects().iter());
            self.send_gossip(peer, Some(self.leader), &suspects);
        }
    }

    fn send_gossip(&mut self, peer: Contact, leader: Option<LeaderHint>, nodes: &[NodeId]) {
        let gossip = |leader, entries| Message::Gossip { leader, entries };
        if leader.is_some() {
            self.send(peer, gossip(leader, Vec::new()));
        }
        for batch in nodes.chunks(MAX_GOSSIP_PER_MESSAGE) {
            let entries = batch.iter().filter_map(|&node| self.gossip.get(node));
            self.send(peer, gossip(None, entries.cloned().collect()));
        }
    }

    /// Starts or joins a suspicion of `node`, whose agent with the boot number `boot` has answered neither
    /// direct nor indirect probes.
    fn suspect(&mut self, now: Instant, node: NodeId, boot: u64, member_list: &MemberList) {
        if let Some(member) = member_list.get(node)
            && member.up
            && !self.is_suspect(node)
        {
            info!("{} answers no probe", member.name);
        }
        let accusation = GossipEntry {
            node,
            boot,
            incarnation: self.gossip.get(node).map_or(0, |entry| entry.incarnation),
            accusers: vec![self.node],
        };
        self.merge_gossip(now, accusation, member_list);
    }

    /// Merges an entry into the table. Refutes a suspicion of this node, and probes a suspect neighbour if
    /// one more accuser would shorten its time to refute. Returns the entry's node if the sender should be
    /// told a newer entry for it.
    fn merge_gossip(
        &mut self,
        now: Instant,
        entry: GossipEntry,
        member_list: &MemberList,
    ) -> Option<NodeId> {
        let (node, boot, incarnation) = (entry.node, entry.boot, entry.incarnation);
        let is_me = (node, boot) == (self.node, self.boot);
        if !is_me && !gossip::is_current(member_list, &entry) {
            return None;
        }
        match self.gossip.merge(now, entry) {
            MergeOutcome::Known => return None,
            MergeOutcome::Outdated => return Some(node),
            MergeOutcome::New => self.unsent.insert(node),
        };
        if is_me && self.is_suspect(node) {
            info!("refuting a suspicion of this node, which may be slow");
            self.health_multiplier = (self.health_multiplier + 1).min(MAX_HEALTH_MULTIPLIER);
            let refutation = GossipEntry {
                node,
                boot,
                incarnation: incarnation.saturating_add(1),
                accusers: Vec::new(),
            };
            self.gossip.merge(now, refutation);
            return Some(node);
        }
        if self.gossip.needs_accuser(node, self.node)
            && self.neighbours(member_list).all().contains(&node)
        {
            self.probe(now, node, member_list);
        }
        None
    }
}
