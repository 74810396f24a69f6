//! Jobs that may stay pending only for a while.

use banyan_api::message::{Change, Request, Response};
use banyan_sched::{JobState, Submission};
use banyan_simnet::{Sim, SimResult, secs};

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
