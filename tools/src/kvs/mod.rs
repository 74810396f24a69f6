//! The `kvs` commands.

mod backup;
mod dump;
mod read;
mod script;
mod upkeep;
mod write;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use banyan_api::Client;
use banyan_api::kvs::Kvs;
use banyan_api::message::Upkeep;
use banyan_store::{check_key, check_prefix};
use clap::Subcommand;

use crate::failure::{Context, Failure, Outcome};

/// For a key that is not there, and a condition that does not hold.
const STATUS_NO: u8 = 3;

#[derive(Subcommand)]
pub enum KvsCommand {
    /// Store bytes under a key, and return once they are durable
    Put(write::PutArgs),
    /// Print a key's value exactly as it was stored; exit with 3 if there is none
    Get(read::GetArgs),
    /// List keys in order
    Ls(read::LsArgs),
    /// Remove a key; exit with 3 if there is none
    Rm(write::RmArgs),
    /// Print a line for each change of a key
    Watch(read::WatchArgs),
    /// Make the changes on standard input, all or none; exit with 3 if a condition fails
    #[command(after_help = script::HELP)]
    Txn,
    /// Write all keys and values, as they are at one moment, to a file
    Dump {
        /// The file, or - for standard output
        file: PathBuf,
    },
    /// Replace all keys and values by those of a dump, at one moment
    Restore {
        /// The dump, or - for standard input
        file: PathBuf,
    },
    /// Free the disk space of removed and replaced values now
    Gc(upkeep::Args),
    /// Read every blob on every voter and replace the damaged; exit with 1 if any is lost
    Check(upkeep::Args),
    /// Show the store's revision and root, and the blobs that have passed through this agent
    Status(upkeep::Args),
}

pub async fn kvs(client: Client, command: KvsCommand) -> Outcome {
    let kvs = &mut Kvs::new(client);
    match command {
        KvsCommand::Put(args) => write::put(kvs, args).await,
        KvsCommand::Get(args) => read::get(kvs, args).await,
        KvsCommand::Ls(args) => read::ls(kvs, args).await,
        KvsCommand::Rm(args) => write::rm(kvs, args).await,
        KvsCommand::Watch(args) => read::watch(kvs, args).await,
        KvsCommand::Txn => write::txn(kvs).await,
        KvsCommand::Dump { file } => backup::dump(kvs, &file).await,
        KvsCommand::Restore { file } => backup::restore(kvs, &file).await,
        KvsCommand::Gc(args) => upkeep::upkeep(kvs, Upkeep::Collect, args).await,
        KvsCommand::Check(args) => upkeep::upkeep(kvs, Upkeep::Check, args).await,
        KvsCommand::Status(args) => upkeep::status(kvs, args).await,
    }
}

fn key(text: &str) -> Result<String, banyan_store::Refusal> {
    check_key(text).map(|()| text.to_owned())
}

fn prefix(text: &str) -> Result<String, banyan_store::Refusal> {
    check_prefix(text).map(|()| text.to_owned())
}

fn no_such_key(key: &str) -> Failure {
    Failure::new(format!("there is no key {key:?}")).with_status(STATUS_NO)
}

/// A file that a user has named.
struct Source {
    reader: Box<dyn Read>,
    /// For messages.
    name: String,
    /// At least how long it is.
    size: u64,
}

impl Source {
    /// `-` is standard input.
    fn open(path: &Path) -> Outcome<Self> {
        if path == "-" {
            return Ok(Self {
                reader: Box::new(io::stdin()),
                name: "standard input".into(),
                size: 0,
            });
        }
        let name = path.display().to_string();
        let file = File::open(path).cannot(format!("read {name}"))?;
        Ok(Self {
            size: file.metadata().map_or(0, |metadata| metadata.len()),
            reader: Box::new(file),
            name,
        })
    }
}
