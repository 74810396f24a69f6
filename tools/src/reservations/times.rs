//! Turns the start, length and repetition that a command gives into a reservation's times.

use std::time::Duration;

use banyan_api::reservation::ReservationInfo;
use banyan_jobspec::time_spec;
use banyan_sched::{Recurrence, ReservationTimes, Timestamp, units};
use clap::ValueEnum;
use jiff::tz::TimeZone;
use serde::Serialize;

/// A start that is no further in the past stands for now. An earlier one is probably a mistake.
const MAX_PAST_START: Duration = Duration::from_secs(600);

/// How often a reservation holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Repeat {
    Never,
    Hourly,
    Daily,
    Weekdays,
    Weekends,
    Weekly,
}

impl Repeat {
    /// The word for a reservation's recurrence. The days that it leaves out are told by their number, which is
    /// the same in every time zone.
    pub fn of(times: ReservationTimes) -> Self {
        match times.recurrence {
            None => Self::Never,
            Some(Recurrence::Hourly) => Self::Hourly,
            Some(Recurrence::Weekly) => Self::Weekly,
            Some(Recurrence::Daily(skipped)) => match skipped.count_ones() {
                2 => Self::Weekdays,
                5 => Self::Weekends,
                _ => Self::Daily,
            },
        }
    }

    fn recurrence(self, start: Timestamp, zone: &TimeZone) -> Option<Recurrence> {
        let start = jiff::Timestamp::from_microsecond(start.0).unwrap_or_default();
        let first = zone.to_datetime(start).weekday().to_monday_zero_offset();
        let weekend: u8 = (0..7)
            .filter(|day| (first + day) % 7 >= 5)
            .map(|day| 1_u8 << day)
            .sum();
        match self {
            Self::Never => None,
            Self::Hourly => Some(Recurrence::Hourly),
            Self::Daily => Some(Recurrence::Daily(0)),
            Self::Weekdays => Some(Recurrence::Daily(weekend)),
            Self::Weekends => Some(Recurrence::Daily(!weekend & 0x7f)),
            Self::Weekly => Some(Recurrence::Weekly),
        }
    }
}

/// When a reservation ends.
#[derive(Clone, Copy)]
pub enum ReservationEnd {
    After(Duration),
    At(Timestamp),
    Never,
}

impl ReservationEnd {
    /// Parses a duration as a time limit is written, except that 0 does not stand for ever.
    pub fn parse_duration(text: &str) -> Result<Self, String> {
        match units::parse_time_limit(text).map_err(|error| error.to_string())? {
            Some(duration) => Ok(Self::After(duration)),
            None if text.trim().starts_with('0') => {
                Err("a reservation lasts at least a second, or is `unlimited`".into())
            }
            None => Ok(Self::Never),
        }
    }

    /// Parses a time.
    pub fn parse_time(text: &str) -> Result<Self, String> {
        time_spec::parse_future(text).map(Self::At)
    }
}

/// What a command says about a reservation's times. What is `None` stays as it is.
#[derive(Clone, Copy, Default)]
pub struct TimesUpdate {
    pub start: Option<Timestamp>,
    pub end: Option<ReservationEnd>,
    pub repeat: Option<Repeat>,
}

impl TimesUpdate {
    /// The new times of the reservation `old`, or of a new one. They are whole seconds, so that one reservation
    /// can begin at the end that a listing shows for another.
    pub fn applied_to(self, old: Option<&ReservationInfo>) -> Result<ReservationTimes, String> {
        let whole = |time: Timestamp| Timestamp(time.0 - time.0.rem_euclid(1_000_000));
        let (mut times, now) = (
            old.map(|old| old.spec.times).unwrap_or_default(),
            time_spec::now(),
        );
        let repeat = self.repeat.unwrap_or(Repeat::of(times));
        let start = match (self.start, old) {
            (None, Some(old)) => old.start,
            (Some(start), _) if old.is_some() || repeat != Repeat::Never => whole(start),
            (Some(start), _) if now.since(start) > MAX_PAST_START => {
                return Err(
                    "the reservation would begin in the past; give a later start, or now".into(),
                );
            }
            (start, _) => whole(start.unwrap_or(now).max(now)),
        };
        if old.is_none() || self.start.is_some() || repeat != Repeat::of(times) {
            (times.start, times.recurrence) =
                (start, repeat.recurrence(start, &TimeZone::system()));
        }
        times.duration = match self.end {
            None => times.duration,
            Some(ReservationEnd::After(duration)) => Some(duration),
            Some(ReservationEnd::At(end)) if whole(end) > start => Some(whole(end).since(start)),
            Some(ReservationEnd::At(_)) => {
                return Err("the reservation would end before it begins".into());
            }
            Some(ReservationEnd::Never) => None,
        };
        Ok(times)
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::offset;

    use super::*;

    #[test]
    fn weekdays_and_weekends_are_those_of_the_local_zone() {
        let zone = TimeZone::fixed(offset(9));
        let local =
            |time: Timestamp| zone.to_datetime(jiff::Timestamp::from_microsecond(time.0).unwrap());
        for day in 0..7 {
            // At 20:00 UTC, the next day has begun in that zone.
            let start = Timestamp(0).after(Duration::from_secs((day * 24 + 20) * 3600));
            for (repeat, expected) in [
                (Repeat::Weekdays, &[1, 2, 3, 4, 5][..]),
                (Repeat::Weekends, &[6, 7]),
            ] {
                let (duration, recurrence) = (
                    Some(Duration::from_secs(60)),
                    repeat.recurrence(start, &zone),
                );
                let times = ReservationTimes {
                    start,
                    duration,
                    recurrence,
                };
                let spans = times.spans_after(start).take(expected.len());
                let mut days = Vec::from_iter(
                    spans.map(|span| local(span.start).weekday().to_monday_one_offset()),
                );
                days.sort_unstable();
                assert_eq!((&days[..], Repeat::of(times)), (expected, repeat));
            }
        }
    }
}
