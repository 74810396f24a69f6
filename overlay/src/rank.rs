//! Ranks, which number the nodes of an instance, and sets of them.

use std::fmt;
use std::ops::{BitAnd, BitOrAssign, Sub, SubAssign};

use bytes::Bytes;
use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// A node's slot in the roster, which fixes its proper place in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub u32);

impl Rank {
    /// The proper parent in a tree of this fanout; `None` stands for the root, whoever that is.
    pub fn proper_parent(self, fanout: u32) -> Option<Rank> {
        (self.0 / fanout).checked_sub(1).map(Rank)
    }

    /// This rank's proper ancestors below the root, nearest first.
    pub fn ancestors(self, fanout: u32) -> impl Iterator<Item = Rank> {
        std::iter::successors(self.proper_parent(fanout), move |rank| {
            rank.proper_parent(fanout)
        })
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// A set of ranks.
#[derive(Clone, Default, PartialEq)]
pub struct RankSet(RoaringBitmap);

impl RankSet {
    /// Adds `rank`, and says whether it was new.
    pub fn insert(&mut self, rank: Rank) -> bool {
        self.0.insert(rank.0)
    }

    /// Removes `rank`, and says whether it was there.
    pub fn remove(&mut self, rank: Rank) -> bool {
        self.0.remove(rank.0)
    }

    /// Whether `rank` is in the set.
    pub fn contains(&self, rank: Rank) -> bool {
        self.0.contains(rank.0)
    }

    /// How many ranks there are.
    pub fn len(&self) -> usize {
        self.0.len() as usize
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The highest rank.
    pub fn last(&self) -> Option<Rank> {
        self.0.max().map(Rank)
    }

    /// The ranks, in order.
    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().map(Rank)
    }
}

impl From<Rank> for RankSet {
    fn from(rank: Rank) -> Self {
        Self::from_iter([rank])
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        Self(ranks.into_iter().map(|rank| rank.0).collect())
    }
}

impl BitAnd for &RankSet {
    type Output = RankSet;
    fn bitand(self, other: Self) -> RankSet {
        RankSet(&self.0 & &other.0)
    }
}

impl Sub for &RankSet {
    type Output = RankSet;
    fn sub(self, other: Self) -> RankSet {
        RankSet(&self.0 - &other.0)
    }
}

impl BitOrAssign<&RankSet> for RankSet {
    fn bitor_assign(&mut self, other: &RankSet) {
        self.0 |= &other.0;
    }
}

impl SubAssign<&RankSet> for RankSet {
    fn sub_assign(&mut self, other: &RankSet) {
        self.0 -= &other.0;
    }
}

impl fmt::Debug for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter()).finish()
    }
}

/// In roaring's portable format, where consecutive ranks take four bytes in all.
impl Serialize for RankSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut compact, mut bytes) = (self.0.clone(), Vec::new());
        compact.optimize();
        compact
            .serialize_into(&mut bytes)
            .map_err(ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

/// roaring's own way asks to borrow the bytes, which ciborium grants only up to 4 KiB.
impl<'de> Deserialize<'de> for RankSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Bytes::deserialize(deserializer)?;
        let mut ranks = RoaringBitmap::deserialize_from(&bytes[..]).map_err(de::Error::custom)?;
        ranks.remove_run_compression();
        Ok(Self(ranks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_NODES, frame};

    #[test]
    fn a_set_of_any_size_and_shape_survives_its_encoding() {
        for step in [1, 2, 5, 20_000] {
            let ranks = RankSet::from_iter((0..MAX_NODES).step_by(step).map(Rank));
            let bytes = frame::encode(&ranks);
            assert_eq!(frame::decode::<RankSet>(&bytes).unwrap(), ranks);
            assert!(step > 1 || bytes.len() < 32, "{}", bytes.len());
        }
    }
}
