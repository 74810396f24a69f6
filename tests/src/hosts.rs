//! Hosts with their own names, networks and system directories, on one switch.

use std::process::{Child, Command, Stdio};

use crate::namespace::admin_path;
use crate::{Network, RunCaptured, Sandbox, wait_until};

/// Sets up a host inside its namespaces, and keeps those alive until its standard input ends.
const BOOT_SCRIPT: &str = r#"
    set -e
    mkdir -p "$0/etc" "$0/lib"
    cp /etc/passwd /etc/group /etc/ld.so.cache hosts "$0/etc"
    echo 'hosts: files' >"$0/etc/nsswitch.conf"
    hostname "$0.example.org"
    ip link set lo up
    mount -t tmpfs tmpfs /run
    mount --bind "$0/lib" /var/lib
    mount --bind "$0/etc" /etc
    touch "$0/booted"
    exec cat
"#;

/// Simulated hosts, each in its own namespaces, connected by a bridge. Dropping this ends them.
pub struct Hosts {
    switch: Network,
    /// Each host's name, and the process that keeps its namespaces alive.
    hosts: Vec<(String, Child)>,
    /// The directory that all hosts share. A host's `/etc` is `NAME/etc` in this directory.
    pub sandbox: Sandbox,
}

impl Hosts {
    /// Starts the hosts. The address of the Nth, from 1, is `network` followed by N, such as `fd00::1`.
    pub fn new(names: &[&str], network: &str) -> Self {
        let (switch, sandbox) = (Network::default(), Sandbox::default());
        let lines = (1..)
            .zip(names)
            .map(|(number, name)| format!("{network}{number} {name} {name}.example.org\n"));
        sandbox.write("hosts", String::from_iter(lines));
        let mut this = Self {
            switch,
            hosts: Vec::new(),
            sandbox,
        };
        this.run_on_switch("ip link add switch up type bridge");
        for (number, &name) in (1..).zip(names) {
            let mut boot = this.enter_switch();
            boot.args([
                "unshare",
                "--net",
                "--uts",
                "--mount",
                "sh",
                "-c",
                BOOT_SCRIPT,
                name,
            ]);
            let process = boot.stdin(Stdio::piped()).spawn().unwrap();
            let pid = process.id();
            this.hosts.push((name.into(), process));
            wait_until(name, || this.sandbox.path(name).join("booted").exists());
            this.run_on_switch(&format!(
                "ip link add port{number} master switch up type veth peer eth0 netns {pid}"
            ));
            let prefix_length = if network.contains(':') {
                "64 nodad"
            } else {
                "24"
            };
            this.shell(
                name,
                &format!("ip address add dev eth0 {network}{number}/{prefix_length} && ip link set eth0 up"),
            )
            .run()
            .ok();
        }
        this
    }

    /// A command that runs `lines` with `sh` on a host. `banyan` finds its agent there at the default socket.
    pub fn shell(&self, host: &str, lines: &str) -> Command {
        let mut command = self.enter_switch();
        command.args([
            "nsenter",
            "--net",
            "--uts",
            "--mount",
            "--wd",
            &format!("--target={}", self.pid(host)),
        ]);
        command
            .args(["sh", "-ec", lines])
            .env_remove("BANYAN_SOCKET");
        command
    }

    /// The id of a process in the host's namespaces.
    pub fn pid(&self, host: &str) -> u32 {
        let (_, process) = self.hosts.iter().find(|(name, _)| name == host).unwrap();
        process.id()
    }

    fn enter_switch(&self) -> Command {
        let mut command = self.sandbox.command("env");
        command.arg(format!(
            "PATH={}:{}",
            self.sandbox.path("bin").display(),
            admin_path()
        ));
        command.args(self.switch.wrapper());
        command
    }

    fn run_on_switch(&self, line: &str) {
        self.enter_switch().args(line.split(' ')).run().ok();
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // `wait` first closes the process's standard input, which makes it exit.
        self.hosts
            .iter_mut()
            .for_each(|(_, process)| _ = process.wait());
    }
}
