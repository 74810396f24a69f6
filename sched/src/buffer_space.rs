//! The burst buffers that jobs hold, and who gets space next.

use std::collections::BTreeMap;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{BurstBuffer, BurstBufferRules, JobId, User};

/// The most buffers at a time, however small they are, and the most of one user.
const MAX_BUFFERS: usize = 10_000;
const MAX_USER_BUFFERS: usize = 1_000;

/// How far a buffer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BufferStage {
    /// The stage-in program is to run, or runs.
    StagingIn,
    /// The job may run.
    Ready,
    /// The stage-out program is to run, or runs.
    StagingOut,
}

/// Space that a job holds. It may outlive a job that ends without running, so it repeats what the site's
/// programs need to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldBuffer {
    /// The job's user.
    pub user: User,
    /// What the job has asked for.
    pub request: BurstBuffer,
    /// How far the buffer has come.
    pub stage: BufferStage,
    /// Whether the job has run, and so may have written to the buffer.
    pub has_run: bool,
}

/// The buffers that jobs hold, and the jobs that wait for space.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Buffers {
    pub held: OrdMap<JobId, HeldBuffer>,
    /// By uid: the jobs that wait for nothing but space.
    pub waiting: OrdSet<(u32, JobId)>,
}

impl Buffers {
    /// The waiting jobs that get space now. The next is always the oldest job of the user who holds the least.
    /// No job overtakes that one, or a large job would never get its space.
    pub fn grants(&self, rules: &BurstBufferRules, size_of: impl Fn(JobId) -> u64) -> Vec<JobId> {
        let mut use_by_user = BTreeMap::<u32, (u64, usize)>::new();
        for buffer in self.held.values() {
            let (size, count) = use_by_user.entry(buffer.user.uid).or_default();
            (*size, *count) = (*size + buffer.request.size, *count + 1);
        }
        let first_from = |from: (u32, JobId)| self.waiting.range(from..).next().copied();
        let next_user = |&(uid, _): &(u32, JobId)| first_from((uid.checked_add(1)?, JobId(0)));
        let with_use = |(uid, job)| {
            let (held, count) = use_by_user.get(&uid).copied().unwrap_or_default();
            ((held, job), (uid, count))
        };
        let heads = std::iter::successors(first_from((0, JobId(0))), next_user);
        let mut heads = BTreeMap::from_iter(heads.map(with_use));
        let mut free = rules
            .capacity
            .saturating_sub(use_by_user.values().map(|&(size, _)| size).sum());
        let mut granted = Vec::new();
        while self.held.len() + granted.len() < MAX_BUFFERS
            && let Some(((held, job), (uid, count))) = heads.pop_first()
        {
            let size = size_of(job);
            let most = rules.capacity.min(rules.max_per_user.unwrap_or(u64::MAX));
            let is_over_own_limit = rules.max_per_user.is_some_and(|limit| held + size > limit);
            let (held, count) = if size > most {
                // The settings have changed since the job was accepted. The user's later jobs go ahead of it.
                (held, count)
            } else if count >= MAX_USER_BUFFERS || is_over_own_limit {
                continue;
            } else if size > free {
                break;
            } else {
                free -= size;
                granted.push(job);
                (held + size, count + 1)
            };
            if let Some((_, next)) =
                first_from((uid, JobId(job.0 + 1))).filter(|next| next.0 == uid)
            {
                heads.insert((held, next), (uid, count));
            }
        }
        granted
    }
}
