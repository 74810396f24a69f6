//! One job of the table, and its life.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Amounts, AttemptId, Cause, Exit, JobId, JobState, KeeperId, Launch, Layout, Lent, LinkId,
    LoanId, NodeId, Process, Rules, Seniority, TimeLimit, Timestamp, Usage,
};

/// How many of a job's events are kept, beside its first.
const MAX_EVENTS: usize = 256;
/// How many signals can be on their way to an attempt's nodes.
const MAX_SIGNALS: usize = 16;

/// When something was decided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// For people.
    pub wall: Timestamp,
    /// How long the instance has run, summed from the monotonic clocks of its leaders.
    pub uptime: Duration,
}

/// A job, or one member of an array.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The id of its submission: its own, or its array's.
    pub batch: JobId,
    /// Its index in the array.
    pub index: Option<u32>,
    /// Which amendment has replaced the spec of its submission, or 0.
    pub amendment: u64,
    /// Its place in the queue.
    pub seniority: Seniority,
    /// What keeps it out of the queue while it is pending, if anything.
    pub deferred: Option<Box<Deferred>>,
    /// What it was given when it last left the queue, unless it is pending.
    pub grant: Option<Box<Grant>>,
    /// How many launches have begun.
    pub launches: u32,
    /// What its launches have met with since it last ran, if anything.
    pub setbacks: Option<Box<Setbacks>>,
    /// How many attempts have begun.
    pub attempts: u32,
    /// How many of those were lost with their node while [queued](Directive::is_queued) there. They may
    /// have started, so they use up an attempt, but they meet no dependency.
    pub lost_in_queue: u32,
    /// How many more were [granted ahead](Attempt::is_ahead) and given back. Those used up an id, and
    /// count for nothing else.
    pub returns: u32,
    /// Where it stands.
    #[serde_with(skip_apply)]
    pub phase: Phase,
    /// The receiver of a foreground job's output, while there is one.
    pub client: Option<Client>,
    /// What has happened, oldest first.
    #[serde_with(skip_apply)]
    pub events: Vec<(Timestamp, Event)>,
}

/// See [`Job::deferred`].
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deferred {
    /// It waits to be released.
    pub is_held: bool,
    /// Another than its owner has held it.
    pub is_imposed: bool,
    /// It waits for this time.
    pub begin: Option<Timestamp>,
    /// It waits for other jobs.
    pub(crate) wait: Option<u64>,
}

/// See [`Job::grant`].
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// The partition.
    pub partition: String,
    /// What its time limit comes to there.
    pub time_limit: Option<Duration>,
    /// Its licences, which it holds while it starts or runs.
    pub licenses: Amounts,
    /// The loan that it is in, if a child runs it.
    pub loan: Option<LoanId>,
}

impl Grant {
    /// Whether a job would have more time than this gives it, if it `asked` for that limit.
    pub fn is_extended_by(&self, rules: &Rules, asked: TimeLimit) -> bool {
        let partition = rules.find(&self.partition);
        let new = partition.and_then(|at| rules.partitions[at].time_limit(asked));
        (self.time_limit).is_some_and(|old| new.is_none_or(|new| new > old))
    }
}

/// See [`Job::setbacks`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setbacks {
    /// The nodes that cannot enter its directory.
    pub shunned: BTreeSet<NodeId>,
    /// How often a node was late for it, or failed its prolog or its directory.
    pub refusals: u32,
    /// How often late or silent nodes have sent it back to the queue.
    pub stalls: u32,
    /// The children that will not have it.
    #[serde(default)]
    pub refused_by: BTreeSet<LinkId>,
    /// The instance's uptime when its parts last came back.
    #[serde(default)]
    pub disbanded: Option<Duration>,
}

/// Where a foreground job's client is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    /// The node of its agent.
    pub node: NodeId,
    /// Grows as the client moves between agents.
    pub serial: u32,
}

/// See [`Job::phase`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Phase {
    /// In the queue.
    Pending,
    /// In the queue of a child. It counts against limits as if it ran.
    Lent(Box<Lent>),
    /// It holds cores, and its nodes prepare.
    Starting(Box<Launch>),
    /// Its tasks have been ordered to start, at once or when their node has room.
    Running(Box<Attempt>),
    /// For good.
    Ended(Outcome),
}

