//! The gossip that this agent has heard: which nodes are suspect, and which have refuted a suspicion.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use serde::{Deserialize, Serialize};

use super::rings::splitmix64;
use crate::MemberList;

/// How long a suspect has to refute the suspicion, if it has one, two or three accusers. An accuser is a node
/// whose probe the suspect did not answer.
const SUSPICION_TIMEOUTS: [Duration; 3] = [
    Duration::from_secs(3),
    Duration::from_millis(1500),
    Duration::from_secs(1),
];

/// The latest news of one node: either that it is suspect, or that it is alive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GossipEntry {
    #[serde(rename = "rank")]
    pub node: NodeId,
    /// The boot number of the node's agent. The entry says nothing about other boots.
    pub boot: u64,
    /// Only the node itself raises this number, to refute a suspicion.
    pub incarnation: u32,
    /// The nodes whose probes `node` did not answer, at most three. If there are none, `node` is alive.
    pub accusers: Vec<NodeId>,
}

impl GossipEntry {
    /// Of two entries for a node, the higher version wins. At equal versions their accusers are merged.
    fn version(&self) -> (u64, u32) {
        (self.boot, self.incarnation)
    }
}

/// How a received entry compares with the one in the table.
#[derive(Debug, PartialEq)]
pub enum MergeOutcome {
    /// The entry has changed the table, and should be passed on.
    New,
    /// The entry adds nothing.
    Known,
    /// The table has a newer entry, which the sender should be told.
    Outdated,
}

/// The latest gossip entry for each node.
#[derive(Default)]
pub struct GossipTable {
    latest: BTreeMap<NodeId, GossipEntry>,
    /// The nodes whose entries have accusers, and when each one's time to refute began.
    suspect_since: BTreeMap<NodeId, Instant>,
}

impl GossipTable {
    pub fn merge(&mut self, now: Instant, mut entry: GossipEntry) -> MergeOutcome {
        let node = entry.node;
        match self.latest.get(&node) {
            Some(known) if known.version() > entry.version() => {
                return MergeOutcome::Outdated;
            }
            Some(known) if known.version() == entry.version() => {
                entry.accusers.extend(&known.accusers);
                entry.accusers.sort();
                entry.accusers.dedup();
                if entry.accusers.len().min(SUSPICION_TIMEOUTS.len()) == known.accusers.len() {
                    return MergeOutcome::Known;
                }
            }
            _ => _ = self.suspect_since.remove(&node),
        }
        entry.accusers.truncate(SUSPICION_TIMEOUTS.len());
        if !entry.accusers.is_empty() {
            self.suspect_since.entry(node).or_insert(now);
        }
        self.latest.insert(node, entry);
        MergeOutcome::New
    }

    pub fn get(&self, node: NodeId) -> Option<&GossipEntry> {
        self.latest.get(&node)
    }

    pub fn is_suspect(&self, node: NodeId) -> bool {
        self.suspect_since.contains_key(&node)
    }

    pub fn suspects(&self) -> NodeSet {
        self.suspect_since.keys().copied().collect()
    }

    /// Whether `node` is suspect and its time to refute has run out. `scale_timeout` turns the usual timeout
    /// into the one that this agent applies now.
    pub fn is_confirmed(
        &self,
        now: Instant,
        node: NodeId,
        scale_timeout: impl Fn(Duration) -> Duration,
    ) -> bool {
        self.suspect_since.get(&node).is_some_and(|&since| {
            now >= since + scale_timeout(SUSPICION_TIMEOUTS[self.latest[&node].accusers.len() - 1])
        })
    }

    /// Whether `node` is suspect, and an accusation by `accuser` would shorten its time to refute.
    pub fn needs_accuser(&self, node: NodeId, accuser: NodeId) -> bool {
        self.get(node).is_some_and(|GossipEntry { accusers, .. }| {
            (1..SUSPICION_TIMEOUTS.len()).contains(&accusers.len()) && !accusers.contains(&accuser)
        })
    }

    /// A hash of the suspicions. It is equal on two agents that have the same suspects, at the same versions
    /// and with the same numbers of accusers.
    pub fn digest(&self) -> u64 {
        let entries = self.suspect_since.keys().map(|node| &self.latest[node]);
        let words = entries.flat_map(|entry| {
            let (boot, incarnation) = entry.version();
            let accusers = entry.accusers.len() as u64;
            [entry.node.0.into(), boot, incarnation.into(), accusers]
        });
        words.fold(0, |digest, word| splitmix64(digest ^ word))
    }

    /// Gives every suspect its full time to refute again.
    pub fn restart_suspicion_timers(&mut self, now: Instant) {
        for since in self.suspect_since.values_mut() {
            *since = now;
        }
    }

    /// Forgets the entries of nodes that the member list shows as down, removed or restarted.
    pub fn prune(&mut self, member_list: &MemberList) {
        self.latest
            .retain(|_, entry| is_current(member_list, entry));
        self.suspect_since
            .retain(|node, _| self.latest.contains_key(node));
    }
}

/// Whether the entry is about the current boot of a node that is up.
pub fn is_current(member_list: &MemberList, entry: &GossipEntry) -> bool {
    let member = member_list.get(entry.node);
    member.is_some_and(|member| member.up && member.contact.boot == entry.boot)
}
