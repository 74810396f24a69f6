//! Parsing points in time in the forms that Slurm's commands accept, such as `now+1hour` or `16:00`.

use std::time::Duration;

use banyan_sched::{Timestamp, units};
use jiff::ZonedDateTime;
use jiff::civil::{Date, Time};

const MAX_BYTES: usize = 64;
/// The fewest digits of a Unix time. A shorter number could be a date, as in MMDDYY or YYYYMMDD.
const EPOCH_DIGITS: usize = 9;
const NAMED_HOURS: [(&str, i8); 5] = [
    ("midnight", 0),
    ("elevenses", 11),
    ("noon", 12),
    ("fika", 15),
    ("teatime", 16),
];
const UNIT_SECONDS: [(&str, u64); 5] = [
    ("second", 1),
    ("minute", 60),
    ("hour", 3600),
    ("day", 86_400),
    ("week", 7 * 86_400),
];

/// How to complete a time that has no day, or a day that has no year.
#[derive(Clone, Copy, PartialEq)]
enum Rollover {
    /// Use the next occurrence: at 10:00, `9:00` means tomorrow.
    Next,
    /// Use today, or this year, even if that is in the past.
    Current,
}

/// Parses a time to wait for, as in `--begin`. A missing day or year gives the next occurrence.
pub fn parse_future(text: &str) -> Result<Timestamp, String> {
    parse(text, &ZonedDateTime::now(), Rollover::Next)
}

/// Parses a time to look back to, as in `--since`. A missing day or year means the current one.
pub fn parse_past(text: &str) -> Result<Timestamp, String> {
    parse(text, &ZonedDateTime::now(), Rollover::Current)
}

/// The current time by this machine's clock.
pub fn now() -> Timestamp {
    Timestamp(jiff::Timestamp::now().as_microsecond())
}

/// Converts `time` to seconds since 1970, the form that all JSON output uses.
pub fn unix_seconds(time: Timestamp) -> f64 {
    time.0 as f64 / 1e6
}

fn parse(text: &str, now: &ZonedDateTime, rollover: Rollover) -> Result<Timestamp, String> {
    let normalized = text.trim().to_ascii_lowercase();
    let read = || {
        (normalized.parse().ok())
            .or_else(|| parse_unix_time(&normalized))
            .or_else(|| parse_relative(&normalized, now.timestamp()))
            .or_else(|| parse_civil(&normalized, now, rollover))
    };
    let time = (normalized.is_ascii() && normalized.len() <= MAX_BYTES).then(read);
    let time = time.flatten().ok_or(
        "give a time such as now+1hour, now-2days, 16:00, noon, tomorrow or 2027-01-20T12:30",
    )?;
    Ok(Timestamp(time.as_microsecond()))
}

/// Parses seconds since 1970, the form that JSON output uses.
fn parse_unix_time(text: &str) -> Option<jiff::Timestamp> {
    let whole = text.split('.').next()?;
    number::<u64>(whole).filter(|_| whole.len() >= EPOCH_DIGITS)?;
    let seconds = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
    jiff::Timestamp::UNIX_EPOCH.checked_add(seconds).ok()
}

fn parse_relative(text: &str, now: jiff::Timestamp) -> Option<jiff::Timestamp> {
    let offset = text.strip_prefix("now")?.trim_start();
    match offset.split_at_checked(1) {
        None => Some(now),
        Some(("+", span)) => now.checked_add(duration(span)?).ok(),
        Some(("-", span)) => now.checked_sub(duration(span)?).ok(),
        Some(_) => None,
    }
}

/// Parses a duration in Banyan's form, such as `90m`, or in Slurm's, such as `90minutes`.
fn duration(text: &str) -> Option<Duration> {
    let singular = text.strip_suffix('s').unwrap_or(text);
    let spelled = UNIT_SECONDS.iter().find_map(|&(unit, seconds)| {
        let count: u64 = number(singular.strip_suffix(unit)?.trim())?;
        Some(count.saturating_mul(seconds).to_string())
    });
    units::parse_duration(spelled.as_deref().unwrap_or(text)).ok()
}

/// Parses a day, a time of day, or both in either order.
fn parse_civil(text: &str, now: &ZonedDateTime, rollover: Rollover) -> Option<jiff::Timestamp> {
    let resolve = |day: &str, time| {
        let dates = candidate_dates(day, now.date())?;
        let mut times = dates.into_iter().filter_map(|date| {
            let local = date.to_datetime(time);
            let zoned = local.to_zoned_datetime(now.time_zone().clone());
            Some(zoned.ok()?.timestamp())
        });
        let first = times.next()?;
        let has_passed = rollover == Rollover::Next && first < now.timestamp();
        times.next().filter(|_| has_passed).or(Some(first))
    };
    if let Some(time) = parse_time_of_day(text) {
        return resolve("", time);
    }
    // Try each way to split the text into a day and a time. Never split between two digits, where a
    // typing error would be read as another time.
    let is_digit = |index: usize| text.as_bytes()[index].is_ascii_digit();
    let split_points = (1..text.len()).filter(|&index| !(is_digit(index - 1) && is_digit(index)));
    let both = split_points
        .map(|index| text.split_at(index))
        .find_map(|(left, right)| {
            let day = Some(left.trim_end_matches([' ', 't', '-'])).filter(|day| !day.is_empty());
            let day_first = || resolve(day?, parse_time_of_day(right)?);
            day_first().or_else(|| resolve(right.strip_prefix(' ')?, parse_time_of_day(left)?))
        });
    both.or_else(|| resolve(text, Time::midnight()).filter(|_| !text.is_empty()))
}

