//! The invariants that must hold in every run, and the records against which they are checked.

mod accounting;
mod agents;
mod attempts;
mod audit;
mod causes;
mod child_dependencies;
mod clones;
mod convergence;
mod deadlines;
mod drains;
mod faults;
mod groups;
mod hooks;
mod job_ends;
mod job_events;
mod jobs;
mod kvs_history;
mod kvs_model;
mod links;
mod preemptions;
mod quotas;
mod replicas;
mod requests;
mod reservations;
mod resources;
mod rights;
mod site_programs;
mod steps;
mod store;
mod tasks;
mod timeline;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use banyan_api::message::{Await, Change, Error, ErrorKind, Request, Response};
use banyan_api::reservation::ReservationChange;
use banyan_api::settings::Settings;
use banyan_sched::hostlist;
use banyan_state::State;

use self::accounting::AccountingChecker;
pub(crate) use self::accounting::Observed;
pub(crate) use self::agents::{AgentChecker, parent_of};
use self::drains::DrainHistory;
pub(crate) use self::faults::Fault;
use self::hooks::HookChecker;
use self::jobs::{Submissions, Viewer};
pub(crate) use self::kvs_history::KvsHistory;
pub(crate) use self::kvs_model::{KvsWrite, Observation};
use self::preemptions::Preemptors;
use self::replicas::log_position;
use self::requests::RequestHistory;
use self::reservations::AskedReservations;
use self::rights::Operators;
pub(crate) use self::rights::check_privacy;
use self::site_programs::SiteHistory;
pub(crate) use self::tasks::StartedTasks;
use self::tasks::TaskHistory;
pub(crate) use self::timeline::Timeline;
use crate::client::{Command, CommandFailure, CommandId};
use crate::{InstanceIndex, Node, Time, node_name};

/// A guarantee of Banyan that the simulator checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// The tree has no loop, and no node has more than 2 × fanout children.
    TreeShape,
    /// Each term has at most one leader, and each epoch of a service at most one owner.
    OneOwner,
    /// All replicas have the same state after the same entry, and the state's counters and lookup tables
    /// agree with its data.
    SameState,
    /// An acknowledged change is never lost, and later reads see it.
    NothingLost,
    /// A request takes effect once, and a task of an attempt starts once.
    OnlyOnce,
    /// On each node a job's tasks follow a prolog that has succeeded, and one epilog follows each prolog.
    Bracketed,
    /// A job starts only when its holds, the queue, its dependency and its array's throttle allow.
    InTurn,
    /// A job that depends on a child's job leaves the queue only after that job has ended in the child.
    AfterChild,
    /// No attempt has a time limit that ends after its job's deadline.
    InTime,
    /// No job is submitted, starts or gets more time beyond a limit of its account or QOS.
    WithinLimits,
    /// Each attempt is charged once for each node, for the time that it held the node, and each ledger and each
    /// report of usage is the sum of its charges.
    TrueCharge,
    /// No node runs tasks for more cores or memory than it has, and the log allocates no resource twice.
    NoCoreTwice,
    /// A job with `--exclusive=user` shares its nodes only with other such jobs of its user.
    OneUser,
    /// A job is preempted only by one of a higher tier, after its exempt time. That job then starts, unless a
    /// fault, a user or an operator intervenes.
    NotInVain,
    /// A job runs in a reservation only if it is for the job's user, and no other job is let run into one.
    KeptReservation,
    /// The components of a heterogeneous job start together, the jobs of a group have distinct nodes, and no
    /// secondary is left running without its primary.
    WholeGroup,
    /// Input and output have no gap and no repeat.
    WholeOutput,
    /// A watch, or a reader of job events, sees every change once and in order.
    WholeWatch,
    /// After a fence, every rank reads the values that the other ranks put before the fence.
    WholeFence,
    /// An attempt lasts until the jobs that its ranks have spawned have ended, unless it is killed.
    SpawnAwaited,
    /// No blob is served damaged, and every voter has the blobs that its state needs.
    WholeBlobs,
    /// A job's final state follows from how its tasks ended, unless a request, its time limit or a fault of
    /// the job's own nodes has ended the job.
    TrueStatus,
    /// A job goes back to the queue when a user requeues it, and at most once for each request.
    TrueRequeue,
    /// No user changes another's job, or does what only an operator or the administrator may.
    Rights,
    /// No user is sent another's command, directory or environment.
    Privacy,
    /// No user stores more than a quota allows.
    WithinQuota,
    /// Every mail that is due is sent at least once, and only by the instance to which its job was submitted.
    MailSent,
    /// A job with a burst buffer runs between its stage-in and its stage-out, and the space is neither exceeded
    /// nor leaked.
    Staged,
    /// No frame is longer than its connection allows.
    Deliverable,
    /// A machine that runs on a copied disk takes no real node's id, and draws no node out of its council.
    NotDisplaced,
    /// Once faults stop there is one tree, all agents agree on the members, and every job ends. A wait that
    /// times out, or a failure of a command that must succeed, is reported as this invariant too.
    Recovery,
}

