//! `kvs txn`.

use banyan_store::{MAX_TXN_BYTES, MAX_TXN_STEPS};

use super::{MIB, assert_value, merkle_root, seeded_bytes, txn, up};

#[test]
fn a_transaction_takes_effect_wholly_or_not_at_all() {
    let cluster = up(1);
    cluster.write("large", seeded_bytes(1, MIB));
    txn(&cluster, "put a 1\nput old/x 2\nput old/y 3\nput b 4").ok();
    let before = merkle_root(&cluster);
    let changes = "put-file file large\nrm -r old/\nput old/z 'two words'\nrm b\n";
    for (last, status, cause) in [
        ("if-absent a", 3, "\"a\" has a value"),
        ("if-present file", 3, "no key \"file\""),
        ("if-value a 2", 3, "\"a\" does not have"),
        ("put a two words", 1, "line 5"),
        ("put-file a missing", 1, "missing"),
    ] {
        txn(&cluster, format!("{changes}{last}")).fails(status, &[cause]);
        assert_eq!(merkle_root(&cluster), before, "after {last}");
    }
    let script = format!("if-value a 1\nif-present b\nif-absent c\n{changes}");
    assert_eq!(txn(&cluster, script.replace('\n', "\r\n")).ok(), "");
    assert_eq!(cluster.run("kvs ls").ok(), "a\nfile\nold/z\n");
    assert_value(&cluster, 0, "old/z", b"two words");
    assert_value(&cluster, 0, "file", &seeded_bytes(1, MIB));
}

#[test]
fn a_transaction_may_reach_its_limits_but_not_pass_them() {
    let cluster = up(3);
    // Both limits at once, which makes the largest entry that there is.
    let step = |number| format!("put {number:05} {}\n", "v".repeat(47));
    let steps = String::from_iter((1..MAX_TXN_STEPS).map(step));
    let rest = "v".repeat(MAX_TXN_BYTES - 52 * (MAX_TXN_STEPS - 1) - 1);
    txn(&cluster, format!("{steps}put k {rest}v")).fails(1, &["524288 bytes"]);
    txn(&cluster, format!("{steps}put k v\nrm x")).fails(1, &["10000"]);
    cluster
        .shell("banyan kvs txn < /dev/zero")
        .fails(1, &["524288 bytes"]);
    assert_eq!(cluster.run("kvs ls").ok(), "");
    txn(&cluster, format!("{steps}put k {rest}")).ok();
    assert_eq!(cluster.run("kvs ls").ok().lines().count(), MAX_TXN_STEPS);
}
