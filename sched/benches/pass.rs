//! Times the scheduler on 10,000 nodes with a long queue of mixed jobs.
//!
//! ```text
//! cargo bench -p banyan-sched
//! ```
//!
//! The exit status is 1 if the slowest `Easy` pass exceeds `PASS_TARGET`, or the cost of a new job grows by
//! more than `GROWTH_TARGET`.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/scheduling/cluster.rs"]
mod cluster;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use banyan_base::NodeId;
use banyan_sched::*;
use fastrand::Rng;

use self::cluster::{Cluster, NoHistory, job, minutes, request};

const NODES: usize = 10_000;
const CORES: u32 = 36;
const QUEUE: usize = 100_000;
const PASS_TARGET: Duration = Duration::from_millis(100);
/// The largest allowed ratio between the cost of one new job behind `QUEUE` jobs and behind `QUEUE / 100`.
const GROWTH_TARGET: f64 = 1.5;
/// How many passes are timed.
const PASSES: usize = 40;
/// How many jobs end before each timed pass.
const ENDS_PER_PASS: usize = 5;

/// A job of between one core and 4,096 nodes, with a limit of between a minute and a day. Few of these jobs
/// share a job class.
fn random_job(rng: &mut Rng) -> JobSpec {
    let mut up_to = |bits: u32| {
        let max = 1 << rng.u32(..=bits);
        rng.u32(1..=max)
    };
    let (nodes, tasks, cpus_per_task) = (up_to(12), up_to(9), up_to(3));
    let mut request = match rng.u8(..10) {
        0..3 => ResourceRequest::default(),
        3..7 => ResourceRequest {
            cpus_per_task,
            ..request(None, Some(tasks), None)
        },
        7 => ResourceRequest {
            cpus_per_task,
            ..request(Some(nodes), None, None)
        },
        _ => ResourceRequest {
            tasks_per_node: Some(CORES),
            ..request(Some(nodes), None, None)
        },
    };
    if rng.u8(..4) == 0 {
        request.memory = Memory::PerCpu(rng.u64(100..=1024));
    }
    JobSpec {
        time_limit: TimeLimit::Of(minutes(rng.u64(1..=1440))),
        ..job(request)
    }
}

/// Admits and queues jobs as a log entry does, checking them all against one view of the nodes.
fn enqueue(cluster: &mut Cluster, nodes: &[Node], specs: impl Iterator<Item = JobSpec>) {
    let (stamp, mut admission) = (
        cluster.stamp(),
        Admission::new(&cluster.rules, nodes, cluster.table.accounts()),
    );
    for mut spec in specs {
        let submitter_info = SubmitterInfo {
            environment_bytes: 0,
            disk_bytes: None,
            priority: admission
                .admit(&mut spec, &cluster.user(), |_| false)
                .unwrap(),
            user: cluster.user(),
            node: NodeId(0),
            environment: EnvironmentId::default(),
        };
        let submission = Submission {
            spec,
            ..Submission::default()
        };
        cluster
            .table
            .submit(
                stamp,
                &cluster.rules,
                &NoHistory,
                submission,
                submitter_info,
            )
            .unwrap();
    }
    cluster.table.flush_effects(stamp, &cluster.profiles);
}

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
            (0..missing).map(|_| random_job(&mut rng)),
        );
        cluster.pass();
    }
    cluster
}

/// Times one call of the planner, including the building of the node list if the planner asks for it. Starts
/// the jobs that were placed, and returns the time and the number of jobs.
fn timed_plan(cluster: &mut Cluster) -> (Duration, usize) {
    let (mut planner, blocked) = (std::mem::take(&mut cluster.planner), BTreeSet::new());
    let input = PlanInput {
        now: cluster.now,
        rules: &cluster.rules,
        table: &cluster.table,
        blocked: &blocked,
    };
    let began = Instant::now();
    let placements = planner.plan(&input, || cluster.nodes());
    let took = began.elapsed();
    cluster.planner = planner;
    placements
        .iter()
        .for_each(|placement| cluster.launch_at_once(placement));
    (took, placements.len())
}

fn end_earliest(cluster: &mut Cluster) {
    let end = |attempt: &Attempt| attempt.began + attempt.desired_state.time_limit.unwrap();
    let (time, id) = cluster
        .table
        .running()
        .map(|attempt| (end(attempt), attempt.id.job))
        .min()
        .unwrap();
    cluster.now = cluster.now.max(time);
    cluster.finish(id, 0);
}

/// Times passes on a busy cluster, and returns the time of the slowest.
fn time_passes(policy: Policy) -> Duration {
    let (mut cluster, mut times, mut started) = (busy_cluster(policy, QUEUE), Vec::new(), 0);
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
            .chain((0..waiting).map(|_| random_job(&mut rng))),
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
        "Easy, with half the nodes reserved: {median:.1?} in the median and {worst:.1?} at worst"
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
    let easy = time_passes(Policy::Easy).max(time_full_passes());
    for policy in [Policy::Fcfs, Policy::Hybrid, Policy::Conservative] {
        time_passes(policy);
    }
    let growth = time_one_more_job(QUEUE).div_duration_f64(time_one_more_job(QUEUE / 100));
    if easy > PASS_TARGET || growth > GROWTH_TARGET {
        println!(
            "missed: an easy pass within {PASS_TARGET:?}, or a growth of at most {GROWTH_TARGET}"
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
