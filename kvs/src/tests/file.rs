//! The log's file.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tempfile::TempDir;

use super::chaos::stir;
use super::group::Group;
use crate::{Error, LogFile, MemberId, Output, Replica, Stored, Write};

fn log_in(directory: &TempDir) -> PathBuf {
    directory.path().join("log")
}

fn read(path: &Path) -> Result<Option<Stored>, Error> {
    LogFile::open(path, true).map(|(_, stored)| stored)
}

fn creation(stored: &Stored) -> Write {
    let now = Instant::now();
    match Replica::create(now, stored.clone(), 1).poll_output(now) {
        Some(Output::Write(write)) => write,
        other => panic!("the first output is {other:?}"),
    }
}

fn create(path: &Path, id: u64) -> Stored {
    let stored = Stored::recovered(MemberId(id), 5, "needle".repeat(100_000).into());
    let (mut file, _) = LogFile::open(path, true).unwrap();
    file.write(&creation(&stored)).unwrap();
    stored
}

#[test]
fn the_file_holds_what_the_log_in_memory_does() {
    for seed in 0..4 {
        let mut group = Group::founded(3, seed);
        for member in group.members.values_mut() {
            let directory = TempDir::new().unwrap();
            let (file, _) = LogFile::open(&log_in(&directory), false).unwrap();
            member.file = Some((directory, file));
        }
        for _ in 0..8 {
            stir(&mut group, 300);
            for member in group.members.values_mut().take(3) {
                let (directory, file) = member.file.take().unwrap();
                drop(file);
                let (file, stored) = LogFile::open(&log_in(&directory), false).unwrap();
                assert_eq!(stored, member.disk);
                member.file = Some((directory, file));
            }
            group
                .members
                .values_mut()
                .for_each(|m| m.is_stalled = false);
        }
    }
}

#[test]
fn there_is_no_file_until_there_is_a_log() {
    let directory = TempDir::new().unwrap();
    let (mut file, stored) = LogFile::open(&log_in(&directory), true).unwrap();
    file.write(&Write::set_aside()).unwrap();
    assert_eq!(stored, None);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn the_previous_log_is_kept_aside() {
    let directory = TempDir::new().unwrap();
    let (path, old) = (log_in(&directory), directory.path().join("log.old"));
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
    let stored = Stored::joining(MemberId(1));
    let (write, (mut file, _)) = (creation(&stored), LogFile::open(&path, true).unwrap());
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
        let path = log_in(&directory);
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
    let path = log_in(&directory);
    create(&path, 1);
    let transaction = redb::Database::open(&path).unwrap().begin_write().unwrap();
    let meta = redb::TableDefinition::<&str, &[u8]>::new("meta");
    let mut table = transaction.open_table(meta).unwrap();
    table.insert("format", &[3][..]).unwrap();
    drop(table);
    transaction.commit().unwrap();
    let before = fs::read(&path).unwrap();
    assert!(matches!(read(&path), Err(Error::Newer { found: 3, .. })));
    assert!(fs::read(&path).unwrap() == before);
}
