//! What the replicated state records about links and invitations.

mod outbox;

use std::net::SocketAddr;
use std::sync::Arc;

use banyan_api::federation::{MAX_ADDRESSES, Secret};
use banyan_overlay::InstanceId;
use banyan_sched::{JobId, LinkId, Profile, Rules, Stamp, User};
use banyan_store::Hash;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

pub use self::outbox::{MAX_BATCH_BYTES, MessageBatch, Outbox};
use crate::invariant::ensure;

/// The most disconnected links that are kept when a new link is added.
const MAX_DISCONNECTED: usize = 64;

/// The replicated state of this instance's links and invitations.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Federation {
    pub(crate) version: u64,
    pub(crate) links: OrdMap<LinkId, Link>,
    pub(crate) invitations: Vector<Invitation>,
    /// The ids of the parent, its parent, and so on.
    pub(crate) ancestors: Vec<InstanceId>,
}

/// This instance's end of a link to its parent or to one child.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    pub(crate) name: String,
    pub(crate) secret: Secret,
    #[serde(rename = "terms")]
    pub(crate) child_policy: Option<ChildPolicy>,
    pub(crate) stage: LinkStage,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) outbox: Outbox,
    #[serde(rename = "read")]
    pub(crate) received: u64,
    pub(crate) nodes: Arc<Vec<Arc<Profile>>>,
    #[serde(rename = "census")]
    pub(crate) inventory_version: u64,
    /// The job that the child runs in, if it is a subinstance. That may be a job of this instance.
    #[serde(rename = "host")]
    pub(crate) enclosing_job: Option<JobId>,
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub(crate) allows_calls: bool,
}

impl Link {
    /// The name that the parent has for the child.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The secret that each end must prove that it knows when the two connect.
    pub fn secret(&self) -> Secret {
        self.secret
    }

    /// What the parent may do here. Present exactly if the other end is the parent.
    pub fn child_policy(&self) -> Option<&ChildPolicy> {
        self.child_policy.as_ref()
    }

    /// Whether the parent's users may call the child, and depend on its jobs. The parent records this only
    /// once both ends have cluster version 2, so neither end gets a message that it cannot read.
    pub fn allows_calls(&self) -> bool {
        self.allows_calls
    }

    /// Where the link is in its life.
    pub fn stage(&self) -> &LinkStage {
        &self.stage
    }

    /// The last known addresses of the other instance's voters.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// The messages that the other instance has not acknowledged.
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// How many of the other instance's messages have been applied.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The nodes that the child offers, sorted by name. In the parent, each name starts with the child's
    /// name, as in `child/n1`.
    pub fn nodes(&self) -> &Arc<Vec<Arc<Profile>>> {
        &self.nodes
    }

    /// The version of `nodes`: how many messages the child had sent, up to and including the last one that
    /// changed `nodes`.
    pub fn inventory_version(&self) -> u64 {
        self.inventory_version
    }
}

/// What a child lets its parent do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChildPolicy {
    /// The user who runs the child's agents. Unless that is root, the child runs only this user's jobs.
    pub(crate) owner: User,
    /// Whether the parent's jobs may run as root, or in root's group.
    pub(crate) allows_root: bool,
    /// The partitions that the parent's jobs may use. Empty means all.
    pub(crate) partitions: Vec<String>,
}

/// Where a link is in its life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LinkStage {
    /// This instance is asking to become a child. The secret is the invitation's.
    #[serde(rename = "Applying")]
    Requesting(Secret),
    /// The parent may delegate jobs to the child.
    Joined,
    /// No new jobs are delegated. The link ends when the jobs on it have ended.
    Leaving,
    /// The link has ended.
    #[serde(rename = "Severed")]
    Disconnected {
        /// Whether the other instance is known to have ended the link too.
        is_mutual: bool,
        /// If the link ended before it was ever joined: the reason.
        refusal: Option<String>,
    },
}

impl Link {
    pub(crate) fn new(
        name: String,
        secret: Secret,
        child_policy: Option<ChildPolicy>,
        stage: LinkStage,
        addresses: &[SocketAddr],
    ) -> Self {
        Self {
            name,
            secret,
            child_policy,
            stage,
            addresses: addresses.iter().copied().take(MAX_ADDRESSES).collect(),
            outbox: Outbox::default(),
            received: 0,
            nodes: Arc::default(),
            inventory_version: 0,
            enclosing_job: None,
            allows_calls: false,
        }
    }

    /// Whether the other end is the parent.
    pub fn is_parent(&self) -> bool {
        self.child_policy.is_some()
    }

