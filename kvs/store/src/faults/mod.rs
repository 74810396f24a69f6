//! Getting a blob: from the cache, from this node's archive, or from another agent.
//!
//! An agent asks its parent, which does the same if need be. Requests for one blob merge on the
//! way, so it crosses an edge of the tree once. The root, and any node that mends its own
//! archive, asks the holders of the log in turn. Every blob is checked against its hash on arrival.

mod cache;
#[cfg(test)]
mod tests;
mod want;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::error;

use self::cache::Cache;
pub use self::want::{Judge, Sources};
use self::want::{Next, Stage, Want};
use crate::archive::{Reading, Tally};
use crate::{Blob, Hash, Lookup};

/// The cache of a node without an archive. Its children can be this far apart in a value and
/// still share one copy of it.
const CACHE_BYTES: usize = 128 << 20;
const HOLDER_CACHE_BYTES: usize = 16 << 20;
/// The most blobs being read, and the most asked of others. As many chunks fit a link's queue.
const WINDOW: usize = 24;
/// Past this many blobs wanted, more are ignored. Whoever wants them asks again.
const MAX_WANTS: usize = 65_536;
/// An agent that has answered nothing for this long is asked again, or the next in its place.
const PATIENCE: Duration = Duration::from_secs(2);
/// A blob that nobody has asked for again in this time is no longer sought.
const INTEREST: Duration = Duration::from_secs(10);

/// From one agent to another. It may be lost or repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Send these blobs, getting them if need be.
    Fetch(Vec<Hash>),
    /// Send those of these blobs that are at hand.
    Lend(Vec<Hash>),
    /// An answer to either.
    Blob(Hash, Bytes),
    /// The other answer.
    Lack(Hash),
}

/// What [`Faults`] asks of its owner, or tells it.
#[derive(Debug, PartialEq)]
pub enum Output<P> {
    /// Send this, or lose it.
    Send(P, Message),
    /// Ask the archive, and answer with [`Faults::handle_reading`].
    Read(Hash),
    /// The archive should have this.
    Keep(Blob),
    /// [`Faults::get`] now has an answer for this blob, until the next [`Faults::settle`].
    Resolved(Hash),
}

/// What has passed through an agent since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    /// To other agents.
    pub sent: Tally,
    /// From other agents.
    pub received: Tally,
    /// What the cache holds now.
    pub cached_bytes: u64,
}

/// See the module. `P` names another agent.
pub struct Faults<P> {
    cache: Cache,
    has_archive: bool,
    wants: BTreeMap<Hash, Want<P>>,
    /// In order, those that have been [`Stage::Unread`] and [`Stage::Unasked`].
    unread: VecDeque<Hash>,
    unasked: VecDeque<Hash>,
    reading: BTreeSet<Hash>,
    /// With when each was asked for, or its agent last answered anything.
    asked: BTreeMap<Hash, (P, Instant)>,
    gone: BTreeSet<Hash>,
    traffic: Traffic,
    outputs: VecDeque<Output<P>>,
}

impl<P: Copy + PartialEq> Default for Faults<P> {
    fn default() -> Self {
        let (wants, unread, unasked, reading, asked, gone, traffic, outputs) = Default::default();
        Self {
            cache: Cache::new(CACHE_BYTES),
            has_archive: false,
            wants,
            unread,
            unasked,
            reading,
            asked,
            gone,
            traffic,
            outputs,
        }
    }
}

impl<P: Copy + PartialEq> Faults<P> {
    /// Says whether this node holds the log, and so has an archive.
    pub fn set_has_archive(&mut self, has_archive: bool) {
        self.has_archive = has_archive;
        self.cache.capacity_bytes = match has_archive {
            true => HOLDER_CACHE_BYTES,
            false => CACHE_BYTES,
        };
    }

    /// See [`Traffic`].
    pub fn traffic(&self) -> Traffic {
        Traffic {
            cached_bytes: self.cache.bytes() as u64,
            ..self.traffic
        }
    }

    /// The blob, if it is at hand. Otherwise it is sought, for as long as this is repeated on the beat.
    pub fn get(&mut self, now: Instant, hash: Hash) -> Lookup<Bytes> {
        if let Some(bytes) = self.cache.get(now, hash) {
            return Lookup::Here(bytes);
        }
        if self.gone.contains(&hash) {
            return Lookup::Gone(hash);
        }
        if let Some(want) = self.want(now, hash, self.has_archive) {
            want.is_sought = true;
        }
        Lookup::Coming
    }

