//! A user who wants to know what others have stored.

use std::os::unix::process::CommandExt;

use banyan_api::Client;
use banyan_api::kvs::{Commit, Kvs};
use banyan_api::message::{ErrorKind, Read, Request};
use banyan_api::store::{Condition, Hash, Op, Txn, Value};
use banyan_tests::{RunCaptured, wait_until};

use super::{ADA, BOB, multi_user_cluster, submit};

/// Gives this test, as it runs again under another uid, the names of all large blobs.
const NAMES: &str = "BANYAN_TEST_BLOBS";

fn secrets() -> [Vec<u8>; 2] {
    [5000, 600_000].map(|size| (0..251).cycle().take(size).collect())
}

#[tokio::main(flavor = "current_thread")]
async fn guess(names: &str) {
    let mut kvs = Kvs::new(Client::from_env());
    let names = Vec::from_iter(names.split(',').map(|name| name.parse::<Hash>().unwrap()));
    let mut read = async |hash| {
        let outcome = kvs.client().call(Request::Read(Read::Blob(hash))).await;
        let error = outcome.map(drop).expect_err("it is another's blob");
        (error.kind(), error.to_string())
    };
    let wrong = read(Hash::of(b"a wrong guess")).await;
    for &name in &names {
        assert_eq!(read(name).await, wrong);
    }
    assert_eq!(wrong.0, Some(ErrorKind::Denied));

    // If a guess that is stored were the same blob, it would be cached, and outlive its removal.
    for secret in secrets() {
        kvs.put("guess", secret.clone()).await.unwrap();
        assert!(kvs.get("guess").await.unwrap().unwrap() == secret);
        let mut snapshot = kvs.snapshot("").await.unwrap();
        let (_, value) = snapshot.next_page().await.unwrap().unwrap().remove(0);
        drop(snapshot);
        assert!(!names.contains(&value.blob().unwrap()));
        let is = |value| ("guess".to_owned(), Condition::Is(value));
        let conditions = vec![is(value), is(Value::of(secret.into()))];
        let ops = vec![Op::Remove("guess".into())];
        let commit = kvs.commit(Txn { conditions, ops }).await.unwrap();
        assert!(matches!(commit, Commit::Done { changes: 1, .. }));
    }
}

#[test]
fn a_right_guess_at_a_value_an_environment_or_output_is_answered_like_a_wrong_one() {
    if let Ok(names) = std::env::var(NAMES) {
        return guess(&names);
    }
    let Some(cluster) = multi_user_cluster(2) else {
        return;
    };
    // Users' blobs get separate namespaces only from the tick at which the leader knows every agent's
    // release.
    let mut round = 0;
    wait_until("namespaces", || {
        round += 1;
        let probe = format!("{round:05000}");
        ADA.run(&cluster, &format!("kvs put probe {probe}")).ok();
        cluster.run("kvs gc").ok();
        let plain = format!("blobs/large/{}", Hash::of(probe.as_bytes()));
        !cluster.state_dir(0).join(plain).exists()
    });
    for (number, secret) in secrets().iter().enumerate() {
        cluster.write("secret", secret);
        ADA.run(&cluster, &format!("kvs put {number} --file secret"))
            .ok();
        let as_root = cluster.run(&format!("kvs get user/{}/{number}", ADA.uid));
        assert!(as_root.exits(0).stdout == *secret);
    }
    submit(&cluster, ADA, "--wait seq 10000");
    let held = format!("--hold --export=ALL,TOKEN={} true", "x".repeat(5000));
    submit(&cluster, ADA, &held);
    cluster.run("kvs gc").ok();
    let blobs = std::fs::read_dir(cluster.state_dir(0).join("blobs/large")).unwrap();
    let names = Vec::from_iter(blobs.map(|file| file.unwrap().file_name().into_string().unwrap()));
    assert!(names.len() >= 6, "{names:?}");

    // This path needs no right to enter the checkout.
    let mut again = cluster.command("/proc/self/exe");
    again.args(["--exact", std::thread::current().name().unwrap()]);
    let again = again.env(NAMES, names.join(",")).uid(BOB.uid).gid(BOB.uid);
    assert!(again.run().ok().contains("1 passed"));
}
