//! The nodes of the instance: the roster, and what only the council knows of them.

use std::sync::Arc;

use banyan_api::message::{Error, ErrorKind};
use banyan_overlay::{MAX_NODES, Member, PeerId, Rank, RankSet, Roster};
use banyan_sched::{Amounts, Catalog, Hardware, KeeperId, Node, NodeId, Profile, Rules, hostlist};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Arrival, Drain};
use crate::protocol::{Applicant, node_of, rank_of};

/// What the council knows of a node beyond its [`Member`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeRecord {
    /// What its agent has found.
    pub hardware: Hardware,
    /// What the instance's rules make of that.
    pub profile: Arc<Profile>,
    /// Its agent's process id.
    pub pid: u32,
    /// Its keeper when it last came up.
    pub keeper: Option<KeeperId>,
    /// Present while it is drained, with the reason if one was given.
    pub drained: Option<Drain>,
    /// Why it is down.
    pub down_reason: Option<String>,
}

/// What would come of admitting an applicant.
#[derive(Debug, PartialEq)]
pub enum Admissible {
    /// The roster lists it as it is.
    Already(Rank),
    /// It would be admitted.
    Yes,
    /// A node that is up has its name, at another address.
    NameInUse(Rank),
    /// Never, for the reason in this sentence.
    No(String),
}

/// See the module.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Nodes {
    roster: Roster,
    records: OrdMap<Rank, NodeRecord>,
    by_peer: OrdMap<PeerId, Rank>,
    /// In the natural order of their names.
    by_name: Arc<Vec<Rank>>,
    all: RankSet,
    up: RankSet,
    voters: RankSet,
}

impl Catalog for Nodes {
    fn profile(&self, node: NodeId) -> Option<&Arc<Profile>> {
        self.records
            .get(&rank_of(node))
            .map(|record| &record.profile)
    }
}

impl Nodes {
    /// All nodes in order, for judging what could ever fit: none has a keeper or anything free.
    pub fn idle(&self) -> Vec<Node> {
        let node = |&rank: &Rank| {
            Some(Node {
                id: node_of(rank),
                profile: self.records.get(&rank)?.profile.clone(),
                keeper: None,
                free: Amounts::default(),
            })
        };
        self.by_name.iter().filter_map(node).collect()
    }

    /// What every agent gets a copy of.
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Every node.
    pub fn all(&self) -> &RankSet {
        &self.all
    }

    /// Those that are not down.
    pub fn up(&self) -> &RankSet {
        &self.up
    }

    /// One node.
    pub fn get(&self, rank: Rank) -> Option<(&Member, &NodeRecord)> {
        Some((self.roster.get(rank)?, self.records.get(&rank)?))
    }

    /// A node's name, or `?` if it has been removed.
    pub fn name(&self, rank: Rank) -> &str {
        self.roster.get(rank).map_or("?", |member| &member.name)
    }

    /// The names of some nodes, as a hostlist.
    pub fn hostlist(&self, ranks: &RankSet) -> String {
        hostlist::fold(self.in_order(ranks).map(|rank| self.name(rank)))
    }

    /// Some nodes, in the natural order of their names.
    pub fn in_order(&self, ranks: &RankSet) -> impl Iterator<Item = Rank> {
        self.by_name
            .iter()
            .copied()
            .filter(|&rank| ranks.contains(rank))
    }

    /// The node of an agent.
    pub fn of_peer(&self, peer: PeerId) -> Option<Rank> {
        self.by_peer.get(&peer).copied()
    }

    /// The node of that name.
    pub fn find(&self, name: &str) -> Result<Rank, Error> {
        let missing = || {
            let message = match name.split_once('/') {
                Some((child, _)) => format!(
                    "{name:?} is no node of this instance's own; do that in the child {child:?}"
                ),
                None => format!("there is no node {name:?}; `banyan nodes` lists them"),
            };
            Error::new(ErrorKind::NotFound, message)
        };
        self.position(name)
            .map(|position| self.by_name[position])
            .map_err(|_| missing())
    }

    /// The nodes of a hostlist.
    pub fn find_all(&self, hosts: &str) -> Result<RankSet, Error> {
        hostlist::expand(hosts)
            .map_err(Error::refused)?
            .iter()
            .map(|name| self.find(name))
            .collect()
    }

    /// Whether the applicant can have its name.
    pub fn admissible(&self, applicant: &Applicant) -> Admissible {
        let Applicant { name, contact, .. } = applicant;
        let own = self
            .of_peer(contact.peer)
            .and_then(|rank| Some((rank, self.roster.get(rank)?)));
        let holder = self
            .find(name)
            .ok()
            .and_then(|rank| Some((rank, self.roster.get(rank)?)));
        if let Err(error) = hostlist::check_name(name) {
            return Admissible::No(error.to_string());
        }
        match (own, holder) {
            (Some((_, member)), _) if member.contact.boot > contact.boot => {
                Admissible::No(format!(
                    "the state directory is a copy of that of {}, which has started again since; empty it, and this node joins as itself",
                    member.name
                ))
            }
            (Some((rank, member)), _)
                if member.contact.boot == contact.boot && member.name == *name =>
            {
                Admissible::Already(rank)
            }
            (
                _,
                Some((
                    rank,
                    Member {
                        up: true,
                        contact: held,
                        ..
                    },
                )),
            ) if held.peer != contact.peer && held.address != contact.address => {
                Admissible::NameInUse(rank)
            }
            (None, None) if self.all.len() >= MAX_NODES as usize => {
                Admissible::No(format!("the instance is at its limit of {MAX_NODES} nodes"))
            }
            _ => Admissible::Yes,
        }
    }

