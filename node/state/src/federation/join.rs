//! How a link begins: the parent makes an invitation, the child sends a [`LinkRequest`] with it, and the
//! parent accepts or refuses the child.

use std::net::SocketAddr;
use std::time::Duration;

use banyan_api::federation::{JoinOptions, MAX_ADDRESSES, MAX_INVITATION_LIFETIME, Secret};
use banyan_api::message::Error;
use banyan_overlay::InstanceId;
use banyan_sched::units::format_duration;
use banyan_sched::{ChildName, ClusterVersion, JobId, LinkId, Stamp, User};
use serde::{Deserialize, Serialize};

use super::messages::PeerMessage;
use crate::State;
use crate::answers::{Answer, ChangeResult};
use crate::links::{ChildPolicy, Invitation, Link, LinkStage};

/// The most children of one instance.
const MAX_CHILDREN: usize = 256;
/// The most invitations that are remembered, whether open, used or expired.
const MAX_INVITATIONS: usize = 256;
/// The most ancestors that an instance can have. Each ancestor prefixes a node's name with a child's name,
/// and at this depth the result still fits in a hostlist.
pub const MAX_DEPTH: usize = 5;

/// An instance's request to become a child. The instance sends it after proving that it knows the
/// invitation's secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkRequest {
    /// What the parent is to call the child.
    name: String,
    /// The secret of the new link.
    secret: Secret,
    instance: Option<InstanceId>,
    /// How many levels of children the requesting instance has below it.
    depth: usize,
    /// The job that the requesting instance runs in, if it is a subinstance.
    #[serde(rename = "host")]
    enclosing_job: Option<JobId>,
    /// The addresses of the requesting instance's voters.
    pub addresses: Vec<SocketAddr>,
}

/// The result of checking a [`LinkRequest`] that is not refused.
#[derive(Debug, PartialEq)]
pub enum LinkCheck {
    /// The same request has been accepted before.
    AlreadyChild,
    /// The requesting instance would be accepted.
    Allowed,
}

fn check_name(name: &str) -> Result<(), String> {
    ChildName::try_from(name.to_owned()).map(drop)
}

impl State {
    pub(super) fn invite(&mut self, secret: Secret, lifetime: Duration) -> Answer {
        if lifetime > MAX_INVITATION_LIFETIME {
            let longest = format_duration(MAX_INVITATION_LIFETIME);
            return Err(Error::refused(format!(
                "an invitation lasts at most {longest}"
            )));
        }
        let (now, invitations) = (self.stamp, &mut self.federation.invitations);
        if invitations.len() == MAX_INVITATIONS {
            let spent = invitations.iter().position(|invitation| {
                invitation.spent_on.is_some() || invitation.has_expired(now)
            });
            let full = || Error::refused(format!("{MAX_INVITATIONS} invitations are open already"));
            invitations.remove(spent.ok_or_else(full)?);
        }
        let expires = Stamp {
            wall: now.wall.after(lifetime),
            uptime: now.uptime + lifetime,
        };
        invitations.push_back(Invitation {
            secret,
            expires,
            spent_on: None,
        });
        self.federation.version += 1;
        Ok(ChangeResult::Addresses(self.voter_addresses()))
    }

    pub(super) fn join_parent(&mut self, owner: User, options: JoinOptions) -> Answer {
        let JoinOptions {
            invitation,
            addresses,
            name,
            secret,
            allows_root,
            partitions,
            allows_calls,
        } = options;
        check_name(&name).map_err(Error::refused)?;
        self.find_partitions(&partitions)?;
        if self.federation.find_invitation(invitation).is_some() {
            return Err(Error::refused(
                "this instance made that invitation, and joining itself would be a cycle",
            ));
        } else if let Some((_, link)) = self.federation.parent() {
            return Err(Error::refused(format!(
                "this instance has a parent already, which knows it as {}; `banyan instance leave` ends that",
                link.name
            )));
        } else if self.version() >= ClusterVersion::V2 && self.federation.has_link_secret(secret) {
            // The parent would mistake the new link for the old one, and continue the old message count.
            return Err(Error::refused(
                "an earlier link had the same secret; each join needs a new one",
            ));
        } else if !(1..=MAX_ADDRESSES).contains(&addresses.len()) {
            return Err(Error::refused(format!(
                "an invitation has from 1 to {MAX_ADDRESSES} addresses"
            )));
        }
        let child_policy = ChildPolicy {
            owner,
            allows_root,
            partitions,
        };
        let stage = LinkStage::Requesting(invitation);
        let link = Link {
            allows_calls: allows_calls && self.version() >= ClusterVersion::V2,
            ..Link::new(name, secret, Some(child_policy), stage, &addresses)
        };
        let id = self.federation.add_link(link);
        Ok(ChangeResult::Link { id, running: 0 })
    }

