//! Keeps the voters' disks from filling up.
//!
//! Each replica reports its free space, and the last log index that the figure reflects. An entry that adds
//! data is proposed only if every voter would keep its margin of free space (see `DiskSpace::margin`) after
//! writing all that has been proposed since that index. So neither a fast writer nor a slow disk can make the
//! writes outrun the reports.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::cron::CronChange;
use banyan_api::message::{Change, Error, ErrorKind};
use banyan_api::quota::Quotas;
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::PeerId;
use banyan_sched::{ClusterVersion, JobKind};
use banyan_state::{Command, Service, StorageStatus};
use banyan_store::blob_store::DiskSpace;

use crate::leader::context::{Context, InFlight};
use crate::leader::nodes::presence::Presence;

/// How long a report counts. A replica reports on every tick.
const REPORT_TTL: Duration = Duration::from_secs(3);
/// How many bytes of disk one byte of an entry may take: one in a blob, and two in the log's file.
const WRITE_AMPLIFICATION: u64 = 3;
/// How long output waits for a garbage collection to free space. After that, output is no longer stored.
const GC_WAIT: Duration = Duration::from_secs(7);
const MAX_LOG_OFFSETS: usize = 65_536;

/// What a write adds. Each kind must leave more free space than the one before it.
#[derive(Clone, Copy)]
pub enum WriteKind {
    Jobs,
    /// Values and output.
    Data,
    /// Output after the disks were full. It needs extra space, so that it does not stop again at once.
    ResumedOutput,
}

impl WriteKind {
    /// `None` for a change that must work however full the disks are. That includes an exec, which is how an
    /// administrator cleans up.
    pub fn of(change: &Change) -> Option<Self> {
        match change {
            Change::Store(update) => update.may_grow().then_some(Self::Data),
            Change::Submit(job) => (job.spec.kind != JobKind::Exec).then_some(Self::Jobs),
            Change::SubmitAll { .. }
            | Change::Cron(CronChange::Add(..))
            | Change::RecordSteps { .. } => Some(Self::Jobs),
            Change::Hold { .. }
            | Change::Update { .. }
            | Change::Queue { .. }
            | Change::Cancel(_)
            | Change::Requeue { .. }
            | Change::Suspend { .. }
            | Change::Reservation(_)
            | Change::Signal { .. }
            | Change::ReleaseNodes { .. }
            | Change::Drain { .. }
            | Change::Undrain { .. }
            | Change::NodeDown { .. }
            | Change::NodeRemove { .. }
            | Change::Reboot { .. }
            | Change::Configure(_)
            | Change::EditAccounts(_)
            | Change::Cron(CronChange::Remove(_))
            | Change::Federation(_) => None,
        }
    }

    fn min_free_bytes(self, disk_space: DiskSpace) -> u64 {
        match self {
            Self::Jobs => disk_space.margin(),
            Self::Data => disk_space.margin() * 2,
            Self::ResumedOutput => disk_space.margin() * 5 / 2,
        }
    }
}

/// Whether a write fits on the disks.
#[derive(PartialEq)]
pub enum SpaceCheck {
    Fits,
    /// The answer depends on how much space the entries in flight turn out to take. Try again later.
    Unknown,
    /// The disks of these nodes have too little space.
    Full(NodeSet),
}

struct SpaceReport {
    space: DiskSpace,
    /// How many of the bytes that this leader has proposed are accounted for in `space`.
    reflected_bytes: u64,
    received_at: Instant,
}

impl SpaceReport {
    /// Banyan's own writes stop well before the free space is this low, so something else has used it.
    fn is_filled_by_others(&self) -> bool {
        self.space.free < self.space.margin() / 4
    }
}

#[derive(Default)]
pub struct DiskSpaceTracker {
    reports: BTreeMap<PeerId, SpaceReport>,
    /// Log indices in ascending order, each with the total bytes that had been proposed up to it.
    log_offsets: VecDeque<(u64, u64)>,
    /// When the space became too low for values and output. It is cleared once `StorageStatus::is_full` is
    /// set.
    low_since: Option<Instant>,
    in_flight: InFlight,
}

/// The error for a write that does not fit on the disks of `nodes`, which is a hostlist.
pub fn nearly_full_error(nodes: &str) -> Error {
    let message = format!(
        "the disk of {nodes} is nearly full; free some room there, remove keys, or delete output with `banyan logs --delete`, and writes resume"
    );
    Error::new(ErrorKind::Disk, message)
}

impl DiskSpaceTracker {
    pub fn handle_report(&mut self, cx: &Context, peer: PeerId, space: DiskSpace, index: u64) {
        self.record_log_offset(cx);
        let offsets = &self.log_offsets;
        let after = offsets.partition_point(|&(recorded, _)| recorded <= index);
        let report = SpaceReport {
            space,
            reflected_bytes: offsets[after.saturating_sub(1)].1,
            received_at: cx.now,
        };
        self.reports.insert(peer, report);
    }

