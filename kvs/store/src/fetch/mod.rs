//! Gets a blob from the cache, from this node's blob store, or from another agent.
//!
//! An agent asks its parent in the tree, which asks its own parent if need be. Requests for the same blob
//! merge on the way, so the blob crosses each edge of the tree once. The leader, and any replica that repairs
//! its own blob store, asks the other replicas in turn. Every blob is checked against its hash on arrival.

mod cache;
mod pending;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::error;

use self::cache::Cache;
pub use self::pending::{FetchSources, LossDecider};
use self::pending::{FetchStage, NextSource, PendingFetch, Source};
use crate::blob_store::{BlobRead, Tally};
use crate::{Blob, Hash, Lookup};

/// The cache size of a node without a blob store. If several children read the same value, this node fetches
/// each chunk only once as long as their offsets in the value are at most this far apart.
const CACHE_BYTES: usize = 128 << 20;
const REPLICA_CACHE_BYTES: usize = 16 << 20;
/// At most this many blobs are being read from the blob store at once, and at most this many more are
/// requested from other agents. This many chunks fit in a connection's send queue.
const MAX_IN_FLIGHT: usize = 24;
/// Past this many pending fetches, further requests are ignored. The requester will ask again.
const MAX_PENDING_FETCHES: usize = 65_536;
/// If another agent has answered nothing for this long, the requests that were sent to it are repeated, to
/// the same agent or to the next replica.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// A fetch is dropped if nobody has asked for its blob for this long.
const FETCH_EXPIRY: Duration = Duration::from_secs(10);

/// A message between the fetchers of two agents. It may be lost or repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Asks for these blobs. The receiver fetches any that it lacks from other agents.
    Fetch(Vec<Hash>),
    /// Asks a replica for these blobs, only from its own cache and blob store.
    #[serde(rename = "Lend")]
    FetchLocal(Vec<Hash>),
    /// Answers either request with a blob.
    Blob(Hash, Bytes),
    /// In answer to `FetchLocal`, the replica lacks the blob. In answer to `Fetch`, the blob is lost.
    #[serde(rename = "Lack")]
    NotFound(Hash),
}

/// A request or a notice from a [`Fetcher`] to its owner, which is the code that drives it.
#[derive(Debug, PartialEq)]
pub enum Output<P> {
    /// Send the message to the given agent, or drop it if it cannot be sent.
    Send(P, Message),
    /// Read this blob from the blob store, and pass the result to [`Fetcher::handle_read`].
    Read(Hash),
    /// Put this blob into the blob store, which lacks it or had a damaged copy.
    Store(Blob),
    /// [`Fetcher::get`] now has an answer for this blob. Call it before the next [`Fetcher::start_fetches`],
    /// which may forget that the blob is lost.
    Resolved(Hash),
}

/// Statistics of an agent's fetcher since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    /// The blobs sent to other agents.
    pub sent: Tally,
    /// The blobs received from other agents.
    pub received: Tally,
    /// The current size of the cache.
    pub cached_bytes: u64,
}

/// Gets blobs for one agent and for the agents that ask it, and caches them. `P` identifies another agent.
///
/// Ask for a blob with [`Self::get`], and pass in events through the `handle_*` methods. After any of those,
/// call [`Self::start_fetches`], and carry out what [`Self::poll_output`] returns until that is `None`.
pub struct Fetcher<P> {
    cache: Cache,
    has_blob_store: bool,
    pending: BTreeMap<Hash, PendingFetch<P>>,
    /// The fetches in [`FetchStage::ReadQueued`], in order. A fetch that has left that stage is skipped.
    read_queue: VecDeque<Hash>,
    /// Like `read_queue`, for the fetches in [`FetchStage::RequestQueued`].
    request_queue: VecDeque<Hash>,
    reading: BTreeSet<Hash>,
    /// For each requested blob, the agent that was asked, and when it was asked or last answered anything.
    requested: BTreeMap<Hash, (P, Instant)>,
    /// The blobs that have just been found to be lost.
    lost: BTreeSet<Hash>,
    traffic: Traffic,
    outputs: VecDeque<Output<P>>,
}

