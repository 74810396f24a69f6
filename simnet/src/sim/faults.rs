//! Injects faults into machines and the network, and records them for the checker.

use std::time::Duration;

use banyan_agent::Input;
use banyan_store::Hash;
use bytes::Bytes;

use super::Sim;
use crate::check::Fault;
use crate::machine::{CpuLoad, ProcessKind};
use crate::{DiskMode, InstanceIndex, MachineConfig, NetworkConditions, Node, NodeFault};

impl Sim {
    /// Cuts the machine's power. Its agent, keeper and tasks are gone until [`Self::start`].
    pub fn crash(&mut self, node: Node) {
        self.kill_agent(node);
        self.kill_keeper(node);
        self.machines[node].disk.lose_power();
    }

    /// Kills the agent, as SIGKILL would. The node's tasks keep running.
    pub fn kill_agent(&mut self, node: Node) {
        self.log(format_args!("the agent of n{node} is killed"));
        let now = self.now();
        self.machines[node].kill_agent(&mut self.shared, now);
    }

    /// Asks the agent to exit, as SIGTERM would.
    pub fn terminate_agent(&mut self, node: Node) {
        self.log(format_args!("the agent of n{node} is told to stop"));
        self.record_fault(node, Fault::AgentGone, true);
        self.machines[node].send_to_agent(&mut self.shared.events, Input::Terminate);
    }

    /// Kills the keeper, as SIGKILL would. Its tasks die with it.
    pub fn kill_keeper(&mut self, node: Node) {
        self.log(format_args!("the keeper of n{node} is killed"));
        self.with_instance_of(node, |sim| sim.machines[node].kill_keeper(&mut sim.shared));
    }

    /// Crashes the machine and empties its state directory.
    pub fn lose_disk(&mut self, node: Node) {
        self.crash(node);
        self.log(format_args!("n{node} loses its disk"));
        self.machines[node].replace_disk();
    }

    /// Kills the agent, and makes the next agent listen on another port.
    pub fn change_port(&mut self, node: Node) {
        self.kill_agent(node);
        self.log(format_args!("n{node} gets a new port"));
        let address = &mut self.machines[node].address;
        address.set_port(address.port() + 1);
    }

    /// Stops or resumes the agent, as SIGSTOP and SIGCONT would.
    pub fn set_frozen(&mut self, node: Node, is_frozen: bool) {
        self.log(format_args!("the agent of n{node} is frozen: {is_frozen}"));
        self.record_fault(node, Fault::AgentFrozen, is_frozen);
        self.machines[node].set_frozen(&mut self.shared.events, ProcessKind::Agent, is_frozen);
    }

    /// Stops or resumes the keeper and its tasks, as SIGSTOP and SIGCONT would.
    pub fn set_keeper_frozen(&mut self, node: Node, is_frozen: bool) {
        self.log(format_args!("the keeper of n{node} is frozen: {is_frozen}"));
        self.record_fault(node, Fault::KeeperFrozen, is_frozen);
        self.machines[node].set_frozen(&mut self.shared.events, ProcessKind::Keeper, is_frozen);
    }

    /// Stops both the agent and the keeper, and leaves their connections open.
    pub fn freeze(&mut self, node: Node) {
        self.set_frozen(node, true);
        self.set_keeper_frozen(node, true);
    }

    /// Sets or clears the machine's fault. It affects only hooks, directory checks and tasks that start from
    /// now on.
    pub fn set_node_fault(&mut self, node: Node, fault: Option<NodeFault>) {
        self.log(format_args!("n{node} suffers from {fault:?}"));
        if let Some(old_fault) = std::mem::replace(&mut self.machines[node].node_fault, fault) {
            self.record_fault(node, Fault::Node(old_fault), false);
        }
        if let Some(new_fault) = fault {
            self.record_fault(node, Fault::Node(new_fault), true);
        }
    }

    /// Lets a story change the machine's capabilities, its release, and the results of its health script and
    /// reboot command.
    pub fn machine_config(&mut self, node: Node) -> &mut MachineConfig {
        &mut self.machines[node].config
    }

    /// Starves the machine's CPU: work takes `1 + competitors` times as long, and a process waits up to
    /// `max_lag` before each turn.
    pub fn set_cpu_load(&mut self, node: Node, competitors: u32, max_lag: Duration) {
        let load = CpuLoad {
            competitors,
            max_lag,
        };
        self.log(format_args!("n{node} has {load:?}"));
        let is_starved = competitors > 0 || !max_lag.is_zero();
        self.record_fault(node, Fault::CpuStarved, is_starved);
        self.machines[node].set_load(load);
    }

    /// Makes the machine's disk slow, full or healthy.
    pub fn set_disk_mode(&mut self, node: Node, mode: DiskMode) {
        self.log(format_args!("the disk of n{node} is {mode:?}"));
        self.record_fault(node, Fault::Disk, mode != DiskMode::Healthy);
        let disk = &mut self.machines[node].disk;
        disk.set_mode(&mut self.shared.events, mode);
    }

