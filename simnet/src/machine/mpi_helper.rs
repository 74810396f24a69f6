//! Models the MPI helper of one attempt. The job that it spawns is not simulated: it only makes the helper outlast the
//! tasks, as a real one may.

use banyan_base::cbor;
use banyan_keeper::io::Input;
use banyan_pmi::helper::{Answer, HELPER_RANK, ToHelper};
use banyan_sched::{AttemptId, Exit};

use crate::Time;
use crate::program::SPAWNED_JOB_TIME;

#[derive(Default)]
pub(super) struct MpiHelper {
    unanswered: Vec<u64>,
    exit: Option<(Time, Exit)>,
}

impl MpiHelper {
    pub fn handle_frame(&mut self, now: Time, frame: &[u8]) {
        match cbor::decode(&frame[size_of::<u32>()..]).expect("the keeper sends whole frames") {
            ToHelper::Call(id, _) => self.unanswered.push(id),
            ToHelper::Finish => {
                _ = self
                    .exit
                    .get_or_insert((now + SPAWNED_JOB_TIME, Exit::Code(0)))
            }
        }
    }

    pub fn kill(&mut self, now: Time, signal: u8) {
        self.exit = Some((now, Exit::Signal(signal)));
    }

    pub fn is_killed(&self) -> bool {
        matches!(self.exit, Some((_, Exit::Signal(_))))
    }

    pub fn next_step(&self, now: Time) -> Option<Time> {
        (!self.unanswered.is_empty())
            .then_some(now)
            .or(self.exit.map(|(time, _)| time))
    }

    /// Returns whether the helper has exited.
    pub fn advance(&mut self, now: Time, attempt: AttemptId, inputs: &mut Vec<Input>) -> bool {
        let frames = self
            .unanswered
            .drain(..)
            .map(|id| cbor::encode_frame(&(id, Answer::DONE)));
        inputs.extend(frames.map(|frame| Input::Pmi(attempt, HELPER_RANK, frame.into())));
        let exit = self.exit.filter(|&(time, _)| time <= now);
        inputs.extend(exit.map(|(_, exit)| Input::Exited(attempt, HELPER_RANK, exit)));
        exit.is_some()
    }
}
