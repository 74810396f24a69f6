//! The state that an instance must reach once faults stop.

use std::time::Duration;

use banyan_node::core::Inspection;
use banyan_node::state::{Service, State};
use banyan_sched::ClusterVersion;

use super::replicas::Sample;
use super::{Verdict, names};
use crate::machine::node_at;
use crate::{Net, Node, name_of, secs};

const SETTLE_DEADLINE: Duration = secs(60);

/// Why the instance has not settled.
type Unrest = Result<(), String>;

fn ensure(holds: bool, why_not: impl FnOnce() -> String) -> Unrest {
    if holds { Ok(()) } else { Err(why_not()) }
}

impl Net {
    /// Waits until there is one tree of the proper shape and a whole council, and every agent
    /// knows exactly the running ones as up. Says how long that took.
    pub fn settle(&mut self) -> Verdict<Duration> {
        self.run_while(SETTLE_DEADLINE, |net| net.unrest().err())
    }

    fn unrest(&self) -> Unrest {
        if let Some((node, Err(why))) = self
            .all()
            .filter_map(|node| Some((node, self.exit(node)?)))
            .find(|(_, exit)| exit.is_err())
        {
            return Err(format!("the agent of n{node} has exited: {why}"));
        }
        let root = self.leader().ok_or("nobody leads")?;
        let state = self
            .inspect(root)
            .and_then(|agent| agent.state)
            .ok_or("the leader has no state")?;
        self.check_roster(state)?;
        for (node, agent) in self
            .running()
            .filter_map(|node| Some((node, self.inspect(node)?)))
        {
            self.check_view(node, &agent, state)?;
            if node != root {
                self.check_place(node, &agent, root)?;
            }
        }
        self.check_version(state)?;
        self.check_council(state)
    }

    /// A holder of the log that is away keeps the version down, and so does one of an older release.
    fn check_version(&self, state: &State) -> Unrest {
        let is_latest = |node: Node| self.machines[node].condition.older_release.is_none();
        let may_rise = self.all().all(is_latest)
            && (self.voters().into_iter()).all(|voter| self.is_running(voter));
        ensure(
            !may_rise || state.version() == ClusterVersion::LATEST,
            || format!("the cluster version stays at {}", state.version()),
        )
    }

    fn check_roster(&self, state: &State) -> Unrest {
        let mut up = 0;
        for (_, member) in state.nodes.roster().iter() {
            let contact = self
                .inspect(node_at(member.contact.address))
                .map(|agent| agent.overlay.contact());
            ensure(contact == member.up.then_some(member.contact), || {
                format!("the log has {member:?}, but the agent there is {contact:?}")
            })?;
            up += usize::from(member.up);
        }
        ensure(up == self.running().count(), || {
            format!("only {up} of the running agents are in the roster")
        })
    }

    fn check_view(&self, node: Node, agent: &Inspection, state: &State) -> Unrest {
        let (own, latest) = (agent.overlay.roster(), state.nodes.roster());
        ensure(agent.overlay.is_attached(), || {
            format!("n{node} has no path to the root")
        })?;
        ensure(own.version() == latest.version(), || {
            format!(
                "n{node} has roster {}, not {}",
                own.version(),
                latest.version()
            )
        })?;
        // Comparing every copy would take time quadratic in the largest instances.
        let is_sampled = node.is_multiple_of(1 + self.all().len() / 100);
        ensure(!is_sampled || own.iter().eq(latest.iter()), || {
            format!("the roster of n{node} differs from the log's")
        })?;
        let suspects = agent.overlay.suspects();
        ensure(suspects.is_empty(), || {
            format!("n{node} suspects the ranks {suspects:?}")
        })
    }

    fn check_place(&self, node: Node, agent: &Inspection, root: Node) -> Unrest {
        ensure(agent.leads_in.is_none(), || {
            format!("n{node} leads beside n{root}")
        })?;
        let parent = self
            .parent(node)
            .ok_or_else(|| format!("no parent holds n{node}"))?;
        let proper = match agent
            .overlay
            .rank()
            .and_then(|rank| rank.proper_parent(self.shared.config.settings.fanout))
        {
            Some(rank) => agent
                .overlay
                .roster()
                .get(rank)
                .filter(|member| member.up)
                .map(|member| node_at(member.contact.address)),
            None => Some(root),
        };
        ensure(proper.is_none_or(|proper| proper == parent), || {
            format!("n{node} stays below n{parent}, not {proper:?}")
        })
    }

    fn check_council(&self, state: &State) -> Unrest {
        let settings = &self.shared.config.settings;
        let allowed = settings.council_nodes.as_deref().map(names);
        let is_eligible = |node: &Node| {
            allowed
                .as_ref()
                .is_none_or(|allowed| allowed.contains(&name_of(*node)))
        };
        let (voters, eligible) = (self.voters(), self.running().filter(is_eligible).count());
        let size = settings.council as usize;
        if eligible >= size {
            let is_whole = voters.len() == size
                && state
                    .council
                    .seats()
                    .values()
                    .filter(|seat| seat.votes)
                    .count()
                    == size;
            let are_fit = voters
                .iter()
                .all(|voter| self.is_running(*voter) && is_eligible(voter));
            ensure(is_whole && are_fit, || {
                format!("the voters are {voters:?}: {:?}", state.council.seats())
            })?;
        }
        let least = eligible.min(size).saturating_sub(1) / 2 * 2 + 1;
        ensure(voters.len() >= least, || {
            format!("the voters are {voters:?}, though {eligible} nodes could vote")
        })?;
        for service in Service::ALL {
            let owner = state
                .council
                .owner(service)
                .filter(|ownership| state.nodes.up().contains(ownership.owner));
            ensure(owner.is_some(), || {
                format!("no node that is up owns {service:?}")
            })?;
        }
        let copies = voters.iter().filter(|&&voter| self.is_running(voter));
        let copies: Vec<_> = copies
            .map(|&voter| (voter, self.inspect(voter).and_then(|agent| agent.state)))
            .collect();
        for (voter, copy) in &copies {
            ensure(copy.is_some_and(|copy| copy.index == state.index), || {
                format!("the log of n{voter} is behind")
            })?;
        }
        let sample = Sample::new(state);
        copies.into_iter().try_for_each(|(voter, copy)| {
            ensure(
                copy.is_some_and(|copy| std::ptr::eq(copy, state) || sample.equals(copy)),
                || format!("the state of n{voter} differs from the leader's"),
            )
        })
    }
}
