//! Temporary directories that last as long as an attempt's processes. A directory's name begins with `PREFIX`
//! and the keeper's id, and ends with a salted hash, so that no user can predict the name and create it
//! first.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use banyan_sched::{JobId, KeeperId, User};
use bstr::BString;

use crate::credentials;

/// The start of the name of every temporary directory and cgroup. The keeper's id follows.
pub const PREFIX: &str = "banyan-";
/// The variable that names the directory for MPI libraries' files, in place of [`DEFAULT_SHM_DIR`].
const SHM_DIR_VARIABLE: &str = "BANYAN_SHM_DIR";
const DEFAULT_SHM_DIR: &str = "/dev/shm";
/// An empty file that root owns in the shared memory directory. Each job's directory there gets a hard link
/// to it, and so is never empty. That matters because, when a user logs out, logind removes the user's files
/// at any depth, and then the directories that this leaves empty.
const ANCHOR: &str = ".banyan-anchor";
/// If `TMPDIR` is longer than this, the path of a subinstance's socket would be too long, so `/tmp` is used
/// instead.
const MAX_TMPDIR_BYTES: usize = 40;

/// A temporary directory of one attempt. It is removed when this is dropped.
pub struct JobTempDir(PathBuf);

fn shm_dir() -> PathBuf {
    std::env::var_os(SHM_DIR_VARIABLE).map_or(DEFAULT_SHM_DIR.into(), PathBuf::from)
}

fn tmp_dir() -> PathBuf {
    let usual =
        Some(std::env::temp_dir()).filter(|path| path.as_os_str().len() <= MAX_TMPDIR_BYTES);
    usual.unwrap_or("/tmp".into())
}

/// Creates the [`ANCHOR`], writable by all: a subinstance's keeper is not root, and Linux lets it make a hard
/// link only to a file that it may write. The keeper's umask is empty, so the mode applies in full.
fn provide_anchor(user: &User) {
    if credentials::is_other_user(user) {
        let mut options = File::options();
        let _ = (options.write(true).create_new(true).mode(0o666)).open(shm_dir().join(ANCHOR));
    }
}

fn salted_name(stem: &str) -> String {
    static SALT: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    format!("{PREFIX}{stem}.{:08x}", SALT.hash_one(stem) as u32)
}

/// The directory of the job's subinstance on this node. A job has only one attempt on a node at a time.
pub fn subinstance_path(keeper: KeeperId, job: JobId) -> PathBuf {
    tmp_dir().join(salted_name(&format!("{}.{job}", keeper.0)))
}

impl JobTempDir {
    /// Creates a directory in shared memory for the attempt's MPI library.
    pub fn in_shm(tracking_id: &str, user: &User) -> io::Result<Self> {
        let directory = Self::create(shm_dir().join(salted_name(tracking_id)), SHM_DIR_VARIABLE)?;
        provide_anchor(user);
        let _ = fs::hard_link(shm_dir().join(ANCHOR), directory.0.join(ANCHOR));
        directory.fill_and_chown(user, &[])
    }

    pub fn for_subinstance(
        keeper: KeeperId,
        job: JobId,
        user: &User,
        files: &[(&str, BString)],
    ) -> io::Result<Self> {
        provide_anchor(user);
        Self::create(subinstance_path(keeper, job), "TMPDIR")?.fill_and_chown(user, files)
    }

    fn create(path: PathBuf, variable: &str) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(&path) {
            Ok(()) => Ok(Self(path)),
            Err(error) => Err(io::Error::other(format!(
                "cannot create {}: {error}; set {variable} for the agent",
                path.display()
            ))),
        }
    }

    /// Writes the files, and only then gives the user the directory, so that the user cannot plant a link.
    fn fill_and_chown(self, user: &User, files: &[(&str, BString)]) -> io::Result<Self> {
        let owner = credentials::is_other_user(user).then_some(user.uid);
        for (name, text) in files {
            fs::write(self.0.join(name), text)?;
            lchown(self.0.join(name), owner, None)?;
        }
        lchown(&self.0, owner, None).map(|()| self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Removes the directory if it is empty. Otherwise this returns its path, for the caller to [`remove`].
    pub fn remove_if_empty(mut self) -> Option<PathBuf> {
        let path = std::mem::take(&mut self.0);
        let _ = fs::remove_file(path.join(ANCHOR));
        fs::remove_dir(&path).is_err().then_some(path)
    }
}

impl Drop for JobTempDir {
    fn drop(&mut self) {
        if !self.0.as_os_str().is_empty() {
            remove(&self.0);
        }
    }
}

/// Removes a directory with all its contents, which may take long.
pub fn remove(path: &Path) {
    let removed = remove_contents(path).and_then(|()| fs::remove_dir(path));
    if let Err(error) = removed
        && error.kind() != ErrorKind::NotFound
    {
        tracing::warn!("cannot remove {}: {error}", path.display());
    }
}

/// Empties a directory without recursion. `remove_dir_all` takes a stack frame for each level, and a job can
/// make any number of levels. This instead moves each grandchild directory up into `path`, and repeats until
/// none is left. It follows no symbolic link that the user may plant.
fn remove_contents(path: &Path) -> io::Result<()> {
    let mut options = File::options();
    (options.read(true)).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW);
    let path_of = |open: &File| PathBuf::from(format!("/proc/thread-self/fd/{}", open.as_raw_fd()));
    let (top, mut moved) = (options.open(path)?, 0_u64);
    loop {
        let moved_before = moved;
        for child in fs::read_dir(path_of(&top))? {
            let child = child?.path();
            if fs::remove_file(&child).is_ok() {
                continue;
            }
            let directory = options.open(&child)?;
            for grandchild in fs::read_dir(path_of(&directory))? {
                let grandchild = grandchild?.path();
                if fs::remove_file(&grandchild).is_err() {
                    moved += 1;
                    let name = salted_name(&moved.to_string());
                    fs::rename(grandchild, path_of(&top).join(name))?;
                }
            }
            fs::remove_dir(child)?;
        }
        if moved == moved_before {
            return Ok(());
        }
    }
}

/// The entries of `parent` whose names carry this keeper's id.
pub fn left_by(keeper: KeeperId, parent: &Path) -> Vec<PathBuf> {
    let prefix = format!("{PREFIX}{}.", keeper.0);
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let is_own = |name: OsString| name.as_encoded_bytes().starts_with(prefix.as_bytes());
    let of_keeper = entries.filter(|entry| is_own(entry.file_name()));
    of_keeper.map(|entry| entry.path()).collect()
}

/// Removes the temporary directories of a keeper that was killed.
pub fn remove_all_of(dead: KeeperId) {
    for parent in [shm_dir(), tmp_dir()] {
        left_by(dead, &parent).iter().for_each(|path| remove(path));
    }
}
