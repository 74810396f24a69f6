//! Losing voters, leaders and owners of services.

use banyan_api::message::{Await, Change, ErrorKind, Request, Response};
use banyan_sched::JobState;
use banyan_simnet::{
    CommandFailure, Config, DiskMode, Job, KvsOp, Program, Sim, SimResult, node_name, secs,
};

use crate::{error_of, follower, followers, lose_power, workers};

pub fn move_service(sim: &mut Sim, service: &str, node: usize) -> SimResult {
    sim.call(Request::Await(Await::MoveService {
        service: service.to_owned(),
        node: node_name(node),
    }))
    .map(drop)
}

fn owner(sim: &mut Sim, service: &str) -> SimResult<String> {
    Ok(sim
        .services()?
        .into_iter()
        .find(|info| info.name == service)
        .unwrap()
        .owner)
}

/// Creates a value, a drain, a job that has ended and a job that has not.
fn populate_state(sim: &mut Sim) -> SimResult {
    let drained = workers(sim)[0];
    sim.put("k", "v")?;
    sim.run(Job::default())?;
    sim.change(Change::Drain {
        hosts: node_name(drained),
        reason: None,
    })?;
    sim.submit(Job::of(Program::lasting(secs(5), 10))).map(drop)
}

#[test]
fn writes_succeed_within_two_seconds_of_losing_the_leader() -> SimResult {
    for seed in 0..10 {
        let mut sim = Sim::booted_with(Config {
            seed,
            ..Config::new(16, 4)
        })?;
        sim.crash(sim.expect_leader());
        let began = sim.now();
        sim.put("k", "v")?;
        assert!(
            sim.now() - began < secs(2),
            "seed {seed}: {:?}",
            sim.now() - began
        );
    }
    Ok(())
}

#[test]
fn the_council_outlives_all_its_first_voters() -> SimResult {
    let mut sim = Sim::booted(8, 2)?;
    populate_state(&mut sim)?;
    for voter in sim.voters() {
        sim.crash(voter);
        sim.await_convergence()?;
        assert!(!sim.voters().contains(&voter));
    }
    sim.audit()
}

#[test]
fn a_voter_with_an_empty_disk_returns_as_a_new_member() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    sim.put("k", "v")?;
    for voter in sim.voters() {
        sim.lose_disk(voter);
        sim.start(voter);
        sim.await_convergence()?;
    }
    sim.audit()
}

#[test]
fn nothing_is_lost_when_everything_loses_power() -> SimResult {
    let mut sim = Sim::booted(8, 2)?;
    populate_state(&mut sim)?;
    lose_power(&mut sim);
    sim.audit()
}

#[test]
fn everything_restarts_on_new_ports_with_no_seed_in_the_council() -> SimResult {
    let mut config = Config::new(9, 2);
    config.settings.council_nodes = Some("n[5-8]".to_owned());
    let mut sim = Sim::booted_with(config)?;
    assert!(
        sim.voters().iter().all(|&voter| voter >= 5),
        "{:?}",
        sim.voters()
    );
    populate_state(&mut sim)?;
    for node in sim.all_nodes() {
        sim.crash(node);
        sim.change_port(node);
    }
    sim.all_nodes().for_each(|node| sim.start(node));
    sim.audit()
}

#[test]
fn nodes_that_have_all_moved_rejoin_soon_after_their_only_seed_returns() -> SimResult {
    let mut sim = Sim::booted_with(Config {
        seed_nodes: 1,
        ..Config::new(12, 2)
    })?;
    sim.all_nodes().for_each(|node| sim.change_port(node));
    sim.all_nodes().skip(1).for_each(|node| sim.start(node));
    sim.run_for(secs(8))?;
    sim.start(0);
    // 2 s of this go into making sure that each node has moved, and is not a copy.
    let took = sim.await_convergence()?;
    assert!(took < secs(5), "{took:?}");
    sim.audit()
}

#[test]
fn seeds_that_lose_their_disks_found_no_second_instance() -> SimResult {
    let mut config = Config::new(9, 2);
    config.settings.council_nodes = Some("n[5-8]".to_owned());
    let mut sim = Sim::booted_with(config)?;
    sim.put("k", "v")?;
    (0..3).for_each(|seed| sim.lose_disk(seed));
    (0..3).for_each(|seed| sim.start(seed));
    sim.audit()
}

#[test]
fn a_voter_that_returns_from_a_partition_changes_no_epoch() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let before = sim.services()?;
    sim.partition(&[follower(&sim)]);
    sim.run_for(secs(20))?;
    sim.heal();
    sim.await_convergence()?;
    assert_eq!(sim.services()?, before);
    Ok(())
}

