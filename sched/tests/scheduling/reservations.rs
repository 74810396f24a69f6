//! Reservations of nodes, cores and licences.

use std::time::Duration;

use banyan_base::NodeId;
use banyan_sched::*;

use crate::cluster::*;

fn named(list: &str) -> ReservedNodes {
    ReservedNodes::Named(list.into())
}

fn inside(name: &str, mut spec: JobSpec) -> JobSpec {
    spec.request.refinements.reservation = Some(name.into());
    spec
}

/// Suspends the job as an operator would, and asks to resume it after `time`.
fn suspend_for(cluster: &mut Cluster, id: JobId, time: Duration) {
    cluster
        .change(|table, stamp, _| table.suspend(stamp, id, "asked".into()))
        .unwrap();
    cluster.follow_up();
    cluster.advance(time);
    cluster.change(|table, _, _| table.resume(id)).unwrap();
}

fn obstacle(cluster: &Cluster, id: JobId) -> String {
    let ((job, definition), now) = (cluster.table.get(id).unwrap(), cluster.stamp());
    let advisor = ReservationAdvisor::new(&cluster.table, &cluster.rules, cluster.nodes(), now);
    let own = ReservationAdvisor::own_obstacle(&cluster.table, &cluster.rules, now, &definition);
    own.or_else(|| advisor.obstacle(job, &definition, || ()))
        .unwrap()
        .to_string()
}

fn nodes_of(cluster: &Cluster, name: &str) -> Vec<u32> {
    cluster
        .table
        .reservation(name)
        .unwrap()
        .nodes
        .iter()
        .map(|node| node.0)
        .collect()
}

#[test]
fn other_jobs_start_only_if_they_end_in_time_and_are_told_what_would_fit() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster
        .reserve(reservation("r", named("n[0-1]"), 60, 30))
        .unwrap();
    let [unlimited, long, short] = [0, 60, 59].map(|limit| cluster.submit(timed(1, limit)));
    assert_eq!(cluster.pass(), [short]);
    let advice = "for the reservation \"r\" to end; with a time limit of 59m it would end before that begins";
    assert_eq!(
        [unlimited, long].map(|job| obstacle(&cluster, job)),
        [advice; 2]
    );
    assert_eq!(cluster.forecast().starts[&long].as_secs(), 90 * 60);
    cluster.finish(short, 0);
    cluster.advance(minutes(60));
    assert_eq!(
        (cluster.pass(), &*obstacle(&cluster, long)),
        (vec![], "for the reservation \"r\" to end")
    );
    cluster.advance(minutes(30));
    assert_eq!(
        (cluster.pass(), cluster.table.reservations().count()),
        (vec![unlimited, long], 0)
    );
}

#[test]
fn a_job_that_waits_for_a_reservation_leaves_the_slot_to_the_next_job() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster
        .reserve(reservation("r", ReservedNodes::All, 600, 30))
        .unwrap();
    cluster.start(timed(1, 10));
    for spec in [timed(1, 0), timed(2, 10), timed(1, 20)] {
        cluster.submit(spec);
    }
    assert_eq!(cluster.pass(), []);
}

#[test]
fn its_jobs_wait_for_it_and_end_with_it() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster
        .reserve(reservation("r", named("n1"), 10, 30))
        .unwrap();
    assert!(
        cluster
            .refusal(inside("r", timed(1, 5)))
            .contains("not for this user")
    );
    cluster.uid = 2;
    assert!(
        cluster
            .refusal(inside("r", timed(2, 5)))
            .contains("does not fit in the reservation")
    );
    assert!(
        cluster
            .refusal(inside("other", timed(1, 5)))
            .contains("there is no reservation")
    );
    let [first, second] = [0, 5].map(|limit| cluster.submit(inside("r", timed(1, limit))));
    assert_eq!(
        (cluster.pass(), &*obstacle(&cluster, first)),
        (vec![], "for its reservation \"r\" to begin")
    );
    cluster.advance(minutes(10));
    assert_eq!(
        (cluster.pass(), cluster.layout(first)),
        (vec![first], vec![(1, 1)])
    );
    assert_eq!(cluster.job(first).time_left(cluster.now), Some(minutes(30)));
    assert!(
        cluster
            .table
            .delete_reservation("r")
            .unwrap_err()
            .contains("runs in the reservation")
    );
    cluster
        .reserve(reservation("r", named("n1"), 10, 40))
        .unwrap();
    assert_eq!(cluster.job(first).time_left(cluster.now), Some(minutes(40)));
    cluster.advance(minutes(40));
    cluster.finish(first, 0);
    assert_eq!(
        (cluster.state(first), cluster.pass()),
        (JobState::Timeout, vec![])
    );
    assert!(obstacle(&cluster, second).contains("has ended or was deleted"));
}

