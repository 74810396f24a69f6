//! The session's side of the [helper](crate::helper): starting it, passing calls and answers on, and its end.

use std::collections::BTreeMap;

use banyan_base::cbor;
use banyan_sched::Exit;
use bytes::Bytes;

use super::{FAILED, Output, PmiSession};
use crate::helper::{Answer, HELPER_RANK, MAX_CALL_BYTES, ToHelper};

/// The most unanswered calls of one node. With [`MAX_CALL_BYTES`] each, they take as much as the largest fence.
const MAX_CALLS: usize = 512;

/// Who waits for the answer to a call.
pub(super) enum Caller {
    /// This rank, on its `PMI_FD`.
    Rank(u32),
    /// The PMIx host's request with this id.
    Host(u64),
}

#[derive(Default)]
pub(super) struct Calls {
    helper: HelperState,
    next_id: u64,
    unanswered: BTreeMap<u64, Caller>,
    /// The start of a frame from the helper.
    input: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum HelperState {
    #[default]
    Unneeded,
    Running,
    /// It has been sent [`ToHelper::Finish`].
    Finishing,
    Exited,
}

impl PmiSession {
    /// Whether the helper has been started, and has not exited. The attempt lasts until it has.
    pub fn has_helper(&self) -> bool {
        matches!(
            self.calls.helper,
            HelperState::Running | HelperState::Finishing
        )
    }

    /// Handles the helper's exit. The helper takes the status of a spawned job that fails.
    pub fn handle_helper_exited(&mut self, exit: Exit) {
        let was_finishing = std::mem::replace(&mut self.calls.helper, HelperState::Exited)
            == HelperState::Finishing;
        match exit {
            Exit::Code(0) if was_finishing => {}
            Exit::Code(1..) => self.fail(Some(exit), "a job that it has spawned has failed".into()),
            _ => self.fail(Some(FAILED), format!("its MPI helper {exit}")),
        }
    }

    pub(super) fn call(&mut self, caller: Caller, call: Bytes) {
        let id = self.calls.next_id;
        let frame = cbor::encode_frame(&ToHelper::Call(id, call));
        if self.has_ended() || self.is_stopped {
            return self.answer(caller, Answer::Failed);
        } else if frame.len() > MAX_CALL_BYTES || self.calls.unanswered.len() == MAX_CALLS {
            self.warn(format!(
                "a node may wait for {MAX_CALLS} names and spawns at once, of {} MiB each",
                MAX_CALL_BYTES >> 20
            ));
            return self.answer(caller, Answer::Failed);
        } else if self.calls.helper == HelperState::Unneeded {
            self.calls.helper = HelperState::Running;
            self.outputs.push_back(Output::StartHelper);
        }
        self.calls.next_id += 1;
        self.calls.unanswered.insert(id, caller);
        self.outputs
            .push_back(Output::Pmi(HELPER_RANK, frame.into()));
    }

    pub(super) fn finish_helper(&mut self) {
        if self.calls.helper == HelperState::Running {
            self.calls.helper = HelperState::Finishing;
            let frame = cbor::encode_frame(&ToHelper::Finish);
            self.outputs
                .push_back(Output::Pmi(HELPER_RANK, frame.into()));
        }
    }

    pub(super) fn handle_helper_bytes(&mut self, bytes: &[u8]) {
        self.calls.input.extend_from_slice(bytes);
        while let Some((header, rest)) = self.calls.input.split_first_chunk::<4>() {
            let length = u32::from_be_bytes(*header) as usize;
            let decoded = match rest.get(..length) {
                None if length <= MAX_CALL_BYTES => return,
                frame => frame.and_then(|frame| cbor::decode::<(u64, Answer)>(frame).ok()),
            };
            let Some((id, answer)) = decoded else {
                self.calls.input = Vec::new();
                return self.fail(
                    Some(FAILED),
                    "its MPI helper has sent a malformed answer".into(),
                );
            };
            self.calls.input.drain(..size_of::<u32>() + length);
            if let Some(caller) = self.calls.unanswered.remove(&id) {
                self.answer(caller, answer);
            }
        }
    }

    fn answer(&mut self, caller: Caller, answer: Answer) {
        match caller {
            Caller::Rank(rank) => self.server.handle_answer(rank, answer),
            Caller::Host(id) => self.answer_host(id, answer),
        }
    }
}
