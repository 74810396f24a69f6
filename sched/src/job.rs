//! The record of one job in the table: its phase, its current attempt, its outcome and its events.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use banyan_base::NodeId;
use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, AttemptRecord, ClusterVersion, DelegationId, EndCause, Exit, FailureCause, Holding,
    JobId, JobReason, JobState, Launch, Layout, LinkId, NamedLayout, Preemption, PriorityKey,
    Process, Resources, Rules, Runner, Stamp, StepLog, Suspension, TimeLimit, Timestamp, Usage,
};

/// The most attempts that a job gets, apart from those that a user requeues. If the last one loses a node,
/// the job fails.
pub const MAX_ATTEMPTS: u32 = 5;
/// A job keeps the records and events of only its latest attempts, as a user may requeue it without end.
pub const MAX_RECORDED_ATTEMPTS: usize = 8;
/// How many of a job's events are kept, in addition to its first.
const MAX_EVENTS: usize = 256;
/// How many signals an attempt's desired state keeps. Beyond that, the oldest is dropped.
const MAX_SIGNALS: usize = 16;

/// The replicated state of a job, or of one member of an array.
///
/// The spec and the owner are shared with the other jobs of the submission, and are in the
/// [`JobDefinition`](crate::JobDefinition). [`JobTable::get`](crate::JobTable::get) returns both.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    /// The id of the job's submission: the job's own id, or its array's.
    #[serde(rename = "batch")]
    pub submission: JobId,
    /// The job's index in its array.
    pub index: Option<u32>,
    /// The id of the update whose spec has replaced the submitted one, or 0 if the job was never updated.
    #[serde(rename = "amendment")]
    pub update_id: u64,
    /// The parts of the job's priority that do not change while it waits.
    #[serde(rename = "seniority")]
    pub priority_key: PriorityKey,
    /// What keeps the job out of the queue while it is pending, if anything. A job that is being requeued may
    /// have its hold already.
    pub deferred: Option<Box<Deferred>>,
    /// What the job was given when it last left the queue. `None` in [`Phase::Pending`].
    #[serde(rename = "grant")]
    pub allocation: Option<Box<Allocation>>,
    /// How many launches have begun.
    pub launches: u32,
    /// The failures that the job's launches have had since its last attempt began, if any.
    #[serde(rename = "setbacks")]
    pub launch_failures: Option<Box<LaunchFailures>>,
    /// How many attempts have begun.
    pub attempts: u32,
    /// How many of the `attempts` were prefilled, and were lost or requeued while still
    /// [queued](DesiredState::is_queued) on their node. They may have started, so each counts as an attempt.
    /// But none counts as a start for another job's `after` dependency.
    pub lost_in_queue: u32,
    /// Set once a user has requeued the job.
    pub user_requeues: Option<Box<UserRequeues>>,
    /// How many of the `attempts` were preempted. They do not count toward [`MAX_ATTEMPTS`].
    pub preemptions: u32,
    /// How many [prefilled](Attempt::is_prefilled) attempts were retracted. Each used up an attempt number,
    /// but is not counted in `attempts`.
    #[serde(rename = "returns")]
    pub retractions: u32,
    /// The records of the job's attempts, oldest first. There are at most [`MAX_RECORDED_ATTEMPTS`]. A
    /// prefilled attempt that is known never to have started leaves no record.
    pub records: Vec<AttemptRecord>,
    /// The steps of a `batch` or `alloc` job, if it has started any.
    pub steps: Option<Arc<StepLog>>,
    /// The job's current phase.
    #[serde_with(skip_apply)]
    pub phase: Phase,
    /// The client that receives a foreground job's output, while there is one.
    pub client: Option<Client>,
    /// The job's events, oldest first.
    #[serde_with(skip_apply)]
    pub events: Vec<(Timestamp, Event)>,
}

