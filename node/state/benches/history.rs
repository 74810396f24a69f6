//! Times the listing of one user's day in a history of 2 million jobs, and measures the history's memory.
//!
//! ```text
//! cargo bench -p banyan-state --bench history [-- JOBS]
//! ```
//!
//! The jobs of 10,000 users are interleaved at random over 399 days, and end in another order than that of
//! their ids. Their records go to a temporary file, which takes about 600 bytes for each job.
//!
//! The exit status is 1 if a listing exceeds `LISTING_TARGET`, or the memory exceeds `MEMORY_TARGET`.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../src/history/tests/instance.rs"]
mod instance;
mod memory;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use banyan_api::message::{JobFilter, Query, Response};
use banyan_api::report::Parts;
use banyan_api::settings::Settings;
use banyan_base::cbor;
use banyan_sched::{ClusterVersion, JobId, Timestamp};
use fastrand::Rng;

use self::instance::{Instance, job, user};

const JOBS: u32 = 2_000_000;
const USERS: u32 = 10_000;
const FIRST_UID: u32 = 1000;
/// This user has one job in 20, and so has jobs in every segment.
const BUSY_UID: u32 = FIRST_UID;
const DAYS: u32 = 399;
const DAY: Duration = Duration::from_secs(86_400);
/// How many jobs wait at once. A random one of them runs next.
const WAITING: usize = 2000;
const LISTING_TARGET: Duration = Duration::from_secs(1);
const MEMORY_TARGET: u64 = 40 << 20;

/// A job that has ended.
struct Ended {
    uid: u32,
    time: Timestamp,
}

/// Runs `jobs` jobs. Returns the middle one of the busy user's, and of the other users'.
fn fill(instance: &mut Instance, jobs: u32) -> [Ended; 2] {
    let (mut rng, mut waiting) = (Rng::with_seed(1), Vec::<(JobId, u32)>::new());
    let (mut submitted, mut middle) = (0, [None, None]);
    for count in 0..jobs {
        while waiting.len() < WAITING && submitted < jobs {
            let uid = match rng.u8(..20) {
                0 => BUSY_UID,
                _ => FIRST_UID + rng.u32(1..USERS),
            };
            waiting.push((instance.submit(uid, job(rng.usize(20..80))).unwrap(), uid));
            submitted += 1;
        }
        instance.uptime += DAYS * DAY / jobs;
        let (id, uid) = waiting.swap_remove(rng.usize(..waiting.len()));
        instance.run(id, 0, u8::from(rng.u8(..10) == 0));
        instance.settle();
        if count >= jobs / 2 {
            let time = instance.stamp().wall;
            middle[usize::from(uid != BUSY_UID)].get_or_insert(Ended { uid, time });
        }
    }
    middle.map(|ended| ended.expect("there are too few jobs"))
}

/// Asks for all pages as `sacct` does, and returns the number of jobs.
fn report(instance: &mut Instance, filter: &JobFilter) -> usize {
    let parts = Parts {
        steps: true,
        attempts: true,
        ..Parts::default()
    };
    let (mut jobs, mut next) = (0, Some(0));
    while let Some(from) = next {
        let filter = Box::new(filter.clone());
        let response = instance.query(&Query::Reports {
            filter,
            parts,
            from,
        });
        let Ok(Response::Reports(page)) = cbor::decode(&cbor::encode(&response.unwrap())) else {
            panic!("a listing fails");
        };
        (jobs, next) = (jobs + page.items.len(), page.next);
    }
    jobs
}

/// Times the listings of the day around `ended`, and returns the time of the slower.
fn time_day(instance: &mut Instance, who: &str, ended: &Ended) -> Duration {
    let filter = JobFilter {
        all: true,
        users: vec![user(ended.uid).name],
        since: Some(ended.time.before(DAY / 2)),
        until: Some(ended.time.after(DAY / 2)),
        ..JobFilter::default()
    };
    instance.blobs.fetched.clear();
    let began = Instant::now();
    let listed = instance.list(&filter, 0).len();
    let (jobs_took, began) = (began.elapsed(), Instant::now());
    let reported = report(instance, &filter);
    let sacct_took = began.elapsed();
    assert!(listed > 0 && listed == reported);
    println!(
        "a day of {who}: {listed} jobs from {} segments, in {jobs_took:.1?} for `jobs` and \
         {sacct_took:.1?} for `sacct`",
        instance.blobs.fetched.len()
    );
    jobs_took.max(sacct_took)
}

fn main() -> ExitCode {
    let jobs = std::env::args().find_map(|word| word.parse().ok());
    let jobs = jobs.unwrap_or(JOBS);
    let (mut instance, began) = (
        Instance::new(Settings::default(), ClusterVersion::V2),
        Instant::now(),
    );
    let [busy, usual] = fill(&mut instance, jobs);
    let segments = instance.state.history().segments_from(0);
    let all = std::iter::once(0..u64::MAX).collect();
    let archived: u64 = segments
        .map(|(_, segment)| segment.ids.count_common(&all))
        .sum();
    let in_table = instance.state.jobs().ended_count_and_oldest().0 as u64;
    assert_eq!(archived + in_table, jobs.into(), "no job is forgotten");
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    println!(
        "{jobs} jobs of {USERS} users have ended, in {:.1?}; the whole process takes {:.1} MiB",
        began.elapsed(),
        mebibytes(memory::resident_bytes())
    );
    let memory = memory::bytes_of_a_copy(instance.state.history());
    println!("the history takes {:.1} MiB of memory", mebibytes(memory));
    let slowest = time_day(&mut instance, "a usual user", &usual).max(time_day(
        &mut instance,
        "the busiest user",
        &busy,
    ));
    if slowest > LISTING_TARGET || memory > MEMORY_TARGET {
        let target = MEMORY_TARGET >> 20;
        println!(
            "missed: one user's day within {LISTING_TARGET:?}, or a history within {target} MiB"
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
