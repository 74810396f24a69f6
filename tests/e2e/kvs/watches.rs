//! `kvs watch`.

use std::os::unix::process::CommandExt;

use banyan_tests::{RunCaptured, Signal, send_signal};
use serde_json::{Value, json};

use super::{MIB, put, seeded_bytes, txn, up, with_client};

#[test]
fn a_watch_prints_a_line_for_each_change_in_its_scope() {
    let cluster = up(2);
    let watch = |options| {
        cluster
            .banyan_at(1, &format!("kvs watch --since 0 {options}"))
            .start()
    };
    let (one, all) = (watch("a -c 3"), watch("-r a -c 5 --json"));
    let long = "x".repeat(300);
    txn(&cluster, format!("put a {long}\nput b 1")).ok();
    one.await_stdout("\n", 1);
    put(&cluster, "ab", b"\xff\n");
    put(&cluster, "a", &seeded_bytes(1, MIB));
    cluster.run("kvs rm -r a").ok();
    assert_eq!(
        one.finish().ok(),
        format!("1 put a {long}\n4 put a (1048576 bytes)\n5 rm a\n")
    );
    let fields = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        json!(["revision", "change", "key", "size", "value", "base64"].map(|field| &line[field]))
    };
    assert_eq!(
        Vec::from_iter(all.finish().ok().lines().map(fields)),
        [
            json!([1, "put", "a", 300, long, null]),
            json!([3, "put", "ab", 2, null, "/wo="]),
            json!([4, "put", "a", MIB, null, null]),
            json!([5, "rm", "a", null, null, null]),
            json!([6, "rm", "ab", null, null, null]),
        ]
    );

    let mut from_now = cluster.spawn("kvs watch b -c 1");
    while !from_now.has_exited() {
        put(&cluster, "b", b"\x1b[2J\n");
    }
    assert!(from_now.finish().ok().ends_with(" put b \\u{1b}[2J\\n\n"));
}

#[test]
fn a_watch_sees_every_change_once_across_a_failover_and_a_move() {
    const CHANGES: usize = 600;
    let cluster = up(5);
    let (leader, plain) = (cluster.leader(), cluster.nodes_except(&cluster.voters()));
    let command = format!("kvs watch k --since 0 --count {CHANGES}");
    // One of them loses its own agent as well.
    let watches = [leader, plain[0]].map(|node| {
        let sockets = [node, plain[0]].map(|node| cluster.socket(node));
        let sockets = std::env::join_paths(sockets).unwrap();
        cluster
            .banyan(&command)
            .env("BANYAN_SOCKET", sockets)
            .start()
    });
    let pid = cluster.pid(leader);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            with_client(&cluster, plain[0], async |kvs| {
                for number in 1..=CHANGES {
                    kvs.put("k", number.to_string()).await.unwrap();
                }
            })
        });
        watches[0].await_stdout("\n", CHANGES / 6);
        send_signal(pid, Signal::SIGKILL);
        watches[0].await_stdout("\n", CHANGES / 2);
        cluster.run(&format!("service move kvs n{}", plain[1])).ok();
    });
    let expected =
        String::from_iter((1..=CHANGES).map(|revision| format!("{revision} put k {revision}\n")));
    for watch in watches {
        assert_eq!(watch.finish().ok(), expected);
    }
}

#[test]
fn a_watch_that_falls_behind_is_told_so_and_skips_nothing() {
    let cluster = up(1);
    cluster.run("kvs put k first").ok();
    // A stopped process in an orphaned group gets SIGHUP.
    let watch = cluster
        .banyan("kvs watch -r k --since 0")
        .process_group(0)
        .start();
    watch.await_stdout("\n", 1);
    watch.signal(Signal::SIGSTOP);
    // The store remembers 8 MiB of changes.
    let batch = format!("put {} v\n", "k".repeat(4000)).repeat(125);
    (0..20).for_each(|_| _ = txn(&cluster, &batch).ok());
    watch.signal(Signal::SIGCONT);
    let watch = watch.finish();
    let text = watch.text();
    let revisions = text
        .lines()
        .map(|line| line.split(' ').next().unwrap().parse());
    let seen = text.lines().count();
    assert!(revisions.eq((1..=seen).map(Ok)));
    watch.fails(1, &[&format!("at revision {seen},"), "watch again"]);
    (cluster.run("kvs watch k --since 99999")).fails(1, &["99999", "2501"]);
}
