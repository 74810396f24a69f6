//! Every job of the instance, until a while after its end. Each replica makes the same changes to it
//! in the same order.

mod ahead;
mod amending;
mod batch;
mod deferring;
mod guests;
mod launches;
mod lifecycle;
mod loads;
mod loans;
mod namesakes;
mod queue;
mod reports;
mod retiring;
mod room;
mod shrinking;
mod waits;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::batch::{Batch, Terms};
pub use self::batch::{EnvironmentId, Submitted};
pub use self::launches::Hold;
pub use self::lifecycle::MAX_ATTEMPTS;
use self::loads::Loads;
pub use self::loads::PartitionLoad;
use self::loans::Loans;
pub use self::loans::{Loan, LoanPlan, LoanStep, Part, PartPlan};
use self::namesakes::Namesakes;
pub(crate) use self::queue::Lane;
use self::queue::Queue;
pub use self::queue::Turn;
pub use self::retiring::{ArrayNote, Past, Retired};
use self::room::{Charge, Charges};
use self::waits::Waits;
use crate::job::{Attempt, Client, Event, Job, Phase, Stamp};
use crate::priority::AHEAD_OF_ALL_POINTS;
use crate::{
    AttemptId, Catalog, ClusterVersion, JobId, JobKind, JobName, JobState, LaunchId, Layout,
    Letter, LinkId, LoanId, NodeId, Rules, Seniority, Submission, Timestamp, Tolerate, User,
};

/// With this many jobs pending or running, the queue takes more only from users who have few.
pub const MAX_ACTIVE_JOBS: usize = 250_000;
/// Execs and [own parts](crate::JobSpec::is_own_part) are numbered from here, so that they take no id from
/// jobs.
const FIRST_EXEC: JobId = JobId(1 << 62);

/// What a change to the table means for the nodes and for those who wait.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// A launch has begun, has other candidates, or is over.
    Preparing(LaunchId),
    /// The node has left the launch, and must clean up.
    Dismissed(LaunchId, NodeId),
    /// An attempt has begun, or has a new directive.
    Directed(JobId),
    /// These nodes may forget the attempt.
    Over(AttemptId, Layout),
    /// The job is final.
    Ended(JobId),
}

/// A job other than an exec has come to a state, in an attempt of this number.
pub type Transition = (JobId, JobState, u32);

/// Who hands in a [`Submission`], and what has been made of it.
pub struct Origin {
    /// The user.
    pub user: User,
    /// The node of the client.
    pub node: NodeId,
    /// Where what it inherits is stored.
    pub environment: EnvironmentId,
    /// The size of that, or 0 if it is stored for another reason anyway.
    pub environment_bytes: u64,
    /// The size of the smallest disk that stores it, if that is known to be small.
    pub disk_bytes: Option<u64>,
    /// What its [`Admission`](crate::Admission) gave.
    pub points: i64,
}

/// See the module. A clone shares nearly everything, and so is cheap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct JobTable {
    /// The instance's, which decides some of the table's rules.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    version: ClusterVersion,
    last_id: u64,
    execs: u64,
    batches: OrdMap<JobId, Arc<Batch>>,
    /// Each with the number of jobs that have it.
    amendments: OrdMap<u64, (Terms, u32)>,
    last_amendment: u64,
    jobs: OrdMap<JobId, Arc<Job>>,
    pending: OrdSet<JobId>,
    /// Those that are starting or running.
    active: OrdSet<JobId>,
    holds: OrdMap<(LaunchId, NodeId), Hold>,
    /// In the order of their ends, with the instance's uptime then.
    ended: Vector<(JobId, Duration)>,
    loads: Loads,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    charges: Charges,
    waits: Waits,
    /// The pending jobs that wait for a time.
    begins: OrdSet<(Timestamp, JobId)>,
    /// What it has lent.
    #[serde(default)]
    loans: Loans,
    /// The jobs of each loan that it has taken, until all have ended.
    #[serde(default)]
    guests: OrdMap<(LinkId, LoanId), Range<u64>>,
    #[serde(skip)]
    mail: Vec<(LinkId, Letter)>,
    /// The pending jobs that are not deferred.
    #[serde(skip)]
    queue: Queue,
    #[serde(skip)]
    namesakes: Namesakes,
    #[serde(skip)]
    effects: Vec<Effect>,
    #[serde(skip)]
    transitions: Vec<Transition>,
    /// The jobs and arrays that have begun or ended since [`Self::settle`].
    #[serde(skip)]
    stirred: Vec<JobId>,
    /// The jobs that have shed nodes since then.
    #[serde(skip)]
    shrunk: BTreeSet<JobId>,
}

impl Serialize for JobTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for JobTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = Self::deserialize(deserializer)?;
        table.index_queue();
        for id in Vec::from_iter(table.pending().chain(table.active())) {
            table.index_name(id);
        }
        Ok(table)
    }
}

