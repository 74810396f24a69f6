//! Which reports of its children a parent accepts.

use banyan_sched::*;

use crate::cluster::{Cluster, exited, gpus, hardware, job, minutes, request};

const EAST: LinkId = LinkId(1);
const WEST: LinkId = LinkId(2);

/// Submits a job and delegates it to `link`.
fn delegate(cluster: &mut Cluster, link: LinkId) -> (JobId, DelegationId) {
    let id = cluster.submit(job(request(Some(1), None, None)));
    (id, delegate_pending(cluster, id, link))
}

fn delegate_pending(cluster: &mut Cluster, id: JobId, link: LinkId) -> DelegationId {
    let part = Part {
        link,
        prefix: format!("c{}/", link.0),
        weight: 1,
        positions: Vec::new(),
        is_ready: false,
    };
    let plan = DelegationPlan {
        size: JobSize::default(),
        jobs: id.0..id.0 + 1,
        update_id: cluster.job(id).update_id,
        partition: 0,
        parts: vec![PartPlan {
            part,
            request: None,
            inventory_version: None,
        }],
        layout: None,
    };
    let rules = cluster.rules.clone();
    cluster.change(|table, stamp, _| {
        table.apply_delegation_action(stamp, &rules, DelegationAction::Delegate(plan))
    });
    cluster.job(id).delegation().unwrap()
}

/// Delivers a report that claims to cover far more members than any delegation has.
fn report(cluster: &mut Cluster, from: LinkId, delegation_id: DelegationId, job_report: JobReport) {
    cluster.change(|table, stamp, _| {
        table.handle_report(
            stamp,
            from,
            &JobBatch::all(delegation_id, u32::MAX, job_report),
        )
    });
}

fn placed(nodelist: &str, tasks: &[u32]) -> JobReport {
    JobReport::Placed(NamedLayout {
        nodelist: nodelist.into(),
        tasks: tasks.into(),
    })
}

#[test]
fn a_child_can_report_only_on_jobs_delegated_to_it() {
    let mut cluster = Cluster::new(&[4]);
    let (east, east_delegation) = delegate(&mut cluster, EAST);
    let (west, west_delegation) = delegate(&mut cluster, WEST);
    let own = cluster.submit(job(request(Some(1), None, None)));
    cluster.pass();
    report(&mut cluster, WEST, west_delegation, placed("n0", &[1]));
    for delegation_id in [
        west_delegation,
        DelegationId(0),
        DelegationId(3),
        east_delegation,
    ] {
        report(&mut cluster, EAST, delegation_id, placed("n0", &[1]));
        report(
            &mut cluster,
            EAST,
            delegation_id,
            JobReport::Ended(exited(0)),
        );
    }
    assert_eq!(
        [east, west, own].map(|id| cluster.job(id).state()),
        [JobState::Completed, JobState::Running, JobState::Running]
    );
}

#[test]
fn a_delegated_attempt_is_recorded_with_its_nodes_but_no_resources() {
    let mut cluster = Cluster::new(&[4]);
    let (id, delegation_id) = delegate(&mut cluster, EAST);
    report(&mut cluster, EAST, delegation_id, placed("n[0-1]", &[1, 1]));
    report(
        &mut cluster,
        EAST,
        delegation_id,
        JobReport::Ended(exited(3)),
    );
    let [record] = &cluster.job(id).records[..] else {
        panic!("the job has had one attempt")
    };
    assert_eq!(
        (record.nodes, &*record.nodelist, record.cores, record.exit),
        (2, "c1/n[0-1]", 0, Some(Exit::Code(3)))
    );
}

#[test]
fn a_child_cannot_claim_the_nodes_of_others() {
    let mut cluster = Cluster::new(&[4]);
    let (id, delegation_id) = delegate(&mut cluster, EAST);
    report(
        &mut cluster,
        EAST,
        delegation_id,
        placed("n0,c2/n0", &[1, 1]),
    );
    assert_eq!(
        cluster.job(id).attempt().unwrap().nodelist,
        "c1/n0,c1/c2/n0"
    );
    assert!(cluster.is_idle());
}

#[test]
fn a_malformed_placement_fails_only_its_job() {
    let mut cluster = Cluster::new(&[4]);
    for job_report in [
        placed("n[0-999999999999]", &[1]),
        placed("n0", &[0]),
        placed("n0", &[1, 1]),
        placed("", &[]),
        placed("n\x1b", &[1]),
    ] {
        let (id, delegation_id) = delegate(&mut cluster, EAST);
        report(&mut cluster, EAST, delegation_id, job_report.clone());
        assert_eq!(cluster.job(id).state(), JobState::Failed, "{job_report:?}");
    }
}

