//! Dependencies, holds, changes and the end of a job's stay in the table.

use banyan_sched::*;

use crate::cluster::*;

impl Cluster {
    fn after(&mut self, dependency: &str, members: u32) -> Result<JobId, String> {
        self.try_submit(Submission {
            array: (members > 0).then(|| (0..members).collect()),
            deferral: Deferral {
                dependency: Some(dependency.parse()?),
                ..Deferral::default()
            },
            ..Submission::default()
        })
    }

    pub fn amend(&mut self, jobs: &[JobId], amendment: Amendment) -> Result<(), String> {
        let (rules, nodes) = (self.rules.clone(), self.nodes());
        self.change(|it, stamp, _| {
            it.amend(
                stamp,
                &mut Admission::new(&rules, &nodes),
                &(),
                jobs,
                &amendment,
            )
        })
    }

    pub fn cancel(&mut self, id: JobId) {
        self.change(|it, stamp, _| it.trouble(stamp, id, Trouble::Cancelled, "by the test".into()));
    }
}

#[test]
fn an_array_and_each_of_its_members_have_an_id() {
    let mut cluster = Cluster::new(&[1]);
    let array = Some([0, 5, 9].into_iter().collect());
    assert_eq!(
        cluster.try_submit(Submission {
            array,
            ..Submission::default()
        }),
        Ok(JobId(1))
    );
    let resolve = |name: &str| cluster.table.resolve(&(), name.parse().unwrap());
    assert_eq!(
        ["1", "1_5", "3"].map(resolve),
        [Some(2..5), Some(3..4), Some(3..4)]
    );
    assert_eq!(["1_4", "3_5", "5"].map(resolve), [None, None, None]);
    assert_eq!(cluster.submit(timed(1, 0)), JobId(5));
}

#[test]
fn a_dependency_comes_to_the_same_before_and_after_its_jobs_end() {
    // Job 1 completes and 2 fails. Of the array 3, the member 3_0 completes and 3_1 fails.
    let cases = [
        ("after:2", true),
        ("afterok:1", true),
        ("afterok:1:2", false),
        ("afterok:2?afterok:1", true),
        ("afterok:2?afternotok:1", false),
        ("afternotok:2,afterany:1", true),
        ("afterok:3", false),
        ("afterok:3_0", true),
        ("afternotok:3", true),
        ("afterany:3", true),
    ];
    for ((dependency, runs), is_early) in cases.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let mut cluster = Cluster::new(&[8]);
        for members in [0, 0, 2] {
            cluster.after("", members).unwrap();
        }
        let early = is_early.then(|| cluster.after(dependency, 0).unwrap());
        assert_eq!(
            cluster.pass().len(),
            4 + usize::from(is_early && dependency == "after:2")
        );
        for (id, code) in [(1, 0), (2, 1), (4, 0), (5, 1)] {
            cluster.finish(JobId(id), code);
        }
        let id = early.unwrap_or_else(|| cluster.after(dependency, 0).unwrap());
        cluster.pass();
        match &cluster.job(id).phase {
            Phase::Ended(outcome) => assert!(
                !runs && outcome.cause == Some(Cause::Dependency),
                "{dependency}"
            ),
            phase => assert!(runs && matches!(phase, Phase::Running(_)), "{dependency}"),
        }
        assert!(!cluster.table.has_dependencies());
    }
}

#[test]
fn a_failure_runs_down_a_long_chain() {
    let mut cluster = Cluster::new(&[1]);
    let first = cluster.submit(timed(1, 0));
    let last = (0..20_000).fold(first, |before, _| {
        cluster.after(&format!("afterok:{before}"), 0).unwrap()
    });
    cluster.cancel(first);
    assert_eq!(cluster.job(last).state(), JobState::Failed);
}

#[test]
fn singletons_take_turns_and_members_follow_their_counterparts() {
    let mut cluster = Cluster::new(&[8]);
    let turns = [(); 3].map(|()| cluster.after("singleton", 0).unwrap());
    assert_eq!(cluster.pass(), [turns[0]]);
    cluster.cancel(turns[1]);
    assert_eq!(cluster.pass(), []);
    cluster.finish(turns[0], 1);
    assert_eq!(cluster.pass(), [turns[2]]);

    assert_eq!(
        [cluster.after("", 2), cluster.after("aftercorr:4", 2)],
        [Ok(JobId(4)), Ok(JobId(7))]
    );
    assert_eq!(cluster.pass(), [5, 6].map(JobId));
    cluster.finish(JobId(6), 0);
    assert_eq!(cluster.pass(), [JobId(9)]);
    assert!(
        cluster
            .after("aftercorr:1", 2)
            .unwrap_err()
            .contains("follows another array")
    );
    assert!(
        cluster
            .after("afterok:99", 0)
            .unwrap_err()
            .contains("no job 99")
    );
}

#[test]
fn a_singleton_goes_by_present_names_and_closes_no_circle() {
    let mut cluster = Cluster::new(&[8]);
    let named = |name: &str| Amendment {
        name: Some(name.into()),
        ..Amendment::default()
    };
    let after = |text: &str| Amendment {
        dependency: text.parse().ok(),
        ..Amendment::default()
    };
    let jobs = [(); 3].map(|()| cluster.submit(timed(1, 0)));
    cluster.amend(&jobs[..1], after("afterany:3")).unwrap();
    assert_eq!(
        cluster.amend(&jobs[2..], after("singleton")),
        Err("job 3 would wait for itself".into())
    );
    cluster.amend(&jobs[..1], after("")).unwrap();
    cluster.amend(&jobs[2..], after("singleton")).unwrap();
    assert_eq!(
        cluster.amend(&jobs[..1], after("afterany:3")),
        Err("job 1 would wait for itself".into())
    );

    cluster.amend(&jobs[..1], named("other")).unwrap();
    assert_eq!(cluster.pass(), jobs[..2]);
    cluster.finish(jobs[1], 0);
    assert_eq!(cluster.pass(), jobs[2..]);
}

