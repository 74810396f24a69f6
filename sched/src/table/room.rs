//! How much of the queue each user has, in jobs and in bytes, and whether there is room for more.
//!
//! Each limit has three levels. A user has at most the first. Once all users together have the second,
//! only those with less than a small share get more, so that nobody can lock the others out. The third
//! bounds even that.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{EnvironmentId, JobTable, MAX_ACTIVE_JOBS, Origin};
use crate::{ClusterVersion, Condition, Dependency, JobId, JobKind, JobSpec, Role, Rules, User};

const MIB: u64 = 1 << 20;
/// The largest [footprint](JobSpec::footprint) of one spec, so that its orders fit in a frame.
const MAX_SPEC_BYTES: u64 = 256 << 10;
/// No system call takes a longer path.
const MAX_DIRECTORY_BYTES: usize = 4096;
/// This much memory goes with each job or array, and is bounded by their number alone.
const FREE_BYTES: u64 = 1 << 10;
/// The memory of one open condition of a dependency.
const CONDITION_BYTES: u64 = 256;
/// Ended jobs leave the table early once they take this much, as it still counts against their users.
const MAX_ENDED_BYTES: u64 = 8 * MIB;

/// See the module.
struct Limit {
    per_user: u64,
    shared: u64,
    small_share: u64,
    hard: u64,
    /// How much one of the `unit`s in a refusal is.
    scale: u64,
    unit: &'static str,
}

const MEMORY: Limit = Limit {
    per_user: 32 * MIB,
    shared: 64 * MIB,
    small_share: MIB,
    hard: 96 * MIB,
    scale: 1024,
    unit: "KiB of job options and dependencies",
};

const STORAGE: Limit = Limit {
    per_user: 256 * MIB,
    shared: 1024 * MIB,
    small_share: 16 * MIB,
    hard: 2048 * MIB,
    scale: 1024,
    unit: "KiB of environments, scripts and long commands",
};
/// On a smaller disk, [`STORAGE`] shrinks in proportion, so that one user takes at most an eighth.
const AMPLE_DISK_BYTES: u64 = 8 * STORAGE.per_user;

impl Limit {
    /// No level is too low for one job of the largest size.
    fn of_storage(disk_bytes: Option<u64>) -> Self {
        let disk_bytes = disk_bytes.map_or(AMPLE_DISK_BYTES, |bytes| bytes.min(AMPLE_DISK_BYTES));
        let scaled = |level: u64| (level * disk_bytes / AMPLE_DISK_BYTES).max(MIB);
        Self {
            per_user: scaled(STORAGE.per_user),
            shared: scaled(STORAGE.shared),
            small_share: scaled(STORAGE.small_share),
            hard: scaled(STORAGE.hard),
            ..STORAGE
        }
    }

    fn of_jobs(rules: &Rules, version: ClusterVersion) -> Self {
        let shared = MAX_ACTIVE_JOBS as u64;
        Self {
            per_user: rules.max_user_jobs.into(),
            shared,
            small_share: 1000,
            hard: shared
                + if version < ClusterVersion::V2 {
                    0
                } else {
                    50_000
                },
            scale: 1,
            unit: "jobs",
        }
    }