impl Invariant {
    pub(crate) fn violation(self, detail: impl Into<String>) -> Violation {
        Violation {
            invariant: self,
            detail: detail.into(),
        }
    }

    pub(crate) fn require(self, holds: bool, detail: impl FnOnce() -> String) -> SimResult {
        if holds {
            Ok(())
        } else {
            Err(self.violation(detail()))
        }
    }
}

/// A broken invariant. It ends the run.
#[derive(Clone, PartialEq, thiserror::Error)]
#[error("{invariant:?}: {detail}")]
pub struct Violation {
    /// The invariant that was broken.
    pub invariant: Invariant,
    /// What went wrong.
    pub detail: String,
}

/// Same as `Display`, because a test that returns an error prints it with `Debug`.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The result of any method that lets time pass, during which an invariant may be broken.
pub type SimResult<T = ()> = Result<T, Violation>;

/// Records what the clients of one instance asked and were told, and what its tasks really did, and checks
/// these against each other. Only the checks of single entries look inside an agent.
#[derive(Default)]
pub(crate) struct Checker {
    pub jobs: Submissions,
    pub tasks: TaskHistory,
    pub hooks: HookChecker,
    pub site_programs: SiteHistory,
    pub accounting: AccountingChecker,
    /// Shared with the running `KvsOp`s, which record their reads and writes in it.
    pub kvs_history: Rc<RefCell<KvsHistory>>,
    pub has_damaged_blobs: bool,
    instance: InstanceIndex,
    drains: DrainHistory,
    requests: RequestHistory,
    operators: Operators,
    /// The state after the latest entry that `preemptors` and `reservations` have seen.
    last_state: Option<State>,
    preemptors: Preemptors,
    reservations: AskedReservations,
    /// The commands that must fail, as their users lack the right.
    forbidden_commands: BTreeSet<CommandId>,
}

/// Expands a hostlist and strips each name's path of instances, so `s1/n2` gives `n2`. Machine names are
/// unique across instances.
fn node_names(hosts: &str) -> Vec<String> {
    let paths = hostlist::expand(hosts).unwrap_or_default();
    let names = paths.iter().flat_map(|path| path.rsplit('/').next());
    names.map(str::to_owned).collect()
}

/// The machine of a name such as `n3`. Returns `None` for a node in a child instance, such as `s1/n3`.
pub(crate) fn parse_node_name(name: &str) -> Option<Node> {
    name.strip_prefix('n')?.parse().ok()
}

/// Whether the error proves that its request has had no effect.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Refused | ErrorKind::Denied)
}

impl Checker {
    pub fn new(instance: InstanceIndex, settings: &Settings) -> Self {
        let mut checker = Self {
            instance,
            ..Self::default()
        };
        checker.operators.add(settings);
        checker
    }

    /// Allows the node's drain state to become `is_drained` from now on. Any other change needs a command.
    pub fn expect_drain(&mut self, now: Time, node: Node, is_drained: bool) {
        self.drains.write(now, None, node_name(node), is_drained);
    }

    /// Checks the state after an entry, unless another agent has applied the entry before.
    pub fn check_entry(&mut self, now: Time, timeline: &mut Timeline, state: &State) -> SimResult {
        if self
            .last_state
            .as_ref()
            .is_some_and(|known| log_position(state) <= log_position(known))
        {
            return Ok(());
        }
        let before = self.last_state.replace(state.clone());
        // A forced recovery may undo entries.
        let Some(before) = before.filter(|before| before.generation() == state.generation()) else {
            self.preemptors = Preemptors::default();
            return Ok(());
        };
        self.check_preemptions(now, timeline, &before, state)?;
        groups::check_groups(&self.jobs, &before, state)?;
        self.reservations.check(timeline, &before, state)
    }