#[test]
fn an_automatic_reservation_takes_the_jobs_of_its_users_that_fit() {
    let mut cluster = Cluster::new(&[1, 1]);
    let spec = ReservationSpec {
        is_automatic: true,
        ..reservation("r", named("n1"), 0, 30)
    };
    cluster.reserve(spec).unwrap();
    cluster.start(timed(1, 100));
    cluster.submit(timed(1, 5));
    cluster.uid = 2;
    let [_, fitting] = [31, 20].map(|limit| cluster.submit(timed(1, limit)));
    assert_eq!(
        (cluster.pass(), cluster.layout(fitting)),
        (vec![fitting], vec![(1, 1)])
    );
}

#[test]
fn cores_and_licences_are_kept_and_the_rest_is_not() {
    let rules = Rules {
        licenses: [("l".into(), 3)].into(),
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[4]);
    let spec = ReservationSpec {
        licenses: vec![gres("l", 2)],
        ..reservation("r", ReservedNodes::Cores(3), 0, 30)
    };
    cluster.reserve(spec).unwrap();
    let needing = |tasks, licenses| JobSpec {
        time_limit: TimeLimit::Of(minutes(5)),
        ..job(ResourceRequest {
            licenses: vec![gres("l", licenses)],
            ..request(None, Some(tasks), None)
        })
    };
    let [_, _, fitting] =
        [(2, 1), (1, 2), (1, 1)].map(|(tasks, licenses)| cluster.submit(needing(tasks, licenses)));
    cluster.uid = 2;
    let own = cluster.submit(inside("r", needing(3, 2)));
    assert_eq!(cluster.pass(), [fitting, own]);
}

#[test]
fn a_recurring_reservation_holds_again_and_a_job_runs_in_the_gap() {
    let mut cluster = Cluster::new(&[1]);
    let mut spec = reservation("r", named("n0"), 0, 20);
    spec.times.recurrence = Some(Recurrence::Hourly);
    cluster.reserve(spec).unwrap();
    let [too_long, fitting] = [40, 39].map(|limit| cluster.submit(timed(1, limit)));
    for _ in 0..3 {
        cluster.advance(minutes(60));
        assert_eq!(cluster.pass(), []);
    }
    cluster.advance(minutes(20));
    assert_eq!(
        (cluster.pass(), cluster.state(too_long)),
        (vec![fitting], JobState::Pending)
    );
}

#[test]
fn an_overlap_is_refused_with_its_cause_and_changes_nothing() {
    let mut cluster = Cluster::new(&[1, 1, 1]);
    cluster.start(timed(1, 100));
    let mut daily = reservation("daily", named("n1"), 60, 60);
    daily.times.recurrence = Some(Recurrence::Daily(0));
    cluster.reserve(daily).unwrap();
    for (spec, cause) in [
        (
            reservation("r", named("n1"), 3 * 1440 + 119, 5),
            "overlap the reservation \"daily\" on n1",
        ),
        (
            reservation("r", named("n0"), 99, 5),
            "job 1 on n0 may run for another 1h40m",
        ),
        (
            reservation("r", ReservedNodes::Count(2), 70, 5),
            "it needs 2 nodes",
        ),
        (reservation("r", named("n9"), 0, 5), "there is no node"),
        (
            reservation("a b", named("n2"), 0, 5),
            "a reservation's name",
        ),
    ] {
        let refusal = cluster.reserve(spec).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
        assert_eq!(cluster.table.reservations().count(), 1);
    }
    let maintenance = ReservationSpec {
        is_maintenance: true,
        ..reservation("m", ReservedNodes::All, 100, 60)
    };
    cluster.reserve(maintenance).unwrap();
}

#[test]
fn a_node_that_takes_no_jobs_is_replaced_until_it_is_back() {
    let mut cluster = Cluster::new(&[2, 1, 2]);
    cluster
        .reserve(reservation("r", named("n0"), 10, 30))
        .unwrap();
    for (drained, expected) in [(vec![0], 2), (vec![], 0)] {
        cluster.drained = drained;
        let (rules, nodes) = (cluster.rules.clone(), cluster.nodes());
        cluster.change(|table, stamp, _| table.replace_reserved_nodes(stamp, &rules, &nodes));
        assert_eq!(nodes_of(&cluster, "r"), [expected]);
    }
}

