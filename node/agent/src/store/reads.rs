//! The reads that an agent answers itself, by walking the index and fetching the blobs that it lacks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::message::{
    Call, CallId, Error, LogPosition, Query, Read, Reply, Request, Response,
};
use banyan_protocol::{Caller, Privilege, ToLeader};
use banyan_sched::User;
use banyan_store::{Applied, Hash, Lookup, Version, index};

use super::blobs::Blobs;
use crate::sending::{Answer, Overlay, SendRouted};

/// A cached read (`Read::Cached`) uses a version of the store that is up to this old. It may use an older
/// version once it has waited this long for the leader, or if there is no path to the leader.
const VERSION_LIFETIME: Duration = Duration::from_secs(1);
/// A version that is in use is renewed from this age on, so that reads need not wait for a new one.
const RENEW_AFTER: Duration = Duration::from_millis(500);

struct PendingRead {
    read: Read,
    began: Instant,
    /// For a cached read: the lowest revision that it may use.
    min_revision: u64,
    /// For a cached read: the version that it reads from, once one is chosen.
    version: Option<Version>,
    /// A blob that was lost in the last version tried. It has probably been garbage-collected, so the read
    /// tries a newer version, and fails only if the same blob is lost there too.
    missing_blob: Option<Hash>,
}

pub struct LocalReads {
    caller: Caller,
    rng: fastrand::Rng,
    pending: BTreeMap<CallId, PendingRead>,
    /// The reads that wait for each blob.
    by_blob: BTreeMap<Hash, BTreeSet<CallId>>,
    /// The latest version, and when it was asked for.
    version: Option<(Version, Instant)>,
    /// The highest revision that a client of this agent has been told of.
    min_revision: u64,
    wants_version: bool,
    /// The outstanding query to the leader for the latest version, and when it was sent.
    version_query: Option<(CallId, Instant)>,
    answers: VecDeque<(CallId, Answer)>,
}

impl LocalReads {
    pub fn new(user: User, rng: fastrand::Rng) -> Self {
        let privilege = Privilege::Administrator;
        Self {
            caller: Caller { user, privilege },
            rng,
            pending: BTreeMap::new(),
            by_blob: BTreeMap::new(),
            version: None,
            min_revision: 0,
            wants_version: false,
            version_query: None,
            answers: VecDeque::new(),
        }
    }

    pub fn handle_call(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        is_attached: bool,
        call: CallId,
        read: Read,
    ) {
        let mut pending = PendingRead {
            read,
            began: now,
            min_revision: self.min_revision,
            version: None,
            missing_blob: None,
        };
        if matches!(pending.read, Read::Cached(_)) {
            let age = self.version.map_or(Duration::MAX, |(_, asked)| now - asked);
            self.wants_version |= age >= RENEW_AFTER;
            if age < VERSION_LIFETIME || !is_attached {
                pending.version = self.version_at_least(pending.min_revision);
            }
        }
        self.try_read(now, blobs, call, pending);
    }

    /// Sees every reply from the leader. Raises `min_revision` from replies to clients, and takes the reply
    /// to this agent's own version query.
    pub fn handle_reply(&mut self, now: Instant, blobs: &mut Blobs, reply: &Reply) {
        match reply.result {
            Ok(Response::Applied(Applied::Committed { revision, .. }))
            | Ok(Response::Value { revision, .. }) => {
                self.min_revision = self.min_revision.max(revision)
            }
            Ok(Response::Version(version)) => {
                if let Some((_, asked)) = self.version_query.take_if(|(call, _)| *call == reply.id)
                {
                    self.version = Some((version, asked));
                    self.try_reads(now, blobs, |pending| pending.version.is_none(), |_| true);
                }
            }
            _ => {}
        }
    }

    pub fn handle_resolved(&mut self, now: Instant, blobs: &mut Blobs, hash: Hash) {
        for call in self.by_blob.remove(&hash).unwrap_or_default() {
            if let Some(pending) = self.pending.remove(&call) {
                self.try_read(now, blobs, call, pending);
            }
        }
    }

