//! Dependencies, holds, updates, and the retiring of ended jobs.

use banyan_sched::*;

use crate::cluster::*;

impl Cluster {
    fn submit_with_dependency(&mut self, dependency: &str, members: u32) -> Result<JobId, String> {
        self.try_submit(Submission {
            array: (members > 0).then(|| (0..members).collect()),
            deferral: Deferral {
                dependency: Some(dependency.parse()?),
                ..Deferral::default()
            },
            ..Submission::default()
        })
    }

    pub fn update(&mut self, jobs: &[JobId], job_update: JobUpdate) -> Result<(), String> {
        let (rules, nodes) = (self.rules.clone(), self.nodes());
        self.change(|table, stamp, _| {
            table.update(
                stamp,
                &mut Admission::new(&rules, &nodes, table.accounts()),
                &NoHistory,
                jobs,
                &job_update,
            )
        })
    }

    pub fn cancel(&mut self, id: JobId) {
        self.change(|table, stamp, _| {
            table.end_with_cause(stamp, id, EndCause::Cancelled, "by the test".into())
        });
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
    let resolve = |name: &str| cluster.table.resolve(&NoHistory, name.parse().unwrap());
    assert_eq!(
        ["1", "1_5", "3"].map(resolve),
        [Some(2..5), Some(3..4), Some(3..4)]
    );
    assert_eq!(["1_4", "3_5", "5"].map(resolve), [None, None, None]);
    assert_eq!(cluster.submit(timed(1, 0)), JobId(5));
}

#[test]
fn a_dependency_has_the_same_result_before_and_after_its_jobs_end() {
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
    for ((dependency, runs), is_early) in cases
        .into_iter()
        .flat_map(|case| [(case, true), (case, false)])
    {
        let mut cluster = Cluster::new(&[8]);
        for members in [0, 0, 2] {
            cluster.submit_with_dependency("", members).unwrap();
        }
        let early = is_early.then(|| cluster.submit_with_dependency(dependency, 0).unwrap());
        assert_eq!(
            cluster.pass().len(),
            4 + usize::from(is_early && dependency == "after:2")
        );
        for (id, code) in [(1, 0), (2, 1), (4, 0), (5, 1)] {
            cluster.finish(JobId(id), code);
        }
        let id = early.unwrap_or_else(|| cluster.submit_with_dependency(dependency, 0).unwrap());
        cluster.pass();
        match &cluster.job(id).phase {
            Phase::Ended(outcome) => assert!(
                !runs && outcome.cause == Some(FailureCause::Dependency),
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
        cluster
            .submit_with_dependency(&format!("afterok:{before}"), 0)
            .unwrap()
    });
    cluster.cancel(first);
    assert_eq!(cluster.job(last).state(), JobState::Failed);
}

#[test]
fn singletons_run_one_at_a_time_and_aftercorr_pairs_members() {
    let mut cluster = Cluster::new(&[8]);
    let singletons = [(); 3].map(|()| cluster.submit_with_dependency("singleton", 0).unwrap());
    assert_eq!(cluster.pass(), [singletons[0]]);
    cluster.cancel(singletons[1]);
    assert_eq!(cluster.pass(), []);
    cluster.finish(singletons[0], 1);
    assert_eq!(cluster.pass(), [singletons[2]]);

    assert_eq!(
        [
            cluster.submit_with_dependency("", 2),
            cluster.submit_with_dependency("aftercorr:4", 2)
        ],
        [Ok(JobId(4)), Ok(JobId(7))]
    );
    assert_eq!(cluster.pass(), [5, 6].map(JobId));
    cluster.finish(JobId(6), 0);
    assert_eq!(cluster.pass(), [JobId(9)]);
    assert!(
        cluster
            .submit_with_dependency("aftercorr:1", 2)
            .unwrap_err()
            .contains("follows another array")
    );
    assert!(
        cluster
            .submit_with_dependency("afterok:99", 0)
            .unwrap_err()
            .contains("no job 99")
    );
}

#[test]
fn aftercorr_is_not_met_by_a_failed_member_that_has_been_forgotten() {
    let mut cluster = Cluster::new(&[8]);
    cluster.submit_with_dependency("", 2).unwrap();
    let members = cluster.pass();
    cluster.finish(members[0], 1);
    cluster.retire_all();
    let array = cluster.submit_with_dependency("aftercorr:1", 2).unwrap();
    let states = [1, 2].map(|offset| cluster.job(JobId(array.0 + offset)).state());
    assert_eq!(states, [JobState::Failed, JobState::Pending]);
}

#[test]
fn a_singleton_uses_current_names_and_cannot_form_a_cycle() {
    let mut cluster = Cluster::new(&[8]);
    let named = |name: &str| JobUpdate {
        name: Some(name.into()),
        ..JobUpdate::default()
    };
    let after = |text: &str| JobUpdate {
        dependency: text.parse().ok(),
        ..JobUpdate::default()
    };
    let jobs = [(); 3].map(|()| cluster.submit(timed(1, 0)));
    cluster.update(&jobs[..1], after("afterany:3")).unwrap();
    assert_eq!(
        cluster.update(&jobs[2..], after("singleton")),
        Err("job 3 would wait for itself".into())
    );
    cluster.update(&jobs[..1], after("")).unwrap();
    cluster.update(&jobs[2..], after("singleton")).unwrap();
    assert_eq!(
        cluster.update(&jobs[..1], after("afterany:3")),
        Err("job 1 would wait for itself".into())
    );

    cluster.update(&jobs[..1], named("other")).unwrap();
    assert_eq!(cluster.pass(), jobs[..2]);
    cluster.finish(jobs[1], 0);
    assert_eq!(cluster.pass(), jobs[2..]);
}

#[test]
fn a_delay_is_one_condition_among_others() {
    let mut cluster = Cluster::new(&[8]);
    let [_, second] = [(); 2].map(|()| cluster.submit(timed(1, 0)));
    let [any, all, lifted] = ["after:1+60?afterok:2", "after:1+60,afterok:2", "after:1+60"]
        .map(|dependency_text| cluster.submit_with_dependency(dependency_text, 0).unwrap());
    assert_eq!(cluster.pass().len(), 2);
    cluster.finish(second, 0);
    assert_eq!(cluster.pass(), [any]);
    let dependency = Some(Dependency::default());
    cluster
        .update(
            &[lifted],
            JobUpdate {
                dependency,
                ..JobUpdate::default()
            },
        )
        .unwrap();
    assert_eq!(cluster.pass(), [lifted]);
    cluster.now = minutes(60);
    cluster.change(|table, stamp, _| table.enqueue_due_jobs(stamp.wall));
    assert_eq!(cluster.pass(), [all]);
    assert_eq!(cluster.table.next_begin_time(), None);
}

#[test]
fn a_job_starts_only_when_nothing_defers_it() {
    let mut cluster = Cluster::new(&[2]);
    let first = cluster.submit(timed(1, 0));
    let id = cluster.submit_with_dependency("after:1+10", 0).unwrap();
    cluster.change(|table, stamp, _| table.set_hold(stamp, id, true));
    assert_eq!(cluster.pass(), [first]);
    assert_eq!(
        cluster.table.next_begin_time(),
        Some(Timestamp(0).after(minutes(10)))
    );
    cluster.now = minutes(10);
    cluster.change(|table, stamp, _| table.enqueue_due_jobs(stamp.wall));
    assert_eq!(cluster.pass(), []);
    cluster.change(|table, stamp, _| {
        table.set_queue_state("all", QueueState::Stopped);
        table.set_hold(stamp, id, false)
    });
    assert_eq!(cluster.pass(), []);
    cluster.change(|table, _, _| table.set_queue_state("all", QueueState::Draining));
    assert!(cluster.refusal(timed(1, 0)).contains("draining"));
    assert_eq!(cluster.pass(), [id]);
}

#[test]
fn an_update_is_atomic_and_voids_an_earlier_placement() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster.submit_with_dependency("", 2).unwrap();
    let members = [2, 3].map(JobId);
    let stale = cluster.plan();
    let nodes = |count| JobUpdate {
        nodes: Some((count, None)),
        ..JobUpdate::default()
    };
    assert!(
        cluster
            .update(&members, nodes(3))
            .unwrap_err()
            .contains("3 nodes")
    );
    cluster.update(&members[..1], nodes(2)).unwrap();
    cluster.prepare(&stale[0]);
    assert_eq!(cluster.pass(), members[..1]);
    assert_eq!(cluster.layout(members[0]).len(), 2);

    assert!(
        cluster
            .update(&members[..1], nodes(1))
            .unwrap_err()
            .contains("only while it is pending")
    );
    let time_limit = Some(TimeLimit::Of(minutes(3)));
    cluster
        .update(
            &members,
            JobUpdate {
                time_limit,
                ..JobUpdate::default()
            },
        )
        .unwrap();
    assert_eq!(cluster.forecast().starts[&members[1]], minutes(3));
    assert_eq!(
        cluster
            .job(members[0])
            .attempt()
            .unwrap()
            .desired_state
            .time_limit,
        Some(minutes(3))
    );

    let follower = cluster.submit_with_dependency("afterok:1", 0).unwrap();
    let dependency = Some(format!("afterany:{follower}").parse().unwrap());
    let cycle = cluster.update(
        &members[1..],
        JobUpdate {
            dependency,
            ..JobUpdate::default()
        },
    );
    assert_eq!(cycle, Err("job 3 would wait for itself".into()));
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
        cluster.submit_with_dependency("", members).unwrap();
        let late = cluster.submit_with_dependency("afterany:1", 0).unwrap();
        cluster
            .update(
                &[JobId(9)],
                JobUpdate {
                    nice: Some(-1),
                    ..JobUpdate::default()
                },
            )
            .unwrap();
        cluster.table = ciborium::from_reader(&encode(&cluster.table)[..]).unwrap();
        cluster.check();
        assert_eq!(cluster.pass(), [JobId(9)]);
        cluster.finish(JobId(9), 0);
        (2..=late.0).rev().for_each(|id| cluster.cancel(JobId(id)));
        let arrays = cluster.retire_all().into_iter().filter_map(|job| job.array);
        assert!(
            arrays
                .map(|summary| (summary.members(), summary.has_completed))
                .eq([(2..late.0, false)])
        );
        encode(&cluster.table).len()
    });
    assert!(
        sizes[1] <= sizes[0] + 1,
        "only the last id is longer: {sizes:?}"
    );
}
