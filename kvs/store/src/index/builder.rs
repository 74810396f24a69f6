//! Builds the index nodes for a set of keys. The cost depends on how much has changed since the last build.

use std::collections::BTreeSet;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use imbl::OrdMap;

use super::node::{Payload, take_node};
use crate::state::{KeyMap, changed_keys};
use crate::{Blob, Hash};

type Key = Arc<str>;
/// The hashes of all index nodes of one height, by each node's first key. These pairs are the entries of the
/// nodes one level up.
type Level = OrdMap<Key, Hash>;

/// Remembers the last index that it built, so that the next build makes only the nodes that differ.
#[derive(Default)]
pub(crate) struct IndexBuilder {
    /// The keys and values of the last build.
    map: KeyMap,
    /// The levels of the last index, from the leaves up.
    levels: Vec<Level>,
}

impl IndexBuilder {
    /// Builds the index of `map`, and returns its root. `keep` is called with each node that the last index
    /// lacked.
    pub fn build(&mut self, map: &KeyMap, mut keep: impl FnMut(Blob)) -> Option<Hash> {
        let mut dirty =
            BTreeSet::from_iter(changed_keys(&self.map, map).map(|(key, _)| key.clone()));
        self.map = map.clone();
        for height in 0.. {
            let is_new = height == self.levels.len();
            if is_new {
                self.levels.push(Level::new());
            }
            dirty = match &mut self.levels[..=height] {
                [.., below, level] => {
                    if is_new {
                        dirty = below.keys().cloned().collect();
                    }
                    update_level(level, height, below, dirty, &mut keep)
                }
                leaves => update_level(&mut leaves[0], height, map, dirty, &mut keep),
            };
            if self.levels[height].len() <= 1 {
                self.levels.truncate(height + 1);
                break;
            }
        }
        self.levels.last()?.get_min().map(|&(_, root)| root)
    }

    /// Rebuilds the node with this hash, if the last index has one.
    pub fn regenerate(&self, hash: Hash) -> Option<Blob> {
        self.levels.iter().enumerate().find_map(|(height, level)| {
            let (first, _) = level.iter().find(|&(_, &node)| node == hash)?;
            let node = match height {
                0 => build_node(height, &self.map, Included(first)),
                _ => build_node(height, &self.levels[height - 1], Included(first)),
            };
            node.map(|node| node.blob)
        })
    }
}

struct BuiltNode {
    first_key: Key,
    blob: Blob,
    /// The first key of the next node.
    next_key: Option<Key>,
}

/// Builds the node that begins with the first of `entries` at or after `start`, if there is such an entry.
fn build_node<P: Payload>(
    height: usize,
    entries: &OrdMap<Key, P>,
    start: Bound<&Key>,
) -> Option<BuiltNode> {
    let mut entries = entries.range::<_, Key>((start, Unbounded)).peekable();
    Some(BuiltNode {
        first_key: entries.peek()?.0.clone(),
        blob: take_node(height as u8, &mut entries),
        next_key: entries.next().map(|(key, _)| key.clone()),
    })
}

/// Updates `level` to match `entries`, in which the keys in `dirty` have changed. Returns the keys that have
/// changed in `level`, which are the dirty keys for the level above.
///
/// Where a node ends depends only on the entries from its first key on. So a change moves node boundaries
/// only until a new node ends where an old one began. The outer loop finds the next dirty key, and the inner
/// loop rebuilds nodes from there until the boundaries agree again.
///
/// For example, `d` is removed and `e` does not begin a node:
///
/// ```text
/// old nodes   [a b c] [d e] [f g] [h i]
/// new nodes   [a b c e]     [f g] [h i]
/// ```
///
/// One node is built, from `a`. It covers the old node at `d`, which is removed. It ends at `f`, where an old
/// node begins, so the rest is kept. The returned keys are `a` and `d`.
fn update_level<P: Payload>(
    level: &mut Level,
    height: usize,
    entries: &OrdMap<Key, P>,
    mut dirty: BTreeSet<Key>,
    keep: &mut impl FnMut(Blob),
) -> BTreeSet<Key> {
    let mut changed = BTreeSet::new();
    while let Some(key) = dirty.first().cloned() {
        // Start at the previous node: if `key` used to begin a node, that node's entries may now belong to
        // the previous one.
        let before = level.range::<_, Key>(..&key).next_back();
        let mut start = before.map(|(first, _)| first.clone());
        loop {
            let from = start.as_ref().map_or(Unbounded, Included);
            let built = build_node(height, entries, from);
            let next = built.as_ref().and_then(|node| node.next_key.clone());
            // The new node replaces all old nodes that begin in its span. An old node with the same first key
            // is overwritten instead of removed, so that it counts as changed only if its hash differs.
            let span = (from, next.as_ref().map_or(Unbounded, Excluded));
            let covered = level.range::<_, Key>(span).map(|(first, _)| first);
            let first_key = built.as_ref().map(|node| &node.first_key);
            let is_stale = |&first: &&Key| first_key != Some(first);
            for stale in Vec::from_iter(covered.filter(is_stale).cloned()) {
                level.remove(&stale);
                changed.insert(stale);
            }
            if let Some(node) = built
                && level.insert(node.first_key.clone(), node.blob.hash()) != Some(node.blob.hash())
            {
                changed.insert(node.first_key);
                keep(node.blob);
            }
            let Some(next) = next else { return changed };
            // The nodes built so far account for every dirty key before `next`.
            while dirty.first().is_some_and(|key| *key < next) {
                dirty.pop_first();
            }
            // If an old node began at `next` too, the old nodes are valid up to the next dirty key.
            // Do not stop if `next` itself is dirty: the outer loop would go back to the node just built.
            if level.contains_key(&next) && dirty.first() != Some(&next) && next > key {
                break;
            }
            start = Some(next);
        }
    }
    changed
}
