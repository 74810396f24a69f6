//! What every node does in a fence: offer its pieces, and collect the chunks.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, GATHERER, Kind, Offer, Outbox, Output, Retry, WINDOW};
use crate::pmix::PIECE_BYTES;
use crate::table::total_bytes;

/// A node says how far it has come after this many chunks.
const CHUNKS_PER_RECEIPT: u32 = WINDOW / 4;

#[derive(Default)]
pub(super) struct Member {
    completed: u32,
    is_called: bool,
    entry: Option<Entry>,
    /// The fence and the count of a receipt to send.
    receipt: Option<(u32, u32)>,
}

struct Entry {
    offer: Offer,
    pieces: Vec<Bytes>,
    is_heard: bool,
    retry: Retry,
    chunks: Vec<Bytes>,
    early: BTreeMap<u32, Bytes>,
}

impl Member {
    pub fn is_waiting(&self) -> bool {
        self.entry.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.is_called || self.is_waiting()
    }

    pub fn retry_mut(&mut self) -> Option<&mut Retry> {
        self.entry.as_mut().map(|entry| &mut entry.retry)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.entry.as_ref().map(|entry| entry.retry.at)
    }

    pub fn enter(
        &mut self,
        now: Instant,
        kind: Kind,
        pieces: Vec<Bytes>,
        nodes: u32,
        out: &mut Outbox,
    ) {
        if self.is_waiting() {
            return;
        }
        let share_bytes = WINDOW as usize * PIECE_BYTES / nodes as usize;
        let offer = Offer {
            kind,
            pieces: pieces.len() as u32,
            bytes: total_bytes(&pieces),
            only: match &pieces[..] {
                [only] if only.len() <= share_bytes => Some(only.clone()),
                _ => None,
            },
        };
        out.send([GATHERER], self.completed + 1, Body::Offer(offer.clone()));
        self.is_called = false;
        self.entry = Some(Entry {
            offer,
            pieces,
            is_heard: false,
            retry: Retry::new(now),
            chunks: Vec::new(),
            early: BTreeMap::new(),
        });
    }

    pub fn handle(&mut self, now: Instant, number: u32, body: Body, out: &mut Outbox) {
        let is_current = number == self.completed + 1;
        match (body, self.entry.as_mut().filter(|_| is_current)) {
            (Body::Chunk { .. }, _) if number == self.completed => {
                self.receipt = Some((number, u32::MAX))
            }
            (Body::Call, None) => self.is_called |= is_current,
            (Body::Call, Some(entry)) => {
                out.send([GATHERER], number, Body::Offer(entry.offer.clone()))
            }
            (Body::Heard, Some(entry)) => entry.is_heard = true,
            (Body::Pull(index), Some(entry)) => {
                entry.is_heard = true;
                if let Some(piece) = entry.pieces.get(index as usize) {
                    out.send([GATHERER], number, Body::Piece(index, piece.clone()));
                }
            }
            (
                Body::Chunk {
                    index,
                    total,
                    bytes,
                },
                Some(entry),
            ) => {
                (entry.is_heard, entry.retry) = (true, Retry::new(now));
                // The result has them too.
                entry.pieces = Vec::new();
                let had = entry.chunks.len() as u32;
                let is_new = index >= had && entry.early.insert(index, bytes).is_none();
                while let Some(next) = entry.early.remove(&(entry.chunks.len() as u32)) {
                    entry.chunks.push(next);
                }
                let has = entry.chunks.len() as u32;
                if !is_new || has == total || has / CHUNKS_PER_RECEIPT > had / CHUNKS_PER_RECEIPT {
                    self.receipt = Some((number, has));
                }
                if let Some(entry) = self.entry.take_if(|_| has == total) {
                    self.completed = number;
                    out.push(Output::Done(entry.offer.kind, entry.chunks));
                }
            }
            _ => {}
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        let Some(entry) = &mut self.entry else { return };
        let Some(is_long) = entry.retry.fire(now) else {
            return;
        };
        if !entry.is_heard {
            out.send(
                [GATHERER],
                self.completed + 1,
                Body::Offer(entry.offer.clone()),
            );
        }
        if is_long {
            out.push(Output::Inquire(vec![GATHERER]));
        }
    }

    pub fn flush(&mut self, out: &mut Outbox) {
        if let Some((number, count)) = self.receipt.take() {
            out.send([GATHERER], number, Body::Got(count));
        }
    }
}
