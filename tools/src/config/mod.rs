//! The configuration file.

pub mod command;
mod entry;
mod rules;
#[cfg(test)]
mod tests;
mod written;

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use banyan_api::quota::Quotas;
use banyan_node::driver::{Address, Care, Hooks, Settings};
use banyan_sched::units;
use toml::de::DeTable;

use self::entry::{Entry, Fault};
use crate::failure::{Context, Failure, Outcome};
use crate::{cli, counted, seeds};

/// Where an agent of the system has it.
pub const DEFAULT_PATH: &str = "/etc/banyan/banyan.toml";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_OPERATORS: usize = 1024;
const MAX_USER_BYTES: usize = 128;
/// The keys that come before any table.
const KEYS: [&str; 25] = [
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
    "max_user_key_bytes",
    "max_user_value_bytes",
    "max_user_pins",
    "max_user_output_bytes",
    "prolog",
    "epilog",
    "resize",
    "submit_hook",
    "hook_timeout",
    "health",
    "health_interval",
    "reboot",
    "reboot_timeout",
    "operators",
    "metrics",
];

#[derive(Debug, Default, PartialEq)]
pub struct Config {
    pub key: Option<PathBuf>,
    pub join: Option<Vec<Address>>,
    pub listen: Option<SocketAddr>,
    pub state_dir: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    pub hooks: Hooks,
    pub submit_hook: Option<PathBuf>,
    pub care: Care,
    pub metrics: Option<SocketAddr>,
    /// Also in `settings`. Unlike the others there, it does not return to its default if it is left out.
    pub fanout: Option<u32>,
    pub settings: Settings,
}

impl Config {
    pub fn load(path: &Path) -> Outcome<Self> {
        Self::parse(&Self::read(path)?, path)
    }

    pub fn read(path: &Path) -> Outcome<String> {
        let action = format!("read the configuration {}", path.display());
        let mut text = String::new();
        let file = File::open(path).cannot(&action)?;
        if file
            .take(MAX_FILE_BYTES + 1)
            .read_to_string(&mut text)
            .cannot(&action)? as u64
            > MAX_FILE_BYTES
        {
            return Err(format!("it is longer than {MAX_FILE_BYTES} bytes")).cannot(&action);
        }
        Ok(text)
    }

    /// Reads the `text` of the file at `path`, to whose directory its paths are relative.
    pub fn parse(text: &str, path: &Path) -> Outcome<Self> {
        Self::from_toml(text, path.parent().unwrap_or(path)).map_err(|(offset, fault)| {
            let line = 1 + text
                .bytes()
                .take(offset)
                .filter(|&byte| byte == b'\n')
                .count();
            Failure::new(format!("{}, line {line}: {fault}", path.display()))
        })
    }

    fn from_toml(text: &str, directory: &Path) -> Result<Self, Fault> {
        let table = DeTable::parse(text).map_err(|error| {
            (
                error.span().unwrap_or_default().start,
                format!("this is not valid TOML: {}", error.message()),
            )
        })?;
        let (mut config, mut rules) = (Self::default(), rules::Reader::default());
        for entry in Entry::all(table.get_ref()) {
            match rules::TABLES.contains(&entry.key) {
                true => rules.read(&entry)?,
                false => config.set(&entry, directory)?,
            }
        }
        config.settings.rules = rules.finish();
        config.settings.fanout = config.fanout.unwrap_or(config.settings.fanout);
        Ok(config)
    }

    fn set(&mut self, entry: &Entry, directory: &Path) -> Result<(), Fault> {
        let path = || entry.path(directory);
        let program = || std::path::absolute(path()?).map_err(|error| entry.bad(error));
        let hook = || program().map(|path| Some(path.into_os_string().into_vec().into()));
        let settings = &mut self.settings;
        match entry.key {
            "key" => self.key = Some(path()?),
            "state_dir" => self.state_dir = Some(path()?),
            "socket" => self.socket = Some(path()?),
            "prolog" => self.hooks.prolog = hook()?,
            "epilog" => self.hooks.epilog = hook()?,
            "resize" => self.hooks.resize = hook()?,
            "submit_hook" => self.submit_hook = Some(program()?),
            "hook_timeout" => self.hooks.timeout = entry.scalar(cli::timeout)?,
            "join" => self.join = Some(entry.list(seeds::parse_join)?),
            "listen" => self.listen = Some(entry.scalar(seeds::parse_listen)?),
            "health" => self.care.health = Some(program()?),
            "health_interval" => self.care.health_interval = entry.scalar(cli::timeout)?,
            "reboot" => self.care.reboot = Some(program()?),
            "metrics" => self.metrics = Some(entry.scalar(parse_metrics)?),
            "reboot_timeout" => settings.reboot_timeout = entry.scalar(cli::timeout)?,
            "operators" => settings.operators = entry.list(parse_operators)?,
            "fanout" => self.fanout = Some(entry.scalar(parse_fanout)?),
            "council" => settings.council = entry.scalar(parse_council)?,
            "council_nodes" => settings.council_nodes = Some(entry.list(cli::hosts)?),
            "node_grace" => settings.node_grace = entry.scalar(units::parse_duration)?,
            "output_limit" => settings.output_limit = entry.scalar(units::parse_size)?,
            "max_user_key_bytes" => settings.quotas.key_bytes = entry.scalar(parse_byte_quota)?,
            "max_user_value_bytes" => {
                settings.quotas.value_bytes = entry.scalar(parse_byte_quota)?
            }
            "max_user_output_bytes" => {
                settings.quotas.output_bytes = entry.scalar(parse_byte_quota)?
            }
            "max_user_pins" => settings.quotas.pins = entry.scalar(parse_pin_quota)?,
            key if rules::SCHED_KEYS.contains(&key) => {
                return Err(entry.fault(format!("{key} belongs under a line [sched]")));
            }
            _ => return Err(entry.unknown(&[&KEYS[..], &rules::TABLES].concat())),
        }
        Ok(())
    }
}

pub fn parse_fanout(text: &str) -> Result<u32, String> {
    let fanout = text
        .parse()
        .ok()
        .filter(|fanout| (2..=Settings::MAX_FANOUT).contains(fanout));
    fanout.ok_or_else(|| {
        format!(
            "{text:?} is not a number from 2 to {}",
            Settings::MAX_FANOUT
        )
    })
}

fn parse_council(text: &str) -> Result<u32, String> {
    let voters = text
        .parse()
        .ok()
        .filter(|voters| Settings::COUNCILS.contains(voters));
    voters.ok_or_else(|| format!("{text:?} is not 1, 3 or 5"))
}

fn parse_byte_quota(text: &str) -> Result<Option<u64>, units::Error> {
    parse_quota(text, units::parse_size)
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

fn parse_operators(list: &str) -> Result<Vec<String>, String> {
    let check = |name: &str| match name.len() > MAX_USER_BYTES || name.contains(char::is_whitespace)
    {
        true => Err(format!(
            "{name:.64} is not a user's name or uid; separate them with commas"
        )),
        false => Ok(name.to_owned()),
    };
    match counted::items(list).count() {
        ..=MAX_OPERATORS => counted::items(list).map(check).collect(),
        _ => Err(format!("there are at most {MAX_OPERATORS} operators")),
    }
}