#[test]
fn no_stand_in_longer_limit_late_launch_or_prefill_gets_in() {
    let mut cluster = Cluster::new(&[1, 1, 1]);
    cluster
        .reserve(reservation("r", named("n[1-2]"), 20, 30))
        .unwrap();
    let failing = cluster.submit(timed(1, 30));
    let placement = cluster.plan().remove(0);
    cluster.prepare(&placement);
    let launch = cluster.launch(failing).id;
    cluster.change(|table, stamp, catalog| {
        table.drop_faulty_nodes(stamp, launch, &[NodeId(0)], &LaunchFault::Silent, catalog)
    });
    let plan = plan_replacements(
        &cluster.table,
        cluster.stamp(),
        failing,
        &cluster.rules,
        &mut cluster.nodes(),
    );
    assert!(matches!(plan, ReplacementPlan::ReturnToQueue));

    let (running, late) = (cluster.submit(timed(1, 10)), cluster.submit(timed(1, 19)));
    let placements = cluster.plan();
    cluster.launch_at_once(&placements[0]);
    let (rules, nodes) = (cluster.rules.clone(), cluster.nodes());
    let update = JobUpdate {
        time_limit: Some(TimeLimit::Of(minutes(21))),
        ..JobUpdate::default()
    };
    let mut admission = Admission::new(&rules, &nodes, cluster.table.accounts());
    let updated = cluster.change(|table, stamp, _| {
        table.update(stamp, &mut admission, &NoHistory, &[running], &update)
    });
    assert!(
        updated
            .unwrap_err()
            .contains("would run into the reservation")
    );
    cluster.prepare(&placements[1]);
    cluster.advance(minutes(2));
    cluster.complete_launch(late);
    assert_eq!(cluster.state(late), JobState::Pending);
    cluster.prepare(&Placement {
        is_prefilled: true,
        ..placements[1].clone()
    });
    assert_eq!(cluster.state(late), JobState::Pending);
}

#[test]
fn a_suspended_job_waits_out_a_reservation_of_its_node_but_not_one_of_its_licence() {
    for (nodes, state) in [("n0", JobState::Suspended), ("n1", JobState::Running)] {
        let rules = Rules {
            licenses: [("l".into(), 1)].into(),
            ..Rules::default()
        };
        let mut cluster = Cluster::with_rules(rules, &[1, 1]);
        let spec = ReservationSpec {
            licenses: vec![gres("l", 1)],
            ..reservation("r", named(nodes), 20, 30)
        };
        cluster.reserve(spec).unwrap();
        let mut spec = timed(1, 15);
        spec.request.licenses = vec![gres("l", 1)];
        let id = cluster.submit(spec);
        assert_eq!(
            (cluster.pass(), cluster.layout(id)),
            (vec![id], vec![(0, 1)])
        );
        suspend_for(&mut cluster, id, minutes(10));
        assert_eq!(cluster.state(id), state);
        cluster.advance(minutes(41));
        assert_eq!(cluster.state(id), JobState::Running);
    }
}

#[test]
fn a_job_runs_to_the_end_of_its_reservation_although_another_follows_at_once() {
    let mut cluster = Cluster::new(&[1]);
    cluster
        .reserve(reservation("first", named("n0"), 0, 30))
        .unwrap();
    cluster
        .reserve(reservation("next", named("n0"), 30, 30))
        .unwrap();
    cluster.advance(Duration::from_millis(500));
    cluster.uid = 2;
    let id = cluster.submit(inside("first", timed(1, 0)));
    assert_eq!(cluster.pass(), [id]);
    assert_eq!(
        cluster.job(id).time_left(cluster.now),
        Some(minutes(30) - Duration::from_secs(1))
    );
}

#[test]
fn a_job_in_one_reservation_counts_for_what_it_holds_outside_that() {
    let rules = Rules {
        licenses: [("a".into(), 1), ("b".into(), 1)].into(),
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[1, 1]);
    let of_license = |name| ReservationSpec {
        licenses: vec![gres(name, 1)],
        ..reservation(name, ReservedNodes::default(), 0, 30)
    };
    cluster.reserve(of_license("a")).unwrap();
    cluster.uid = 2;
    let mut spec = inside("a", timed(1, 10));
    spec.request.licenses = vec![gres("a", 1), gres("b", 1)];
    let id = cluster.submit(spec);
    assert_eq!(cluster.pass(), [id]);
    assert!(
        cluster
            .reserve(of_license("b"))
            .unwrap_err()
            .contains("only 0 of the licence")
    );
    assert!(
        cluster
            .reserve(reservation("r", named("n0"), 0, 5))
            .unwrap_err()
            .contains("job 1 on n0")
    );
    assert!(
        cluster
            .reserve(reservation("a", named("n1"), 0, 30))
            .unwrap_err()
            .contains("left outside")
    );
}

#[test]
fn neither_a_suspension_nor_an_update_promises_a_job_time_after_its_reservation() {
    let mut cluster = Cluster::new(&[1]);
    cluster
        .reserve(reservation("r", named("n0"), 0, 30))
        .unwrap();
    cluster.uid = 2;
    let id = cluster.submit(inside("r", timed(1, 0)));
    cluster.pass();
    suspend_for(&mut cluster, id, minutes(10));
    assert_eq!(cluster.job(id).time_left(cluster.now), Some(minutes(20)));

    let (rules, nodes) = (cluster.rules.clone(), cluster.nodes());
    let mut admission = Admission::new(&rules, &nodes, cluster.table.accounts());
    let update = JobUpdate {
        time_limit: Some(TimeLimit::Of(minutes(60))),
        ..JobUpdate::default()
    };
    let updated = cluster
        .change(|table, stamp, _| table.update(stamp, &mut admission, &NoHistory, &[id], &update));
    assert!(updated.unwrap_err().contains("ends with its reservation"));
}
