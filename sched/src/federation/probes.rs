//! The records and messages for dependencies on a child's jobs.
//!
//! For each such condition the parent opens a **probe** in the child. The child answers each probe exactly
//! once: when the condition is decided, or when the parent withdraws the probe. A probe counts against its
//! user's limit until that answer arrives, so the limit also bounds the messages in both outboxes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::consistency::check_same;
use crate::{ChildName, Condition, JobId, JobSelector, LinkId, Milestone};

/// The most unanswered probes of one user.
const MAX_PER_USER: u64 = 10_000;
/// Beyond this many in all, only a user who stays within [`SMALL_USER`] gets more.
const MAX_SHARED: u64 = 80_000;
const SMALL_USER: u64 = 100;
/// The most unanswered probes at either end.
const MAX_PROBES: u64 = 100_000;

/// Identifies a probe. The parent chooses it, and never reuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProbeId(u64);

impl ProbeId {
    /// No job has an id from here on.
    const FIRST_TARGET: u64 = 1 << 63;

    /// The id that stands for the child's job in the parent's index of dependencies.
    pub(crate) fn target(self) -> JobId {
        JobId(Self::FIRST_TARGET | self.0)
    }

    /// The inverse of [`Self::target`]. It is `None` for the id of a real job.
    pub(crate) fn of_target(target: JobId) -> Option<Self> {
        target.0.checked_sub(Self::FIRST_TARGET).map(Self)
    }
}

/// What a parent wants to know about a job of its child.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProbeRequest {
    pub(crate) job: JobSelector,
    pub(crate) milestone: Milestone,
    /// For `aftercorr`: `job` is an array, and only its member with this index counts.
    pub(crate) member: Option<u32>,
}

/// A child's answer to a probe.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProbeAnswer {
    /// The condition is met after this much more time. It is no time of day, as the two clocks may differ.
    Met(Duration),
    /// The condition can no longer be met.
    Unsatisfiable,
    /// The child does not know the job, or the probe has been withdrawn.
    Unknown,
}

/// The parent's records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SentProbes {
    /// The children that allow dependencies on their jobs.
    pub children: OrdMap<ChildName, LinkId>,
    last: u64,
    /// The link and the uid of each unanswered probe.
    open: OrdMap<ProbeId, (LinkId, u32)>,
    by_user: OrdMap<u32, u64>,
}

impl SentProbes {
    /// Fails unless there is room for this many more probes of each uid.
    pub fn check_room(&self, wanted: BTreeMap<u32, u64>) -> Result<(), String> {
        let total = self.open.len() as u64 + wanted.values().sum::<u64>();
        for (uid, count) in wanted {
            let own = self.by_user.get(&uid).unwrap_or(&0) + count;
            if own > MAX_PER_USER {
                return Err(format!(
                    "a user's jobs wait for at most {MAX_PER_USER} conditions on jobs of children"
                ));
            } else if total > MAX_PROBES || (total > MAX_SHARED && own > SMALL_USER) {
                return Err("too many jobs wait for jobs of children; try again later".into());
            }
        }
        Ok(())
    }

    pub fn add(&mut self, link: LinkId, uid: u32) -> ProbeId {
        self.last += 1;
        self.open.insert(ProbeId(self.last), (link, uid));
        *self.by_user.entry(uid).or_default() += 1;
        ProbeId(self.last)
    }

    /// The link of an unanswered probe.
    pub fn link_of(&self, id: ProbeId) -> Option<LinkId> {
        Some(self.open.get(&id)?.0)
    }

    pub fn on_link(&self, link: LinkId) -> Vec<ProbeId> {
        let probes = self.open.iter().filter(|(_, (other, _))| *other == link);
        probes.map(|(&id, _)| id).collect()
    }

    pub fn remove(&mut self, id: ProbeId) {
        if let Some((_, uid)) = self.open.remove(&id)
            && let Some(count @ 2..) = self.by_user.remove(&uid)
        {
            self.by_user.insert(uid, count - 1);
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let mut counts = BTreeMap::<u32, u64>::new();
        for &(_, uid) in self.open.values() {
            *counts.entry(uid).or_default() += 1;
        }
        check_same("the probes of each user", &self.by_user, &counts)
    }
}

/// The child's records: the probes that it has not answered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeldProbes {
    /// Each probe's target, and its condition on that target.
    open: OrdMap<(LinkId, ProbeId), (JobId, Condition)>,
    by_target: OrdSet<(JobId, LinkId, ProbeId)>,
}

impl HeldProbes {
    /// Only a faulty parent opens more probes, as it has the same limit.
    pub fn is_full(&self) -> bool {
        self.open.len() as u64 >= MAX_PROBES
    }

    pub fn add(&mut self, link: LinkId, id: ProbeId, target: JobId, condition: Condition) {
        self.remove(link, id);
        self.open.insert((link, id), (target, condition));
        self.by_target.insert((target, link, id));
    }

    /// Returns whether the probe was open.
    pub fn remove(&mut self, link: LinkId, id: ProbeId) -> bool {
        let removed = self.open.remove(&(link, id));
        removed.is_some_and(|(target, _)| self.by_target.remove(&(target, link, id)).is_some())
    }

    pub fn remove_link(&mut self, link: LinkId) {
        let probes = self.open.keys().filter(|(other, _)| *other == link);
        for (link, id) in Vec::from_iter(probes.copied()) {
            self.remove(link, id);
        }
    }

    pub fn on_target(&self, target: JobId) -> Vec<(LinkId, ProbeId, Condition)> {
        let probes = self.by_target.range((target, LinkId(0), ProbeId(0))..);
        let probes = probes.take_while(|(other, ..)| *other == target);
        Vec::from_iter(probes.map(|&(_, link, id)| (link, id, self.open[&(link, id)].1)))
    }

    pub fn check(&self) -> Result<(), String> {
        let probes = self.open.iter();
        let targets = BTreeSet::from_iter(probes.map(|(&(link, id), &(job, _))| (job, link, id)));
        check_same("the probes by target", &self.by_target, &targets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_with_many_probes_leave_room_for_those_with_few() {
        let mut probes = SentProbes::default();
        let has_room = |probes: &SentProbes, uid, count| probes.check_room([(uid, count)].into());
        for uid in 0..(MAX_SHARED / MAX_PER_USER) as u32 {
            has_room(&probes, uid, MAX_PER_USER).unwrap();
            (0..MAX_PER_USER).for_each(|_| _ = probes.add(LinkId(1), uid));
            has_room(&probes, uid, 1).unwrap_err();
        }
        has_room(&probes, 1000, SMALL_USER + 1).unwrap_err();
        has_room(&probes, 1000, SMALL_USER).unwrap();
        probes.remove(ProbeId(1));
        has_room(&probes, 0, 1).unwrap();
        probes.check().unwrap();
    }
}
