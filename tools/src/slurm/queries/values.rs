//! Formats times, durations and other values as Slurm's commands print them.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use banyan_sched::{Exit, Timestamp, hostlist};
use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;

use super::syntax::report_error;

/// The text of one field, and its place in the order of `--sort`.
#[derive(Clone, Default)]
pub struct Value<'a> {
    /// What is printed.
    pub text: Cow<'a, str>,
    /// Whether the text is printed in full even if its column is narrower, as times are.
    pub overflows: bool,
    rank: i64,
}

/// The value of a text that is not set.
pub const NULL: Value = Value::fixed("(null)");
/// The value of a field that does not apply.
pub const NOT_APPLICABLE: Value = Value::fixed("N/A");

impl<'a> Value<'a> {
    /// A value that sorts by its text.
    pub const fn fixed(text: &'a str) -> Self {
        let text = Cow::Borrowed(text);
        Self {
            text,
            overflows: false,
            rank: 0,
        }
    }

    /// A value that sorts by `rank`, and then by its text.
    pub fn ranked(rank: impl TryInto<i64>, text: impl Into<Cow<'a, str>>) -> Self {
        let (rank, text) = (rank.try_into().unwrap_or(i64::MAX), text.into());
        Self {
            text,
            overflows: false,
            rank,
        }
    }

    fn overflowing(mut self) -> Self {
        self.overflows = true;
        self
    }

    /// The text, or `(null)`.
    pub fn or_null(text: Option<impl Into<Cow<'a, str>>>) -> Self {
        text.map_or(NULL, |text| Self::ranked(0, text))
    }

    /// The number, or else `otherwise`.
    pub fn number_or(number: Option<impl Into<Self>>, otherwise: &'a str) -> Self {
        number.map_or(Self::fixed(otherwise), Into::into)
    }

    /// The time, or else `otherwise`, which sorts last.
    pub fn time_or(when: Option<Timestamp>, otherwise: &'a str) -> Self {
        when.map_or(Self::ranked(i64::MAX, otherwise), |when| {
            Self::ranked(seconds(when), time(when)).overflowing()
        })
    }

    /// The duration in the short form, or else `otherwise`, which sorts last.
    pub fn duration_or(span: Option<Duration>, otherwise: &'a str) -> Self {
        span.map_or(Self::ranked(i64::MAX, otherwise), |span| {
            Self::ranked(span.as_secs(), short_duration(span)).overflowing()
        })
    }

    /// Compares for sorting.
    pub fn compare(&self, other: &Self) -> Ordering {
        self.rank
            .cmp(&other.rank)
            .then_with(|| match self.text == other.text {
                true => Ordering::Equal,
                false => hostlist::natural_order(&self.text, &other.text),
            })
    }
}

impl std::fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::fixed(text)
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Self::ranked(0, text)
    }
}

macro_rules! from_numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Value<'_> {
            fn from(number: $type) -> Self {
                Self::ranked(number, number.to_string())
            }
        }
    )*};
}

from_numbers!(i32, u32, u64, usize);

/// Whole seconds since 1970.
pub fn seconds(time: Timestamp) -> i64 {
    time.0.div_euclid(1_000_000)
}

/// The time from `start` to `end`, between whole seconds so that it agrees with the printed times. It is 0 if
/// the clocks disagree.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    Duration::from_secs((seconds(end) - seconds(start)).try_into().unwrap_or(0))
}

/// Formats a time in the user's zone, as `$SLURM_TIME_FORMAT` says.
pub fn time(time: Timestamp) -> String {
    const STANDARD: &str = "%FT%T";
    // Every row of a listing may keep a time, so their length must not be the user's choice.
    const MAX_FORMAT_BYTES: usize = 64;
    static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
    static FORMAT: LazyLock<String> = LazyLock::new(|| {
        let format = std::env::var("SLURM_TIME_FORMAT").unwrap_or_default();
        let is_valid = || {
            format.len() <= MAX_FORMAT_BYTES
                && format.contains('%')
                && strtime::format(&format, &ZonedDateTime::now()).is_ok()
        };
        match &*format {
            "" | "standard" => STANDARD.into(),
            _ if format == "relative" || is_valid() => format,
            _ => {
                report_error(&format!("invalid SLURM_TIME_FORMAT = '{format}'"));
                STANDARD.into()
            }
        }
    });
    let Ok(time) = jiff::Timestamp::from_microsecond(time.0) else {
        return "Unknown".into();
    };
    let local = time.to_zoned_datetime(ZONE.clone());
    let format = match FORMAT.as_str() {
        "relative" => match local
            .date()
            .duration_since(ZonedDateTime::now().date())
            .as_hours()
            / 24
        {
            0 => "%T",
            -1 => "Ystday %R",
            1 => "Tomorr %R",
            2..=6 => "%a %R",
            -365..=365 => "%-d %b %R",
            _ => "%-d %b %Y",
        },
        format => format,
    };
    strtime::format(format, &local).unwrap_or_default()
}

