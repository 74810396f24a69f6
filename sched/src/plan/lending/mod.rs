//! Which jobs a parent hands to which children, and which it asks back.
//!
//! The parent gives out no core of a child, so its view of them may be stale at no risk. It goes
//! through the queue in order. A job goes to a child with idle room, or else waits in the shortest
//! backlog, where that child's policy protects it. A job that no child has room for keeps later ones
//! from the children that it could use.

mod parts;
mod recalls;
mod room;

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use self::room::{Fit, Room};
use super::walk::{Allowances, Walk};
use super::{Situation, would_fit};
use crate::{
    Amounts, Job, JobId, KeeperId, LinkId, LoanPlan, LoanStep, Node, PartPlan, Placed, QueueState,
    Submitted, hostlist,
};

/// A pass stops once it has looked at this many nodes, or done as much else.
const MAX_WORK: usize = 2_000_000;
/// What it costs to look a job up, counted in looks at a node.
const LOOKUP_WORK: usize = 20;
const LOOK_TIME: Duration = Duration::from_nanos(25);
/// A pass makes so many loans at most. More would only wait for the log.
const MAX_LOANS: usize = 1024;

/// A child, or the instance's own nodes.
#[derive(Clone, Debug)]
pub struct Venue {
    /// Which.
    pub link: LinkId,
    /// What the names of its nodes begin with.
    pub prefix: String,
    /// Its nodes. Those that take jobs have any keeper.
    pub nodes: Vec<Node>,
    /// From cluster version 2 on: which of the child's lists of nodes that is. A child that has changed
    /// its nodes since gives back a job that does not fit, where it would else refuse it for good.
    pub census: Option<u64>,
    /// How many jobs wait there. It is `None` until the child is heard from or given up on, and till
    /// then keeps what it has.
    pub queued: Option<u64>,
}

struct Lender<'a> {
    at: &'a Situation<'a>,
    rooms: Vec<Room<'a>>,
    /// How each kind of job fits in each room.
    fits: BTreeMap<u64, Rc<[Option<Fit>]>>,
    /// The nodes of all rooms. Each that takes jobs has the place of its room for a keeper.
    all: OnceCell<Vec<Node>>,
    licenses: Amounts,
    /// Whether a job in parts is waiting for some of them.
    is_assembling: bool,
    steps: Vec<LoanStep>,
    work: usize,
}

/// What the next job of a lane can hope for.
enum Turn {
    Lent,
    Passed,
    Stuck,
}

/// What to do about loans now, and about how long it took to decide.
pub fn plan_loans<'a>(
    at: &Situation,
    venues: impl Iterator<Item = &'a Venue>,
) -> (Vec<LoanStep>, Duration) {
    let mut lender = Lender {
        at,
        rooms: venues.map(Room::new).collect(),
        fits: BTreeMap::new(),
        all: OnceCell::new(),
        licenses: at.table.free_licenses(at.rules),
        is_assembling: false,
        steps: Vec::new(),
        work: 0,
    };
    lender.count_backlogs();
    lender.lend();
    lender.recall();
    (lender.steps, LOOK_TIME * lender.work as u32)
}

impl<'a> Lender<'a> {
    fn count_backlogs(&mut self) {
        self.work += self
            .rooms
            .iter()
            .map(|it| it.venue.nodes.len())
            .sum::<usize>();
        for (_, loan) in self.at.table.waiting_loans() {
            self.is_assembling |= loan.placed.is_some();
            self.work += LOOKUP_WORK;
            let first = self.at.table.range(loan.jobs.clone()).next();
            for part in loan.parts.iter().filter(|part| !part.is_ready) {
                let Some(at) = self.room_of(part.link) else {
                    continue;
                };
                self.rooms[at].take(part.weight, loan.unstarted);
                if let Some((id, job)) = first {
                    self.rooms[at].note_waiting((job.seniority, id));
                }
            }
        }
    }

    fn room_of(&self, link: LinkId) -> Option<usize> {
        self.rooms.iter().position(|room| room.venue.link == link)
    }

    fn lend(&mut self) {
        let Situation {
            table, rules, held, ..
        } = *self.at;
        let (mut walk, mut allowances) = (Walk::new(table, table.lanes()), Allowances::default());
        while self.work < MAX_WORK
            && self.steps.len() < MAX_LOANS
            && self
                .rooms
                .iter()
                .any(|room| room.is_child() && !room.is_closed)
            && let Some((turn, lane)) = walk.next()
            && let Some((job, of)) = table.get(turn.1)
        {
            self.work += LOOKUP_WORK;
            let licenses = Amounts::of_counted(&of.spec.shape.licenses);
            let is_due = !held.contains(&turn.1)
                && !of.spec.is_own_part()
                && allowances.allow(table, rules, &of);
            let outcome = match is_due && self.licenses.covers(&licenses) {
                true => self.consider(turn.1, job, &of, lane.kind),
                false if held.contains(&turn.1) => Turn::Passed,
                false => Turn::Stuck,
            };
            if let Turn::Lent = outcome {
                allowances.count(&of);
            }
            // No later job is lent with licences that this one waits for.
            if is_due && !licenses.others.is_empty() && self.is_in_reach(job, &of) {
                self.licenses -= &licenses;
            }
            if !matches!(outcome, Turn::Stuck) || job.setbacks.is_some() {
                walk.go_on(turn, lane);
            }
        }
    }

