//! The options that bend a job to what is free, or ask something of its nodes together.

use std::time::Duration;

use banyan_sched::*;

use crate::cluster::*;

/// One-core nodes, each with the features in its entry.
fn with_features(features: &[&str]) -> Cluster {
    let node = |own: &&str| Hardware {
        features: own.split_whitespace().map(Into::into).collect(),
        ..hardware(1)
    };
    Cluster::with_hardware(Rules::default(), features.iter().map(node))
}

fn refined(nodes: u32, refine: impl FnOnce(&mut ResourceRequest)) -> JobSpec {
    let mut spec = timed(nodes, 10);
    refine(&mut spec.request);
    spec
}

fn on(list: &str) -> JobSpec {
    JobSpec {
        time_limit: TimeLimit::Of(minutes(10)),
        ..job(request(None, None, Some(list)))
    }
}

#[test]
fn a_minimum_time_lets_a_job_fill_the_gap_before_a_slot() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster.start(timed(1, 30));
    cluster.submit(timed(2, 10));
    let flexible = |least| {
        let mut spec = timed(1, 120);
        spec.start_limits.min_time = Some(minutes(least));
        spec
    };
    let [_, fitting] = [31, 5].map(|least| cluster.submit(flexible(least)));
    assert_eq!(cluster.pass(), [fitting]);
    let (rules, nodes) = (cluster.rules.clone(), cluster.nodes());
    let update = JobUpdate {
        name: Some("renamed".into()),
        ..JobUpdate::default()
    };
    let mut admission = Admission::new(&rules, &nodes, cluster.table.accounts());
    cluster
        .change(|table, stamp, _| {
            table.update(stamp, &mut admission, &NoHistory, &[fitting], &update)
        })
        .unwrap();
    assert_eq!(
        cluster
            .job(fitting)
            .attempt()
            .unwrap()
            .desired_state
            .time_limit,
        Some(minutes(30))
    );
}

/// Four leaves of two nodes, under two switches, under one.
fn tree() -> Cluster {
    let switch = |name: String, nodes: &str, parent: Option<String>| Switch {
        name,
        nodes: hosts(nodes),
        parent,
    };
    let leaf = |index: u32| {
        switch(
            format!("l{index}"),
            &format!("n[{}-{}]", 2 * index, 2 * index + 1),
            Some(format!("m{}", index / 2)),
        )
    };
    let middle = (0..2).map(|index| switch(format!("m{index}"), "", Some("top".into())));
    let switches = (0..4)
        .map(leaf)
        .chain(middle)
        .chain([switch("top".into(), "", None)])
        .collect();
    Cluster::with_rules(
        Rules {
            switches,
            ..Rules::default()
        },
        &[1; 8],
    )
}

#[test]
fn a_job_goes_under_the_lowest_switch_that_has_room() {
    let mut cluster = tree();
    assert_eq!(cluster.rules.check(), Ok(()));
    cluster.start(on("n[2-3,7]"));
    assert_eq!(cluster.start(timed(3, 10)), [4, 5, 6]);
    cluster.rules.switches[6].parent = Some("l0".into());
    assert!(cluster.rules.check().unwrap_err().contains("below itself"));
}

#[test]
fn a_job_waits_for_its_switches_but_only_so_long() {
    let mut cluster = tree();
    cluster.start(on("n[1,3,5,7]"));
    let waiting = cluster.submit(refined(2, |request| {
        (
            request.refinements.max_switches,
            request.refinements.switch_wait,
        ) = (Some(1), Some(minutes(60)))
    }));
    assert_eq!(
        (cluster.pass(), cluster.planner.retry_at()),
        (vec![], Some(Duration::from_secs(300)))
    );
    cluster.advance(minutes(5));
    assert_eq!(cluster.pass(), [waiting]);
}

#[test]
fn contiguous_nodes_are_consecutive() {
    let mut cluster = Cluster::new(&[1; 7]);
    cluster.start(on("n[1,4]"));
    let contiguous = |nodes| refined(nodes, |request| request.refinements.is_contiguous = true);
    assert_eq!(cluster.start(contiguous(2)), [2, 3]);
    cluster.submit(contiguous(3));
    assert_eq!(cluster.pass(), []);
    let mut impossible = contiguous(4);
    impossible.request.excluded = Some("n3".into());
    assert!(cluster.refusal(impossible).contains("consecutive nodes"));
}

#[test]
fn a_preference_is_met_while_it_can_be() {
    let mut cluster = with_features(&["slow", "other", "fast"]);
    let preferring = |feature: &str| {
        refined(1, |request| {
            (request.refinements.preferred, request.constraint) =
                (Some(feature.into()), Some("other".into()))
        })
    };
    assert_eq!(
        [(); 2].map(|()| cluster.start(preferring("fast"))),
        [[2], [1]]
    );
    cluster.submit(preferring("unknown"));
}

#[test]
fn counts_ask_for_some_of_the_nodes() {
    let mut cluster = with_features(&["", "", "a", "b", "a", "b", "b"]);
    let counting =
        |nodes, text: &str| refined(nodes, |request| request.constraint = Some(text.into()));
    assert!(
        cluster
            .refusal(counting(4, "a*3"))
            .contains("3 nodes for count 1")
    );
    assert!(
        cluster
            .refusal(counting(2, "[a*2&b*1]"))
            .contains("counts 3 nodes")
    );
    assert!(
        cluster
            .refusal(counting(2, "a*1|b*1"))
            .contains("joined only with")
    );
    assert_eq!(cluster.start(counting(4, "[a*2&b*1]")), [0, 2, 3, 4]);
    let sized_by_counts = JobSpec {
        request: ResourceRequest {
            nodes: None,
            ..counting(1, "b*2").request
        },
        ..timed(1, 10)
    };
    assert_eq!(cluster.start(sized_by_counts), [5, 6]);
}
