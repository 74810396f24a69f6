//! `kvs put` and `kvs get`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Change, MAX_KEY_BYTES, MAX_VALUE_BYTES, Query, Request, Response};
use clap::Subcommand;

use crate::console;
use crate::failure::{Context, Failure, Outcome};

const STATUS_NO_SUCH_KEY: u8 = 3;

#[derive(Subcommand)]
pub enum KvsCommand {
    /// Store bytes under a key, and return once they are durable
    Put {
        /// The key
        #[arg(value_parser = key)]
        key: String,
        /// The value, or - for standard input
        #[arg(required_unless_present = "file", allow_negative_numbers = true)]
        value: Option<OsString>,
        /// Take the value from this file, or - for standard input
        #[arg(long, conflicts_with = "value")]
        file: Option<PathBuf>,
    },
    /// Print a key's value exactly as it was stored; exit with 3 if there is none
    Get {
        /// The key
        #[arg(value_parser = key)]
        key: String,
    },
}

fn key(text: &str) -> Result<String, String> {
    match text.len() {
        1..=MAX_KEY_BYTES => Ok(text.to_owned()),
        _ => Err(format!("a key has from 1 to {MAX_KEY_BYTES} bytes")),
    }
}

pub async fn kvs(mut client: Client, command: KvsCommand) -> Outcome {
    match command {
        KvsCommand::Put { key, value, file } => {
            let value = match value {
                Some(value) if value != "-" => value.into_vec(),
                _ => read_value(file.as_deref().filter(|&file| file != "-"))?,
            };
            if value.len() > MAX_VALUE_BYTES {
                return Err(Failure::new(format!(
                    "the value is longer than the limit of {MAX_VALUE_BYTES} bytes"
                )));
            }
            client
                .call(Request::Change(Change::Put {
                    key,
                    value: value.into(),
                }))
                .await?;
            Ok(())
        }
        KvsCommand::Get { key } => {
            match client.call(Request::Query(Query::Get(key.clone()))).await? {
                Response::Value(Some(value)) => console::print(value),
                Response::Value(None) => Err(Failure::new(format!("there is no key {key:?}"))
                    .with_status(STATUS_NO_SUCH_KEY)),
                _ => Err(Error::Unexpected.into()),
            }
        }
    }
}

/// Reads `file` or else standard input, up to one byte past the limit.
fn read_value(file: Option<&Path>) -> Outcome<Vec<u8>> {
    let mut value = Vec::new();
    let mut read = |source: &mut dyn Read| {
        source
            .take(MAX_VALUE_BYTES as u64 + 1)
            .read_to_end(&mut value)
    };
    match file {
        Some(path) => File::open(path)
            .and_then(|mut file| read(&mut file))
            .cannot(format!("read {}", path.display()))?,
        None => read(&mut io::stdin()).cannot("read standard input")?,
    };
    Ok(value)
}
