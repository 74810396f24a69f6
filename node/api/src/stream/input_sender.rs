//! The sending end of standard input.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::StreamBody;

/// The most input that may be buffered or in flight, and not yet written to the tasks.
const WINDOW_BYTES: u64 = 1 << 20;
/// The most input in one message.
const PIECE_BYTES: usize = 64 << 10;
pub(super) const RESEND_AFTER: Duration = Duration::from_millis(500);

/// Sends a client's input to one keeper, and repeats it until the keeper has confirmed it.
#[derive(Default)]
pub struct InputSender {
    /// The pieces that the keeper has not received, with their offsets. An empty piece marks the end.
    pieces: VecDeque<(u64, Bytes)>,
    /// How many of `pieces` have been sent.
    sent: usize,
    /// The total length of the input so far.
    length: u64,
    /// The offset up to which the keeper has written the input to its tasks.
    written: u64,
    ended: bool,
    closed: bool,
    resend_at: Option<Instant>,
    /// Whether to send an empty message, to get a new receipt in case the last one was lost.
    probe: bool,
}

impl InputSender {
    /// Whether to read more input now.
    pub fn has_room(&self) -> bool {
        !self.ended && !self.closed && self.length - self.written < WINDOW_BYTES
    }

    /// Whether the keeper's tasks take no more input.
    pub fn is_closed(&self) -> bool {
        self.closed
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

    /// Marks the end of the input.
    pub fn end(&mut self) {
        self.ended = true;
        self.pieces.push_back((self.length, Bytes::new()));
    }

    /// Handles a [`StreamBody::InputReceipt`], given its fields.
    pub fn handle_receipt(&mut self, written: u64, received: u64, closed: bool) {
        let before = (self.pieces.len(), self.written);
        self.closed |= closed;
        self.written = self.written.max(written.min(self.length));
        let is_done = |(offset, _): &mut (u64, Bytes)| *offset < received || self.closed;
        while self.pieces.pop_front_if(is_done).is_some() {
            self.sent = self.sent.saturating_sub(1);
        }
        if before != (self.pieces.len(), self.written) || self.closed {
            self.resend_at = None;
        }
    }

    /// Resends everything that may have been lost.
    pub fn resend(&mut self) {
        self.sent = 0;
        self.resend_at = None;
        self.probe = self.pieces.is_empty() && self.is_waiting();
    }

    /// The next message for the keeper. Call it after every other method, and at
    /// [`Self::poll_timeout`], until it gives `None`.
    pub fn poll_message(&mut self, now: Instant) -> Option<StreamBody> {
        if self.resend_at.is_some_and(|deadline| deadline <= now) {
            self.resend();
        }
        if self.is_waiting() {
            self.resend_at.get_or_insert(now + RESEND_AFTER);
        }
        if std::mem::take(&mut self.probe) {
            return Some(StreamBody::Input {
                offset: self.length,
                bytes: Bytes::new(),
                end: false,
            });
        }
        let (offset, bytes) = self.pieces.get(self.sent).cloned()?;
        self.sent += 1;
        Some(StreamBody::Input {
            offset,
            end: bytes.is_empty(),
            bytes,
        })
    }

    /// When to call [`Self::poll_message`] again.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.resend_at
    }

    /// Whether a receipt from the keeper is still needed.
    fn is_waiting(&self) -> bool {
        !self.closed && (!self.pieces.is_empty() || self.written < self.length)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The offset, length and end mark of each message that is due.
    fn drain(input_sender: &mut InputSender, now: Instant) -> Vec<(u64, usize, bool)> {
        let summary = |body| match body {
            StreamBody::Input { offset, bytes, end } => (offset, bytes.len(), end),
            other => panic!("{other:?} is not input"),
        };
        std::iter::from_fn(|| input_sender.poll_message(now))
            .map(summary)
            .collect()
    }

    #[test]
    fn what_is_not_received_is_sent_again() {
        let (mut input_sender, now) = (InputSender::default(), Instant::now());
        input_sender.push(vec![0; PIECE_BYTES + 1].into());
        input_sender.end();
        let rest = [
            (PIECE_BYTES as u64, 1, false),
            (PIECE_BYTES as u64 + 1, 0, true),
        ];
        assert_eq!(
            drain(&mut input_sender, now),
            [(0, PIECE_BYTES, false), rest[0], rest[1]]
        );
        input_sender.handle_receipt(0, PIECE_BYTES as u64, false);
        assert_eq!(drain(&mut input_sender, now), []);
        assert_eq!(input_sender.poll_timeout(), Some(now + RESEND_AFTER));
        assert_eq!(drain(&mut input_sender, now + RESEND_AFTER), rest);
    }

    #[test]
    fn a_full_window_is_probed_until_the_task_reads() {
        let (mut input_sender, now) = (InputSender::default(), Instant::now());
        input_sender.push(vec![0; WINDOW_BYTES as usize].into());
        drain(&mut input_sender, now);
        input_sender.handle_receipt(0, WINDOW_BYTES, false);
        assert!(!input_sender.has_room());
        assert_eq!(drain(&mut input_sender, now), []);
        assert_eq!(
            drain(&mut input_sender, now + RESEND_AFTER),
            [(WINDOW_BYTES, 0, false)]
        );
        input_sender.handle_receipt(WINDOW_BYTES, WINDOW_BYTES, false);
        assert_eq!(drain(&mut input_sender, now + RESEND_AFTER), []);
        assert!(input_sender.has_room() && input_sender.poll_timeout().is_none());
    }

    #[test]
    fn a_task_that_closes_its_input_is_sent_no_more() {
        let (mut input_sender, now) = (InputSender::default(), Instant::now());
        input_sender.push("unread".into());
        drain(&mut input_sender, now);
        input_sender.handle_receipt(0, 0, true);
        input_sender.resend();
        assert_eq!(drain(&mut input_sender, now), []);
        assert!(!input_sender.has_room() && input_sender.poll_timeout().is_none());
    }

    proptest! {
        #[test]
        fn input_arrives_whole_over_a_lossy_path(
            pieces in vec("[a-z]{1,4}", 0..12),
            losses in vec(any::<bool>(), 0..60),
        ) {
            let (mut input_sender, mut now) = (InputSender::default(), Instant::now());
            pieces
                .iter()
                .for_each(|piece| input_sender.push(piece.clone().into()));
            input_sender.end();
            let mut losses = losses.into_iter();
            let (mut arrived, mut closed) = (Vec::new(), false);
            for _ in 0..100 {
                while let Some(StreamBody::Input { offset, bytes, end }) = input_sender.poll_message(now) {
                    if losses.next() != Some(true) && offset == arrived.len() as u64 {
                        arrived.extend_from_slice(&bytes);
                        closed |= end;
                    }
                    if losses.next() != Some(true) {
                        input_sender.handle_receipt(arrived.len() as u64, arrived.len() as u64, closed);
                    }
                }
                now = input_sender.poll_timeout().unwrap_or(now);
            }
            prop_assert_eq!(arrived, pieces.concat().into_bytes());
            prop_assert!(closed && input_sender.poll_timeout().is_none());
        }
    }
}
