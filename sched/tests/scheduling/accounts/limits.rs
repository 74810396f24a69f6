//! Which jobs the limits refuse, and which they keep waiting.

use super::*;
use crate::cluster::{minutes, partition, timed};

fn exclusive() -> JobSpec {
    job(ResourceRequest {
        sharing: Sharing::Exclusive,
        ..ResourceRequest::default()
    })
}

#[test]
fn once_there_is_an_account_everyone_but_root_needs_one() {
    let mut cluster = Cluster::new(&[1]);
    let (running, waiting) = (
        cluster.submit_as(1, tasks(1)),
        cluster.submit_as(3, tasks(1)),
    );
    assert_eq!(cluster.pass(), [running]);
    cluster.edit(&[account("lab", terms("")), member(1, "lab", terms(""))]);
    assert_eq!(
        cluster.refusal(tasks(1)),
        "user \"u\" has no account; ask an operator for one"
    );
    assert_eq!(
        cluster.association("lab", None).load.held[ResourceKind::Cpus],
        1.0
    );
    cluster.finish(running, 0);
    assert_eq!(cluster.pass(), []);
    let of_root = cluster.submit_as(0, tasks(1));
    assert_eq!(cluster.pass(), [of_root]);
    cluster.finish(of_root, 0);
    cluster.edit(&[member(3, "lab", terms(""))]);
    assert_eq!(cluster.pass(), [waiting]);
    let labels = &cluster.table.get(waiting).unwrap().1.spec.labels;
    assert_eq!(
        (labels.account.as_deref(), labels.qos.as_deref()),
        (Some("lab"), Some("normal"))
    );
}

#[test]
fn jobs_from_before_the_upgrade_count_for_limits_and_ended_ones_get_no_account() {
    let mut cluster = Cluster::new(&[2]);
    cluster.table = JobTable::default();
    let array = Submission {
        array: Some(units::parse_array("1-3").unwrap()),
        ..Submission::default()
    };
    cluster.try_submit(array).unwrap();
    let started = cluster.pass();
    cluster.finish(started[0], 0);
    cluster.table.upgrade(ClusterVersion::V2);
    cluster.edit(&[
        account("lab", terms("group_cpus=1")),
        member(1, "lab", terms("")),
    ]);
    assert_eq!(cluster.pass(), []);
    let account_of = |&id: &JobId| {
        cluster
            .table
            .get(id)
            .unwrap()
            .1
            .spec
            .labels
            .account
            .as_deref()
    };
    assert_eq!(
        Vec::from_iter(started.iter().map(account_of)),
        [None, Some("lab")]
    );
    cluster.finish(started[1], 0);
    assert!(cluster.table.take_charges().is_empty());
    assert_eq!(cluster.pass().len(), 1);
}

#[test]
fn a_group_limit_holds_at_every_level_and_blocks_nobody_else() {
    let mut cluster = Cluster::new(&[8]);
    cluster.edit(&[
        account("science", terms("group_cpus=4")),
        account("science/lab", terms("group_cpus=100")),
        member(1, "lab", terms("")),
        member(2, "science", terms("")),
        member(3, "root", terms("")),
    ]);
    let jobs = [(1, 3), (2, 2), (3, 5)].map(|(uid, count)| cluster.submit_as(uid, tasks(count)));
    assert_eq!(cluster.pass(), [jobs[0], jobs[2]]);
    assert_eq!(
        cluster.restriction(jobs[1]),
        "the job would exceed the limit group_cpus=4 of account \"science\": 3 in use, and the job needs 2"
    );
    cluster.finish(jobs[0], 0);
    assert_eq!(cluster.pass(), [jobs[1]]);
}

#[test]
fn a_job_that_could_never_start_is_refused() {
    for (limit, spec, detail) in [
        ("job_cpus=3", tasks(4), "the job needs 4"),
        ("job_cpus=3", exclusive(), "the job needs 4"),
        ("job_memory=2G", tasks(3), "the job needs 3G"),
        ("job_nodes=1", tasks(5), "the job needs 2"),
        (
            "node_cpus=2",
            job(request(Some(2), Some(6), None)),
            "the job needs 3",
        ),
        ("min_gpus=1", tasks(1), "the job needs 0"),
        ("job_wall=1h", timed(1, 61), "the job needs 1h1m"),
        ("job_wall=1h", timed(1, 0), "the job has no time limit"),
        (
            "job_cpu_minutes=100",
            timed(2, 51),
            "the job needs 102 for its time limit of 51m",
        ),
        ("user_cpus=3", tasks(4), "the job needs 4"),
    ] {
        let refusal = lab(&[4, 4], limit).refusal(spec);
        assert!(
            refusal.ends_with(&format!("the limit {limit} of account \"lab\": {detail}")),
            "{refusal}"
        );
    }
}

