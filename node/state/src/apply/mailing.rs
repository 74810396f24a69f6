//! Decides which mail is due, and queues it in the same log entry that causes it, so that no failover loses one.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_sched::{
    Attempt, EndCause, Event, Exit, FailureCause, Job, JobId, JobSelector, JobState, MailRequest,
    MailType, Phase, Transition, User,
};

use crate::invariant::ensure;
use crate::mail::LimitWarning;
use crate::{Mail, MailQueue, MailTrouble, MemberCounts, NodeFact, RequestUse, Service, State};

/// The percentages of the time limit at which a running job may send mail.
const WARNING_PERCENTAGES: [u8; 3] = [50, 80, 90];
/// Bounds the time to apply one entry.
const MAX_WARNINGS_PER_ENTRY: usize = 2048;

impl State {
    /// The mail that the job sends from this instance. A remote job's is sent by its origin, and a group's by its
    /// primary.
    fn mail_request(&self, id: JobId) -> Option<&MailRequest> {
        self.settings.mail_program.as_ref()?;
        let spec = self.spec_of(id)?;
        let is_own = id.is_listed() && spec.remote_origin.is_none() && !spec.is_secondary();
        spec.mail.as_deref().filter(|_| is_own)
    }

    /// Queues the mail for one entry's changes of job states.
    pub(super) fn mail_transitions(&mut self, transitions: &[Transition]) {
        if self.settings.mail_program.is_none() {
            return;
        }
        let mut ended_arrays = BTreeMap::new();
        for &(id, state, _) in transitions {
            self.review_limit_warning(id);
            let Some((job, definition)) = self.jobs.get(id) else {
                continue;
            };
            if state.has_ended() && job.index.is_some() && definition.unended_members() == 0 {
                ended_arrays.insert(job.submission, id);
            }
            if self.mail_request(id).is_none() {
                continue;
            }
            let mut newest_first = job.events.iter().rev();
            match state {
                JobState::Running => {
                    let latest = newest_first
                        .find(|(_, event)| matches!(event, Event::Start { .. } | Event::Resume));
                    if matches!(latest, Some((_, Event::Start { .. }))) {
                        self.mail_about(id, MailType::Begin);
                    }
                }
                JobState::Pending
                    if newest_first.any(|event| *event == (self.stamp.wall, Event::Requeue)) =>
                {
                    self.mail_about(id, MailType::Requeue)
                }
                state if state.has_ended() => self.mail_end(id),
                _ => {}
            }
        }
        for (array, last_member) in ended_arrays {
            self.mail_array_end(array, last_member);
        }
    }

    fn mail_end(&mut self, id: JobId) {
        let Some((mail, (job, _))) = self.draft_mail(id, MailType::End).zip(self.jobs.get(id))
        else {
            return;
        };
        let has_run = job.last_start().is_some();
        let was_staged_out = job
            .events
            .iter()
            .any(|(_, event)| *event == Event::StageOut);
        for (occasion, applies) in [
            (
                MailType::TimeLimit(100),
                mail.state == JobState::Timeout && has_run,
            ),
            (
                MailType::InvalidDependency,
                mail.cause == Some(FailureCause::Dependency),
            ),
            (MailType::StageOut, was_staged_out && !mail.is_summary),
        ] {
            if applies {
                self.mail_about(id, occasion);
            }
        }
        let Some((array, index)) = mail.array.filter(|_| mail.is_summary) else {
            return self.queue_end_mail(mail);
        };
        let tally = self.mail.arrays.entry(array).or_default();
        if mail.state != JobState::Completed {
            tally.first_failed.get_or_insert(index);
        }
        tally.cancelled += u32::from(mail.state == JobState::Cancelled);
        let status = mail.exit.map(Exit::status);
        tally.lowest_status = tally.lowest_status.into_iter().chain(status).min();
        tally.worst_exit = Exit::worse(tally.worst_exit, mail.exit);
        tally.used = tally
            .used
            .into_iter()
            .chain(mail.used)
            .reduce(RequestUse::merged);
    }

