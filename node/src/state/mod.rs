//! The replicated state: what every holder of the log computes from its entries.

mod answers;
mod changes;
mod command;
mod configuring;
mod council;
mod crontab;
mod cut;
mod deletion;
mod describe;
mod drains;
mod events;
mod feed;
mod history;
mod journal;
mod keys;
pub mod kin;
mod launches;
mod listing;
mod logs;
mod membership;
mod nodes;
mod reading;
mod reboots;
mod storage;
mod submissions;
mod tidying;
mod views;

use banyan_api::message::{CallId, Change, Error, Response};
use banyan_api::settings::Settings;
use banyan_api::view::JobChange;
use banyan_kvs::MemberId;
use banyan_overlay::{Generation, InstanceId, PeerId, Rank, RankSet, frame};
use banyan_sched::{
    Attempt, AttemptId, ClusterVersion, Effect as JobEffect, Event, JobId, JobTable, NodeId, Phase,
    ShareEnd, Stamp, Transition, Trouble,
};
use banyan_store::archive::Image;
use banyan_store::{Blob, Hash, Store, Update, Work};
use bytes::Bytes;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::access::Caller;
use crate::protocol::{Authority, node_of, rank_of};
use answers::Answers;
pub use command::{Arrival, Command, Ending, Entry, Step};
pub use council::{Council, Ownership, Seat, Service};
pub use crontab::Crontab;
use cut::Cut;
pub use deletion::Deletion;
pub use describe::{Describer, Outlook};
pub use drains::{Drain, Until};
pub use events::notices;
use feed::Feed;
pub use history::{History, Ids, Record, Volume, VolumeEdit};
pub use journal::{Journal, Note};
use keys::Keys;
use kin::Kin;
use logs::Logs;
pub use nodes::{Admissible, NodeRecord, Nodes};
pub use reading::{Fetch, Stall};
pub use reboots::{Reboot, RebootStep};
pub use storage::Storage;
pub use views::{Parents, Pulses};

/// How far a forced recovery skips job ids, revisions and log indices: further than a lost log can have got.
const RECOVERY_ID_GAP: u64 = 1_000_000_000;
const RECOVERY_INDEX_GAP: u64 = 1 << 40;

/// What an entry means for the leader's soft state.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Something has happened to a job.
    Job(JobEffect),
    /// A client's change has this answer.
    Answer(CallId, Result<Response, Error>),
    /// More of this node's output is stored.
    Stored(AttemptId, NodeId),
    /// The node's tasks were given up, and it must show that they are gone before it gets more.
    GivenUp(Rank),
    /// The settings have changed.
    Configured,
}

/// See the module. A clone shares nearly everything, and so is cheap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The index of the last entry applied.
    pub index: u64,
    /// When that entry was made.
    pub stamp: Stamp,
    /// The instance, once its founding is committed.
    pub instance: Option<InstanceId>,
    /// How often it has been recovered.
    pub generation: Generation,
    /// Its settings.
    pub settings: Settings,
    /// Its nodes.
    pub nodes: Nodes,
    /// Who holds the log, and who owns the services.
    pub council: Council,
    /// Its jobs.
    pub jobs: JobTable,
    /// Those that ended a while ago.
    pub history: History,
    /// The changes of their states.
    pub feed: Feed,
    keys: Keys,
    /// Their stored output.
    pub logs: Logs,
    /// The key-value store.
    pub store: Store,
    /// Its parent and its children.
    #[serde(default)]
    pub kin: Kin,
    /// What has happened to it lately.
    #[serde(default)]
    pub journal: Journal,
    /// What it submits on a schedule.
    #[serde(default)]
    pub crontab: Crontab,
    /// The last reboot of each node, unless that has succeeded.
    #[serde(default)]
    pub reboots: OrdMap<Rank, Reboot>,
    /// The disks that hold all this.
    #[serde(default, skip_serializing_if = "Storage::is_default")]
    pub storage: Storage,
    answers: Answers,
    #[serde(skip)]
    effects: Vec<Effect>,
    #[serde(skip)]
    new_blobs: Vec<Blob>,
}

impl Image for State {
    fn store(&self) -> &Store {
        &self.store
    }

