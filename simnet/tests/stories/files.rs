//! A job's output files, when the node that writes them is lost but lives on.

use banyan_api::message::Change;
use banyan_sched::{JobId, JobState, Tolerate};
use banyan_simnet::{Config, Job, Net, Program, Verdict, millis, name_of, secs};

/// Only the last three vote, so that the first nodes, which jobs get, have no other role.
fn booted() -> Verdict<Net> {
    let mut config = Config::new(6, 8);
    config.cores = 1;
    config.settings.council_nodes = Some("n[3-5]".into());
    let mut net = Net::new(config);
    net.all().for_each(|node| net.start(node));
    net.settle()?;
    Ok(net)
}

/// Each task writes a quarter of its lines as it starts, and one more every second.
fn writing(nodes: usize) -> Job {
    let mut job = Job::of(Program::lasting(secs(3), 40)).across(nodes);
    job.to_file = true;
    job
}

fn assert_completes(net: &mut Net, job: JobId, attempt: u32) -> Verdict {
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, attempt));
    Ok(())
}

#[test]
fn a_first_attempt_that_starts_after_the_second_has_ended_empties_nothing() -> Verdict {
    let mut net = booted()?;
    let job = net.submit(writing(1))?;
    while net.show(job)?.info.state != JobState::Running {
        net.run_for(millis(1))?;
    }
    net.freeze(0);
    assert_completes(&mut net, job, 2)?;
    net.set_frozen(0, false);
    net.set_keeper_frozen(0, false);
    net.run_for(secs(5))?;
    net.audit()
}

#[test]
fn a_new_writer_repeats_no_line_that_the_lost_one_wrote_or_has_yet_to() -> Verdict {
    for (is_released, has_written) in [(false, true), (true, true), (false, false)] {
        let (mut net, mut job) = (booted()?, writing(3));
        if !is_released {
            job.resilience.tolerate = Tolerate::All;
        }
        let job = net.submit(job)?;
        net.run_for(millis(500))?;
        match has_written {
            true => net.cut(&[0], &[1, 2, 3, 4, 5]),
            false => net.set_keeper_frozen(0, true),
        }
        net.run_for(millis(700))?;
        net.freeze(0);
        if is_released {
            let (job, hosts) = (job.into(), name_of(0));
            net.change(Change::ReleaseNodes { job, hosts })?;
        }
        assert_completes(&mut net, job, 1)?;
        net.heal();
        net.set_frozen(0, false);
        net.set_keeper_frozen(0, false);
        net.run_for(secs(5))?;
        net.audit()?;
    }
    Ok(())
}

#[test]
fn a_job_that_loses_no_node_leaves_only_its_file() -> Verdict {
    let mut net = booted()?;
    let job = net.submit(writing(3))?;
    net.run_for(millis(500))?;
    assert!(net.files().paths().count() > 1);
    assert_completes(&mut net, job, 1)?;
    assert_eq!(net.files().paths().count(), 1);
    net.audit()
}
