//! Checks mail and burst buffers, from nothing but how the site's programs were called.

use std::collections::BTreeMap;

use banyan_agent::io::ProgramRun;
use banyan_api::view::JobInfo;
use banyan_sched::{JobId, JobState, MailType, MailTypes};

use super::faults::Fault;
use super::{Invariant, SimResult};
use crate::{MAIL_PROGRAM, STAGE_IN_PROGRAM, STAGE_OUT_PROGRAM, Sim, Time, secs};

#[derive(Default)]
pub(crate) struct SiteHistory {
    mails: Vec<SentMail>,
    buffers: BTreeMap<JobId, BufferHistory>,
    /// The most MiB that buffers have taken at any time.
    peak_size: u64,
}

struct SentMail {
    job: JobId,
    name: String,
    /// The value of `SLURM_JOB_MAIL_TYPE`.
    occasion: String,
}

/// When each step first happened. A failover may repeat any of them.
#[derive(Default)]
struct BufferHistory {
    size: u64,
    staged_in: Option<Time>,
    stage_out_began: Option<Time>,
    is_staged_out: bool,
}

fn variable<T: std::str::FromStr>(run: &ProgramRun, name: &str) -> T {
    let found = run.variables.iter().find(|(known, _)| *known == name);
    let value = found.and_then(|(_, value)| value.parse().ok());
    value.unwrap_or_else(|| panic!("{} lacks {name}", run.program))
}

impl SiteHistory {
    pub fn begin(&mut self, now: Time, run: &ProgramRun) {
        if run.program == MAIL_PROGRAM {
            return;
        }
        let buffer = self
            .buffers
            .entry(JobId(variable(run, "BANYAN_JOB_ID")))
            .or_default();
        buffer.size = variable(run, "BANYAN_BB_SIZE_MIB");
        if run.program == STAGE_OUT_PROGRAM {
            buffer.stage_out_began.get_or_insert(now);
        }
        let held = self.buffers.values().filter(|buffer| !buffer.is_staged_out);
        self.peak_size = self.peak_size.max(held.map(|buffer| buffer.size).sum());
    }

    pub fn succeed(&mut self, now: Time, run: &ProgramRun) {
        let job = JobId(variable(run, "BANYAN_JOB_ID"));
        match &*run.program {
            STAGE_IN_PROGRAM => {
                _ = self
                    .buffers
                    .entry(job)
                    .or_default()
                    .staged_in
                    .get_or_insert(now)
            }
            STAGE_OUT_PROGRAM => self.buffers.entry(job).or_default().is_staged_out = true,
            _ => self.mails.push(SentMail {
                job,
                name: variable(run, "BANYAN_JOB_NAME"),
                occasion: variable(run, "SLURM_JOB_MAIL_TYPE"),
            }),
        }
    }
}

impl Sim {
    /// The occasions of the mail that was sent about a job or a whole array, such as `Began`, oldest first.
    pub fn mail_about(&self, job: JobId) -> Vec<&str> {
        let mails = self.shared.checker.site_programs.mails.iter();
        mails
            .filter(|mail| mail.job == job)
            .map(|mail| &*mail.occasion)
            .collect()
    }

    /// Waits until no mail waits, and no job holds a burst buffer.
    pub fn await_site_programs(&mut self) -> SimResult {
        self.run_until(
            secs(1200),
            "all mail is sent and all buffers are free",
            |sim| {
                let state = sim.leader().and_then(|leader| sim.state_of(leader));
                state.is_some_and(|state| {
                    state.mail().waiting() == 0 && state.jobs().buffers().next().is_none()
                })
            },
        )?;
        Ok(())
    }