    /// Whether the blob is still being sought.
    pub fn is_wanted(&self, hash: Hash) -> bool {
        self.wants.contains_key(&hash)
    }

    /// Like [`Self::get`], for a blob that the archive lacks. It gets an [`Output::Keep`].
    pub fn mend(&mut self, now: Instant, hash: Hash) {
        if let Some(bytes) = self.cache.get(now, hash) {
            self.outputs
                .extend(Blob::verified(hash, bytes).map(Output::Keep));
            self.outputs.push_back(Output::Resolved(hash));
        } else if let Some(want) = self.want(now, hash, false) {
            (want.is_sought, want.is_mending) = (true, true);
        }
    }

    /// Takes a blob that the log has brought.
    pub fn offer(&mut self, now: Instant, blob: &Blob) {
        self.cache.insert(now, blob);
        self.resolve(blob.hash(), Some(blob));
    }

    /// Takes a message from another agent.
    pub fn handle_message(&mut self, now: Instant, from: P, message: Message) {
        match message {
            Message::Fetch(hashes) => self.handle_request(now, from, hashes, true),
            // The word of a node that has given up its archive must not count.
            Message::Lend(_) if !self.has_archive => {}
            Message::Lend(hashes) => self.handle_request(now, from, hashes, false),
            Message::Blob(hash, bytes) => {
                self.traffic.received.add(bytes.len() as u64);
                match Blob::verified(hash, bytes) {
                    Some(blob) => {
                        self.hear(now, from);
                        self.offer(now, &blob);
                    }
                    None => error!("the blob {hash} has arrived damaged; fetching it again"),
                }
            }
            Message::Lack(hash) => self.handle_lack(now, from, hash),
        }
    }

    /// Takes the answer to an [`Output::Read`].
    pub fn handle_reading(&mut self, now: Instant, hash: Hash, reading: Reading) {
        self.reading.remove(&hash);
        if let Reading::Found(blob) = &reading {
            return self.offer(now, blob);
        }
        let Some(want) = self.wants.get_mut(&hash) else {
            return;
        };
        let refusals = want.borrowers.drain(..);
        self.outputs
            .extend(refusals.map(|to| Output::Send(to, Message::Lack(hash))));
        want.is_mending |= reading == Reading::Damaged;
        if !want.is_sought && !want.is_mending {
            self.wants.remove(&hash);
        } else if want.stage == Stage::Reading {
            self.requeue(hash);
        }
    }

    /// Gives up on silent agents and on blobs that nobody wants.
    pub fn handle_beat(&mut self, now: Instant) {
        self.cache.trim(now);
        self.wants.retain(|_, want| now < want.wanted_at + INTEREST);
        self.withdraw(|_, heard| now >= heard + PATIENCE);
    }

    /// What was asked of the parent may be lost, unless that is still `parent`.
    pub fn handle_rerouted(&mut self, parent: Option<P>) {
        self.withdraw(|asked, _| Some(asked) != parent);
    }

    /// Starts what can be started. Call it before polling the outputs.
    pub fn settle(&mut self, now: Instant, sources: impl FnOnce() -> Sources<P>) {
        if self.outputs.is_empty() {
            self.gone.clear();
        }
        while self.reading.len() < WINDOW
            && let Some(hash) = self.unread.pop_front()
        {
            if let Some(want) = (self.wants.get_mut(&hash)).filter(|it| it.stage == Stage::Unread) {
                want.stage = Stage::Reading;
                self.reading.insert(hash);
                self.outputs.push_back(Output::Read(hash));
            }
        }
        if !self.unasked.is_empty() && self.asked.len() < WINDOW {
            self.ask(now, &sources());
        }
    }

    /// The next thing to do.
    pub fn poll_output(&mut self) -> Option<Output<P>> {
        self.outputs.pop_front()
    }

    fn want(&mut self, now: Instant, hash: Hash, may_have: bool) -> Option<&mut Want<P>> {
        if !self.wants.contains_key(&hash) && self.wants.len() < MAX_WANTS {
            let (stage, queue) = match may_have {
                true => (Stage::Unread, &mut self.unread),
                false => (Stage::Unasked, &mut self.unasked),
            };
            queue.push_back(hash);
            self.wants.insert(hash, Want::new(now, stage));
        }
        let want = self.wants.get_mut(&hash)?;
        want.wanted_at = now;
        Some(want)
    }

