//! The queue of encoded messages that one end of a link has sent, and the batches in which they travel.

use banyan_store::Hash;
use bytes::Bytes;
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;
use crate::vectors::iter_from;

/// The most bytes in one [`MessageBatch`], so that it fits in one entry of the receiver's log.
pub const MAX_BATCH_BYTES: usize = 860 << 10;
/// While this many bytes are unacknowledged, the output of the parent's jobs has to wait.
const FULL_OUTBOX_BYTES: usize = 16 << 20;

/// The messages on one link that the other instance has not acknowledged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outbox {
    /// How many messages have been acknowledged. This is also the number of the first one in `messages`.
    #[serde(rename = "confirmed")]
    acked: u64,
    /// Each message in encoded form, with the hash of the environment that it refers to, if any.
    #[serde(rename = "letters")]
    messages: Vector<(Bytes, Option<Hash>)>,
    /// The total size of the encoded messages.
    bytes: usize,
}

/// Consecutive messages from an [`Outbox`], as they travel to the other instance and into its log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MessageBatch {
    /// The number of the first message. A link's messages are numbered from 0.
    pub first: u64,
    /// The encoded messages.
    #[serde(rename = "letters")]
    pub messages: Vec<Bytes>,
    /// The blobs of the job environments that the messages refer to.
    pub environments: Vec<Bytes>,
}

impl MessageBatch {
    /// The number of the first message after this batch.
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.messages.len() as u64)
    }
}

impl Outbox {
    /// How many messages have ever been queued.
    pub fn queued_count(&self) -> u64 {
        self.acked + self.messages.len() as u64
    }

    /// How many messages are acknowledged, as far as this instance's log has recorded.
    pub fn acked(&self) -> u64 {
        self.acked
    }

    /// Whether the outbox is so full that job output must wait.
    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_OUTBOX_BYTES
    }

    /// The unacknowledged messages whose numbers are `count` or higher.
    pub fn after(&self, count: u64) -> impl Iterator<Item = &(Bytes, Option<Hash>)> {
        iter_from(&self.messages, count.saturating_sub(self.acked) as usize)
    }

    pub(super) fn check_invariants(&self) -> Result<(), String> {
        let bytes: usize = self.messages.iter().map(|(encoded, _)| encoded.len()).sum();
        ensure(bytes == self.bytes, "the size of an outbox is wrong")
    }

    pub(super) fn environments(&self) -> impl Iterator<Item = Hash> {
        self.messages.iter().filter_map(|(_, hash)| *hash)
    }

    pub(crate) fn push(&mut self, encoded: Bytes, environment: Option<Hash>) {
        self.bytes += encoded.len();
        self.messages.push_back((encoded, environment));
    }

    /// Drops the messages whose numbers are below `count`.
    pub(crate) fn ack(&mut self, count: u64) {
        while self.acked < count
            && let Some((encoded, _)) = self.messages.pop_front()
        {
            self.acked += 1;
            self.bytes -= encoded.len();
        }
    }
}
