//! `kvs dump` and `kvs restore`.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::Path;

use banyan_api::client::Error;
use banyan_api::kvs::{Kvs, Restore};
use banyan_store::CHUNK_BYTES;
use tempfile::NamedTempFile;

use super::Source;
use super::dump::{self, Reader, Writer};
use crate::console;
use crate::failure::{Context, Failure, Outcome};

/// An earlier file of that name stays until the new one is whole and durable.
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
    let synced = File::open(&directory).map_err(failed)?;
    let draft = NamedTempFile::new_in(&directory).map_err(failed)?;
    write_dump(kvs, draft.as_file(), failed).await?;
    draft.as_file().sync_all().map_err(failed)?;
    draft.persist(&path).map_err(|it| failed(it.error))?;
    synced.sync_all().map_err(failed)
}

async fn write_dump(
    kvs: &mut Kvs,
    out: impl Write,
    failed: impl Fn(io::Error) -> Failure,
) -> Outcome {
    let mut snapshot = kvs.snapshot("").await?;
    let mut writer = Writer::new(BufWriter::with_capacity(CHUNK_BYTES, out)).map_err(&failed)?;
    while let Some(entries) = snapshot.next_page().await? {
        let mut download = snapshot.download(entries.iter().map(|it| &it.1)).await?;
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

/// The keys go into a draft, which replaces the store's only once the checksum has matched.
pub async fn restore(kvs: &mut Kvs, path: &Path) -> Outcome {
    let Source { reader, name, .. } = Source::open(path)?;
    let refused = |error: dump::Error| Failure::new(format!("{name} {error}; nothing was changed"));
    let reader = Reader::new(BufReader::new(reader)).map_err(refused)?;
    let mut restore = kvs.restore().await.cannot("begin the restore")?;
    match fill(&mut restore, reader).await? {
        Ok(()) => Ok(restore.finish().await?),
        Err(error) => {
            restore.abandon().await;
            Err(refused(error))
        }
    }
}

/// The outer error is the instance's, and the inner the dump's.
async fn fill(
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
