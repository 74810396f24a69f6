//! The state directory: its lock, and the small files that are replaced as a whole.
//!
//! | file | holds |
//! | --- | --- |
//! | `lock` | nothing; the running agent holds a lock on it |
//! | `identity` | the agent's secret key, and the number of its last boot |
//! | `memory` | the agent's [`NodeMeta`]: what it knows of its instance |
//! | `log` | the replicated log, on members of the council |
//! | `blobs` | the blobs that the log's checkpoint names, and later ones |
//! | `reserve` | disk space kept for the log and the blobs, should the disk fill up |
//! | `identity.new`, `memory.new` | disk space for the next version of each file |

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use banyan_agent::{NodeMeta, next_boot};
use banyan_base::cbor;
use banyan_quic::Identity;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::event_loop::now;
use crate::{Error, key_file};

/// The version of the files' format. Raise it when an older release would misread a file.
const FORMAT: u32 = 1;

/// A state directory that this process alone uses.
pub struct StateDir {
    path: PathBuf,
    pub durable: bool,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

/// The content of the `identity` file: the agent's secret key and its boot number.
#[derive(Serialize, Deserialize)]
pub struct Boot {
    secret: [u8; 32],
    number: u64,
}

impl Boot {
    /// The first boot of a new identity.
    pub fn first() -> Result<Self, Error> {
        Ok(Self {
            secret: key_file::random_secret()?,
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

    /// The identity and boot number for this start. It makes a new identity if there is none, but writes
    /// nothing.
    pub fn next_boot(&self) -> Result<Boot, Error> {
        Ok(match self.read("identity")? {
            Some(Boot { secret, number }) => Boot {
                secret,
                number: next_boot(number, now().wall),
            },
            None => Boot::first()?,
        })
    }

    /// Saves the boot to disk, and returns the identity and the boot number.
    pub fn record_boot(&self, boot: Boot) -> Result<(Identity, u64), Error> {
        self.replace("identity", &boot)?;
        Ok((Identity(boot.secret), boot.number))
    }

    pub fn load_meta(&self) -> Result<NodeMeta, Error> {
        Ok(self.read("memory")?.unwrap_or_default())
    }

    pub fn save_meta(&self, node_meta: &NodeMeta) -> Result<(), Error> {
        self.replace("memory", node_meta)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let path = self.path.join(name);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.map_err(Error::file("read", &path))?,
        };
        let damaged = |error: cbor::Malformed| Error::Damaged(path.clone(), error.to_string());
        let header: Versioned<serde::de::IgnoredAny> = cbor::decode(&bytes).map_err(damaged)?;
        if header.format > FORMAT {
            return Err(Error::NewerFormat(path, header.format));
        }
        let whole: Versioned<T> = cbor::decode(&bytes).map_err(damaged)?;
        Ok(Some(whole.content))
    }

    /// Replaces a file atomically: after a crash at any point, it has either the old content or the new.
    ///
    /// The content goes to `NAME.new`, which is then exchanged with the file and kept. The next write reuses
    /// its blocks, and so works on a full disk.
    fn replace(&self, name: &str, content: &impl Serialize) -> Result<(), Error> {
        let path = self.path.join(name);
        let next = path.with_extension("new");
        let bytes = cbor::encode(&Versioned {
            format: FORMAT,
            content,
        });
        let write = || {
            overwrite(&next, &bytes)?;
            sync(&next, self.durable)?;
            let exchange = RenameFlags::RENAME_EXCHANGE;
            if renameat2(AT_FDCWD, &next, AT_FDCWD, &path, exchange).is_err() {
                fs::rename(&next, &path)?;
                let _ = overwrite(&next, &bytes);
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
    // Other users may traverse it to reach the socket, but not list it. `recursive` tolerates another agent
    // creating a shared parent at the same time.
    DirBuilder::new().recursive(true).mode(0o711).create(path)?;
    sync(parent, durable)
}

/// Writes without truncating first, so that the file's existing blocks are reused.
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
        File::open(path)?.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use banyan_overlay::InstanceId;

    use super::*;

    #[test]
    fn identity_and_metadata_persist_and_boots_count_up() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("deep/state");
        let node_meta = NodeMeta {
            instance: Some(InstanceId(7)),
            ..NodeMeta::default()
        };
        let state = StateDir::open(&path, true).unwrap();
        let (identity, first) = state.record_boot(state.next_boot().unwrap()).unwrap();
        assert_eq!(state.load_meta().unwrap(), NodeMeta::default());
        state.save_meta(&node_meta).unwrap();
        let (again, second) = state.record_boot(state.next_boot().unwrap()).unwrap();
        assert_eq!(again.peer(), identity.peer());
        assert!(second > first);
        assert_eq!(state.load_meta().unwrap(), node_meta);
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
        let newer = cbor::encode(&Versioned {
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
