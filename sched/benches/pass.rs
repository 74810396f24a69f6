//! Times the scheduler on 10,000 nodes with a long queue of mixed jobs.
//!
//! ```text
//! cargo bench -p banyan-sched --bench pass
//! ```
//!
//! The exit status is 1 if the slowest `Easy` pass exceeds `PASS_TARGET`, the cost of a new job grows by
//! more than `GROWTH_TARGET`, or `Conservative` keeps less than `BUSY_TARGET` of the cores busy.

mod common;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use banyan_sched::*;
use fastrand::Rng;

use self::common::cluster::{Cluster, job, minutes, request};
use self::common::*;

/// The user who submits every job.
const UID: u32 = 1;
/// The largest allowed ratio between the cost of one new job behind `QUEUE` jobs and behind `QUEUE / 100`.
const GROWTH_TARGET: f64 = 1.5;
/// In percent.
const BUSY_TARGET: f64 = 95.0;

/// A cluster that runs every job that fits, and has `waiting` more jobs in its queue.
fn busy_cluster(policy: Policy, waiting: usize) -> Cluster {
    let mut cluster = Cluster::with_rules(
        Rules {
            policy,
            ..Rules::default()
        },
        &[CORES; NODES],
    );
    let (mut rng, nodes) = (Rng::with_seed(1), cluster.nodes());
    while cluster.table.pending().len() < waiting {
        let missing = waiting - cluster.table.pending().len();
        enqueue(
            &mut cluster,
            &nodes,
            (0..missing).map(|_| (UID, random_job(&mut rng))),
        );
        cluster.pass();
    }
    cluster
}

/// Times passes on a busy cluster, and returns the time of the slowest and the percentage of busy cores.
fn time_passes(policy: Policy) -> (Duration, f64) {
    let (mut cluster, mut times, mut started) = (busy_cluster(policy, QUEUE), Vec::new(), 0);
    for _ in 0..PASSES {
        (0..ENDS_PER_PASS).for_each(|_| end_earliest(&mut cluster));
        let (took, jobs) = timed_plan(&mut cluster);
        times.push(took);
        started += jobs + cluster.pass().len();
    }
    times.sort();
    println!(
        "{policy:?}: a pass takes {:.1?} in the median and {:.1?} at worst; \
         {started} jobs started, {} run, and {:.1}% of the cores are busy",
        times[PASSES / 2],
        times[PASSES - 1],
        cluster.table.active().len(),
        busy_percent(&cluster)
    );
    (times[PASSES - 1], busy_percent(&cluster))
}

/// A cluster whose first queued job needs all nodes, and has a backfill slot. Half of the nodes are free, but
/// only for jobs of under a minute. The queue has no such job, so a pass goes through all of it.
fn blocked_cluster(waiting: usize) -> Cluster {
    let mut cluster = Cluster::new(&[CORES; NODES]);
    let (mut rng, nodes) = (Rng::with_seed(1), cluster.nodes());
    let exclusive_job = |nodes, limit| JobSpec {
        time_limit: TimeLimit::Of(limit),
        ..job(ResourceRequest {
            sharing: Sharing::Exclusive,
            ..request(Some(nodes as u32), None, None)
        })
    };
    let first = [
        exclusive_job(NODES / 2, minutes(1) / 2),
        exclusive_job(NODES, minutes(60)),
    ];
    enqueue(
        &mut cluster,
        &nodes,
        first
            .into_iter()
            .chain((0..waiting).map(|_| random_job(&mut rng)))
            .map(|spec| (UID, spec)),
    );
    cluster.pass();
    cluster
}

/// Times passes that go through the whole queue, and returns the time of the slowest.
fn time_full_passes() -> Duration {
    let mut cluster = blocked_cluster(QUEUE);
    let mut times = Vec::from_iter((0..PASSES).map(|_| {
        cluster.planner.invalidate();
        timed_plan(&mut cluster).0
    }));
    times.sort();
    let last = cluster.submit(short_job());
    cluster.planner.invalidate();
    assert_eq!(
        cluster.pass(),
        [last],
        "a pass comes to the end of the queue"
    );
    let (median, worst) = (times[PASSES / 2], times[PASSES - 1]);
    println!(
        "Easy, with half the nodes kept for a slot: {median:.1?} in the median and {worst:.1?} at worst"
    );
    worst
}

fn short_job() -> JobSpec {
    JobSpec {
        time_limit: TimeLimit::Of(minutes(1) / 4),
        ..JobSpec::default()
    }
}

/// The median time to admit, queue and plan one more job behind `waiting` others.
fn time_one_more_job(waiting: usize) -> Duration {
    let mut cluster = blocked_cluster(waiting);
    let nodes = cluster.nodes();
    let mut times = Vec::from_iter((0..1000).map(|_| {
        let (spec, began) = (short_job(), Instant::now());
        enqueue(&mut cluster, &nodes, [(UID, spec)].into_iter());
        let (queued, (planned, started)) = (began.elapsed(), timed_plan(&mut cluster));
        assert_eq!(started, 1);
        queued + planned
    }));
    times.sort();
    println!("one more one-core job behind {waiting}: {:.1?}", times[500]);
    times[500]
}

fn main() -> ExitCode {
    println!("{NODES} nodes of {CORES} cores, {QUEUE} jobs waiting");
    let easy = time_passes(Policy::Easy).0.max(time_full_passes());
    let [.., (_, busy)] = [Policy::Fcfs, Policy::Hybrid, Policy::Conservative].map(time_passes);
    let growth = time_one_more_job(QUEUE).div_duration_f64(time_one_more_job(QUEUE / 100));
    if easy > PASS_TARGET || growth > GROWTH_TARGET || busy < BUSY_TARGET {
        println!(
            "missed: an easy pass within {PASS_TARGET:?}, a growth of at most {GROWTH_TARGET}, or {BUSY_TARGET}% busy under conservative"
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
