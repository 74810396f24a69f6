//! What attempts are charged, and how budgets hold.

use std::time::Duration;

use super::*;
use crate::cluster::{exited, lost, minutes, timed};

fn cpu_minutes(cluster: &Cluster) -> f64 {
    cluster.association("lab", None).load.spent[ResourceKind::Cpus] / 60.0
}

#[test]
fn each_node_of_each_attempt_is_charged_once_for_its_own_time() {
    let mut cluster = lab(&[2, 2], "");
    let id = cluster.submit(tasks(4));
    cluster.pass();
    cluster.now = minutes(10);
    assert_eq!(cpu_minutes(&cluster), 40.0);
    // The report has taken 4 minutes, and comes twice.
    let late = ShareEnd {
        held_for: Some(minutes(6)),
        ..exited(0)
    };
    cluster.end(id, 0, late.clone());
    cluster.end(id, 0, late);
    cluster.now = minutes(20);
    cluster.end(id, 1, lost());
    assert_eq!(cluster.pass(), [id]);
    cluster.now = minutes(21);
    cluster.finish(id, 1);
    assert_eq!(cpu_minutes(&cluster), 2.0 * 6.0 + 2.0 * 20.0 + 4.0);
    let charges = cluster.table.take_charges();
    let summary = |charge: &Charge| {
        (
            charge.held[ResourceKind::Jobs],
            charge.duration.as_secs() / 60,
        )
    };
    assert_eq!(
        Vec::from_iter(charges.iter().map(summary)),
        [(0, 6), (1, 20), (0, 1), (1, 1)]
    );
}

#[test]
fn billing_follows_the_weights_and_the_usage_factor() {
    for (takes_largest, billing) in [(false, 3.5), (true, 2.0)] {
        let mut cluster = lab(&[1, 3], "");
        cluster.rules.partitions[0].accounting.billing = BillingWeights {
            cpu: 0.5,
            memory: 0.375,
            gpu: 9.0,
            takes_largest,
        };
        let half = QosUpdate {
            usage_factor: Some(UsageFactor { thousandths: 500 }),
            ..QosUpdate::default()
        };
        cluster.edit(&[AccountEdit::Qos("normal".into(), IfExists::Required, half)]);
        let id = cluster.submit(tasks(4));
        cluster.pass();
        cluster.now = Duration::from_secs(100);
        cluster.finish(id, 0);
        assert_eq!(
            cluster.association("lab", Some(1)).load.spent[ResourceKind::Billing],
            billing * 50.0
        );
    }
}

#[test]
fn a_job_starts_only_if_its_whole_time_fits_in_the_budget() {
    let mut cluster = lab(&[4], "group_cpu_minutes=100");
    let jobs = [(); 2].map(|()| cluster.submit(timed(1, 60)));
    assert_eq!(cluster.pass(), [jobs[0]]);
    cluster.wait(minutes(30));
    assert!(cluster.restriction(jobs[1]).ends_with(
        "60 spent by or kept for other jobs, and the job needs 60 for its time limit of 1h"
    ));
    cluster.finish(jobs[0], 0);
    assert_eq!(cluster.pass(), [jobs[1]]);
    let longer = JobUpdate {
        time_limit: Some(TimeLimit::Of(minutes(71))),
        ..JobUpdate::default()
    };
    assert!(
        cluster
            .update_job(jobs[1], longer)
            .unwrap_err()
            .contains("group_cpu_minutes=100")
    );
    cluster.wait(minutes(10));
    cluster.finish(jobs[1], 0);
    cluster.wait(minutes(1_000_000));
    assert_eq!(cpu_minutes(&cluster), 40.0);
}

#[test]
fn a_job_without_a_time_limit_is_stopped_when_the_budget_is_spent() {
    let mut cluster = lab(&[4], "group_cpu_minutes=100");
    let running = cluster.submit(tasks(2));
    cluster.pass();
    let is_stopped = |cluster: &Cluster| cluster.job(running).attempt().unwrap().desired_state.stop;
    cluster.wait(minutes(49));
    assert!(!is_stopped(&cluster));
    cluster.wait(minutes(1));
    assert!(is_stopped(&cluster));
    let waiting = cluster.submit(tasks(1));
    assert_eq!(cluster.pass(), []);
    cluster.edit(&[AccountEdit::ResetUsage(UsageOwner::Account("lab".into()))]);
    assert_eq!(cluster.pass(), [waiting]);
    cluster.now += minutes(1);
    cluster.finish(running, 0);
    assert_eq!(cpu_minutes(&cluster), 3.0);
    assert_eq!(cluster.job(running).state(), JobState::Timeout);
}

#[test]
fn a_time_limit_that_comes_after_the_start_does_not_escape_the_budget() {
    let mut cluster = lab(&[4], "group_cpu_minutes=100");
    let mut with_deadline = tasks(1);
    with_deadline.start_limits.deadline = Some(Timestamp(0).after(minutes(9999)));
    let jobs = [tasks(1), with_deadline].map(|spec| cluster.submit(spec));
    assert_eq!(cluster.pass(), jobs);
    let update = JobUpdate {
        time_limit: Some(TimeLimit::Of(minutes(9999))),
        ..JobUpdate::default()
    };
    cluster.update_job(jobs[0], update).unwrap();
    cluster.wait(minutes(50));
    assert_eq!(
        jobs.map(|id| cluster.job(id).attempt().unwrap().desired_state.stop),
        [true; 2]
    );
}

#[test]
fn running_minutes_come_free_as_time_passes() {
    let mut cluster = lab(&[4], "group_running_cpu_minutes=100");
    let jobs = [(); 2].map(|()| cluster.submit(timed(1, 60)));
    assert_eq!(cluster.pass(), [jobs[0]]);
    cluster.wait(minutes(19));
    assert_eq!(cluster.pass(), []);
    cluster.wait(minutes(1));
    assert_eq!(cluster.pass(), [jobs[1]]);
}

#[test]
fn a_job_past_its_time_limit_makes_no_room_for_others() {
    for limit in ["group_running_cpu_minutes=100", "group_cpu_minutes=150"] {
        let mut cluster = lab(&[4], limit);
        let overdue = cluster.submit(timed(1, 10));
        assert_eq!(cluster.pass(), [overdue]);
        cluster.wait(minutes(40));
        let jobs = [(); 2].map(|()| cluster.submit(timed(1, 60)));
        assert_eq!(cluster.pass(), [jobs[0]], "{limit}");
        let remaining = cluster.association("lab", None).load.remaining;
        assert_eq!(remaining[ResourceKind::Cpus], 3600.0);
    }
}

#[test]
fn a_table_that_is_read_back_has_the_same_loads_and_order() {
    let mut cluster = lab(&[2], "user_nodes=1 group_cpu_minutes=1000");
    let jobs = [1, 1, 1, 2].map(|uid| cluster.submit_as(uid, timed(1, 60)));
    cluster.pass();
    cluster.wait(minutes(5));
    let listed = |cluster: &Cluster| {
        Vec::from_iter(cluster.table.associations(AssociationId(0), cluster.now))
    };
    let before = listed(&cluster);
    cluster.table = banyan_base::cbor::decode(&banyan_base::cbor::encode(&cluster.table)).unwrap();
    assert_eq!(listed(&cluster), before);
    cluster.finish(jobs[0], 0);
    assert_eq!(cluster.pass(), [jobs[3]]);
}
