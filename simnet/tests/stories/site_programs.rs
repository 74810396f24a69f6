//! Mail and burst buffers, while their services move and fail.

use banyan_api::message::{Await, Change, Request};
use banyan_sched::{JobId, JobState, JobUpdate};
use banyan_simnet::{
    Config, Job, MAIL_PROGRAM, Program, STAGE_IN_PROGRAM, STAGE_OUT_PROGRAM, Sabotage, Sim,
    SimResult, millis, node_name, secs,
};

use crate::sabotage::Saboteur;
use crate::{lose_power, workers};

fn config() -> Config {
    let mut config = Config::new(5, 2);
    config.add_site_programs(10);
    config
}

fn job(seconds: u64, mail_types: &'static str, buffer_size: Option<u64>) -> Job {
    Job {
        mail_types: Some(mail_types),
        buffer_size,
        ..Job::of(Program::lasting(secs(seconds), 0))
    }
}

fn update(sim: &mut Sim, job: JobId, update: JobUpdate) -> SimResult {
    sim.change(Change::Update {
        jobs: vec![job.into()],
        update: Box::new(update),
        review: None,
    })
}

#[test]
fn no_crash_at_any_moment_loses_a_mail_or_a_buffer() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    for round in 0..20 {
        let worker = workers(&sim)[0];
        sim.submit(job(0, "ALL", Some(6)).on(&[worker]))?;
        sim.run_for(millis(25 * round))?;
        let leader = sim.expect_leader();
        sim.kill_agent(leader);
        sim.run_for(secs(2))?;
        sim.start(leader);
        sim.await_convergence()?;
    }
    sim.audit()
}

#[test]
fn a_restarted_owner_does_not_repeat_what_is_in_its_log() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    let owner = workers(&sim)[0];
    for service in ["mail", "stage"] {
        let (service, node) = (service.into(), node_name(owner));
        sim.call(Request::Await(Await::MoveService { service, node }))?;
    }
    let id = sim.run(job(1, "END", Some(1)))?.id;
    sim.await_site_programs()?;
    lose_power(&mut sim);
    sim.audit()?;
    assert_eq!(sim.mail_about(id), ["Ended"]);
    Ok(())
}

#[test]
fn an_owner_that_was_cut_off_starts_nothing() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    let old = sim.expect_leader();
    sim.machine_config(old).programs_fail = true;
    let id = sim.run(job(0, "END", None))?.id;
    sim.run_for(millis(3500))?;
    sim.partition(&[old]);
    sim.run_for(millis(250))?;
    sim.machine_config(old).programs_fail = false;
    sim.run_for(secs(60))?;
    sim.heal();
    sim.audit()?;
    assert_eq!(sim.mail_about(id), ["Ended"]);
    Ok(())
}

#[test]
fn warnings_follow_suspensions_and_updates() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    let mut long = job(1000, "BEGIN,TIME_LIMIT_50", None);
    (long.time_limit, long.program.ignores_signals) = (Some(secs(100)), true);
    let id = sim.submit(long)?;
    sim.run_for(secs(40))?;
    for (is_suspended, seconds) in [(true, 100), (false, 5)] {
        sim.change(Change::Suspend {
            jobs: vec![id.into()],
            is_suspended,
        })?;
        sim.run_for(secs(seconds))?;
    }
    assert_eq!(sim.mail_about(id), ["Began"]);
    sim.run_for(secs(15))?;
    assert_eq!(sim.mail_about(id)[1..], ["Reached 50% of time limit"]);
    update(
        &mut sim,
        id,
        JobUpdate {
            time_limit: Some(Some(secs(200)).into()),
            ..JobUpdate::default()
        },
    )?;
    let mail_types = "TIME_LIMIT_50,TIME_LIMIT_80".parse().ok();
    update(
        &mut sim,
        id,
        JobUpdate {
            mail_types,
            ..JobUpdate::default()
        },
    )?;
    sim.run_for(secs(95))?;
    assert_eq!(sim.mail_about(id).len(), 2);
    sim.run_for(secs(15))?;
    assert_eq!(sim.mail_about(id)[2..], ["Reached 80% of time limit"]);
    Ok(())
}

