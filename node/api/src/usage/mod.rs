//! Reports of what jobs have held, and of how the machine's time was spent. Start with
//! [`Client::job_usage`](crate::Client::job_usage) and [`Client::machine_time`](crate::Client::machine_time).
//!
//! Usage is kept as rows that add up. Each page of a report has the sum of some rows, and the client adds up
//! the pages in a [`UsageTable`].

mod machine;
mod table;

use std::ops::AddAssign;

use banyan_sched::{PerResource, ResourceKind, Timestamp};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::machine::MachineTime;
pub use self::table::{MalformedTable, UsageTable};

/// The milliseconds of an hour.
pub const HOUR_MS: u64 = 3_600_000;
/// Reports have only this many bytes of an account, a QOS or a workload key.
pub const MAX_REPORTED_LABEL_BYTES: usize = 64;
/// Stands for the labels of a user who has had too many different ones in a day.
pub const OTHER_LABEL: &str = "(other)";

/// `amount × milliseconds` for each resource. The amounts are multiplied by [`ResourceKind::scale`].
pub type ResourceMillis = PerResource<u128>;

/// A period of whole hours, which are numbered from 1970 in UTC.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Hours {
    /// The first hour.
    pub first: u32,
    /// The hour after the last.
    pub end: u32,
}

impl Hours {
    /// All time.
    pub const ALL: Self = Self {
        first: 0,
        end: u32::MAX,
    };

    /// The hour that contains `time`. A time before 1970 is in hour 0.
    pub fn containing(time: Timestamp) -> u32 {
        (time.0.max(0) as u64 / 1000 / HOUR_MS) as u32
    }

    /// When `hour` begins.
    pub fn start_of(hour: u32) -> Timestamp {
        Timestamp(i64::from(hour).saturating_mul(HOUR_MS as i64 * 1000))
    }

    /// How many hours the period has.
    pub fn count(self) -> u32 {
        self.end.saturating_sub(self.first)
    }

    /// The hours that are in both periods, if there are any.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let (first, end) = (self.first.max(other.first), self.end.min(other.end));
        (first < end).then_some(Self { first, end })
    }

    /// The shortest period that contains all of `periods`, if there are any.
    pub fn covering(periods: impl IntoIterator<Item = Self>) -> Option<Self> {
        periods.into_iter().reduce(|one, other| Self {
            first: one.first.min(other.first),
            end: one.end.max(other.end),
        })
    }
}

/// The part of a label that reports have.
pub fn reported_label(label: &str) -> &str {
    &label[..label.floor_char_boundary(MAX_REPORTED_LABEL_BYTES)]
}

/// The fields of a [`UsageKey`] by which a report tells jobs apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grouping {
    /// The user's name and uid.
    pub user: bool,
    /// The account.
    pub account: bool,
    /// The QOS.
    pub qos: bool,
    /// The workload key.
    pub wckey: bool,
    /// The partition.
    pub partition: bool,
    /// The job's CPUs.
    pub size: bool,
}

/// What some jobs have in common. A field is empty or 0 if the jobs lack it, or are not grouped by it. Inside a
/// [`UsageTable`], `T` is the number of a text.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct UsageKey<T = String> {
    /// The owner's uid.
    pub uid: u32,
    /// The CPUs that each job had at its start.
    pub size: u64,
    /// The owner's name.
    pub user: T,
    /// The account.
    pub account: T,
    /// The QOS.
    pub qos: T,
    /// The workload key.
    pub wckey: T,
    /// The partition.
    pub partition: T,
}

impl<T> UsageKey<T> {
    /// The five texts, in the order of the fields.
    pub fn texts(&self) -> [&T; 5] {
        [
            &self.user,
            &self.account,
            &self.qos,
            &self.wckey,
            &self.partition,
        ]
    }

    /// The key with each text converted.
    pub fn map<'a, U>(&'a self, convert: impl FnMut(&'a T) -> U) -> UsageKey<U> {
        let [user, account, qos, wckey, partition] = self.texts().map(convert);
        UsageKey {
            uid: self.uid,
            size: self.size,
            user,
            account,
            qos,
            wckey,
            partition,
        }
    }
}

impl<T: Default> UsageKey<T> {
    /// The key with only the fields of `grouping`.
    pub fn grouped(self, grouping: Grouping) -> Self {
        fn kept<T: Default>(is_kept: bool, value: T) -> T {
            if is_kept { value } else { T::default() }
        }
        Self {
            uid: kept(grouping.user, self.uid),
            size: kept(grouping.size, self.size),
            user: kept(grouping.user, self.user),
            account: kept(grouping.account, self.account),
            qos: kept(grouping.qos, self.qos),
            wckey: kept(grouping.wckey, self.wckey),
            partition: kept(grouping.partition, self.partition),
        }
    }
}

