//! Disk space that is set aside for the day when something else fills the disk.
//!
//! It is a file of no content. A write that finds the disk full gets a part of it, and the file
//! grows back once there is room again.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use banyan_store::archive::Room;
use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

/// The reserve is an eighth of the disk, and at most this.
const MAX_BYTES: u64 = 64 << 20;
/// The first part that a write gets. Each further one is twice as large. It is given in parts, as
/// whatever has filled the disk may take what the write leaves.
const PART_BYTES: u64 = 1 << 20;
/// Growing back leaves at least this much free, so that the next write does not undo it.
const MIN_FREE_BYTES: u64 = 8 << 20;

/// The reserve of one state directory. Its calls block.
#[derive(Debug)]
pub struct Reserve {
    path: PathBuf,
}

/// Whether more room might help.
pub fn is_out_of_room(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

/// What the file system of `directory` says.
pub(crate) fn room_in(directory: &Path) -> Room {
    let disk = statvfs(directory).ok().filter(|disk| disk.blocks() > 0);
    disk.map_or(Room::ENDLESS, |disk| Room {
        free: disk.blocks_available().saturating_mul(disk.fragment_size()),
        size: disk.blocks().saturating_mul(disk.fragment_size()),
    })
}

impl Reserve {
    /// That in the same directory as `path`.
    pub fn beside(path: &Path) -> Self {
        Self {
            path: path.with_file_name("reserve"),
        }
    }

    /// Repeats `write` with ever more of the reserve for as long as it `lacks_room`. The last part
    /// stays for reads and starts.
    pub fn spend<T, E>(
        &self,
        lacks_room: fn(&E) -> bool,
        write: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        self.spend_down_to(PART_BYTES, lacks_room, write)
    }

    /// Like [`Self::spend`], for a read that must first open a database. It gets half of the last part.
    pub(crate) fn spend_on_read<T>(&self, read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.spend_down_to(PART_BYTES / 2, is_out_of_room, read)
    }

    /// Like [`Self::spend`], for what an agent cannot start without.
    pub fn spend_all<T, E>(
        &self,
        lacks_room: fn(&E) -> bool,
        write: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        self.spend_down_to(0, lacks_room, write)
    }

    /// Grows as far as the disk allows, and gives the room that is left beside a whole reserve.
    pub(crate) fn refill(&self) -> Room {
        let room = room_in(self.directory());
        let (held, whole) = (self.held(), MAX_BYTES.min(room.size / 8));
        let spare = room.free.saturating_sub(room.margin().max(MIN_FREE_BYTES));
        let target = whole.min(held.saturating_add(spare));
        if target > held
            && let Err(error) = self.grow(target)
        {
            tracing::debug!("cannot grow {}: {error}", self.path.display());
        }
        let free = room.free.saturating_sub(whole.saturating_sub(held));
        Room { free, ..room }
    }

    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    fn spend_down_to<T, E>(
        &self,
        floor: u64,
        lacks_room: fn(&E) -> bool,
        mut write: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut part = PART_BYTES;
        loop {
            match write() {
                Err(error) if lacks_room(&error) && self.shrink(part, floor).unwrap_or(false) => {
                    part = MAX_BYTES.min(2 * part)
                }
                outcome => return outcome,
            }
        }
    }

    /// A copy of the file may have holes, which set nothing aside.
    fn held(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |file| file.len().min(file.blocks() * 512))
    }

    fn grow(&self, bytes: u64) -> io::Result<()> {
        let mut options = File::options();
        let file = (options.read(true).write(true).create(true).mode(0o600)).open(&self.path)?;
        file.lock()?;
        let grown = posix_fallocate(&file, 0, bytes as _);
        // Closing would not do, as a process that is being started may share the file.
        file.unlock()?;
        grown?;
        File::open(self.directory())?.sync_all()
    }

    /// Says whether there was anything to give.
    fn shrink(&self, bytes: u64, floor: u64) -> io::Result<bool> {
        let file = File::options().write(true).open(&self.path)?;
        file.lock()?;
        let shrunk = file.metadata().and_then(|found| {
            let length = found.len().saturating_sub(bytes).max(floor);
            match length < found.len() {
                true => file.set_len(length).map(|()| true),
                false => Ok(false),
            }
        });
        file.unlock()?;
        // Some file systems give the blocks out again only after a commit.
        let _ = file.sync_all();
        shrunk
    }

    fn directory(&self) -> &Path {
        let parent = self.path.parent().filter(|path| *path != Path::new(""));
        parent.unwrap_or(Path::new("."))
    }
}