/// A job's current attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    /// Its id.
    pub id: AttemptId,
    /// Where it runs.
    pub layout: Layout,
    /// The names of those nodes, as a hostlist.
    pub nodelist: String,
    /// The instance's uptime when it began.
    pub began: Duration,
    /// The nodes whose tasks have neither ended nor been lost, with their keepers and what they hold.
    pub remaining: BTreeMap<NodeId, (KeeperId, Amounts)>,
    /// The writer of the files, if its tasks have ended. It remains, but holds no core.
    pub idle_writer: Option<NodeId>,
    /// What its nodes are to do.
    pub directive: Directive,
    /// The worst end of any task so far, or that of a [`Failure`].
    pub exit: Option<Exit>,
    /// What the tasks that have ended have used.
    pub usage: Usage,
    /// What has gone wrong, other than the tasks' own statuses.
    pub trouble: Option<(Trouble, String)>,
    /// It is a part of a job, and lasts until [`Wish::Close`](crate::Wish::Close).
    #[serde(default)]
    pub awaits_close: bool,
    /// Its node has got it without a launch, and maybe before there is room. The node may give it
    /// back, as [`Trouble::Returned`].
    #[serde(default)]
    pub is_ahead: bool,
}

impl Attempt {
    /// Whether children run it. Its nodes are then known by position, each with the
    /// [`LinkId`] that leads to it for a keeper, and hold nothing here.
    pub fn is_lent(&self) -> bool {
        self.layout.nodes().next().is_some_and(NodeId::is_afar)
    }

    /// How it stands, as if it were one node.
    pub(crate) fn summary(&self) -> ShareEnd {
        ShareEnd {
            exit: self.exit,
            trouble: self.trouble.clone(),
            ..ShareEnd::default()
        }
    }

    /// Whether a [`Failure`] would change anything.
    pub fn may_fail(&self) -> bool {
        (self.trouble.as_ref()).is_none_or(|(known, _)| *known < Trouble::Mpi)
    }

    /// Whether the node is no longer the job's, so that the end of its tasks does not count.
    pub fn has_shed(&self, node: NodeId) -> bool {
        self.directive.shed.contains(&node)
    }

    /// The nodes that are still the job's, in order, whether or not their tasks have ended.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.layout.nodes().filter(|&node| !self.has_shed(node))
    }

    /// The nodes that still read its client's input.
    pub fn readers(&self, process: &Process) -> Vec<NodeId> {
        let mut readers = self.layout.readers(process);
        readers.retain(|&node| !self.has_ended_on(node) && !self.has_shed(node));
        readers
    }

    /// Whether the node's tasks have ended or are lost.
    pub fn has_ended_on(&self, node: NodeId) -> bool {
        !self.remaining.contains_key(&node) || self.idle_writer == Some(node)
    }

    /// After a failure the other tasks are killed, which must not hide its status.
    pub(crate) fn count_exit(&mut self, exit: Option<Exit>) {
        if !matches!(self.trouble, Some((Trouble::Mpi, _))) {
            self.exit = Exit::worse(self.exit, exit);
        }
    }

    /// Whether no node has tasks left.
    pub(crate) fn is_spent(&self) -> bool {
        self.remaining
            .keys()
            .all(|&node| self.idle_writer == Some(node))
    }

    /// Whether the report of this end would change anything.
    pub fn is_news(&self, node: NodeId, end: &ShareEnd) -> bool {
        self.remaining.contains_key(&node)
            && (self.idle_writer != Some(node) || end.stops_writing())
    }
}

/// All that an attempt's nodes have been told since it began. They need only the latest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directive {
    /// Grows with every change.
    pub revision: u32,
    /// How long the tasks may run, from their start.
    pub time_limit: Option<Duration>,
    /// End the tasks.
    pub stop: bool,
    /// The node of the client, if there is one.
    pub client: Option<NodeId>,
    /// The node that writes the output files, unless there are none or nobody is left to.
    pub writer: Option<NodeId>,
    /// The nodes that were released or lost while the job runs on. They end their tasks.
    pub shed: BTreeSet<NodeId>,
    /// The job's nodes as a hostlist, if it has had others too.
    pub resized: Option<String>,
    /// The log that knew which nodes had started their tasks is lost, so none may start now.
    pub resume_only: bool,
    /// The command of a [nest](crate::Role::Nest) has ended, so its other nodes have no more to do.
    pub is_nest_over: bool,
    /// It is [granted ahead](Attempt::is_ahead), and not known to have started. Its node is to say when it
    /// has. Before cluster version 2, such an attempt counted as started at once.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_queued: bool,
    /// The latest signals, each with the revision that added it.
    pub signals: Vec<(u32, Signal)>,
}

