//! Calls that wait for a condition. The leader keeps each for as long as the client's agent repeats it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Error, ShutdownMode};
use banyan_base::NodeId;
use banyan_protocol::ToAgent;
use banyan_sched::JobId;

use super::queries::LeaderView;
use super::wait_condition::WaitCondition;
use crate::leader::context::Context;
use crate::leader::council::reconfigurer::ServiceMoves;
use crate::leader::jobs::observing;
use crate::sending::Answer;

/// A call that is not repeated in this time is dropped. Agents repeat their calls on every tick.
const WAITER_TTL: Duration = Duration::from_secs(4);
/// A call that reads much of the history does so in steps. It yields to the agent's other work for this long
/// between two steps.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// The most waiting calls of the administrator, and of each other user.
const MAX_WAITERS: usize = 65_536;
const MAX_USER_WAITERS: usize = 4096;

struct Waiter {
    origin: NodeId,
    restricted_uid: Option<u32>,
    condition: WaitCondition,
    renewed: Instant,
    owes_progress: bool,
}

#[derive(Default)]
pub struct Waiters(BTreeMap<CallId, Waiter>);

impl Waiters {
    fn conditions(&self) -> impl DoubleEndedIterator<Item = &WaitCondition> {
        self.0.values().map(|waiter| &waiter.condition)
    }

    pub fn condition_mut(&mut self, id: CallId) -> Option<&mut WaitCondition> {
        Some(&mut self.0.get_mut(&id)?.condition)
    }

    pub fn add(
        &mut self,
        now: Instant,
        id: CallId,
        origin: NodeId,
        restricted_uid: Option<u32>,
        condition: WaitCondition,
    ) -> Result<(), Error> {
        let limit = restricted_uid.map_or(MAX_WAITERS, |_| MAX_USER_WAITERS);
        let is_own = |waiter: &&Waiter| waiter.restricted_uid == restricted_uid;
        if self.0.len() >= limit && self.0.values().filter(is_own).count() >= limit {
            return Err(Error::refused(format!(
                "{limit} of your requests are waiting already"
            )));
        }
        let waiter = Waiter {
            origin,
            restricted_uid,
            condition,
            renewed: now,
            owes_progress: true,
        };
        self.0.insert(id, waiter);
        Ok(())
    }

    /// Handles the repeat of a call. Returns whether the call is already waiting.
    pub fn renew(&mut self, now: Instant, id: CallId, origin: NodeId) -> bool {
        let Some(waiter) = self.0.get_mut(&id) else {
            return false;
        };
        (waiter.origin, waiter.renewed, waiter.owes_progress) = (origin, now, true);
        true
    }

    /// Returns whether the call was waiting.
    pub fn withdraw(&mut self, id: CallId) -> bool {
        self.0.remove(&id).is_some()
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.0.retain(|_, waiter| now < waiter.renewed + WAITER_TTL);
    }

    pub fn handle_job_changed(&mut self, job: JobId) {
        for waiter in self.0.values_mut() {
            if let WaitCondition::JobsEnded(job_wait) = &waiter.condition {
                waiter.owes_progress |= (job_wait.is_attached || job_wait.is_observing)
                    && job_wait.active.contains(&job);
            }
        }
    }

    pub fn handle_ended(&mut self, cx: &Context, job: JobId) {
        for waiter in self.0.values_mut() {
            if let WaitCondition::JobsEnded(job_wait) = &mut waiter.condition {
                job_wait.handle_ended(cx, job);
            }
        }
    }

    /// The requested moves of services. Of two calls for one service, the one with the lower id goes first.
    pub fn service_moves(&self) -> ServiceMoves {
        let moves = self.conditions().filter_map(|condition| match *condition {
            WaitCondition::MoveService(service, node) => Some((service, node)),
            _ => None,
        });
        moves.rev().collect()
    }

    /// Whether any call waits for a link to another instance.
    pub fn any_awaits_link(&self) -> bool {
        self.conditions()
            .any(|condition| matches!(condition, WaitCondition::Link(_)))
    }

    /// The modes of the shutdowns that clients are waiting for.
    pub fn shutdowns(&self) -> impl Iterator<Item = ShutdownMode> {
        self.conditions().filter_map(|condition| match *condition {
            WaitCondition::Shutdown(mode) => Some(mode),
            _ => None,
        })
    }

    /// Answers the calls for a shutdown whose mode `should_answer` picks.
    pub fn answer_shutdowns(
        &mut self,
        cx: &mut Context,
        should_answer: impl Fn(ShutdownMode) -> bool,
        result: &Answer,
    ) {
        let is_picked = |_: &CallId, waiter: &mut Waiter| match waiter.condition {
            WaitCondition::Shutdown(mode) => should_answer(mode),
            _ => false,
        };
        for (id, waiter) in self.0.extract_if(.., is_picked) {
            cx.reply(waiter.origin, id, result.clone());
        }
    }

    /// Answers the calls whose conditions hold. If a call has yielded while reading the history, returns when
    /// to run this method again.
    pub fn answer(&mut self, cx: &mut Context, view: &mut LeaderView) -> Option<Instant> {
        self.0.retain(|&id, waiter| {
            if let Some(result) = waiter.condition.poll_result(cx, view) {
                cx.reply(waiter.origin, id, result);
                return false;
            }
            if std::mem::take(&mut waiter.owes_progress) {
                let mut progress = waiter.condition.progress(cx, view);
                if let WaitCondition::JobsEnded(wait) = &waiter.condition
                    && let Some(&job) = wait.active.first().filter(|_| wait.is_observing)
                {
                    let old_keepers = view.presence.old_keepers();
                    progress.extend(observing::renew(cx, job, id, waiter.origin, old_keepers));
                }
                cx.send_to_agents(waiter.origin, ToAgent::Pending(id, progress));
            }
            true
        });
        let has_yielded = |waiter: &Waiter| matches!(&waiter.condition, WaitCondition::JobsEnded(wait) if wait.has_yielded);
        self.0.values().any(has_yielded).then(|| cx.now + YIELD_FOR)
    }
}