    /// Those of the job's partitions that start jobs.
    fn partitions(&self, of: &Submitted) -> Vec<String> {
        let is_started = |name: &&String| self.at.table.queue_state(name) != QueueState::Stopped;
        of.spec
            .partitions
            .iter()
            .filter(is_started)
            .cloned()
            .collect()
    }

    fn fits(&mut self, of: &Submitted, kind: u64) -> Rc<[Option<Fit>]> {
        if let Some(fits) = self.fits.get(&kind) {
            return fits.clone();
        }
        let partitions = self.partitions(of);
        let fit =
            |room: &Room| room.fit(&of.spec.shape, &partitions, self.at.rules, &mut self.work);
        let fits: Rc<[_]> = self.rooms.iter().map(fit).collect();
        self.fits.insert(kind, fits.clone());
        fits
    }

    fn consider(&mut self, id: JobId, job: &Job, of: &Submitted, kind: u64) -> Turn {
        let fits = self.fits(of, kind);
        let able = fits
            .iter()
            .enumerate()
            .filter_map(|(at, fit)| Some((at, (*fit)?)));
        let able = Vec::from_iter(able.filter(|&(at, _)| self.rooms[at].would_have(job)));
        if able.is_empty() {
            return self.consider_parts(id, job, of);
        }
        // An array goes on in one child for as long as it can, so that it travels as a range.
        let last = self.extendable(id, job).map(|plan| plan.parts[0].part.link);
        let options = able.iter().map(|&(at, fit)| (at, fit, &self.rooms[at]));
        let best = options
            .filter(|(_, fit, room)| room.accepts(fit))
            .max_by_key(|&(at, fit, room)| {
                let is_idle = room.is_idle_for(&fit);
                let lead = if is_idle {
                    room.spare
                } else {
                    room.ahead_share()
                };
                (
                    is_idle,
                    room.is_child(),
                    last == Some(room.venue.link),
                    lead,
                    Reverse(at),
                )
            });
        let Some((at, fit, _)) = best else {
            able.iter()
                .for_each(|&(at, _)| self.rooms[at].is_closed = true);
            return Turn::Stuck;
        };
        self.rooms[at].take(fit.weight, 1);
        self.rooms[at].note_waiting((job.seniority, id));
        let room = &self.rooms[at];
        if !room.is_child() {
            return Turn::Passed;
        }
        let goes_on = last == Some(room.venue.link);
        match self.steps.last_mut() {
            Some(LoanStep::Lend(plan)) if goes_on => plan.jobs.end += 1,
            _ => {
                let part = room.part(fit.weight, Vec::new());
                let shape = room.translate(&of.spec.shape, fit.partition, self.at.rules);
                let census = room.venue.census;
                let parts = vec![PartPlan {
                    part,
                    shape,
                    census,
                }];
                self.push_loan(id, job, fit.partition, parts, None);
            }
        }
        Turn::Lent
    }

    /// The last loan, if this job could be its next member.
    fn extendable(&self, id: JobId, job: &Job) -> Option<&LoanPlan> {
        let LoanStep::Lend(plan) = self.steps.last()? else {
            return None;
        };
        let terms = |job: &Job| (job.batch, job.amendment, job.attempts);
        let is_next = plan.jobs.end == id.0 && plan.placed.is_none();
        (is_next && terms(self.at.table.get(JobId(id.0 - 1))?.0) == terms(job)).then_some(plan)
    }

    fn push_loan(
        &mut self,
        id: JobId,
        job: &Job,
        partition: usize,
        parts: Vec<PartPlan>,
        placed: Option<Placed>,
    ) {
        let (jobs, amendment) = (id.0..id.0 + 1, job.amendment);
        self.steps.push(LoanStep::Lend(LoanPlan {
            jobs,
            amendment,
            partition,
            parts,
            placed,
        }));
    }

    fn all(&self) -> &[Node] {
        self.all.get_or_init(|| {
            let nodes = self.rooms.iter().enumerate().flat_map(|(at, room)| {
                let keeper = move |node: &Node| node.keeper.map(|_| KeeperId(at as u64));
                room.venue.nodes.iter().map(move |node| Node {
                    keeper: keeper(node),
                    ..node.clone()
                })
            });
            let mut nodes = Vec::from_iter(nodes);
            nodes.sort_by(|a, b| hostlist::natural_order(&a.profile.name, &b.profile.name));
            nodes
        })
    }

    fn is_in_reach(&mut self, job: &Job, of: &Submitted) -> bool {
        self.work += self.all().len();
        would_fit(job, of.spec, self.at.rules, self.all(), |node| {
            node.keeper.is_some()
        })
    }

    /// Whether only children that have refused the job could ever run it.
    fn is_hopeless(&self, job: &Job, of: &Submitted) -> bool {
        let refusing = Vec::from_iter(self.rooms.iter().filter(|room| !room.would_have(job)));
        let is_left = |node: &Node| !refusing.iter().any(|room| room.has(&node.profile.name));
        !refusing.is_empty() && !would_fit(job, of.spec, self.at.rules, self.all(), is_left)
    }
}
