//! Times the scheduler and fair share with 10,000 users in 1,000 accounts, 10,000 nodes and a long queue, and
//! measures the memory that the accounts take.
//!
//! ```text
//! cargo bench -p banyan-sched --bench accounts
//! ```
//!
//! The exit status is 1 if the slowest pass or the slowest update of fair share exceeds `PASS_TARGET`, or the
//! accounts add more than `MEMORY_TARGET_MIB`.

mod common;
#[path = "common/site.rs"]
mod site;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use banyan_base::cbor;
use banyan_sched::*;
use fastrand::Rng;

use self::common::cluster::{Cluster, minutes, timed};
use self::common::*;
use self::site::edits::{member, terms};
use self::site::{LIMITED_UIDS, QOS, UIDS, site};

/// For the accounts, the history and the usage totals together.
const MEMORY_TARGET_MIB: f64 = 100.0;
/// No limit of the site refuses a job of this many nodes.
const MAX_JOB_NODES: u32 = 100;

/// A quarter of the jobs come from the few users who have low limits.
fn job_of_a_user(rng: &mut Rng) -> (u32, JobSpec) {
    let is_small = |spec: &JobSpec| spec.request.nodes <= Some(MAX_JOB_NODES);
    let mut spec = std::iter::repeat_with(|| random_job(rng))
        .find(is_small)
        .unwrap();
    spec.labels.qos = rng.choice(QOS).map(Into::into);
    let uids = if rng.u8(..4) == 0 { LIMITED_UIDS } else { UIDS };
    (rng.u32(uids), spec)
}

/// A full cluster with a full queue, on which every user has run a job. The first jobs of the users with
/// low limits still run.
fn busy_cluster(edits: &[AccountEdit]) -> Cluster {
    let mut cluster = Cluster::new(&[CORES; NODES]);
    cluster.edit(edits);
    let (mut rng, nodes) = (Rng::with_seed(1), cluster.nodes());
    enqueue(&mut cluster, &nodes, UIDS.map(|uid| (uid, timed(1, 1440))));
    let first_jobs = Vec::from_iter(cluster.table.pending());
    let mut fill = |cluster: &mut Cluster| {
        while cluster.table.pending().len() < QUEUE {
            let missing = QUEUE - cluster.table.pending().len();
            enqueue(
                cluster,
                &nodes,
                (0..missing).map(|_| job_of_a_user(&mut rng)),
            );
            cluster.pass();
        }
    };
    fill(&mut cluster);
    for id in first_jobs.into_iter().skip(LIMITED_UIDS.len()) {
        cluster.now += Duration::from_millis(1);
        cluster.finish(id, 0);
    }
    cluster.retire_all();
    update_fair_share(&mut cluster);
    cluster.pass();
    fill(&mut cluster);
    cluster
}

/// Lets enough time pass for an update of fair share, and times the update.
fn update_fair_share(cluster: &mut Cluster) -> Duration {
    cluster.now += minutes(1);
    let (stamp, began) = (cluster.stamp(), Instant::now());
    cluster.table.update_priorities(stamp, &cluster.rules);
    let took = began.elapsed();
    cluster.planner.invalidate();
    took
}

fn factors(cluster: &Cluster) -> Vec<Option<f64>> {
    let associations = cluster.table.associations(AssociationId(0), cluster.now);
    associations.map(|info| info.fair_share.factor).collect()
}

/// Prints the median and the worst of some times, and returns the worst.
fn report(what: &str, mut times: Vec<Duration>) -> Duration {
    times.sort();
    let (median, worst) = (times[times.len() / 2], times[times.len() - 1]);
    println!("{what}: {median:.1?} in the median and {worst:.1?} at worst");
    worst
}

/// Times updates of fair share and the passes that follow them, and returns the slowest of all.
fn time_passes(cluster: &mut Cluster) -> Duration {
    let (mut updates, mut passes, mut started) = (Vec::new(), Vec::new(), 0);
    for _ in 0..PASSES {
        (0..ENDS_PER_PASS).for_each(|_| end_earliest(cluster));
        let before = factors(cluster);
        updates.push(update_fair_share(cluster));
        assert!(factors(cluster) != before, "each update changes the ranks");
        let (took, jobs) = timed_plan(cluster);
        passes.push(took);
        started += jobs + cluster.pass().len();
    }
    let policy = cluster.table.policy(&cluster.rules, cluster.now);
    let definitions = cluster
        .table
        .pending()
        .filter_map(|id| cluster.table.get(id));
    let limited = definitions
        .filter(|(_, definition)| policy.restriction(definition).is_some())
        .count();
    assert!(limited > 0, "some users are at their limits");
    println!(
        "{started} jobs started, {} run, {limited} wait for a limit, and {:.1}% of the cores are busy",
        cluster.table.active().len(),
        busy_percent(cluster)
    );
    report("a pass", passes).max(report("an update of fair share", updates))
}

fn time_edits_and_decoding(cluster: &mut Cluster) {
    let (nodes, user) = (cluster.nodes(), cluster.user());
    let editor = Editor {
        user: &user,
        is_operator: true,
        is_administrator: true,
    };
    let edits = (1..=10).map(|count| {
        let edit = [member(1, "lab0", terms(&format!("user_jobs={count}")))];
        let began = Instant::now();
        (cluster
            .table
            .edit_accounts(cluster.now, &cluster.rules, editor, &edit, &nodes))
        .unwrap();
        began.elapsed()
    });
    report("an edit of one limit", edits.collect());
    let encoded = cbor::encode(&cluster.table);
    let decodings = (0..3).map(|_| {
        let began = Instant::now();
        let _table: JobTable = cbor::decode(&encoded).unwrap();
        began.elapsed()
    });
    report(
        &format!("decoding the table of {} MiB", encoded.len() >> 20),
        decodings.collect(),
    );
}

/// The heap that is in use. The resident size would also count what has been freed.
#[allow(unsafe_code, reason = "only the C library knows its heap")]
fn heap_mib() -> f64 {
    // SAFETY: the call takes no argument, and only reads the allocator's counters.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd) as f64 / f64::from(1 << 20)
}

fn main() -> ExitCode {
    println!(
        "{NODES} nodes of {CORES} cores, {QUEUE} jobs waiting, {} users",
        UIDS.len()
    );
    let empty = heap_mib();
    let mut cluster = busy_cluster(&site());
    let with_accounts = heap_mib() - empty;
    let plain = busy_cluster(&[]);
    let without = heap_mib() - empty - with_accounts;
    drop(plain);
    let added = with_accounts - without;
    println!(
        "memory: {with_accounts:.0} MiB with accounts and {without:.0} MiB without, so they add {added:.0} MiB"
    );
    let worst = time_passes(&mut cluster);
    time_edits_and_decoding(&mut cluster);
    if worst > PASS_TARGET || added > MEMORY_TARGET_MIB {
        println!(
            "missed: a pass and an update within {PASS_TARGET:?} each, or at most {MEMORY_TARGET_MIB} MiB more"
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
