//! The parent's side of a loan: making it, and taking jobs back.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::JobTable;
use crate::{
    About, AttemptId, ClusterVersion, Event, Grant, Guest, JobId, JobKind, JobSpec, Lending, Lent,
    Letter, LinkId, LoanId, Phase, Placed, Rules, Shape, Span, Stamp, TimeLimit, Tolerate, Trouble,
    Wish, hostlist,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Loans {
    last: u64,
    by_id: OrdMap<LoanId, Arc<Loan>>,
    /// Those that have jobs which have not started.
    waiting: OrdSet<LoanId>,
}

/// Jobs that children have, until all of them have ended or come back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loan {
    /// Their ids. [`Job::loan`](crate::Job::loan) says which are still in it.
    pub jobs: Range<u64>,
    /// Who has them. A loan with several parts has one job.
    pub parts: Vec<Part>,
    /// With several parts: the nodes of all.
    pub placed: Option<Placed>,
    /// See [`Guest::needs_go`].
    pub needs_go: bool,
    /// Whether its guests have a [`Span`], which may be that of a parent's job.
    pub has_span: bool,
    /// The instance's uptime when it was made.
    pub made: Duration,
    /// How many of its jobs have not started.
    pub unstarted: u32,
    /// How many are still in it.
    open: u32,
}

/// What one child has of a [`Loan`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// The child.
    pub link: LinkId,
    /// What the names of its nodes begin with here.
    pub prefix: String,
    /// How many of its cores each job keeps from others.
    pub weight: u64,
    /// With several parts: the places of its nodes in [`Loan::placed`], ascending.
    pub places: Vec<u32>,
    /// With several parts: whether it awaits the go.
    pub is_ready: bool,
}

impl Part {
    /// The child's name.
    pub fn name(&self) -> &str {
        self.prefix.strip_suffix('/').unwrap_or("this instance")
    }
}

/// A decision of [`plan_loans`](crate::plan_loans). Applying it checks it again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LoanStep {
    /// Makes a loan.
    Lend(LoanPlan),
    /// Asks for the jobs of these ids back.
    Recall(Range<u64>),
    /// Fails a job that only children could run which have refused it.
    Fail(JobId),
    /// Fails a job whose loan is too long for an entry of the log.
    Overflow(JobId),
}

/// See [`LoanStep::Lend`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoanPlan {
    /// The ids of jobs of one submission.
    pub jobs: Range<u64>,
    /// See [`Placement::amendment`](crate::Placement::amendment).
    pub amendment: u64,
    /// The place of their partition.
    pub partition: usize,
    /// See [`Loan::parts`].
    pub parts: Vec<PartPlan>,
    /// See [`Loan::placed`].
    pub placed: Option<Placed>,
}

/// See [`LoanPlan::parts`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartPlan {
    /// The part.
    pub part: Part,
    /// What the child is asked for, unless that is the job's own shape.
    pub shape: Option<Box<Shape>>,
    /// See [`Venue::census`](crate::Venue::census).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub census: Option<u64>,
}

impl JobTable {
    /// All loans, oldest first.
    pub fn loans(&self) -> impl Iterator<Item = (LoanId, &Loan)> {
        self.loans.by_id.iter().map(|(&id, loan)| (id, &**loan))
    }

    /// Those that have jobs which have not started.
    pub fn waiting_loans(&self) -> impl DoubleEndedIterator<Item = (LoanId, &Loan)> {
        (self.loans.waiting.iter()).filter_map(|&id| Some((id, self.loan(id)?)))
    }

    /// One loan.
    pub fn loan(&self, id: LoanId) -> Option<&Loan> {
        self.loans.by_id.get(&id).map(|loan| &**loan)
    }

    /// The loan that a job is in.
    pub fn loan_of(&self, id: JobId) -> Option<&Loan> {
        self.loan(self.jobs.get(&id)?.loan()?)
    }

    /// The job at that offset of a loan, if it is still in it and the child at `link` has it.
    pub fn lent_job(&self, link: LinkId, loan: LoanId, offset: u64) -> Option<JobId> {
        let has_part = |it: &&Loan| it.parts.iter().any(|part| part.link == link);
        let id = JobId(
            self.loan(loan)
                .filter(has_part)?
                .jobs
                .start
                .checked_add(offset)?,
        );
        (self.jobs.get(&id)?.loan() == Some(loan)).then_some(id)
    }

