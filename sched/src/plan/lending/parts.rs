//! Jobs that fit in no one venue. The parent names their nodes, and each part waits for its own in its
//! child's queue and then holds them until all are ready.
//!
//! Two such jobs could each hold what the other needs. So only one at a time may wait. Any other is
//! tried only on idle nodes, and gives them up if it does not start soon.
//!
//! The sooner the parts follow each other, the less is idle. So the job stays with the parent until no
//! earlier one waits in the children that it uses, and there its parts go first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::room::{Room, weigh};
use super::{LOOKUP_WORK, Lender, Turn};
use crate::demand::{Demand, Offer};
use crate::{
    Amounts, Job, JobId, Loan, LoanStep, Node, PartPlan, Per, Placed, Shape, Submitted, hostlist,
};

/// How long a job that is not the oldest in parts may hold some nodes while it waits for others.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long the oldest keeps its nodes before it may move to others that have come free.
const STAY: Duration = Duration::from_secs(1);
/// Nodes that a job has just let go look busy for a moment, and it must not choose by that.
const PAUSE: Duration = Duration::from_millis(500);

fn room_at(node: &Node) -> Option<usize> {
    node.keeper.map(|keeper| keeper.0 as usize)
}

impl Lender<'_> {
    pub(super) fn consider_parts(&mut self, id: JobId, job: &Job, of: &Submitted) -> Turn {
        self.work += LOOKUP_WORK * self.all().len();
        if self.is_hopeless(job, of) {
            self.steps.push(LoanStep::Fail(id));
            return Turn::Passed;
        }
        let room = |node: &Node| {
            Some(&self.rooms[room_at(node)?]).filter(|it| it.would_have(job) && !it.is_closed)
        };
        let disbanded = job.setbacks.as_ref().and_then(|it| it.disbanded);
        let may_wait = !self.is_assembling && disbanded.is_none_or(|it| self.at.now >= it + PAUSE);
        let idle = self.place(of, |node| {
            room(node).filter(|it| it.spare > 0).map(|_| &node.free)
        });
        let is_next = |room: &&Room| !room.has_waiting_before((job.seniority, id));
        let later = || {
            self.place(of, |node| {
                room(node).filter(is_next).map(|_| &node.profile.capacity)
            })
        };
        let is_known = self.rooms.iter().all(|room| room.venue.queued.is_some());
        let placement = idle.or_else(|| may_wait.then(later).flatten());
        let Some((demand, offers)) = placement.filter(|_| is_known) else {
            return Turn::Stuck;
        };
        let (parts, placed) = self.split(&demand, &offers);
        for PartPlan { part, .. } in &parts {
            let room = self.room_of(part.link);
            room.into_iter()
                .for_each(|at| self.rooms[at].take(part.weight, 1));
        }
        self.is_assembling = true;
        self.push_loan(id, job, demand.way.partition, parts, Some(placed));
        Turn::Lent
    }

    /// The job on the least busy of the nodes on which `room` gives it any.
    fn place<'b, 'c>(
        &'c self,
        of: &Submitted<'b>,
        room: impl Fn(&'c Node) -> Option<&'c Amounts>,
    ) -> Option<(Demand<'b>, Vec<Offer>)> {
        let nodes = self.all();
        let mut order = Vec::from_iter(0..nodes.len());
        order.sort_by_key(|&at| {
            let Node { free, profile, .. } = &nodes[at];
            Reverse(u64::from(free.cores) * 1024 / u64::from(profile.capacity.cores.max(1)))
        });
        let mut demand = Demand::new(&of.spec.shape, nodes);
        let offers = demand
            .ways(&self.partitions(of), self.at.rules)
            .into_iter()
            .find_map(|way| {
                demand.choose(way, self.at.rules);
                demand.place(order.iter().copied(), |at| {
                    demand.offer(at, &nodes[at], room(&nodes[at])?)
                })
            })?;
        Some((demand, offers))
    }

    fn split(&self, demand: &Demand, offers: &[Offer]) -> (Vec<PartPlan>, Placed) {
        let nodes = self.all();
        let name = |offer: &Offer| &*nodes[offer.at].profile.name;
        let mut places = BTreeMap::<usize, Vec<u32>>::new();
        for (place, offer) in (0..).zip(offers) {
            places
                .entry(room_at(&nodes[offer.at]).unwrap_or(0))
                .or_default()
                .push(place);
        }
        let parts = places.into_iter().map(|(at, places)| {
            let (room, own) = (
                &self.rooms[at],
                places.iter().map(|&at| &offers[at as usize]),
            );
            let mut shape = Shape {
                nodes: Some(places.len() as u32),
                max_nodes: None,
                tasks: Some(own.clone().map(|it| it.tasks).sum()),
                hosts: Some(hostlist::fold(
                    own.clone().map(|it| &name(it)[room.venue.prefix.len()..]),
                )),
                host_tasks: own.clone().map(|it| it.tasks).collect(),
                excluded: None,
                constraint: None,
                ..demand.shape.clone()
            };
            if let Some(gpus) = shape.gpus.as_mut().filter(|it| it.per == Per::Job) {
                gpus.count = own.clone().map(|it| it.gpus).sum();
            }
            let weight = weigh(demand, nodes, own);
            PartPlan {
                part: room.part(weight, places),
                shape: Some(Box::new(shape)),
                census: room.venue.census,
            }
        });
        let placed = Placed {
            nodelist: hostlist::fold(offers.iter().map(name)),
            tasks: offers.iter().map(|it| it.tasks).collect(),
        };
        (parts.collect(), placed)
    }

    /// Whether a job that waits for some of its parts should let all of them go.
    pub(super) fn should_disband(
        &mut self,
        loan: &Loan,
        placed: &Placed,
        of: &Submitted,
        is_oldest: bool,
    ) -> bool {
        self.work += LOOKUP_WORK * self.all().len();
        if self.rooms.iter().any(|room| room.venue.queued.is_none()) {
            return false;
        }
        let (nodes, age) = (self.all(), self.at.now.saturating_sub(loan.made));
        let names = hostlist::expand(&placed.nodelist).unwrap_or_default();
        let find = |name: &String| {
            let at = nodes
                .binary_search_by(|it| hostlist::natural_order(&it.profile.name, name))
                .ok()?;
            nodes[at].keeper.map(|_| at)
        };
        let Some(chosen) = names.iter().map(find).collect::<Option<Vec<_>>>() else {
            return true;
        };
        if !is_oldest || age < STAY {
            return !is_oldest && age >= PATIENCE;
        }
        let ready = loan
            .parts
            .iter()
            .filter(|part| part.is_ready)
            .flat_map(|part| &part.places);
        let held = BTreeSet::from_iter(ready.map(|&place| &names[place as usize]));
        // Free nodes are to be had where no job waits but, it may be, its own part.
        let better = self.place(of, |node| match self.rooms[room_at(node)?].venue.queued? {
            _ if held.contains(&node.profile.name) => Some(&node.profile.capacity),
            queued => (queued <= 1).then_some(&node.free),
        });
        let is_stuck = |&at: &usize| {
            !held.contains(&nodes[at].profile.name) && nodes[at].free != nodes[at].profile.capacity
        };
        better.is_some_and(|(_, offers)| {
            let kept = BTreeSet::from_iter(offers.iter().map(|it| it.at));
            chosen.iter().any(|at| is_stuck(at) && !kept.contains(at))
        })
    }
}