    /// Flips a bit of a blob that is on the machine's disk.
    pub fn damage_blob(&mut self, node: Node, hash: Hash) {
        self.log(format_args!("the blob {hash} is damaged on n{node}"));
        let mut bytes = Vec::from(self.take_blob(node, hash));
        bytes[0] ^= 1;
        let storage = &mut self.machines[node].disk.blob_storage;
        storage.blobs.insert(hash, bytes.into());
    }

    /// Deletes a blob that is on the machine's disk.
    pub fn delete_blob(&mut self, node: Node, hash: Hash) {
        self.log(format_args!("the blob {hash} is deleted on n{node}"));
        self.take_blob(node, hash);
    }

    fn take_blob(&mut self, node: Node, hash: Hash) -> Bytes {
        self.shared.checker.has_damaged_blobs = true;
        let blobs = &mut self.machines[node].disk.blob_storage.blobs;
        blobs.remove(&hash).expect("the blob is on the disk")
    }

    /// Sets the machine's wall clock ahead of the true time, or behind it.
    pub fn set_clock_offset(&mut self, node: Node, seconds: i64) {
        self.log(format_args!("the clock of n{node} is off by {seconds} s"));
        self.machines[node].clock.wall_offset_micros = seconds * 1_000_000;
        self.shared.timeline.has_wrong_clocks = true;
    }

    /// Cuts these nodes off from all others, in both directions.
    pub fn partition(&mut self, side: &[Node]) {
        let rest = Vec::from_iter((0..self.machines.len()).filter(|node| !side.contains(node)));
        self.drop_packets(side, &rest);
        self.drop_packets(&rest, side);
        let before = self.current_instance();
        for instance in (0..self.instances.len()).map(InstanceIndex) {
            let voters = self.switch_to(instance).voters();
            for node in self.all_nodes() {
                let is_on_same_side = |voter| side.contains(voter) == side.contains(&node);
                let reaches_all_voters = !voters.is_empty() && voters.iter().all(is_on_same_side);
                let fault = match reaches_all_voters {
                    true => Fault::CutWithQuorum,
                    false => Fault::Cut,
                };
                self.record_fault(node, fault, true);
            }
        }
        self.switch_to(before);
    }

    /// Drops every packet that goes from one of `from` to one of `to`.
    pub fn cut(&mut self, from: &[Node], to: &[Node]) {
        self.drop_packets(from, to);
        (from.iter().chain(to)).for_each(|&node| self.record_fault(node, Fault::Cut, true));
    }

    fn drop_packets(&mut self, from: &[Node], to: &[Node]) {
        self.log(format_args!("nothing gets from {from:?} to {to:?}"));
        self.shared.network.fabric.cut(from, to);
    }

    /// Undoes every `cut` and `partition` of the network.
    pub fn heal(&mut self) {
        self.log(format_args!("all cuts heal"));
        self.shared.network.fabric.heal();
        let is_cut = |_, fault| matches!(fault, Fault::Cut | Fault::CutWithQuorum);
        let now = self.now();
        self.shared.timeline.faults.end(now, is_cut);
    }

    /// Breaks all of the agent's connections, and loses the frames that are in flight on them.
    pub fn break_connections(&mut self, node: Node) {
        self.log(format_args!("the connections of n{node} break"));
        let (now, faults) = (self.now(), &mut self.shared.timeline.faults);
        faults.record_instant(now, node, Fault::BrokenConnections);
        self.shared.network.break_connections(node);
        self.deliver_arrivals();
    }

    /// Makes the whole network lose, repeat and delay packets.
    pub fn set_network_conditions(&mut self, conditions: NetworkConditions) {
        self.log(format_args!("{conditions:?}"));
        let is_bad =
            conditions.loss > 0.0 || conditions.duplication > 0.0 || !conditions.delay.is_zero();
        (0..self.machines.len())
            .for_each(|node| self.record_fault(node, Fault::DegradedNetwork, is_bad));
        self.shared.network.fabric.conditions = conditions;
    }

    /// Tells the checker that a fault of the machine begins (`is_active`) or ends.
    pub(crate) fn record_fault(&mut self, node: Node, fault: Fault, is_active: bool) {
        self.shared.record_fault(node, fault, is_active);
    }

    /// Tells the checker that the machine may become drained, or undrained, without a command to do so.
    pub fn expect_drain(&mut self, node: Node, is_drained: bool) {
        let now = self.now();
        self.shared.checker.expect_drain(now, node, is_drained);
    }

    /// Breaks the protocols: frames between agents for which `should_drop` is true never arrive.
    pub fn sabotage_network(&mut self, should_drop: fn(&[u8]) -> bool) {
        self.shared.network.drop_filter = Some(should_drop);
    }

    /// Breaks the syncing of the log: a crash undoes every write to the log from now on.
    pub fn sabotage_syncs(&mut self) {
        for machine in &mut self.machines {
            machine.disk.stop_syncing();
        }
    }

    /// Breaks the syncing of blobs: a crash undoes every write and removal of a blob from now on.
    pub fn sabotage_blob_syncs(&mut self) {
        for machine in &mut self.machines {
            machine.disk.blob_storage.stop_syncing();
        }
    }
}
