//! The requests and views for joining one instance to another, which becomes its parent.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use banyan_sched::{ClusterVersion, Dependency};
use serde::{Deserialize, Serialize};

use crate::cron::CronChange;
use crate::message::{Change, Query, Request};

/// The longest name of a child.
pub const MAX_NAME_BYTES: usize = banyan_sched::ChildName::MAX_BYTES;
/// The most addresses that are kept for reaching another instance.
pub const MAX_ADDRESSES: usize = 8;
/// The longest time for which an invitation can be valid.
pub const MAX_INVITATION_LIFETIME: Duration = Duration::from_secs(30 * 86_400);

/// The secret of an invitation or a link. The client generates it, as applying a log entry must be
/// deterministic.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "serde_bytes")] pub [u8; 32]);

impl Secret {
    /// A new random secret.
    #[cfg(feature = "client")]
    pub fn generate() -> Result<Self, getrandom::Error> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map(|()| Self(bytes))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// A change to an instance's parent or children. Unless noted, the response is
/// [`Response::Link`](crate::message::Response::Link).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum FederationChange {
    /// Lets one instance that knows `secret` join as a child. The response is
    /// [`Response::Addresses`](crate::message::Response::Addresses).
    Invite { secret: Secret, lifetime: Duration },
    /// Asks another instance to become this one's parent.
    Join(Box<JoinOptions>),
    /// Takes no more jobs from the parent, and ends the link once the parent's jobs that run here have ended.
    /// With `force`, those jobs are ended now.
    Leave { force: bool },
    /// Like `Leave`, but from the parent's side, for the child with this name.
    Drop { name: String, force: bool },
}

/// Which parent to join, and what that parent may do in this instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinOptions {
    /// The secret of the invitation.
    pub invitation: Secret,
    /// The addresses of the parent's voters.
    pub addresses: Vec<SocketAddr>,
    /// What the parent is to call this instance.
    pub name: String,
    /// A new secret for the link, which the two instances share from then on.
    pub secret: Secret,
    /// Whether the parent's jobs may run as uid 0.
    pub allows_root: bool,
    /// The partitions that the parent's jobs may use. Empty means all.
    pub partitions: Vec<String>,
    /// Whether the parent's users may [call](crate::Client::in_child) this instance, and depend on its jobs.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub allows_calls: bool,
}

impl Request {
    /// Whether the request joins with `allows_calls`, or has a dependency on a child's job.
    pub(crate) fn has_new_link_terms(&self) -> bool {
        let is_new = |dependency: &Option<Dependency>| {
            (dependency.as_ref()).is_some_and(|list| list.version() > ClusterVersion::V1)
        };
        match self {
            Self::Change(Change::Federation(FederationChange::Join(join))) => join.allows_calls,
            Self::Change(Change::Submit(job) | Change::Cron(CronChange::Add(_, job))) => {
                is_new(&job.deferral.dependency)
            }
            Self::Change(Change::SubmitAll { jobs, .. }) => {
                jobs.iter().any(|job| is_new(&job.deferral.dependency))
            }
            Self::Change(Change::Update { update, .. }) => is_new(&update.dependency),
            Self::Query(Query::Trial(job)) => is_new(&job.deferral.dependency),
            _ => false,
        }
    }
}

/// An instance's parent and children.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FederationInfo {
    /// The link to the parent. Its `name`, `nodes` and `cores` describe this instance, not the parent.
    pub parent: Option<LinkInfo>,
    /// The links to the children, sorted by name.
    pub children: Vec<LinkInfo>,
}

/// The link between a child and its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkInfo {
    /// The child's name.
    pub name: String,
    /// Whether the other end answers.
    pub state: LinkState,
    /// Whether the link will end once the parent's jobs in the child have ended.
    pub leaving: bool,
    /// How many nodes the child offers, including those of its own children.
    pub nodes: u32,
    /// How many cores those nodes have.
    pub cores: u64,
    /// How many of the parent's jobs wait in the child.
    pub pending: u64,
    /// How many of the parent's jobs run in the child.
    pub running: u64,
}

/// Whether the other instance of a link answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    /// The other instance's leader has been heard from recently.
    Up,
    /// The other instance's leader has been silent for too long.
    Unreachable,
}
