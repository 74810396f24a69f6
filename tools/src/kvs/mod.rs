//! The `kvs` commands.

mod backup;
mod dump;
mod maintenance;
mod read;
mod script;
mod write;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use banyan_api::Client;
use banyan_api::kvs::Kvs;
use banyan_api::message::MaintenanceKind;
use banyan_store::{check_key, check_prefix};
use clap::Subcommand;

use crate::cli::JsonArgs;
use crate::failure::{Context, Failure, Outcome};

/// The exit status for a missing key, or for a condition that does not hold.
const STATUS_UNMET: u8 = 3;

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
    /// Apply the changes listed on standard input, all or none; exit with 3 if a condition fails
    #[command(after_help = script::HELP)]
    Txn,
    /// Write a consistent snapshot of all keys and values to a file
    Dump {
        /// The file, or - for standard output
        file: PathBuf,
    },
    /// Atomically replace all keys and values with those of a dump
    Restore {
        /// The dump, or - for standard input
        file: PathBuf,
    },
    /// Free the disk space of removed and replaced values now
    Gc(JsonArgs),
    /// Read every blob on every voter and replace damaged ones; exit with 1 if any is lost
    Check(JsonArgs),
    /// Show the store's revision and root, and the blobs that have passed through this agent
    Status(JsonArgs),
}

/// Runs `banyan kvs`.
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
        KvsCommand::Gc(args) => maintenance::run(kvs, MaintenanceKind::Collect, args).await,
        KvsCommand::Check(args) => maintenance::run(kvs, MaintenanceKind::Check, args).await,
        KvsCommand::Status(args) => maintenance::status(kvs, args).await,
    }
}

fn key(text: &str) -> Result<String, banyan_store::Refusal> {
    check_key(text).map(|()| text.to_owned())
}

fn prefix(text: &str) -> Result<String, banyan_store::Refusal> {
    check_prefix(text).map(|()| text.to_owned())
}

fn no_such_key(key: &str) -> Failure {
    Failure::new(format!("there is no key {key:?}")).with_status(STATUS_UNMET)
}

/// A file that the user has named as input, or standard input.
struct InputFile {
    reader: Box<dyn Read>,
    /// What to call the file in messages.
    name: String,
    /// A lower bound on its length in bytes: 0 if the length is unknown, as for a pipe.
    size: u64,
}

impl InputFile {
    /// Opens `path`, or standard input for `-`.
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
