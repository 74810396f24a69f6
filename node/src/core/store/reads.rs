//! The reads that an agent answers itself, from blobs that it faults in.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::message::{Call, CallId, Error, Position, Query, Read, Reply, Request, Response};
use banyan_overlay::Overlay;

use banyan_store::{Applied, Hash, Lookup, Version, index};

use super::Blobs;
use crate::access::Caller;
use crate::core::post::Post;
use crate::protocol::{Direct, ToRoot};

/// A cached read uses a version up to this old, or an older one if the root is silent for as long.
const VERSION_LIFETIME: Duration = Duration::from_secs(1);
/// One that is in use is renewed from this age on, so that reads need not wait.
const RENEW_AFTER: Duration = Duration::from_millis(500);

type Answer = Result<Response, Error>;

struct Pending {
    read: Read,
    began: Instant,
    /// For a cached read: the least revision that will do, and the version once it has one.
    floor: u64,
    version: Option<Version>,
    /// The blob that its last version lacked. That was collected, unless a later version lacks it too.
    lacked: Option<Hash>,
}

pub struct Reads {
    caller: Caller,
    rng: fastrand::Rng,
    pending: BTreeMap<CallId, Pending>,
    by_blob: BTreeMap<Hash, BTreeSet<CallId>>,
    /// The latest version, and when it was asked for.
    version: Option<(Version, Instant)>,
    /// The highest revision that a client of this agent has been told of.
    floor: u64,
    wants_version: bool,
    asked: Option<(CallId, Instant)>,
    answers: VecDeque<(CallId, Answer)>,
}

impl Reads {
    pub fn new(caller: Caller, rng: fastrand::Rng) -> Self {
        let (pending, by_blob, version, floor, wants_version, asked, answers) = Default::default();
        Self {
            caller,
            rng,
            pending,
            by_blob,
            version,
            floor,
            wants_version,
            asked,
            answers,
        }
    }

    pub fn handle_call(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        is_attached: bool,
        (call, read): (CallId, Read),
    ) {
        let mut pending = Pending {
            read,
            began: now,
            floor: self.floor,
            version: None,
            lacked: None,
        };
        if matches!(pending.read, Read::Cached(_)) {
            let age = self.version.map_or(Duration::MAX, |(_, asked)| now - asked);
            self.wants_version |= age >= RENEW_AFTER;
            if age < VERSION_LIFETIME || !is_attached {
                pending.version = self.version_from(pending.floor);
            }
        }
        self.attempt(now, blobs, call, pending);
    }

    /// Sees every answer from the root, and takes that to its own question.
    pub fn handle_reply(&mut self, now: Instant, blobs: &mut Blobs, reply: &Reply) {
        match reply.result {
            Ok(Response::Applied(Applied::Committed { revision, .. }))
            | Ok(Response::Value { revision, .. }) => self.floor = self.floor.max(revision),
            Ok(Response::Version(version)) => {
                if let Some((_, asked)) = self.asked.take_if(|(call, _)| *call == reply.id) {
                    self.version = Some((version, asked));
                    self.attempt_all(now, blobs, |pending| pending.version.is_none(), |_| true);
                }
            }
            _ => {}
        }
    }

    pub fn handle_resolved(&mut self, now: Instant, blobs: &mut Blobs, hash: Hash) {
        for call in self.by_blob.remove(&hash).unwrap_or_default() {
            if let Some(pending) = self.pending.remove(&call) {
                self.attempt(now, blobs, call, pending);
            }
        }
    }

    pub fn handle_rerouted(&mut self) {
        self.asked = None;
    }

    pub fn retain(&mut self, is_wanted: impl Fn(CallId) -> bool) {
        self.pending.retain(|&call, _| is_wanted(call));
    }

    /// Asks again for all that is awaited.
    pub fn retry(&mut self, now: Instant, blobs: &mut Blobs, is_attached: bool) {
        self.by_blob.clear();
        self.asked
            .take_if(|(_, asked)| now >= *asked + VERSION_LIFETIME);
        let has_waited = |it: &Pending| !is_attached || now >= it.began + VERSION_LIFETIME;
        self.attempt_all(now, blobs, |_| true, has_waited);
    }

    pub fn settle(&mut self, now: Instant, overlay: &mut Overlay<Direct>) {
        if std::mem::take(&mut self.wants_version) && self.asked.is_none() {
            let call = Call {
                id: CallId(self.rng.u64(..), self.rng.u64(..)),
                since: Position::default(),
                request: Request::Query(Query::Version(None)),
                ticket: None,
            };
            self.asked = Some((call.id, now));
            overlay.tell_root(ToRoot::Call(Box::new(call), self.caller.clone()));
        }
    }

    pub fn poll_answer(&mut self) -> Option<(CallId, Answer)> {
        self.answers.pop_front()
    }

    fn version_from(&self, floor: u64) -> Option<Version> {
        let (version, _) = self.version?;
        (version.revision >= floor).then_some(version)
    }

    /// Tries the reads that `which` picks. Those that `may_settle` take the version at hand.
    fn attempt_all(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        which: impl Fn(&Pending) -> bool,
        may_settle: impl Fn(&Pending) -> bool,
    ) {
        let picked = Vec::from_iter(self.pending.extract_if(.., |_, pending| which(pending)));
        for (call, mut pending) in picked {
            if pending.version.is_none() && may_settle(&pending) {
                pending.version = self.version_from(pending.floor);
            }
            self.attempt(now, blobs, call, pending);
        }
    }

    fn attempt(&mut self, now: Instant, blobs: &mut Blobs, call: CallId, mut pending: Pending) {
        let traffic = blobs.faults.traffic();
        let mut fetch = |hash| {
            let lookup = blobs.get(now, hash);
            if lookup == Lookup::Coming {
                self.by_blob.entry(hash).or_default().insert(call);
            }
            lookup
        };
        let lookup = match (&pending.read, pending.version) {
            (Read::Traffic, _) => Lookup::Here(Response::Traffic(traffic)),
            (&Read::Blob(hash), _) => fetch(hash).map(Response::Blob),
            (
                Read::List {
                    root,
                    prefix,
                    after,
                    ..
                },
                _,
            ) => index::list(Some(*root), prefix, after, &mut fetch).map(Response::Listing),
            (Read::Cached(key), Some(Version { revision, root })) => {
                index::find(root, key, &mut fetch).map(|value| Response::Value { revision, value })
            }
            (Read::Cached(_), None) => {
                self.wants_version = true;
                Lookup::Coming
            }
        };
        match lookup {
            Lookup::Here(response) => self.answers.push_back((call, Ok(response))),
            Lookup::Gone(hash)
                if matches!(pending.read, Read::Cached(_)) && pending.lacked != Some(hash) =>
            {
                let collected = pending.version.take();
                self.version.take_if(|(it, _)| Some(*it) == collected);
                (self.wants_version, pending.lacked) = (true, Some(hash));
                self.pending.insert(call, pending);
            }
            Lookup::Gone(hash) => self.answers.push_back((call, Err(Error::gone(hash)))),
            Lookup::Coming => _ = self.pending.insert(call, pending),
        }
    }
}