/// What a job remembers of the times that a user has requeued it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UserRequeues {
    /// How many attempts were ended in this way. They do not count toward [`MAX_ATTEMPTS`].
    pub attempts: u32,
    /// The time from the submission to the latest requeue. The job is queued as if it had been submitted this
    /// much later, or a job that keeps requeueing itself would never let another one have its nodes.
    pub delay: Duration,
}

/// The reasons that keep a pending job out of the queue. The job enters the queue once none is left.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deferred {
    /// Whether the job is held, and waits to be released.
    pub is_held: bool,
    /// Whether someone other than the job's owner placed the hold.
    #[serde(rename = "is_imposed")]
    pub is_admin_hold: bool,
    /// The earliest time at which the job may start.
    pub begin: Option<Timestamp>,
    /// The key of the job's unmet dependency in the table's `DependencyIndex`.
    #[serde(rename = "wait")]
    pub(crate) dependency_id: Option<u64>,
    /// Whether the job's burst buffer has yet to be staged in.
    pub needs_buffer: bool,
}

/// The job-wide part of what a job was given when it left the queue. The resources on each node are in its
/// [`Launch`] or [`Attempt`].
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// The name of the partition.
    pub partition: String,
    /// The effective time limit in that partition. `None` is unlimited.
    pub time_limit: Option<Duration>,
    /// The licences that the job uses while it starts or runs.
    pub licenses: Resources,
    /// The job's delegation, if a child instance runs the job.
    #[serde(rename = "loan")]
    pub delegation: Option<DelegationId>,
    /// What limits count and what is charged, from cluster version 2 on, while the job is active. An exec has
    /// none.
    pub holding: Option<Box<Holding>>,
    /// The reservation in which the job runs.
    pub reservation: Option<String>,
}

impl Allocation {
    /// Whether changing the job's time limit to `asked` would give it more time than it has now.
    pub fn is_extended_by(&self, rules: &Rules, asked: TimeLimit) -> bool {
        let partition = rules.partition_index(&self.partition);
        let new = partition.and_then(|index| rules.partitions[index].time_limit(asked));
        (self.time_limit).is_some_and(|old| new.is_none_or(|new| new > old))
    }
}

/// The failures of a job's launches and delegations. They decide where the job is tried next, and when the
/// job fails for good.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaunchFailures {
    /// The nodes that cannot enter the job's working directory. The job is not placed on them again.
    #[serde(rename = "shunned")]
    pub excluded: BTreeSet<NodeId>,
    /// How many times a node was late for the job, failed its prolog, or could not enter its directory. Each
    /// such failure that a child reports also counts as one, because the child's own count ends when the job
    /// comes back.
    #[serde(rename = "refusals")]
    pub node_failures: u32,
    /// How many times the job went back to the queue from a launch in which a node missed the launch timeout
    /// or did not answer.
    pub stalls: u32,
    /// The child instances that have refused the job.
    #[serde(default)]
    pub refused_by: BTreeSet<LinkId>,
    /// The instance's uptime when the job last came back from being delegated in parts.
    #[serde(rename = "disbanded", default)]
    pub parts_returned_at: Option<Duration>,
}

/// Where a foreground job's client is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    /// The node of the agent that the client is connected to.
    pub node: NodeId,
    /// Grows each time the client moves to another agent.
    pub serial: u32,
}

/// The stage that a job has reached, with the data that exists only in that stage.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Phase {
    /// The job waits in this instance: in the queue, or [deferred](Deferred).
    #[default]
    Pending,
    /// The job waits in a child's queue. It counts against limits as if it were running.
    #[serde(rename = "Lent")]
    Delegated(Box<Delegated>),
    /// The job's resources are allocated, and its nodes are preparing.
    Starting(Box<Launch>),
    /// The nodes have been told to start the tasks: at once or, for a prefilled job, when there is room.
    Running(Box<Attempt>),
    /// The job has ended, and will not run again.
    Ended(Outcome),
    /// The job has freed its nodes, and ends with this outcome once its burst buffer has been staged out.
    StagingOut(Outcome),
}

