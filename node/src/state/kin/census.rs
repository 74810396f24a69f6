//! The nodes of children. What they are is in the log, as it decides which jobs are accepted. How they
//! stand is only the leader's view.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use banyan_api::view::NodeState;
use banyan_overlay::{Rank, RankSet};
use banyan_sched::{
    Amounts, Catalog, ClusterVersion, KeeperId, LinkId, Node, NodeId, Profile, Venue, hostlist,
};
use serde::{Deserialize, Serialize};

use super::joining::MAX_DEPTH;
use super::letters::Letter;
use super::{Link, Stage};
use crate::protocol::{node_of, rank_of};
use crate::state::State;

/// The most nodes that a child offers, with those of its own children. Any more are left out.
pub const MAX_OFFERED: usize = 65_536;
const NODES_PER_LETTER: usize = 128;

/// The leader's view of each other instance.
pub type Abroad = BTreeMap<LinkId, View>;

/// See [`Abroad`].
#[derive(Debug, Default)]
pub struct View {
    /// How long it has been silent.
    pub reach: Reach,
    /// The [`Link::census`] that `sights` is about.
    pub census: u64,
    /// One for each of [`Link::nodes`].
    pub sights: Vec<Sight>,
    /// How many jobs wait there.
    pub queued: u64,
}

/// See [`View::reach`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reach {
    /// No longer than a failover takes.
    #[default]
    Near,
    /// It gets no work.
    Silent,
    /// Its nodes count as down.
    Lost,
}

/// How a node stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sight {
    /// Whether it is alive.
    pub state: NodeState,
    /// Whether it is drained.
    pub drained: bool,
    /// Why it is drained or down.
    pub reason: Option<String>,
    /// Whether it takes jobs from here.
    pub is_open: bool,
    /// What no job holds.
    pub free: Amounts,
}

impl View {
    /// The most [`Self::sights`].
    pub const MAX_SIGHTS: usize = MAX_OFFERED;

    fn is_current(&self, link: &Link) -> bool {
        (self.census, self.sights.len()) == (link.census, link.nodes.len())
    }
}

impl Link {
    /// Its child's nodes, from the place `first` on.
    pub(in crate::state) fn sights<'a>(
        &'a self,
        view: Option<&'a View>,
        first: usize,
    ) -> impl Iterator<Item = (&'a Arc<Profile>, Sight)> {
        let reach = view.map_or(Reach::Near, |view| view.reach);
        let view = view.filter(|view| view.is_current(self));
        self.nodes
            .iter()
            .enumerate()
            .skip(first)
            .map(move |(at, profile)| {
                let unseen = || Sight {
                    state: NodeState::Suspect,
                    drained: false,
                    reason: None,
                    is_open: false,
                    free: Amounts::default(),
                };
                let mut sight = view.map_or_else(unseen, |view| view.sights[at].clone());
                sight.free.limit_to(&profile.capacity);
                sight.is_open &= reach == Reach::Near && self.stage == Stage::Joined;
                if reach != Reach::Near {
                    sight.state = if reach == Reach::Lost {
                        NodeState::Down
                    } else {
                        NodeState::Suspect
                    };
                    sight.reason = Some(format!("instance {} is unreachable", self.name));
                }
                (profile, sight)
            })
    }

    fn resources<'a>(&'a self, view: Option<&'a View>) -> impl Iterator<Item = Node> {
        self.sights(view, 0).map(|(profile, sight)| Node {
            id: NodeId::at(0),
            profile: profile.clone(),
            keeper: sight.is_open.then_some(KeeperId(0)),
            free: sight.free,
        })
    }
}

fn in_order<T>(mut nodes: Vec<T>, name: impl Fn(&T) -> &str) -> Vec<T> {
    nodes.sort_by(|a, b| hostlist::natural_order(name(a), name(b)));
    nodes
}

impl State {
    /// Its own nodes and its children's in order, for judging what could ever fit.
    pub fn all_nodes(&self) -> Vec<Node> {
        self.with_children(self.nodes.idle(), &Abroad::new())
    }

    /// Adds the children's nodes to its own.
    pub(in crate::state) fn with_children(
        &self,
        mut nodes: Vec<Node>,
        abroad: &Abroad,
    ) -> Vec<Node> {
        let own = nodes.len();
        nodes.extend(
            self.kin
                .children()
                .flat_map(|(id, link)| link.resources(abroad.get(&id))),
        );
        if nodes.len() == own {
            nodes
        } else {
            in_order(nodes, |node| &node.profile.name)
        }
    }

    /// Where its jobs can run.
    pub fn venues(&self, usable: &RankSet, abroad: &Abroad) -> Vec<Venue> {
        let (mut nodes, hosting) = (self.resources(usable), self.hosting_nodes());
        for node in nodes.iter_mut().filter(|node| hosting.contains(&node.id)) {
            node.keeper = None;
        }
        let own = Venue {
            link: LinkId::OWN,
            prefix: String::new(),
            nodes,
            census: None,
            queued: Some(0),
        };
        let children = self.kin.children().map(|(id, link)| {
            let view = abroad.get(&id);
            let is_known = |view: &&View| view.is_current(link) || view.reach != Reach::Near;
            Venue {
                link: id,
                prefix: format!("{}/", link.name),
                nodes: link.resources(view).collect(),
                census: (self.version() >= ClusterVersion::V2).then_some(link.census),
                queued: view.filter(is_known).map(|view| view.queued),
            }
        });
        [own].into_iter().chain(children).collect()
    }

