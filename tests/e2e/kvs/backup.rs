//! `kvs dump` and `kvs restore`, and readers that take their time.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use banyan_tests::Cluster;

use super::{
    MIB, assert_blobs_intact, assert_value, column, merkle_root, put, put_many, seeded_bytes, up,
};

fn put_sample_keys(cluster: &Cluster) {
    put_many(cluster, "key/", 500);
    for size in [0, 300, 5000, MIB] {
        put(cluster, &format!("'size\n{size}'"), &seeded_bytes(1, size));
    }
}

#[test]
fn a_dump_brings_back_the_same_root_here_and_in_another_instance() {
    let (cluster, other) = (up(4), up(1));
    cluster.run("kvs dump empty").ok();
    put_sample_keys(&cluster);
    put_many(&cluster, "more/", 10_000);
    let dumped = merkle_root(&cluster);
    assert_eq!(cluster.run_at(3, "kvs dump backup").ok(), "");
    cluster.run("kvs rm -r key/001").ok();
    cluster.run("kvs put later value").ok();
    cluster.run_at(3, "kvs restore backup").ok();
    assert_eq!(merkle_root(&cluster), dumped);
    cluster.run("kvs get later").exits(3);
    assert_blobs_intact(&cluster);

    let socket = other.socket(0);
    let pipe = format!(
        "banyan kvs dump - | BANYAN_SOCKET={} banyan kvs restore -",
        socket.display()
    );
    cluster.shell(&pipe).ok();
    assert_eq!(merkle_root(&other), dumped);
    assert_value(&other, 0, "'size\n1048576'", &seeded_bytes(1, MIB));
    let again = other.run("kvs dump -").exits(0).stdout;
    assert!(again == fs::read(cluster.path("backup")).unwrap());

    cluster.run("kvs restore empty").ok();
    assert_eq!(cluster.run("kvs ls").ok(), "");
}

#[test]
fn a_file_that_is_no_whole_dump_is_refused_and_changes_nothing() {
    let cluster = up(1);
    put_sample_keys(&cluster);
    let dump = cluster.run("kvs dump -").exits(0).stdout;
    cluster.run("kvs put later value").ok();
    let version = || {
        let status = cluster.run("kvs status --json").json();
        [status["revision"].clone(), status["root"].clone()]
    };
    let before = version();
    let flipped = |place: usize| {
        let mut bytes = dump.clone();
        bytes[place] ^= 2;
        bytes
    };
    for (bytes, cause) in [
        (Vec::new(), "is not a dump"),
        (b"put key value\n".repeat(10), "is not a dump"),
        (flipped(19), "has format 3"),
        (dump[..dump.len() / 2].to_vec(), "cut short"),
        (dump[..dump.len() - 1].to_vec(), "cut short"),
        (flipped(dump.len() / 2), "checksum does not match"),
        (dump.repeat(2), "goes on after"),
    ] {
        cluster.write("bad", bytes);
        (cluster.run("kvs restore bad")).fails(1, &["bad", cause, "nothing was changed"]);
        assert_eq!(version(), before);
    }
    cluster.run("kvs restore missing").fails(1, &["missing"]);
    cluster.run("kvs dump no/place").fails(1, &["no/place"]);
}

#[test]
fn gc_spares_what_a_stalled_get_or_dump_needs_until_it_has_finished() {
    // More than a client asks for ahead of its reader.
    const SIZE: usize = 6 * MIB;
    let cluster = up(2);
    let kept = || column(&cluster.list("kvs gc"), "bytes")[0];
    for (seed, command) in [(1, "kvs get large"), (2, "kvs dump -")] {
        put(&cluster, "large", &seeded_bytes(seed, SIZE));
        let expected = cluster.run_at(0, command).exits(0).stdout;
        let mut reader = cluster.banyan_at(1, command);
        let mut reader = reader.stdout(Stdio::piped()).spawn().unwrap();
        let (mut pipe, mut bytes) = (reader.stdout.take().unwrap(), vec![0]);
        pipe.read_exact(&mut bytes).unwrap();

        cluster.run("kvs put large replaced").ok();
        assert!(kept() >= SIZE, "during {command}");
        pipe.read_to_end(&mut bytes).unwrap();
        assert!(reader.wait().unwrap().success() && bytes == expected);
        assert!(kept() < MIB, "after {command}");
    }
}
