//! The crontab: the jobs that are submitted on a schedule, and when each was last due.

use std::sync::Arc;

use banyan_api::cron::{CronInfo, CronStatus};
use banyan_api::message::{Error, ErrorKind};
use banyan_base::cbor;
use banyan_sched::{CronSchedule, JobId, JobKind, Submission, Timestamp, User};
use banyan_store::Hash;
use bstr::ByteSlice;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;

const MAX_ENTRIES: usize = 4096;
const MAX_USER_ENTRIES: usize = 256;
/// The largest encoded job of one entry, not counting its environment. Voters keep these jobs in memory.
const MAX_JOB_BYTES: usize = 16 << 10;
/// A listing shows at most this many characters of a command or of a skip reason.
const MAX_TEXT_CHARS: usize = 256;

/// The crontab entries of all users. The owner of the `cron` service reads [`Self::schedules`], and proposes
/// [`Command::FireCron`](crate::Command::FireCron) for the entries that are due.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Crontab {
    last_id: u64,
    entries: OrdMap<u64, (Arc<CronEntry>, CronStatus)>,
}

/// What an entry submits, and when.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CronEntry {
    pub schedule: CronSchedule,
    pub user: User,
    pub job: Submission<()>,
    pub environment: Hash,
    /// The size of the environment, which counts toward the user's limit on queued bytes. `None` for an entry
    /// that was added before cluster version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment_bytes: Option<u64>,
}

impl Crontab {
    /// Each entry's id and schedule, and when it last fired or else was added. It is next due at the first
    /// time in its schedule after that.
    pub fn schedules(&self) -> impl Iterator<Item = (u64, &CronSchedule, Timestamp)> {
        let entries = self.entries.iter();
        entries.map(|(&id, (entry, status))| (id, &entry.schedule, status.since))
    }

    /// Whether entry `id` must fire for the time `due`: that time has come, and the entry has not fired
    /// since.
    pub fn is_due(&self, id: u64, due: Timestamp, now: Timestamp) -> bool {
        self.get(id)
            .is_some_and(|(_, status)| status.since < due && due <= now)
    }

    /// The uid of the user who added the entry.
    pub fn owner_of(&self, id: u64) -> Result<u32, Error> {
        let Some((entry, _)) = self.entries.get(&id) else {
            let message = format!("there is no entry {id}; `banyan cron list` lists them");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        Ok(entry.user.uid)
    }

    pub(crate) fn list(&self, from: u64) -> impl Iterator<Item = (u64, CronInfo)> {
        self.entries.range(from..).map(|(&id, (entry, status))| {
            let command = bstr::join(" ", &entry.job.spec.process.command);
            let info = CronInfo {
                id,
                name: entry.job.spec.name.clone(),
                user: entry.user.name.clone(),
                uid: entry.user.uid,
                command: Some(command.chars().take(MAX_TEXT_CHARS).collect()),
                schedule: entry.schedule.clone(),
                status: status.clone(),
            };
            (id, info)
        })
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let highest = self.entries.get_max().map_or(0, |&(id, _)| id);
        ensure(
            highest <= self.last_id,
            "a crontab entry has an id that was never given out",
        )
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.entries.values().map(|(entry, _)| entry.environment)
    }

    pub(crate) fn get(&self, id: u64) -> Option<&(Arc<CronEntry>, CronStatus)> {
        self.entries.get(&id)
    }

    /// Adds an entry that is first due after `now`, and returns its id.
    pub(crate) fn add(&mut self, entry: CronEntry, now: Timestamp) -> u64 {
        let status = CronStatus {
            since: now,
            ..CronStatus::default()
        };
        self.last_id += 1;
        self.entries.insert(self.last_id, (Arc::new(entry), status));
        self.last_id
    }

    pub(crate) fn remove(&mut self, id: u64) -> Option<Arc<CronEntry>> {
        self.entries.remove(&id).map(|(entry, _)| entry)
    }

    /// Records that an entry has fired: the job that it submitted, or why it submitted none.
    pub(crate) fn record_firing(
        &mut self,
        id: u64,
        now: Timestamp,
        submitted: Result<JobId, String>,
    ) {
        let Some((_, status)) = self.entries.get_mut(&id) else {
            return;
        };
        status.since = now;
        match submitted {
            Ok(job) => {
                status.submitted += 1;
                (status.job, status.skip_reason) = (Some(job), None);
            }
            Err(reason) => {
                status.skipped += 1;
                status.skip_reason = Some(format!("{reason:.MAX_TEXT_CHARS$}"));
            }
        }
    }

    pub(crate) fn check_limits(
        &self,
        user: &User,
        is_administrator: bool,
        schedule: &CronSchedule,
        job: &Submission<()>,
    ) -> Result<(), String> {
        let entries = self.entries.values();
        let user_entries = entries.filter(|(entry, _)| entry.user.uid == user.uid);
        Err(if user_entries.count() >= MAX_USER_ENTRIES {
            format!(
                "a user has at most {MAX_USER_ENTRIES} entries; remove one with `banyan cron rm`"
            )
        } else if self.entries.len() >= MAX_ENTRIES && !is_administrator {
            format!(
                "the crontab has at most {MAX_ENTRIES} entries of all users; ask the administrator to remove some"
            )
        } else if schedule.pattern.len().max(schedule.zone.len()) > CronSchedule::MAX_BYTES {
            format!("a schedule has at most {} bytes", CronSchedule::MAX_BYTES)
        } else if cbor::encoded_size(job) > MAX_JOB_BYTES {
            format!(
                "an entry's command and options have at most {MAX_JOB_BYTES} bytes; put them in a script"
            )
        } else if !matches!(job.spec.kind, JobKind::Background { .. }) || job.key.is_some() {
            "an entry's job runs in the background, and has no key".into()
        } else {
            return Ok(());
        })
    }
}