#[test]
fn a_child_is_sent_the_wording_of_a_reason() {
    let mut cluster = Cluster::new(&[4]);
    let (id, delegation_id) = delegate(&mut cluster, EAST);
    report(&mut cluster, EAST, delegation_id, placed("n0", &[1]));
    let (stamp, reason) = (cluster.stamp(), cluster.table.reason(JobFact::Shutdown));
    (cluster.table).end_with_cause(stamp, id, EndCause::Cancelled, reason);
    let Some((EAST, JobMessage::Command(batch))) = cluster.table.take_messages().pop() else {
        panic!("the child must be told to stop the job")
    };
    let text = "the instance was shut down".into();
    assert_eq!(batch.payload, JobCommand::Stop(EndCause::Cancelled, text));
}

/// Queues a job from the parent at `EAST`, or a part of one.
fn accept(cluster: &mut Cluster, delegation: u64, is_part: bool) -> JobId {
    cluster.submit(remote_job(delegation, is_part))
}

fn remote_job(delegation: u64, is_part: bool) -> JobSpec {
    let span = is_part.then(|| JobSpan {
        whole: NamedLayout {
            nodelist: "c1/n0,c2/n0".into(),
            tasks: vec![1, 1],
        },
        positions: vec![0],
        nonce: 0,
    });
    let origin = RemoteOrigin {
        link: EAST,
        delegation: DelegationId(delegation),
        first: AttemptId {
            job: JobId(delegation),
            number: 1,
        },
        array: None,
        submitted: None,
        first_step: 0,
        prefix: "c1/".into(),
        needs_approval: false,
        takes_requeue: true,
        span,
    };
    JobSpec {
        remote_origin: Some(origin.into()),
        ..job(request(Some(1), None, None))
    }
}

#[test]
fn a_deadline_cuts_the_limit_of_a_delegated_job_in_the_parent_and_in_the_child() {
    let with_deadline = |mut spec: JobSpec| {
        spec.start_limits.deadline = Some(Timestamp(0).after(minutes(5)));
        spec
    };
    let limit = |cluster: &Cluster, id| cluster.job(id).attempt().unwrap().desired_state.time_limit;
    let mut parent = Cluster::new(&[1]);
    let id = parent.submit(with_deadline(job(request(Some(1), None, None))));
    let delegation = delegate_pending(&mut parent, id, EAST);
    report(&mut parent, EAST, delegation, placed("n0", &[1]));
    assert_eq!(limit(&parent, id), Some(minutes(5)));

    let mut child = Cluster::new(&[1]);
    let id = child.submit(with_deadline(remote_job(1, false)));
    child.pass();
    for (asked, expected) in [(3, 3), (8, 5)] {
        let batch = JobBatch::all(
            DelegationId(1),
            1,
            JobCommand::SetTimeLimit(Some(minutes(asked))),
        );
        child.change(|table, stamp, catalog| {
            table.handle_command(stamp, &Rules::default(), catalog, EAST, &batch)
        });
        assert_eq!(limit(&child, id), Some(minutes(expected)));
    }
}

#[test]
fn repeated_requeues_of_a_remote_job_reach_the_parent_once() {
    let mut cluster = Cluster::new(&[1]);
    let id = accept(&mut cluster, 1, false);
    cluster.pass();
    cluster.table.take_messages();
    let sent = [false, false, true, true, false].map(|is_held| {
        let stamp = cluster.stamp();
        cluster
            .table
            .requeue(stamp, id, "asked".into(), is_held)
            .unwrap();
        cluster.table.take_messages().len()
    });
    assert_eq!(sent, [1, 0, 1, 0, 0]);
}

