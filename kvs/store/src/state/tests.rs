use std::collections::BTreeMap;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Condition, MAX_KEY_BYTES, MAX_TXN_BYTES, MAX_VALUE_BYTES};

const PIN: PinId = PinId(1);

fn commit(ops: impl IntoIterator<Item = Op>) -> Update {
    Update::Commit(Txn {
        conditions: Vec::new(),
        ops: ops.into_iter().collect(),
    })
}

fn put(key: &str, value: impl Into<Bytes>) -> Op {
    Op::Put(key.into(), value.into())
}

fn finish_upload(size: usize) -> Update {
    commit([Op::Link {
        key: "k".into(),
        upload: PIN,
        size: size as u64,
    }])
}

fn chunk(position: u32, bytes: &[u8]) -> Update {
    Update::Chunk {
        upload: PIN,
        position,
        bytes: Bytes::copy_from_slice(bytes),
    }
}

fn filled(count: usize) -> Store {
    let mut store = Store::default();
    for number in 0..count {
        let update = commit([put(&format!("k{number}"), "v")]);
        store.apply(update).unwrap();
    }
    store
}

fn everything() -> Scope {
    Scope::Prefix(String::new())
}

fn txn() -> impl Strategy<Value = Txn> {
    let (key, bytes) = ("[ab]{1,3}", || "[xy]?".prop_map(Bytes::from));
    let condition = prop_oneof![
        Just(Condition::Absent),
        Just(Condition::Present),
        bytes().prop_map(|bytes| Condition::Is(Value::of(bytes))),
    ];
    let op = prop_oneof![
        3 => (key, bytes()).prop_map(|(key, bytes)| Op::Put(key, bytes)),
        1 => key.prop_map(Op::Remove),
        1 => key.prop_map(Op::RemovePrefix),
    ];
    (vec((key, condition), 0..2), vec(op, 0..5))
        .prop_map(|(conditions, ops)| Txn { conditions, ops })
}

proptest! {
    #[test]
    fn transactions_act_as_on_a_btree_map_and_the_history_replays_them(txns in vec(txn(), 0..30)) {
        let (mut store, mut model) = (Store::default(), BTreeMap::<String, Value>::new());
        for txn in txns {
            let holds = |(key, condition): &(String, Condition)| match condition {
                Condition::Absent => !model.contains_key(key),
                Condition::Present => model.contains_key(key),
                Condition::Is(value) => model.get(key) == Some(value),
            };
            let is_met = txn.conditions.iter().all(holds);
            for op in txn.ops.iter().filter(|_| is_met).cloned() {
                match op {
                    Op::Put(key, bytes) => _ = model.insert(key, Value::of(bytes)),
                    Op::Remove(key) => _ = model.remove(&key),
                    Op::RemovePrefix(prefix) => model.retain(|key, _| !key.starts_with(&prefix)),
                    Op::Link { .. } => unreachable!(),
                }
            }
            let applied = store.apply(Update::Commit(txn)).unwrap();
            prop_assert_eq!(matches!(applied, Applied::Committed { .. }), is_met);
        }
        let stored = store.keys.with_prefix("").map(|(key, value)| (key.to_string(), value.clone()));
        prop_assert_eq!(&BTreeMap::from_iter(stored), &model);
        let sizes = model.iter().map(|(key, value)| index_bytes_of(key, value));
        prop_assert_eq!(store.keys.index_bytes(), sizes.sum::<u64>());

        let mut replayed = BTreeMap::new();
        for (revision, event) in (1..).zip(store.events(&everything(), 0).unwrap().events) {
            prop_assert_eq!(event.revision, revision);
            match event.value {
                Some(value) => _ = replayed.insert(event.key.to_string(), value),
                None => prop_assert!(replayed.remove(&*event.key).is_some()),
            }
        }
        prop_assert_eq!(replayed, model);
    }
}

