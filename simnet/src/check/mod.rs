//! What must hold in every run, and the records by which it is judged.

mod agents;
mod attempts;
mod audit;
mod causes;
mod copies;
mod drains;
mod ends;
mod faults;
mod feed;
mod history;
mod jobs;
mod links;
mod model;
mod quotas;
mod replicas;
mod requests;
mod rights;
mod settled;
mod stays;
mod store;
mod tasks;
mod timeline;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use banyan_api::message::{Await, Change, ErrorKind, Request, Response};
use banyan_api::settings::Settings;
use banyan_sched::hostlist;

pub(crate) use self::agents::{Watch, parent_of};
use self::drains::Drains;
pub(crate) use self::faults::Fault;
pub(crate) use self::history::History;
use self::jobs::Jobs;
pub(crate) use self::model::{Sight, Write};
use self::requests::Requests;
use self::rights::Operators;
pub(crate) use self::rights::check_privacy;
use self::stays::Stays;
use self::tasks::Tasks;
pub(crate) use self::tasks::{Cores, Launch};
pub(crate) use self::timeline::Timeline;
use crate::client::{Command, Failure, Id};
use crate::{Node, Site, Time, name_of};

/// A promise of Banyan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// The tree has no loop, and no node more than twice the fanout in children.
    TreeShape,
    /// A term has one leader, and a service's epoch one owner.
    OneOwner,
    /// All copies of the log give the same state after the same entry.
    SameState,
    /// What was acknowledged stays so, and a read sees it.
    NothingLost,
    /// A request takes effect once, and a task of an attempt starts once.
    OnlyOnce,
    /// On each node a job's tasks follow a prolog that has succeeded, and one epilog follows each prolog.
    Bracketed,
    /// A job starts only when its holds, the queue, its dependency and its array's throttle allow.
    InTurn,
    /// No node runs tasks for more cores or memory than it has, and the log gives out nothing twice.
    NoCoreTwice,
    /// Input and output have no gap and no repeat.
    WholeOutput,
    /// A watch or a follower sees every change once and in order.
    WholeWatch,
    /// After a fence, every rank reads what the others put before it.
    WholeFence,
    /// No blob is served damaged, and every voter has those that are needed.
    WholeBlobs,
    /// A job's end is that of its tasks, unless a request, its time limit or a fault of its own nodes
    /// has ended it.
    TrueStatus,
    /// No user changes another's job, or does what only an operator or the administrator may.
    Rights,
    /// No user is sent another's command, directory or environment.
    Privacy,
    /// No user stores more than a quota allows.
    WithinQuota,
    /// No frame is longer than its link takes.
    Deliverable,
    /// A machine that runs on a copied disk takes no node's rank, and draws no node from its council.
    NotDisplaced,
    /// Once faults stop there is one tree, all views are equal, and every job ends.
    Recovery,
}

impl Invariant {
    pub(crate) fn broken(self, detail: impl Into<String>) -> Violation {
        Violation {
            invariant: self,
            detail: detail.into(),
        }
    }

    pub(crate) fn require(self, holds: bool, detail: impl FnOnce() -> String) -> Verdict {
        if holds {
            Ok(())
        } else {
            Err(self.broken(detail()))
        }
    }
}

/// A broken promise. It ends the run.
#[derive(Clone, PartialEq, thiserror::Error)]
#[error("{invariant:?}: {detail}")]
pub struct Violation {
    /// Which.
    pub invariant: Invariant,
    /// How.
    pub detail: String,
}

/// As a test that returns one prints it this way.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The result of anything that lets time pass.
pub type Verdict<T = ()> = Result<T, Violation>;

/// What clients asked and were told, and what tasks really did. It never looks inside an agent.
#[derive(Default)]
pub(crate) struct Ledger {
    pub jobs: Jobs,
    pub tasks: Tasks,
    pub stays: Stays,
    /// The errands that are under way write to it as well.
    pub history: Rc<RefCell<History>>,
    pub has_damaged_blobs: bool,
    site: Site,
    drains: Drains,
    requests: Requests,
    operators: Operators,
    /// The commands that must fail, as their users lack the right.
    forbidden: BTreeSet<Id>,
}

/// Without the children that they are in, as no two machines have one name.
pub(crate) fn names(hosts: &str) -> Vec<String> {
    let paths = hostlist::expand(hosts).unwrap_or_default();
    paths
        .iter()
        .flat_map(|path| path.rsplit('/').next())
        .map(str::to_owned)
        .collect()
}

