//! Quotas on the queue: counts each user's jobs and bytes, and refuses what there is no room for.
//!
//! Each quota has three levels. One user may have at most `per_user`. Once all users together have `shared`,
//! only users who stay within `small_user` get more, so that nobody can lock the others out. Even they get
//! nothing that would take the total past `hard`.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::consistency::check_same;
use crate::{
    ClusterVersion, Dependency, EnvironmentId, Job, JobKind, JobSpec, Role, Rules, SubmitterInfo,
    User,
};

/// With this many jobs pending or running, the queue takes more only from users who have few.
pub const MAX_ACTIVE_JOBS: usize = 250_000;
const MIB: u64 = 1 << 20;
/// The largest [footprint](JobSpec::footprint) of one spec, so that its run requests fit in a frame.
const MAX_SPEC_BYTES: u64 = 256 << 10;
/// The longest working directory. No system call takes a longer path.
const MAX_DIRECTORY_BYTES: usize = 4096;
/// This many bytes of each job or array are not charged. The limit on the number of jobs bounds the total of
/// these bytes.
const UNCHARGED_BYTES: u64 = 1 << 10;
/// The memory of one unmet condition of a dependency.
const CONDITION_BYTES: u64 = 256;
/// Ended jobs leave the table early once they take this much memory, because that memory still counts against
/// their users' quotas.
const MAX_ENDED_BYTES: u64 = 8 * MIB;

/// The limits on one thing that jobs use up: the number of jobs, the replicas' memory, or blob storage.
struct Quota {
    /// The most that one user may have.
    per_user: u64,
    /// The most that all users together may have, if the user who asks would exceed `small_user`.
    shared: u64,
    /// A user who would have at most this much is held to `hard` in place of `shared`.
    small_user: u64,
    /// The most that all users together may have, if the user who asks stays within `small_user`.
    hard: u64,
    /// Amounts are divided by this to express them in `unit` in an error message.
    scale: u64,
    unit: &'static str,
}

const MEMORY_QUOTA: Quota = Quota {
    per_user: 32 * MIB,
    shared: 64 * MIB,
    small_user: MIB,
    hard: 96 * MIB,
    scale: 1024,
    unit: "KiB of job options and dependencies",
};

/// Nothing is refused for this quota. A log of steps loses records until it fits.
const STEPS_QUOTA: Quota = Quota {
    per_user: 16 * MIB,
    shared: 48 * MIB,
    small_user: MIB,
    hard: 64 * MIB,
    ..MEMORY_QUOTA
};

const STORAGE_QUOTA: Quota = Quota {
    per_user: 256 * MIB,
    shared: 1024 * MIB,
    small_user: 16 * MIB,
    hard: 2048 * MIB,
    scale: 1024,
    unit: "KiB of environments, scripts and long commands",
};
/// On a disk smaller than this, [`STORAGE_QUOTA`] shrinks in proportion, so that one user takes at most an
/// eighth of the disk.
const FULL_QUOTA_DISK_BYTES: u64 = 8 * STORAGE_QUOTA.per_user;

impl Quota {
    /// The storage quota, scaled to the smallest disk. No level goes below 1 MiB, so one job of the largest
    /// size always fits.
    fn for_storage(disk_bytes: Option<u64>) -> Self {
        let disk_bytes = disk_bytes.unwrap_or(u64::MAX).min(FULL_QUOTA_DISK_BYTES);
        let scaled = |level: u64| (level * disk_bytes / FULL_QUOTA_DISK_BYTES).max(MIB);
        Self {
            per_user: scaled(STORAGE_QUOTA.per_user),
            shared: scaled(STORAGE_QUOTA.shared),
            small_user: scaled(STORAGE_QUOTA.small_user),
            hard: scaled(STORAGE_QUOTA.hard),
            ..STORAGE_QUOTA
        }
    }

    /// Checks that a user who has `own` may have `more`, when all users together have `all`.
    fn check(&self, user: &User, own: u64, all: u64, more: u64) -> Result<(), String> {
        let room = match own + more <= self.small_user {
            true => self.hard,
            false => self.shared,
        };
        if more == 0 {
            Ok(())
        } else if all + more > room {
            Err(self.refusal("the queue", room, all, more))
        } else if own + more > self.per_user {
            Err(self.refusal(&user.name, self.per_user, own, more))
        } else {
            Ok(())
        }
    }

    /// The largest `more` that [`Self::check`] accepts.
    fn room(&self, own: u64, all: u64) -> u64 {
        let room =
            |per_user: u64, total: u64| per_user.saturating_sub(own).min(total.saturating_sub(all));
        room(self.per_user, self.shared).max(room(self.small_user, self.hard))
    }

    fn refusal(&self, subject: &str, limit: u64, has: u64, more: u64) -> String {
        let [limit, has, more] = [limit, has, more].map(|amount| amount.div_ceil(self.scale));
        let unit = if limit == 1 { "job" } else { self.unit };
        format!(
            "{subject} may have at most {limit} {unit} and has {has}, so there is no room for {more} more; submit again when some have ended"
        )
    }
}

