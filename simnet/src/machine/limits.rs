//! The limits that the real drivers put on frames, and on the queues between agent and keeper.

use banyan_api::message;
use banyan_node::core::Output;
use banyan_node::driver::MAX_KEEPER_QUEUE_BYTES;
use banyan_overlay::frame::MAX_FRAME_BYTES;
use banyan_overlay::net::{Command, Lane, MAX_DATAGRAM_BYTES};

use crate::{Invariant, Node, Verdict};

/// The bytes that wait in one direction between an agent and its keeper.
#[derive(Default)]
pub(crate) struct Unread(usize);

impl Unread {
    /// Says whether there is room for the frame. Otherwise it is dropped.
    pub fn admit(&mut self, frame: &[u8]) -> bool {
        let has_room = self.0 + frame.len() <= MAX_KEEPER_QUEUE_BYTES;
        self.0 += if has_room { frame.len() } else { 0 };
        has_room
    }

    pub fn read(&mut self, frame: &[u8]) {
        self.0 -= frame.len();
    }
}

/// A real reader would close the connection, and again each time that the frame is repeated.
fn check_length(node: Node, receiver: &str, frame: &[u8], limit: usize) -> Verdict {
    Invariant::Deliverable.require(frame.len() <= limit, || {
        format!(
            "n{node} sends {} bytes {receiver}, where {limit} fit",
            frame.len()
        )
    })
}

pub(super) fn check_agent_output(node: Node, output: &Output) -> Verdict {
    match output {
        Output::Net(Command::Send(_, Lane::Datagram, frame)) => {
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

pub(super) fn check_keeper_frame(node: Node, frame: &[u8]) -> Verdict {
    check_length(node, "from its keeper", frame, MAX_FRAME_BYTES)
}
