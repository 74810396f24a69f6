//! Random faults, of which an instance must survive any series.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use banyan_node::hooks::HookKind;
use banyan_store::Hash;
use fastrand::Rng;

use super::copying::Backups;
use crate::agenda::up_to;
use crate::{Ailment, DiskHealth, Net, Node, Time, Verdict, Weather, millis, secs};

const FOUNDERS: usize = 3;
/// How long an agent may take to exit after SIGTERM.
const EXIT_TIME: Duration = secs(3);

/// Undoes a fault.
enum Mending {
    Start(Node),
    Thaw(Node),
    ThawKeeper(Node),
    Unload(Node),
    Cure(Node),
    Disk(Node),
    SwitchOff(Node),
    Cuts,
    Weather,
}

pub(super) struct Storm {
    rng: Rng,
    nodes: Range<Node>,
    /// The kinds of fault in this run. Leaving some out lets the others go deeper.
    kinds: Vec<Fault>,
    mendings: Vec<(Time, Mending)>,
    /// The node that may be lost for good, and whether it has been.
    doomed: Option<(Node, bool)>,
    lost_logs: u32,
    has_lost_founder: bool,
    /// The one node whose blobs may be damaged. It counts as a lost log.
    rotting: Option<Node>,
    terminated: BTreeSet<Node>,
    backups: Backups,
    /// Nodes whose identity another machine has too. It would rightly join once they had lost theirs.
    cloned: BTreeSet<Node>,
    faults: usize,
}

type Fault = fn(&mut Storm, &mut Net, Node);

const FAULTS: [Fault; 21] = [
    Storm::crash,
    Storm::kill_agent,
    Storm::terminate_agent,
    |_, net, node| net.kill_keeper(node),
    Storm::freeze,
    Storm::freeze_keeper,
    Storm::starve,
    Storm::sicken,
    Storm::spoil_disk,
    Storm::spoil_blobs,
    Storm::lose_disk,
    Storm::lose_for_good,
    Storm::change_port,
    Storm::partition,
    Storm::cut,
    |_, net, node| net.break_connections(node),
    Storm::spoil_weather,
    Storm::set_clock,
    Storm::crash_many,
    Storm::restore_disk,
    Storm::start_copy,
];

impl Storm {
    pub fn new(net: &Net, mut rng: Rng) -> Self {
        let nodes = net.all();
        let mut kinds = FAULTS.to_vec();
        rng.shuffle(&mut kinds);
        kinds.truncate(rng.usize(2..=kinds.len()));
        let doomed = (nodes.len() >= 5 && rng.bool()).then(|| (rng.usize(nodes.clone()), false));
        let (mendings, terminated, backups, cloned) = Default::default();
        Self {
            rng,
            nodes,
            kinds,
            mendings,
            doomed,
            lost_logs: 0,
            has_lost_founder: false,
            rotting: None,
            terminated,
            backups,
            cloned,
            faults: 0,
        }
    }

    /// The nodes that are sure to run once the storm is over.
    pub fn survivors(&self) -> Vec<Node> {
        self.nodes
            .clone()
            .filter(|&node| self.doomed.is_none_or(|(doomed, _)| doomed != node))
            .collect()
    }

    pub fn faults(&self) -> usize {
        self.faults
    }

    /// The root and the other voters are hit far more often than their share.
    pub fn strike(&mut self, net: &mut Net) {
        let chosen = match self.rng.u8(..4) {
            0 => net.leader(),
            1 => self.rng.choice(net.voters()),
            _ => None,
        };
        let node = chosen.unwrap_or_else(|| self.rng.usize(self.nodes.clone()));
        self.faults += 1;
        self.backups.take(net, node);
        self.kinds[self.rng.usize(..self.kinds.len())](self, net, node);
    }

    pub fn mend_what_is_due(&mut self, net: &mut Net) {
        let now = net.now();
        for (_, mending) in self
            .mendings
            .extract_if(.., |(due, _)| *due <= now)
            .collect::<Vec<_>>()
        {
            self.mend(net, mending);
        }
    }

    /// Ends every fault that can end.
    pub fn abate(&mut self, net: &mut Net) -> Verdict {
        for (_, mending) in std::mem::take(&mut self.mendings) {
            self.mend(net, mending);
        }
        if self.terminated.iter().any(|&node| net.is_running(node)) {
            net.run_for(EXIT_TIME)?;
        }
        for node in self.terminated.clone() {
            self.mend(net, Mending::Start(node));
        }
        Ok(())
    }