impl<P: Copy + PartialEq> Default for Fetcher<P> {
    fn default() -> Self {
        Self {
            cache: Cache::new(CACHE_BYTES),
            has_blob_store: false,
            pending: BTreeMap::new(),
            read_queue: VecDeque::new(),
            request_queue: VecDeque::new(),
            reading: BTreeSet::new(),
            requested: BTreeMap::new(),
            lost: BTreeSet::new(),
            traffic: Traffic::default(),
            outputs: VecDeque::new(),
        }
    }
}

impl<P: Copy + PartialEq> Fetcher<P> {
    /// Says whether this node is a replica, and so has a blob store.
    pub fn set_has_blob_store(&mut self, has_blob_store: bool) {
        self.has_blob_store = has_blob_store;
        self.cache.capacity_bytes = match has_blob_store {
            true => REPLICA_CACHE_BYTES,
            false => CACHE_BYTES,
        };
    }

    /// How many blobs this agent has sent and received, and the size of its cache.
    pub fn traffic(&self) -> Traffic {
        Traffic {
            cached_bytes: self.cache.bytes() as u64,
            ..self.traffic
        }
    }

    /// Returns the blob if it is cached, and otherwise starts to fetch it. Repeat the call on each tick, or
    /// the fetch expires.
    pub fn get(&mut self, now: Instant, hash: Hash) -> Lookup<Bytes> {
        if let Some(bytes) = self.cache.get(now, hash) {
            return Lookup::Ready(bytes);
        }
        if self.lost.contains(&hash) {
            return Lookup::Lost(hash);
        }
        if let Some(fetch) = self.pending_fetch(now, hash, self.has_blob_store) {
            fetch.may_ask_peers = true;
        }
        Lookup::Pending
    }

    /// Whether the blob is still being fetched.
    pub fn is_pending(&self, hash: Hash) -> bool {
        self.pending.contains_key(&hash)
    }

    /// Like [`Self::get`], for a blob that the blob store lacks. The blob arrives as an [`Output::Store`].
    pub fn repair(&mut self, now: Instant, hash: Hash) {
        if let Some(bytes) = self.cache.get(now, hash) {
            self.outputs
                .extend(Blob::verified(hash, bytes).map(Output::Store));
            self.outputs.push_back(Output::Resolved(hash));
        } else if let Some(fetch) = self.pending_fetch(now, hash, false) {
            (fetch.may_ask_peers, fetch.is_repair) = (true, true);
        }
    }

    /// Caches a blob, such as one from an entry of the log, and completes any fetch of it.
    pub fn insert(&mut self, now: Instant, blob: &Blob) {
        self.cache.insert(now, blob);
        self.resolve(blob.hash(), Some(blob));
    }

    /// Handles a message from another agent.
    pub fn handle_message(&mut self, now: Instant, from: P, message: Message) {
        match message {
            Message::Fetch(hashes) => self.handle_request(now, from, hashes, true),
            // A node that is no longer a replica stays silent, as its `NotFound` could make a blob seem lost.
            Message::FetchLocal(_) if !self.has_blob_store => {}
            Message::FetchLocal(hashes) => self.handle_request(now, from, hashes, false),
            Message::Blob(hash, bytes) => {
                self.traffic.received.add(bytes.len() as u64);
                match Blob::verified(hash, bytes) {
                    Some(blob) => {
                        self.record_answer(now, from);
                        self.insert(now, &blob);
                    }
                    None => error!("the blob {hash} has arrived damaged; fetching it again"),
                }
            }
            Message::NotFound(hash) => self.handle_not_found(now, from, hash),
        }
    }

