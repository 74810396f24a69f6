//! Makes, changes and ends reservations, and replaces their nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use banyan_base::{NodeId, NodeSet};

use super::JobTable;
use crate::node::find_node;
use crate::units::format_duration;
use crate::{
    Constraint, EndCause, Job, JobFact, JobId, Node, Reservation, ReservationSpec,
    ReservationTimes, ReservedNodes, Resources, Rules, Stamp, Timestamp, count, hostlist,
};

const MAX_RESERVATIONS: usize = 1024;
/// The most nodes of all reservations together, which bounds what they add to a pass.
const MAX_RESERVED_NODES: usize = 250_000;

/// What stands in the way of one reservation, on each node and among the licences.
struct Competition<'a> {
    spec: &'a ReservationSpec,
    /// The other reservations that hold at some time when this one does, and may not overlap it.
    rivals: Vec<&'a Reservation>,
    /// What the jobs from outside will hold on each node when it begins, with the job that ends last and its end.
    jobs: BTreeMap<NodeId, (Resources, (Timestamp, JobId))>,
    job_licenses: Resources,
}

impl Competition<'_> {
    /// The cores of the node that would be left if the reservation had its share. `None` if it has too few.
    fn spare_cores(&self, node: &Node) -> Option<u32> {
        let capacity = &node.profile.capacity;
        let rivals = self
            .rivals
            .iter()
            .filter(|rival| rival.nodes.contains(node.id));
        let taken: u64 = rivals
            .map(|rival| u64::from(rival.share_of(capacity).cores.max(1)))
            .sum();
        let wanted = self.spec.cores_per_node.unwrap_or(capacity.cores);
        capacity
            .cores
            .checked_sub(taken.try_into().ok()?)?
            .checked_sub(wanted)
    }

    /// The end and the id of a job that would still have the reservation's share of the node.
    fn job_in_the_way(&self, node: &Node) -> Option<(Timestamp, JobId)> {
        let (held, last) = self.jobs.get(&node.id)?;
        let has_room = self.spec.cores_per_node.is_some()
            && !held.restricts_neighbours()
            && Some(held.cores) <= self.spare_cores(node);
        (!has_room).then_some(*last)
    }

    /// Why the reservation cannot have a node that it names.
    fn check_node(&self, node: &Node, now: Timestamp) -> Result<(), String> {
        let name = &node.profile.name;
        if self.spare_cores(node).is_none() {
            let rival = self
                .rivals
                .iter()
                .find(|rival| rival.nodes.contains(node.id));
            return Err(match rival {
                Some(rival) => format!(
                    "it would overlap the reservation {:?} on {name}",
                    rival.spec.name
                ),
                None => format!(
                    "{name} has only {}",
                    count(node.profile.capacity.cores, "core")
                ),
            });
        }
        match self
            .job_in_the_way(node)
            .filter(|_| !self.spec.ignores_jobs)
        {
            Some((end, job)) => {
                let how_long = match end {
                    ReservationTimes::NEVER => "has no time limit; give it one".into(),
                    end => format!(
                        "may run for another {}; begin later",
                        format_duration(end.since(now))
                    ),
                };
                Err(format!(
                    "job {job} on {name} {how_long}, or let it run on with --ignore-jobs"
                ))
            }
            None => Ok(()),
        }
    }

    fn check_licenses(&self, rules: &Rules) -> Result<(), String> {
        let mut free = rules.all_licenses();
        self.rivals
            .iter()
            .for_each(|rival| free -= &rival.spec.reserved_licenses());
        if !self.spec.ignores_jobs {
            free -= &self.job_licenses;
        }
        for license in &self.spec.licenses {
            let (name, available) = (&license.name, free.count_of(&license.name));
            if !rules.licenses.contains_key(name) {
                return Err(format!(
                    "there is no licence {name:?}; `banyan queue` lists them"
                ));
            } else if available < license.count {
                return Err(format!(
                    "jobs and other reservations leave only {available} of the licence {name:?} then"
                ));
            }
        }
        Ok(())
    }

    /// The nodes from which the reservation may choose: first those that are free in time, then those that are
    /// free soonest.
    fn candidates<'n>(&self, rules: &Rules, nodes: &'n [Node]) -> Result<Vec<&'n Node>, String> {
        let mut found = Vec::from_iter(matching_nodes(self.spec, rules, nodes)?);
        found.retain(|node| node.takes_jobs() && self.spare_cores(node).is_some());
        found.sort_by_cached_key(|node| (self.job_in_the_way(node), node.profile.weight));
        Ok(found)
    }
}

