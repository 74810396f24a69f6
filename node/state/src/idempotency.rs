//! The idempotency keys of recent submissions. A submission that repeats a key gets the earlier job's id, so
//! a whole list of jobs can be submitted again without queueing any job twice.

use banyan_sched::{JobId, MAX_ACTIVE_JOBS};
use banyan_store::Hash;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;

/// With more keys than this, the oldest are dropped. The limit exceeds the number of jobs in a full queue, so
/// a list of jobs that fills the queue keeps all its keys.
const MAX_KEYS: usize = MAX_ACTIVE_JOBS + 50_000;

/// The first 16 bytes of the hash of a uid followed by that user's idempotency key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IdempotencyKey(#[serde(with = "serde_bytes")] [u8; 16]);

impl IdempotencyKey {
    pub fn new(uid: u32, key: &str) -> Self {
        let hash = Hash::of(&[&uid.to_be_bytes(), key.as_bytes()].concat());
        Self(std::array::from_fn(|index| hash.0[index]))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IdempotencyKeys {
    jobs: OrdMap<IdempotencyKey, JobId>,
    /// The keys, oldest first.
    order: Vector<IdempotencyKey>,
}

impl IdempotencyKeys {
    pub fn get(&self, key: IdempotencyKey) -> Option<JobId> {
        self.jobs.get(&key).copied()
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        ensure(
            self.jobs.len() == self.order.len(),
            "the idempotency keys and their order differ",
        )
    }

    pub fn insert(&mut self, key: IdempotencyKey, job: JobId) {
        self.jobs.insert(key, job);
        self.order.push_back(key);
        if self.order.len() > MAX_KEYS
            && let Some(oldest) = self.order.pop_front()
        {
            self.jobs.remove(&oldest);
        }
    }
}
