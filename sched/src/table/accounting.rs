//! Keeps the loads of accounts and QOS up to date as jobs come and go, and applies edits of the accounts.
//!
//! A change to a job only marks its load as stale. [`JobTable::recount`] then replaces the load, once for all
//! changes of an entry, and before each check of a limit. It also replaces the loads of jobs that have outrun
//! their time limits since.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};

use super::JobTable;
use crate::accounts::{Consumer, Demand, EditContext, Holder, JobLoad, LimitChecker, Loads};
use crate::consistency::check_same;
use crate::{
    AccountEdit, Accounts, Admission, AssociationId, AssociationInfo, DecidingLevel, EditRefusal,
    Editor, JobId, JobSpec, Measure, Node, Phase, QosId, QosInfo, ResourceKind, Rules, ShareTree,
    TimeLimit,
};

/// The loads, and what each active job counts for in them.
#[derive(Clone, Debug, Default)]
pub(super) struct CountedLoads {
    pub sums: Loads,
    pub jobs: OrdMap<JobId, Arc<JobLoad>>,
    /// The jobs that have changed since they were counted.
    pub stale: Vec<JobId>,
    /// The uptime of the last recount.
    counted_at: Duration,
    /// The jobs that are not overdue yet, by when they will be.
    due: OrdSet<(Duration, JobId)>,
}

impl JobTable {
    /// The accounts and QOS.
    pub fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    /// The associations from the id `from` on, with their use at the uptime `now`.
    pub fn associations(
        &self,
        from: AssociationId,
        now: Duration,
    ) -> impl Iterator<Item = AssociationInfo> {
        self.limit_checker(&self.loads.sums, now).associations(from)
    }

    /// Which level of the tree decides against a member in fair share, if there is such a member.
    pub fn deciding_level(&self, member: AssociationId, now: Duration) -> Option<DecidingLevel> {
        self.limit_checker(&self.loads.sums, now)
            .deciding_level(member)
    }

    /// The QOS from the id `from` on, with their use at the uptime `now`.
    pub fn qos(&self, from: QosId, now: Duration) -> impl Iterator<Item = QosInfo> {
        self.limit_checker(&self.loads.sums, now).qos(from)
    }

    /// Applies all of the edits, or none. Needs cluster version 2. Jobs from before the first account get their
    /// memberships as soon as their users have accounts. `nodes` is as for [`Admission::new`].
    pub fn edit_accounts(
        &mut self,
        now: Duration,
        rules: &Rules,
        editor: Editor,
        edits: &[AccountEdit],
        nodes: &[Node],
    ) -> Result<(), EditRefusal> {
        if edits.is_empty() {
            return Ok(());
        }
        self.recount(now);
        let loads = &self.loads.sums;
        let context = EditContext {
            editor,
            rules,
            loads,
            now,
        };
        if self.accounts.edit(context, edits)? {
            self.loads = self.build_loads();
        }
        // Any user may change their own defaults, so that must cost little.
        if edits
            .iter()
            .all(|edit| matches!(edit, AccountEdit::User { .. }))
            && !editor.is_operator
        {
            return Ok(());
        }
        if self.accounts.is_enforced()
            && self.loads.sums.submitted(Holder::Nobody) > 0
            && self.adopt_jobs(&Admission::new(rules, nodes, &self.accounts))
        {
            (self.loads, self.queue) = (self.build_loads(), self.build_queue());
        }
        self.rank_queue();
        Ok(())
    }

    pub(super) fn limit_checker<'a>(&'a self, loads: &'a Loads, now: Duration) -> LimitChecker<'a> {
        LimitChecker {
            accounts: &self.accounts,
            loads,
            planned: None,
            now,
        }
    }

    /// What a job is in each of its partitions. Empty if it has no membership.
    fn consumers(&self, spec: &JobSpec, uid: u32) -> Vec<Consumer> {
        let in_partition =
            |name: &String| Some(self.accounts.consumer(spec.membership()?, uid, name));
        let mut consumers = Vec::from_iter(spec.partitions.iter().filter_map(in_partition));
        consumers.dedup();
        consumers
    }

