//! The first half of a fence on the first node: getting every node's pieces.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, Break, Kind, MAX_BYTES, Offer, Outbox, Output, Retry, WINDOW};
use crate::pmix::PIECE_BYTES;

pub(super) struct Gathering {
    pub number: u32,
    pub retry: Retry,
    kind: Kind,
    bytes: u64,
    /// The nodes that have not offered, and those that have done so again.
    absent: BTreeSet<u32>,
    insistent: BTreeSet<u32>,
    /// Each piece is known by its node and its index.
    unpulled: VecDeque<(u32, Range<u32>)>,
    pulled: BTreeSet<(u32, u32)>,
    pieces: BTreeMap<(u32, u32), Bytes>,
}

impl Gathering {
    pub fn new(now: Instant, number: u32, kind: Kind, nodes: u32) -> Self {
        let (bytes, insistent, unpulled, pulled, pieces) = Default::default();
        Self {
            number,
            retry: Retry::new(now),
            kind,
            bytes,
            absent: (0..nodes).collect(),
            insistent,
            unpulled,
            pulled,
            pieces,
        }
    }

    pub fn awaits(&self, node: u32) -> bool {
        self.absent.contains(&node) || self.pulled.iter().any(|it| it.0 == node)
    }

    pub fn handle_offer(&mut self, now: Instant, from: u32, offer: Offer, out: &mut Outbox) {
        if !self.absent.contains(&from) {
            self.insistent.insert(from);
        } else if offer.kind != self.kind {
            out.push(Output::Broken(Break::Mixed(from)));
        } else if offer.bytes > MAX_BYTES - self.bytes {
            out.push(Output::Broken(Break::TooLarge));
        } else {
            self.absent.remove(&from);
            self.bytes += offer.bytes;
            match offer.only {
                Some(only) => _ = self.pieces.insert((from, 0), only),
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

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        let Some(is_long) = self.retry.fire(now) else {
            return;
        };
        out.send(self.absent.iter().copied(), self.number, Body::Call);
        for &(node, index) in &self.pulled {
            out.send([node], self.number, Body::Pull(index));
        }
        if is_long {
            let silent = self.pulled.iter().map(|it| it.0);
            let awaited = self.absent.iter().copied().chain(silent);
            out.push(Output::Inquire(awaited.collect()));
        }
    }

    /// Says whether it has everything.
    pub fn flush(&mut self, out: &mut Outbox) -> bool {
        out.send(
            std::mem::take(&mut self.insistent),
            self.number,
            Body::Heard,
        );
        while self.pulled.len() < WINDOW as usize
            && let Some((node, mut indices)) = self.unpulled.pop_front()
        {
            if let Some(index) = indices.next() {
                self.pulled.insert((node, index));
                out.send([node], self.number, Body::Pull(index));
                self.unpulled.push_back((node, indices));
            }
        }
        self.absent.is_empty() && self.pulled.is_empty()
    }

    /// The pieces in order, with small ones joined. There is always one.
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
