//! Walks from blobs to the blobs that they name, to find which are needed and to load the keys of an index.

use std::collections::BTreeSet;

use super::StateImage;
use crate::index::IndexNode;
use crate::{Blob, Hash, Keys, Value, user_prefix};

/// A blob that must be kept, and how to find the blobs that it names. The same bytes can be, say, both an
/// index node and a value, so one hash can appear in several variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BlobRef {
    IndexNode(Hash),
    /// An index node under which only the keys of the user with this uid are needed.
    UserIndexNode(Hash, u32),
    /// The list of a value's chunks.
    ChunkList(Hash),
    /// A concatenation of the hashes of other blobs.
    BlobList(Hash),
    /// A blob that names no others.
    Blob(Hash),
}

impl BlobRef {
    pub fn of(value: &Value) -> Option<Self> {
        match *value {
            Value::Inline(_) => None,
            Value::Chunk { hash, .. } => Some(Self::Blob(hash)),
            Value::Chunks { list, .. } => Some(Self::ChunkList(list)),
        }
    }

    fn hash(self) -> Hash {
        match self {
            Self::IndexNode(hash)
            | Self::UserIndexNode(hash, _)
            | Self::ChunkList(hash)
            | Self::BlobList(hash)
            | Self::Blob(hash) => hash,
        }
    }
}

/// The hashes of all blobs that are reachable from `image`. A blob that `read` cannot return is included, but
/// the blobs that it names are not found.
pub(super) fn reachable_blobs(
    image: &dyn StateImage,
    mut read: impl FnMut(Hash) -> Option<Blob>,
) -> BTreeSet<Hash> {
    let mut to_visit = image.store().blob_refs();
    to_visit.extend(image.blobs().into_iter().map(BlobRef::Blob));
    to_visit.extend(image.blob_lists().into_iter().map(BlobRef::BlobList));
    let mut seen = BTreeSet::new();
    while let Some(blob_ref) = to_visit.pop() {
        if seen.insert(blob_ref)
            && !matches!(blob_ref, BlobRef::Blob(_))
            && let Some(blob) = read(blob_ref.hash())
        {
            match (blob_ref, IndexNode::parse(blob.bytes())) {
                (BlobRef::BlobList(_), _) => {
                    to_visit.extend(Hash::all_in(blob.bytes()).map(BlobRef::Blob))
                }
                (BlobRef::ChunkList(list), _) => {
                    to_visit.extend(list.chunks(blob.bytes()).map(BlobRef::Blob))
                }
                (BlobRef::UserIndexNode(_, uid), Some(node)) => {
                    to_visit.extend(user_refs(node, uid))
                }
                (_, Some(IndexNode::Inner(children))) => {
                    to_visit.extend(children.iter().map(|&(_, child)| BlobRef::IndexNode(child)))
                }
                (_, Some(IndexNode::Leaf(entries))) => {
                    to_visit.extend(entries.iter().filter_map(|(_, value)| BlobRef::of(value)))
                }
                (_, None) => {}
            }
        }
    }
    seen.into_iter().map(BlobRef::hash).collect()
}

/// The children or values of `node` that a listing of the user's keys can reach.
fn user_refs(node: IndexNode, uid: u32) -> Vec<BlobRef> {
    let prefix = user_prefix(uid);
    match node {
        IndexNode::Leaf(entries) => {
            let own = entries.iter().filter(|(key, _)| key.starts_with(&prefix));
            own.filter_map(|(_, value)| BlobRef::of(value)).collect()
        }
        IndexNode::Inner(children) => {
            let start = children.partition_point(|(first, _)| **first <= *prefix);
            children[start.saturating_sub(1)..]
                .iter()
                .take_while(|(first, _)| **first <= *prefix || first.starts_with(&prefix))
                .map(|&(_, child)| BlobRef::UserIndexNode(child, uid))
                .collect()
        }
    }
}

/// Loads the keys from the index under the root of `unloaded`. If an index node cannot be read, its keys are
/// left out and its hash is added to `missing`.
pub(super) fn load_keys(
    unloaded: &Keys,
    mut read: impl FnMut(Hash) -> Option<Blob>,
    missing: &mut Vec<Hash>,
) -> Keys {
    let mut keys = Keys::default();
    let mut nodes = Vec::from_iter(unloaded.root.get().flatten());
    while let Some(hash) = nodes.pop() {
        let blob = read(hash);
        let bytes = blob.as_ref().map(|blob| &blob.bytes()[..]);
        match bytes.and_then(IndexNode::parse) {
            Some(IndexNode::Inner(children)) => {
                nodes.extend(children.iter().rev().map(|child| child.1))
            }
            Some(IndexNode::Leaf(entries)) => {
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
