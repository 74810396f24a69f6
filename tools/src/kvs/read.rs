//! `kvs get`, `kvs ls` and `kvs watch`.

use banyan_api::kvs::{Freshness, Kvs};
use banyan_store::{Event, Scope, Value};
use bstr::ByteSlice;
use clap::Args;
use serde::Serialize;

use super::{key, no_such_key, prefix};
use crate::console;
use crate::failure::{Failure, Outcome};

#[derive(Args)]
pub struct GetArgs {
    /// The key
    #[arg(value_parser = key)]
    key: String,
    /// Read from this node's cache, which may be a second behind
    #[arg(long)]
    cached: bool,
}

#[derive(Args)]
pub struct LsArgs {
    /// List only the keys that begin with this
    #[arg(value_parser = prefix)]
    prefix: Option<String>,
    /// Print one JSON document, with each value's size
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct WatchArgs {
    /// The key
    #[arg(value_parser = prefix)]
    key: String,
    /// Watch every key that begins with KEY
    #[arg(short, long)]
    recursive: bool,
    /// Begin with the changes after this revision
    #[arg(long, value_name = "REVISION")]
    since: Option<u64>,
    /// Exit after this many changes
    #[arg(short, long)]
    count: Option<u64>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

/// Runs `banyan kvs get`.
pub async fn get(kvs: &mut Kvs, GetArgs { key, cached }: GetArgs) -> Outcome {
    let freshness = match cached {
        true => Freshness::Cached,
        false => Freshness::Latest,
    };
    let download = kvs.open(&key, freshness).await?;
    let mut download = download.ok_or_else(|| no_such_key(&key))?;
    while let Some(piece) = download.next().await? {
        console::print(piece)?;
    }
    Ok(())
}

/// Runs `banyan kvs ls`, and prints each page of keys as it arrives.
pub async fn ls(kvs: &mut Kvs, LsArgs { prefix, json }: LsArgs) -> Outcome {
    let mut separator = "[";
    let print = |entries: Vec<(String, Value)>| {
        let mut text = String::new();
        for (key, value) in entries {
            if json {
                let entry = serde_json::json!({ "key": key, "size": value.size() });
                text += &format!("{}{entry}", std::mem::replace(&mut separator, ","));
            } else {
                text += &(console::escape(&key) + "\n");
            }
        }
        console::print(text)
    };
    kvs.list::<Failure>(&prefix.unwrap_or_default(), print)
        .await?;
    match (json, separator) {
        (false, _) => Ok(()),
        (true, "[") => console::print("[]\n"),
        (true, _) => console::print("]\n"),
    }
}

/// A line of `kvs watch --json`. A value that is not UTF-8 is written to `base64` instead of `value`.
#[derive(Serialize)]
struct ChangeLine<'a> {
    revision: u64,
    change: &'a str,
    key: &'a str,
    size: Option<u64>,
    value: Option<&'a str>,
    base64: Option<String>,
}

/// Runs `banyan kvs watch`.
pub async fn watch(kvs: &mut Kvs, args: WatchArgs) -> Outcome {
    let scope = match args.recursive {
        true => Scope::Prefix(args.key),
        false => Scope::Key(key(&args.key).map_err(Failure::usage)?),
    };
    let mut watch = kvs.watch(scope, args.since).await?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let event = watch.next().await?;
        let bytes = watch.bytes_of(&event).await?;
        match args.json {
            true => console::print_json(&json_line(&event, bytes.as_deref()))?,
            false => console::print(text_line(&event, bytes.as_deref()))?,
        }
    }
    Ok(())
}

fn json_line<'a>(event: &'a Event, bytes: Option<&'a [u8]>) -> ChangeLine<'a> {
    let value = bytes.and_then(|bytes| bytes.to_str().ok());
    let binary = bytes.filter(|_| value.is_none());
    ChangeLine {
        revision: event.revision,
        change: event.value.as_ref().map_or("rm", |_| "put"),
        key: &event.key,
        size: event.value.as_ref().map(Value::size),
        value,
        base64: binary.map(|bytes| data_encoding::BASE64.encode(bytes)),
    }
}

fn text_line(event: &Event, bytes: Option<&[u8]>) -> String {
    let Event { revision, key, .. } = event;
    let line = match (&event.value, bytes) {
        (None, _) => format!("{revision} rm {key}"),
        (Some(_), Some(bytes)) => format!("{revision} put {key} {}", bytes.as_bstr()),
        (Some(value), None) => format!("{revision} put {key} ({} bytes)", value.size()),
    };
    console::escape(&line) + "\n"
}
