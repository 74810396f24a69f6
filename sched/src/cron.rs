//! Cron schedules: works out when a `cron` entry is next due.

use croner::parser::{CronParser, FixedTimeRule};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::{Timestamp, units};

/// When a `cron` entry is due: a crontab pattern and its time zone. [`Self::next_after`] evaluates it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CronSchedule {
    /// The five fields of a crontab, a word such as `@daily`, or `@every DURATION`.
    pub pattern: String,
    /// The time zone of the pattern, in the POSIX form of `TZ`, so that it means the same on every node.
    pub zone: String,
}

impl CronSchedule {
    /// The maximum length of the pattern, and of the zone.
    pub const MAX_BYTES: usize = 256;

    /// Refuses a pattern that does not have exactly five fields, such as one with seconds or years. Entries
    /// from before cluster version 2 may have those fields, so [`Self::next_after`] still accepts them.
    pub fn check_fields(&self) -> Result<(), String> {
        let count = self.pattern.split_whitespace().count();
        if count == 5 || self.pattern.trim_start().starts_with('@') {
            return Ok(());
        }
        Err(format!(
            "it needs 5 fields, for minute, hour, day, month and weekday, and has {count}"
        ))
    }

    /// The first time after `time` at which the schedule is due. An error says what is wrong with the
    /// schedule.
    pub fn next_after(&self, time: Timestamp) -> Result<Timestamp, String> {
        if self.pattern.len().max(self.zone.len()) > Self::MAX_BYTES {
            return Err(format!("it has more than {} bytes", Self::MAX_BYTES));
        }
        let pattern = self.pattern.trim().to_ascii_lowercase();
        if let Some(period) = pattern.strip_prefix("@every") {
            let period = units::parse_duration(period).map_err(|error| error.to_string())?;
            if period.as_secs() == 0 {
                return Err("it would be due more than once a second".into());
            }
            let into_period = time.0.rem_euclid(period.as_micros() as i64);
            return Ok(Timestamp(time.0 - into_period).after(period));
        }
        if pattern == "@reboot" {
            return Err("@reboot is not supported, as an instance outlives any node's boot".into());
        }
        let cron = parser_for(&pattern)
            .parse(&pattern)
            .map_err(|error| format!("{error}"))?;
        let zone = TimeZone::posix(&self.zone).map_err(|error| error.to_string())?;
        let second = jiff::Timestamp::from_second(time.0.div_euclid(1_000_000));
        let start = second
            .map_err(|error| error.to_string())?
            .to_zoned_datetime(zone);
        let next = cron
            .find_next_occurrence(&start, false)
            .map_err(|_| "it would never be due")?;
        Ok(Timestamp(next.timestamp().as_microsecond()))
    }
}

/// Configures croner to read `pattern` as Vixie cron and cronie do. Those two treat a field as a wildcard if
/// it begins with `*`, as `*/2` does, whereas the crate croner looks at the whole field. Wildcards decide
/// whether both the day and the weekday must match, and what happens when the clocks change.
fn parser_for(pattern: &str) -> CronParser {
    let fields = pattern.split_whitespace();
    let stars = Vec::from_iter(fields.map(|field| field.starts_with('*')));
    let [minute, hour, day, _month, weekday] = stars[..] else {
        return CronParser::new();
    };
    let when_clocks_change = match minute || hour {
        true => FixedTimeRule::NoWildcard,
        false => FixedTimeRule::All,
    };
    CronParser::builder()
        .dom_and_dow(day || weekday)
        .fixed_time_rule(when_clocks_change)
        .build()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn schedule(pattern: &str) -> CronSchedule {
        CronSchedule {
            pattern: pattern.into(),
            zone: "CET-1CEST,M3.5.0,M10.5.0/3".into(),
        }
    }

    fn after(pattern: &str, time: &str) -> Result<String, String> {
        let time = Timestamp(time.parse::<jiff::Timestamp>().unwrap().as_microsecond());
        let next = schedule(pattern).next_after(time)?;
        Ok(jiff::Timestamp::from_microsecond(next.0)
            .unwrap()
            .to_string())
    }

    #[test]
    fn hours_are_those_of_the_zone_and_come_once_when_its_clocks_change() {
        for (pattern, time, next) in [
            (
                "0 9 * * MON",
                "2027-01-01T00:00:00Z",
                "2027-01-04T08:00:00Z",
            ),
            (" @Daily\r", "2027-07-01T12:00:00Z", "2027-07-01T22:00:00Z"),
            ("30 2 * * *", "2027-03-27T12:00:00Z", "2027-03-28T01:00:00Z"),
            (
                "30 2 * * *",
                "2027-10-31T00:30:00.4Z",
                "2027-11-01T01:30:00Z",
            ),
            ("@every 15m", "2027-01-01T00:15:00Z", "2027-01-01T00:30:00Z"),
        ] {
            assert_eq!(after(pattern, time).unwrap(), next, "{pattern}");
        }
        for pattern in [
            "",
            "* * *",
            "61 * * * *",
            "0 0 30 2 *",
            "@every 0",
            "@every 10ms",
        ] {
            assert!(after(pattern, "2027-01-01T00:00:00Z").is_err(), "{pattern}");
        }
    }

    #[test]
    fn five_fields_mean_what_they_do_in_a_crontab() {
        for (pattern, time, next) in [
            // If the day or the weekday begins with a star, both must match. Otherwise either is enough.
            (
                "0 1 */2 * MON",
                "2027-01-01T12:00:00Z",
                "2027-01-11T00:00:00Z",
            ),
            (
                "0 1 2 * */3",
                "2027-01-02T12:00:00Z",
                "2027-05-01T23:00:00Z",
            ),
            (
                "0 1 3 * MON",
                "2027-01-01T12:00:00Z",
                "2027-01-03T00:00:00Z",
            ),
            // Times without a star are neither skipped nor doubled when the clocks change.
            (
                "30 2,14 * * *",
                "2027-03-27T14:00:00Z",
                "2027-03-28T01:00:00Z",
            ),
            (
                "30 2,14 * * *",
                "2027-10-31T00:30:00Z",
                "2027-10-31T13:30:00Z",
            ),
            (
                "30 0-23/2 * * *",
                "2027-10-31T00:30:00Z",
                "2027-10-31T03:30:00Z",
            ),
            ("30 * * * *", "2027-10-31T00:30:00Z", "2027-10-31T01:30:00Z"),
            ("@hourly", "2027-10-31T00:00:00Z", "2027-10-31T01:00:00Z"),
        ] {
            assert_eq!(after(pattern, time).unwrap(), next, "{pattern}");
            assert_eq!(schedule(pattern).check_fields(), Ok(()));
        }
    }

    #[test]
    fn a_field_for_seconds_is_refused_but_a_stored_one_is_still_due() {
        assert!(schedule("0 2 * * * *").check_fields().is_err());
        let next = after("0 2 * * * *", "2027-01-01T00:00:00Z");
        assert_eq!(next.unwrap(), "2027-01-01T00:02:00Z");
    }

    proptest! {
        #[test]
        fn any_pattern_is_refused_or_due_later(
            pattern in "([*0-9][-/,0-9]{0,2} ){2}(\\* ){2}[*0-7Lé]|@every [0-9]{1,12}[smd]?",
            time in 0..1_i64 << 52,
        ) {
            let next = schedule(&pattern).next_after(Timestamp(time));
            prop_assert!(!next.is_ok_and(|next| next.0 <= time));
        }
    }
}
