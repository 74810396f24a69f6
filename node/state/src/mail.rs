//! The mail that waits to be sent. A mail is stored as facts, which only the owner of the service `mail` turns
//! into text.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_base::cbor;
use banyan_protocol::site_programs::SiteTask;
use banyan_sched::{Exit, FailureCause, JobId, JobReason, JobState, MailType, Stamp, Usage, User};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;

/// The most bytes of mail that wait for one user, and for all users. Beyond the second limit, the user with the
/// most loses mail.
const MAX_USER_BYTES: usize = 4 << 20;
const MAX_BYTES: usize = 32 << 20;
const MAIL_OVERHEAD_BYTES: usize = 400;
/// After n failures in a row, a user's mail pauses for min(2^(n - 1) s, `MAX_PAUSE`).
const MAX_PAUSE: Duration = Duration::from_secs(300);
/// A failure drops the user's mail that has waited for this long.
const MAX_AGE: Duration = Duration::from_secs(86_400);
/// The shortest time between two events of the same kind in the event log.
const EVENT_INTERVAL: Duration = Duration::from_secs(600);

/// One mail about a job, or about an array as a whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mail {
    /// Why the mail is sent.
    pub occasion: MailType,
    /// When that happened.
    pub stamp: Stamp,
    /// The job's user, without supplementary groups.
    pub user: User,
    /// As in [`MailRequest`](banyan_sched::MailRequest).
    pub recipients: String,
    /// The job, or the member of an array that has caused the mail.
    pub job: JobId,
    /// The job's array, and its index there.
    pub array: Option<(JobId, u32)>,
    /// Whether the mail stands for all members of the array.
    pub is_summary: bool,
    /// Set if the mail is about the end of a whole array.
    pub members: Option<MemberCounts>,
    /// The job's name.
    pub name: String,
    /// The job's state.
    pub state: JobState,
    /// Why the job has failed.
    pub cause: Option<FailureCause>,
    /// What has ended the job or its attempt.
    pub reason: Option<JobReason>,
    /// The worst exit of any task.
    pub exit: Option<Exit>,
    /// The partition of the last attempt, or empty.
    pub partition: String,
    /// The nodes of the last attempt, unless their hostlist is long.
    pub nodelist: String,
    /// The time from the submission to the start of the last attempt.
    pub queued: Duration,
    /// `None` if the job has never started.
    pub used: Option<RequestUse>,
}

/// How the members of an array have ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MemberCounts {
    /// The size of the array.
    pub all: u32,
    /// How many have not completed.
    pub failed: u32,
    /// The index of the first of those to end.
    pub first_failed: Option<u32>,
    /// The lowest status with which a member has exited.
    #[serde(default)]
    pub lowest_status: u8,
}

/// What an attempt was given, and what it has used. For an array, the core time and the CPU time are sums, and
/// the others are the largest of any member.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestUse {
    /// The time that it has run, without suspensions.
    pub elapsed: Duration,
    /// Its time limit.
    pub time_limit: Option<Duration>,
    /// Cores × `elapsed`. Zero if a child instance has run it.
    pub core_time: Duration,
    /// Its mean MiB of memory on a node. Zero if a child instance has run it.
    pub node_memory: u64,
    /// What its tasks have used.
    pub usage: Usage,
}

impl RequestUse {
    pub(crate) fn merged(mut self, other: Self) -> Self {
        self.elapsed = self.elapsed.max(other.elapsed);
        self.time_limit = self.time_limit.max(other.time_limit);
        self.core_time = self.core_time.saturating_add(other.core_time);
        self.node_memory = self.node_memory.max(other.node_memory);
        self.usage.add(other.usage);
        self
    }
}