    pub fn handle_rerouted(&mut self) {
        self.version_query = None;
    }

    pub fn retain(&mut self, is_wanted: impl Fn(CallId) -> bool) {
        self.pending.retain(|&call, _| is_wanted(call));
    }

    /// Tries all pending reads again. A cached read that has waited too long may now use an older version.
    pub fn retry(&mut self, now: Instant, blobs: &mut Blobs, is_attached: bool) {
        self.by_blob.clear();
        self.version_query
            .take_if(|(_, asked)| now >= *asked + VERSION_LIFETIME);
        let has_waited = |read: &PendingRead| !is_attached || now >= read.began + VERSION_LIFETIME;
        self.try_reads(now, blobs, |_| true, has_waited);
    }

    pub fn send_version_query(&mut self, now: Instant, overlay: &mut Overlay) {
        if std::mem::take(&mut self.wants_version) && self.version_query.is_none() {
            let call = Call {
                id: CallId(self.rng.u64(..), self.rng.u64(..)),
                since: LogPosition::default(),
                request: Request::Query(Query::Version(None)),
                ticket: None,
                child: None,
            };
            self.version_query = Some((call.id, now));
            overlay.send_to_leader(ToLeader::Call(Box::new(call), self.caller.clone()));
        }
    }

    pub fn poll_answer(&mut self) -> Option<(CallId, Answer)> {
        self.answers.pop_front()
    }

    fn version_at_least(&self, min_revision: u64) -> Option<Version> {
        let (version, _) = self.version?;
        (version.revision >= min_revision).then_some(version)
    }

    /// Tries the reads that `should_try` picks. One that has no version takes the cached version if
    /// `may_use_cached` allows.
    fn try_reads(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        should_try: impl Fn(&PendingRead) -> bool,
        may_use_cached: impl Fn(&PendingRead) -> bool,
    ) {
        let picked = self.pending.extract_if(.., |_, read| should_try(read));
        for (call, mut pending) in Vec::from_iter(picked) {
            if pending.version.is_none() && may_use_cached(&pending) {
                pending.version = self.version_at_least(pending.min_revision);
            }
            self.try_read(now, blobs, call, pending);
        }
    }

    fn try_read(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        call: CallId,
        mut pending: PendingRead,
    ) {
        let traffic = blobs.fetcher.traffic();
        let mut fetch = |hash| {
            let lookup = blobs.get(now, hash);
            if lookup == Lookup::Pending {
                self.by_blob.entry(hash).or_default().insert(call);
            }
            lookup
        };
        let lookup = match &pending.read {
            Read::Traffic => Lookup::Ready(Response::Traffic(traffic)),
            &Read::Blob(hash) => fetch(hash).map(Response::Blob),
            Read::List {
                root,
                prefix,
                after,
                ..
            } => index::list(Some(*root), prefix, after, &mut fetch).map(Response::Listing),
            Read::Cached(key) if let Some(Version { revision, root }) = pending.version => {
                index::find(root, key, &mut fetch).map(|value| Response::Value { revision, value })
            }
            Read::Cached(_) => {
                self.wants_version = true;
                Lookup::Pending
            }
        };
        match lookup {
            Lookup::Ready(response) => self.answers.push_back((call, Ok(response))),
            Lookup::Lost(hash)
                if matches!(pending.read, Read::Cached(_))
                    && pending.missing_blob != Some(hash) =>
            {
                let collected = pending.version.take();
                self.version
                    .take_if(|(version, _)| Some(*version) == collected);
                (self.wants_version, pending.missing_blob) = (true, Some(hash));
                self.pending.insert(call, pending);
            }
            Lookup::Lost(hash) => self.answers.push_back((call, Err(Error::gone(hash)))),
            Lookup::Pending => _ = self.pending.insert(call, pending),
        }
    }
}
