//! An instance's links to its parent and its children.
//!
//! Two linked instances share nothing but messages. The sender queues each message in its replicated state,
//! where it stays until the receiver has committed it to its own log. So each message is applied once and in
//! order, whichever node leads on either side.

mod calls;
mod inventory;
mod join;
mod leave;
mod messages;
mod views;

use std::net::SocketAddr;

use banyan_api::federation::FederationChange;
use banyan_sched::{DelegationAction, DelegationId, JobFact, LinkId, User};
use serde::{Deserialize, Serialize};

pub use self::calls::check_call_to_child;
pub use self::inventory::{Liveness, NodeStatus, PeerView, PeerViews};
pub use self::join::{LinkCheck, LinkRequest};
use crate::State;
use crate::answers::Answer;
use crate::links::{LinkStage, MessageBatch};

/// A change to one link, which the leader proposes as a [`Command::Link`](crate::Command::Link).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LinkStep {
    /// The parent has accepted this instance's link request, or the request has failed for this reason.
    #[serde(rename = "Verdict")]
    Response(Result<(), String>),
    /// The other instance has acknowledged this many messages, and has sent this batch.
    #[serde(rename = "Read")]
    Receive(u64, MessageBatch),
    /// The other instance's voters now have these addresses.
    Moved(Vec<SocketAddr>),
    /// The child has been silent for the whole grace period of these delegations, so they count as lost.
    #[serde(rename = "Lose")]
    LoseDelegations(Vec<DelegationId>),
    /// The parent has been silent for too long, so its jobs that have not started are given back to it.
    #[serde(rename = "GiveBack")]
    ReturnToParent,
    /// The parent has been silent for `node_grace`, so its foreground jobs have lost their clients and
    /// are ended.
    #[serde(rename = "Forsake")]
    Abandon,
    /// The child has said that it allows calls.
    AllowCalls,
    /// Ends the link. The flag says whether the other instance has ended it too.
    #[serde(rename = "Sever")]
    Disconnect(bool),
}

impl State {
    /// The addresses of the voters. Other instances try these addresses to find this instance's leader.
    pub fn voter_addresses(&self) -> Vec<SocketAddr> {
        let address = |node| Some(self.nodes.contact(node)?.address);
        self.nodes.voters().iter().filter_map(address).collect()
    }

    pub(crate) fn change_federation(&mut self, user: User, change: FederationChange) -> Answer {
        match change {
            FederationChange::Invite { secret, lifetime } => self.invite(secret, lifetime),
            FederationChange::Join(join_options) => self.join_parent(user, *join_options),
            FederationChange::Leave { force } => self.leave_parent(force),
            FederationChange::Drop { name, force } => self.drop_child(&name, force),
        }
    }

    pub(crate) fn apply_link_step(&mut self, id: LinkId, step: LinkStep) {
        let Some(link) = self.federation.links.get_mut(&id) else {
            return;
        };
        match step {
            LinkStep::Response(response) => self.handle_link_response(id, response),
            LinkStep::Receive(acked, batch) => {
                link.outbox.ack(acked);
                self.handle_message_batch(id, batch);
            }
            LinkStep::Moved(addresses) => link.addresses = addresses,
            LinkStep::LoseDelegations(lost) => self.lose_delegations(id, lost, JobFact::ChildLost),
            LinkStep::ReturnToParent => self.return_remote_jobs(id),
            LinkStep::Abandon => self.abandon_remote_jobs(id),
            LinkStep::AllowCalls => self.record_allowed_calls(id),
            LinkStep::Disconnect(is_mutual) => self.disconnect(id, is_mutual),
        }
    }

    pub(crate) fn apply_delegation_step(&mut self, step: DelegationAction) {
        let takes_jobs = |id: LinkId| {
            let link = self.federation.links.get(&id);
            id == LinkId::LOCAL || link.is_some_and(|link| link.stage == LinkStage::Joined)
        };
        if let DelegationAction::Delegate(plan) = &step
            && !plan.parts.iter().all(|piece| takes_jobs(piece.part.link))
        {
            return;
        }
        self.jobs
            .apply_delegation_action(self.stamp, &self.settings.rules, step);
    }
}
