//! Caches the large environments that run requests name by hash, and keeps each request waiting until the
//! agent has fetched the environment that the request names.
//!
//! The leader repeats a run request until the keeper has acknowledged that request. So a waiting request may
//! be dropped at any time, and after each repeat the keeper may ask the agent again for a missing
//! environment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_base::cbor;
use banyan_protocol::{FencingToken, RunRequest};
use banyan_sched::{AttemptId, Inherited};
use banyan_store::Hash;

/// The most blobs requested from the agent at once, so that all answers fit in the agent's queue to the
/// keeper.
const MAX_FETCHES: usize = 4;
const FETCH_RETRY_INTERVAL: Duration = Duration::from_millis(900);
/// How long an unused environment is kept. A waiting request is kept as long after the leader last sent it.
const LIFETIME: Duration = Duration::from_secs(10);
/// If the cache is larger than this when a blob arrives, all unused environments are dropped at once.
const MAX_CACHED_BYTES: usize = 16 << 20;

struct CachedEnvironment {
    inherited: Arc<Inherited>,
    /// The size of the encoded blob.
    bytes: usize,
    last_used: Instant,
}

impl CachedEnvironment {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.inherited) > 1
    }
}

/// A run request whose environment has not arrived yet.
struct WaitingRequest {
    token: FencingToken,
    request: RunRequest,
    received_at: Instant,
}

#[derive(Default)]
pub struct EnvironmentCache {
    cache: BTreeMap<Hash, CachedEnvironment>,
    waiting: BTreeMap<AttemptId, WaitingRequest>,
    /// The blobs that the agent has been asked for, and when.
    fetching: BTreeMap<Hash, Instant>,
    /// When next to drop the entries that are older than [`LIFETIME`].
    expire_at: Option<Instant>,
}

impl EnvironmentCache {
    pub fn has_waiting_requests(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns the request with its environment attached. If the environment is not cached, this returns
    /// `None` and keeps the request for [`Self::handle_blob`]. A request with an older token than the
    /// waiting one for the same attempt is ignored.
    pub fn attach_or_wait(
        &mut self,
        now: Instant,
        token: FencingToken,
        mut request: RunRequest,
    ) -> Option<RunRequest> {
        let id = request.attempt;
        let earlier = self.waiting.get(&id);
        if earlier.is_some_and(|waiting| waiting.token > token) {
            return None;
        }
        self.waiting.remove(&id);
        // A stopped attempt starts no task, and so needs no environment.
        let Some(hash) = request.environment.filter(|_| !request.desired_state.stop) else {
            return Some(request);
        };
        self.expire_at.get_or_insert(now + LIFETIME);
        if let Some(cached) = self.cache.get_mut(&hash) {
            (request.inherited, cached.last_used) = (cached.inherited.clone(), now);
            return Some(request);
        }
        let waiting = WaitingRequest {
            token,
            request,
            received_at: now,
        };
        self.waiting.insert(id, waiting);
        None
    }

    /// The blobs to ask the agent for now.
    pub fn take_fetches(&mut self, now: Instant) -> Vec<Hash> {
        self.fetching
            .retain(|_, asked_at| now < *asked_at + FETCH_RETRY_INTERVAL);
        let mut fetches = Vec::new();
        let requests = self.waiting.values();
        for hash in requests.filter_map(|waiting| waiting.request.environment) {
            if self.fetching.len() < MAX_FETCHES && !self.fetching.contains_key(&hash) {
                self.fetching.insert(hash, now);
                fetches.push(hash);
            }
        }
        fetches
    }

    /// Caches a fetched environment, and returns the requests that were waiting for it.
    pub fn handle_blob(
        &mut self,
        now: Instant,
        hash: Hash,
        bytes: &[u8],
    ) -> Vec<(FencingToken, RunRequest)> {
        self.fetching.remove(&hash);
        let Ok(inherited) = cbor::decode::<Arc<Inherited>>(bytes) else {
            return Vec::new();
        };
        let needs_blob =
            |_: &_, waiting: &mut WaitingRequest| waiting.request.environment == Some(hash);
        let mut ready = Vec::new();
        for (_, mut waiting) in self.waiting.extract_if(.., needs_blob) {
            waiting.request.inherited = inherited.clone();
            ready.push((waiting.token, waiting.request));
        }
        let cached_bytes: usize = self.cache.values().map(|cached| cached.bytes).sum();
        if cached_bytes > MAX_CACHED_BYTES {
            self.cache.retain(|_, cached| cached.is_in_use());
        }
        let cached = CachedEnvironment {
            inherited,
            bytes: bytes.len(),
            last_used: now,
        };
        self.cache.insert(hash, cached);
        self.expire_at.get_or_insert(now + LIFETIME);
        ready
    }

    /// Drops the waiting requests that match `is_void`, except those with a newer token than the given one.
    pub fn drop_requests_if(&mut self, token: FencingToken, is_void: impl Fn(&RunRequest) -> bool) {
        self.waiting
            .retain(|_, waiting| waiting.token > token || !is_void(&waiting.request));
    }

    /// Called when an inventory is sent or the agent disconnects. An inventory does not list waiting
    /// requests, so none of them may start once the inventory has been sent.
    pub fn drop_all_requests(&mut self) {
        self.waiting.clear();
        self.fetching.clear();
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.expire_at.take_if(|at| *at <= now).is_some() {
            self.cache
                .retain(|_, cached| cached.is_in_use() || now < cached.last_used + LIFETIME);
            self.waiting
                .retain(|_, waiting| now < waiting.received_at + LIFETIME);
            self.expire_at =
                (!self.cache.is_empty() || self.has_waiting_requests()).then(|| now + LIFETIME);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.expire_at
    }
}
