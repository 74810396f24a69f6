use std::collections::BTreeMap;

use banyan_api::message::MAX_FRAME_BYTES;
use banyan_api::usage::{
    Grouping, HOUR_MS, MachineTime, OTHER_LABEL, UsageCursor, UsageKey, UsagePage, UsageRequest,
    UsageSubject,
};
use banyan_base::cbor;
use banyan_sched::ResourceKind::{self, Cpus};
use banyan_sched::{ChargePlace, JobId, JobSpec, ResourceAmounts, Timestamp};
use banyan_store::Lookup;
use banyan_store::blob_store::StateImage;
use proptest::collection::vec;
use proptest::prelude::*;

use super::keys::MAX_DAILY_KEYS;
use super::machine::MAX_RUNS;
use super::*;
use crate::{BlobReadError, BlobResult};

const HOUR: u128 = HOUR_MS as u128;
const YEAR_MS: i64 = 365 * 24 * HOUR_MS as i64;
const BY_ALL: Grouping = Grouping {
    user: true,
    account: true,
    qos: true,
    wckey: true,
    partition: true,
    size: true,
};

/// An archive with its blobs, and with what the rest of the state would give it.
#[derive(Default)]
struct Recorder {
    archive: UsageArchive,
    blobs: Vec<Blob>,
    running: Vec<Charge>,
    levels: MachineLevels,
    now: Stamp,
    lost: Vec<Hash>,
}

impl Recorder {
    fn charge(&mut self, charge: &Charge) {
        (self.archive).charge(charge, self.now.uptime, &mut self.blobs);
    }

    fn seal(&mut self) {
        self.blobs.push(self.archive.seal());
    }

    /// Lets `millis` pass, in which the wall clock also jumps by `jump_ms`, and takes a sample.
    fn pass(&mut self, millis: u64, jump_ms: i64) {
        self.now.uptime += Duration::from_millis(millis);
        self.now.wall.0 += (millis as i64 + jump_ms) * 1000;
        (self.archive).sample(self.now, self.levels, &mut self.blobs);
    }

    /// A page, for which only the first `arrived` blobs are at hand.
    fn page(
        &self,
        request: UsageRequest,
        from: &UsageCursor,
        arrived: usize,
    ) -> BlobResult<UsagePage> {
        let fetch = &mut |hash| {
            if self.lost.contains(&hash) {
                return Lookup::Lost(hash);
            }
            let mut blobs = self.blobs.iter().take(arrived);
            let blob = blobs.find(|blob| blob.hash() == hash);
            blob.map_or(Lookup::Pending, |blob| Lookup::Ready(blob.bytes().clone()))
        };
        let running = self.running.iter().cloned();
        (self.archive).page(&request, from, self.now, running, || self.levels, fetch)
    }

    /// Adds up all pages, and calls `meanwhile` after each but the last.
    fn report(
        &mut self,
        period: Hours,
        subject: UsageSubject,
        mut meanwhile: impl FnMut(&mut Self, &UsageCursor),
    ) -> UsageTable {
        let (mut table, mut from) = (UsageTable::default(), UsageCursor::default());
        loop {
            let request = UsageRequest { period, subject };
            let page = self.page(request, &from, usize::MAX).unwrap();
            assert!(cbor::encoded_size(&page) < MAX_FRAME_BYTES - 1000);
            table.add_encoded(&page.table).unwrap();
            let Some(next) = page.next else { return table };
            from = next;
            meanwhile(self, &from);
        }
    }

    fn jobs(&mut self, period: Hours) -> BTreeMap<UsageKey, UsageTotals> {
        let table = self.report(period, UsageSubject::Jobs(BY_ALL), |_, _| {});
        table.job_usage().into_iter().collect()
    }

    /// The CPU time of the capacity, and of allocated, idle, reserved, maintenance and down.
    fn machine(&mut self, period: Hours) -> [u128; 6] {
        let table = self.report(period, UsageSubject::Machine, |_, _| {});
        let MachineTime {
            capacity,
            allocated,
            idle,
            reserved,
            maintenance,
            down,
        } = table.machine_time();
        [capacity, allocated, idle, reserved, maintenance, down].map(|time| time[Cpus])
    }
}

