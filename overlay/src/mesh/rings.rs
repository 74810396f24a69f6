//! Who is next to whom.

use crate::{Rank, Roster};

pub const RINGS: usize = 3;

/// The nodes on either side of one node, on each hashed ring over those that are up.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    successors: [Option<Rank>; RINGS],
    predecessors: [Option<Rank>; RINGS],
}

impl Neighbours {
    pub fn of(rank: Rank, roster: &Roster) -> Self {
        let mut nearest = [[None; 2]; RINGS];
        for (other, _) in roster
            .iter()
            .filter(|&(other, member)| member.up && other != rank)
        {
            for (ring, sides) in nearest.iter_mut().enumerate() {
                let ahead = position(ring, other).wrapping_sub(position(ring, rank));
                for (side, distance) in sides.iter_mut().zip([ahead, ahead.wrapping_neg()]) {
                    if side.is_none_or(|(best, _)| distance < best) {
                        *side = Some((distance, other));
                    }
                }
            }
        }
        let side = |side: usize| nearest.map(|sides| sides[side].map(|(_, rank)| rank));
        Self {
            successors: side(0),
            predecessors: side(1),
        }
    }

    /// Whom to probe on this beat. All nodes count alike, so each is probed once a beat.
    pub fn successor(&self, beat: u64) -> Option<Rank> {
        self.successors[(beat % RINGS as u64) as usize]
    }

    /// Each neighbour once.
    pub fn all(&self) -> Vec<Rank> {
        let mut all: Vec<_> = self
            .successors
            .iter()
            .chain(&self.predecessors)
            .flatten()
            .copied()
            .collect();
        all.sort();
        all.dedup();
        all
    }
}

fn position(ring: usize, rank: Rank) -> u64 {
    scramble(((ring as u64) << 32) | u64::from(rank.0))
}

/// SplitMix64's output function. It is part of the protocol: all agents must see the same rings.
pub fn scramble(value: u64) -> u64 {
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
    use crate::{Contact, Member, PeerId};

    proptest! {
        #[test]
        fn on_each_beat_every_node_that_is_up_is_probed_once(
            mut up in vec(any::<bool>(), 0..40),
            beat in 0..9_u64,
        ) {
            up.extend([true, true]);
            let contact = Contact {
                peer: PeerId([1; 32]),
                boot: 1,
                address: ([127, 0, 0, 1], 7475).into(),
            };
            let mut roster = Roster::default();
            for (rank, &up) in (0..).zip(&up) {
                roster.set(
                    Rank(rank),
                    Some(Member {
                        name: String::new(),
                        contact,
                        up,
                        voter: false,
                    }),
                );
            }
            let ranks: Vec<_> = roster
                .iter()
                .filter(|(_, member)| member.up)
                .map(|(rank, _)| rank)
                .collect();
            let mut probed = Vec::new();
            for &rank in &ranks {
                let target = Neighbours::of(rank, &roster).successor(beat).unwrap();
                prop_assert!(Neighbours::of(target, &roster).all().contains(&rank));
                probed.push(target);
            }
            probed.sort();
            prop_assert_eq!(probed, ranks);
        }
    }
}
