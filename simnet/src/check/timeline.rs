//! What happened when, in all instances of a run: the faults, and what the logs made of jobs and nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::kin::KinChange;
use banyan_api::message::{Await, Change, Request};
use banyan_node::state::State;
use banyan_overlay::{Rank, RankSet};
use banyan_sched::{ClusterVersion, JobId, JobKind, JobState};
use banyan_store::Lookup;

use super::attempts::Attempts;
use super::faults::{Fault, Faults};
use super::links::Links;
use super::replicas::{Position, Replicas, position};
use super::requests::Subject;
use super::{Invariant, Ledger, Verdict, machine_called, names};
use crate::client::Id;
use crate::machine::Machine;
use crate::{Net, Node, Site, Time, name_of};

#[derive(Default)]
pub(crate) struct Timeline {
    pub faults: Faults,
    pub(super) links: Links,
    pub(super) attempts: Attempts,
    /// That of each machine.
    pub(super) sites: Vec<Site>,
    instances: Vec<Instance>,
}

#[derive(Default)]
struct Instance {
    /// The least `node_grace` that it has been given.
    node_grace: Duration,
    /// The agent that has claimed the latest term, while it keeps that claim.
    leader: Option<Node>,
    latest_claim: Position,
    replicas: Replicas,
    /// The latest entry that any agent has applied. The rest is as of that entry.
    position: Position,
    cursor: u64,
    jobs_of_version_1: BTreeSet<JobId>,
    up: RankSet,
    machines: BTreeMap<Rank, Node>,
    /// The jobs that are out of the queue, each with what changes whenever it moves on.
    active: BTreeMap<JobId, (usize, u32, JobState)>,
}

impl Timeline {
    pub fn add_instance(&mut self, node_grace: Duration) {
        self.instances.push(Instance {
            node_grace,
            ..Instance::default()
        });
    }

    pub fn add_machine(&mut self, site: Site) {
        self.sites.push(site);
    }

    pub(super) fn node_grace(&self, site: Site) -> Duration {
        self.instances[site.0].node_grace
    }

    /// Notes a command that its user has the right to give.
    pub(super) fn begin(&mut self, now: Time, site: Site, id: Id, request: &Request) {
        let parted = match request {
            Request::Change(Change::NodeDown { hosts, .. } | Change::NodeRemove { hosts }) => {
                for node in names(hosts).iter().filter_map(|name| machine_called(name)) {
                    self.faults.begin(now, node, Fault::GivenUp(id));
                }
                None
            }
            Request::Change(Change::Configure(settings)) => {
                let grace = &mut self.instances[site.0].node_grace;
                *grace = settings.node_grace.min(*grace);
                None
            }
            Request::Change(Change::Kin(KinChange::Drop { name, .. })) => Net::site_called(name),
            Request::Change(Change::Kin(KinChange::Leave { .. }))
            | Request::Await(Await::Shutdown(_))
            | Request::Recover { force: true } => Some(site),
            _ => None,
        };
        if let Some(child) = parted {
            self.links.begin_parting(now, id, child);
        }
    }

    /// The command has taken effect, or never will.
    pub(super) fn answer(&mut self, now: Time, id: Id) {
        self.faults.end(now, |_, fault| fault == Fault::GivenUp(id));
        self.links.end_parting(now, id);
    }

    /// An agent has taken a frame from one of another instance.
    pub fn hear(&mut self, now: Time, speaker: Node, listener: Node) {
        let leads = |node: Node| self.instances[self.sites[node].0].leader == Some(node);
        if leads(speaker) && leads(listener) {
            self.links
                .hear(now, self.sites[speaker], self.sites[listener]);
        }
    }

    /// Looks at an agent after its turn. `ledger` is that of its instance.
    pub fn follow(
        &mut self,
        now: Time,
        machines: &[Machine],
        node: Node,
        ledger: &Ledger,
    ) -> Verdict {
        let site = self.sites[node];
        let instance = &mut self.instances[site.0];
        instance.leader.take_if(|leader| *leader == node);
        let agent = machines[node].inspect();
        let Some((state, term)) = agent.and_then(|agent| Some((agent.state?, agent.leads_in)))
        else {
            return Ok(());
        };
        if let Some(claim) = term.map(|term| (state.generation, term))
            && claim >= instance.latest_claim
        {
            (instance.leader, instance.latest_claim) = (Some(node), claim);
        }
        instance.replicas.check(now, node, state)?;
        if position(state) <= instance.position {
            return Ok(());
        }
        if std::mem::replace(&mut instance.position, position(state)).0 != state.generation {
            for node in (0..self.sites.len()).filter(|&node| self.sites[node] == site) {
                self.faults.strike(now, node, Fault::Recovery);
            }
        }
        self.follow_nodes(now, site, state, machines);
        let changed = self.instances[site.0].changed_jobs(state);
        (changed.into_iter()).try_for_each(|id| self.follow_job(now, site, (state, id), ledger))
    }

