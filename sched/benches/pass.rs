//! Times the scheduler on 10,000 nodes with a long queue of mixed jobs.
//!
//! ```text
//! cargo bench -p banyan-sched
//! ```
//!
//! The exit status is 1 if a row misses its target.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/scheduling/cluster.rs"]
mod cluster;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use banyan_sched::*;
use fastrand::Rng;

use self::cluster::{Cluster, job, minutes, shape};

const NODES: usize = 10_000;
const CORES: u32 = 36;
const QUEUE: usize = 100_000;
const PASS_TARGET: Duration = Duration::from_millis(100);
/// How much more a new job may cost behind the long queue than behind one of a hundredth.
const GROWTH_TARGET: f64 = 1.5;
/// Each pass follows the end of so many jobs.
const PASSES: usize = 40;
const ENDS_PER_PASS: usize = 5;

/// From one core to 4,096 nodes, from a minute to a day, and hardly two alike.
fn draw(rng: &mut Rng) -> JobSpec {
    let mut up_to = |bits: u32| {
        let most = 1 << rng.u32(..=bits);
        rng.u32(1..=most)
    };
    let (nodes, tasks, cpus_per_task) = (up_to(12), up_to(9), up_to(3));
    let mut shape = match rng.u8(..10) {
        0..3 => Shape::default(),
        3..7 => Shape {
            cpus_per_task,
            ..shape(None, Some(tasks), None)
        },
        7 => Shape {
            cpus_per_task,
            ..shape(Some(nodes), None, None)
        },
        _ => Shape {
            tasks_per_node: Some(CORES),
            ..shape(Some(nodes), None, None)
        },
    };
    if rng.u8(..4) == 0 {
        shape.memory = Memory::PerCpu(rng.u64(100..=1024));
    }
    JobSpec {
        time_limit: TimeLimit::Of(minutes(rng.u64(1..=1440))),
        ..job(shape)
    }
}

/// Admits jobs as an entry of the log does, from one view of the nodes.
fn enqueue(cluster: &mut Cluster, nodes: &[Node], specs: impl Iterator<Item = JobSpec>) {
    let (stamp, mut admission) = (cluster.stamp(), Admission::new(&cluster.rules, nodes));
    for mut spec in specs {
        let origin = Origin {
            environment_bytes: 0,
            disk_bytes: None,
            points: admission.admit(&mut spec, |_| false).unwrap(),
            user: User {
                uid: 1,
                name: "u".into(),
                ..User::default()
            },
            node: NodeId(0),
            environment: EnvironmentId::default(),
        };
        let submission = Submission {
            spec,
            ..Submission::default()
        };
        cluster
            .table
            .submit(stamp, &cluster.rules, &(), submission, origin)
            .unwrap();
    }
    cluster.table.settle(stamp, &cluster.profiles);
}

/// Busy with all that fits, and with so many jobs left waiting.
fn busy(policy: Policy, waiting: usize) -> Cluster {
    let mut cluster = Cluster::with(
        Rules {
            policy,
            ..Rules::default()
        },
        &[CORES; NODES],
    );
    let (mut rng, nodes) = (Rng::with_seed(1), cluster.nodes());
    while cluster.table.pending().len() < waiting {
        let missing = waiting - cluster.table.pending().len();
        enqueue(&mut cluster, &nodes, (0..missing).map(|_| draw(&mut rng)));
        cluster.pass();
    }
    cluster
}

/// One call of the planner, with the view of the nodes if it asks for that. Starts what it places.
fn timed_plan(cluster: &mut Cluster) -> (Duration, usize) {
    let (mut planner, held) = (std::mem::take(&mut cluster.planner), BTreeSet::new());
    let at = Situation {
        now: cluster.now,
        rules: &cluster.rules,
        table: &cluster.table,
        held: &held,
    };
    let began = Instant::now();
    let placements = planner.plan(&at, || cluster.nodes());
    let took = began.elapsed();
    cluster.planner = planner;
    placements
        .iter()
        .for_each(|placement| cluster.launch_at_once(placement));
    (took, placements.len())
}

