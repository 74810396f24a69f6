//! Eviction, expiry and listings, on a state that gets the entries of a leader.

mod instance;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::message::{ErrorKind, JobFilter, Query, Response};
use banyan_api::settings::Settings;
use banyan_base::cbor;
use banyan_protocol::{Caller, Privilege};
use banyan_sched::{Array, ClusterVersion, JobHistory, JobId, JobState};
use proptest::collection::vec;
use proptest::prelude::*;

use self::instance::{Instance, job, user};
use super::size::HistorySize;
use banyan_state::{Command, OutputDeletion, StorageStatus};

const LIGHT: u32 = 1001;
const HEAVY: u32 = 1002;
const DAY: Duration = Duration::from_secs(86_400);
const JOBS_PER_SEGMENT: u32 = 8;
/// The most bytes of records in these tests.
const LIMIT: u64 = 40_000;

fn instance(version: ClusterVersion) -> Instance {
    let settings = Settings {
        recent_jobs: JOBS_PER_SEGMENT,
        ..Settings::default()
    };
    Instance::new(settings, version)
}

fn small_instance() -> Instance {
    let mut instance = instance(ClusterVersion::V2);
    instance.limit_records(LIMIT);
    instance
}

impl Instance {
    fn limit_records(&mut self, bytes: u64) {
        self.apply(Command::Storage(StorageStatus {
            disk_bytes: Some(8 * bytes),
            ..StorageStatus::default()
        }));
    }

    fn finish(&mut self, uid: u32, command_bytes: usize, output_bytes: usize) -> JobId {
        let id = self.submit(uid, job(command_bytes)).unwrap();
        self.run(id, output_bytes, 0);
        self.settle();
        self.state.check_invariants().unwrap();
        id
    }

    fn flood(&mut self, jobs: usize) -> Vec<JobId> {
        Vec::from_iter((0..jobs).map(|_| self.finish(HEAVY, 1, 0)))
    }

    fn ids_of(&mut self, uid: u32) -> Vec<JobId> {
        let filter = JobFilter {
            all: true,
            users: vec![user(uid).name],
            ..JobFilter::default()
        };
        let ids = self.list(&filter, 0).into_iter().map(|job| job.id);
        Vec::from_iter(BTreeSet::from_iter(ids))
    }

    fn record_bytes(&self) -> u64 {
        let blobs = self.state.history.blobs();
        blobs.map(|hash| self.blobs.places[&hash].1 as u64).sum()
    }

    /// The bytes of the first page of a job's output, and those dropped before them.
    fn output_of(&mut self, id: JobId) -> (usize, u64) {
        let page = (self.state).read_output(id, 0, &mut |hash| self.blobs.fetch(hash));
        let page = page.unwrap();
        let kept = page.chunks.iter().map(|chunk| chunk.bytes.len());
        (kept.sum(), page.dropped)
    }

    fn follow(&mut self, dependency: &str) -> Result<JobState, String> {
        let mut follower = job(1);
        follower.deferral.dependency = Some(dependency.parse().unwrap());
        let id = self
            .submit(LIGHT, follower)
            .map_err(|error| error.message)?;
        Ok(self.state.jobs.get(id).unwrap().0.state())
    }

    fn finish_array(&mut self, uid: u32, status: u8) -> JobId {
        let mut array = job(1);
        array.array = Some(Array::from_iter(0..2));
        let id = self.submit(uid, array).unwrap();
        (1..=2).for_each(|member| self.run(JobId(id.0 + member), 0, status));
        id
    }
}

#[test]
fn a_flood_of_tiny_or_fat_jobs_evicts_only_the_oldest_of_its_own_user() {
    for (command_bytes, rounds) in [(1, 60), (3000, 12)] {
        let mut instance = small_instance();
        let (mut light, mut heavy) = (Vec::new(), Vec::new());
        for round in 0..rounds {
            if round < 10 {
                light.push(instance.finish(LIGHT, 20, 100));
            }
            heavy.extend((0..5).map(|extra| instance.finish(HEAVY, command_bytes + extra, 10)));
            assert!(instance.record_bytes() <= LIMIT);
        }
        assert_eq!(instance.ids_of(LIGHT), light);
        assert!(light.iter().all(|&id| instance.output_of(id) == (100, 0)));
        let kept = instance.ids_of(HEAVY);
        assert!(kept.len() < heavy.len() / 2 && heavy.ends_with(&kept));
        assert_eq!(
            instance.state.output.bytes_of(HEAVY),
            58 * kept.len() as u64
        );
    }
}