/// A signal for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    /// Which.
    pub number: u8,
    /// Whether it is only for the tasks' own processes, and not for those that they have started.
    /// In a nest it is then for the command, and else for the tasks of the jobs inside.
    pub spares_children: bool,
}

impl From<u8> for Signal {
    fn from(number: u8) -> Self {
        Self {
            number,
            spares_children: false,
        }
    }
}

impl Directive {
    pub(crate) fn add_signal(&mut self, signal: Signal) {
        if self.signals.len() == MAX_SIGNALS {
            self.signals.remove(0);
        }
        self.signals.push((self.revision, signal));
    }
}

/// Why an attempt cannot complete. A later variant overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trouble {
    /// It goes back unstarted: a guest to the parent, or one that was granted ahead to the queue.
    Returned,
    /// What it awaited of other jobs can no longer happen.
    Dependency,
    /// A task did not start. The others run on.
    Spawn,
    /// A rank aborted, left the others waiting for it, or failed where that ends them all.
    Mpi,
    /// It ran out of memory.
    Memory,
    /// A node was lost.
    NodeLost,
    /// Its output could not be written.
    Output,
    /// It reached its time limit.
    Timeout,
    /// It was cancelled.
    Cancelled,
}

impl Trouble {
    /// Whether its reason may quote the job's program, paths or messages, which other users must not see.
    pub fn is_private(self) -> bool {
        match self {
            Self::Spawn | Self::Mpi | Self::Output => true,
            Self::Returned
            | Self::Dependency
            | Self::Memory
            | Self::NodeLost
            | Self::Timeout
            | Self::Cancelled => false,
        }
    }
}

/// How one node's tasks ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShareEnd {
    /// The worst end of any of them.
    pub exit: Option<Exit>,
    /// What went wrong there, as a clause.
    pub trouble: Option<(Trouble, String)>,
    /// Why the node must be drained.
    pub sickness: Option<String>,
    /// What the tasks have used.
    pub usage: Usage,
    /// For an attempt that is [queued](Directive::is_queued): how long ago it started, if it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_ago: Option<Duration>,
}

impl ShareEnd {
    /// Of tasks that have no status.
    pub fn troubled(trouble: Trouble, clause: String) -> Self {
        Self {
            trouble: Some((trouble, clause)),
            ..Self::default()
        }
    }

    pub(crate) fn stops_writing(&self) -> bool {
        matches!(self.trouble, Some((Trouble::NodeLost | Trouble::Output, _)))
    }
}

/// Why an MPI job cannot go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// What stands for the ends of all its tasks, unless the fault is none of theirs.
    pub exit: Option<Exit>,
    /// What happened.
    pub clause: String,
}

/// How a job ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// Its final state.
    pub state: JobState,
    /// Why it failed.
    pub cause: Option<Cause>,
    /// What went wrong, as a clause.
    pub reason: Option<String>,
    /// The worst end of any task.
    pub exit: Option<Exit>,
    /// What the tasks of its last attempt used, if it ended in one.
    pub usage: Option<Usage>,
}

impl Outcome {
    /// Whether its reason is that of a [private](Trouble::is_private) trouble.
    pub fn is_private(&self) -> bool {
        match self.cause {
            Some(Cause::Launch | Cause::Exit | Cause::Signal) => true,
            Some(Cause::Dependency | Cause::Oom | Cause::NodeLost) => false,
            // A rank may abort with the status 0.
            None => self.state == JobState::Completed,
        }
    }