    fn follow_nodes(&mut self, now: Time, site: Site, state: &State, machines: &[Machine]) {
        let (instance, up) = (&mut self.instances[site.0], state.nodes.up());
        if instance.up != *up {
            for rank in (&instance.up - up).iter() {
                if let Some(node) = instance.machines.remove(&rank) {
                    self.faults.set_down(now, node, true);
                }
            }
            for rank in (up - &instance.up).iter() {
                if let Some(node) = machine_called(state.nodes.name(rank)) {
                    instance.machines.insert(rank, node);
                    self.faults.set_down(now, node, false);
                }
            }
            instance.up = up.clone();
        }
        let named_keeper = |node| {
            let rank = state.nodes.find(&name_of(node)).ok()?;
            state.nodes.get(rank)?.1.keeper
        };
        self.faults.end(now, |node, fault| {
            fault == Fault::KeeperGone
                && (machines[node].keeper_id()).is_some_and(|live| named_keeper(node) == Some(live))
        });
    }

    fn follow_job(
        &mut self,
        now: Time,
        site: Site,
        (state, id): (&State, JobId),
        ledger: &Ledger,
    ) -> Verdict {
        let Some((job, of)) = state.jobs.get(id) else {
            return Ok(());
        };
        let Some(tag) = (of.spec.name.parse().ok()).filter(|_| of.spec.kind != JobKind::Exec)
        else {
            return Ok(());
        };
        let (member, is_guest) = ((tag, job.index), of.spec.guest.is_some());
        let news = self.attempts.follow(now, site, member, (id, job), is_guest);
        Invariant::TrueStatus.require(!news.is_back_without_requeue, || {
            format!("job {id} is pending again, but was not requeued")
        })?;
        let subject = Subject {
            id,
            array: job.index.map(|index| (job.batch, index)),
        };
        let submitted = ledger.jobs.submission(tag).filter(|_| !is_guest);
        if news.has_left_queue {
            let held_by = submitted.and_then(|job| job.is_held.then_some(of.user.uid));
            (ledger.requests).check_departure(subject, held_by, news.was_active_until)?;
        }
        let Some(submitted) = submitted else {
            return Ok(());
        };
        // Version 1 keeps the rule of release 0.1, which judged an update only before its entry.
        let old_jobs = &mut self.instances[site.0].jobs_of_version_1;
        old_jobs.extend((state.version() == ClusterVersion::V1).then_some(id));
        if !old_jobs.contains(&id) {
            (ledger.requests).check_extension(subject, submitted, &job.events)?;
        }
        news.losses.iter().try_for_each(|attempt| {
            let parts = self.attempts.with_guests(member, attempt);
            let is_explained = self.explains_loss(
                submitted,
                ledger.may_be_stopping(submitted, subject),
                &parts,
            );
            Invariant::TrueStatus.require(is_explained, || {
                format!("job {id} has lost a node for no reason: {parts:?}")
            })
        })
    }
}

impl Instance {
    fn changed_jobs(&mut self, state: &State) -> BTreeSet<JobId> {
        let active = state.jobs.active().filter_map(|id| {
            let (job, _) = state.jobs.get(id)?;
            Some((id, (job.events.len(), job.launches, job.state())))
        });
        let mut before = std::mem::replace(&mut self.active, active.collect());
        let moved = (self.active.iter()).filter(|&(id, now)| before.remove(id) != Some(*now));
        let mut changed = BTreeSet::from_iter(moved.map(|(&id, _)| id));
        changed.extend(before.into_keys());
        // A job can leave the queue and end within the entries of one turn.
        let after = std::mem::replace(&mut self.cursor, state.feed.cursor());
        if after < self.cursor
            && let Ok(page) = state.feed.read(Some(after), &mut |_| Lookup::Coming)
        {
            let starts = (page.changes.iter()).filter(|change| change.state == JobState::Starting);
            changed.extend(starts.map(|change| change.id));
        }
        changed
    }
}
