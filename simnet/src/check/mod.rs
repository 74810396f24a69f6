//! What must hold in every run, and the records by which it is judged.

mod agents;
mod audit;
mod copies;
mod drains;
mod feed;
mod history;
mod jobs;
mod model;
mod settled;
mod stays;
mod store;
mod tasks;

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use banyan_api::message::{Change, ErrorKind, Request, Response};
use banyan_sched::hostlist;

pub(crate) use self::agents::{Watch, parent_of};
use self::drains::Drains;
pub(crate) use self::history::History;
use self::jobs::Jobs;
pub(crate) use self::model::{Sight, Write};
use self::stays::Stays;
use self::tasks::Tasks;
pub(crate) use self::tasks::{Cores, Launch};
use crate::client::{Command, Failure, Id};
use crate::{Job, Node, Time, name_of};

/// A promise of Banyan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// The tree has no loop, and no node more than twice the fanout in children.
    TreeShape,
    /// A term has one leader, and a service's epoch one owner.
    OneOwner,
    /// What was acknowledged stays so, and a read sees it.
    NothingLost,
    /// A request takes effect once, and a task of an attempt starts once.
    OnlyOnce,
    /// On each node a job's tasks follow a prolog that has succeeded, and one epilog follows each prolog.
    Bracketed,
    /// A job starts only when its dependency and its array's throttle allow.
    InTurn,
    /// No node runs tasks for more cores than it has, and the log gives out nothing twice.
    NoCoreTwice,
    /// Input and output have no gap and no repeat.
    WholeOutput,
    /// A watch or a follower sees every change once and in order.
    WholeWatch,
    /// After a fence, every rank reads what the others put before it.
    WholeFence,
    /// No blob is served damaged, and every voter has those that are needed.
    WholeBlobs,
    /// A job's end is that of its tasks, and only a fault of its own nodes loses it.
    TrueStatus,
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
    drains: Drains,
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

impl Ledger {
    /// The node may be drained from now on. Any other that is must have been asked to be.
    pub fn expect_drain(&mut self, now: Time, node: Node, is_drained: bool) {
        self.drains.write(now, None, name_of(node), is_drained);
    }

    pub fn begin(&mut self, now: Time, id: Id, request: &Request, job: Option<&Job>) {
        if let Some(job) = job {
            self.jobs.submit(id.0, job.clone());
        }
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
            Change::NodeDown { hosts, .. } => {
                for name in names(hosts) {
                    // It drains a node only if that is up, so its answer promises nothing.
                    self.drains.write(now, None, name, true);
                }
            }
            Change::Reboot { hosts, .. } => {
                for name in names(hosts) {
                    // It drains and undrains in its own time.
                    self.drains.write(now, None, name.clone(), true);
                    self.drains.write(now, None, name, false);
                }
            }
            Change::Cancel(jobs) | Change::Signal { jobs, .. } => {
                self.jobs.disturbed.extend(jobs.iter().map(|job| job.id))
            }
            Change::ReleaseNodes { job, .. } => _ = self.jobs.shrunk.insert(job.id),
            Change::Submit(_)
            | Change::SubmitAll { .. }
            | Change::Hold { .. }
            | Change::Amend { .. }
            | Change::Queue { .. }
            | Change::Configure(_)
            | Change::Cron(_)
            | Change::Store(_)
            | Change::Kin(_) => {}
        }
    }

    pub fn end(&mut self, now: Time, id: Id, command: &Command) -> Verdict {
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
                return Ok(());
            }
            _ => return Ok(()),
        };
        match response {
            Response::Recovery(_)
                if matches!(command.request, Request::Recover { force: true }) =>
            {
                self.history.borrow_mut().recover();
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
                .try_for_each(|info| self.jobs.observe(info, &self.tasks)),
            Response::Ended(ended) => ended.worst.iter().try_for_each(|info| {
                self.jobs.observe(info, &self.tasks)?;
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
