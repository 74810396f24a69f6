//! Jobs that have left the table, and the queue across a change of leader.

use banyan_api::message::{Await, Change, ErrorKind, Query, Request, Response, Upkeep};
use banyan_node::state::State;
use banyan_overlay::frame;
use banyan_sched::{JobId, JobName, JobState};
use banyan_simnet::{Config, Job, Net, Program, Verdict, millis, secs};

use crate::{error_of, lose_power};

fn forgetful(recent_jobs: u32, retention: u64) -> Verdict<Net> {
    let mut config = Config::new(5, 2);
    config.settings.recent_jobs = recent_jobs;
    config.settings.rules.retention = secs(retention);
    config.compaction_bytes = Some(50_000);
    Net::booted_with(config)
}

fn array(members: u32, status: u8) -> Job {
    let program = Program {
        status,
        ..Program::lasting(millis(1), 2)
    };
    Job {
        array: Some(members),
        ..Job::of(program)
    }
}

fn state(net: &Net) -> &State {
    net.inspect(net.root()).unwrap().state.unwrap()
}

#[test]
fn ended_jobs_outlast_collection_power_loss_and_a_new_voter_without_staying_in_memory() -> Verdict {
    let mut net = forgetful(32, 1000)?;
    let (failing, good) = (net.submit(array(3, 7))?, net.submit(array(300, 0))?);
    net.wait(good)?;
    let before = frame::encode(&state(&net).jobs).len();
    let last = net.submit(array(300, 0))?;
    net.wait(last)?;
    assert!(frame::encode(&state(&net).jobs).len() < 2 * before);
    assert!(state(&net).jobs.get(JobId(failing.0 + 1)).is_none());

    net.upkeep(Upkeep::Collect)?;
    lose_power(&mut net);
    net.settle()?;
    net.crash(net.root());
    net.settle()?;
    let member = JobName {
        id: failing,
        index: Some(2),
    };
    let Response::Job(detail) = net.call(Request::Query(Query::Job(member)))? else {
        panic!()
    };
    assert_eq!((detail.info.exit_status(), detail.info.nodes), (7, 1));
    let all = Request::Await(Await::Jobs {
        named: Vec::new(),
        any: false,
    });
    let Response::Ended(ended) = net.call(all)? else {
        panic!()
    };
    assert_eq!((ended.count, ended.unsuccessful), (603, 3));
    net.change(Change::Cancel(vec![failing.into()]))?;
    let follower = net.submit(Job {
        after: Some(failing),
        ..Job::default()
    })?;
    assert_eq!(net.wait(follower)?.state, JobState::Completed);
    net.audit()
}

#[test]
fn past_the_retention_jobs_are_forgotten_and_their_blobs_collected() -> Verdict {
    let mut net = forgetful(8, 60)?;
    let id = net.submit(array(300, 0))?;
    net.wait(id)?;
    let kept = |net: &mut Net| net.upkeep(Upkeep::Collect).map(|it| it[0].kept.blobs);
    net.run_for(secs(50))?;
    assert_eq!(net.jobs(true)?.len(), 300);
    assert!(kept(&mut net)? > 300);
    net.run_for(secs(15))?;
    assert_eq!(net.jobs(true)?, []);
    assert!(kept(&mut net)? < 5);
    let show = net.begin(&[0], Request::Query(Query::Job(id.into())));
    assert_eq!(error_of(&mut net, show)?.kind, ErrorKind::NotFound);
    let follow = net.begin(&[0], Request::Await(Await::Changes { after: Some(1) }));
    assert_eq!(error_of(&mut net, follow)?.kind, ErrorKind::Behind);
    Ok(())
}

#[test]
fn a_new_leader_keeps_the_reservation_of_a_wide_job() -> Verdict {
    let mut config = Config::new(5, 2);
    config.cores = 1;
    let mut net = Net::booted_with(config)?;
    let timed = |seconds, nodes| Job {
        time_limit: Some(secs(seconds + 1)),
        ..Job::of(Program::lasting(secs(seconds), 0)).across(nodes)
    };
    net.submit(timed(60, 3))?;
    let (wide, long) = (net.submit(timed(1, 5))?, net.submit(timed(90, 1))?);
    assert!(net.show(wide)?.info.estimated_start < net.show(long)?.info.estimated_start);
    let (service, node) = (
        "kvs".to_owned(),
        banyan_simnet::name_of(crate::follower(&net)),
    );
    net.call(Request::Await(Await::MoveService { service, node }))?;
    let short = net.submit(timed(10, 2))?;
    let [short, wide, long] = [net.wait(short)?, net.wait(wide)?, net.wait(long)?];
    // Each node is free as soon as its own task has ended, which may be before the job's end is logged.
    let first_free = wide.start_time.map(|start| start.after(secs(1)));
    assert!(short.end_time < wide.start_time && first_free <= long.start_time);
    net.audit()
}
