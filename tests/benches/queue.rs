//! Measures real agents with 100,000 jobs queued, and after three times as many have ended.
//!
//! ```text
//! cargo bench -p banyan-tests --bench queue
//! ```
//!
//! The exit status is 1 if a row misses its target.

use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, peak_bytes, print_header, print_row};

const JOBS: usize = 100_000;
const MEMORY_TARGET_MIB: usize = 256;
const JOBS_TARGET: Duration = Duration::from_secs(1);
const SUBMIT_TARGET: Duration = Duration::from_millis(20);
/// The most ids on one command line.
const IDS_PER_CANCEL: usize = 10_000;

/// From the command's start to its end, through a node that does not vote.
fn time(cluster: &Cluster, arguments: &str) -> Duration {
    let mut command = cluster.banyan_at(cluster.nodes_except(&cluster.voters())[0], arguments);
    let began = Instant::now();
    assert!(command.stdout(Stdio::null()).status().unwrap().success());
    began.elapsed()
}

fn row(cluster: &Cluster, arguments: &str, trials: usize) -> Duration {
    let times = (0..trials).map(|_| time(cluster, arguments));
    print_row(&format!("  {arguments:.50}"), times.collect())[0]
}

fn peak_mib(cluster: &Cluster) -> usize {
    let peaks = cluster
        .voters()
        .into_iter()
        .map(|node| peak_bytes(cluster.pid(node)) >> 20);
    let peak = peaks.max().unwrap();
    println!(
        "| {:52} | {:9} | {:11} | {peak:7} MiB |",
        "  the peak memory of a voter so far", "", ""
    );
    peak
}

/// With all cores but one taken, so that the scheduler has something to think about.
fn busy() -> Cluster {
    let cluster = Cluster::plan(4).cores(2).start();
    cluster.await_job_state(cluster.submit("-n 7 -t 600 sleep 36000"), "running");
    cluster
}

/// Jobs that differ in name, command, size and time limit, none of which fits the last core.
fn write_stream(cluster: &Cluster, round: usize) {
    let line = |at: usize| {
        let (tasks, time) = (2 + at % 7, 1 + at % 1000);
        format!(
            "{{\"command\": [\"./step\", \"input-{at}\"], \"name\": \"step-{at}\", \
             \"key\": \"{round}-{at}\", \"ntasks\": {tasks}, \"time\": {time}}}\n"
        )
    };
    cluster.write("stream", String::from_iter((0..JOBS).map(line)));
}

/// Says whether all targets are met.
fn measure_queue(cluster: &Cluster) -> bool {
    let listing = row(cluster, "jobs", 5).max(row(cluster, "jobs --json", 5));
    let submit = row(cluster, "submit -n 2 true", 200);
    row(cluster, "run true", 50);
    listing <= JOBS_TARGET && submit <= SUBMIT_TARGET && peak_mib(cluster) < MEMORY_TARGET_MIB
}

fn cancel_pending(cluster: &Cluster) {
    let pending = cluster.list("jobs --state pending");
    for jobs in pending.chunks(IDS_PER_CANCEL) {
        let ids = Vec::from_iter(jobs.iter().map(|job| job["id"].to_string()));
        cluster.run(&format!("cancel {}", ids.join(" "))).ok();
    }
}

fn main() -> ExitCode {
    print_header("trials");
    let cluster = busy();
    println!("| an array");
    row(&cluster, &format!("submit -n 2 --array 1-{JOBS} true"), 1);
    let mut is_met = measure_queue(&cluster);
    drop(cluster);

    let cluster = busy();
    println!("| distinct jobs");
    write_stream(&cluster, 0);
    row(&cluster, "submit --from stream", 1);
    is_met &= measure_queue(&cluster);
    for round in 1..=3 {
        cancel_pending(&cluster);
        write_stream(&cluster, round);
        println!("| as many queued again, after {} have ended", round * JOBS);
        row(&cluster, "submit --from stream", 1);
        is_met &= peak_mib(&cluster) < MEMORY_TARGET_MIB;
    }
    row(&cluster, "jobs --all", 1);
    row(&cluster, "show 5000", 5);
    if is_met {
        return ExitCode::SUCCESS;
    }
    println!(
        "missed: jobs within {JOBS_TARGET:?}, submit within {SUBMIT_TARGET:?}, or a voter under {MEMORY_TARGET_MIB} MiB"
    );
    ExitCode::FAILURE
}
