//! Jobs that have left the table, and the queue across a change of leader.

use banyan_api::message::{Await, Change, ErrorKind, MaintenanceKind, Query, Request, Response};
use banyan_base::cbor;
use banyan_sched::{JobId, JobSelector, JobState};
use banyan_simnet::{Config, Job, Program, Sim, SimResult, Uid, millis, secs};
use banyan_state::State;

use crate::{error_of, lose_power};

fn booted_with_retention(recent_jobs: u32, retention: u64) -> SimResult<Sim> {
    let mut config = Config::new(5, 2);
    config.settings.recent_jobs = recent_jobs;
    config.settings.rules.retention = secs(retention);
    config.compaction_bytes = Some(50_000);
    Sim::booted_with(config)
}

fn array(members: u32, status: u8) -> Job {
    let program = Program {
        status,
        ..Program::lasting(millis(1), 2)
    };
    Job {
        array_size: Some(members),
        ..Job::of(program)
    }
}

fn state(sim: &Sim) -> &State {
    sim.inspect(sim.expect_leader()).unwrap().state.unwrap()
}

#[test]
fn ended_jobs_outlast_collection_power_loss_and_a_new_voter_without_staying_in_memory() -> SimResult
{
    let mut sim = booted_with_retention(32, 1000)?;
    let (failing, good) = (sim.submit(array(3, 7))?, sim.submit(array(300, 0))?);
    sim.wait(good)?;
    let before = cbor::encode(&state(&sim).jobs()).len();
    let last = sim.submit(array(300, 0))?;
    sim.wait(last)?;
    assert!(cbor::encode(&state(&sim).jobs()).len() < 2 * before);
    assert!(state(&sim).jobs().get(JobId(failing.0 + 1)).is_none());

    sim.run_maintenance(MaintenanceKind::Collect)?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    sim.crash(sim.expect_leader());
    sim.await_convergence()?;
    let member = JobSelector {
        id: failing,
        index: Some(2),
    };
    let Response::Job(detail) = sim.call(Request::Query(Query::Job(member)))? else {
        panic!()
    };
    assert_eq!((detail.info.exit_status(), detail.info.nodes), (7, 1));
    let all = Request::Await(Await::Jobs {
        named: Vec::new(),
        any: false,
    });
    let Response::Ended(ended) = sim.call(all)? else {
        panic!()
    };
    assert_eq!((ended.count, ended.unsuccessful), (603, 3));
    sim.change(Change::Cancel(vec![failing.into()]))?;
    let follower = sim.submit(Job {
        dependency: Some(failing),
        ..Job::default()
    })?;
    assert_eq!(sim.wait(follower)?.state, JobState::Completed);
    sim.audit()
}

#[test]
fn past_the_retention_jobs_are_forgotten_and_their_blobs_collected() -> SimResult {
    let mut sim = booted_with_retention(8, 60)?;
    let id = sim.submit(array(300, 0))?;
    sim.wait(id)?;
    let kept = |sim: &mut Sim| {
        sim.run_maintenance(MaintenanceKind::Collect)
            .map(|reports| reports[0].kept.blobs)
    };
    sim.run_for(secs(50))?;
    assert_eq!(sim.jobs(true)?.len(), 300);
    assert!(kept(&mut sim)? > 300);
    sim.run_for(secs(15))?;
    assert_eq!(sim.jobs(true)?, []);
    assert!(kept(&mut sim)? < 5);
    let show = sim.begin(&[0], Request::Query(Query::Job(id.into())));
    assert_eq!(error_of(&mut sim, show)?.kind, ErrorKind::NotFound);
    let follow = sim.begin(&[0], Request::Await(Await::Changes { after: Some(1) }));
    assert_eq!(error_of(&mut sim, follow)?.kind, ErrorKind::Behind);
    Ok(())
}

#[test]
fn a_flood_across_a_power_loss_evicts_only_the_flooders_oldest_records() -> SimResult {
    const LIGHT: Uid = 1001;
    const HEAVY: Uid = 1002;
    const DISK: u64 = 400_000;
    let mut config = Config::new(3, 2);
    config.settings.recent_jobs = 8;
    let mut sim = Sim::booted_with(config)?;
    (0..3).for_each(|node| sim.set_disk_size(node, DISK));
    sim.run_for(secs(3))?;
    let (mut light, mut floods) = (Vec::new(), Vec::new());
    for round in 0..6 {
        light.push(sim.as_user(LIGHT, |sim| {
            sim.submit(Job::of(Program::lasting(millis(1), 2)))
        })?);
        floods.push(sim.as_user(HEAVY, |sim| {
            sim.submit(Job {
                array_size: Some(45),
                ..Job::of(Program::lasting(millis(1), 0))
            })
        })?);
        sim.wait(floods[round])?;
        if round == 4 {
            lose_power(&mut sim);
            sim.await_convergence()?;
        }
    }
    sim.run_for(secs(3))?;
    sim.run_maintenance(MaintenanceKind::Collect)?;
    // Besides the records, the disks have one page of job state changes, of under 30 KB.
    assert!(
        sim.all_nodes()
            .all(|node| sim.disk_usage(node) < DISK / 8 + 30_000)
    );
    for job in light {
        assert_eq!(sim.show(job)?.info.state, JobState::Completed);
        assert_eq!(sim.logs(job)?.len(), 80);
    }
    let oldest = sim.begin(&[0], Request::Query(Query::Job(floods[0].into())));
    assert_eq!(error_of(&mut sim, oldest)?.kind, ErrorKind::NotFound);
    sim.show(JobId(floods[5].0 + 1))?;
    sim.await_convergence().map(drop)
}

#[test]
fn a_new_leader_keeps_the_backfill_slot_of_a_wide_job() -> SimResult {
    let mut config = Config::new(5, 2);
    config.cores = 1;
    let mut sim = Sim::booted_with(config)?;
    let timed = |seconds, nodes| Job {
        time_limit: Some(secs(seconds + 1)),
        ..Job::of(Program::lasting(secs(seconds), 0)).across(nodes)
    };
    sim.submit(timed(60, 3))?;
    let (wide, long) = (sim.submit(timed(1, 5))?, sim.submit(timed(90, 1))?);
    assert!(sim.show(wide)?.info.estimated_start < sim.show(long)?.info.estimated_start);
    let (service, node) = (
        "kvs".to_owned(),
        banyan_simnet::node_name(crate::follower(&sim)),
    );
    sim.call(Request::Await(Await::MoveService { service, node }))?;
    let short = sim.submit(timed(10, 2))?;
    let [short, wide, long] = [sim.wait(short)?, sim.wait(wide)?, sim.wait(long)?];
    // Each node is free as soon as its own task has ended, which may be before the job's end is logged.
    let first_free = wide.start_time.map(|start| start.after(secs(1)));
    assert!(short.end_time < wide.start_time && first_free <= long.start_time);
    sim.audit()
}