#[test]
fn a_delay_is_one_condition_among_others() {
    let mut cluster = Cluster::new(&[8]);
    let [_, second] = [(); 2].map(|()| cluster.submit(timed(1, 0)));
    let [any, all, lifted] = ["after:1+60?afterok:2", "after:1+60,afterok:2", "after:1+60"]
        .map(|it| cluster.after(it, 0).unwrap());
    assert_eq!(cluster.pass().len(), 2);
    cluster.finish(second, 0);
    assert_eq!(cluster.pass(), [any]);
    let dependency = Some(Dependency::default());
    cluster
        .amend(
            &[lifted],
            Amendment {
                dependency,
                ..Amendment::default()
            },
        )
        .unwrap();
    assert_eq!(cluster.pass(), [lifted]);
    cluster.now = minutes(60);
    cluster.change(|it, stamp, _| it.begin_due(stamp.wall));
    assert_eq!(cluster.pass(), [all]);
    assert_eq!(cluster.table.next_begin(), None);
}

#[test]
fn a_job_starts_only_when_nothing_defers_it() {
    let mut cluster = Cluster::new(&[2]);
    let first = cluster.submit(timed(1, 0));
    let id = cluster.after("after:1+10", 0).unwrap();
    cluster.change(|it, stamp, _| it.hold(stamp, id, true));
    assert_eq!(cluster.pass(), [first]);
    assert_eq!(
        cluster.table.next_begin(),
        Some(Timestamp(0).after(minutes(10)))
    );
    cluster.now = minutes(10);
    cluster.change(|it, stamp, _| it.begin_due(stamp.wall));
    assert_eq!(cluster.pass(), []);
    cluster.change(|it, stamp, _| {
        it.set_queue_state("all", QueueState::Stopped);
        it.hold(stamp, id, false)
    });
    assert_eq!(cluster.pass(), []);
    cluster.change(|it, _, _| it.set_queue_state("all", QueueState::Draining));
    assert!(cluster.refusal(timed(1, 0)).contains("draining"));
    assert_eq!(cluster.pass(), [id]);
}

#[test]
fn a_change_takes_whole_or_not_at_all_and_voids_an_earlier_placement() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster.after("", 2).unwrap();
    let members = [2, 3].map(JobId);
    let stale = cluster.plan();
    let nodes = |count| Amendment {
        nodes: Some((count, None)),
        ..Amendment::default()
    };
    assert!(
        cluster
            .amend(&members, nodes(3))
            .unwrap_err()
            .contains("3 nodes")
    );
    cluster.amend(&members[..1], nodes(2)).unwrap();
    cluster.prepare(&stale[0]);
    assert_eq!(cluster.pass(), members[..1]);
    assert_eq!(cluster.layout(members[0]).len(), 2);

    assert!(
        cluster
            .amend(&members[..1], nodes(1))
            .unwrap_err()
            .contains("only while it is pending")
    );
    let time_limit = Some(TimeLimit::Of(minutes(3)));
    cluster
        .amend(
            &members,
            Amendment {
                time_limit,
                ..Amendment::default()
            },
        )
        .unwrap();
    assert_eq!(cluster.forecast().starts[&members[1]], minutes(3));
    assert_eq!(
        cluster
            .job(members[0])
            .attempt()
            .unwrap()
            .directive
            .time_limit,
        Some(minutes(3))
    );

    let follower = cluster.after("afterok:1", 0).unwrap();
    let dependency = Some(format!("afterany:{follower}").parse().unwrap());
    let circle = cluster.amend(
        &members[1..],
        Amendment {
            dependency,
            ..Amendment::default()
        },
    );
    assert_eq!(circle, Err("job 3 would wait for itself".into()));
}

#[test]
fn a_table_that_is_read_back_has_its_queue_and_one_that_is_emptied_has_nothing() {
    let encode = |table: &JobTable| {
        let mut bytes = Vec::new();
        ciborium::into_writer(table, &mut bytes).unwrap();
        bytes
    };
    let sizes = [100, 1000].map(|members| {
        let mut cluster = Cluster::new(&[1]);
        cluster.after("", members).unwrap();
        let late = cluster.after("afterany:1", 0).unwrap();
        cluster
            .amend(
                &[JobId(9)],
                Amendment {
                    nice: Some(-1),
                    ..Amendment::default()
                },
            )
            .unwrap();
        cluster.table = ciborium::from_reader(&encode(&cluster.table)[..]).unwrap();
        assert_eq!(cluster.pass(), [JobId(9)]);
        cluster.finish(JobId(9), 0);
        (2..=late.0).rev().for_each(|id| cluster.cancel(JobId(id)));
        let arrays = std::iter::from_fn(|| cluster.table.retire()).filter_map(|it| it.array);
        assert!(
            arrays
                .map(|it| (it.members(), it.has_completed))
                .eq([(2..late.0, false)])
        );
        encode(&cluster.table).len()
    });
    assert!(
        sizes[1] <= sizes[0] + 1,
        "only the last id is longer: {sizes:?}"
    );
}
