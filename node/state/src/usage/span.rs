//! Turns resources that were held for a span of time into rows.

use banyan_api::usage::{HOUR_MS, Hours, RowKey, RowKind, UsageKey, UsageTotals};
use banyan_sched::{Charge, ChargePlace, PerResource, ResourceAmounts, ResourceKind, Timestamp};

/// The end of the last hour that has a number.
const END_OF_TIME_MS: u64 = u32::MAX as u64 * HOUR_MS;

/// Takes the rows that a function makes.
pub(super) type RowSink<'a, T = String> = &'a mut dyn FnMut(&RowKey<T>, UsageTotals);

/// A span of wall time, in milliseconds since 1970.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: u64,
    pub end: u64,
}

/// Milliseconds since 1970, or 0 for an earlier time.
pub(super) fn wall_ms(time: Timestamp) -> u64 {
    time.0.max(0) as u64 / 1000
}

/// The rows of a charge.
pub(super) fn charge_rows<T>(charge: &Charge, jobs: UsageKey<T>, sink: RowSink<T>) {
    let kind = match charge.place {
        ChargePlace::Own => RowKind::OwnJobs,
        ChargePlace::Delegated => RowKind::DelegatedJobs,
        ChargePlace::LocalPart => RowKind::LocalParts,
    };
    Span::of(charge).rows(kind, jobs, charge.held, sink);
}

impl Span {
    pub fn of(charge: &Charge) -> Self {
        let start = wall_ms(charge.began);
        let length = charge.duration.as_millis().min(END_OF_TIME_MS.into()) as u64;
        let end = (start + length).min(END_OF_TIME_MS);
        Self { start, end }
    }

    /// Whether any of the span's rows may be in `period`.
    pub fn touches(self, period: Hours) -> bool {
        self.start / HOUR_MS < period.end.into() && self.end / HOUR_MS >= period.first.into()
    }

    /// The rows of the machine's time. There are none if the span is empty or the amounts are all 0.
    pub fn machine_rows(self, kind: RowKind, amounts: ResourceAmounts, sink: RowSink) {
        if self.start < self.end && amounts != ResourceAmounts::default() {
            self.rows(kind, UsageKey::default(), amounts, sink);
        }
    }

    /// At most three rows, however long the span is: its first hour, the whole hours after that, and the rest.
    /// The first counts the attempt.
    fn rows<T>(self, kind: RowKind, jobs: UsageKey<T>, amounts: ResourceAmounts, sink: RowSink<T>) {
        let hours = Hours::default();
        let mut key = RowKey { hours, kind, jobs };
        let mut emit = |first: u64, end: u64, millis: u64, attempts| {
            (key.hours.first, key.hours.end) = (first as u32, end as u32);
            let time = PerResource::from_fn(|kind| u128::from(amounts[kind]) * u128::from(millis));
            sink(&key, UsageTotals { attempts, time });
        };
        let (second, last) = (self.start / HOUR_MS + 1, self.end / HOUR_MS);
        let first_millis = self.end.min(second * HOUR_MS) - self.start;
        emit(
            second - 1,
            second,
            first_millis,
            amounts[ResourceKind::Jobs],
        );
        if second < last {
            emit(second, last, HOUR_MS, 0);
        }
        if second <= last && self.end > last * HOUR_MS {
            emit(last, last + 1, self.end % HOUR_MS, 0);
        }
    }
}
