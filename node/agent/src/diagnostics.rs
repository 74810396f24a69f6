//! The checks that an agent runs on its own node for `banyan doctor`, when a local client or the leader asks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Response};
use banyan_api::operations::Finding;
use banyan_overlay::{ConflictingAgent, Generation, SeedAnswer};
use banyan_protocol::ToLeader;
use banyan_protocol::health::{Diagnosis, RELEASE};
use banyan_raft::Replica;
use banyan_sched::hostlist;
use banyan_store::blob_store::StorageHealth;

use crate::clients::Clients;
use crate::io::{Now, Probe};
use crate::seeds::Seeds;
use crate::sending::{Overlay, SendRouted};

/// A diagnosis dials at most this many seeds, from the start of the list.
const MAX_SEEDS: usize = 16;
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(3);
/// The most requests from the leader that may wait for `Probe::Diagnose`. That probe reads the node's files,
/// and so may hang.
const MAX_LEADER_CALLS: usize = 64;

#[derive(Default)]
pub struct Diagnostics {
    wants_probe: bool,
    is_probing: bool,
    leader_calls: Vec<CallId>,
    local_run: Option<LocalRun>,
    /// Whether the keeper runs a binary that has since been replaced.
    pub has_old_keeper: bool,
}

/// One diagnosis for local clients. Calls that arrive while it runs share its result.
struct LocalRun {
    calls: Vec<CallId>,
    deadline: Instant,
    /// The seeds that were dialled, by index, each with its answer once there is one.
    seeds: BTreeMap<usize, Option<SeedAnswer>>,
    /// Pairs of a check's name and a problem. `None` until the probe has answered.
    problems: Option<Vec<(String, String)>>,
}

impl Diagnostics {
    pub fn handle_seed_answer(&mut self, index: usize, answer: SeedAnswer) {
        if let Some(run) = &mut self.local_run
            && let Some(known) = run.seeds.get_mut(&index)
        {
            *known = Some(answer);
        }
    }

    pub fn handle_client_call(
        &mut self,
        now: Instant,
        call: CallId,
        clients: &Clients,
        seeds: &Seeds,
        overlay: &mut Overlay,
    ) {
        if let Some(run) = &mut self.local_run {
            run.calls
                .retain(|&other| other != call && clients.is_waiting(other));
            return run.calls.push(call);
        }
        let mut dialled = BTreeMap::new();
        for index in 0..seeds.count().min(MAX_SEEDS) {
            let (address, answer) = seeds.get(index);
            if *answer != SeedAnswer::Myself {
                overlay.dial_seed(now, index, address.clone());
                dialled.insert(index, None);
            }
        }
        self.local_run = Some(LocalRun {
            calls: vec![call],
            deadline: now + DIAGNOSIS_TIMEOUT,
            seeds: dialled,
            problems: None,
        });
        self.wants_probe = !self.is_probing;
    }

    pub fn handle_leader_call(&mut self, call: CallId) {
        self.leader_calls.truncate(MAX_LEADER_CALLS - 1);
        self.leader_calls.insert(0, call);
        self.wants_probe = !self.is_probing;
    }

    pub fn poll_probe(&mut self) -> Option<Probe> {
        self.is_probing |= self.wants_probe;
        std::mem::take(&mut self.wants_probe).then_some(Probe::Diagnose)
    }

