//! Keeps the log of a job's steps up to date. It follows the jobs of the subinstance, and sends the log to
//! the enclosing instance.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Change, JobFilter, Request};
use banyan_api::view::{JobChanges, JobInfo};
use banyan_sched::{JobId, JobState, Sharing, StepFiles, StepLog, StepRecord, Timestamp};
use tokio::time::{Instant, sleep, sleep_until};

use crate::subinstance::EnclosingJob;
use crate::{calls, job};

/// Each report is an entry in the enclosing instance's log, so their rate is limited. A report costs a second
/// for each KiB, and at least one second. The recorder may be this far ahead of those costs.
const BURST: Duration = Duration::from_secs(256);
/// The pause after an error, and between two reads of a few changes while reports are being held back.
const PAUSE: Duration = Duration::from_millis(250);
/// A page with this many changes is followed by the next without a pause.
const BUSY_PAGE: usize = 256;
/// While reports are held back, each one [reserves](StepLog::reserved) twice as many step numbers as the
/// attempt has used, and at least twice this many. The next report is due once half of them are used.
const MIN_RESERVE: u64 = 1000;

/// Records the steps of one attempt.
pub struct StepRecorder {
    subinstance: Client,
    enclosing_instance: Client,
    job: JobId,
    attempt: u32,
    /// When the job was told to stop, if it has been.
    stopped_at: Rc<Cell<Option<Timestamp>>>,
    log: StepLog,
    /// Whether the log of the job's earlier attempts, which `log` continues, has yet to be fetched.
    lacks_earlier_steps: bool,
    /// The last state change that `log` includes.
    cursor: u64,
    is_reported: bool,
    /// The attempt's first step number.
    first_step: u64,
    /// The time by which the costs of all reports so far are paid. See [`BURST`].
    paid_until: Instant,
    /// The step number at which a report is due even though reports are held back. See [`MIN_RESERVE`].
    renew_at: u64,
}

impl StepRecorder {
    /// A recorder for the attempt of `job` with this number.
    pub fn new(
        subinstance: Client,
        job: &EnclosingJob,
        attempt: u32,
        stopped_at: Rc<Cell<Option<Timestamp>>>,
    ) -> Self {
        Self {
            subinstance,
            enclosing_instance: job.parent_client().patient(),
            job: job.id,
            attempt,
            stopped_at,
            log: StepLog::default(),
            lacks_earlier_steps: job.first_step > 0,
            cursor: 0,
            is_reported: true,
            first_step: job.first_step,
            paid_until: Instant::now(),
            renew_at: 0,
        }
    }

    /// Records and reports steps as they start and end. It never returns, and may be cancelled at any point.
    pub async fn follow<T>(&mut self) -> T {
        loop {
            let report_at = self.next_report_time();
            let outcome = tokio::select! {
                biased;
                () = sleep_until(report_at), if !self.is_reported => self.pay_and_report().await,
                page = self.subinstance.job_changes(Some(self.cursor)) => match page {
                    Ok(page) => {
                        let should_pause = page.changes.len() < BUSY_PAGE && report_at > Instant::now();
                        let added = self.add(page).await;
                        if should_pause {
                            sleep(PAUSE).await;
                        }
                        added
                    }
                    Err(error) => Err(error),
                },
            };
            if outcome.is_err() {
                sleep(PAUSE).await;
            }
        }
    }

    /// Records the last changes, and `unfinished` as cancelled, and reports the log.
    pub async fn finish(mut self, mut unfinished: Vec<JobInfo>) -> Result<(), Error> {
        let last = self.subinstance.job_changes(None).await?.cursor;
        while self.cursor < last {
            let page = self.subinstance.job_changes(Some(self.cursor)).await?;
            let ended = ended_in(&page);
            unfinished.retain(|job| !ended.contains(&job.id));
            self.add(page).await?;
        }
        for mut job in unfinished {
            (job.state, job.end_time) = (JobState::Cancelled, Some(job::now()));
            job.reason = Some("its job ended first".into());
            let record = describe(&mut self.subinstance, &self.log, job).await?;
            self.log.insert(record);
            self.is_reported = false;
        }
        match self.is_reported && self.log.reserved == 0 {
            true => Ok(()),
            false => {
                self.log.reserved = 0;
                self.report().await
            }
        }
    }

    fn next_report_time(&self) -> Instant {
        let held_until = self.paid_until.checked_sub(BURST);
        held_until
            .filter(|_| self.log.next < self.renew_at)
            .unwrap_or_else(Instant::now)
    }

