//! Injects random faults into one instance, and undoes them later. The instance must survive any series of
//! these faults.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use banyan_protocol::hooks::HookKind;
use banyan_store::Hash;
use fastrand::Rng;

use super::backups::Backups;
use super::pick;
use crate::event_queue::random_duration;
use crate::{DiskMode, NetworkConditions, Node, NodeFault, Sim, SimResult, Time, millis, secs};

const FOUNDERS: usize = 3;
/// How long an agent may take to exit after SIGTERM.
const EXIT_TIME: Duration = secs(3);

/// The action that ends a fault.
enum Undo {
    Start(Node),
    Thaw(Node),
    ThawKeeper(Node),
    ClearCpuLoad(Node),
    ClearNodeFault(Node),
    ClearDiskFault(Node),
    PowerOff(Node),
    HealCuts,
    ResetNetwork,
}

pub(super) struct FaultSchedule {
    rng: Rng,
    nodes: Range<Node>,
    /// The kinds of fault in this run. With only a subset, each kind happens more often.
    kinds: Vec<InjectFn>,
    pending_undos: Vec<(Time, Undo)>,
    /// The one node that may be lost permanently, and whether that has happened.
    permanent_loss: Option<(Node, bool)>,
    lost_logs: u32,
    has_lost_founder: bool,
    /// The one node whose blobs may be damaged. The damage counts in `lost_logs` as if the node had lost its
    /// disk.
    blob_damage_node: Option<Node>,
    terminated: BTreeSet<Node>,
    backups: Backups,
    /// Nodes that share their peer id with a clone, which is another machine started from a copy of the
    /// node's disk. Such a node must keep its disk: with an empty disk it would get a new peer id, and the
    /// clone would then rightly join in its place.
    cloned: BTreeSet<Node>,
    pub fault_count: usize,
}

type InjectFn = fn(&mut FaultSchedule, &mut Sim, Node);

const FAULTS: [InjectFn; 21] = [
    FaultSchedule::crash,
    FaultSchedule::kill_agent,
    FaultSchedule::terminate_agent,
    |_, sim, node| sim.kill_keeper(node),
    FaultSchedule::freeze,
    FaultSchedule::freeze_keeper,
    FaultSchedule::starve_cpu,
    FaultSchedule::inject_node_fault,
    FaultSchedule::degrade_disk,
    FaultSchedule::damage_blobs,
    FaultSchedule::lose_disk,
    FaultSchedule::lose_permanently,
    FaultSchedule::change_port,
    FaultSchedule::partition,
    FaultSchedule::cut,
    |_, sim, node| sim.break_connections(node),
    FaultSchedule::degrade_network,
    FaultSchedule::skew_clock,
    FaultSchedule::crash_many,
    FaultSchedule::restore_disk,
    FaultSchedule::start_clone,
];

impl FaultSchedule {
    pub fn new(sim: &Sim, mut rng: Rng) -> Self {
        let nodes = sim.all_nodes();
        let mut kinds = FAULTS.to_vec();
        rng.shuffle(&mut kinds);
        kinds.truncate(rng.usize(2..=kinds.len()));
        let permanent_loss =
            (nodes.len() >= 5 && rng.bool()).then(|| (rng.usize(nodes.clone()), false));
        Self {
            rng,
            nodes,
            kinds,
            pending_undos: Vec::new(),
            permanent_loss,
            lost_logs: 0,
            has_lost_founder: false,
            blob_damage_node: None,
            terminated: BTreeSet::new(),
            backups: Backups::default(),
            cloned: BTreeSet::new(),
            fault_count: 0,
        }
    }

    /// The nodes that are sure to run once the faults have been undone.
    pub fn survivors(&self) -> Vec<Node> {
        let lost = self.permanent_loss.map(|(node, _)| node);
        Vec::from_iter(self.nodes.clone().filter(|&node| Some(node) != lost))
    }

    /// Injects one random fault. A quarter of the faults aim at the leader, a quarter at any voter, and the
    /// rest at any node.
    pub fn inject(&mut self, sim: &mut Sim) {
        let chosen = match self.rng.u8(..4) {
            0 => sim.leader(),
            1 => self.rng.choice(sim.voters()),
            _ => None,
        };
        let node = chosen.unwrap_or_else(|| self.rng.usize(self.nodes.clone()));
        self.fault_count += 1;
        self.backups.take(sim, node);
        let inject = pick(&mut self.rng, &self.kinds);
        inject(self, sim, node);
    }

    pub fn undo_due(&mut self, sim: &mut Sim) {
        let now = sim.now();
        let due = self.pending_undos.extract_if(.., |(at, _)| *at <= now);
        for (_, undo) in Vec::from_iter(due) {
            self.undo(sim, undo);
        }
    }

    /// Ends every fault that is not permanent.
    pub fn undo_all(&mut self, sim: &mut Sim) -> SimResult {
        for (_, undo) in std::mem::take(&mut self.pending_undos) {
            self.undo(sim, undo);
        }
        if self.terminated.iter().any(|&node| sim.is_running(node)) {
            sim.run_for(EXIT_TIME)?;
        }
        for node in self.terminated.clone() {
            self.undo(sim, Undo::Start(node));
        }
        Ok(())
    }

