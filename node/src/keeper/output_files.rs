//! The body of the thread that writes one attempt's output files, and its real [`FileSystem`].

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use banyan_keeper::io::{FileWrites, Input};
use banyan_keeper::writer::{FileSystem, Stat, Writer};
use banyan_sched::AttemptId;
use bstr::BStr;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::Mode;
use nix::unistd::{geteuid, getuid};

use super::attempts::IoEvent;
use super::file_threads::FileThread;
use crate::credentials;

/// While waiting for a FIFO, a terminal or a kernel file lease: how often to retry, and to check whether the
/// thread has been abandoned.
const RETRY_MILLIS: u8 = 50;
/// The most bytes read from a claim. That is ample, as a claim names each of a job's files at most once.
const MAX_CLAIM_BYTES: u64 = 16 << 20;
/// The most entries read from a claims directory.
const MAX_CLAIMS: usize = 1 << 16;

/// Carries out each batch in turn, with its user's rights.
pub fn write_batches(
    thread: &FileThread,
    attempt: AttemptId,
    default_umask: u32,
    awaits_readers: &AtomicBool,
    batches: Receiver<FileWrites>,
) {
    let mut writer = Writer::default();
    for batch in batches {
        let mode = Mode::from_bits_truncate(0o666 & !batch.umask.unwrap_or(default_umask));
        let mut system = RealFileSystem {
            thread,
            awaits_readers,
            mode,
        };
        let user = &batch.user;
        let outcome = credentials::act_as(user, || writer.write(&mut system, &batch))
            .unwrap_or_else(|error| Err(format!("cannot write files as {}: {error}", user.name)));
        let input = Input::FilesWritten(attempt, outcome);
        thread.report(IoEvent::Input(attempt, input));
    }
}

/// The real file system. It waits for FIFOs and terminals only until the thread is abandoned.
struct RealFileSystem<'a> {
    thread: &'a FileThread,
    /// Whether to wait for a FIFO's first reader. It is false once the job is being stopped, so that the
    /// output of the job's other nodes is not held up.
    awaits_readers: &'a AtomicBool,
    /// The mode of a new output file.
    mode: Mode,
}

impl FileSystem for RealFileSystem<'_> {
    type File = File;

    fn open(&mut self, path: &BStr) -> io::Result<File> {
        let path = as_path(path);
        let is_fifo = || fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_fifo());
        loop {
            match append_to(path, self.mode) {
                Err(Errno::ENXIO) if is_fifo() && !self.awaits_readers.load(Ordering::Relaxed) => {
                    return File::options().append(true).open("/dev/null");
                }
                Err(Errno::ENXIO) if is_fifo() && self.thread.is_awaited() => {}
                // Another process has a lease on the file (`F_SETLEASE`), and the kernel has told that
                // process to give the lease up.
                Err(Errno::EWOULDBLOCK) if self.thread.is_awaited() => {}
                outcome => return Ok(outcome?),
            }
            std::thread::sleep(Duration::from_millis(RETRY_MILLIS.into()));
        }
    }

    fn stat(&mut self, file: &File) -> io::Result<Option<Stat>> {
        let metadata = file.metadata()?;
        let (id, length) = ((metadata.dev(), metadata.ino()), metadata.len());
        Ok(metadata.is_file().then_some(Stat { id, length }))
    }

    fn append(&mut self, mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match file.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock && self.thread.is_awaited() => {
                    let writable = PollFd::new(file.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [writable], RETRY_MILLIS);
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
            // The file system does not support syncing.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        }
    }

    fn create(&mut self, directory: &BStr, name: &str) -> io::Result<File> {
        let _ = DirBuilder::new().mode(0o700).create(as_path(directory));
        let mut options = private_open_options();
        (options.write(true).create(true)).open(check_directory_owner(directory)?.join(name))
    }

    fn overwrite(&mut self, file: &File, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, 0)
    }

    fn list(&mut self, directory: &BStr) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(check_directory_owner(directory)?)?.take(MAX_CLAIMS);
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        entries.map(|entry| entry.map(name)).collect()
    }

    fn read(&mut self, path: &BStr) -> io::Result<Vec<u8>> {
        let file = private_open_options().read(true).open(as_path(path))?;
        let mut bytes = Vec::new();
        file.take(MAX_CLAIM_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn copy(&mut self, from: &BStr, length: u64, to: &BStr) -> io::Result<()> {
        let mut options = File::options();
        let original = (options.read(true).custom_flags(libc::O_NONBLOCK)).open(as_path(from))?;
        let mut copy = private_open_options()
            .write(true)
            .create_new(true)
            .open(as_path(to))?;
        let metadata = original.metadata()?;
        io::copy(&mut original.take(length), &mut copy)?;
        // This may fail, as the user need not be in the original's group.
        let _ = std::os::unix::fs::fchown(&copy, None, Some(metadata.gid()));
        copy.set_permissions(metadata.permissions())?;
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

/// Refuses a claims directory of another user. In a place like `/tmp`, that user could plant claims that make
/// a writer truncate the job's output files.
fn check_directory_owner(path: &BStr) -> io::Result<&Path> {
    let metadata = fs::symlink_metadata(as_path(path))?;
    match metadata.is_dir() && metadata.uid() == geteuid().as_raw() {
        true => Ok(as_path(path)),
        false => Err(ErrorKind::PermissionDenied.into()),
    }
}

/// The options for opening files in the claims directory.
fn private_open_options() -> fs::OpenOptions {
    let mut options = File::options();
    options.mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

fn append_to(path: &Path, mode: Mode) -> nix::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT;
    let flags = flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    // Through the links in `/proc/self/fd`, a user could reach the keeper's open files without the right to
    // enter their directories.
    let how = OpenHow::new()
        .flags(flags)
        .mode(mode)
        .resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let acts_as_other_user = geteuid() != getuid();
    match acts_as_other_user.then(|| openat2(AT_FDCWD, path, how)) {
        None | Some(Err(Errno::ENOSYS)) => open(path, flags, mode),
        Some(outcome) => outcome,
    }
    .map(File::from)
}
