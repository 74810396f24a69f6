//! Parses and prints durations, sizes and array ranges, in the forms that users write.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{Array, MAX_ARRAY_SIZE};

/// The longest duration: ten years, which is safe to add to any clock.
pub const MAX_DURATION: Duration = Duration::from_secs(3650 * 86_400);

const SECOND_MS: u64 = 1000;
const MINUTE_MS: u64 = 60 * SECOND_MS;
const HOUR_MS: u64 = 60 * MINUTE_MS;
const DAY_MS: u64 = 24 * HOUR_MS;
const TIME_UNITS: [(&str, u64); 5] = [
    ("d", DAY_MS),
    ("h", HOUR_MS),
    ("m", MINUTE_MS),
    ("s", SECOND_MS),
    ("ms", 1),
];

/// Text that is not a value of the expected kind.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Not a duration.
    #[error("{0:?} is not a duration such as 500ms, 90s, 5m, 2h, 1d, MM:SS, HH:MM:SS or D-HH:MM")]
    Duration(String),
    /// A duration longer than [`MAX_DURATION`].
    #[error("{0:?} is longer than the limit of {limit}", limit = format_duration(MAX_DURATION))]
    LongDuration(String),
    /// Not a size.
    #[error("{0:?} is not a size such as 4096, 512K, 10M, 2G or 1T")]
    Size(String),
    /// Not an array index or a range of indices.
    #[error("{0:?} is not an index or a rising range of indices, such as 7, 1-100 or 0-15:4")]
    Range(String),
    /// An array of more than [`MAX_ARRAY_SIZE`] members.
    #[error("an array may have at most {MAX_ARRAY_SIZE} members")]
    LargeArray,
    /// Not a limit on an array's running members.
    #[error("{0:?} after the '%' is not a number of members that may run at once")]
    Throttle(String),
}

/// Reads a duration. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    parse_duration_with_unit(text, SECOND_MS)
}

/// Reads a job's time limit. As in Slurm, a bare number is minutes, and 0 or -1 means no limit.
pub fn parse_time_limit(text: &str) -> Result<Option<Duration>, Error> {
    let is_word = |word| text.trim().eq_ignore_ascii_case(word);
    if is_word("unlimited") || is_word("infinite") || is_word("-1") {
        return Ok(None);
    }
    parse_duration_with_unit(text, MINUTE_MS)
        .map(|limit| Some(limit).filter(|limit| !limit.is_zero()))
}

/// Reads a duration in any form. A bare number is in units of `bare_ms` milliseconds.
fn parse_duration_with_unit(text: &str, bare_ms: u64) -> Result<Duration, Error> {
    let plain = text.trim().to_ascii_lowercase();
    let ms = if plain.contains([':', '-']) {
        parse_clock_ms(&plain)
    } else {
        parse_scaled(&plain, bare_ms).or_else(|| parse_suffixed_ms(&plain))
    };
    match ms.map(Duration::from_millis) {
        Some(duration) if duration <= MAX_DURATION => Ok(duration),
        Some(_) => Err(Error::LongDuration(text.to_owned())),
        None => Err(Error::Duration(text.to_owned())),
    }
}

/// Reads `MM:SS`, `HH:MM:SS` or `D-HH[:MM[:SS]]`.
fn parse_clock_ms(text: &str) -> Option<u64> {
    let (days, clock) = text
        .split_once('-')
        .map_or((None, text), |(a, b)| (Some(a), b));
    let units: &[u64] = match (days, clock.split(':').count()) {
        (None, 2) => &[MINUTE_MS, SECOND_MS],
        (_, ..=3) => &[HOUR_MS, MINUTE_MS, SECOND_MS],
        _ => return None,
    };
    let days = days.map(|days| (days, &DAY_MS));
    let mut fields = days.into_iter().chain(clock.split(':').zip(units));
    fields.try_fold(0, |sum: u64, (digits, &unit)| {
        Some(sum.saturating_add(parse_scaled(digits, unit)?))
    })
}