    /// Whether the link has been joined, and has not ended.
    pub fn is_live(&self) -> bool {
        matches!(self.stage, LinkStage::Joined | LinkStage::Leaving)
    }

    /// Whether the link has ended.
    pub fn is_disconnected(&self) -> bool {
        matches!(self.stage, LinkStage::Disconnected { .. })
    }
}

impl Federation {
    /// Grows with each new link and invitation. A link's id is the version that added it.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The links. The latest disconnected ones are kept, so that their other ends can learn that the link has
    /// ended.
    pub fn links(&self) -> &OrdMap<LinkId, Link> {
        &self.links
    }

    /// The invitations. The latest used or expired ones are kept, so that a refusal can give the reason.
    pub fn invitations(&self) -> &Vector<Invitation> {
        &self.invitations
    }

    /// The link to the parent, from the link request until it is disconnected.
    pub fn parent(&self) -> Option<(LinkId, &Link)> {
        let mut links = self.links.iter().map(|(&id, link)| (id, link));
        links.find(|(_, link)| link.is_parent() && !link.is_disconnected())
    }

    /// The live links to the children.
    pub fn children(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        let links = self.links.iter().map(|(&id, link)| (id, link));
        links.filter(|(_, link)| !link.is_parent() && link.is_live())
    }

    /// What this instance lets its parent do, if it has one.
    pub(crate) fn child_policy(&self) -> Option<&ChildPolicy> {
        self.parent()?.1.child_policy.as_ref()
    }

    /// The live link to the child with this name.
    pub(crate) fn find_child(&self, name: &str) -> Option<LinkId> {
        let mut children = self.children();
        children.find_map(|(id, link)| (link.name == name).then_some(id))
    }

    pub(crate) fn find_invitation(&self, secret: Secret) -> Option<&Invitation> {
        let mut invitations = self.invitations.iter();
        invitations.find(|issued| issued.secret == secret)
    }

    /// Whether any link, live or not, has this secret.
    pub(crate) fn has_link_secret(&self, secret: Secret) -> bool {
        self.links.values().any(|link| link.secret == secret)
    }

    /// Adds a link, and forgets the oldest disconnected ones beyond [`MAX_DISCONNECTED`].
    pub(crate) fn add_link(&mut self, link: Link) -> LinkId {
        let mut disconnected = Vec::from_iter(self.links.keys().copied());
        disconnected.retain(|id| self.links[id].is_disconnected());
        for old in &disconnected[..disconnected.len().saturating_sub(MAX_DISCONNECTED)] {
            self.links.remove(old);
        }
        self.version += 1;
        self.links.insert(LinkId(self.version), link);
        LinkId(self.version)
    }

    /// Whether the parent was offered this partition by name.
    pub(crate) fn offers_partition(&self, partition: &str) -> bool {
        let offered = self.child_policy().map(|policy| &policy.partitions);
        offered.is_some_and(|names| names.iter().any(|name| name == partition))
    }

    /// Recomputes which partitions the children's nodes are in, after a change of the rules.
    pub(crate) fn apply_rules(&mut self, rules: &Rules) {
        for id in Vec::from_iter(self.children().map(|(id, _)| id)) {
            for node in Arc::make_mut(&mut self.links[&id].nodes) {
                *node = Arc::new(Profile::clone(node).for_parent(node.name.clone(), rules));
            }
        }
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let is_parent = |link: &&Link| link.is_parent() && !link.is_disconnected();
        ensure(
            self.links.values().filter(is_parent).count() <= 1,
            "the instance has several parents",
        )?;
        ensure(
            self.links.keys().all(|id| id.0 <= self.version),
            "a link has an id that was never given out",
        )?;
        self.outboxes().try_for_each(Outbox::check_invariants)
    }

    fn outboxes(&self) -> impl Iterator<Item = &Outbox> {
        self.links.values().map(|link| &link.outbox)
    }

    /// The job environments that unacknowledged messages refer to.
    pub(crate) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.outboxes().flat_map(Outbox::environments)
    }
}

/// A parent's permission for one instance to join it as a child.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// The secret that the joining instance must prove that it knows.
    pub secret: Secret,
    /// The invitation expires when either the wall clock or the instance's uptime reaches its value here.
    /// Neither is enough alone: the wall clock may be set back, and the uptime stands still while the whole
    /// instance is down.
    pub(crate) expires: Stamp,
    /// Once the invitation has been used: the secret of the link that it created.
    pub(crate) spent_on: Option<Secret>,
}

impl Invitation {
    pub(crate) fn has_expired(&self, now: Stamp) -> bool {
        now.wall >= self.expires.wall || now.uptime >= self.expires.uptime
    }
}