    fn blobs(&self) -> Vec<Hash> {
        let environments = self.jobs.environments().map(|id| Hash(id.0));
        let records = self.history.blobs().chain(self.feed.blobs());
        environments
            .chain(self.kin.blobs())
            .chain(self.crontab.blobs())
            .chain(self.logs.blobs())
            .chain(records)
            .collect()
    }

    fn lists(&self) -> Vec<Hash> {
        self.history.lists().collect()
    }

    fn encode(&self) -> Bytes {
        frame::encode(self)
    }
}

impl State {
    /// What a keeper may trust an order from this state with.
    pub fn authority(&self) -> Authority {
        Authority {
            generation: self.generation,
            index: self.index,
        }
    }

    /// The version whose rules [`Self::apply`] follows.
    pub fn version(&self) -> ClusterVersion {
        self.jobs.version()
    }

    /// The answer to a change that has taken effect lately.
    pub fn answer(&self, id: CallId) -> Option<&Result<Response, Error>> {
        self.answers.get(id)
    }

    /// What the entries since the last call have left for the archive to do.
    pub fn take_work(&mut self) -> impl Iterator<Item = Work> + use<> {
        let blobs = std::mem::take(&mut self.new_blobs).into_iter();
        let blobs = blobs.chain(self.logs.take_new_blobs());
        blobs.map(Work::Put).chain(self.store.take_work())
    }

    /// Applies an entry, after checking again all that its proposer assumed.
    pub fn apply(&mut self, index: u64, entry: Entry) -> Vec<Effect> {
        (self.index, self.stamp) = (index, entry.stamp);
        match entry.command {
            Command::Found {
                instance,
                settings,
                founders,
            } if self.instance.is_none() => {
                (self.instance, self.settings, self.council) =
                    (Some(instance), settings, Council::of(&founders));
            }
            Command::Found { .. } => {}
            Command::Upgrade(version) => self.upgrade(version),
            Command::Admit(applicants) => self.admit(applicants),
            Command::Up(arrivals) => self.arrive(arrivals),
            Command::Down(nodes) => {
                let is_current = |&(rank, boot): &(Rank, u64)| {
                    self.nodes
                        .get(rank)
                        .is_some_and(|(member, _)| member.contact.boot == boot)
                };
                let ranks = nodes
                    .into_iter()
                    .filter(is_current)
                    .map(|(rank, _)| rank)
                    .collect();
                self.mark_down(&ranks, "not responding");
            }
            Command::Lose(shares) => {
                for (attempt, rank) in shares {
                    if !self.nodes.up().contains(rank) {
                        self.lose(attempt, rank, "was lost");
                    }
                }
            }
            Command::Council(change, peer) => {
                self.council.change(change, peer);
                self.mark_voters();
            }
            Command::Bind(member, peer) => {
                self.council.bind(member, peer);
                self.mark_voters();
            }
            Command::Own {
                service,
                owner,
                pinned,
            } => self.own(service, owner, pinned),
            Command::Start { epoch, placements } => {
                if self.council.is_current(Service::Sched, epoch) {
                    placements
                        .iter()
                        .for_each(|placement| self.prepare(placement));
                }
            }
            Command::Launch(steps) => steps.into_iter().for_each(|(id, it)| self.step(id, it)),
            Command::Sicken(rank, reason) => self.sicken(rank, &reason),
            Command::Started(starts) => {
                for (attempt, ago) in starts {
                    self.jobs.confirm_start(self.stamp, attempt, ago);
                }
            }
            Command::Ended(ends) => ends.into_iter().for_each(|ending| self.end_shares(ending)),
            Command::Health(verdicts) => verdicts
                .into_iter()
                .for_each(|(rank, it)| self.follow_health(rank, it)),
            Command::Reboots(steps) => steps
                .into_iter()
                .for_each(|(rank, it)| _ = self.step_reboot(rank, it)),
            Command::Notes(notes) => notes
                .iter()
                .for_each(|it| self.record(&it.event, &it.ranks, &it.cause)),
            Command::Fire { epoch, due } => {
                if self.council.is_current(Service::Cron, epoch) {
                    due.into_iter().for_each(|it| self.fire(it));
                }
            }
            Command::Tidy => self.tidy(),
            Command::Output {
                attempt,
                node,
                offset,
                chunks,
            } => {
                if self.jobs.attempt(attempt).is_some() {
                    let new = self.logs.take_next(attempt.job, node, offset, chunks);
                    self.store_output(attempt.job, new);
                    self.effects.push(Effect::Stored(attempt, node));
                }
            }
            Command::SkipOutput {
                attempt,
                node,
                start,
                end,
            } => {
                if self.jobs.attempt(attempt).is_some() {
                    let time = self.stamp.wall;
                    (self.logs).skip(attempt.job, node, start..end, Cut::Disk { time });
                    self.effects.push(Effect::Stored(attempt, node));
                }
            }
            Command::DeleteOutput { jobs, edit } => self.delete_output(&jobs, edit),
            Command::Storage(storage) => self.storage = storage,
            Command::Fail(attempt, rank, mut failure) => {
                failure.clause = format!("{}: {}", self.nodes.name(rank), failure.clause);
                self.jobs.fail(self.stamp, attempt, failure);
            }
            Command::Attach(job, client) => self.jobs.attach(job, client),
            Command::Detach(job, serial) => self.jobs.detach(self.stamp, job, serial),
            Command::Unpin(pins) => _ = self.store.apply(Update::Close(pins)),
            Command::CancelRunning => self.cancel_running(),
            Command::Adopt(invitation, applicant) => self.adopt(invitation, *applicant),
            Command::Link(id, step) => self.step_link(id, step),
            Command::Loans(steps) => steps.into_iter().for_each(|step| self.step_loans(step)),
            // Storing a chunk twice does no harm, so its answer need not displace those of others.
            Command::Change {
                id,
                user,
                clearance,
                origin,
                change: change @ Change::Store(Update::Chunk { .. }),
                ..
            } => {
                let answer = self.change(Caller { user, clearance }, origin, change);
                self.effects.push(Effect::Answer(id, answer));
            }
            Command::Change {
                id,
                since,
                user,
                clearance,
                origin,
                change,
            } => {
                let answer = self.answers.recall(id, since).unwrap_or_else(|| {
                    let mut answer = self.change(Caller { user, clearance }, origin, change);
                    if self.version() >= ClusterVersion::V2 {
                        answers::abridge(&mut answer);
                    }
                    self.answers.remember(index, id, answer.clone());
                    answer
                });
                self.effects.push(Effect::Answer(id, answer));
            }
        }
        self.take_effects()
    }

