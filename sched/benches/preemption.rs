//! Times the scheduler on 10,000 nodes with 100 reservations, 50,000 running jobs that may be preempted, and
//! 100,000 waiting jobs.
//!
//! ```text
//! cargo bench -p banyan-sched --bench preemption
//! ```
//!
//! The exit status is 1 if the slowest pass exceeds `TARGET`.

#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod common;

use std::process::ExitCode;
use std::time::Duration;

use banyan_sched::*;
use fastrand::Rng;

use self::common::cluster::{Cluster, in_partition, job, minutes, request, reservation, tier};
use self::common::*;

const TARGET: Duration = Duration::from_millis(200);
const RESERVATIONS: u64 = 100;
const RUNNING: usize = 50_000;
/// This many urgent jobs arrive before each timed pass.
const URGENT_PER_PASS: usize = 5;

/// A cluster that is nearly full of jobs of the lower tier. Its reservations have 20 nodes each. One in ten holds
/// now, and every other one of the rest recurs daily.
fn full_cluster(rng: &mut Rng) -> Cluster {
    let partitions = vec![
        tier("low", 0, PreemptionMode::Requeue),
        tier("high", 1, PreemptionMode::Off),
    ];
    let mut cluster = Cluster::with_rules(
        Rules {
            partitions,
            ..Rules::default()
        },
        &[CORES; NODES],
    );
    for number in 0..RESERVATIONS {
        let nodes = ReservedNodes::Named(format!("n[{}-{}]", 100 * number, 100 * number + 19));
        let start = if number % 10 == 0 {
            0
        } else {
            rng.u64(600..3000)
        };
        let mut spec = reservation(&format!("r{number}"), nodes, start, 120);
        spec.times.recurrence = (number % 2 == 1).then_some(Recurrence::Daily(0));
        cluster.reserve(spec).unwrap();
    }
    let nodes = cluster.nodes();
    let filler = |rng: &mut Rng| JobSpec {
        time_limit: TimeLimit::Of(minutes(rng.u64(60..590))),
        ..in_partition("low", job(request(Some(1), Some(7), None)))
    };
    enqueue(&mut cluster, &nodes, (0..RUNNING).map(|_| (1, filler(rng))));
    cluster.pass();
    enqueue(
        &mut cluster,
        &nodes,
        (0..QUEUE).map(|_| (1, in_partition("low", random_job(rng)))),
    );
    cluster.pass();
    cluster
}

/// Returns the time of the slowest pass.
fn time_passes(cluster: &mut Cluster, policy: Policy) -> Duration {
    let mut rng = Rng::with_seed(2);
    cluster.rules.policy = policy;
    cluster.planner.invalidate();
    cluster.pass();
    let (nodes, running, mut times) = (cluster.nodes(), cluster.table.active().len(), Vec::new());
    let mut preempted = 0;
    for _ in 0..PASSES {
        let urgent = Vec::from_iter(
            (0..URGENT_PER_PASS).map(|_| (1, in_partition("high", random_job(&mut rng)))),
        );
        enqueue(cluster, &nodes, urgent.into_iter());
        cluster.planner.invalidate();
        times.push(timed_plan(cluster).0);
        // The urgent jobs give up, and their victims start again, so that each pass finds as many victims.
        let victims = Vec::from_iter(
            cluster
                .table
                .running()
                .filter(|own| own.preemption.is_some())
                .map(|own| own.id.job),
        );
        let waiting = Vec::from_iter(cluster.table.launches().map(|launch| launch.id.job));
        for job in waiting {
            cluster.change(|table, stamp, _| {
                table.end_with_cause(stamp, job, EndCause::Cancelled, "gave up".into())
            });
        }
        preempted += victims.len();
        victims
            .into_iter()
            .for_each(|victim| cluster.finish(victim, 0));
        cluster.pass();
    }
    times.sort();
    println!(
        "{policy:?}: a pass takes {:.1?} in the median and {:.1?} at worst; {running} jobs ran at first, \
         {} at last, and {preempted} were preempted",
        times[PASSES / 2],
        times[PASSES - 1],
        cluster.table.active().len(),
    );
    times[PASSES - 1]
}

fn main() -> ExitCode {
    println!("{NODES} nodes of {CORES} cores, {RESERVATIONS} reservations, {QUEUE} jobs waiting");
    let mut cluster = full_cluster(&mut Rng::with_seed(1));
    let slowest =
        [Policy::Easy, Policy::Conservative].map(|policy| time_passes(&mut cluster, policy));
    if slowest.iter().any(|&time| time > TARGET) {
        println!("missed: a pass within {TARGET:?}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
