//! How each node is doing, and the drains that follow from its health script.

use std::collections::BTreeMap;

use banyan_api::operations::NodeHealth;
use banyan_overlay::{PeerId, Rank, RankSet};
use banyan_sched::ClusterVersion;

use super::{Context, Gate};
use crate::state::{Command, Pulses, Until};
use crate::vitals::Vitals;

const MAX_BATCH: usize = 512;

#[derive(Default)]
pub struct Chart {
    pub pulses: Pulses,
    /// Whose each of those is.
    agents: BTreeMap<Rank, PeerId>,
    /// Those whose state lies in memory.
    pub volatile: RankSet,
    /// Those whose agents do not support [`ClusterVersion::LATEST`].
    pub old_agents: RankSet,
    unchecked: RankSet,
    failing: RankSet,
    /// Those that may be owed the end of a drain.
    passing: RankSet,
    gate: Gate,
}

impl Chart {
    pub fn handle_vitals(&mut self, cx: &Context, rank: Rank, vitals: Vitals) {
        let Some((member, _)) = cx.state.nodes.get(rank) else {
            return;
        };
        let peer = member.contact.peer;
        let is_same_agent = self.agents.insert(rank, peer) == Some(peer);
        if is_same_agent
            && self
                .pulses
                .get(&rank)
                .is_some_and(|known| known.serial > vitals.serial)
        {
            return;
        }
        let health = vitals.health().unwrap_or(NodeHealth::Passed);
        for (set, is_in) in [
            (&mut self.volatile, vitals.outfit.is_volatile),
            (
                &mut self.old_agents,
                vitals.version < ClusterVersion::LATEST,
            ),
            (&mut self.unchecked, health == NodeHealth::Unchecked),
            (&mut self.failing, health == NodeHealth::Failed),
            (&mut self.passing, health == NodeHealth::Passed),
        ] {
            match is_in {
                true => set.insert(rank),
                false => set.remove(rank),
            };
        }
        self.pulses.insert(rank, vitals);
    }

    /// Gives the nodes that must get no job, though no drain says so.
    pub fn settle(&mut self, cx: &mut Context) -> RankSet {
        let state = cx.state;
        self.failing = &self.failing & state.nodes.all();
        let mut unfit = RankSet::from_iter(
            self.failing
                .iter()
                .filter(|&rank| state.drained_until(rank).is_none()),
        );
        if self.gate.is_open(cx) {
            self.passing = self
                .passing
                .iter()
                .filter(|&rank| state.drained_until(rank) == Some(Until::Healthy))
                .collect();
            let verdict = |rank| {
                (
                    rank,
                    self.pulses[&rank].verdict.clone().and_then(Result::err),
                )
            };
            let verdicts = Vec::from_iter(
                unfit
                    .iter()
                    .chain(self.passing.iter())
                    .take(MAX_BATCH)
                    .map(verdict),
            );
            if !verdicts.is_empty() {
                self.gate.propose(cx, Command::Health(verdicts));
            }
        }
        unfit |= &self.unchecked;
        unfit
    }
}
