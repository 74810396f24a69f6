//! What can be done to machines and to the network.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_node::core::Input;
use banyan_store::Hash;
use bytes::Bytes;

use super::Net;
use crate::check::Fault;
use crate::machine::{Load, Role};
use crate::{Ailment, Condition, DiskHealth, Node, Site, Weather};

impl Net {
    /// Cuts the machine's power. Its agent, keeper and tasks are gone until [`Self::start`].
    pub fn crash(&mut self, node: Node) {
        self.kill_agent(node);
        self.kill_keeper(node);
        self.machines[node].disk.lose_power();
    }

    /// SIGKILL for the agent. Its tasks run on.
    pub fn kill_agent(&mut self, node: Node) {
        self.note(format_args!("the agent of n{node} is killed"));
        let now = self.now();
        self.machines[node].kill_agent(&mut self.shared, now);
    }

    /// SIGTERM for the agent.
    pub fn terminate_agent(&mut self, node: Node) {
        self.note(format_args!("the agent of n{node} is told to stop"));
        self.record(node, Fault::AgentGone, true);
        self.machines[node].tell_agent(&mut self.shared.agenda, Input::Terminate);
    }

    /// SIGKILL for the keeper, whose tasks end with it.
    pub fn kill_keeper(&mut self, node: Node) {
        self.note(format_args!("the keeper of n{node} is killed"));

        self.with_site_of(node, |net| net.machines[node].kill_keeper(&mut net.shared));
    }

    /// Crashes the machine and empties its state directory.
    pub fn lose_disk(&mut self, node: Node) {
        self.crash(node);
        self.note(format_args!("n{node} loses its disk"));
        self.machines[node].replace_disk();
    }

    /// Kills the agent, and gives the next one another port.
    pub fn change_port(&mut self, node: Node) {
        self.kill_agent(node);
        self.note(format_args!("n{node} gets a new port"));
        let address = &mut self.machines[node].address;
        address.set_port(address.port() + 1);
    }

    /// SIGSTOP or SIGCONT for the agent.
    pub fn set_frozen(&mut self, node: Node, is_frozen: bool) {
        self.note(format_args!("the agent of n{node} is frozen: {is_frozen}"));
        self.record(node, Fault::AgentFrozen, is_frozen);
        self.machines[node].set_frozen(&mut self.shared.agenda, Role::Agent, is_frozen);
    }

    /// SIGSTOP or SIGCONT for the keeper and its tasks.
    pub fn set_keeper_frozen(&mut self, node: Node, is_frozen: bool) {
        self.note(format_args!("the keeper of n{node} is frozen: {is_frozen}"));
        self.record(node, Fault::KeeperFrozen, is_frozen);
        self.machines[node].set_frozen(&mut self.shared.agenda, Role::Keeper, is_frozen);
    }

    /// Stops the whole machine, without its connections ending.
    pub fn freeze(&mut self, node: Node) {
        self.set_frozen(node, true);
        self.set_keeper_frozen(node, true);
    }

    /// Makes the machine sick for whatever begins on it from now on, or healthy.
    pub fn set_ailment(&mut self, node: Node, ailment: Option<Ailment>) {
        self.note(format_args!("n{node} suffers from {ailment:?}"));
        if let Some(cured) = std::mem::replace(&mut self.machines[node].ailment, ailment) {
            self.record(node, Fault::Ailment(cured), false);
        }
        if let Some(ailment) = ailment {
            self.record(node, Fault::Ailment(ailment), true);
        }
    }

    /// What the machine's agent finds there.
    pub fn condition(&mut self, node: Node) -> &mut Condition {
        &mut self.machines[node].condition
    }

    /// Makes the machine share its CPU with `rivals`, and wait for it up to `lag` each time.
    pub fn set_load(&mut self, node: Node, rivals: u32, lag: Duration) {
        self.note(format_args!(
            "n{node} has {rivals} rivals and lags by up to {lag:?}"
        ));
        self.record(node, Fault::Starved, rivals > 0 || !lag.is_zero());
        self.machines[node].set_load(Load { rivals, lag });
    }

    /// Makes the machine's disk slow, full or sound.
    pub fn set_disk(&mut self, node: Node, health: DiskHealth) {
        self.note(format_args!("the disk of n{node} is {health:?}"));
        self.record(node, Fault::Disk, health != DiskHealth::Sound);
        self.machines[node]
            .disk
            .set_health(&mut self.shared.agenda, health);
    }

    /// Flips a bit of a blob that is on the machine's disk.
    pub fn damage_blob(&mut self, node: Node, hash: Hash) {
        self.note(format_args!("the blob {hash} is damaged on n{node}"));
        let mut bytes = Vec::from(self.take_blob(node, hash));
        bytes[0] ^= 1;
        let shelf = &mut self.machines[node].disk.shelf;
        shelf.blobs.insert(hash, bytes.into());
    }