    fn mail_array_end(&mut self, array: JobId, last_member: JobId) {
        let tally = self.mail.arrays.remove(&array).unwrap_or_default();
        let draft = self
            .draft_mail(last_member, MailType::End)
            .filter(|mail| mail.is_summary);
        let Some((draft, (_, definition))) = draft.zip(self.jobs.get(last_member)) else {
            return;
        };
        let (all, failed, first_failed) = (
            definition.members(),
            definition.failed_members(),
            tally.first_failed,
        );
        let has_buffers = definition.spec.burst_buffer.is_some() && tally.used.is_some();
        let mail = Mail {
            members: Some(MemberCounts {
                all,
                failed,
                first_failed,
                lowest_status: tally.lowest_status.unwrap_or(0),
            }),
            state: if failed == 0 {
                JobState::Completed
            } else if failed == tally.cancelled {
                JobState::Cancelled
            } else {
                JobState::Failed
            },
            cause: None,
            reason: None,
            exit: tally.worst_exit,
            nodelist: String::new(),
            used: tally.used,
            ..draft
        };
        if has_buffers && self.wants_mail(last_member, MailType::StageOut) {
            let occasion = MailType::StageOut;
            self.queue_mail(Mail {
                occasion,
                ..mail.clone()
            });
        }
        self.queue_end_mail(mail);
    }

    /// One mail covers both `FAIL` and `END`. As in Slurm, a cancelled job has not failed.
    fn queue_end_mail(&mut self, mail: Mail) {
        let has_failed = !matches!(mail.state, JobState::Completed | JobState::Cancelled);
        let failure = has_failed.then_some(MailType::Fail);
        let mut occasions = failure.into_iter().chain([MailType::End]);
        if let Some(occasion) = occasions.find(|&occasion| self.wants_mail(mail.job, occasion)) {
            self.queue_mail(Mail { occasion, ..mail });
        }
    }

    fn wants_mail(&self, id: JobId, occasion: MailType) -> bool {
        self.mail_request(id)
            .is_some_and(|request| request.types.has(occasion))
    }

    /// Queues a mail if the job wants it. An array that mails as one sends each kind for its first member only.
    fn mail_about(&mut self, id: JobId, occasion: MailType) {
        let wanted = self
            .wants_mail(id, occasion)
            .then(|| self.draft_mail(id, occasion));
        let Some(mail) = wanted.flatten() else { return };
        let array = mail.array.filter(|_| mail.is_summary);
        if array.is_none_or(|(array, _)| {
            self.mail
                .arrays
                .entry(array)
                .or_default()
                .sent
                .insert(occasion)
        }) {
            self.queue_mail(mail);
        }
    }

    fn queue_mail(&mut self, mail: Mail) {
        if let Some(loser) = self.mail.push(self.index, mail) {
            self.log_mail_trouble(loser.name, MailTrouble::Overflow);
        }
    }

    pub(super) fn log_mail_trouble(&mut self, user: String, trouble: MailTrouble) {
        if let Some(service) = self.council.owner(Service::Mail)
            && self.mail.should_log(trouble, self.stamp.uptime)
        {
            self.record_fact(
                "mail",
                &service.owner.into(),
                NodeFact::Mail { user, trouble },
            );
        }
    }

    fn draft_mail(&self, id: JobId, occasion: MailType) -> Option<Mail> {
        let (request, (job, definition)) = (self.mail_request(id)?, self.jobs.get(id)?);
        let record = job.records.last();
        let mut mail = Mail {
            occasion,
            stamp: self.stamp,
            user: User {
                groups: Default::default(),
                ..definition.user.clone()
            },
            recipients: request.recipients.clone(),
            job: id,
            array: job.index.map(|index| (job.submission, index)),
            is_summary: job.index.is_some() && !request.types.has(MailType::ArrayTasks),
            members: None,
            name: definition.spec.name.clone(),
            state: job.state(),
            cause: None,
            reason: None,
            exit: None,
            partition: record
                .map(|record| record.partition.clone())
                .unwrap_or_default(),
            nodelist: record
                .map(|record| record.nodelist.clone())
                .unwrap_or_default(),
            queued: record
                .map_or(self.stamp.wall, |record| record.began)
                .since(job.submit_time()?),
            used: self.request_use(job),
        };
        match (&job.phase, occasion) {
            // A short job starts and ends in one entry.
            (_, MailType::Begin) => mail.state = JobState::Running,
            (Phase::Ended(outcome), _) => {
                (mail.cause, mail.exit) = (outcome.cause, outcome.exit);
                // If the job had failed before its stage-out failed, only its events tell of the stage-out.
                let since_stage_out = job
                    .events
                    .iter()
                    .rev()
                    .take_while(|(_, event)| !matches!(event, Event::StageOut));
                let mut causes = since_stage_out.filter(|_| occasion == MailType::StageOut);
                let failure = causes.find_map(|(_, event)| match event {
                    Event::EndCause(EndCause::Output, reason) => Some(reason.clone()),
                    _ => None,
                });
                mail.reason = failure.or(outcome.reason.clone());
            }
            (_, MailType::Requeue) => {
                mail.reason = job.events.iter().rev().find_map(|(_, event)| match event {
                    Event::EndCause(_, reason) => Some(reason.clone()),
                    _ => None,
                })
            }
            _ => {}
        }
        Some(mail)
    }

