//! The replicated state: what every replica computes by applying the log's entries. Start with [`State`],
//! and with [`Command`] for what the entries can say. This crate does no I/O.
//!
//! The parts of the state, such as [`NodeTable`] and [`Crontab`], keep their own indices and counters, and do
//! not depend on [`State`]. The rules that span several parts are in `apply`, or for links in [`federation`].
//! The answers to clients' queries are built in `views`.

// The tests of the history share a file with its benchmark, which names this crate.
#[cfg(test)]
extern crate self as banyan_state;

pub mod access;
mod account_edits;
mod answers;
mod apply;
mod blobs;
mod command;
mod council;
mod crontab;
mod deletion;
mod describe;
mod drains;
mod drop_reason;
mod event_log;
mod event_text;
pub mod federation;
mod history;
mod hook_review;
mod idempotency;
mod invariant;
mod job_events;
pub mod links;
mod listing;
mod mail;
mod node_reason;
mod nodes;
mod output;
mod pages;
mod quotas;
mod reboots;
mod report;
mod state;
mod storage;
mod stored_change;
mod usage;
mod usage_sampling;
mod vectors;
mod views;

pub use blobs::{BlobReadError, BlobResult, Fetch};
pub use command::{Command, EndedShares, Entry, LaunchStep};
pub use council::{Council, RaftMember, Service, ServiceOwner};
pub use crontab::Crontab;
pub use deletion::OutputDeletion;
pub use describe::{JobDescriber, ViewContext};
pub use drains::{Drain, DrainUntil};
pub use event_log::{ClusterEvent, ClusterEventLog};
pub use event_text::job_notices;
pub use history::{
    History, HistoryEviction, HistorySegment, JobIdSet, JobRecord, PackedIds, SegmentEdit,
    SegmentEviction,
};
pub use mail::{Mail, MailQueue, MailTrouble, MemberCounts, RequestUse};
pub use node_reason::{NodeFact, NodeReason};
pub use nodes::{HealthReports, JoinCheck, NodeRecord, NodeTable, NodeUp};
pub use reboots::{Reboot, RebootStep};
pub use state::{State, StateEffect};
pub use storage::StorageStatus;
pub use usage::{MachineLevels, UsageArchive};
pub use views::TreeParents;
