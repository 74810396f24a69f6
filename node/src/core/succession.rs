//! Whether to join a council that was recovered from a copy of this agent's own.
//!
//! The copy may be the last survivor, or an old backup on a test host. So an agent goes over only
//! when its own council is silent, and no log that it can find holds anything that the recovered
//! one lacks. Otherwise the two sides refuse each other until an administrator gives one up.

use std::time::Instant;

use banyan_api::message::{CallId, Error, Response};
use banyan_kvs::{MemberId, Position};
use banyan_overlay::{Contact, Generation, Origin, Rival};
use tracing::warn;

use super::Core;
use crate::protocol::Direct;

/// For this many beats an agent asks its own voters before it leaves them.
const ASKING_BEATS: u32 = 3;
/// A recovery at another address than the voter's own may be a test on a copy. To join it, an agent
/// must have been without a leader for this many beats. That is less than the least default grace.
const LEADERLESS_BEATS: u32 = 20;
/// A holder of the log that has a leader dials its rivals this often, for `doctor` to know of them.
const VISIT_EVERY_BEATS: u32 = 5;

/// Counts beats rather than time, as an agent that was paused has learnt nothing.
#[derive(Default)]
pub struct Succession {
    /// The latest recovered generation that is in reach.
    successor: Option<Successor>,
    /// Beats since this agent last had a sign that its own council lives.
    silent_beats: u32,
    beats: u32,
}

struct Successor {
    generation: Generation,
    origin: Option<Origin>,
    /// Beats since it was first met.
    beats: u32,
    /// Whether another holder has shown a log that must not be given up for it.
    is_opposed: bool,
}

impl Successor {
    /// Whether a copy of the log of `generation` is safe to set aside. The very member that was
    /// recovered is not: if it still has its log, then the recovery was made on a copy.
    fn replaces(&self, generation: Generation, member: MemberId, end: Position) -> bool {
        let covers = |origin: Origin| {
            let Origin { term, index, .. } = origin;
            origin.generation == generation
                && origin.member != member.0
                && end <= Position { index, term }
        };
        end.index == 0 || self.origin.is_some_and(covers)
    }
}

impl Core {
    /// The agent goes over only here, so that it never leaves for a council that has since gone.
    pub(super) fn handle_rival(&mut self, now: Instant, rival: &Rival) {
        let (own, theirs) = (self.memory.generation, &rival.greeting);
        if theirs.generation <= own {
            return;
        }
        let succession = &mut self.succession;
        succession
            .successor
            .take_if(|known| known.generation < theirs.generation);
        let successor = succession.successor.get_or_insert(Successor {
            generation: theirs.generation,
            origin: None,
            beats: 0,
            is_opposed: false,
        });
        if successor.generation != theirs.generation {
            return;
        }
        successor.origin = successor.origin.or(theirs.origin);
        let is_voter = |holder: Contact| {
            let mut voters = self.memory.council.iter();
            voters.any(|voter| (voter.peer, voter.address) == (holder.peer, holder.address))
        };
        let patience = match successor.origin {
            Some(origin) if is_voter(origin.holder) => ASKING_BEATS,
            _ => LEADERLESS_BEATS,
        };
        let is_due = successor.beats > ASKING_BEATS && succession.silent_beats > patience;
        if theirs.abandoned == Some(own) {
            warn!("an administrator has given this council up; joining the recovered one");
            self.join_successor(now, Some(own));
        } else if is_due && !self.overlay.is_attached() && self.is_log_replaced() {
            warn!("the instance has been recovered; joining it again");
            self.join_successor(now, None);
        }
    }

    /// Another holder of this generation's log has said where its copy ends.
    pub(super) fn handle_holder(&mut self, member: MemberId, end: Position) {
        if let Some(successor) = &mut self.succession.successor
            && !successor.replaces(self.memory.generation, member, end)
        {
            successor.is_opposed = true;
            self.succession.silent_beats = 0;
        }
    }

    pub(super) fn handle_leader_answer(&mut self) {
        self.succession.silent_beats = 0;
    }

    pub(super) fn beat_succession(&mut self, now: Instant) {
        let (succession, overlay) = (&mut self.succession, &mut self.overlay);
        let is_attached = overlay.is_attached();
        succession.beats = succession.beats.wrapping_add(1);
        succession.silent_beats = match is_attached {
            true => 0,
            false => succession.silent_beats.saturating_add(1),
        };
        if !is_attached
            || (self.log.is_some() && succession.beats.is_multiple_of(VISIT_EVERY_BEATS))
        {
            overlay.visit_rivals(now);
        }
        succession.successor.take_if(|known| {
            (overlay.rivals()).all(|rival| rival.greeting.generation != known.generation)
        });
        let Some(successor) = &mut succession.successor else {
            return;
        };
        successor.beats = successor.beats.saturating_add(1);
        if !is_attached {
            for voter in self.known_holders() {
                let join = Direct::Join(Box::new(self.applicant()));
                self.overlay.send_direct(now, voter, join);
            }
        }
    }

    /// Whether nothing yet speaks against this holder's joining the recovered council. An election
    /// would then only make entries that keep it from doing so.
    pub(super) fn expects_to_be_replaced(&self) -> bool {
        let successor = self.succession.successor.as_ref();
        successor.is_some_and(|successor| !successor.is_opposed) && self.is_log_replaced()
    }

    /// The administrator's word. It spreads in the greetings of all agents that have followed it.
    pub(super) fn handle_abandon(&mut self, now: Instant, call: CallId) {
        let result = if self.succession.successor.is_some() {
            warn!("giving this council up, as the administrator has asked");
            self.join_successor(now, Some(self.memory.generation));
            Ok(Response::Done)
        } else {
            Err(Error::refused(format!(
                "{} has met no council that was recovered from its own; run this on a node of the side to give up, as `banyan doctor` says",
                self.name
            )))
        };
        self.clients.answer(call, result);
    }

    /// For `doctor`.
    pub(super) fn describe_rivals(&self) -> Vec<String> {
        let describe = |Rival { address, greeting }: &Rival| {
            let name = greeting.name.escape_debug();
            if greeting.generation > self.memory.generation {
                format!(
                    "it refuses {name} at {address}, whose council was recovered from a copy of the log; stop that side and empty its state directories, or give this side up with `banyan recover --abandon`"
                )
            } else {
                format!(
                    "it refuses {name} at {address}, which stays with the council from before the recovery; give that side up with `banyan recover --abandon` there, or stop this side and empty its state directories"
                )
            }
        };
        self.overlay.rivals().map(describe).collect()
    }

    /// Whether the successor has all that this agent's log has, if it holds one.
    fn is_log_replaced(&self) -> bool {
        self.succession.successor.as_ref().is_some_and(|successor| {
            self.log.as_ref().is_none_or(|log| {
                successor.replaces(self.memory.generation, log.replica.id(), log.replica.end())
            })
        })
    }

    fn join_successor(&mut self, now: Instant, abandoned: Option<Generation>) {
        let successor = self.succession.successor.take();
        if let Some((instance, successor)) = self.memory.instance.zip(successor) {
            self.discard_log(now, "the council has been recovered without it");
            self.set_origin(successor.origin);
            self.belong_to(now, instance, successor.generation, abandoned);
        }
    }
}
