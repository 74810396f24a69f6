//! `kvs put`, `get`, `ls`, `rm` and `status`.

use std::fs::File;

use banyan_store::{CHUNK_BYTES, MAX_VALUE_BYTES};
use banyan_tests::{Cluster, RunCaptured, wait_until};
use serde_json::json;

use super::{
    MIB, assert_blobs_intact, assert_value, merkle_root, put, put_many, restart_all, seeded_bytes,
    start_cluster, txn, up,
};

#[test]
fn values_of_every_size_come_back_exactly_from_memory_and_from_disk() {
    const C: usize = CHUNK_BYTES;
    let sizes = [0, 1, 256, 257, 4096, 4097, C - 1, C, C + 1, 2 * C, 3 * MIB];
    let values = sizes.map(|size| (format!("size-{size}"), seeded_bytes(size as u64, size)));
    let mut cluster = up(4);
    for (key, value) in &values {
        put(&cluster, key, value);
        assert_value(&cluster, 3, key, value);
    }
    cluster.run("kvs gc").ok();
    restart_all(&mut cluster);
    for (index, (key, value)) in values.iter().enumerate() {
        assert_value(&cluster, index % 4, key, value);
    }
    assert_blobs_intact(&cluster);
}

#[test]
fn a_value_comes_from_an_argument_a_file_or_a_pipe() {
    let cluster = up(1);
    cluster.run("kvs get k").fails(3, &["\"k\""]);
    for value in ["one", "", "-1", "two\nlines"] {
        cluster.run(&format!("kvs put k '{value}'")).ok();
        assert_eq!(cluster.run("kvs get k").ok(), value);
    }
    cluster
        .shell(r#"banyan kvs put k "$(printf '\377\001')""#)
        .ok();
    assert_value(&cluster, 0, "k", b"\xff\x01");

    let value = seeded_bytes(1, MIB);
    cluster.write("value", &value);
    let script = "cat value | banyan kvs put a - && banyan kvs put b --file - < value";
    cluster.shell(script).ok();
    assert_value(&cluster, 0, "a", &value);
    assert_value(&cluster, 0, "b", &value);
    (cluster.run("kvs put a --file missing")).fails(1, &["missing", "No such file"]);
    (cluster.run("kvs put a --file bin")).fails(1, &["bin", "directory"]);
    assert_value(&cluster, 0, "a", &value);
}

#[test]
fn a_file_past_the_limit_is_refused_before_any_of_it_is_sent() {
    let cluster = up(1);
    let sparse = File::create(cluster.path("sparse")).unwrap();
    sparse.set_len(MAX_VALUE_BYTES + 1).unwrap();
    cluster.run("kvs put k --file sparse").fails(1, &["4 GiB"]);
    cluster.run("kvs get k").exits(3);
    let log = cluster.state_dir(0).join("log").metadata().unwrap();
    assert!(log.len() < 8 * MIB as u64);
}

#[test]
fn a_key_is_any_text_of_up_to_4096_bytes_and_is_listed_harmlessly() {
    let cluster = up(1);
    let longest = "é".repeat(2048);
    let mut keys = [
        " two  words ",
        "a\nb",
        "\x1b[31mred",
        "日本語",
        "-x",
        "/",
        "../a//b/",
        "a",
        "A",
        &longest,
    ];
    let kvs = |words: &[&str]| cluster.banyan("kvs").args(words).run();
    for key in keys {
        kvs(&["put", "--", key, key]).ok();
    }
    for key in keys {
        assert_eq!(kvs(&["get", "--", key]).ok(), key);
    }
    keys.sort();
    let entries = keys.map(|key| json!({"key": key, "size": key.len()}));
    assert_eq!(cluster.list("kvs ls"), entries);
    let lines = keys.map(|key| key.replace('\n', "\\n").replace('\x1b', "\\u{1b}") + "\n");
    assert_eq!(cluster.run("kvs ls").ok(), lines.concat());

    kvs(&["put", &(longest.clone() + "x"), "v"]).fails(2, &["4096", "4097"]);
    kvs(&["put", "", "v"]).fails(2, &["from 1 to 4096"]);
    (cluster.shell(r#"banyan kvs put "$(printf '\377')" v"#)).fails(2, &["UTF-8"]);
    for key in keys {
        kvs(&["rm", "--", key]).ok();
    }
    assert_eq!(cluster.run("kvs ls --json").ok(), "[]\n");
}

#[test]
fn a_condition_that_fails_exits_with_3_and_changes_nothing() {
    let cluster = up(1);
    (cluster.run("kvs put k new --if-value ''")).fails(3, &["\"k\""]);
    cluster.run("kvs put k '' --if-absent").ok();
    (cluster.run("kvs put k new --if-absent")).fails(3, &["\"k\"", "already"]);
    let long = "x".repeat(5000);
    cluster.run(&format!("kvs put k {long} --if-value ''")).ok();
    cluster.write("large", seeded_bytes(1, MIB));
    (cluster.run(&format!("kvs put k --file large --if-value {long}y"))).fails(3, &["\"k\""]);
    assert_eq!(cluster.run("kvs get k").ok(), long);
    (cluster.run(&format!("kvs put k --file large --if-value {long}"))).ok();
    assert_value(&cluster, 0, "k", &seeded_bytes(1, MIB));

    cluster.run("kvs rm k").ok();
    cluster.run("kvs rm k").fails(3, &["\"k\""]);
    cluster.run("kvs rm -r k").fails(3, &["\"k\""]);
    cluster.run("kvs rm -f k").ok();
}

#[test]
fn many_keys_are_listed_in_order_and_removed_by_prefix() {
    let cluster = up(2);
    cluster.run("kvs put many before").ok();
    cluster.run("kvs put many0 after").ok();
    let without = merkle_root(&cluster);
    let keys = put_many(&cluster, "many/", 10_500);
    let listing = cluster.run_at(1, "kvs ls many/").ok();
    assert!(listing.lines().eq(&keys));
    let entries = cluster.list("kvs ls many/");
    assert!(entries.iter().map(|entry| &entry["key"]).eq(&keys));
    assert_eq!(cluster.run("kvs ls many/0012").ok().lines().count(), 10);

    txn(&cluster, "rm -r many/").fails(1, &["10000", "kvs rm -r"]);
    assert_eq!(cluster.run("kvs get many/00000").ok(), "many/00000 value");
    cluster.run("kvs rm -r many/").ok();
    assert_eq!(cluster.run("kvs ls").ok(), "many\nmany0\n");
    assert_eq!(merkle_root(&cluster), without);
}

#[test]
fn cached_reads_fetch_once_follow_changes_and_outlast_the_council() {
    let cluster = up(2);
    let reader = cluster.nodes_except(&cluster.voters())[0];
    let get = |key| cluster.run_at(reader, &format!("kvs get --cached {key}"));
    let received = || cluster.run_at(reader, "kvs status --json").json()["received_bytes"].take();
    get("k").exits(3);
    cluster.run_at(reader, "kvs put k own").ok();
    assert_eq!(get("k").ok(), "own");

    let value = seeded_bytes(1, 100_000);
    put(&cluster, "k", &value);
    wait_until("the new value", || get("k").exits(0).stdout == value);
    let once = received();
    assert!((100_000..110_000).contains(&once.as_u64().unwrap()));
    assert!(get("k").stdout == value);
    assert_eq!(received(), once);

    cluster.freeze(cluster.leader());
    assert!(get("k").exits(0).stdout == value);
}

#[test]
fn status_counts_each_change_and_names_the_content() {
    let cluster = up(1);
    let status = cluster.run("kvs status --json").json();
    assert_eq!(
        json!([status["revision"], status["root"]]),
        json!([0, null])
    );
    cluster.run("kvs put k one").ok();
    let first = merkle_root(&cluster);
    cluster.run("kvs put k two").ok();
    assert_ne!(merkle_root(&cluster), first);
    cluster.run("kvs put k one").ok();
    let status = cluster.run("kvs status").ok();
    let words = Vec::from_iter(status.split_whitespace().take(4));
    assert_eq!(words, ["revision", "3", "root", first.as_str().unwrap()]);
}

#[test]
fn tasks_exchange_values_through_their_own_agents() {
    let cluster = up(4);
    let script = r#"
        set -e
        case $BANYAN_SOCKET in *:*) exit 9 ;; esac
        banyan kvs put "card/$BANYAN_RANK" "from $BANYAN_RANK;"
        banyan kvs watch -r card/ --since 0 --count 4 > /dev/null
        banyan kvs get "card/$(((BANYAN_RANK + 1) % 4))"
        echo " at $BANYAN_RANK"
    "#;
    cluster.write("task.sh", script);
    assert_eq!(
        cluster.run("run -N 4 sh task.sh").sorted_lines(),
        [
            "from 0; at 3",
            "from 1; at 0",
            "from 2; at 1",
            "from 3; at 2"
        ]
    );
}

#[test]
fn keys_and_the_queue_answer_while_a_job_floods_its_output_and_logs_reads_it() {
    let cluster = start_cluster(
        Cluster::plan(3)
            .config("output_limit = '1G'")
            .fresh()
            .prepare(),
    );
    cluster.run("kvs put k v").ok();
    let flood =
        "i=0; until [ -e go ]; do seq -f %0100.0f $((i + 1)) $((i += 10000)); echo $i > last; done";
    let id = cluster.submit(&format!("sh -c '{flood}'"));
    let follow = format!("banyan logs --follow {id} > copy");
    let mut logs = cluster.command("sh").args(["-c", &follow]).start();
    wait_until("the end of the output", || {
        assert_eq!(cluster.run("kvs get k").ok(), "v");
        cluster.submit("true");
        // The flood lasts until the log has been trimmed, and the test has had its answers.
        if cluster.read("last").trim().parse().unwrap_or(0) > 200_000 {
            cluster.write("go", "");
        }
        logs.has_exited()
    });
    logs.finish().ok();
    let compare =
        format!("seq -f %0100.0f $(cat last) | cmp - copy && banyan logs {id} | cmp - copy");
    cluster.shell(&compare).ok();
}