/// The machine that an instance knows by this name, unless that is in a child.
fn machine_called(name: &str) -> Option<Node> {
    name.strip_prefix('n')?.parse().ok()
}

impl Ledger {
    pub fn new(site: Site, settings: &Settings) -> Self {
        let mut ledger = Self {
            site,
            ..Self::default()
        };
        ledger.operators.add(settings);
        ledger
    }

    /// The node may be drained from now on. Any other that is must have been asked to be.
    pub fn expect_drain(&mut self, now: Time, node: Node, is_drained: bool) {
        self.drains.write(now, None, name_of(node), is_drained);
    }

    pub fn begin(&mut self, timeline: &mut Timeline, id: Id, command: &Command) {
        let (now, request) = (command.began, &command.request);
        if let Some(job) = &command.job {
            self.jobs.submit(now, id.0, command.user, job.clone());
        }
        let caller = self.operators.caller(command.user);
        if caller.may_not(request, |job| self.jobs.owner_of(job)) {
            self.forbidden.insert(id);
            return;
        }
        self.requests.begin(now, id, caller, request);
        timeline.begin(now, self.site, id, request);
        let Request::Change(change) = request else {
            return;
        };
        match change {
            Change::Drain { hosts, .. }
            | Change::Undrain { hosts }
            | Change::NodeRemove { hosts } => {
                let is_drained = matches!(change, Change::Drain { .. });
                for name in names(hosts) {
                    self.drains.write(now, Some(id), name, is_drained);
                }
            }
            // It drains a node only if that is up.
            Change::NodeDown { hosts, .. } => {
                for name in names(hosts) {
                    self.drains.may_write(now, Some(id), name, true);
                }
            }
            // It drains and undrains in its own time, until `Await::Rebooted` says that it is over.
            Change::Reboot { hosts, .. } => {
                for name in names(hosts) {
                    self.drains.may_write(now, None, name.clone(), true);
                    self.drains.may_write(now, None, name, false);
                }
            }
            Change::Configure(settings) => self.operators.add(settings),
            _ => {}
        }
    }

    pub fn end(
        &mut self,
        now: Time,
        timeline: &mut Timeline,
        id: Id,
        command: &Command,
    ) -> Verdict {
        tracing::debug!(
            "command {} ends: {:.200}",
            id.0,
            format!("{:?}", command.outcome)
        );
        let response = match &command.outcome {
            Some(Ok(response)) => response,
            Some(Err(Failure::Error(error)))
                if matches!(error.kind, ErrorKind::Refused | ErrorKind::Denied)
                    && command.job_id.is_none() =>
            {
                self.drains.refuse(id);
                self.jobs.refuse(id.0);
                self.requests.refuse(id);
                timeline.answer(now, id);
                return Ok(());
            }
            _ => {
                self.jobs.hang_up(id.0);
                return Ok(());
            }
        };
        // Cancelling a job that has long ended changes nothing. Any other would end for no reason.
        let may_be_idle = matches!(command.request, Request::Change(Change::Cancel(_)));
        Invariant::Rights.require(may_be_idle || !self.forbidden.contains(&id), || {
            format!(
                "uid {} was granted {:.300}",
                command.user,
                format!("{:?}", command.request)
            )
        })?;
        self.requests.acknowledge(now, id);
        timeline.answer(now, id);
        if let Request::Await(Await::Rebooted { hosts }) = &command.request {
            (names(hosts).iter())
                .for_each(|name| self.drains.end_reboots(command.began..now, name));
        }
        match response {
            Response::Recovery(_)
                if matches!(command.request, Request::Recover { force: true }) =>
            {
                self.history.borrow_mut().recover();
                self.requests.distrust();
                Ok(())
            }
            // A parent's view of its children's nodes may be stale.
            Response::Nodes(page) => page
                .items
                .iter()
                .filter(|node| !node.name.contains('/'))
                .try_for_each(|node| {
                    self.drains
                        .read(command.began..now, &node.name, node.drained)
                }),
            Response::Jobs(page) => page
                .items
                .iter()
                .try_for_each(|info| self.observe(now, timeline, command.user, info)),
            Response::Job(detail) => self.observe(now, timeline, command.user, &detail.info),
            Response::Ended(ended) => ended.worst.iter().try_for_each(|info| {
                self.observe(now, timeline, command.user, info)?;
                let receives_output = command.job.as_ref().is_some_and(|job| !job.to_file);
                if receives_output {
                    self.tasks.check_output(info, &command.transcript)
                } else {
                    Ok(())
                }
            }),
            _ => {
                self.drains.acknowledge(now, id);
                Ok(())
            }
        }
    }
}
