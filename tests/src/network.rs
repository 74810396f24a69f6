//! A network namespace of a test's own, in which nftables drops packets.

use std::process::Command;

use crate::namespace::{Namespace, admin_path};
use crate::{Cluster, RunCaptured};

/// A private loopback network. Its firewall rules never affect the machine's own network.
pub struct Network(Namespace);

impl Default for Network {
    fn default() -> Self {
        // With 127.0.0.1 as the only address, `getaddrinfo` finds nothing for Slurm.
        Self(Namespace::new(
            "--net",
            "ip link set lo up && ip address add 127.0.0.2/8 dev lo",
        ))
    }
}

impl Network {
    /// A command prefix that runs a command on this network, for
    /// [`ClusterPlan::wrapper`](crate::ClusterPlan::wrapper). Clients outside it still reach the agents.
    pub fn wrapper(&self) -> Vec<String> {
        self.0.wrapper()
    }

    /// Drops every packet between these nodes and all others.
    pub fn isolate(&self, cluster: &Cluster, nodes: &[usize]) {
        let ports: Vec<_> = nodes
            .iter()
            .map(|&node| cluster.address(node).port().to_string())
            .collect();
        let ports = ports.join(", ");
        self.set_rules(&format!(
            "udp sport {{ {ports} }} udp dport != {{ {ports} }} drop
             udp dport {{ {ports} }} udp sport != {{ {ports} }} drop"
        ));
    }

    /// Drops this percentage of all packets, at random.
    pub fn drop_packets(&self, percent: u32) {
        self.set_rules(&format!("numgen random mod 100 < {percent} drop"));
    }

    /// Lets every packet through again.
    pub fn heal(&self) {
        self.set_rules("");
    }

    /// Packets are dropped as they arrive, so that the sender learns nothing.
    fn set_rules(&self, rules: &str) {
        let script = format!(
            "add table inet faults
             delete table inet faults
             table inet faults {{
                 chain input {{
                     type filter hook input priority 0
                     {rules}
                 }}
             }}"
        );
        let wrapper = self.wrapper();
        let mut nft = Command::new(&wrapper[0]);
        nft.args(&wrapper[1..])
            .args(["nft", &script])
            .env("PATH", admin_path());
        nft.run().ok();
    }
}
