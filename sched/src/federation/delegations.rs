//! The parent's records of the jobs that it has sent to child instances, and the proposals that change them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::consistency::check_same;
use crate::{DelegationId, Job, JobId, JobSize, LinkId, NamedLayout, ResourceRequest};

/// The delegations that this instance has made, and that still have jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Delegations {
    /// The last id that was given out.
    last: u64,
    by_id: OrdMap<DelegationId, Arc<Delegation>>,
    /// The delegations that have jobs which have not started.
    waiting: OrdSet<DelegationId>,
}

impl Delegations {
    pub fn get(&self, id: DelegationId) -> Option<&Delegation> {
        self.by_id.get(&id).map(|delegation| &**delegation)
    }

    pub fn iter(&self) -> impl Iterator<Item = (DelegationId, &Delegation)> {
        (self.by_id.iter()).map(|(&id, delegation)| (id, &**delegation))
    }

    pub fn waiting(&self) -> impl DoubleEndedIterator<Item = (DelegationId, &Delegation)> {
        (self.waiting.iter()).filter_map(|&id| Some((id, self.get(id)?)))
    }

    /// The id that [`Self::add`] will give the next delegation.
    pub fn next_id(&self) -> DelegationId {
        DelegationId(self.last + 1)
    }

    pub fn add(&mut self, delegation: Delegation) {
        let id = self.next_id();
        self.last = id.0;
        self.by_id.insert(id, Arc::new(delegation));
        self.waiting.insert(id);
    }

    /// Records that the part at `link` is ready. Returns the layout of the whole job once all parts are.
    pub fn mark_ready(&mut self, id: DelegationId, link: LinkId) -> Option<NamedLayout> {
        let delegation = Arc::make_mut(self.by_id.get_mut(&id)?);
        for part in &mut delegation.parts {
            part.is_ready |= part.link == link;
        }
        let is_ready = delegation.parts.iter().all(|part| part.is_ready);
        delegation.layout.clone().filter(|_| is_ready)
    }

    /// Records that one of the delegation's jobs no longer waits in a child.
    pub fn stop_waiting(&mut self, id: DelegationId) {
        if let Some(delegation) = self.by_id.get_mut(&id).map(Arc::make_mut) {
            delegation.unstarted -= 1;
            if delegation.unstarted == 0 {
                self.waiting.remove(&id);
            }
        }
    }

    /// Records that one job has ended or come back to the parent. The delegation is dropped with its last
    /// job.
    pub fn remove_job(&mut self, id: DelegationId) {
        if let Some(delegation) = self.by_id.get_mut(&id).map(Arc::make_mut) {
            delegation.remaining -= 1;
            if delegation.remaining == 0 {
                self.by_id.remove(&id);
            }
        }
    }

    /// Checks the counts and the index against the table's jobs.
    pub fn check<'a>(&self, jobs: impl Iterator<Item = &'a Job>) -> Result<(), String> {
        let mut expected = BTreeMap::<_, (u32, u32)>::new();
        for (id, job) in jobs.filter_map(|job| Some((job.delegation()?, job))) {
            let (unstarted, remaining) = expected.entry(id).or_default();
            *unstarted += u32::from(job.delegated().is_some());
            *remaining += 1;
        }
        let waiting = expected.iter().filter(|(_, (unstarted, _))| *unstarted > 0);
        let waiting = waiting.map(|(id, _)| id);
        check_same("the waiting delegations", &self.waiting, waiting)?;
        let counts = (self.iter())
            .map(|(id, delegation)| (id, (delegation.unstarted, delegation.remaining)));
        check_same("the jobs of each delegation", counts, expected)
    }
}

