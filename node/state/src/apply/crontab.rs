//! Adds, removes and fires crontab entries. One log entry both submits the job and records that the crontab
//! entry has fired, so a failover cannot submit the job twice.

use banyan_api::cron::CronChange;
use banyan_api::message::Error;
use banyan_base::NodeId;
use banyan_sched::{Admission, ClusterVersion, EnvironmentId, JobId, Timestamp, User};

use super::submissions::SubmitContext;
use crate::State;
use crate::answers::{Answer, ChangeResult};
use crate::crontab::CronEntry;

impl State {
    pub(crate) fn change_crontab(&mut self, user: User, change: CronChange) -> Answer {
        let (schedule, (mut job, inherited)) = match change {
            CronChange::Add(schedule, job) => (schedule, job.replace_inherited(())),
            CronChange::Remove(ids) => {
                ids.iter()
                    .try_for_each(|&id| self.crontab.owner_of(id).map(drop))?;
                for entry in ids.iter().filter_map(|&id| self.crontab.remove(id)) {
                    let environment = EnvironmentId(entry.environment.0);
                    let bytes = entry.environment_bytes.unwrap_or(0);
                    self.jobs
                        .refund_environment(entry.user.uid, environment, bytes);
                }
                return Ok(ChangeResult::Done);
            }
        };
        let is_v2 = self.version() >= ClusterVersion::V2;
        if is_v2 {
            let refuse = |fault| Error::refused(format!("cannot use the schedule: {fault}"));
            schedule.check_fields().map_err(refuse)?;
        }
        let context = SubmitContext::new(user.clone(), NodeId(0), &inherited)?;
        job.spec.fit_to(self.version());
        job.check().map_err(Error::refused)?;
        let is_administrator = is_v2 && user.uid == self.storage.administrator;
        self.crontab
            .check_limits(&user, is_administrator, &schedule, &job)
            .map_err(Error::refused)?;
        let nodes = self.all_nodes();
        let admitted = Admission::new(&self.settings.rules, &nodes, self.jobs.accounts()).admit(
            &mut job.spec.clone(),
            &user,
            |_| false,
        );
        admitted.map_err(Error::refused)?;
        if is_v2 {
            let submitter = context.submitter_info(0, self.storage);
            let charged = self.jobs.charge_environment(&submitter);
            charged.map_err(Error::refused)?;
        }
        let cron_entry = CronEntry {
            schedule,
            user,
            job,
            environment: context.environment,
            environment_bytes: is_v2.then_some(context.environment_bytes),
        };
        self.new_blobs.extend(context.blob);
        let id = self.crontab.add(cron_entry, self.stamp.wall);
        Ok(ChangeResult::CronEntry(id))
    }

    /// Submits the entry's job, unless its previous job has not ended. An entry that has missed several due
    /// times fires only once.
    pub(crate) fn fire_cron_entry(&mut self, id: u64, due: Timestamp) {
        let is_due = self.crontab.is_due(id, due, self.stamp.wall);
        let Some((cron_entry, cron_status)) = self.crontab.get(id).filter(|_| is_due) else {
            return;
        };
        let submitted = match cron_status.job.filter(|&job| !self.has_ended(job)) {
            Some(job) => Err(format!("job {job} had not ended")),
            None => {
                let context = SubmitContext {
                    user: cron_entry.user.clone(),
                    origin: NodeId(0),
                    environment: cron_entry.environment,
                    environment_bytes: cron_entry.environment_bytes.unwrap_or(0),
                    blob: None,
                };
                self.enqueue(context, cron_entry.job.clone())
            }
        };
        self.crontab.record_firing(id, self.stamp.wall, submitted);
    }

    pub(super) fn has_ended(&self, job_or_array: JobId) -> bool {
        let members = self.resolve(job_or_array.into()).unwrap_or_default();
        let mut jobs = self.jobs.range(members);
        jobs.all(|(_, job)| job.state().has_ended())
    }
}
