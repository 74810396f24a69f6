//! What the leader's parts act through.

use std::collections::VecDeque;
use std::time::Instant;

use banyan_kvs::{MemberChange, Replica};
use banyan_overlay::{Contact, Overlay, PeerId, RankSet, frame, net};
use banyan_sched::{AttemptId, LaunchId, Stamp};

use crate::core::Output;
use crate::core::book::AddressBook;
use crate::core::post::Post;
use crate::core::store::Blobs;
use crate::protocol::{Direct, ForKeeper};
use crate::state::{Command, Entry, State};

pub struct Context<'a> {
    pub now: Instant,
    pub stamp: Stamp,
    pub state: &'a State,
    /// Whether the instance runs inside a job, of Banyan's or of Slurm's.
    pub is_enclosed: bool,
    pub replica: &'a mut Replica,
    pub overlay: &'a mut Overlay<Direct>,
    pub book: &'a AddressBook,
    pub blobs: &'a mut Blobs,
    pub to_self: &'a mut Vec<Direct>,
    pub outputs: &'a mut VecDeque<Output>,
}

impl Context<'_> {
    /// Says whether the log took it. If so, it is applied unless this leader falls first.
    pub fn propose(&mut self, command: Command) -> bool {
        self.replica.propose(frame::encode(&Entry {
            stamp: self.stamp,
            command,
        }))
    }

    pub fn propose_change(&mut self, change: MemberChange, peer: Option<PeerId>) -> bool {
        let command = Command::Council(change, peer);
        self.replica.propose_change(
            change,
            frame::encode(&Entry {
                stamp: self.stamp,
                command,
            }),
        )
    }

    /// The holder may be the leader itself.
    pub fn tell_holder(&mut self, to: Contact, message: Direct) {
        if to.peer == self.overlay.contact().peer {
            self.to_self.push(message);
        } else {
            self.overlay.send_direct(self.now, to, message);
        }
    }

    /// For connections to other instances. All others are the overlay's.
    pub fn tell_network(&mut self, command: net::Command) {
        self.outputs.push_back(Output::Net(command));
    }

    pub fn order_dismiss(&mut self, ranks: RankSet, launch: LaunchId) {
        let order = ForKeeper::Dismiss(self.state.authority(), launch);
        self.overlay.tell_keepers(ranks, &order, false);
    }

    pub fn order_forget(&mut self, ranks: RankSet, attempt: AttemptId) {
        self.overlay.tell_keepers(
            ranks,
            &ForKeeper::Forget(self.state.authority(), attempt),
            false,
        );
    }
}

/// Keeps one concern to one entry at a time. What comes up meanwhile shares the next.
#[derive(Default)]
pub struct Gate {
    index: u64,
}

impl Gate {
    pub fn is_open(&self, cx: &Context) -> bool {
        cx.replica.applied() >= self.index
    }

    /// Closes until all that has been proposed is applied.
    pub fn close(&mut self, cx: &Context) {
        self.index = cx.replica.last_index();
    }

    pub fn propose(&mut self, cx: &mut Context, command: Command) -> bool {
        let is_taken = cx.propose(command);
        if is_taken {
            self.close(cx);
        }
        is_taken
    }
}
