//! Short jobs, which nodes are granted before they have a core for them.

use banyan_api::message::{Change, Request};
use banyan_node::hooks::HookKind;
use banyan_node::protocol::rank_of;
use banyan_sched::{Amendment, JobId, JobKind, JobState};
use banyan_simnet::{Ailment, Config, Job, Net, Program, Verdict, millis, name_of, secs};

use crate::upgrades::{old_instance, upgrade};
use crate::{error_of, workers};

const CORES: usize = 2;
const SIGCONT: u8 = 18;

fn instance(nodes: usize) -> Verdict<Net> {
    Net::booted_with(Config {
        cores: CORES as u32,
        hook_time: Some(millis(1)),
        ..Config::new(nodes, 2)
    })
}

fn array(members: u32, length: std::time::Duration) -> Job {
    Job {
        array: Some(members),
        ..Job::of(Program::lasting(length, 0))
    }
}

fn count_ahead(net: &Net) -> usize {
    let state = net.inspect(net.root()).unwrap().state.unwrap();
    state.jobs.running().filter(|it| it.is_ahead).count()
}

/// Submits short jobs, and returns when the nodes have far more of them than cores.
fn flood(net: &mut Net, members: u32) -> Verdict<JobId> {
    let id = net.submit(array(members, millis(10)))?;
    net.run_until(secs(2), "jobs are granted ahead", |net| {
        count_ahead(net) > 10 * CORES * net.all().len()
    })?;
    Ok(id)
}

#[test]
fn a_long_job_among_them_sends_the_rest_back_and_costs_none_an_attempt() -> Verdict {
    let mut net = instance(1)?;
    flood(&mut net, 150)?;
    net.submit(array(2, secs(10)))?;
    let last = net.submit(array(20, millis(10)))?;
    net.run_for(secs(5))?;
    let running = net
        .jobs(false)?
        .into_iter()
        .filter(|it| it.state == JobState::Running);
    assert_eq!(running.count(), CORES);
    net.wait(last)?;
    let changes = net.changes(0)?.into_iter().map(|change| change.state);
    let count = |state| changes.clone().filter(|&other| other == state).count();
    assert!(
        count(JobState::Starting) > net.tasks_started(),
        "none came back"
    );
    assert_eq!(count(JobState::Running), net.tasks_started());
    assert!(
        net.jobs(true)?
            .iter()
            .all(|it| (it.state, it.attempt) == (JobState::Completed, 1))
    );
    net.audit()
}

/// Both cores run long jobs, and the job that is returned waits on the node behind them.
fn queue_one_on_the_node(net: &mut Net) -> Verdict<JobId> {
    flood(net, 150)?;
    net.submit(array(CORES as u32, secs(10)))?;
    let queued = net.submit(Job::of(Program::lasting(millis(10), 0)))?;
    net.run_until(secs(2), "only it and the long jobs are left", |net| {
        count_ahead(net) == CORES + 1
    })?;
    net.run_for(millis(300))?;
    Ok(queued)
}

#[test]
fn one_that_has_not_begun_is_not_running_takes_no_signal_and_meets_no_dependency() -> Verdict {
    let mut net = instance(1)?;
    let queued = queue_one_on_the_node(&mut net)?;
    let states = Vec::from_iter(net.jobs(false)?.iter().map(|job| job.state));
    assert_eq!(
        states,
        [JobState::Running, JobState::Running, JobState::Starting]
    );
    assert_eq!(net.show(queued)?.info.start_time, None);

    let follower = net.submit(Job {
        is_held: true,
        ..Job::default()
    })?;
    net.change(Change::Amend {
        jobs: vec![follower.into()],
        amendment: Box::new(Amendment {
            dependency: Some(format!("after:{queued}").parse().unwrap()),
            ..Amendment::default()
        }),
    })?;
    net.change(Change::Hold {
        jobs: vec![follower.into()],
        is_held: false,
    })?;
    assert!(net.show(follower)?.dependency.is_some());
    let (jobs, signal) = (vec![queued.into()], SIGCONT.into());
    let command = net.begin(&[0], Request::Change(Change::Signal { jobs, signal }));
    assert!(
        error_of(&mut net, command)?
            .message
            .contains("is not running")
    );

    let [queued, follower] = [net.wait(queued)?, net.wait(follower)?];
    assert_eq!((queued.state, queued.attempt), (JobState::Completed, 1));
    assert!(follower.start_time >= queued.start_time);
    net.audit()
}

#[test]
fn an_older_keeper_is_granted_none() -> Verdict {
    let mut net = old_instance(Config::new(4, 2))?;
    let old = workers(&net)[0];
    for voter in net.voters() {
        upgrade(&mut net, voter)?;
    }
    net.submit(array(2000, millis(10)))?;
    net.run_for(millis(700))?;
    let state = net.inspect(net.root()).unwrap().state.unwrap();
    let names = state
        .jobs
        .nodes_ahead()
        .map(|node| state.nodes.name(rank_of(node)));
    let names = Vec::from_iter(names);
    assert!(
        names.len() == 3 && !names.contains(&&*name_of(old)),
        "{names:?}"
    );
    Ok(())
}

#[test]
fn an_urgent_job_passes_those_that_have_not_begun() -> Verdict {
    let mut net = instance(2)?;
    flood(&mut net, 600)?;
    let (before, mut urgent) = (net.tasks_started(), Job::of(Program::default()).across(2));
    (urgent.nice, urgent.shape.cpus_per_task) = (-1, CORES as u32);
    net.run(urgent)?;
    let passed = net.tasks_started() - before;
    assert!(passed <= 8 * CORES, "{passed} tasks have started meanwhile");
    net.audit()
}

#[test]
fn a_cancel_stops_those_that_have_not_begun() -> Verdict {
    let mut net = instance(2)?;
    let id = flood(&mut net, 600)?;
    net.change(Change::Cancel(vec![id.into()]))?;
    let started = net.tasks_started();
    net.wait(id)?;
    assert!(net.tasks_started() <= started + 2 * CORES);
    net.audit()
}

#[test]
fn no_fault_of_a_node_fails_one() -> Verdict {
    for ailment in [
        None,
        Some(Ailment::Failing(HookKind::Prolog)),
        Some(Ailment::Unmounted),
    ] {
        let mut net = instance(4)?;
        let (id, node) = (flood(&mut net, 1000)?, workers(&net)[0]);
        match ailment {
            None => net.kill_keeper(node),
            _ => net.set_ailment(node, ailment),
        }
        assert_eq!(net.wait(id)?.state, JobState::Completed, "{ailment:?}");
    }
    Ok(())
}

#[test]
fn jobs_that_must_start_at_most_once_are_not_among_them() -> Verdict {
    let mut net = instance(1)?;
    net.submit(Job {
        kind: JobKind::Background { requeue: false },
        ..array(200, millis(10))
    })?;
    net.run_for(millis(600))?;
    assert!(net.tasks_started() > 20 && count_ahead(&net) == 0);
    Ok(())
}
