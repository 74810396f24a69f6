//! The job table, which has every job of the instance until a while after its end. Each replica makes the
//! same changes to it in the same order. Each submodule adds the methods for one aspect of a job's life.
//!
//! The ledger, the queue, the quotas, the dependencies and the delegations keep their own counters, in modules
//! that know nothing of the table.

mod accounting;
mod admitting;
mod adoption;
mod attempts;
mod burst_buffers;
mod charging;
mod deferral;
mod dependencies;
mod federation;
mod groups;
mod invariants;
mod launches;
mod lifecycle;
mod overdue;
mod placing;
mod preempting;
mod prefill;
mod priorities;
mod queueing;
mod requeueing;
mod reservations;
mod reserved;
mod resources;
mod retiring;
mod shrinking;
mod singleton;
mod steps;
mod submitting;
mod suspending;
mod time_limits;
mod updates;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use banyan_base::NodeId;
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::accounting::CountedLoads;
pub(crate) use self::placing::Claim;
pub(crate) use self::preempting::{Eviction, VictimFacts};
pub use self::requeueing::RequeueRefusal;
pub(crate) use self::reserved::ReservedView;
pub use self::suspending::SuspendRefusal;
use crate::buffer_space::Buffers;
use crate::definition::{ClassifiedSpec, SubmissionRecord};
use crate::dependency_index::DependencyIndex;
use crate::federation::delegations::Delegations;
use crate::federation::probes::{HeldProbes, SentProbes};
use crate::handovers::Handovers;
use crate::ledger::Ledger;
use crate::queue::Queue;
use crate::quota::QuotaUsage;
use crate::{
    Accounts, Allocation, Attempt, AttemptId, Charge, ClusterVersion, DelegationId, EnvironmentId,
    EpilogAllocation, Event, Job, JobDefinition, JobFact, JobHistory, JobId, JobMessage, JobReason,
    JobSelector, JobSpec, JobState, LaunchId, Layout, LinkId, NodeCatalog, Phase, PriorityRules,
    Reservation, Stamp, Timestamp, Tolerate,
};

/// A consequence of a change to the table, which the caller must pass on to nodes or to waiting clients.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// A launch has begun, has different candidates, or is over.
    LaunchChanged(LaunchId),
    /// The node has left the launch, and must run its epilog.
    CandidateDropped(LaunchId, NodeId),
    /// An attempt of the job has begun, or has a new desired state.
    DesiredStateChanged(JobId),
    /// The attempt has ended, and the nodes of this layout may forget it.
    AttemptEnded(AttemptId, Layout),
    /// The job has reached its final state.
    JobEnded(JobId),
}

/// A change of a job's state: the job, its new state, and its attempt number. Execs and local parts have
/// none.
pub type Transition = (JobId, JobState, u32);

