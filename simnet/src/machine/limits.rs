//! The limits that the real drivers put on frames, and on the queues between agent and keeper.

use banyan_agent::Output;
use banyan_api::message;
use banyan_base::cbor::MAX_FRAME_BYTES;
use banyan_overlay::net::{Channel, Command, MAX_DATAGRAM_BYTES};
use banyan_protocol::MAX_KEEPER_QUEUE_BYTES;

use crate::{Invariant, Node, SimResult};

/// The bytes that wait in one direction between an agent and its keeper.
#[derive(Default)]
pub(crate) struct QueuedBytes(usize);

impl QueuedBytes {
    /// Counts the frame and returns true if it fits in the queue. On false, the caller must drop the frame.
    pub fn try_enqueue(&mut self, frame: &[u8]) -> bool {
        let has_room = self.0 + frame.len() <= MAX_KEEPER_QUEUE_BYTES;
        self.0 += if has_room { frame.len() } else { 0 };
        has_room
    }

    pub fn dequeue(&mut self, frame: &[u8]) {
        self.0 -= frame.len();
    }
}

/// An oversized frame is a violation: a real reader would close the connection, and would do so again
/// each time that the frame is resent.
fn check_length(node: Node, receiver: &str, frame: &[u8], limit: usize) -> SimResult {
    let length = frame.len();
    Invariant::Deliverable.require(length <= limit, || {
        format!("n{node} sends {length} bytes {receiver}, where {limit} fit")
    })
}

pub(super) fn check_agent_output(node: Node, output: &Output) -> SimResult {
    match output {
        Output::Net(Command::Send(_, Channel::Datagram, frame)) => {
            check_length(node, "in a datagram", frame, MAX_DATAGRAM_BYTES)
        }
        Output::Net(Command::Send(_, _, frame)) => {
            check_length(node, "to a peer", frame, MAX_FRAME_BYTES)
        }
        Output::Keeper(frame) => check_length(node, "to its keeper", frame, MAX_FRAME_BYTES),
        Output::Client(_, frame) | Output::ClientIfRoom(_, frame) => {
            check_length(node, "to a client", frame, message::MAX_FRAME_BYTES)
        }
        _ => Ok(()),
    }
}

pub(super) fn check_keeper_frame(node: Node, frame: &[u8]) -> SimResult {
    check_length(node, "from its keeper", frame, MAX_FRAME_BYTES)
}

pub(crate) fn check_client_frame(node: Node, frame: &[u8]) -> SimResult {
    check_length(node, "from a client", frame, message::MAX_FRAME_BYTES)
}
