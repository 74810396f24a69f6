//! `events`: lists or follows the instance's event log.

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::operations::ClusterEventInfo;
use clap::Args;
use serde::Serialize;

use crate::failure::Outcome;
use crate::table::{Cell, Table};
use crate::{console, job};

#[derive(Args)]
pub struct EventsArgs {
    /// Keep running, and print a line for each new event
    #[arg(short, long)]
    follow: bool,
    /// Only the events after this cursor; --json shows each event's cursor
    #[arg(long, value_name = "CURSOR")]
    #[arg(default_value_t = 0, hide_default_value = true)]
    since: u64,
    /// Print one JSON document; with --follow, one object a line
    #[arg(long)]
    json: bool,
}

/// An event in `events --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct EventJson<'a> {
    cursor: u64,
    time: f64,
    event: &'a str,
    nodes: &'a str,
    cause: &'a str,
}

/// Runs `banyan events`.
pub async fn events(mut client: Client, args: EventsArgs) -> Outcome {
    if !args.follow {
        let events = since(&mut client, args.since).await?;
        return match args.json {
            true => console::print_json(&Vec::from_iter(events.iter().map(json))),
            false => table(events.iter()).print(),
        };
    }
    let mut after = args.since;
    loop {
        for event in client.event_log_page(after, true).await? {
            after = event.cursor;
            match args.json {
                true => console::print_json(&json(&event))?,
                false => console::print(line(&event))?,
            }
        }
    }
}

/// Fetches all events after the cursor `after`, page by page.
pub async fn since(client: &mut Client, mut after: u64) -> Result<Vec<ClusterEventInfo>, Error> {
    let mut events = Vec::new();
    loop {
        let more = client.event_log_page(after, false).await?;
        let Some(last) = more.last() else {
            return Ok(events);
        };
        after = last.cursor;
        events.extend(more);
    }
}

fn json(event: &ClusterEventInfo) -> EventJson<'_> {
    EventJson {
        cursor: event.cursor,
        time: job::unix_seconds(event.time),
        event: &event.event,
        nodes: &event.nodes,
        cause: &event.cause,
    }
}

fn line(info: &ClusterEventInfo) -> String {
    let (time, event) = (console::local_time(info.time), &info.event);
    let line = format!("{time}  {event:8}  {}  {}", info.nodes, info.cause);
    console::escape(&line) + "\n"
}

/// A table with one row for each event.
pub fn table<'a>(events: impl Iterator<Item = &'a ClusterEventInfo>) -> Table {
    let mut table = Table::with_header("TIME EVENT NODES CAUSE");
    for event in events {
        table.push([
            Cell::new(console::local_time(event.time)),
            Cell::new(&event.event),
            Cell::hosts(&event.nodes),
            Cell::new(&event.cause),
        ]);
    }
    table
}