/// The replicated state of all jobs, and of the resources that they use.
///
/// Log entries are applied by calling methods such as [`Self::submit`], [`Self::begin_launch`] and
/// [`Self::end_share`]. These are deterministic, and check again that the step is valid. After a batch of
/// changes, call [`Self::flush_effects`], [`Self::take_charges`] and [`Self::take_messages`] to get what
/// must be passed on to nodes, clients and other instances. [`Self::retire`] removes ended jobs, which go into
/// the history.
///
/// A clone shares nearly all its memory with the original, and so is cheap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct JobTable {
    /// The cluster version, which decides some of the table's rules.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    version: ClusterVersion,
    last_id: u64,
    /// How many ids, counted from `JobId::FIRST_UNLISTED`, have been given to execs and local parts.
    execs: u64,
    #[serde(rename = "batches")]
    submissions: OrdMap<JobId, Arc<SubmissionRecord>>,
    /// The specs that updates have made, by update id. Each has the number of jobs that use it.
    #[serde(rename = "amendments")]
    updated_specs: OrdMap<u64, (ClassifiedSpec, u32)>,
    #[serde(rename = "last_amendment")]
    last_update_id: u64,
    jobs: OrdMap<JobId, Arc<Job>>,
    pending: OrdSet<JobId>,
    /// The jobs that are starting, running or delegated.
    active: OrdSet<JobId>,
    #[serde(rename = "holds")]
    epilog_allocations: OrdMap<(LaunchId, NodeId), EpilogAllocation>,
    /// The ended jobs in the order of their ends, each with the instance's uptime at its end.
    ended: Vector<(JobId, Duration)>,
    #[serde(rename = "loads")]
    ledger: Ledger,
    #[serde(rename = "charges", default, skip_serializing_if = "crate::is_default")]
    quota_usage: QuotaUsage,
    #[serde(rename = "waits")]
    dependencies: DependencyIndex,
    /// The pending jobs that wait for a begin time.
    #[serde(rename = "begins")]
    begin_times: OrdSet<(Timestamp, JobId)>,
    /// The times at which jobs end if they are pending then.
    #[serde(default, skip_serializing_if = "OrdSet::is_empty")]
    start_limits: OrdSet<(Timestamp, JobId)>,
    /// The jobs that this instance has sent to children.
    #[serde(rename = "loans", default)]
    delegations: Delegations,
    /// The job ids of each delegation that this instance has accepted, until all of its jobs have ended.
    #[serde(rename = "guests", default)]
    remote_jobs: OrdMap<(LinkId, DelegationId), Range<u64>>,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    sent_probes: SentProbes,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    held_probes: HeldProbes,
    #[serde(default, skip_serializing_if = "Accounts::is_untouched")]
    accounts: Accounts,
    /// The rules by which the queue is ranked. This repeats the settings, because the queue is rebuilt from a
    /// checkpoint without them.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    priority_rules: PriorityRules,
    /// The instance's uptime when fair share was last brought up to date.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    priorities_updated: Duration,
    /// The tier of each partition above tier 0. Like `priority_rules`, this repeats the settings.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    tiers: OrdMap<String, u16>,
    /// By name.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    reservations: OrdMap<String, Arc<Reservation>>,
    /// The starts and ends of reservations have been acted on up to this time.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    reservations_reviewed: Timestamp,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    handovers: Handovers,
    /// `(primary, secondary)` for each secondary in a [group](crate::GroupRole) that has not ended.
    #[serde(default, skip_serializing_if = "OrdSet::is_empty")]
    secondaries: OrdSet<(JobId, JobId)>,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    buffers: Buffers,
    /// Whether a job has begun to wait for a burst buffer, or space has come free, since space was last granted.
    #[serde(skip)]
    has_buffer_news: bool,
    /// The launches and suspended jobs that may be able to go on, until [`Self::flush_effects`] looks at them.
    #[serde(skip)]
    unblocked: BTreeSet<JobId>,
    /// For each job that wants lost nodes replaced: how many it has lost since [`Self::take_replacements`].
    #[serde(skip)]
    to_replace: BTreeMap<JobId, u32>,
    #[serde(skip)]
    loads: CountedLoads,
    #[serde(skip)]
    charges: Vec<Charge>,
    #[serde(skip)]
    outbox: Vec<(LinkId, JobMessage)>,
    /// The pending jobs that do not wait for a hold, a begin time or a dependency.
    #[serde(skip)]
    queue: Queue,
    /// The jobs that have not ended, by a hash of their user and name.
    #[serde(skip)]
    singleton_index: OrdSet<(u64, JobId)>,
    #[serde(skip)]
    effects: Vec<Effect>,
    #[serde(skip)]
    transitions: Vec<Transition>,
    /// The jobs and arrays that have started or ended since the last [`Self::flush_effects`]. The
    /// dependencies on them must be re-evaluated.
    #[serde(skip)]
    dirty: Vec<JobId>,
    /// The jobs that have had nodes removed since the last [`Self::flush_effects`].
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
        table.accounts.rank_members();
        table.rank_queue();
        table.queue = table.build_queue();
        table.loads = table.build_loads();
        table.singleton_index = table.build_singleton_index();
        Ok(table)
    }
}

impl JobTable {
    /// The cluster version whose rules the table follows.
    pub fn version(&self) -> ClusterVersion {
        self.version
    }

