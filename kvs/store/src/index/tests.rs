use std::collections::BTreeMap;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::state::KeyMap;
use crate::{Hash, Lookup, MAX_INLINE_BYTES, MAX_KEY_BYTES, Value};

/// An index that is kept up to date edit by edit, with every node that it ever had.
#[derive(Default)]
struct Index {
    map: KeyMap,
    builder: IndexBuilder,
    blobs: BTreeMap<Hash, Bytes>,
    root: Option<Hash>,
}

type Edit = (String, Option<Value>);

impl Index {
    fn of(edits: impl IntoIterator<Item = Edit>) -> Self {
        let mut index = Self::default();
        index.edit(edits);
        index
    }

    /// Applies the edits, and returns how many new nodes they made.
    fn edit(&mut self, edits: impl IntoIterator<Item = Edit>) -> usize {
        for (key, value) in edits {
            match value {
                Some(value) => self.map.insert(key.into(), value),
                None => self.map.remove(&*key),
            };
        }
        let mut made = 0;
        self.root = self.builder.build(&self.map, |node| {
            made += 1;
            self.blobs.insert(node.hash(), node.bytes().clone());
        });
        made
    }

    fn fetch(&self) -> impl FnMut(Hash) -> Lookup<Bytes> {
        |hash| Lookup::Ready(self.blobs[&hash].clone())
    }

    fn list(&self, prefix: &str) -> Vec<(String, Value)> {
        let mut all: Vec<(String, Value)> = Vec::new();
        loop {
            let after = all.last().map_or("", |(key, _)| key);
            let Lookup::Ready(page) = list(self.root, prefix, after, &mut self.fetch()) else {
                panic!("every node is at hand");
            };
            all.extend(page.entries);
            if !page.more {
                return all;
            }
        }
    }
}

fn inline(text: &str) -> Option<Value> {
    Some(Value::Inline(Bytes::copy_from_slice(text.as_bytes())))
}

fn numbered(count: usize) -> impl Iterator<Item = Edit> {
    (0..count).map(|number| (format!("dir/{number}"), inline("v")))
}

/// Keys whose hashes never begin a node, so that nodes are split only by the limit on their size.
fn without_boundaries() -> impl Iterator<Item = String> {
    let keys = (0..).map(|number| format!("{number:05}"));
    keys.filter(|key| Hash::of(key.as_bytes()).0[0] >= 8)
}

fn value() -> impl Strategy<Value = Value> {
    prop_oneof![
        vec(any::<u8>(), 0..4).prop_map(|bytes| Value::Inline(bytes.into())),
        any::<(u64, [u8; 32])>().prop_map(|(size, digest)| Value::Chunk {
            size,
            hash: Hash(digest)
        }),
        any::<(u64, [u8; 32])>().prop_map(|(size, digest)| Value::Chunks {
            size,
            list: Hash(digest)
        }),
    ]
}

