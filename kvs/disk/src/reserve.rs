//! Disk space that is set aside in case something else fills the disk.
//!
//! The reserve is a file whose blocks are allocated but hold no data. When a write finds the disk full, the
//! file shrinks to make room. It grows back once there is free space again.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use banyan_store::blob_store::DiskSpace;
use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

use crate::log_file::sync_directory_of;

/// The full size of the reserve is min(this, size of the disk / 8).
const MAX_BYTES: u64 = 64 << 20;
/// How much of the reserve is freed first for a failed write. Each further step is twice as large. The
/// reserve is freed in steps because whatever filled the disk may take any freed space that the write does
/// not use.
const FIRST_STEP_BYTES: u64 = 1 << 20;
/// Growing the reserve leaves at least this much free, so that the next write need not shrink the reserve
/// again.
const MIN_FREE_BYTES: u64 = 8 << 20;

/// The reserve of one state directory. Its methods block.
#[derive(Debug)]
pub struct DiskReserve {
    path: PathBuf,
}

/// Whether `error` means that the disk is full or a disk quota is used up.
pub fn is_out_of_space(error: &io::Error) -> bool {
    [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&error.kind())
}

/// The free space and size of the file system of `directory`. Unlimited if it does not report them.
pub(crate) fn disk_space(directory: &Path) -> DiskSpace {
    let disk = statvfs(directory).ok().filter(|disk| disk.blocks() > 0);
    disk.map_or(DiskSpace::UNLIMITED, |disk| DiskSpace {
        free: disk.blocks_available().saturating_mul(disk.fragment_size()),
        size: disk.blocks().saturating_mul(disk.fragment_size()),
    })
}

impl DiskReserve {
    /// The reserve in the same directory as `path`.
    pub fn beside(path: &Path) -> Self {
        Self {
            path: path.with_file_name("reserve"),
        }
    }

    /// Runs `write`. For as long as it fails with an error for which `needs_space` is true, frees more of the
    /// reserve and runs it again. The last 1 MiB is kept for reads and for starting an agent.
    pub fn spend<T, E>(
        &self,
        needs_space: fn(&E) -> bool,
        write: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        self.spend_down_to(FIRST_STEP_BYTES, needs_space, write)
    }

    /// Like [`Self::spend`], for a read that must first open a database. The read may also use half of the
    /// reserve's last 1 MiB.
    pub(crate) fn spend_on_read<T>(&self, read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.spend_down_to(FIRST_STEP_BYTES / 2, is_out_of_space, read)
    }

    /// Like [`Self::spend`], but may use the whole reserve. For writes that an agent cannot start without.
    pub fn spend_all<T, E>(
        &self,
        needs_space: fn(&E) -> bool,
        write: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        self.spend_down_to(0, needs_space, write)
    }

    /// Grows the reserve as far as the disk allows. Returns the space that would be free with a full reserve.
    pub(crate) fn refill(&self) -> DiskSpace {
        let space = disk_space(&self.path.with_file_name("."));
        let (reserved, full_size) = (self.reserved_bytes(), MAX_BYTES.min(space.size / 8));
        let keep_free = space.margin().max(MIN_FREE_BYTES);
        let available = space.free.saturating_sub(keep_free);
        let target = full_size.min(reserved.saturating_add(available));
        if target > reserved
            && let Err(error) = self.grow(target)
        {
            tracing::debug!("cannot grow {}: {error}", self.path.display());
        }
        let shortfall = full_size.saturating_sub(reserved);
        let free = space.free.saturating_sub(shortfall);
        DiskSpace { free, ..space }
    }

    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    fn spend_down_to<T, E>(
        &self,
        min_bytes: u64,
        needs_space: fn(&E) -> bool,
        mut write: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut step_bytes = FIRST_STEP_BYTES;
        loop {
            let outcome = write();
            let has_made_room = outcome.as_ref().is_err_and(needs_space)
                && self.shrink(step_bytes, min_bytes).unwrap_or(false);
            if !has_made_room {
                return outcome;
            }
            step_bytes = MAX_BYTES.min(2 * step_bytes);
        }
    }

    /// The space that the file really occupies. A copy of the file may have holes, which reserve nothing.
    fn reserved_bytes(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |file| file.len().min(file.blocks() * 512))
    }

    fn grow(&self, bytes: u64) -> io::Result<()> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.open(&self.path)?;
        file.lock()?;
        let grown = posix_fallocate(&file, 0, bytes as _);
        // Closing the file would not release the lock if a child process, between fork and exec, has a copy
        // of the descriptor.
        file.unlock()?;
        grown?;
        sync_directory_of(&self.path)
    }

    /// Frees up to `bytes`, but keeps at least `min_bytes`. Returns whether anything was freed.
    fn shrink(&self, bytes: u64, min_bytes: u64) -> io::Result<bool> {
        let file = File::options().write(true).open(&self.path)?;
        file.lock()?;
        let shrunk = file.metadata().and_then(|metadata| {
            let length = metadata.len().saturating_sub(bytes).max(min_bytes);
            match length < metadata.len() {
                true => file.set_len(length).map(|()| true),
                false => Ok(false),
            }
        });
        file.unlock()?;
        // Some file systems reuse the freed blocks only after a commit of their journal.
        let _ = file.sync_all();
        shrunk
    }
}
