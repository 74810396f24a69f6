//! The first half of a fence on the gatherer, which is the job's first node: collecting every node's data. A
//! node announces its data in an offer, and the gatherer then requests (pulls) the data piece by piece.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, FenceError, Interface, MAX_BYTES, Offer, Outbox, Output, Retry, WINDOW};
use crate::pmix::PIECE_BYTES;

pub(super) struct Gathering {
    pub number: u32,
    pub retry: Retry,
    kind: Interface,
    /// The total size of the offers so far.
    pub bytes: u64,
    /// The nodes that have not offered yet.
    missing_nodes: BTreeSet<u32>,
    /// The nodes that have repeated their offer, and are owed an `OfferAck`.
    repeat_offers: BTreeSet<u32>,
    /// The pieces that are yet to be requested, as a node and a range of indices. The nodes take turns.
    unpulled: VecDeque<(u32, Range<u32>)>,
    /// The pieces that have been requested and have not arrived, by node and index.
    pulled: BTreeSet<(u32, u32)>,
    /// The pieces that have arrived, by node and index.
    pieces: BTreeMap<(u32, u32), Bytes>,
}

impl Gathering {
    pub fn new(now: Instant, number: u32, kind: Interface, node_count: u32) -> Self {
        Self {
            number,
            retry: Retry::new(now),
            kind,
            bytes: 0,
            missing_nodes: (0..node_count).collect(),
            repeat_offers: BTreeSet::new(),
            unpulled: VecDeque::new(),
            pulled: BTreeSet::new(),
            pieces: BTreeMap::new(),
        }
    }

    pub fn is_waiting_for(&self, node: u32) -> bool {
        self.missing_nodes.contains(&node) || self.pulled.iter().any(|piece| piece.0 == node)
    }

    pub fn handle_offer(&mut self, now: Instant, from: u32, offer: Offer, out: &mut Outbox) {
        if !self.missing_nodes.contains(&from) {
            self.repeat_offers.insert(from);
        } else if offer.kind != self.kind {
            out.push(Output::Failed(FenceError::MixedInterfaces(from)));
        } else if offer.bytes > MAX_BYTES - self.bytes {
            out.push(Output::Failed(FenceError::TooLarge));
        } else {
            self.missing_nodes.remove(&from);
            self.bytes += offer.bytes;
            match offer.inline_piece {
                Some(piece) => _ = self.pieces.insert((from, 0), piece),
                None if offer.pieces == 0 => {}
                None => {
                    self.unpulled.push_back((from, 0..offer.pieces));
                    self.retry = Retry::new(now);
                }
            }
        }
    }

    pub fn handle_piece(&mut self, now: Instant, from: u32, index: u32, bytes: Bytes) {
        if self.pulled.remove(&(from, index)) {
            self.pieces.insert((from, index), bytes);
            self.retry = Retry::new(now);
        }
    }

    pub fn request_offers(&self, out: &mut Outbox) {
        out.send(
            self.missing_nodes.iter().copied(),
            self.number,
            Body::OfferRequest,
        );
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        if !self.retry.poll_due(now) {
            return;
        }
        self.request_offers(out);
        for &(node, index) in &self.pulled {
            out.send([node], self.number, Body::Pull(index));
        }
        if self.retry.has_waited_long() {
            let missing = self.missing_nodes.iter().copied();
            let silent = self.pulled.iter().map(|piece| piece.0);
            out.push(Output::CheckEnded(missing.chain(silent).collect()));
        }
    }

    /// Acknowledges repeated offers, and sends pulls until `WINDOW` of them are unanswered. Returns whether
    /// all pieces are here.
    pub fn flush(&mut self, out: &mut Outbox) -> bool {
        let repeaters = std::mem::take(&mut self.repeat_offers);
        out.send(repeaters, self.number, Body::OfferAck);
        while self.pulled.len() < WINDOW as usize
            && let Some((node, mut indices)) = self.unpulled.pop_front()
        {
            if let Some(index) = indices.next() {
                self.pulled.insert((node, index));
                out.send([node], self.number, Body::Pull(index));
                self.unpulled.push_back((node, indices));
            }
        }
        self.missing_nodes.is_empty() && self.pulled.is_empty()
    }

    /// The pieces in order, with small ones joined up to `PIECE_BYTES`. There is always at least one chunk,
    /// even if it is empty, as the chunks also tell the nodes that the fence is complete.
    pub fn into_chunks(self) -> Vec<Bytes> {
        let mut pieces = self.pieces.into_values().peekable();
        let mut chunks = Vec::new();
        while let Some(first) = pieces.next() {
            let (mut bytes, mut joined) = (first.len(), vec![first]);
            while let Some(next) = pieces.next_if(|next| bytes + next.len() <= PIECE_BYTES) {
                bytes += next.len();
                joined.push(next);
            }
            chunks.push(match &joined[..] {
                [only] => only.clone(),
                several => several.concat().into(),
            });
        }
        chunks.resize(chunks.len().max(1), Bytes::new());
        chunks
    }
}
