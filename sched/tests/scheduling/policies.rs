//! Which jobs overtake which, under each policy.

use banyan_sched::*;

use crate::cluster::*;

/// A cluster of four one-core nodes, of which two are busy for ten minutes.
fn half_busy(rules: Rules) -> Cluster {
    let mut cluster = Cluster::with_rules(rules, &[1; 4]);
    cluster.start(timed(2, 10));
    cluster
}

#[test]
fn each_policy_protects_its_number_of_waiting_jobs() {
    let cases: [(_, _, &[usize]); 5] = [
        (Policy::Fcfs, 1, &[]),
        (Policy::Easy, 9, &[2, 3]),
        (Policy::Hybrid, 1, &[2, 3]),
        (Policy::Hybrid, 2, &[3]),
        (Policy::Conservative, 1, &[3]),
    ];
    for (policy, backfill_slots, expected) in cases {
        let mut cluster = half_busy(Rules {
            policy,
            backfill_slots,
            ..Rules::default()
        });
        // The third job would not delay the first, which needs three nodes, but would delay the second, which
        // needs four.
        let jobs = [(3, 10), (4, 10), (1, 30), (1, 10)]
            .map(|(nodes, limit)| cluster.submit(timed(nodes, limit)));
        assert_eq!(
            cluster.pass(),
            Vec::from_iter(expected.iter().map(|&index| jobs[index])),
            "{policy:?}"
        );
    }
}

#[test]
fn a_job_without_a_limit_passes_no_job_that_needs_its_nodes() {
    let mut cluster = Cluster::new(&[1; 2]);
    let jobs =
        [(1, 0), (2, 0), (1, 0), (1, 5)].map(|(nodes, limit)| cluster.submit(timed(nodes, limit)));
    assert_eq!(cluster.pass(), [jobs[0], jobs[3]]);
    assert!(cluster.forecast().starts.is_empty());
}

#[test]
fn a_job_that_waits_delays_no_other_partition() {
    for policy in [Policy::Fcfs, Policy::Easy] {
        let partitions = vec![partition("a", "n[0-1]"), partition("b", "n[2-3]")];
        let mut cluster = Cluster::with_rules(
            Rules {
                policy,
                partitions,
                ..Rules::default()
            },
            &[1; 4],
        );
        let jobs =
            [("a", 1), ("a", 2), ("b", 1), ("b", 2), ("a", 1), ("b", 1)].map(|(name, nodes)| {
                cluster.submit(JobSpec {
                    partitions: vec![name.into()],
                    ..timed(nodes, 0)
                })
            });
        assert_eq!(cluster.pass(), [jobs[0], jobs[2]]);
    }
}

#[test]
fn a_backlog_that_outlasts_a_pass_delays_no_other_partition() {
    let partitions = vec![partition("a", "n[0-3]"), partition("b", "n4")];
    let rules = Rules {
        policy: Policy::Conservative,
        partitions,
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[1; 5]);
    let array = Some((0..5000).collect());
    cluster
        .try_submit(Submission {
            spec: timed(1, 0),
            array,
            ..Submission::default()
        })
        .unwrap();
    assert_eq!(cluster.pass().len(), 4);
    assert_eq!(
        cluster.start(JobSpec {
            partitions: vec!["b".into()],
            ..timed(1, 0)
        }),
        [4]
    );
}

#[test]
fn a_pass_that_spends_its_work_on_starts_is_followed_by_another() {
    let mut cluster = Cluster::new(&[1; 8]);
    let mut spec = timed(1, 0);
    spec.request.excluded = Some("gone[1-40000]".into());
    let array = Some((0..5).collect());
    cluster
        .try_submit(Submission {
            spec,
            array,
            ..Submission::default()
        })
        .unwrap();
    assert_eq!(cluster.plan().len(), 3);
    assert_eq!(cluster.pass().len(), 5);
}