/// What some jobs have held in a period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageTotals {
    /// How many attempts began in the period.
    pub attempts: u64,
    /// What was held, without the QOS's usage factor. For [`ResourceKind::Jobs`] it is the running time.
    pub time: ResourceMillis,
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, other: Self) {
        self.attempts = self.attempts.saturating_add(other.attempts);
        for kind in ResourceKind::ALL {
            self.time[kind] = self.time[kind].saturating_add(other.time[kind]);
        }
    }
}

/// What a row counts. The numbers are stored.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum RowKind {
    /// Jobs on the instance's own nodes.
    #[default]
    OwnJobs = 0,
    /// Delegated jobs, which count only for their users.
    DelegatedJobs = 1,
    /// The local parts of delegated jobs, which count only for the machine.
    LocalParts = 2,
    /// All that the nodes have.
    Capacity = 3,
    /// See [`MachineTime::down`].
    Down = 4,
    /// See [`MachineTime::maintenance`].
    Maintenance = 5,
    /// See [`MachineTime::reserved`].
    Reserved = 6,
}

impl RowKind {
    const ALL: [Self; 7] = [
        Self::OwnJobs,
        Self::DelegatedJobs,
        Self::LocalParts,
        Self::Capacity,
        Self::Down,
        Self::Maintenance,
        Self::Reserved,
    ];
}

/// Identifies a row. The row's [`UsageTotals`] are those of *each* of its hours, so that one row covers all the
/// whole hours of a long job.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct RowKey<T = String> {
    /// The row's hours. A report on jobs sums over its period, and leaves this empty.
    pub hours: Hours,
    /// What the row counts.
    pub kind: RowKind,
    /// Which jobs it counts.
    pub jobs: UsageKey<T>,
}

impl<T> RowKey<T> {
    /// The key with each text converted.
    pub fn map<'a, U>(&'a self, convert: impl FnMut(&'a T) -> U) -> RowKey<U> {
        RowKey {
            hours: self.hours,
            kind: self.kind,
            jobs: self.jobs.map(convert),
        }
    }
}

/// What a report is about.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum UsageSubject {
    /// What jobs have held.
    Jobs(Grouping),
    /// How the time of the instance's own nodes was spent.
    Machine,
}

/// Asks for a report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageRequest {
    /// The period.
    pub period: Hours,
    /// What the report is about.
    pub subject: UsageSubject,
}

impl UsageRequest {
    /// What a stored row adds to the report, if anything.
    pub fn select<T: Default>(
        &self,
        key: RowKey<T>,
        totals: UsageTotals,
    ) -> Option<(RowKey<T>, UsageTotals)> {
        let hours = key.hours.overlap(self.period)?;
        match (self.subject, key.kind) {
            (UsageSubject::Jobs(grouping), RowKind::OwnJobs | RowKind::DelegatedJobs) => {
                let (jobs, count) = (key.jobs.grouped(grouping), hours.count().into());
                let time = PerResource::from_fn(|kind| totals.time[kind].saturating_mul(count));
                let key = RowKey {
                    jobs,
                    ..RowKey::default()
                };
                Some((key, UsageTotals { time, ..totals }))
            }
            (UsageSubject::Jobs(_), _) | (UsageSubject::Machine, RowKind::DelegatedJobs) => None,
            (UsageSubject::Machine, kind) => {
                let jobs = UsageKey::default();
                Some((RowKey { hours, kind, jobs }, totals))
            }
        }
    }
}

/// Where a page of a report begins. The default is the first page.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageCursor {
    /// Earlier pages have covered the blobs with lower numbers.
    pub blob: u64,
    /// Earlier pages have also covered all the report's rows up to this one.
    pub after: Option<Box<RowKey>>,
}

/// Part of a report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsagePage {
    /// An [encoded table](UsageTable::encode), which adds to those of the other pages.
    pub table: Bytes,
    /// The next page, unless this is the last.
    pub next: Option<UsageCursor>,
    /// See [`UsageReport::lost`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost: Option<Hours>,
}

/// A whole report.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct UsageReport<T> {
    /// The usage, without any that is lost.
    pub usage: T,
    /// Set if a blob that the report needs is lost. Some usage in these hours may then be missing.
    pub lost: Option<Hours>,
}