#[test]
fn a_leader_with_a_full_disk_is_replaced() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let (stalled, began) = (sim.expect_leader(), sim.now());
    sim.set_disk_mode(stalled, DiskMode::Full);
    sim.put("k", "v")?;
    assert!(sim.now() - began < secs(5));
    assert_ne!(sim.expect_leader(), stalled);
    sim.set_disk_mode(stalled, DiskMode::Healthy);
    sim.audit()
}

#[test]
fn writes_resume_when_full_disks_have_room_again() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    sim.all_nodes()
        .for_each(|node| sim.set_disk_mode(node, DiskMode::Full));
    let write = sim.begin_kvs_op(&[0], KvsOp::put("k", "v"));
    assert_eq!(error_of(&mut sim, write)?.kind, ErrorKind::Disk);
    sim.all_nodes()
        .for_each(|node| sim.set_disk_mode(node, DiskMode::Healthy));
    sim.await_disk_space()?;
    sim.put("k", "w")?;
    sim.audit()
}

#[test]
fn voters_that_restart_with_room_are_no_longer_taken_for_full() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let full = followers(&sim);
    (full.iter()).for_each(|&node| sim.set_disk_mode(node, DiskMode::Full));
    let write = sim.begin_kvs_op(&[sim.expect_leader()], KvsOp::put("k", "v"));
    assert_eq!(error_of(&mut sim, write)?.kind, ErrorKind::Disk);
    for &node in &full {
        sim.kill_agent(node);
        sim.set_disk_mode(node, DiskMode::Healthy);
        sim.start(node);
    }
    sim.run_for(secs(1))?;
    sim.put("k", "w")?;
    sim.audit()
}

#[test]
fn a_paused_leader_drains_nothing_and_all_take_jobs_again() -> SimResult {
    let mut sim = Sim::booted(8, 2)?;
    let leader = sim.expect_leader();
    sim.set_frozen(leader, true);
    sim.run_for(secs(20))?;
    sim.set_frozen(leader, false);
    sim.await_convergence()?;
    assert!(sim.nodes()?.iter().all(|node| !node.drained));
    assert_eq!(
        sim.run(Job::default().across(8))?.state,
        JobState::Completed
    );
    Ok(())
}

#[test]
fn services_move_to_any_node_and_lose_no_request() -> SimResult {
    let mut sim = Sim::booted(8, 2)?;
    for (service, node) in [("sched", workers(&sim)[0]), ("kvs", workers(&sim)[1])] {
        let commands = [
            sim.begin_kvs_op(&[7], KvsOp::put("k", "v")),
            sim.begin_job(&[6], Job::default().in_foreground()),
        ];
        move_service(&mut sim, service, node)?;
        assert_eq!(owner(&mut sim, service)?, node_name(node));
        commands
            .into_iter()
            .try_for_each(|command| sim.finish(command).map(drop))?;
    }
    sim.audit()
}

#[test]
fn a_lost_scheduler_is_replaced_unaided() -> SimResult {
    let mut sim = Sim::booted(8, 2)?;
    let doomed = workers(&sim)[0];
    move_service(&mut sim, "sched", doomed)?;
    sim.crash(doomed);
    let job = Job::default().on(&workers(&sim));
    assert_eq!(sim.run(job)?.state, JobState::Completed);
    assert_ne!(owner(&mut sim, "sched")?, node_name(doomed));
    Ok(())
}

#[test]
fn without_a_quorum_tasks_run_on_and_clients_say_why_they_wait() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let (voters, worker) = (sim.voters(), workers(&sim)[0]);
    let job = sim.submit(Job::of(Program::lasting(secs(90), 10)).on(&[worker]))?;
    sim.run_for(secs(1))?;
    voters[..2].iter().for_each(|&voter| sim.crash(voter));
    let write = sim.begin_kvs_op(&[worker], KvsOp::put("k", "v"));
    assert!(
        matches!(sim.outcome(write)?, Err(CommandFailure::Error(error)) if error.kind == ErrorKind::Unavailable)
    );
    assert!(
        sim.command(write)
            .notices()
            .any(|notice| notice.contains("leader"))
    );
    sim.run_for(secs(120))?;
    sim.start(voters[0]);
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    sim.audit()
}

#[test]
fn a_survivor_recovers_a_lost_council_and_old_voters_rejoin() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    populate_state(&mut sim)?;
    sim.await_convergence()?;
    let survivor = follower(&sim);
    let lost: Vec<_> = sim
        .voters()
        .into_iter()
        .filter(|&voter| voter != survivor)
        .collect();
    lost.iter().for_each(|&voter| sim.crash(voter));
    sim.run_for(secs(10))?;
    let recover = sim.begin(&[survivor], Request::Recover { force: true });
    assert!(
        matches!(sim.finish(recover)?, Response::Recovery(recovery) if recovery.voters.len() == 2)
    );
    sim.put("later", "v")?;
    sim.audit()?;
    lost.iter().for_each(|&voter| sim.start(voter));
    sim.audit()
}