/// What a parent keeps about a delegated job that is not known to have started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Delegated {
    /// Whether the parent has asked for the job back.
    pub is_recalled: bool,
    /// A cause and a reason for ending the job, such as a cancellation. They are applied once the child has
    /// returned the job, or has reported that the job started.
    #[serde(rename = "fate")]
    pub pending_end: Option<(EndCause, JobReason)>,
    /// The nodes that are ready for the job. Set only if the job is itself a remote job, and waits for the
    /// start approval of this instance's parent.
    #[serde(rename = "poised")]
    pub prepared: Option<NamedLayout>,
}

/// A job's current attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    /// The attempt's id.
    pub id: AttemptId,
    /// The nodes, and the tasks on each.
    pub layout: Layout,
    /// The names of the layout's nodes, as a hostlist.
    pub nodelist: String,
    /// The instance's uptime when the attempt began, plus the time of its past suspensions.
    pub began: Duration,
    /// The nodes whose tasks have neither ended nor been lost, each with its runner and its allocated
    /// resources.
    #[serde(with = "crate::layout::stored_shares")]
    pub remaining: BTreeMap<NodeId, (Runner, Resources)>,
    /// The node that writes the output files, if its own tasks have ended. That node stays in `remaining`,
    /// but with no resources.
    pub idle_writer: Option<NodeId>,
    /// What the attempt's nodes are to do.
    #[serde(rename = "directive")]
    pub desired_state: DesiredState,
    /// The worst exit of any task so far, or the exit that an [`MpiFailure`] gave.
    pub exit: Option<Exit>,
    /// The [`ShareEnd::failed_task`] that came with `exit`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_task: Option<String>,
    /// What the tasks that have ended have used.
    pub usage: Usage,
    /// What has gone wrong, and why. A task's own exit status is not recorded here.
    #[serde(rename = "trouble")]
    pub end_cause: Option<(EndCause, JobReason)>,
    /// Whether this is a part of a job that spans instances. The attempt of a part does not end until the
    /// parent sends [`JobCommand::Close`](crate::JobCommand::Close).
    #[serde(default)]
    pub awaits_close: bool,
    /// Whether the attempt was sent to its node without a launch, possibly before there is room for it. The
    /// node may retract such an attempt, which then ends with [`EndCause::Returned`].
    #[serde(rename = "is_ahead", default)]
    pub is_prefilled: bool,
    /// Set once the parent has been asked to requeue this remote job. It says whether the job is to be held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requeue_request: Option<bool>,
    /// Set once the attempt has been preempted, in any mode but suspension.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preemption: Option<Box<Preemption>>,
    /// Whether the keepers of all its nodes know how to suspend it, and it lets any job onto its nodes.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub can_be_suspended: bool,
    /// Set while the attempt is suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Box<Suspension>>,
}

impl Attempt {
    /// How long the attempt has run by the uptime `now`, without the time that it has been suspended.
    pub fn elapsed(&self, now: Duration) -> Duration {
        let until = self
            .suspension
            .as_ref()
            .map_or(now, |suspension| suspension.since);
        until.saturating_sub(self.began)
    }

    /// Whether the attempt will soon free its resources, whatever else happens.
    pub(crate) fn is_leaving(&self) -> bool {
        self.desired_state.stop || self.preemption.is_some()
    }