    /// Adds what only the agent knows to the probe's `diagnosis`, and passes the result to the leader and the
    /// local clients that have asked.
    pub fn handle_diagnosis(
        &mut self,
        now: Now,
        mut diagnosis: Diagnosis,
        disk_health: StorageHealth,
        replica: Option<&Replica>,
        generation: Generation,
        overlay: &mut Overlay,
    ) {
        self.is_probing = false;
        (diagnosis.release, diagnosis.clock) = (RELEASE.into(), now.wall);
        let knows_of_disk = diagnosis.problems.iter().any(|(check, _)| check == "disk");
        let mut add =
            |check: &str, problem: &str| diagnosis.problems.push((check.into(), problem.into()));
        match disk_health {
            StorageHealth::Failing(cause) => {
                add("disk", &format!("it cannot write its state: {cause}"))
            }
            StorageHealth::NearlyFull if replica.is_some() && !knows_of_disk => add(
                "disk",
                "the disk of its log is too full for more values or output; make room there",
            ),
            StorageHealth::NearlyFull | StorageHealth::Healthy => {}
        }
        if self.has_old_keeper {
            let problem = "its keeper is from before an upgrade, and stays until the node has no jobs; drain the node to bring that about";
            add("version", problem);
        }
        for agent in overlay.conflicting_agents() {
            add("recovery", &describe_conflict(agent, generation));
        }
        if replica.is_some_and(Replica::has_stale_log) {
            let problem = "its log was put back from an old copy, and lacks entries that it has acknowledged, so it does not vote; start a majority of the other voters, or see `banyan recover`";
            add("recovery", problem);
        }
        for call in std::mem::take(&mut self.leader_calls) {
            overlay.send_to_leader(ToLeader::Diagnosis(call, Box::new(diagnosis.clone())));
        }
        if let Some(run) = &mut self.local_run {
            run.problems = Some(diagnosis.problems);
        }
    }

    /// Answers the local clients once the probe and all seeds have answered, or at the deadline.
    pub fn answer_clients(
        &mut self,
        now: Instant,
        node_name: &str,
        clients: &mut Clients,
        seeds: &Seeds,
        overlay: &Overlay,
    ) {
        let is_over = |run: &mut LocalRun| {
            now >= run.deadline
                || (run.problems.is_some() && run.seeds.values().all(Option::is_some))
        };
        let Some(run) = self.local_run.take_if(is_over) else {
            return;
        };
        let hung = || vec![("disk".into(), "reading its files hangs".into())];
        let mut problems = run.problems.unwrap_or_else(hung);
        for (index, answer) in run.seeds {
            let address = &seeds.get(index).0;
            problems.push(match answer {
                Some(SeedAnswer::Peer(_) | SeedAnswer::Myself) => continue,
                Some(SeedAnswer::WrongKey) => ("key".into(), format!("the seed {address} has another cluster key; give every node the same file")),
                Some(SeedAnswer::Nobody) | None => ("seed".into(), format!("no agent of this instance answers at the seed {address}; check its name, its agent, and that UDP gets through")),
            });
        }
        if !overlay.is_attached() {
            problems.push(("quorum".into(), no_quorum_message(overlay)));
        }
        let finding = |(check, problem): &(String, String)| Finding::new(check, node_name, problem);
        let findings = Vec::from_iter(problems.iter().map(finding));
        for call in run.calls {
            clients.answer(call, Ok(Response::Findings(findings.clone())));
        }
    }
}

fn no_quorum_message(overlay: &Overlay) -> String {
    let members = overlay.member_list().iter();
    let voters = members.filter(|(_, member)| member.voter);
    match hostlist::fold(voters.map(|(_, member)| member.name.as_str())) {
        voters if voters.is_empty() => {
            "it can reach no leader; start a majority of the council, or of the first three seeds"
                .into()
        }
        voters => format!(
            "it can reach no leader; start a majority of the voters {voters}, or see `banyan recover` if those are lost for good"
        ),
    }
}

/// Describes an agent of another generation, and what to do about it, for `doctor`.
fn describe_conflict(agent: &ConflictingAgent, generation: Generation) -> String {
    let (name, address) = (agent.greeting.name.escape_debug(), &agent.address);
    if agent.greeting.generation > generation {
        format!(
            "it refuses {name} at {address}, whose council was recovered from a copy of the log; stop that side and empty its state directories, or give this side up with `banyan recover --abandon`"
        )
    } else {
        format!(
            "it refuses {name} at {address}, which stays with the council from before the recovery; give that side up with `banyan recover --abandon` there, or stop this side and empty its state directories"
        )
    }
}
