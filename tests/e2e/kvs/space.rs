//! How much disk the store takes.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{MIB, assert_value, column, files_in, put, seeded_bytes, up};

fn disk_use(directory: &Path) -> usize {
    let files = files_in(directory);
    let blocks = files
        .iter()
        // Its size does not depend on what is stored.
        .filter(|file| !file.ends_with("reserve"))
        .flat_map(|file| file.metadata())
        .map(|metadata| metadata.blocks());
    blocks.sum::<u64>() as usize * 512
}

#[test]
fn equal_values_share_their_blobs_and_gc_frees_them_with_the_last_key() {
    let cluster = up(3);
    let on_disk = || [0, 1, 2].map(|node| disk_use(&cluster.state_dir(node).join("blobs/large")));
    let value = seeded_bytes(1, 4 * MIB);
    put(&cluster, "a", &value);
    let once = (column(&cluster.list("kvs gc"), "blobs"), on_disk());
    assert!(once.1.iter().all(|&bytes| bytes >= value.len()));

    put(&cluster, "a", &value);
    put(&cluster, "b", &value);
    assert_eq!((column(&cluster.list("kvs gc"), "blobs"), on_disk()), once);
    cluster.shell("banyan kvs rm a && banyan kvs gc").ok();
    assert_value(&cluster, 1, "b", &value);

    cluster.run("kvs rm b").ok();
    let freed = column(&cluster.list("kvs gc"), "removed_bytes");
    assert!(freed.iter().all(|&bytes| bytes >= value.len()), "{freed:?}");
    assert_eq!(on_disk(), [0; 3]);
}

#[test]
fn disk_use_levels_off_under_overwrites_with_no_operator() {
    const SIZE: usize = 4 * MIB;
    const ROUNDS: usize = 80;
    let cluster = up(1);
    let overwrite = |round| {
        put(&cluster, "k", &seeded_bytes(round as u64, SIZE));
        disk_use(&cluster.state_dir(0))
    };
    let uses = Vec::from_iter((1..=ROUNDS).map(overwrite));
    let peak = *uses.iter().max().unwrap();
    assert!(peak < ROUNDS * SIZE / 2, "{uses:?}");
    assert_value(&cluster, 0, "k", &seeded_bytes(ROUNDS as u64, SIZE));
}