fn cpus(count: u64) -> ResourceAmounts {
    ResourceAmounts::from_fn(|kind| if kind == Cpus { count } else { 0 })
}

fn charge(uid: u32, size: u64, wckey: &str, began_ms: u64, millis: u64) -> Charge {
    let (mut spec, mut held) = (JobSpec::default(), cpus(size));
    spec.labels.wckey = Some(wckey.into());
    held[ResourceKind::Jobs] = 1;
    Charge {
        job: JobId(1),
        spec: Arc::new(spec),
        uid,
        user: format!("user{uid}"),
        partition: "all".into(),
        began: Timestamp(began_ms as i64 * 1000),
        duration: Duration::from_millis(millis),
        held,
        job_cpus: size,
        place: ChargePlace::Own,
    }
}

/// Times that are often at or next to the start of an hour.
fn millis() -> impl Strategy<Value = u64> {
    let at_edge =
        (0..6_u64, 0..3_u64).prop_map(|(hour, shift)| (hour * HOUR_MS + shift).max(1) - 1);
    prop_oneof![at_edge, 0..6 * HOUR_MS]
}

fn hours(first: u32, end: u32) -> Hours {
    Hours { first, end }
}

proptest! {
    /// The expected totals do not depend on the sealing, and add up over any split of a period.
    #[test]
    fn a_period_has_exactly_its_part_of_each_charge(
        charges in vec((0..3_u32, 1..4_u64, millis(), millis(), 0..6_u8), 0..30),
        (first, end) in (0..12_u32, 0..13_u32),
    ) {
        let (mut recorder, mut expected) = (Recorder::default(), BTreeMap::<_, (u64, u128)>::new());
        let (since, until) = (u64::from(first) * HOUR_MS, u64::from(end) * HOUR_MS);
        for (uid, size, began, length, fate) in charges {
            let mut charge = charge(uid, size, "key", began, length);
            match fate {
                0 => recorder.running.push(charge.clone()),
                1 => recorder.seal(),
                2 => charge.place = ChargePlace::Delegated,
                3 => charge.place = ChargePlace::LocalPart,
                _ => {}
            }
            if fate != 0 {
                recorder.charge(&charge);
            }
            let inside = (began + length).min(until).saturating_sub(began.max(since));
            let has_begun = (since..until).contains(&began);
            if fate != 3 && (inside > 0 || has_begun) {
                let sum = expected.entry((uid, size)).or_default();
                *sum = (sum.0 + u64::from(has_begun), sum.1 + u128::from(inside * size));
            }
        }
        let reported = recorder.jobs(hours(first, end)).into_iter();
        let reported = reported.map(|(key, totals)| ((key.uid, key.size), (totals.attempts, totals.time[Cpus])));
        prop_assert_eq!(BTreeMap::from_iter(reported), expected);
    }

    #[test]
    fn the_five_parts_add_up_to_the_capacity_and_over_any_split(
        samples in vec((millis(), prop_oneof![3 => Just(0), 1 => -9_000_000..9_000_000_i64], [0..4_u64, 0..4, 0..4, 0..4]), 1..12),
        charges in vec((1..9_u64, millis(), millis()), 0..8),
        split in 0..20_u32,
    ) {
        let mut recorder = Recorder::default();
        for (length, jump, [idle, down, maintenance, reserved]) in samples {
            let capacity = cpus(idle + down + maintenance + reserved);
            let [down, maintenance, reserved] = [down, maintenance, reserved].map(cpus);
            recorder.levels = MachineLevels { capacity, down, maintenance, reserved };
            recorder.pass(length, jump);
        }
        for (size, began, length) in charges {
            recorder.charge(&charge(1, size, "", began, length));
        }
        let whole = recorder.machine(Hours::ALL);
        recorder.seal();
        let [before, after] = [hours(0, split), hours(split, u32::MAX)].map(|period| recorder.machine(period));
        prop_assert_eq!(whole, std::array::from_fn::<_, 6, _>(|part| before[part] + after[part]));
        prop_assert_eq!(before[0], before[1..].iter().sum::<u128>());
        prop_assert_eq!(after[0], after[1..].iter().sum::<u128>());
    }
}

