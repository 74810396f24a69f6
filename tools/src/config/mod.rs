//! Reading the TOML configuration file. `docs/configuration.md` describes its keys.

pub mod accounting;
pub mod advice;
pub mod command;
mod entry;
pub mod groups;
pub mod preemption;
mod render;
mod rules;
mod site_programs;
pub mod switches;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use banyan_api::quota::Quotas;
use banyan_jobspec::gres;
use banyan_node::{Address, Hooks, NodeScripts, Settings};
use banyan_sched::{Group, units};
use toml::de::DeTable;

use self::entry::{ConfigError, Entry};
use crate::failure::{Context, Failure, Outcome};
use crate::{cli, seeds};

/// The configuration file of a system-wide agent.
pub const DEFAULT_PATH: &str = "/etc/banyan/banyan.toml";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_OPERATORS: usize = 1024;
const MAX_USER_BYTES: usize = 128;
/// The keys that come before any table.
const TOP_LEVEL_KEYS: [&str; 27] = [
    "key",
    "join",
    "listen",
    "state_dir",
    "socket",
    "fanout",
    "council",
    "council_nodes",
    "node_grace",
    "output_limit",
    "output_retention",
    "max_user_key_bytes",
    "max_user_value_bytes",
    "max_user_pins",
    "max_user_output_bytes",
    "prolog",
    "epilog",
    "resize",
    "submit_hook",
    "mail_program",
    "hook_timeout",
    "health",
    "health_interval",
    "reboot",
    "reboot_timeout",
    "operators",
    "metrics",
];

/// A parsed configuration file. `settings` belong to the whole instance, and the other fields to one
/// agent. A field is `None` if the file leaves its key out.
#[derive(Debug, Default, PartialEq)]
pub struct Config {
    /// The cluster key file.
    pub key: Option<PathBuf>,
    /// The seeds.
    pub join: Option<Vec<Address>>,
    /// The UDP address for traffic between agents.
    pub listen: Option<SocketAddr>,
    /// The agent's state directory.
    pub state_dir: Option<PathBuf>,
    /// The socket for clients.
    pub socket: Option<PathBuf>,
    /// The prolog, epilog and resize hooks.
    pub hooks: Hooks,
    /// The program that checks or changes each submitted job.
    pub submit_hook: Option<PathBuf>,
    /// The health and reboot scripts.
    pub scripts: NodeScripts,
    /// The TCP address of the Prometheus endpoint.
    pub metrics: Option<SocketAddr>,
    /// The same as `settings.fanout`, but `None` if the file leaves it out. `config apply` then keeps the
    /// current fanout, whereas it resets other omitted settings to their defaults.
    pub fanout: Option<u32>,
    /// The settings of the instance, with defaults for omitted keys.
    pub settings: Settings,
}

impl Config {
    /// Reads and parses the file at `path`.
    pub fn load(path: &Path) -> Outcome<Self> {
        Self::parse(&Self::read(path)?, path)
    }

    /// Reads the text of the file at `path`, and checks that it parses.
    pub fn read_checked(path: &Path) -> Outcome<String> {
        let text = Self::read(path)?;
        Self::parse(&text, path).map(|_| text)
    }

    /// Reads the text of the file, which may have at most [`MAX_FILE_BYTES`].
    pub fn read(path: &Path) -> Outcome<String> {
        let action = format!("read the configuration {}", path.display());
        let mut text = String::new();
        let mut file = File::open(path).cannot(&action)?.take(MAX_FILE_BYTES + 1);
        if file.read_to_string(&mut text).cannot(&action)? as u64 > MAX_FILE_BYTES {
            return Err(format!("it is longer than {MAX_FILE_BYTES} bytes")).cannot(&action);
        }
        Ok(text)
    }

    /// Parses `text`, the content of the file at `path`. Relative paths are joined to that file's directory.
    pub fn parse(text: &str, path: &Path) -> Outcome<Self> {
        Self::from_toml(text, path.parent().unwrap_or(path)).map_err(|(offset, message)| {
            let before = text.bytes().take(offset);
            let line = 1 + before.filter(|&byte| byte == b'\n').count();
            Failure::new(format!("{}, line {line}: {message}", path.display()))
        })
    }

    fn from_toml(text: &str, directory: &Path) -> Result<Self, ConfigError> {
        let table = DeTable::parse(text).map_err(|error| {
            let message = format!("this is not valid TOML: {}", error.message());
            (error.span().unwrap_or_default().start, message)
        })?;
        let (mut config, mut rules) = (Self::default(), rules::RulesBuilder::default());
        for entry in Entry::all(table.get_ref()) {
            match rules::TABLES.contains(&entry.key) {
                true => rules.read(&entry)?,
                false => config.set(&entry, directory)?,
            }
        }
        let burst_buffer = config.settings.rules.burst_buffer.take();
        config.settings.rules = rules.finish();
        config.settings.rules.burst_buffer = burst_buffer;
        config.settings.fanout = config.fanout.unwrap_or(config.settings.fanout);
        Ok(config)
    }

