//! Fetching the data of one rank from its node, without a fence. PMIx calls this a direct modex.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;

use super::{Body, Output, Outputs, send};
use crate::pmix::FetchId;
use crate::retry::Retry;

/// The most fetches that wait for this node's ranks. Further ones are dropped, and so repeated later.
const MAX_WANTED: usize = 4096;

#[derive(Default)]
pub struct Fetches {
    /// This node's unanswered fetches, by request.
    own: BTreeMap<u64, OwnFetch>,
    /// The fetches of other nodes for which [`Output::Supply`] has been given, and has not been answered.
    wanted: BTreeSet<FetchId>,
}

struct OwnFetch {
    node: u32,
    rank: u32,
    retry: Retry,
}

impl Fetches {
    pub fn open_count(&self) -> usize {
        self.own.len()
    }

    /// Begins a fetch. [`Output::Fetched`] will name `request`, which must not be used again.
    pub fn fetch(&mut self, now: Instant, request: u64, node: u32, rank: u32, out: &mut Outputs) {
        let retry = Retry::new(now);
        self.own.insert(request, OwnFetch { node, rank, retry });
        send([node], Body::Fetch(request, rank), out);
    }

    /// Answers an [`Output::Supply`].
    pub fn supply(&mut self, id: FetchId, data: Option<Bytes>, out: &mut Outputs) {
        if self.wanted.remove(&id) {
            send([id.node], Body::Fetched(id.request, data), out);
        }
    }

    pub(super) fn handle_fetch(&mut self, id: FetchId, rank: u32, out: &mut Outputs) {
        if self.wanted.len() < MAX_WANTED && self.wanted.insert(id) {
            out.push_back(Output::Supply(id, rank));
        }
    }

    pub(super) fn handle_fetched(&mut self, request: u64, data: Option<Bytes>, out: &mut Outputs) {
        if self.own.remove(&request).is_some() {
            out.push_back(Output::Fetched(request, data));
        }
    }

    pub(super) fn handle_ended(&mut self, node: u32, out: &mut Outputs) {
        let ended = self.own.extract_if(.., |_, fetch| fetch.node == node);
        out.extend(ended.map(|(request, _)| Output::Fetched(request, None)));
    }

    pub(super) fn resend(&mut self, now: Instant) {
        self.own
            .values_mut()
            .for_each(|fetch| fetch.retry = Retry::due(now));
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        let mut silent = BTreeSet::new();
        for (&request, fetch) in &mut self.own {
            if fetch.retry.poll_due(now) {
                send([fetch.node], Body::Fetch(request, fetch.rank), out);
                silent.extend(fetch.retry.has_waited_long().then_some(fetch.node));
            }
        }
        if !silent.is_empty() {
            out.push_back(Output::CheckEnded(silent.into_iter().collect()));
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.own.values().map(|fetch| fetch.retry.at).min()
    }
}
