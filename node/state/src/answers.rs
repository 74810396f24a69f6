//! The answers to recent changes, kept so that a change which is sent again takes effect only once.

use std::net::SocketAddr;

use banyan_api::message::{CallId, Error, ErrorKind, LogPosition, Response};
use banyan_sched::{EditRefusal, JobId, LinkId};
use banyan_store::Applied;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

use crate::invariant::ensure;

/// The limit on the total [`weight`] of the cached answers. Most answers weigh 1.
const MAX_ANSWERS: usize = 65_536;
const MAX_MESSAGE_BYTES: usize = 1024;

pub type Answer = Result<ChangeResult, Error>;

/// The result of a successful change, as checkpoints store it. Each variant becomes the [`Response`] of the
/// same name. All other responses are never stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ChangeResult {
    Done,
    Submitted {
        id: JobId,
        nodes: String,
        skipped: String,
    },
    SubmittedAll(Vec<Result<JobId, String>>),
    CronEntry(u64),
    Addresses(Vec<SocketAddr>),
    Link {
        id: LinkId,
        running: u64,
    },
    Applied(Applied),
    AccountsEdited(Option<EditRefusal>),
}

impl From<ChangeResult> for Response {
    fn from(result: ChangeResult) -> Self {
        match result {
            ChangeResult::Done => Self::Done,
            ChangeResult::Submitted { id, nodes, skipped } => {
                Self::Submitted { id, nodes, skipped }
            }
            ChangeResult::SubmittedAll(results) => Self::SubmittedAll(results),
            ChangeResult::CronEntry(id) => Self::CronEntry(id),
            ChangeResult::Addresses(voters) => Self::Addresses(voters),
            ChangeResult::Link { id, running } => Self::Link { id, running },
            ChangeResult::AccountsEdited(refusal) => Self::AccountsEdited(refusal),
            ChangeResult::Applied(applied) => Self::Applied(applied),
        }
    }
}

/// Remembers the answers to the latest changes, by call id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AnswerCache {
    by_call: OrdMap<CallId, Answer>,
    /// The log index and call id of each cached answer, oldest first.
    order: Vector<(u64, CallId)>,
    /// The total [`weight`] of the cached answers.
    weight: usize,
    /// The answer to a change at or before this log index may have been evicted.
    forgotten_through: u64,
}

/// An answer weighs 1, except that the answer to a submission of many jobs weighs
/// 1 + jobs / 8 + refused jobs.
fn weight(answer: &Answer) -> usize {
    let Ok(ChangeResult::SubmittedAll(results)) = answer else {
        return 1;
    };
    1 + results.len() / 8 + results.iter().filter(|result| result.is_err()).count()
}

/// Cuts the middle out of a long error message before it is cached. A refusal may quote its whole request.
pub fn truncate_message(answer: &mut Answer) {
    if let Err(Error { message, .. }) = answer
        && message.len() > MAX_MESSAGE_BYTES
    {
        let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
        let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
        *message = format!("{}...{}", &message[..head], &message[tail..]);
    }
}

impl AnswerCache {
    pub fn get(&self, id: CallId) -> Option<&Answer> {
        self.by_call.get(&id)
    }

    /// Returns `None` if the change is certainly new, and so may be applied. Otherwise returns the cached
    /// answer, or `OutcomeUnknown` if any answer to a change after the log position `since` may have been
    /// evicted.
    pub fn check_duplicate(&self, id: CallId, since: LogPosition) -> Option<Answer> {
        let unknown = "the instance no longer knows whether this request took effect; check before you repeat it";
        let is_too_old = since.0 < self.forgotten_through;
        self.get(id)
            .cloned()
            .or_else(|| is_too_old.then(|| Err(Error::new(ErrorKind::OutcomeUnknown, unknown))))
    }

    pub fn insert(&mut self, index: u64, id: CallId, answer: Answer) {
        self.weight += weight(&answer);
        self.by_call.insert(id, answer);
        self.order.push_back((index, id));
        while self.weight > MAX_ANSWERS
            && let Some((index, oldest)) = self.order.pop_front()
        {
            self.weight -= self.by_call.remove(&oldest).as_ref().map_or(0, weight);
            self.forget_through(index);
        }
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        let count = self.by_call.len();
        ensure(
            count == self.order.len(),
            "the cached answers and their order differ",
        )?;
        ensure(
            (count..=MAX_ANSWERS).contains(&self.weight),
            "the weight of the cached answers is wrong",
        )
    }

    /// From now on, a change that has no cached answer gets `OutcomeUnknown` if it may have been applied at
    /// or before `index`.
    pub fn forget_through(&mut self, index: u64) {
        self.forgotten_through = self.forgotten_through.max(index);
    }
}

#[cfg(test)]
mod tests {
    use banyan_base::cbor;

    use super::*;

    #[test]
    fn a_result_is_encoded_like_the_response_that_format_1_stored() {
        let results = [
            ChangeResult::Done,
            ChangeResult::Submitted {
                id: JobId(1),
                nodes: "n1".into(),
                skipped: "n2".into(),
            },
            ChangeResult::SubmittedAll(vec![Ok(JobId(1)), Err("refused".into())]),
            ChangeResult::CronEntry(1),
            ChangeResult::Addresses(vec![([192, 0, 2, 1], 1).into()]),
            ChangeResult::Link {
                id: LinkId(1),
                running: 2,
            },
            ChangeResult::Applied(Applied::Unmet(1)),
        ];
        for result in results {
            assert_eq!(cbor::encode(&result), cbor::encode(&Response::from(result)));
        }
    }

    #[test]
    fn a_change_older_than_the_cache_is_refused_and_not_repeated() {
        let mut answer_cache = AnswerCache::default();
        for index in 1..=MAX_ANSWERS as u64 + 1 {
            answer_cache.insert(index, CallId(0, index), Ok(ChangeResult::Done));
        }
        assert_eq!(
            answer_cache.check_duplicate(CallId(0, 2), LogPosition(0)),
            Some(Ok(ChangeResult::Done))
        );
        assert_eq!(
            answer_cache
                .check_duplicate(CallId(0, 1), LogPosition(0))
                .unwrap()
                .unwrap_err()
                .kind,
            ErrorKind::OutcomeUnknown
        );
        assert_eq!(
            answer_cache.check_duplicate(CallId(1, 1), LogPosition(1)),
            None
        );
    }
}