    pub(crate) fn new(exit: Option<Exit>, trouble: Option<(Trouble, String)>) -> Self {
        let (trouble, reason) = trouble.unzip();
        let (state, cause) = match (trouble, exit) {
            (Some(Trouble::Cancelled | Trouble::Returned), _) => (JobState::Cancelled, None),
            (Some(Trouble::Timeout), _) => (JobState::Timeout, None),
            (Some(Trouble::Dependency), _) => (JobState::Failed, Some(Cause::Dependency)),
            (Some(Trouble::Memory), _) => (JobState::Failed, Some(Cause::Oom)),
            (Some(Trouble::NodeLost), _) => (JobState::Failed, Some(Cause::NodeLost)),
            (Some(Trouble::Spawn | Trouble::Output), _) | (_, None) => {
                (JobState::Failed, Some(Cause::Launch))
            }
            (Some(Trouble::Mpi) | None, Some(Exit::Code(0))) => (JobState::Completed, None),
            (_, Some(Exit::Code(_))) => (JobState::Failed, Some(Cause::Exit)),
            (_, Some(Exit::Signal(_))) => (JobState::Failed, Some(Cause::Signal)),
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

/// Something that happened to a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// It was accepted.
    Submit,
    /// A user held it.
    Hold,
    /// A user let it go again.
    Unhold,
    /// A user changed it, as this clause says.
    Amend(String),
    /// It was handed to the children of these names.
    Lend(String),
    /// It came back from there unstarted, with any reason for a refusal.
    Return(Option<String>),
    /// The nodes of this hostlist began to prepare.
    Prepare(String),
    /// These did so as spares.
    Spare(String),
    /// Nodes were dropped from its launch, as this clause says.
    Replace(String),
    /// Its launch found no nodes in their place, and it went back to the queue.
    PutBack,
    /// These spares were not needed.
    Prune(String),
    /// An attempt began.
    Start {
        /// On how many nodes.
        nodes: u32,
        /// Which, as a hostlist.
        nodelist: String,
    },
    /// It runs on with fewer nodes.
    Resize {
        /// How many.
        nodes: u32,
        /// Which, as a hostlist.
        nodelist: String,
    },
    /// A user released the nodes of this hostlist.
    Release(String),
    /// It has lost a node, as this clause says, and tolerates that.
    Survive(String),
    /// A node was drained after its tasks, as this clause says.
    Drain(String),
    /// A user sent this signal.
    Signal(u8),
    /// The named node, which has tasks of it, went down.
    NodeDown(String),
    /// The named node came back with those tasks.
    NodeBack(String),
    /// Something went wrong.
    Trouble(Trouble, String),
    /// It went back to the queue.
    Requeue,
    /// It ended.
    End,
}

impl Job {
    /// Where it stands.
    pub fn state(&self) -> JobState {
        match &self.phase {
            Phase::Pending | Phase::Lent(_) => JobState::Pending,
            Phase::Starting(_) => JobState::Starting,
            Phase::Running(attempt) if attempt.directive.is_queued => JobState::Starting,
            Phase::Running(_) => JobState::Running,
            Phase::Ended(outcome) => outcome.state,
        }
    }

    /// Its current or last attempt, from 1.
    pub fn attempt_number(&self) -> u32 {
        self.attempts + u32::from(self.last_start().is_none())
    }

    /// Whether any of its attempts is known to have started.
    pub(crate) fn has_started(&self) -> bool {
        self.attempts > self.lost_in_queue
    }

    /// Whether it waits to be released.
    pub fn is_held(&self) -> bool {
        self.deferred.as_ref().is_some_and(|it| it.is_held)
    }

    /// Whether it waits to be released by an operator.
    pub fn has_imposed_hold(&self) -> bool {
        self.deferred.as_ref().is_some_and(|it| it.is_imposed)
    }

    /// Present while it waits in a child.
    pub fn lent(&self) -> Option<&Lent> {
        match &self.phase {
            Phase::Lent(lent) => Some(lent),
            _ => None,
        }
    }

    /// The loan that it is in, until it ends or comes back.
    pub fn loan(&self) -> Option<LoanId> {
        let grant = self.grant.as_ref().filter(|_| !self.state().has_ended());
        grant?.loan
    }

    /// Its launch, while it starts.
    pub fn launch(&self) -> Option<&Launch> {
        match &self.phase {
            Phase::Starting(launch) => Some(launch),
            _ => None,
        }
    }

    /// Its attempt, while it runs.
    pub fn attempt(&self) -> Option<&Attempt> {
        if let Phase::Running(attempt) = &self.phase {
            Some(attempt)
        } else {
            None
        }
    }

    /// When its attempt began, and on how many nodes and on which it last ran, unless it has yet to.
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

    pub(crate) fn record(&mut self, stamp: Stamp, event: Event) {
        // Only the latest list is kept, as a large job may shrink thousands of times.
        if let Event::Resize { .. } = event {
            self.events
                .retain(|(_, it)| !matches!(it, Event::Resize { .. }));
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
