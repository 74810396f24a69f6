//! Losing voters, leaders and owners of services.

use banyan_api::message::{Await, Change, ErrorKind, Request, Response};
use banyan_sched::JobState;
use banyan_simnet::{
    Config, DiskHealth, Errand, Failure, Job, Net, Program, Verdict, name_of, secs,
};

use crate::{error_of, follower, followers, lose_power, workers};

pub fn move_service(net: &mut Net, service: &str, node: usize) -> Verdict {
    net.call(Request::Await(Await::MoveService {
        service: service.to_owned(),
        node: name_of(node),
    }))
    .map(drop)
}

fn owner(net: &mut Net, service: &str) -> Verdict<String> {
    Ok(net
        .services()?
        .into_iter()
        .find(|info| info.name == service)
        .unwrap()
        .owner)
}

/// A value, a drain, a job that has ended and one that waits.
fn leave_things_to_lose(net: &mut Net) -> Verdict {
    let drained = workers(net)[0];
    net.put("k", "v")?;
    net.run(Job::default())?;
    net.change(Change::Drain {
        hosts: name_of(drained),
        reason: None,
    })?;
    net.submit(Job::of(Program::lasting(secs(5), 10))).map(drop)
}

#[test]
fn writes_succeed_within_two_seconds_of_losing_the_root() -> Verdict {
    for seed in 0..10 {
        let mut net = Net::booted_with(Config {
            seed,
            ..Config::new(16, 4)
        })?;
        net.crash(net.root());
        let began = net.now();
        net.put("k", "v")?;
        assert!(
            net.now() - began < secs(2),
            "seed {seed}: {:?}",
            net.now() - began
        );
    }
    Ok(())
}

#[test]
fn the_council_outlives_all_its_first_voters() -> Verdict {
    let mut net = Net::booted(8, 2)?;
    leave_things_to_lose(&mut net)?;
    for voter in net.voters() {
        net.crash(voter);
        net.settle()?;
        assert!(!net.voters().contains(&voter));
    }
    net.audit()
}

#[test]
fn a_voter_with_an_empty_disk_returns_as_a_new_member() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    net.put("k", "v")?;
    for voter in net.voters() {
        net.lose_disk(voter);
        net.start(voter);
        net.settle()?;
    }
    net.audit()
}

#[test]
fn nothing_is_lost_when_everything_loses_power() -> Verdict {
    let mut net = Net::booted(8, 2)?;
    leave_things_to_lose(&mut net)?;
    lose_power(&mut net);
    net.audit()
}

#[test]
fn everything_restarts_on_new_ports_with_no_seed_in_the_council() -> Verdict {
    let mut config = Config::new(9, 2);
    config.settings.council_nodes = Some("n[5-8]".to_owned());
    let mut net = Net::booted_with(config)?;
    assert!(
        net.voters().iter().all(|&voter| voter >= 5),
        "{:?}",
        net.voters()
    );
    leave_things_to_lose(&mut net)?;
    for node in net.all() {
        net.crash(node);
        net.change_port(node);
    }
    net.all().for_each(|node| net.start(node));
    net.audit()
}

#[test]
fn seeds_that_lose_their_disks_found_no_second_instance() -> Verdict {
    let mut config = Config::new(9, 2);
    config.settings.council_nodes = Some("n[5-8]".to_owned());
    let mut net = Net::booted_with(config)?;
    net.put("k", "v")?;
    (0..3).for_each(|seed| net.lose_disk(seed));
    (0..3).for_each(|seed| net.start(seed));
    net.audit()
}

#[test]
fn a_voter_that_returns_from_a_partition_changes_no_epoch() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let before = net.services()?;
    net.partition(&[follower(&net)]);
    net.run_for(secs(20))?;
    net.heal();
    net.settle()?;
    assert_eq!(net.services()?, before);
    Ok(())
}

#[test]
fn a_leader_with_a_full_disk_is_replaced() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let (stalled, began) = (net.root(), net.now());
    net.set_disk(stalled, DiskHealth::Full);
    net.put("k", "v")?;
    assert!(net.now() - began < secs(5));
    assert_ne!(net.root(), stalled);
    net.set_disk(stalled, DiskHealth::Sound);
    net.audit()
}

#[test]
fn writes_resume_when_full_disks_have_room_again() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    net.all()
        .for_each(|node| net.set_disk(node, DiskHealth::Full));
    let write = net.begin_errand(&[0], Errand::put("k", "v"));
    assert_eq!(error_of(&mut net, write)?.kind, ErrorKind::Disk);
    net.all()
        .for_each(|node| net.set_disk(node, DiskHealth::Sound));
    net.await_room()?;
    net.put("k", "w")?;
    net.audit()
}

#[test]
fn voters_that_restart_with_room_are_no_longer_taken_for_full() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let full = followers(&net);
    (full.iter()).for_each(|&node| net.set_disk(node, DiskHealth::Full));
    let write = net.begin_errand(&[net.root()], Errand::put("k", "v"));
    assert_eq!(error_of(&mut net, write)?.kind, ErrorKind::Disk);
    for &node in &full {
        net.kill_agent(node);
        net.set_disk(node, DiskHealth::Sound);
        net.start(node);
    }
    net.run_for(secs(1))?;
    net.put("k", "w")?;
    net.audit()
}

#[test]
fn a_paused_root_drains_nothing_and_all_take_jobs_again() -> Verdict {
    let mut net = Net::booted(8, 2)?;
    let root = net.root();
    net.set_frozen(root, true);
    net.run_for(secs(20))?;
    net.set_frozen(root, false);
    net.settle()?;
    assert!(net.nodes()?.iter().all(|node| !node.drained));
    assert_eq!(
        net.run(Job::default().across(8))?.state,
        JobState::Completed
    );
    Ok(())
}

