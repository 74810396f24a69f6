//! What a user asks for: submissions, job specs, and updates to queued jobs.

use std::sync::Arc;
use std::time::Duration;

use banyan_base::NodeId;
use serde::{Deserialize, Serialize};

use crate::{
    Array, BurstBuffer, ClusterVersion, Dependency, EnvironmentId, Group, Inherited, JobId,
    JobMembership, JobSize, Labels, LinkId, MailRequest, MailTypes, Mpi, Per, Process,
    RemoteOrigin, Resilience, ResourceRequest, Role, Sparse, StartLimits, Timestamp, Tolerate,
    pattern, units,
};

/// The longest job name, and the longest [`Submission::key`].
pub const MAX_JOB_NAME_BYTES: usize = 256;
/// The most components of a heterogeneous job.
pub const MAX_COMPONENTS: usize = 16;

/// A job or an array, as a client submits it. A request with several submissions carries one [`Inherited`]
/// for all of them, and each submission is then a `Submission<()>`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submission<I = Inherited> {
    /// What to run.
    pub spec: JobSpec,
    /// What the tasks inherit from the submitter.
    pub inherited: I,
    /// The members' indices, if this is an array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Array>,
    /// What the job waits for before it competes for resources.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub deferral: Deferral,
    /// For a heterogeneous job: its components after the first, which is `spec`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<JobSpec>,
    /// An idempotency key. If the same user has recently submitted something under this key, the answer is
    /// that earlier submission, and nothing new is queued.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The reason, if the site's submit hook has refused the job. The agent sets this and still sends the job
    /// to the leader. The hook may run again if the client repeats the call, and only the leader can make
    /// sure that the call has just one outcome.
    #[serde(rename = "veto", default, skip_serializing_if = "Option::is_none")]
    pub hook_refusal: Option<String>,
}

impl<I> Submission<I> {
    /// Puts `inherited` in the submission, and returns the submission and the value that it had before.
    pub fn replace_inherited<J>(self, inherited: J) -> (Submission<J>, I) {
        let submission = Submission {
            spec: self.spec,
            inherited,
            array: self.array,
            deferral: self.deferral,
            components: self.components,
            key: self.key,
            hook_refusal: self.hook_refusal,
        };
        (submission, self.inherited)
    }

    /// Refuses a submission that no instance could run. The error is a message for the user.
    pub fn check(&self) -> Result<(), String> {
        if let Some(refusal) = &self.hook_refusal {
            return Err(refusal.clone());
        }
        if self.specs().any(|spec| spec.remote_origin.is_some()) {
            return Err("only a parent instance can submit a remote job".into());
        }
        let is_group = self.spec.group.is_some() || !self.components.is_empty();
        if self
            .specs()
            .any(|spec| matches!(spec.group, Some(GroupRole::Component { .. })))
        {
            return Err("the components of a heterogeneous job are submitted together".into());
        } else if self.components.len() >= MAX_COMPONENTS {
            return Err(format!(
                "a heterogeneous job has at most {MAX_COMPONENTS} components"
            ));
        } else if is_group && (self.array.is_some() || self.spec.kind == JobKind::Exec) {
            return Err("a heterogeneous job or an extension cannot be an array".into());
        } else if self.spec.group.is_some() && !self.components.is_empty() {
            return Err("an extension has no components".into());
        }
        if (self.key.as_ref()).is_some_and(|key| key.len() > MAX_JOB_NAME_BYTES) {
            return Err(format!("a key has at most {MAX_JOB_NAME_BYTES} bytes"));
        }
        if self.array.is_some() && !matches!(self.spec.kind, JobKind::Background { .. }) {
            return Err("an array cannot run in the foreground".into());
        }
        self.array.iter().try_for_each(Array::check)?;
        (self.deferral.dependency.iter()).try_for_each(Dependency::check)?;
        self.specs().try_for_each(JobSpec::check)
    }

    /// The job's spec, and those of its further components.
    pub fn specs(&self) -> impl Iterator<Item = &JobSpec> + Clone {
        std::iter::once(&self.spec).chain(&self.components)
    }

    /// The lowest cluster version that can run the job as it asks.
    pub fn version(&self) -> ClusterVersion {
        match self.components.is_empty() {
            true => self.spec.version(),
            false => ClusterVersion::V2,
        }
    }
}

/// What a newly submitted job waits for before it competes for resources.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deferral {
    /// Whether the job is held until someone releases it.
    pub is_held: bool,
    /// The earliest start, on the leader's clock.
    pub begin: Option<Timestamp>,
    /// The conditions on other jobs that must be met first.
    pub dependency: Option<Dependency>,
}

