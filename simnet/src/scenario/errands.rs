//! Random uses of the store.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::kvs::Freshness;
use banyan_api::message::{Await, ErrorKind, Request, Upkeep};
use banyan_store::{CHUNK_BYTES, Condition, MAX_INLINE_BYTES, Op, Scope, Txn, Value};
use bytes::Bytes;
use fastrand::Rng;

use crate::agenda::up_to;
use crate::{ADMINISTRATOR, Errand, Failure, Id, Net, Node, Uid, Verdict, noise, secs};

const KEYS: [&str; 4] = ["a/1", "a/2", "b/1", "b/2"];
const PREFIXES: [&str; 3] = ["a/", "b/", "many/"];
/// Enough keys for an index of several nodes.
const MANY: usize = 80;
/// The most revisions that a watch lasts for.
const WATCH_SPAN: u64 = 20;

pub(super) struct Errands {
    rng: Rng,
    /// What was last sent for each key, so that a condition has a chance of holding.
    sent: BTreeMap<String, Bytes>,
    /// Each with whether it is a restore, which a later one may end.
    begun: Vec<(Id, bool)>,
    /// Where the last errand went.
    sockets: Vec<Node>,
}

impl Errands {
    pub fn new(rng: Rng) -> Self {
        let (sent, begun, sockets) = Default::default();
        Self {
            rng,
            sent,
            begun,
            sockets,
        }
    }

    /// What only the administrator may do is not left to `user`.
    pub fn act(&mut self, net: &mut Net, sockets: Vec<Node>, user: Uid) {
        // A cache matters only to an agent that is used again.
        if self.sockets.is_empty() || self.rng.bool() {
            self.sockets = sockets;
        }
        let upkeep = |kind| Request::Await(Await::Upkeep(kind));
        match self.rng.u8(..32) {
            0..3 => _ = net.begin(&self.sockets, upkeep(Upkeep::Collect)),
            3 => _ = net.begin(&self.sockets, upkeep(Upkeep::Check)),
            4 => (self.begun.last().into_iter()).for_each(|&(id, _)| net.kill_command(id)),
            _ => {
                let errand = self.draw_errand(net.revision());
                let is_restore = matches!(errand, Errand::Restore(_));
                let user = if is_restore { ADMINISTRATOR } else { user };
                let id = net.as_user(user, |net| net.begin_errand(&self.sockets, errand));
                self.begun.push((id, is_restore));
            }
        }
    }

    /// Writes enough for every watch to end, and sees that no errand has failed without cause.
    pub fn finish(&mut self, net: &mut Net) -> Verdict {
        net.await_room()?;
        let writes = (0..WATCH_SPAN).map(|_| (self.draw_key(), Bytes::new()));
        net.errand(Errand::put_all(writes))?;
        for &(id, is_restore) in &self.begun {
            let Err(Failure::Error(error)) = net.outcome(id)? else {
                continue;
            };
            let is_excused = match error.kind {
                ErrorKind::Unavailable | ErrorKind::Disk => true,
                ErrorKind::Refused => is_restore || net.may_exceed_quota(id, &error),
                _ => false,
            };
            if !is_excused {
                net.finish(id)?;
            }
        }
        Ok(())
    }

    fn draw_errand(&mut self, revision: u64) -> Errand {
        match self.rng.u8(..32) {
            0..5 => Errand::Get(self.draw_key(), Freshness::Latest),
            5..9 => Errand::Get(self.draw_key(), Freshness::Cached),
            9..12 => Errand::Dump {
                pause: self.draw_pause(),
            },
            12 | 13 => Errand::Watch {
                scope: match self.rng.u8(..3) {
                    0 => Scope::Key(self.draw_key()),
                    1 => Scope::Prefix(self.draw_prefix()),
                    _ => Scope::Prefix(String::new()),
                },
                after: revision.saturating_sub(self.rng.u64(..4)),
                until: revision + self.rng.u64(1..=WATCH_SPAN),
                pause: self.draw_pause() / 4,
            },
            14 => Errand::Restore((0..self.rng.u8(..4)).map(|_| self.draw_entry()).collect()),
            15 => Errand::put_all(
                (0..MANY).map(|n| (format!("many/{n}"), noise(self.rng.u64(..), 4))),
            ),
            _ => {
                let conditions = [0, 0, 0, 1, 1, 2][self.rng.usize(..6)];
                let ops = [1, 1, 2, 3][self.rng.usize(..4)];
                Errand::Commit(Txn {
                    conditions: (0..conditions).map(|_| self.draw_condition()).collect(),
                    ops: (0..ops).map(|_| self.draw_op()).collect(),
                })
            }
        }
    }

    fn draw_condition(&mut self) -> (String, Condition) {
        let key = self.draw_key();
        let condition = match self.sent.get(&key) {
            Some(_) if self.rng.u8(..4) == 0 => Condition::Present,
            Some(bytes) => Condition::Is(Value::of(bytes.clone())),
            None => Condition::Absent,
        };
        (key, condition)
    }

    fn draw_op(&mut self) -> Op {
        match self.rng.u8(..12) {
            0 => Op::RemovePrefix(self.draw_prefix()),
            1 => {
                let key = self.draw_key();
                self.sent.remove(&key);
                Op::Remove(key)
            }
            _ => {
                let (key, bytes) = self.draw_entry();
                Op::Put(key, bytes)
            }
        }
    }

    /// Some values recur, so that a blob can be needed again after it was garbage.
    fn draw_entry(&mut self) -> (String, Bytes) {
        let seed = self.rng.u64(..);
        let bytes = match self.rng.u8(..32) {
            0 | 1 => noise(seed % 2, CHUNK_BYTES + self.rng.usize(1..1000)),
            2..6 => noise(seed % 2, 1000),
            6..16 => noise(seed, self.rng.usize(MAX_INLINE_BYTES..4000)),
            _ => noise(seed, self.rng.usize(..16)),
        };
        let key = self.draw_key();
        self.sent.insert(key.clone(), bytes.clone());
        (key, bytes)
    }

    fn draw_key(&mut self) -> String {
        KEYS[self.rng.usize(..KEYS.len())].to_owned()
    }

    fn draw_prefix(&mut self) -> String {
        PREFIXES[self.rng.usize(..PREFIXES.len())].to_owned()
    }

    fn draw_pause(&mut self) -> Duration {
        let longest = secs(4 * self.rng.u64(..2));
        up_to(&mut self.rng, longest)
    }
}
