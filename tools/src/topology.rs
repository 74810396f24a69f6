//! The commands about the overlay and its services: `tree`, `services`, `service move` and `ping`.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::Client;
use banyan_api::message::Await;
use banyan_api::view::TreeEdge;
use banyan_sched::hostlist;
use clap::{Args, Subcommand, value_parser};

use crate::cli::JsonArgs;
use crate::failure::Outcome;
use crate::table::{Cell, Table};
use crate::{calls, console};

#[derive(Args)]
pub struct TreeArgs {
    /// Print a graph for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Hand a service to another node without losing a request
    Move {
        /// A name from `banyan services`
        service: String,
        /// Its new owner
        node: String,
    },
}

#[derive(Args)]
pub struct PingArgs {
    /// The node to reach
    node: String,
    /// How many round trips to make
    #[arg(short, long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

/// Runs `banyan tree`.
pub async fn tree(mut client: Client, args: TreeArgs) -> Outcome {
    let edges = client.tree().await?;
    match args {
        TreeArgs { json: true, .. } => console::print_json(&edges),
        TreeArgs { dot: true, .. } => console::print(dot(&edges)),
        _ => console::print(outline(&edges)),
    }
}

fn dot(edges: &[TreeEdge]) -> String {
    let lines = edges.iter().map(|TreeEdge { name, parent }| match parent {
        Some(parent) => format!("  {parent:?} -> {name:?};\n"),
        None => format!("  {name:?};\n"),
    });
    format!("digraph banyan {{\n{}}}\n", lines.collect::<String>())
}

/// Draws the tree as text, with children indented under their parent. A node's leaf children are folded
/// into one hostlist.
pub fn outline(edges: &[TreeEdge]) -> String {
    let listed: BTreeSet<_> = edges.iter().map(|edge| edge.name.as_str()).collect();
    let mut children: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for edge in edges {
        // The tree can change between two pages of the listing, and leave a node without its parent.
        let parent = edge.parent.as_deref().filter(|name| listed.contains(name));
        children.entry(parent).or_default().push(edge.name.as_str());
    }
    let mut text = String::new();
    let roots = children.remove(&None).unwrap_or_default();
    let mut stack = Vec::from_iter(roots.into_iter().rev().map(|root| (root, 0)));
    while let Some((node, depth)) = stack.pop() {
        let indent = "  ".repeat(depth);
        text += &format!("{indent}{node}\n");
        let below = children.remove(&Some(node)).unwrap_or_default();
        let (inner, leaves): (Vec<_>, Vec<_>) = below
            .into_iter()
            .partition(|&child| children.contains_key(&Some(child)));
        if !leaves.is_empty() {
            text += &format!("{indent}  {}\n", hostlist::fold(leaves));
        }
        stack.extend(inner.into_iter().rev().map(|child| (child, depth + 1)));
    }
    text
}

/// Runs `banyan services`.
pub async fn services(mut client: Client, args: JsonArgs) -> Outcome {
    let services = client.services().await?;
    if args.json {
        return console::print_json(&services);
    }
    let mut table = Table::with_header("SERVICE OWNER EPOCH");
    for service in services {
        table.push([service.name, service.owner, service.epoch.to_string()].map(Cell::new));
    }
    table.print()
}

/// Runs `banyan service move`.
pub async fn service(mut client: Client, command: ServiceCommand) -> Outcome {
    let ServiceCommand::Move { service, node } = command;
    calls::wait(&mut client, Await::MoveService { service, node }).await
}

/// Runs `banyan ping`.
pub async fn ping(mut client: Client, PingArgs { node, count, json }: PingArgs) -> Outcome {
    let mut seconds = Vec::new();
    for number in 1..=count {
        let time = client.ping(node.clone()).await?.as_secs_f64();
        seconds.push(time);
        if !json {
            let millis = time * 1e3;
            console::print(format!("{node}: round trip {number} took {millis:.3} ms\n"))?;
        }
    }
    if json {
        console::print_json(&serde_json::json!({ "name": node, "round_trips": seconds }))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outline_folds_leaves_and_keeps_orphans() {
        let edges = [
            ("n0", ""),
            ("n1", "n0"),
            ("n2", "n1"),
            ("n3", "n1"),
            ("n4", "n0"),
            ("n9", "n8"),
        ]
        .map(|(name, parent)| TreeEdge {
            name: name.into(),
            parent: (!parent.is_empty()).then(|| parent.into()),
        });
        assert_eq!(outline(&edges), "n0\n  n4\n  n1\n    n[2-3]\nn9\n");
    }
}
