//! Agents that die under running jobs and their clients.

use banyan_sched::JobState;
use banyan_simnet::{Job, Program, Sim, SimResult, millis, secs};

use crate::workers;

#[test]
fn a_job_outlives_the_restart_of_every_agent_in_turn() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    let all: Vec<_> = sim.all_nodes().collect();
    let program = Program {
        status: 3,
        ..Program::lasting(secs(20), 5000)
    };
    let run = sim.begin_job(&all, Job::of(program.clone()).across(7).in_foreground());
    sim.submit(Job {
        has_output_file: true,
        ..Job::of(program.clone()).across(7)
    })?;
    sim.submit(Job::of(program).across(7))?;
    sim.run_until(secs(5), "all tasks run", |sim| sim.tasks_started() == 21)?;
    for node in all {
        sim.kill_agent(node);
        sim.run_for(secs(1))?;
        sim.start(node);
        sim.run_for(secs(2))?;
    }
    assert_eq!(sim.finish_job(run)?.exit_status(), 3);
    sim.audit()?;
    assert_eq!(sim.tasks_started(), 21);
    assert!(sim.jobs(true)?.iter().all(|info| info.exit_status() == 3));
    Ok(())
}

#[test]
fn a_restart_at_any_point_of_a_launch_starts_each_task_once() -> SimResult {
    for delay in 0..20 {
        let mut sim = Sim::booted(5, 2)?;
        let (client, node) = (
            workers(&sim)[0],
            if delay % 2 == 0 {
                sim.expect_leader()
            } else {
                workers(&sim)[1]
            },
        );
        sim.begin_job(&[client], Job::of(Program::lasting(millis(5), 4)).across(5));
        sim.run_for(millis(delay))?;
        sim.kill_agent(node);
        sim.start(node);
        sim.audit()?;
        assert_eq!(sim.tasks_started(), 5, "after {delay} ms");
    }
    Ok(())
}

#[test]
fn a_client_leaves_a_frozen_agent_and_keeps_its_job() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    let workers = workers(&sim);
    let cat = Program {
        copies_input: true,
        ..Program::lasting(secs(0), 200_000)
    };
    let run = sim.begin_job(
        &workers[..2],
        Job::of(cat).on(&workers[2..3]).in_foreground(),
    );
    sim.run_until(secs(5), "output flows", |sim| {
        sim.command(run).output_bytes() > 0
    })?;
    sim.set_frozen(workers[0], true);
    assert_eq!(sim.finish_job(run)?.state, JobState::Completed);
    assert_eq!(sim.command(run).output_bytes(), 8_000_000);
    Ok(())
}

#[test]
fn a_foreground_job_ends_with_its_client() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let run = sim.begin_job(
        &[4],
        Job::of(Program::lasting(secs(1000), 0))
            .across(5)
            .in_foreground(),
    );
    sim.run_until(secs(5), "all tasks run", |sim| sim.tasks_started() == 5)?;
    sim.kill_command(run);
    let job = sim.command(run).job_id.unwrap();
    assert_eq!(sim.wait(job)?.state, JobState::Cancelled);
    sim.audit()
}
