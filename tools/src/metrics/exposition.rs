//! The instance's metrics, in Prometheus's text format. No label contains text that a user has chosen.

use std::fmt::Display;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::operations::NodeHealth;
use banyan_api::view::{NodeInfo, NodeState};

use crate::console;

/// A gauge's name, its help text, and the function that gives its value for a node, or `None` to omit the
/// node.
type Gauge = (&'static str, &'static str, fn(&NodeInfo) -> Option<f64>);

const NODE_GAUGES: [Gauge; 12] = [
    ("up", "Whether the node is up.", |node| {
        flag(node.state == NodeState::Up)
    }),
    ("drained", "Whether the node is drained.", |node| {
        flag(node.drained)
    }),
    ("voter", "Whether the node is a voter.", |node| {
        flag(node.council)
    }),
    (
        "healthy",
        "Whether the node's health script passes.",
        |node| flag(node.health? == NodeHealth::Passed),
    ),
    ("load1", "The node's one-minute load average.", |node| {
        node.load
    }),
    ("cores", "The node's schedulable cores.", |node| {
        Some(node.cores.into())
    }),
    (
        "free_cores",
        "The node's cores that no job holds.",
        |node| Some(node.free_cores.into()),
    ),
    ("gpus", "The node's GPUs.", |node| {
        (node.gpus > 0).then_some(node.gpus.into())
    }),
    ("free_gpus", "The node's GPUs that no job holds.", |node| {
        (node.gpus > 0).then_some(node.free_gpus.into())
    }),
    ("memory_bytes", "The node's schedulable memory.", |node| {
        bytes(node.memory_mib)
    }),
    (
        "free_memory_bytes",
        "The node's schedulable memory that no job holds.",
        |node| bytes(node.free_memory_mib),
    ),
    (
        "available_memory_bytes",
        "The memory that the node's kernel reports as available.",
        |node| bytes(node.available_memory_mib?),
    ),
];

fn flag(is_set: bool) -> Option<f64> {
    Some(f64::from(u8::from(is_set)))
}

fn bytes(mebibytes: u64) -> Option<f64> {
    Some(mebibytes as f64 * 1024.0 * 1024.0)
}

#[derive(Default)]
struct Page {
    text: String,
    /// The name of the gauge to which `sample` adds.
    gauge: String,
}

impl Page {
    /// Starts a page with `banyan_up`.
    fn new(is_up: bool) -> Self {
        let mut page = Self::default();
        page.gauge("up", "Whether the instance has a leader that answers.");
        page.text += &format!("banyan_up {}\n", u8::from(is_up));
        page
    }

    /// Starts a gauge. Its samples must follow.
    fn gauge(&mut self, name: &str, help: &str) {
        self.text += &format!("# HELP banyan_{name} {help}\n# TYPE banyan_{name} gauge\n");
        self.gauge = name.to_owned();
    }

    fn sample(&mut self, pairs: &[(&str, &str)], value: impl Display) {
        self.text += &format!("banyan_{}{} {value}\n", self.gauge, labels(pairs));
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        let value = value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n");
        format!("{name}=\"{value}\"")
    };
    format!("{{{}}}", Vec::from_iter(pairs.iter().map(pair)).join(","))
}

/// The page for an instance that does not answer. It has only `banyan_up 0`.
pub fn instance_down_page() -> String {
    Page::new(false).text
}

/// Queries the instance, and renders all metrics.
pub async fn gather(client: &mut Client) -> Result<String, Error> {
    let (nodes, queue) = (client.nodes().await?, client.queue().await?);
    let services = client.services().await?;
    let mut page = Page::new(true);
    page.gauge("nodes", "Nodes by state.");
    for state in [NodeState::Up, NodeState::Suspect, NodeState::Down] {
        let count = nodes.iter().filter(|node| node.state == state).count();
        page.sample(&[("state", &console::json_name(state))], count);
    }
    page.gauge("jobs", "Jobs that have not ended.");
    for partition in &queue.partitions {
        let name = ("partition", &*partition.name);
        page.sample(&[name, ("state", "pending")], partition.pending);
        page.sample(
            &[name, ("state", "running")],
            partition.running.saturating_sub(partition.suspended),
        );
        page.sample(&[name, ("state", "suspended")], partition.suspended);
    }
    page.gauge("free_licenses", "Licences that no job holds.");
    for license in &queue.licenses {
        page.sample(&[("license", &license.name)], license.free);
    }
    page.gauge(
        "service_epoch",
        "Grows with each change of a service's owner.",
    );
    for service in &services {
        let pairs = [("service", &*service.name), ("owner", &*service.owner)];
        page.sample(&pairs, service.epoch);
    }
    for (name, help, value_of) in NODE_GAUGES {
        page.gauge(&format!("node_{name}"), help);
        for node in &nodes {
            if let Some(value) = value_of(node) {
                page.sample(&[("node", &node.name)], value);
            }
        }
    }
    Ok(page.text)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_cannot_end_its_line_or_its_quotes() {
        assert_eq!(
            super::labels(&[("a", "\"} 1\n\\"), ("b", "")]),
            r#"{a="\"} 1\n\\",b=""}"#
        );
    }
}