    fn undo(&mut self, sim: &mut Sim, undo: Undo) {
        match undo {
            Undo::Start(node) if self.permanent_loss == Some((node, true)) => {}
            Undo::Start(node)
                if sim.is_running(node) || matches!(sim.agent_exit(node), Some(Err(_))) => {}
            Undo::Start(node) => {
                self.terminated.remove(&node);
                sim.start(node);
            }
            Undo::Thaw(node) => sim.set_frozen(node, false),
            Undo::ThawKeeper(node) => sim.set_keeper_frozen(node, false),
            Undo::ClearCpuLoad(node) => sim.set_cpu_load(node, 0, Duration::ZERO),
            Undo::ClearNodeFault(node) => sim.set_node_fault(node, None),
            Undo::ClearDiskFault(node) => sim.set_disk_mode(node, DiskMode::Healthy),
            Undo::PowerOff(node) => sim.crash(node),
            Undo::HealCuts => sim.heal(),
            Undo::ResetNetwork => sim.set_network_conditions(NetworkConditions::default()),
        }
    }

    fn schedule_undo(&mut self, sim: &Sim, undo: Undo) {
        let longest = pick(&mut self.rng, &[millis(100), secs(2), secs(12)]);
        let at = sim.now() + random_duration(&mut self.rng, longest);
        self.pending_undos.push((at, undo));
    }

    /// Picks `node`, and each other node with probability `chance`.
    fn draw_group(&mut self, node: Node, chance: f64) -> Vec<Node> {
        let is_picked = |&other: &Node| other == node || self.rng.f64() < chance;
        self.nodes.clone().filter(is_picked).collect()
    }

    fn crash(&mut self, sim: &mut Sim, node: Node) {
        sim.crash(node);
        self.schedule_undo(sim, Undo::Start(node));
    }

    fn kill_agent(&mut self, sim: &mut Sim, node: Node) {
        sim.kill_agent(node);
        self.schedule_undo(sim, Undo::Start(node));
    }

    fn terminate_agent(&mut self, sim: &mut Sim, node: Node) {
        sim.terminate_agent(node);
        self.terminated.insert(node);
        self.schedule_undo(sim, Undo::Start(node));
    }

    fn freeze(&mut self, sim: &mut Sim, node: Node) {
        sim.set_frozen(node, true);
        self.schedule_undo(sim, Undo::Thaw(node));
    }

    fn freeze_keeper(&mut self, sim: &mut Sim, node: Node) {
        sim.set_keeper_frozen(node, true);
        self.schedule_undo(sim, Undo::ThawKeeper(node));
    }

    fn starve_cpu(&mut self, sim: &mut Sim, node: Node) {
        let competitors = self.rng.u32(1..50);
        let max_lag = random_duration(&mut self.rng, millis(800));
        sim.set_cpu_load(node, competitors, max_lag);
        self.schedule_undo(sim, Undo::ClearCpuLoad(node));
    }

    fn inject_node_fault(&mut self, sim: &mut Sim, node: Node) {
        let hooks = [HookKind::Prolog, HookKind::Epilog, HookKind::Resize];
        let hook = hooks.get(self.rng.usize(..=hooks.len())).copied();
        let fault = hook.map_or(NodeFault::MissingDirectories, NodeFault::FailingHook);
        sim.set_node_fault(node, Some(fault));
        self.schedule_undo(sim, Undo::ClearNodeFault(node));
    }

    fn degrade_disk(&mut self, sim: &mut Sim, node: Node) {
        let slow = DiskMode::Slow(random_duration(&mut self.rng, secs(3)));
        let mode = pick(&mut self.rng, &[slow, DiskMode::NearlyFull, DiskMode::Full]);
        let chance = if self.rng.u8(..4) == 0 { 0.7 } else { 0.0 };
        for node in self.draw_group(node, chance) {
            sim.set_disk_mode(node, mode);
            self.schedule_undo(sim, Undo::ClearDiskFault(node));
        }
    }

    /// Damages or deletes some of the blobs of which another voter has a copy.
    fn damage_blobs(&mut self, sim: &mut Sim, node: Node) {
        let node = self.blob_damage_node.unwrap_or(node);
        let others = Vec::from_iter(sim.voters().into_iter().filter(|&voter| voter != node));
        let has_blob = |voter, hash: &Hash| sim.blobs(voter).contains_key(hash);
        let has_copy = |hash: &Hash| others.iter().any(|&voter| has_blob(voter, hash));
        let replicated = Vec::from_iter(sim.blobs(node).keys().copied().filter(has_copy));
        if replicated.is_empty()
            || (self.blob_damage_node.is_none() && !self.try_reserve_loss(sim, node))
        {
            return;
        }
        self.blob_damage_node = Some(node);
        for hash in replicated {
            match self.rng.u8(..4) {
                0 => sim.damage_blob(node, hash),
                1 => sim.delete_blob(node, hash),
                _ => {}
            }
        }
    }

