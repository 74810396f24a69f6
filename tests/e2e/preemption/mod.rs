//! Jobs give way: to urgent jobs, to an operator who suspends them, and to reservations.

mod reservations;
mod suspension;
mod victims;

use banyan_tests::{Cluster, wait_for, wait_until};
use nix::sys::signal::Signal;

/// A command that runs until the file `go` exists.
const UNTIL_GO: &str = "sh -c 'until [ -e go ]; do sleep 0.02; done'";

/// One node with one core and 1000 MiB, and with Slurm's commands on its PATH.
fn start(config: &str) -> Cluster {
    let config = format!("{config}\n[[node]]\nnames = 'n0'\nmemory = 1000\n");
    let cluster = Cluster::plan(1).cores(1).fresh().config(&config).start();
    cluster.run("slurm link bin").ok();
    cluster
}

/// Waits until the file holds a process id.
#[track_caller]
fn await_pid(cluster: &Cluster, file: &str) -> u32 {
    wait_for(file, || cluster.read(file).strip_suffix('\n')?.parse().ok())
}

/// Waits until the kernel has stopped the process, or until it no longer has.
#[track_caller]
fn await_stopped(pid: u32, is_stopped: bool) {
    wait_until(
        &format!("process {pid} to be stopped: {is_stopped}"),
        || {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let pending = status
                .lines()
                .find_map(|line| line.strip_prefix("ShdPnd:\t"));
            let pending = u64::from_str_radix(pending.unwrap(), 16).unwrap();
            // A shell whose child was stopped between `vfork` and `exec` waits for it, with the signal pending.
            let awaits_child =
                status.contains("(disk sleep)") && pending >> (Signal::SIGSTOP as u64 - 1) & 1 == 1;
            (status.contains("(stopped)") || awaits_child) == is_stopped
        },
    );
}

#[track_caller]
fn await_reason(cluster: &Cluster, id: u64, needle: &str) {
    wait_until(needle, || {
        cluster.job(id)["reason"]
            .as_str()
            .is_some_and(|text| text.contains(needle))
    });
}

/// The output of a script, without the last line break.
#[track_caller]
fn output(cluster: &Cluster, script: &str) -> String {
    cluster.shell(script).ok().trim_end().into()
}