#[test]
fn an_outage_is_down_and_a_wrong_clock_leaves_no_trace_once_it_is_corrected() {
    let mut recorder = Recorder::default();
    recorder.levels.capacity = cpus(1);
    recorder.pass(0, 50 * YEAR_MS);
    let first = Hours::containing(recorder.now.wall);
    for jump in [10 * YEAR_MS, -50 * YEAR_MS] {
        recorder.pass(HOUR_MS, jump);
        recorder.pass(0, -jump);
    }
    recorder.pass(HOUR_MS, 4 * HOUR_MS as i64);
    recorder.pass(HOUR_MS, 0);
    recorder.charge(&charge(1, 1, "", u64::from(first) * HOUR_MS, HOUR_MS));
    assert_eq!(
        recorder.machine(hours(first, u32::MAX)),
        [8, 1, 3, 0, 0, 4].map(|count| count * HOUR)
    );
}

#[test]
fn old_outages_stay_down_without_staying_in_memory() {
    let mut recorder = Recorder::default();
    recorder.levels.capacity = cpus(1);
    recorder.pass(0, 0);
    let count = 3 * MAX_RUNS as u128;
    (0..count).for_each(|_| recorder.pass(5000, 7000));
    assert_eq!(
        recorder.machine(Hours::ALL),
        [12_000, 0, 5000, 0, 0, 7000].map(|millis| millis * count)
    );
    assert!(cbor::encoded_size(&recorder.archive.clock) < MAX_RUNS * 60);
}

#[test]
fn the_most_extreme_charges_make_few_rows() {
    let mut recorder = Recorder::default();
    for began in [i64::MIN, i64::MAX] {
        recorder.charge(&Charge {
            began: Timestamp(began),
            duration: Duration::MAX,
            ..charge(1, u64::MAX, "", 0, 0)
        });
    }
    assert!(recorder.archive.open.rows.len() <= 6);
    let totals = Vec::from_iter(recorder.jobs(hours(5, 6)).into_values());
    assert_eq!(totals[0].time[Cpus], u128::from(u64::MAX) * HOUR);
}

#[test]
fn a_user_with_too_many_keys_loses_detail_for_the_day_but_no_usage() {
    let mut recorder = Recorder::default();
    let long_key = |number: u64| format!("{number:03}{}", "é".repeat(500));
    for number in (0..500).chain([0]) {
        recorder.charge(&charge(1, 3, &long_key(number), 0, 1));
    }
    recorder.charge(&charge(2, 3, "another user's", 0, 1));
    recorder.now.uptime += Duration::from_secs(86_400);
    recorder.charge(&charge(1, 3, "tomorrow's", 0, 1));
    let rows = recorder.jobs(Hours::ALL);
    assert_eq!(rows.len(), MAX_DAILY_KEYS + 3);
    let of_key = |wckey: &str| {
        let (key, totals) = rows.iter().find(|(key, _)| key.wckey == wckey).unwrap();
        (key.size, totals.time[Cpus])
    };
    assert_eq!(of_key(OTHER_LABEL), (2, 3 * (500 - MAX_DAILY_KEYS as u128)));
    assert_eq!(of_key(&long_key(0)[..63]), (3, 6));
    assert_eq!(["another user's", "tomorrow's"].map(of_key), [(3, 3); 2]);
}

#[test]
fn jobs_that_end_between_the_pages_count_once() {
    const USERS: u32 = 12_000;
    let mut recorder = Recorder::default();
    let job_of = |uid| charge(uid, 1, &format!("{uid:064}"), 0, 1);
    (0..USERS).for_each(|uid| recorder.charge(&job_of(uid)));
    recorder.running = Vec::from_iter((0..USERS).map(job_of));
    let mut cursors = Vec::new();
    let table = recorder.report(Hours::ALL, UsageSubject::Jobs(BY_ALL), |recorder, from| {
        let count = if from.after.is_some() { 4000 } else { 500 };
        let ended = Vec::from_iter(recorder.running.drain(..count.min(recorder.running.len())));
        ended.iter().for_each(|charge| recorder.charge(charge));
        cursors.push(from.after.is_some());
    });
    assert!(cursors.contains(&false) && cursors.contains(&true));
    let attempts = Vec::from_iter(table.rows().map(|(_, totals)| totals.attempts));
    assert_eq!(attempts, [2; USERS as usize]);
    assert_eq!(recorder.archive.check_invariants(), Ok(()));
}