    /// The caller has checked that the children of a new loan take jobs.
    pub fn step_loans(&mut self, stamp: Stamp, rules: &Rules, step: LoanStep) {
        match step {
            LoanStep::Lend(plan) => _ = self.lend(stamp, rules, plan),
            LoanStep::Recall(ids) => {
                for id in ids.map(JobId) {
                    if self.version < ClusterVersion::V2 || !self.awaits_go(id) {
                        self.recall(stamp, id, None);
                    }
                }
            }
            LoanStep::Fail(id) => {
                let events = self.jobs.get(&id).filter(|_| self.pending.contains(&id));
                let refusal = events
                    .into_iter()
                    .flat_map(|job| &job.events)
                    .filter_map(|it| match &it.1 {
                        Event::Return(refusal) => refusal.clone(),
                        _ => None,
                    });
                if let Some(reason) = { refusal }.next_back() {
                    self.trouble(stamp, id, Trouble::Spawn, reason);
                }
            }
            LoanStep::Overflow(id) if self.pending.contains(&id) => {
                let reason = "the list of its nodes is too long to lend it in parts".into();
                self.trouble(stamp, id, Trouble::Spawn, reason);
            }
            LoanStep::Overflow(_) => {}
        }
    }

    /// Whether this instance has told its own parent that the lent job is ready. The parent's go may
    /// be on its way, so to take the job back for a better place would make it fail.
    pub(crate) fn awaits_go(&self, id: JobId) -> bool {
        let lent = self.jobs.get(&id).and_then(|job| job.lent());
        lent.is_some_and(|lent| lent.poised.is_some())
    }

    /// Lends the first run of the jobs that may leave the queue.
    fn lend(&mut self, stamp: Stamp, rules: &Rules, plan: LoanPlan) -> Option<()> {
        let grant =
            |table: &Self, id| table.grant(rules, JobId(id), plan.amendment, plan.partition);
        let start = plan.jobs.clone().find(|&id| grant(self, id).is_some())?;
        let (loan, attempts) = (
            LoanId(self.loans.last + 1),
            self.jobs.get(&JobId(start))?.attempts,
        );
        let names = Vec::from_iter(plan.parts.iter().map(|it| it.part.name())).join(", ");
        let (mut end, mut indices) = (start, Vec::new());
        while end < plan.jobs.end
            && self
                .jobs
                .get(&JobId(end))
                .is_some_and(|job| job.attempts == attempts)
            && let Some(grant) = grant(self, end)
        {
            self.leave_pending(JobId(end));
            self.activate(
                JobId(end),
                Grant {
                    loan: Some(loan),
                    ..grant
                },
            );
            let job = self.job_mut(JobId(end))?;
            job.phase = Phase::Lent(Box::default());
            job.record(stamp, Event::Lend(names.clone()));
            indices.extend(job.index);
            end += 1;
        }
        let lendings = plan.parts.iter().map(|part| {
            let of = self.get(JobId(start))?.1;
            Some(Lending {
                spec: self.spec_for(stamp, (JobId(start), loan), part, plan.placed.as_ref())?,
                user: of.user.clone(),
                environment: of.environment,
                array: (!indices.is_empty()).then(|| indices.iter().copied().collect()),
                census: part.census,
            })
        });
        let lendings: Vec<_> = lendings.collect::<Option<_>>()?;
        let guest = lendings.first()?.spec.guest.as_ref()?;
        let count = (end - start) as u32;
        let record = Loan {
            jobs: start..end,
            parts: plan.parts.iter().map(|it| it.part.clone()).collect(),
            placed: plan.placed,
            needs_go: guest.needs_go,
            has_span: guest.span.is_some(),
            made: stamp.uptime,
            unstarted: count,
            open: count,
        };
        self.loans.last = loan.0;
        self.loans.by_id.insert(loan, Arc::new(record));
        self.loans.waiting.insert(loan);
        for (plan, lending) in plan.parts.iter().zip(lendings) {
            self.post(plan.part.link, Letter::Lend(Box::new(lending)));
        }
        Some(())
    }

    /// What one child is asked to run. Whatever the parent decides is left out.
    fn spec_for(
        &self,
        stamp: Stamp,
        (first, loan): (JobId, LoanId),
        PartPlan { part, shape, .. }: &PartPlan,
        placed: Option<&Placed>,
    ) -> Option<JobSpec> {
        let (job, of) = self.get(first)?;
        let (mut spec, grant) = (JobSpec::clone(of.spec), job.grant.as_ref()?);
        let mut guest = spec.guest.take().map_or_else(
            || Guest {
                link: part.link,
                loan,
                first: AttemptId {
                    job: JobId(of.batch.members.start),
                    number: job.attempts + 1,
                },
                array: job.index.map(|_| of.id),
                prefix: String::new(),
                needs_go: !self.may_requeue(first),
                span: None,
            },
            |guest| *guest,
        );
        guest.first = guest.attempt_at(of.offset(first));
        if let Some(placed) = placed {
            let whole = guest.span.take().unwrap_or_else(|| Span {
                whole: Placed {
                    nodelist: hostlist::prefixed(&guest.prefix, &placed.nodelist),
                    tasks: placed.tasks.clone(),
                },
                positions: (0..placed.tasks.len() as u32).collect(),
                nonce: stamp.wall.0 as u64,
            });
            let positions = part
                .places
                .iter()
                .filter_map(|&at| whole.positions.get(at as usize));
            let positions = positions.copied().collect();
            (guest.span, guest.needs_go) = (Some(Span { positions, ..whole }), true);
            // Only the instance that has all of a job's nodes can go on without some.
            if spec.resilience.tolerate == Tolerate::All {
                spec.resilience.tolerate = Tolerate::Start;
            }
            spec.resilience.spare = Default::default();
        }
        (guest.link, guest.loan) = (part.link, loan);
        guest.prefix += &part.prefix;
        spec.guest = Some(Box::new(guest));
        spec.shape = shape.as_deref().cloned().unwrap_or(spec.shape);
        spec.shape.licenses.clear();
        spec.partitions = vec![grant.partition.clone()];
        spec.time_limit = grant.time_limit.map_or(spec.time_limit, TimeLimit::Of);
        if let JobKind::Background { requeue } = &mut spec.kind {
            *requeue = false;
        }
        Some(spec)
    }

