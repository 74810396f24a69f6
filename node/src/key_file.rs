//! The file that holds the cluster key: one line of hexadecimal digits.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use banyan_quic::ClusterKey;
use data_encoding::HEXLOWER_PERMISSIVE as HEX;

use crate::Error;

/// A longer file cannot be a key file, and is not read to its end.
const MAX_FILE_BYTES: u64 = 4096;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Writes a new cluster key that only its owner can read. Never overwrites.
pub fn write_key(path: &Path) -> Result<(), Error> {
    let line = HEX.encode(&random_secret()?) + "\n";
    let mut options = File::options();
    let created = options.write(true).create_new(true).mode(0o600).open(path);
    let mut file = created.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => Error::KeyExists(path.into()),
        _ => Error::file("create the key file", path)(error),
    })?;
    file.write_all(line.as_bytes())
        .and_then(|()| file.sync_all())
        .map_err(|error| {
            // A partly written file would make the next try fail, as a key is never overwritten.
            let _ = fs::remove_file(path);
            Error::file("write the key file", path)(error)
        })
}

/// Checks that an agent could take its key from this file.
pub fn check_key(path: &Path) -> Result<(), Error> {
    read_key(path).map(drop)
}

pub(crate) fn read_key(path: &Path) -> Result<ClusterKey, Error> {
    let unreadable = Error::file("read the key file", path);
    let file = File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => Error::KeyMissing(path.into()),
        _ => unreadable(error),
    })?;
    let mut text = Vec::new();
    let mut head = (&file).take(MAX_FILE_BYTES);
    head.read_to_end(&mut text).map_err(&unreadable)?;
    let key = parse(&text).ok_or_else(|| Error::KeyMalformed(path.into()))?;
    if file.metadata().map_err(&unreadable)?.mode() & 0o077 != 0 {
        return Err(Error::KeyExposed(path.into()));
    }
    Ok(key)
}

fn parse(text: &[u8]) -> Option<ClusterKey> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let digits = text.trim_ascii();
    HEX.decode(digits).ok()?.try_into().ok().map(ClusterKey)
}

/// Draws 32 bytes from the system's random source.
pub(crate) fn random_secret() -> Result<[u8; 32], Error> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(Error::system("draw random numbers"))?;
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_key_is_private_and_never_overwritten() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        assert!(matches!(read_key(&path), Err(Error::KeyMissing(_))));
        write_key(&path).unwrap();
        let key = read_key(&path).unwrap();
        assert!(matches!(write_key(&path), Err(Error::KeyExists(_))));
        assert_eq!(read_key(&path).unwrap().0, key.0);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(matches!(read_key(&path), Err(Error::KeyExposed(_))));
    }

    #[test]
    fn a_key_survives_an_editor() {
        let saved = format!("\u{feff}\r\n  {}\t\r\n\r\n", "aB".repeat(32));
        assert_eq!(parse(saved.as_bytes()).unwrap().0, [0xab; 32]);
    }

    #[test]
    fn anything_else_is_no_key() {
        for text in [
            String::new(),
            "ab".repeat(31),
            "ab".repeat(33),
            "zz".repeat(32),
        ] {
            assert!(parse(text.as_bytes()).is_none(), "{text}");
        }
    }
}
