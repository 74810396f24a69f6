//! The directory of an instance that `start` runs.
//!
//! It holds the cluster key in `key`, each agent's state directory `nX` and log file `nX.log`, a copy of the
//! configuration in `agents.toml`, a link to this binary in `bin`, and links for Slurm's commands.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use banyan_protocol::subinstance::{BIN_DIRECTORY, CONFIG_FILE};

use super::MAX_AGENTS;
use crate::agent::{self, SOCKET_NAME};
use crate::failure::{Context, Failure, Outcome};
use crate::slurm;

/// How long to wait for the lock, which a `start` that was just killed holds while it cleans up.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The location of an instance's directory, and the paths of the files in it.
pub struct InstanceDirectory {
    path: PathBuf,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    /// The user's `--state-dir`, which outlives the instance.
    Kept,
    /// A scratch directory that `start` creates.
    Scratch,
    /// A scratch directory that a keeper has created, for a subinstance.
    FromKeeper,
}

impl InstanceDirectory {
    fn new(path: PathBuf, kind: Kind) -> Self {
        Self { path, kind }
    }

    /// Chooses `state_dir`, or else a scratch directory with a random name. It creates nothing yet.
    pub fn choose(state_dir: Option<&Path>) -> Outcome<Self> {
        let absolute = |path: &Path| std::path::absolute(path).cannot("find the current directory");
        if let Some(path) = state_dir {
            return Ok(Self::new(absolute(path)?, Kind::Kept));
        }
        let name = format!("banyan-{:012x}", getrandom::u64()? >> 16);
        let in_temp_dir = Self::new(absolute(&std::env::temp_dir().join(&name))?, Kind::Scratch);
        // Batch systems and test runners set a TMPDIR that is too long for a socket's path.
        Ok(match in_temp_dir.check(MAX_AGENTS) {
            Ok(()) => in_temp_dir,
            Err(_) => Self::new(Path::new("/tmp").join(name), Kind::Scratch),
        })
    }

    /// The scratch directory that a keeper has created for a subinstance.
    pub fn from_keeper(path: PathBuf) -> Self {
        Self::new(path, Kind::FromKeeper)
    }

    /// Whether the directory is temporary: it is not synced, and is removed at the end.
    pub fn is_scratch(&self) -> bool {
        self.kind != Kind::Kept
    }

    /// Whether this is the directory of a subinstance.
    pub fn is_subinstance(&self) -> bool {
        self.kind == Kind::FromKeeper
    }

    /// Checks that the socket paths of `count` agents are short enough, and can go in `BANYAN_SOCKET`.
    pub fn check(&self, count: u32) -> Outcome {
        if self.path.as_os_str().as_bytes().contains(&b':') {
            let path = self.path.display();
            return Err(Failure::new(format!(
                "the state directory {path} contains ':', which separates the sockets in BANYAN_SOCKET; choose another"
            )));
        }
        banyan_node::check_state_dir(&self.state(count - 1))?;
        Ok(banyan_node::check_socket_path(&self.socket(count - 1))?)
    }

    /// How many nodes an earlier `start` left here.
    pub fn stored_node_count(&self) -> u32 {
        if self.is_scratch() {
            return 0;
        }
        (0..MAX_AGENTS)
            .rfind(|&node| self.state(node).is_dir())
            .map_or(0, |last| last + 1)
    }

    /// Creates the directory.
    pub fn create(&self) -> Outcome {
        let path = self.path.display();
        // A new scratch directory must not exist yet. If it does, it belongs to someone else.
        DirBuilder::new()
            .recursive(self.kind != Kind::Scratch)
            .mode(0o711)
            .create(&self.path)
            .cannot(format!("create the state directory {path}"))
    }

    /// Locks the directory until the returned files are closed. The lock on the first file keeps other
    /// `start`s out. The second file is the directory itself, whose lock stops systemd-tmpfiles from removing
    /// the older files of a long job.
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

    /// Writes the copy of the configuration and the links to this binary. It does not write the cluster key.
    pub fn populate(&self, config: Option<&str>) -> Outcome {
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
                Err(error) if error.kind() == ErrorKind::AlreadyExists && binary == link => {}
                result => result?,
            }
            fs::create_dir_all(self.slurm_bin())?;
            slurm::copy_link(&link, &self.slurm_bin())
        };
        write().cannot(format!("write to {}", self.path.display()))
    }

    /// Removes the directory if it is temporary.
    pub fn remove_if_scratch(&self) -> Outcome {
        match self.is_scratch().then(|| fs::remove_dir_all(&self.path)) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
                Err(error).cannot(format!("remove {}", self.path.display()))
            }
            _ => Ok(()),
        }
    }

    /// The directory itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The cluster key file.
    pub fn key(&self) -> PathBuf {
        self.path.join("key")
    }

    /// The copy of the configuration file.
    pub fn config(&self) -> PathBuf {
        self.path.join(CONFIG_FILE)
    }

    /// The directory that is prepended to COMMAND's PATH. Prepending the binary's own directory could hide
    /// other programs of the user's.
    pub fn bin(&self) -> PathBuf {
        self.path.join(BIN_DIRECTORY)
    }

    /// The directory with Slurm's commands. In a subinstance they always come first on PATH, and so need no
    /// directory of their own.
    pub fn slurm_bin(&self) -> PathBuf {
        match self.kind {
            Kind::FromKeeper => self.bin(),
            Kind::Kept | Kind::Scratch => self.path.join("slurm"),
        }
    }

    /// The state directory of the local agent with index `node`.
    pub fn state(&self, node: u32) -> PathBuf {
        self.path.join(format!("n{node}"))
    }

    /// The log file of the local agent with index `node`.
    pub fn log(&self, node: u32) -> PathBuf {
        self.path.join(format!("n{node}.log"))
    }

    /// The socket that the command of a subinstance connects to. It leads to the agent once all nodes are up.
    pub fn command_socket(&self) -> PathBuf {
        self.path.join("command.sock")
    }

    /// The client socket of the local agent with index `node`.
    pub fn socket(&self, node: u32) -> PathBuf {
        self.state(node).join(SOCKET_NAME)
    }
}
