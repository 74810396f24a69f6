//! What must hold in every run, and the records by which it is judged.

mod agents;
mod audit;
mod jobs;
mod registers;
mod settled;
mod tasks;

use std::fmt;

use banyan_api::message::{Change, ErrorKind, Query, Request, Response};
use banyan_sched::hostlist;
use banyan_store::{Op, Update, Value};

pub(crate) use self::agents::{Watch, parent_of};
use self::jobs::Jobs;
use self::registers::{Key, Registers};
pub(crate) use self::tasks::Launch;
use self::tasks::Tasks;
use crate::client::{Command, Failure, Id};
use crate::{Job, Time};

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
    /// No node runs tasks for more cores than it has.
    NoCoreTwice,
    /// Input and output have no gap and no repeat.
    WholeOutput,
    /// A job's end is that of its tasks, and only a fault of its own nodes loses it.
    TrueStatus,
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
    registers: Registers,
}

fn names(hosts: &str) -> Vec<String> {
    hostlist::expand(hosts).unwrap_or_default()
}

impl Ledger {
    pub fn begin(&mut self, now: Time, id: Id, request: &Request, job: Option<&Job>) {
        if let Some(job) = job {
            self.jobs.submit(id.0, job.clone());
        }
        let Request::Change(change) = request else {
            return;
        };
        match change {
            Change::Store(Update::Commit(txn)) => {
                for op in &txn.ops {
                    if let Op::Put(key, value) = op {
                        self.registers.write(
                            now,
                            Some(id),
                            Key::Stored(key.clone()),
                            Some(value.clone()),
                        )
                    }
                }
            }
            Change::Drain { hosts, .. }
            | Change::Undrain { hosts }
            | Change::NodeRemove { hosts } => {
                let value = matches!(change, Change::Drain { .. }).then(Default::default);
                for name in names(hosts) {
                    self.registers
                        .write(now, Some(id), Key::Drain(name), value.clone());
                }
            }
            Change::NodeDown { hosts, .. } => {
                for name in names(hosts) {
                    // It drains a node only if that is up, so its answer promises nothing.
                    self.registers.write(
                        now,
                        None,
                        Key::Drain(name.clone()),
                        Some(Default::default()),
                    );
                    self.jobs.harmed.insert(name);
                }
            }
            Change::Cancel(jobs) | Change::Signal { jobs, .. } => {
                self.jobs.disturbed.extend(jobs.iter().map(|job| job.id))
            }
            Change::Submit(_) | Change::Store(_) => {}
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
                if error.kind == ErrorKind::Refused && command.job_id.is_none() =>
            {
                self.registers.refuse(id);
                self.jobs.refuse(id.0);
                return Ok(());
            }
            _ => return Ok(()),
        };
        match (&command.request, response) {
            (Request::Query(Query::Get(key)), Response::Value { value, .. }) => {
                let value = &value.as_ref().and_then(|value| match value {
                    Value::Inline(bytes) => Some(bytes.clone()),
                    _ => None,
                });
                self.registers
                    .read(command.began..now, &Key::Stored(key.clone()), value)
            }
            (_, Response::Nodes(page)) => page.items.iter().try_for_each(|node| {
                let value = node.drained.then(Default::default);
                self.registers
                    .read(command.began..now, &Key::Drain(node.name.clone()), &value)
            }),
            (_, Response::Jobs(page)) => page
                .items
                .iter()
                .try_for_each(|info| self.jobs.observe(info, &self.tasks)),
            (_, Response::Ended(ended)) => ended.worst.iter().try_for_each(|info| {
                self.jobs.observe(info, &self.tasks)?;
                let receives_output = command.job.as_ref().is_some_and(|job| !job.to_file);
                if receives_output {
                    self.tasks.check_output(info, &command.transcript)
                } else {
                    Ok(())
                }
            }),
            _ => {
                self.registers.acknowledge(now, id);
                Ok(())
            }
        }
    }
}