/// Reads terms such as `1h30m`.
fn parse_suffixed_ms(mut text: &str) -> Option<u64> {
    let mut sum: u64 = 0;
    loop {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let next = rest.trim_start_matches(char::is_alphabetic);
        let suffix = &rest[..rest.len() - next.len()];
        let (_, unit) = TIME_UNITS.iter().find(|(name, _)| *name == suffix)?;
        sum = sum.saturating_add(parse_scaled(number.trim(), *unit)?);
        if next.is_empty() {
            return Some(sum);
        }
        text = next;
    }
}

/// Reads a decimal `number` such as `1.5`, and multiplies it by `unit`. The result saturates, and is rounded
/// up so that only zero gives zero.
fn parse_scaled(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let divisor = 10u64.checked_pow(fraction.len().try_into().ok()?)?;
    let value = digits.parse().unwrap_or(u128::MAX);
    let scaled = value.saturating_mul(unit.into()).div_ceil(divisor.into());
    Some(scaled.try_into().unwrap_or(u64::MAX))
}

/// Writes a duration to the millisecond, such as `30s`, `5m` or `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    let mut rest = duration.as_millis();
    let mut text = String::new();
    for (suffix, unit) in TIME_UNITS {
        let count = rest / u128::from(unit);
        rest %= u128::from(unit);
        if count > 0 {
            text += &format!("{count}{suffix}");
        }
    }
    if text.is_empty() {
        "0s".to_owned()
    } else {
        text
    }
}

/// Reads a size in bytes. `K`, `M`, `G` and `T` are powers of 1024, and may end in `B` or `iB`.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let plain = text.trim().to_ascii_lowercase();
    let (number, suffix) = plain.split_at(plain.find(char::is_alphabetic).unwrap_or(plain.len()));
    let unit: Option<u64> = match suffix {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    };
    let bytes = unit.and_then(|unit| parse_scaled(number.trim_end(), unit));
    bytes
        .filter(|&bytes| bytes < u64::MAX)
        .ok_or_else(|| Error::Size(text.to_owned()))
}

/// Reads an amount of memory in MiB, rounded up. As in Slurm, a bare number is MiB.
pub fn parse_mebibytes(text: &str) -> Result<u64, Error> {
    let is_bare = !text.contains(char::is_alphabetic);
    let bytes = parse_size(&format!("{text}{}", if is_bare { "M" } else { "" }));
    let bytes = bytes.map_err(|_| Error::Size(text.to_owned()))?;
    Ok(bytes.div_ceil(1 << 20))
}

/// Reads an array, such as `1-100`, `0,6,16-32`, `0-15:4` or, with at most 5 members running at
/// once, `1-100%5`. As in Slurm, `%0` is no limit.
pub fn parse_array(text: &str) -> Result<Array, Error> {
    let (indices, throttle) = text.split_once('%').unwrap_or((text, "0"));
    let throttle = (throttle.trim().parse()).map_err(|_| Error::Throttle(throttle.to_owned()))?;
    let mut array = Array::from_iter(parse_array_indices(indices)?);
    array.throttle = Some(throttle).filter(|&limit| limit > 0);
    Ok(array)
}

/// Reads a list of index ranges, and returns each index once, ascending.
fn parse_array_indices(text: &str) -> Result<Vec<u32>, Error> {
    let mut indices = BTreeSet::new();
    // Repeated indices count too, so that the limit bounds the work as well as the result.
    let mut count = 0;
    for part in text.split(',') {
        let (first, last, step) =
            parse_array_range(part).ok_or_else(|| Error::Range(part.to_owned()))?;
        count += u64::from((last - first) / step) + 1;
        if count > MAX_ARRAY_SIZE as u64 {
            return Err(Error::LargeArray);
        }
        indices.extend((first..=last).step_by(step as usize));
    }
    Ok(indices.into_iter().collect())
}