    /// The part of one of the attempt's shares that no other job may take.
    pub fn held<'a>(&self, share: &'a Resources) -> Cow<'a, Resources> {
        match self
            .suspension
            .as_ref()
            .is_some_and(|suspension| suspension.has_freed_cores)
        {
            true => Cow::Owned(share.saturating_sub(&share.only_cores())),
            false => Cow::Borrowed(share),
        }
    }

    /// Whether child instances run the attempt. In that case each node id in the layout is only a position in
    /// the job, each share is run by [another instance](Runner::Instance), and no resources are allocated here.
    pub fn is_delegated(&self) -> bool {
        self.layout.nodes().next().is_some_and(NodeId::is_remote)
    }

    /// The attempt's exit and end cause so far, in the form of one node's report. A child sends this to its
    /// parent.
    pub(crate) fn summary(&self) -> ShareEnd {
        ShareEnd {
            exit: self.exit,
            failed_task: self.failed_task.clone(),
            end_cause: self.end_cause.clone(),
            ..ShareEnd::default()
        }
    }

    /// Whether an [`MpiFailure`] would still count: the attempt has no end cause of equal or higher
    /// precedence.
    pub fn accepts_mpi_failure(&self) -> bool {
        (self.end_cause.as_ref()).is_none_or(|(known, _)| *known < EndCause::Mpi)
    }

    /// Whether the node has been removed from the job. The exit of its tasks then does not count.
    pub fn has_removed(&self, node: NodeId) -> bool {
        self.desired_state.removed.contains(&node)
    }

    /// The nodes that have not been removed, in layout order, whether or not their tasks have ended.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.layout.nodes().filter(|&node| !self.has_removed(node))
    }

    /// The nodes that still read the client's standard input.
    pub fn stdin_nodes(&self, process: &Process) -> Vec<NodeId> {
        let mut nodes = self.layout.stdin_nodes(process);
        nodes.retain(|&node| !self.has_ended_on(node) && !self.has_removed(node));
        nodes
    }

    /// Whether the node's tasks have ended or are lost.
    pub fn has_ended_on(&self, node: NodeId) -> bool {
        !self.remaining.contains_key(&node) || self.idle_writer == Some(node)
    }

    /// Records a node's exit if it is the worst so far. After an MPI failure the exit is ignored: the other
    /// tasks are killed then, and their exits must not hide the status of the failure.
    pub(crate) fn merge_exit(&mut self, end: &ShareEnd, version: ClusterVersion) {
        if matches!(self.end_cause, Some((EndCause::Mpi, _))) {
            return;
        }
        if version >= ClusterVersion::V2 && Exit::is_worse(end.exit, self.exit) {
            self.failed_task.clone_from(&end.failed_task);
        }
        self.exit = Exit::worse(self.exit, end.exit);
    }

    /// Whether a user has requeued the job, and the attempt is being stopped for that.
    pub fn is_requeued(&self) -> bool {
        matches!(self.end_cause, Some((EndCause::Requeued, _)))
    }

    /// Whether no node has tasks left.
    pub(crate) fn all_tasks_ended(&self) -> bool {
        self.remaining
            .keys()
            .all(|&node| self.idle_writer == Some(node))
    }

    /// Whether this report of a node's end would change anything. The `idle_writer` has already reported the
    /// end of its tasks, so its second report counts only if that says that the node has stopped writing.
    pub fn is_new_end(&self, node: NodeId, end: &ShareEnd) -> bool {
        self.remaining.contains_key(&node)
            && (self.idle_writer != Some(node) || end.stops_writing())
    }
}

/// Everything that an attempt's nodes have been told since it began. A node needs only the latest revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DesiredState {
    /// Grows with every change.
    pub revision: u32,
    /// How long the tasks may run, from their start.
    pub time_limit: Option<Duration>,
    /// Whether the tasks must be stopped.
    pub stop: bool,
    /// The node of the client, if there is one.
    pub client: Option<NodeId>,
    /// The node that writes the output files. `None` if there are no files, or no node is left to write them.
    pub writer: Option<NodeId>,
    /// The nodes that were released or lost while the job runs on. They must stop their tasks.
    #[serde(rename = "shed")]
    pub removed: BTreeSet<NodeId>,
    /// The job's current nodes as a hostlist. Set only if the launch also prepared nodes that got no tasks,
    /// or the job has shrunk since.
    pub resized: Option<String>,
    /// Whether nodes may only continue tasks that have already started. Set after a forced recovery, which
    /// may have lost the log entries that said which nodes had started their tasks.
    pub resume_only: bool,
    /// Whether the command of a [subinstance](crate::Role::Subinstance) has ended, so that the job's other
    /// nodes have nothing more to do.
    #[serde(rename = "is_nest_over")]
    pub is_subinstance_over: bool,
    /// Whether the attempt is [prefilled](Attempt::is_prefilled) and not known to have started. Its node must
    /// report when it starts. Before cluster version 2, a prefilled attempt counted as started at once.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_queued: bool,
    /// Whether the tasks must be kept from running, and their time limit with them. `stop` overrides this.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_suspended: bool,
    /// The latest signals, each with the revision that added it.
    pub signals: Vec<(u32, Signal)>,
}