    /// Its nodes on which a nested instance runs that has joined it. That ends only after the jobs
    /// that it is there for, so none of those may wait for these nodes.
    fn hosting_nodes(&self) -> BTreeSet<NodeId> {
        let hosts = self.kin.children().filter_map(|(_, link)| {
            let attempt = self
                .jobs
                .get(link.host.filter(|&id| self.jobs.is_nest(id))?)?
                .0
                .attempt()?;
            let first = self.nodes.profile(attempt.layout.nodes().next()?)?;
            let name = format!("{}/{}", link.name, first.name);
            link.nodes
                .iter()
                .any(|it| it.name == name)
                .then(|| attempt.layout.nodes())
        });
        hosts.flatten().collect()
    }

    /// How one of its own nodes stands.
    pub(in crate::state) fn sight(&self, rank: Rank, usable: &RankSet) -> Option<Sight> {
        let (member, record) = self.nodes.get(rank)?;
        let drain = record.drained.as_ref();
        Some(Sight {
            state: match (member.up, usable.contains(rank)) {
                (false, _) => NodeState::Down,
                (true, false) => NodeState::Suspect,
                (true, true) => NodeState::Up,
            },
            drained: drain.is_some(),
            reason: drain
                .and_then(|it| it.reason.clone())
                .or_else(|| record.down_reason.clone()),
            is_open: usable.contains(rank) && self.working_keeper(rank).is_some(),
            free: self.jobs.free_of(node_of(rank), &record.profile.capacity),
        })
    }

    /// How the nodes stand that it offers to its parent.
    pub fn offer(&self, usable: &RankSet, abroad: &Abroad) -> Vec<Sight> {
        let Some(terms) = self.kin.parent().and_then(|(_, link)| link.terms.as_ref()) else {
            return Vec::new();
        };
        let own = self.nodes.idle();
        let own = own
            .iter()
            .filter_map(|it| Some((&it.profile, self.sight(rank_of(it.id), usable)?)));
        let theirs = self
            .kin
            .children()
            .flat_map(|(id, link)| link.sights(abroad.get(&id), 0));
        let (offered, open) = (self.mask(&terms.partitions), self.open_partitions(terms));
        let open = if open.is_empty() { 0 } else { self.mask(&open) };
        let nodes = in_order(own.chain(theirs).collect(), |(profile, _)| &profile.name);
        let nodes = nodes
            .into_iter()
            .filter(|(profile, _)| is_offered(profile, offered))
            .take(MAX_OFFERED);
        nodes
            .map(|(profile, sight)| Sight {
                is_open: sight.is_open && profile.partitions & open != 0,
                ..sight
            })
            .collect()
    }

    /// A bit for each of the named partitions, or with no names for all.
    fn mask(&self, names: &[String]) -> u64 {
        let places = names
            .iter()
            .filter_map(|name| self.settings.rules.find(name));
        places
            .map(|at| 1 << at)
            .reduce(|all, bit| all | bit)
            .unwrap_or(u64::MAX)
    }

    /// Tells the parent of the nodes that have come, changed or gone.
    pub(in crate::state) fn offer_nodes(&mut self) {
        let Some((
            id,
            Link {
                terms: Some(terms),
                nodes: told,
                ..
            },
        )) = self.kin.parent().filter(|it| it.1.is_live())
        else {
            return;
        };
        let (offered, all) = (self.mask(&terms.partitions), self.all_nodes().into_iter());
        let nodes = all
            .map(|node| node.profile)
            .filter(|it| is_offered(it, offered));
        let nodes = Vec::from_iter(nodes.take(MAX_OFFERED));
        let mut gone = BTreeMap::from_iter(told.iter().map(|it| (&*it.name, it)));
        let new = nodes
            .iter()
            .filter(|&it| gone.remove(&*it.name) != Some(it));
        let new = Vec::from_iter(new.map(|it| Profile::clone(it)));
        let gone = Vec::from_iter(gone.into_keys().map(str::to_owned));
        let gone = gone
            .chunks(NODES_PER_LETTER)
            .map(|it| Letter::Nodes(Vec::new(), it.into()));
        let new = new
            .chunks(NODES_PER_LETTER)
            .map(|it| Letter::Nodes(it.into(), Vec::new()));
        for letter in gone.chain(new) {
            self.write(id, &letter);
            self.kin.links[&id].census = self.kin.links[&id].outbox.written();
        }
        self.kin.links[&id].nodes = Arc::new(nodes);
    }

    pub(super) fn hear_nodes(&mut self, child: LinkId, new: Vec<Profile>, gone: Vec<String>) {
        let (link, rules) = (&mut self.kin.links[&child], &self.settings.rules);
        let rename = |name: &str| format!("{}/{name}", link.name);
        let is_sound =
            |it: &Profile| hostlist::check_path(&it.name).is_ok() && is_offered(it, u64::MAX);
        let new = new
            .into_iter()
            .filter(is_sound)
            .map(|it| (rename(&it.name), it));
        let new = BTreeMap::from_iter(new);
        let gone = BTreeSet::from_iter(gone.iter().map(|name| rename(name)));
        let kept = link
            .nodes
            .iter()
            .filter(|it| !gone.contains(&it.name) && !new.contains_key(&it.name));
        let mut nodes = Vec::from_iter(kept.cloned());
        nodes.extend(
            new.into_iter()
                .map(|(name, it)| Arc::new(it.adopted(name, rules))),
        );
        nodes.truncate(MAX_OFFERED);
        (link.nodes, link.census) = (Arc::new(in_order(nodes, |it| &it.name)), link.read);
    }
}

fn is_offered(profile: &Profile, partitions: u64) -> bool {
    profile.partitions & partitions != 0 && profile.name.matches('/').count() < MAX_DEPTH
}