    /// Records the bytes proposed up to the last index, so that a report's index can be turned into bytes.
    pub fn record_log_offset(&mut self, cx: &Context) {
        let (offsets, bytes) = (&mut self.log_offsets, cx.replica.proposed_bytes());
        if offsets.back().is_none_or(|&(_, last)| last < bytes) {
            if offsets.len() == MAX_LOG_OFFSETS {
                offsets.pop_front();
            }
            offsets.push_back((cx.replica.last_index(), bytes));
        }
    }

    /// Checks whether a write of this kind fits. `queued` is the size of the changes that have been accepted
    /// but not yet proposed.
    pub fn check(&self, cx: &Context, kind: WriteKind, queued: u64) -> SpaceCheck {
        let is_tight = |report: &SpaceReport| {
            let space = report.space;
            let unreflected = cx.replica.proposed_bytes() - report.reflected_bytes + queued;
            // Writes that no report reflects yet may go half a margin below the minimum. Otherwise, as the
            // free space nears the minimum, ever fewer bytes could be written between two reports.
            let spare = space.free.checked_sub(kind.min_free_bytes(space));
            let spare = spare.map(|spare| spare.saturating_add(space.margin() / 2));
            spare.is_none_or(|spare| spare < WRITE_AMPLIFICATION * unreflected)
        };
        if !self.reports.values().any(is_tight) {
            return SpaceCheck::Fits;
        }
        let (mut space_check, mut full_nodes) = (SpaceCheck::Fits, NodeSet::default());
        for (node, report) in self.relevant_reports(cx) {
            if report.space.free < kind.min_free_bytes(report.space) {
                full_nodes.insert(node);
            } else if is_tight(report) {
                space_check = SpaceCheck::Unknown;
            }
        }
        match full_nodes.is_empty() {
            true => space_check,
            false => SpaceCheck::Full(full_nodes),
        }
    }

    pub fn lacks_room(&self, cx: &Context, kind: WriteKind) -> bool {
        matches!(self.check(cx, kind, 0), SpaceCheck::Full(_))
    }

    /// Brings the state's [`StorageStatus`] up to date. `administrator` is this agent's uid.
    pub fn handle_tick(&mut self, cx: &mut Context, presence: &Presence, administrator: u32) {
        self.reports
            .retain(|_, report| cx.now < report.received_at + REPORT_TTL);
        let reflected = self.reports.values().map(|report| report.reflected_bytes);
        let oldest = reflected.min().unwrap_or(0);
        let offsets = &mut self.log_offsets;
        offsets.drain(..offsets.partition_point(|&(_, bytes)| bytes < oldest));

        let (old, up) = (cx.state.storage(), cx.state.nodes().up());
        let is_new = |node| presence.version_of(node) >= Some(ClusterVersion::V2);
        let mut new = StorageStatus {
            administrator,
            // Only an instance that runs as root has other users.
            has_namespaces: old.has_namespaces || (administrator == 0 && up.iter().all(is_new)),
            ..old
        };
        let sizes = live_voters(cx).map(|peer| Some(self.reports.get(&peer)?.space.size));
        // A missing report gives `None`, which sorts below every size. So nothing changes until all live
        // voters have reported.
        if let Some(size) = sizes.min().flatten() {
            let is_about_same = |known: &u64| known.abs_diff(size) < known / 16;
            let size = old.disk_bytes.filter(is_about_same).unwrap_or(size);
            new.disk_bytes = (size < Quotas::AMPLE_DISK_BYTES).then_some(size);
            new.is_full = self.is_full(cx);
        }
        if new != old && cx.state.version() >= ClusterVersion::V2 && self.in_flight.is_idle(cx) {
            self.in_flight.propose(cx, Command::Storage(new));
        }
    }

    fn is_full(&mut self, cx: &Context) -> bool {
        if cx.state.storage().is_full {
            self.low_since = None;
            return self.lacks_room(cx, WriteKind::ResumedOutput);
        }
        let is_low = self.lacks_room(cx, WriteKind::Data);
        self.low_since = is_low.then(|| self.low_since.unwrap_or(cx.now));
        self.low_since
            .is_some_and(|since| cx.now >= since + GC_WAIT)
    }

    /// The reports of the voters and the owners of services. A disk that something else has filled is left
    /// out, as long as the other voters form a majority.
    fn relevant_reports(&self, cx: &Context) -> impl Iterator<Item = (NodeId, &SpaceReport)> {
        let state = cx.state;
        let is_filled =
            |peer| matches!(self.reports.get(&peer), Some(report) if report.is_filled_by_others());
        let healthy = live_voters(cx).filter(|&peer| !is_filled(peer)).count();
        let needs_all = 2 * healthy <= cx.replica.membership().voters.len();
        let owners = Service::ALL.map(|service| Some(state.council().owner(service)?.owner));
        self.reports.iter().filter_map(move |(&peer, report)| {
            let node = state.nodes().node_of_peer(peer)?;
            let holds_log = state.nodes().voters().contains(node) || owners.contains(&Some(node));
            (holds_log && (needs_all || !report.is_filled_by_others())).then_some((node, report))
        })
    }
}

/// The voters that are up.
fn live_voters(cx: &Context) -> impl Iterator<Item = PeerId> {
    let voters = cx.state.council().voters().into_iter();
    voters.filter(|&peer| cx.state.nodes().is_peer_up(peer))
}