/// A sum for each user, and for all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct UserTotals {
    by_user: OrdMap<u32, u64>,
    total: u64,
}

impl UserTotals {
    fn for_user(&self, uid: u32) -> u64 {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    fn add(&mut self, uid: u32, bytes: u64) {
        if bytes > 0 {
            *self.by_user.entry(uid).or_default() += bytes;
            self.total += bytes;
        }
    }

    fn subtract(&mut self, uid: u32, bytes: u64) {
        match self.for_user(uid) - bytes {
            0 => self.by_user.remove(&uid),
            left => self.by_user.insert(uid, left),
        };
        self.total -= bytes;
    }
}

/// What one submission or update counts for against the quotas. The charge is stored, so that exactly the
/// same amount is refunded. Submissions and updates from before cluster version 2 count for nothing.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct QuotaCharge {
    /// The bytes of memory, which are charged until the last job leaves the table.
    pub memory: u64,
    /// `memory` divided by the number of jobs.
    memory_per_job: u64,
    /// The size of the environment's blob, which is charged until the last job ends.
    storage: u64,
}

impl QuotaCharge {
    pub fn new(spec: &JobSpec, dependency: Option<&Dependency>, jobs: u64, storage: u64) -> Self {
        let conditions = dependency.map_or(0, |dependency| dependency.conditions.len()) as u64;
        let is_per_member = dependency.is_some_and(Dependency::is_per_member);
        let copies = if is_per_member { jobs } else { 1 };
        let bytes = spec.footprint() + copies * conditions * CONDITION_BYTES;
        let memory = bytes.saturating_sub(copies * UNCHARGED_BYTES);
        Self {
            memory,
            memory_per_job: memory / jobs.max(1),
            storage,
        }
    }
}

/// The bytes that users' jobs take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct QuotaUsage {
    memory: UserTotals,
    storage: UserTotals,
    /// How many unended submissions and cron entries of a user share each environment. The user is charged
    /// only once for it.
    environments: OrdMap<(u32, EnvironmentId), u32>,
    /// The user and the charge of each update, by update id.
    #[serde(rename = "amendments")]
    updates: OrdMap<u64, (u32, QuotaCharge)>,
    /// The memory of the ended jobs in the table.
    ended: u64,
    /// The footprints of the jobs' logs of steps, which are charged until the jobs leave the table.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    steps: UserTotals,
}

impl QuotaUsage {
    pub fn check_memory(&self, user: &User, more: u64) -> Result<(), String> {
        let memory = &self.memory;
        MEMORY_QUOTA.check(user, memory.for_user(user.uid), memory.total, more)
    }

    pub fn check_storage(&self, submitter: &SubmitterInfo) -> Result<(), String> {
        let (user, storage) = (&submitter.user, &self.storage);
        let key = (user.uid, submitter.environment);
        if self.environments.contains_key(&key) {
            return Ok(());
        }
        let (own, more) = (storage.for_user(user.uid), submitter.environment_bytes);
        Quota::for_storage(submitter.disk_bytes).check(user, own, storage.total, more)
    }

    /// How many more bytes the user's logs of steps may take.
    pub fn room_for_steps(&self, uid: u32) -> u64 {
        STEPS_QUOTA.room(self.steps.for_user(uid), self.steps.total)
    }

    pub fn add_steps(&mut self, uid: u32, bytes: u64) {
        self.steps.add(uid, bytes);
    }

    pub fn remove_steps(&mut self, uid: u32, bytes: u64) {
        self.steps.subtract(uid, bytes);
    }

    /// Whether the ended jobs take so much memory that they should be retired early.
    pub fn has_too_many_ended(&self) -> bool {
        self.ended > MAX_ENDED_BYTES
    }

    /// The bytes of all users: `(in memory, in blobs)`.
    pub fn totals(&self) -> (u64, u64) {
        (self.memory.total, self.storage.total)
    }

    /// Counts the memory of a job that has ended, given its submission's charge.
    pub fn end_job(&mut self, charge: QuotaCharge, job: &Job) {
        self.ended += self.job_memory(charge, job);
    }

    /// Undoes [`Self::end_job`] and refunds the job's steps, when the job leaves the table.
    pub fn retire_job(&mut self, uid: u32, charge: QuotaCharge, job: &Job) {
        self.ended -= self.job_memory(charge, job);
        self.remove_steps(uid, job.step_bytes());
    }

    fn job_memory(&self, charge: QuotaCharge, job: &Job) -> u64 {
        let update = self.updates.get(&job.update_id);
        job.step_bytes()
            + charge.memory_per_job
            + update.map_or(0, |(_, charge)| charge.memory_per_job)
    }

    /// A new usage with a copy of the charges of these updates, and nothing else. Those charges are stored
    /// only here, so a check cannot recompute them from the jobs.
    pub fn of_updates(&self, update_ids: impl Iterator<Item = u64>) -> Self {
        let mut usage = Self::default();
        for update_id in update_ids {
            if let Some(&(uid, charge)) = self.updates.get(&update_id) {
                usage.add_update(update_id, uid, charge);
            }
        }
        usage
    }

