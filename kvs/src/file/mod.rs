//! The log on disk: one redb file.

mod tables;
mod unsynced;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use redb::backends::FileBackend;
use redb::{Builder, Database};

use self::tables::FORMAT;
use self::unsynced::Unsynced;
use crate::write::{Action, Ticket};
use crate::{Stored, Write, Written};

/// The log is read only once, so a cache is of little use. redb's default is 1 GiB.
const CACHE_BYTES: usize = 4 << 20;

/// Why the log's file could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file is not as it was written. [`LogFile::set_aside`] makes way for a new one.
    #[error("the log {} is damaged: {cause}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A later release wrote the file.
    #[error(
        "the log {} has format {found}, but this release reads formats up to {FORMAT}; \
         run the newer release",
        path.display()
    )]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format.
        found: u32,
    },
    /// The system refused, as on a full disk. Trying again may work.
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
        use redb::Error as Redb;
        let path = path.to_owned();
        let cause = match error.into() {
            Redb::Corrupted(cause) => cause,
            Redb::Io(cause) if is_about_content(&cause) => cause.to_string(),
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

fn is_about_content(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof
    )
}

/// Carries out a replica's writes. Its calls block.
#[derive(Debug)]
pub struct LogFile {
    path: PathBuf,
    durable: bool,
    /// `None` while there is no log, and after an error: redb must then be opened anew.
    database: Option<Database>,
    /// The write whose new log is in place, so that a retry does not set that log aside.
    created: Option<Ticket>,
}

impl LogFile {
    /// Reads and checks the log at `path`. While there is none, no file is made.
    ///
    /// Unless `durable`, nothing is synced: writes outlive the process, but not a power cut.
    pub fn open(path: &Path, durable: bool) -> Result<(Self, Option<Stored>), Error> {
        let mut file = Self {
            path: path.to_owned(),
            durable,
            database: None,
            created: None,
        };
        if !path.try_exists().map_err(|error| Error::new(path, error))? {
            return Ok((file, None));
        }
        // Opening for writing changes the file. Only one left by a crash cannot be read without.
        if let Ok(database) = builder().open_read_only(path) {
            check_format(path, tables::read_format(&database))?;
        }
        let database = file.connect().map_err(|error| Error::new(path, error))?;
        check_format(path, tables::read_format(&database))?;
        let stored = tables::read(&database).map_err(|error| Error::new(path, error))?;
        file.database = Some(database);
        Ok((file, Some(stored)))
    }

    /// Carries out `write`, wholly or not at all. After an error, give the same write again.
    pub fn write(&mut self, write: &Write) -> Result<Written, Error> {
        self.try_write(write)
            .map_err(|error| Error::new(&self.path, error))
    }

    /// Renames the log at `path`, if any, to `path.old`, in place of the last that was set aside.
    pub fn set_aside(path: &Path) -> Result<(), Error> {
        move_aside(path)
            .and_then(|()| sync_directory_of(path))
            .map_err(|error| Error::new(path, error))
    }

    fn try_write(&mut self, write: &Write) -> Result<Written, redb::Error> {
        let mut checkpoint = None;
        match &write.action {
            Action::SetAside => {
                self.database = None;
                move_aside(&self.path)?;
                self.sync_directory()?;
            }
            Action::Create(stored) => {
                if self.created != write.ticket {
                    self.create(stored)?;
                }
                self.created = write.ticket;
                self.sync_directory()?;
                self.created = None;
            }
            Action::Update(hard, update) => {
                checkpoint = update.checkpoint.clone();
                let database = self.database.take().map_or_else(|| self.connect(), Ok)?;
                let encoded = checkpoint.as_ref().map(|(at, state)| (at, &state[..]));
                tables::update(&database, *hard, update, encoded)?;
                self.database = Some(database);
            }
        }
        Ok(Written {
            ticket: write.ticket,
            checkpoint,
        })
    }

    /// At every instant `path` is the whole old log or the whole new one.
    fn create(&mut self, stored: &Stored) -> Result<(), redb::Error> {
        self.database = None;
        let draft = self.path.with_added_extension("new");
        let file = (File::options().read(true).write(true))
            .create(true)
            .truncate(true)
            .open(&draft)?;
        let database = self.database_in(file)?;
        tables::create(&database, stored)?;
        if self.path.try_exists()? {
            let old = old_path(&self.path);
            unless_absent(fs::remove_file(&old))?;
            fs::hard_link(&self.path, &old)?;
        }
        fs::rename(&draft, &self.path)?;
        self.database = Some(database);
        Ok(())
    }

    fn connect(&self) -> Result<Database, redb::Error> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        if file.metadata()?.len() == 0 {
            return Err(redb::Error::Corrupted("it is empty".to_owned()));
        }
        self.database_in(file)
    }

    fn database_in(&self, file: File) -> Result<Database, redb::Error> {
        let backend = FileBackend::new(file);
        Ok(if self.durable {
            builder().create_with_backend(backend)?
        } else {
            builder().create_with_backend(Unsynced(backend))?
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
    // Without the check, redb trusts a file that was closed cleanly, and may panic on damage.
    builder
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true);
    builder
}

fn check_format(path: &Path, format: Result<u32, redb::Error>) -> Result<(), Error> {
    match format.map_err(|error| Error::new(path, error))? {
        ..=FORMAT => Ok(()),
        found => Err(Error::Newer {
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
        // A crash in `create` can leave both names on one file, which `rename` would leave so.
        unless_absent(fs::remove_file(old_path(path)))?;
        fs::rename(path, old_path(path))?;
    }
    Ok(())
}

pub(crate) fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn sync_directory_of(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