    /// Handles the answer to an [`Output::Read`].
    pub fn handle_read(&mut self, now: Instant, hash: Hash, blob_read: BlobRead) {
        self.reading.remove(&hash);
        if let BlobRead::Found(blob) = &blob_read {
            return self.insert(now, blob);
        }
        let Some(fetch) = self.pending.get_mut(&hash) else {
            return;
        };
        let refusals = fetch.local_waiters.drain(..);
        self.outputs
            .extend(refusals.map(|to| Output::Send(to, Message::NotFound(hash))));
        fetch.is_repair |= blob_read == BlobRead::Damaged;
        if !fetch.may_ask_peers && !fetch.is_repair {
            self.pending.remove(&hash);
        } else if fetch.stage == FetchStage::Reading {
            self.requeue(hash);
        }
    }

    /// Repeats the requests that have timed out, and drops expired fetches and unused cached blobs.
    pub fn handle_tick(&mut self, now: Instant) {
        self.cache.trim(now);
        self.pending
            .retain(|_, fetch| now < fetch.wanted_at + FETCH_EXPIRY);
        self.requeue_where(|_, last_answer| now >= last_answer + REQUEST_TIMEOUT);
    }

    /// Handles a change in this node's path through the tree to the leader. Requests to any agent other than
    /// `parent` may have been lost, and are repeated.
    pub fn handle_rerouted(&mut self, parent: Option<P>) {
        self.requeue_where(|asked, _| Some(asked) != parent);
    }

    /// Starts the queued reads and requests, as far as the limits allow. Call it before polling the outputs.
    pub fn start_fetches(&mut self, now: Instant, sources: impl FnOnce() -> FetchSources<P>) {
        if self.outputs.is_empty() {
            self.lost.clear();
        }
        while self.reading.len() < MAX_IN_FLIGHT
            && let Some(hash) = self.read_queue.pop_front()
        {
            if let Some(fetch) = self.pending.get_mut(&hash)
                && fetch.stage == FetchStage::ReadQueued
            {
                fetch.stage = FetchStage::Reading;
                self.reading.insert(hash);
                self.outputs.push_back(Output::Read(hash));
            }
        }
        if !self.request_queue.is_empty() && self.requested.len() < MAX_IN_FLIGHT {
            self.send_requests(now, &sources());
        }
    }

    /// The next thing for the owner to do.
    pub fn poll_output(&mut self) -> Option<Output<P>> {
        self.outputs.pop_front()
    }

    /// Finds or creates the fetch of `hash`, and renews its expiry. A new fetch begins with the blob store if
    /// `may_be_stored`. Returns `None` if there are too many fetches.
    fn pending_fetch(
        &mut self,
        now: Instant,
        hash: Hash,
        may_be_stored: bool,
    ) -> Option<&mut PendingFetch<P>> {
        if !self.pending.contains_key(&hash) && self.pending.len() < MAX_PENDING_FETCHES {
            let (stage, queue) = match may_be_stored {
                true => (FetchStage::ReadQueued, &mut self.read_queue),
                false => (FetchStage::RequestQueued, &mut self.request_queue),
            };
            queue.push_back(hash);
            self.pending.insert(hash, PendingFetch::new(now, stage));
        }
        let fetch = self.pending.get_mut(&hash)?;
        fetch.wanted_at = now;
        Some(fetch)
    }

    fn handle_request(&mut self, now: Instant, from: P, hashes: Vec<Hash>, may_ask_peers: bool) {
        for hash in hashes {
            if let Some(bytes) = self.cache.get(now, hash) {
                self.send_blob(from, hash, bytes);
            } else if let Some(fetch) = self.pending_fetch(now, hash, self.has_blob_store) {
                fetch.may_ask_peers |= may_ask_peers;
                let waiters = match fetch.stage {
                    _ if may_ask_peers => &mut fetch.waiters,
                    FetchStage::ReadQueued | FetchStage::Reading => &mut fetch.local_waiters,
                    FetchStage::RequestQueued | FetchStage::Requested(..) => {
                        self.send(from, Message::NotFound(hash));
                        continue;
                    }
                };
                if !waiters.contains(&from) {
                    waiters.push(from);
                }
            }
        }
    }

