//! Tests of [`LogFile`].

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use banyan_base::cbor;
use banyan_raft::storage::{Entry, LogUpdate, WriteAction};
use banyan_raft::{MemberId, Output, Replica, StoredLog, Write};
use bytes::Bytes;
use fastrand::Rng;
use tempfile::TempDir;

use crate::{Error, LogFile};

fn log_path(directory: &TempDir) -> PathBuf {
    directory.path().join("log")
}

fn read(path: &Path) -> Result<Option<StoredLog>, Error> {
    LogFile::open(path, true).map(|(_, stored)| stored)
}

fn create_write(stored: &StoredLog) -> Write {
    let now = Instant::now();
    match Replica::create(now, stored.clone(), 1).poll_output() {
        Some(Output::Write(write)) => write,
        other => panic!("the first output is {other:?}"),
    }
}

fn create(path: &Path, id: u64) -> StoredLog {
    let stored = StoredLog::recovered(MemberId(id), 5, "needle".repeat(100_000).into());
    let (mut file, _) = LogFile::open(path, true).unwrap();
    file.write(&create_write(&stored)).unwrap();
    stored
}

/// A write that a replica with this log might make.
fn random_update(rng: &mut Rng, log: &StoredLog) -> Write {
    let (mut hard_state, mut update) = (log.hard_state, LogUpdate::default());
    hard_state.term += rng.u64(..2);
    hard_state.vote = rng.bool().then(|| MemberId(rng.u64(1..4)));
    let state = Bytes::from(vec![rng.u8(..); rng.usize(..600_000)]);
    let mut checkpoint = log.checkpoint.clone();
    let mut last = log.last_index();
    if rng.u8(..10) == 0 {
        (checkpoint.index, checkpoint.term) = (hard_state.commit + rng.u64(1..9), hard_state.term);
        (hard_state.commit, last) = (checkpoint.index, checkpoint.index);
        update.install(checkpoint, state);
    } else if rng.u8(..10) == 0 && hard_state.commit > checkpoint.index {
        let covered = rng.u64(1..=hard_state.commit - checkpoint.index);
        checkpoint.index += covered;
        checkpoint.term = log.entries[covered as usize - 1].term;
        update.checkpoint = Some((checkpoint, state));
    }
    if rng.bool() {
        let entry = Entry {
            term: hard_state.term,
            change: None,
            command: vec![rng.u8(..); rng.usize(..50)].into(),
        };
        let (from, count) = (rng.u64(hard_state.commit + 1..=last + 1), rng.usize(1..5));
        update.append(from, &vec![entry; count]);
        last = from + count as u64 - 1;
    }
    hard_state.commit = rng.u64(hard_state.commit..=last);
    let acked = BTreeMap::from([(MemberId(2), (hard_state.term, hard_state.commit))]);
    update.acked = (rng.bool()).then(|| cbor::decode(&cbor::encode(&acked)).unwrap());
    Write {
        id: None,
        action: WriteAction::Update(hard_state, update),
    }
}

#[test]
fn the_file_holds_what_the_log_in_memory_does() {
    for seed in 0..4 {
        let (mut rng, directory) = (Rng::with_seed(seed), TempDir::new().unwrap());
        let mut log = Some(create(&log_path(&directory), 1));
        for _ in 0..8 {
            let (mut file, _) = LogFile::open(&log_path(&directory), false).unwrap();
            for _ in 0..rng.u8(1..30) {
                let write = random_update(&mut rng, log.as_ref().unwrap());
                let (expected, written) = (write.apply_to(&mut log), file.write(&write).unwrap());
                assert!(written.checkpoint == expected.checkpoint);
            }
            drop(file);
            assert!(read(&log_path(&directory)).unwrap() == log, "seed {seed}");
        }
    }
}

#[test]
fn there_is_no_file_until_there_is_a_log() {
    let directory = TempDir::new().unwrap();
    let (mut file, stored) = LogFile::open(&log_path(&directory), true).unwrap();
    file.write(&Write::set_aside()).unwrap();
    assert_eq!(stored, None);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn the_previous_log_is_kept_aside() {
    let directory = TempDir::new().unwrap();
    let (path, old) = (log_path(&directory), directory.path().join("log.old"));
    let (first, second) = (create(&path, 1), create(&path, 2));
    assert_eq!(read(&old).unwrap(), Some(first));
    let (mut file, _) = LogFile::open(&path, true).unwrap();
    file.write(&Write::set_aside()).unwrap();
    assert_eq!(read(&path).unwrap(), None);
    assert_eq!(read(&old).unwrap(), Some(second));
}

#[test]
fn a_write_that_failed_can_be_given_again() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("later/log");
    let stored = StoredLog::joining(MemberId(1));
    let (write, (mut file, _)) = (create_write(&stored), LogFile::open(&path, true).unwrap());
    assert!(matches!(file.write(&write), Err(Error::Io { .. })));
    fs::create_dir(path.parent().unwrap()).unwrap();
    file.write(&write).unwrap();
    drop(file);
    assert_eq!(read(&path).unwrap(), Some(stored));
}

#[test]
fn damage_is_named_and_never_served() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(5000),
        |bytes| bytes[..16].fill(0),
        |bytes| {
            let at = bytes.windows(6).position(|window| window == b"needle");
            bytes[at.unwrap()] = b'N';
        },
    ];
    for damage in damages {
        let directory = TempDir::new().unwrap();
        let path = log_path(&directory);
        create(&path, 1);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let error = read(&path).map(drop).unwrap_err();
        assert!(matches!(error, Error::Damaged { .. }), "{error:?}");
        assert!(error.to_string().contains(path.to_str().unwrap()));
        LogFile::set_aside(&path).unwrap();
        assert_eq!(read(&path).unwrap(), None);
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let directory = TempDir::new().unwrap();
    let path = log_path(&directory);
    create(&path, 1);
    let transaction = redb::Database::open(&path).unwrap().begin_write().unwrap();
    let meta = redb::TableDefinition::<&str, &[u8]>::new("meta");
    let mut table = transaction.open_table(meta).unwrap();
    table.insert("format", &[3][..]).unwrap();
    drop(table);
    transaction.commit().unwrap();
    let before = fs::read(&path).unwrap();
    assert!(matches!(
        read(&path),
        Err(Error::NewerFormat { found: 3, .. })
    ));
    assert!(fs::read(&path).unwrap() == before);
}
