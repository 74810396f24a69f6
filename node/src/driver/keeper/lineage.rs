//! Which process belongs to which attempt.
//!
//! The keeper is a subreaper, so each process of an attempt is below one of its children: a task,
//! or an orphan. An orphan is known by its cgroup, a mark in its environment, its tag, its session
//! or its age, whichever tells first. One that has taken the trouble to shed all but the last is
//! killed only when no other attempt is left that is old enough to have started it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use banyan_sched::{AttemptId, JobId, KeeperId};
use nix::unistd::{Pid, getpgid, getpgrp, getsid};

use super::{directory, procfs, syscalls};

/// The variable that holds the mark: `KEEPER.JOB.ATTEMPT`.
pub const MARK: &str = "BANYAN_LINEAGE";
/// A tag is a soft limit on file locks of at least this. Linux has not enforced that limit since 2.4,
/// and unlike the environment it survives whatever a daemon usually does.
pub const LOWEST_TAG: u64 = 1 << 62;
pub const SIGKILL: u8 = libc::SIGKILL as u8;
/// How often all processes are searched for those of a dead keeper, which may still be forking.
const MAX_SEARCHES: usize = 8;

pub struct Lineage {
    keeper: KeeperId,
    /// The tasks that have not been reaped, with their ranks.
    tasks: BTreeMap<Pid, (AttemptId, u32)>,
    /// The PMIx hosts that have not been reaped. A sweep takes them for orphans, and no other signal
    /// reaches them.
    hosts: BTreeMap<Pid, AttemptId>,
    /// The hooks that have not been reaped. What is in their sessions is no orphan.
    hooks: BTreeSet<Pid>,
    /// Killed tasks that count as ended and have not been reaped. They are no orphans.
    given_up: BTreeSet<Pid>,
    families: BTreeMap<AttemptId, Family>,
}

/// An attempt that may have processes.
struct Family {
    tag: u64,
    /// In ticks since boot.
    founded: u64,
    /// The session of each task, which has the task's pid.
    sessions: Vec<Pid>,
}

/// Whose an orphan is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Attempt(AttemptId),
    /// Its attempt is over.
    Nobody,
    Unknown,
}

impl Lineage {
    pub fn new(keeper: KeeperId) -> Self {
        Self {
            keeper,
            tasks: BTreeMap::new(),
            hosts: BTreeMap::new(),
            hooks: BTreeSet::new(),
            given_up: BTreeSet::new(),
            families: BTreeMap::new(),
        }
    }

    /// Begins an attempt, and gives the value of [`MARK`] and the tag for its tasks.
    pub fn found(&mut self, attempt: AttemptId) -> (String, u64) {
        let tag = LOWEST_TAG | RandomState::new().hash_one(attempt) >> 2;
        let family = Family {
            tag,
            founded: syscalls::ticks_since_boot(),
            sessions: Vec::new(),
        };
        self.families.insert(attempt, family);
        (
            format!("{}.{}.{}", self.keeper.0, attempt.job, attempt.number),
            tag,
        )
    }

    pub fn add_task(&mut self, attempt: AttemptId, rank: u32, task: Pid) {
        self.tasks.insert(task, (attempt, rank));
        if let Some(family) = self.families.get_mut(&attempt) {
            family.sessions.push(task);
        }
    }

    pub fn add_host(&mut self, attempt: AttemptId, host: Pid) {
        self.hosts.insert(host, attempt);
    }

    pub fn add_hook(&mut self, hook: Pid) {
        self.hooks.insert(hook);
    }

    /// The attempt that pays for what this child has used. It must not have been reaped yet.
    pub fn payer(&self, child: Pid) -> Option<AttemptId> {
        match self.tasks.get(&child) {
            Some(&(attempt, _)) => Some(attempt),
            None if self.hosts.contains_key(&child) || self.is_of_hook(child) => None,
            None => match self.owner(child) {
                Owner::Attempt(attempt) => Some(attempt),
                Owner::Nobody | Owner::Unknown => None,
            },
        }
    }

    /// Notes that a child was reaped, and says which task it was, if any.
    pub fn reaped(&mut self, child: Pid) -> Option<(AttemptId, u32)> {
        self.hosts.remove(&child);
        self.hooks.remove(&child);
        self.given_up.remove(&child);
        self.tasks.remove(&child)
    }

    /// Gives its rank.
    pub fn give_up(&mut self, task: Pid) -> Option<u32> {
        self.given_up.insert(task);
        self.tasks.remove(&task).map(|(_, rank)| rank)
    }

    pub fn forget(&mut self, attempt: AttemptId) {
        self.families.remove(&attempt);
    }

