//! Heterogeneous jobs and extensions.

use banyan_sched::*;

use crate::account_edits::{account, member, terms};
use crate::cluster::*;

fn heterogeneous(cluster: &mut Cluster, specs: [JobSpec; 2]) -> Result<[JobId; 2], String> {
    let [spec, other] = specs.map(scripted);
    let primary = cluster.try_submit(Submission {
        spec,
        components: vec![other],
        ..Submission::default()
    })?;
    Ok([primary, JobId(primary.0 + 1)])
}

fn wide(cpus_per_task: u32) -> JobSpec {
    job(ResourceRequest {
        cpus_per_task,
        ..ResourceRequest::default()
    })
}

fn extend(cluster: &mut Cluster, primary: JobId, nodes: u32) -> Result<JobId, String> {
    let spec = cluster
        .table
        .get(primary)
        .unwrap()
        .1
        .spec
        .extension(primary, nodes, [1, 1]);
    cluster.try_submit(Submission {
        spec,
        ..Submission::default()
    })
}

fn is_dismissed(cluster: &Cluster, job: JobId) -> bool {
    cluster
        .job(job)
        .attempt()
        .unwrap()
        .desired_state
        .is_subinstance_over
}

#[test]
fn components_wait_for_one_slot_start_together_and_end_as_their_primary() {
    let mut cluster = Cluster::new(&[4, 1]);
    let refusal = heterogeneous(&mut cluster, [wide(2), wide(2)]).unwrap_err();
    assert!(refusal.contains("nodes of its own") && cluster.table.pending().len() == 0);
    let blocker = cluster.submit(JobSpec {
        time_limit: TimeLimit::Of(minutes(10)),
        ..wide(4)
    });
    let [primary, component] = heterogeneous(&mut cluster, [timed(1, 30), wide(3)]).unwrap();
    let [_, short] = [11, 10].map(|limit| cluster.submit(timed(1, limit)));
    assert_eq!(cluster.pass(), [blocker, short]);
    [blocker, short]
        .into_iter()
        .for_each(|job| cluster.finish(job, 0));
    let placement = cluster.plan().remove(0);
    cluster.prepare(&placement);
    cluster.complete_launch(primary);
    assert_eq!(cluster.state(primary), JobState::Starting);
    cluster.complete_launch(component);
    assert_eq!(
        [primary, component].map(|job| cluster.layout(job)),
        [[(1, 1)], [(0, 1)]]
    );
    cluster.finish(primary, 3);
    assert!(is_dismissed(&cluster, component));
    cluster.finish(component, 0);
    assert_eq!(cluster.state(component), JobState::Failed);
}

#[test]
fn a_component_that_loses_a_node_requeues_the_whole_job_and_a_cancel_ends_it() {
    let mut cluster = Cluster::new(&[1, 1]);
    let jobs @ [primary, component] =
        heterogeneous(&mut cluster, [timed(1, 30), timed(1, 0)]).unwrap();
    cluster.pass();
    cluster.end(component, 1, lost());
    assert!(cluster.job(primary).attempt().unwrap().desired_state.stop);
    cluster.finish(primary, 0);
    assert_eq!(jobs.map(|job| cluster.state(job)), [JobState::Pending; 2]);
    let placement = cluster.plan().remove(0);
    cluster.prepare(&placement);
    cluster.change(|table, stamp, _| {
        table.end_with_cause(stamp, component, EndCause::Cancelled, "asked".into())
    });
    assert_eq!(jobs.map(|job| cluster.state(job)), [JobState::Cancelled; 2]);
}

#[test]
fn an_extension_waits_its_turn_gets_other_nodes_and_ends_with_its_primary() {
    let mut cluster = Cluster::new(&[2, 1, 1, 1]);
    cluster.rules.partitions[0].max_nodes = Some(3);
    let primary = cluster.submit(scripted(timed(1, 30)));
    assert!(
        extend(&mut cluster, primary, 1)
            .unwrap_err()
            .contains("is not running")
    );
    let other = cluster.submit(job(request(None, None, Some("n[1-3]"))));
    cluster.pass();
    assert!(
        extend(&mut cluster, primary, 3)
            .unwrap_err()
            .contains("cannot grow to 4 nodes")
    );
    let [first, second] = [(); 2].map(|()| extend(&mut cluster, primary, 1).unwrap());
    assert!(extend(&mut cluster, primary, 1).is_err() && cluster.pass().is_empty());
    cluster.advance(minutes(10));
    cluster.finish(other, 0);
    assert_eq!(cluster.pass(), [first, second]);
    assert_eq!(
        [first, second].map(|job| cluster.layout(job)),
        [[(1, 1)], [(2, 1)]]
    );
    assert_eq!(cluster.job(first).time_left(cluster.now), Some(minutes(20)));
    cluster.finish(second, 0);
    let unstarted = extend(&mut cluster, primary, 1).unwrap();
    cluster.finish(primary, 0);
    assert!(is_dismissed(&cluster, first) && cluster.state(unstarted) == JobState::Cancelled);
}