    /// Makes this the state of a new generation, whose only voter is `peer` as `member`.
    pub fn recover(&mut self, tiebreak: u32, member: MemberId, peer: PeerId) {
        self.generation = Generation {
            count: self.generation.count + 1,
            tiebreak,
        };
        self.index += RECOVERY_INDEX_GAP;
        self.answers.distrust_through(self.index);
        self.council.restart(member, peer);
        self.mark_voters();
        self.jobs.skip_ids(RECOVERY_ID_GAP);
        self.feed.skip(RECOVERY_ID_GAP);
        self.journal.skip(RECOVERY_ID_GAP);
        self.record(
            "recover",
            &self.nodes.voters().clone(),
            "the council was rebuilt from its log",
        );
        self.store.skip_revisions(RECOVERY_INDEX_GAP);
        self.sever_all();
        self.jobs.distrust(self.stamp);
        self.take_effects();
    }

    fn upgrade(&mut self, version: ClusterVersion) {
        if version > self.version() {
            self.jobs.upgrade(version);
            let cause = format!("the cluster version is now {version}");
            self.record("upgrade", &self.nodes.voters().clone(), &cause);
        }
    }

    /// Jobs that only wait in a child stay queued, and a parent may run its own elsewhere.
    fn cancel_running(&mut self) {
        let reason = "the instance was shut down";
        for id in Vec::from_iter(self.jobs.active()) {
            match self
                .jobs
                .get(id)
                .map(|(_, of)| (of.spec.is_own_part(), of.spec.guest.is_some()))
            {
                Some((true, _)) => {}
                Some((_, true)) => self.jobs.abandon(self.stamp, id, reason),
                _ if self.jobs.recall(self.stamp, id, None) => {}
                _ => (self.jobs).trouble(self.stamp, id, Trouble::Cancelled, reason.into()),
            }
        }
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        let (mut effects, mut transitions) = (Vec::new(), Vec::new());
        // Either may give the other more to do.
        loop {
            self.send_mail();
            let (more_effects, more_transitions) = self.jobs.settle(self.stamp, &self.nodes);
            effects.extend(more_effects);
            transitions.extend(more_transitions);
            if !self.jobs.has_mail() {
                break;
            }
        }
        for effect in effects {
            if let JobEffect::Over(AttemptId { job, .. }, _) = effect {
                match self
                    .jobs
                    .get(job)
                    .is_some_and(|(_, of)| of.spec.is_own_part())
                {
                    true => self.logs.remove(job),
                    false => self.logs.close(job),
                }
            }
            self.effects.push(Effect::Job(effect));
        }
        for transition in transitions {
            if let Some(change) = self.job_change(transition) {
                (self.feed).push(self.stamp.uptime, change, &mut self.new_blobs);
            }
        }
        std::mem::take(&mut self.effects)
    }