    /// The keeper's children that are not tasks. Mostly there are none.
    pub fn orphans(&self) -> BTreeMap<Owner, Vec<Pid>> {
        let mut orphans = BTreeMap::<_, Vec<_>>::new();
        for child in procfs::own_children() {
            let is_task = self.tasks.contains_key(&child) || self.given_up.contains(&child);
            if !is_task && !self.is_of_hook(child) {
                orphans.entry(self.owner(child)).or_default().push(child);
            }
        }
        orphans
    }

    fn is_of_hook(&self, child: Pid) -> bool {
        let is_in_session = || getsid(Some(child)).is_ok_and(|it| self.hooks.contains(&it));
        self.hooks.contains(&child) || is_in_session()
    }

    fn owner(&self, orphan: Pid) -> Owner {
        // A host shows its mark only after its exec.
        let host = self.hosts.get(&orphan).map(|&id| (self.keeper, id));
        let cgroup = || cgroup_mark_of(orphan).filter(|(keeper, _)| *keeper == self.keeper);
        let mark = host.or_else(cgroup).or_else(|| mark_of(orphan));
        match mark.filter(|(keeper, _)| *keeper == self.keeper) {
            Some((_, attempt)) if self.families.contains_key(&attempt) => {
                return Owner::Attempt(attempt);
            }
            Some(_) => return Owner::Nobody,
            None => {}
        }
        let tag = procfs::lock_limit(orphan);
        if let Some((&attempt, _)) = self.families.iter().find(|(_, it)| Some(it.tag) == tag) {
            return Owner::Attempt(attempt);
        }
        let Some(stat) = procfs::stat(orphan) else {
            return Owner::Unknown;
        };
        let older = self
            .families
            .iter()
            .filter(|(_, family)| family.founded <= stat.started);
        let candidates: Vec<_> = older.collect();
        // Pids are reused, so of two attempts that had this session, the later has it now.
        let by_session = candidates
            .iter()
            .filter(|(_, family)| family.sessions.contains(&stat.session))
            .max_by_key(|(_, family)| family.founded);
        match (by_session, &candidates[..]) {
            (Some((attempt, _)), _) | (None, [(attempt, _)]) => Owner::Attempt(**attempt),
            (None, []) => Owner::Nobody,
            (None, _) => Owner::Unknown,
        }
    }

    /// Signals each process of an attempt once.
    pub fn signal(&self, attempt: AttemptId, signal: u8) {
        let mut roots = self
            .orphans()
            .remove(&Owner::Attempt(attempt))
            .unwrap_or_default();
        roots.retain(|root| !self.hosts.contains_key(root));
        roots.extend(self.tasks_of(attempt));
        signal_trees(roots, signal);
    }

    pub fn tasks_of(&self, attempt: AttemptId) -> impl Iterator<Item = Pid> {
        let own = self.tasks.iter().filter(move |(_, task)| task.0 == attempt);
        own.map(|(&pid, _)| pid)
    }
}

/// Signals the given children of the keeper, and all below them.
///
/// A group lies within a session, and a session within an attempt. So it is safe to signal whole
/// groups, which also reaches a child that is forked meanwhile.
pub fn signal_trees(mut unvisited: Vec<Pid>, signal: u8) {
    let mut groups = BTreeSet::new();
    while let Some(process) = unvisited.pop() {
        match getpgid(Some(process)) {
            // A task so young that it has not yet left the keeper's group.
            Ok(group) if group == getpgrp() => syscalls::kill(process, signal),
            Ok(group) => {
                groups.insert(group);
                unvisited.extend(procfs::children(process));
            }
            Err(_) => {}
        }
    }
    groups
        .into_iter()
        .for_each(|group| syscalls::kill_group(group, signal));
}

/// Kills the processes that bear the mark of a keeper that has died. This reads all of `/proc`.
pub fn kill_heirs_of(dead: KeeperId) {
    for _ in 0..MAX_SEARCHES {
        let heirs = procfs::all().filter(|&pid| mark_of(pid).is_some_and(|mark| mark.0 == dead));
        if heirs.map(|heir| syscalls::kill(heir, SIGKILL)).count() == 0 {
            break;
        }
    }
}

fn mark_of(process: Pid) -> Option<(KeeperId, AttemptId)> {
    parse_mark(&procfs::variable(process, MARK)?)
}

fn cgroup_mark_of(process: Pid) -> Option<(KeeperId, AttemptId)> {
    let path = procfs::cgroup(process)?;
    parse_mark(
        path.rsplit('/')
            .find_map(|name| name.strip_prefix(directory::PREFIX))?,
    )
}

fn parse_mark(mark: &str) -> Option<(KeeperId, AttemptId)> {
    let mut numbers = mark.split('.').map(|number| number.parse::<u64>().ok());
    let (keeper, job) = (KeeperId(numbers.next()??), JobId(numbers.next()??));
    Some((
        keeper,
        AttemptId {
            job,
            number: numbers.next()??.try_into().ok()?,
        },
    ))
}
