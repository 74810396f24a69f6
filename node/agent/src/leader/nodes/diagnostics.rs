//! The cluster-wide part of `banyan doctor`: asks every node for its diagnosis, and merges the findings.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Response};
use banyan_api::operations::Finding;
use banyan_base::NodeSet;
use banyan_protocol::ToAgent;
use banyan_protocol::health::{self, Diagnosis, RELEASE};
use banyan_sched::{ClusterVersion, Timestamp, count, units};
use banyan_state::Service;
use banyan_store::Hash;

use super::health::HealthTracker;
use crate::leader::context::Context;

const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(3);
/// A clock that differs from the leader's by more than this is reported.
const MAX_SKEW: Duration = Duration::from_secs(1);
/// Findings beyond this total size are left out of the answer.
const MAX_FINDINGS_BYTES: usize = 512 << 10;
/// Mail that has waited for longer is reported.
const MAX_MAIL_DELAY: Duration = Duration::from_secs(60);

pub struct ClusterDiagnostics {
    deadline: Instant,
    /// The leader's wall clock when it asked the nodes.
    asked_at: Timestamp,
    settings_digest: Hash,
    pub awaited: NodeSet,
    /// The affected nodes, for each pair of a check's name and a problem.
    findings: BTreeMap<(String, String), NodeSet>,
}

fn mail_problem(cx: &Context) -> Option<String> {
    let queue = cx.state.mail();
    let delay = cx.stamp.uptime.saturating_sub(queue.waiting_since()?);
    let cause = queue
        .failure()
        .or((delay > MAX_MAIL_DELAY).then_some("the mail program is slow"))?;
    let (mails, delay) = (
        count(queue.waiting() as u64, "mail"),
        units::format_duration(delay),
    );
    Some(format!("{mails} waiting, for up to {delay}: {cause}"))
}

impl ClusterDiagnostics {
    pub fn new(cx: &mut Context, call: CallId) -> Self {
        let awaited = cx.state.nodes().up().clone();
        cx.send_to_agents(awaited.clone(), ToAgent::Diagnose(call));
        Self {
            deadline: cx.now + DIAGNOSIS_TIMEOUT,
            asked_at: cx.stamp.wall,
            settings_digest: health::settings_digest(cx.state.settings()),
            awaited,
            findings: BTreeMap::new(),
        }
    }

    fn add_finding(&mut self, check: &str, nodes: &NodeSet, problem: &str) {
        if !nodes.is_empty() {
            let key = (check.into(), problem.into());
            *self.findings.entry(key).or_default() |= nodes;
        }
    }

    pub fn handle_diagnosis(&mut self, cx: &Context, nodes: &NodeSet, diagnosis: &Diagnosis) {
        self.awaited -= nodes;
        for (check, problem) in &diagnosis.problems {
            self.add_finding(check, nodes, problem);
        }
        let release = &diagnosis.release;
        if release != RELEASE {
            let problem = format!("it runs release {release}, and the leader {RELEASE}");
            self.add_finding("version", nodes, &problem);
        }
        if matches!(diagnosis.settings, Some(digest) if digest != self.settings_digest)
            || matches!(diagnosis.fanout, Some(fanout) if fanout != cx.state.settings().fanout)
        {
            let problem =
                "its file has other settings than the instance; `banyan config check` shows which";
            self.add_finding("config", nodes, problem);
        }
        // The node read its clock at some time between the request and the answer.
        for (micros, direction) in [
            (diagnosis.clock.0 - cx.stamp.wall.0, "ahead of"),
            (self.asked_at.0 - diagnosis.clock.0, "behind"),
        ] {
            if micros > MAX_SKEW.as_micros() as i64 {
                let seconds = (micros + 500_000) / 1_000_000;
                self.add_finding("clock", nodes, &format!("its clock is {seconds} s {direction} the leader's; keep the clocks in step with NTP"));
            }
        }
    }

    /// Returns the findings once all nodes have answered, or the timeout has passed.
    pub fn advance(&mut self, cx: &Context, health: &HealthTracker) -> Option<Response> {
        if !self.awaited.is_empty() && cx.now < self.deadline {
            return None;
        }
        let node_table = cx.state.nodes();
        let (silent, down) = (self.awaited.clone(), node_table.down());
        self.add_finding("node", &silent, "it has not answered; see its agent's log");
        let problem = "it is down; start its agent, or forget it with `banyan node remove`";
        self.add_finding("node", &down, problem);
        let absent = node_table.voters() - &(node_table.up() - &silent);
        let problem = "it votes and is away, and no other node has replaced it";
        self.add_finding("quorum", &absent, problem);
        let problem =
            "it votes with its state in memory, which a power cut empties; put state_dir on a disk";
        self.add_finding("disk", &(node_table.voters() & &health.volatile), problem);
        if let Some((service, problem)) = cx
            .state
            .council()
            .owner(Service::Mail)
            .zip(mail_problem(cx))
        {
            self.add_finding("mail", &service.owner.into(), &problem);
        }
        if cx.state.version() < ClusterVersion::LATEST {
            let peers = cx.replica_peers();
            let replicas =
                NodeSet::from_iter(peers.filter_map(|peer| node_table.node_of_peer(peer)));
            let problem = format!(
                "it holds the log and runs an older release, which keeps the cluster at version {}; upgrade it",
                cx.state.version()
            );
            self.add_finding("version", &(&replicas & &health.old_agents), &problem);
        }
        let mut bytes = 0;
        let findings = self.findings.iter().map(|((check, problem), nodes)| {
            Finding::new(check, node_table.hostlist(nodes), problem)
        });
        let findings = findings.filter(|finding| {
            bytes += finding.nodes.len() + 2 * finding.problem.len();
            bytes <= MAX_FINDINGS_BYTES
        });
        Some(Response::Findings(findings.collect()))
    }
}