    /// The job that an [own part](JobSpec::is_own_part) is of.
    pub fn whole_of(&self, spec: &JobSpec) -> Option<JobId> {
        let loan = self.loan(spec.guest.as_ref().filter(|_| spec.is_own_part())?.loan)?;
        Some(JobId(loan.jobs.start))
    }

    /// Asks for a job back that is lent and has not started, and says whether it is one. With a `fate`
    /// it then ends. One that needs the go is back at once.
    pub fn recall(&mut self, stamp: Stamp, id: JobId, fate: Option<(Trouble, String)>) -> bool {
        let Some(needs_go) = self.loan_of(id).map(|loan| loan.needs_go) else {
            return false;
        };
        let Some(lent) = self.lent_mut(id) else {
            return false;
        };
        let is_new = !std::mem::replace(&mut lent.is_recalled, true);
        lent.fate = lent.fate.take().max(fate);
        if needs_go {
            self.wish(id, Wish::Close);
            self.take_back(stamp, id, None);
        } else if is_new {
            self.wish(id, Wish::Recall);
        }
        true
    }

    /// Puts a job that no child has any more back in the queue, unless it has a fate.
    pub(super) fn take_back(
        &mut self,
        stamp: Stamp,
        id: JobId,
        refusal: Option<(LinkId, String)>,
    ) -> Option<()> {
        let has_parts = self.loan_of(id)?.placed.is_some();
        let Lent { fate, poised, .. } = self.stop_waiting(id)?;
        self.deactivate(id);
        let (job, (link, refusal)) = (self.job_mut(id)?, refusal.unzip());
        job.record(stamp, Event::Return(refusal));
        if has_parts || link.is_some() {
            let setbacks = job.setbacks.get_or_insert_default();
            setbacks.refused_by.extend(link);
            setbacks.disbanded = has_parts.then_some(stamp.uptime);
        }
        self.enter_pending(id);
        match fate {
            Some((trouble, reason)) => self.trouble(stamp, id, trouble, reason),
            // Its own parent has been told of nodes that it no longer has.
            None if poised.is_some() => self.give_back(stamp, id),
            None => {}
        }
        Some(())
    }

    /// Counts a lent job out of those that have not started. Its phase is the caller's to change.
    pub(super) fn stop_waiting(&mut self, id: JobId) -> Option<Lent> {
        let lent = std::mem::take(self.lent_mut(id)?);
        let number = self.jobs.get(&id)?.loan()?;
        let loan = self.loan_mut(number)?;
        loan.unstarted -= 1;
        if loan.unstarted == 0 {
            self.loans.waiting.remove(&number);
        }
        Some(lent)
    }

    /// For a job that is no longer active.
    pub(super) fn leave_loan(&mut self, id: JobId) -> Option<()> {
        let number = self.jobs.get(&id)?.loan()?;
        let loan = self.loan_mut(number)?;
        loan.open -= 1;
        (loan.open == 0).then(|| _ = self.loans.by_id.remove(&number))
    }

    /// Tells all the children that have the job, if it is lent.
    pub(super) fn wish(&mut self, id: JobId, wish: Wish) {
        let parts = self.loan_of(id).into_iter().flat_map(|loan| &loan.parts);
        for link in Vec::from_iter(parts.map(|part| part.link)) {
            self.wish_of(link, id, wish.clone());
        }
    }

    pub(super) fn wish_of(&mut self, link: LinkId, id: JobId, wish: Wish) -> Option<()> {
        let loan = self.jobs.get(&id)?.loan()?;
        let offset = (id.0 - self.loan(loan)?.jobs.start) as u32;
        self.post(link, Letter::Down(About::one(loan, offset, wish, None)));
        Some(())
    }

    pub(super) fn loan_mut(&mut self, id: LoanId) -> Option<&mut Loan> {
        self.loans.by_id.get_mut(&id).map(Arc::make_mut)
    }

    pub(super) fn lent_mut(&mut self, id: JobId) -> Option<&mut Lent> {
        match &mut self.job_mut(id)?.phase {
            Phase::Lent(lent) => Some(lent),
            _ => None,
        }
    }
}
