//! Works out which attempt each process belongs to, so that signals, cleanup and usage reach the right one.
//!
//! The keeper is a subreaper, so every process of an attempt descends from one of the keeper's children: a
//! task, or an orphan that the keeper has inherited. Each attempt marks its processes with a *tracking id*
//! (see `TRACKING_VARIABLE`) and an *rlimit tag* (see `MIN_RLIMIT_TAG`). The first of the following clues
//! that gives an answer decides which attempt an orphan belongs to:
//!
//! 1. The tracking id in the name of its cgroup.
//! 2. The tracking id in its environment.
//! 3. Its rlimit tag.
//! 4. Its session.
//! 5. Its start time.
//!
//! If only its start time is known, an orphan could belong to any attempt that began before it. It is killed
//! only with the last of those attempts.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use banyan_sched::{AttemptId, JobId, KeeperId};
use nix::unistd::{Pid, getpgid, getpgrp, getsid};

use super::{procfs, syscalls, temp_dirs};

/// The variable that holds an attempt's tracking id: `KEEPER.JOB.ATTEMPT`.
pub const TRACKING_VARIABLE: &str = "BANYAN_LINEAGE";
/// An rlimit tag is a soft limit on file locks of at least this value, drawn at random for each attempt.
/// Linux has not enforced that limit since 2.4. The tag survives when a process daemonizes and replaces its
/// environment.
pub const MIN_RLIMIT_TAG: u64 = 1 << 62;
pub const SIGKILL: u8 = libc::SIGKILL as u8;
/// How many times at most `/proc` is searched for a dead keeper's processes. One search is not enough, as
/// they may still be forking.
const MAX_SEARCHES: usize = 8;

pub struct ProcessTracker {
    keeper: KeeperId,
    /// The children that the keeper has started and not yet reaped.
    children: BTreeMap<Pid, ChildKind>,
    attempts: BTreeMap<AttemptId, TrackedAttempt>,
}

/// What a process that the keeper has started is for.
#[derive(Clone, Copy, PartialEq)]
pub enum ChildKind {
    /// The task with this rank.
    Task(AttemptId, u32),
    /// A killed task that counts as ended. It does not count as an orphan.
    GivenUp,
    /// A cleanup kills a PMIx host like an orphan, but the job's signals do not reach it.
    PmixHost(AttemptId),
    /// Neither a hook nor any process in its session counts as an orphan.
    Hook,
}

/// An attempt that may have processes.
struct TrackedAttempt {
    rlimit_tag: u64,
    /// When the attempt began, in clock ticks since boot.
    started_at: u64,
    /// The session id of each task, which is the task's pid.
    sessions: Vec<Pid>,
}

/// The attempt that an orphan belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Attempt(AttemptId),
    /// The orphan's attempt has ended.
    EndedAttempt,
    /// The orphan could belong to several attempts, or has just vanished.
    Unknown,
}

impl ProcessTracker {
    pub fn new(keeper: KeeperId) -> Self {
        Self {
            keeper,
            children: BTreeMap::new(),
            attempts: BTreeMap::new(),
        }
    }

    /// Starts tracking an attempt. Returns its tracking id, for [`TRACKING_VARIABLE`], and its rlimit tag.
    pub fn add_attempt(&mut self, attempt: AttemptId) -> (String, u64) {
        let rlimit_tag = MIN_RLIMIT_TAG | RandomState::new().hash_one(attempt) >> 2;
        let tracked_attempt = TrackedAttempt {
            rlimit_tag,
            started_at: syscalls::ticks_since_boot(),
            sessions: Vec::new(),
        };
        self.attempts.insert(attempt, tracked_attempt);
        (self.tracking_id(attempt), rlimit_tag)
    }

    /// What [`Self::add_attempt`] has returned.
    pub fn tags_of(&self, attempt: AttemptId) -> Option<(String, u64)> {
        Some((
            self.tracking_id(attempt),
            self.attempts.get(&attempt)?.rlimit_tag,
        ))
    }

