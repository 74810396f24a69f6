//! The calls that a parent's users make in a child, on their way through the two leaders.

use banyan_api::message::{Call, CallId, Progress, Reply};
use banyan_base::NodeId;
use banyan_sched::User;
use serde::{Deserialize, Serialize};

/// A call for a child. The client's agent repeats it on each tick until it is answered, so neither leader has
/// to remember it across a failover.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChildCall {
    /// The node of the client's agent, in the parent.
    pub origin: NodeId,
    /// Who makes the call. The user's privilege in the parent does not count in the child.
    pub user: User,
    /// The call. The parent's leader removes the child's name from [`Call::child`].
    pub call: Call,
}

/// What a child says about a [`ChildCall`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ChildAnswer {
    /// The child has the call, and is still working on it.
    Pending(CallId, Vec<Progress>),
    /// The final answer.
    Reply(Box<Reply>),
}