    /// Adds `jobs` jobs with the spec and the owner of the job `id` to the submitted jobs.
    pub(super) fn count_submitted(&mut self, id: JobId, jobs: i64) {
        if !self.accounts.is_untouched()
            && let Some((_, definition)) = self.get(id).filter(|_| id.is_listed())
        {
            let consumers = self.consumers(definition.spec, definition.user.uid);
            self.loads
                .sums
                .count_submitted(&self.accounts, &consumers, jobs);
        }
    }

    /// Checks that the limits on submitted jobs have room for `jobs` more with this spec.
    pub(super) fn check_submitted(
        &self,
        loads: &Loads,
        spec: &JobSpec,
        uid: u32,
        jobs: u64,
    ) -> Result<(), String> {
        let checker = self.limit_checker(loads, Duration::ZERO);
        (self.consumers(spec, uid).into_iter())
            .try_for_each(|consumer| checker.check_submitted(consumer, jobs))
    }

    /// Checks that `jobs` jobs may change from the spec `old` to `new`, and counts that change in `loads`.
    pub(super) fn move_submitted(
        &self,
        loads: &mut Loads,
        [old, new]: [&JobSpec; 2],
        uid: u32,
        jobs: usize,
    ) -> Result<(), String> {
        let (before, after) = (self.consumers(old, uid), self.consumers(new, uid));
        if before != after {
            loads.count_submitted(&self.accounts, &before, -(jobs as i64));
            self.check_submitted(loads, new, uid, jobs as u64)?;
            loads.count_submitted(&self.accounts, &after, jobs as i64);
        }
        Ok(())
    }

    /// Checks that an active job may have the time limit `asked`, and counts the new limit in `loads`.
    pub(super) fn change_time_limit(
        &self,
        loads: &mut Loads,
        rules: &Rules,
        now: Duration,
        id: JobId,
        asked: TimeLimit,
    ) -> Result<(), String> {
        let (Some(spec), Some(allocation)) = (self.spec(id), self.allocation(id)) else {
            return Ok(());
        };
        let partition = &rules.partitions[rules.require_partition(&allocation.partition)?];
        if !self.accounts.exempts_from_max_time(spec) {
            partition.check_time(asked)?;
        }
        let is_checked = self.accounts.is_enforced() && allocation.is_extended_by(rules, asked);
        if let Some(old) = self.loads.jobs.get(&id).filter(|_| is_checked) {
            let new = JobLoad {
                time_limit: partition.time_limit(asked),
                ..JobLoad::clone(old)
            }
            .at(now);
            let mut demand = Demand::new(partition, asked, Default::default());
            demand.size.total = new.held;
            loads.remove(&self.accounts, old);
            let counts_time = |measure| !matches!(measure, Measure::Held(_));
            (self
                .limit_checker(loads, now)
                .check(new.consumer, &demand, counts_time))
            .map_err(|obstacle| self.accounts.explain(obstacle, new.consumer, partition).1)?;
            loads.add(&self.accounts, &new);
        }
        Ok(())
    }

    /// Brings the loads up to date at the uptime `now`.
    pub(super) fn recount(&mut self, now: Duration) {
        self.loads.counted_at = now;
        let overdue = self.loads.due.iter().take_while(|&&(at, _)| at <= now);
        self.loads.stale.extend(overdue.map(|&(_, id)| id));
        if !self.loads.stale.is_empty() {
            let mut loads = std::mem::take(&mut self.loads);
            self.recount_in(&mut loads);
            self.loads = loads;
        }
    }

