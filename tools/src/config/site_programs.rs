//! The key `mail_program` and the table `[burst_buffer]`, which name programs for the whole instance.

use std::path::Path;
use std::time::Duration;

use banyan_sched::{BurstBufferRules, units};
use serde_json::{Value, json};

use super::entry::{ConfigError, Entry};
use super::render::{format_memory, format_time};
use crate::cli;

const BUFFER_KEYS: [&str; 5] = [
    "capacity",
    "max_per_user",
    "stage_in",
    "stage_out",
    "timeout",
];
const DEFAULT_STAGING_TIMEOUT: Duration = Duration::from_secs(3600);

/// The absolute path of a program. A relative one is joined to `directory`.
pub fn read_program(entry: &Entry, directory: &Path) -> Result<String, ConfigError> {
    let path =
        std::path::absolute(entry.path(directory)?).map_err(|error| entry.bad_value(error))?;
    (path.into_os_string().into_string()).map_err(|_| entry.bad_value("its path is not UTF-8"))
}

/// Reads `[burst_buffer]`.
pub fn read_burst_buffer(table: &Entry, directory: &Path) -> Result<BurstBufferRules, ConfigError> {
    let section = table.section()?;
    let mut rules = BurstBufferRules {
        capacity: 0,
        max_per_user: None,
        stage_in: String::new(),
        stage_out: String::new(),
        timeout: DEFAULT_STAGING_TIMEOUT,
    };
    for entry in &section.entries {
        let size = || match entry.scalar(units::parse_mebibytes)? {
            0 => Err(entry.bad_value("it must be at least 1M")),
            size => Ok(size),
        };
        match entry.key {
            "capacity" => rules.capacity = size()?,
            "max_per_user" => rules.max_per_user = Some(size()?),
            "stage_in" => rules.stage_in = read_program(entry, directory)?,
            "stage_out" => rules.stage_out = read_program(entry, directory)?,
            "timeout" => rules.timeout = entry.scalar(cli::parse_timeout)?,
            _ => return Err(entry.unknown_key(&BUFFER_KEYS)),
        }
    }
    for key in ["capacity", "stage_in", "stage_out"] {
        section.require(key)?;
    }
    Ok(rules)
}

/// `[burst_buffer]`, for `config show`.
pub fn render_burst_buffer(rules: &BurstBufferRules) -> Value {
    json!({
        "capacity": format_memory(rules.capacity),
        "max_per_user": rules.max_per_user.map(format_memory),
        "stage_in": rules.stage_in,
        "stage_out": rules.stage_out,
        "timeout": format_time(rules.timeout),
    })
}
