//! The real file system, for the thread that writes one attempt's output files.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use banyan_sched::AttemptId;
use bstr::BStr;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::Mode;
use nix::unistd::{geteuid, getuid};

use super::attempts::Report;
use super::file_threads::FileThread;
use crate::driver::credentials;
use crate::keeper::io::{FileWrites, Input};
use crate::keeper::writer::{FileSystem, Stat, Writer};

/// How often a wait for a FIFO's reader looks again, and whether the attempt is still there.
const RETRY_MILLIS: u8 = 50;
/// A claim names each of a job's files at most once. No more of one is read.
const MAX_CLAIM_BYTES: u64 = 16 << 20;
/// No more of a directory of claims is read.
const MAX_CLAIMS: usize = 1 << 16;

/// Carries out each batch in turn, with its user's rights.
pub fn write(
    thread: &FileThread,
    attempt: AttemptId,
    default_umask: u32,
    batches: Receiver<FileWrites>,
) {
    let mut writer = Writer::default();
    for batch in batches {
        let mode = Mode::from_bits_truncate(0o666 & !batch.umask.unwrap_or(default_umask));
        let write = || writer.write(&mut Disk { thread, mode }, &batch);
        let outcome = credentials::act_as(&batch.user, write).unwrap_or_else(|error| {
            Err(format!(
                "cannot write files as {}: {error}",
                batch.user.name
            ))
        });
        let input = Input::FilesWritten(attempt, outcome);
        thread.report(Report::Input(attempt, input));
    }
}

/// It waits for FIFOs and terminals only while the attempt is there.
struct Disk<'a> {
    thread: &'a FileThread,
    /// That of a new output file.
    mode: Mode,
}

impl FileSystem for Disk<'_> {
    type File = File;

    fn open(&mut self, path: &BStr) -> io::Result<File> {
        let path = as_path(path);
        let is_fifo = || fs::metadata(path).is_ok_and(|found| found.file_type().is_fifo());
        loop {
            match append_to(path, self.mode) {
                Err(Errno::ENXIO) if is_fifo() && self.thread.is_awaited() => {}
                // Another process has a lease on it, and has been told to give that up.
                Err(Errno::EWOULDBLOCK) if self.thread.is_awaited() => {}
                outcome => return Ok(outcome?),
            }
            std::thread::sleep(Duration::from_millis(RETRY_MILLIS.into()));
        }
    }

    fn stat(&mut self, file: &File) -> io::Result<Option<Stat>> {
        let found = file.metadata()?;
        let (id, length) = ((found.dev(), found.ino()), found.len());
        Ok(found.is_file().then_some(Stat { id, length }))
    }

    fn append(&mut self, mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match file.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock && self.thread.is_awaited() => {
                    let _ = poll(
                        &mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)],
                        RETRY_MILLIS,
                    );
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn truncate(&mut self, file: &File, length: u64) -> io::Result<()> {
        file.set_len(length)
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        match file.sync_data() {
            // Its file system has no such thing.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        }
    }

    fn create(&mut self, directory: &BStr, name: &str) -> io::Result<File> {
        let _ = DirBuilder::new().mode(0o700).create(as_path(directory));
        let mut options = private();
        (options.write(true).create(true)).open(own_directory(directory)?.join(name))
    }

    fn overwrite(&mut self, file: &File, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, 0)
    }

    fn list(&mut self, directory: &BStr) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(own_directory(directory)?)?.take(MAX_CLAIMS);
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        entries.map(|entry| entry.map(name)).collect()
    }

    fn read(&mut self, path: &BStr) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (private().read(true).open(as_path(path))?, Vec::new());
        file.take(MAX_CLAIM_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn copy(&mut self, from: &BStr, length: u64, to: &BStr) -> io::Result<()> {
        let mut options = File::options();
        let original = (options.read(true).custom_flags(libc::O_NONBLOCK)).open(as_path(from))?;
        let mut copy = private().write(true).create_new(true).open(as_path(to))?;
        let found = original.metadata()?;
        io::copy(&mut original.take(length), &mut copy)?;
        // The user need not be in that group.
        let _ = std::os::unix::fs::fchown(&copy, None, Some(found.gid()));
        copy.set_permissions(found.permissions())?;
        self.sync(&copy)
    }

    fn rename(&mut self, from: &BStr, to: &BStr) -> io::Result<()> {
        fs::rename(as_path(from), fs::canonicalize(as_path(to))?)
    }

    fn remove(&mut self, path: &BStr) -> io::Result<()> {
        fs::remove_file(as_path(path)).or_else(|_| fs::remove_dir(as_path(path)))
    }
}

fn as_path(bytes: &BStr) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// In a place like `/tmp`, another user could plant claims that make a writer cut its files short.
fn own_directory(path: &BStr) -> io::Result<&Path> {
    let found = fs::symlink_metadata(as_path(path))?;
    match found.is_dir() && found.uid() == geteuid().as_raw() {
        true => Ok(as_path(path)),
        false => Err(ErrorKind::PermissionDenied.into()),
    }
}

/// For the files among the claims.
fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

fn append_to(path: &Path, mode: Mode) -> nix::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT;
    let flags = flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    // The links in `/proc/self/fd` would lead a user past the directories of the keeper's files.
    let how = OpenHow::new()
        .flags(flags)
        .mode(mode)
        .resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let is_borrowed = geteuid() != getuid();
    match is_borrowed.then(|| openat2(AT_FDCWD, path, how)) {
        None | Some(Err(Errno::ENOSYS)) => open(path, flags, mode),
        Some(outcome) => outcome,
    }
    .map(File::from)
}
