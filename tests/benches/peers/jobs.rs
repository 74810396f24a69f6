//! How many jobs a second.

use std::process::Command;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, MPI_SETTINGS, Program, RunCaptured, proc_number};
use serde_json::json;

use crate::table::Table;
use crate::time;

const TRUE: &str = "/bin/true";
const NODES: usize = 4;
const JOBS: usize = 10_000;
const LONG_JOBS: usize = 100_000;
const STREAM_NODES: usize = 16;

/// With one thread for each core, as `posix_spawn` blocks.
fn bare_rate() -> f64 {
    let (began, threads) = (
        Instant::now(),
        std::thread::available_parallelism().unwrap().get(),
    );
    let spawn = || assert!(Command::new(TRUE).status().unwrap().success());
    std::thread::scope(|scope| {
        (0..threads).for_each(|_| _ = scope.spawn(|| (0..JOBS / threads).for_each(|_| spawn())));
    });
    JOBS as f64 / began.elapsed().as_secs_f64()
}

/// A new instance, and the command that runs `jobs` jobs in it.
fn flood(shape: &str, jobs: usize) -> (Cluster, Command) {
    let cluster = Cluster::plan(NODES).fresh().start();
    let line = |number| format!("{}\n", json!({"command": [TRUE, format!("{number}")]}));
    let command = match shape {
        "array" => cluster.banyan(&format!("submit --wait -a 1-{jobs} {TRUE}")),
        _ => {
            cluster.write("jobs", String::from_iter((0..jobs).map(line)));
            cluster.banyan("submit --wait --from jobs")
        }
    };
    (cluster, command)
}

pub fn rate(table: &mut Table) {
    for shape in ["array", "distinct"] {
        let (bare, (_cluster, mut command)) = (bare_rate(), flood(shape, JOBS));
        let rate = JOBS as f64 / time(&mut command);
        table.judge(
            &format!("{JOBS} one-task jobs, {shape}"),
            &format!("{rate:.0}/s, {:.2} of bare", rate / bare),
            &format!("bare spawn {bare:.0}/s"),
            ("0.5 of bare", rate >= bare / 2.0),
        );
    }
}

pub fn endurance(table: &mut Table) {
    for shape in ["array", "distinct"] {
        let (cluster, mut command) = flood(shape, LONG_JOBS);
        let (leader, mut running, mut memory) =
            (cluster.pid(cluster.leader()), command.start(), Vec::new());
        while !running.has_exited() {
            memory.push(proc_number(leader, "status", "VmRSS:") >> 10);
            std::thread::sleep(Duration::from_secs(1));
        }
        running.finish().ok();
        let jobs = cluster.list("jobs --all");
        let mut ends = Vec::from_iter(jobs.iter().map(|job| job["end_time"].as_f64().unwrap()));
        ends.sort_by(f64::total_cmp);
        let rates = Vec::from_iter(ends.chunks(1000).map(|ends| 1000.0 / (ends[999] - ends[0])));
        let at = |thousand: usize| memory[thousand * memory.len() / rates.len()];
        let row = |(thousand, rate)| format!("{} {rate:.0} {}", thousand + 1, at(thousand));
        table.series(shape, rates.iter().enumerate().map(row));

        let (first, last) = (rates[0], rates[rates.len() - 1]);
        table.judge(
            &format!("{LONG_JOBS} of them, {shape}: the last thousand"),
            &format!("{last:.0}/s"),
            &format!("the first {first:.0}/s"),
            ("no more than 10% slower", last >= 0.9 * first),
        );
        let (early, late) = memory.split_at(memory.len() / 2);
        let [early, late] = [early, late].map(|half| *half.iter().max().unwrap());
        table.judge(
            "the leader's memory in the second half",
            &format!("{late} MiB"),
            &format!("in the first {early} MiB"),
            ("level, within 10%", late * 10 <= early * 11),
        );
    }
}

/// Each task of a wide job has a whole node.
pub fn streams(table: &mut Table) {
    let cluster = Cluster::plan(STREAM_NODES).fresh().start();
    let half = STREAM_NODES / 2;
    let powers = Vec::from_iter((0..=half.ilog2()).map(|power| 1 << power));
    for (shape, widths, cores, jobs) in [
        ("one task", vec![1], 1, 2000),
        ("half the nodes", vec![half], 2, 200),
        ("powers of two", powers, 2, 400),
    ] {
        let rate = |program: &str, jobs: usize| {
            let line = |nodes| {
                format!(
                    "{}\n",
                    json!({"command": [program], "nodes": nodes, "cpus_per_task": cores})
                )
            };
            cluster.write(
                "jobs",
                String::from_iter(widths.iter().cycle().take(jobs).map(line)),
            );
            jobs as f64
                / time(
                    cluster
                        .banyan("submit --wait --from jobs")
                        .envs(MPI_SETTINGS),
                )
        };
        let (plain, mpi) = (rate(TRUE, jobs), rate(Program::Mpich.path(), jobs / 20));
        table.report(
            &format!("a stream on {STREAM_NODES} nodes, {shape}"),
            &format!("{plain:.0}/s, and {mpi:.1}/s of MPICH's hello"),
            "",
        );
    }
}