impl Mail {
    /// This decides which mail is dropped, so it must not depend on how a release words a reason.
    fn bytes(&self) -> usize {
        let texts = [
            &self.user.name,
            &self.recipients,
            &self.name,
            &self.partition,
            &self.nodelist,
        ];
        let reason = self.reason.as_ref().map_or(0, cbor::encoded_size);
        MAIL_OVERHEAD_BYTES + reason + texts.map(String::len).iter().sum::<usize>()
    }
}

/// One user's mail, which is sent one at a time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct UserMail {
    /// Never empty.
    mails: Vector<Mail>,
    bytes: usize,
    /// The index of the log entry that has put the first mail in its place.
    turn: u64,
    /// How many tries in a row have failed.
    failures: u32,
    /// The uptime until which the mail pauses after the last failure.
    paused_until: Duration,
}

/// What is remembered of an array that mails as one, until its last member has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ArrayMail {
    pub sent: BTreeSet<MailType>,
    pub first_failed: Option<u32>,
    #[serde(default)]
    pub cancelled: u32,
    #[serde(default)]
    pub lowest_status: Option<u8>,
    pub worst_exit: Option<Exit>,
    pub used: Option<RequestUse>,
}

/// How far a running job has come with its mail about the time limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LimitWarning {
    pub attempt: u32,
    /// The highest percentage of the limit that has been reported for this attempt.
    pub reported: u8,
    /// The uptime at which the next percentage is reached.
    pub due: Option<Duration>,
}

/// What has gone wrong with mail, for the event log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MailTrouble {
    /// The program has failed.
    Failing,
    /// Mail is dropped, as too much waits.
    Overflow,
    /// Mail is dropped, as it has waited for too long.
    Expired,
}

impl MailTrouble {
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::Failing => "cannot be sent for now; `banyan doctor` says why",
            Self::Overflow => "is dropped, as too much of it waits",
            Self::Expired => "is dropped, as it could not be sent for a day",
        }
    }
}

/// The mail that waits, and what is needed to tell when more is due.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MailQueue {
    /// By uid.
    users: OrdMap<u32, UserMail>,
    bytes: usize,
    /// The latest failure of the program, with the uid whose mail it concerns, until that user's mail goes out.
    failure: Option<(u32, String)>,
    /// The uptime at which each trouble was last put in the event log.
    logged: OrdMap<MailTrouble, Duration>,
    pub(crate) arrays: OrdMap<JobId, ArrayMail>,
    warnings: OrdMap<JobId, LimitWarning>,
    warning_times: OrdSet<(Duration, JobId)>,
}

