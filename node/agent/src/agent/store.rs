//! Connects the parts of the store to the rest of the agent: blob reports, fetches and the disks' health.

use std::time::Instant;

use banyan_overlay::Contact;
use banyan_protocol::{Direct, ToKeeper};
use banyan_sched::ClusterVersion;
use banyan_state::State;
use banyan_store::blob_store::{BlobReport, BlobRequest, StorageHealth};
use banyan_store::fetch::{self, FetchSources, LossDecider};
use banyan_store::{BlobWork, Hash, Lookup};
use tracing::{error, warn};

use super::Agent;
use crate::address_book::{AddressBook, contact_of};
use crate::io::Now;
use crate::local_replica::LocalReplica;
use crate::store::SyncEvent;

/// Whom to ask for a missing blob, and who may decide that the blob is lost.
///
/// An ordinary fetch asks `parent`. A repair (a fetch that fills a gap in this replica's blob store) asks the
/// other replicas in turn, beginning with the leader. So does any fetch on the *loss decider*, the node that
/// may declare a blob lost. A fetch gives up only when the loss decider says so:
///
/// | this node | loss decider |
/// | --- | --- |
/// | leads | this node, once all the replicas that it asks lack the blob |
/// | is the only replica, and cannot load its whole index | this node, as there is nobody to wait for |
/// | is another replica, and knows the leader | the leader |
/// | has no replica, or knows of no leader | nobody, so the fetch keeps trying |
fn blob_sources(
    parent: Option<Contact>,
    log: Option<&LocalReplica>,
    addresses: &AddressBook,
) -> FetchSources<Contact> {
    let (mut replicas, mut loss_decider) = (Vec::new(), LossDecider::Nobody);
    if let Some(log) = log {
        let (own, leader) = (log.replica.id(), log.replica.leader());
        // A new replica knows of the others only from the snapshot that it is offered.
        let offered = log.snapshot_sync.offered_state();
        let state = offered.unwrap_or(&log.state);
        let contact = |member| contact_of(member, state, addresses);
        let members = state.council().members();
        // Replicas that are down are skipped, but only an up-to-date state can tell which those are.
        // A loss needs an answer from every listed replica, so one that is down would block the decision.
        let is_current = log.leader.is_some() || offered.is_some();
        let is_up = |peer| state.nodes().is_peer_up(peer);
        let may_answer = |member| {
            !is_current
                || members[&member].peer.is_some_and(is_up)
                || log.replica.is_caught_up(member)
        };
        let others = members.keys().copied();
        let others =
            others.filter(|&member| member != own && Some(member) != leader && may_answer(member));
        replicas.extend(leader.filter(|&member| member != own).and_then(contact));
        // A sole replica whose index is complete is about to lead, and may first apply entries that create
        // the blob. So a sole replica that does not lead yet may declare a loss only if it has not loaded its
        // whole index.
        let is_stuck_alone =
            members.keys().eq([&own]) && log.snapshot_sync.lost_index_nodes() != Some(0);
        // `log.leader` is set only while this node leads. So far, `replicas` holds at most the leader.
        if log.leader.is_some() || is_stuck_alone {
            loss_decider = LossDecider::ThisNode;
        } else if !replicas.is_empty() {
            loss_decider = LossDecider::Leader;
        }
        replicas.extend(others.filter_map(contact));
    }
    FetchSources {
        parent,
        replicas,
        loss_decider,
    }
}

impl Agent {
    pub(super) fn handle_blob_reply(&mut self, now: Now, report: BlobReport) {
        match report {
            BlobReport::IndexBuilt => {
                self.with_leader(now, |leader, cx| leader.handle_index_built(cx))
            }
            BlobReport::Read(hash, blob_read) => {
                self.blobs.fetcher.handle_read(now.instant, hash, blob_read)
            }
            BlobReport::Health(health) => {
                match &health {
                    StorageHealth::Healthy => warn!("the disk has room for blobs again"),
                    StorageHealth::NearlyFull => warn!("the disk is nearly full"),
                    StorageHealth::Failing(cause) => {
                        error!("cannot store blobs: {cause}; trying again until it works")
                    }
                }
                self.disks.blobs = health;
                self.report_disk_health(now);
            }
            BlobReport::DiskSpace(space) => {
                self.disks.handle_measurement(space);
                self.report_disk_space(now);
            }
            BlobReport::Done(task_id, outcome) if self.recovery.awaits(task_id) => {
                self.handle_recovery_saved(now, outcome)
            }
            BlobReport::Done(task_id, outcome) => {
                if let Some(log) = &mut self.raft {
                    let sync = &mut log.snapshot_sync;
                    sync.handle_blob_task_done(&mut log.replica, &mut log.state, task_id, outcome);
                }
            }
        }
    }

    pub(super) fn handle_log_health(&mut self, now: Now, health: StorageHealth) {
        self.disks.log = health;
        self.report_disk_health(now);
    }

