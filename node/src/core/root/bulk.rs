//! Large changes enter the log a few at a time, so that small ones pass between them.

use std::collections::VecDeque;

use banyan_api::message::CallId;
use banyan_store::MAX_TXN_BYTES;

use super::Context;
use crate::state::Command;

/// How many may be in the log and not yet applied.
const IN_FLIGHT: usize = 3;
/// Past this many waiting, more are dropped. Their agents repeat them.
const MAX_WAITING: usize = 64;

#[derive(Default)]
pub struct Bulk {
    waiting: VecDeque<(CallId, Command)>,
    /// The indices of those in flight.
    proposed: VecDeque<u64>,
}

impl Bulk {
    /// Says whether there was room.
    pub fn push(&mut self, call: CallId, command: Command) -> bool {
        let has_room = self.waiting.len() < MAX_WAITING;
        self.waiting.extend(has_room.then_some((call, command)));
        has_room
    }

    /// No less than the bytes of keys and values that wait.
    pub fn waiting_bytes(&self) -> u64 {
        (self.waiting.len() * MAX_TXN_BYTES) as u64
    }

    /// Gives the calls that the log did not take.
    pub fn settle(&mut self, cx: &mut Context) -> Vec<CallId> {
        self.proposed.retain(|&index| index > cx.replica.applied());
        let mut dropped = Vec::new();
        while self.proposed.len() < IN_FLIGHT
            && !cx.replica.is_crowded()
            && let Some((call, command)) = self.waiting.pop_front()
        {
            match cx.propose(command) {
                true => self.proposed.push_back(cx.replica.last_index()),
                false => dropped.push(call),
            }
        }
        dropped
    }
}