    fn mend(&mut self, net: &mut Net, mending: Mending) {
        match mending {
            Mending::Start(node) if self.doomed == Some((node, true)) => {}
            Mending::Start(node)
                if net.is_running(node) || matches!(net.exit(node), Some(Err(_))) => {}
            Mending::Start(node) => {
                self.terminated.remove(&node);
                net.start(node);
            }
            Mending::Thaw(node) => net.set_frozen(node, false),
            Mending::ThawKeeper(node) => net.set_keeper_frozen(node, false),
            Mending::Unload(node) => net.set_load(node, 0, Duration::ZERO),
            Mending::Cure(node) => net.set_ailment(node, None),
            Mending::Disk(node) => net.set_disk(node, DiskHealth::Sound),
            Mending::SwitchOff(node) => net.crash(node),
            Mending::Cuts => net.heal(),
            Mending::Weather => net.set_weather(Weather::default()),
        }
    }

    fn later(&mut self, net: &Net, mending: Mending) {
        let longest = [millis(100), secs(2), secs(12)][self.rng.usize(..3)];
        self.mendings
            .push((net.now() + up_to(&mut self.rng, longest), mending));
    }

    /// `node`, and each other node with the given chance.
    fn group(&mut self, node: Node, chance: f64) -> Vec<Node> {
        self.nodes
            .clone()
            .filter(|&other| other == node || self.rng.f64() < chance)
            .collect()
    }

    fn crash(&mut self, net: &mut Net, node: Node) {
        net.crash(node);
        self.later(net, Mending::Start(node));
    }

    fn kill_agent(&mut self, net: &mut Net, node: Node) {
        net.kill_agent(node);
        self.later(net, Mending::Start(node));
    }

    fn terminate_agent(&mut self, net: &mut Net, node: Node) {
        net.terminate_agent(node);
        self.terminated.insert(node);
        self.later(net, Mending::Start(node));
    }

    fn freeze(&mut self, net: &mut Net, node: Node) {
        net.set_frozen(node, true);
        self.later(net, Mending::Thaw(node));
    }

    fn freeze_keeper(&mut self, net: &mut Net, node: Node) {
        net.set_keeper_frozen(node, true);
        self.later(net, Mending::ThawKeeper(node));
    }

    fn starve(&mut self, net: &mut Net, node: Node) {
        net.set_load(node, self.rng.u32(1..50), up_to(&mut self.rng, millis(800)));
        self.later(net, Mending::Unload(node));
    }

    fn sicken(&mut self, net: &mut Net, node: Node) {
        let hooks = [HookKind::Prolog, HookKind::Epilog, HookKind::Resize];
        let hook = hooks.get(self.rng.usize(..=hooks.len())).copied();
        net.set_ailment(
            node,
            Some(hook.map_or(Ailment::Unmounted, Ailment::Failing)),
        );
        self.later(net, Mending::Cure(node));
    }

    fn spoil_disk(&mut self, net: &mut Net, node: Node) {
        let slow = DiskHealth::Slow(up_to(&mut self.rng, secs(3)));
        let health = [slow, DiskHealth::NearlyFull, DiskHealth::Full][self.rng.usize(..3)];
        let chance = if self.rng.u8(..4) == 0 { 0.7 } else { 0.0 };
        for node in self.group(node, chance) {
            net.set_disk(node, health);
            self.later(net, Mending::Disk(node));
        }
    }

    /// Damages or deletes some of the blobs of which another voter has a copy.
    fn spoil_blobs(&mut self, net: &mut Net, node: Node) {
        let node = self.rotting.unwrap_or(node);
        let others = Vec::from_iter(net.voters().into_iter().filter(|&voter| voter != node));
        let has_copy = |hash: &Hash| others.iter().any(|&it| net.blobs(it).contains_key(hash));
        let spare = Vec::from_iter(net.blobs(node).keys().copied().filter(has_copy));
        if spare.is_empty() || (self.rotting.is_none() && !self.may_lose(net, node)) {
            return;
        }
        self.rotting = Some(node);
        for hash in spare {
            match self.rng.u8(..4) {
                0 => net.damage_blob(node, hash),
                1 => net.delete_blob(node, hash),
                _ => {}
            }
        }
    }