    fn request_use(&self, job: &Job) -> Option<RequestUse> {
        let record = job.records.last()?;
        let elapsed = match job.attempt() {
            Some(attempt) => attempt.elapsed(self.stamp.uptime),
            None => (record.ended?.since(record.began))
                .saturating_sub(Duration::from_secs(record.suspended_seconds.into())),
        };
        let asked = || self.jobs.definition(job)?.spec.time_limit.or(None);
        Some(RequestUse {
            elapsed,
            time_limit: job
                .allocation
                .as_ref()
                .map_or_else(asked, |allocation| allocation.time_limit),
            core_time: elapsed.saturating_mul(record.cores.try_into().unwrap_or(u32::MAX)),
            node_memory: record.memory / u64::from(record.nodes.max(1)),
            usage: record.usage,
        })
    }

    /// Mails the highest percentage of its time limit that the job has newly reached, and notes when it reaches
    /// the next. Call this whenever the job's state, clock, time limit or types of mail may have changed.
    pub(super) fn review_limit_warning(&mut self, id: JobId) {
        let Some((request, (job, _))) = self
            .mail_request(id)
            .and_then(|request| Some((request, self.jobs.get(id)?)))
        else {
            return self.mail.set_warning(id, None);
        };
        let wanted = WARNING_PERCENTAGES
            .into_iter()
            .filter(|&percent| request.types.has(MailType::TimeLimit(percent)));
        let is_running =
            |attempt: &&Attempt| !attempt.desired_state.is_queued && !attempt.desired_state.stop;
        let Some(attempt) = job
            .attempt()
            .filter(is_running)
            .filter(|_| wanted.clone().next().is_some())
        else {
            return self.mail.set_warning(id, None);
        };
        let known = self
            .mail
            .warning(id)
            .filter(|known| known.attempt == attempt.id.number);
        let reported = known.map_or(0, |known| known.reported);
        let limit = job
            .allocation
            .as_ref()
            .and_then(|allocation| allocation.time_limit);
        let marks = wanted.filter(|&percent| percent > reported);
        let marks = marks.filter_map(|percent| Some((percent, limit? / 100 * percent.into())));
        let elapsed = attempt.elapsed(self.stamp.uptime);
        let (reached, ahead): (Vec<_>, Vec<_>) = marks.partition(|&(_, time)| time <= elapsed);
        let next = ahead.first().filter(|_| attempt.suspension.is_none());
        let warning = LimitWarning {
            attempt: attempt.id.number,
            reported: reached.last().map_or(reported, |&(percent, _)| percent),
            due: next.map(|&(_, time)| attempt.began.saturating_add(time)),
        };
        self.mail.set_warning(id, Some(warning));
        if warning.reported > reported {
            self.mail_about(id, MailType::TimeLimit(warning.reported));
        }
    }

    /// Reviews the jobs whose types of mail an update may have changed.
    pub(super) fn review_updated_mail(&mut self, selectors: Vec<JobSelector>) {
        for selector in selectors {
            let jobs = self.jobs.range(self.resolve(selector).unwrap_or_default());
            for id in Vec::from_iter(
                jobs.filter(|(_, job)| job.attempt().is_some())
                    .map(|(id, _)| id),
            ) {
                self.review_limit_warning(id);
            }
        }
    }

    pub(super) fn mail_due_warnings(&mut self) {
        for id in Vec::from_iter(
            self.mail
                .due_warnings(self.stamp.uptime)
                .take(MAX_WARNINGS_PER_ENTRY),
        ) {
            self.review_limit_warning(id);
        }
    }

    /// Follows new settings. Without a mail program, the mail that waits is dropped.
    pub(super) fn reconfigure_mail(&mut self) {
        if self.settings.mail_program.is_none() {
            self.mail = MailQueue::default();
            return;
        }
        self.mail.retry_now();
        for id in Vec::from_iter(self.jobs.active()) {
            self.review_limit_warning(id);
        }
    }

    pub(crate) fn check_mail(&self) -> Result<(), String> {
        self.mail.check_invariants()?;
        let (mut warned, mut arrays) = self.mail.watched();
        let has_attempt = |id| {
            self.jobs
                .get(id)
                .is_some_and(|(job, _)| job.attempt().is_some())
        };
        ensure(
            warned.all(has_attempt),
            "mail about a time limit waits for a job that does not run",
        )?;
        ensure(
            !arrays.any(|array| self.has_ended(array)),
            "mail waits for an array that has ended",
        )
    }
}
