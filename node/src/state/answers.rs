//! The answers to recent changes, so that one that is sent again takes effect once.

use banyan_api::message::{CallId, Error, ErrorKind, Position, Response};
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

/// Fewer are kept where each is for many jobs.
const MAX_ANSWERS: usize = 65_536;
const MAX_MESSAGE_BYTES: usize = 1024;

type Answer = Result<Response, Error>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answers {
    by_call: OrdMap<CallId, Answer>,
    /// With the indices of their entries, oldest first.
    order: Vector<(u64, CallId)>,
    /// Their number, with an answer for many jobs counted as several.
    weight: usize,
    /// A change at or before this index may have been forgotten.
    forgotten_through: u64,
}

fn weight(answer: &Answer) -> usize {
    let Ok(Response::SubmittedAll(jobs)) = answer else {
        return 1;
    };
    1 + jobs.len() / 8 + jobs.iter().filter(|job| job.is_err()).count()
}

/// Bounds an answer that is to be remembered. A refusal may quote all that its request had.
pub fn abridge(answer: &mut Answer) {
    if let Err(Error { message, .. }) = answer
        && message.len() > MAX_MESSAGE_BYTES
    {
        let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
        let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
        *message = format!("{}...{}", &message[..head], &message[tail..]);
    }
}

impl Answers {
    pub fn get(&self, id: CallId) -> Option<&Answer> {
        self.by_call.get(&id)
    }

    /// The answer, unless the change is certainly new.
    pub fn recall(&self, id: CallId, since: Position) -> Option<Answer> {
        let unknown = "the instance no longer knows whether this request took effect; check before you repeat it";
        let is_too_old = since.0 < self.forgotten_through;
        self.get(id)
            .cloned()
            .or_else(|| is_too_old.then(|| Err(Error::new(ErrorKind::OutcomeUnknown, unknown))))
    }

    pub fn remember(&mut self, index: u64, id: CallId, answer: Answer) {
        self.weight += weight(&answer);
        self.by_call.insert(id, answer);
        self.order.push_back((index, id));
        while self.weight > MAX_ANSWERS
            && let Some((index, oldest)) = self.order.pop_front()
        {
            self.weight -= self.by_call.remove(&oldest).as_ref().map_or(0, weight);
            self.distrust_through(index);
        }
    }

    pub fn distrust_through(&mut self, index: u64) {
        self.forgotten_through = self.forgotten_through.max(index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_older_than_the_memory_is_refused_and_not_repeated() {
        let mut answers = Answers::default();
        for index in 1..=MAX_ANSWERS as u64 + 1 {
            answers.remember(index, CallId(0, index), Ok(Response::Done));
        }
        assert_eq!(
            answers.recall(CallId(0, 2), Position(0)),
            Some(Ok(Response::Done))
        );
        assert_eq!(
            answers
                .recall(CallId(0, 1), Position(0))
                .unwrap()
                .unwrap_err()
                .kind,
            ErrorKind::OutcomeUnknown
        );
        assert_eq!(answers.recall(CallId(1, 1), Position(1)), None);
    }
}
