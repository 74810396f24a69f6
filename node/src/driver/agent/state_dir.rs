//! The state directory: its lock, and the small files that are replaced as a whole.
//!
//! | file | holds |
//! | --- | --- |
//! | `lock` | nothing; the running agent holds a lock on it |
//! | `identity` | the agent's secret key, and the number of its last boot |
//! | `memory` | its [`Memory`] of the instance |
//! | `log` | the replicated log, on members of the council |
//! | `blobs` | the blobs that the log's checkpoint names, and later ones |
//! | `reserve` | disk space for those two, should the disk fill up |
//! | `identity.new`, `memory.new` | disk space for the next version of each |

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use banyan_overlay::frame;
use banyan_overlay::quic::Identity;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::event_loop::now;
use crate::core::{Memory, next_boot};
use crate::driver::{Error, key_file};

/// Raised when an older release would misread a file.
const FORMAT: u32 = 1;

/// A state directory that this process alone uses.
pub struct StateDir {
    path: PathBuf,
    durable: bool,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

/// One start of an agent.
#[derive(Serialize, Deserialize)]
pub struct Boot {
    secret: [u8; 32],
    number: u64,
}

impl Boot {
    /// Under a new identity.
    pub fn first() -> Result<Self, Error> {
        Ok(Self {
            secret: key_file::random()?,
            number: 1,
        })
    }
}

impl StateDir {
    /// Creates the directory if need be, and locks it.
    pub fn open(path: &Path, durable: bool) -> Result<Self, Error> {
        create(path, durable).map_err(Error::file("create the state directory", path))?;
        let failed = Error::file("lock the state directory", path);
        let lock = private_file(&path.join("lock")).map_err(&failed)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self {
                path: path.into(),
                durable,
                _lock: lock,
            }),
            Err(TryLockError::WouldBlock) => Err(Error::StateDirInUse(path.into())),
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
    }

    pub fn log_path(&self) -> PathBuf {
        self.path.join("log")
    }

    pub fn blobs_path(&self) -> PathBuf {
        self.path.join("blobs")
    }

    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// This start, under an identity that is made on the first.
    pub fn next_boot(&self) -> Result<Boot, Error> {
        Ok(match self.read("identity")? {
            Some(Boot { secret, number }) => Boot {
                secret,
                number: next_boot(number, now().wall),
            },
            None => Boot::first()?,
        })
    }

    /// Counts it on disk.
    pub fn begin(&self, boot: Boot) -> Result<(Identity, u64), Error> {
        self.replace("identity", &boot)?;
        Ok((Identity(boot.secret), boot.number))
    }

    pub fn recall(&self) -> Result<Memory, Error> {
        Ok(self.read("memory")?.unwrap_or_default())
    }

    pub fn remember(&self, memory: &Memory) -> Result<(), Error> {
        self.replace("memory", memory)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let path = self.path.join(name);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.map_err(Error::file("read", &path))?,
        };
        let damaged = |why: frame::Malformed| Error::Damaged(path.clone(), why.to_string());
        let header: Versioned<serde::de::IgnoredAny> = frame::decode(&bytes).map_err(damaged)?;
        if header.format > FORMAT {
            return Err(Error::NewerFormat(path, header.format));
        }
        let whole: Versioned<T> = frame::decode(&bytes).map_err(damaged)?;
        Ok(Some(whole.content))
    }

    /// After a crash at any point, the file has either its old content or the new.
    ///
    /// The file changes places with its draft, which stays. So a full disk does not prevent this.
    fn replace(&self, name: &str, content: &impl Serialize) -> Result<(), Error> {
        let path = self.path.join(name);
        let draft = path.with_extension("new");
        let bytes = frame::encode(&Versioned {
            format: FORMAT,
            content,
        });
        let write = || {
            overwrite(&draft, &bytes)?;
            sync(&draft, self.durable)?;
            let exchange = RenameFlags::RENAME_EXCHANGE;
            if renameat2(AT_FDCWD, &draft, AT_FDCWD, &path, exchange).is_err() {
                fs::rename(&draft, &path)?;
                let _ = overwrite(&draft, &bytes);
            }
            sync(&self.path, self.durable)
        };
        write().map_err(Error::file("write", &path))
    }
}

fn create(path: &Path, durable: bool) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else {
        return Ok(());
    };
    create(parent, durable)?;
    // Others may pass through to the socket, but list nothing. Agents may share a parent.
    DirBuilder::new().recursive(true).mode(0o711).create(path)?;
    sync(parent, durable)
}

/// Uses the blocks that the file has.
fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = private_file(path)?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)
}

fn private_file(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

fn sync(path: &Path, durable: bool) -> io::Result<()> {
    if durable {
        File::open(path)?.sync_all()
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use banyan_overlay::InstanceId;

    use super::*;

    #[test]
    fn identity_and_memory_last_and_boots_count_up() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("deep/state");
        let memory = Memory {
            instance: Some(InstanceId(7)),
            ..Memory::default()
        };
        let state = StateDir::open(&path, true).unwrap();
        let (identity, first) = state.begin(state.next_boot().unwrap()).unwrap();
        assert_eq!(state.recall().unwrap(), Memory::default());
        state.remember(&memory).unwrap();
        let (again, second) = state.begin(state.next_boot().unwrap()).unwrap();
        assert_eq!(again.peer(), identity.peer());
        assert!(second > first);
        assert_eq!(state.recall().unwrap(), memory);
    }

    #[test]
    fn a_directory_serves_one_agent_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let _first = StateDir::open(dir.path(), false).unwrap();
        assert!(matches!(
            StateDir::open(dir.path(), false),
            Err(Error::StateDirInUse(_))
        ));
    }

    #[test]
    fn a_newer_or_damaged_file_is_named_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let state = StateDir::open(dir.path(), false).unwrap();
        let path = dir.path().join("identity");
        let newer = frame::encode(&Versioned {
            format: FORMAT + 1,
            content: "who knows",
        });
        fs::write(&path, &newer).unwrap();
        assert!(matches!(state.next_boot(), Err(Error::NewerFormat(named, _)) if named == path));
        fs::write(&path, &newer[..5]).unwrap();
        assert!(matches!(state.next_boot(), Err(Error::Damaged(named, _)) if named == path));
        assert_eq!(fs::read(&path).unwrap(), newer[..5]);
    }
}
