//! One look at every node, for an operator who waits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Response};
use banyan_api::operations::Finding;
use banyan_overlay::RankSet;
use banyan_sched::{ClusterVersion, Timestamp};
use banyan_store::Hash;

use super::Context;
use super::pulses::Chart;
use crate::core::post::Post;
use crate::protocol::ToAgent;
use crate::vitals::{self, Examination, RELEASE};

const PATIENCE: Duration = Duration::from_secs(3);
/// A clock that differs from the leader's by more than this is named.
const MAX_SKEW: Duration = Duration::from_secs(1);
/// Findings past this much are left out.
const MAX_BYTES: usize = 512 << 10;

pub struct Survey {
    began: (Instant, Timestamp),
    settings: Hash,
    pub awaited: RankSet,
    /// By check and problem.
    findings: BTreeMap<(String, String), RankSet>,
}

impl Survey {
    pub fn new(cx: &mut Context, call: CallId) -> Self {
        let awaited = cx.state.nodes.up().clone();
        cx.overlay
            .tell_agents(awaited.clone(), ToAgent::Examine(call));
        Self {
            began: (cx.now, cx.stamp.wall),
            settings: vitals::digest(&cx.state.settings),
            awaited,
            findings: BTreeMap::new(),
        }
    }

    fn find(&mut self, check: &str, ranks: &RankSet, problem: &str) {
        if !ranks.is_empty() {
            *self
                .findings
                .entry((check.into(), problem.into()))
                .or_default() |= ranks;
        }
    }

    pub fn handle_examined(&mut self, cx: &Context, ranks: &RankSet, found: &Examination) {
        self.awaited -= ranks;
        found
            .problems
            .iter()
            .for_each(|(check, problem)| self.find(check, ranks, problem));
        if found.release != RELEASE {
            self.find(
                "version",
                ranks,
                &format!(
                    "it runs release {}, and the leader {RELEASE}",
                    found.release
                ),
            );
        }
        if found.settings.is_some_and(|it| it != self.settings)
            || found
                .fanout
                .is_some_and(|it| it != cx.state.settings.fanout)
        {
            self.find(
                "config",
                ranks,
                "its file has other settings than the instance; `banyan config check` shows which",
            );
        }
        // It read its clock at some time between the question and the answer.
        for (micros, word) in [
            (found.clock.0 - cx.stamp.wall.0, "ahead of"),
            (self.began.1.0 - found.clock.0, "behind"),
        ] {
            if micros > MAX_SKEW.as_micros() as i64 {
                let seconds = (micros + 500_000) / 1_000_000;
                self.find("clock", ranks, &format!("its clock is {seconds} s {word} the leader's; keep the clocks in step with NTP"));
            }
        }
    }

    pub fn advance(&mut self, cx: &Context, chart: &Chart) -> Option<Response> {
        if !self.awaited.is_empty() && cx.now < self.began.0 + PATIENCE {
            return None;
        }
        let nodes = &cx.state.nodes;
        let (silent, down) = (self.awaited.clone(), nodes.all() - nodes.up());
        self.find("node", &silent, "it has not answered; see its agent's log");
        self.find(
            "node",
            &down,
            "it is down; start its agent, or forget it with `banyan node remove`",
        );
        let absent = nodes.voters() - &(nodes.up() - &silent);
        self.find(
            "quorum",
            &absent,
            "it votes and is away, and no other node has taken its seat",
        );
        self.find(
            "disk",
            &(nodes.voters() & &chart.volatile),
            "it votes with its state in memory, which a power cut empties; put state_dir on a disk",
        );
        if cx.state.version() < ClusterVersion::LATEST {
            let holders = (cx.state.council.seats().values()).filter_map(|seat| seat.peer);
            let holders = RankSet::from_iter(holders.filter_map(|peer| nodes.of_peer(peer)));
            let problem = format!(
                "it holds the log and runs an older release, which keeps the cluster at version {}; upgrade it",
                cx.state.version()
            );
            self.find("version", &(&holders & &chart.old_agents), &problem);
        }
        let mut bytes = 0;
        let findings = self
            .findings
            .iter()
            .map(|((check, problem), ranks)| Finding::new(check, nodes.hostlist(ranks), problem));
        let findings = findings.filter(|it| {
            bytes += it.nodes.len() + 2 * it.problem.len();
            bytes <= MAX_BYTES
        });
        Some(Response::Findings(findings.collect()))
    }
}
