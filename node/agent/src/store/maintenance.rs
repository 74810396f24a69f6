//! Runs garbage collections, scrubs and repairs of this replica's blobs, one at a time. A repair fetches the
//! blobs that are missing. The administrator may ask for a collection or a scrub, and the replica starts
//! collections and repairs by itself.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use banyan_api::message::{CallId, MaintenanceKind as Kind};
use banyan_api::view::MaintenanceReport;
use banyan_overlay::Contact;
use banyan_protocol::MaintenanceRequest;
use banyan_raft::Replica;
use banyan_state::State;
use banyan_store::blob_store::{BlobRequest, BlobTask, BlobTaskId, BlobTaskOutcome};
use tracing::error;

use super::blobs::{Blobs, TaskResult};
use super::repair::Repair;

/// How many requests may wait, and how many reports are remembered. The leader repeats a dropped request.
const MAX_REQUESTS: usize = 16;

#[derive(Default)]
pub struct Maintenance {
    requests: VecDeque<(Contact, MaintenanceRequest)>,
    running: Option<MaintenanceRun>,
    /// The latest reports, with which to answer a repeated request.
    reports: VecDeque<(CallId, MaintenanceReport)>,
}

struct MaintenanceRun {
    /// The request and its sender. `None` if the replica started this run itself.
    request: Option<(Contact, MaintenanceRequest)>,
    step: MaintenanceStep,
    report: MaintenanceReport,
}

enum MaintenanceStep {
    /// A collection must keep the last checkpoint's blobs, so it first waits for a checkpoint at this index
    /// or later.
    Checkpointing(u64),
    Repairing(Repair),
    Failed(String),
}

impl Maintenance {
    /// Queues a new request. Returns the report if the request has been carried out already.
    pub fn handle_request(
        &mut self,
        from: Contact,
        request: MaintenanceRequest,
    ) -> Option<MaintenanceReport> {
        if let Some((_, report)) = self.reports.iter().find(|(call, _)| *call == request.call) {
            return Some(report.clone());
        }
        let running = self.running.iter().flat_map(|run| &run.request);
        let mut known = running.chain(&self.requests);
        let is_known = known.any(|(_, known)| known.call == request.call);
        if !is_known && self.requests.len() < MAX_REQUESTS {
            self.requests.push_back((from, request));
        }
        None
    }

    /// Looks for missing blobs, unless a run is under way. Every run ends with such a repair.
    pub fn start_repair(&mut self) {
        self.start(MaintenanceStep::Repairing(Repair::default()));
    }

    /// Collects garbage after the next checkpoint, unless another run is under way.
    pub fn start_gc(&mut self, replica: &mut Replica) {
        if self.running.is_none() {
            self.start(MaintenanceStep::Checkpointing(replica.applied()));
            replica.request_checkpoint();
        }
    }

    pub fn handle_checkpointed(
        &mut self,
        blobs: &mut Blobs,
        index: u64,
        checkpoint: Arc<State>,
        present: &State,
        is_due: bool,
    ) {
        if is_due {
            self.start(MaintenanceStep::Checkpointing(index));
        }
        if let Some(run) = &mut self.running
            && matches!(run.step, MaintenanceStep::Checkpointing(least) if least <= index)
        {
            let task = BlobTask::CollectGarbage {
                checkpoint,
                present: Arc::new(present.clone()),
            };
            run.step = MaintenanceStep::Repairing(Repair::after_task(blobs, task));
        }
    }

    /// Fails a collection that waits for a checkpoint, because the checkpoint's blobs could not be saved.
    pub fn handle_save_failure(&mut self, cause: &str) {
        if let Some(run) = &mut self.running
            && matches!(run.step, MaintenanceStep::Checkpointing(_))
        {
            run.step = MaintenanceStep::Failed(cause.into());
        }
    }

    pub fn repair(&mut self) -> Option<&mut Repair> {
        match &mut self.running.as_mut()?.step {
            MaintenanceStep::Repairing(repair) => Some(repair),
            _ => None,
        }
    }

    pub fn handle_done(&mut self, done: BlobTaskId, outcome: TaskResult) {
        if let Some(MaintenanceRun { step, report, .. }) = &mut self.running
            && let MaintenanceStep::Repairing(repair) = step
            && repair.awaits(done)
        {
            match &outcome {
                Ok(BlobTaskOutcome::Scanned { removed, .. }) => {
                    report.removed.blobs += removed.blobs;
                    report.removed.bytes += removed.bytes;
                }
                Ok(BlobTaskOutcome::Scrubbed { damaged, .. }) => {
                    report.damaged.extend(damaged.clone())
                }
                _ => {}
            }
            repair.handle_done(outcome);
        }
    }

    /// Asks again for the checkpoint that a collection waits for. The replica drops a checkpoint if a
    /// leader's snapshot overtakes it.
    pub fn handle_tick(&self, replica: &mut Replica) {
        if let Some(run) = &self.running
            && matches!(run.step, MaintenanceStep::Checkpointing(_))
        {
            replica.request_checkpoint();
        }
    }

    /// Advances the current run, and starts the next. When a requested run ends, returns the requester, the
    /// call and the report.
    pub fn advance(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        replica: &mut Replica,
        state: &State,
    ) -> Option<(Contact, CallId, MaintenanceReport)> {
        let finished = self.finish(now, blobs, state);
        let is_applied =
            |(_, request): &mut (_, MaintenanceRequest)| request.index <= replica.applied();
        if self.running.is_none()
            && let Some(request) = self.requests.pop_front_if(is_applied)
        {
            match request.1.kind {
                Kind::Collect => self.start_gc(replica),
                Kind::Check => {
                    let scrub = Repair::after_task(blobs, BlobTask::Scrub { is_first: true });
                    self.start(MaintenanceStep::Repairing(scrub));
                }
            }
            self.running.as_mut()?.request = Some(request);
        }
        finished
    }

    fn finish(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        state: &State,
    ) -> Option<(Contact, CallId, MaintenanceReport)> {
        let result = match &mut self.running.as_mut()?.step {
            MaintenanceStep::Repairing(repair) => repair.advance(now, blobs, state)?,
            MaintenanceStep::Failed(cause) => Err(cause.clone()),
            MaintenanceStep::Checkpointing(_) => return None,
        };
        let run = self.running.take()?;
        let mut report = run.report;
        match result {
            Ok(repaired) => {
                (report.kept, report.fetched) = (repaired.kept, repaired.fetched);
                report.lost.extend(repaired.lost);
            }
            Err(cause) => report.error = Some(format!("its disk has failed: {cause}")),
        }
        if let Some(hash) = report.lost.hashes.first() {
            error!("no node has the blob {hash}; `banyan kvs check` tells what else is lost");
        }
        if report.damaged.count > 0 {
            // Damaged nodes of the index that were rebuilt from memory have not been written yet.
            blobs.enqueue(BlobRequest::Retry);
        }
        let (from, MaintenanceRequest { call, .. }) = run.request?;
        if self.reports.len() == MAX_REQUESTS {
            self.reports.pop_front();
        }
        self.reports.push_back((call, report.clone()));
        Some((from, call, report))
    }

    fn start(&mut self, step: MaintenanceStep) {
        self.running.get_or_insert(MaintenanceRun {
            request: None,
            step,
            report: MaintenanceReport::default(),
        });
    }
}
