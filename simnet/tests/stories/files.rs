//! A job's output files, when the node that writes them is lost but lives on.

use banyan_api::message::Change;
use banyan_sched::{JobId, JobState, Tolerate};
use banyan_simnet::{Config, Job, Program, Sim, SimResult, millis, node_name, secs};

/// Only the last three vote, so that the first nodes, which jobs get, have no other role.
fn booted() -> SimResult<Sim> {
    let mut config = Config::new(6, 8);
    config.cores = 1;
    config.settings.council_nodes = Some("n[3-5]".into());
    let mut sim = Sim::new(config);
    sim.all_nodes().for_each(|node| sim.start(node));
    sim.await_convergence()?;
    Ok(sim)
}

/// Each task writes a quarter of its lines as it starts, and one more every second.
fn job_with_output_file(nodes: usize) -> Job {
    let mut job = Job::of(Program::lasting(secs(3), 40)).across(nodes);
    job.has_output_file = true;
    job
}

fn assert_completes(sim: &mut Sim, job: JobId, attempt: u32) -> SimResult {
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, attempt));
    Ok(())
}

#[test]
fn a_first_attempt_that_starts_after_the_second_has_ended_empties_nothing() -> SimResult {
    let mut sim = booted()?;
    let job = sim.submit(job_with_output_file(1))?;
    while sim.show(job)?.info.state != JobState::Running {
        sim.run_for(millis(1))?;
    }
    sim.freeze(0);
    assert_completes(&mut sim, job, 2)?;
    sim.set_frozen(0, false);
    sim.set_keeper_frozen(0, false);
    sim.run_for(secs(5))?;
    sim.audit()
}

#[test]
fn a_new_writer_repeats_no_line_that_the_lost_one_wrote_or_has_yet_to() -> SimResult {
    for (is_released, has_written) in [(false, true), (true, true), (false, false)] {
        let (mut sim, mut job) = (booted()?, job_with_output_file(3));
        if !is_released {
            job.resilience.tolerate = Tolerate::All;
        }
        let job = sim.submit(job)?;
        sim.run_for(millis(500))?;
        match has_written {
            true => sim.cut(&[0], &[1, 2, 3, 4, 5]),
            false => sim.set_keeper_frozen(0, true),
        }
        sim.run_for(millis(700))?;
        sim.freeze(0);
        if is_released {
            let (job, hosts) = (job.into(), node_name(0));
            sim.change(Change::ReleaseNodes { job, hosts })?;
        }
        assert_completes(&mut sim, job, 1)?;
        sim.heal();
        sim.set_frozen(0, false);
        sim.set_keeper_frozen(0, false);
        sim.run_for(secs(5))?;
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn a_job_that_loses_no_node_leaves_only_its_file() -> SimResult {
    let mut sim = booted()?;
    let job = sim.submit(job_with_output_file(3))?;
    sim.run_for(millis(500))?;
    assert!(sim.files().paths().count() > 1);
    assert_completes(&mut sim, job, 1)?;
    assert_eq!(sim.files().paths().count(), 1);
    sim.audit()
}
