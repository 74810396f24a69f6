//! The format of the log's file.
//!
//! | table | key | value |
//! | --- | --- | --- |
//! | `meta` | `format`, `id`, `hard_state`, `checkpoint`, and perhaps `held` (the [`AckedEntries`]) | CBOR |
//! | `state` | 0, 1, … | the checkpoint's state, in pieces |
//! | `entries` | each index after the checkpoint's | the entry, as CBOR |

use banyan_base::cbor;
use banyan_raft::StoredLog;
use banyan_raft::storage::{AckedEntries, Checkpoint, Entry, HardState, LogUpdate};
use redb::Error::Corrupted;
use redb::{Database, ReadableDatabase, ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::de::DeserializeOwned;

/// The number of the file's format. Raise it with any change that an older release would misread.
pub(super) const FORMAT: u32 = 2;

const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const STATE: TableDefinition<u64, &[u8]> = TableDefinition::new("state");
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");

/// redb rounds a value and its header up to a power of two, so a piece stays just under 256 KiB.
const PIECE_BYTES: usize = 255 << 10;

type Result<T> = std::result::Result<T, redb::Error>;

pub(super) fn read_format(database: &impl ReadableDatabase) -> Result<u32> {
    read_meta(&database.begin_read()?.open_table(META)?, "format")
}

pub(super) fn read(database: &Database) -> Result<StoredLog> {
    let transaction = database.begin_read()?;
    let meta = transaction.open_table(META)?;
    let checkpoint: Checkpoint = read_meta(&meta, "checkpoint")?;
    let mut state = Vec::new();
    for piece in transaction.open_table(STATE)?.iter()? {
        state.extend_from_slice(piece?.1.value());
    }
    let (mut entries, mut last_index) = (Vec::new(), checkpoint.index);
    for row in transaction.open_table(ENTRIES)?.iter()? {
        let (index, entry) = row?;
        if index.value().checked_sub(1) != Some(last_index) {
            return Err(Corrupted(format!("entries after {last_index} are missing")));
        }
        last_index = index.value();
        entries.push(decode(entry.value(), "an entry")?);
    }
    let stored = StoredLog {
        id: read_meta(&meta, "id")?,
        hard_state: read_meta(&meta, "hard_state")?,
        checkpoint,
        state: state.into(),
        entries,
        acked: match meta.get("held")? {
            Some(acked) => decode(acked.value(), "held")?,
            None => AckedEntries::default(),
        },
    };
    if !stored.is_well_formed() {
        return Err(Corrupted("its records contradict each other".to_owned()));
    }
    Ok(stored)
}

pub(super) fn create(database: &Database, stored: &StoredLog) -> Result<()> {
    let transaction = database.begin_write()?;
    {
        let mut meta = transaction.open_table(META)?;
        meta.insert("format", &*cbor::encode(&FORMAT))?;
        meta.insert("id", &*cbor::encode(&stored.id))?;
        meta.insert("hard_state", &*cbor::encode(&stored.hard_state))?;
        meta.insert("held", &*cbor::encode(&stored.acked))?;
    }
    put_entries(&transaction, stored.checkpoint.index + 1, &stored.entries)?;
    put_checkpoint(&transaction, &stored.checkpoint, &stored.state)?;
    Ok(transaction.commit()?)
}

pub(super) fn update(database: &Database, hard_state: HardState, update: &LogUpdate) -> Result<()> {
    let transaction = database.begin_write()?;
    {
        let mut meta = transaction.open_table(META)?;
        // Upgrade a file of format 1. Its tables are the same, but a release that knows only format 1 would
        // misread what is stored from now on.
        meta.insert("format", &*cbor::encode(&FORMAT))?;
        meta.insert("hard_state", &*cbor::encode(&hard_state))?;
        if let Some(acked) = &update.acked {
            meta.insert("held", &*cbor::encode(acked))?;
        }
    }
    if let Some(from) = update.replace_from {
        put_entries(&transaction, from, &update.entries)?;
    }
    if let Some((checkpoint, state)) = &update.checkpoint {
        put_checkpoint(&transaction, checkpoint, state)?;
    }
    Ok(transaction.commit()?)
}

fn put_entries(transaction: &WriteTransaction, from: u64, entries: &[Entry]) -> Result<()> {
    let mut table = transaction.open_table(ENTRIES)?;
    replace_tail(&mut table, from, entries.iter().map(cbor::encode))
}

fn put_checkpoint(
    transaction: &WriteTransaction,
    checkpoint: &Checkpoint,
    state: &[u8],
) -> Result<()> {
    let mut meta = transaction.open_table(META)?;
    meta.insert("checkpoint", &*cbor::encode(checkpoint))?;
    let mut pieces = transaction.open_table(STATE)?;
    replace_tail(&mut pieces, 0, state.chunks(PIECE_BYTES))?;
    let mut entries = transaction.open_table(ENTRIES)?;
    Ok(entries.retain_in(..=checkpoint.index, |_, _| false)?)
}

fn replace_tail(
    table: &mut Table<u64, &'static [u8]>,
    from: u64,
    values: impl Iterator<Item: AsRef<[u8]>>,
) -> Result<()> {
    table.retain_in(from.., |_, _| false)?;
    for (key, value) in (from..).zip(values) {
        table.insert(key, value.as_ref())?;
    }
    Ok(())
}

fn read_meta<T: DeserializeOwned>(
    meta: &impl ReadableTable<&'static str, &'static [u8]>,
    key: &str,
) -> Result<T> {
    let value = meta.get(key)?;
    let value = value.ok_or_else(|| Corrupted(format!("{key} is missing")))?;
    decode(value.value(), key)
}

fn decode<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    cbor::decode(bytes).map_err(|_| Corrupted(format!("{what} cannot be decoded")))
}
