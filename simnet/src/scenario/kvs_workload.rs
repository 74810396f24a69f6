//! Random operations on the store, for a chaos run.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{Await, ErrorKind, Freshness, MaintenanceKind, Request};
use banyan_store::{CHUNK_BYTES, Condition, MAX_INLINE_BYTES, Op, Scope, Txn, Value};
use bytes::Bytes;
use fastrand::Rng;

use super::pick;
use crate::event_queue::random_duration;
use crate::{
    ADMINISTRATOR, CommandFailure, CommandId, KvsOp, Node, Sim, SimResult, Uid, random_bytes, secs,
};

const KEYS: [&str; 4] = ["a/1", "a/2", "b/1", "b/2"];
const PREFIXES: [&str; 3] = ["a/", "b/", "many/"];
/// Enough keys for the store's index to need several blobs.
const MANY_KEYS: usize = 80;
/// The most revisions that a watch lasts for.
const WATCH_SPAN: u64 = 20;

pub(super) struct KvsWorkload {
    rng: Rng,
    /// The value that was last sent for each key, so that a condition has a chance of holding.
    last_values: BTreeMap<String, Bytes>,
    /// The operations begun so far, each with whether it is a restore. A restore may be refused because a
    /// later one has aborted it.
    commands: Vec<(CommandId, bool)>,
    /// The nodes whose agents the last operation's client could connect to.
    sockets: Vec<Node>,
}

impl KvsWorkload {
    pub fn new(rng: Rng) -> Self {
        Self {
            rng,
            last_values: BTreeMap::new(),
            commands: Vec::new(),
            sockets: Vec::new(),
        }
    }

    /// Begins or kills one random operation. It runs as `user`, unless only the administrator may run it.
    pub fn step(&mut self, sim: &mut Sim, sockets: Vec<Node>, user: Uid) {
        // Often keep the same agents, since an agent's cache is tested only if the agent is used again.
        if self.sockets.is_empty() || self.rng.bool() {
            self.sockets = sockets;
        }
        let maintenance = |kind| Request::Await(Await::Maintenance(kind));
        match self.rng.u8(..32) {
            0..3 => _ = sim.begin(&self.sockets, maintenance(MaintenanceKind::Collect)),
            3 => _ = sim.begin(&self.sockets, maintenance(MaintenanceKind::Check)),
            4 => (self.commands.last().into_iter()).for_each(|&(id, _)| sim.kill_command(id)),
            _ => {
                let kvs_op = self.draw_kvs_op(sim.revision());
                let is_restore = matches!(kvs_op, KvsOp::Restore(_));
                let user = if is_restore { ADMINISTRATOR } else { user };
                let id = sim.as_user(user, |sim| sim.begin_kvs_op(&self.sockets, kvs_op));
                self.commands.push((id, is_restore));
            }
        }
    }

    /// Writes enough revisions for every watch to end, and checks that no operation has failed without cause.
    pub fn finish(&mut self, sim: &mut Sim) -> SimResult {
        sim.await_disk_space()?;
        let writes = (0..WATCH_SPAN).map(|_| (self.draw_key(), Bytes::new()));
        sim.run_kvs_op(KvsOp::put_all(writes))?;
        for &(id, is_restore) in &self.commands {
            let Err(CommandFailure::Error(error)) = sim.outcome(id)? else {
                continue;
            };
            let is_excused = match error.kind {
                ErrorKind::Unavailable | ErrorKind::Disk => true,
                ErrorKind::Refused => is_restore || sim.may_exceed_quota(id, &error),
                _ => false,
            };
            if !is_excused {
                sim.finish(id)?;
            }
        }
        Ok(())
    }

    fn draw_kvs_op(&mut self, revision: u64) -> KvsOp {
        match self.rng.u8(..32) {
            0..5 => KvsOp::Get(self.draw_key(), Freshness::Latest),
            5..9 => KvsOp::Get(self.draw_key(), Freshness::Cached),
            9..12 => KvsOp::Dump {
                pause: self.draw_pause(),
            },
            12 | 13 => KvsOp::Watch {
                scope: match self.rng.u8(..3) {
                    0 => Scope::Key(self.draw_key()),
                    1 => Scope::Prefix(self.draw_prefix()),
                    _ => Scope::Prefix(String::new()),
                },
                after: revision.saturating_sub(self.rng.u64(..4)),
                until: revision + self.rng.u64(1..=WATCH_SPAN),
                pause: self.draw_pause() / 4,
            },
            14 => KvsOp::Restore((0..self.rng.u8(..4)).map(|_| self.draw_entry()).collect()),
            15 => KvsOp::put_all(
                (0..MANY_KEYS).map(|n| (format!("many/{n}"), random_bytes(self.rng.u64(..), 4))),
            ),
            _ => {
                let conditions = pick(&mut self.rng, &[0, 0, 0, 1, 1, 2]);
                let ops = pick(&mut self.rng, &[1, 1, 2, 3]);
                KvsOp::Commit(Txn {
                    conditions: (0..conditions).map(|_| self.draw_condition()).collect(),
                    ops: (0..ops).map(|_| self.draw_txn_op()).collect(),
                })
            }
        }
    }

    fn draw_condition(&mut self) -> (String, Condition) {
        let key = self.draw_key();
        let condition = match self.last_values.get(&key) {
            Some(_) if self.rng.u8(..4) == 0 => Condition::Present,
            Some(bytes) => Condition::Is(Value::of(bytes.clone())),
            None => Condition::Absent,
        };
        (key, condition)
    }

    fn draw_txn_op(&mut self) -> Op {
        match self.rng.u8(..12) {
            0 => Op::RemovePrefix(self.draw_prefix()),
            1 => {
                let key = self.draw_key();
                self.last_values.remove(&key);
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
            0 | 1 => random_bytes(seed % 2, CHUNK_BYTES + self.rng.usize(1..1000)),
            2..6 => random_bytes(seed % 2, 1000),
            6..16 => random_bytes(seed, self.rng.usize(MAX_INLINE_BYTES..4000)),
            _ => random_bytes(seed, self.rng.usize(..16)),
        };
        let key = self.draw_key();
        self.last_values.insert(key.clone(), bytes.clone());
        (key, bytes)
    }

    fn draw_key(&mut self) -> String {
        pick(&mut self.rng, &KEYS).to_owned()
    }

    fn draw_prefix(&mut self) -> String {
        pick(&mut self.rng, &PREFIXES).to_owned()
    }

    fn draw_pause(&mut self) -> Duration {
        let longest = secs(4 * self.rng.u64(..2));
        random_duration(&mut self.rng, longest)
    }
}