    pub fn begin_command(&mut self, timeline: &mut Timeline, id: CommandId, command: &Command) {
        let (now, request) = (command.began, &command.request);
        if let Some(job) = &command.job {
            self.jobs.submit(now, id.0, command.user, job.clone());
            timeline.awaited_jobs.submit(id.0, job);
        }
        let mut caller = self.operators.caller(command.user);
        caller.is_operator &= command.child.is_none();
        if caller.must_be_denied(request, |job| self.jobs.owner_of(job)) {
            self.forbidden_commands.insert(id);
            return;
        }
        self.requests.begin(now, id, caller, request);
        timeline.begin_command(now, self.instance, id, request);
        let Request::Change(change) = request else {
            return;
        };
        match change {
            Change::Drain { hosts, .. }
            | Change::Undrain { hosts }
            | Change::NodeRemove { hosts } => {
                let is_drained = matches!(change, Change::Drain { .. });
                for name in node_names(hosts) {
                    self.drains.write(now, Some(id), name, is_drained);
                }
            }
            // `node down` drains a node only if the node is up.
            Change::NodeDown { hosts, .. } => {
                for name in node_names(hosts) {
                    self.drains.may_write(now, Some(id), name, true);
                }
            }
            // A reboot drains and undrains at unknown times, until `Await::Rebooted` reports that the reboot
            // is over.
            Change::Reboot { hosts, .. } => {
                for name in node_names(hosts) {
                    self.drains.may_write(now, None, name.clone(), true);
                    self.drains.may_write(now, None, name, false);
                }
            }
            Change::Configure(settings) => self.operators.add(settings),
            Change::Reservation(ReservationChange::Create(spec)) => self.reservations.add(spec),
            _ => {}
        }
    }

    pub fn end_command(
        &mut self,
        now: Time,
        timeline: &mut Timeline,
        id: CommandId,
        command: &Command,
    ) -> SimResult {
        tracing::debug!(
            "command {} ends: {:.200}",
            id.0,
            format!("{:?}", command.outcome)
        );
        let response = match &command.outcome {
            Some(Ok(response)) => response,
            Some(Err(CommandFailure::Error(error)))
                if is_refusal(error) && command.job_id.is_none() =>
            {
                self.drains.refuse(id);
                self.jobs.refuse(id.0);
                self.requests.refuse(id);
                timeline.end_command(now, id);
                return Ok(());
            }
            _ => {
                self.jobs.record_disconnect(id.0);
                return Ok(());
            }
        };
        // A forbidden cancel may succeed if its job ended long ago, as the cancel then changes nothing. If
        // the cancel does end a job, the check of that job's end fails.
        let may_be_no_op = matches!(command.request, Request::Change(Change::Cancel(_)));
        let is_allowed = may_be_no_op || !self.forbidden_commands.contains(&id);
        Invariant::Rights.require(is_allowed, || {
            let request = format!("{:?}", command.request);
            format!("uid {} was granted {request:.300}", command.user)
        })?;
        self.requests.acknowledge(now, id);
        timeline.end_command(now, id);
        if let Request::Await(Await::Rebooted { hosts }) = &command.request {
            for name in node_names(hosts) {
                self.drains.end_reboots(command.began..now, &name);
            }
        }
        let user = Viewer {
            uid: command.user,
            is_guest: command.child.is_some(),
        };
        let during = command.began..now;
        match response {
            Response::Recovery(_)
                if matches!(command.request, Request::Recover { force: true }) =>
            {
                self.kvs_history.borrow_mut().record_recovery();
                self.requests.forget_acknowledgements();
            }
            Response::Nodes(page) => {
                // A parent's view of its children's nodes may be stale.
                for node in page.items.iter().filter(|node| !node.name.contains('/')) {
                    self.drains.read(during.clone(), &node.name, node.drained)?;
                }
            }
            Response::Jobs(page) => {
                for info in &page.items {
                    self.check_job_end(now, timeline, user, info)?;
                }
            }
            Response::Job(detail) => self.check_job_end(now, timeline, user, &detail.info)?,
            Response::Ended(ended) => {
                if let Some(info) = &ended.worst {
                    self.check_job_end(now, timeline, user, info)?;
                    if command.job.as_ref().is_some_and(|job| !job.has_output_file) {
                        let had_faults = timeline
                            .faults
                            .any_node_had_fault(&(Time::ZERO..now), |_| true);
                        self.tasks
                            .check_notices(info.id, &command.received_output, had_faults)?;
                        self.tasks.check_output(info, &command.received_output)?;
                    }
                }
            }
            _ => self.drains.acknowledge(now, id),
        }
        Ok(())
    }
}
