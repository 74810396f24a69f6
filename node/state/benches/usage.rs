//! Times one month's reports among 2 million ended and 50,000 running jobs, and measures the memory of usage.
//!
//! ```text
//! cargo bench -p banyan-state --bench usage [-- JOBS [DAYS]]
//! ```
//!
//! The jobs of 10,000 users in 1,000 accounts end evenly over DAYS days, and last from 10 s to a day. By
//! default there are two cases: 400 days, and 30 days, in which the month has all the jobs. A report's time
//! includes the leader's pages, their encoding and the client's sum, but no disk and no network.
//!
//! The exit status is 1 if a report exceeds `REPORT_TARGET`, or the memory of ten years exceeds `MEMORY_TARGET`.

mod memory;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_api::usage::{
    Grouping, Hours, UsageCursor, UsagePage, UsageRequest, UsageSubject, UsageTable,
};
use banyan_base::cbor;
use banyan_sched::ResourceKind::{self, Cpus};
use banyan_sched::{Charge, ChargePlace, JobId, JobSpec, ResourceAmounts, Stamp, Timestamp};
use banyan_state::{MachineLevels, UsageArchive};
use banyan_store::{Blob, Hash, Lookup};
use fastrand::Rng;

const JOBS: u32 = 2_000_000;
const RUNNING_JOBS: u32 = 50_000;
const DAYS: [u32; 2] = [400, 30];
const USERS: u32 = 10_000;
const ACCOUNTS: u32 = 1000;
const DAY: Duration = Duration::from_secs(86_400);
/// The start of an hour.
const FOUNDED: Timestamp = Timestamp(1_767_225_600_000_000);
const REPORT_TARGET: Duration = Duration::from_secs(1);
const MEMORY_TARGET: u64 = 25 << 20;

fn levels() -> MachineLevels {
    MachineLevels {
        capacity: ResourceAmounts::from_fn(|_| 1 << 32),
        reserved: ResourceAmounts::from_fn(|_| 1 << 10),
        ..MachineLevels::default()
    }
}

/// The charge for a random job that ends `now`.
fn random_charge(rng: &mut Rng, now: Stamp) -> Charge {
    let (uid, size) = (rng.u32(..USERS), [1, 1, 4, 16, 48, 128][rng.usize(..6)]);
    let duration = Duration::from_secs_f64(10.0 * 8640_f64.powf(rng.f64())).min(now.uptime);
    let mut spec = JobSpec::default();
    spec.labels.account = Some(format!("account{}", uid % ACCOUNTS));
    spec.labels.qos = Some("normal".into());
    spec.labels.wckey = Some(format!("project{}", rng.u8(..3)));
    Charge {
        job: JobId(1),
        spec: Arc::new(spec),
        uid,
        user: format!("user{uid}"),
        partition: "compute".into(),
        began: now.wall.before(duration),
        duration,
        held: ResourceAmounts::from_fn(|kind| match kind {
            ResourceKind::Jobs | ResourceKind::Nodes => 1,
            ResourceKind::Memory => 4096 * size,
            ResourceKind::Gpus => size / 16,
            Cpus | ResourceKind::Billing => size * kind.scale(),
        }),
        job_cpus: size,
        place: ChargePlace::Own,
    }
}

#[derive(Default)]
struct Instance {
    archive: UsageArchive,
    blobs: BTreeMap<Hash, Blob>,
    running: Vec<Charge>,
    now: Stamp,
}

impl Instance {
    /// Ends `jobs` jobs in `days` days, and leaves others running. Returns the CPU-milliseconds of all in `month`.
    fn fill(&mut self, jobs: u32, days: u32, month: Hours) -> u128 {
        let (mut rng, mut blobs, mut expected) = (Rng::with_seed(1), Vec::new(), 0);
        let [since, until] = [month.first, month.end].map(|hour| Hours::start_of(hour).0 / 1000);
        let mut expect = |charge: &Charge| {
            let start = charge.began.0 / 1000;
            let inside = (start + charge.duration.as_millis() as i64).min(until) - start.max(since);
            expected += inside.max(0) as u128 * u128::from(charge.job_cpus);
        };
        for count in 0..jobs {
            let uptime = days * DAY / jobs * count;
            let wall = FOUNDED.after(uptime);
            self.now = Stamp { wall, uptime };
            self.archive.sample(self.now, levels(), &mut blobs);
            let charge = random_charge(&mut rng, self.now);
            self.archive.charge(&charge, uptime, &mut blobs);
            expect(&charge);
        }
        self.running = Vec::from_iter((0..RUNNING_JOBS).map(|_| random_charge(&mut rng, self.now)));
        self.running.iter().for_each(expect);
        self.blobs = BTreeMap::from_iter(blobs.into_iter().map(|blob| (blob.hash(), blob)));
        expected
    }

