//! The directory of an instance that `start` runs.
//!
//! It holds the `key`, each agent's state `nX` and log `nX.log`, a copy of the configuration in
//! `agents.toml`, and a link to this binary in `bin`.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use banyan_node::driver;
use banyan_node::nest::CONFIG_FILE;

use super::MAX_AGENTS;
use crate::agent::{self, SOCKET_NAME};
use crate::failure::{Context, Failure, Outcome};

/// How long to wait for the lock of a `start` that was killed just now and is still clearing up.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Directory {
    path: PathBuf,
    pub is_scratch: bool,
    /// Whether a keeper has made it.
    is_given: bool,
}

impl Directory {
    /// Decides on the path, and creates nothing yet.
    pub fn choose(state_dir: Option<&Path>) -> Outcome<Self> {
        let absolute = |path: &Path| std::path::absolute(path).cannot("find the current directory");
        if let Some(path) = state_dir {
            return Ok(Self {
                path: absolute(path)?,
                is_scratch: false,
                is_given: false,
            });
        }
        let name = format!("banyan-{:012x}", getrandom::u64()? >> 16);
        let usual = Self {
            path: absolute(&std::env::temp_dir().join(&name))?,
            is_scratch: true,
            is_given: false,
        };
        // Batch systems and test runners set a TMPDIR that is too long for a socket's path.
        Ok(match usual.check(MAX_AGENTS) {
            Ok(()) => usual,
            Err(_) => Self {
                path: Path::new("/tmp").join(name),
                ..usual
            },
        })
    }

    pub fn given(path: PathBuf) -> Self {
        Self {
            path,
            is_scratch: true,
            is_given: true,
        }
    }

    /// Checks that the sockets of `count` agents can be made here, and listed.
    pub fn check(&self, count: u32) -> Outcome {
        if self.path.as_os_str().as_bytes().contains(&b':') {
            let path = self.path.display();
            return Err(Failure::new(format!(
                "the state directory {path} contains ':', which separates the sockets in BANYAN_SOCKET; choose another"
            )));
        }
        driver::check_state_dir(&self.state(count - 1))?;
        Ok(driver::check_socket_path(&self.socket(count - 1))?)
    }

    /// How many nodes an earlier `start` left here.
    pub fn nodes_held(&self) -> u32 {
        if self.is_scratch {
            return 0;
        }
        (0..MAX_AGENTS)
            .rfind(|&node| self.state(node).is_dir())
            .map_or(0, |last| last + 1)
    }

    pub fn create(&self) -> Outcome {
        // A scratch directory that exists already is someone else's.
        let created = DirBuilder::new()
            .recursive(self.is_given || !self.is_scratch)
            .mode(0o711)
            .create(&self.path);
        created.cannot(format!(
            "create the state directory {}",
            self.path.display()
        ))
    }

    /// Keeps other `start`s out for as long as the files are open, and systemd-tmpfiles, which would
    /// remove the older files of a long job.
    pub fn lock(&self) -> Outcome<(File, Option<File>)> {
        let action = format!("use the state directory {}", self.path.display());
        let file = File::create(self.path.join("start.lock")).cannot(&action)?;
        // Some file systems have no locks on directories.
        let directory = (File::open(&self.path).ok()).filter(|open| open.try_lock_shared().is_ok());
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok((file, directory)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_POLL_INTERVAL)
                }
                Err(TryLockError::WouldBlock) => {
                    return Err("it is in use by another `banyan start`").cannot(&action);
                }
                Err(TryLockError::Error(error)) => return Err(error).cannot(&action),
            }
        }
    }

    /// Writes what the agents and the command need, but for the key.
    pub fn furnish(&self, config: Option<&str>) -> Outcome {
        let binary = agent::own_binary()?;
        let link = self.bin().join("banyan");
        let write = || -> io::Result<()> {
            if let Some(text) = config {
                fs::write(self.config(), text)?;
            }
            fs::create_dir_all(self.bin())?;
            if link.is_symlink() {
                fs::remove_file(&link)?;
            }
            match symlink(&binary, &link) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && binary == link => Ok(()),
                result => result,
            }
        };
        write().cannot(format!("write to {}", self.path.display()))
    }

    pub fn remove_if_scratch(&self) -> Outcome {
        match self.is_scratch.then(|| fs::remove_dir_all(&self.path)) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
                Err(error).cannot(format!("remove {}", self.path.display()))
            }
            _ => Ok(()),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn key(&self) -> PathBuf {
        self.path.join("key")
    }

    pub fn config(&self) -> PathBuf {
        self.path.join(CONFIG_FILE)
    }

    /// For COMMAND's PATH. The binary's own directory could hide other programs of the user's.
    pub fn bin(&self) -> PathBuf {
        self.path.join("bin")
    }

    pub fn state(&self, node: u32) -> PathBuf {
        self.path.join(format!("n{node}"))
    }

    pub fn log(&self, node: u32) -> PathBuf {
        self.path.join(format!("n{node}.log"))
    }

    pub fn socket(&self, node: u32) -> PathBuf {
        self.state(node).join(SOCKET_NAME)
    }
}