    /// Deletes a blob that is on the machine's disk.
    pub fn delete_blob(&mut self, node: Node, hash: Hash) {
        self.note(format_args!("the blob {hash} is deleted on n{node}"));
        self.take_blob(node, hash);
    }

    fn take_blob(&mut self, node: Node, hash: Hash) -> Bytes {
        self.shared.ledger.has_damaged_blobs = true;
        let blobs = &mut self.machines[node].disk.shelf.blobs;
        blobs.remove(&hash).expect("the blob is on the disk")
    }

    /// Sets the machine's wall clock ahead of the true time, or behind it.
    pub fn set_clock_offset(&mut self, node: Node, seconds: i64) {
        self.note(format_args!("the clock of n{node} is off by {seconds} s"));
        self.machines[node].clock.wall_offset_micros = seconds * 1_000_000;
    }

    /// Cuts these nodes off from all others, in both directions.
    pub fn partition(&mut self, side: &[Node]) {
        let rest: Vec<_> = (0..self.machines.len())
            .filter(|node| !side.contains(node))
            .collect();
        self.cut_wires(side, &rest);
        self.cut_wires(&rest, side);
        let before = self.site();
        for site in (0..self.sites.len()).map(Site) {
            let voters = self.at(site).voters();
            for node in self.all() {
                let is_beside = |voter| side.contains(voter) == side.contains(&node);
                let is_spared = !voters.is_empty() && voters.iter().all(is_beside);
                self.record(
                    node,
                    if is_spared {
                        Fault::DistantCut
                    } else {
                        Fault::Cut
                    },
                    true,
                );
            }
        }
        self.at(before);
    }

    /// Drops every packet that goes from one of `from` to one of `to`.
    pub fn cut(&mut self, from: &[Node], to: &[Node]) {
        self.cut_wires(from, to);
        (from.iter().chain(to)).for_each(|&node| self.record(node, Fault::Cut, true));
    }

    fn cut_wires(&mut self, from: &[Node], to: &[Node]) {
        self.note(format_args!("nothing gets from {from:?} to {to:?}"));
        let set = |nodes: &[Node]| nodes.iter().copied().collect::<BTreeSet<_>>();
        self.shared.network.wires.cut(set(from), set(to));
    }

    /// Undoes every cut and partition.
    pub fn heal(&mut self) {
        self.note(format_args!("all cuts heal"));
        self.shared.network.wires.heal();
        let is_cut = |_, fault| matches!(fault, Fault::Cut | Fault::DistantCut);
        (self.shared.timeline.faults).end(self.shared.agenda.now(), is_cut);
    }

    /// Fails all of the agent's connections, with what they carry.
    pub fn break_connections(&mut self, node: Node) {
        self.note(format_args!("the connections of n{node} break"));
        let now = self.now();
        (self.shared.timeline.faults).strike(now, node, Fault::BrokenConnections);
        self.shared.network.break_connections(node);
        self.deliver_arrivals();
    }

    /// Makes the whole network lose, repeat and delay packets.
    pub fn set_weather(&mut self, weather: Weather) {
        self.note(format_args!("{weather:?}"));
        let is_bad = weather.loss > 0.0 || weather.duplication > 0.0 || !weather.delay.is_zero();
        (0..self.machines.len()).for_each(|node| self.record(node, Fault::Weather, is_bad));
        self.shared.network.wires.weather = weather;
    }

    /// Tells the checker that a fault of the machine begins, or ends.
    pub(crate) fn record(&mut self, node: Node, fault: Fault, lasts: bool) {
        let now = self.now();
        self.shared.timeline.faults.set(now, node, fault, lasts);
    }

    /// Accepts from now on that the machine is drained, or undrained, without anyone's asking.
    pub fn expect_drain(&mut self, node: Node, is_drained: bool) {
        let now = self.now();
        self.shared.ledger.expect_drain(now, node, is_drained);
    }

    /// Breaks the protocols: frames between agents for which `bans` is true never arrive.
    pub fn sabotage_network(&mut self, bans: fn(&[u8]) -> bool) {
        self.shared.network.censor = Some(bans);
    }

    /// Breaks the syncing of the log: a crash undoes all that is written to it from now on.
    pub fn sabotage_syncs(&mut self) {
        self.machines
            .iter_mut()
            .for_each(|machine| machine.disk.stop_syncing());
    }

    /// Breaks the syncing of blobs: a crash undoes all that is done to them from now on.
    pub fn sabotage_blob_syncs(&mut self) {
        self.machines
            .iter_mut()
            .for_each(|machine| machine.disk.shelf.stop_syncing());
    }
}
