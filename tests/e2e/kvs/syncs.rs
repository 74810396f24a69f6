//! What must be on disk by when, shown by the order of system calls.

use std::path::Path;

use banyan_store::{Hash, Op, Txn};
use banyan_tests::{Cluster, wait_for};

use super::trace::{self, Trace};
use super::{merkle_root, put, put_many, seeded_bytes, start_cluster, with_client};

/// Runs a command at n0 that puts `marker` in the log, and counts the nodes that had synced it by
/// the time n0 began to send the `answer`.
fn copies_at_answer(cluster: &Cluster, command: &str, marker: &str, answer: &str) -> usize {
    cluster.run_at(0, &format!("{command} {marker}")).ok();
    let is_socket = |path: &Path| path.to_string_lossy().starts_with("socket:");
    let answered = wait_for("the answer's trace", || {
        Trace::of(cluster, 0).first_write(answer.as_bytes(), is_socket)
    });
    let has_copy = |&node: &usize| {
        let state = cluster.state_dir(node);
        let log = state.join("log");
        let (trace, written) = wait_for("the entry's trace", || {
            let trace = Trace::of(cluster, node);
            let written = trace.first_write(marker.as_bytes(), |path| path == log)?;
            Some((trace, written))
        });
        let unsynced = trace.unsynced(written, answered);
        !unsynced.contains(&log) && !unsynced.iter().any(|path| path == cluster.directory())
    };
    (0..cluster.size()).filter(has_copy).count()
}

/// Has n0 store blobs of both kinds and trim its log, and gives what was unsynced when it began to.
fn unsynced_at_trim(cluster: &Cluster) -> Vec<String> {
    put_many(cluster, "key/", 100);
    put(cluster, "small", &seeded_bytes(1, 1000));
    put(cluster, "large", &seeded_bytes(2, 10_000));
    // The Merkle root is in no entry, so the first write that has it is the checkpoint.
    let root: Hash = merkle_root(cluster).as_str().unwrap().parse().unwrap();
    cluster.run("kvs gc").ok();
    let state = cluster.state_dir(0);
    let (trace, trimmed) = wait_for("the checkpoint's trace", || {
        let trace = Trace::of(cluster, 0);
        let trimmed = trace.first_write(&root.0, |path| path == state.join("log"))?;
        Some((trace, trimmed))
    });
    for (blob, place) in [
        (seeded_bytes(1, 1000), "small"),
        (seeded_bytes(2, 10_000), "incoming"),
    ] {
        let is_there = |path: &Path| path.starts_with(state.join("blobs").join(place));
        assert!(trace.first_write(&blob, is_there).unwrap() < trimmed);
    }
    let unsynced = trace.unsynced(trimmed - 1, trimmed);
    let names = unsynced.iter().flat_map(|path| path.strip_prefix(&state));
    let names = names.map(|name| format!("./{}", name.display()));
    // The names of drafts are of no use after a restart.
    let matters =
        |name: &String| name == "./" || name.starts_with("./blobs") && name != "./blobs/incoming";
    names.filter(matters).collect()
}

#[test]
fn a_majority_syncs_before_the_answer_and_blobs_are_synced_before_the_log_is_trimmed() {
    let cluster = start_cluster(
        Cluster::plan(3)
            .wrapper(trace::wrapper(""))
            .fresh()
            .prepare(),
    );
    assert!(copies_at_answer(&cluster, "kvs put key", "marked-value", "Committed") >= 2);
    assert!(copies_at_answer(&cluster, "submit echo", "marked-job", "Submitted") >= 2);
    assert_eq!(unsynced_at_trim(&cluster), [""; 0]);
}

/// sled writes its segments in threads of its own. On a busy machine they can lag behind the whole batch, and
/// then no header claims anything, so the batch is repeated until there is a claim to check.
#[test]
fn sled_is_synced_within_a_large_batch_before_it_can_reuse_a_segment() {
    assert!((0..10).any(|_| check_claims_of_a_large_batch() > 0));
}

/// Each segment's header has its place in sled's log, and claims how far that log was durable. Once it is
/// written, sled overwrites the segments whose pages had moved by then. Returns how many claims were checked.
fn check_claims_of_a_large_batch() -> usize {
    const SEGMENT_BYTES: usize = 512 << 10;
    let plan = Cluster::plan(1).wrapper(trace::wrapper(""));
    let cluster = start_cluster(plan.fresh().prepare());
    with_client(&cluster, 0, async |kvs| {
        for batch in 0..5 {
            let put = |seed| Op::Put(format!("{seed}"), seeded_bytes(seed, 4000).into());
            let ops = (batch * 100..batch * 100 + 100).map(put).collect();
            let conditions = Vec::new();
            let _ = kvs.commit(Txn { conditions, ops }).await.unwrap();
        }
    });
    cluster.run("kvs gc").ok();
    let file = cluster.state_dir(0).join("blobs/small/db");
    let trace = Trace::of(&cluster, 0);
    let segments = trace
        .writes_to(&file)
        .filter(|(_, bytes)| bytes.len() == SEGMENT_BYTES);
    let segments = Vec::from_iter(segments.map(|(time, bytes)| {
        let field =
            |at: usize| i64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) ^ i64::MAX;
        (time, field(4), field(12))
    }));
    let mut claims = 0;
    for (claimed, _, durable_through) in &segments {
        for (written, start, _) in &segments {
            if start + SEGMENT_BYTES as i64 <= durable_through + 1 {
                assert!(
                    trace.has_sync(&file, written.end..claimed.start),
                    "{segments:?}"
                );
                claims += 1;
            }
        }
    }
    claims
}

#[test]
fn the_same_checks_find_fault_with_an_agent_that_does_not_sync() {
    let cluster = start_cluster(
        Cluster::plan(1)
            .wrapper(trace::wrapper("--scratch"))
            .fresh()
            .prepare(),
    );
    assert_eq!(
        copies_at_answer(&cluster, "kvs put key", "marked-value", "Committed"),
        0
    );
    let unsynced = unsynced_at_trim(&cluster);
    let file = format!("large/{}", blake3::hash(&seeded_bytes(2, 10_000)));
    for name in ["small", "small/db", "large", &file] {
        assert!(
            unsynced.contains(&format!("./blobs/{name}")),
            "{unsynced:?}"
        );
    }
    assert!(unsynced.contains(&"./blobs".into()) && unsynced.contains(&"./".into()));
}

#[test]
fn another_voter_takes_over_when_the_syncs_of_the_leader_stall() {
    let script = r#"
        case "$*" in *"--name n0 "*)
            exec strace -D -f --seccomp-bpf -o /dev/null -e trace=fdatasync \
                -e inject=fdatasync:delay_enter=5s:when=100+ "$@"
        esac
        exec "$@"
    "#;
    let plan = Cluster::plan(3).wrapper(["sh", "-c", script, "sh"]);
    let cluster = start_cluster(plan.fresh().prepare());
    cluster.run("service move kvs n0").ok();
    with_client(&cluster, 0, async |kvs| {
        // Each takes at least one sync.
        for number in 0..120 {
            kvs.put("key", number.to_string()).await.unwrap();
        }
    });
    assert_ne!(cluster.leader(), 0);
    assert_eq!(cluster.run_at(0, "kvs get key").ok(), "119");
}