/// The current time, as a long listing begins with it.
pub fn date_line() -> String {
    strtime::format("%a %b %d %T %Y", &ZonedDateTime::now()).unwrap_or_default()
}

/// Formats a duration as `M:SS`, `H:MM:SS` or `D-HH:MM:SS`.
fn short_duration(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!(
            "{}:{:02}:{:02}",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        ),
        _ => duration(span),
    }
}

/// Formats a duration as `[D-]HH:MM:SS`.
pub fn duration(span: Duration) -> String {
    let seconds = span.as_secs();
    let clock = format!(
        "{:02}:{:02}:{:02}",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    );
    match seconds / 86_400 {
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}

/// Formats a time limit like [`duration`].
pub fn limit(span: Option<Duration>) -> String {
    span.map_or("UNLIMITED".into(), duration)
}

/// Formats CPU time: below an hour as `MM:SS.mmm`, and otherwise like [`duration`].
pub fn cpu_time(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..3600 if !span.is_zero() => {
            format!(
                "{:02}:{:02}.{:03}",
                seconds / 60,
                seconds % 60,
                span.subsec_millis()
            )
        }
        _ => duration(span),
    }
}

/// Formats an exit as `STATUS:SIGNAL`.
pub fn exit_code(exit: Option<Exit>) -> String {
    match exit.unwrap_or(Exit::Code(0)) {
        Exit::Code(code) => format!("{code}:0"),
        Exit::Signal(signal) => format!("0:{signal}"),
    }
}

/// Formats ascending indices as in `0-5,9%2`, cut to the length that `$SLURM_BITSTR_LEN` gives.
pub fn indices(indices: &[u32], throttle: Option<u32>) -> String {
    let gaps = Vec::from_iter(indices.windows(2).map(|pair| pair[1] - pair[0]));
    let mut text = match (indices, gaps.first()) {
        ([first, .., last], Some(&step @ 2..))
            if last - first > 10 && indices.len() > 5 && gaps.iter().all(|&gap| gap == step) =>
        {
            format!("{first}-{last}:{step}")
        }
        _ => {
            let runs = indices.chunk_by(|a, b| b - a == 1).map(|run| match run {
                [first, .., last] => format!("{first}-{last}"),
                _ => run[0].to_string(),
            });
            Vec::from_iter(runs).join(",")
        }
    };
    let length = std::env::var("SLURM_BITSTR_LEN").ok();
    let length: usize = length.and_then(|text| text.parse().ok()).unwrap_or(64);
    if length > 0 && text.len() >= length {
        text.truncate(length.saturating_sub(4));
        text.push_str("...");
    }
    text + &throttle
        .map(|limit| format!("%{limit}"))
        .unwrap_or_default()
}

/// The name of a group, or else its number.
pub fn group_name(gid: u32) -> String {
    static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || match nix::unistd::Group::from_gid(gid.into()) {
        Ok(Some(group)) => group.name,
        _ => gid.to_string(),
    };
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.entry(gid).or_insert_with(look_up).clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_grow_by_hours_and_days() {
        let spans = [59, 3600, 90_061].map(Duration::from_secs);
        assert_eq!(spans.map(short_duration), ["0:59", "1:00:00", "1-01:01:01"]);
        assert_eq!(spans.map(duration), ["00:00:59", "01:00:00", "1-01:01:01"]);
        assert_eq!(spans.map(cpu_time), ["00:59.000", "01:00:00", "1-01:01:01"]);
    }

    #[test]
    fn indices_fold_into_ranges_or_steps() {
        assert_eq!(indices(&[0, 1, 2, 9], Some(2)), "0-2,9%2");
        assert_eq!(indices(&[0, 4, 8], None), "0,4,8");
        assert_eq!(indices(&[0, 4, 8, 12, 16, 20], None), "0-20:4");
    }
}
