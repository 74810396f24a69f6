//! The links under whose names this binary acts as Slurm's commands.

use std::ffi::OsString;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::COMMANDS;
use crate::agent;
use crate::failure::{Context, Failure, Outcome};

/// Runs `banyan slurm link DIR`.
pub fn link(words: &[OsString]) -> Outcome {
    let directory = match words {
        [word] if !word.as_encoded_bytes().starts_with(b"-") => Path::new(word),
        _ => return Err(Failure::usage("use `banyan slurm link DIR`")),
    };
    let links = Vec::from_iter(COMMANDS.iter().map(|(name, _)| directory.join(name)));
    if let Some(other) = links.iter().find(|link| link.exists() && !is_banyan(link)) {
        return Err(Failure::new(format!(
            "{} is another program; remove it, or choose another directory",
            other.display()
        )));
    }
    fs::create_dir_all(directory).cannot(format!("create {}", directory.display()))?;
    let binary = agent::own_binary()?;
    links.iter().try_for_each(|link| {
        replace(link, || symlink(&binary, link)).cannot(format!("create {}", link.display()))
    })
}

/// Writes the links into `directory`, as further names of the symbolic link `original`. Every job does this,
/// and such hard links take no inodes.
pub fn copy_link(original: &Path, directory: &Path) -> io::Result<()> {
    COMMANDS.iter().try_for_each(|(name, _)| {
        let link = directory.join(name);
        // Some file systems have no hard links.
        replace(&link, || fs::hard_link(original, &link)).or_else(|_| symlink(original, &link))
    })
}

fn replace(link: &Path, create: impl Fn() -> io::Result<()>) -> io::Result<()> {
    match create() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::remove_file(link).and_then(|()| create())
        }
        result => result,
    }
}

/// Whether `path` leads to this binary, or to another release of it.
fn is_banyan(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(path) == identity(Path::new("/proc/self/exe"))
        || fs::canonicalize(path).is_ok_and(|target| target.ends_with("banyan"))
}

/// Finds the real Slurm's command `name` on PATH, past any links to Banyan.
pub fn find_real_command(name: &str) -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&search_path).map(|directory| directory.join(name));
    paths.find(|path| path.is_file() && !is_banyan(path))
}
