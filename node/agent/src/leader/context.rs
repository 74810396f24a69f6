//! The context through which the leader's parts read the state, propose entries and send messages.

use std::collections::VecDeque;
use std::time::Instant;

use banyan_api::message::{CallId, Error, LogPosition, MAX_FRAME_BYTES, Reply};
use banyan_base::{NodeId, NodeSet, cbor};
use banyan_overlay::{Contact, Destination, PeerId, net};
use banyan_protocol::{BULK_BYTES, Direct, Routed, RoutedToKeeper, ToAgent};
use banyan_raft::{MemberChange, Replica};
use banyan_sched::{Attempt, AttemptId, JobId, LaunchId, Stamp};
use banyan_state::{Command, Entry, State};
use banyan_store::{Hash, Lookup};
use bytes::Bytes;

use crate::address_book::AddressBook;
use crate::io::Output;
use crate::sending::{Answer, Overlay, SendRouted};
use crate::store::{Blobs, SnapshotSync};

/// The parts of the agent that the leader borrows while one of its methods runs.
pub struct Context<'a> {
    pub now: Instant,
    pub stamp: Stamp,
    /// When this agent began to lead.
    pub leading_since: Instant,
    pub state: &'a State,
    /// Whether the instance runs inside a job, of Banyan's or of Slurm's.
    pub is_inside_job: bool,
    /// The nodes whose agents are of release 0.1.
    pub old_agents: NodeSet,
    pub replica: &'a mut Replica,
    pub overlay: &'a mut Overlay,
    pub addresses: &'a AddressBook,
    pub blobs: &'a mut Blobs,
    pub snapshot_sync: &'a mut SnapshotSync,
    pub outputs: &'a mut VecDeque<Output>,
}

impl<'a> Context<'a> {
    /// The job's current attempt.
    pub fn attempt_of(&self, job: JobId) -> Option<&'a Attempt> {
        self.state.jobs().get(job)?.0.attempt()
    }

    /// The agents that hold replicas. A founder that was never heard from is left out.
    pub fn replica_peers(&self) -> impl Iterator<Item = PeerId> + use<'a> {
        let members = self.state.council().members().values();
        members.filter_map(|member| member.peer)
    }

    /// Looks a blob up, and starts to fetch it if it is not in the cache.
    pub fn blob(&mut self, hash: Hash) -> Lookup<Bytes> {
        self.blobs.get(self.now, hash)
    }

    fn encode_entry(&self, command: Command) -> Bytes {
        let stamp = self.stamp;
        cbor::encode(&Entry { stamp, command })
    }

    /// Returns whether the log accepted the proposal. If so, the entry is applied unless this leader is
    /// deposed first.
    pub fn propose(&mut self, command: Command) -> bool {
        self.replica.propose(self.encode_entry(command))
    }

    pub fn propose_member_change(&mut self, change: MemberChange, peer: Option<PeerId>) -> bool {
        let entry = self.encode_entry(Command::Council(change, peer));
        self.replica.propose_change(change, entry)
    }

    /// Answers the call `id`, which the agent of the node `to` has forwarded.
    pub fn reply(&mut self, to: NodeId, id: CallId, mut result: Answer) {
        if self.old_agents.contains(to)
            && let Ok(response) = &mut result
        {
            response.fit_to_version_1();
        }
        let reply = Reply {
            id,
            position: LogPosition(self.state.index()),
            version: self.state.version(),
            result,
            tickets: Vec::new(),
        };
        let payload = cbor::encode(&Routed::Agent(ToAgent::Reply(Box::new(reply))));
        if payload.len() > MAX_FRAME_BYTES {
            let refusal = format!(
                "the answer would take {} bytes, and at most {MAX_FRAME_BYTES} can be sent",
                payload.len()
            );
            return self.reply(to, id, Err(Error::refused(refusal)));
        }
        let is_bulk = payload.len() > BULK_BYTES;
        self.overlay
            .send_encoded(Destination::Nodes(to.into()), payload, is_bulk);
    }

    /// Only for connections to other instances. The overlay manages all other connections.
    pub fn push_net_command(&mut self, command: net::Command) {
        self.outputs.push_back(Output::Net(command));
    }

    pub fn send_direct(&mut self, to: Contact, message: Direct) {
        self.overlay.send_direct(self.now, to, message);
    }

    pub fn send_to_agents(&mut self, nodes: impl Into<NodeSet>, message: ToAgent) {
        self.overlay.send_to_agents(nodes, message);
    }

    /// Sends as control traffic, which does not wait behind large messages.
    pub fn send_to_keepers(&mut self, nodes: impl Into<NodeSet>, message: RoutedToKeeper) {
        self.overlay.send_to_keepers(nodes, &message, false);
    }

    pub fn send_clean_up(&mut self, nodes: NodeSet, launch: LaunchId) {
        let message = RoutedToKeeper::CleanUp(self.state.fencing_token(), launch);
        self.send_to_keepers(nodes, message);
    }

    pub fn send_forget(&mut self, nodes: NodeSet, attempt: AttemptId) {
        let message = RoutedToKeeper::Forget(self.state.fencing_token(), attempt);
        self.send_to_keepers(nodes, message);
    }
}

/// Tracks the proposals of one part of the leader, so that the part can wait until they are applied. Work
/// that comes up meanwhile is batched into its next proposal.
#[derive(Default)]
pub struct InFlight {
    last_index: u64,
}

impl InFlight {
    pub fn is_idle(&self, cx: &Context) -> bool {
        cx.replica.applied() >= self.last_index
    }

    /// Makes [`Self::is_idle`] false until every entry that has been proposed so far is applied.
    pub fn track_proposed(&mut self, cx: &Context) {
        self.last_index = cx.replica.last_index();
    }

    pub fn propose(&mut self, cx: &mut Context, command: Command) -> bool {
        let is_accepted = cx.propose(command);
        if is_accepted {
            self.track_proposed(cx);
        }
        is_accepted
    }
}
