//! Tests of [`BlobFiles`], mostly of its recovery from damage to sled's files.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use tempfile::TempDir;

use super::*;

fn blobs(numbers: Range<u64>) -> Vec<Blob> {
    let blob = |number| {
        let mut bytes = vec![0; 2000];
        fastrand::Rng::with_seed(number).fill(&mut bytes);
        Blob::new(bytes)
    };
    numbers.map(blob).collect()
}

fn put(storage: &mut BlobFiles, numbers: Range<u64>) {
    storage.put(&Vec::from_iter(&blobs(numbers))).unwrap();
}

fn count(storage: &mut BlobFiles, numbers: Range<u64>) -> usize {
    let is_there = |blob: &&Blob| storage.get(blob.hash()).unwrap().as_ref() == Some(blob.bytes());
    blobs(numbers).iter().filter(is_there).count()
}

/// Closed storage with 400 small blobs.
fn filled_storage() -> (TempDir, BlobFiles) {
    let directory = tempfile::tempdir().unwrap();
    let mut storage = BlobFiles::new(directory.path(), false);
    put(&mut storage, 0..400);
    storage.close();
    (directory, storage)
}

/// Zeroes one page of sled's file, at `tenths` / 10 of the file's length.
fn damage(directory: &TempDir, tenths: u64) {
    let path = directory.path().join("small/db");
    let file = File::options().write(true).open(path).unwrap();
    let offset = file.metadata().unwrap().len() * tenths / 10;
    file.write_all_at(&[0; 4096], offset).unwrap();
}

#[test]
fn blob_storage_can_be_used_at_once_after_it_was_closed() {
    let (_directory, mut storage) = filled_storage();
    for number in 400..420 {
        put(&mut storage, number..number + 1);
        storage.close();
    }
    assert_eq!(count(&mut storage, 0..420), 420);
}

#[test]
fn removed_blobs_give_their_space_back_and_the_others_stay() {
    let (directory, mut storage) = filled_storage();
    let size = || {
        fs::metadata(directory.path().join("small/db"))
            .unwrap()
            .len()
    };
    put(&mut storage, 400..10_000);
    let before = size();
    let hashes = Vec::from_iter(blobs(400..10_000).iter().map(Blob::hash));
    storage.remove(&hashes).unwrap();
    assert!(size() < before / 4, "{} of {before}", size());
    assert_eq!(
        (count(&mut storage, 0..400), storage.list().unwrap().len()),
        (400, 400)
    );
}

#[test]
fn an_unfinished_snapshot_of_sled_costs_no_blob() {
    let (directory, mut storage) = filled_storage();
    let snapshot = "small/snap.00000000FFFFFFFF.generating";
    fs::write(directory.path().join(snapshot), "").unwrap();
    assert_eq!(count(&mut storage, 0..400), 400);
}

#[test]
fn damage_that_shows_in_use_costs_only_the_blobs_near_it() {
    let (directory, mut storage) = filled_storage();
    // Reopening makes sled write a snapshot, so that it does not read its whole log at the next start.
    assert_eq!(count(&mut storage, 0..1), 1);
    storage.close();
    let path = directory.path().join("small/db");
    let mut file = fs::read(&path).unwrap();
    let victim = blobs(200..201).remove(0);
    // sled's log may hold several versions of the victim's page.
    while let Some(at) = file
        .windows(32)
        .position(|window| window == &victim.bytes()[..32])
    {
        file[at] ^= 1;
    }
    fs::write(path, file).unwrap();
    let left = count(&mut storage, 0..400);
    assert!((300..400).contains(&left), "{left}");
    put(&mut storage, 0..400);
    assert_eq!(storage.list().unwrap().len(), 400);
}

#[test]
fn blob_storage_takes_blobs_again_wherever_its_log_was_damaged() {
    for tenths in 0..10 {
        let (directory, mut storage) = filled_storage();
        damage(&directory, tenths);
        put(&mut storage, 0..400);
        assert_eq!(count(&mut storage, 0..400), 400);
    }
}

#[test]
fn is_catching_panics_is_true_only_inside_catch_panic() {
    assert_eq!(catch_panic::catch_panic(is_catching_panics), Some(true));
    assert_eq!(catch_panic::catch_panic::<()>(|| panic!("bad page")), None);
    assert!(!is_catching_panics());
}