    /// Compares the usage with one that was built afresh from the jobs. Cron entries are charged for
    /// environments too, so for environments the jobs give only a lower bound.
    pub fn check(&self, expected: &Self) -> Result<(), String> {
        check_same("the charged memory", [&self.memory], [&expected.memory])?;
        check_same("the charged steps", [&self.steps], [&expected.steps])?;
        check_same("the charged updates", &self.updates, &expected.updates)?;
        check_same("the memory of ended jobs", [self.ended], [expected.ended])?;
        let sum = self.storage.by_user.values().sum();
        check_same("the total of charged storage", [self.storage.total], [sum])?;
        let mut environments = expected.environments.iter();
        match environments.find(|&(key, sharers)| self.environments.get(key) < Some(sharers)) {
            Some(((uid, _), _)) => Err(format!("user {uid} is not charged for an environment")),
            None => Ok(()),
        }
    }

    pub fn add_submission(&mut self, uid: u32, environment: EnvironmentId, charge: QuotaCharge) {
        self.memory.add(uid, charge.memory);
        self.add_environment(uid, environment, charge.storage);
    }

    /// Refunds a submission's storage, when its last job has ended.
    pub fn end_submission(&mut self, uid: u32, environment: EnvironmentId, charge: QuotaCharge) {
        self.remove_environment(uid, environment, charge.storage);
    }

    pub fn add_environment(&mut self, uid: u32, environment: EnvironmentId, bytes: u64) {
        if bytes > 0 {
            let sharers = self.environments.entry((uid, environment)).or_default();
            *sharers += 1;
            if *sharers == 1 {
                self.storage.add(uid, bytes);
            }
        }
    }

    pub fn remove_environment(&mut self, uid: u32, environment: EnvironmentId, bytes: u64) {
        match self.environments.get_mut(&(uid, environment)) {
            _ if bytes == 0 => {}
            Some(sharers @ 2..) => *sharers -= 1,
            _ => {
                self.environments.remove(&(uid, environment));
                self.storage.subtract(uid, bytes);
            }
        }
    }

    /// Refunds a submission's memory, when its last job has left the table.
    pub fn remove_submission(&mut self, uid: u32, charge: QuotaCharge) {
        self.memory.subtract(uid, charge.memory);
    }

    pub fn add_update(&mut self, update_id: u64, uid: u32, charge: QuotaCharge) {
        if charge.memory > 0 {
            self.memory.add(uid, charge.memory);
            self.updates.insert(update_id, (uid, charge));
        }
    }

    pub fn remove_update(&mut self, update_id: u64) {
        if let Some((uid, charge)) = self.updates.remove(&update_id) {
            self.memory.subtract(uid, charge.memory);
        }
    }
}

/// Whether this is an exec that only the administrator may run, which is any exec but a relay.
pub(crate) fn is_administrators_exec(spec: &JobSpec) -> bool {
    spec.kind == JobKind::Exec && !matches!(spec.process.role, Role::Relay(_))
}

pub(crate) fn check_spec_size(spec: &JobSpec) -> Result<(), String> {
    if spec.process.directory.len() > MAX_DIRECTORY_BYTES {
        return Err(format!(
            "a working directory has at most {MAX_DIRECTORY_BYTES} bytes"
        ));
    }
    match spec.footprint() {
        ..=MAX_SPEC_BYTES => Ok(()),
        bytes => Err(format!(
            "a job's options take at most {MAX_SPEC_BYTES} bytes, and these take {bytes}; shorten its node lists, paths or bindings"
        )),
    }
}

/// Checks that the queue has room for `size` more jobs, when the queue has `all` jobs and the user has `own`.
pub(crate) fn check_job_count(
    version: ClusterVersion,
    rules: &Rules,
    user: &User,
    spec: &JobSpec,
    own: u64,
    all: u64,
    size: u64,
) -> Result<(), String> {
    let has_reserve = version >= ClusterVersion::V2;
    let quota = Quota {
        per_user: rules.max_user_jobs.into(),
        shared: MAX_ACTIVE_JOBS as u64,
        small_user: 1000,
        hard: MAX_ACTIVE_JOBS as u64 + if has_reserve { 50_000 } else { 0 },
        scale: 1,
        unit: "jobs",
    };
    let room = match spec.kind {
        // A parent limits how many jobs it delegates, and takes a refusal as final. So remote jobs get a
        // generous limit.
        _ if spec.remote_origin.is_some() => 2 * quota.shared,
        _ if is_administrators_exec(spec) && version >= ClusterVersion::V2 => u64::MAX,
        JobKind::Exec => quota.hard,
        _ => return quota.check(user, own, all, size),
    };
    match all + size > room {
        true => Err(quota.refusal("the queue", room, all, size)),
        false => Ok(()),
    }
}
