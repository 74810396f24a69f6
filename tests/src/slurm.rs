//! A private Slurm, on a network of its own.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::namespace::admin_path;
use crate::{Network, RunCaptured, Running, Sandbox, wait_until};

/// A Slurm cluster of the nodes `s1`, `s2` and so on, with 1000 MiB each. Its daemons end with the sandbox.
pub struct Slurm {
    sandbox: Sandbox,
    network: Network,
    daemons: Vec<Running>,
    /// The time from the start of the first daemon until all nodes were idle.
    pub startup: Duration,
}

/// The fixed part of `slurm.conf`. It names no user: in the namespace the user is root, whoever runs the
/// test.
const CONFIG: &str = "ClusterName=test
SlurmctldHost=localhost
AuthInfo=socket=DIR/munge.sock
StateSaveLocation=DIR/slurm-state
SlurmdSpoolDir=DIR/spool-%n
SlurmctldPidFile=DIR/slurmctld.pid
SlurmdPidFile=DIR/%n.pid
SlurmctldLogFile=DIR/slurmctld.log
SlurmdLogFile=DIR/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES
";

impl Default for Slurm {
    fn default() -> Self {
        Self::new(2, "")
    }
}

impl Slurm {
    /// Starts a cluster with two CPUs on each node. `settings` are further lines for its `slurm.conf`.
    pub fn new(nodes: usize, settings: &str) -> Self {
        Self::with_cpus(nodes, 2, settings)
    }

    /// Like [`Self::new`], with `cpus` CPUs on each node.
    pub fn with_cpus(nodes: usize, cpus: u32, settings: &str) -> Self {
        Self::start_with(nodes, cpus, settings, |_| {})
    }

    /// Starts a cluster, and calls `prepare` once `munged` runs and before the controller starts.
    pub(crate) fn start_with(
        nodes: usize,
        cpus: u32,
        settings: &str,
        prepare: fn(&mut Self),
    ) -> Self {
        let mut slurm = Self {
            sandbox: Sandbox::default(),
            network: Network::default(),
            daemons: Vec::new(),
            startup: Duration::ZERO,
        };
        let path = slurm.sandbox.directory().display().to_string();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        let hosts = format!(
            "NodeName=s[1-{nodes}] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-{}] CPUs={cpus} RealMemory=1000",
            7000 + nodes
        );
        slurm.sandbox.write(
            "slurm.conf",
            format!("{hosts}\n{CONFIG}{settings}").replace("=DIR/", &format!("={path}/")),
        );
        slurm.command("mungekey --keyfile munge.key").run().ok();
        let began = Instant::now();
        let files = ["key", "pid", "seed"].map(|kind| format!("--{kind}-file {path}/munge.{kind}"));
        slurm.start(&format!(
            "munged -F --num-threads 10 --socket {path}/munge.sock {}",
            files.join(" ")
        ));
        wait_until("munged", || slurm.sandbox.path("munge.sock").exists());
        prepare(&mut slurm);
        slurm.start("slurmctld -D");
        slurm.await_port("slurmctld", 6817);
        (1..=nodes).for_each(|node| slurm.start(&format!("slurmd -D -N s{node}")));
        wait_until("Slurm's nodes", || {
            slurm.command("sinfo -h -o %t%D").run().text() == format!("idle{nodes}\n")
        });
        slurm.startup = began.elapsed();
        slurm
    }

    /// The working directory of its commands.
    pub fn directory(&self) -> &Path {
        self.sandbox.directory()
    }

    /// A command that runs on this Slurm's network. `line` is split as a shell would split it.
    pub fn command(&self, line: &str) -> Command {
        let (wrapper, bin) = (self.network.wrapper(), self.sandbox.path("bin"));
        let mut command = self.sandbox.command(&wrapper[0]);
        command
            .args(&wrapper[1..])
            .args(shlex::split(line).unwrap());
        command.env("PATH", format!("{}:{}", bin.display(), admin_path()));
        command.env("SLURM_CONF", self.sandbox.path("slurm.conf"));
        command
    }

    pub(crate) fn start(&mut self, line: &str) {
        self.daemons.push(self.command(line).start());
    }
}