    fn handle_request(&mut self, now: Instant, from: P, hashes: Vec<Hash>, is_fetch: bool) {
        for hash in hashes {
            if let Some(bytes) = self.cache.get(now, hash) {
                self.send_blob(from, hash, bytes);
            } else if let Some(want) = self.want(now, hash, self.has_archive) {
                want.is_sought |= is_fetch;
                let askers = match want.stage {
                    _ if is_fetch => &mut want.fetchers,
                    Stage::Unread | Stage::Reading => &mut want.borrowers,
                    Stage::Unasked | Stage::Asked(..) => {
                        self.outputs
                            .push_back(Output::Send(from, Message::Lack(hash)));
                        continue;
                    }
                };
                if !askers.contains(&from) {
                    askers.push(from);
                }
            }
        }
    }

    fn handle_lack(&mut self, now: Instant, from: P, hash: Hash) {
        self.hear(now, from);
        let Some(want) = self.wants.get_mut(&hash) else {
            return;
        };
        if want.stage == Stage::Asked(from, true) {
            self.resolve(hash, None);
        } else if want.stage == Stage::Asked(from, false) {
            want.lacking.push(from);
            self.requeue(hash);
        }
    }

    fn hear(&mut self, now: Instant, from: P) {
        for (_, heard) in self.asked.values_mut().filter(|(of, _)| *of == from) {
            *heard = now;
        }
    }

    fn withdraw(&mut self, is_void: impl Fn(P, Instant) -> bool) {
        let void = self.asked.iter().filter(|(_, it)| is_void(it.0, it.1));
        for hash in Vec::from_iter(void.map(|(&hash, _)| hash)) {
            self.requeue(hash);
        }
    }

    fn requeue(&mut self, hash: Hash) {
        self.asked.remove(&hash);
        if let Some(want) = self.wants.get_mut(&hash) {
            want.stage = Stage::Unasked;
            self.unasked.push_front(hash);
        }
    }

    fn ask(&mut self, now: Instant, sources: &Sources<P>) {
        let mut requests: Vec<((P, bool), Vec<Hash>)> = Vec::new();
        while self.asked.len() < WINDOW
            && let Some(hash) = self.unasked.pop_front()
        {
            let Some(want) = (self.wants.get_mut(&hash)).filter(|it| it.stage == Stage::Unasked)
            else {
                continue;
            };
            let source = match want.next_source(sources) {
                Next::Ask(agent, is_parent) => (agent, is_parent),
                // Entries that were applied since the first look may have made it.
                Next::GiveUp if self.has_archive && !want.is_mending && !want.is_reread => {
                    (want.stage, want.is_reread) = (Stage::Reading, true);
                    self.reading.insert(hash);
                    self.outputs.push_back(Output::Read(hash));
                    continue;
                }
                Next::GiveUp => {
                    self.resolve(hash, None);
                    continue;
                }
                Next::Wait => {
                    self.wants.remove(&hash);
                    continue;
                }
            };
            want.stage = Stage::Asked(source.0, source.1);
            self.asked.insert(hash, (source.0, now));
            match requests.iter_mut().find(|(of, _)| *of == source) {
                Some((_, hashes)) => hashes.push(hash),
                None => requests.push((source, vec![hash])),
            }
        }
        for ((to, is_parent), hashes) in requests {
            let message = match is_parent {
                true => Message::Fetch(hashes),
                false => Message::Lend(hashes),
            };
            self.outputs.push_back(Output::Send(to, message));
        }
    }

    fn resolve(&mut self, hash: Hash, blob: Option<&Blob>) {
        let Some(want) = self.wants.remove(&hash) else {
            return;
        };
        self.asked.remove(&hash);
        for to in want.fetchers.into_iter().chain(want.borrowers) {
            match blob {
                Some(blob) => self.send_blob(to, hash, blob.bytes().clone()),
                None => self
                    .outputs
                    .push_back(Output::Send(to, Message::Lack(hash))),
            }
        }
        match blob {
            Some(blob) if want.is_mending => self.outputs.push_back(Output::Keep(blob.clone())),
            Some(_) => {}
            None => _ = self.gone.insert(hash),
        }
        self.outputs.push_back(Output::Resolved(hash));
    }

    fn send_blob(&mut self, to: P, hash: Hash, bytes: Bytes) {
        self.traffic.sent.add(bytes.len() as u64);
        self.outputs
            .push_back(Output::Send(to, Message::Blob(hash, bytes)));
    }
}