#[test]
fn services_move_to_any_node_and_lose_no_request() -> Verdict {
    let mut net = Net::booted(8, 2)?;
    for (service, node) in [("sched", workers(&net)[0]), ("kvs", workers(&net)[1])] {
        let commands = [
            net.begin_errand(&[7], Errand::put("k", "v")),
            net.begin_job(&[6], Job::default().in_foreground()),
        ];
        move_service(&mut net, service, node)?;
        assert_eq!(owner(&mut net, service)?, name_of(node));
        commands
            .into_iter()
            .try_for_each(|command| net.finish(command).map(drop))?;
    }
    net.audit()
}

#[test]
fn a_lost_scheduler_is_replaced_unaided() -> Verdict {
    let mut net = Net::booted(8, 2)?;
    let doomed = workers(&net)[0];
    move_service(&mut net, "sched", doomed)?;
    net.crash(doomed);
    let job = Job::default().on(&workers(&net));
    assert_eq!(net.run(job)?.state, JobState::Completed);
    assert_ne!(owner(&mut net, "sched")?, name_of(doomed));
    Ok(())
}

#[test]
fn without_a_quorum_tasks_run_on_and_clients_say_why_they_wait() -> Verdict {
    let mut net = Net::booted(6, 2)?;
    let (voters, worker) = (net.voters(), workers(&net)[0]);
    let job = net.submit(Job::of(Program::lasting(secs(90), 10)).on(&[worker]))?;
    net.run_for(secs(1))?;
    voters[..2].iter().for_each(|&voter| net.crash(voter));
    let write = net.begin_errand(&[worker], Errand::put("k", "v"));
    assert!(
        matches!(net.outcome(write)?, Err(Failure::Error(error)) if error.kind == ErrorKind::Unavailable)
    );
    assert!(
        net.command(write)
            .notices()
            .any(|notice| notice.contains("leader"))
    );
    net.run_for(secs(120))?;
    net.start(voters[0]);
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    net.audit()
}

#[test]
fn a_survivor_recovers_a_lost_council_and_old_voters_rejoin() -> Verdict {
    let mut net = Net::booted(7, 2)?;
    leave_things_to_lose(&mut net)?;
    net.settle()?;
    let survivor = follower(&net);
    let lost: Vec<_> = net
        .voters()
        .into_iter()
        .filter(|&voter| voter != survivor)
        .collect();
    lost.iter().for_each(|&voter| net.crash(voter));
    net.run_for(secs(10))?;
    let recover = net.begin(&[survivor], Request::Recover { force: true });
    assert!(
        matches!(net.finish(recover)?, Response::Recovery(recovery) if recovery.voters.len() == 2)
    );
    net.put("later", "v")?;
    net.audit()?;
    lost.iter().for_each(|&voter| net.start(voter));
    net.audit()
}

#[test]
fn a_leader_that_has_taken_over_a_name_is_found_by_a_node_with_an_old_roster() -> Verdict {
    let mut config = Config::new(3, 2);
    config.settings.council = 1;
    let mut net = Net::booted_with(config)?;
    net.settle()?;
    let [absent, interim, heir] = [0, 1, 2].map(|step| (net.root() + step) % 3);
    move_service(&mut net, "kvs", interim)?;
    net.settle()?;
    net.partition(&[absent]);
    net.lose_disk(heir);
    net.start(heir);
    net.run_for(secs(10))?;
    let request = Await::MoveService {
        service: "kvs".into(),
        node: name_of(heir),
    };
    let moving = net.begin(&[heir], Request::Await(request));
    net.finish(moving)?;
    net.run_for(secs(5))?;
    net.crash(interim);
    net.heal();
    let took = net.settle()?;
    assert!(took < secs(5), "{took:?}");
    net.audit()
}

#[test]
fn a_leader_that_has_no_rank_yet_ignores_the_scheduler() -> Verdict {
    for seed in 0..40 {
        let mut config = Config {
            seeds: 1,
            seed,
            ..Config::new(3, 2)
        };
        config.settings.council = 1;
        let mut net = Net::booted_with(config)?;
        move_service(&mut net, "sched", 1)?;
        net.run_for(secs(1) / 40 * seed as u32)?;
        // No start gets past its roll call, so the scheduler is still proposing one.
        net.set_frozen(2, true);
        let mut job = Job::default();
        job.shape.nodes = Some(3);
        net.begin_job(&[1], job);
        net.run_for(secs(1) / 5)?;
        net.kill_agent(0);
        net.set_disk(0, DiskHealth::Slow(secs(2)));
        net.start(0);
        net.run_for(secs(8))?;
        net.set_disk(0, DiskHealth::Sound);
        net.set_frozen(2, false);
        net.audit()?;
    }
    Ok(())
}

#[test]
fn wiped_seeds_found_nothing_at_whatever_point_of_the_voters_beat() -> Verdict {
    for tenths in 0..10 {
        let mut config = Config {
            seed: tenths.into(),
            ..Config::new(6, 2)
        };
        config.settings.council_nodes = Some("n[3-5]".into());
        let mut net = Net::booted_with(config)?;
        net.settle()?;
        net.put("k", "v")?;
        net.run_for(secs(10) + secs(1) / 10 * tenths)?;
        for seed in 0..3 {
            net.lose_disk(seed);
            net.start(seed);
        }
        net.audit()?;
    }
    Ok(())
}