/// A signal for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    /// The signal's number.
    pub number: u8,
    /// Whether the signal is only for the tasks' own processes, and not for their child processes. For a job
    /// that runs a subinstance, `true` sends the signal to the command, and `false` to the tasks of the jobs
    /// inside.
    #[serde(rename = "spares_children")]
    pub skips_children: bool,
    /// For a signal to the command of a subinstance: whether the processes that the command has started get it
    /// too, apart from those of inner jobs. Cluster version 1 drops this.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_full: bool,
}

impl From<u8> for Signal {
    fn from(number: u8) -> Self {
        Self {
            number,
            skips_children: false,
            is_full: false,
        }
    }
}

impl DesiredState {
    pub(crate) fn add_signal(&mut self, signal: Signal) {
        if self.signals.len() == MAX_SIGNALS {
            self.signals.remove(0);
        }
        self.signals.push((self.revision, signal));
    }
}

/// How one node's tasks ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShareEnd {
    /// The worst exit of any of the tasks.
    pub exit: Option<Exit>,
    /// If `exit` is a failure: the node and rank of the first task that ended so, and how, as a phrase.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_task: Option<String>,
    /// What went wrong on the node, and why.
    #[serde(rename = "trouble")]
    pub end_cause: Option<(EndCause, JobReason)>,
    /// Why the node must be drained.
    #[serde(rename = "sickness")]
    pub drain_reason: Option<String>,
    /// What the tasks have used.
    pub usage: Usage,
    /// For a [queued](DesiredState::is_queued) attempt: how long ago it started, if it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_ago: Option<Duration>,
    /// For how long the attempt had its resources on the node, by the node's own clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_for: Option<Duration>,
}

impl ShareEnd {
    /// An end with a cause, but with no exit status and no usage.
    pub fn with_cause(end_cause: EndCause, reason: JobReason) -> Self {
        Self {
            end_cause: Some((end_cause, reason)),
            ..Self::default()
        }
    }

    /// Whether the node can no longer write the job's output files.
    pub(crate) fn stops_writing(&self) -> bool {
        matches!(
            self.end_cause,
            Some((EndCause::NodeLost | EndCause::Output, _))
        )
    }
}

/// Why an MPI job cannot go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MpiFailure {
    /// The exit to report for the whole job. `None` if no task is at fault.
    pub exit: Option<Exit>,
    /// What happened.
    #[serde(rename = "clause")]
    pub message: String,
}

/// How a job ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The job's final state.
    pub state: JobState,
    /// Why the job failed, if its state is `Failed`.
    pub cause: Option<FailureCause>,
    /// What went wrong.
    pub reason: Option<JobReason>,
    /// The worst exit of any task.
    pub exit: Option<Exit>,
    /// What the tasks of the last attempt used. `None` if the job ended outside an attempt.
    pub usage: Option<Usage>,
}

impl Outcome {
    /// Whether the reason may come from a [private](EndCause::is_private) end cause, and so must be hidden
    /// from other users.
    pub fn is_private(&self) -> bool {
        match self.cause {
            Some(FailureCause::Launch | FailureCause::Exit | FailureCause::Signal) => true,
            Some(FailureCause::Dependency | FailureCause::Oom | FailureCause::NodeLost) => false,
            // A completed job can have a private reason, because a rank may abort with the status 0.
            None => self.state == JobState::Completed,
        }
    }