    /// Asks for all pages as a client does, and returns the report's CPU-milliseconds.
    fn report(&self, request: UsageRequest) -> u128 {
        let (mut table, mut next) = (UsageTable::default(), Some(UsageCursor::default()));
        while let Some(from) = next {
            let fetch = &mut |hash| Lookup::Ready(self.blobs[&hash].bytes().clone());
            let running = self.running.iter().cloned();
            let page = (self.archive).page(&request, &from, self.now, running, levels, fetch);
            let page: UsagePage = cbor::decode(&cbor::encode(&page.unwrap())).unwrap();
            table.add_encoded(&page.table).unwrap();
            next = page.next;
        }
        match request.subject {
            UsageSubject::Machine => table.machine_time().allocated[Cpus],
            UsageSubject::Jobs(_) => (table.job_usage().iter()).map(|row| row.1.time[Cpus]).sum(),
        }
    }
}

fn main() -> ExitCode {
    let mut numbers = std::env::args().filter_map(|word| word.parse().ok());
    let jobs = numbers.next().unwrap_or(JOBS);
    let cases = numbers.next().map_or(DAYS.to_vec(), |days| vec![days]);
    // No instance is dropped before the end, as its freed memory would disturb the next measurement.
    let mut instances = Vec::from_iter(cases.iter().map(|_| Instance::default()));
    let mut status = ExitCode::SUCCESS;
    for (instance, days) in instances.iter_mut().zip(cases) {
        if !meets_targets(instance, jobs, days) {
            status = ExitCode::FAILURE;
        }
    }
    status
}

/// Runs one case, and prints its figures.
fn meets_targets(instance: &mut Instance, jobs: u32, days: u32) -> bool {
    let first = Hours::containing(FOUNDED) + 24 * (days.saturating_sub(31) / 2);
    let end = first + 24 * 31;
    let (period, began) = (Hours { first, end }, Instant::now());
    let expected = instance.fill(jobs, days, period);
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    let blob_count = instance.blobs.len() as u64;
    let disk = instance
        .blobs
        .values()
        .map(|blob| blob.bytes().len() as u64);
    println!(
        "{jobs} jobs have ended in {days} days, at {:.1?} each: {blob_count} blobs of {:.1} MiB",
        began.elapsed() / jobs,
        mebibytes(disk.sum())
    );

    // Only the list of blobs grows with time. Its entries count twice, for the list's own overhead.
    let memory = memory::bytes_of_a_copy(&instance.archive);
    let later_blobs = blob_count * 3650_u64.saturating_sub(days.into()) / u64::from(days);
    let ten_years = memory + later_blobs * 2 * size_of::<(Hash, Hours)>() as u64;
    println!(
        "usage takes {:.1} MiB of memory, and at this rate {:.1} MiB after ten years",
        mebibytes(memory),
        mebibytes(ten_years)
    );

    let by = |user, size| {
        UsageSubject::Jobs(Grouping {
            account: true,
            user,
            size,
            ..Grouping::default()
        })
    };
    let mut slowest = Duration::ZERO;
    for (name, subject) in [
        ("by user and account", by(true, false)),
        ("by account and size", by(false, true)),
        ("of the machine", UsageSubject::Machine),
    ] {
        let began = Instant::now();
        assert_eq!(instance.report(UsageRequest { period, subject }), expected);
        println!("a month {name}: {:.1?}", began.elapsed());
        slowest = slowest.max(began.elapsed());
    }
    if slowest > REPORT_TARGET || ten_years > MEMORY_TARGET {
        let target = MEMORY_TARGET >> 20;
        println!("missed: a month within {REPORT_TARGET:?}, or ten years within {target} MiB");
        return false;
    }
    true
}