#[test]
fn a_backfill_slot_follows_an_update_of_its_job() {
    let mut cluster = half_busy(Rules {
        policy: Policy::Conservative,
        ..Rules::default()
    });
    cluster.start(timed(1, 20));
    let id = cluster.submit(timed(2, 10));
    cluster.pass();
    assert_eq!(cluster.planner.slot_starts()[&id], minutes(10));
    let nodes = Some((4, None));
    cluster
        .update(
            &[id],
            JobUpdate {
                nodes,
                ..JobUpdate::default()
            },
        )
        .unwrap();
    cluster.submit(timed(1, 25));
    assert_eq!(cluster.pass(), []);
    assert_eq!(cluster.planner.slot_starts()[&id], minutes(20));
}

#[test]
fn a_forecast_gives_each_waiting_job_its_start() {
    for (policy, expected) in [(Policy::Easy, [10, 30, 0]), (Policy::Fcfs, [10, 30, 35])] {
        let mut cluster = half_busy(Rules {
            policy,
            ..Rules::default()
        });
        let jobs =
            [(3, 20), (4, 5), (1, 10)].map(|(nodes, limit)| cluster.submit(timed(nodes, limit)));
        let forecast = cluster.forecast();
        assert_eq!(jobs.map(|id| forecast.starts[&id]), expected.map(minutes));
        assert_eq!(forecast.partition_heads, [jobs[0]].into());
    }
}

#[test]
fn priority_is_a_head_start_that_age_makes_up_for() {
    let urgent = Partition {
        priority: 5,
        ..partition("urgent", "n[0-1]")
    };
    let partitions = vec![partition("all", "n[0-1]"), urgent];
    let rules = Rules {
        policy: Policy::Fcfs,
        size_priority: 8,
        partitions,
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[1; 2]);
    let nice = cluster.submit(JobSpec {
        nice: 100,
        ..timed(1, 0)
    });
    let old = cluster.submit(timed(1, 0));
    cluster.now = minutes(3);
    let wide = cluster.submit(timed(2, 0));
    let urgent = cluster.submit(JobSpec {
        partitions: vec!["urgent".into()],
        ..timed(1, 0)
    });
    cluster.now = minutes(5);
    let late = cluster.submit(timed(2, 0));
    let order = [urgent, wide, old, late, nice];
    assert_eq!(order.map(|id| cluster.priority(id)), [11, 10, 9, 8, -91]);
    for id in order {
        assert_eq!(cluster.pass(), [id]);
        cluster.finish(id, 0);
    }
}

#[test]
fn a_user_or_an_array_at_its_limit_delays_no_other() {
    let rules = Rules {
        max_user_jobs: 5,
        max_user_running: Some(3),
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[8]);
    let mut array = Array::from_iter(0..3);
    array.throttle = Some(2);
    cluster
        .try_submit(Submission {
            array: Some(array),
            ..Submission::default()
        })
        .unwrap();
    cluster.submit(timed(1, 0));
    cluster.submit(timed(1, 0));
    assert!(
        cluster
            .refusal(timed(1, 0))
            .contains("at most 5 jobs and has 5")
    );
    cluster.uid = 2;
    cluster.submit(timed(1, 0));
    assert_eq!(cluster.pass(), [2, 3, 5, 7].map(JobId));
    cluster.finish(JobId(2), 0);
    assert_eq!(cluster.pass(), [JobId(4)]);
}

#[test]
fn a_new_job_costs_the_same_however_long_the_queue_is() {
    let cost = |waiting: u64| {
        let mut cluster = half_busy(Rules::default());
        (0..waiting).for_each(|more| _ = cluster.submit(timed(3, 11 + more)));
        cluster.pass();
        cluster.start(timed(1, 5));
        cluster.planner.cost()
    };
    assert_eq!(cost(1000), cost(1));
}

#[test]
fn a_long_queue_under_conservative_leaves_idle_cores_to_a_short_job() {
    let rules = Rules {
        policy: Policy::Conservative,
        ..Rules::default()
    };
    let mut cluster = Cluster::with_rules(rules, &[1; 8]);
    cluster.start(timed(1, 600));
    for limit in 1..=10_000 {
        cluster.submit(timed(8, limit));
    }
    let short = cluster.submit(timed(1, 1));
    assert_eq!(cluster.pass(), [short]);
    assert!(cluster.planner.slot_starts().len() > 100);
}
