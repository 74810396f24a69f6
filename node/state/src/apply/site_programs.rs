//! The services `mail` and `stage`, whose owners run the site's programs: what is due, and what a result does.

use banyan_protocol::site_programs::{MAX_FAILURE_BYTES, ProgramResult, SiteTask};
use banyan_sched::ClusterVersion;

use crate::{Service, State};

impl State {
    /// The services that must have an owner. `mail` and `stage` exist once they have been configured. A replica
    /// of cluster version 1 could not read their names.
    pub fn services(&self) -> impl Iterator<Item = Service> {
        Service::ALL.into_iter().filter(|&service| {
            let is_configured = match service {
                Service::Kvs | Service::Sched | Service::Cron => return true,
                Service::Mail => self.settings.mail_program.is_some(),
                Service::Stage => self.settings.rules.burst_buffer.is_some(),
            };
            (is_configured && self.version() >= ClusterVersion::V2)
                || self.council.owner(service).is_some()
        })
    }

    /// Whether the task still waits for its result.
    pub fn awaits_result(&self, task: SiteTask) -> bool {
        match task {
            SiteTask::Mail { turn, uid } => self.mail.first(uid, turn).is_some(),
            SiteTask::Stage(job, stage) => self
                .jobs
                .buffer(job)
                .is_some_and(|buffer| buffer.stage == stage),
        }
    }

    pub(super) fn apply_program_result(&mut self, result: ProgramResult) {
        let ProgramResult {
            task,
            epoch,
            mut failure,
        } = result;
        if !self.council.is_current_epoch(Service::of(task), epoch) {
            return;
        }
        if let Some(text) = &mut failure {
            text.truncate(text.floor_char_boundary(MAX_FAILURE_BYTES));
        }
        match task {
            SiteTask::Stage(job, stage) => {
                self.jobs.complete_staging(self.stamp, job, stage, failure)
            }
            SiteTask::Mail { turn, uid } => match (self.mail.first(uid, turn), failure) {
                (None, _) => {}
                (Some(_), None) => self.mail.confirm(self.index, uid),
                (Some(mail), Some(failure)) => {
                    let user = mail.user.name.clone();
                    let trouble = self
                        .mail
                        .postpone(self.index, self.stamp.uptime, uid, failure);
                    self.log_mail_trouble(user, trouble);
                }
            },
        }
    }
}