#[test]
fn each_part_of_an_exclusive_job_asks_for_the_gpus_that_its_tasks_imply() {
    let node = Hardware {
        gpus: 4,
        ..hardware(2)
    };
    let mut cluster = Cluster::with_hardware(Rules::default(), [node.clone(), node]);
    let mut spec = job(request(Some(2), Some(4), None));
    (spec.request.gpus, spec.request.sharing) = (gpus(2, Per::Job), Sharing::Exclusive);
    spec.request.refinements.tasks_per_gpu = Some(2);
    cluster.submit(spec);
    let as_child = |(link, mut node): (LinkId, Node)| {
        let prefix = format!("c{}/", link.0);
        std::sync::Arc::make_mut(&mut node.profile)
            .name
            .insert_str(0, &prefix);
        Target {
            link,
            prefix,
            nodes: vec![node],
            inventory_version: None,
            queued: Some(0),
        }
    };
    let targets = Vec::from_iter([EAST, WEST].into_iter().zip(cluster.nodes()).map(as_child));
    let input = PlanInput {
        now: cluster.stamp(),
        rules: &cluster.rules,
        table: &cluster.table,
        blocked: &Default::default(),
    };
    let (actions, _) = plan_delegations(&input, targets.iter());
    let [DelegationAction::Delegate(plan)] = &actions[..] else {
        panic!("the job must be split: {actions:?}")
    };
    let checks = plan
        .parts
        .iter()
        .map(|part| part.request.as_ref().unwrap().check());
    assert_eq!(Vec::from_iter(checks), [Ok(()), Ok(())]);
}

#[test]
fn a_part_overtakes_the_parents_other_jobs_but_not_its_earlier_parts() {
    let mut cluster = Cluster::new(&[3]);
    let other = accept(&mut cluster, 1, false);
    let [first, second] = [2, 3].map(|delegation| accept(&mut cluster, delegation, true));
    let order = Vec::from_iter(cluster.plan().iter().map(|placement| placement.job));
    assert_eq!(order, [first, second, other]);
}

#[test]
fn an_updated_part_stays_ahead_of_the_parents_other_jobs() {
    let mut cluster = Cluster::new(&[1]);
    accept(&mut cluster, 1, false);
    let part = accept(&mut cluster, 2, true);
    let time_limit = Some(Some(minutes(1)).into());
    cluster
        .update(
            &[part],
            JobUpdate {
                time_limit,
                ..JobUpdate::default()
            },
        )
        .unwrap();
    assert_eq!(cluster.plan()[0].job, part);
}

#[test]
fn a_jobs_launch_failures_add_up_as_it_moves_between_children() {
    let mut cluster = Cluster::new(&[1]);
    let id = cluster.submit(job(request(Some(1), None, None)));
    for link in [EAST, WEST].repeat(4) {
        assert_eq!(cluster.job(id).state(), JobState::Pending);
        let delegation_id = delegate_pending(&mut cluster, id, link);
        let fault = JobReport::Event(Event::Replace("n0: its prolog failed".into()));
        report(&mut cluster, link, delegation_id, fault);
        report(&mut cluster, link, delegation_id, JobReport::Returned(None));
    }
    let Phase::Ended(outcome) = &cluster.job(id).phase else {
        panic!("eight failures end a job of one node")
    };
    assert_eq!(outcome.cause, Some(FailureCause::Launch));
    let reason = outcome.reason.as_ref().unwrap().to_string();
    assert_eq!(reason, "c2: n0: its prolog failed");
}

#[test]
fn nodes_that_children_lose_or_do_not_need_are_no_launch_failures() {
    let mut cluster = Cluster::new(&[1]);
    let id = cluster.submit(job(request(Some(1), None, None)));
    let reason = |fact| JobReason::new(fact, ClusterVersion::V2);
    for link in [EAST, WEST].repeat(8) {
        let delegation_id = delegate_pending(&mut cluster, id, link);
        for fact in [
            JobFact::CandidateLost(NodeLoss::Down),
            JobFact::CandidateSilent,
            JobFact::CandidateNotNeeded,
        ] {
            let event = Event::Replace(reason(JobFact::At("n0".into(), reason(fact))));
            report(&mut cluster, link, delegation_id, JobReport::Event(event));
        }
        report(&mut cluster, link, delegation_id, JobReport::Returned(None));
        assert_eq!(cluster.job(id).state(), JobState::Pending);
    }
}

#[test]
fn a_parents_job_gets_whole_nodes_even_where_all_other_jobs_share_cores() {
    let mut rules = Rules::default();
    rules.partitions[0].sharing = SharingLevel::Always(2);
    let (mut cluster, mut spec) = (Cluster::with_rules(rules, &[2]), remote_job(1, false));
    spec.request.sharing = Sharing::Exclusive;
    let id = cluster.submit(spec);
    cluster.submit(JobSpec::default());
    assert_eq!(cluster.pass(), [id]);
}
