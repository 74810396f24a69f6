//! An agent's state directory.

use std::collections::VecDeque;
use std::time::Duration;

use banyan_kvs::{Stored, Write, Written};
use banyan_node::core::{Input, Memory};
use banyan_overlay::PeerId;
use banyan_store::archive::Health;

use super::Event;
use super::shelf::Shelf;
use crate::agenda::{self, Agenda, micros, up_to};
use crate::{Node, Time};

const MIN_SYNC: Duration = micros(500);
const SYNC_SPREAD: Duration = micros(2000);
/// 500 MB/s.
const NANOS_PER_BYTE: u64 = 2;
pub(super) const NO_SPACE: &str = "No space left on device";

/// How a disk is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DiskHealth {
    /// A synced write takes a millisecond or two.
    #[default]
    Sound,
    /// A write takes up to this much longer.
    Slow(Duration),
    /// Writes succeed, but the room that is left should be saved.
    NearlyFull,
    /// Every write fails, so the agent keeps trying the first.
    Full,
}

/// What a state directory holds, but for blobs.
#[derive(Clone)]
pub(crate) struct Files {
    pub peer: PeerId,
    pub boot: u64,
    pub memory: Memory,
    pub log: Option<Stored>,
}

pub(crate) enum Change {
    Log(Write),
    Remember(Memory),
}

pub(crate) struct Disk {
    node: Node,
    pub files: Files,
    pub shelf: Shelf,
    /// If the disk only claims to sync: the log as a power cut would leave it.
    truly_synced: Option<Option<Stored>>,
    queue: VecDeque<Change>,
    /// When the first change in the queue is done or has failed. It is not tried again while the
    /// disk stays full.
    done_at: Option<Time>,
    has_failed: bool,
    rng: fastrand::Rng,
}

impl Disk {
    pub fn new(node: Node, mut rng: fastrand::Rng) -> Self {
        let peer = PeerId(std::array::from_fn(|_| rng.u8(..)));
        let files = Files {
            peer,
            boot: 0,
            memory: Memory::default(),
            log: None,
        };
        Self {
            node,
            files,
            truly_synced: None,
            shelf: Shelf::default(),
            queue: VecDeque::new(),
            done_at: None,
            has_failed: false,
            rng,
        }
    }

    pub fn push(&mut self, agenda: &mut Agenda, now: Time, change: Change) {
        self.queue.push_back(change);
        self.begin_next(agenda, now);
    }

    pub fn set_health(&mut self, agenda: &mut Agenda, health: DiskHealth) {
        (self.shelf.health, self.done_at) = (health, None);
        self.begin_next(agenda, agenda.now());
    }

    pub fn stop_syncing(&mut self) {
        self.truly_synced = Some(self.files.log.clone());
    }

    pub fn handle_done(&mut self, agenda: &mut Agenda) -> Vec<Input> {
        if self.done_at.take_if(|at| *at <= agenda.now()).is_none() {
            return Vec::new();
        }
        if self.is_full() {
            self.has_failed = true;
            return vec![Input::LogHealth(Health::Failing(NO_SPACE.to_owned()))];
        }
        let relief =
            std::mem::take(&mut self.has_failed).then_some(Input::LogHealth(Health::Sound));
        let written = self.finish_one().map(Input::Logged);
        self.begin_next(agenda, agenda.now());
        relief.into_iter().chain(written).collect()
    }

    /// The agent is killed. The changes that were under way may or may not have landed.
    pub fn interrupt(&mut self) {
        if self.done_at.take().is_some() && !self.is_full() && self.rng.bool() {
            self.finish_one();
        }
        self.queue.clear();
        self.has_failed = false;
        self.shelf.interrupt(&mut self.rng);
    }

    /// The agent exits, and waits for its last changes if the disk is sound.
    pub fn flush(&mut self) {
        while self.shelf.health == DiskHealth::Sound && !self.queue.is_empty() {
            self.finish_one();
        }
    }

    pub fn lose_power(&mut self) {
        if let Some(log) = &self.truly_synced {
            self.files.log = log.clone();
        }
        self.shelf.lose_power();
    }

    /// How long it takes to read or write that many bytes, and to sync that often.
    pub fn time_for(&mut self, syncs: u32, bytes: u64) -> Duration {
        let extra = match self.shelf.health {
            DiskHealth::Slow(extra) => extra,
            _ => Duration::ZERO,
        };
        let syncs = (0..syncs).map(|_| MIN_SYNC + up_to(&mut self.rng, SYNC_SPREAD + extra));
        syncs.sum::<Duration>() + Duration::from_nanos(bytes * NANOS_PER_BYTE)
    }

    fn is_full(&self) -> bool {
        self.shelf.health == DiskHealth::Full
    }

    fn begin_next(&mut self, agenda: &mut Agenda, now: Time) {
        let (Some(change), None) = (self.queue.front(), self.done_at) else {
            return;
        };
        if self.is_full() && self.has_failed {
            return;
        }
        let bytes = if let Change::Log(write) = change {
            write.entry_bytes()
        } else {
            0
        };
        let at = now + self.time_for(1, bytes);
        self.done_at = Some(at);
        agenda.plan(at, agenda::Event::Machine(self.node, Event::DiskDone));
    }

    fn finish_one(&mut self) -> Option<Written> {
        match self.queue.pop_front()? {
            Change::Log(write) => return Some(write.apply_to(&mut self.files.log)),
            Change::Remember(memory) => self.files.memory = memory,
        }
        None
    }
}
