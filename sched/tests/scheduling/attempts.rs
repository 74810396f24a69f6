//! The records that attempts leave on their jobs.

use std::time::Duration;

use banyan_base::NodeId;
use banyan_sched::*;

use crate::cluster::*;

fn at_minute(minute: u64) -> Timestamp {
    Timestamp(0).after(minutes(minute))
}

/// Sends the first job of the queue to its node without a launch.
fn prefill(cluster: &mut Cluster) {
    let placement = Placement {
        is_prefilled: true,
        ..cluster.plan().remove(0)
    };
    cluster.prepare(&placement);
}

fn end_attempt(cluster: &mut Cluster, job: JobId, end: ShareEnd) {
    let attempt = cluster.job(job).attempt().unwrap().id;
    cluster
        .change(|table, stamp, catalog| table.end_share(stamp, attempt, NodeId(0), end, catalog));
}

#[test]
fn a_requeued_job_keeps_what_each_attempt_held_and_used() {
    let mut cluster = Cluster::new(&[4, 4]);
    let id = cluster.submit(job(request(Some(2), Some(6), None)));
    let usage = |cpu_us| Usage {
        cpu_us,
        peak_kib: 5,
    };
    cluster.now = minutes(1);
    cluster.pass();
    cluster.now = minutes(2);
    cluster.end(id, 0, lost());
    assert_eq!(cluster.job(id).records[0].ended, None);
    cluster.end(
        id,
        1,
        ShareEnd {
            usage: usage(7),
            ..exited(1)
        },
    );
    cluster.now = minutes(3);
    cluster.pass();
    cluster.now = minutes(4);
    for node in [0, 1] {
        cluster.end(
            id,
            node,
            ShareEnd {
                usage: usage(10),
                ..exited(0)
            },
        );
    }
    let first = AttemptRecord {
        reservation: None,
        suspended_seconds: 0,
        number: 1,
        partition: "all".into(),
        nodes: 2,
        nodelist: "n[0-1]".into(),
        cores: 6,
        gpus: 0,
        memory: 6 * 1024,
        billing_weights: None,
        began: at_minute(1),
        ended: Some(at_minute(2)),
        usage: usage(7),
        exit: Some(Exit::Code(1)),
        end_cause: Some(EndCause::NodeLost),
    };
    let second = AttemptRecord {
        number: 2,
        began: at_minute(3),
        ended: Some(at_minute(4)),
        usage: usage(20),
        exit: Some(Exit::Code(0)),
        end_cause: None,
        ..first.clone()
    };
    assert_eq!(cluster.retire_all()[0].job.records, [first, second]);
}

#[test]
fn a_prefilled_attempt_is_recorded_from_its_start_and_not_if_it_comes_back() {
    let mut cluster = Cluster::new(&[1]);
    let id = cluster.submit(timed(1, 0));
    prefill(&mut cluster);
    end_attempt(
        &mut cluster,
        id,
        ShareEnd::with_cause(EndCause::Returned, "no room".into()),
    );
    assert_eq!(cluster.job(id).records, []);
    prefill(&mut cluster);
    end_attempt(&mut cluster, id, lost());
    prefill(&mut cluster);
    cluster.now = minutes(3);
    end_attempt(
        &mut cluster,
        id,
        ShareEnd {
            started_ago: Some(minutes(1)),
            ..exited(0)
        },
    );
    let records = cluster.job(id).records.iter();
    assert_eq!(
        Vec::from_iter(records.map(|record| (record.number, record.began, record.end_cause))),
        [
            (1, at_minute(0), Some(EndCause::NodeLost)),
            (2, at_minute(2), None)
        ]
    );
}

#[test]
fn an_exec_is_recorded_with_no_resources() {
    let mut cluster = Cluster::new(&[1]);
    let id = cluster.submit(JobSpec {
        kind: JobKind::Exec,
        ..JobSpec::default()
    });
    let share = NodeShare {
        node: NodeId(0),
        runner: banyan_sched::Runner::Keeper(KeeperId(7)),
        tasks: 1,
        gpus: 0,
    };
    cluster.change(|table, stamp, catalog| {
        table.start_exec(stamp, id, Layout::from_iter([share]), catalog)
    });
    cluster.finish(id, 0);
    let record = &cluster.job(id).records[0];
    assert_eq!(
        (record.nodes, record.cores, record.ended),
        (1, 0, Some(at_minute(0)))
    );
}

