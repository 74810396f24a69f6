//! Makes the nodes for a set of keys, at a cost that follows what differs from the last set.

use std::collections::BTreeSet;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use imbl::OrdMap;

use super::node::{Draft, Payload};
use crate::state::{Map, changes};
use crate::{Blob, Hash};

type Key = Arc<str>;
/// The nodes of one height, by their first keys. They are the entries of the next height.
type Level = OrdMap<Key, Hash>;

#[derive(Default)]
pub(crate) struct Sealer {
    map: Map,
    /// From the leaves up.
    levels: Vec<Level>,
}

impl Sealer {
    /// The root for `map`. `keep` gets each node that the last index did not have.
    pub fn seal(&mut self, map: &Map, mut keep: impl FnMut(Blob)) -> Option<Hash> {
        let mut dirty: BTreeSet<Key> = changes(&self.map, map).map(|it| it.0.clone()).collect();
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
                    mend(level, height, below, dirty, &mut keep)
                }
                leaves => mend(&mut leaves[0], height, map, dirty, &mut keep),
            };
            if self.levels[height].len() <= 1 {
                self.levels.truncate(height + 1);
                break;
            }
        }
        self.levels.last()?.get_min().map(|&(_, root)| root)
    }

    /// Makes a node of the last index again.
    pub fn regenerate(&self, hash: Hash) -> Option<Blob> {
        self.levels.iter().enumerate().find_map(|(height, level)| {
            let (first, _) = level.iter().find(|&(_, &node)| node == hash)?;
            let node = match height {
                0 => node_from(height, &self.map, Included(first)),
                _ => node_from(height, &self.levels[height - 1], Included(first)),
            };
            node.map(|node| node.blob)
        })
    }
}

struct Cut {
    first: Key,
    blob: Blob,
    /// The first key of the next node.
    next: Option<Key>,
}

/// The node that begins with the first of `entries` from `start` on.
fn node_from<P: Payload>(
    height: usize,
    entries: &OrdMap<Key, P>,
    start: Bound<&Key>,
) -> Option<Cut> {
    let mut entries = entries.range::<_, Key>((start, Unbounded)).peekable();
    let (first, mut draft) = (entries.peek()?.0.clone(), Draft::new(height as u8));
    while let Some((key, payload)) = entries.next_if(|(key, _)| !draft.ends_before(key)) {
        draft.push(key, payload);
    }
    Some(Cut {
        first,
        blob: draft.finish(),
        next: entries.next().map(|(key, _)| key.clone()),
    })
}

/// Brings `level` in line with `entries`, of which the `dirty` have changed, and gives the keys
/// that have changed in it.
fn mend<P: Payload>(
    level: &mut Level,
    height: usize,
    entries: &OrdMap<Key, P>,
    mut dirty: BTreeSet<Key>,
    keep: &mut impl FnMut(Blob),
) -> BTreeSet<Key> {
    let mut changed = BTreeSet::new();
    while let Some(key) = dirty.first().cloned() {
        // From the node before, as the key may have begun one, and no longer does.
        let before = level.range::<_, Key>(..&key).next_back();
        let mut start = before.map(|(first, _)| first.clone());
        loop {
            let from = start.as_ref().map_or(Unbounded, Included);
            let cut = node_from(height, entries, from);
            let next = cut.as_ref().and_then(|cut| cut.next.clone());
            let span = (from, next.as_ref().map_or(Unbounded, Excluded));
            let covered = level.range::<_, Key>(span).map(|(first, _)| first);
            let is_stale = |&first: &&Key| cut.as_ref().is_none_or(|cut| cut.first != *first);
            for stale in Vec::from_iter(covered.filter(is_stale).cloned()) {
                level.remove(&stale);
                changed.insert(stale);
            }
            if let Some(Cut { first, blob, .. }) = cut
                && level.insert(first.clone(), blob.hash()) != Some(blob.hash())
            {
                changed.insert(first);
                keep(blob);
            }
            let Some(next) = next else { return changed };
            while dirty.first().is_some_and(|key| *key < next) {
                dirty.pop_first();
            }
            // From a boundary that was one before, all is as it was up to the next dirty key.
            if level.contains_key(&next) && dirty.first() != Some(&next) && next > key {
                break;
            }
            start = Some(next);
        }
    }
    changed
}
