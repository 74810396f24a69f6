//! `kvs gc`, `kvs check` and `kvs status`.

use banyan_api::kvs::Kvs;
use banyan_api::message::MaintenanceKind;
use banyan_api::view::{BlobSample, MaintenanceReport};
use banyan_sched::count;
use serde_json::json;

use crate::cli::JsonArgs;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::table::{Cell, Table};

/// Runs `banyan kvs gc` or `banyan kvs check`, and prints each voter's report.
pub async fn run(kvs: &mut Kvs, kind: MaintenanceKind, args: JsonArgs) -> Outcome {
    let reports = kvs.upkeep(kind).await?;
    match args.json {
        true => console::print_json(&Vec::from_iter(reports.iter().map(to_json)))?,
        false => to_table(kind, &reports).print()?,
    }
    for report in &reports {
        let node = &report.node;
        if report.is_down {
            console::warn(&format!("{node} is down, and was left out"));
        }
        for hash in &report.damaged.hashes {
            console::warn(&format!("the blob {hash} was damaged on {node}"));
        }
    }
    let failure = reports.iter().find_map(failure_message).map(Failure::new);
    failure.map_or(Ok(()), Err)
}

/// Why the command must fail, if the node could not finish, or lacks blobs that no node has.
fn failure_message(report: &MaintenanceReport) -> Option<String> {
    let MaintenanceReport { node, lost, .. } = report;
    if let Some(error) = &report.error {
        return Some(format!("{node} could not finish: {error}"));
    }
    Some(format!(
        "{node} lacks {}, among them {}, that no node has; `kvs get` fails for the keys concerned, so store them again or restore a dump",
        count(lost.count, "blob"),
        lost.hashes.first()?
    ))
}

fn to_json(report: &MaintenanceReport) -> serde_json::Value {
    let names = |sample: &BlobSample| Vec::from_iter(sample.hashes.iter().map(ToString::to_string));
    json!({
        "node": report.node,
        "down": report.is_down,
        "blobs": report.kept.blobs,
        "bytes": report.kept.bytes,
        "removed_blobs": report.removed.blobs,
        "removed_bytes": report.removed.bytes,
        "damaged": report.damaged.count,
        "damaged_blobs": names(&report.damaged),
        "fetched": report.fetched,
        "lost": report.lost.count,
        "lost_blobs": names(&report.lost),
        "error": report.error,
    })
}

fn to_table(kind: MaintenanceKind, reports: &[MaintenanceReport]) -> Table {
    let mut table = Table::with_header(match kind {
        MaintenanceKind::Collect => "NODE BLOBS BYTES REMOVED FREED",
        MaintenanceKind::Check => "NODE BLOBS BYTES DAMAGED FETCHED LOST",
    });
    let has_finished = |report: &&MaintenanceReport| !report.is_down && report.error.is_none();
    for report in reports.iter().filter(has_finished) {
        let found = match kind {
            MaintenanceKind::Collect => vec![report.removed.blobs, report.removed.bytes],
            MaintenanceKind::Check => vec![report.damaged.count, report.fetched, report.lost.count],
        };
        let kept = [report.kept.blobs, report.kept.bytes];
        let numbers = kept.into_iter().chain(found).map(Cell::new);
        table.push(std::iter::once(Cell::new(&report.node)).chain(numbers));
    }
    table
}

/// Runs `banyan kvs status`.
pub async fn status(kvs: &mut Kvs, args: JsonArgs) -> Outcome {
    let (version, traffic) = (kvs.version().await?, kvs.traffic().await?);
    let fields = [
        ("revision", json!(version.revision)),
        ("root", json!(version.root.map(|root| root.to_string()))),
        ("sent_blobs", json!(traffic.sent.blobs)),
        ("sent_bytes", json!(traffic.sent.bytes)),
        ("received_blobs", json!(traffic.received.blobs)),
        ("received_bytes", json!(traffic.received.bytes)),
        ("cached_bytes", json!(traffic.cached_bytes)),
    ];
    if args.json {
        return console::print_json(&serde_json::Value::from_iter(fields));
    }
    let mut table = Table::default();
    for (name, value) in fields {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        table.push([Cell::new(name.replace('_', " ")), Cell::new(text)]);
    }
    table.print()
}