/// What a job runs and what it asks for. The members of an array share one spec.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    /// The name that listings show.
    pub name: String,
    /// Other text that listings show.
    pub labels: Labels,
    /// Whether this is a background job, a foreground job or an exec.
    pub kind: JobKind,
    /// The resources that the job needs.
    #[serde(rename = "shape")]
    pub request: ResourceRequest,
    /// The job runs in whichever of these partitions can start it first. Empty means the default partition.
    pub partitions: Vec<String>,
    /// How long an attempt may run.
    pub time_limit: TimeLimit,
    /// What ends the job if it stays pending for too long.
    pub start_limits: Sparse<StartLimits>,
    /// Subtracted from the job's priority.
    pub nice: i32,
    /// How the job deals with failures of its nodes.
    pub resilience: Resilience,
    /// How each task is started.
    pub process: Process,
    /// Set if a parent has delegated the job to this instance. No client may set this.
    #[serde(rename = "guest")]
    pub remote_origin: Option<Box<RemoteOrigin>>,
    /// Set by admission if the instance has accounts. Whatever a client sets here is dropped.
    pub accounting: Option<Box<JobAccounting>>,
    /// The job's place in a group, if it is in one.
    pub group: Option<GroupRole>,
    /// The scratch space that the job needs.
    pub burst_buffer: Option<Box<BurstBuffer>>,
    /// The mail that the job sends.
    pub mail: Option<Box<MailRequest>>,
}

/// A job's place in a **group**: jobs on distinct nodes that form one subinstance, and end together. The
/// command runs in the group's **primary**.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GroupRole {
    /// One of the `count` components of a heterogeneous job, which have consecutive ids and start together.
    /// The one at `offset` 0 is the primary. Only the job table sets this.
    #[allow(missing_docs, reason = "the variant describes its fields")]
    Component { offset: u16, count: u16 },
    /// Adds nodes to this running job.
    Extension(JobId),
}

impl GroupRole {
    /// The primary of the group in which the job `id` has this role.
    pub fn primary(self, id: JobId) -> JobId {
        match self {
            Self::Component { offset, .. } => JobId(id.0.saturating_sub(offset.into())),
            Self::Extension(primary) => primary,
        }
    }
}

/// What admission has worked out for a job in an instance with accounts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobAccounting {
    /// The job's member and QOS, whose names are in its labels.
    pub membership: JobMembership,
    /// The least that the job will hold, without billing.
    pub min_size: JobSize,
}

impl JobSpec {
    /// The job's member and QOS, if it has them.
    pub fn membership(&self) -> Option<JobMembership> {
        self.accounting
            .as_ref()
            .map(|accounting| accounting.membership)
    }

    /// The lowest cluster version that can run the job as it asks. Labels do not count, because the job runs
    /// correctly without them.
    pub fn version(&self) -> ClusterVersion {
        match self.request.refinements.is_set()
            || self.start_limits.is_set()
            || self.needs_details()
            || self.burst_buffer.is_some()
            || self.mail.is_some()
        {
            true => ClusterVersion::V2,
            false => ClusterVersion::V1,
        }
    }

    /// Whether a keeper or a child instance of version 1 would get the job wrong, even without refinements.
    /// The other start limits do not count, as only the job's origin watches them.
    pub(crate) fn needs_details(&self) -> bool {
        self.start_limits.deadline.is_some()
            || self.group.is_some()
            || self.resilience.replaces_nodes
            || self.request.counts_features()
            || self.process.separates_error
            || self.process.world.is_set()
            || self.process.is_launcher
            || self.process.mpi == Mpi::Torch
            || (self.process.file_patterns()).any(|name| pattern::has_symbol(name.as_ref(), "r"))
    }

    /// Drops what the replicas of an older cluster version would not store.
    pub fn fit_to(&mut self, version: ClusterVersion) {
        if version < ClusterVersion::V2 {
            (self.labels, self.accounting) = (Labels::default(), None);
            self.process.is_unbuffered = false;
            self.request.refinements = Sparse::default();
            self.start_limits = Sparse::default();
            self.process.separates_error = false;
            (self.process.world, self.process.is_launcher) = (Sparse::default(), false);
            (self.group, self.burst_buffer, self.mail) = (None, None, None);
            self.resilience.replaces_nodes = false;
            if let Some(origin) = &mut self.remote_origin {
                (origin.submitted, origin.first_step, origin.takes_requeue) = (None, 0, false);
            }
        }
    }

