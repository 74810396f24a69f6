//! `nodes`: lists the nodes, in full or as a summary, and can first wait for them to come up.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Await, ErrorKind, Progress, Request};
use banyan_api::view::{NodeInfo, NodeState};
use banyan_sched::{hostlist, units};
use clap::Args;
use clap::builder::styling::AnsiColor;
use serde::Serialize;

use crate::console;
use crate::failure::{Failure, Outcome};
use crate::reservations::{self, NodeReservations};
use crate::table::{Cell, Table};

/// The pause before asking again after an instance has said that it is unavailable.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The reservations that hold on each node, by the node's name.
type ReservationsByNode = BTreeMap<String, NodeReservations>;

#[derive(Args)]
pub struct NodesArgs {
    /// First wait until this many nodes are up and jobs are accepted
    #[arg(long, value_name = "COUNT")]
    wait: Option<u32>,
    /// Give up waiting after this long, and say what is missing
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// Print only the number of nodes in each partition and state
    #[arg(short, long)]
    summary: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct NodeJson<'a> {
    #[serde(flatten)]
    node: &'a NodeInfo,
    usage: &'static str,
    reservations: &'a [String],
}

/// The nodes of one partition that are in one state. Scripts rely on these keys.
#[derive(Default, Serialize)]
struct SummaryRow<'a> {
    partition: Option<&'a str>,
    state: &'static str,
    nodes: u64,
    cores: u64,
    free_cores: u64,
    #[serde(skip)]
    names: Vec<&'a str>,
}

/// Runs `banyan nodes`.
pub async fn nodes(mut client: Client, args: NodesArgs) -> Outcome {
    if let Some(count) = args.wait {
        // An instance that is still forming has no leader. That is expected here, so notices are dropped.
        client = client.patient().on_notice(|_| {});
        wait_until_up(&mut client, count, args.timeout).await?;
    }
    let nodes = client.nodes().await?;
    let reserved = reservations::by_node(&mut client).await?;
    if args.summary {
        return match args.json {
            true => console::print_json(&summary_rows(&nodes, &reserved)),
            false => summary(&nodes, &reserved).print(),
        };
    }
    if args.json {
        let rows = nodes.iter().map(|node| NodeJson {
            node,
            usage: usage(node),
            reservations: reservation_names(node, &reserved),
        });
        return console::print_json(&Vec::from_iter(rows));
    }
    table(&nodes, &reserved).print_with_summary(|| summary(&nodes, &reserved))
}

/// Waits until `count` nodes are up, for at most `limit`. It keeps trying while there is no leader. If
/// there is a limit, it also keeps trying while no agent answers.
pub async fn wait_until_up(client: &mut Client, count: u32, limit: Option<Duration>) -> Outcome {
    let mut missing = None;
    let wait = async {
        loop {
            let on_progress = |progress| {
                if let Progress::Waiting(message) | Progress::Notice(message) = progress {
                    missing = Some(message);
                }
            };
            let request = Request::Await(Await::Nodes { count });
            match client.watch(request, on_progress).await {
                Err(Error::Silence { .. }) if limit.is_some() => {}
                Err(error) if error.kind() == Some(ErrorKind::Unavailable) => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                result => return result.map(drop),
            }
        }
    };
    let Some(limit) = limit else {
        return Ok(wait.await?);
    };
    tokio::select! {
        biased;
        result = wait => return Ok(result?),
        () = sleep_in_steps(limit) => {}
    }
    let missing = match (client.is_connected(), missing) {
        (false, _) => format!("no agent answers at {}", client.first_socket().display()),
        (true, missing) => missing.unwrap_or("the agent has found no leader".to_owned()),
    };
    let limit = units::format_duration(limit);
    Err(Failure::new(format!(
        "gave up waiting after {limit}: {missing}"
    )))
}

/// Sleeps a second at a time. So a pause of this process, as in a job that is suspended, counts as a second at most.
async fn sleep_in_steps(mut left: Duration) {
    while !left.is_zero() {
        let step = left.min(Duration::from_secs(1));
        tokio::time::sleep(step).await;
        left -= step;
    }
}

fn usage(node: &NodeInfo) -> &'static str {
    match node.free_cores {
        free if free >= node.cores => "idle",
        0 => "allocated",
        _ => "mixed",
    }
}

fn reservation_names<'a>(node: &NodeInfo, reserved: &'a ReservationsByNode) -> &'a [String] {
    reserved.get(&node.name).map_or(&[], |own| &own.names)
}