#[test]
fn an_array_mails_as_one_unless_each_member_is_to() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    let array = |types| Job {
        array_size: Some(30),
        ..job(1, types, None)
    };
    let (whole, each) = (
        sim.submit(array("ALL"))?,
        sim.submit(array("END,ARRAY_TASKS"))?,
    );
    let cancelled = sim.submit(Job {
        is_held: true,
        ..array("ALL")
    })?;
    sim.change(Change::Cancel(vec![cancelled.into()]))?;
    sim.audit()?;
    let mut sent = sim.mail_about(whole);
    sent.sort_unstable();
    assert_eq!(
        (sent, sim.mail_about(cancelled)),
        (vec!["Began", "Ended"], vec!["Ended"])
    );
    let count = |id| sim.mail_about(JobId(id)).len();
    assert_eq!((each.0..cancelled.0).map(count).sum::<usize>(), 30);
    Ok(())
}

#[test]
fn a_slow_mailer_delays_no_job_and_a_flood_no_other_user() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    let leader = sim.expect_leader();
    sim.machine_config(leader).program_delay = secs(20);
    let flood = Job {
        array_size: Some(100),
        ..job(0, "ALL,ARRAY_TASKS", None)
    };
    sim.as_user(1001, |sim| sim.submit(flood))?;
    sim.run_for(secs(3))?;
    assert!(sim.jobs(false)?.is_empty());
    let id = sim.as_user(1002, |sim| sim.run(job(0, "END", None)))?.id;
    sim.run_until(secs(70), "the other user has mail", |sim| {
        !sim.mail_about(id).is_empty()
    })?;
    sim.machine_config(leader).program_delay = secs(0);
    sim.audit()
}

#[test]
fn a_cancel_cuts_a_stage_in_short_and_a_stage_out_not() -> SimResult {
    let mut sim = Sim::booted_with(config())?;
    let leader = sim.expect_leader();
    sim.machine_config(leader).program_delay = secs(10);
    let (early, late) = (
        sim.submit(job(1, "ALL", Some(5)))?,
        sim.submit(job(1, "ALL", Some(5)))?,
    );
    for (id, seconds) in [(early, 2), (late, 13)] {
        sim.run_for(secs(seconds))?;
        sim.change(Change::Cancel(vec![id.into()]))?;
    }
    assert_eq!(sim.show(late)?.info.state, JobState::Running);
    assert_eq!(
        [sim.wait(early)?.state, sim.wait(late)?.state],
        [JobState::Cancelled, JobState::Completed]
    );
    sim.audit()
}

#[test]
fn without_a_program_there_is_no_service_and_no_mail() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    sim.run(job(1, "ALL,TIME_LIMIT_50", None))?;
    assert_eq!(sim.services()?.len(), 3);
    assert!(
        sim.inspect(sim.expect_leader())
            .unwrap()
            .state
            .unwrap()
            .mail()
            .is_empty()
    );
    Ok(())
}

fn two_large_jobs(saboteur: Saboteur, sabotage: Sabotage) -> SimResult {
    let mut sim = saboteur.boot(sabotage, config())?;
    for _ in 0..2 {
        sim.submit(job(1, "END", Some(6)))?;
    }
    sim.audit()
}

pub fn a_mail_that_is_not_sent(saboteur: Saboteur) -> SimResult {
    two_large_jobs(saboteur, Sabotage::SkippedProgram(MAIL_PROGRAM))
}

pub fn a_job_without_its_stage_in(saboteur: Saboteur) -> SimResult {
    two_large_jobs(saboteur, Sabotage::SkippedProgram(STAGE_IN_PROGRAM))
}

pub fn a_buffer_that_is_never_staged_out(saboteur: Saboteur) -> SimResult {
    two_large_jobs(saboteur, Sabotage::SkippedProgram(STAGE_OUT_PROGRAM))
}

pub fn buffers_beyond_the_capacity(saboteur: Saboteur) -> SimResult {
    two_large_jobs(saboteur, Sabotage::ExtraBufferSpace)
}