    fn job_change(&self, (id, state, attempt): Transition) -> Option<JobChange> {
        let (job, of) = self.jobs.get(id)?;
        let (cause, exit) = match &job.phase {
            Phase::Ended(outcome) if state.has_ended() => (outcome.cause, outcome.exit),
            _ => (None, None),
        };
        Some(JobChange {
            cursor: 0,
            time: self.stamp.wall,
            id,
            array: job.index.map(|index| (job.batch, index)),
            name: of.spec.name.clone(),
            user: of.user.name.clone(),
            state,
            attempt,
            cause,
            exit,
        })
    }

    fn mark_voters(&mut self) {
        self.nodes.set_voters(self.council.voters());
    }

    fn end_shares(
        &mut self,
        Ending {
            attempt,
            end,
            nodes,
        }: Ending,
    ) {
        for (rank, usage) in nodes {
            let is_news = |it: &Attempt| it.is_news(node_of(rank), &end);
            if !self.jobs.attempt(attempt).is_some_and(is_news) {
                continue;
            }
            let mut end = ShareEnd {
                usage,
                ..end.clone()
            };
            if let Some((_, clause)) = end
                .trouble
                .as_mut()
                .filter(|(trouble, _)| *trouble != Trouble::Timeout)
            {
                *clause = format!("{}: {clause}", self.nodes.name(rank));
            }
            if let Some(reason) = &end.sickness {
                self.sicken(rank, reason);
                let clause = format!("{}: {reason}", self.nodes.name(rank));
                self.note(attempt.job, Event::Drain(clause));
            }
            (self.jobs).end_share(self.stamp, attempt, node_of(rank), end, &self.nodes);
        }
    }

    /// The attempts that have tasks on these nodes, with each such node.
    pub fn shares_on(&self, ranks: &RankSet) -> Vec<(AttemptId, Rank)> {
        if ranks.is_empty() {
            return Vec::new();
        }
        let shares = self.jobs.running().flat_map(|attempt| {
            attempt
                .remaining
                .keys()
                .map(|&node| (attempt.id, rank_of(node)))
        });
        shares.filter(|&(_, rank)| ranks.contains(rank)).collect()
    }

    fn lose(&mut self, attempt: AttemptId, rank: Rank, how: &str) {
        let clause = format!("node {} {how}", self.nodes.name(rank));
        let end = ShareEnd::troubled(Trouble::NodeLost, clause);
        (self.jobs).end_share(self.stamp, attempt, node_of(rank), end, &self.nodes);
        self.effects.push(Effect::GivenUp(rank));
    }

    fn give_up(&mut self, ranks: &RankSet, how: &str) {
        self.lose_stays(how, |_, rank, _| ranks.contains(rank));
        self.shares_on(ranks)
            .into_iter()
            .for_each(|(attempt, rank)| self.lose(attempt, rank, how));
    }

    fn note(&mut self, job: JobId, event: Event) {
        self.jobs.note(self.stamp, job, event);
    }
}
