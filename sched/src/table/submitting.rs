//! Takes submissions into the table, if the quotas have room for them.

use std::sync::Arc;

use super::JobTable;
use crate::definition::SubmissionRecord;
use crate::quota::{QuotaCharge, check_job_count, check_spec_size, is_administrators_exec};
use crate::{
    Client, ClusterVersion, Dependency, EnvironmentId, Event, Job, JobHistory, JobId, JobKind,
    JobSpec, Rules, Stamp, Submission, SubmitterInfo, policy,
};

impl JobTable {
    /// Queues a job or an array that has been admitted, and returns its id. A refusal changes nothing.
    pub fn submit(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        history: &impl JobHistory,
        mut submission: Submission<()>,
        submitter: SubmitterInfo,
    ) -> Result<JobId, String> {
        let components = std::mem::take(&mut submission.components);
        if components.is_empty() {
            return self.submit_one(stamp, rules, history, submission, submitter);
        }
        let mut table = self.clone();
        let id = table.submit_one(stamp, rules, history, submission, submitter.clone())?;
        for spec in components {
            let component = Submission {
                spec,
                ..Submission::default()
            };
            table.submit_one(stamp, rules, history, component, submitter.clone())?;
        }
        *self = table;
        // The primary may have failed at once, for its dependency.
        if self.job(id).is_some_and(|job| job.state().has_ended()) {
            self.end_pending_secondaries(stamp, id);
        }
        Ok(id)
    }

    fn submit_one(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        history: &impl JobHistory,
        submission: Submission<()>,
        submitter: SubmitterInfo,
    ) -> Result<JobId, String> {
        let Submission {
            mut spec,
            array,
            deferral,
            ..
        } = submission;
        spec.fit_to(self.version);
        if spec.request.refinements.owner.is_some() {
            spec.request.refinements.owner = Some(submitter.user.uid);
        }
        // The parent watches the start limits of a remote job.
        if spec.start_limits.is_set() && spec.remote_origin.is_none() {
            let limits = &mut *spec.start_limits;
            limits.wait_ends = limits.max_wait.map(|wait| stamp.wall.after(wait));
            let earliest = deferral.begin.unwrap_or_default().max(stamp.wall);
            if limits.latest_start.is_some_and(|latest| latest < earliest) {
                return Err(
                    "the job could not end by its deadline; lower -t, or give --time-min".into(),
                );
            }
        }
        let (size, kind) = (array.as_ref().map_or(1, |array| array.size()), spec.kind);
        let dependency = deferral.dependency.as_ref();
        let charge = self.check_quota(rules, &submitter, &spec, dependency, size)?;
        if kind != JobKind::Exec && spec.remote_origin.is_none() {
            self.check_submitted(&self.loads.sums, &spec, submitter.user.uid, size)?;
        }
        let dependency = deferral.dependency.unwrap_or_default();
        self.check_dependency(history, &dependency, size, array.is_some())?;
        self.check_probes(&dependency, [(submitter.user.uid, size)])?;
        let own_key = policy::priority_key(&spec, stamp.uptime, submitter.priority);
        let priority_key = self.key_in_queue(&spec, own_key);
        let (base, used) = match kind == JobKind::Exec || spec.is_local_part() {
            true => (JobId::FIRST_UNLISTED.0, &mut self.execs),
            false => (0, &mut self.last_id),
        };
        let id = JobId(base + *used + 1);
        let first = id.0 + u64::from(array.is_some());
        let members = first..first + size;
        *used = members.end - 1 - base;

        let has_client = !matches!(kind, JobKind::Background { .. });
        let job = Job {
            submission: id,
            priority_key,
            client: has_client.then_some(Client {
                node: submitter.node,
                serial: 0,
            }),
            events: vec![(stamp.wall, Event::Submit)],
            ..Job::default()
        };
        let mut indices = array.iter().flat_map(|array| array.indices());
        for member in members.clone().map(JobId) {
            let mut job = job.clone();
            job.index = indices.next();
            self.jobs.insert(member, Arc::new(job));
        }
        drop(indices);
        if let Some(origin) = &spec.remote_origin {
            let key = (origin.link, origin.delegation);
            self.remote_jobs.insert(key, members.clone());
        }
        if let Some(role) = spec.group.filter(|_| spec.is_secondary()) {
            self.secondaries.insert((role.primary(id), id));
        }
        let needs_buffer = spec.burst_buffer.is_some();
        let (uid, environment) = (submitter.user.uid, submitter.environment);
        self.quota_usage.add_submission(uid, environment, charge);
        let record = SubmissionRecord::new(stamp, spec, members.clone(), array, submitter, charge);
        self.submissions.insert(id, Arc::new(record));
        self.count_submitted(JobId(first), size as i64);
        let members = Vec::from_iter(members.map(JobId));
        for &member in &members {
            self.update_ledger(member, |ledger, _, _| ledger.add_job(uid));
            self.index_name(member);
            self.enter_pending(member);
            if deferral.is_held || deferral.begin.is_some() || needs_buffer {
                let begin = deferral.begin.filter(|&begin| begin > stamp.wall);
                self.update_deferred(member, |deferred| {
                    (deferred.is_held, deferred.begin) = (deferral.is_held, begin);
                    deferred.needs_buffer = needs_buffer;
                });
            }
        }
        self.set_dependency(stamp, history, &members, &dependency);
        Ok(id)
    }

    /// Whether the ended jobs take so much memory that they should be retired early.
    pub fn ended_jobs_exceed_memory_limit(&self) -> bool {
        self.quota_usage.has_too_many_ended()
    }

    /// The bytes that all users' jobs count for: `(in memory, in blobs)`.
    pub fn charged_bytes(&self) -> (u64, u64) {
        self.quota_usage.totals()
    }

    /// Charges for an environment that is stored without a job, as for a `cron` entry. Fails if the quota has
    /// no room for it.
    pub fn charge_environment(&mut self, submitter: &SubmitterInfo) -> Result<(), String> {
        self.quota_usage.check_storage(submitter)?;
        let (uid, bytes) = (submitter.user.uid, submitter.environment_bytes);
        self.quota_usage
            .add_environment(uid, submitter.environment, bytes);
        Ok(())
    }

    /// Undoes [`Self::charge_environment`].
    pub fn refund_environment(&mut self, uid: u32, environment: EnvironmentId, bytes: u64) {
        self.quota_usage.remove_environment(uid, environment, bytes);
    }

    /// Checks that the quotas have room for a submission of `size` jobs, and returns its charge.
    fn check_quota(
        &self,
        rules: &Rules,
        submitter: &SubmitterInfo,
        spec: &JobSpec,
        dependency: Option<&Dependency>,
        size: u64,
    ) -> Result<QuotaCharge, String> {
        let user = &submitter.user;
        let own = self.ledger.user(user.uid).jobs.into();
        let all = (self.pending.len() + self.active.len()) as u64;
        check_job_count(self.version, rules, user, spec, own, all, size)?;
        if self.version < ClusterVersion::V2 {
            return Ok(QuotaCharge::default());
        }
        check_spec_size(spec)?;
        let charge = QuotaCharge::new(spec, dependency, size, submitter.environment_bytes);
        if spec.remote_origin.is_none() && !is_administrators_exec(spec) {
            self.quota_usage.check_memory(user, charge.memory)?;
            self.quota_usage.check_storage(submitter)?;
        }
        Ok(charge)
    }
}