    /// Whether the job is in a group, and is not its primary. It then runs no command, and has no time limit of
    /// its own.
    pub fn is_secondary(&self) -> bool {
        !matches!(
            self.group,
            None | Some(GroupRole::Component { offset: 0, .. })
        )
    }

    /// Whether the job needs something that only this instance has, and so is never delegated.
    pub fn is_local(&self) -> bool {
        self.group.is_some()
            || self.burst_buffer.is_some()
            || self.resilience.replaces_nodes
            || self.request.refinements.reservation.is_some()
    }

    /// The shortest time limit with which the job may start, if it accepts less than it asks for. A secondary takes
    /// whatever time its primary has left.
    pub(crate) fn min_time(&self) -> Option<Duration> {
        self.is_secondary()
            .then_some(Duration::ZERO)
            .or(self.start_limits.min_time)
    }

    /// A job that follows this one in a group, with the resources that `self` asks for.
    pub fn as_secondary(&self, role: GroupRole) -> Self {
        Self {
            kind: JobKind::Background { requeue: false },
            start_limits: Sparse::default(),
            process: self.process.for_secondary(),
            group: Some(role),
            burst_buffer: None,
            mail: None,
            accounting: None,
            ..self.clone()
        }
    }

    /// A job that adds `nodes` nodes to the running job `primary`, whose spec this is. Each gets `tasks_per_node`
    /// tasks, and as many GPUs as `gpus_per_node` if the job asks for a total number.
    pub fn extension(
        &self,
        primary: JobId,
        nodes: u32,
        [tasks_per_node, gpus_per_node]: [u32; 2],
    ) -> Self {
        let mut spec = self.as_secondary(GroupRole::Extension(primary));
        let request = &mut spec.request;
        (request.nodes, request.max_nodes) = (Some(nodes), None);
        (request.tasks, request.tasks_per_node) = (None, Some(tasks_per_node));
        (request.hosts, request.host_tasks) = (None, Vec::new());
        request.licenses.clear();
        if let Some(gpus) = request.gpus.as_mut().filter(|gpus| gpus.per == Per::Job) {
            (gpus.per, gpus.count) = (Per::Node, gpus_per_node.max(1));
        }
        request.constraint.take_if(|text| text.contains('*'));
        let refinements = &mut *request.refinements;
        (refinements.node_counts, refinements.is_contiguous) = (Vec::new(), false);
        refinements.preferred.take_if(|text| text.contains('*'));
        spec
    }

    /// Whether a client that waits for all of a user's jobs to end also waits for this job.
    pub fn counts_in_wait_all(&self) -> bool {
        self.kind != JobKind::Foreground && self.remote_origin.is_none()
    }

    /// Whether this is a **local part**: the part of a delegated job that runs on the delegating instance's
    /// own nodes. A local part is not listed and counts toward no limit, because the whole job is already
    /// listed and counted.
    pub fn is_local_part(&self) -> bool {
        (self.remote_origin.as_ref()).is_some_and(|origin| origin.link == LinkId::LOCAL)
    }

    /// Refuses a spec that no instance could run. The error is a message for the user.
    pub fn check(&self) -> Result<(), String> {
        if self.name.len() > MAX_JOB_NAME_BYTES {
            return Err(format!(
                "a job's name has at most {MAX_JOB_NAME_BYTES} bytes"
            ));
        }
        if self.time_limit.or(None) > Some(units::MAX_DURATION) {
            let longest = units::format_duration(units::MAX_DURATION);
            return Err(format!("a time limit is at most {longest}"));
        }
        let is_subinstance = self.process.role == Role::Subinstance;
        if self.resilience.replaces_nodes
            && !(is_subinstance && self.resilience.tolerate == Tolerate::All)
        {
            return Err(
                "--replace-nodes is for `batch` and `alloc`, and needs --tolerate all".into(),
            );
        } else if self.group.is_some() && !is_subinstance {
            return Err(
                "only a job of `batch` or `alloc` can have components or be extended".into(),
            );
        }
        self.mail.iter().try_for_each(|mail| mail.check())?;
        self.labels.check()?;
        self.request.check()?;
        self.process.check()
    }
}

/// The time limit that a job asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TimeLimit {
    /// The default of the job's partition.
    #[default]
    Default,
    /// No limit.
    Unlimited,
    /// This long.
    Of(Duration),
}

