//! Preemption in each mode, and suspension by an operator.

use std::time::Duration;

use banyan_sched::*;

use crate::account_edits::{account, granting, member};
use crate::cluster::*;

fn tiered(mode: PreemptionMode, cores: &[u32]) -> Cluster {
    let partitions = vec![tier("low", 0, mode), tier("high", 5, PreemptionMode::Off)];
    Cluster::with_rules(
        Rules {
            partitions,
            ..Rules::default()
        },
        cores,
    )
}

/// A job of `cores` tasks on one node, with little memory.
fn small(partition: &str, cores: u32) -> JobSpec {
    let request = ResourceRequest {
        memory: Memory::PerNode(100),
        ..request(Some(1), Some(cores), None)
    };
    in_partition(
        partition,
        JobSpec {
            time_limit: TimeLimit::Of(minutes(10)),
            ..job(request)
        },
    )
}

fn attempt(cluster: &Cluster, job: JobId) -> &Attempt {
    cluster.job(job).attempt().unwrap()
}

#[test]
fn a_victim_gets_its_grace_and_keeps_its_id_its_place_and_its_attempts() {
    let mut cluster = tiered(PreemptionMode::Requeue, &[2]);
    let [victim, later] = [(); 2].map(|()| cluster.submit(small("low", 2)));
    for round in 1..=MAX_ATTEMPTS + 1 {
        assert_eq!(cluster.pass(), [victim]);
        let urgent = cluster.submit(small("high", 1));
        assert_eq!(cluster.pass(), [urgent]);
        let desired = &attempt(&cluster, victim).desired_state;
        assert_eq!((desired.stop, desired.signals[0].1.number), (false, 15));
        assert_eq!(cluster.job(victim).time_left(cluster.now), Some(minutes(1)));
        cluster.advance(minutes(1));
        assert!(attempt(&cluster, victim).desired_state.stop && cluster.launch(urgent).awaits_room);
        cluster.finish(victim, 0);
        assert_eq!(
            (cluster.state(victim), cluster.job(victim).preemptions),
            (JobState::Pending, round)
        );
        assert_eq!(cluster.pass(), [], "the freed cores are the urgent job's");
        cluster.follow_up();
        cluster.finish(urgent, 0);
    }
    assert!(cluster.table.may_requeue(victim) && cluster.state(later) == JobState::Pending);
}

#[test]
fn what_an_urgent_job_leaves_of_its_victim_spares_another_in_the_same_pass() {
    let tiers = [("low", 0), ("middle", 1), ("high", 2)];
    let rules = Rules {
        partitions: (tiers.map(|(name, level)| tier(name, level, PreemptionMode::Requeue))).into(),
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[4, 1]);
    let [victim, bystander] = [("middle", 4), ("low", 1)].map(|(tier, cores)| {
        let job = cluster.submit(small(tier, cores));
        assert_eq!(cluster.pass(), [job]);
        job
    });
    let urgent =
        [("high", 2), ("middle", 1)].map(|(tier, cores)| cluster.submit(small(tier, cores)));
    assert_eq!(cluster.pass(), urgent);
    let is_preempted = |job| attempt(&cluster, job).preemption.is_some();
    assert_eq!([victim, bystander].map(is_preempted), [true, false]);
}

#[test]
fn the_mode_decides_the_signal_and_the_end() {
    use PreemptionMode::*;
    for (mode, kind, signal, state) in [
        (Cancel, JobKind::default(), 15, JobState::Preempted),
        (Checkpoint, JobKind::default(), 10, JobState::Pending),
        (
            Requeue,
            JobKind::Background { requeue: false },
            15,
            JobState::Preempted,
        ),
    ] {
        let mut cluster = tiered(mode, &[1]);
        let victim = cluster.submit(JobSpec {
            kind,
            ..small("low", 1)
        });
        cluster.pass();
        cluster.submit(small("high", 1));
        cluster.pass();
        assert_eq!(
            attempt(&cluster, victim).desired_state.signals[0].1.number,
            signal
        );
        cluster.finish(victim, 0);
        assert_eq!(cluster.state(victim), state);
    }
}

