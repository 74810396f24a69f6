use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Condition, OverQuota, Quota, Usage, user_prefix};

const LIMITS: Usage = Usage {
    key_bytes: 500,
    value_bytes: 200_000,
    pins: 3,
};

fn restricted_user(uid: u32) -> Option<RestrictedUser> {
    Some(RestrictedUser {
        uid,
        limits: LIMITS,
        namespace: uid,
    })
}

fn key(uid: u32, name: u8) -> String {
    format!("{}{name}", user_prefix(uid))
}

fn commit(op: Op) -> Update {
    Update::Commit(Txn {
        conditions: Vec::new(),
        ops: vec![op],
    })
}

fn put(uid: u32, name: u8, byte: u8, size: usize) -> Update {
    commit(Op::Put(key(uid, name), vec![byte; size].into()))
}

fn update() -> impl Strategy<Value = Update> {
    let (name, pin) = (0..5_u8, (0..5_u64).prop_map(PinId));
    let size = prop_oneof![Just(10), Just(70_000), Just(120_000)];
    let pin_targets = prop_oneof![
        Just(PinTarget::Upload),
        Just(PinTarget::Version),
        name.clone().prop_map(|name| PinTarget::Value(key(7, name))),
    ];
    prop_oneof![
        4 => (name.clone(), any::<u8>(), size).prop_map(|(name, byte, size)| put(7, name, byte, size)),
        2 => name.clone().prop_map(|name| commit(Op::Remove(key(7, name)))),
        1 => Just(Update::RemoveBatch(user_prefix(7))),
        3 => (pin.clone(), pin_targets).prop_map(|(pin, pin_target)| Update::Open(pin, pin_target)),
        2 => (pin.clone(), any::<u8>()).prop_map(|(upload, byte)| {
            Update::Chunk { upload, position: 0, bytes: vec![byte; 70_000].into() }
        }),
        2 => (name, pin.clone()).prop_map(|(name, upload)| {
            commit(Op::Link { key: key(7, name), upload, size: 70_000 })
        }),
        1 => pin.prop_map(|pin| Update::Close(vec![pin])),
    ]
}

proptest! {
    #[test]
    fn what_keys_and_pins_really_keep_stays_within_the_quotas(updates in vec(update(), 0..40)) {
        let (mut store, mut versions) = (Store::default(), BTreeMap::new());
        for update in updates {
            let (before, keys) = (store.usage_of(7), store.keys.clone());
            let may_be_refused = update.may_grow() || matches!(update, Update::Open(..));
            match (store.apply_for(restricted_user(7), update.clone()), update) {
                (Ok(_), Update::Open(pin, PinTarget::Version)) => _ = versions.insert(pin, keys),
                (Ok(_), _) => {}
                (Err(_), _) => prop_assert!(may_be_refused && store.usage_of(7) == before),
            }
            let mut values = Vec::from_iter(store.keys.map.values().cloned());
            for (id, pin) in &store.pins {
                match pin {
                    Pin::Value(value) => values.push(value.clone()),
                    Pin::Version(_) => values.extend(versions[id].map.values().cloned()),
                    Pin::Upload(chunks) => values.extend(chunks.values().map(|&(hash, size)| {
                        Value::Chunk { size: size.into(), hash }
                    })),
                    Pin::Draft => {}
                }
            }
            let blobs = values.iter().filter_map(|value| Some((value.blob()?, value.size())));
            prop_assert!(BTreeMap::from_iter(blobs).values().sum::<u64>() <= LIMITS.value_bytes);
            prop_assert!(store.keys.index_bytes() <= LIMITS.key_bytes);
            prop_assert!(store.pins.len() as u64 <= LIMITS.pins);
        }
    }
}

#[test]
fn readers_cost_nothing_until_their_value_is_removed_and_then_count_once() {
    let mut store = Store::default();
    store
        .apply_for(restricted_user(7), put(7, 0, 0, 150_000))
        .unwrap();
    for pin in (0..3).map(PinId) {
        let open = Update::Open(pin, PinTarget::Value(key(7, 0)));
        store.apply_for(restricted_user(7), open).unwrap();
    }
    assert_eq!(store.usage_of(7).value_bytes, 150_000);
    let over = OverQuota {
        quota: Quota::ValueBytes,
        limit: 200_000,
        used: 150_000,
        wanted: 300_000,
    };
    let replace = |store: &mut Store| store.apply_for(restricted_user(7), put(7, 0, 1, 150_000));
    assert_eq!(replace(&mut store), Err(over.into()));
    let close = Update::Close((0..3).map(PinId).collect());
    store.apply_for(restricted_user(8), close.clone()).unwrap();
    assert_eq!(replace(&mut store), Err(over.into()));
    store.apply_for(restricted_user(7), close).unwrap();
    replace(&mut store).unwrap();
}

#[test]
fn equal_values_of_two_users_share_no_blob_and_meet_the_same_condition() {
    for size in [1000, CHUNK_BYTES + 1] {
        let (mut store, mut blobs) = (Store::default(), Vec::new());
        for uid in [7, 8] {
            let limits = Usage {
                value_bytes: u64::MAX,
                ..LIMITS
            };
            let user = restricted_user(uid).map(|restricted_user| RestrictedUser {
                limits,
                ..restricted_user
            });
            store.apply_for(user, put(uid, 0, 0, size)).unwrap();
            let is = |byte| Condition::Is(Value::of(vec![byte; size].into()));
            let stored = store.keys.get(&key(uid, 0));
            assert!(is(0).is_met_by(stored) && !is(1).is_met_by(stored));
        }
        for work in store.take_work() {
            let BlobWork::Put(blob) = work else { continue };
            assert!(!blobs.contains(&blob.hash()));
            assert!(Blob::verified(blob.hash(), blob.bytes().clone()).is_some());
            blobs.push(blob.hash());
        }
        assert_eq!(blobs.len(), if size == 1000 { 2 } else { 6 });
    }
}

#[test]
fn a_refused_upload_counts_its_own_chunks_as_needed_and_not_as_used() {
    let (mut store, upload) = (Store::default(), PinId(1));
    store
        .apply_for(restricted_user(7), put(7, 0, 0, 1000))
        .unwrap();
    store
        .apply_for(restricted_user(7), Update::Open(upload, PinTarget::Upload))
        .unwrap();
    let mut send = |position| {
        let bytes = vec![position as u8; 150_000].into();
        store.apply_for(
            restricted_user(7),
            Update::Chunk {
                upload,
                position,
                bytes,
            },
        )
    };
    send(0).unwrap();
    let over = OverQuota {
        quota: Quota::ValueBytes,
        limit: 200_000,
        used: 1000,
        wanted: 301_000,
    };
    assert_eq!(send(1), Err(over.into()));
}