fn end_earliest(cluster: &mut Cluster) {
    let end = |it: &Attempt| it.began + it.directive.time_limit.unwrap();
    let (time, id) = cluster
        .table
        .running()
        .map(|it| (end(it), it.id.job))
        .min()
        .unwrap();
    cluster.now = cluster.now.max(time);
    cluster.finish(id, 0);
}

/// Gives the slowest.
fn passes(policy: Policy) -> Duration {
    let (mut cluster, mut times, mut started) = (busy(policy, QUEUE), Vec::new(), 0);
    for _ in 0..PASSES {
        (0..ENDS_PER_PASS).for_each(|_| end_earliest(&mut cluster));
        let (took, jobs) = timed_plan(&mut cluster);
        times.push(took);
        started += jobs + cluster.pass().len();
    }
    times.sort();
    let free: u32 = cluster.nodes().iter().map(|node| node.free.cores).sum();
    println!(
        "{policy:?}: a pass takes {:.1?} in the median and {:.1?} at worst; \
         {started} jobs started, {} run, and {:.1}% of the cores are busy",
        times[PASSES / 2],
        times[PASSES - 1],
        cluster.table.active().len(),
        100.0 - 100.0 * f64::from(free) / f64::from(CORES * NODES as u32)
    );
    times[PASSES - 1]
}

/// The first job waits for all nodes, of which half are free for jobs of under a minute. The queue
/// has none, so a pass goes through all of it.
fn blocked(waiting: usize) -> Cluster {
    let mut cluster = Cluster::new(&[CORES; NODES]);
    let (mut rng, nodes) = (Rng::with_seed(1), cluster.nodes());
    let whole = |nodes, limit| JobSpec {
        time_limit: TimeLimit::Of(limit),
        ..job(Shape {
            sharing: Sharing::Exclusive,
            ..shape(Some(nodes as u32), None, None)
        })
    };
    let first = [whole(NODES / 2, minutes(1) / 2), whole(NODES, minutes(60))];
    enqueue(
        &mut cluster,
        &nodes,
        first
            .into_iter()
            .chain((0..waiting).map(|_| draw(&mut rng))),
    );
    cluster.pass();
    cluster
}

/// Gives the slowest.
fn whole_passes() -> Duration {
    let mut cluster = blocked(QUEUE);
    let mut times = Vec::from_iter((0..PASSES).map(|_| {
        cluster.planner.disturb();
        timed_plan(&mut cluster).0
    }));
    times.sort();
    let last = cluster.submit(short());
    cluster.planner.disturb();
    assert_eq!(
        cluster.pass(),
        [last],
        "a pass comes to the end of the queue"
    );
    let (median, worst) = (times[PASSES / 2], times[PASSES - 1]);
    println!(
        "Easy, with half the nodes reserved: {median:.1?} in the median and {worst:.1?} at worst"
    );
    worst
}

fn short() -> JobSpec {
    JobSpec {
        time_limit: TimeLimit::Of(minutes(1) / 4),
        ..JobSpec::default()
    }
}

/// The median for admitting, queueing and planning one.
fn one_more(waiting: usize) -> Duration {
    let mut cluster = blocked(waiting);
    let nodes = cluster.nodes();
    let mut times = Vec::from_iter((0..1000).map(|_| {
        let (spec, began) = (short(), Instant::now());
        enqueue(&mut cluster, &nodes, [spec].into_iter());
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
    let easy = passes(Policy::Easy).max(whole_passes());
    for policy in [Policy::Fcfs, Policy::Hybrid, Policy::Conservative] {
        passes(policy);
    }
    let growth = one_more(QUEUE).div_duration_f64(one_more(QUEUE / 100));
    if easy > PASS_TARGET || growth > GROWTH_TARGET {
        println!(
            "missed: an easy pass within {PASS_TARGET:?}, or a growth of at most {GROWTH_TARGET}"
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