    fn lose_disk(&mut self, sim: &mut Sim, node: Node) {
        if !sim.has_recovered_clone() && self.try_reserve_loss(sim, node) {
            sim.lose_disk(node);
            self.schedule_undo(sim, Undo::Start(node));
        }
    }

    fn restore_disk(&mut self, sim: &mut Sim, _: Node) {
        if let Some((node, image)) = self.backups.restorable(sim, &mut self.rng)
            && self.try_reserve_loss(sim, node)
        {
            sim.restore_disk(node, &image);
            self.schedule_undo(sim, Undo::Start(node));
        }
    }

    fn start_clone(&mut self, sim: &mut Sim, node: Node) {
        if let Some(image) = self.backups.image_for_clone(sim, node) {
            self.cloned.extend((!image.has_log()).then_some(node));
            let clone = sim.start_clone(&image, None);
            self.schedule_undo(sim, Undo::PowerOff(clone));
        }
    }

    fn lose_permanently(&mut self, sim: &mut Sim, _: Node) {
        if let Some((node, false)) = self.permanent_loss
            && self.try_reserve_loss(sim, node)
        {
            sim.crash(node);
            self.permanent_loss = Some((node, true));
        }
    }

    /// Returns whether the instance promises to survive the loss of this node's disk, and if so counts the
    /// loss. An instance survives no loss while it is being founded. After that, it survives the loss of a
    /// minority of the council, including at most one of the three founders. With fewer than three seeds,
    /// none of the first three nodes may be lost.
    fn try_reserve_loss(&mut self, sim: &Sim, node: Node) -> bool {
        let is_founder = node < self.nodes.start + FOUNDERS;
        let spares_founders =
            !is_founder || (!self.has_lost_founder && sim.config().seed_nodes >= FOUNDERS);
        let voters = (sim.voters().len() as u32).min(sim.config().settings.council);
        let lost_logs = self.lost_logs + u32::from(sim.has_log(node));
        let is_survivable = sim.is_founded()
            && !self.cloned.contains(&node)
            && spares_founders
            && 2 * (lost_logs + sim.absent_founders()) < voters;
        if is_survivable {
            self.lost_logs = lost_logs;
            self.has_lost_founder |= is_founder;
        }
        is_survivable
    }

    /// A seed's port is in every agent's `--join` list, so if `node` is a seed, all agents are restarted,
    /// each on a new port.
    fn change_port(&mut self, sim: &mut Sim, node: Node) {
        let is_seed = node < self.nodes.start + sim.config().seed_nodes;
        for node in self.draw_group(node, if is_seed { 1.0 } else { 0.0 }) {
            sim.change_port(node);
            self.schedule_undo(sim, Undo::Start(node));
        }
    }

    fn partition(&mut self, sim: &mut Sim, node: Node) {
        let chance = pick(&mut self.rng, &[0.0, 0.2, 0.5]);
        sim.partition(&self.draw_group(node, chance));
        self.schedule_undo(sim, Undo::HealCuts);
    }

    /// Cuts the network between two groups, in one direction or both. Other nodes can still reach both.
    fn cut(&mut self, sim: &mut Sim, node: Node) {
        let other = self.rng.usize(self.nodes.clone());
        let (these, those) = (self.draw_group(node, 0.2), self.draw_group(other, 0.4));
        let directions = self.rng.u8(..4);
        if directions != 0 {
            sim.cut(&these, &those);
        }
        if directions != 1 {
            sim.cut(&those, &these);
        }
        self.schedule_undo(sim, Undo::HealCuts);
    }

    fn degrade_network(&mut self, sim: &mut Sim, _: Node) {
        let (loss, duplication) = (self.rng.f64() * 0.3, self.rng.f64() * 0.2);
        let longest = millis(if self.rng.bool() { 10 } else { 300 });
        sim.set_network_conditions(NetworkConditions {
            loss,
            duplication,
            delay: random_duration(&mut self.rng, longest),
        });
        self.schedule_undo(sim, Undo::ResetNetwork);
    }

    /// Changes the wall clock, but only while the node's agent runs. A stopped machine may just have had an
    /// old disk image restored. That is safe only if the agent's next boot number is higher than any that the
    /// machine has used, which `Sim::survives_restore` has checked. The boot number depends on the wall
    /// clock, so the clock must not change between that check and the agent's start.
    fn skew_clock(&mut self, sim: &mut Sim, node: Node) {
        if sim.is_running(node) {
            sim.set_clock_offset(node, self.rng.i64(-36_000..36_000));
        }
    }

    fn crash_many(&mut self, sim: &mut Sim, node: Node) {
        let chance = if self.rng.u8(..3) == 0 { 1.0 } else { 0.5 };
        let loses_power = self.rng.bool();
        for node in self.draw_group(node, chance) {
            match loses_power {
                true => self.crash(sim, node),
                false => self.kill_agent(sim, node),
            }
        }
    }
}