#[test]
fn what_a_job_leaves_open_is_lowered_to_its_limits() {
    let mut cluster = lab(&[2; 8], "job_wall=1h job_cpus=3");
    let id = cluster.submit(job(ResourceRequest {
        max_nodes: Some(8),
        ..request(Some(1), None, None)
    }));
    assert_eq!(cluster.pass(), [id]);
    let attempt = cluster.job(id).attempt().unwrap();
    assert_eq!(
        (
            attempt.layout.nodes().len(),
            attempt.desired_state.time_limit
        ),
        (3, Some(minutes(60)))
    );
}

#[test]
fn the_nodes_that_a_job_really_gets_are_checked() {
    let mut cluster = lab(&[2, 8], "group_cpus=9");
    assert_eq!(cluster.start(tasks(2)), [0]);
    let id = cluster.submit(exclusive());
    let of_root = cluster.submit_as(0, tasks(8));
    assert!(
        cluster
            .restriction(id)
            .ends_with("2 in use, and the job needs 8")
    );
    assert_eq!(cluster.pass(), [of_root]);
}

#[test]
fn a_job_is_placed_within_its_limits_if_it_can_be() {
    let range = || {
        job(ResourceRequest {
            max_nodes: Some(3),
            ..request(Some(1), None, None)
        })
    };
    let with_spares = JobSpec {
        resilience: Resilience {
            spare: Spare::Count(2),
            ..Resilience::default()
        },
        ..tasks(1)
    };
    for (limit, spec, layout, spares) in [
        ("node_cpus=3", tasks(6), vec![(0, 3), (1, 3)], 0),
        ("job_cpus=4", exclusive(), vec![(1, 1)], 0),
        ("job_cpu_minutes=60", range(), vec![(0, 1)], 0),
        ("group_cpus=2", with_spares, vec![(0, 1)], 1),
    ] {
        let mut cluster = lab(&[8, 4, 4], limit);
        cluster.submit(spec);
        let placement = cluster.plan().remove(0);
        let shares = placement
            .layout
            .shares()
            .map(|share| (share.node.0, share.tasks));
        assert_eq!(
            (Vec::from_iter(shares), placement.spares.nodes().len()),
            (layout, spares),
            "{limit}"
        );
    }
    let mut on_large_node = exclusive();
    on_large_node.request.hosts = Some("n0".into());
    assert!(
        lab(&[8, 4], "job_cpus=4")
            .refusal(on_large_node)
            .ends_with("the job needs 8")
    );
    assert!(
        lab(&[8, 4], "node_cpus=2")
            .refusal(tasks(5))
            .starts_with("the job would not fit within the limit node_cpus=2 of account \"lab\": ")
    );
}

#[test]
fn a_job_with_a_range_of_nodes_takes_what_is_left_of_a_limit() {
    let mut cluster = lab(&[1; 8], "group_cpu_minutes=1000");
    let first = cluster.submit(timed(1, 950));
    let mut range = timed(1, 15);
    range.request.max_nodes = Some(8);
    let second = cluster.submit(range);
    assert_eq!(cluster.pass(), [first, second]);
    assert_eq!(cluster.layout(second).len(), 3);
}

#[test]
fn a_job_that_waits_for_a_limit_does_not_wait_for_resources() {
    let mut cluster = lab(&[1], "group_jobs=0");
    cluster.submit(tasks(1));
    assert!(
        !cluster
            .table
            .has_jobs_waiting_for_resources(&cluster.rules, cluster.now)
    );
    cluster.submit_as(0, tasks(1));
    assert!(
        cluster
            .table
            .has_jobs_waiting_for_resources(&cluster.rules, cluster.now)
    );
}

#[test]
fn a_node_that_jobs_share_counts_once() {
    let mut cluster = lab(&[2, 2, 2], "user_nodes=1");
    cluster.rules.selection = NodeSelection::LeastLoaded;
    let jobs = [(); 3].map(|()| cluster.submit(tasks(1)));
    assert_eq!(cluster.pass(), jobs[..2]);
    assert_eq!(cluster.layout(jobs[0]), cluster.layout(jobs[1]));
    assert!(
        cluster
            .restriction(jobs[2])
            .ends_with("1 in use, and the job needs 1")
    );
}