#[test]
fn a_lost_node_is_counted_for_replacement_only_on_request() {
    let mut cluster = Cluster::new(&[2, 2]);
    let jobs = [false, true].map(|replaces_nodes| {
        let resilience = Resilience {
            tolerate: Tolerate::All,
            replaces_nodes,
            ..Resilience::default()
        };
        cluster.submit(scripted(JobSpec {
            resilience,
            ..timed(2, 30)
        }))
    });
    cluster.pass();
    jobs.into_iter().for_each(|job| cluster.end(job, 1, lost()));
    assert_eq!(cluster.table.take_replacements(), [(jobs[1], 1)]);
}

#[test]
fn a_cancelled_component_ends_without_waiting_again() {
    let mut cluster = Cluster::new(&[1, 1]);
    let [primary, component] = heterogeneous(&mut cluster, [timed(1, 5), timed(1, 5)]).unwrap();
    cluster.pass();
    cluster.change(|table, stamp, _| {
        table.end_with_cause(stamp, component, EndCause::Cancelled, "asked".into())
    });
    for job in [component, primary] {
        cluster.finish(job, 0);
        assert_eq!(cluster.state(job), JobState::Cancelled);
        assert!(cluster.job(job).last_start().is_some());
    }
}

#[test]
fn the_licences_of_all_components_count_together() {
    let rules = Rules {
        licenses: [("l".into(), 3)].into(),
        ..Rules::default()
    };
    let mut cluster = Cluster::with_hardware(rules, [1, 1, 1].map(hardware));
    let licensed = |count, limit| {
        let mut spec = timed(1, limit);
        spec.request.licenses.push(gres("l", count));
        spec
    };
    let refusal = heterogeneous(&mut cluster, [licensed(2, 5), licensed(2, 5)]).unwrap_err();
    assert!(
        refusal.contains("more licences than there are"),
        "{refusal}"
    );
    let holder = cluster.submit(licensed(2, 10));
    heterogeneous(&mut cluster, [licensed(1, 5), licensed(1, 5)]).unwrap();
    let short = cluster.submit(timed(1, 10));
    assert_eq!(
        cluster.pass(),
        [holder, short],
        "the slot begins when the licences are free"
    );
}

#[test]
fn a_job_that_ends_with_a_recurring_reservation_grows_in_it() {
    let mut cluster = Cluster::new(&[1, 1]);
    let mut course = reservation("course", ReservedNodes::All, 0, 30);
    course.times.recurrence = Some(Recurrence::Hourly);
    cluster.reserve(course).unwrap();
    cluster.advance(minutes(1));
    cluster.uid = 2;
    let mut spec = scripted(timed(1, 0));
    spec.request.refinements.reservation = Some("course".into());
    let primary = cluster.submit(spec);
    assert_eq!(cluster.pass(), [primary]);
    let extension = extend(&mut cluster, primary, 1).unwrap();
    assert_eq!(cluster.pass(), [extension]);
}

#[test]
fn components_count_together_for_a_limit_and_block_nobody_while_they_wait_for_it() {
    let mut cluster = Cluster::with_rules(
        Rules {
            policy: Policy::Fcfs,
            ..Rules::default()
        },
        &[3, 3, 3],
    );
    cluster.edit(&[
        account("lab", terms("group_cpus=5")),
        member(1, "lab", terms("")),
    ]);
    let refusal = heterogeneous(&mut cluster, [wide(3), wide(3)]).unwrap_err();
    assert!(
        refusal.contains("group_cpus=5") && refusal.contains("needs 6"),
        "{refusal}"
    );
    let running = cluster.submit(wide(2));
    assert_eq!(cluster.pass(), [running]);
    heterogeneous(&mut cluster, [wide(2), wide(2)]).unwrap();
    let later = cluster.submit(wide(1));
    assert_eq!(cluster.pass(), [later]);
    cluster.edit(&[
        account("other", terms("job_cpus=3")),
        member(2, "other", terms("")),
    ]);
    cluster.uid = 2;
    let refusal = heterogeneous(&mut cluster, [wide(2), wide(2)]).unwrap_err();
    assert!(refusal.contains("job_cpus=3"), "{refusal}");
}

#[test]
fn a_group_is_suspended_only_if_each_of_its_jobs_can_be() {
    let mut cluster = Cluster::new(&[1, 1]);
    let mut private = wide(1);
    private.request.refinements.owner = Some(1);
    let [primary, _] = heterogeneous(&mut cluster, [wide(1), private]).unwrap();
    cluster.pass();
    let suspended = cluster.change(|table, stamp, _| table.suspend(stamp, primary, "asked".into()));
    assert_eq!(suspended, Err(SuspendRefusal::Unsupported));
}

#[test]
fn many_waiting_heterogeneous_jobs_keep_no_job_off_free_cores() {
    let mut cores = vec![1; 2000];
    cores[0] = 4;
    let mut cluster = Cluster::new(&cores);
    cluster.submit(JobSpec {
        time_limit: TimeLimit::Of(minutes(10)),
        ..wide(4)
    });
    cluster.pass();
    for _ in 0..300 {
        heterogeneous(&mut cluster, [timed(1, 30), wide(4)]).unwrap();
    }
    let short = cluster.submit(timed(1, 1));
    assert_eq!(cluster.pass(), [short]);
}
