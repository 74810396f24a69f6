//! What an agent can tell is wrong by itself: for its own clients, and for the root's survey.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Response};
use banyan_api::operations::Finding;
use banyan_overlay::SeedAnswer;
use banyan_sched::hostlist;
use banyan_store::archive::Health;

use super::io::Probe;
use super::post::Post;
use super::{Core, Now, Output};
use crate::protocol::ToRoot;
use crate::vitals::{Examination, RELEASE};

/// So many seeds are tried, from the first.
const MAX_SEEDS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(3);
/// So many surveys wait for a look at the node's files, which may hang.
const MAX_SURVEYS: usize = 64;

#[derive(Default)]
pub struct Checkups {
    is_examining: bool,
    surveys: Vec<CallId>,
    round: Option<Round>,
    /// Whether the keeper runs a binary that has since been replaced.
    pub has_old_keeper: bool,
}

/// One look, for all clients that ask meanwhile.
struct Round {
    calls: Vec<CallId>,
    deadline: Instant,
    /// The seeds that were dialled, and what has come of it.
    seeds: BTreeMap<usize, Option<SeedAnswer>>,
    problems: Option<Vec<(String, String)>>,
}

impl Checkups {
    pub fn handle_seed(&mut self, index: usize, answer: SeedAnswer) {
        if let Some(round) = &mut self.round {
            round
                .seeds
                .entry(index)
                .and_modify(|known| *known = Some(answer));
        }
    }
}

impl Core {
    pub(super) fn handle_examine(&mut self, now: Instant, call: CallId) {
        if let Some(round) = &mut self.checkups.round {
            round
                .calls
                .retain(|&other| other != call && self.clients.is_waiting(other));
            return round.calls.push(call);
        }
        let mut seeds = BTreeMap::new();
        for index in 0..self.seeds.count().min(MAX_SEEDS) {
            match self.seeds.get(index) {
                (_, SeedAnswer::Myself) => {}
                (address, _) => {
                    self.overlay.dial_seed(now, index, address.clone());
                    seeds.insert(index, None);
                }
            }
        }
        self.checkups.round = Some(Round {
            calls: vec![call],
            deadline: now + PATIENCE,
            seeds,
            problems: None,
        });
        self.examine();
    }

    pub(super) fn handle_survey(&mut self, call: CallId) {
        self.checkups.surveys.truncate(MAX_SURVEYS);
        self.checkups.surveys.insert(0, call);
        self.examine();
    }

    fn examine(&mut self) {
        if !std::mem::replace(&mut self.checkups.is_examining, true) {
            self.outputs.push_back(Output::Probe(Probe::Examine));
        }
    }

    pub(super) fn handle_examined(&mut self, now: Now, mut found: Examination) {
        self.checkups.is_examining = false;
        (found.release, found.clock) = (RELEASE.into(), now.wall);
        let knows_of_disk = found.problems.iter().any(|(check, _)| check == "disk");
        let disk = match self.disks.worst() {
            Health::Failing(cause) => Some(format!("it cannot write its state: {cause}")),
            Health::NearlyFull if self.log.is_some() && !knows_of_disk => Some(
                "the disk of its log is too full for more values or output; make room there".into(),
            ),
            Health::NearlyFull | Health::Sound => None,
        };
        found
            .problems
            .extend(disk.map(|problem| ("disk".into(), problem)));
        if self.checkups.has_old_keeper {
            let problem = "its keeper is from before an upgrade, and stays until the node has no jobs; drain the node to bring that about";
            found.problems.push(("version".into(), problem.into()));
        }
        let rivals = self.describe_rivals().into_iter();
        (found.problems).extend(rivals.map(|problem| ("recovery".into(), problem)));
        if self
            .log
            .as_ref()
            .is_some_and(|log| log.replica.is_old_copy())
        {
            let problem = "its log was put back from an old copy, and lacks entries that it has acknowledged, so it does not vote; start a majority of the other voters, or see `banyan recover`";
            found.problems.push(("recovery".into(), problem.into()));
        }
        for call in std::mem::take(&mut self.checkups.surveys) {
            self.overlay
                .tell_root(ToRoot::Examined(call, Box::new(found.clone())));
        }
        if let Some(round) = &mut self.checkups.round {
            round.problems = Some(found.problems);
        }
    }

    pub(super) fn settle_checkups(&mut self, now: Instant) {
        let is_over = |it: &mut Round| {
            now >= it.deadline || (it.problems.is_some() && it.seeds.values().all(Option::is_some))
        };
        let Some(round) = self.checkups.round.take_if(is_over) else {
            return;
        };
        let hung = || vec![("disk".into(), "reading its files hangs".into())];
        let mut problems = round.problems.unwrap_or_else(hung);
        for (index, answer) in round.seeds {
            let address = &self.seeds.get(index).0;
            problems.push(match answer {
Some(SeedAnswer::Peer(_) | SeedAnswer::Myself) => continue,
Some(SeedAnswer::WrongKey) => ("key".into(), format!("the seed {address} has another cluster key; give every node the same file")),
Some(SeedAnswer::Nobody) | None => ("seed".into(), format!("no agent of this instance answers at the seed {address}; check its name, its agent, and that UDP gets through")),
});
        }
        problems.extend(
            (!self.overlay.is_attached()).then(|| ("quorum".into(), self.want_of_quorum())),
        );
        let findings = Vec::from_iter(
            problems
                .iter()
                .map(|(check, problem)| Finding::new(check, &self.name, problem)),
        );
        for call in round.calls {
            self.clients
                .answer(call, Ok(Response::Findings(findings.clone())));
        }
    }

    fn want_of_quorum(&self) -> String {
        let voters = self
            .overlay
            .roster()
            .iter()
            .filter(|(_, member)| member.voter);
        match hostlist::fold(voters.map(|(_, member)| member.name.as_str())) {
voters if voters.is_empty() => "it can reach no leader; start a majority of the council, or of the first three seeds".into(),
voters => format!("it can reach no leader; start a majority of the voters {voters}, or see `banyan recover` if those are lost for good"),
}
    }
}
