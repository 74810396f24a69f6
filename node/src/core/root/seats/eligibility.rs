//! Which nodes may vote, and which should only if no other can.

use std::collections::BTreeSet;

use banyan_overlay::{Rank, RankSet};
use banyan_sched::hostlist;

use super::largest_odd;
use crate::core::root::presence::Presence;
use crate::state::{Reboot, Service, State};

#[derive(Default)]
pub struct Eligibility {
    /// The `council_nodes`, once they are read.
    listed: Option<BTreeSet<String>>,
    /// Nodes that are rebooting or keep their state in memory, and that no seat needs.
    shunned: RankSet,
    /// Nodes whose agents do not support the cluster version, and so could not read the log.
    outdated: RankSet,
}

impl Eligibility {
    /// `next_leader` is the node that an operator wants to lead.
    pub fn review(&mut self, state: &State, presence: &Presence, next_leader: Option<Rank>) {
        if let (None, Some(hosts)) = (&self.listed, &state.settings.council_nodes) {
            self.listed = Some(
                hostlist::expand(hosts)
                    .unwrap_or_default()
                    .into_iter()
                    .collect(),
            );
        }
        let (chart, version) = (&presence.chart, state.version());
        let is_outdated = |rank: &Rank| chart.pulses[rank].version < version;
        self.outdated = chart.old_agents.iter().filter(is_outdated).collect();
        let (volatile, mut shunned) = (&presence.chart.volatile, state.rebooting());
        shunned |= volatile;
        if !shunned.is_empty() {
            let voters = state.nodes.voters() & state.nodes.up();
            let mut able = presence.usable().clone();
            able |= &voters;
            let wished = RankSet::from_iter(next_leader);
            // A vote on a disk that is about to reboot is safer than one in memory.
            let tiers = [
                &able - &shunned,
                &voters - volatile,
                &able & &wished,
                voters,
                able,
            ];
            let size = largest_odd(self.count_listed(state, state.nodes.all()));
            let mut chosen = RankSet::default();
            for rank in tiers
                .iter()
                .flat_map(RankSet::iter)
                .filter(|&it| self.is_listed(state, it))
            {
                if chosen.insert(rank) && chosen.len() == size {
                    break;
                }
            }
            shunned -= &chosen;
        }
        self.shunned = shunned;
    }

    /// Up to the size that the settings give the council.
    pub fn count_listed(&self, state: &State, ranks: &RankSet) -> usize {
        let listed = ranks.iter().filter(|&rank| self.is_listed(state, rank));
        listed.take(state.settings.council as usize).count()
    }

    fn is_listed(&self, state: &State, rank: Rank) -> bool {
        !self.outdated.contains(rank)
            && self
                .listed
                .as_ref()
                .is_none_or(|listed| listed.contains(state.nodes.name(rank)))
    }

    /// Why the node should not vote, as a clause that follows its name.
    pub fn against_vote(&self, state: &State, rank: Rank) -> Option<&'static str> {
        match self.shunned.contains(rank) {
            _ if self.outdated.contains(rank) => {
                Some("runs an older release, which cannot read the log; upgrade it")
            }
            _ if !self.is_listed(state, rank) => {
                Some("is not among the council_nodes, which alone may vote or own a service")
            }
            true if is_rebooting(state, rank) => Some(REBOOTING),
            true => Some("keeps its state in memory, and others can vote"),
            false => None,
        }
    }

    /// Why it may not own the service, likewise.
    pub fn against_owning(
        &self,
        state: &State,
        service: Service,
        rank: Rank,
    ) -> Option<&'static str> {
        match service {
            _ if !state.nodes.up().contains(rank) => Some("is down"),
            _ if is_rebooting(state, rank) => Some(REBOOTING),
            Service::Sched | Service::Cron if self.is_listed(state, rank) => None,
            _ => self.against_vote(state, rank),
        }
    }
}

const REBOOTING: &str = "is being rebooted";

fn is_rebooting(state: &State, rank: Rank) -> bool {
    state.reboots.get(&rank).is_some_and(Reboot::is_under_way)
}
