//! Following blobs to the blobs that they name.

use std::collections::BTreeSet;

use crate::index::Node;
use crate::{Blob, Hash, Keys, Value, home_of};

/// A blob that must be kept, and how to read it. One blob can be read in several ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Node(Hash),
    /// An index node, for the sake of this user's keys alone.
    Home(Hash, u32),
    /// The list of a value's chunks.
    Chunks(Hash),
    List(Hash),
    Blob(Hash),
}

impl Need {
    pub fn of(value: &Value) -> Option<Self> {
        match *value {
            Value::Inline(_) => None,
            Value::Chunk { hash, .. } => Some(Self::Blob(hash)),
            Value::Chunks { list, .. } => Some(Self::Chunks(list)),
        }
    }

    fn hash(self) -> Hash {
        match self {
            Self::Node(hash)
            | Self::Home(hash, _)
            | Self::Chunks(hash)
            | Self::List(hash)
            | Self::Blob(hash) => hash,
        }
    }
}

/// Every blob that `needs` lead to, as far as `read` gives those on the way.
pub(super) fn reach(
    mut needs: Vec<Need>,
    mut read: impl FnMut(Hash) -> Option<Blob>,
) -> BTreeSet<Hash> {
    let mut seen = BTreeSet::new();
    while let Some(need) = needs.pop() {
        if seen.insert(need)
            && !matches!(need, Need::Blob(_))
            && let Some(blob) = read(need.hash())
        {
            match (need, Node::parse(blob.bytes())) {
                (Need::List(_), _) => needs.extend(Hash::all_in(blob.bytes()).map(Need::Blob)),
                (Need::Chunks(list), _) => needs.extend(list.chunks(blob.bytes()).map(Need::Blob)),
                (Need::Home(_, uid), Some(node)) => needs.extend(at_home(node, uid)),
                (_, Some(Node::Inner(children))) => {
                    needs.extend(children.into_iter().map(|(_, child)| Need::Node(child)))
                }
                (_, Some(Node::Leaf(entries))) => {
                    needs.extend(entries.iter().filter_map(|(_, value)| Need::of(value)))
                }
                (_, None) => {}
            }
        }
    }
    seen.into_iter().map(Need::hash).collect()
}

/// What a listing of the user's keys can reach from `node`.
fn at_home(node: Node, uid: u32) -> Vec<Need> {
    let home = home_of(uid);
    match node {
        Node::Leaf(entries) => {
            let own = entries.iter().filter(|(key, _)| key.starts_with(&home));
            own.filter_map(|(_, value)| Need::of(value)).collect()
        }
        Node::Inner(children) => {
            let start = children.partition_point(|(first, _)| **first <= *home);
            children[start.saturating_sub(1)..]
                .iter()
                .take_while(|(first, _)| **first <= *home || first.starts_with(&home))
                .map(|&(_, child)| Need::Home(child, uid))
                .collect()
        }
    }
}

/// Reads the keys under their root. Those of a node that cannot be read are left out, and the
/// node is added to `missing`.
pub(super) fn load(
    unloaded: &Keys,
    mut read: impl FnMut(Hash) -> Option<Blob>,
    missing: &mut Vec<Hash>,
) -> Keys {
    let mut keys = Keys::default();
    let mut nodes = Vec::from_iter(unloaded.root.get().flatten());
    while let Some(hash) = nodes.pop() {
        let blob = read(hash);
        match blob.as_ref().and_then(|blob| Node::parse(blob.bytes())) {
            Some(Node::Inner(children)) => nodes.extend(children.iter().rev().map(|it| it.1)),
            Some(Node::Leaf(entries)) => {
                for (key, value) in entries {
                    keys.set(key.into(), Some(value));
                }
            }
            None => missing.push(hash),
        }
    }
    if missing.is_empty() {
        keys.root = unloaded.root.clone();
    }
    keys
}
