//! Models the thread on which an agent runs the production [`BlobStore`]. It handles one request at a time,
//! and dies with the agent.

use std::collections::VecDeque;
use std::time::Duration;

use banyan_store::blob_store::{BlobReport, BlobRequest, BlobStore};

use super::Event;
use super::disk::Disk;
use crate::Time;
use crate::event_queue::{EventQueue, micros};

const TASK_COST: Duration = micros(20);

#[derive(Default)]
pub(crate) struct BlobWorker {
    blob_store: BlobStore,
    queue: VecDeque<BlobRequest>,
    /// When the work on the current request ends, and the reports that the agent then gets.
    current: Option<(Time, Vec<BlobReport>)>,
}

impl BlobWorker {
    pub fn push(
        &mut self,
        events: &mut EventQueue,
        disk: &mut Disk,
        now: Time,
        request: BlobRequest,
    ) {
        self.queue.push_back(request);
        self.begin_next(events, disk, now);
    }

    pub fn handle_done(&mut self, events: &mut EventQueue, disk: &mut Disk) -> Vec<BlobReport> {
        let Some((_, reports)) = self.current.take_if(|(at, _)| *at <= events.now()) else {
            return Vec::new();
        };
        disk.blob_storage.finish_task();
        self.begin_next(events, disk, events.now());
        reports
    }

    fn begin_next(&mut self, events: &mut EventQueue, disk: &mut Disk, now: Time) {
        if self.current.is_none()
            && let Some(request) = self.queue.pop_front()
        {
            let storage = &mut disk.blob_storage;
            let reports = self.blob_store.handle_request(storage, request);
            let io_cost = std::mem::take(&mut storage.io_cost);
            let at = now + TASK_COST + disk.io_time(io_cost.syncs, io_cost.bytes);
            self.current = Some((at, reports));
            events.schedule_machine(at, disk.node, Event::BlobTaskDone);
        }
    }
}