    fn lose_disk(&mut self, net: &mut Net, node: Node) {
        if !net.has_test_host() && self.may_lose(net, node) {
            net.lose_disk(node);
            self.later(net, Mending::Start(node));
        }
    }

    fn restore_disk(&mut self, net: &mut Net, _: Node) {
        if let Some((node, image)) = self.backups.restorable(net, &mut self.rng)
            && self.may_lose(net, node)
        {
            net.restore_disk(node, &image);
            self.later(net, Mending::Start(node));
        }
    }

    fn start_copy(&mut self, net: &mut Net, node: Node) {
        if let Some(image) = self.backups.for_another_machine(net, node) {
            self.cloned.extend((!image.has_log()).then_some(node));
            let copy = net.start_copy(&image, None);
            self.later(net, Mending::SwitchOff(copy));
        }
    }

    fn lose_for_good(&mut self, net: &mut Net, _: Node) {
        if let Some((node, false)) = self.doomed
            && self.may_lose(net, node)
        {
            net.crash(node);
            self.doomed = Some((node, true));
        }
    }

    /// Allows only losses that an instance promises to survive, and counts them: none while it is
    /// being founded, one founder of three, and a minority of the council.
    fn may_lose(&mut self, net: &Net, node: Node) -> bool {
        let is_founder = node < self.nodes.start + FOUNDERS;
        let spares_founders =
            !is_founder || (!self.has_lost_founder && net.shared.config.seeds >= FOUNDERS);
        let voters = (net.voters().len() as u32).min(net.shared.config.settings.council);
        let lost_logs = self.lost_logs + u32::from(net.holds_log(node));
        let may = net.is_founded()
            && !self.cloned.contains(&node)
            && spares_founders
            && 2 * (lost_logs + net.absent_founders()) < voters;
        if may {
            (self.lost_logs, self.has_lost_founder) =
                (lost_logs, self.has_lost_founder || is_founder);
        }
        may
    }

    /// A seed's port is in everyone's `--join` list, so it changes only if all agents restart.
    fn change_port(&mut self, net: &mut Net, node: Node) {
        let is_seed = node < self.nodes.start + net.shared.config.seeds;
        for node in self.group(node, if is_seed { 1.0 } else { 0.0 }) {
            net.change_port(node);
            self.later(net, Mending::Start(node));
        }
    }

    fn partition(&mut self, net: &mut Net, node: Node) {
        let chance = [0.0, 0.2, 0.5][self.rng.usize(..3)];
        net.partition(&self.group(node, chance));
        self.later(net, Mending::Cuts);
    }

    /// Between two groups, which others can bridge, and perhaps in one direction only.
    fn cut(&mut self, net: &mut Net, node: Node) {
        let other = self.rng.usize(self.nodes.clone());
        let (these, those) = (self.group(node, 0.2), self.group(other, 0.4));
        let directions = self.rng.u8(..4);
        if directions != 0 {
            net.cut(&these, &those);
        }
        if directions != 1 {
            net.cut(&those, &these);
        }
        self.later(net, Mending::Cuts);
    }

    fn spoil_weather(&mut self, net: &mut Net, _: Node) {
        let (loss, duplication) = (self.rng.f64() * 0.3, self.rng.f64() * 0.2);
        let longest = if self.rng.bool() {
            millis(10)
        } else {
            millis(300)
        };
        net.set_weather(Weather {
            loss,
            duplication,
            delay: up_to(&mut self.rng, longest),
        });
        self.later(net, Mending::Weather);
    }

    /// Only under an agent, as a copy that has been put back needs the clock by which it was chosen.
    fn set_clock(&mut self, net: &mut Net, node: Node) {
        if net.is_running(node) {
            net.set_clock_offset(node, self.rng.i64(-36_000..36_000));
        }
    }

    fn crash_many(&mut self, net: &mut Net, node: Node) {
        let (chance, loses_power) = (
            if self.rng.u8(..3) == 0 { 1.0 } else { 0.5 },
            self.rng.bool(),
        );
        for node in self.group(node, chance) {
            if loses_power {
                self.crash(net, node)
            } else {
                self.kill_agent(net, node)
            }
        }
    }
}
