//! How long `sbatch`, `squeue` and `sacct` take, beside Slurm's own with `slurmdbd`.

use std::process::Command;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, RunCaptured, Slurm};

use crate::table::Table;
use crate::{median, time};

const JOBS: usize = 10_000;
const JOBS_VARIABLE: &str = "BANYAN_BENCH_QUEUE";
const CLIENTS: usize = 4;
/// The systems take turns this many times for each row, as the machine's speed drifts by more than they differ.
const ROUNDS: usize = 11;
/// How many times a quick command runs in one turn.
const QUICK_RUNS: usize = 21;
/// Lets a system finish its background work before the other's turn.
const PAUSE: Duration = Duration::from_millis(500);
const SUBMIT: &str = "sbatch -o /dev/null --wrap true";
const MAX_WAIT: Duration = Duration::from_secs(600);

const SLURM_SETTINGS: &str = "MaxJobCount=100000
SlurmctldDebug=error
SlurmdDebug=error
";

/// Gives an `sh` with one system's commands on its PATH.
struct System<'a>(&'a dyn Fn() -> Command);

impl System<'_> {
    fn script(&self, line: &str) -> Command {
        let mut shell = self.0();
        shell.args(["-c", line]);
        shell
    }

    /// The seconds of each of `count` runs. The shell takes the times, so that entering Slurm's network
    /// namespace does not count.
    fn times(&self, line: &str, count: usize) -> Vec<f64> {
        let each =
            format!("start=$EPOCHREALTIME; {line} >/dev/null || exit; echo $start $EPOCHREALTIME");
        let script = format!("LC_ALL=C bash -c 'for _ in $(seq {count}); do {each}; done'");
        let seconds = |line: &str| {
            let (start, end) = line.split_once(' ').unwrap();
            end.parse::<f64>().unwrap() - start.parse::<f64>().unwrap()
        };
        let times = self.script(&script).run().ok();
        times.lines().map(seconds).collect()
    }

    fn await_lines(&self, line: &str, count: usize) {
        let began = Instant::now();
        while self.script(line).run().ok().lines().count() != count {
            assert!(
                began.elapsed() < MAX_WAIT,
                "`{line}` does not list {count} jobs"
            );
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

/// The median seconds of `line` on each system, which runs it `runs` times in each round.
fn compare(systems: &[System; 2], line: &str, runs: usize) -> [f64; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (system, times) in systems.iter().zip(&mut times) {
            std::thread::sleep(PAUSE);
            times.extend(system.times(line, runs));
        }
    }
    times.map(median)
}

/// The seconds of each row, on each system.
fn measure(systems: &[System; 2], jobs: usize) -> [[f64; 2]; 4] {
    for system in systems {
        // The jobs are separate, are free to start, and wait only because their partition starts none.
        time(&mut system.script("scontrol update partition=all state=down"));
    }
    let sbatch = compare(systems, SUBMIT, QUICK_RUNS);
    let rest = jobs - ROUNDS * QUICK_RUNS;
    for system in systems {
        let fill = format!("seq {rest} | xargs -P {CLIENTS} -I @ {SUBMIT} -J job@");
        time(&mut system.script(&fill));
        system.await_lines("squeue -h", jobs);
        // Slurm records a job only some seconds after its submission.
        system.await_lines("sacct -n -S now-1day", jobs);
    }
    let squeue = compare(systems, "squeue", 3);
    for system in systems {
        time(&mut system.script("scancel -p all"));
        system.await_lines("sacct -n -S now-1day -E now -s cancelled", jobs);
    }
    [
        sbatch,
        squeue,
        compare(systems, "sacct -S now-1day", 1),
        compare(systems, "sacct -j 1", 3),
    ]
}

pub fn beside_slurm(table: &mut Table) {
    let jobs = std::env::var(JOBS_VARIABLE).map_or(JOBS, |count| count.parse().unwrap());
    let cluster = Cluster::plan(4).fresh().start();
    cluster.run("slurm link bin").ok();
    let slurm = Slurm::with_accounting(4, 2, SLURM_SETTINGS);
    let (ours, theirs) = (|| cluster.command("sh"), || slurm.command("sh"));
    let results = measure(&[System(&ours), System(&theirs)], jobs);
    let rows = [
        "`sbatch`".to_owned(),
        format!("`squeue` of {jobs} pending jobs"),
        format!("`sacct` of {jobs} ended jobs"),
        "`sacct -j` of one of them".to_owned(),
    ];
    for (work, [ours, theirs]) in rows.iter().zip(results) {
        let [our_text, their_text] =
            [ours, theirs].map(|seconds| format!("{:.1} ms", seconds * 1e3));
        table.judge(
            work,
            &our_text,
            &format!("Slurm {their_text}"),
            ("no slower", ours <= theirs),
        );
    }
}
