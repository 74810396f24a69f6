//! Keeping the voters' disks from filling up.
//!
//! Each holder reports its room, and the last entry that this reflects. What adds data is proposed
//! only while every voter would keep its margin even after all that has been proposed since. So a
//! fast writer or a slow disk cannot overshoot.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::cron::CronChange;
use banyan_api::message::{Change, Error, ErrorKind};
use banyan_api::quota::Quotas;
use banyan_overlay::{PeerId, Rank, RankSet};
use banyan_sched::{ClusterVersion, JobKind};
use banyan_store::archive::Room;

use super::presence::Presence;
use super::{Context, Gate};
use crate::state::{Command, Service, Storage};

/// A holder reports on every beat.
const MEMORY: Duration = Duration::from_secs(3);
/// What a byte of an entry may take on a disk: one in a blob, and two in the log's file.
const COST: u64 = 3;
/// How long output waits for a collection to make room, before it is cut.
const PATIENCE: Duration = Duration::from_secs(7);
const MAX_MARKS: usize = 65_536;

/// What is to be added. Each leaves more room than the one before.
#[derive(Clone, Copy)]
pub enum Addition {
    Jobs,
    /// Values and output.
    Data,
    /// Output after a cut, which should not stop again at once.
    MoreData,
}

impl Addition {
    /// `None` for what must work on any disk. An exec is how an administrator cleans up.
    pub fn of(change: &Change) -> Option<Self> {
        match change {
            Change::Store(update) => update.adds().then_some(Self::Data),
            Change::Submit(job) => (job.spec.kind != JobKind::Exec).then_some(Self::Jobs),
            Change::SubmitAll { .. } | Change::Cron(CronChange::Add(..)) => Some(Self::Jobs),
            _ => None,
        }
    }

    fn floor(self, room: Room) -> u64 {
        match self {
            Self::Jobs => room.margin(),
            Self::Data => room.margin() * 2,
            Self::MoreData => room.margin() * 5 / 2,
        }
    }
}

/// Whether an addition fits on the disks.
#[derive(PartialEq)]
pub enum Fit {
    Yes,
    /// That depends on what the entries under way turn out to take.
    Unknown,
    /// Not on those of these nodes.
    No(RankSet),
}

struct Report {
    room: Room,
    /// How many of the bytes that this leader has proposed it reflects.
    reflected_bytes: u64,
    at: Instant,
}

impl Report {
    /// Banyan's own additions stop well before this.
    fn is_filled_by_others(&self) -> bool {
        self.room.free < self.room.margin() / 4
    }
}

#[derive(Default)]
pub struct Rooms {
    reports: BTreeMap<PeerId, Report>,
    /// Indices of the log, each with the bytes that had been proposed up to it.
    marks: VecDeque<(u64, u64)>,
    short_since: Option<Instant>,
    gate: Gate,
}

/// The error for an addition that the disks of these nodes have no room for.
pub fn nearly_full(nodes: &str) -> Error {
    let message = format!(
        "the disk of {nodes} is nearly full; free some room there, remove keys, or delete output with `banyan logs --delete`, and writes resume"
    );
    Error::new(ErrorKind::Disk, message)
}

impl Rooms {
    pub fn handle_report(&mut self, cx: &Context, peer: PeerId, room: Room, index: u64) {
        self.mark(cx);
        let after = self.marks.partition_point(|&(marked, _)| marked <= index);
        let (_, reflected_bytes) = self.marks[after.saturating_sub(1)];
        let at = cx.now;
        let report = Report {
            room,
            reflected_bytes,
            at,
        };
        self.reports.insert(peer, report);
    }

    /// Notes how far the log has come.
    pub fn mark(&mut self, cx: &Context) {
        let bytes = cx.replica.proposed_bytes();
        if self.marks.back().is_none_or(|&(_, last)| last < bytes) {
            if self.marks.len() == MAX_MARKS {
                self.marks.pop_front();
            }
            self.marks.push_back((cx.replica.last_index(), bytes));
        }
    }

