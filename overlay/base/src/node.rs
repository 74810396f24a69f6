//! Node ids, which number the nodes of an instance, and sets of them.

use std::fmt;
use std::ops::{BitAnd, BitOrAssign, Sub, SubAssign};

use bytes::Bytes;
use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// The number of a node in its instance. It indexes the member list, and fixes the node's ideal place in
/// the tree. Ids from [`Self::REMOTE_CLIENT`] up are placeholders, used by jobs that involve other instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The placeholder for the node of a remote job's client, which is in another instance.
    pub const REMOTE_CLIENT: Self = Self((1 << 30) - 1);

    /// The placeholder for the node at `position` in a job's layout, in whichever instance that node is.
    pub fn from_position(position: u32) -> Self {
        Self((1 << 30) | position)
    }

    /// The position that was given to [`Self::from_position`], or `None` for any other id.
    pub fn position(self) -> Option<u32> {
        self.0.checked_sub(1 << 30)
    }

    /// Whether this id is a placeholder. It has a meaning only within one job, and only the leader knows
    /// where to send a message for it.
    pub fn is_remote(self) -> bool {
        self >= Self::REMOTE_CLIENT
    }

    /// The node's ideal parent, `id / fanout - 1`. Returns `None` for an id below `fanout`, whose ideal
    /// parent is the root (the current leader).
    pub fn ideal_parent(self, fanout: u32) -> Option<NodeId> {
        (self.0 / fanout).checked_sub(1).map(NodeId)
    }

    /// The node's ideal parent, that node's ideal parent and so on. The root is left out.
    pub fn ancestors(self, fanout: u32) -> impl Iterator<Item = NodeId> {
        let parent = move |node: &NodeId| node.ideal_parent(fanout);
        std::iter::successors(parent(&self), parent)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.0)
    }
}

/// A set of node ids.
#[derive(Clone, Default, PartialEq)]
pub struct NodeSet(RoaringBitmap);

impl NodeSet {
    /// Adds `node`, and returns whether it was new.
    pub fn insert(&mut self, node: NodeId) -> bool {
        self.0.insert(node.0)
    }

    /// Removes `node`, and returns whether it was in the set.
    pub fn remove(&mut self, node: NodeId) -> bool {
        self.0.remove(node.0)
    }

    /// Whether `node` is in the set.
    pub fn contains(&self, node: NodeId) -> bool {
        self.0.contains(node.0)
    }

    /// The number of nodes in the set.
    pub fn len(&self) -> usize {
        self.0.len() as usize
    }

    /// Whether the set has no nodes.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The highest id in the set.
    pub fn last(&self) -> Option<NodeId> {
        self.0.max().map(NodeId)
    }

    /// The ids, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.0.iter().map(NodeId)
    }
}

impl From<NodeId> for NodeSet {
    fn from(node: NodeId) -> Self {
        Self::from_iter([node])
    }
}

impl FromIterator<NodeId> for NodeSet {
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        Self(nodes.into_iter().map(|node| node.0).collect())
    }
}

impl BitAnd for &NodeSet {
    type Output = NodeSet;
    fn bitand(self, other: Self) -> NodeSet {
        NodeSet(&self.0 & &other.0)
    }
}

impl Sub for &NodeSet {
    type Output = NodeSet;
    fn sub(self, other: Self) -> NodeSet {
        NodeSet(&self.0 - &other.0)
    }
}

impl BitOrAssign<&NodeSet> for NodeSet {
    fn bitor_assign(&mut self, other: &NodeSet) {
        self.0 |= &other.0;
    }
}

impl SubAssign<&NodeSet> for NodeSet {
    fn sub_assign(&mut self, other: &NodeSet) {
        self.0 -= &other.0;
    }
}

impl fmt::Debug for NodeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter()).finish()
    }
}

/// Writes roaring's portable format, in which a run of consecutive ids takes four bytes.
impl Serialize for NodeSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut compact, mut bytes) = (self.0.clone(), Vec::new());
        compact.optimize();
        compact
            .serialize_into(&mut bytes)
            .map_err(ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

/// roaring's own `Deserialize` borrows the bytes, which ciborium allows only up to 4 KiB. This one copies.
impl<'de> Deserialize<'de> for NodeSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Bytes::deserialize(deserializer)?;
        let mut bitmap = RoaringBitmap::deserialize_from(&bytes[..]).map_err(de::Error::custom)?;
        bitmap.remove_run_compression();
        Ok(Self(bitmap))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cbor;

    const MAX_NODES: u32 = 1 << 16;

    #[test]
    fn a_set_of_any_size_and_shape_survives_its_encoding() {
        for step in [1, 2, 5, 20_000] {
            let nodes = NodeSet::from_iter((0..MAX_NODES).step_by(step).map(NodeId));
            let bytes = cbor::encode(&nodes);
            assert_eq!(cbor::decode::<NodeSet>(&bytes).unwrap(), nodes);
            assert!(step > 1 || bytes.len() < 32, "{}", bytes.len());
        }
    }
}
