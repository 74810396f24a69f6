//! `kvs dump` and `kvs restore`.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::Path;

use banyan_api::client::Error;
use banyan_api::kvs::{Kvs, Restore};
use banyan_store::CHUNK_BYTES;
use tempfile::NamedTempFile;

use super::InputFile;
use super::dump::{self, Reader, Writer};
use crate::console;
use crate::failure::{Context, Failure, Outcome};

/// Runs `banyan kvs dump`. An existing file is replaced only once the new dump is complete and synced.
pub async fn dump(kvs: &mut Kvs, path: &Path) -> Outcome {
    if path == "-" {
        if io::stdout().is_terminal() {
            return Err(Failure::usage(
                "a dump is not text; name a file, or redirect it",
            ));
        }
        return write_dump(kvs, io::stdout(), |error| console::write_failure(&error)).await;
    }
    let failed = |error| Failure::new(format!("cannot write {}: {error}", path.display()));
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return write_dump(kvs, File::create(path).map_err(failed)?, failed).await;
    }
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let directory = path.with_file_name(".");
    let directory_handle = File::open(&directory).map_err(failed)?;
    let temp_file = NamedTempFile::new_in(&directory).map_err(failed)?;
    write_dump(kvs, temp_file.as_file(), failed).await?;
    temp_file.as_file().sync_all().map_err(failed)?;
    let persisted = temp_file.persist(&path);
    persisted.map_err(|refusal| failed(refusal.error))?;
    directory_handle.sync_all().map_err(failed)
}

async fn write_dump(
    kvs: &mut Kvs,
    out: impl Write,
    failed: impl Fn(io::Error) -> Failure,
) -> Outcome {
    let mut snapshot = kvs.snapshot("").await?;
    let mut writer = Writer::new(BufWriter::with_capacity(CHUNK_BYTES, out)).map_err(&failed)?;
    while let Some(entries) = snapshot.next_page().await? {
        let values = entries.iter().map(|(_, value)| value);
        let mut download = snapshot.download(values).await?;
        for (key, value) in &entries {
            writer.begin_entry(key, value.size()).map_err(&failed)?;
            let mut written = 0;
            while written < value.size() {
                let piece = download.next().await?.ok_or(Error::Unexpected)?;
                writer.write(&piece).map_err(&failed)?;
                written += piece.len() as u64;
            }
        }
    }
    writer.finish().map_err(failed)
}

/// Runs `banyan kvs restore`. The keys are uploaded into a draft, which replaces the store's contents only
/// once the dump's checksum has matched.
pub async fn restore(kvs: &mut Kvs, path: &Path) -> Outcome {
    let InputFile { reader, name, .. } = InputFile::open(path)?;
    let refused = |error: dump::Error| Failure::new(format!("{name} {error}; nothing was changed"));
    let reader = Reader::new(BufReader::new(reader)).map_err(refused)?;
    let mut restore = kvs.restore().await.cannot("begin the restore")?;
    match upload_entries(&mut restore, reader).await? {
        Ok(()) => Ok(restore.finish().await?),
        Err(error) => {
            restore.abandon().await;
            Err(refused(error))
        }
    }
}

/// Uploads all entries of the dump. The outer error comes from the instance, and the inner from the dump.
async fn upload_entries(
    restore: &mut Restore<'_>,
    mut reader: Reader<impl Read>,
) -> Result<Result<(), dump::Error>, Error> {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let (key, size) = match reader.next_entry() {
            Ok(Some(entry)) => entry,
            end => return Ok(end.map(drop)),
        };
        let mut upload = restore.upload();
        for start in (0..size).step_by(CHUNK_BYTES) {
            let piece = &mut buffer[..(size - start).min(CHUNK_BYTES as u64) as usize];
            if let Err(error) = reader.read(piece) {
                return Ok(Err(error));
            }
            upload.write(piece).await?;
        }
        let op = upload.finish(&key).await?;
        restore.add(op).await?;
    }
}
