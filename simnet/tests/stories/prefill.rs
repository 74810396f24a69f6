//! Short jobs, which are prefilled on a node before it has a free core for them.

use banyan_api::message::{Change, Request};
use banyan_protocol::hooks::HookKind;
use banyan_sched::{JobId, JobKind, JobState, JobUpdate};
use banyan_simnet::{Config, Job, NodeFault, Program, Sim, SimResult, millis, node_name, secs};

use crate::upgrades::{old_instance, upgrade};
use crate::{error_of, workers};

const CORES: usize = 2;
const SIGCONT: u8 = 18;

fn booted(nodes: usize) -> SimResult<Sim> {
    Sim::booted_with(Config {
        cores: CORES as u32,
        hook_time: Some(millis(1)),
        ..Config::new(nodes, 2)
    })
}

fn array(members: u32, length: std::time::Duration) -> Job {
    Job {
        array_size: Some(members),
        ..Job::of(Program::lasting(length, 0))
    }
}

fn count_prefilled(sim: &Sim) -> usize {
    let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
    state
        .jobs()
        .running()
        .filter(|attempt| attempt.is_prefilled)
        .count()
}

/// Submits short jobs, and returns when the nodes have far more of them than cores.
fn flood(sim: &mut Sim, members: u32) -> SimResult<JobId> {
    let id = sim.submit(array(members, millis(10)))?;
    sim.run_until(secs(2), "jobs are granted ahead", |sim| {
        count_prefilled(sim) > 10 * CORES * sim.all_nodes().len()
    })?;
    Ok(id)
}

#[test]
fn a_long_job_retracts_the_other_prefilled_jobs_and_costs_none_an_attempt() -> SimResult {
    let mut sim = booted(1)?;
    flood(&mut sim, 150)?;
    sim.submit(array(2, secs(10)))?;
    let last = sim.submit(array(20, millis(10)))?;
    sim.run_for(secs(5))?;
    let running = sim
        .jobs(false)?
        .into_iter()
        .filter(|info| info.state == JobState::Running);
    assert_eq!(running.count(), CORES);
    sim.wait(last)?;
    let changes = sim.job_events(0)?.into_iter().map(|change| change.state);
    let count = |state| changes.clone().filter(|&other| other == state).count();
    assert!(
        count(JobState::Starting) > sim.tasks_started(),
        "none came back"
    );
    assert_eq!(count(JobState::Running), sim.tasks_started());
    assert!(
        sim.jobs(true)?
            .iter()
            .all(|info| (info.state, info.attempt) == (JobState::Completed, 1))
    );
    sim.audit()
}

/// Puts long jobs on both cores, and returns a job that is prefilled behind them.
fn prefill_one_job(sim: &mut Sim) -> SimResult<JobId> {
    flood(sim, 150)?;
    sim.submit(array(CORES as u32, secs(10)))?;
    let queued = sim.submit(Job::of(Program::lasting(millis(10), 0)))?;
    sim.run_until(secs(2), "only it and the long jobs are left", |sim| {
        count_prefilled(sim) == CORES + 1
    })?;
    sim.run_for(millis(300))?;
    Ok(queued)
}

#[test]
fn a_prefilled_job_is_not_running_takes_no_signal_and_meets_no_dependency() -> SimResult {
    let mut sim = booted(1)?;
    let queued = prefill_one_job(&mut sim)?;
    let states = Vec::from_iter(sim.jobs(false)?.iter().map(|job| job.state));
    assert_eq!(
        states,
        [JobState::Running, JobState::Running, JobState::Starting]
    );
    assert_eq!(sim.show(queued)?.info.start_time, None);

    let follower = sim.submit(Job {
        is_held: true,
        ..Job::default()
    })?;
    sim.change(Change::Update {
        jobs: vec![follower.into()],
        review: None,
        update: Box::new(JobUpdate {
            dependency: Some(format!("after:{queued}").parse().unwrap()),
            ..JobUpdate::default()
        }),
    })?;
    sim.change(Change::Hold {
        jobs: vec![follower.into()],
        is_held: false,
    })?;
    assert!(sim.show(follower)?.dependency.is_some());
    let (jobs, signal) = (vec![queued.into()], SIGCONT.into());
    let command = sim.begin(&[0], Request::Change(Change::Signal { jobs, signal }));
    assert!(
        error_of(&mut sim, command)?
            .message
            .contains("is not running")
    );

    let [queued, follower] = [sim.wait(queued)?, sim.wait(follower)?];
    assert_eq!((queued.state, queued.attempt), (JobState::Completed, 1));
    assert!(follower.start_time >= queued.start_time);
    sim.audit()
}

#[test]
fn an_older_keeper_gets_no_prefilled_jobs() -> SimResult {
    let mut sim = old_instance(Config::new(4, 2))?;
    let old = workers(&sim)[0];
    for voter in sim.voters() {
        upgrade(&mut sim, voter)?;
    }
    sim.submit(array(2000, millis(10)))?;
    sim.run_for(millis(700))?;
    let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
    let names = state
        .jobs()
        .prefilled_nodes()
        .map(|node| state.nodes().name(node));
    let names = Vec::from_iter(names);
    assert!(
        names.len() == 3 && !names.contains(&&*node_name(old)),
        "{names:?}"
    );
    Ok(())
}

#[test]
fn an_urgent_job_passes_prefilled_jobs() -> SimResult {
    let mut sim = booted(2)?;
    flood(&mut sim, 600)?;
    let (before, mut urgent) = (sim.tasks_started(), Job::of(Program::default()).across(2));
    (urgent.nice, urgent.request.cpus_per_task) = (-1, CORES as u32);
    sim.run(urgent)?;
    let passed = sim.tasks_started() - before;
    assert!(passed <= 8 * CORES, "{passed} tasks have started meanwhile");
    sim.audit()
}

#[test]
fn a_cancel_stops_prefilled_jobs() -> SimResult {
    let mut sim = booted(2)?;
    let id = flood(&mut sim, 600)?;
    sim.change(Change::Cancel(vec![id.into()]))?;
    let started = sim.tasks_started();
    sim.wait(id)?;
    assert!(sim.tasks_started() <= started + 2 * CORES);
    sim.audit()
}

#[test]
fn no_fault_of_a_node_fails_a_prefilled_job() -> SimResult {
    for node_fault in [
        None,
        Some(NodeFault::FailingHook(HookKind::Prolog)),
        Some(NodeFault::MissingDirectories),
    ] {
        let mut sim = booted(4)?;
        let (id, node) = (flood(&mut sim, 1000)?, workers(&sim)[0]);
        match node_fault {
            None => sim.kill_keeper(node),
            _ => sim.set_node_fault(node, node_fault),
        }
        assert_eq!(sim.wait(id)?.state, JobState::Completed, "{node_fault:?}");
    }
    Ok(())
}

#[test]
fn jobs_that_must_start_at_most_once_are_not_prefilled() -> SimResult {
    let mut sim = booted(1)?;
    sim.submit(Job {
        kind: JobKind::Background { requeue: false },
        ..array(200, millis(10))
    })?;
    sim.run_for(millis(600))?;
    assert!(sim.tasks_started() > 20 && count_prefilled(&sim) == 0);
    Ok(())
}
