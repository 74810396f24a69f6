//! Checks the table's counters and indexes against its jobs.

use std::collections::{BTreeMap, BTreeSet};

use super::JobTable;
use crate::consistency::check_same;
use crate::ledger::Ledger;
use crate::quota::QuotaUsage;
use crate::{BufferStage, Job, JobState, MAX_RECORDED_ATTEMPTS, Phase, Resources};

impl JobTable {
    /// Recomputes every counter and index from the jobs, and says where the table differs. The check must
    /// pass after every public call that changes the table.
    ///
    /// The check takes time in proportion to the jobs and their nodes, plus a constant time for each node,
    /// user and partition that has ever had a job. It is meant for tests and the simulator.
    pub fn check_invariants(&self) -> Result<(), String> {
        for (&id, job) in &self.jobs {
            self.check_job(job)
                .map_err(|fault| format!("job {id} {fault}"))?;
        }
        self.check_indexes()?;
        self.check_submissions()?;
        self.check_handovers()?;
        self.check_groups_and_buffers()?;
        self.queue.check(&self.build_queue())?;
        self.check_loads()?;
        self.ledger.check(&self.build_ledger())?;
        self.quota_usage.check(&self.build_quota_usage())?;
        self.dependencies
            .check(self.count_jobs_by(Job::dependency_id))?;
        self.sent_probes.check()?;
        self.held_probes.check()?;
        self.delegations.check(self.jobs.values().map(|job| &**job))
    }