    /// Adds a page of changes to the log: all of them or, if this is cancelled or fails, none.
    async fn add(&mut self, page: JobChanges) -> Result<(), Error> {
        if self.lacks_earlier_steps {
            let earlier = self.enclosing_instance.job(self.job.into()).await?.steps;
            self.log = Arc::unwrap_or_clone(earlier.unwrap_or_default());
            self.lacks_earlier_steps = false;
        }
        // A pending job has nothing to record yet, and listing it would make the leader forecast its start.
        let started = page
            .changes
            .iter()
            .filter(|change| change.state != JobState::Pending);
        let ids = BTreeSet::from_iter(started.map(|change| change.id));
        let filter = JobFilter::named(Vec::from_iter(ids.iter().map(|&id| id.into())));
        let jobs = match ids.is_empty() {
            true => Ok(Vec::new()),
            false => self.subinstance.jobs(&filter).await,
        };
        let mut jobs = match jobs {
            // A very short `retention` has made the subinstance forget some of them.
            Err(error) if calls::is_refusal(&error) => Vec::new(),
            jobs => jobs?,
        };
        // A job must count only once, with the page that has its end.
        let ended = ended_in(&page);
        jobs.retain(|job| !job.state.has_ended() || ended.contains(&job.id));
        let mut log = self.log.clone();
        for mut job in jobs {
            // The job's stop reaches a step as a signal, which the subinstance takes for the step's failure.
            let is_stopped = self
                .stopped_at
                .get()
                .is_some_and(|at| job.end_time >= Some(at));
            if is_stopped && job.state == JobState::Failed {
                (job.state, job.cause) = (JobState::Cancelled, None);
                job.reason = Some("its job was stopped".into());
            }
            let record = describe(&mut self.subinstance, &log, job).await?;
            log.insert(record);
        }
        let numbers = page.changes.iter().map(|change| change.id.step() + 1);
        log.next = numbers.fold(log.next, u64::max);
        self.is_reported &= log == self.log;
        (self.log, self.cursor) = (log, page.cursor);
        Ok(())
    }

    async fn pay_and_report(&mut self) -> Result<(), Error> {
        let cost = Duration::from_secs(self.log.footprint().div_ceil(1024).max(1));
        self.paid_until = self.paid_until.max(Instant::now()) + cost;
        let reserve = (self.log.next.saturating_sub(self.first_step)).max(MIN_RESERVE);
        let is_next_held_back = self.paid_until > Instant::now() + BURST;
        self.log.reserved = match is_next_held_back {
            true => self.log.next + 2 * reserve,
            false => 0,
        };
        self.report().await?;
        self.renew_at = self.log.next + reserve;
        Ok(())
    }

    async fn report(&mut self) -> Result<(), Error> {
        let change = Change::RecordSteps {
            job: self.job,
            attempt: self.attempt,
            steps: Box::new(self.log.clone()),
        };
        match self.enclosing_instance.call(Request::Change(change)).await {
            // An instance at cluster version 1 refuses, as it keeps no steps.
            Err(error) if !calls::is_refusal(&error) => return Err(error),
            _ => self.is_reported = true,
        }
        Ok(())
    }
}

fn ended_in(page: &JobChanges) -> BTreeSet<JobId> {
    let ends = page
        .changes
        .iter()
        .filter(|change| change.state.has_ended());
    ends.map(|change| change.id).collect()
}

/// The record for `job`. Its command is looked up only if `log` will keep the record.
async fn describe(
    subinstance: &mut Client,
    log: &StepLog,
    job: JobInfo,
) -> Result<StepRecord, Error> {
    let mut record = StepRecord {
        number: job.id.step(),
        array: job.array.map(|(array, index)| (array.step(), index)),
        name: job.name,
        nodes: job.nodes,
        nodelist: job.nodelist,
        tasks: job.tasks,
        submitted: job.submit_time,
        began: job.start_time,
        ended: job.end_time,
        state: job.state,
        cause: job.cause,
        reason: job.reason.filter(|_| job.state.has_ended()),
        exit: job.exit,
        usage: job
            .usage
            .filter(|_| job.state.has_ended())
            .unwrap_or_default(),
        ..StepRecord::default()
    };
    if log.keeps(&record) {
        let detail = subinstance.job(job.id.into()).await?;
        let words = Vec::from_iter(detail.spec.process.command.iter().map(job::quote));
        record.command = words.join(" ");
        record.cores = match detail.spec.request.sharing {
            Sharing::Overlap => detail.spec.request.cores_for(record.tasks),
            _ => detail.cores,
        };
        let (has_own_id, process) = (!job::files::is_step(&detail.spec), detail.spec.process);
        record.files = process.has_files().then(|| {
            Box::new(StepFiles {
                directory: process.directory,
                output: process.output,
                error: process.error,
                has_own_id,
            })
        });
    }
    Ok(record)
}
