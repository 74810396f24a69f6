//! `kvs gc`, `kvs check` and `kvs status`.

use banyan_api::kvs::Kvs;
use banyan_api::message::Upkeep;
use banyan_api::view::{Named, Upkept};
use banyan_sched::count;
use serde_json::json;

use crate::console;
use crate::failure::{Failure, Outcome};
use crate::table::{Cell, Table};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub async fn upkeep(kvs: &mut Kvs, kind: Upkeep, args: Args) -> Outcome {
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
    reports
        .iter()
        .find_map(complaint)
        .map_or(Ok(()), |it| Err(Failure::new(it)))
}

fn complaint(report: &Upkept) -> Option<String> {
    let Upkept { node, lost, .. } = report;
    if let Some(trouble) = &report.trouble {
        return Some(format!("{node} could not finish, as {trouble}"));
    }
    Some(format!(
        "{node} lacks {}, among them {}, that no node has; `kvs get` fails for the keys concerned, so store them again or restore a dump",
        count(lost.count, "blob"),
        lost.hashes.first()?
    ))
}

fn to_json(report: &Upkept) -> serde_json::Value {
    let names = |named: &Named| Vec::from_iter(named.hashes.iter().map(ToString::to_string));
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
        "error": report.trouble,
    })
}

fn to_table(kind: Upkeep, reports: &[Upkept]) -> Table {
    let mut table = match kind {
        Upkeep::Collect => Table::with_header(["NODE", "BLOBS", "BYTES", "REMOVED", "FREED"]),
        Upkeep::Check => {
            Table::with_header(["NODE", "BLOBS", "BYTES", "DAMAGED", "FETCHED", "LOST"])
        }
    };
    for it in reports
        .iter()
        .filter(|it| !it.is_down && it.trouble.is_none())
    {
        let found = match kind {
            Upkeep::Collect => vec![it.removed.blobs, it.removed.bytes],
            Upkeep::Check => vec![it.damaged.count, it.fetched, it.lost.count],
        };
        let numbers = [it.kept.blobs, it.kept.bytes].into_iter().chain(found);
        let cells = std::iter::once(Cell::new(&it.node)).chain(numbers.map(Cell::new));
        table.push(Vec::from_iter(cells));
    }
    table
}

pub async fn status(kvs: &mut Kvs, args: Args) -> Outcome {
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
