//! Keeps the log in one redb file. To *set aside* a log is to rename its file, so that a new log can take its
//! place.

mod tables;
#[cfg(test)]
mod tests;
mod unsynced;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use banyan_raft::storage::{WriteAction, WriteId};
use banyan_raft::{StoredLog, Write, Written};
use redb::backends::FileBackend;
use redb::{Builder, Database};

use self::tables::FORMAT;
use self::unsynced::UnsyncedBackend;

/// The log is read only once, so a cache is of little use. redb's default is 1 GiB.
const CACHE_BYTES: usize = 4 << 20;

/// Why the log's file could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file is damaged. [`LogFile::set_aside`] makes way for a new one.
    #[error("the log {} is damaged: {cause}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with the file.
        cause: String,
    },
    /// A later release wrote the file.
    #[error(
        "the log {} has format {found}, but this release reads formats up to {FORMAT}; \
         run the newer release",
        path.display()
    )]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// The format number in the file.
        found: u32,
    },
    /// A system call failed, as on a full disk. Trying again may work.
    #[error("cannot use the log {}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
}

impl Error {
    fn new(path: &Path, error: impl Into<redb::Error>) -> Self {
        use ErrorKind::{InvalidData, UnexpectedEof};
        use redb::Error as Redb;
        let path = path.to_owned();
        let cause = match error.into() {
            Redb::Corrupted(cause) => cause,
            Redb::Io(cause) if matches!(cause.kind(), InvalidData | UnexpectedEof) => {
                cause.to_string()
            }
            error @ (Redb::TableDoesNotExist(_) | Redb::TableTypeMismatch(_)) => error.to_string(),
            Redb::Io(cause) => return Self::Io { path, cause },
            error => {
                let cause = io::Error::other(error.to_string());
                return Self::Io { path, cause };
            }
        };
        Self::Damaged { path, cause }
    }
}

/// The file of a replica's log. [`Self::open`] reads the log once, and [`Self::write`] then carries out each
/// of the replica's writes. Its methods block.
#[derive(Debug)]
pub struct LogFile {
    path: PathBuf,
    durable: bool,
    /// `None` while there is no log. Also `None` after an error, as the database must then be reopened.
    database: Option<Database>,
    /// The write that has put a new log in place but not yet synced the directory. A retry of that write must
    /// not set the new log aside.
    created_by: Option<WriteId>,
}

impl LogFile {
    /// Reads and checks the log at `path`. If there is no log, no file is created yet.
    ///
    /// Unless `durable`, nothing is synced: writes outlive the process, but not a power cut.
    pub fn open(path: &Path, durable: bool) -> Result<(Self, Option<StoredLog>), Error> {
        let mut file = Self {
            path: path.to_owned(),
            durable,
            database: None,
            created_by: None,
        };
        let failed = |error: redb::Error| Error::new(path, error);
        if !path.try_exists().map_err(|error| failed(error.into()))? {
            return Ok((file, None));
        }
        // Opening for writing changes the file, so check the format read-only first. The read-only open fails
        // for a file that was left by a crash, so check again after opening for writing.
        if let Ok(database) = builder().open_read_only(path) {
            check_format(path, tables::read_format(&database))?;
        }
        let database = file.open_database().map_err(failed)?;
        check_format(path, tables::read_format(&database))?;
        let stored = tables::read(&database).map_err(failed)?;
        file.database = Some(database);
        Ok((file, Some(stored)))
    }

    /// Carries out `write`, wholly or not at all. After an error, retry with the same write.
    pub fn write(&mut self, write: &Write) -> Result<Written, Error> {
        self.try_write(write)
            .map_err(|error| Error::new(&self.path, error))
    }

    /// Renames the log at `path`, if any, to `path.old`, replacing any log that was set aside earlier.
    pub fn set_aside(path: &Path) -> Result<(), Error> {
        move_aside(path)
            .and_then(|()| sync_directory_of(path))
            .map_err(|error| Error::new(path, error))
    }

    fn try_write(&mut self, write: &Write) -> Result<Written, redb::Error> {
        match &write.action {
            WriteAction::SetAside => {
                self.database = None;
                move_aside(&self.path)?;
                self.sync_directory()?;
            }
            WriteAction::Create(stored) => {
                if write.id.is_none() || self.created_by != write.id {
                    self.create(stored)?;
                }
                self.created_by = write.id;
                self.sync_directory()?;
                self.created_by = None;
            }
            WriteAction::Update(hard_state, update) => {
                let database = match self.database.take() {
                    Some(database) => database,
                    None => self.open_database()?,
                };
                tables::update(&database, *hard_state, update)?;
                self.database = Some(database);
            }
        }
        Ok(write.confirmation())
    }

    /// Replaces the log atomically: at every instant `path` is the whole old log or the whole new one.
    fn create(&mut self, stored: &StoredLog) -> Result<(), redb::Error> {
        self.database = None;
        let new_path = self.path.with_added_extension("new");
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .open(&new_path)?;
        let database = self.database_from_file(file)?;
        tables::create(&database, stored)?;
        if self.path.try_exists()? {
            let old = old_path(&self.path);
            ignore_not_found(fs::remove_file(&old))?;
            fs::hard_link(&self.path, &old)?;
        }
        fs::rename(&new_path, &self.path)?;
        self.database = Some(database);
        Ok(())
    }

    fn open_database(&self) -> Result<Database, redb::Error> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        if file.metadata()?.len() == 0 {
            return Err(redb::Error::Corrupted("it is empty".to_owned()));
        }
        self.database_from_file(file)
    }

    fn database_from_file(&self, file: File) -> Result<Database, redb::Error> {
        let backend = FileBackend::new(file);
        Ok(if self.durable {
            builder().create_with_backend(backend)?
        } else {
            builder().create_with_backend(UnsyncedBackend(backend))?
        })
    }

    fn sync_directory(&self) -> io::Result<()> {
        if self.durable {
            sync_directory_of(&self.path)?;
        }
        Ok(())
    }
}

fn builder() -> Builder {
    let mut builder = Builder::new();
    // Without the integrity check, redb trusts a file that was closed cleanly, and may panic on damage.
    builder
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true);
    builder
}

fn check_format(path: &Path, format: Result<u32, redb::Error>) -> Result<(), Error> {
    match format.map_err(|error| Error::new(path, error))? {
        ..=FORMAT => Ok(()),
        found => Err(Error::NewerFormat {
            path: path.to_owned(),
            found,
        }),
    }
}

fn old_path(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

fn move_aside(path: &Path) -> io::Result<()> {
    if path.try_exists()? {
        // A crash in `create` can leave both names linked to one file, and `rename` would then do nothing.
        ignore_not_found(fs::remove_file(old_path(path)))?;
        fs::rename(path, old_path(path))?;
    }
    Ok(())
}

pub(crate) fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

pub(crate) fn sync_directory_of(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