impl MailQueue {
    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.users.is_empty()
            && self.logged.is_empty()
            && self.arrays.is_empty()
            && self.warnings.is_empty()
    }

    /// How many mails wait.
    pub fn waiting(&self) -> usize {
        self.users.values().map(|user| user.mails.len()).sum()
    }

    /// The uptime since which the oldest of the users' first mails has waited.
    pub fn waiting_since(&self) -> Option<Duration> {
        let firsts = self.users.values().filter_map(|user| user.mails.front());
        firsts.map(|mail| mail.stamp.uptime).min()
    }

    /// The latest failure of the program, if the mail that it concerns still waits.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, failure)| &**failure)
    }

    /// A task for each user whose mail does not pause at the uptime `now`.
    pub fn tasks(&self, now: Duration) -> impl Iterator<Item = SiteTask> {
        let ready = self
            .users
            .iter()
            .filter(move |(_, user)| user.paused_until <= now);
        ready.map(|(&uid, user)| SiteTask::Mail {
            turn: user.turn,
            uid,
        })
    }

    /// The user's first mail, if it is still in this turn.
    pub fn first(&self, uid: u32, turn: u64) -> Option<&Mail> {
        self.users
            .get(&uid)
            .filter(|user| user.turn == turn)?
            .mails
            .front()
    }

    /// Queues a mail during the entry at `index`. Returns the user who has lost mail for lack of room, if any.
    pub(crate) fn push(&mut self, index: u64, mail: Mail) -> Option<User> {
        let (uid, bytes) = (mail.user.uid, mail.bytes());
        if self.users.get(&uid).map_or(0, |user| user.bytes) + bytes > MAX_USER_BYTES {
            return Some(mail.user);
        }
        let new = || UserMail {
            turn: index,
            ..UserMail::default()
        };
        let user = self.users.entry(uid).or_insert_with(new);
        user.mails.push_back(mail);
        (user.bytes, self.bytes) = (user.bytes + bytes, self.bytes + bytes);
        let mut loser = None;
        while self.bytes > MAX_BYTES
            && let Some((&largest, _)) = self.users.iter().max_by_key(|(_, user)| user.bytes)
        {
            loser = self.remove(largest, Vector::pop_back).map(|mail| mail.user);
        }
        loser
    }

    fn remove(
        &mut self,
        uid: u32,
        pop: impl FnOnce(&mut Vector<Mail>) -> Option<Mail>,
    ) -> Option<Mail> {
        let user = self.users.get_mut(&uid)?;
        let mail = pop(&mut user.mails)?;
        (user.bytes, self.bytes) = (user.bytes - mail.bytes(), self.bytes - mail.bytes());
        if user.mails.is_empty() {
            self.users.remove(&uid);
            self.failure.take_if(|(failed, _)| *failed == uid);
        }
        Some(mail)
    }

    /// Removes the user's first mail, which has been sent.
    pub(crate) fn confirm(&mut self, index: u64, uid: u32) {
        self.remove(uid, Vector::pop_front);
        self.failure.take_if(|(failed, _)| *failed == uid);
        if let Some(user) = self.users.get_mut(&uid) {
            (user.turn, user.failures) = (index, 0);
        }
    }

    /// Pauses the user's mail. The mail that has failed goes to the back, so that a bad address blocks no other.
    pub(crate) fn postpone(
        &mut self,
        index: u64,
        now: Duration,
        uid: u32,
        failure: String,
    ) -> MailTrouble {
        let is_expired = |mail: &Mail| now.saturating_sub(mail.stamp.uptime) >= MAX_AGE;
        let pop_expired = |mails: &mut Vector<Mail>| {
            mails
                .front()
                .is_some_and(is_expired)
                .then(|| mails.pop_front())?
        };
        let mut trouble = MailTrouble::Failing;
        while self.remove(uid, pop_expired).is_some() {
            trouble = MailTrouble::Expired;
        }
        if let Some(user) = self.users.get_mut(&uid) {
            if let Some(first) = user.mails.pop_front() {
                user.mails.push_back(first);
            }
            let pause = Duration::from_secs(2_u64.saturating_pow(user.failures)).min(MAX_PAUSE);
            (user.turn, user.paused_until) = (index, now + pause);
            user.failures = user.failures.saturating_add(1);
            self.failure = Some((uid, failure));
        }
        trouble
    }

    /// Ends all pauses, as new settings may have mended the program.
    pub(crate) fn retry_now(&mut self) {
        for uid in Vec::from_iter(self.users.keys().copied()) {
            self.users[&uid].paused_until = Duration::ZERO;
        }
    }

    /// Whether to put this trouble in the event log now. A user must not be able to flood that.
    pub(crate) fn should_log(&mut self, trouble: MailTrouble, now: Duration) -> bool {
        let is_due = self
            .logged
            .get(&trouble)
            .is_none_or(|&last| now >= last + EVENT_INTERVAL);
        if is_due {
            self.logged.insert(trouble, now);
        }
        is_due
    }

    pub(crate) fn warning(&self, job: JobId) -> Option<LimitWarning> {
        self.warnings.get(&job).copied()
    }

    pub(crate) fn set_warning(&mut self, job: JobId, new: Option<LimitWarning>) {
        let old = self.warning(job);
        if old == new {
            return;
        }
        if let Some(due) = old.and_then(|old| old.due) {
            self.warning_times.remove(&(due, job));
        }
        self.warning_times
            .extend(new.and_then(|new| Some((new.due?, job))));
        match new {
            Some(new) => self.warnings.insert(job, new),
            None => self.warnings.remove(&job),
        };
    }

    /// The jobs that have reached their next percentage of the time limit by the uptime `now`.
    pub(crate) fn due_warnings(&self, now: Duration) -> impl Iterator<Item = JobId> {
        let due = self
            .warning_times
            .iter()
            .take_while(move |&&(due, _)| due <= now);
        due.map(|&(_, job)| job)
    }

    /// The jobs and arrays about which something is remembered.
    pub(crate) fn watched(&self) -> (impl Iterator<Item = JobId>, impl Iterator<Item = JobId>) {
        (self.warnings.keys().copied(), self.arrays.keys().copied())
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let is_sound = |user: &UserMail| {
            !user.mails.is_empty() && user.bytes == user.mails.iter().map(Mail::bytes).sum()
        };
        let bytes: usize = self.users.values().map(|user| user.bytes).sum();
        ensure(
            self.users.values().all(is_sound) && bytes == self.bytes,
            "the size of the mail queue is wrong",
        )?;
        let times = self
            .warnings
            .iter()
            .filter_map(|(&job, warning)| Some((warning.due?, job)));
        ensure(
            times.collect::<OrdSet<(Duration, JobId)>>() == self.warning_times,
            "the times of mail about time limits are wrong",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mail(uid: u32, job: u64) -> Mail {
        Mail {
            occasion: MailType::End,
            stamp: Stamp::default(),
            user: User {
                uid,
                name: uid.to_string(),
                gid: 0,
                groups: Default::default(),
            },
            recipients: String::new(),
            job: JobId(job),
            array: None,
            is_summary: false,
            members: None,
            name: "x".repeat(10_000),
            state: JobState::Completed,
            cause: None,
            reason: None,
            exit: None,
            partition: String::new(),
            nodelist: String::new(),
            queued: Duration::ZERO,
            used: None,
        }
    }

    #[test]
    fn floods_cost_only_the_mail_of_those_who_flood() {
        let (mut queue, mut losers) = (MailQueue::default(), BTreeSet::new());
        for uid in 1..=10 {
            losers.extend((0..500).filter_map(|job| Some(queue.push(1, mail(uid, job))?.uid)));
            queue.push(1, mail(99, uid.into()));
            assert!(queue.users[&uid].bytes <= MAX_USER_BYTES && queue.bytes <= MAX_BYTES);
        }
        assert_eq!(
            (queue.users[&99].mails.len(), losers),
            (10, BTreeSet::from_iter(1..=10))
        );
        assert_eq!(queue.check_invariants(), Ok(()));
    }

    #[test]
    fn a_failure_pauses_one_user_and_drops_mail_only_after_a_day() {
        let mut queue = MailQueue::default();
        for (uid, job) in [(1, 1), (1, 2), (2, 3)] {
            queue.push(1, mail(uid, job));
        }
        assert_eq!(
            queue.postpone(2, Duration::ZERO, 1, "broken".into()),
            MailTrouble::Failing
        );
        assert_eq!(
            Vec::from_iter(queue.tasks(Duration::ZERO)),
            [SiteTask::Mail { turn: 1, uid: 2 }]
        );
        assert_eq!(queue.first(1, 2).map(|mail| mail.job), Some(JobId(2)));
        assert_eq!(
            (
                queue.tasks(MAX_PAUSE).count(),
                queue.waiting(),
                queue.failure()
            ),
            (2, 3, Some("broken"))
        );
        assert_eq!(
            queue.postpone(3, MAX_AGE, 1, "broken".into()),
            MailTrouble::Expired
        );
        assert_eq!(
            (queue.waiting(), queue.failure(), queue.check_invariants()),
            (1, None, Ok(()))
        );
    }
}