impl JobTable {
    /// Queues a job or an array that has been admitted, and gives its id. A refusal changes nothing.
    pub fn submit(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        past: &impl Past,
        submission: Submission<()>,
        origin: Origin,
    ) -> Result<JobId, String> {
        let Submission {
            spec,
            array,
            deferral,
            ..
        } = submission;
        let (size, kind) = (array.as_ref().map_or(1, |it| it.size()), spec.kind);
        let charge = self.check_room(rules, &origin, &spec, deferral.dependency.as_ref(), size)?;
        let dependency = deferral.dependency.unwrap_or_default();
        self.check_dependency(past, &dependency, size, array.is_some())?;
        // An own part's job has had its turn, and holds what an earlier job may be waiting for.
        let points = if spec.is_own_part() {
            AHEAD_OF_ALL_POINTS
        } else {
            origin.points
        };
        let seniority = Seniority::new(stamp.uptime, points);
        let seniority = self
            .head_start(&spec)
            .map_or(seniority, |it| it.min(seniority));
        let (base, used) = match kind == JobKind::Exec || spec.is_own_part() {
            true => (FIRST_EXEC.0, &mut self.execs),
            false => (0, &mut self.last_id),
        };
        let id = JobId(base + *used + 1);
        let first = id.0 + u64::from(array.is_some());
        let members = first..first + size;
        *used = members.end - 1 - base;

        let has_client = !matches!(kind, JobKind::Background { .. });
        let job = Job {
            batch: id,
            index: None,
            amendment: 0,
            seniority,
            deferred: None,
            grant: None,
            launches: 0,
            setbacks: None,
            attempts: 0,
            lost_in_queue: 0,
            returns: 0,
            phase: Phase::Pending,
            client: has_client.then_some(Client {
                node: origin.node,
                serial: 0,
            }),
            events: vec![(stamp.wall, Event::Submit)],
        };
        let mut indices = array.iter().flat_map(|it| it.indices());
        for member in members.clone().map(JobId) {
            let index = indices.next();
            self.jobs.insert(
                member,
                Arc::new(Job {
                    index,
                    ..job.clone()
                }),
            );
        }
        drop(indices);
        self.guests
            .extend((spec.guest.as_ref()).map(|it| ((it.link, it.loan), members.clone())));
        (self.charges).add_submission(origin.user.uid, origin.environment, charge);
        let batch = Batch::new(stamp, spec, members.clone(), array, origin, charge);
        self.batches.insert(id, Arc::new(batch));
        let members = Vec::from_iter(members.map(JobId));
        for &member in &members {
            self.load(member, |loads, _, of| loads.user(of).jobs += 1);
            self.index_name(member);
            self.enter_pending(member);
            if deferral.is_held || deferral.begin.is_some() {
                let begin = deferral.begin.filter(|&begin| begin > stamp.wall);
                self.defer(member, |it| {
                    (it.is_held, it.begin) = (deferral.is_held, begin)
                });
            }
        }
        self.depend(stamp, past, &members, &dependency);
        Ok(id)
    }

    /// The version whose rules it follows.
    pub fn version(&self) -> ClusterVersion {
        self.version
    }

    /// Follows the rules of `version` from now on, unless it is at a later one.
    pub fn upgrade(&mut self, version: ClusterVersion) {
        self.version = self.version.max(version);
    }

    /// Leaves out `count` ids, which a lost part of the log may have given out.
    pub fn skip_ids(&mut self, count: u64) {
        self.last_id += count;
        self.execs += count;
    }

    pub(crate) fn last_id(&self) -> JobId {
        JobId(self.last_id)
    }

    /// The ids that `name` stands for, if any is remembered. Some of an array's may be forgotten.
    pub fn resolve(&self, past: &impl Past, name: JobName) -> Option<Range<u64>> {
        let id = match (self.batches.get(&name.id), name.index) {
            (Some(batch), None) => return Some(batch.members.clone()),
            (Some(batch), Some(index)) => {
                batch.members.start + batch.array.as_ref()?.position(index)?
            }
            (None, index) => match (past.array(name.id), index) {
                (Some(note), None) => return Some(note.members()),
                (Some(note), Some(index)) => note.members().start + note.array.position(index)?,
                (None, None) => name.id.0,
                (None, Some(_)) => return None,
            },
        };
        let is_known =
            self.jobs.contains_key(&JobId(id)) || past.has_completed(JobId(id)).is_some();
        is_known.then(|| id..id + 1)
    }

    /// A job and its submission.
    pub fn get(&self, id: JobId) -> Option<(&Job, Submitted<'_>)> {
        let job = self.jobs.get(&id)?;
        Some((job, self.submitted(job)?))
    }