#[test]
fn the_first_limit_that_is_set_counts() {
    let mut partitions = vec![partition("plain", "n0"), partition("strict", "n0")];
    partitions[1].accounting.qos = Some("tight".into());
    let mut cluster = Cluster::with_rules(
        Rules {
            partitions,
            ..Rules::default()
        },
        &[64],
    );
    let over = QosUpdate {
        exempts_partition_qos: Some(true),
        limits: limits("job_cpus=5"),
        ..QosUpdate::default()
    };
    cluster.edit(&[
        qos("tight", "job_cpus=1"),
        qos("wide", "job_cpus=4"),
        AccountEdit::Qos("over".into(), IfExists::Refuse, over),
        account("root", granting("wide")),
        account("root", granting("over")),
        account("lab", terms("job_cpus=2")),
        member(1, "lab", terms("")),
        member(2, "lab", terms("job_cpus=3")),
    ]);
    for (uid, qos, partition, most) in [
        (1, "normal", "plain", 2),
        (2, "normal", "plain", 3),
        (1, "wide", "plain", 4),
        (1, "wide", "strict", 1),
        (1, "over", "strict", 5),
    ] {
        let spec = |count| JobSpec {
            partitions: vec![partition.into()],
            ..with_qos(qos, tasks(count))
        };
        cluster.submit_as(uid, spec(most));
        assert!(
            cluster
                .refusal(spec(most + 1))
                .contains(&format!("job_cpus={most} of"))
        );
    }
}

#[test]
fn a_qos_limits_each_user_and_each_account() {
    let mut cluster = lab(&[8], "");
    cluster.edit(&[qos("normal", "user_jobs=2 account_jobs=3")]);
    let jobs = [1, 1, 1, 2, 2].map(|uid| cluster.submit_as(uid, tasks(1)));
    assert_eq!(cluster.pass(), [jobs[0], jobs[1], jobs[3]]);
    assert!(
        cluster
            .restriction(jobs[4])
            .contains("account_jobs=3 of QOS \"normal\": 3 in use")
    );
}

#[test]
fn a_partition_allows_some_accounts_groups_and_qos() {
    let refusal = |edit: fn(&mut PartitionAccounting)| {
        let mut rules = Rules::default();
        edit(&mut rules.partitions[0].accounting);
        let mut cluster = Cluster::with_rules(rules, &[1]);
        cluster.edit(&[
            account("science", terms("")),
            account("science/lab", terms("")),
            member(1, "lab", terms("")),
        ]);
        cluster
            .try_submit(Submission::default())
            .err()
            .unwrap_or_default()
    };
    assert_eq!(
        refusal(|rules| rules.accounts.allowed = vec!["Science".into()]),
        ""
    );
    assert_eq!(
        refusal(|rules| rules.groups = vec![Group {
            name: "own".into(),
            gid: Some(0)
        }]),
        ""
    );
    assert!(
        refusal(|rules| rules.accounts.allowed = vec!["arts".into()]).ends_with("account \"lab\"")
    );
    assert!(
        refusal(|rules| rules.accounts.denied = vec!["science".into()])
            .ends_with("account \"lab\"")
    );
    assert!(
        refusal(|rules| rules.job_qos.allowed = vec!["high".into()]).ends_with("QOS \"normal\"")
    );
    assert!(refusal(|rules| rules.qos = Some("gone".into())).ends_with("which is not defined"));
    assert!(
        refusal(|rules| rules.groups = vec![Group {
            name: "hpc".into(),
            gid: Some(7)
        }])
        .ends_with("\"hpc\"")
    );
}

#[test]
fn a_qos_can_exempt_from_the_limits_of_a_partition() {
    let mut rules = Rules::default();
    (rules.partitions[0].max_nodes, rules.partitions[0].max_time) = (Some(1), Some(minutes(1)));
    let mut cluster = Cluster::with_rules(rules, &[1, 1]);
    let exempt = QosUpdate {
        exempts_time: Some(true),
        exempts_nodes: Some(true),
        ..QosUpdate::default()
    };
    cluster.edit(&[
        AccountEdit::Qos("big".into(), IfExists::Refuse, exempt),
        member(1, "root", granting("big")),
    ]);
    let mut forged = timed(2, 1);
    forged.request.refinements.exceeds_partition_nodes = true;
    assert!(cluster.refusal(forged).contains("allows a job 1"));
    assert!(cluster.refusal(timed(1, 2)).contains("allows 1m"));
    assert_eq!(cluster.start(with_qos("big", timed(2, 2))), [0, 1]);
}

