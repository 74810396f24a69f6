//! Jobs that lose a node, or are requeued.

use banyan_api::message::{Await, Change, Query, Request, Response};
use banyan_api::view::STATUS_FAULT;
use banyan_sched::{FailureCause, JobState};
use banyan_simnet::{Job, Program, Sim, SimResult, millis, node_name, secs};

use crate::{deepest_branch, workers};

#[test]
fn a_foreground_job_fails_after_the_grace_and_says_why_meanwhile() -> SimResult {
    let mut sim = Sim::booted(15, 2)?;
    let leaf = deepest_branch(&sim)[0];
    let run = sim.begin_job(
        &[sim.expect_leader()],
        Job::of(Program::lasting(secs(1000), 4))
            .across(15)
            .in_foreground(),
    );
    sim.run_until(secs(5), "all tasks run", |sim| sim.tasks_started() == 15)?;
    sim.crash(leaf);
    sim.run_for(secs(29))?;
    assert!(sim.command(run).outcome.is_none());
    assert!(
        sim.command(run)
            .notices()
            .any(|notice| notice.contains(&node_name(leaf)))
    );
    sim.run_until(secs(10), "the job ends", |sim| {
        sim.command(run).outcome.is_some()
    })?;
    let info = sim.finish_job(run)?;
    assert_eq!(
        (info.cause, info.exit_status()),
        (Some(FailureCause::NodeLost), STATUS_FAULT)
    );
    sim.audit()
}

#[test]
fn a_background_job_is_requeued_and_the_others_are_untouched() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let (doomed, spared) = (workers(&sim)[0], workers(&sim)[1]);
    let program = Program::lasting(secs(20), 100);
    let (hit, other) = (
        sim.submit(Job::of(program.clone()).on(&[doomed]))?,
        sim.submit(Job::of(program).on(&[spared]))?,
    );
    let wait = sim.begin(
        &[spared],
        Request::Await(Await::Jobs {
            named: vec![hit.into()],
            any: false,
        }),
    );
    sim.run_for(secs(1))?;
    sim.crash(doomed);
    sim.run_for(secs(60))?;
    assert!(
        sim.command(wait)
            .notices()
            .any(|notice| notice.contains(&node_name(doomed)))
    );
    sim.start(doomed);
    let (hit, other) = (sim.finish_job(wait)?, sim.wait(other)?);
    assert_eq!((hit.state, hit.attempt), (JobState::Completed, 2));
    assert_eq!((other.state, other.attempt), (JobState::Completed, 1));
    sim.audit()
}

#[test]
fn the_wait_ends_at_once_when_a_node_returns_without_its_tasks() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let node = workers(&sim)[0];
    sim.submit(Job::of(Program::lasting(secs(20), 0)).on(&[node]))?;
    sim.run_for(secs(1))?;
    sim.crash(node);
    sim.start(node);
    sim.run_until(secs(3), "a second attempt starts", |sim| {
        sim.tasks_started() == 2
    })
    .map(drop)
}

#[test]
fn node_down_gives_up_on_its_tasks_at_once() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let node = workers(&sim)[0];
    let run = sim.begin_job(
        &[sim.expect_leader()],
        Job::of(Program::lasting(secs(1000), 0))
            .on(&[node])
            .in_foreground(),
    );
    sim.run_for(secs(1))?;
    sim.partition(&[node]);
    sim.change(Change::NodeDown {
        hosts: node_name(node),
        reason: None,
    })?;
    sim.run_until(secs(2), "the job ends", |sim| {
        sim.command(run).outcome.is_some()
    })?;
    sim.heal();
    let began = sim.now();
    sim.audit()?;
    assert!(sim.now() - began < secs(30), "the task was left to run");
    Ok(())
}

#[test]
fn a_node_that_returns_after_its_grace_stops_old_tasks_before_it_starts_new() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let node = workers(&sim)[0];
    let mut job = Job::of(Program {
        ignores_signals: true,
        ..Program::lasting(secs(100), 10)
    })
    .on(&[node]);
    job.request.cpus_per_task = 4;
    let job = sim.submit(job)?;
    sim.run_for(secs(1))?;
    sim.partition(&[node]);
    sim.run_for(secs(50))?;
    sim.heal();
    assert_eq!(sim.wait(job)?.attempt, 2);
    sim.audit()
}

#[test]
fn a_time_limit_holds_on_a_node_whose_clock_is_hours_off() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let (node, began) = (workers(&sim)[0], sim.now());
    let job = sim.submit(Job {
        time_limit: Some(secs(10)),
        ..Job::of(Program::lasting(secs(1000), 0)).on(&[node])
    })?;
    sim.set_clock_offset(node, 5 * 3600);
    sim.set_clock_offset(sim.expect_leader(), -5 * 3600);
    assert_eq!(sim.wait(job)?.state, JobState::Timeout);
    assert!(
        (secs(10)..secs(12)).contains(&(sim.now() - began)),
        "{:?}",
        sim.now() - began
    );
    Ok(())
}

#[test]
fn a_requeue_that_no_node_has_heard_of_survives_the_leader() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let job = sim.submit(Job::of(Program::lasting(secs(100), 40)).across(2))?;
    sim.run_for(secs(1))?;
    let (leader, jobs, is_held) = (sim.expect_leader(), vec![job.into()], false);
    sim.partition(&workers(&sim));
    let requeue = sim.begin(
        &[leader],
        Request::Change(Change::Requeue { jobs, is_held }),
    );
    sim.finish(requeue)?;
    sim.crash(leader);
    sim.heal();
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 2));
    sim.audit()
}

#[test]
fn a_query_for_a_jobs_usage_does_not_wait_long_for_a_silent_node() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let (leader, leaf) = (sim.expect_leader(), deepest_branch(&sim)[0]);
    let job = sim.submit(Job::of(Program::lasting(secs(100), 0)).across(6))?;
    for (is_silent, limit) in [(false, millis(100)), (true, millis(700))] {
        sim.run_for(secs(3))?;
        if is_silent {
            sim.partition(&[leaf]);
        }
        let began = sim.now();
        let query = sim.begin(&[leader], Request::Query(Query::Job(job.into())));
        let Response::Job(detail) = sim.finish(query)? else {
            panic!("the answer is no job");
        };
        assert!(detail.info.usage.is_some() && sim.now() - began < limit);
    }
    Ok(())
}
