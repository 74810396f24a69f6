//! A large cluster with a long queue of mixed jobs, and the timing of a pass over it.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/scheduling/cluster.rs"]
pub mod cluster;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use banyan_base::NodeId;
use banyan_sched::*;
use fastrand::Rng;

use self::cluster::{Cluster, NoHistory, job, minutes, request};

pub const NODES: usize = 10_000;
pub const CORES: u32 = 36;
pub const QUEUE: usize = 100_000;
pub const PASS_TARGET: Duration = Duration::from_millis(100);
/// How many passes are timed.
pub const PASSES: usize = 40;
/// How many jobs end before each timed pass.
pub const ENDS_PER_PASS: usize = 5;

/// A job of between one core and 4,096 nodes, with a limit of between a minute and a day. Few of these jobs
/// share a job class.
pub fn random_job(rng: &mut Rng) -> JobSpec {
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

/// Admits and queues jobs as a log entry does, checking them all against one view of the nodes. Each comes with
/// its uid.
pub fn enqueue(cluster: &mut Cluster, nodes: &[Node], jobs: impl Iterator<Item = (u32, JobSpec)>) {
    let (stamp, mut admission) = (
        cluster.stamp(),
        Admission::new(&cluster.rules, nodes, cluster.table.accounts()),
    );
    for (uid, mut spec) in jobs {
        let user = User {
            uid,
            ..cluster.user()
        };
        let submitter_info = SubmitterInfo {
            environment_bytes: 0,
            disk_bytes: None,
            priority: admission.admit(&mut spec, &user, |_| false).unwrap(),
            user,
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

/// Times one call of the planner, including the building of the node list if the planner asks for it. Starts
/// the jobs that were placed, and returns the time and the number of jobs.
pub fn timed_plan(cluster: &mut Cluster) -> (Duration, usize) {
    let (mut planner, blocked) = (std::mem::take(&mut cluster.planner), BTreeSet::new());
    let input = PlanInput {
        now: cluster.stamp(),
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

pub fn end_earliest(cluster: &mut Cluster) {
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

/// The percentage of the cores that jobs hold.
pub fn busy_percent(cluster: &Cluster) -> f64 {
    let free: u32 = cluster.nodes().iter().map(|node| node.free.cores).sum();
    100.0 - 100.0 * f64::from(free) / f64::from(CORES * NODES as u32)
}