#[test]
fn a_membership_for_a_partition_replaces_the_general_one() {
    let partitions = vec![partition("a", "n0"), partition("b", "n0")];
    let mut cluster = Cluster::with_rules(
        Rules {
            partitions,
            ..Rules::default()
        },
        &[4],
    );
    let in_a = MemberName {
        partition: Some("a".into()),
        ..member_name(1, "root")
    };
    cluster.edit(&[AccountEdit::Member(
        in_a,
        IfExists::Refuse,
        terms("job_cpus=1"),
    )]);
    let spec = |names: &[&str]| JobSpec {
        partitions: names.iter().map(|&name| name.into()).collect(),
        ..tasks(2)
    };
    assert!(
        cluster
            .refusal(spec(&["a"]))
            .contains("in account \"root\" and partition \"a\"")
    );
    assert!(
        cluster
            .refusal(spec(&["b"]))
            .ends_with("in partition \"b\"")
    );
    cluster.edit(&[member(1, "root", terms(""))]);
    let id = cluster.submit(spec(&["a", "b"]));
    assert_eq!(cluster.table.get(id).unwrap().1.spec.partitions, ["b"]);
}

#[test]
fn the_limits_hold_for_arrays_and_updates() {
    let mut cluster = lab(&[8], "user_submitted=2 job_wall=1h");
    cluster.edit(&[
        account("full", terms("group_submitted=0")),
        member(1, "full", terms("")),
        qos("high", ""),
    ]);
    let array = Submission {
        array: Some(units::parse_array("1-3").unwrap()),
        ..Submission::default()
    };
    assert!(
        cluster
            .try_submit(array)
            .unwrap_err()
            .ends_with("0 submitted, and this adds 3")
    );
    let running = cluster.submit(timed(1, 10));
    cluster.pass();
    let pending = cluster.submit(timed(1, 10));
    let longer = JobUpdate {
        time_limit: Some(TimeLimit::Of(minutes(61))),
        ..JobUpdate::default()
    };
    let labelled = |account: &str, qos: &str| {
        let mut update = JobUpdate::default();
        (update.labels.account, update.labels.qos) = (Some(account.into()), Some(qos.into()));
        update
    };
    for (id, update, cause) in [
        (running, longer.clone(), "job_wall=1h"),
        (pending, longer, "job_wall=1h"),
        (running, labelled("full", ""), "only while it is pending"),
        (pending, labelled("full", ""), "group_submitted=0"),
        (
            pending,
            labelled("lab", "high"),
            "may not use QOS \"high\", only \"normal\"",
        ),
    ] {
        let refusal = cluster.update_job(id, update).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    cluster.edit(&[account("full", terms("group_submitted=1"))]);
    cluster.update_job(pending, labelled("FULL", "")).unwrap();
    assert_eq!(
        ["lab", "full"].map(|name| cluster.association(name, None).load.submitted),
        [1, 1]
    );
}

#[test]
fn the_table_refuses_a_placement_that_a_new_limit_has_overtaken() {
    let mut cluster = lab(&[2], "");
    let jobs = [(); 2].map(|()| cluster.submit(tasks(1)));
    let placements = cluster.plan();
    cluster.edit(&[account("lab", terms("group_jobs=1"))]);
    placements
        .iter()
        .for_each(|placement| cluster.prepare(placement));
    assert_eq!(
        jobs.map(|id| cluster.job(id).state()),
        [JobState::Starting, JobState::Pending]
    );
}

#[test]
fn a_user_at_a_limit_costs_the_pass_little_however_many_kinds_of_job_wait() {
    let mut cluster = lab(&[4], "user_jobs=0");
    (1..=2000).for_each(|limit| _ = cluster.submit_as(1, timed(1, limit)));
    let of_root = cluster.submit_as(0, tasks(1));
    assert_eq!(
        Vec::from_iter(cluster.plan().iter().map(|placement| placement.job)),
        [of_root]
    );
    let mut others = Cluster::new(&[4]);
    others.rules.max_user_running = Some(0);
    (1..=2000).for_each(|limit| _ = others.submit(timed(1, limit)));
    others.plan();
    assert!(cluster.planner.cost() * 10 < others.planner.cost());
}