/// The parent's record of jobs that it has sent to children. It lasts until all of them have ended or come
/// back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delegation {
    /// The jobs' ids. [`Job::delegation`](crate::Job::delegation) says whether a job is still in the
    /// delegation.
    pub jobs: Range<u64>,
    /// One part for each target that has the jobs. A target is a child, or the parent's own nodes. A
    /// delegation with several parts has exactly one job.
    pub parts: Vec<Part>,
    /// For a job that spans several instances: the nodes of all its parts.
    #[serde(rename = "placed")]
    pub layout: Option<NamedLayout>,
    /// Whether the children wait for a start approval, as in
    /// [`RemoteOrigin::needs_approval`](crate::RemoteOrigin::needs_approval).
    #[serde(rename = "needs_go")]
    pub needs_approval: bool,
    /// Whether the remote jobs have a [`JobSpan`](crate::JobSpan). They do if this instance has split the
    /// job, or if the job is already a part of a parent's job.
    pub has_span: bool,
    /// The instance's uptime when the delegation was made.
    #[serde(rename = "made")]
    pub created_at: Duration,
    /// How many of the jobs have not started.
    pub unstarted: u32,
    /// How many of the jobs have neither ended nor come back.
    #[serde(rename = "open")]
    pub(crate) remaining: u32,
}

impl Delegation {
    /// How many jobs were delegated.
    pub(crate) fn size(&self) -> u64 {
        self.jobs.end - self.jobs.start
    }

    /// The part that the child at `link` has.
    pub(crate) fn part(&self, link: LinkId) -> Option<&Part> {
        self.parts.iter().find(|part| part.link == link)
    }
}

/// One child's part of a [`Delegation`]. For jobs that go to a single child, this is the only part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// The link to the child.
    pub link: LinkId,
    /// The prefix of the child's node names in this instance, such as `east/`.
    pub prefix: String,
    /// How many of the child's cores each job makes unavailable to others.
    pub weight: u64,
    /// For a split job: the positions of this part's nodes in [`Delegation::layout`], ascending. Otherwise
    /// empty.
    #[serde(rename = "places")]
    pub positions: Vec<u32>,
    /// For a split job: whether this part's nodes are ready, so that the part waits only for the start
    /// approval.
    pub is_ready: bool,
}

impl Part {
    /// The child's name.
    pub fn child_name(&self) -> &str {
        self.prefix.strip_suffix('/').unwrap_or("this instance")
    }
}

/// A decision of [`plan_delegations`](crate::plan_delegations). The table checks it again when applying it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DelegationAction {
    /// Makes a delegation.
    #[serde(rename = "Lend")]
    Delegate(DelegationPlan),
    /// Recalls the jobs with these ids.
    Recall(Range<u64>),
    /// Fails a job that could run only with the nodes of children that have refused it.
    Fail(JobId),
    /// Fails a job whose delegation is too large for a log entry.
    #[serde(rename = "Overflow")]
    FailTooLarge(JobId),
}

/// A proposal to delegate jobs, as carried by [`DelegationAction::Delegate`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DelegationPlan {
    /// The ids of consecutive jobs of one submission.
    pub jobs: Range<u64>,
    /// The jobs' [`update_id`](crate::Job::update_id) when the plan was made. A job that has been updated
    /// since is not delegated.
    #[serde(rename = "amendment")]
    pub update_id: u64,
    /// The index of the jobs' partition in the parent.
    pub partition: usize,
    /// What each job is expected to hold, without billing.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub size: JobSize,
    /// What each target gets. A target is a child, or the parent's own nodes.
    pub parts: Vec<PartPlan>,
    /// For a job that spans several instances: the nodes of all its parts.
    #[serde(rename = "placed")]
    pub layout: Option<NamedLayout>,
}

/// What one target gets in a [`DelegationPlan`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartPlan {
    /// The part.
    pub part: Part,
    /// The request to send to the child, if it differs from the job's own.
    #[serde(rename = "shape")]
    pub request: Option<Box<ResourceRequest>>,
    /// The [version of the child's node list](crate::Target::inventory_version) that the plan was made with.
    #[serde(rename = "census", default, skip_serializing_if = "Option::is_none")]
    pub inventory_version: Option<u64>,
}
