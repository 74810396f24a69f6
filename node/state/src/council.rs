//! The members of the Raft group, and the owners of the services.

use std::collections::{BTreeMap, BTreeSet};

use banyan_base::NodeId;
use banyan_overlay::PeerId;
use banyan_protocol::site_programs::SiteTask;
use banyan_raft::{MemberChange, MemberId};
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;

/// Founders have Raft member ids up to this one. All later members have random ids.
const LAST_FOUNDER: MemberId = MemberId(3);

/// A duty that one node performs for the whole instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Service {
    /// The key-value store, which the leader always owns.
    Kvs,
    /// The scheduler.
    Sched,
    /// Fires the crontab's entries when they are due.
    Cron,
    /// Runs the site's mail program.
    Mail,
    /// Runs the site's programs for burst buffers.
    Stage,
}

impl Service {
    /// All services. An instance has those in [`State::services`](crate::State::services).
    pub const ALL: [Self; 5] = [Self::Kvs, Self::Sched, Self::Cron, Self::Mail, Self::Stage];
    /// The services that can be moved to any node with a replica of the log.
    pub const MOVABLE: [Self; 4] = [Self::Sched, Self::Cron, Self::Mail, Self::Stage];

    /// The service whose owner does this task.
    pub fn of(task: SiteTask) -> Self {
        match task {
            SiteTask::Mail { .. } => Self::Mail,
            SiteTask::Stage(..) => Self::Stage,
        }
    }

    /// The service's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvs => "kvs",
            Self::Sched => "sched",
            Self::Cron => "cron",
            Self::Mail => "mail",
            Self::Stage => "stage",
        }
    }
}

/// The current owner of a service.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceOwner {
    /// The node that runs the service.
    pub owner: NodeId,
    /// Grows with each change of owner.
    pub epoch: u64,
    /// Whether the administrator put the service on this node, so that it does not follow the leader.
    pub pinned: bool,
}

/// One member of the Raft group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RaftMember {
    /// The member's agent, or `None` for a founder that has not been heard from.
    pub peer: Option<PeerId>,
    /// Whether the member is a voter, and not a learner.
    #[serde(rename = "votes")]
    pub is_voter: bool,
}

impl RaftMember {
    fn voter(peer: Option<PeerId>) -> Self {
        Self {
            peer,
            is_voter: true,
        }
    }
}

/// The replicated record of the Raft group: which agent each member is, and which node owns each service.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Council {
    #[serde(rename = "seats")]
    members: BTreeMap<MemberId, RaftMember>,
    /// Members that have been removed. A member id is never used again.
    retired: BTreeSet<MemberId>,
    services: BTreeMap<Service, ServiceOwner>,
}

impl Council {
    pub(crate) fn with_founders(founders: &[MemberId]) -> Self {
        let members = founders.iter().map(|&id| (id, RaftMember::voter(None)));
        Self {
            members: members.collect(),
            ..Self::default()
        }
    }

    /// The voters and the learners.
    pub fn members(&self) -> &BTreeMap<MemberId, RaftMember> {
        &self.members
    }

    /// The agents that vote. An agent that has lost its log rejoins under a new member id, and has both ids
    /// until the old one is removed. It counts once here.
    pub fn voters(&self) -> BTreeSet<PeerId> {
        let voters = self.members.values().filter(|member| member.is_voter);
        voters.filter_map(|member| member.peer).collect()
    }

    /// Whether the agent `peer` can never have the id `member`. Once true, the result stays true, so even a
    /// lagging replica may act on it.
    pub fn excludes(&self, member: MemberId, peer: PeerId) -> bool {
        match self.members.get(&member) {
            Some(known) => known.peer.is_some_and(|bound| bound != peer),
            None => {
                self.retired.contains(&member)
                    || (member <= LAST_FOUNDER && !self.members.is_empty())
            }
        }
    }

    /// The current owner of `service`.
    pub fn owner(&self, service: Service) -> Option<ServiceOwner> {
        self.services.get(&service).copied()
    }

    /// Whether `service` is still in this epoch.
    pub(crate) fn is_current_epoch(&self, service: Service, epoch: u64) -> bool {
        self.owner(service).map(|current| current.epoch) == Some(epoch)
    }

    /// The epoch of `service`, if `node` owns it.
    pub fn epoch_if_owner(&self, service: Service, node: NodeId) -> Option<u64> {
        let current = self.owner(service)?;
        (current.owner == node).then_some(current.epoch)
    }

    /// The node on which the administrator has put `service` so that it does not follow the leader, if any.
    pub fn pinned_owner(&self, service: Service) -> Option<NodeId> {
        let current = self.owner(service)?;
        current.pinned.then_some(current.owner)
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let is_retired = |member| self.retired.contains(member);
        ensure(
            !self.members.keys().any(is_retired),
            "a retired member is in the council",
        )
    }

    pub(crate) fn change_members(&mut self, change: MemberChange, peer: Option<PeerId>) {
        match change {
            MemberChange::AddLearner(member) => {
                let is_voter = false;
                self.members.insert(member, RaftMember { peer, is_voter });
            }
            MemberChange::Promote(member) => {
                if let Some(learner) = self.members.get_mut(&member) {
                    learner.is_voter = true;
                }
            }
            MemberChange::Remove(member) => {
                self.members.remove(&member);
                self.retired.insert(member);
            }
        }
    }

    pub(crate) fn bind_founder(&mut self, member: MemberId, peer: PeerId) {
        if let Some(raft_member) = self.members.get_mut(&member) {
            raft_member.peer.get_or_insert(peer);
        }
    }

    pub(crate) fn assign_service(&mut self, service: Service, owner: NodeId, pinned: bool) {
        let epoch = self
            .owner(service)
            .map_or(1, |known| known.epoch + u64::from(known.owner != owner));
        let new = ServiceOwner {
            owner,
            epoch,
            pinned,
        };
        self.services.insert(service, new);
    }

    /// For a forced recovery: retires all members, makes `member` the only voter, and lets all services
    /// follow the leader again.
    pub(crate) fn reset_to_single_voter(&mut self, member: MemberId, peer: PeerId) {
        self.retired.extend(self.members.keys());
        self.members = [(member, RaftMember::voter(Some(peer)))].into();
        for owner in self.services.values_mut() {
            owner.pinned = false;
        }
    }
}
