//! Packets, and the queue in which they wait for one hop.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::message::Message;
use crate::RankSet;

/// A frame takes no further packet once it would pass this size.
const BATCH_BYTES: usize = 256 << 10;
/// Only payloads this short are compared for merging.
const MAX_MERGED_BYTES: usize = 512;

/// Where a packet goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Destination {
    /// Whoever leads.
    Root,
    /// Each of these nodes.
    Ranks(RankSet),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packet {
    /// Several, if equal payloads for the root were merged on the way.
    pub from: RankSet,
    pub to: Destination,
    pub payload: Bytes,
}

impl Packet {
    /// At least its encoded size.
    fn size(&self) -> usize {
        let to = if let Destination::Ranks(ranks) = &self.to {
            ranks.len()
        } else {
            0
        };
        self.payload.len() + 2 * (self.from.len() + to) + 96
    }
}

/// What has gathered for one neighbour since the agent last sent.
#[derive(Default)]
pub struct Hop {
    control: Vec<Packet>,
    bulk: Vec<Packet>,
    /// Where in `control` each short payload for the root is.
    mergeable: BTreeMap<Bytes, usize>,
}

impl Hop {
    pub fn is_empty(&self) -> bool {
        self.control.is_empty() && self.bulk.is_empty()
    }

    pub fn push(&mut self, packet: Packet, bulk: bool) {
        if bulk {
            return self.bulk.push(packet);
        }
        if matches!(packet.to, Destination::Root) && packet.payload.len() <= MAX_MERGED_BYTES {
            let index = *self
                .mergeable
                .entry(packet.payload.clone())
                .or_insert(self.control.len());
            if let Some(equal) = self.control.get_mut(index) {
                return equal.from |= &packet.from;
            }
        }
        self.control.push(packet);
    }

    /// Empties the queue into as few messages as fit.
    pub fn drain(&mut self, upward: bool, mut send: impl FnMut(Message)) {
        let Self { control, bulk, .. } = std::mem::take(self);
        for (queue, bulk) in [(control, false), (bulk, true)] {
            let (mut packets, mut size) = (Vec::new(), 0);
            for packet in queue {
                if size > 0 && size + packet.size() > BATCH_BYTES {
                    send(Message::Carry {
                        upward,
                        bulk,
                        packets: std::mem::take(&mut packets),
                    });
                    size = 0;
                }
                size += packet.size();
                packets.push(packet);
            }
            if size > 0 {
                send(Message::Carry {
                    upward,
                    bulk,
                    packets,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Rank, frame};

    fn sent(packets: impl IntoIterator<Item = (u32, Destination, Bytes)>) -> Vec<Vec<Packet>> {
        let (mut hop, mut frames) = (Hop::default(), Vec::new());
        for (from, to, payload) in packets {
            hop.push(
                Packet {
                    from: Rank(from).into(),
                    to,
                    payload,
                },
                false,
            );
        }
        hop.drain(true, |message| {
            assert!(frame::encode(&message).len() <= frame::MAX_FRAME_BYTES);
            if let Message::Carry { packets, .. } = message {
                frames.push(packets);
            }
        });
        frames
    }

    #[test]
    fn only_equal_reports_for_the_root_are_merged() {
        let (root, other) = (|| Destination::Root, Destination::Ranks(Rank(9).into()));
        let frames = sent([
            (3, root(), "a".into()),
            (4, root(), "b".into()),
            (5, root(), "a".into()),
            (6, other, "a".into()),
        ]);
        let senders: Vec<Vec<u32>> = frames[0]
            .iter()
            .map(|packet| packet.from.iter().map(|rank| rank.0).collect())
            .collect();
        assert_eq!(senders, [vec![3, 5], vec![4], vec![6]]);
    }

    #[test]
    fn a_batch_is_cut_to_fit_frames_and_keeps_its_order() {
        let sizes = [1000, 1 << 20, 200_000, 200_000, 1000];
        let frames = sent(sizes.map(|size| (1, Destination::Root, vec![0; size].into())));
        assert!(
            frames
                .iter()
                .flatten()
                .map(|packet| packet.payload.len())
                .eq(sizes)
        );
        assert_eq!(frames.len(), 4);
    }
}