fn parse_array_range(text: &str) -> Option<(u32, u32, u32)> {
    let (range, step) = text.split_once(':').unwrap_or((text, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<u32>().ok());
    Some((first?, last?, step?)).filter(|&(first, last, step)| first <= last && step > 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_are_read_in_every_form() {
        for (text, canonical) in [
            ("500ms", "500ms"),
            ("90s", "1m30s"),
            ("90", "1m30s"),
            ("0", "0s"),
            ("1.5H", "1h30m"),
            ("0.0001", "1ms"),
            (" 1d 2h ", "1d2h"),
            ("90:05", "1h30m5s"),
            ("01:02:03", "1h2m3s"),
            ("2-3", "2d3h"),
            ("2-3:04", "2d3h4m"),
            ("2-3:04:05", "2d3h4m5s"),
        ] {
            assert_eq!(format_duration(parse_duration(text).unwrap()), canonical);
        }
        for text in [
            "", "s", "-5", "5x", "1h30", "1:", "1:2:3:4", "1-2-3", "1e3", "nan", ".",
        ] {
            assert_eq!(parse_duration(text), Err(Error::Duration(text.into())));
        }
        for text in ["3651d", &"9".repeat(50)] {
            assert_eq!(parse_duration(text), Err(Error::LongDuration(text.into())));
        }
    }

    #[test]
    fn time_limits_follow_slurm() {
        assert_eq!(parse_time_limit("5"), Ok(Some(Duration::from_secs(300))));
        assert_eq!(parse_time_limit("5s"), Ok(Some(Duration::from_secs(5))));
        assert_eq!(parse_time_limit("0"), Ok(None));
        assert_eq!(parse_time_limit("UNLIMITED"), Ok(None));
    }

    #[test]
    fn sizes_are_binary() {
        for (text, bytes) in [
            ("7", 7),
            ("1k", 1024),
            ("10M", 10 << 20),
            ("1.5 GiB", 3 << 29),
        ] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "M", "-1", "1P", "1,5M", "99999999999T"] {
            assert_eq!(parse_size(text), Err(Error::Size(text.into())));
        }
    }

    #[test]
    fn arrays_are_sorted_and_bounded() {
        assert_eq!(parse_array_indices("9,0-8:4,4-5"), Ok(vec![0, 4, 5, 8, 9]));
        assert_eq!(
            parse_array_indices("1-100000").unwrap().len(),
            MAX_ARRAY_SIZE
        );
        assert_eq!(parse_array_indices("0-100000"), Err(Error::LargeArray));
        assert_eq!(parse_array_indices("0-4294967295"), Err(Error::LargeArray));
        for text in ["", "3-1", "1-9:0", "-1", "a"] {
            assert_eq!(parse_array_indices(text), Err(Error::Range(text.into())));
        }
    }

    #[test]
    fn an_array_may_have_a_throttle() {
        let read = |text| parse_array(text).map(|array| (array.size(), array.throttle));
        assert_eq!(read("1-9:2%2"), Ok((5, Some(2))));
        assert_eq!(read("1-9%0"), Ok((9, None)));
        assert_eq!(read("1-9%"), Err(Error::Throttle("".into())));
        assert_eq!(read("1%2,3"), Err(Error::Throttle("2,3".into())));
    }

    #[test]
    fn bare_memory_is_mebibytes() {
        for (text, mebibytes) in [("0", 0), ("100", 100), ("1k", 1), ("1.5g", 1536)] {
            assert_eq!(parse_mebibytes(text), Ok(mebibytes));
        }
        assert_eq!(parse_mebibytes("-1"), Err(Error::Size("-1".into())));
    }

    proptest! {
        #[test]
        fn a_written_duration_reads_back(ms in 0..=3650 * DAY_MS) {
            let duration = Duration::from_millis(ms);
            prop_assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
        }

        #[test]
        fn any_text_is_refused_or_within_limits(text in "[0-9]{0,22}[0-9.:,dmsTé -]{0,8}") {
            prop_assert!(parse_duration(&text).unwrap_or_default() <= MAX_DURATION);
            prop_assert!(parse_size(&text).unwrap_or_default() < u64::MAX);
            let indices = parse_array_indices(&text).unwrap_or_default();
            prop_assert!(indices.len() <= MAX_ARRAY_SIZE && indices.is_sorted_by(|a, b| a < b));
        }
    }
}