#[test]
fn attempts_that_began_before_version_2_leave_no_record() {
    let mut cluster = Cluster::new(&[1]);
    cluster.table = JobTable::default();
    let id = cluster.submit(timed(1, 0));
    prefill(&mut cluster);
    end_attempt(
        &mut cluster,
        id,
        ShareEnd::with_cause(EndCause::Returned, "no room".into()),
    );
    cluster.pass();
    cluster.table.upgrade(ClusterVersion::V2);
    end_attempt(&mut cluster, id, lost());
    assert_eq!(cluster.job(id).records, []);
    cluster.pass();
    end_attempt(&mut cluster, id, exited(0));
    let records = cluster.job(id).records.iter();
    assert_eq!(Vec::from_iter(records.map(|record| record.number)), [2]);
}

#[test]
fn the_record_of_a_short_job_is_small() {
    let mut cluster = Cluster::new(&[1]);
    cluster.now = Duration::from_secs(1_800_000_000);
    let id = cluster.submit(timed(1, 0));
    cluster.pass();
    let usage = Usage {
        cpu_us: 900,
        peak_kib: 2000,
    };
    cluster.end(id, 0, ShareEnd { usage, ..exited(0) });
    let mut bytes = Vec::new();
    ciborium::into_writer(&cluster.job(id).records, &mut bytes).unwrap();
    assert!(bytes.len() <= 84, "{} bytes", bytes.len());
}

fn requeue(cluster: &mut Cluster, job: JobId) -> Result<(), RequeueRefusal> {
    cluster.change(|table, stamp, _| table.requeue(stamp, job, "by the test".into(), false))
}

#[test]
fn requeues_by_a_user_leave_a_job_its_attempts_and_a_bounded_record() {
    let mut cluster = Cluster::new(&[4]);
    let id = cluster.submit(job(request(None, None, None)));
    for _ in 0..100 {
        cluster.pass();
        requeue(&mut cluster, id).unwrap();
        end_attempt(&mut cluster, id, exited(0));
    }
    for _ in 0..MAX_ATTEMPTS {
        assert_eq!(cluster.pass(), [id]);
        end_attempt(&mut cluster, id, lost());
    }
    let job = cluster.job(id);
    assert_eq!((job.state(), job.attempts), (JobState::Failed, 105));
    let numbers = job.records.iter().map(|record| record.number);
    assert_eq!(Vec::from_iter(numbers), Vec::from_iter(98..=105));
    assert!(
        job.events.len() < 40 && job.events[0].1 == Event::Submit,
        "{:?}",
        job.events
    );
}

#[test]
fn a_requeue_overrides_the_time_limit_and_a_cancel_overrides_the_requeue() {
    let mut cluster = Cluster::new(&[4]);
    let id = cluster.submit(job(request(None, None, None)));
    let placement = cluster.plan().remove(0);
    cluster.prepare(&placement);
    requeue(&mut cluster, id).unwrap();
    assert_eq!(requeue(&mut cluster, id), Err(RequeueRefusal::Pending));
    cluster.pass();
    requeue(&mut cluster, id).unwrap();
    end_attempt(
        &mut cluster,
        id,
        ShareEnd::with_cause(EndCause::Timeout, "late".into()),
    );
    assert_eq!(cluster.pass(), [id]);
    requeue(&mut cluster, id).unwrap();
    cluster.change(|table, stamp, _| {
        assert!(table.set_hold(stamp, id, true));
        table.end_with_cause(stamp, id, EndCause::Cancelled, "by the test".into())
    });
    assert_eq!(requeue(&mut cluster, id), Err(RequeueRefusal::Cancelled));
    end_attempt(&mut cluster, id, exited(0));
    let job = cluster.job(id);
    assert_eq!((job.state(), job.is_held()), (JobState::Cancelled, false));
}

#[test]
fn a_prefilled_job_that_is_requeued_never_repeats_an_attempts_number() {
    let mut cluster = Cluster::new(&[4]);
    let id = cluster.submit(job(request(None, None, None)));
    prefill(&mut cluster);
    requeue(&mut cluster, id).unwrap();
    end_attempt(&mut cluster, id, lost());
    cluster.pass();
    assert_eq!(cluster.job(id).attempt().unwrap().id.number, 2);
}