#[test]
fn a_page_needs_only_its_first_blob_and_none_outside_its_period() {
    let mut recorder = Recorder::default();
    for hour in 0..40 {
        recorder.charge(&charge(1, 1, "", hour * HOUR_MS, 1));
        recorder.seal();
    }
    let next_blob = |period, from: &UsageCursor, arrived| {
        let subject = UsageSubject::Machine;
        let page = recorder.page(UsageRequest { period, subject }, from, arrived)?;
        BlobResult::Ok(page.next.map(|next| next.blob))
    };
    let mut from = UsageCursor::default();
    assert!(matches!(
        next_blob(Hours::ALL, &from, 0),
        Err(BlobReadError::Pending)
    ));
    assert!(matches!(next_blob(Hours::ALL, &from, 1), Ok(Some(1))));
    assert!(matches!(next_blob(hours(40, 50), &from, 0), Ok(None)));
    from.after = Some(Box::default());
    assert!(matches!(
        next_blob(Hours::ALL, &from, 40),
        Err(BlobReadError::Failed(_))
    ));
}

#[test]
fn a_report_goes_on_without_a_lost_blob_and_names_its_hours() {
    let mut recorder = Recorder::default();
    for hour in 0..6 {
        recorder.charge(&charge(1, 1, "", hour * HOUR_MS, 1));
        recorder.seal();
    }
    recorder.lost = vec![recorder.blobs[1].hash(), recorder.blobs[3].hash()];
    let totals = Vec::from_iter(recorder.jobs(Hours::ALL).into_values());
    assert_eq!(totals[0].attempts, 4);
    for after in [None, Some(Box::default())] {
        let (from, subject) = (UsageCursor { blob: 0, after }, UsageSubject::Machine);
        let lost = [Hours::ALL, hours(2, 6), hours(4, 6)].map(|period| {
            let page = recorder.page(UsageRequest { period, subject }, &from, usize::MAX);
            page.unwrap().lost
        });
        assert_eq!(lost, [Some(hours(1, 4)), Some(hours(3, 4)), None]);
    }
}

#[test]
fn running_jobs_are_reported_under_the_keys_that_they_will_get() {
    let mut recorder = Recorder::default();
    for number in 0..2 * MAX_DAILY_KEYS {
        let mut charge = charge(1, 3, &number.to_string(), 0, 1);
        let labels = &mut Arc::make_mut(&mut charge.spec).labels;
        (labels.account, labels.qos) = (labels.wckey.clone(), labels.wckey.clone());
        recorder.running.push(charge);
    }
    let reports = |recorder: &mut Recorder| {
        Vec::from_iter((0..6).map(|field| {
            let [user, account, qos, wckey, partition, size] =
                std::array::from_fn(|index| index == field);
            let subject = UsageSubject::Jobs(Grouping {
                user,
                account,
                qos,
                wckey,
                partition,
                size,
            });
            BTreeMap::from_iter(recorder.report(Hours::ALL, subject, |_, _| {}).job_usage())
        }))
    };
    let while_running = reports(&mut recorder);
    for charge in std::mem::take(&mut recorder.running) {
        recorder.charge(&charge);
    }
    assert_eq!(reports(&mut recorder), while_running);
}

#[test]
fn a_checkpoint_has_the_open_rows_and_keeps_the_blobs_alive() {
    let mut recorder = Recorder::default();
    (0..7000).for_each(|uid| recorder.charge(&charge(uid, 3, "", 0, 1)));
    let before = recorder.jobs(Hours::ALL);
    let state = crate::State {
        usage: std::mem::take(&mut recorder.archive),
        ..Default::default()
    };
    let restored: crate::State = cbor::decode(&state.encode()).unwrap();
    assert_eq!(restored.blobs(), [recorder.blobs[0].hash()]);
    recorder.archive = restored.usage;
    assert_eq!(recorder.jobs(Hours::ALL), before);
}
