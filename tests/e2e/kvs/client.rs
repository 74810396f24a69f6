//! The Rust client.

use banyan_api::client::Error;
use banyan_api::kvs::{Commit, Freshness};
use banyan_store::{Condition, Op, Refusal, Scope, Txn, Value};

use super::{MIB, assert_value, put_many, seeded_bytes, up, with_client};

#[test]
fn a_program_stores_reads_watches_and_removes() {
    let cluster = up(2);
    let large = seeded_bytes(1, 2 * MIB);
    with_client(&cluster, 1, async |kvs| {
        kvs.put("nul\0", "").await.unwrap();
        assert_eq!(kvs.get("nul\0").await.unwrap().unwrap(), "");
        assert_eq!(kvs.get("nul").await.unwrap(), None);
        kvs.put("large", large.clone()).await.unwrap();
        let is_large = Condition::Is(Value::of(large.clone().into()));
        let txn = Txn {
            conditions: vec![
                ("large".into(), is_large),
                ("lock".into(), Condition::Absent),
            ],
            ops: vec![Op::Put("lock".into(), "mine".into())],
        };
        let done = Commit::Done {
            revision: 3,
            changes: 1,
        };
        assert_eq!(kvs.commit(txn.clone()).await.unwrap(), done);
        assert_eq!(kvs.commit(txn).await.unwrap(), Commit::Unmet(1));
        assert!(kvs.remove("lock").await.unwrap() && !kvs.remove("lock").await.unwrap());
        let refused = kvs.put("", "value").await;
        assert!(matches!(refused, Err(Error::Limit(Refusal::Key(0)))));

        let mut watch = kvs.watch(Scope::Key("lock".into()), Some(0)).await.unwrap();
        for expected in [(3, Some(Value::of("mine".into()))), (4, None)] {
            let event = watch.next().await.unwrap();
            assert_eq!((event.revision, event.value), expected);
        }
    });
    assert_value(&cluster, 0, "large", &large);
}

#[test]
fn a_client_that_drops_a_transfer_goes_on_with_others() {
    let cluster = up(1);
    let (first, second) = (seeded_bytes(1, 5 * MIB), seeded_bytes(2, 3 * MIB));
    with_client(&cluster, 0, async |kvs| {
        kvs.upload().write(&second).await.unwrap();
        kvs.put("first", first.clone()).await.unwrap();
        let download = kvs.open("first", Freshness::Latest).await.unwrap();
        let piece = download.unwrap().next().await.unwrap().unwrap();
        assert!(first.starts_with(&piece));
        kvs.put("second", second.clone()).await.unwrap();
        assert!(kvs.get("second").await.unwrap().unwrap() == second);
        assert!(kvs.get("first").await.unwrap().unwrap() == first);
    });
}

#[test]
fn a_snapshot_shows_one_moment_though_its_keys_are_removed_and_collected() {
    let cluster = up(1);
    let keys = put_many(&cluster, "k", 6000);
    with_client(&cluster, 0, async |kvs| {
        let mut snapshot = kvs.snapshot("k").await.unwrap();
        let mut entries = snapshot.next_page().await.unwrap().unwrap();
        assert!(entries.len() < keys.len());
        cluster.shell("banyan kvs rm -r k && banyan kvs gc").ok();
        while let Some(page) = snapshot.next_page().await.unwrap() {
            entries.extend(page);
        }
        assert!(entries.iter().map(|(key, _)| key).eq(&keys));
    });
}
