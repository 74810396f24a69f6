//! An agent's state directory.

use std::collections::VecDeque;
use std::time::Duration;

use banyan_kvs::{Stored, Write, Written};
use banyan_node::core::Memory;
use banyan_overlay::PeerId;

use super::Event;
use crate::agenda::{self, Agenda, micros, up_to};
use crate::{Node, Time};

const MIN_SYNC: Duration = micros(500);
const SYNC_SPREAD: Duration = micros(2000);
/// 500 MB/s.
const NANOS_PER_BYTE: u64 = 2;

/// How a disk is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DiskHealth {
    /// A synced write takes a millisecond or two.
    #[default]
    Sound,
    /// A write takes up to this much longer.
    Slow(Duration),
    /// Every write fails, so the agent keeps trying the first.
    Full,
}

/// What a state directory holds.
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
    /// If the disk only claims to sync: the log as a power cut would leave it.
    truly_synced: Option<Option<Stored>>,
    health: DiskHealth,
    queue: VecDeque<Change>,
    /// When the first change in the queue is done, unless the disk is full.
    done_at: Option<Time>,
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
            health: DiskHealth::Sound,
            queue: VecDeque::new(),
            done_at: None,
            rng,
        }
    }

    pub fn push(&mut self, agenda: &mut Agenda, now: Time, change: Change) {
        self.queue.push_back(change);
        self.begin_next(agenda, now);
    }

    pub fn set_health(&mut self, agenda: &mut Agenda, health: DiskHealth) {
        (self.health, self.done_at) = (health, None);
        self.begin_next(agenda, agenda.now());
    }

    pub fn stop_syncing(&mut self) {
        self.truly_synced = Some(self.files.log.clone());
    }

    pub fn handle_done(&mut self, agenda: &mut Agenda) -> Option<Written> {
        self.done_at.take_if(|at| *at <= agenda.now())?;
        let written = self.finish_one();
        self.begin_next(agenda, agenda.now());
        written
    }

    /// The agent is killed. The change that was under way may or may not have landed.
    pub fn interrupt(&mut self) {
        if self.done_at.take().is_some() && self.rng.bool() {
            self.finish_one();
        }
        self.queue.clear();
    }

    /// The agent exits, and waits for its last changes if the disk is sound.
    pub fn flush(&mut self) {
        while self.health == DiskHealth::Sound && !self.queue.is_empty() {
            self.finish_one();
        }
    }

    pub fn lose_power(&mut self) {
        if let Some(log) = &self.truly_synced {
            self.files.log = log.clone();
        }
    }

    fn begin_next(&mut self, agenda: &mut Agenda, now: Time) {
        let (Some(change), None) = (self.queue.front(), self.done_at) else {
            return;
        };
        let extra = match self.health {
            DiskHealth::Sound => Duration::ZERO,
            DiskHealth::Slow(extra) => extra,
            DiskHealth::Full => return,
        };
        let bytes = if let Change::Log(write) = change {
            write.entry_bytes()
        } else {
            0
        };
        let at = now
            + MIN_SYNC
            + up_to(&mut self.rng, SYNC_SPREAD + extra)
            + Duration::from_nanos(bytes * NANOS_PER_BYTE);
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