    /// The reason to store for `fact`, under the table's cluster version.
    pub fn reason(&self, fact: JobFact) -> JobReason {
        JobReason::new(fact, self.version)
    }

    /// Follows the rules of `version` from now on, unless the table is already at a later version.
    pub fn upgrade(&mut self, version: ClusterVersion) {
        self.version = self.version.max(version);
    }

    /// Skips `count` ids, which a lost part of the log may have given out.
    pub fn skip_ids(&mut self, count: u64) {
        self.last_id += count;
        self.execs += count;
    }

    pub(crate) fn last_id(&self) -> JobId {
        JobId(self.last_id)
    }

    /// The range of job ids that `selector` stands for, or `None` if it is unknown. Some members of an array
    /// may have been forgotten.
    pub fn resolve(&self, history: &impl JobHistory, selector: JobSelector) -> Option<Range<u64>> {
        let id = match (selector.index, self.submissions.get(&selector.id)) {
            (Some(index), _) => self.member_id(history, selector.id, index)?,
            (None, Some(record)) => return Some(record.members.clone()),
            (None, None) => match history.array(selector.id) {
                Some(summary) => return Some(summary.members()),
                None => selector.id.0,
            },
        };
        let is_known =
            self.jobs.contains_key(&JobId(id)) || history.has_completed(JobId(id)).is_some();
        is_known.then(|| id..id + 1)
    }

    /// The id of an array's member, even if that member has been forgotten.
    fn member_id(&self, history: &impl JobHistory, array: JobId, index: u32) -> Option<u64> {
        match self.submissions.get(&array) {
            Some(record) => Some(record.members.start + record.array.as_ref()?.position(index)?),
            None => {
                let summary = history.array(array)?;
                Some(summary.members().start + summary.array.position(index)?)
            }
        }
    }

    /// A job, and its definition.
    pub fn get(&self, id: JobId) -> Option<(&Job, JobDefinition<'_>)> {
        let job = self.job(id)?;
        Some((job, self.definition(job)?))
    }

    fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(Arc::as_ref)
    }

    pub(crate) fn spec(&self, id: JobId) -> Option<&JobSpec> {
        Some(self.get(id)?.1.spec)
    }

    pub(crate) fn allocation(&self, id: JobId) -> Option<&Allocation> {
        self.job(id)?.allocation.as_deref()
    }

    /// The definition of a job of this table: its owner, and its spec after any update.
    pub fn definition(&self, job: &Job) -> Option<JobDefinition<'_>> {
        let updated = (job.update_id != 0).then(|| self.updated_specs.get(&job.update_id));
        let record = self.submissions.get(&job.submission)?;
        Some(record.definition(job.submission, updated.flatten().map(|(spec, _)| spec)))
    }

    fn attempt_of(&self, id: JobId) -> Option<&Attempt> {
        self.job(id)?.attempt()
    }

    /// The attempt, if it is still under way.
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        let attempt = self.attempt_of(id.job);
        attempt.filter(|attempt| attempt.id == id)
    }

    /// The environments of the jobs that have not ended. An environment may appear more than once.
    pub fn environments(&self) -> impl Iterator<Item = EnvironmentId> {
        let records = self.submissions.values();
        records.filter_map(|record| (record.unended > 0).then_some(record.environment))
    }

    /// The table's jobs in a range of ids, execs included.
    pub fn range(&self, ids: Range<u64>) -> impl Iterator<Item = (JobId, &Job)> {
        self.jobs
            .range(JobId(ids.start.min(ids.end))..JobId(ids.end))
            .map(|(&id, job)| (id, &**job))
    }

    /// The table's jobs from the id `from` on, without execs and local parts.
    pub fn listed(&self, from: u64) -> impl Iterator<Item = (JobId, &Job)> {
        self.range(from..JobId::FIRST_UNLISTED.0)
    }

    /// The jobs that are pending, by id.
    pub fn pending(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.pending.iter().copied()
    }

    /// The jobs that are starting, running or delegated, execs included.
    pub fn active(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.active.iter().copied()
    }

    /// All attempts under way on the instance's own nodes, execs included.
    pub fn running(&self) -> impl Iterator<Item = &Attempt> {
        let attempts = self.active().filter_map(|id| self.attempt_of(id));
        attempts.filter(|attempt| !attempt.is_delegated())
    }

    /// Which node failures the job survives.
    pub fn tolerate(&self, id: JobId) -> Tolerate {
        self.spec(id)
            .map_or_else(Tolerate::default, |spec| spec.resilience.tolerate)
    }

    /// Finishes a batch of changes: announces resizes and re-evaluates dependencies. Returns all effects and
    /// state transitions since the last call.
    pub fn flush_effects(
        &mut self,
        stamp: Stamp,
        catalog: &impl NodeCatalog,
    ) -> (Vec<Effect>, Vec<Transition>) {
        // A job may lose thousands of nodes in one batch, so its resize is announced only now.
        for id in self.shrunk.clone() {
            self.announce_resize(stamp, id, catalog);
        }
        while let Some(id) = self.unblocked.pop_first() {
            self.review_launch(id);
            self.review_suspension(stamp, id);
        }
        self.reevaluate_dependencies(stamp);
        self.recount(stamp.uptime);
        let mut effects = std::mem::take(&mut self.effects);
        // Keep only one `DesiredStateChanged` per job, and one `LaunchChanged` per launch. Handling one takes
        // time in proportion to the job's node count, and reads only the latest state.
        let (mut seen_jobs, mut seen_launches) = (BTreeSet::new(), BTreeSet::new());
        effects.retain(|effect| match effect {
            Effect::DesiredStateChanged(job) => seen_jobs.insert(*job),
            Effect::LaunchChanged(launch) => seen_launches.insert(*launch),
            _ => true,
        });
        (effects, std::mem::take(&mut self.transitions))
    }

    fn set_phase(&mut self, id: JobId, phase: Phase) {
        if let Some(job) = self.job_mut(id) {
            // To its user, a job that comes back from a child has simply stayed pending.
            let is_visible = job.delegated().is_none() || !matches!(phase, Phase::Pending);
            job.phase = phase;
            let state = job.state();
            if is_visible {
                self.record_transition(id, state);
            }
        }
    }

    fn record_transition(&mut self, id: JobId, state: JobState) {
        if let Some(job) = self.job(id).filter(|_| id.is_listed()) {
            self.transitions.push((id, state, job.attempt_number()));
        }
    }

    /// Records that a user held the job, released its hold or updated it. A user can cause any number of
    /// these, so only the latest are kept.
    fn record_user_event(&mut self, stamp: Stamp, id: JobId, event: Event) {
        const MAX_USER_EVENTS: usize = 8;
        let is_bounded = self.version >= ClusterVersion::V2;
        let Some(job) = self.job_mut(id) else { return };
        let is_user_event = |&index: &usize| {
            let (_, event) = &job.events[index];
            matches!(event, Event::Hold | Event::Unhold | Event::Update(_))
        };
        let user_events = Vec::from_iter((0..job.events.len()).filter(is_user_event));
        if is_bounded && user_events.len() >= MAX_USER_EVENTS {
            job.events.remove(user_events[0]);
        }
        job.record_event(stamp, event);
    }

    /// Appends an event to a job in any phase. Unlike [`Self::record_event`], this does not tell the parent.
    fn push_event(&mut self, stamp: Stamp, id: JobId, event: Event) {
        if let Some(job) = self.job_mut(id) {
            job.record_event(stamp, event);
        }
    }

    fn job_mut(&mut self, id: JobId) -> Option<&mut Job> {
        if !self.accounts.is_untouched() && self.loads.stale.last() != Some(&id) {
            self.loads.stale.push(id);
        }
        self.jobs.get_mut(&id).map(Arc::make_mut)
    }

    fn allocation_mut(&mut self, id: JobId) -> Option<&mut Allocation> {
        self.job_mut(id)?.allocation.as_deref_mut()
    }

    fn submission_mut(&mut self, id: JobId) -> Option<&mut SubmissionRecord> {
        let submission = self.job(id)?.submission;
        self.submissions.get_mut(&submission).map(Arc::make_mut)
    }
}
