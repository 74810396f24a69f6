//! Jobs that may stay pending only for a while.

use banyan_api::message::{Change, Request, Response};
use banyan_sched::{JobState, Submission};
use banyan_simnet::{Config, Job, Program, Sim, SimResult, secs};

#[test]
fn a_new_leader_ends_the_job_that_has_waited_too_long() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let mut job = Submission::default();
    (job.spec.process.command, job.spec.process.directory) = (vec!["true".into()], "/".into());
    (job.deferral.is_held, job.spec.start_limits.max_wait) = (true, Some(secs(20)));
    let Response::Submitted { id, .. } = sim.call(Request::Change(Change::Submit(job.into())))?
    else {
        panic!("the job was not submitted");
    };
    sim.crash(sim.expect_leader());
    for expected in [JobState::Pending, JobState::Cancelled] {
        sim.run_for(secs(15))?;
        let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
        assert_eq!(state.jobs().get(id).unwrap().0.state(), expected);
    }
    Ok(())
}

#[test]
fn a_deadline_ends_running_and_pending_jobs_across_a_failover() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let deadline = Some(sim.now() + secs(8));
    let mut jobs = Vec::new();
    for is_held in [false, true] {
        jobs.push(sim.submit(Job {
            deadline,
            is_held,
            ..Job::of(Program::lasting(secs(60), 4))
        })?);
    }
    let leader = sim.expect_leader();
    sim.kill_agent(leader);
    sim.run_for(secs(3))?;
    sim.start(leader);
    for (job, attempts) in jobs.into_iter().zip([1, 0]) {
        let info = sim.wait(job)?;
        assert_eq!(
            (info.state, info.start_time.iter().count()),
            (JobState::Timeout, attempts)
        );
    }
    sim.audit()
}

#[test]
fn a_missed_deadline_is_announced_although_the_job_is_archived_at_once() -> SimResult {
    let mut config = Config::new(1, 2);
    config.settings.recent_jobs = 0;
    let mut sim = Sim::booted_with(config)?;
    sim.submit(Job {
        deadline: Some(sim.now() + secs(3)),
        is_held: true,
        ..Job::default()
    })?;
    sim.run_for(secs(5))?;
    let states = sim.job_events(0)?.into_iter().map(|change| change.state);
    assert!(states.eq([JobState::Pending, JobState::Timeout]));
    sim.audit()
}