    /// Advances snapshot sync, fetches and local reads. Returns whether other parts may now have work.
    pub(super) fn advance_store(&mut self, now: Now) -> bool {
        let (disks, blobs) = (&mut self.disks, &mut self.blobs);
        let events = match &mut self.raft {
            Some(log) => {
                if disks.is_measurement_due(blobs) {
                    disks.measure(blobs, log.replica.applied());
                }
                let (sync, is_low) = (&mut log.snapshot_sync, disks.is_low());
                sync.advance(&mut log.replica, &log.state, now.instant, blobs, is_low)
            }
            None => Vec::new(),
        };
        let mut has_progressed = !events.is_empty();
        for event in events {
            match event {
                SyncEvent::MaintenanceDone(to, call, report) => {
                    let message = Direct::MaintenanceReport(call, report);
                    match to.peer == self.own_peer() {
                        true => self.handle_direct(now, to, message),
                        false => self.overlay.send_direct(now.instant, to, message),
                    }
                }
                SyncEvent::CheckpointUnreadable => {
                    self.discard_log(now.instant, "no node has the blobs that it names")
                }
            }
        }
        let parent = self.overlay.parent().map(|edge| edge.contact);
        let fetcher = &mut self.blobs.fetcher;
        fetcher.set_has_blob_store(self.raft.is_some());
        fetcher.start_fetches(now.instant, || {
            blob_sources(parent, self.raft.as_ref(), &self.addresses)
        });
        while let Some(output) = self.blobs.fetcher.poll_output() {
            has_progressed = true;
            self.handle_fetcher_output(now, output);
        }
        self.reads
            .send_version_query(now.instant, &mut self.overlay);
        while let Some((call, result)) = self.reads.poll_answer() {
            self.clients.answer(call, result);
        }
        has_progressed
    }

    fn handle_fetcher_output(&mut self, now: Now, output: fetch::Output<Contact>) {
        let replica = self.raft.iter_mut();
        let repairs = replica.flat_map(|log| log.snapshot_sync.repairs());
        match output {
            fetch::Output::Send(to, message) => {
                self.overlay
                    .send_direct(now.instant, to, Direct::Blobs(message))
            }
            fetch::Output::Read(hash) => self.blobs.enqueue(BlobRequest::Read(hash)),
            fetch::Output::Store(blob) => {
                repairs.for_each(|repair| repair.handle_fetched(&blob));
                self.blobs.enqueue(BlobRequest::Work(BlobWork::Put(blob)));
            }
            fetch::Output::Resolved(hash) => {
                repairs.for_each(|repair| repair.handle_resolved(hash));
                self.reads
                    .handle_resolved(now.instant, &mut self.blobs, hash);
                self.with_leader(now, |leader, _| leader.mark_dirty());
                if self.blobs.wanted_by_keeper.remove(&hash) {
                    self.fetch_for_keeper(now.instant, hash);
                }
            }
        }
    }

    /// Fetches a blob for the keeper. A lost blob needs no answer: the leader looks it up for each run
    /// request too, and fails the job.
    pub(super) fn fetch_for_keeper(&mut self, now: Instant, hash: Hash) {
        match self.blobs.get(now, hash) {
            Lookup::Ready(bytes) => self.send_to_keeper(&ToKeeper::Blob(hash, bytes)),
            Lookup::Pending => _ = self.blobs.wanted_by_keeper.insert(hash),
            Lookup::Lost(_) => {}
        }
    }

    pub(super) fn tick_store(&mut self, now: Now) {
        self.blobs.handle_tick(now.instant);
        self.reads.retain(|call| self.clients.is_waiting(call));
        self.reads
            .retry(now.instant, &mut self.blobs, self.overlay.is_attached());
        // The blob store has not yet answered the last request to measure the free space. Repeat the previous
        // reading, so that it does not expire at the leader.
        if self.disks.is_measuring() {
            self.report_disk_space(now);
        }
        let administrator = self.clients.admin_uid();
        self.with_leader(now, |leader, cx| {
            leader.update_storage_status(cx, administrator)
        });
        let health = self.disks.worst_health();
        if let Some(log) = &mut self.raft {
            let (sync, blobs) = (&mut log.snapshot_sync, &mut self.blobs);
            sync.handle_tick(&mut log.replica, now.instant, blobs, &health);
            self.disks.measure(blobs, log.replica.applied());
        }
        if self.disks.blobs != StorageHealth::Healthy {
            self.blobs.enqueue(BlobRequest::Retry);
        }
        if health != StorageHealth::Healthy {
            self.report_disk_health(now);
        }
    }

    pub(super) fn reroute_store(&mut self, now: Now) {
        // Tell a new leader at once. A leader whose own disk fails hands over the lead, unless it knows that
        // too few voters have healthy disks.
        if self.disks.worst_health() != StorageHealth::Healthy {
            self.report_disk_health(now);
        }
        self.report_disk_space(now);
        let parent = self.overlay.parent().map(|edge| edge.contact);
        self.blobs.fetcher.handle_rerouted(parent);
        self.reads.handle_rerouted();
        self.reads
            .retry(now.instant, &mut self.blobs, self.overlay.is_attached());
    }

    fn report_disk_space(&mut self, now: Now) {
        if let Some((space, index)) = self.disks.reading
            && self.state().map(State::version) >= Some(ClusterVersion::V2)
        {
            self.send_direct_to_leader(now, Direct::DiskSpace(space, index));
        }
    }

    fn report_disk_health(&mut self, now: Now) {
        self.send_direct_to_leader(now, Direct::Disk(self.disks.worst_health()));
    }
}