/// The dates that `text` may name, earliest first. There are two if it leaves the day or the year open.
fn candidate_dates(text: &str, today: Date) -> Option<Vec<Date>> {
    let date = |year, month, day| Date::new(year, number(month)?, number(day)?).ok();
    let year = |digits: &str| match digits.len() {
        2 => number::<i16>(digits).map(|year| 2000 + year),
        4 => number(digits),
        _ => None,
    };
    let day = match Vec::from_iter(text.split(['/', '.']))[..] {
        [""] => return Some(vec![today, today.tomorrow().ok()?]),
        ["today"] => today,
        ["tomorrow"] => today.tomorrow().ok()?,
        ["yesterday"] => today.yesterday().ok()?,
        [digits] if digits.len() == 6 => date(year(&digits[4..])?, &digits[..2], &digits[2..4])?,
        [dashed] => match Vec::from_iter(dashed.split('-'))[..] {
            [full, month, day] if full.len() == 4 => date(year(full)?, month, day)?,
            _ => return None,
        },
        [month, day] => {
            let years = [today.year(), today.year() + 1].into_iter();
            return Some(years.filter_map(|year| date(year, month, day)).collect());
        }
        [full, month, day] if full.len() == 4 => date(year(full)?, month, day)?,
        [month, day, digits] => date(year(digits)?, month, day)?,
        _ => return None,
    };
    Some(vec![day])
}

/// Parses `HH:MM[:SS]`, `HH[:MM[:SS]]` with `am` or `pm`, or a named hour such as `noon`.
fn parse_time_of_day(text: &str) -> Option<Time> {
    if let Some(&(_, hour)) = NAMED_HOURS.iter().find(|(name, _)| *name == text) {
        return Time::new(hour, 0, 0, 0).ok();
    }
    let with_suffix = |(word, shift): (&str, i8)| Some((text.strip_suffix(word)?, shift));
    let am_pm = [("am", 0), ("pm", 12)].into_iter().find_map(with_suffix);
    let digits = am_pm.map_or(text, |(digits, _)| digits.trim_end());
    let fields: Vec<i8> = digits.split(':').map(number).collect::<Option<_>>()?;
    let hour = match am_pm {
        Some((_, shift)) if (1..=12).contains(&fields[0]) => fields[0] % 12 + shift,
        None if fields.len() > 1 => fields[0],
        _ => return None,
    };
    let field = |index| fields.get(index).copied().unwrap_or(0);
    let time = Time::new(hour, field(1), field(2), 0);
    time.ok().filter(|_| fields.len() <= 3)
}

fn number<T: std::str::FromStr>(digits: &str) -> Option<T> {
    let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| is_plain)
}

#[cfg(test)]
mod tests {
    use jiff::tz::{TimeZone, offset};
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str, rollover: Rollover) -> Option<String> {
        let zone = TimeZone::fixed(offset(1));
        let now = jiff::civil::date(2026, 12, 26).at(10, 30, 0, 0);
        let time = parse(
            text,
            &now.to_zoned_datetime(zone.clone()).unwrap(),
            rollover,
        )
        .ok()?;
        let time = jiff::Timestamp::from_microsecond(time.0).unwrap();
        Some(zone.to_datetime(time).to_string())
    }

    #[test]
    fn slurms_forms_are_read() {
        for (texts, time) in [
            (&["now", " NOW "][..], "2026-12-26T10:30:00"),
            (
                &["now+60", "now+1minute", "now + 60 Seconds", "now+1m"],
                "2026-12-26T10:31:00",
            ),
            (
                &["now-1week", "now-7days", "now-168hours"],
                "2026-12-19T10:30:00",
            ),
            (
                &["16:00", "teatime", "4pm", "4:00 PM", "today16:00:00"],
                "2026-12-26T16:00:00",
            ),
            (&["noon", "12pm"], "2026-12-26T12:00:00"),
            (&["midnight", "tomorrow", "12:00am"], "2026-12-27T00:00:00"),
            (
                &["9:00", "tomorrowT09:00", "9am tomorrow"],
                "2026-12-27T09:00:00",
            ),
            (
                &[
                    "2027-01-20",
                    "2027/01/20",
                    "01/20/27",
                    "1/20",
                    "012027",
                    "01.20.27",
                ],
                "2027-01-20T00:00:00",
            ),
            (
                &["2027-01-20T12:34", "2027-01-20 12:34", "01/20/27-12:34"],
                "2027-01-20T12:34:00",
            ),
            (
                &["2026-01-01T00:00:00Z", "1767225600"],
                "2026-01-01T01:00:00",
            ),
        ] {
            for text in texts {
                assert_eq!(read(text, Rollover::Next).as_deref(), Some(time), "{text}");
            }
        }
        for text in [
            "",
            "60",
            "t",
            "now+",
            "now+1fortnight",
            "25:00",
            "13pm",
            "2027-02-30",
            "20/01/2027",
            "20270120",
            "01/212:30",
            "1:2:3:4",
            "t16:00",
        ] {
            assert_eq!(read(text, Rollover::Next), None, "{text}");
        }
    }

    #[test]
    fn looking_back_means_today_and_this_year() {
        assert_eq!(
            read("9:00", Rollover::Current).unwrap(),
            "2026-12-26T09:00:00"
        );
        assert_eq!(
            read("1/20", Rollover::Current).unwrap(),
            "2026-01-20T00:00:00"
        );
    }

    proptest! {
        #[test]
        fn what_is_read_reads_back(text in "(now|today|20[0-9]{2}-)?[0-2:/.+é-]{0,8}(pm|days)?") {
            if let Some(time) = read(&text, Rollover::Next).filter(|time| !time.contains('.')) {
                prop_assert_eq!(read(&time, Rollover::Next), Some(time));
            }
        }
    }
}