#[test]
fn an_upload_in_any_order_gives_the_value_of_its_bytes() {
    let bytes = Bytes::from_iter((0..2 * CHUNK_BYTES + 5).map(|at| (at % 251) as u8));
    let chunks = Vec::from_iter(bytes.chunks(CHUNK_BYTES));
    let mut store = Store::default();
    store.apply(Update::Open(PIN, PinTarget::Upload)).unwrap();
    for position in [2, 0, 0] {
        store
            .apply(chunk(position, chunks[position as usize]))
            .unwrap();
    }
    assert_eq!(
        store.apply(finish_upload(bytes.len())),
        Err(Refusal::Chunks)
    );
    store.apply(chunk(1, chunks[1])).unwrap();
    assert_eq!(
        store.apply(finish_upload(bytes.len() - 1)),
        Err(Refusal::Chunks)
    );
    store.apply(finish_upload(bytes.len())).unwrap();
    assert_eq!(store.keys.get("k"), Some(&Value::of(bytes.clone())));
    assert_eq!(
        store.apply(finish_upload(bytes.len())),
        Err(Refusal::NoUpload)
    );
}

#[test]
fn what_is_past_a_limit_is_refused_whole() {
    let mut store = filled(MAX_TXN_STEPS + 1);
    let first = || put("first", vec![1; 1000]);
    let many = (0..MAX_TXN_STEPS).map(|number| put(&number.to_string(), ""));
    let last_position = (MAX_VALUE_BYTES / CHUNK_BYTES as u64) as u32;
    let too_long = "k".repeat(MAX_KEY_BYTES + 1);
    let cases = [
        (commit([first(), put("", "")]), Refusal::Key(0)),
        (commit([put(&too_long, "")]), Refusal::Key(too_long.len())),
        (commit(many.chain([first()])), Refusal::Steps),
        (commit([put("k", vec![0; MAX_TXN_BYTES])]), Refusal::Bytes),
        (
            commit([first(), Op::RemovePrefix("k".into())]),
            Refusal::Removals,
        ),
        (chunk(last_position, &vec![0; CHUNK_BYTES]), Refusal::Value),
        (chunk(0, b"closed"), Refusal::NoUpload),
    ];
    for (update, refusal) in cases {
        assert_eq!(store.apply(update), Err(refusal));
    }
    assert_eq!(store.revision(), MAX_TXN_STEPS as u64 + 1);
    assert!(store.take_work().is_empty());
}

#[test]
fn a_watch_is_told_when_its_changes_are_forgotten() {
    let mut store = Store::default();
    for round in 0..200 {
        let update = commit([put("busy", vec![round; CHUNK_BYTES])]);
        store.apply(update).unwrap();
    }
    let quiet = Scope::Key("quiet".into());
    assert!(store.events(&quiet, 0).is_err());
    assert!(store.events(&quiet, 201).is_err());
    let page = store.events(&quiet, 150).unwrap();
    assert_eq!((page.events.len(), page.through), (0, 200));
}

#[test]
fn a_restore_shows_watches_what_differs() {
    let mut store = filled(3);
    store.apply(Update::Open(PIN, PinTarget::Draft)).unwrap();
    let ops = vec![put("k0", "v"), put("k1", "other"), put("new", "")];
    store.apply(Update::Stage { draft: PIN, ops }).unwrap();
    assert_eq!((store.revision(), store.keys.get("new")), (3, None));
    store.apply(Update::CommitDraft(PIN)).unwrap();
    let events = store.events(&everything(), 3).unwrap().events;
    let seen = Vec::from_iter(
        events
            .iter()
            .map(|event| (&*event.key, event.value.is_some())),
    );
    assert_eq!(seen, [("k1", true), ("k2", false), ("new", true)]);
}

#[test]
fn a_restore_of_too_many_differences_leaves_watches_behind() {
    let mut store = filled(MAX_TXN_STEPS + 1);
    let before = store.revision();
    store.apply(Update::Open(PIN, PinTarget::Draft)).unwrap();
    store.apply(Update::CommitDraft(PIN)).unwrap();
    assert_eq!(store.keys.map.len(), 0);
    assert!(store.events(&everything(), before).is_err());
}

#[test]
fn a_newer_restore_ends_an_older_one() {
    let mut store = filled(1);
    store.apply(Update::Open(PIN, PinTarget::Draft)).unwrap();
    let ops = vec![put("old", "")];
    store.apply(Update::Stage { draft: PIN, ops }).unwrap();
    store
        .apply(Update::Open(PinId(2), PinTarget::Draft))
        .unwrap();
    assert_eq!(store.apply(Update::CommitDraft(PIN)), Err(Refusal::NoDraft));
    assert_eq!((store.keys.map.len(), store.draft.map.len()), (1, 0));
}
