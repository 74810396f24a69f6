//! The calls of a parent's users in a child.

use banyan_api::federation::{FederationChange, JoinOptions};
use banyan_api::message::{Await, Change, ErrorKind, Query, Request};
use banyan_sched::{JobState, QueueState};
use banyan_simnet::{ADMINISTRATOR, CommandId, Config, Job, Sim, SimResult, Uid, millis, secs};

use super::upgrades::{with_old_child, with_old_parent};
use super::{EAST, PARENT, audit, lasting, linked_instances, unlinked_instances};
use crate::error_of;
use crate::upgrades::upgrade;

const OWNER: Uid = 1001;
const OPERATOR: Uid = 1002;

/// Begins a command for the child through the parent's agents, and makes the child the current instance.
fn begin(sim: &mut Sim, user: Uid, request: Request) -> CommandId {
    let sockets = Vec::from_iter(sim.nodes_of(PARENT));
    sim.switch_to(EAST);
    sim.as_user(user, |sim| {
        sim.through_parent(|sim| sim.begin(&sockets, request))
    })
}

fn begin_job(sim: &mut Sim, job: Job) -> CommandId {
    let sockets = Vec::from_iter(sim.nodes_of(PARENT));
    sim.switch_to(EAST);
    sim.as_user(OWNER, |sim| {
        sim.through_parent(|sim| sim.begin_job(&sockets, job))
    })
}

#[track_caller]
fn assert_fails(sim: &mut Sim, user: Uid, request: Request, kind: ErrorKind, needle: &str) {
    let command = begin(sim, user, request);
    let error = error_of(sim, command).unwrap();
    assert!(
        error.kind == kind && error.message.contains(needle),
        "{error:?}"
    );
}

fn join(sim: &mut Sim, change: fn(&mut JoinOptions)) -> SimResult {
    let mut options = sim.switch_to(PARENT).invite(EAST)?.unwrap();
    change(&mut options);
    let join = FederationChange::Join(Box::new(options));
    sim.switch_to(EAST).change_link(join)?.unwrap();
    Ok(())
}

#[test]
fn submissions_take_effect_once_whichever_leader_fails() -> SimResult {
    for instance in [PARENT, EAST] {
        let mut sim = linked_instances(1)?;
        let leader = sim.switch_to(instance).expect_leader();
        // The crash finds each submission at another stage.
        let mut commands = Vec::new();
        for _ in 0..40 {
            commands.push(begin_job(&mut sim, lasting(1)));
            sim.run_for(millis(1))?;
        }
        sim.switch_to(instance).kill_agent(leader);
        for command in commands {
            sim.finish(command)?;
        }
        sim.start(leader);
        assert_eq!(sim.switch_to(EAST).jobs(true)?.len(), 40);
        assert_eq!(sim.switch_to(PARENT).jobs(true)?.len(), 0);
        audit(&mut sim, 1)?;
    }
    Ok(())
}

#[test]
fn a_long_wait_outlasts_both_leaders() -> SimResult {
    let mut sim = linked_instances(1)?;
    let job = sim.switch_to(EAST).submit(lasting(90))?;
    let (named, any) = (vec![job.into()], false);
    let wait = begin(&mut sim, OWNER, Request::Await(Await::Jobs { named, any }));
    for instance in [PARENT, EAST] {
        let leader = sim.switch_to(instance).expect_leader();
        sim.kill_agent(leader);
        sim.run_for(secs(10))?;
        sim.start(leader);
    }
    assert_eq!(sim.finish_job(wait)?.state, JobState::Completed);
    audit(&mut sim, 1)
}

#[test]
fn nobody_is_an_operator_through_the_parent() -> SimResult {
    let mut sim = unlinked_instances(0)?;
    let mut config = Config::new(1, 2);
    config.settings.operators = vec![OPERATOR.to_string()];
    sim.boot_instance(config)?;
    sim.accept_child(EAST)?;
    let held = Job {
        is_held: true,
        ..lasting(1)
    };
    let jobs = vec![
        sim.switch_to(EAST)
            .as_user(OWNER, |sim| sim.submit(held))?
            .into(),
    ];
    let cancel = Request::Change(Change::Cancel(jobs.clone()));
    for user in [OPERATOR, ADMINISTRATOR] {
        assert_fails(
            &mut sim,
            user,
            cancel.clone(),
            ErrorKind::Denied,
            "another user's",
        );
    }
    let (partitions, state) = (Vec::new(), QueueState::Stopped);
    for request in [
        Request::Change(Change::Queue { partitions, state }),
        Request::Query(Query::Get("key".into())),
        Request::Change(Change::Federation(FederationChange::Leave { force: true })),
    ] {
        assert_fails(
            &mut sim,
            ADMINISTRATOR,
            request,
            ErrorKind::Refused,
            "in the child itself",
        );
    }

    // Nor can root release its own job from an operator's hold.
    let own = vec![
        sim.submit(Job {
            is_held: true,
            ..lasting(1)
        })?
        .into(),
    ];
    let hold = |is_held| Change::Hold {
        jobs: own.clone(),
        is_held,
    };
    sim.as_user(OPERATOR, |sim| sim.change(hold(true)))?;
    let release = Request::Change(hold(false));
    assert_fails(
        &mut sim,
        ADMINISTRATOR,
        release,
        ErrorKind::Denied,
        "an operator has held",
    );
    sim.change(hold(false))?;

    let by_owner = begin(&mut sim, OWNER, cancel);
    sim.finish(by_owner)?;
    assert_eq!(sim.wait(jobs[0].id)?.state, JobState::Cancelled);
    audit(&mut sim, 1)
}

#[test]
fn the_terms_of_the_link_decide_who_may_call() -> SimResult {
    let (mut sim, queue) = (unlinked_instances(1)?, || Request::Query(Query::Queue));
    assert_fails(&mut sim, OWNER, queue(), ErrorKind::NotFound, "no child s1");
    join(&mut sim, |options| options.allows_calls = false)?;
    assert_fails(
        &mut sim,
        OWNER,
        queue(),
        ErrorKind::Refused,
        "--allow-calls",
    );
    sim.change_link(FederationChange::Leave { force: false })?
        .unwrap();
    join(&mut sim, |options| options.allows_root = false)?;
    assert_fails(
        &mut sim,
        ADMINISTRATOR,
        queue(),
        ErrorKind::Denied,
        "--allow-root",
    );
    let allowed = begin(&mut sim, OWNER, queue());
    sim.finish(allowed)?;
    sim.isolate(EAST);
    assert_fails(
        &mut sim,
        OWNER,
        queue(),
        ErrorKind::Unavailable,
        "s1 has not answered",
    );
    Ok(())
}

#[test]
fn calls_need_cluster_version_2_at_both_ends() -> SimResult {
    let queue = || Request::Query(Query::Queue);
    assert_fails(
        &mut with_old_child()?,
        OWNER,
        queue(),
        ErrorKind::Refused,
        "version 2",
    );
    let mut sim = with_old_parent()?;
    assert_fails(&mut sim, OWNER, queue(), ErrorKind::Refused, "version 2");
    upgrade(sim.switch_to(PARENT), 0)?;
    sim.run_for(secs(3))?;
    let command = begin(&mut sim, OWNER, queue());
    sim.finish(command).map(drop)
}
