//! Measures joining, how busy a parent keeps its children, and what a job costs each leader.
//!
//! ```text
//! cargo bench -p banyan-tests --bench federation
//! ```
//!
//! The exit status is 1 if a row misses its target.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, cpu_time, print_header, print_row};
use serde_json::json;

const JOIN_TARGET: Duration = Duration::from_secs(1);
const BUSY_TARGET: f64 = 0.9;

const CHILDREN: usize = 4;
const NODES: usize = 4;
const CORES: usize = 4;

/// For how many seconds the stream has work for all cores.
const STREAM_SECONDS: f64 = 60.0;
const ARRAY_JOBS: u32 = 10_000;

/// An instance of `workers` nodes and a leader that runs no tasks.
fn instance(workers: usize) -> Cluster {
    let config = "council = 1\ncouncil_nodes = 'n0'";
    let cluster = Cluster::plan(1 + workers)
        .cores(CORES as u32)
        .config(config)
        .fresh()
        .start();
    cluster.run("drain n0").ok();
    cluster
}

/// From `invite` until the parent has the child's nodes.
fn join(parent: &Cluster, child: &Cluster) -> Duration {
    let began = Instant::now();
    parent.accept_child("trial", child);
    let time = began.elapsed();
    assert_eq!(parent.list("instance list")[0]["nodes"], child.size());
    child.run("instance leave").ok();
    time
}

/// Of 100 jobs, 85 have one core, 10 one node, 4 up to one child, and one spans children.
fn write_stream(parent: &Cluster) {
    let (mut rng, mut lines, mut work) = (fastrand::Rng::with_seed(1), String::new(), 0.0);
    while work < STREAM_SECONDS * (CHILDREN * NODES * CORES) as f64 {
        let (nodes, cores, longest) = match rng.u32(..100) {
            0..85 => (1, 1, 3.0),
            85..95 => (1, CORES, 4.0),
            95..99 => (rng.usize(2..=NODES), CORES, 6.0),
            _ => (rng.usize(NODES + 1..=2 * NODES), CORES, 6.0),
        };
        let seconds = longest * (1.0 + 2.0 * rng.f64()) / 3.0;
        work += seconds * (nodes * cores) as f64;
        let line = json!({
            "wrap": format!("a=$(date +%s.%N); sleep {seconds:.2}; echo $a $(date +%s.%N) {cores} >> spans"),
            "nodes": nodes,
            "cpus_per_task": cores,
            "time": format!("{}s", seconds.ceil() + 1.0),
        });
        lines += &format!("{line}\n");
    }
    parent.write("stream", lines);
}

/// The part of all cores that have a task, by the tasks' own clocks, for as long as any job waits.
fn busy_share(parent: &Cluster) -> f64 {
    write_stream(parent);
    parent.run("submit --from stream --wait").ok();
    let parse =
        |line: &str| Vec::from_iter(line.split(' ').map(|field| field.parse::<f64>().unwrap()));
    let spans = Vec::from_iter(parent.read("spans").lines().map(parse));
    let starts = spans.iter().map(|span| span[0]);
    let (first, last) = (
        starts.clone().reduce(f64::min).unwrap(),
        starts.reduce(f64::max).unwrap(),
    );
    let work: f64 = spans
        .iter()
        .map(|span| (span[1].min(last) - span[0]) * span[2])
        .sum();
    work / (last - first) / (CHILDREN * NODES * CORES) as f64
}

/// The leader is stopped for `pause` at a time, so that work gathers as it does at a busy one.
fn print_cost(name: &str, cluster: &Cluster, pause: Duration) {
    let (began, before) = (Instant::now(), cpu_time(cluster.pid(0)));
    let mut array = cluster.spawn(&format!("submit --wait --array 1-{ARRAY_JOBS} true"));
    while !pause.is_zero() && !array.has_exited() {
        std::thread::sleep(pause / 16);
        cluster.freeze(0);
        std::thread::sleep(pause);
        cluster.thaw(0);
    }
    array.finish().ok();
    let each = (cpu_time(cluster.pid(0)) - before) / ARRAY_JOBS;
    let rate = f64::from(ARRAY_JOBS) / began.elapsed().as_secs_f64();
    println!(
        "| {name:52} | {ARRAY_JOBS:9} | {:8} µs | {rate:9.0}/s |",
        each.as_micros()
    );
}

fn main() -> ExitCode {
    let (parent, children) = (instance(0), [(); CHILDREN].map(|()| instance(NODES)));
    print_header("trials");
    let joins = (0..20).map(|_| join(&parent, &children[0])).collect();
    let join = print_row("invite and join", joins)[1];

    print_cost(
        "a leader's CPU for a job that it runs",
        &children[0],
        Duration::ZERO,
    );
    for (number, child) in children.iter().enumerate() {
        parent.accept_child(&format!("c{number}"), child);
    }
    print_cost(
        "a root's CPU for a job that it lends",
        &parent,
        Duration::ZERO,
    );
    let (delegator, wide) = (instance(0), Cluster::plan(1).cores(256).fresh().start());
    delegator.accept_child("wide", &wide);
    print_cost(
        "the same, in batches of hundreds",
        &delegator,
        Duration::from_millis(800),
    );
    drop((delegator, wide));

    let (alone, joined) = (busy_share(&instance(CHILDREN * NODES)), busy_share(&parent));
    println!(
        "a mixed stream keeps {CHILDREN} children {:.1}% busy, and one instance of their size {:.1}%",
        100.0 * joined,
        100.0 * alone
    );
    if join > JOIN_TARGET || joined < BUSY_TARGET {
        println!(
            "missed: a join within {JOIN_TARGET:?}, or children {}% busy",
            100.0 * BUSY_TARGET
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
