//! Checks that an instance converges once faults stop: one tree, equal member lists and a full council.

use std::time::Duration;

use banyan_agent::Inspection;
use banyan_sched::ClusterVersion;
use banyan_state::State;

use super::replicas::StateSample;
use super::{SimResult, node_names};
use crate::machine::node_at;
use crate::{Node, Sim, node_name, secs};

const CONVERGENCE_DEADLINE: Duration = secs(60);

/// `Ok` if the instance has converged, and otherwise the reason why not.
type Convergence = Result<(), String>;

fn ensure(holds: bool, why_not: impl FnOnce() -> String) -> Convergence {
    if holds { Ok(()) } else { Err(why_not()) }
}

impl Sim {
    /// Waits until all of these hold:
    ///
    /// - There is one tree, and each node whose ideal parent is up is a child of that parent.
    /// - The council is full.
    /// - Every agent sees exactly the running agents as up.
    ///
    /// Returns how long that took, or a violation after 60 s.
    pub fn await_convergence(&mut self) -> SimResult<Duration> {
        self.run_while(CONVERGENCE_DEADLINE, |sim| sim.check_convergence().err())
    }

    fn check_convergence(&self) -> Convergence {
        for node in self.all_nodes() {
            if let Some(Err(why)) = self.agent_exit(node) {
                return Err(format!("the agent of n{node} has exited: {why}"));
            }
        }
        let leader = self.leader().ok_or("nobody leads")?;
        let state = self.state_of(leader).ok_or("the leader has no state")?;
        self.check_member_list(state)?;
        let agent_of = |node| Some((node, self.inspect(node)?));
        for (node, agent) in self.running_nodes().filter_map(agent_of) {
            self.check_membership_view(node, &agent, state)?;
            if node != leader {
                self.check_tree_position(node, &agent, leader)?;
            }
        }
        self.check_version(state)?;
        self.check_council(state)
    }

    /// The cluster version must be the latest, unless a voter is not running or a node has an older release.
    fn check_version(&self, state: &State) -> Convergence {
        let is_latest = |node: Node| self.machines[node].config.older_release.is_none();
        let may_rise = self.all_nodes().all(is_latest)
            && (self.voters().into_iter()).all(|voter| self.is_running(voter));
        ensure(
            !may_rise || state.version() == ClusterVersion::LATEST,
            || format!("the cluster version stays at {}", state.version()),
        )
    }

    fn check_member_list(&self, state: &State) -> Convergence {
        let mut up = 0;
        for (_, member) in state.nodes().member_list().iter() {
            let agent = self.inspect(node_at(member.contact.address));
            let contact = agent.map(|agent| agent.overlay.contact());
            ensure(contact == member.up.then_some(member.contact), || {
                format!("the log has {member:?}, but the agent there is {contact:?}")
            })?;
            up += usize::from(member.up);
        }
        ensure(up == self.running_nodes().count(), || {
            format!("only {up} of the running agents are in the member list")
        })
    }

    fn check_membership_view(&self, node: Node, agent: &Inspection, state: &State) -> Convergence {
        let (own, latest) = (agent.overlay.member_list(), state.nodes().member_list());
        ensure(agent.overlay.is_attached(), || {
            format!("n{node} has no path to the root")
        })?;
        let (version, expected) = (own.version(), latest.version());
        ensure(version == expected, || {
            format!("n{node} has member list {version}, not {expected}")
        })?;
        // Comparing every agent's list would take quadratic time, so large instances compare a sample.
        let is_sampled = node.is_multiple_of(1 + self.all_nodes().len() / 100);
        ensure(!is_sampled || own.iter().eq(latest.iter()), || {
            format!("the member list of n{node} differs from the log's")
        })?;
        let suspects = agent.overlay.suspects();
        ensure(suspects.is_empty(), || {
            format!("n{node} suspects the node ids {suspects:?}")
        })
    }

    fn check_tree_position(&self, node: Node, agent: &Inspection, leader: Node) -> Convergence {
        ensure(agent.leader_term.is_none(), || {
            format!("n{node} leads beside n{leader}")
        })?;
        let parent = self.parent(node);
        let parent = parent.ok_or_else(|| format!("n{node} has no parent"))?;
        let (overlay, fanout) = (agent.overlay, self.config().settings.fanout);
        let ideal = match overlay.node_id().and_then(|id| id.ideal_parent(fanout)) {
            Some(id) => {
                let member = overlay.member_list().get(id).filter(|member| member.up);
                member.map(|member| node_at(member.contact.address))
            }
            None => Some(leader),
        };
        ensure(ideal.is_none_or(|ideal| ideal == parent), || {
            format!("n{node} stays below n{parent}, not {ideal:?}")
        })
    }

    fn check_council(&self, state: &State) -> Convergence {
        let settings = &self.config().settings;
        let allowed = settings.council_nodes.as_deref().map(node_names);
        let is_eligible = |&node: &Node| {
            allowed
                .as_ref()
                .is_none_or(|names| names.contains(&node_name(node)))
        };
        let voters = self.voters();
        let eligible = self.running_nodes().filter(is_eligible).count();
        let size = settings.council as usize;
        if eligible >= size {
            let members = state.council().members();
            let raft_voters = members.values().filter(|member| member.is_voter).count();
            let is_full = voters.len() == size && raft_voters == size;
            let is_usable = |voter: &Node| self.is_running(*voter) && is_eligible(voter);
            ensure(is_full && voters.iter().all(is_usable), || {
                format!("the voters are {voters:?}: {members:?}")
            })?;
        }
        // The largest odd number that is at most `min(eligible, size)`, and at least 1.
        let min_voters = eligible.min(size).saturating_sub(1) / 2 * 2 + 1;
        ensure(voters.len() >= min_voters, || {
            format!("the voters are {voters:?}, though {eligible} nodes could vote")
        })?;
        for service in state.services() {
            let owner = state.council().owner(service);
            let is_up = owner.is_some_and(|owner| state.nodes().up().contains(owner.owner));
            ensure(is_up, || format!("no node that is up owns {service:?}"))?;
        }
        let mut replicas = Vec::new();
        for voter in voters.into_iter().filter(|&voter| self.is_running(voter)) {
            match self.state_of(voter) {
                Some(replica) if replica.index() == state.index() => {
                    replicas.push((voter, replica))
                }
                _ => return Err(format!("the log of n{voter} is behind")),
            }
        }
        let sample = StateSample::new(state);
        replicas.into_iter().try_for_each(|(voter, replica)| {
            ensure(
                std::ptr::eq(replica, state) || sample.equals(replica),
                || format!("the state of n{voter} differs from the leader's"),
            )
        })
    }
}