    fn check_job(&self, job: &Job) -> Result<(), &'static str> {
        let is_pending = matches!(job.phase, Phase::Pending);
        let has_ended = job.state().has_ended();
        let open_records = job.records.iter().filter(|record| record.ended.is_none());
        if !self.submissions.contains_key(&job.submission) {
            Err("has no submission")
        } else if !has_ended && job.allocation.is_some() == is_pending {
            Err("must have an allocation exactly while it is not pending")
        } else if job.records.len() > MAX_RECORDED_ATTEMPTS {
            Err("has more records than it may keep")
        } else if job.is_held()
            && job
                .attempt()
                .is_some_and(|attempt| !attempt.desired_state.stop)
        {
            Err("is held, but runs on")
        } else if open_records.count() > usize::from(job.attempt().is_some()) {
            Err("has an open record of an attempt that has ended")
        } else if job.attempt().is_none()
            && (job.steps.iter().flat_map(|log| &log.records)).any(|step| !step.state.has_ended())
        {
            Err("has a step that has outlived its attempt")
        } else {
            Ok(())
        }
    }

    fn check_indexes(&self) -> Result<(), String> {
        let (mut pending, mut active, mut ended) = (Vec::new(), Vec::new(), Vec::new());
        let mut begin_times = BTreeSet::new();
        for (&id, job) in &self.jobs {
            match job.phase {
                Phase::Pending => pending.push(id),
                Phase::Delegated(_)
                | Phase::Starting(_)
                | Phase::Running(_)
                | Phase::StagingOut(_) => active.push(id),
                Phase::Ended(_) => ended.push(id),
            }
            let begin = job.deferred.as_ref().and_then(|deferred| deferred.begin);
            begin_times.extend(begin.map(|time| (time, id)));
        }
        let mut kept_ended = Vec::from_iter(self.ended.iter().map(|&(id, _)| id));
        kept_ended.sort_unstable();
        check_same("the pending jobs", self.pending(), pending)?;
        check_same("the active jobs", self.active(), active)?;
        check_same("the ended jobs", kept_ended, ended)?;
        check_same("the begin times", &self.begin_times, &begin_times)?;
        let limits_of = |id| self.start_limit_entries(id);
        let unended = BTreeSet::from_iter(self.pending().chain(self.active()).flat_map(limits_of));
        let stale = (self.start_limits.iter()).filter(|entry| !unended.contains(entry));
        check_same("the start limits of ended jobs", stale, [])?;
        let latest_start = |id| Some((self.spec(id)?.start_limits.latest_start?, id));
        let deadlines = self.pending().filter_map(latest_start);
        let unwatched = deadlines.filter(|entry| !self.start_limits.contains(entry));
        check_same("the deadlines that nothing watches", unwatched, [])?;
        let by_name = self.build_singleton_index();
        check_same("the jobs by name", &self.singleton_index, &by_name)?;
        let kept = (self.updated_specs.iter()).map(|(&update_id, &(_, jobs))| (update_id, jobs));
        let expected = self.count_jobs_by(|job| Some(job.update_id).filter(|&id| id != 0));
        check_same("the jobs of each update", kept, expected)
    }

    fn check_handovers(&self) -> Result<(), String> {
        let is_on = |id, node| self.is_on_node(id, node);
        let is_waiter = |id| {
            self.job(id)
                .is_some_and(|job| job.launch().is_some() || job.state() == JobState::Suspended)
        };
        let waits = self.handovers.all();
        let stale = waits.filter(|&(waiter, node, holder)| {
            !(is_waiter(waiter) && is_on(waiter, node) && is_on(holder, node))
        });
        check_same("the waits of or for jobs that have left", stale, [])?;
        let (mut suspended, mut unconfirmed, mut deadlines) =
            (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for attempt in self.running() {
            let id = attempt.id.job;
            if let Some(suspension) = &attempt.suspension {
                let nodes = attempt
                    .remaining
                    .keys()
                    .filter(|&&node| !attempt.has_ended_on(node));
                suspended.extend(nodes.map(|&node| (node, id)));
                unconfirmed.extend((!suspension.is_confirmed).then_some(id));
            }
            deadlines.extend(
                attempt
                    .preemption
                    .as_ref()
                    .map(|preemption| (preemption.deadline, id)),
            );
        }
        check_same("the suspended jobs", &self.handovers.suspended, &suspended)?;
        check_same(
            "the unconfirmed suspensions",
            &self.handovers.unconfirmed,
            &unconfirmed,
        )?;
        let stale = self
            .handovers
            .deadlines
            .iter()
            .filter(|entry| !deadlines.contains(entry));
        check_same("the grace periods of ended attempts", stale, [])
    }

    fn check_groups_and_buffers(&self) -> Result<(), String> {
        let unended = || self.pending().chain(self.active());
        let pair = |id| {
            let spec = self.spec(id).filter(|spec| spec.is_secondary())?;
            Some((spec.group?.primary(id), id))
        };
        check_same(
            "the secondaries",
            &self.secondaries,
            &BTreeSet::from_iter(unended().filter_map(pair)),
        )?;
        let waits = self.pending().filter_map(|id| self.buffer_wait(id));
        let waiting = BTreeSet::from_iter(
            waits.filter_map(|(entry, is_waiting)| is_waiting.then_some(entry)),
        );
        check_same(
            "the jobs that wait for a buffer",
            &self.buffers.waiting,
            &waiting,
        )?;
        let has_ended = |id| self.job(id).is_none_or(|job| job.state().has_ended());
        let leaked = self
            .buffers()
            .filter(|&(id, buffer)| has_ended(id) && buffer.stage != BufferStage::StagingOut);
        check_same(
            "the buffers that nothing will free",
            leaked.map(|(id, _)| id),
            [],
        )
    }

    fn check_submissions(&self) -> Result<(), String> {
        let mut remote_jobs = BTreeMap::new();
        for (&id, record) in &self.submissions {
            let (mut unstarted, mut active, mut unended) = (0, 0, 0);
            let (mut failed, mut in_table) = (0, 0);
            for (_, job) in self.range(record.members.clone()) {
                let has_ended = job.state().has_ended();
                unstarted += u32::from(!has_ended && !job.has_started());
                active += u32::from(!has_ended && !matches!(job.phase, Phase::Pending));
                unended += u32::from(!has_ended);
                failed += u32::from(has_ended && job.state() != JobState::Completed);
                in_table += 1;
            }
            // Any of the retired members may have failed too.
            let retired = (record.members.end - record.members.start) as u32 - in_table;
            let failed = record.failed.clamp(failed, failed + retired);
            let kept = [
                record.unstarted,
                record.active,
                record.unended,
                record.failed,
                record.in_table,
            ];
            check_same(
                "a submission's unstarted, active, unended, failed and unretired jobs",
                [(id, kept)],
                [(id, [unstarted, active, unended, failed, in_table])],
            )?;
            if in_table == 0 {
                return Err(format!("submission {id} has outlived its jobs"));
            }
            let origin = &record.definition(id, None).spec.remote_origin;
            if let Some(origin) = origin.as_ref().filter(|_| unended > 0) {
                remote_jobs.insert((origin.link, origin.delegation), record.members.clone());
            }
        }
        check_same("the remote jobs", &self.remote_jobs, &remote_jobs)
    }

    fn build_ledger(&self) -> Ledger {
        let mut ledger = Ledger::default();
        for id in self.pending().chain(self.active()) {
            let Some((job, definition)) = self.get(id) else {
                continue;
            };
            if id.is_listed() {
                ledger.add_job(definition.user.uid);
                match &job.allocation {
                    Some(allocation) => ledger.activate(definition.user.uid, allocation),
                    None => ledger.count_pending(definition.spec, 1),
                }
            }
        }
        let mut take = |id, node, resources: &Resources, is_prefilled| {
            match is_prefilled {
                true => ledger.take_prefilled(node, resources),
                false => ledger.take(node, resources),
            }
            if let Some(name) = self.allocation(id).and_then(|own| own.reservation.as_ref()) {
                ledger.count_reserved(name, node, resources, true);
            }
        };
        for launch in self.launches() {
            (launch.candidates.iter())
                .for_each(|(&node, own)| take(launch.id.job, node, &own.resources, false));
        }
        for attempt in self.running() {
            for (&node, (_, share)) in &attempt.remaining {
                take(
                    attempt.id.job,
                    node,
                    &attempt.held(share),
                    attempt.is_prefilled,
                );
            }
        }
        for (_, node, allocation) in self.epilog_allocations() {
            ledger.take(node, &allocation.resources);
        }
        ledger
    }

    fn build_quota_usage(&self) -> QuotaUsage {
        let mut usage = (self.quota_usage).of_updates(self.updated_specs.keys().copied());
        for record in self.submissions.values() {
            usage.add_submission(record.user.uid, record.environment, record.charge);
            if record.unended == 0 {
                usage.end_submission(record.user.uid, record.environment, record.charge);
            }
        }
        for (job, definition) in self.ended.iter().filter_map(|&(id, _)| self.get(id)) {
            usage.end_job(definition.submission.charge, job);
        }
        for (job, definition) in self.jobs.keys().filter_map(|&id| self.get(id)) {
            usage.add_steps(definition.user.uid, job.step_bytes());
        }
        usage
    }

    /// How many jobs have each key.
    fn count_jobs_by(&self, key: impl Fn(&Job) -> Option<u64>) -> BTreeMap<u64, u32> {
        let mut counts = BTreeMap::new();
        for key in self.jobs.values().filter_map(|job| key(job)) {
            *counts.entry(key).or_default() += 1;
        }
        counts
    }
}
