//! The table's check of its own counters and indexes. The other tests run it on correct tables.

use banyan_sched::*;
use ciborium::Value;

use crate::cluster::*;

/// Replaces the value at `path` in the table's stored form, and checks the table that results.
fn check_damaged(table: &JobTable, path: &[&str], damage: Value) -> Result<(), String> {
    let mut stored = Value::serialized(table).unwrap();
    let field = path.iter().fold(&mut stored, |value, &name| {
        let mut entries = value.as_map_mut().unwrap().iter_mut();
        &mut entries
            .find(|(key, _)| key.as_text() == Some(name))
            .unwrap()
            .1
    });
    *field = damage;
    stored
        .deserialized::<JobTable>()
        .unwrap()
        .check_invariants()
}

#[test]
fn a_counter_or_an_index_that_disagrees_with_the_jobs_is_named() {
    let mut cluster = Cluster::new(&[1]);
    let [ended, running] = [(); 2].map(|()| cluster.submit(timed(1, 0)));
    cluster.pass();
    cluster.finish(ended, 0);
    assert_eq!(cluster.pass(), [running]);
    let deferral = Deferral {
        is_held: false,
        begin: Some(Timestamp(1)),
        dependency: Some(format!("afterok:{running}").parse().unwrap()),
    };
    let submission = Submission {
        deferral,
        ..Submission::default()
    };
    cluster.try_submit(submission).unwrap();
    let (list, map) = (|| Value::Array(Vec::new()), || Value::Map(Vec::new()));
    for (path, damage, expected) in [
        (&["pending"][..], list(), "the pending jobs"),
        (&["active"], list(), "the active jobs"),
        (&["ended"], list(), "the ended jobs"),
        (&["begins"], list(), "the begin times"),
        (&["batches"], map(), "job 1 has no submission"),
        (&["loads", "nodes"], map(), "the nodes' resources"),
        (&["loads", "users"], map(), "the users' jobs"),
        (&["loads", "partitions"], map(), "the partitions' jobs"),
        (&["waits", "by_id"], map(), "the jobs of each dependency"),
        (
            &["waits", "by_target"],
            list(),
            "the dependencies by target",
        ),
        (
            &["loans", "waiting"],
            Value::Array(vec![1.into()]),
            "the waiting delegations",
        ),
    ] {
        let fault = check_damaged(&cluster.table, path, damage).unwrap_err();
        assert!(fault.starts_with(expected), "{path:?}: {fault}");
    }
}

#[test]
fn the_invariants_hold_after_a_recovery() {
    let mut cluster = Cluster::new(&[1, 1]);
    let running = cluster.submit(timed(1, 0));
    cluster.pass();
    let starting = cluster.submit(timed(1, 0));
    let placement = cluster.plan().remove(0);
    cluster.prepare(&placement);
    let kind = JobKind::Background { requeue: false };
    let once = cluster.submit(JobSpec {
        kind,
        ..timed(1, 0)
    });
    cluster.change(|table, stamp, _| {
        table.skip_ids(1000);
        table.handle_log_loss(stamp);
    });
    assert_eq!(
        [running, starting, once].map(|id| cluster.job(id).state()),
        [JobState::Running, JobState::Pending, JobState::Failed]
    );
    assert_eq!(cluster.table.check_invariants(), Ok(()));
}