#[test]
fn one_wide_victim_is_taken_alone_and_none_for_a_job_that_would_still_not_fit() {
    let mut cluster = tiered(PreemptionMode::Cancel, &[1; 4]);
    let wide = cluster.submit(in_partition("low", timed(2, 10)));
    cluster.pass();
    cluster.advance(minutes(1));
    let young = cluster.submit(small("low", 1));
    cluster.pass();
    cluster.start(small("high", 1));
    let too_wide = cluster.submit(in_partition("high", timed(4, 10)));
    assert_eq!(cluster.plan(), []);
    cluster.change(|table, stamp, _| {
        table.end_with_cause(stamp, too_wide, EndCause::Cancelled, "asked".into())
    });
    cluster.submit(in_partition("high", timed(2, 10)));
    assert_eq!(cluster.plan()[0].victims, [attempt(&cluster, wide).id]);
    assert!(attempt(&cluster, young).preemption.is_none());
}

#[test]
fn a_young_job_is_exempt_and_the_planner_knows_until_when() {
    let mut cluster = tiered(PreemptionMode::Cancel, &[1]);
    cluster.rules.partitions[0].preemption.exempt_time = Some(minutes(3));
    cluster.start(small("low", 1));
    let urgent = cluster.submit(small("high", 1));
    assert_eq!(
        (cluster.pass(), cluster.planner.retry_at()),
        (vec![], Some(minutes(3)))
    );
    cluster.advance(minutes(3));
    assert_eq!(cluster.pass(), [urgent]);
}

#[test]
fn a_suspended_victim_keeps_its_memory_and_its_time_and_resumes_first() {
    let mut cluster = tiered(PreemptionMode::Suspend, &[2]);
    let victim = cluster.submit(small("low", 2));
    cluster.pass();
    cluster.advance(minutes(4));
    let greedy = cluster.submit(in_partition("high", job(request(None, Some(2), None))));
    assert_eq!(
        cluster.pass(),
        [],
        "the default memory is all of the node's"
    );
    cluster.change(|table, stamp, _| {
        table.end_with_cause(stamp, greedy, EndCause::Cancelled, "asked".into())
    });
    let [urgent, waiting] = [small("high", 1), small("low", 1)].map(|spec| cluster.submit(spec));
    assert_eq!(cluster.pass(), [urgent]);
    assert!(cluster.state(victim) == JobState::Suspended && cluster.launch(urgent).awaits_room);
    cluster.follow_up();
    cluster.advance(minutes(9));
    assert_eq!(
        (cluster.pass(), cluster.state(waiting)),
        (vec![], JobState::Pending)
    );
    cluster.finish(urgent, 0);
    assert_eq!(
        (
            cluster.state(victim),
            cluster.job(victim).time_left(cluster.now)
        ),
        (JobState::Running, Some(minutes(6)))
    );
    cluster.finish(victim, 0);
    let charges = cluster
        .table
        .take_charges()
        .into_iter()
        .filter(|charge| charge.job == victim);
    assert_eq!(
        charges.map(|charge| charge.duration).sum::<Duration>(),
        minutes(4)
    );
}

#[test]
fn an_operator_lends_a_jobs_cores_and_it_resumes_when_they_are_back() {
    let mut cluster = Cluster::new(&[4]);
    let [first, second, third] = [2, 2, 2].map(|cores| cluster.submit(small("all", cores)));
    cluster.pass();
    assert_eq!(
        cluster.change(|table, _, _| table.resume(first)),
        Err(SuspendRefusal::NotSuspended)
    );
    cluster
        .change(|table, stamp, _| table.suspend(stamp, first, "asked".into()))
        .unwrap();
    assert_eq!(cluster.pass(), [], "its node has not stopped it yet");
    cluster.follow_up();
    assert_eq!(cluster.pass(), [third]);
    cluster.change(|table, _, _| table.resume(first)).unwrap();
    cluster.finish(second, 0);
    assert_eq!(
        cluster.state(first),
        JobState::Suspended,
        "the free cores are not its own"
    );
    cluster.finish(third, 0);
    assert_eq!(cluster.state(first), JobState::Running);
}

