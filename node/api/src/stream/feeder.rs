//! The sending end of standard input.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Body;

/// How much input may be on its way to the task.
const WINDOW_BYTES: u64 = 1 << 20;
/// The most input in one message.
const PIECE_BYTES: usize = 64 << 10;
const RESEND_AFTER: Duration = Duration::from_millis(500);

/// Keeps a client's input until the keeper of rank 0 has given it to the task.
#[derive(Default)]
pub struct Feeder {
    /// Pieces by offset that the keeper has not received. An empty one is the end.
    pieces: VecDeque<(u64, Bytes)>,
    /// How many of `pieces` have been sent.
    sent: usize,
    length: u64,
    written: u64,
    ended: bool,
    closed: bool,
    resend_at: Option<Instant>,
    probe: bool,
}

impl Feeder {
    /// Whether to read more input now.
    pub fn has_room(&self) -> bool {
        !self.ended && !self.closed && self.length - self.written < WINDOW_BYTES
    }

    /// Adds input.
    pub fn push(&mut self, mut bytes: Bytes) {
        while !bytes.is_empty() {
            let piece = bytes.split_to(bytes.len().min(PIECE_BYTES));
            let offset = self.length;
            self.length += piece.len() as u64;
            self.pieces.push_back((offset, piece));
        }
    }

    /// Says that there is no more input.
    pub fn end(&mut self) {
        self.ended = true;
        self.pieces.push_back((self.length, Bytes::new()));
    }

    /// Takes the fields of a [`Body::InputReceipt`].
    pub fn handle_receipt(&mut self, written: u64, received: u64, closed: bool) {
        let before = (self.pieces.len(), self.written);
        self.closed |= closed;
        self.written = self.written.max(written.min(self.length));
        while self.pieces.pop_front_if(|(offset, _)| *offset < received || self.closed).is_some() {
            self.sent = self.sent.saturating_sub(1);
        }
        if before != (self.pieces.len(), self.written) || self.closed {
            self.resend_at = None;
        }
    }

    /// Sends everything again that may have been lost.
    pub fn resend(&mut self) {
        self.sent = 0;
        self.resend_at = None;
        self.probe = self.pieces.is_empty() && self.is_waiting();
    }

    /// The next message for the keeper of rank 0. Call it after every other method, and at
    /// [`Self::poll_timeout`], until it gives `None`.
    pub fn poll_message(&mut self, now: Instant) -> Option<Body> {
        if self.resend_at.is_some_and(|at| at <= now) {
            self.resend();
        }
        if self.is_waiting() {
            self.resend_at.get_or_insert(now + RESEND_AFTER);
        }
        if std::mem::take(&mut self.probe) {
            return Some(Body::Input { offset: self.length, bytes: Bytes::new(), end: false });
        }
        let (offset, bytes) = self.pieces.get(self.sent).cloned()?;
        self.sent += 1;
        Some(Body::Input { offset, end: bytes.is_empty(), bytes })
    }

    /// When to call [`Self::poll_message`] again.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.resend_at
    }

    fn is_waiting(&self) -> bool {
        !self.closed && (!self.pieces.is_empty() || self.written < self.length)
    }
}
