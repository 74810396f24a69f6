//! How long `sbatch`, `squeue` and `sacct` take, beside Slurm's own with `slurmdbd`.

use std::process::Command;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, RunCaptured, Slurm};

use crate::table::Table;
use crate::{median, time};

const JOBS: usize = 10_000;
const JOBS_VARIABLE: &str = "BANYAN_BENCH_QUEUE";
const CLIENTS: usize = 4;
const SUBMISSIONS: usize = 101;
const LISTINGS: usize = 11;
const MAX_WAIT: Duration = Duration::from_secs(600);

const SLURM_SETTINGS: &str = "MaxJobCount=100000
SlurmctldDebug=error
SlurmdDebug=error
";

/// The median seconds of each row. `shell` gives an `sh` with one system's commands on its PATH.
fn measure(shell: impl Fn() -> Command, jobs: usize) -> [f64; 4] {
    let script = |line: &str| {
        let mut shell = shell();
        shell.args(["-c", line]);
        shell
    };
    // The shell takes the times, so that entering Slurm's network namespace does not count.
    let timed = |line: &str, count: usize| {
        let each =
            format!("start=$EPOCHREALTIME; {line} >/dev/null || exit; echo $start $EPOCHREALTIME");
        let times = script(&format!(
            "LC_ALL=C bash -c 'for _ in $(seq {count}); do {each}; done'"
        ))
        .run()
        .ok();
        median(times.lines().map(|line| {
            let (start, end) = line.split_once(' ').unwrap();
            end.parse::<f64>().unwrap() - start.parse::<f64>().unwrap()
        }))
    };
    let await_lines = |line: &str| {
        let began = Instant::now();
        while script(line).run().ok().lines().count() != jobs {
            assert!(
                began.elapsed() < MAX_WAIT,
                "`{line}` does not list {jobs} jobs"
            );
            std::thread::sleep(Duration::from_millis(200));
        }
    };
    // The jobs are separate, are free to start, and wait only because their partition starts none.
    time(&mut script("scontrol update partition=all state=down"));
    let submit = "sbatch -o /dev/null --wrap true";
    let sbatch = timed(submit, SUBMISSIONS);
    let rest = jobs - SUBMISSIONS;
    time(&mut script(&format!(
        "seq {rest} | xargs -P {CLIENTS} -I @ {submit} -J job@"
    )));
    await_lines("squeue -h");
    let squeue = timed("squeue", LISTINGS);
    // Slurm records a job only some seconds after its submission.
    await_lines("sacct -n -S now-1day");
    time(&mut script("scancel -p all"));
    await_lines("sacct -n -S now-1day -E now -s cancelled");
    [
        sbatch,
        squeue,
        timed("sacct -S now-1day", LISTINGS),
        timed("sacct -j 1", SUBMISSIONS),
    ]
}

pub fn beside_slurm(table: &mut Table) {
    let jobs = std::env::var(JOBS_VARIABLE).map_or(JOBS, |count| count.parse().unwrap());
    let ours = {
        let cluster = Cluster::plan(4).fresh().start();
        cluster.run("slurm link bin").ok();
        measure(|| cluster.command("sh"), jobs)
    };
    let slurm = Slurm::with_accounting(4, 2, SLURM_SETTINGS);
    let theirs = measure(|| slurm.command("sh"), jobs);
    let rows = [
        "`sbatch`".to_owned(),
        format!("`squeue` of {jobs} pending jobs"),
        format!("`sacct` of {jobs} ended jobs"),
        "`sacct -j` of one of them".to_owned(),
    ];
    for ((work, ours), theirs) in rows.iter().zip(ours).zip(theirs) {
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
