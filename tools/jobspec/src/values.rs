//! Parsers for the values of job options. The configuration file and other commands use them too.

use std::time::Duration;

use banyan_sched::{
    Array, Constraint, MAX_JOB_NAME_BYTES, MAX_LABEL_BYTES, MAX_PARTITIONS, MAX_TASKS, MailRequest,
    MailTypes, TimeLimit, Tolerate, hostlist, units,
};
use clap::builder::RangedI64ValueParser;
use clap::value_parser;
use nix::sys::signal::Signal;

use crate::gres;
use crate::options::NodeCounts;

/// The value of `--exclusive`: whom a job keeps off its nodes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exclusive {
    Nobody,
    /// All other jobs.
    Job,
    /// The jobs of other users.
    User,
}

impl Exclusive {
    pub fn parse(text: &str) -> Result<Self, String> {
        match (&*text.to_ascii_lowercase(), parse_bool(text)) {
            ("exclusive" | "allocation", _) | (_, Ok(true)) => Ok(Self::Job),
            (_, Ok(false)) => Ok(Self::Nobody),
            ("user", _) => Ok(Self::User),
            ("mcs", _) => Err("Banyan has no MCS labels; use --exclusive=user".into()),
            ("topo", _) => Err("Banyan cannot reserve a whole switch for a job".into()),
            _ => Err("use --exclusive or --exclusive=user".into()),
        }
    }
}

/// Parses the value of `-N` into the minimum, and the maximum if that is larger.
pub fn node_range(text: &str) -> Result<(u32, Option<u32>), String> {
    NodeCounts::parse(text).map(|counts| (counts.min, counts.max))
}

/// A parser for a count from 1 to [`MAX_TASKS`].
pub fn count_parser() -> RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(MAX_TASKS))
}

/// Checks the length of a job's name or key.
pub fn job_name(name: &str) -> Result<String, String> {
    short_text(name, MAX_JOB_NAME_BYTES)
}

/// Checks the length of a label, such as a job's comment.
pub fn label(text: &str) -> Result<String, String> {
    short_text(text, MAX_LABEL_BYTES)
}

fn short_text(text: &str, max_bytes: usize) -> Result<String, String> {
    match text.len() <= max_bytes {
        true => Ok(text.to_owned()),
        false => Err(format!("it may have at most {max_bytes} bytes")),
    }
}

/// Parses the value of `--time`.
pub fn time_limit(text: &str) -> Result<TimeLimit, units::Error> {
    units::parse_time_limit(text).map(Into::into)
}

/// Parses a list of partitions, and drops repeats.
pub fn partitions(list: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    for name in gres::split_list(list).map(gres::parse_name) {
        let name = name?;
        if !names.contains(&name) {
            names.push(name);
        }
        if names.len() > MAX_PARTITIONS {
            return Err(format!("there are at most {MAX_PARTITIONS} partitions"));
        }
    }
    Ok(names)
}

/// Checks an expression of features, which may be empty.
pub fn constraint(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Ok(String::new()),
        text => text.parse::<Constraint>().map(|_| text.to_owned()),
    }
}

/// Checks the name of a reservation, which may be empty. The instance knows which names exist.
pub fn reservation(name: &str) -> Result<String, String> {
    label(name.trim())
}

/// The value of `--switches`.
#[derive(Clone, Copy)]
pub(crate) struct Switches {
    /// The most leaf switches. 0 is no limit.
    pub count: u32,
    pub wait: Option<Duration>,
}

impl Switches {
    /// Parses `COUNT[@WAIT]`. As in a time limit, a bare WAIT is minutes.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (count, wait) = text
            .split_once('@')
            .map_or((text, None), |(count, wait)| (count, Some(wait)));
        let count = count
            .trim()
            .parse()
            .map_err(|_| "give a number of switches, as in 2 or 2@10:00")?;
        let wait = match wait
            .map(units::parse_time_limit)
            .transpose()
            .map_err(|error| error.to_string())?
        {
            // A time limit of 0 is no limit, but a wait of 0 is no wait.
            Some(None) if wait.is_some_and(|wait| wait.starts_with('0')) => Some(Duration::ZERO),
            wait => wait.flatten(),
        };
        Ok(Self { count, wait })
    }
}

