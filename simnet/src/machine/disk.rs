//! Models the disk that holds an agent's state directory. Writes take time, and can fail or be interrupted.

use std::collections::VecDeque;
use std::time::Duration;

use banyan_agent::{Input, NodeMeta};
use banyan_overlay::PeerId;
use banyan_raft::{StoredLog, Write, Written};
use banyan_store::blob_store::StorageHealth;

use super::Event;
use super::blob_storage::SimBlobStorage;
use crate::event_queue::{EventQueue, micros, random_duration};
use crate::{Node, Time};

const MIN_SYNC: Duration = micros(500);
const SYNC_SPREAD: Duration = micros(2000);
/// 500 MB/s.
const NANOS_PER_BYTE: u64 = 2;
pub(super) const NO_SPACE: &str = "No space left on device";

/// The condition of a simulated disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DiskMode {
    /// A synced write takes a millisecond or two.
    #[default]
    Healthy,
    /// Each sync takes up to this much longer.
    Slow(Duration),
    /// Writes succeed, but the free space is only 1.5 times the reserve that an agent keeps for its log
    /// (`DiskSpace::margin`). That leaves room for new jobs, but not for values or output.
    NearlyFull,
    /// Every write fails, and the agent keeps retrying the first one.
    Full,
}

/// The contents of a state directory, except for the blobs.
#[derive(Clone)]
pub(crate) struct StateFiles {
    pub peer: PeerId,
    pub boot: u64,
    pub node_meta: NodeMeta,
    pub log: Option<StoredLog>,
}

pub(crate) enum DiskWrite {
    Log(Write),
    NodeMeta(NodeMeta),
}

pub(crate) struct Disk {
    pub node: Node,
    pub files: StateFiles,
    pub blob_storage: SimBlobStorage,
    /// Set by `Sim::sabotage_syncs`: the log that a power cut would leave. `Some(None)` if it would leave no
    /// log.
    durable_log: Option<Option<StoredLog>>,
    queue: VecDeque<DiskWrite>,
    /// When the first write in the queue completes or fails. A failed write is not retried while the disk
    /// stays full.
    done_at: Option<Time>,
    has_failed: bool,
    rng: fastrand::Rng,
}

impl Disk {
    pub fn new(node: Node, mut rng: fastrand::Rng) -> Self {
        let peer = PeerId(std::array::from_fn(|_| rng.u8(..)));
        let files = StateFiles {
            peer,
            boot: 0,
            node_meta: NodeMeta::default(),
            log: None,
        };
        Self {
            node,
            files,
            durable_log: None,
            blob_storage: SimBlobStorage::default(),
            queue: VecDeque::new(),
            done_at: None,
            has_failed: false,
            rng,
        }
    }

    pub fn push(&mut self, events: &mut EventQueue, now: Time, disk_write: DiskWrite) {
        self.queue.push_back(disk_write);
        self.begin_next(events, now);
    }

    pub fn set_mode(&mut self, events: &mut EventQueue, mode: DiskMode) {
        (self.blob_storage.mode, self.done_at) = (mode, None);
        self.begin_next(events, events.now());
    }

    pub fn stop_syncing(&mut self) {
        self.durable_log = Some(self.files.log.clone());
    }

    pub fn handle_done(&mut self, events: &mut EventQueue) -> Vec<Input> {
        let now = events.now();
        if self.done_at.take_if(|at| *at <= now).is_none() {
            return Vec::new();
        }
        if self.is_full() {
            self.has_failed = true;
            let health = StorageHealth::Failing(NO_SPACE.to_owned());
            return vec![Input::LogHealth(health)];
        }
        let recovered = std::mem::take(&mut self.has_failed)
            .then_some(Input::LogHealth(StorageHealth::Healthy));
        let written = self.finish_one().map(Input::LogWritten);
        self.begin_next(events, now);
        recovered.into_iter().chain(written).collect()
    }

    /// Called when the agent is killed. The write in progress may or may not land, and later ones are lost.
    pub fn interrupt(&mut self) {
        if self.done_at.take().is_some() && !self.is_full() && self.rng.bool() {
            self.finish_one();
        }
        self.queue.clear();
        self.has_failed = false;
        self.blob_storage.interrupt(&mut self.rng);
    }

    /// Called when the agent exits by itself. The agent waits for its queued writes if the disk is healthy.
    pub fn flush(&mut self) {
        while self.blob_storage.mode == DiskMode::Healthy && !self.queue.is_empty() {
            self.finish_one();
        }
    }

    pub fn lose_power(&mut self) {
        if let Some(log) = &self.durable_log {
            self.files.log = log.clone();
        }
        self.blob_storage.lose_power();
    }

    /// A random duration for `syncs` syncs and for reading or writing `bytes` bytes.
    pub fn io_time(&mut self, syncs: u32, bytes: u64) -> Duration {
        let extra = match self.blob_storage.mode {
            DiskMode::Slow(extra) => extra,
            _ => Duration::ZERO,
        };
        let syncs =
            (0..syncs).map(|_| MIN_SYNC + random_duration(&mut self.rng, SYNC_SPREAD + extra));
        syncs.sum::<Duration>() + Duration::from_nanos(bytes * NANOS_PER_BYTE)
    }

    fn is_full(&self) -> bool {
        self.blob_storage.mode == DiskMode::Full
    }

    fn begin_next(&mut self, events: &mut EventQueue, now: Time) {
        let (Some(disk_write), None) = (self.queue.front(), self.done_at) else {
            return;
        };
        if self.is_full() && self.has_failed {
            return;
        }
        let bytes = match disk_write {
            DiskWrite::Log(write) => write.entry_bytes(),
            DiskWrite::NodeMeta(_) => 0,
        };
        let at = now + self.io_time(1, bytes);
        self.done_at = Some(at);
        events.schedule_machine(at, self.node, Event::DiskDone);
    }

    fn finish_one(&mut self) -> Option<Written> {
        match self.queue.pop_front()? {
            DiskWrite::Log(write) => return Some(write.apply_to(&mut self.files.log)),
            DiskWrite::NodeMeta(node_meta) => self.files.node_meta = node_meta,
        }
        None
    }
}