/// The nodes in the reservation's partition that meet its constraint.
fn matching_nodes<'n>(
    spec: &ReservationSpec,
    rules: &Rules,
    nodes: &'n [Node],
) -> Result<impl Iterator<Item = &'n Node> + use<'n>, String> {
    let partition = spec
        .partition
        .as_ref()
        .map(|name| rules.require_partition(name))
        .transpose()?;
    let constraint = spec
        .constraint
        .as_deref()
        .map(str::parse::<Constraint>)
        .transpose()?;
    if constraint
        .as_ref()
        .is_some_and(|parsed| parsed.alternatives() > 1 || parsed.counted_nodes() > 0)
    {
        return Err("a reservation's constraint has neither brackets nor counts".into());
    }
    Ok(nodes.iter().filter(move |node| {
        partition.is_none_or(|index| node.profile.is_in_partition(index))
            && constraint
                .iter()
                .all(|parsed| parsed.admits(0, &node.profile.features))
    }))
}

fn wants_other_nodes(reservation: &Reservation, takes_jobs: impl Fn(NodeId) -> bool) -> bool {
    let spec = &reservation.spec;
    !(spec.is_static || spec.is_maintenance || spec.nodes == ReservedNodes::All)
        && (!reservation.nodes.iter().all(&takes_jobs)
            || reservation.stand_ins.values().any(|&node| takes_jobs(node)))
}