#[test]
fn the_limit_on_memory_evicts_the_user_who_takes_the_most_memory() {
    let mut instance = instance(ClusterVersion::V2);
    let (mut light, mut arrays) = (Vec::new(), Vec::new());
    for round in 0..20 {
        light.push(instance.finish(LIGHT, 3000 + round, 0));
        arrays.extend([(); 8].map(|()| instance.finish_array(HEAVY, 0)));
    }
    let usage = &mut instance.state.history.usage;
    assert!(usage.size_of(LIGHT).disk > usage.size_of(HEAVY).disk / 4);
    let limit = HistorySize {
        disk: u64::MAX,
        memory: usage.total().memory * 3 / 4,
    };
    usage.set_limit(limit, usage.total());
    while let Some(command) = instance.next_eviction() {
        instance.apply(command);
    }
    instance.state.check_invariants().unwrap();
    let history = &instance.state.history;
    assert!(!history.usage.total().exceeds(limit));
    assert!(history.array(arrays[0]).is_none() && history.array(arrays[100]).is_some());
    assert_eq!(instance.ids_of(LIGHT), light);
}

#[test]
fn an_evicted_job_is_unknown_and_its_neighbours_still_decide_dependencies() {
    let mut instance = small_instance();
    let (good, evicted) = (instance.finish(LIGHT, 1, 0), instance.finish(HEAVY, 1, 0));
    let (failed, evicted_array) = (
        instance.finish_array(LIGHT, 3),
        instance.finish_array(HEAVY, 3),
    );
    instance.flood(200);
    for id in [evicted, evicted_array] {
        let error = instance.query(&Query::Job(id.into())).unwrap_err();
        assert_eq!(error.kind, ErrorKind::NotFound);
        let refusal = instance.follow(&format!("afterany:{id}")).unwrap_err();
        assert!(refusal.contains("there is no job"), "{refusal}");
    }
    for (dependency, state) in [
        (format!("afterok:{good}"), JobState::Pending),
        (format!("afternotok:{good}"), JobState::Failed),
        (format!("afterok:{failed}"), JobState::Failed),
        (format!("afternotok:{failed}_1"), JobState::Pending),
    ] {
        assert_eq!(instance.follow(&dependency), Ok(state), "{dependency}");
    }
}

#[test]
fn an_eviction_that_a_deletion_of_output_has_overtaken_is_planned_again() {
    let mut instance = instance(ClusterVersion::V2);
    let (deleted, spared) = (
        instance.finish(LIGHT, 1, 100),
        instance.finish(LIGHT, 1, 100),
    );
    let oldest = instance.finish(HEAVY, 1, 100);
    instance.flood(200);
    let usage = &mut instance.state.history.usage;
    let limit = HistorySize {
        disk: usage.total().disk - 1,
        memory: u64::MAX,
    };
    usage.set_limit(limit, usage.total());
    let eviction = instance.next_eviction().unwrap();

    let (user, privilege) = (user(LIGHT), Privilege::User);
    let caller = Caller { user, privilege };
    let mut deletion =
        OutputDeletion::new(&instance.state, &caller, &[deleted.into()], None).unwrap();
    let fetch = &mut |hash| instance.blobs.fetch(hash);
    let command = deletion.next_command(&instance.state, fetch).unwrap();
    instance.apply(command.unwrap());
    instance.apply(eviction);
    assert_eq!(instance.state.history.has_completed(oldest), Some(true));

    instance.settle();
    instance.state.check_invariants().unwrap();
    assert_eq!(instance.state.history.has_completed(oldest), None);
    let outputs = [deleted, spared].map(|id| instance.output_of(id));
    assert_eq!(outputs, [(0, 100), (100, 0)]);
    let used = [LIGHT, HEAVY].map(|uid| instance.state.output.bytes_of(uid));
    assert_eq!(used, [148, 0]);
}

#[test]
fn a_listing_continues_from_its_place_in_a_segment_that_has_been_rewritten() {
    let mut instance = small_instance();
    instance.flood(3);
    let light = [(); 3].map(|()| instance.finish(LIGHT, 1, 0));
    instance.flood(200);
    let filter = JobFilter::named(light.map(Into::into));
    let fifth_record = (1 << 63) + 4;
    let rest = instance.list(&filter, fifth_record);
    assert_eq!(Vec::from_iter(rest.iter().map(|job| job.id)), light[1..]);
}

#[test]
fn a_segment_whose_blob_is_lost_does_not_keep_the_history_full() {
    let mut instance = small_instance();
    instance.finish(LIGHT, 1, 0);
    instance.flood(20);
    let first = instance.state.history.blobs().next().unwrap();
    instance.blobs.places.remove(&first);
    instance.flood(200);
    assert!(instance.record_bytes() <= LIMIT);
    assert!(instance.state.jobs.ended_count_and_oldest().0 < 2 * JOBS_PER_SEGMENT as usize);
}

#[test]
fn a_disk_that_briefly_seems_tiny_costs_only_part_of_the_history() {
    let mut instance = instance(ClusterVersion::V2);
    instance.flood(400);
    instance.limit_records(100);
    instance.flood(JOBS_PER_SEGMENT as usize);
    assert!((200..400).contains(&instance.ids_of(HEAVY).len()));
}

