//! Looks up and lists the keys under a root. The caller supplies `fetch`, which returns the index node with a
//! given hash, or else starts to fetch that node.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::node::{IndexNode, Payload, seek};
use crate::{Hash, Lookup, Value};

/// A listing takes no further key once it has this many bytes, counting [`ENVELOPE_BYTES`] more for each key.
const PAGE_BYTES: usize = 256 << 10;
const ENVELOPE_BYTES: usize = 64;
/// A listing starts to fetch up to this many missing index nodes before it returns `Lookup::Pending`.
const READ_AHEAD: usize = 32;

/// One page of keys and their values, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// The keys and their values.
    pub entries: Vec<(String, Value)>,
    /// Whether more keys with the prefix follow this page.
    pub more: bool,
}

/// The value of `key` in the index under `root`. A malformed node is reported as [`Lookup::Lost`].
pub fn find(
    root: Option<Hash>,
    key: &str,
    fetch: &mut impl FnMut(Hash) -> Lookup<Bytes>,
) -> Lookup<Option<Value>> {
    let Some(hash) = root else {
        return Lookup::Ready(None);
    };
    fetch(hash).and_then(|bytes| {
        let found = seek(&bytes, key).and_then(|place| match place {
            (0, Some((found_key, value))) if found_key == key.as_bytes() => {
                Some(Lookup::Ready(Some(Value::read(value)?)))
            }
            (0, _) | (_, None) => Some(Lookup::Ready(None)),
            (_, Some((_, child))) => Some(find(Some(Hash::read(child)?), key, fetch)),
        });
        found.unwrap_or(Lookup::Lost(hash))
    })
}

/// The keys that begin with `prefix` and come after `after`, as many as fit one message.
pub fn list(
    root: Option<Hash>,
    prefix: &str,
    after: &str,
    fetch: &mut impl FnMut(Hash) -> Lookup<Bytes>,
) -> Lookup<Listing> {
    let mut walk = ListingWalk {
        prefix,
        after,
        listing: Listing::default(),
        bytes: 0,
        pending_nodes: 0,
    };
    match root.map_or(Ok(()), |root| walk.visit(root, fetch)) {
        Err(hash) => Lookup::Lost(hash),
        Ok(()) if walk.pending_nodes > 0 => Lookup::Pending,
        Ok(()) => Lookup::Ready(walk.listing),
    }
}

/// The state of [`list`] while it walks the index depth first.
struct ListingWalk<'a> {
    prefix: &'a str,
    after: &'a str,
    listing: Listing,
    bytes: usize,
    pending_nodes: usize,
}

impl ListingWalk<'_> {
    /// Lists the keys under the node `hash`. The error is the hash of a node that is lost or malformed.
    fn visit(
        &mut self,
        hash: Hash,
        fetch: &mut impl FnMut(Hash) -> Lookup<Bytes>,
    ) -> Result<(), Hash> {
        let bytes = match fetch(hash) {
            Lookup::Ready(bytes) => bytes,
            Lookup::Lost(hash) => return Err(hash),
            Lookup::Pending => {
                self.pending_nodes += 1;
                return Ok(());
            }
        };
        match IndexNode::parse(&bytes).ok_or(hash)? {
            IndexNode::Leaf(entries) => entries
                .into_iter()
                .for_each(|(key, value)| self.add_entry(key, value)),
            IndexNode::Inner(children) => {
                let lowest = self.prefix.max(self.after);
                let start = children.partition_point(|(first, _)| *first <= lowest);
                for &(first, child) in &children[start.saturating_sub(1)..] {
                    let is_past = first > self.prefix && !first.starts_with(self.prefix);
                    if is_past || self.listing.more || self.pending_nodes >= READ_AHEAD {
                        break;
                    }
                    self.visit(child, fetch)?;
                }
            }
        }
        Ok(())
    }

    fn add_entry(&mut self, key: &str, value: Value) {
        if key <= self.after || !key.starts_with(self.prefix) {
            return;
        }
        self.listing.more = self.bytes >= PAGE_BYTES;
        if !self.listing.more {
            self.bytes += ENVELOPE_BYTES + key.len() + value.inline_bytes();
            self.listing.entries.push((key.into(), value));
        }
    }
}
