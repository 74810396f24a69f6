//! Directories that last as long as an attempt's processes. Their names begin with their keeper's id,
//! and end with something that no user can foresee and take first.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use banyan_sched::{JobId, KeeperId, User};
use bstr::BString;

use crate::driver::credentials;

/// Comes before the keeper's id.
pub const PREFIX: &str = "banyan-";
/// Names the place for MPI libraries' files, instead of [`SHARED_MEMORY`].
const MEMORY_VARIABLE: &str = "BANYAN_SHM_DIR";
const SHARED_MEMORY: &str = "/dev/shm";
/// An empty file of root's in that place, of which each directory there gets a hard link. When a user
/// logs out, logind removes that user's files at any depth, and the directories that this leaves empty.
const ANCHOR: &str = ".banyan-anchor";
/// A longer `TMPDIR` leaves no room for the path of a nest's socket.
const MAX_TEMPORARY_BYTES: usize = 40;

/// It is removed when this is dropped.
pub struct Directory(PathBuf);

fn memory() -> PathBuf {
    std::env::var_os(MEMORY_VARIABLE).map_or(SHARED_MEMORY.into(), PathBuf::from)
}

fn temporary() -> PathBuf {
    let usual = Some(std::env::temp_dir()).filter(|it| it.as_os_str().len() <= MAX_TEMPORARY_BYTES);
    usual.unwrap_or("/tmp".into())
}

/// A nest's keeper is not root, and may link only to a file that it could write. No umask applies here.
fn provide_anchor(user: &User) {
    if credentials::is_other(user) {
        let mut options = File::options();
        let _ = (options.write(true).create_new(true).mode(0o666)).open(memory().join(ANCHOR));
    }
}

fn name(stem: &str) -> String {
    static SALT: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    format!("{PREFIX}{stem}.{:08x}", SALT.hash_one(stem) as u32)
}

/// Where the job's nest is on this node. It has one attempt here at a time.
pub fn of_nest(keeper: KeeperId, job: JobId) -> PathBuf {
    temporary().join(name(&format!("{}.{job}", keeper.0)))
}

impl Directory {
    /// For an MPI library. `mark` is the attempt's lineage.
    pub fn in_memory(mark: &str, user: &User) -> io::Result<Self> {
        let directory = Self::create(memory().join(name(mark)), MEMORY_VARIABLE)?;
        provide_anchor(user);
        let _ = fs::hard_link(memory().join(ANCHOR), directory.0.join(ANCHOR));
        directory.hand_over(user, &[])
    }

    pub fn for_nest(
        keeper: KeeperId,
        job: JobId,
        user: &User,
        files: &[(&str, BString)],
    ) -> io::Result<Self> {
        provide_anchor(user);
        Self::create(of_nest(keeper, job), "TMPDIR")?.hand_over(user, files)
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

    /// The files come first, while the user can put no link in their way.
    fn hand_over(self, user: &User, files: &[(&str, BString)]) -> io::Result<Self> {
        let owner = credentials::is_other(user).then_some(user.uid);
        for (name, text) in files {
            fs::write(self.0.join(name), text)?;
            lchown(self.0.join(name), owner, None)?;
        }
        lchown(&self.0, owner, None).map(|()| self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Otherwise it is left for [`remove`], and this gives its path.
    pub fn remove_if_empty(mut self) -> Option<PathBuf> {
        let path = std::mem::take(&mut self.0);
        let _ = fs::remove_file(path.join(ANCHOR));
        fs::remove_dir(&path).is_err().then_some(path)
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if !self.0.as_os_str().is_empty() {
            remove(&self.0);
        }
    }
}

/// With all that is in it, which may take long.
pub fn remove(path: &Path) {
    let removed = empty(path).and_then(|()| fs::remove_dir(path));
    if let Some(error) = (removed.err()).filter(|error| error.kind() != ErrorKind::NotFound) {
        tracing::warn!("cannot remove {}: {error}", path.display());
    }
}

/// `remove_dir_all` takes a frame of the stack for each level, of which a job can make any number. This
/// moves the third level up to the second instead. It follows no link that the user may put in its way.
fn empty(path: &Path) -> io::Result<()> {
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
                    fs::rename(grandchild, path_of(&top).join(name(&moved.to_string())))?;
                }
            }
            fs::remove_dir(child)?;
        }
        if moved == moved_before {
            return Ok(());
        }
    }
}

/// What a keeper has named in `place`.
pub fn left_by(keeper: KeeperId, place: &Path) -> Vec<PathBuf> {
    let prefix = format!("{PREFIX}{}.", keeper.0);
    let entries = fs::read_dir(place).into_iter().flatten().flatten();
    let own = entries.filter(|it| {
        it.file_name()
            .as_encoded_bytes()
            .starts_with(prefix.as_bytes())
    });
    own.map(|entry| entry.path()).collect()
}

/// Removes those of a keeper that was killed.
pub fn remove_all_of(dead: KeeperId) {
    for place in [memory(), temporary()] {
        left_by(dead, &place)
            .into_iter()
            .for_each(|path| remove(&path));
    }
}