#[test]
fn a_leader_that_has_taken_over_a_name_is_found_by_a_node_with_an_old_member_list() -> SimResult {
    let mut config = Config::new(3, 2);
    config.settings.council = 1;
    let mut sim = Sim::booted_with(config)?;
    sim.await_convergence()?;
    let [absent, interim, successor] = [0, 1, 2].map(|step| (sim.expect_leader() + step) % 3);
    move_service(&mut sim, "kvs", interim)?;
    sim.await_convergence()?;
    sim.partition(&[absent]);
    sim.lose_disk(successor);
    sim.start(successor);
    sim.run_for(secs(10))?;
    let request = Await::MoveService {
        service: "kvs".into(),
        node: node_name(successor),
    };
    let moving = sim.begin(&[successor], Request::Await(request));
    sim.finish(moving)?;
    sim.run_for(secs(5))?;
    sim.crash(interim);
    sim.heal();
    let took = sim.await_convergence()?;
    assert!(took < secs(5), "{took:?}");
    sim.audit()
}

#[test]
fn a_leader_that_has_no_node_id_yet_ignores_the_scheduler() -> SimResult {
    for seed in 0..40 {
        let mut config = Config {
            seed_nodes: 1,
            seed,
            ..Config::new(3, 2)
        };
        config.settings.council = 1;
        let mut sim = Sim::booted_with(config)?;
        move_service(&mut sim, "sched", 1)?;
        sim.run_for(secs(1) / 40 * seed as u32)?;
        // With n2 frozen no start gets past its roll call, so the scheduler keeps proposing one.
        sim.set_frozen(2, true);
        let mut job = Job::default();
        job.request.nodes = Some(3);
        sim.begin_job(&[1], job);
        sim.run_for(secs(1) / 5)?;
        sim.kill_agent(0);
        sim.set_disk_mode(0, DiskMode::Slow(secs(2)));
        sim.start(0);
        sim.run_for(secs(8))?;
        sim.set_disk_mode(0, DiskMode::Healthy);
        sim.set_frozen(2, false);
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn wiped_seeds_found_no_instance_at_any_point_of_the_voters_tick() -> SimResult {
    for tenths in 0..10 {
        let mut config = Config {
            seed: tenths.into(),
            ..Config::new(6, 2)
        };
        config.settings.council_nodes = Some("n[3-5]".into());
        let mut sim = Sim::booted_with(config)?;
        sim.await_convergence()?;
        sim.put("k", "v")?;
        sim.run_for(secs(10) + secs(1) / 10 * tenths)?;
        for seed in 0..3 {
            sim.lose_disk(seed);
            sim.start(seed);
        }
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn a_leader_replaces_the_member_that_it_was_before_it_lost_its_log() -> SimResult {
    let mut config = Config::new(5, 2);
    config.settings.council = 5;
    let mut sim = Sim::booted_with(config)?;
    sim.await_convergence()?;
    let mut others = followers(&sim);
    others.sort_by_key(|&node| sim.inspect(node).unwrap().overlay.node_id());
    let (restored, absent) = (others[0], others[3]);
    let image = sim.copy_disk(restored);
    sim.put("k", "v")?;
    sim.run_for(secs(1))?;
    sim.crash(absent);
    sim.run_for(secs(15))?;
    // The node sets its old log aside, and votes as a new member. Of the two lost members, the one with the
    // higher node id is removed, so the node is left with two.
    sim.restore_disk(restored, &image);
    sim.start(restored);
    sim.run_until(secs(30), "the absent voter is removed", |sim| {
        sim.voters().len() == 4
    })?;
    assert!(!sim.voters().contains(&absent));
    move_service(&mut sim, "kvs", restored)?;
    sim.start(absent);
    sim.await_convergence()?;
    assert_eq!(sim.voters().len(), 5);
    sim.audit()
}

#[test]
fn a_sole_voter_that_was_frozen_keeps_the_foreground_jobs() -> SimResult {
    let mut config = Config::new(3, 2);
    config.settings.council = 1;
    let mut sim = Sim::booted_with(config)?;
    sim.await_convergence()?;
    let (leader, sockets) = (sim.expect_leader(), workers(&sim));
    let job = Job::of(Program::lasting(secs(70), 4)).on(&sockets[1..]);
    let run = sim.begin_job(&sockets, job.in_foreground());
    sim.run_for(secs(2))?;
    sim.set_frozen(leader, true);
    // An agent fails a call after 30 s without a leader. The client outlasts its lease of 45 s because it
    // moves to the second agent, where that time starts again.
    sim.run_for(secs(26))?;
    sim.kill_agent(sockets[0]);
    sim.run_for(secs(20))?;
    sim.set_frozen(leader, false);
    sim.run_for(secs(15))?;
    sim.start(sockets[0]);
    assert_eq!(sim.finish_job(run)?.state, JobState::Completed);
    sim.audit()
}
