//! Charges attempts for what they have held, and stops the jobs that have run out of budget.

use std::time::Duration;

use super::JobTable;
use crate::{
    Charge, ChargePlace, EndCause, JobFact, JobId, ResourceAmounts, ResourceKind, Resources, Stamp,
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
        let attempt = self.job(id)?.attempt()?;
        (!attempt.desired_state.is_queued).then(|| now.saturating_sub(attempt.began))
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
        let duration = held_for.or_else(|| self.running_time(id, now));
        let allocation = self.job_mut(id).and_then(|job| job.allocation.as_mut());
        let Some(holding) = allocation.and_then(|allocation| allocation.holding.as_mut()) else {
            return;
        };
        let usage_factor = holding.usage_factor;
        let held = match resources {
            Some(resources) => holding.take_node(resources),
            None => std::mem::take(&mut holding.held),
        };
        let Some(charge) = duration.and_then(|duration| self.charge_for(id, held, duration)) else {
            return;
        };
        if let Some(membership) = charge.spec.membership().filter(|_| id.is_listed()) {
            let consumer = self
                .accounts
                .consumer(membership, charge.uid, &charge.partition);
            self.accounts
                .charge(consumer, held, usage_factor, charge.duration);
        }
        self.charges.push(charge);
    }

    fn charge_for(&self, id: JobId, held: ResourceAmounts, duration: Duration) -> Option<Charge> {
        let (job, definition) = self.get(id).filter(|_| held[ResourceKind::Nodes] > 0)?;
        let allocation = job.allocation.as_ref()?;
        Some(Charge {
            job: id,
            spec: definition.spec.clone(),
            uid: definition.user.uid,
            user: definition.user.name.clone(),
            partition: allocation.partition.clone(),
            began: job.records.last()?.began,
            duration,
            held,
            job_cpus: allocation.holding.as_ref()?.job_cpus,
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
        let allocation = self.job_mut(id).and_then(|job| job.allocation.as_mut());
        if let Some(holding) = allocation.and_then(|allocation| allocation.holding.as_mut())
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
