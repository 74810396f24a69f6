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

fn put(shelf: &mut BlobFiles, numbers: Range<u64>) {
    shelf.put(&Vec::from_iter(&blobs(numbers))).unwrap();
}

fn count(shelf: &mut BlobFiles, numbers: Range<u64>) -> usize {
    let is_there = |blob: &&Blob| shelf.get(blob.hash()).unwrap().as_ref() == Some(blob.bytes());
    blobs(numbers).iter().filter(is_there).count()
}

/// A closed shelf with 400 small blobs.
fn stocked() -> (TempDir, BlobFiles) {
    let directory = tempfile::tempdir().unwrap();
    let mut shelf = BlobFiles::new(directory.path(), false);
    put(&mut shelf, 0..400);
    shelf.close();
    (directory, shelf)
}

/// Zeroes a page of sled's file, so many tenths of the way in.
fn damage(directory: &TempDir, tenths: u64) {
    let path = directory.path().join("small/db");
    let file = File::options().write(true).open(path).unwrap();
    let offset = file.metadata().unwrap().len() * tenths / 10;
    file.write_all_at(&[0; 4096], offset).unwrap();
}

#[test]
fn a_shelf_can_be_used_at_once_after_it_was_closed() {
    let (_directory, mut shelf) = stocked();
    for number in 400..420 {
        put(&mut shelf, number..number + 1);
        shelf.close();
    }
    assert_eq!(count(&mut shelf, 0..420), 420);
}

#[test]
fn removed_blobs_give_their_space_back_and_the_others_stay() {
    let (directory, mut shelf) = stocked();
    let size = || {
        fs::metadata(directory.path().join("small/db"))
            .unwrap()
            .len()
    };
    put(&mut shelf, 400..10_000);
    let before = size();
    let hashes = Vec::from_iter(blobs(400..10_000).iter().map(Blob::hash));
    shelf.remove(&hashes).unwrap();
    assert!(size() < before / 4, "{} of {before}", size());
    assert_eq!(
        (count(&mut shelf, 0..400), shelf.list().unwrap().len()),
        (400, 400)
    );
}

#[test]
fn an_unfinished_snapshot_of_sled_costs_no_blob() {
    let (directory, mut shelf) = stocked();
    let snapshot = "small/snap.00000000FFFFFFFF.generating";
    fs::write(directory.path().join(snapshot), "").unwrap();
    assert_eq!(count(&mut shelf, 0..400), 400);
}

#[test]
fn damage_that_shows_in_use_costs_only_the_blobs_near_it() {
    let (directory, mut shelf) = stocked();
    // sled reads no more of its log at the next start, once it has a snapshot.
    assert_eq!(count(&mut shelf, 0..1), 1);
    shelf.close();
    let path = directory.path().join("small/db");
    let mut file = fs::read(&path).unwrap();
    let victim = blobs(200..201).remove(0);
    // The log may hold several versions of its page.
    while let Some(at) = file.windows(32).position(|it| it == &victim.bytes()[..32]) {
        file[at] ^= 1;
    }
    fs::write(path, file).unwrap();
    let left = count(&mut shelf, 0..400);
    assert!((300..400).contains(&left), "{left}");
    put(&mut shelf, 0..400);
    assert_eq!(shelf.list().unwrap().len(), 400);
}

#[test]
fn a_shelf_takes_blobs_again_wherever_its_log_was_damaged() {
    for tenths in 0..10 {
        let (directory, mut shelf) = stocked();
        damage(&directory, tenths);
        put(&mut shelf, 0..400);
        assert_eq!(count(&mut shelf, 0..400), 400);
    }
}

#[test]
fn a_panic_is_known_as_contained_only_where_it_is_caught() {
    assert_eq!(containment::contain(is_panic_contained), Some(true));
    assert_eq!(containment::contain::<()>(|| panic!("bad page")), None);
    assert!(!is_panic_contained());
}
