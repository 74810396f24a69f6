//! Charges attempts for what they have held, and stops the jobs that have run out of budget.

use std::time::Duration;

use super::JobTable;
use crate::{
    Charge, ChargePlace, EndCause, Event, Holding, JobFact, JobId, ResourceAmounts, ResourceKind,
    Resources, Stamp,
};

impl JobTable {
    /// Takes the charges since the last call. The budgets and fair share include them already.
    pub fn take_charges(&mut self) -> Vec<Charge> {
        std::mem::take(&mut self.charges)
    }

    /// What the running attempts would be charged if they ended at the uptime `now`.
    pub fn running_charges(&self, now: Duration) -> impl Iterator<Item = Charge> {
        self.active().filter_map(move |id| {
            let held = self.allocation(id)?.holding.as_ref()?.held;
            self.charge_for(id, held, self.running_time(id, now)?)
        })
    }

    /// How long ago the job's tasks started, if they are known to have.
    fn running_time(&self, id: JobId, now: Duration) -> Option<Duration> {
        let attempt = self.attempt_of(id)?;
        (!attempt.desired_state.is_queued).then(|| attempt.elapsed(now))
    }

    /// Charges for the job's `resources` on a node where its tasks have ended, or for all that it still holds.
    /// `held_for` is the node's own measurement, which does not include the time that its report has taken.
    pub(super) fn charge(
        &mut self,
        now: Duration,
        id: JobId,
        resources: Option<&Resources>,
        held_for: Option<Duration>,
    ) {
        let running_time = self.running_time(id, now);
        let (duration, is_remote) = (held_for.or(running_time), self.remote_origin(id).is_some());
        let Some(holding) = self.holding_mut(id) else {
            return;
        };
        if let Some((resources, duration)) = resources.zip(duration).filter(|_| is_remote) {
            holding.ended.add(resources.cores.into(), duration);
        }
        let usage_factor = holding.usage_factor;
        let held = match resources {
            Some(resources) => holding.take_node(resources),
            None => std::mem::take(&mut holding.held),
        };
        let Some(mut charge) = duration.and_then(|duration| self.charge_for(id, held, duration))
        else {
            return;
        };
        if charge.place == ChargePlace::Delegated {
            // The news of the start may have come late, and no charge may reach into the future.
            let unseen = charge
                .duration
                .saturating_sub(running_time.unwrap_or_default());
            charge.began.0 = charge.began.0.saturating_sub(unseen.as_micros() as i64);
        }
        if let Some(membership) = charge.spec.membership().filter(|_| id.is_listed()) {
            let consumer = self
                .accounts
                .consumer(membership, charge.uid, &charge.partition);
            self.accounts
                .charge(consumer, held, usage_factor, charge.duration);
        }
        self.charges.push(charge);
    }

    fn holding_mut(&mut self, id: JobId) -> Option<&mut Holding> {
        self.allocation_mut(id)?.holding.as_deref_mut()
    }

    /// For how long a remote or a delegated job has held the nodes or parts that have ended, in the mean.
    pub(super) fn measured_time(&self, id: JobId) -> Option<Duration> {
        self.allocation(id)?.holding.as_ref()?.ended.get()
    }

    /// Records for how long a part of a delegated job has held its `cores`. `held_for` is the child's
    /// measurement. Without one, the part counts from the news of its start until now.
    pub(super) fn measure_part(
        &mut self,
        stamp: Stamp,
        id: JobId,
        cores: u64,
        held_for: Option<Duration>,
    ) {
        let believed = held_for.map(|time| time.min(self.time_since_delegation(stamp, id)));
        if let Some(time) = believed.or_else(|| self.running_time(id, stamp.uptime))
            && let Some(holding) = self.holding_mut(id)
        {
            holding.ended.add(cores, time);
        }
    }

    /// The longest that a child can have run the job. The uptime stands still while this instance is down,
    /// and the wall clock may be set back, so the larger of the two counts.
    fn time_since_delegation(&self, stamp: Stamp, id: JobId) -> Duration {
        let created_at = self
            .delegation_of(id)
            .map(|delegation| delegation.created_at);
        let by_uptime = stamp
            .uptime
            .saturating_sub(created_at.unwrap_or(stamp.uptime));
        let mut events = self.job(id).into_iter().flat_map(|job| &job.events);
        let delegated = events.rfind(|(_, event)| matches!(event, Event::Delegate(_)));
        let micros = delegated.map_or(0, |(time, _)| stamp.wall.0.saturating_sub(time.0));
        by_uptime.max(Duration::from_micros(micros.try_into().unwrap_or(0)))
    }

    fn charge_for(&self, id: JobId, held: ResourceAmounts, duration: Duration) -> Option<Charge> {
        let (job, definition) = self.get(id).filter(|_| held[ResourceKind::Nodes] > 0)?;
        let allocation = job.allocation.as_ref()?;
        let holding = allocation
            .holding
            .as_ref()
            .filter(|holding| !holding.is_uncharged)?;
        Some(Charge {
            job: id,
            spec: definition.spec.clone(),
            uid: definition.user.uid,
            user: definition.user.name.clone(),
            partition: allocation.partition.clone(),
            began: job.records.last()?.began,
            duration,
            held,
            job_cpus: holding.job_cpus,
            place: match allocation.delegation {
                Some(_) => ChargePlace::Delegated,
                None if definition.spec.is_local_part() => ChargePlace::LocalPart,
                None => ChargePlace::Own,
            },
        })
    }

    /// Scales what a delegated job holds down to the number of nodes that the child has given it.
    pub(super) fn scale_holding(&mut self, id: JobId, nodes: u64) {
        let has_fixed_tasks = self
            .spec(id)
            .is_some_and(|spec| spec.request.tasks.is_some());
        if let Some(holding) = self.holding_mut(id)
            && let expected = holding.held[ResourceKind::Nodes]
            && nodes < expected
        {
            let scaled = |amount: u64| {
                (u128::from(amount) * u128::from(nodes) / u128::from(expected)) as u64
            };
            holding.held = ResourceAmounts::from_fn(|kind| match kind {
                ResourceKind::Nodes => nodes,
                _ if kind == ResourceKind::Jobs || has_fixed_tasks => holding.held[kind],
                _ => scaled(holding.held[kind]),
            });
            holding.job_cpus = holding.held[ResourceKind::Cpus];
        }
    }

    /// Stops the running jobs that have no time limit, and use a budget of which nothing is left. A job with a
    /// time limit runs on, because it started only once its whole time fitted.
    pub(super) fn stop_jobs_over_budget(&mut self, stamp: Stamp) {
        let checker = self.limit_checker(&self.loads.sums, stamp.uptime);
        let unlimited = (self.loads.jobs.iter())
            .filter(|(_, job)| job.time_limit.is_none() && job.began.is_some());
        let over_budget = Vec::from_iter(unlimited.filter_map(|(&id, job)| {
            let mut budgets = checker.spent_budgets(job.consumer).into_iter();
            let (_, budget) =
                budgets.find(|&(kind, _)| job.usage_factor.rate(job.held[kind]) > 0)?;
            let owner = self.accounts.owner_name(budget.owner).into();
            Some((id, JobFact::BudgetSpent(budget.limit, owner)))
        }));
        for (id, fact) in over_budget {
            self.end_with_fact(stamp, id, EndCause::Timeout, fact);
        }
    }
}