/// Parses the value of `--mail-type`, which may be empty.
pub fn mail_types(list: &str) -> Result<MailTypes, String> {
    let words = gres::split_list(list).chain(["NONE"]);
    Vec::from_iter(words).join(",").parse()
}

/// Checks the value of `--mail-user`, which may be empty.
pub fn mail_recipients(list: &str) -> Result<String, String> {
    let recipients = Vec::from_iter(gres::split_list(list)).join(",");
    let mail = MailRequest {
        recipients,
        ..MailRequest::default()
    };
    mail.check().map(|()| mail.recipients)
}

/// Writes `array` as `--array` takes it.
pub(crate) fn format_array(array: &Array) -> String {
    let indices = Vec::from_iter(array.indices());
    let ranges = (indices.chunk_by(|a, b| a.checked_add(1) == Some(*b))).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let throttle = array.throttle.map(|limit| format!("%{limit}"));
    Vec::from_iter(ranges).join(",") + &throttle.unwrap_or_default()
}

/// Parses a signal's name or number.
pub fn signal_number(text: &str) -> Result<u8, String> {
    let name = format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG"));
    let by_name = name.parse::<Signal>().map(|signal| signal as u8);
    let number = by_name.ok().or(text.parse().ok());
    let highest = libc::SIGRTMAX();
    number
        .filter(|&number| (1..=highest).contains(&number.into()))
        .ok_or_else(|| format!("a signal is a name such as USR1, or a number from 1 to {highest}"))
}

/// The first paragraph of clap's error, joined into one line. The tips and the usage are left out.
pub fn error_message(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join(" ")
}

/// Returns the word in `known` with the smallest edit distance to `word`.
pub fn closest_match<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    // Computing the distance takes time in proportion to both lengths, so cut `word`. No known word is long.
    let word = format!("{word:.64}").to_lowercase();
    let distance = |known: &&str| strsim::damerau_levenshtein(&word, known);
    known.into_iter().min_by_key(distance).unwrap_or_default()
}

/// The message for an unknown `key`, which suggests the closest of the `known` keys.
pub fn unknown_key<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let key = format!("{key:.64}");
    let nearest = closest_match(&key, known);
    format!("unknown key {key:?}; the nearest known key is {nearest:?}")
}

/// Looks `text` up in `words`, ignoring case and treating '-' as '_'.
pub fn parse_choice<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let normalized = text.trim().to_ascii_lowercase().replace('-', "_");
    let found = words.iter().find(|(word, _)| *word == normalized);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let words = Vec::from_iter(words.iter().map(|&(word, _)| word));
        format!("{text:?} is not one of {}", words.join(", "))
    })
}

/// Parses a boolean from a source that has no flags, such as a variable or a configuration file.
pub fn parse_bool(text: &str) -> Result<bool, String> {
    let (yes, no) = (["true", "yes", "1"], ["false", "no", "0"]);
    let words = [yes.map(|word| (word, true)), no.map(|word| (word, false))];
    parse_choice(text, words.as_flattened())
}

/// Checks a hostlist that a user has typed, and returns it in the form that is stored and sent.
pub fn parse_hostlist(list: &str) -> Result<String, String> {
    match hostlist::from_typed(list) {
        Ok(list) if list.bytes().all(|byte| byte == b',') => {
            Err("the hostlist names no node".to_owned())
        }
        Ok(list) => Ok(list),
        Err(error) => Err(error.to_string()),
    }
}

/// Splits a hostlist into its entries, at the commas outside brackets.
pub fn split_hostlist(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    list.split(move |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    })
}

/// Parses a duration that must be longer than zero.
pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    match units::parse_duration(text).map_err(|error| error.to_string())? {
        Duration::ZERO => Err("it must be longer than 0".to_owned()),
        limit => Ok(limit),
    }
}

/// Parses the value of `--tolerate`.
pub(crate) fn tolerate(word: &str) -> Result<Tolerate, &'static str> {
    match &*word.to_ascii_lowercase() {
        "none" => Ok(Tolerate::None),
        "start" => Ok(Tolerate::Start),
        "all" => Ok(Tolerate::All),
        _ => Err("use none, start or all"),
    }
}