    fn recount_in(&self, loads: &mut CountedLoads) {
        loads.stale.sort_unstable();
        loads.stale.dedup();
        for id in loads.stale.drain(..) {
            let new = self.job_load(id).map(|new| new.at(loads.counted_at));
            if loads.jobs.get(&id).map(Arc::as_ref) == new.as_ref() {
                continue;
            }
            // Adding first keeps the entries of holders that have only this job.
            new.iter()
                .for_each(|new| loads.sums.add(&self.accounts, new));
            let entry_in_due =
                |job: &JobLoad| Some((job.due_at().filter(|_| !job.is_overdue)?, id));
            if let Some(entry) = loads.jobs.get(&id).and_then(|old| entry_in_due(old)) {
                loads.due.remove(&entry);
            }
            loads.due.extend(new.as_ref().and_then(entry_in_due));
            let old = match new {
                Some(new) => loads.jobs.insert(id, Arc::new(new)),
                None => loads.jobs.remove(&id),
            };
            old.iter()
                .for_each(|old| loads.sums.remove(&self.accounts, old));
        }
    }

    /// What the job counts for now. `None` unless it has a membership and has left the queue.
    fn job_load(&self, id: JobId) -> Option<JobLoad> {
        let (job, definition) = self.get(id).filter(|_| id.is_listed())?;
        let allocation = job.allocation.as_deref()?;
        let (holding, membership) = (
            allocation.holding.as_deref()?,
            definition.spec.membership()?,
        );
        let consumer =
            self.accounts
                .consumer(membership, definition.user.uid, &allocation.partition);
        let mut node_holders = self.accounts.node_holders(consumer);
        node_holders.retain(|_| allocation.delegation.is_none());
        let nodes = match &job.phase {
            _ if node_holders.is_empty() => Vec::new(),
            Phase::Starting(launch) => match &launch.prepared {
                Some(layout) => layout.nodes().collect(),
                None => (launch.candidates.iter())
                    .filter_map(|(&node, candidate)| (!candidate.is_spare).then_some(node))
                    .collect(),
            },
            Phase::Running(attempt) => (attempt.remaining.keys().copied())
                .filter(|&node| !attempt.has_ended_on(node))
                .collect(),
            Phase::Pending | Phase::Delegated(_) | Phase::StagingOut(_) | Phase::Ended(_) => {
                Vec::new()
            }
        };
        let mut held = holding.held;
        held[ResourceKind::Jobs] = 1;
        let started = job
            .attempt()
            .filter(|attempt| !attempt.desired_state.is_queued && attempt.suspension.is_none());
        Some(JobLoad {
            consumer,
            held,
            usage_factor: holding.usage_factor,
            began: started.map(|attempt| attempt.began),
            ran_for: (job.attempt())
                .and_then(|attempt| Some(attempt.elapsed(attempt.suspension.as_ref()?.since)))
                .unwrap_or_default(),
            time_limit: allocation.time_limit.filter(|_| !holding.is_open_ended),
            is_overdue: false,
            node_holders,
            nodes,
        })
    }

    /// Counts the loads from the jobs.
    pub(super) fn build_loads(&self) -> CountedLoads {
        let mut loads = CountedLoads {
            counted_at: self.loads.counted_at,
            ..CountedLoads::default()
        };
        if self.accounts.is_untouched() {
            return loads;
        }
        let mut by_spec = BTreeMap::new();
        let unended = self
            .pending()
            .chain(self.active())
            .filter(|id| id.is_listed());
        for (job, definition) in unended.filter_map(|id| self.get(id)) {
            by_spec
                .entry((job.submission, job.update_id))
                .or_insert((definition, 0))
                .1 += 1;
        }
        for (definition, jobs) in by_spec.into_values() {
            let consumers = self.consumers(definition.spec, definition.user.uid);
            loads.sums.count_submitted(&self.accounts, &consumers, jobs);
        }
        loads.stale.extend(self.active());
        self.recount_in(&mut loads);
        loads
    }

    /// Compares the loads with ones that are counted afresh.
    pub(super) fn check_loads(&self) -> Result<(), String> {
        let (mut kept, expected) = (self.loads.clone(), self.build_loads());
        self.recount_in(&mut kept);
        check_same("the loads of the jobs", &kept.jobs, &expected.jobs)?;
        check_same("the jobs that will be overdue", &kept.due, &expected.due)?;
        check_same("the loads of the accounts", [kept.sums], [expected.sums])
    }
}