    pub(crate) fn new(exit: Option<Exit>, cause_and_reason: Option<(EndCause, JobReason)>) -> Self {
        let (end_cause, reason) = cause_and_reason.unzip();
        let (state, cause) = match (end_cause, exit) {
            (Some(EndCause::Cancelled | EndCause::Requeued | EndCause::Returned), _) => {
                (JobState::Cancelled, None)
            }
            (Some(EndCause::Timeout), _) => (JobState::Timeout, None),
            (Some(EndCause::Preempted | EndCause::PreemptedForRequeue), _) => {
                (JobState::Preempted, None)
            }
            (Some(EndCause::Dependency), _) => (JobState::Failed, Some(FailureCause::Dependency)),
            (Some(EndCause::Memory), _) => (JobState::Failed, Some(FailureCause::Oom)),
            (Some(EndCause::NodeLost), _) => (JobState::Failed, Some(FailureCause::NodeLost)),
            (Some(EndCause::Spawn | EndCause::Output), _) | (_, None) => {
                (JobState::Failed, Some(FailureCause::Launch))
            }
            (Some(EndCause::Mpi) | None, Some(Exit::Code(0))) => (JobState::Completed, None),
            (_, Some(Exit::Code(_))) => (JobState::Failed, Some(FailureCause::Exit)),
            (_, Some(Exit::Signal(_))) => (JobState::Failed, Some(FailureCause::Signal)),
        };
        Self {
            state,
            cause,
            reason,
            exit,
            usage: None,
        }
    }
}

/// Something that happened to a job, as recorded in [`Job::events`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The job was accepted.
    Submit,
    /// A user held the job.
    Hold,
    /// A user released the hold.
    Unhold,
    /// A user updated the job. The text lists the fields that changed.
    #[serde(rename = "Amend")]
    Update(String),
    /// The job was delegated to the children of these names.
    #[serde(rename = "Lend")]
    Delegate(String),
    /// The job came back from a child unstarted, with the reason if the child refused it.
    Return(Option<JobReason>),
    /// The nodes of this hostlist began to prepare.
    Prepare(String),
    /// The nodes of this hostlist began to prepare as spares.
    Spare(String),
    /// Nodes were dropped from the launch. The reason says which, and why.
    Replace(JobReason),
    /// The launch found no replacements for dropped nodes, so the job went back to the queue.
    PutBack,
    /// The spares of this hostlist were not needed.
    Prune(String),
    /// An attempt began.
    Start {
        /// The number of nodes.
        nodes: u32,
        /// The nodes, as a hostlist.
        nodelist: String,
    },
    /// The job runs on with fewer nodes.
    Resize {
        /// The number of nodes that are left.
        nodes: u32,
        /// The nodes that are left, as a hostlist.
        nodelist: String,
    },
    /// A user released the nodes of this hostlist.
    #[serde(rename = "Release")]
    ReleaseNodes(String),
    /// The job lost a node, and runs on because it tolerates that. The reason says what happened.
    Survive(JobReason),
    /// A node was drained after it had run the job's tasks. The reason says which, and why.
    Drain(JobReason),
    /// A user sent this signal.
    Signal(u8),
    /// The named node, which has tasks of the job, went down.
    NodeDown(String),
    /// The named node came back, and still has the job's tasks.
    NodeBack(String),
    /// Something went wrong, for this reason.
    #[serde(rename = "Trouble")]
    EndCause(EndCause, JobReason),
    /// The job went back to the queue for a new attempt.
    Requeue,
    /// The job was suspended. The reason says by whom, or for which job.
    Suspend(JobReason),
    /// The job runs again.
    Resume,
    /// This extension has added the nodes of this hostlist.
    Grow(JobId, String),
    /// No extension could be queued for the nodes that the job has lost, for this reason.
    NoReplacement(JobReason),
    /// The job's burst buffer is being staged in.
    StageIn,
    /// The job's burst buffer is being staged out.
    StageOut,
    /// The job ended.
    End,
}

