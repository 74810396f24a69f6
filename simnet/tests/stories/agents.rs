//! Agents that die under running jobs and their clients.

use banyan_sched::JobState;
use banyan_simnet::{Job, Net, Program, Verdict, millis, secs};

use crate::workers;

#[test]
fn a_job_outlives_the_restart_of_every_agent_in_turn() -> Verdict {
    let mut net = Net::booted(7, 2)?;
    let all: Vec<_> = net.all().collect();
    let program = Program {
        status: 3,
        ..Program::lasting(secs(20), 5000)
    };
    let run = net.begin_job(&all, Job::of(program.clone()).across(7).in_foreground());
    net.submit(Job {
        to_file: true,
        ..Job::of(program.clone()).across(7)
    })?;
    net.submit(Job::of(program).across(7))?;
    net.run_until(secs(5), "all tasks run", |net| net.tasks_started() == 21)?;
    for node in all {
        net.kill_agent(node);
        net.run_for(secs(1))?;
        net.start(node);
        net.run_for(secs(2))?;
    }
    assert_eq!(net.finish_job(run)?.exit_status(), 3);
    net.audit()?;
    assert_eq!(net.tasks_started(), 21);
    assert!(net.jobs(true)?.iter().all(|info| info.exit_status() == 3));
    Ok(())
}

#[test]
fn a_restart_at_any_point_of_a_launch_starts_each_task_once() -> Verdict {
    for delay in 0..20 {
        let mut net = Net::booted(5, 2)?;
        let (client, node) = (
            workers(&net)[0],
            if delay % 2 == 0 {
                net.root()
            } else {
                workers(&net)[1]
            },
        );
        net.begin_job(&[client], Job::of(Program::lasting(millis(5), 4)).across(5));
        net.run_for(millis(delay))?;
        net.kill_agent(node);
        net.start(node);
        net.audit()?;
        assert_eq!(net.tasks_started(), 5, "after {delay} ms");
    }
    Ok(())
}

#[test]
fn a_client_leaves_a_frozen_agent_and_keeps_its_job() -> Verdict {
    let mut net = Net::booted(7, 2)?;
    let workers = workers(&net);
    let cat = Program {
        copies_input: true,
        ..Program::lasting(secs(0), 200_000)
    };
    let run = net.begin_job(
        &workers[..2],
        Job::of(cat).on(&workers[2..3]).in_foreground(),
    );
    net.run_until(secs(5), "output flows", |net| {
        net.command(run).output_bytes() > 0
    })?;
    net.set_frozen(workers[0], true);
    assert_eq!(net.finish_job(run)?.state, JobState::Completed);
    assert_eq!(net.command(run).output_bytes(), 8_000_000);
    Ok(())
}

#[test]
fn a_foreground_job_ends_with_its_client() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let run = net.begin_job(
        &[4],
        Job::of(Program::lasting(secs(1000), 0))
            .across(5)
            .in_foreground(),
    );
    net.run_until(secs(5), "all tasks run", |net| net.tasks_started() == 5)?;
    net.kill_command(run);
    let job = net.command(run).job_id.unwrap();
    assert_eq!(net.wait(job)?.state, JobState::Cancelled);
    net.audit()
}