    /// The node that must go because the applicant, which has a rank already, takes its name.
    pub(super) fn displaced_by(&self, applicant: &Applicant) -> Option<Rank> {
        let (own, holder) = (
            self.of_peer(applicant.contact.peer)?,
            self.find(&applicant.name).ok()?,
        );
        (own != holder && self.admissible(applicant) == Admissible::Yes).then_some(holder)
    }

    /// A node that has restarted stays up, so that a quick restart disturbs nothing.
    pub(super) fn admit(&mut self, applicant: Applicant, rules: &Rules) {
        if self.admissible(&applicant) != Admissible::Yes {
            return;
        }
        let Applicant {
            name,
            contact,
            hardware,
            pid,
            ..
        } = applicant;
        let own = self.of_peer(contact.peer);
        let rank = own
            .or(self.find(&name).ok())
            .unwrap_or_else(|| self.lowest_free());
        let up = own.is_some() && self.up.contains(rank);
        let record = NodeRecord {
            profile: Arc::new(Profile::new(&name, &hardware, rules)),
            hardware,
            pid,
            ..self.records.get(&rank).cloned().unwrap_or_default()
        };
        self.unlist(rank);
        let position = self.position(&name).unwrap_or_else(|position| position);
        Arc::make_mut(&mut self.by_name).insert(position, rank);
        self.roster.set(
            rank,
            Some(Member {
                name,
                contact,
                up,
                voter: self.voters.contains(rank),
            }),
        );
        self.records.insert(rank, record);
        self.by_peer.insert(contact.peer, rank);
        self.all.insert(rank);
        if !up {
            self.up.remove(rank);
        }
    }

    pub(super) fn remove(&mut self, rank: Rank) {
        self.unlist(rank);
        self.roster.set(rank, None);
        self.records.remove(&rank);
        for set in [&mut self.all, &mut self.up, &mut self.voters] {
            set.remove(rank);
        }
    }

    /// Whether the roster says all that the arrival does.
    pub fn has_arrived(&self, arrival: &Arrival) -> bool {
        self.get(arrival.rank).is_some_and(|(member, record)| {
            member.up && member.contact == arrival.contact && record.keeper == Some(arrival.keeper)
        })
    }

    /// Whether the roster lists this boot of this agent under this rank.
    pub fn lists(&self, arrival: &Arrival) -> bool {
        let Arrival { rank, contact, .. } = arrival;
        self.roster.get(*rank).is_some_and(|member| {
            (member.contact.peer, member.contact.boot) == (contact.peer, contact.boot)
        })
    }

    pub(super) fn mark_up(&mut self, arrival: &Arrival) -> bool {
        let is_listed = self.lists(arrival);
        if is_listed {
            self.roster.update(arrival.rank, |member| {
                (member.up, member.contact) = (true, arrival.contact)
            });
            self.update(arrival.rank, |record| {
                (record.keeper, record.down_reason) = (Some(arrival.keeper), None)
            });
            self.up.insert(arrival.rank);
        }
        is_listed
    }

    pub(super) fn mark_down(&mut self, rank: Rank, reason: &str) {
        self.roster.update(rank, |member| member.up = false);
        self.update(rank, |record| record.down_reason = Some(reason.into()));
        self.up.remove(rank);
    }

    pub(super) fn update(&mut self, rank: Rank, change: impl FnOnce(&mut NodeRecord)) {
        self.records.get_mut(&rank).map(change);
    }

    /// Works out again what the rules make of each node.
    pub(super) fn follow_rules(&mut self, rules: &Rules) {
        for rank in self.all.clone().iter() {
            let name = self.name(rank).to_owned();
            self.update(rank, |record| {
                record.profile = Arc::new(Profile::new(&name, &record.hardware, rules))
            });
        }
    }

    pub(super) fn set_voters(&mut self, peers: Vec<PeerId>) {
        let voters: RankSet = peers
            .into_iter()
            .filter_map(|peer| self.of_peer(peer))
            .collect();
        for rank in self.voters.iter().chain(voters.iter()) {
            self.roster
                .update(rank, |member| member.voter = voters.contains(rank));
        }
        self.voters = voters;
    }

    /// The nodes that vote.
    pub fn voters(&self) -> &RankSet {
        &self.voters
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.by_name
            .binary_search_by(|&rank| hostlist::natural_order(self.name(rank), name))
    }

    fn lowest_free(&self) -> Rank {
        let count = self.all.len() as u32;
        let has_holes = self.all.last().is_some_and(|last| last.0 >= count);
        let hole = || (0..count).map(Rank).find(|&rank| !self.all.contains(rank));
        has_holes.then(hole).flatten().unwrap_or(Rank(count))
    }

    /// Takes the holder of `rank` out of the indices.
    fn unlist(&mut self, rank: Rank) {
        if let Some(member) = self.roster.get(rank) {
            self.by_peer.remove(&member.contact.peer);
            if let Ok(position) = self.position(&member.name) {
                Arc::make_mut(&mut self.by_name).remove(position);
            }
        }
    }
}
