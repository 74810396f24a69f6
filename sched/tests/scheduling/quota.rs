//! Quotas, tested with users who submit as much as the limits allow.

use banyan_sched::*;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::cluster::{Cluster, job, request};

const MIB: u64 = 1 << 20;

impl Cluster {
    fn submit_array(&mut self, uid: u32, size: u32) -> Result<JobId, String> {
        self.uid = uid;
        self.try_submit(Submission {
            array: Some((0..size).collect()),
            ..Submission::default()
        })
    }

    fn submit_environment(&mut self, uid: u32, name: u32, bytes: u64) -> Result<JobId, String> {
        let mut id = EnvironmentId::default();
        id.0[..4].copy_from_slice(&name.to_be_bytes());
        (self.uid, self.environment) = (uid, (id, bytes));
        self.try_submit(Submission::default())
    }

    fn submit_spec(&mut self, spec: JobSpec) -> Result<JobId, String> {
        self.try_submit(Submission {
            spec,
            ..Submission::default()
        })
    }
}

/// A job whose options take about this many bytes.
fn spec_of_size(bytes: usize) -> JobSpec {
    let mut spec = JobSpec::default();
    spec.process.task_prolog = Some(vec![b'/'; bytes].into());
    spec
}

#[test]
fn two_users_who_fill_the_queue_lock_out_neither_a_third_nor_an_exec() {
    let mut cluster = Cluster::new(&[1]);
    for (uid, size) in [(1, 100_000), (1, 100_000), (2, 50_000)] {
        cluster.submit_array(uid, size).unwrap();
    }
    let refusal = cluster.submit_array(2, 1).unwrap_err();
    assert!(refusal.starts_with("the queue may have at most 250000 jobs"));
    cluster.submit_array(3, 1000).unwrap();
    cluster.submit_array(3, 1).unwrap_err();

    let last = (4..).find(|&uid| cluster.submit_array(uid, 1000).is_err());
    assert_eq!((last, cluster.table.pending().len()), (Some(53), 300_000));
    let exec = JobSpec {
        kind: JobKind::Exec,
        ..JobSpec::default()
    };
    cluster.submit_spec(exec).unwrap();
}

#[test]
fn environments_count_once_for_their_user_until_their_jobs_end() {
    let mut cluster = Cluster::new(&[1]);
    for uid in 1..=4 {
        for name in 0..256 {
            cluster.submit_environment(uid, name, MIB).unwrap();
        }
        let refusal = cluster.submit_environment(uid, 256, MIB).unwrap_err();
        let subject = if uid < 4 { "u" } else { "the queue" };
        assert!(
            refusal.starts_with(subject) && refusal.contains("environments"),
            "{refusal}"
        );
    }
    cluster.submit_environment(1, 0, MIB).unwrap();
    let last = (0..).find(|&name| cluster.submit_environment(5, name, MIB).is_err());
    assert_eq!(last, Some(16));
    (2..19).for_each(|id| cluster.cancel(JobId(id)));
    cluster.submit_environment(1, 256, MIB).unwrap();
}

#[test]
fn long_options_count_against_memory_however_they_come() {
    let mut cluster = Cluster::new(&[1]);
    let refusal = cluster.submit_spec(spec_of_size(300_000)).unwrap_err();
    assert!(refusal.contains("at most 262144 bytes"), "{refusal}");
    let accepted = (0..).take_while(|_| cluster.submit_spec(spec_of_size(200_000)).is_ok());
    assert_eq!(accepted.count(), 168);

    let plain = cluster.submit(job(request(None, None, None)));
    let conditions = vec![Condition::Job(Milestone::Ended, JobId(1).into()); MAX_CONDITIONS];
    let job_update = JobUpdate {
        dependency: Some(Dependency {
            is_any: false,
            conditions,
        }),
        ..JobUpdate::default()
    };
    let refusal = cluster.update(&[plain], job_update.clone()).unwrap_err();
    assert!(
        refusal.starts_with("u may have at most 32768 KiB"),
        "{refusal}"
    );

    (2..=60).for_each(|id| cluster.cancel(JobId(id)));
    assert!(cluster.table.ended_jobs_exceed_memory_limit());
    cluster.retire_all();
    cluster.update(&[plain], job_update).unwrap();
}

#[test]
fn holds_and_releases_do_not_pile_up_in_a_job() {
    let mut cluster = Cluster::new(&[1]);
    let id = cluster.submit(JobSpec::default());
    for round in 0..100 {
        cluster.change(|table, stamp, _| table.set_hold(stamp, id, round % 2 == 0));
    }
    let events = &cluster.job(id).events;
    assert_eq!((events.len(), &events[8].1), (9, &Event::Unhold));
}

proptest! {
    #[test]
    fn every_quota_charge_is_refunded(steps in vec((0..5_u8, 1..3_u32, 0..9_000_usize, 0..3_u32), 1..40)) {
        let mut cluster = Cluster::new(&[1]);
        for (step, uid, bytes, choice) in steps {
            let pending = Vec::from_iter(cluster.table.pending().skip(choice as usize).take(2));
            match step {
                0 => _ = cluster.submit_environment(uid, choice, 1000 + u64::from(choice)),
                1 => _ = cluster.try_submit(Submission { spec: spec_of_size(bytes), array: Some((0..3).collect()), ..Submission::default() }),
                2 => _ = cluster.update(&pending, JobUpdate { nice: Some(1), ..JobUpdate::default() }),
                3 => pending.into_iter().for_each(|id| cluster.cancel(id)),
                _ => _ = cluster.change(|table, _, _| table.retire()),
            }
        }
        Vec::from_iter(cluster.table.pending()).into_iter().for_each(|id| cluster.cancel(id));
        cluster.retire_all();
        prop_assert_eq!(cluster.table.charged_bytes(), (0, 0));
    }
}

#[test]
fn logs_of_steps_lose_their_records_and_not_their_totals_when_a_user_has_too_many() {
    let mut cluster = Cluster::new(&[601]);
    let mut log = StepLog::default();
    for number in 0..200 {
        let state = JobState::Completed;
        log.insert(StepRecord {
            number,
            state,
            ..StepRecord::default()
        });
    }
    cluster.submit_array(1, 600).unwrap();
    cluster.submit_array(2, 1).unwrap();
    let jobs = cluster.pass();
    jobs.iter()
        .for_each(|&id| cluster.table.record_steps(id, log.clone()));
    cluster.check();
    let logs = Vec::from_iter(
        jobs.iter()
            .map(|&id| cluster.job(id).steps.clone().unwrap()),
    );
    let (of_second_user, of_first_user) = logs.split_last().unwrap();
    let bytes: u64 = of_first_user.iter().map(|log| log.footprint()).sum();
    assert!((15 * MIB..=16 * MIB).contains(&bytes), "{bytes}");
    assert!(of_first_user.iter().all(|log| log.ended == 200));
    assert_eq!(**of_second_user, log);
}
