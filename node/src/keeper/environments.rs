//! The environments that orders name by their hashes, and the orders that wait for one.
//!
//! The root repeats an order until the keeper holds its attempt. So a waiting order may be dropped at any
//! time, and each repeat asks again for what is missing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_overlay::frame;
use banyan_sched::{AttemptId, Inherited};
use banyan_store::Hash;

use crate::protocol::{Authority, Order};

/// The most blobs that the agent is asked for at once, so that all fit in its queue to the keeper.
const MAX_ASKED: usize = 4;
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(900);
/// How long an environment that no attempt has, or an order that is not repeated, is kept.
const LIFETIME: Duration = Duration::from_secs(10);
/// Past this many bytes, the environments that no attempt has are dropped at once.
const MAX_CACHED_BYTES: usize = 16 << 20;

struct Cached {
    inherited: Arc<Inherited>,
    bytes: usize,
    used: Instant,
}

impl Cached {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.inherited) > 1
    }
}

struct Waiting {
    authority: Authority,
    order: Order,
    heard: Instant,
}

#[derive(Default)]
pub struct Environments {
    cache: BTreeMap<Hash, Cached>,
    waiting: BTreeMap<AttemptId, Waiting>,
    asked: BTreeMap<Hash, Instant>,
    sweep_at: Option<Instant>,
}

impl Environments {
    pub fn has_orders(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Gives the order back with its environment, or keeps it until that has come.
    pub fn complete(
        &mut self,
        now: Instant,
        authority: Authority,
        mut order: Order,
    ) -> Option<Order> {
        let id = order.attempt;
        if (self.waiting.get(&id)).is_some_and(|known| known.authority > authority) {
            return None;
        }
        self.waiting.remove(&id);
        // An attempt that is stopped starts no task.
        let Some(hash) = order.environment.filter(|_| !order.directive.stop) else {
            return Some(order);
        };
        self.sweep_at.get_or_insert(now + LIFETIME);
        if let Some(cached) = self.cache.get_mut(&hash) {
            (order.inherited, cached.used) = (cached.inherited.clone(), now);
            return Some(order);
        }
        let heard = now;
        self.waiting.insert(
            id,
            Waiting {
                authority,
                order,
                heard,
            },
        );
        None
    }

    /// The blobs to ask the agent for now.
    pub fn take_wants(&mut self, now: Instant) -> Vec<Hash> {
        self.asked.retain(|_, asked| now < *asked + ASK_AGAIN_AFTER);
        let mut wants = Vec::new();
        for hash in self
            .waiting
            .values()
            .filter_map(|waiting| waiting.order.environment)
        {
            if self.asked.len() < MAX_ASKED && !self.asked.contains_key(&hash) {
                self.asked.insert(hash, now);
                wants.push(hash);
            }
        }
        wants
    }

    /// Gives the orders that were waiting for this blob.
    pub fn handle_blob(
        &mut self,
        now: Instant,
        hash: Hash,
        bytes: &[u8],
    ) -> Vec<(Authority, Order)> {
        self.asked.remove(&hash);
        let Ok(inherited) = frame::decode::<Arc<Inherited>>(bytes) else {
            return Vec::new();
        };
        let ready =
            (self.waiting).extract_if(.., |_, waiting| waiting.order.environment == Some(hash));
        let ready = ready.map(
            |(
                _,
                Waiting {
                    authority, order, ..
                },
            )| {
                let inherited = inherited.clone();
                (authority, Order { inherited, ..order })
            },
        );
        let ready = Vec::from_iter(ready);
        if self
            .cache
            .values()
            .map(|cached| cached.bytes)
            .sum::<usize>()
            > MAX_CACHED_BYTES
        {
            self.cache.retain(|_, cached| cached.is_in_use());
        }
        let (bytes, used) = (bytes.len(), now);
        self.cache.insert(
            hash,
            Cached {
                inherited,
                bytes,
                used,
            },
        );
        self.sweep_at.get_or_insert(now + LIFETIME);
        ready
    }

    /// Drops the waiting orders that `is_void` picks, unless they know more than `authority`.
    pub fn forget(&mut self, authority: Authority, is_void: impl Fn(&Order) -> bool) {
        (self.waiting)
            .retain(|_, waiting| waiting.authority > authority || !is_void(&waiting.order));
    }

    /// An inventory lists no waiting order, so none may start after one.
    pub fn forget_orders(&mut self) {
        self.waiting.clear();
        self.asked.clear();
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.sweep_at.take_if(|at| *at <= now).is_some() {
            (self.cache).retain(|_, cached| cached.is_in_use() || now < cached.used + LIFETIME);
            self.waiting
                .retain(|_, waiting| now < waiting.heard + LIFETIME);
            self.sweep_at = (!self.cache.is_empty() || self.has_orders()).then(|| now + LIFETIME);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.sweep_at
    }
}
