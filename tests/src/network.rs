//! A network namespace of a test's own, in which nftables loses packets.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::{Cluster, Launch};

/// Says when the namespace is ready, and holds it until its input ends.
const HOLDER: &str = "ip link set lo up && echo && exec cat";
/// How to make and how to enter a namespace: with privileges, or else in a user namespace.
const WAYS: [(&[&str], &[&str]); 2] = [
    (&["--net"], &["--net"]),
    (
        &["--net", "--map-root-user"],
        &["--net", "--user", "--preserve-credentials"],
    ),
];

/// A loopback network apart from the machine's, which its rules never touch.
pub struct Network {
    holder: Child,
    entry: &'static [&'static str],
}

impl Default for Network {
    fn default() -> Self {
        let mut complaints = String::new();
        for (creation, entry) in WAYS {
            let mut unshare = Command::new("unshare");
            unshare
                .args(creation)
                .args(["sh", "-c", HOLDER])
                .env("PATH", admin_path());
            unshare
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped());
            let mut holder = unshare
                .spawn()
                .expect("unshare, from util-linux, is installed");
            if holder.stdout.take().unwrap().read_exact(&mut [0]).is_ok() {
                return Self { holder, entry };
            }
            complaints += &String::from_utf8_lossy(&holder.wait_with_output().unwrap().stderr);
        }
        panic!("a network namespace needs root or user namespaces, and iproute2:\n{complaints}");
    }
}

impl Network {
    /// For [`Plan::wrapper`](crate::Plan::wrapper). Clients reach agents from outside all the same.
    pub fn wrapper(&self) -> Vec<String> {
        let target = format!("--target={}", self.holder.id());
        ["nsenter", &target]
            .iter()
            .chain(self.entry)
            .map(|&word| word.into())
            .collect()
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

    /// Drops this share of all packets, at random.
    pub fn lose(&self, percent: u32) {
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

impl Drop for Network {
    fn drop(&mut self) {
        // Waiting first closes its input.
        let _ = self.holder.wait();
    }
}

/// An ordinary user's PATH lacks `nft`.
fn admin_path() -> String {
    std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin"
}