    /// That of a job of this table.
    pub fn submitted(&self, job: &Job) -> Option<Submitted<'_>> {
        let amended = (job.amendment != 0).then(|| self.amendments.get(&job.amendment));
        let batch = self.batches.get(&job.batch)?;
        Some(batch.view(job.batch, amended.flatten().map(|(terms, _)| terms)))
    }

    /// The attempt, if it is still under way.
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        let attempt = self.jobs.get(&id.job)?.attempt();
        attempt.filter(|attempt| attempt.id == id)
    }

    /// The environments that jobs have which have not ended, some more than once.
    pub fn environments(&self) -> impl Iterator<Item = EnvironmentId> {
        let unended = self.batches.values().filter(|batch| batch.unended > 0);
        unended.map(|batch| batch.environment)
    }

    /// The table's jobs in a range of ids, execs included.
    pub fn range(&self, ids: Range<u64>) -> impl Iterator<Item = (JobId, &Job)> {
        self.jobs
            .range(JobId(ids.start.min(ids.end))..JobId(ids.end))
            .map(|(&id, job)| (id, &**job))
    }

    /// The table's jobs from the id `from` on, without execs.
    pub fn listed(&self, from: u64) -> impl Iterator<Item = (JobId, &Job)> {
        self.range(from..FIRST_EXEC.0)
    }

    /// The jobs that are pending, by id.
    pub fn pending(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.pending.iter().copied()
    }

    /// The jobs that are starting or running, execs included.
    pub fn active(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.active.iter().copied()
    }

    /// All attempts under way on the instance's own nodes, execs included.
    pub fn running(&self) -> impl Iterator<Item = &Attempt> {
        let attempts = self.active().filter_map(|id| self.jobs.get(&id)?.attempt());
        attempts.filter(|attempt| !attempt.is_lent())
    }

    /// Which faults the job outlives.
    pub fn tolerate(&self, id: JobId) -> Tolerate {
        let of_job = self.get(id).map(|(_, it)| it.spec.resilience.tolerate);
        of_job.unwrap_or_default()
    }

    /// Draws the consequences of a batch of changes, and says what they all mean.
    pub fn settle(
        &mut self,
        stamp: Stamp,
        catalog: &impl Catalog,
    ) -> (Vec<Effect>, Vec<Transition>) {
        self.announce_resizes(stamp, catalog);
        self.review_waits(stamp);
        let mut effects = std::mem::take(&mut self.effects);
        // Following one of these costs as much as the job is wide, and reads only its latest state.
        let (mut directed, mut preparing) = (BTreeSet::new(), BTreeSet::new());
        effects.retain(|effect| match effect {
            Effect::Directed(job) => directed.insert(*job),
            Effect::Preparing(launch) => preparing.insert(*launch),
            _ => true,
        });
        (effects, std::mem::take(&mut self.transitions))
    }

    fn set_phase(&mut self, id: JobId, phase: Phase) {
        if let Some(job) = self.job_mut(id) {
            // To its user, a job that goes to a child or comes back only stays pending.
            let is_news = job.lent().is_none() || !matches!(phase, Phase::Pending);
            job.phase = phase;
            let state = job.state();
            self.announce(id, state, is_news);
        }
    }

    fn announce(&mut self, id: JobId, state: JobState, is_news: bool) {
        let job = self.jobs.get(&id).filter(|_| is_news && id < FIRST_EXEC);
        self.transitions
            .extend(job.map(|job| (id, state, job.attempt_number())));
    }

    /// Whether [`Self::take_mail`] would give any.
    pub fn has_mail(&self) -> bool {
        !self.mail.is_empty()
    }

    /// The letters that the changes since the last call have made, in order.
    pub fn take_mail(&mut self) -> Vec<(LinkId, Letter)> {
        std::mem::take(&mut self.mail)
    }

    fn post(&mut self, link: LinkId, letter: Letter) {
        let last = self.mail.iter_mut().rev().find(|(to, _)| *to == link);
        let is_absorbed = match (last, &letter) {
            (Some((_, Letter::Down(last))), Letter::Down(next)) => last.absorb(next),
            (Some((_, Letter::Up(last))), Letter::Up(next)) => last.absorb(next),
            _ => false,
        };
        self.mail.extend((!is_absorbed).then_some((link, letter)));
    }

    /// Records a user's change of a job. Any number of those may come, so only the latest are kept.
    fn record_request(&mut self, stamp: Stamp, id: JobId, event: Event) -> Option<()> {
        const MAX_REQUESTS: usize = 8;
        let is_request = |(_, event): &(_, Event)| {
            matches!(event, Event::Hold | Event::Unhold | Event::Amend(_))
        };
        let is_bounded = self.version >= ClusterVersion::V2;
        let job = self.job_mut(id)?;
        if is_bounded && job.events.iter().filter(|event| is_request(event)).count() >= MAX_REQUESTS
        {
            job.events.remove(job.events.iter().position(is_request)?);
        }
        job.record(stamp, event);
        Some(())
    }

    fn job_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.jobs.get_mut(&id).map(Arc::make_mut)
    }

    fn batch_of(&mut self, id: JobId) -> Option<&mut Batch> {
        self.batches
            .get_mut(&self.jobs.get(&id)?.batch)
            .map(Arc::make_mut)
    }
}
