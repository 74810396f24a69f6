//! `kvs put`, `kvs rm` and `kvs txn`.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use banyan_api::kvs::{Commit, Kvs};
use banyan_store::{CHUNK_BYTES, Condition, MAX_VALUE_BYTES, Op, Refusal, Txn, Value};
use clap::Args;

use super::script::{self, Statement};
use super::{InputFile, STATUS_UNMET, key, no_such_key};
use crate::failure::{Context, Failure, Outcome};

#[derive(Args)]
pub struct PutArgs {
    /// The key
    #[arg(value_parser = key)]
    key: String,
    /// The value, or - for standard input
    #[arg(required_unless_present = "file", allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Take the value from this file, or - for standard input
    #[arg(long, conflicts_with = "value")]
    file: Option<PathBuf>,
    /// Store it only if the key has no value; else exit with 3
    #[arg(long, conflicts_with = "if_value")]
    if_absent: bool,
    /// Store it only if the key has this value; else exit with 3
    #[arg(long, value_name = "OLD", allow_hyphen_values = true)]
    if_value: Option<OsString>,
}

#[derive(Args)]
pub struct RmArgs {
    /// The key
    #[arg(value_parser = key)]
    key: String,
    /// Remove every key that begins with KEY, as `kvs ls KEY` lists them
    #[arg(short, long)]
    recursive: bool,
    /// Exit with 0 even if there is nothing to remove
    #[arg(short, long)]
    force: bool,
}

/// Runs `banyan kvs put`.
pub async fn put(kvs: &mut Kvs, args: PutArgs) -> Outcome {
    let equals = |old: OsString| Condition::Is(Value::of(old.into_vec().into()));
    let condition = args.if_value.map(equals);
    let condition = condition.or(args.if_absent.then_some(Condition::Absent));
    let file = args.file.as_deref().unwrap_or(Path::new("-"));
    let op = match args.value {
        Some(value) if value != "-" => Op::Put(args.key.clone(), value.into_vec().into()),
        _ => upload(kvs, &args.key, file).await?,
    };
    let txn = Txn {
        conditions: Vec::from_iter(condition.map(|condition| (args.key, condition))),
        ops: vec![op],
    };
    commit(kvs, txn).await
}

/// Runs `banyan kvs rm`.
pub async fn rm(kvs: &mut Kvs, args: RmArgs) -> Outcome {
    let RmArgs { key, force, .. } = &args;
    match args.recursive {
        true if kvs.remove_prefix(key).await? == 0 && !force => {
            Err(Failure::new(format!("no key begins with {key:?}")).with_status(STATUS_UNMET))
        }
        false if !kvs.remove(key).await? && !force => Err(no_such_key(key)),
        _ => Ok(()),
    }
}

/// Runs `banyan kvs txn`.
pub async fn txn(kvs: &mut Kvs) -> Outcome {
    let mut text = Vec::new();
    let mut input = io::stdin().take(script::MAX_BYTES as u64 + 1);
    input.read_to_end(&mut text).cannot("read standard input")?;
    let mut txn = Txn::default();
    for statement in script::parse(&text)? {
        match statement {
            Statement::Require(key, condition) => txn.conditions.push((key, condition)),
            Statement::Apply(op) => txn.ops.push(op),
            Statement::PutFile(key, path) => txn.ops.push(upload(kvs, &key, &path).await?),
        }
    }
    commit(kvs, txn).await
}

/// Uploads a file, and returns the operation that stores it under `key`.
async fn upload(kvs: &mut Kvs, key: &str, path: &Path) -> Outcome<Op> {
    let mut input_file = InputFile::open(path)?;
    if input_file.size > MAX_VALUE_BYTES {
        return Err(Refusal::Value.into());
    }
    let (mut upload, mut buffer) = (kvs.upload(), vec![0; CHUNK_BYTES]);
    loop {
        let count = input_file.reader.read(&mut buffer);
        match count.cannot(format_args!("read {}", input_file.name))? {
            0 => return Ok(upload.finish(key).await?),
            count => upload.write(&buffer[..count]).await?,
        }
    }
}

async fn commit(kvs: &mut Kvs, txn: Txn) -> Outcome {
    let conditions = txn.conditions.clone();
    let Commit::Unmet(position) = kvs.commit(txn).await? else {
        return Ok(());
    };
    let cause = match conditions.get(position) {
        Some((key, Condition::Absent)) => format!("the key {key:?} has a value already"),
        Some((key, Condition::Present)) => format!("there is no key {key:?}"),
        Some((key, Condition::Is(_))) => format!("the key {key:?} does not have that value"),
        None => "a condition does not hold".into(),
    };
    Err(Failure::new(format!("{cause}; nothing was changed")).with_status(STATUS_UNMET))
}
