//! Packets, which carry payloads through the tree, and the queue in which they wait to cross one edge.

use std::collections::BTreeMap;

use banyan_base::NodeSet;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::message::Message;

/// A message takes no further packet that would bring it past this size.
const BATCH_BYTES: usize = 256 << 10;
/// Equal payloads for the root are merged into one packet only if they are at most this long.
const MAX_MERGED_BYTES: usize = 512;

/// Where a packet goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Destination {
    /// The root of the tree, whichever node leads.
    Root,
    /// Each of these nodes.
    #[serde(rename = "Ranks")]
    Nodes(NodeSet),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packet {
    /// The senders. There are several if equal payloads for the root were merged on the way.
    pub from: NodeSet,
    pub to: Destination,
    pub payload: Bytes,
}

impl Packet {
    /// An upper bound on the packet's encoded size.
    fn size(&self) -> usize {
        let to = match &self.to {
            Destination::Root => 0,
            Destination::Nodes(nodes) => nodes.len(),
        };
        self.payload.len() + 2 * (self.from.len() + to) + 96
    }
}

/// The packets that have been queued for the parent, or for one child, since the last flush.
#[derive(Default)]
pub struct HopQueue {
    control: Vec<Packet>,
    bulk: Vec<Packet>,
    /// The index in `control` of each short payload for the root, so that an equal one can be merged with it.
    mergeable: BTreeMap<Bytes, usize>,
}

impl HopQueue {
    pub fn is_empty(&self) -> bool {
        self.control.is_empty() && self.bulk.is_empty()
    }

    pub fn push(&mut self, packet: Packet, bulk: bool) {
        if bulk {
            return self.bulk.push(packet);
        }
        if matches!(packet.to, Destination::Root) && packet.payload.len() <= MAX_MERGED_BYTES {
            let entry = self.mergeable.entry(packet.payload.clone());
            let index = *entry.or_insert(self.control.len());
            if let Some(equal) = self.control.get_mut(index) {
                return equal.from |= &packet.from;
            }
        }
        self.control.push(packet);
    }

    /// Empties the queue into as few messages as `BATCH_BYTES` allows.
    pub fn drain(&mut self, upward: bool, mut send: impl FnMut(Message)) {
        let Self { control, bulk, .. } = std::mem::take(self);
        for (queue, bulk) in [(control, false), (bulk, true)] {
            let message = |packets| Message::Packets {
                upward,
                bulk,
                packets,
            };
            let (mut packets, mut size) = (Vec::new(), 0);
            for packet in queue {
                if size > 0 && size + packet.size() > BATCH_BYTES {
                    send(message(std::mem::take(&mut packets)));
                    size = 0;
                }
                size += packet.size();
                packets.push(packet);
            }
            if size > 0 {
                send(message(packets));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use banyan_base::{NodeId, cbor};

    use super::*;

    fn sent(packets: impl IntoIterator<Item = (u32, Destination, Bytes)>) -> Vec<Vec<Packet>> {
        let (mut queue, mut frames) = (HopQueue::default(), Vec::new());
        for (from, to, payload) in packets {
            queue.push(
                Packet {
                    from: NodeId(from).into(),
                    to,
                    payload,
                },
                false,
            );
        }
        queue.drain(true, |message| {
            assert!(cbor::encode(&message).len() <= cbor::MAX_FRAME_BYTES);
            if let Message::Packets { packets, .. } = message {
                frames.push(packets);
            }
        });
        frames
    }

    #[test]
    fn only_equal_reports_for_the_root_are_merged() {
        let (root, other) = (|| Destination::Root, Destination::Nodes(NodeId(9).into()));
        let frames = sent([
            (3, root(), "a".into()),
            (4, root(), "b".into()),
            (5, root(), "a".into()),
            (6, other, "a".into()),
        ]);
        let senders: Vec<Vec<u32>> = frames[0]
            .iter()
            .map(|packet| packet.from.iter().map(|node| node.0).collect())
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
