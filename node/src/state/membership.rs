//! Nodes come and go, and take services over.

use std::collections::BTreeMap;

use banyan_overlay::{Rank, RankSet};
use banyan_sched::{ClusterVersion, Event};

use super::{Admissible, Arrival, Service, State};
use crate::protocol::{Applicant, node_of};

impl State {
    pub(super) fn admit(&mut self, applicants: Vec<Applicant>) {
        let mut events = BTreeMap::<_, RankSet>::new();
        for applicant in applicants {
            if self.nodes.admissible(&applicant) != Admissible::Yes {
                continue;
            }
            let peer = applicant.contact.peer;
            let event = match (self.nodes.of_peer(peer), self.nodes.find(&applicant.name)) {
                (Some(_), _) => ("restart", "its agent has started again"),
                (None, Ok(_)) => ("join", "an agent with a new state has taken its name"),
                (None, Err(_)) => ("join", "its agent has asked for the first time"),
            };
            if let Some(displaced) = self.nodes.displaced_by(&applicant) {
                self.remove(
                    &displaced.into(),
                    "was replaced",
                    "another node has taken its name",
                );
            }
            // A node with a new state is down until it reports, which it may never do.
            if let (None, Ok(taken)) = (self.nodes.of_peer(peer), self.nodes.find(&applicant.name))
                && self.version() >= ClusterVersion::V2
            {
                self.lose_stays("has restarted", |_, rank, _| rank == taken);
            }
            self.nodes.admit(applicant, &self.settings.rules);
            self.nodes
                .of_peer(peer)
                .map(|rank| events.entry(event).or_default().insert(rank));
        }
        for ((event, cause), ranks) in events {
            self.record(event, &ranks, cause);
        }
        self.mark_voters();
        self.offer_nodes();
    }

    /// `how` is for their jobs, and `cause` for the journal.
    pub(super) fn remove(&mut self, ranks: &RankSet, how: &str, cause: &str) {
        self.give_up(ranks, how);
        self.record("remove", ranks, cause);
        for rank in ranks.iter() {
            self.nodes.remove(rank);
            self.reboots.remove(&rank);
        }
    }

    pub(super) fn mark_down(&mut self, ranks: &RankSet, reason: &str) {
        self.lose_stays("is down", |_, rank, _| ranks.contains(rank));
        let were_up = ranks & self.nodes.up();
        for (attempt, rank) in self.shares_on(&were_up) {
            self.note(attempt.job, Event::NodeDown(self.nodes.name(rank).into()));
        }
        self.record("down", &were_up, reason);
        ranks
            .iter()
            .for_each(|rank| self.nodes.mark_down(rank, reason));
    }

    pub(super) fn arrive(&mut self, arrivals: Vec<Arrival>) {
        let was_up = self.nodes.up().clone();
        let ranks = arrivals
            .into_iter()
            .filter(|arrival| self.nodes.mark_up(arrival))
            .map(|arrival| arrival.rank)
            .collect();
        self.record("up", &(&ranks - &was_up), "it is attached to the tree");
        self.lose_stays("has restarted", |state, rank, keeper| {
            (state.nodes.get(rank)).is_some_and(|(_, record)| record.keeper != Some(keeper))
        });
        for (attempt, rank) in self.shares_on(&ranks) {
            let named = self
                .jobs
                .attempt(attempt)
                .and_then(|attempt| attempt.remaining.get(&node_of(rank)));
            if named.map(|&(keeper, _)| keeper)
                != self.nodes.get(rank).and_then(|(_, record)| record.keeper)
            {
                self.lose(attempt, rank, "came back without its tasks");
            } else if !was_up.contains(rank) {
                self.note(attempt.job, Event::NodeBack(self.nodes.name(rank).into()));
            }
        }
    }

    pub(super) fn own(&mut self, service: Service, owner: Rank, pinned: bool) {
        if let Some(old) = self.council.owner(service).filter(|old| old.owner != owner) {
            let why = match (pinned, old.pinned) {
                (true, _) => "as the administrator has asked",
                (_, true) => "which was lost, or may own it no more",
                _ => "as it follows the leader",
            };
            let cause = format!(
                "{} comes from {}, {why}",
                service.name(),
                self.nodes.name(old.owner)
            );
            self.record("move", &owner.into(), &cause);
        }
        self.council.own(service, owner, pinned);
    }
}