    /// Refuses `more` for a user who has `own`, where all users have `all`.
    fn check(&self, user: &User, own: u64, all: u64, more: u64) -> Result<(), String> {
        let room = match own + more <= self.small_share {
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

    fn refusal(&self, holder: &str, most: u64, has: u64, more: u64) -> String {
        let [most, has, more] = [most, has, more].map(|amount| amount.div_ceil(self.scale));
        let unit = if most == 1 { "job" } else { self.unit };
        format!(
            "{holder} may have at most {most} {unit} and has {has}, so there is no room for {more} more; submit again when some have ended"
        )
    }
}

/// A sum for each user, and for all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tally {
    by_user: OrdMap<u32, u64>,
    total: u64,
}

impl Tally {
    fn of(&self, uid: u32) -> u64 {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    fn add(&mut self, uid: u32, bytes: u64) {
        if bytes > 0 {
            *self.by_user.entry(uid).or_default() += bytes;
            self.total += bytes;
        }
    }

    fn subtract(&mut self, uid: u32, bytes: u64) {
        match self.of(uid) - bytes {
            0 => self.by_user.remove(&uid),
            left => self.by_user.insert(uid, left),
        };
        self.total -= bytes;
    }
}

/// What one submission or amendment counts for. It is stored, so that the same is taken off again.
/// Those from before cluster version 2 count for nothing.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Charge {
    /// Until its last job leaves the table.
    memory: u64,
    /// The part of that for each of its jobs.
    memory_per_job: u64,
    /// The size of its environment's blob, until its last job ends.
    storage: u64,
}

impl Charge {
    pub fn new(spec: &JobSpec, dependency: Option<&Dependency>, jobs: u64, storage: u64) -> Self {
        let conditions = dependency.map_or(&[][..], |dependency| &dependency.conditions);
        let is_corresponding = |condition| matches!(condition, &Condition::Corresponding(_));
        // Under `aftercorr` each member has conditions of its own.
        let waits = if conditions.iter().any(is_corresponding) {
            jobs
        } else {
            1
        };
        let bytes = spec.footprint() + waits * conditions.len() as u64 * CONDITION_BYTES;
        let memory = bytes.saturating_sub(waits * FREE_BYTES);
        Self {
            memory,
            memory_per_job: memory / jobs.max(1),
            storage,
        }
    }

    pub fn memory(self) -> u64 {
        self.memory
    }
}

/// The bytes that users' jobs take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Charges {
    memory: Tally,
    storage: Tally,
    /// How many unended submissions and cron entries of a user share each environment, which counts once.
    environments: OrdMap<(u32, EnvironmentId), u32>,
    amendments: OrdMap<u64, (u32, Charge)>,
    /// The memory of the ended jobs in the table.
    ended: u64,
}

impl Charges {
    pub fn add_submission(&mut self, uid: u32, environment: EnvironmentId, charge: Charge) {
        self.memory.add(uid, charge.memory);
        self.add_environment(uid, environment, charge.storage);
    }

    /// The last job of a submission has ended.
    pub fn end_submission(&mut self, uid: u32, environment: EnvironmentId, charge: Charge) {
        self.remove_environment(uid, environment, charge.storage);
    }

    fn add_environment(&mut self, uid: u32, environment: EnvironmentId, bytes: u64) {
        if bytes > 0 {
            let sharers = self.environments.entry((uid, environment)).or_default();
            *sharers += 1;
            if *sharers == 1 {
                self.storage.add(uid, bytes);
            }
        }
    }

    fn remove_environment(&mut self, uid: u32, environment: EnvironmentId, bytes: u64) {
        match self.environments.get_mut(&(uid, environment)) {
            _ if bytes == 0 => {}
            Some(sharers @ 2..) => *sharers -= 1,
            _ => {
                self.environments.remove(&(uid, environment));
                self.storage.subtract(uid, bytes);
            }
        }
    }

    /// The last job of a submission has left the table.
    pub fn remove_submission(&mut self, uid: u32, charge: Charge) {
        self.memory.subtract(uid, charge.memory);
    }

    pub fn add_amendment(&mut self, number: u64, uid: u32, charge: Charge) {
        if charge.memory > 0 {
            self.memory.add(uid, charge.memory);
            self.amendments.insert(number, (uid, charge));
        }
    }

    pub fn remove_amendment(&mut self, number: u64) {
        if let Some((uid, charge)) = self.amendments.remove(&number) {
            self.memory.subtract(uid, charge.memory);
        }
    }
}

impl JobTable {
    /// Whether its ended jobs take so much memory that they should leave it.
    pub fn has_heavy_ended_jobs(&self) -> bool {
        self.charges.ended > MAX_ENDED_BYTES
    }