#[test]
fn a_qos_preempts_those_that_it_lists_and_a_cycle_is_refused() {
    let preempting = |name: &str, victims: &[&str]| {
        let preempts = victims
            .iter()
            .map(|&victim| QosChange::Grant(victim.into()))
            .collect();
        AccountEdit::Qos(
            name.into(),
            IfExists::Change,
            QosUpdate {
                preempts,
                ..QosUpdate::default()
            },
        )
    };
    let with_qos = |name: &str| {
        let mut spec = small("all", 1);
        spec.labels.qos = Some(name.into());
        spec
    };
    let mut cluster = Cluster::new(&[1, 1]);
    cluster.edit(&[
        preempting("spot", &[]),
        preempting("normal", &["spot"]),
        preempting("urgent", &["normal"]),
    ]);
    cluster.edit(&[
        account("lab", granting("spot")),
        member(1, "lab", granting("urgent")),
    ]);
    let refusal = cluster
        .try_edit(0, &[preempting("spot", &["urgent"])])
        .unwrap_err();
    assert!(format!("{refusal:?}").contains("spot preempts urgent preempts normal preempts spot"));
    let [spot, normal] = ["spot", "normal"].map(|name| cluster.submit(with_qos(name)));
    cluster.pass();
    // The slot of a job that could be preempted at once does not stand in the way.
    let [_, urgent, second] =
        ["normal", "urgent", "urgent"].map(|name| cluster.submit(with_qos(name)));
    assert!(cluster.pass().contains(&urgent) && cluster.state(second) == JobState::Pending);
    assert_eq!(
        attempt(&cluster, normal).preemption.as_ref().unwrap().by,
        urgent
    );
    assert!(attempt(&cluster, spot).desired_state.stop);
}

/// 1,000 nodes that are full of victims, two on each, except that every tenth node has a job that cannot be preempted.
fn large_site() -> Cluster {
    let mut cluster = tiered(PreemptionMode::Requeue, &[2; 1000]);
    let hosts = Vec::from_iter((0..100).map(|index| format!("n{}", 10 * index))).join(",");
    cluster.submit(in_partition(
        "high",
        job(request(Some(100), None, Some(&hosts))),
    ));
    cluster.pass();
    // A long queue spares the check of the table's invariants after each start.
    let array = Some(units::parse_array("1-2200").unwrap());
    cluster
        .try_submit(Submission {
            spec: small("low", 1),
            array,
            ..Submission::default()
        })
        .unwrap();
    assert_eq!(cluster.pass().len(), 1900);
    cluster
}

#[test]
fn urgent_jobs_that_cannot_start_cost_little_and_stop_no_other_users_preemption() {
    let mut cluster = large_site();
    for nodes in 10..110 {
        let mut spec = job(ResourceRequest {
            cpus_per_task: 2,
            ..request(Some(nodes), None, None)
        });
        spec.request.refinements.is_contiguous = true;
        cluster.submit(in_partition("high", spec));
    }
    cluster.uid = 2;
    let urgent = cluster.submit(small("high", 2));
    cluster.planner.invalidate();
    let placed = Vec::from_iter(
        cluster
            .plan()
            .iter()
            .map(|own| (own.job, own.victims.len())),
    );
    assert_eq!(placed, [(urgent, 2)]);
    assert!(
        cluster.planner.cost() < Duration::from_millis(15),
        "{:?}",
        cluster.planner.cost()
    );
}

#[test]
fn a_new_reservation_leaves_room_for_the_wait_of_an_urgent_job_or_lets_it_run() {
    let mut cluster = tiered(PreemptionMode::Cancel, &[1]);
    for partition in ["low", "high"] {
        cluster.submit(small(partition, 1));
        cluster.pass();
    }
    let refusal = cluster
        .reserve(reservation("r", ReservedNodes::All, 10, 5))
        .unwrap_err();
    assert!(
        refusal.contains("job 2 on n0 may run for another 11m11s"),
        "{refusal}"
    );
    let spec = ReservationSpec {
        ignores_jobs: true,
        ..reservation("r", ReservedNodes::All, 10, 5)
    };
    cluster.reserve(spec).unwrap();
    cluster.advance(minutes(1));
    cluster.finish(JobId(1), 0);
    cluster.follow_up();
    assert_eq!(cluster.state(JobId(2)), JobState::Running);
}

#[test]
fn a_job_past_its_time_limit_is_awaited_and_not_suspended() {
    let mut cluster = tiered(PreemptionMode::Suspend, &[1]);
    let overdue = cluster.submit(small("low", 1));
    cluster.pass();
    cluster.advance(minutes(10));
    let urgent = cluster.submit(small("high", 1));
    assert_eq!(cluster.pass(), [urgent]);
    assert_eq!(cluster.state(overdue), JobState::Running);
    assert!(cluster.table.awaited_jobs(urgent).eq([overdue]));
}