fn summary_rows<'a>(nodes: &'a [NodeInfo], reserved: &ReservationsByNode) -> Vec<SummaryRow<'a>> {
    let mut rows = BTreeMap::<_, SummaryRow>::new();
    for node in nodes {
        let state = match node.state {
            NodeState::Down => "down",
            NodeState::Suspect => "suspect",
            NodeState::Up if node.drained => "drained",
            NodeState::Up => match reserved.get(&node.name) {
                Some(own) if own.is_maintenance => "maintenance",
                Some(_) => "reserved",
                None => usage(node),
            },
        };
        let partitions = node.partitions.iter().map(|name| Some(name.as_str()));
        for partition in partitions.chain(node.partitions.is_empty().then_some(None)) {
            let row = rows.entry((partition, state)).or_default();
            (row.partition, row.state) = (partition, state);
            row.nodes += 1;
            row.cores += u64::from(node.cores);
            row.free_cores += u64::from(node.free_cores);
            row.names.push(&node.name);
        }
    }
    rows.into_values().collect()
}

/// A table with one row for each partition and state.
pub fn summary(nodes: &[NodeInfo], reserved: &ReservationsByNode) -> Table {
    let mut table = Table::with_header("PARTITION STATE NODES CORES FREE NODELIST");
    for row in summary_rows(nodes, reserved) {
        table.push([
            Cell::or_dash(row.partition),
            Cell::new(row.state),
            Cell::new(row.nodes),
            Cell::new(row.cores),
            Cell::new(row.free_cores),
            Cell::hosts(&hostlist::fold(row.names)),
        ]);
    }
    table
}

/// A table with one row for each group of similar nodes, whose resources are summed.
pub fn table(nodes: &[NodeInfo], reserved: &ReservationsByNode) -> Table {
    fn likeness<'a>(node: &'a NodeInfo, reserved: &'a ReservationsByNode) -> impl Ord + 'a {
        (
            node.state as u8,
            node.drained,
            usage(node),
            !node.council,
            reservation_names(node, reserved),
            &node.reason,
            &node.partitions,
            &node.features,
            node.health,
            node.containment,
        )
    }
    let mut nodes: Vec<_> = nodes.iter().collect();
    nodes.sort_by(|a, b| likeness(a, reserved).cmp(&likeness(b, reserved)));
    let mut table = Table::with_header(
        "NODELIST NODES STATE USAGE CORES FREE MEMORY LOAD GPUS PARTITIONS RESERVATIONS FEATURES HEALTH CONTAINMENT COUNCIL REASON",
    );
    for group in nodes.chunk_by(|a, b| likeness(a, reserved) == likeness(b, reserved)) {
        let total = |amount: fn(&NodeInfo) -> u64| {
            (group.iter()).fold(0, |sum: u64, node| sum.saturating_add(amount(node)))
        };
        let free_memory = console::format_mebibytes(total(|node| node.free_memory_mib));
        let memory = console::format_mebibytes(total(|node| node.memory_mib));
        let free_gpus = total(|node| node.free_gpus.into());
        let gpus = total(|node| node.gpus.into());
        let list = |words: &[String]| Cell::or_dash((!words.is_empty()).then(|| words.join(",")));
        let loads = Vec::from_iter(group.iter().filter_map(|node| node.load));
        let load = (!loads.is_empty()).then(|| loads.iter().sum::<f64>() / loads.len() as f64);
        let first = group[0];
        table.push([
            Cell::hosts(&hostlist::fold(group.iter().map(|node| node.name.as_str()))),
            Cell::new(group.len()),
            state(first),
            Cell::new(usage(first)),
            Cell::new(total(|node| node.cores.into())),
            Cell::new(total(|node| node.free_cores.into())),
            Cell::new(format!("{free_memory}/{memory}")),
            Cell::or_dash(load.map(|load| format!("{load:.2}"))),
            Cell::or_dash((gpus > 0).then(|| format!("{free_gpus}/{gpus}"))),
            list(&first.partitions),
            list(reservation_names(first, reserved)),
            list(&first.features),
            Cell::or_dash(first.health.map(console::json_name)),
            Cell::or_dash(first.containment.map(console::json_name)),
            Cell::new(if first.council { "yes" } else { "no" }),
            Cell::new(first.reason.as_deref().unwrap_or_default()),
        ]);
    }
    table.without_empty_columns()
}

fn state(node: &NodeInfo) -> Cell {
    let colour = match (node.state, node.drained) {
        (NodeState::Up, false) => AnsiColor::Green,
        (NodeState::Down, _) => AnsiColor::Red,
        _ => AnsiColor::Yellow,
    };
    let suffix = if node.drained { ",drained" } else { "" };
    Cell::coloured(console::json_name(node.state) + suffix, colour)
}
