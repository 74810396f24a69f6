//! What every node does in a fence: offer its data, in pieces, to the gatherer (the job's first node), and
//! collect the chunks of the result.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, GATHERER, Interface, Offer, Outbox, Output, Retry, WINDOW};
use crate::pmix::PIECE_BYTES;
use crate::table::total_bytes;

/// A node acknowledges its progress after this many chunks.
const CHUNKS_PER_ACK: u32 = WINDOW / 4;

#[derive(Default)]
pub(super) struct Participant {
    /// The number of the last fence that this node has completed.
    completed: u32,
    /// Whether the gatherer has asked for an offer to a fence that this node has not entered yet.
    is_awaited: bool,
    active: Option<ActiveFence>,
    /// The fence number and the chunk count of a `ChunkAck` to send at the next flush.
    pending_ack: Option<(u32, u32)>,
}

/// The fence that this node is in.
struct ActiveFence {
    offer: Offer,
    pieces: Vec<Bytes>,
    is_offer_acked: bool,
    retry: Retry,
    /// The chunks that have arrived, up to the first gap.
    chunks: Vec<Bytes>,
    /// The chunks that have arrived after that gap, by index.
    out_of_order: BTreeMap<u32, Bytes>,
}

impl Participant {
    pub fn is_waiting(&self) -> bool {
        self.active.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.is_awaited || self.is_waiting()
    }

    pub fn bytes(&self) -> u64 {
        let received = |active: &ActiveFence| (active.chunks.len() * PIECE_BYTES) as u64;
        (self.active.as_ref()).map_or(0, |active| active.offer.bytes.max(received(active)))
    }

    pub fn retry_mut(&mut self) -> Option<&mut Retry> {
        self.active.as_mut().map(|active| &mut active.retry)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.active.as_ref().map(|active| active.retry.at)
    }

    pub fn enter(
        &mut self,
        now: Instant,
        kind: Interface,
        pieces: Vec<Bytes>,
        node_count: u32,
        out: &mut Outbox,
    ) {
        if self.is_waiting() {
            return;
        }
        let max_inline_bytes = WINDOW as usize * PIECE_BYTES / node_count as usize;
        let offer = Offer {
            kind,
            pieces: pieces.len() as u32,
            bytes: total_bytes(&pieces),
            inline_piece: match &pieces[..] {
                [only] if only.len() <= max_inline_bytes => Some(only.clone()),
                _ => None,
            },
        };
        out.send([GATHERER], self.completed + 1, Body::Offer(offer.clone()));
        self.is_awaited = false;
        self.active = Some(ActiveFence {
            offer,
            pieces,
            is_offer_acked: false,
            retry: Retry::new(now),
            chunks: Vec::new(),
            out_of_order: BTreeMap::new(),
        });
    }

    pub fn handle(&mut self, now: Instant, number: u32, body: Body, out: &mut Outbox) {
        let is_current = number == self.completed + 1;
        match (body, self.active.as_mut().filter(|_| is_current)) {
            // The gatherer is still repeating a fence that this node has completed, so it lacks the last ack.
            (Body::Chunk { .. }, _) if number == self.completed => {
                self.pending_ack = Some((number, u32::MAX))
            }
            (Body::OfferRequest, None) => self.is_awaited |= is_current,
            (Body::OfferRequest, Some(active)) => {
                out.send([GATHERER], number, Body::Offer(active.offer.clone()))
            }
            (Body::OfferAck, Some(active)) => active.is_offer_acked = true,
            (Body::Pull(index), Some(active)) => {
                active.is_offer_acked = true;
                if let Some(piece) = active.pieces.get(index as usize) {
                    out.send([GATHERER], number, Body::Piece(index, piece.clone()));
                }
            }
            (
                Body::Chunk {
                    index,
                    total,
                    bytes,
                },
                Some(active),
            ) => {
                // A chunk proves that the gatherer has this node's offer, and is still at work.
                (active.is_offer_acked, active.retry) = (true, Retry::new(now));
                // The gatherer has all pieces by now, and the result includes them, so free this copy.
                active.pieces = Vec::new();
                // Every chunk passes through `out_of_order`, and moves on to `chunks` once all earlier chunks
                // are there. With chunks 0 and 2 in hand the count is 1, and the arrival of chunk 1 makes it
                // 3.
                let old_count = active.chunks.len() as u32;
                let is_new =
                    index >= old_count && active.out_of_order.insert(index, bytes).is_none();
                while let Some(next) = active.out_of_order.remove(&(active.chunks.len() as u32)) {
                    active.chunks.push(next);
                }
                let new_count = active.chunks.len() as u32;
                // Every node acks to the one gatherer, so an ack is sent only when it is needed:
                // - The chunk is a repeat, so the gatherer does not know how far this node has got.
                // - The result is complete.
                // - The count has reached or passed another multiple of `CHUNKS_PER_ACK`. That is a fraction
                //   of the window, so the gatherer can keep sending.
                if !is_new
                    || new_count == total
                    || new_count / CHUNKS_PER_ACK > old_count / CHUNKS_PER_ACK
                {
                    self.pending_ack = Some((number, new_count));
                }
                if let Some(active) = self.active.take_if(|_| new_count == total) {
                    self.completed = number;
                    out.push(Output::Done(active.offer.kind, active.chunks));
                }
            }
            _ => {}
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        let Some(active) = &mut self.active else {
            return;
        };
        if !active.retry.poll_due(now) {
            return;
        }
        if !active.is_offer_acked {
            let offer = Body::Offer(active.offer.clone());
            out.send([GATHERER], self.completed + 1, offer);
        }
        if active.retry.has_waited_long() {
            out.push(Output::CheckEnded(vec![GATHERER]));
        }
    }

    pub fn flush(&mut self, out: &mut Outbox) {
        if let Some((number, count)) = self.pending_ack.take() {
            out.send([GATHERER], number, Body::ChunkAck(count));
        }
    }
}