    /// `queued` bytes have been admitted, and are not yet proposed.
    pub fn fit(&self, cx: &Context, addition: Addition, queued: u64) -> Fit {
        let under_way = |report: &Report| cx.replica.proposed_bytes() - report.reflected_bytes;
        let is_tight = |report: &Report| {
            let Report { room, .. } = *report;
            // Without that leeway the last bytes would take ever more reports.
            let spare = room.free.checked_sub(addition.floor(room));
            let spare = spare.map(|spare| spare.saturating_add(room.margin() / 2));
            spare.is_none_or(|spare| spare < COST * (under_way(report) + queued))
        };
        if !self.reports.values().any(is_tight) {
            return Fit::Yes;
        }
        let (mut fit, mut short) = (Fit::Yes, RankSet::default());
        for (rank, report) in self.deciding(cx) {
            if report.room.free < addition.floor(report.room) {
                short.insert(rank);
            } else if is_tight(report) {
                fit = Fit::Unknown;
            }
        }
        if short.is_empty() {
            fit
        } else {
            Fit::No(short)
        }
    }

    /// Brings the state's [`Storage`] up to date. `administrator` is this agent's uid.
    pub fn handle_beat(&mut self, cx: &mut Context, presence: &Presence, administrator: u32) {
        self.reports.retain(|_, report| cx.now < report.at + MEMORY);
        let reflected = self.reports.values().map(|report| report.reflected_bytes);
        let oldest = reflected.min().unwrap_or(0);
        let stale = self.marks.partition_point(|&(_, bytes)| bytes < oldest);
        self.marks.drain(..stale);

        let (old, up) = (cx.state.storage, cx.state.nodes.up());
        let is_new = |rank| presence.version_of(rank) >= Some(ClusterVersion::V2);
        let mut new = Storage {
            administrator,
            // Only an instance of root's has other users.
            has_namespaces: old.has_namespaces || (administrator == 0 && up.iter().all(is_new)),
            ..old
        };
        let sizes = voters(cx).map(|(peer, _)| Some(self.reports.get(&peer)?.room.size));
        // `None` is the least, so nothing is concluded until all have reported.
        if let Some(size) = sizes.min().flatten() {
            let is_about_same = |known: &u64| known.abs_diff(size) < known / 16;
            let size = old.disk_bytes.filter(is_about_same).unwrap_or(size);
            new.disk_bytes = (size < Quotas::AMPLE_DISK_BYTES).then_some(size);
            new.is_full = self.is_full(cx);
        }
        if new != old && cx.state.version() >= ClusterVersion::V2 && self.gate.is_open(cx) {
            self.gate.propose(cx, Command::Storage(new));
        }
    }

    fn is_full(&mut self, cx: &Context) -> bool {
        let lacks = |addition| matches!(self.fit(cx, addition, 0), Fit::No(_));
        if cx.state.storage.is_full {
            let is_still_full = lacks(Addition::MoreData);
            self.short_since = None;
            return is_still_full;
        }
        self.short_since = lacks(Addition::Data).then(|| self.short_since.unwrap_or(cx.now));
        (self.short_since).is_some_and(|since| cx.now >= since + PATIENCE)
    }

    /// The voters and the owners of services, but for those that something else has filled up, as
    /// long as the council can do without them.
    fn deciding(&self, cx: &Context) -> impl Iterator<Item = (Rank, &Report)> {
        let state = cx.state;
        let is_filled = |peer| {
            self.reports
                .get(&peer)
                .is_some_and(Report::is_filled_by_others)
        };
        let sound = voters(cx).filter(|&(peer, _)| !is_filled(peer)).count();
        let needs_all = 2 * sound <= cx.replica.membership().voters.len();
        let owners = Service::ALL.map(|service| Some(state.council.owner(service)?.owner));
        self.reports.iter().filter_map(move |(&peer, report)| {
            let rank = state.nodes.of_peer(peer)?;
            let holds_log = state.nodes.voters().contains(rank) || owners.contains(&Some(rank));
            (holds_log && (needs_all || !report.is_filled_by_others())).then_some((rank, report))
        })
    }
}

/// Those that are up.
fn voters(cx: &Context) -> impl Iterator<Item = (PeerId, Rank)> {
    let nodes = &cx.state.nodes;
    let voters = cx.state.council.voters().into_iter();
    let ranked = voters.filter_map(|peer| Some((peer, nodes.of_peer(peer)?)));
    ranked.filter(|&(_, rank)| nodes.up().contains(rank))
}