    fn set(&mut self, entry: &Entry, directory: &Path) -> Result<(), ConfigError> {
        let path = || entry.path(directory);
        let program = || std::path::absolute(path()?).map_err(|error| entry.bad_value(error));
        let hook = || program().map(|path| Some(path.into_os_string().into_vec().into()));
        let byte_quota = || entry.scalar(|text| parse_quota(text, units::parse_size));
        let settings = &mut self.settings;
        match entry.key {
            "key" => self.key = Some(path()?),
            "state_dir" => self.state_dir = Some(path()?),
            "socket" => self.socket = Some(path()?),
            "prolog" => self.hooks.prolog = hook()?,
            "epilog" => self.hooks.epilog = hook()?,
            "resize" => self.hooks.resize = hook()?,
            "submit_hook" => self.submit_hook = Some(program()?),
            "mail_program" => {
                settings.mail_program = Some(site_programs::read_program(entry, directory)?)
            }
            "burst_buffer" => {
                settings.rules.burst_buffer =
                    Some(site_programs::read_burst_buffer(entry, directory)?)
            }
            "hook_timeout" => self.hooks.timeout = entry.scalar(cli::parse_timeout)?,
            "join" => self.join = Some(entry.list(seeds::parse_join)?),
            "listen" => self.listen = Some(entry.scalar(seeds::parse_listen)?),
            "health" => self.scripts.health = Some(program()?),
            "health_interval" => self.scripts.health_interval = entry.scalar(cli::parse_timeout)?,
            "reboot" => self.scripts.reboot = Some(program()?),
            "metrics" => self.metrics = Some(entry.scalar(parse_metrics)?),
            "reboot_timeout" => settings.reboot_timeout = entry.scalar(cli::parse_timeout)?,
            "operators" => {
                (settings.operators, settings.operator_groups) = entry.list(parse_operators)?
            }
            "fanout" => self.fanout = Some(entry.scalar(parse_fanout)?),
            "council" => settings.council = entry.scalar(parse_council)?,
            "council_nodes" => settings.council_nodes = Some(entry.list(cli::parse_hostlist)?),
            "node_grace" => settings.node_grace = entry.scalar(units::parse_duration)?,
            "output_limit" => settings.output_limit = entry.scalar(units::parse_size)?,
            "output_retention" => {
                settings.output_retention = entry.scalar(units::parse_duration)?
            }
            "max_user_key_bytes" => settings.quotas.key_bytes = byte_quota()?,
            "max_user_value_bytes" => settings.quotas.value_bytes = byte_quota()?,
            "max_user_output_bytes" => settings.quotas.output_bytes = byte_quota()?,
            "max_user_pins" => settings.quotas.pins = entry.scalar(parse_pin_quota)?,
            key if rules::SCHED_KEYS.contains(&key)
                || key == rules::OLD_SLOTS_KEY
                || accounting::PRIORITY_KEYS.contains(&key) =>
            {
                return Err(entry.error(format!("{key} belongs under a line [sched]")));
            }
            _ => {
                return Err(entry.unknown_key(
                    &[&TOP_LEVEL_KEYS[..], &rules::TABLES, &["burst_buffer"]].concat(),
                ));
            }
        }
        Ok(())
    }
}

/// [`DEFAULT_PATH`], if that file exists.
pub fn default_file() -> Option<PathBuf> {
    Some(PathBuf::from(DEFAULT_PATH)).filter(|path| path.exists())
}

/// Parses the tree's fanout, for the file and for `--fanout`.
pub fn parse_fanout(text: &str) -> Result<u32, String> {
    let max = Settings::MAX_FANOUT;
    match text.parse() {
        Ok(fanout) if (2..=max).contains(&fanout) => Ok(fanout),
        _ => Err(format!("{text:?} is not a number from 2 to {max}")),
    }
}

fn parse_council(text: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(voters) if Settings::COUNCIL_SIZES.contains(&voters) => Ok(voters),
        _ => Err(format!("{text:?} is not 1, 3 or 5")),
    }
}

fn parse_pin_quota(text: &str) -> Result<Option<u64>, String> {
    parse_quota(text, str::parse).map_err(|_| format!("{text:?} is not a number or \"unlimited\""))
}

fn parse_quota<E>(text: &str, parse: fn(&str) -> Result<u64, E>) -> Result<Option<u64>, E> {
    match text.eq_ignore_ascii_case("unlimited") {
        true => Ok(Some(Quotas::UNLIMITED)),
        false => parse(text).map(Some),
    }
}

fn parse_metrics(text: &str) -> Result<SocketAddr, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not an IP address and port such as 0.0.0.0:9475"))
}

/// Parses a list of users and `@groups`.
fn parse_operators(list: &str) -> Result<(Vec<String>, Vec<Group>), String> {
    if gres::split_list(list).count() > MAX_OPERATORS {
        return Err(format!("there are at most {MAX_OPERATORS} operators"));
    }
    let (mut users, mut operator_groups) = (Vec::new(), Vec::new());
    for name in gres::split_list(list) {
        if let Some(group) = name.strip_prefix('@') {
            operator_groups.push(groups::parse(group.trim_start())?);
        } else if name.len() > MAX_USER_BYTES || name.contains(char::is_whitespace) {
            return Err(format!(
                "{name:.64} is not a user's name or uid; separate them with commas"
            ));
        } else {
            users.push(name.to_owned());
        }
    }
    Ok((users, operator_groups))
}