    /// The bytes that all users' jobs count for: in memory, and in blobs.
    pub fn charged_bytes(&self) -> (u64, u64) {
        (self.charges.memory.total, self.charges.storage.total)
    }

    pub(super) fn count_ended(&mut self, id: JobId) {
        self.charges.ended += self.memory_of(id);
    }

    pub(super) fn count_retired(&mut self, id: JobId) {
        self.charges.ended -= self.memory_of(id);
    }

    fn memory_of(&self, id: JobId) -> u64 {
        self.get(id).map_or(0, |(job, of)| {
            let amended = self.charges.amendments.get(&job.amendment);
            of.batch.charge.memory_per_job + amended.map_or(0, |(_, charge)| charge.memory_per_job)
        })
    }

    /// Refuses a submission of `size` jobs for which there is no room, and else says what it counts for.
    pub(super) fn check_room(
        &self,
        rules: &Rules,
        origin: &Origin,
        spec: &JobSpec,
        dependency: Option<&Dependency>,
        size: u64,
    ) -> Result<Charge, String> {
        let user = &origin.user;
        self.check_job_count(rules, user, spec, size)?;
        if self.version < ClusterVersion::V2 {
            return Ok(Charge::default());
        }
        check_size(spec)?;
        let charge = Charge::new(spec, dependency, size, origin.environment_bytes);
        if spec.guest.is_none() && !is_administrators_exec(spec) {
            self.check_memory(user, charge.memory)?;
            self.check_storage(origin)?;
        }
        Ok(charge)
    }

    /// Counts an environment that is stored without a job, unless there is no room for it.
    pub fn charge_environment(&mut self, origin: &Origin) -> Result<(), String> {
        self.check_storage(origin)?;
        (self.charges).add_environment(
            origin.user.uid,
            origin.environment,
            origin.environment_bytes,
        );
        Ok(())
    }

    /// Undoes [`Self::charge_environment`].
    pub fn refund_environment(&mut self, uid: u32, environment: EnvironmentId, bytes: u64) {
        self.charges.remove_environment(uid, environment, bytes);
    }

    fn check_storage(&self, origin: &Origin) -> Result<(), String> {
        let (user, storage) = (&origin.user, &self.charges.storage);
        if (self.charges.environments).contains_key(&(user.uid, origin.environment)) {
            return Ok(());
        }
        let limit = Limit::of_storage(origin.disk_bytes);
        limit.check(
            user,
            storage.of(user.uid),
            storage.total,
            origin.environment_bytes,
        )
    }

    pub(super) fn check_memory(&self, user: &User, more: u64) -> Result<(), String> {
        let memory = &self.charges.memory;
        MEMORY.check(user, memory.of(user.uid), memory.total, more)
    }

    fn check_job_count(
        &self,
        rules: &Rules,
        user: &User,
        spec: &JobSpec,
        size: u64,
    ) -> Result<(), String> {
        let all = (self.pending.len() + self.active.len()) as u64;
        let limit = Limit::of_jobs(rules, self.version);
        let room = match spec.kind {
            // A parent bounds what it lends, and takes a refusal as final. So guests have room to spare.
            _ if spec.guest.is_some() => 2 * limit.shared,
            _ if is_administrators_exec(spec) && self.version >= ClusterVersion::V2 => u64::MAX,
            JobKind::Exec => limit.hard,
            _ => return limit.check(user, self.loads.jobs_of(user.uid).into(), all, size),
        };
        match all + size > room {
            true => Err(limit.refusal("the queue", room, all, size)),
            false => Ok(()),
        }
    }
}

/// A relay is the only exec that other users may run.
fn is_administrators_exec(spec: &JobSpec) -> bool {
    spec.kind == JobKind::Exec && !matches!(spec.process.role, Role::Relay(_))
}

pub(super) fn check_size(spec: &JobSpec) -> Result<(), String> {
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