    /// The request to send to the parent at the other end of `link`.
    pub fn link_request(&self, link: &Link, enclosing_job: Option<JobId>) -> LinkRequest {
        let children = self.federation.children();
        let nodes = children.flat_map(|(_, child)| child.nodes.iter());
        let depths = nodes.map(|node| node.name.matches('/').count());
        LinkRequest {
            name: link.name.clone(),
            secret: link.secret,
            instance: self.instance,
            enclosing_job,
            depth: depths.max().unwrap_or(0),
            addresses: self.voter_addresses(),
        }
    }

    /// Checks whether the requesting instance may become a child. The error says why not. A refusal does
    /// not use up the invitation.
    pub fn check_link_request(
        &self,
        now: Stamp,
        invitation: Secret,
        request: &LinkRequest,
    ) -> Result<LinkCheck, String> {
        let (federation, name) = (&self.federation, &request.name);
        let invitation = federation.find_invitation(invitation);
        let invitation = invitation.ok_or("the invitation is no longer known")?;
        let is_above = |id| self.instance == Some(id) || federation.ancestors.contains(&id);
        let refusal = match invitation.spent_on {
            Some(secret) if secret == request.secret => return Ok(LinkCheck::AlreadyChild),
            Some(_) => "the invitation has been used, and works only once".into(),
            None if invitation.has_expired(now) => "the invitation has expired".into(),
            None if request.instance.is_none_or(is_above) => {
                "it is below this instance already, so joining it would make a cycle".into()
            }
            None if federation.find_child(name).is_some() => {
                format!("the name {name} is in use there; choose another --name")
            }
            None if federation.has_link_secret(request.secret) => {
                "the link's secret is in use".into()
            }
            None if federation.ancestors.len().saturating_add(request.depth) >= MAX_DEPTH => {
                format!("a hierarchy has at most {} levels", MAX_DEPTH + 1)
            }
            None if federation.children().count() >= MAX_CHILDREN => {
                format!("it is at its limit of {MAX_CHILDREN} children")
            }
            None => return check_name(name).map(|()| LinkCheck::Allowed),
        };
        Err(refusal)
    }

    pub(crate) fn accept_child(&mut self, invitation: Secret, request: LinkRequest) {
        if self.check_link_request(self.stamp, invitation, &request) != Ok(LinkCheck::Allowed) {
            return;
        }
        let LinkRequest { name, secret, .. } = request;
        let invitations = self.federation.invitations.iter_mut();
        for spent in invitations.filter(|issued| issued.secret == invitation) {
            spent.spent_on = Some(secret);
        }
        let id = self.federation.add_link(Link {
            enclosing_job: request.enclosing_job,
            ..Link::new(name, secret, None, LinkStage::Joined, &request.addresses)
        });
        self.queue_peer_message(id, &PeerMessage::Ancestors(self.self_and_ancestors()));
    }

    pub(super) fn handle_link_response(&mut self, id: LinkId, response: Result<(), String>) {
        let is_requesting = |link: &&mut Link| matches!(link.stage, LinkStage::Requesting(_));
        if let Some(link) = self.federation.links.get_mut(&id).filter(is_requesting) {
            link.stage = match response {
                Ok(()) => LinkStage::Joined,
                Err(refusal) => LinkStage::Disconnected {
                    is_mutual: false,
                    refusal: Some(refusal),
                },
            };
            self.send_inventory();
        }
    }

    /// Records this instance's ancestors, and tells its children. Concurrent joins can form a cycle or make
    /// the hierarchy too deep. That is detected here, and ends the link to the parent.
    pub(super) fn handle_ancestors(&mut self, parent: LinkId, ancestors: Vec<InstanceId>) {
        if self.version() >= ClusterVersion::V2 && ancestors == self.federation.ancestors {
            self.resend_details(parent);
        }
        let is_cycle = self.instance.is_some_and(|id| ancestors.contains(&id));
        if is_cycle || ancestors.len() > MAX_DEPTH {
            return self.disconnect(parent, false);
        }
        self.federation.ancestors = ancestors;
        self.send_ancestors();
    }

    /// Tells the children their ancestors. A child takes a repeat for a sign that its parent's cluster version
    /// has risen. A message of its own could not say that, as it would make a child of release 0.1 end the
    /// link.
    pub(crate) fn send_ancestors(&mut self) {
        for child in Vec::from_iter(self.federation.children().map(|(id, _)| id)) {
            self.queue_peer_message(child, &PeerMessage::Ancestors(self.self_and_ancestors()));
        }
    }

    fn self_and_ancestors(&self) -> Vec<InstanceId> {
        [self.instance.as_slice(), &self.federation.ancestors].concat()
    }
}