#[test]
fn segments_of_version_1_are_listed_outlast_a_flood_and_expire() {
    let mut instance = instance(ClusterVersion::V1);
    let old = Vec::from_iter((0..40).map(|_| instance.finish(LIGHT, 1, 100)));
    let encoded = cbor::encode(&instance.state.history);
    let fields: BTreeMap<String, serde::de::IgnoredAny> = cbor::decode(&encoded).unwrap();
    let released = [
        "arrays",
        "first",
        "first_with_output",
        "output_bytes",
        "volumes",
    ];
    assert!(fields.keys().eq(released));
    instance.state.history = cbor::decode(&encoded).unwrap();

    instance.apply(Command::Upgrade(ClusterVersion::V2));
    instance.limit_records(LIMIT);
    instance.uptime += 100 * DAY;
    let newest = instance.flood(200)[180];
    assert_eq!(instance.ids_of(LIGHT), old);
    assert_eq!(instance.output_of(old[0]), (100, 0));
    instance.uptime += 300 * DAY;
    instance.settle();
    instance.state.check_invariants().unwrap();
    assert!(instance.state.history.v1_segments.is_empty());
    assert_eq!(instance.state.history.has_completed(old[0]), None);
    assert_eq!(instance.state.history.has_completed(newest), Some(true));
}

#[test]
fn output_expires_long_before_its_record_even_in_the_job_table() {
    for later_jobs in [0, 20] {
        let mut instance = instance(ClusterVersion::V2);
        let (short, long) = (
            instance.finish(LIGHT, 1, 100),
            instance.finish(LIGHT, 1, 600_000),
        );
        instance.flood(later_jobs);
        instance.uptime += 29 * DAY;
        instance.settle();
        assert_eq!(instance.output_of(short), (100, 0));
        assert_eq!(instance.output_of(long).1, 0);
        let young = instance.finish(HEAVY, 1, 100);

        instance.uptime += 3 * DAY;
        instance.settle();
        let outputs = [short, long, young].map(|id| instance.output_of(id));
        assert_eq!(outputs, [(0, 100), (0, 600_000), (100, 0)]);
        assert_eq!(instance.state.output.bytes_of(LIGHT), 0);
        let segments = instance.state.history.all_segments();
        assert_eq!(
            segments.map(|old| old.awaited_jobs_of(LIGHT)).max(),
            Some(0)
        );

        instance.uptime += 367 * DAY;
        instance.settle();
        assert!(matches!(
            instance.query(&Query::Job(long.into())),
            Ok(Response::Job(_))
        ));
        instance.uptime += DAY;
        instance.settle();
        instance.state.check_invariants().unwrap();
        assert_eq!(instance.ids_of(LIGHT), []);
    }
}

#[test]
fn a_listing_reads_only_the_segments_of_its_user_and_its_period() {
    let mut instance = instance(ClusterVersion::V2);
    let (mut light, mut starts) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        starts.push(instance.stamp().wall);
        light.push(instance.finish(LIGHT, 1, 0));
        instance.flood(3 * JOBS_PER_SEGMENT as usize - 1);
        instance.uptime += DAY;
    }
    for name in [user(LIGHT).name, LIGHT.to_string()] {
        instance.blobs.fetched.clear();
        let filter = JobFilter {
            users: vec![name],
            since: Some(starts[2]),
            until: Some(starts[2].after(DAY / 2)),
            ..JobFilter::default()
        };
        let jobs = instance.list(&filter, 0);
        assert_eq!(Vec::from_iter(jobs.iter().map(|job| job.id)), [light[2]]);
        assert_eq!(instance.blobs.fetched.len(), 1);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn each_user_keeps_their_newest_records_and_at_least_an_even_share(
        jobs in vec((0..40_u32, 0..600_usize, 0..3_usize), 100..200),
    ) {
        const USERS: u32 = 4;
        let (mut instance, mut ended) = (small_instance(), BTreeMap::<u32, Vec<JobId>>::new());
        for (pick, command_bytes, output_bytes) in jobs {
            // The higher a uid, the more jobs it has.
            let uid = 1 + (pick + 1).ilog(3).min(USERS - 1);
            let id = instance.submit(uid, job(command_bytes)).unwrap();
            ended.entry(uid).or_default().push(id);
            instance.run(id, output_bytes, 0);
            instance.apply(Command::Housekeeping);
            let before = instance.state.history.clone();
            instance.settle();
            instance.state.check_invariants().unwrap();
            prop_assert!(instance.record_bytes() <= LIMIT);
            for uid in 1..=USERS {
                let [old, new] = [&before, &instance.state.history].map(|history| history.usage.size_of(uid).disk);
                prop_assert!(new >= old || old > LIMIT * 15 / 16 / u64::from(USERS));
            }
        }
        for (uid, ids) in ended {
            prop_assert!(ids.ends_with(&instance.ids_of(uid)));
        }
    }
}