impl Event {
    pub(crate) fn reason_mut(&mut self) -> Option<&mut JobReason> {
        use Event::*;
        match self {
            Replace(reason)
            | Survive(reason)
            | Drain(reason)
            | EndCause(_, reason)
            | Suspend(reason)
            | NoReplacement(reason) => Some(reason),
            Return(refusal) => refusal.as_mut(),
            Submit
            | Hold
            | Unhold
            | Update(_)
            | Delegate(_)
            | Prepare(_)
            | Spare(_)
            | PutBack
            | Prune(_)
            | Start { .. }
            | Resize { .. }
            | ReleaseNodes(_)
            | Signal(_)
            | NodeDown(_)
            | NodeBack(_)
            | Requeue
            | Resume
            | Grow(..)
            | StageIn
            | StageOut
            | End => None,
        }
    }
}

impl Job {
    /// The state that users see. A delegated job is pending, and a prefilled one is starting, until it is
    /// known to have started.
    pub fn state(&self) -> JobState {
        match &self.phase {
            Phase::Pending | Phase::Delegated(_) => JobState::Pending,
            Phase::Starting(_) => JobState::Starting,
            Phase::Running(attempt) if attempt.desired_state.is_queued => JobState::Starting,
            Phase::Running(attempt) if attempt.suspension.is_some() => JobState::Suspended,
            Phase::Running(_) | Phase::StagingOut(_) => JobState::Running,
            Phase::Ended(outcome) => outcome.state,
        }
    }

    /// The number of the job's current or last attempt, from 1. For a job that has yet to start or has been
    /// requeued, this is the number of its next attempt.
    pub fn attempt_number(&self) -> u32 {
        self.attempts + u32::from(self.last_start().is_none())
    }

    /// How much longer an active job may run, from the uptime `now`. `None` is without end. A launch has all of
    /// its time limit left, a job that is being stopped has none, and a preempted job has its grace period.
    pub fn time_left(&self, now: Duration) -> Option<Duration> {
        let limit = self.allocation.as_ref()?.time_limit;
        match self.attempt() {
            Some(attempt) if attempt.desired_state.stop => Some(Duration::ZERO),
            Some(attempt) => {
                let grace = attempt
                    .preemption
                    .as_ref()
                    .map(|preemption| preemption.grace_left(now));
                limit
                    .map(|limit| limit.saturating_sub(attempt.elapsed(now)))
                    .into_iter()
                    .chain(grace)
                    .min()
            }
            None => limit,
        }
    }

    /// Whether any of the job's attempts is known to have started.
    pub(crate) fn has_started(&self) -> bool {
        self.attempts > self.lost_in_queue
    }

    /// The record of the attempt that is under way. An attempt from before cluster version 2 has none.
    pub(crate) fn open_record(&mut self) -> Option<&mut AttemptRecord> {
        (self.records.last_mut()).filter(|record| record.ended.is_none())
    }

    /// The lowest step number that no attempt of the job in this instance has used.
    pub fn next_step(&self) -> u64 {
        self.steps.as_ref().map_or(0, |log| log.next)
    }

    /// The footprint of the job's log of steps.
    pub(crate) fn step_bytes(&self) -> u64 {
        self.steps.as_deref().map_or(0, StepLog::footprint)
    }

    pub(crate) fn dependency_id(&self) -> Option<u64> {
        self.deferred.as_ref()?.dependency_id
    }

    /// What the job remembers of requeues by a user.
    pub(crate) fn user_requeues(&self) -> UserRequeues {
        self.user_requeues.as_deref().copied().unwrap_or_default()
    }