    fn tracking_id(&self, attempt: AttemptId) -> String {
        format!("{}.{}.{}", self.keeper.0, attempt.job, attempt.number)
    }

    pub fn add_task(&mut self, attempt: AttemptId, rank: u32, task: Pid) {
        self.add_child(task, ChildKind::Task(attempt, rank));
        if let Some(tracked_attempt) = self.attempts.get_mut(&attempt) {
            tracked_attempt.sessions.push(task);
        }
    }

    /// Records what a child is for, in place of any earlier kind. A new task needs [`Self::add_task`].
    pub fn add_child(&mut self, child: Pid, kind: ChildKind) {
        self.children.insert(child, kind);
    }

    /// The attempt whose usage includes this child's. The child must not have been reaped yet.
    pub fn attempt_to_charge(&self, child: Pid) -> Option<AttemptId> {
        match self.children.get(&child) {
            Some(&ChildKind::Task(attempt, _)) => Some(attempt),
            Some(ChildKind::PmixHost(_)) => None,
            _ if self.belongs_to_hook(child) => None,
            _ => match self.owner(child) {
                Owner::Attempt(attempt) => Some(attempt),
                Owner::EndedAttempt | Owner::Unknown => None,
            },
        }
    }

    /// Notes that a child was reaped, and says what it was for. `None` for an orphan.
    pub fn handle_reaped(&mut self, child: Pid) -> Option<ChildKind> {
        self.children.remove(&child)
    }

    pub fn forget(&mut self, attempt: AttemptId) {
        self.attempts.remove(&attempt);
    }

    /// The keeper's children that are neither tasks nor part of a hook, by owner. Usually there are none.
    pub fn orphans(&self) -> BTreeMap<Owner, Vec<Pid>> {
        let mut orphans = BTreeMap::<_, Vec<_>>::new();
        for child in procfs::own_children() {
            let kind = self.children.get(&child);
            let is_task = matches!(kind, Some(ChildKind::Task(..) | ChildKind::GivenUp));
            if !is_task && !self.belongs_to_hook(child) {
                orphans.entry(self.owner(child)).or_default().push(child);
            }
        }
        orphans
    }

    /// The tasks and orphans of each attempt. All its other processes descend from them.
    pub fn roots(&self) -> BTreeMap<AttemptId, Vec<Pid>> {
        let mut roots = BTreeMap::<_, Vec<_>>::new();
        for child in procfs::own_children() {
            if let Some(attempt) = self.attempt_to_charge(child) {
                roots.entry(attempt).or_default().push(child);
            }
        }
        roots
    }

    fn belongs_to_hook(&self, child: Pid) -> bool {
        let is_hook = |pid| self.children.get(&pid) == Some(&ChildKind::Hook);
        is_hook(child) || getsid(Some(child)).is_ok_and(is_hook)
    }

    fn owner(&self, orphan: Pid) -> Owner {
        // A PMIx host is looked up by pid, as its environment shows the tracking id only after its `exec`
        // call.
        let if_own = |(keeper, attempt)| (keeper == self.keeper).then_some(attempt);
        let named = match self.children.get(&orphan) {
            Some(&ChildKind::PmixHost(attempt)) => Some(attempt),
            _ => tracking_id_from_cgroup(orphan).and_then(if_own),
        };
        if let Some(attempt) = named.or_else(|| tracking_id_from_env(orphan).and_then(if_own)) {
            return match self.attempts.contains_key(&attempt) {
                true => Owner::Attempt(attempt),
                false => Owner::EndedAttempt,
            };
        }
        let tag = procfs::lock_limit(orphan);
        let mut attempts = self.attempts.iter();
        if let Some((&attempt, _)) = attempts.find(|(_, tracked)| Some(tracked.rlimit_tag) == tag) {
            return Owner::Attempt(attempt);
        }
        let Some(stat) = procfs::stat(orphan) else {
            return Owner::Unknown;
        };
        let mut candidates = Vec::from_iter(&self.attempts);
        candidates.retain(|(_, attempt)| attempt.started_at <= stat.started);
        // Pids are reused, so if two attempts have had this session id, it now belongs to the later one.
        let by_session = candidates
            .iter()
            .filter(|(_, attempt)| attempt.sessions.contains(&stat.session))
            .max_by_key(|(_, attempt)| attempt.started_at);
        match (by_session, &candidates[..]) {
            (Some((attempt, _)), _) | (None, [(attempt, _)]) => Owner::Attempt(**attempt),
            (None, []) => Owner::EndedAttempt,
            (None, _) => Owner::Unknown,
        }
    }