/// A batch of edits that store or remove runs of keys, so that whole nodes and levels come and go.
fn batch() -> impl Strategy<Value = Vec<Edit>> {
    let length = prop_oneof![1..4_usize, 1..1500_usize];
    let run = (
        0..3_u8,
        0..1500_usize,
        length,
        proptest::option::of(value()),
    );
    vec(run, 1..3).prop_map(|runs| {
        let edits = runs
            .into_iter()
            .flat_map(|(key_style, start, length, value)| {
                let keys: Box<dyn Iterator<Item = String>> = match key_style {
                    0 => Box::new(without_boundaries()),
                    1 => Box::new((0..).map(|number| format!("é/{number}"))),
                    _ => Box::new((0..).map(|number| format!("é{}", number * 7))),
                };
                let keys = keys.skip(start).take(length);
                keys.map(move |key| (key, value.clone()))
            });
        edits.collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn the_index_reads_like_a_btree_map(batches in vec(batch(), 1..6), prefix in "(é/?|0)?[0-9]{0,2}") {
        let (mut index, mut model) = (Index::default(), BTreeMap::new());
        for batch in batches {
            for (key, value) in batch.clone() {
                match value {
                    Some(value) => model.insert(key, value),
                    None => model.remove(&key),
                };
            }
            index.edit(batch.clone());
            for key in batch.iter().step_by(7).map(|(key, _)| key).chain([&prefix]) {
                let found = find(index.root, key, &mut index.fetch());
                prop_assert_eq!(found, Lookup::Ready(model.get(key).cloned()));
            }
            let expected = model.clone().into_iter().filter(|(key, _)| key.starts_with(&prefix));
            prop_assert_eq!(index.list(&prefix), Vec::from_iter(expected));
        }
    }

    #[test]
    fn equal_contents_have_an_equal_root_whatever_the_order_of_writes(batches in vec(batch(), 1..8)) {
        let mut index = Index::default();
        for batch in batches {
            index.edit(batch);
            let backwards = index.map.iter().rev();
            let afresh = Index::of(backwards.map(|(key, value)| (key.to_string(), Some(value.clone()))));
            prop_assert_eq!(index.root, afresh.root);
            prop_assert_eq!(index.root.is_none(), index.map.is_empty());
        }
    }

    #[test]
    fn a_blob_that_is_no_node_is_reported(bytes in vec(0..4_u8, 0..12)) {
        let hash = Hash::of(&bytes);
        let mut fetch = |wanted| match wanted == hash {
            true => Lookup::Ready(Bytes::from(bytes.clone())),
            false => Lookup::Pending,
        };
        let is_malformed = IndexNode::parse(&bytes).is_none();
        prop_assert_eq!(list(Some(hash), "", "", &mut fetch) == Lookup::Lost(hash), is_malformed);
        prop_assert!(find(Some(hash), "k", &mut fetch) != Lookup::Lost(hash) || is_malformed);
    }
}

#[test]
fn a_node_has_the_documented_bytes() {
    let index = Index::of([("k".into(), inline("hi"))]);
    assert_eq!(index.root, Some(Hash::of(b"\0\0\x01k\0\x03\0hi")));
}

/// A change of this root is a change of the stored format.
#[test]
fn a_tree_has_the_recorded_shape() {
    let root = Index::of(numbered(5000)).root.unwrap();
    assert_eq!(
        root.to_string(),
        "1c8b35b8817d99fd67f794cc126621a09a89f42af52051762022dbe0acbed570"
    );
}

#[test]
fn a_write_makes_a_path_of_nodes_and_no_more() {
    let mut index = Index::of(numbered(40_000));
    for number in (0..40_000).step_by(997) {
        let made = index.edit([(format!("dir/{number}"), inline("new"))]);
        assert!((3..=5).contains(&made), "{made} nodes");
    }
}

#[test]
fn no_choice_of_keys_makes_a_node_too_large_for_a_frame() {
    let pad = |key: String| format!("{key:x<MAX_KEY_BYTES$}");
    let keys = (0..).map(|number: u32| pad(number.to_string()));
    let keys = keys.filter(|key| Hash::of(key.as_bytes()).0[0] >= 8);
    let value = inline(&"v".repeat(MAX_INLINE_BYTES));
    let index = Index::of(keys.take(600).map(|key| (key, value.clone())));
    assert!(index.blobs.values().all(|node| node.len() < 600 << 10));
    assert_eq!(index.list("").len(), 600);
}

#[test]
fn every_node_can_be_made_again() {
    let index = Index::of(numbered(3000));
    for (&hash, bytes) in &index.blobs {
        assert_eq!(index.builder.regenerate(hash).unwrap().bytes(), bytes);
    }
    assert_eq!(index.builder.regenerate(Hash::of(b"other")), None);
}

#[test]
fn a_listing_asks_for_many_nodes_at_once() {
    let index = Index::of(numbered(3000));
    let (mut have, mut rounds) = (BTreeMap::new(), 0);
    loop {
        let mut asked = Vec::new();
        let mut fetch = |hash| {
            asked.push(hash);
            have.get(&hash)
                .cloned()
                .map_or(Lookup::Pending, Lookup::Ready)
        };
        if list(index.root, "", "", &mut fetch) != Lookup::Pending {
            break;
        }
        have.extend(asked.iter().map(|hash| (*hash, index.blobs[hash].clone())));
        rounds += 1;
    }
    assert!(have.len() > 80 && rounds < 10, "{rounds} rounds");
}