    /// `listing` has all jobs that were submitted to this instance, which have all ended.
    pub(super) fn audit_site_programs(&mut self, listing: &[JobInfo]) -> SimResult {
        if self.config().settings.site_programs().next().is_none() {
            return Ok(());
        }
        self.await_site_programs()?;
        let checker = &self.shared.checker;
        for mail in &checker.site_programs.mails {
            Invariant::MailSent.require(checker.jobs.was_submitted_here(&mail.name), || {
                format!("the remote job {} has sent mail", mail.job)
            })?;
        }
        listing.iter().try_for_each(|info| self.audit_mail(info))?;
        // A forced recovery may forget a buffer, or the end of a job.
        match self
            .shared
            .timeline
            .faults
            .occurred(Fault::ForcedRecovery, &(Time::ZERO..self.now()))
        {
            true => Ok(()),
            false => self.audit_buffers(listing),
        }
    }

    fn audit_mail(&self, info: &JobInfo) -> SimResult {
        let job = self.shared.checker.jobs.submission_of(info);
        let types = job
            .and_then(|job| job.mail_types?.parse::<MailTypes>().ok())
            .unwrap_or_default();
        let array = info.array.filter(|_| !types.has(MailType::ArrayTasks));
        let sent = self.mail_about(array.map_or(info.id, |(array, _)| array));
        let has_begun = info.start_time.is_some();
        // An attempt in a lost child counts although the job never stopped being pending.
        let key = info
            .name
            .parse()
            .map(|tag| (tag, info.array.map(|(_, index)| index)));
        let was_requeued = info.attempt > 1
            && key.is_ok_and(|key| self.shared.timeline.attempts.was_requeued_after_start(key));
        let has_failed = !matches!(info.state, JobState::Completed | JobState::Cancelled);
        let due: [(_, _, &[_]); 5] = [
            (MailType::Begin, has_begun, &["Began"]),
            (MailType::End, true, &["Ended", "Failed"]),
            (MailType::Fail, has_failed, &["Failed"]),
            (MailType::Requeue, was_requeued, &["Requeued"]),
            (
                MailType::TimeLimit(100),
                has_begun && info.state == JobState::Timeout,
                &["Reached time limit"],
            ),
        ];
        for (kind, is_due, occasions) in due {
            let is_sent = occasions.iter().any(|occasion| sent.contains(occasion));
            Invariant::MailSent.require(is_sent || !is_due || !types.has(kind), || {
                format!("no {kind:?} is among the mail {sent:?} of {info:?}")
            })?;
        }
        Ok(())
    }

    fn audit_buffers(&self, listing: &[JobInfo]) -> SimResult {
        let (checker, rules) = (&self.shared.checker, &self.config().settings.rules);
        let (history, capacity) = (
            &checker.site_programs,
            rules
                .burst_buffer
                .as_ref()
                .map_or(0, |rules| rules.capacity),
        );
        for (job, buffer) in &history.buffers {
            Invariant::Staged.require(buffer.is_staged_out, || {
                format!("the buffer of job {job} is never staged out")
            })?;
        }
        Invariant::Staged.require(history.peak_size <= capacity, || {
            format!("buffers have taken {} of {capacity} MiB", history.peak_size)
        })?;
        let has_buffer = |info: &&JobInfo| {
            checker
                .jobs
                .submission_of(info)
                .is_some_and(|job| job.buffer_size.is_some())
        };
        for info in listing.iter().filter(has_buffer) {
            let buffer = history.buffers.get(&info.id);
            // The tasks on a node that was given up may run on.
            let has_all_tasks =
                info.state == JobState::Completed && !checker.tasks.has_shrunk(info);
            for span in checker.tasks.last_spans(info) {
                let is_after_in = buffer
                    .and_then(|buffer| buffer.staged_in)
                    .is_some_and(|time| time <= span.start);
                let is_before_out =
                    buffer.and_then(|buffer| buffer.stage_out_began) >= Some(span.end);
                Invariant::Staged.require(
                    is_after_in && (is_before_out || !has_all_tasks),
                    || {
                        format!(
                            "a task of job {} ran during {span:?}, outside its staging",
                            info.id
                        )
                    },
                )?;
            }
        }
        Ok(())
    }
}