    fn handle_not_found(&mut self, now: Instant, from: P, hash: Hash) {
        self.record_answer(now, from);
        let Some(fetch) = self.pending.get_mut(&hash) else {
            return;
        };
        if fetch.stage == FetchStage::Requested(Source::Parent(from)) {
            self.resolve(hash, None);
        } else if fetch.stage == FetchStage::Requested(Source::Replica(from)) {
            fetch.not_found_on.push(from);
            self.requeue(hash);
        }
    }

    /// Restarts the timeout of every request to `from`, which has just shown that it is working.
    fn record_answer(&mut self, now: Instant, from: P) {
        for (agent, last_answer) in self.requested.values_mut() {
            if *agent == from {
                *last_answer = now;
            }
        }
    }

    fn requeue_where(&mut self, should_repeat: impl Fn(P, Instant) -> bool) {
        for (hash, (agent, last_answer)) in self.requested.clone() {
            if should_repeat(agent, last_answer) {
                self.requeue(hash);
            }
        }
    }

    fn requeue(&mut self, hash: Hash) {
        self.requested.remove(&hash);
        if let Some(fetch) = self.pending.get_mut(&hash) {
            fetch.stage = FetchStage::RequestQueued;
            self.request_queue.push_front(hash);
        }
    }

    fn send_requests(&mut self, now: Instant, sources: &FetchSources<P>) {
        let mut requests: Vec<(Source<P>, Vec<Hash>)> = Vec::new();
        while self.requested.len() < MAX_IN_FLIGHT
            && let Some(hash) = self.request_queue.pop_front()
        {
            let fetch = match self.pending.get_mut(&hash) {
                Some(fetch) if fetch.stage == FetchStage::RequestQueued => fetch,
                _ => continue,
            };
            let source = match fetch.next_source(sources) {
                NextSource::Ask(source) => source,
                // Read the blob store once more: entries applied since the first read may have added the
                // blob.
                NextSource::GiveUp
                    if self.has_blob_store && !fetch.is_repair && !fetch.was_reread =>
                {
                    (fetch.stage, fetch.was_reread) = (FetchStage::Reading, true);
                    self.reading.insert(hash);
                    self.outputs.push_back(Output::Read(hash));
                    continue;
                }
                NextSource::GiveUp => {
                    self.resolve(hash, None);
                    continue;
                }
                NextSource::Wait => {
                    self.pending.remove(&hash);
                    continue;
                }
            };
            fetch.stage = FetchStage::Requested(source);
            let (Source::Parent(agent) | Source::Replica(agent)) = source;
            self.requested.insert(hash, (agent, now));
            match requests.iter_mut().find(|(asked, _)| *asked == source) {
                Some((_, hashes)) => hashes.push(hash),
                None => requests.push((source, vec![hash])),
            }
        }
        for (source, hashes) in requests {
            match source {
                Source::Parent(to) => self.send(to, Message::Fetch(hashes)),
                Source::Replica(to) => self.send(to, Message::FetchLocal(hashes)),
            }
        }
    }

    /// Ends a fetch with its blob, or with `None` if the blob is lost, and answers the agents that wait.
    fn resolve(&mut self, hash: Hash, blob: Option<&Blob>) {
        let Some(fetch) = self.pending.remove(&hash) else {
            return;
        };
        self.requested.remove(&hash);
        for to in fetch.waiters.into_iter().chain(fetch.local_waiters) {
            match blob {
                Some(blob) => self.send_blob(to, hash, blob.bytes().clone()),
                None => self.send(to, Message::NotFound(hash)),
            }
        }
        match blob {
            Some(blob) if fetch.is_repair => self.outputs.push_back(Output::Store(blob.clone())),
            Some(_) => {}
            None => _ = self.lost.insert(hash),
        }
        self.outputs.push_back(Output::Resolved(hash));
    }

    fn send_blob(&mut self, to: P, hash: Hash, bytes: Bytes) {
        self.traffic.sent.add(bytes.len() as u64);
        self.send(to, Message::Blob(hash, bytes));
    }

    fn send(&mut self, to: P, message: Message) {
        self.outputs.push_back(Output::Send(to, message));
    }
}
