//! Each node's neighbours in the mesh. The nodes that are up are ordered on three rings, each by a different
//! hash of their ids. A node's neighbours are the nodes next to it on each ring.

use banyan_base::NodeId;

use crate::MemberList;

const RINGS: usize = 3;

/// The node after and the node before a given node, on each ring.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    successors: [Option<NodeId>; RINGS],
    predecessors: [Option<NodeId>; RINGS],
}

impl Neighbours {
    pub fn of(node: NodeId, member_list: &MemberList) -> Self {
        let mut nearest = [[None; 2]; RINGS];
        let members = member_list.iter();
        for (other, _) in members.filter(|&(other, member)| member.up && other != node) {
            for (ring, sides) in nearest.iter_mut().enumerate() {
                let clockwise = ring_position(ring, other).wrapping_sub(ring_position(ring, node));
                for (side, distance) in sides.iter_mut().zip([clockwise, clockwise.wrapping_neg()])
                {
                    if side.is_none_or(|(best, _)| distance < best) {
                        *side = Some((distance, other));
                    }
                }
            }
        }
        let side = |side: usize| nearest.map(|sides| sides[side].map(|(_, node)| node));
        Self {
            successors: side(0),
            predecessors: side(1),
        }
    }

    /// The node to probe on this tick. Each tick uses the next ring, and all nodes have the same tick count,
    /// so all use the same ring and each node is probed once per tick.
    pub fn successor(&self, tick: u64) -> Option<NodeId> {
        self.successors[(tick % RINGS as u64) as usize]
    }

    /// All neighbours, without duplicates.
    pub fn all(&self) -> Vec<NodeId> {
        let sides = self.successors.into_iter().chain(self.predecessors);
        let mut all = Vec::from_iter(sides.flatten());
        all.sort();
        all.dedup();
        all
    }
}

fn ring_position(ring: usize, node: NodeId) -> u64 {
    splitmix64(((ring as u64) << 32) | u64::from(node.0))
}

/// SplitMix64's output function. It is part of the protocol: all agents must see the same rings.
pub fn splitmix64(value: u64) -> u64 {
    let mut x = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::{ClusterMember, Contact, PeerId};

    proptest! {
        #[test]
        fn on_each_tick_every_node_that_is_up_is_probed_once(
            mut up in vec(any::<bool>(), 0..40),
            tick in 0..9_u64,
        ) {
            up.extend([true, true]);
            let contact = Contact {
                peer: PeerId([1; 32]),
                boot: 1,
                address: ([127, 0, 0, 1], 7475).into(),
            };
            let mut member_list = MemberList::default();
            for (id, &up) in (0..).zip(&up) {
                member_list.set(
                    NodeId(id),
                    Some(ClusterMember {
                        name: String::new(),
                        contact,
                        up,
                        voter: false,
                    }),
                );
            }
            let nodes: Vec<_> = member_list
                .iter()
                .filter(|(_, member)| member.up)
                .map(|(node, _)| node)
                .collect();
            let mut probed = Vec::new();
            for &node in &nodes {
                let target = Neighbours::of(node, &member_list).successor(tick).unwrap();
                prop_assert!(Neighbours::of(target, &member_list).all().contains(&node));
                probed.push(target);
            }
            probed.sort();
            prop_assert_eq!(probed, nodes);
        }
    }
}