impl TimeLimit {
    /// The effective limit, given the partition's `default`. `None` is unlimited.
    pub fn or(self, default: Option<Duration>) -> Option<Duration> {
        match self {
            Self::Default => default,
            Self::Unlimited => None,
            Self::Of(limit) => Some(limit),
        }
    }
}

impl From<Option<Duration>> for TimeLimit {
    fn from(limit: Option<Duration>) -> Self {
        limit.map_or(Self::Unlimited, Self::Of)
    }
}

/// How a job is run, and where its output goes if not to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobKind {
    /// The job runs without a client, and its output is stored.
    Background {
        /// Whether the job gets a new attempt after losing a node.
        requeue: bool,
    },
    /// A client receives the job's output. The job runs at most once, and ends if the client goes away.
    Foreground,
    /// Like `Foreground`, but it starts at once with one task on each node, takes no resources, and is not
    /// listed. It runs on [`ResourceRequest::hosts`], or else on every node that is up.
    Exec,
}

impl Default for JobKind {
    fn default() -> Self {
        Self::Background { requeue: true }
    }
}

/// Changes to jobs that were submitted earlier. A field that is `None` changes nothing. Once a job has left
/// the queue, only `name`, `labels`, `time_limit`, `throttle` and its mail can change.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(
    missing_docs,
    reason = "each replaces its namesake in `JobSpec`, `ResourceRequest` or `Deferral`"
)]
pub struct JobUpdate {
    pub name: Option<String>,
    /// An empty text removes a label.
    pub labels: Labels,
    pub time_limit: Option<TimeLimit>,
    pub nice: Option<i32>,
    pub partitions: Option<Vec<String>>,
    /// Replaces [`ResourceRequest::nodes`] and [`ResourceRequest::max_nodes`].
    pub nodes: Option<(u32, Option<u32>)>,
    pub tasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub memory: Option<crate::Memory>,
    /// An empty string removes the setting. The same goes for `excluded`, `constraint` and `reservation`.
    pub hosts: Option<String>,
    pub excluded: Option<String>,
    pub constraint: Option<String>,
    pub reservation: Option<String>,
    pub mail_types: Option<MailTypes>,
    pub mail_recipients: Option<String>,
    pub begin: Option<Timestamp>,
    /// A dependency without conditions removes the job's dependency.
    pub dependency: Option<Dependency>,
    /// Replaces [`Array::throttle`]. 0 removes the throttle.
    pub throttle: Option<u32>,
}

impl JobUpdate {
    /// The lowest cluster version that can make the update.
    pub fn version(&self) -> ClusterVersion {
        let is_new = self.labels != Labels::default()
            || self.reservation.is_some()
            || self.mail_types.is_some()
            || self.mail_recipients.is_some()
            || self
                .constraint
                .as_ref()
                .is_some_and(|text| text.contains('*'));
        if is_new {
            ClusterVersion::V2
        } else {
            ClusterVersion::V1
        }
    }
}

/// Who submitted a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The numeric id.
    pub uid: u32,
    /// The login name, or the id in decimal if there is none.
    pub name: String,
    /// The client's primary group.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub gid: u32,
    /// The client's supplementary groups.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub groups: Arc<[u32]>,
}

impl User {
    /// Whether `text` is the user's name or uid.
    pub fn matches_name_or_uid(&self, text: &str) -> bool {
        text == self.name || text.parse() == Ok(self.uid)
    }

    /// Whether the user was in the group when the user's client connected.
    pub fn is_in(&self, group: &Group) -> bool {
        group
            .gid
            .is_some_and(|gid| gid == self.gid || self.groups.contains(&gid))
    }

    /// Whether the user has uid 0, or is in group 0.
    pub fn has_root(&self) -> bool {
        self.uid == 0 || self.gid == 0 || self.groups.contains(&0)
    }
}

/// What the job table needs to know, besides the [`Submission`] itself, to queue a job.
#[derive(Clone)]
pub struct SubmitterInfo {
    /// The user.
    pub user: User,
    /// The node of the client.
    pub node: NodeId,
    /// The id under which the job's environment is stored.
    pub environment: EnvironmentId,
    /// The environment's size, which counts toward the storage quota. It is 0 if the environment would be
    /// stored even without this job.
    pub environment_bytes: u64,
    /// The size of the smallest disk among the voters, which store the environment. The storage quota is
    /// scaled down to fit that disk. `None` if the size is unknown, or too large to lower any quota.
    pub disk_bytes: Option<u64>,
    /// The initial priority, from [`Admission::admit`](crate::Admission::admit).
    pub priority: i64,
}