impl JobTable {
    /// The reservations, by name.
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.reservations.values().map(Arc::as_ref)
    }

    pub(crate) fn shared_reservations(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.reservations.values()
    }

    /// The reservation of this name.
    pub fn reservation(&self, name: &str) -> Option<&Reservation> {
        self.reservations.get(name).map(Arc::as_ref)
    }

    /// Like [`Self::reservation`], but gives an error message for the user if there is none.
    pub fn require_reservation(&self, name: &str) -> Result<&Reservation, String> {
        (self.reservation(name)).ok_or_else(|| {
            format!("there is no reservation {name:?}; `banyan reservation` lists them")
        })
    }

    /// The jobs that are starting or running in the reservation.
    pub fn jobs_in_reservation<'a>(&'a self, name: &'a str) -> impl Iterator<Item = JobId> + 'a {
        let is_inside = move |id: &JobId| {
            self.allocation(*id)
                .is_some_and(|own| own.reservation.as_deref() == Some(name))
        };
        self.active().filter(is_inside)
    }

    fn competition<'a>(
        &'a self,
        stamp: Stamp,
        rules: &Rules,
        spec: &'a ReservationSpec,
    ) -> Competition<'a> {
        let is_rival = |other: &&Reservation| {
            other.spec.name != spec.name
                && other.spec.is_maintenance == spec.is_maintenance
                && other
                    .spec
                    .times
                    .first_meeting(spec.times, stamp.wall)
                    .is_some()
        };
        let mut competition = Competition {
            spec,
            rivals: self.reservations().filter(is_rival).collect(),
            jobs: BTreeMap::new(),
            job_licenses: Resources::default(),
        };
        let begins = spec
            .times
            .spans_after(stamp.wall)
            .next()
            .map(|span| span.start.max(stamp.wall));
        self.for_each_allocated(stamp.uptime, |held| {
            // A launch may have to wait until its victims are killed, and then needs a moment to start.
            let awaits_victims = self
                .job(held.job)
                .and_then(Job::launch)
                .is_some_and(|launch| launch.awaits_room);
            let delay = match awaits_victims {
                true => rules.kill_grace + Duration::from_secs(1),
                false => Duration::ZERO,
            };
            let end =
                ReservationTimes::span(stamp.wall, held.time_left.map(|left| left + delay)).end;
            if Some(end) <= begins || held.reservation == Some(&spec.name) {
                return;
            }
            // What a rival has reserved is counted already, whether or not its jobs use it.
            let rival = competition
                .rivals
                .iter()
                .find(|rival| Some(&*rival.spec.name) == held.reservation);
            match held.node {
                Some(node) if rival.is_some_and(|rival| rival.nodes.contains(node)) => {}
                Some(node) => {
                    let (sum, last) = competition.jobs.entry(node).or_default();
                    // A suspended job will want its cores back.
                    let attempt = self.attempt_of(held.job);
                    let share = attempt
                        .filter(|own| own.suspension.is_some())
                        .and_then(|own| own.remaining.get(&node));
                    *sum += share.map_or(&held.resources, |(_, whole)| whole);
                    *last = (end, held.job).max(*last);
                }
                None => {
                    let mut licenses = held.resources.into_owned();
                    for reserved in rival.iter().flat_map(|rival| &rival.spec.licenses) {
                        licenses.others.remove(&reserved.name);
                    }
                    competition.job_licenses += &licenses;
                }
            }
        });
        competition
    }

    /// Makes a reservation, or changes the one of that name, which keeps its nodes where it can. `nodes` are the
    /// instance's own. A refusal changes nothing.
    pub fn reserve(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        mut spec: ReservationSpec,
        nodes: &[Node],
    ) -> Result<(), String> {
        spec.check()?;
        spec.accounts
            .iter()
            .try_for_each(|name| self.accounts.account_id(name).map(drop))?;
        let old = self.reservation(&spec.name);
        if spec.times.spans_after(stamp.wall).next().is_none() {
            return Err("the reservation would end in the past".into());
        } else if old.is_none() && self.reservations.len() >= MAX_RESERVATIONS {
            return Err(format!("there are at most {MAX_RESERVATIONS} reservations"));
        }
        if let ReservedNodes::Cores(cores) = spec.nodes {
            let largest = matching_nodes(&spec, rules, nodes)?
                .map(|node| node.profile.capacity.cores)
                .max();
            let node_count = cores.div_ceil(largest.unwrap_or(1).max(1));
            (spec.nodes, spec.cores_per_node) = (
                ReservedNodes::Count(node_count),
                Some(cores.div_ceil(node_count)),
            );
        }
        let competition = self.competition(stamp, rules, &spec);
        competition.check_licenses(rules)?;
        let chosen = self.choose_reserved_nodes(stamp, rules, &competition, nodes)?;
        let others = self
            .reservations()
            .filter(|other| other.spec.name != spec.name);
        if others.map(|other| other.nodes.len()).sum::<usize>() + chosen.len() > MAX_RESERVED_NODES
        {
            return Err(format!(
                "all reservations together have at most {MAX_RESERVED_NODES} nodes"
            ));
        }
        let inside = Vec::from_iter(self.jobs_in_reservation(&spec.name));
        if let Some((old, job)) = old.zip(inside.first()) {
            let is_taken_away =
                |node| !chosen.contains(node) && self.ledger.is_used_by(&spec.name, node);
            // The jobs of a reservation that has only licences may run on any node.
            let has_nodes = old.has_nodes() || !chosen.is_empty();
            let loses_node = has_nodes && nodes.iter().map(|node| node.id).any(is_taken_away);
            if spec.times.span_at(stamp.wall).is_none() || loses_node {
                return Err(format!(
                    "job {job} or another one would be left outside it; wait until they have ended"
                ));
            }
        }
        if self.reservations.is_empty() {
            self.reservations_reviewed = stamp.wall;
        }
        let reservation = Reservation {
            spec,
            nodes: chosen,
            stand_ins: BTreeMap::new(),
            changed: stamp.wall,
        };
        self.reservations
            .insert(reservation.spec.name.clone(), reservation.into());
        // The time limits of its jobs were cut to its old end.
        for id in inside {
            let uncut = self
                .spec(id)
                .filter(|spec| !spec.is_secondary())
                .map(|spec| match spec.start_limits.min_time {
                    Some(_) => self.allocation(id).and_then(|own| own.time_limit).into(),
                    None => spec.time_limit,
                });
            uncut
                .into_iter()
                .for_each(|asked| self.set_time_limit(stamp, rules, id, asked));
        }
        self.unblocked
            .extend(self.handovers.suspended.iter().map(|&(_, job)| job));
        Ok(())
    }

    fn choose_reserved_nodes(
        &self,
        stamp: Stamp,
        rules: &Rules,
        competition: &Competition,
        nodes: &[Node],
    ) -> Result<NodeSet, String> {
        let (spec, old) = (competition.spec, self.reservation(&competition.spec.name));
        let named: Vec<_> = match &spec.nodes {
            ReservedNodes::None | ReservedNodes::Cores(_) => Vec::new(),
            ReservedNodes::All => matching_nodes(spec, rules, nodes)?.collect(),
            ReservedNodes::Named(list) => {
                let find = |name: String| match find_node(nodes, &name) {
                    Some(position) => Ok(&nodes[position]),
                    None => Err(format!(
                        "there is no node {name:?}; `banyan nodes` lists them"
                    )),
                };
                let names = hostlist::expand(list).map_err(|error| error.to_string())?;
                names.into_iter().map(find).collect::<Result<_, _>>()?
            }
            &ReservedNodes::Count(wanted) => {
                let mut found = competition.candidates(rules, nodes)?;
                let unreserved = found.len();
                let is_own = |node: &Node| old.is_some_and(|old| old.nodes.contains(node.id));
                found
                    .retain(|node| spec.ignores_jobs || competition.job_in_the_way(node).is_none());
                found.sort_by_key(|node| {
                    (!self.ledger.is_used_by(&spec.name, node.id), !is_own(node))
                });
                if found.len() < wanted as usize {
                    return Err(format!(
                        "it needs {}, but of the suitable ones {unreserved} are up and not reserved then, and {} of those have no job that may still run",
                        count(wanted, "node"),
                        found.len()
                    ));
                }
                found.into_iter().take(wanted as usize).collect()
            }
        };
        named
            .iter()
            .try_for_each(|node| competition.check_node(node, stamp.wall))?;
        Ok(named.iter().map(|node| node.id).collect())
    }

    /// Removes a reservation in which no job runs.
    pub fn delete_reservation(&mut self, name: &str) -> Result<(), String> {
        self.require_reservation(name)?;
        if let Some(job) = self.jobs_in_reservation(name).next() {
            return Err(format!(
                "job {job} runs in the reservation {name:?}; cancel it, or wait until it has ended"
            ));
        }
        self.reservations.remove(name);
        self.unblocked
            .extend(self.handovers.suspended.iter().map(|&(_, job)| job));
        Ok(())
    }

    /// When a reservation next begins or ends.
    pub(super) fn next_reservation_change(&self) -> Option<Timestamp> {
        let changes = self
            .reservations()
            .filter_map(|own| own.spec.times.next_change(self.reservations_reviewed));
        changes.min()
    }

    /// Stops the jobs whose reservations have ended, and removes the reservations that will not recur.
    pub(super) fn review_reservations(&mut self, stamp: Stamp) {
        if self
            .next_reservation_change()
            .is_none_or(|due| due > stamp.wall)
        {
            return;
        }
        self.reservations_reviewed = stamp.wall;
        for id in self.active.clone() {
            let name = self.allocation(id).and_then(|own| own.reservation.clone());
            let holds = |name: &String| {
                self.reservation(name)
                    .and_then(|own| own.spec.times.span_at(stamp.wall))
                    .is_some()
            };
            if let Some(name) = name.filter(|name| !holds(name)) {
                self.return_to_queue(id);
                if self.job(id).is_some_and(|job| job.attempt().is_some()) {
                    self.end_with_fact(
                        stamp,
                        id,
                        EndCause::Timeout,
                        JobFact::ReservationEnded(name),
                    );
                }
            }
        }
        for (name, reservation) in self.reservations.clone() {
            if reservation
                .spec
                .times
                .spans_after(stamp.wall)
                .next()
                .is_none()
            {
                self.reservations.remove(&name);
            }
        }
        self.unblocked
            .extend(self.handovers.suspended.iter().map(|&(_, job)| job));
    }

    /// Whether [`Self::replace_reserved_nodes`] may have anything to do.
    pub fn has_reserved_nodes_to_replace(&self, takes_jobs: impl Fn(NodeId) -> bool) -> bool {
        self.reservations()
            .any(|reservation| wants_other_nodes(reservation, &takes_jobs))
    }

    /// Gives each reservation other nodes for those that take no jobs. It gets such a node back when that takes
    /// jobs again, unless the stand-in is in use.
    pub fn replace_reserved_nodes(&mut self, stamp: Stamp, rules: &Rules, nodes: &[Node]) {
        let by_id = BTreeMap::from_iter(nodes.iter().map(|node| (node.id, node)));
        let takes_jobs = |id| by_id.get(&id).is_some_and(|node| node.takes_jobs());
        let changing = Vec::from_iter(
            self.reservations
                .values()
                .filter(|own| wants_other_nodes(own, takes_jobs))
                .cloned(),
        );
        for old in changing {
            let (mut new, competition) = (
                Reservation::clone(&old),
                self.competition(stamp, rules, &old.spec),
            );
            let is_free = |id| {
                let node = by_id.get(&id);
                node.is_some_and(|node| {
                    node.takes_jobs() && competition.check_node(node, stamp.wall).is_ok()
                })
            };
            for (&stand_in, &original) in &old.stand_ins {
                if is_free(original) && !self.ledger.is_used_by(&old.spec.name, stand_in) {
                    new.stand_ins.remove(&stand_in);
                    new.nodes.remove(stand_in);
                    new.nodes.insert(original);
                }
            }
            let originals = NodeSet::from_iter(new.stand_ins.values().copied());
            let mut spares = competition.candidates(rules, nodes).unwrap_or_default();
            spares.retain(|node| !new.nodes.contains(node.id));
            let lost = Vec::from_iter(new.nodes.iter().filter(|&node| !takes_jobs(node)));
            let profile_of = |id| by_id.get(&id).map(|node| &node.profile);
            for node in lost {
                // A stand-in must be in the same partitions, and have at least the same features and resources.
                let is_alike = |spare: &&Node| {
                    profile_of(node).is_none_or(|lost| {
                        spare.profile.partitions & lost.partitions == lost.partitions
                            && spare.profile.capacity.cores >= lost.capacity.cores
                            && spare.profile.capacity.gpus >= lost.capacity.gpus
                            && lost
                                .features
                                .iter()
                                .all(|feature| spare.profile.features.contains(feature))
                    })
                };
                if let Some(index) = spares.iter().position(is_alike) {
                    let (spare, original) = (
                        spares.remove(index).id,
                        new.stand_ins.remove(&node).unwrap_or(node),
                    );
                    new.nodes.remove(node);
                    new.nodes.insert(spare);
                    match originals.contains(spare) {
                        true => new.stand_ins.retain(|_, replaced| *replaced != spare),
                        false => _ = new.stand_ins.insert(spare, original),
                    }
                }
            }
            if new != *old {
                new.changed = stamp.wall;
                self.reservations.insert(new.spec.name.clone(), new.into());
            }
        }
    }
}
