//! The jobs that are submitted on a schedule. A firing is one entry of the log, which both submits
//! the job and moves the entry on, so no failover repeats it.

use std::sync::Arc;

use banyan_api::client::encoded_size;
use banyan_api::cron::{CronChange, CronInfo, Firings};
use banyan_api::message::{Error, ErrorKind, Response};
use banyan_overlay::Rank;
use banyan_sched::{
    Admission, ClusterVersion, EnvironmentId, JobId, JobKind, Schedule, Submission, Timestamp, User,
};
use banyan_store::Hash;
use bstr::ByteSlice;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::State;
use super::submissions::Submitter;

const MAX_ENTRIES: usize = 4096;
const MAX_USER_ENTRIES: usize = 256;
/// Of one entry's job, without its environment. Voters hold it in memory.
const MAX_JOB_BYTES: usize = 16 << 10;
/// So much of a command, or of a refusal, is listed.
const MAX_TEXT_CHARS: usize = 256;

/// See the module.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Crontab {
    last_id: u64,
    entries: OrdMap<u64, (Arc<Standing>, Firings)>,
}

/// What an entry submits, and when.
#[derive(Debug, Serialize, Deserialize)]
struct Standing {
    schedule: Schedule,
    user: User,
    job: Submission<()>,
    environment: Hash,
    /// What that counts for among its user's queued bytes: its size, from cluster version 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    environment_bytes: Option<u64>,
}

impl Crontab {
    /// Each entry's id and schedule, and the time after which it is next due.
    pub fn schedules(&self) -> impl Iterator<Item = (u64, &Schedule, Timestamp)> {
        self.entries
            .iter()
            .map(|(&id, (it, firings))| (id, &it.schedule, firings.since))
    }

    /// Whether the entry has yet to fire for the time `due`, which has come by `now`.
    pub fn owes(&self, (id, due): (u64, Timestamp), now: Timestamp) -> bool {
        self.entries
            .get(&id)
            .is_some_and(|(_, firings)| firings.since < due && due <= now)
    }

    /// The uid of whoever added the entry.
    pub fn owner_of(&self, id: u64) -> Result<u32, Error> {
        let missing = || {
            Error::new(
                ErrorKind::NotFound,
                format!("there is no entry {id}; `banyan cron list` lists them"),
            )
        };
        Ok(self.entries.get(&id).ok_or_else(missing)?.0.user.uid)
    }

    pub(super) fn list(&self, from: u64) -> impl Iterator<Item = (u64, CronInfo)> {
        self.entries.range(from..).map(|(&id, (it, firings))| {
            let command = bstr::join(" ", &it.job.spec.process.command);
            let info = CronInfo {
                id,
                name: it.job.spec.name.clone(),
                user: it.user.name.clone(),
                uid: it.user.uid,
                command: Some(command.chars().take(MAX_TEXT_CHARS).collect()),
                schedule: it.schedule.clone(),
                firings: firings.clone(),
            };
            (id, info)
        })
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.entries.values().map(|(it, _)| it.environment)
    }

    fn check_room(
        &self,
        user: &User,
        is_administrator: bool,
        schedule: &Schedule,
        job: &Submission<()>,
    ) -> Result<(), String> {
        let own = self
            .entries
            .values()
            .filter(|(it, _)| it.user.uid == user.uid);
        Err(if own.count() >= MAX_USER_ENTRIES {
            format!(
                "a user has at most {MAX_USER_ENTRIES} entries; remove one with `banyan cron rm`"
            )
        } else if self.entries.len() >= MAX_ENTRIES && !is_administrator {
            format!(
                "the crontab has at most {MAX_ENTRIES} entries of all users; ask the administrator to remove some"
            )
        } else if schedule.pattern.len().max(schedule.zone.len()) > Schedule::MAX_BYTES {
            format!("a schedule has at most {} bytes", Schedule::MAX_BYTES)
        } else if encoded_size(job) > MAX_JOB_BYTES {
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

impl State {
    pub(super) fn change_crontab(
        &mut self,
        user: User,
        change: CronChange,
    ) -> Result<Response, Error> {
        let (schedule, (job, inherited)) = match change {
            CronChange::Add(schedule, job) => (schedule, job.replace_inherited(())),
            CronChange::Remove(ids) => {
                ids.iter()
                    .try_for_each(|&id| self.crontab.owner_of(id).map(drop))?;
                for (entry, _) in ids.iter().filter_map(|id| self.crontab.entries.remove(id)) {
                    let environment = EnvironmentId(entry.environment.0);
                    let bytes = entry.environment_bytes.unwrap_or(0);
                    self.jobs
                        .refund_environment(entry.user.uid, environment, bytes);
                }
                return Ok(Response::Done);
            }
        };
        let is_v2 = self.version() >= ClusterVersion::V2;
        if is_v2 {
            let refuse = |fault| Error::refused(format!("cannot use the schedule: {fault}"));
            schedule.check_fields().map_err(refuse)?;
        }
        let by = Submitter::new(user.clone(), Rank(0), &inherited)?;
        job.check().map_err(Error::refused)?;
        let is_administrator = is_v2 && user.uid == self.storage.administrator;
        self.crontab
            .check_room(&user, is_administrator, &schedule, &job)
            .map_err(Error::refused)?;
        let nodes = self.all_nodes();
        let admitted =
            Admission::new(&self.settings.rules, &nodes).admit(&mut job.spec.clone(), |_| false);
        admitted.map_err(Error::refused)?;
        let origin = by.origin(0, self.storage);
        if is_v2 {
            self.jobs
                .charge_environment(&origin)
                .map_err(Error::refused)?;
        }
        let standing = Standing {
            schedule,
            user,
            job,
            environment: Hash(origin.environment.0),
            environment_bytes: is_v2.then_some(origin.environment_bytes),
        };
        let firings = Firings {
            since: self.stamp.wall,
            ..Firings::default()
        };
        self.new_blobs.extend(by.blob);
        self.crontab.last_id += 1;
        self.crontab
            .entries
            .insert(self.crontab.last_id, (Arc::new(standing), firings));
        Ok(Response::CronEntry(self.crontab.last_id))
    }

    /// An entry that has missed several times fires once.
    pub(super) fn fire(&mut self, (id, due): (u64, Timestamp)) {
        if !self.crontab.owes((id, due), self.stamp.wall) {
            return;
        }
        let (standing, mut firings) = self.crontab.entries[&id].clone();
        let submitted = match firings.job.filter(|&job| !self.has_ended(job)) {
            Some(job) => Err(format!("job {job} had not ended")),
            None => {
                let by =
                    Submitter::with_stored(standing.user.clone(), Rank(0), standing.environment);
                self.enqueue(by, standing.job.clone())
            }
        };
        firings.since = self.stamp.wall;
        match submitted {
            Ok(job) => {
                (firings.submitted, firings.job, firings.trouble) =
                    (firings.submitted + 1, Some(job), None)
            }
            Err(why) => {
                (firings.skipped, firings.trouble) =
                    (firings.skipped + 1, Some(format!("{why:.MAX_TEXT_CHARS$}")))
            }
        }
        self.crontab.entries.insert(id, (standing, firings));
    }

    fn has_ended(&self, job_or_array: JobId) -> bool {
        let members = self.resolve(job_or_array.into()).unwrap_or_default();
        self.jobs
            .range(members)
            .all(|(_, job)| job.state().has_ended())
    }
}
