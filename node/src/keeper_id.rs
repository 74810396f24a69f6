//! The file `keeper.id`: the id of the running keeper, and on a second line the file's own device and inode.
//!
//! A new keeper that finds this file knows that its predecessor was killed, and cleans up after that keeper's
//! tasks. The second line lets the new keeper recognise a file that was copied from another keeper's state
//! directory. That keeper may be alive, and its tasks must not be killed.

use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use banyan_sched::KeeperId;

pub const ID_FILE: &str = "keeper.id";

fn device_and_inode(file: Metadata) -> String {
    format!("{} {}", file.dev(), file.ino())
}

/// The id in the file, unless the file is known to be a copy.
pub fn read(path: &Path) -> Option<KeeperId> {
    let text = fs::read_to_string(path).ok()?;
    let mut lines = text.lines();
    let id = KeeperId(lines.next()?.parse().ok()?);
    let is_here = |line| fs::metadata(path).is_ok_and(|file| device_and_inode(file) == line);
    lines.next().is_none_or(is_here).then_some(id)
}

pub fn write(path: &Path, id: KeeperId) {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let written = options.open(path).and_then(|mut file| {
        file.write_all(format!("{}\n{}", id.0, device_and_inode(file.metadata()?)).as_bytes())
    });
    if let Err(error) = written {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

/// Adds the second line for a keeper of release 0.1, which outlives an upgrade and writes only the first
/// line.
pub fn upgrade_file(path: &Path) {
    if let Ok(id) = fs::read_to_string(path).unwrap_or_default().parse() {
        write(path, KeeperId(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_an_older_keepers_file_names_no_predecessor() {
        let directory = tempfile::tempdir().unwrap();
        let [original, copy] = ["original", "copy"].map(|name| directory.path().join(name));
        fs::write(&original, "7").unwrap();
        upgrade_file(&original);
        fs::copy(&original, &copy).unwrap();
        assert_eq!([read(&original), read(&copy)], [Some(KeeperId(7)), None]);
    }
}
