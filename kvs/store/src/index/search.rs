//! Reading under a root. `fetch` gives a blob, or sets about getting it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::node::{Node, Payload, seek};
use crate::{Hash, Lookup, Value};

/// A listing takes no further key once it has this much, counting each key's envelope.
const PAGE_BYTES: usize = 256 << 10;
const ENVELOPE_BYTES: usize = 64;
/// A listing asks for up to this many nodes before it waits for them.
const READ_AHEAD: usize = 32;

/// Some keys and their values, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// The keys and their values.
    pub entries: Vec<(String, Value)>,
    /// Whether more keys have the prefix.
    pub more: bool,
}

/// The value of `key`.
pub fn find(
    root: Option<Hash>,
    key: &str,
    fetch: &mut impl FnMut(Hash) -> Lookup<Bytes>,
) -> Lookup<Option<Value>> {
    let Some(hash) = root else {
        return Lookup::Here(None);
    };
    fetch(hash).and_then(|bytes| {
        let found = seek(&bytes, key).and_then(|place| match place {
            (0, Some((at, value))) if at == key.as_bytes() => {
                Some(Lookup::Here(Some(Value::read(value)?)))
            }
            (0, _) | (_, None) => Some(Lookup::Here(None)),
            (_, Some((_, child))) => Some(find(Some(Hash::read(child)?), key, fetch)),
        });
        found.unwrap_or(Lookup::Gone(hash))
    })
}

/// The keys that begin with `prefix` and come after `after`, as many as suit one message.
pub fn list(
    root: Option<Hash>,
    prefix: &str,
    after: &str,
    fetch: &mut impl FnMut(Hash) -> Lookup<Bytes>,
) -> Lookup<Listing> {
    let mut walk = Walk {
        prefix,
        after,
        listing: Listing::default(),
        bytes: 0,
        awaited: 0,
    };
    match root.map_or(Ok(()), |root| walk.visit(root, fetch)) {
        Err(hash) => Lookup::Gone(hash),
        Ok(()) if walk.awaited > 0 => Lookup::Coming,
        Ok(()) => Lookup::Here(walk.listing),
    }
}

struct Walk<'a> {
    prefix: &'a str,
    after: &'a str,
    listing: Listing,
    bytes: usize,
    awaited: usize,
}

impl Walk<'_> {
    /// The error is a node that cannot be had.
    fn visit(
        &mut self,
        hash: Hash,
        fetch: &mut impl FnMut(Hash) -> Lookup<Bytes>,
    ) -> Result<(), Hash> {
        let bytes = match fetch(hash) {
            Lookup::Here(bytes) => bytes,
            Lookup::Gone(hash) => return Err(hash),
            Lookup::Coming => {
                self.awaited += 1;
                return Ok(());
            }
        };
        match Node::parse(&bytes).ok_or(hash)? {
            Node::Leaf(entries) => entries.into_iter().for_each(|(key, it)| self.take(key, it)),
            Node::Inner(children) => {
                let lowest = self.prefix.max(self.after);
                let start = children.partition_point(|(first, _)| *first <= lowest);
                for &(first, child) in &children[start.saturating_sub(1)..] {
                    let is_past = first > self.prefix && !first.starts_with(self.prefix);
                    if is_past || self.listing.more || self.awaited >= READ_AHEAD {
                        break;
                    }
                    self.visit(child, fetch)?;
                }
            }
        }
        Ok(())
    }

    fn take(&mut self, key: &str, value: Value) {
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
