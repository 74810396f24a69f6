//! Measures real agents with jobs whose environment or command has 700 KB.
//!
//! ```text
//! cargo bench -p banyan-tests --bench large
//! ```
//!
//! The exit status is 1 if a row misses its target.

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, peak_bytes, print_header, print_row};

const ARRAY_TRIALS: usize = 5;
/// How many times as long as a plain array one with a large environment may take.
const SLOWDOWN_TARGET: f64 = 4.0;
const HELD_JOBS: usize = 600;
const LEAST_ACCEPTED: usize = 36;
const MEMORY_TARGET_MIB: usize = 256;

/// Seven words of 100 KB, as Linux takes none of more than 128 KiB. Each `serial` gives others.
fn words(serial: usize) -> impl Iterator<Item = String> {
    (0..7).map(move |word| format!("{serial:09}{word}").repeat(10_000))
}

fn succeeds(command: &mut Command) -> bool {
    let command = command.stdout(Stdio::null()).stderr(Stdio::null());
    command.status().unwrap().success()
}

fn time_array(cluster: &Cluster, values: impl Iterator<Item = String>) -> Duration {
    let mut command = cluster.banyan_at(4, "submit --wait -a 1-3000 true");
    command.envs((0..).map(|at| format!("LARGE_{at}")).zip(values));
    let began = Instant::now();
    assert!(succeeds(&mut command));
    began.elapsed()
}

fn meets_array_target() -> bool {
    let cluster = Cluster::plan(5).cores(2).start();
    let trial = |serial| {
        let plain = time_array(&cluster, std::iter::empty());
        (plain, time_array(&cluster, words(serial)))
    };
    let (plain, large) = (0..ARRAY_TRIALS).map(trial).unzip();
    let [plain, _] = print_row("an array of 3,000 on 5 nodes", plain);
    let [large, _] = print_row("the same with an environment of 700 KB", large);
    let slowdown = large.div_duration_f64(plain);
    println!("That is {slowdown:.1} times as long; the target is {SLOWDOWN_TARGET}.");
    slowdown <= SLOWDOWN_TARGET
}

fn meets_memory_target() -> bool {
    let mut cluster = Cluster::up(3);
    let submit = |&serial: &usize| {
        succeeds(
            cluster
                .banyan_at(0, "submit --hold true")
                .args(words(serial)),
        )
    };
    let accepted = (0..HELD_JOBS).filter(submit).count();
    let peak_mib = |cluster: &Cluster| {
        (0..3)
            .map(|node| peak_bytes(cluster.pid(node)) >> 20)
            .max()
            .unwrap()
    };
    let peak = peak_mib(&cluster);
    (0..3).for_each(|node| cluster.kill(node));
    (0..3).for_each(|node| cluster.start_agent(node));
    cluster.await_up(3);
    assert_eq!(cluster.list("jobs").len(), accepted);
    let restarted = peak_mib(&cluster);
    println!(
        "Of {HELD_JOBS} held jobs with 700 KB of arguments, {accepted} are accepted. A voter's peak memory is {peak} MiB, and {restarted} MiB after a restart; the target is {MEMORY_TARGET_MIB} MiB."
    );
    accepted >= LEAST_ACCEPTED && peak.max(restarted) < MEMORY_TARGET_MIB
}

fn main() -> ExitCode {
    print_header("trials");
    match [meets_array_target(), meets_memory_target()] {
        [true, true] => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