    /// Whether the job is pending, or is being stopped to become pending again. Only then can it be held.
    pub fn is_bound_for_queue(&self) -> bool {
        self.state() == JobState::Pending || self.attempt().is_some_and(Attempt::is_requeued)
    }

    /// Records a requeue, and makes room for the next attempt by forgetting the oldest.
    pub(crate) fn record_requeue(&mut self, stamp: Stamp) {
        self.record_event(stamp, Event::Requeue);
        if self.records.len() >= MAX_RECORDED_ATTEMPTS {
            self.records.remove(0);
        }
        let is_requeue = |&index: &usize| self.events[index].1 == Event::Requeue;
        let mut newest_first = (0..self.events.len()).rev().filter(is_requeue);
        if let Some(end) = newest_first.nth(MAX_RECORDED_ATTEMPTS - 1) {
            self.events.drain(1..=end);
        }
    }

    /// Whether the job is held.
    pub fn is_held(&self) -> bool {
        self.deferred
            .as_ref()
            .is_some_and(|deferred| deferred.is_held)
    }

    /// Whether the job has a hold that only an operator may release.
    pub fn has_admin_hold(&self) -> bool {
        self.deferred
            .as_ref()
            .is_some_and(|deferred| deferred.is_admin_hold)
    }

    /// The job's state as a delegated job, while it waits in a child.
    pub fn delegated(&self) -> Option<&Delegated> {
        match &self.phase {
            Phase::Delegated(delegated) => Some(delegated),
            _ => None,
        }
    }

    /// The delegation that the job is in, until the job ends or comes back.
    pub fn delegation(&self) -> Option<DelegationId> {
        let delegation = self.allocation.as_ref()?.delegation;
        delegation.filter(|_| !self.state().has_ended())
    }

    /// The job's launch, in [`Phase::Starting`].
    pub fn launch(&self) -> Option<&Launch> {
        match &self.phase {
            Phase::Starting(launch) => Some(launch),
            _ => None,
        }
    }

    /// The job's attempt, in [`Phase::Running`].
    pub fn attempt(&self) -> Option<&Attempt> {
        match &self.phase {
            Phase::Running(attempt) => Some(attempt),
            _ => None,
        }
    }

    /// When the job's latest attempt began, and its node count and hostlist after any resize. `None` if the
    /// job has not started since it was submitted or requeued.
    pub fn last_start(&self) -> Option<(Timestamp, u32, &str)> {
        let mut resized = None;
        for (time, event) in self.events.iter().rev() {
            match event {
                Event::Resize { nodes, nodelist } => _ = resized.get_or_insert((nodes, nodelist)),
                Event::Start { nodes, nodelist } => {
                    let (nodes, nodelist) = resized.unwrap_or((nodes, nodelist));
                    return Some((*time, *nodes, nodelist));
                }
                Event::Requeue => break,
                _ => {}
            }
        }
        None
    }

    /// When the job was submitted to this instance.
    pub fn submit_time(&self) -> Option<Timestamp> {
        self.events.first().map(|&(time, _)| time)
    }

    /// Appends an event. If the job has more than `MAX_EVENTS`, this drops the oldest event that is not a
    /// submit, a start, a resize or a requeue.
    pub(crate) fn record_event(&mut self, stamp: Stamp, event: Event) {
        // Keep only the latest resize, as a large job may shrink thousands of times.
        if let Event::Resize { .. } = event {
            self.events
                .retain(|(_, earlier)| !matches!(earlier, Event::Resize { .. }));
        }
        let is_minor = |event: &Event| {
            use Event::{Requeue, Resize, Start, Submit};
            !matches!(event, Submit | Start { .. } | Resize { .. } | Requeue)
        };
        if self.events.len() > MAX_EVENTS
            && let Some(oldest) = self.events.iter().position(|(_, event)| is_minor(event))
        {
            self.events.remove(oldest);
        }
        self.events.push((stamp.wall, event));
    }
}