    /// Signals each process of an attempt once.
    pub fn signal(&self, attempt: AttemptId, signal: u8) {
        let orphans = self.orphans().remove(&Owner::Attempt(attempt));
        let mut children = orphans.unwrap_or_default();
        children.retain(|child| !matches!(self.children.get(child), Some(ChildKind::PmixHost(_))));
        children.extend(self.tasks_of(attempt).map(|(task, _)| task));
        signal_trees(children, signal);
    }

    /// The attempt's tasks that have not been reaped or given up, each with its rank.
    pub fn tasks_of(&self, attempt: AttemptId) -> impl Iterator<Item = (Pid, u32)> {
        let children = self.children.iter();
        children.filter_map(move |(&pid, &kind)| match kind {
            ChildKind::Task(owner, rank) if owner == attempt => Some((pid, rank)),
            _ => None,
        })
    }
}

/// Signals the given children of the keeper, and all their descendants.
///
/// A process group lies within a session, and a session within an attempt. So it is safe to signal whole
/// groups, which also reaches a child that is forked meanwhile.
///
/// Parents get the signal before their children, but SIGCONT after them. Otherwise a shell would see that its command
/// has been stopped, and take the terminal from it.
pub fn signal_trees(mut unvisited: Vec<Pid>, signal: u8) {
    let (mut groups, mut known) = (Vec::new(), BTreeSet::new());
    while let Some(process) = unvisited.pop() {
        match getpgid(Some(process)) {
            // A task that has only just been started, and has not yet left the keeper's group.
            Ok(group) if group == getpgrp() => syscalls::kill(process, signal),
            Ok(group) => {
                groups.extend(known.insert(group).then_some(group));
                unvisited.extend(procfs::children(process));
            }
            Err(_) => {}
        }
    }
    if i32::from(signal) == libc::SIGCONT {
        groups.reverse();
    }
    for group in groups {
        syscalls::kill_group(group, signal);
    }
}

/// Kills the processes whose tracking id names this dead keeper. This reads all of `/proc`.
pub fn kill_processes_of(dead: KeeperId) {
    for _ in 0..MAX_SEARCHES {
        let is_survivor = |&pid: &Pid| tracking_id_from_env(pid).is_some_and(|id| id.0 == dead);
        let survivors = procfs::all_pids().filter(is_survivor);
        if survivors.map(|pid| syscalls::kill(pid, SIGKILL)).count() == 0 {
            break;
        }
    }
}

fn tracking_id_from_env(process: Pid) -> Option<(KeeperId, AttemptId)> {
    parse_tracking_id(&procfs::variable(process, TRACKING_VARIABLE)?)
}

fn tracking_id_from_cgroup(process: Pid) -> Option<(KeeperId, AttemptId)> {
    let path = procfs::cgroup(process)?;
    let mut names = path.rsplit('/');
    parse_tracking_id(names.find_map(|name| name.strip_prefix(temp_dirs::PREFIX))?)
}

fn parse_tracking_id(tracking_id: &str) -> Option<(KeeperId, AttemptId)> {
    let mut numbers = tracking_id.split('.').map(|text| text.parse::<u64>().ok());
    let (keeper, job) = (KeeperId(numbers.next()??), JobId(numbers.next()??));
    let number = numbers.next()??.try_into().ok()?;
    Some((keeper, AttemptId { job, number }))
}
