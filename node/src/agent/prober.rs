//! Carries out the actions that the agent requests on its own node: measuring the load, running the health
//! script, diagnosing the node and rebooting it. The code calls these *probes*. They are unrelated to the
//! probes of the mesh. The agent has at most one probe of each kind outstanding.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use banyan_agent::{Input, Probe, ProbeResult, Settings};
use banyan_protocol::health::{self, Capabilities, Diagnosis, LoadSample};
use banyan_quic::ClusterKey;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::statvfs;
use tokio::process::Command;
use tokio::sync::mpsc;

use super::{hardware, script};
use crate::key_file;
use crate::process::{self, InheritedSettings};

/// The most bytes of a health script's first line of output that go into the drain reason.
const MAX_REASON_BYTES: usize = 256;
/// A disk counts as nearly full if its free space is below both this amount and a tenth of the disk's size.
const LOW_DISK_BYTES: u64 = 1 << 30;

/// The programs that check and reboot a node, by their absolute paths.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeScripts {
    /// The health script. It exits with a non-zero status if the node must take no jobs.
    pub health: Option<PathBuf>,
    /// The pause between runs of the health script.
    pub health_interval: Duration,
    /// The command that reboots the node.
    pub reboot: Option<PathBuf>,
}

impl Default for NodeScripts {
    fn default() -> Self {
        Self {
            health: None,
            health_interval: Duration::from_secs(60),
            reboot: None,
        }
    }
}

/// Reads the agent's configuration file again. Returns the settings and, if the file names one, the fanout.
/// An error is a message for the user.
pub type ConfigReader = Box<dyn Fn() -> Result<(Settings, Option<u32>), String> + Send + Sync>;

/// Runs the probes. The fields are what the probes need to know about this agent.
pub struct Prober {
    pub name: String,
    pub scripts: NodeScripts,
    /// How long the health script may run.
    pub health_timeout: Duration,
    pub config_reader: Option<ConfigReader>,
    /// The path of the key file, and the key that is in use.
    pub key: (PathBuf, ClusterKey),
    pub state_dir: PathBuf,
    /// The path that the agent's binary had when the agent started.
    pub binary: Option<PathBuf>,
    pub inherited: InheritedSettings,
}

fn measure() -> LoadSample {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let loads = read("/proc/loadavg");
    let load = loads.split(' ').next().and_then(|field| field.parse().ok());
    let available_kib = hardware::meminfo_kib(&read("/proc/meminfo"), "MemAvailable:");
    LoadSample {
        load: load.unwrap_or(0.0),
        available_mib: available_kib.unwrap_or(0) >> 10,
    }
}

impl Prober {
    /// Starts a probe, whose result goes to `results`. A reboot has a result only if it fails.
    pub fn start(self: &Arc<Self>, probe: Probe, results: mpsc::UnboundedSender<Input>) {
        let report = move |result| _ = results.send(Input::ProbeResult(result));
        let work: fn(&Self) -> Option<ProbeResult> = match probe {
            // Measuring needs no thread, as reading `/proc` never waits for a disk.
            Probe::Measure => return report(ProbeResult::Measure(measure())),
            Probe::Health => |prober| Some(ProbeResult::Health(prober.check_health())),
            Probe::Diagnose => |prober| Some(ProbeResult::Diagnose(prober.diagnose())),
            Probe::Reboot => |prober| prober.reboot().err().map(ProbeResult::Reboot),
        };
        let prober = self.clone();
        tokio::task::spawn_blocking(move || work(&prober).map(report));
    }

    pub fn capabilities(&self, is_durable: bool) -> Capabilities {
        let is_in_memory =
            || statfs(&self.state_dir).is_ok_and(|stats| stats.filesystem_type() == TMPFS_MAGIC);
        let scripts = &self.scripts;
        Capabilities {
            is_volatile: is_durable && is_in_memory(),
            can_reboot: scripts.reboot.is_some(),
            health_interval: scripts.health.as_ref().map(|_| scripts.health_interval),
        }
    }

    fn command(&self, program: &Path) -> std::process::Command {
        let mut command = std::process::Command::new(program);
        command.env("BANYAN_NODE", &self.name).current_dir("/");
        command
    }

    fn check_health(&self) -> Result<(), String> {
        let Some(program) = &self.scripts.health else {
            return Ok(());
        };
        let command = Command::from(self.command(program));
        let output = script::run(command, &[], self.health_timeout)
            .map_err(|failure| format!("the health script {} {failure}", program.display()))?;
        if output.code == 0 {
            return Ok(());
        }
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].join(&b'\n')).into_owned();
        Err(match printed.trim_start().lines().next() {
            Some(line) => format!(
                "the health script failed: {}",
                line[..line.floor_char_boundary(MAX_REASON_BYTES)].trim()
            ),
            None => format!("the health script failed with status {}", output.code),
        })
    }

    /// Runs the reboot command. Its death by a signal is no failure, as the reboot itself sends signals.
    fn reboot(&self) -> Result<(), String> {
        let Some(program) = &self.scripts.reboot else {
            return Err("it has no reboot command".into());
        };
        let mut command = self.command(program);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        self.inherited.detach(&mut command);
        let failure = match command.status().map(|status| status.code()) {
            Ok(Some(0) | None) => return Ok(()),
            Ok(Some(code)) => format!("failed with status {code}"),
            Err(error) => script::describe_spawn_error(&error),
        };
        let program = program.display();
        Err(format!("the reboot command {program} {failure}"))
    }

    fn diagnose(&self) -> Diagnosis {
        let config = self.config_reader.as_ref().map(|read_config| read_config());
        let config = config.transpose();
        let problems = [
            ("config", config.as_ref().err().cloned()),
            ("key", self.key_problem()),
            ("disk", self.disk_problem()),
            ("version", self.binary_problem()),
        ];
        let found = |(check, problem): (&str, Option<String>)| Some((check.into(), problem?));
        let (settings, fanout) = config.ok().flatten().unzip();
        Diagnosis {
            settings: settings.as_ref().map(health::settings_digest),
            fanout: fanout.flatten(),
            problems: problems.into_iter().filter_map(found).collect(),
            ..Diagnosis::default()
        }
    }

    fn key_problem(&self) -> Option<String> {
        let (path, in_use) = &self.key;
        match key_file::read_key(path) {
            Ok(key) if key.0 == in_use.0 => None,
            Ok(_) => Some(format!(
                "the key in {} is not the one in use, so a restart would cut the agent off; put that back",
                path.display()
            )),
            Err(error) => Some(error.to_string()),
        }
    }

    /// The message names no amount, so that nodes with this problem can be listed on one line.
    fn disk_problem(&self) -> Option<String> {
        let disk = statvfs(&self.state_dir).ok()?;
        let (free, total) = (disk.blocks_available(), disk.blocks());
        let is_short = free * disk.fragment_size() < LOW_DISK_BYTES && free < total / 10;
        is_short.then(|| "the disk of its state directory is nearly full; make room there".into())
    }

    fn binary_problem(&self) -> Option<String> {
        let is_replaced = process::file_id(self.binary.as_ref()?) != process::own_binary_id();
        is_replaced.then(|| {
            "its binary has been replaced since the agent started; restart the agent".into()
        })
    }
}
