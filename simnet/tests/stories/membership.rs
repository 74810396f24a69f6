//! Who is up, who is down, and who belongs.

use banyan_api::message::{Await, Change, Progress, Request};
use banyan_sched::JobState;
use banyan_simnet::{
    Config, DiskHealth, Errand, Job, Net, Program, Verdict, Weather, millis, name_of, secs,
};

use crate::{deepest_branch, workers};

fn all_see_down(net: &Net, dead: usize) -> bool {
    net.running().all(|node| !net.sees_up(node, dead))
}

/// Fails if the leader ever counts one of `nodes` as down.
fn stay_up(net: &mut Net, nodes: &[usize], seconds: u64) -> Verdict {
    for _ in 0..seconds * 10 {
        net.run_for(millis(100))?;
        if let Some(leader) = net.leader() {
            assert_eq!(
                nodes.iter().find(|&&node| !net.sees_up(leader, node)),
                None,
                "at {:?}",
                net.now()
            );
        }
    }
    Ok(())
}

#[test]
fn all_know_of_a_death_within_five_seconds() -> Verdict {
    for nodes in [16, 64] {
        let mut net = Net::booted(nodes, 16)?;
        for dead in [workers(&net)[0], net.root()] {
            net.crash(dead);
            net.run_until(secs(5), "all see it down", |net| all_see_down(net, dead))?;
        }
    }
    Ok(())
}

#[test]
fn a_short_pause_is_refuted() -> Verdict {
    let mut net = Net::booted(16, 4)?;
    let paused = workers(&net)[0];
    net.set_frozen(paused, true);
    net.run_until(secs(3), "it is suspect", |net| {
        net.suspects(net.root(), paused)
    })?;
    net.set_frozen(paused, false);
    stay_up(&mut net, &[paused], 10)?;
    assert!(!net.suspects(net.root(), paused));
    Ok(())
}

#[test]
fn no_live_node_is_marked_down_under_load_and_loss() -> Verdict {
    let mut net = Net::booted(16, 4)?;
    let job = net.submit(Job::of(Program::lasting(secs(280), 10)).across(16))?;
    net.set_weather(Weather {
        loss: 0.05,
        ..Weather::default()
    });
    let all: Vec<_> = net.all().collect();
    all.iter()
        .for_each(|&node| net.set_load(node, 10, millis(40)));
    stay_up(&mut net, &all, 300)?;
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    Ok(())
}

#[test]
fn a_starved_node_gets_no_healthy_one_marked_down() -> Verdict {
    let mut net = Net::booted(16, 2)?;
    for starved in [deepest_branch(&net)[2], net.root()] {
        net.set_load(starved, 100, secs(3));
        net.set_disk(starved, DiskHealth::Slow(secs(3)));
        let healthy: Vec<_> = net.all().filter(|&node| node != starved).collect();
        stay_up(&mut net, &healthy, 60)?;
        net.set_load(starved, 0, secs(0));
        net.set_disk(starved, DiskHealth::Sound);
        net.settle()?;
    }
    Ok(())
}

#[test]
fn all_are_up_within_five_seconds_of_a_long_partition() -> Verdict {
    let mut net = Net::booted(16, 4)?;
    let minority = [&[net.root()], &workers(&net)[..5]].concat();
    let bulk = net.begin_job(
        &[workers(&net)[7]],
        Job::of(Program::lasting(secs(25), 20_000))
            .across(16)
            .in_foreground(),
    );
    net.run_for(secs(1))?;
    net.partition(&minority);
    let writes: Vec<_> = minority
        .iter()
        .map(|&node| net.begin_errand(&[node], Errand::put("k", "v")))
        .collect();
    net.run_for(secs(20))?;
    assert!(
        writes
            .iter()
            .all(|&write| net.command(write).outcome.is_none())
    );
    net.heal();
    net.run_until(secs(5), "all are up", |net| {
        net.all().all(|a| net.all().all(|b| net.sees_up(a, b)))
    })?;
    assert_eq!(net.finish_job(bulk)?.state, JobState::Completed);
    net.audit()
}

#[test]
fn half_the_nodes_die_and_the_rest_run_jobs_within_ten_seconds() -> Verdict {
    let mut net = Net::booted(64, 4)?;
    let dead = [&[net.root()], &workers(&net)[..31]].concat();
    dead.iter().for_each(|&node| net.crash(node));
    let (began, rest) = (net.now(), net.running().collect::<Vec<_>>());
    assert_eq!(
        net.run(Job::default().on(&rest))?.state,
        JobState::Completed
    );
    assert!(net.now() - began < secs(10), "{:?}", net.now() - began);
    Ok(())
}

#[test]
fn a_node_with_a_new_name_joins_and_takes_jobs() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let newcomer = net.add_machine();
    net.start(newcomer);
    net.settle()?;
    assert_eq!(
        net.run(Job::default().on(&[newcomer]))?.state,
        JobState::Completed
    );
    Ok(())
}

#[test]
fn a_node_that_is_down_can_be_removed() -> Verdict {
    let mut net = Net::booted(6, 2)?;
    let dead = workers(&net)[0];
    net.crash(dead);
    net.settle()?;
    net.change(Change::NodeRemove {
        hosts: name_of(dead),
    })?;
    assert!(net.nodes()?.iter().all(|node| node.name != name_of(dead)));
    net.start(dead);
    net.audit()
}

#[test]
fn waiting_for_nodes_names_the_missing_one_and_none_below_it() -> Verdict {
    let mut net = Net::booted(9, 2)?;
    let dead = deepest_branch(&net)[1];
    net.crash(dead);
    net.settle()?;
    let wait = net.begin(&[net.root()], Request::Await(Await::Nodes { count: 9 }));
    net.run_for(secs(3))?;
    let Some(Progress::Waiting(clause)) = net.command(wait).progress.last() else {
        panic!("no news")
    };
    assert!(
        clause.contains("8 of 9") && clause.contains(&name_of(dead)),
        "{clause}"
    );
    Ok(())
}

#[test]
fn all_are_up_after_overlapping_restarts() -> Verdict {
    let mut net = Net::booted(12, 2)?;
    for step in 0..60 {
        net.kill_agent(step * 5 % 12);
        net.start((step + 9) * 5 % 12);
        net.run_for(millis(150))?;
    }
    net.all().for_each(|node| net.start(node));
    assert!(net.settle()? < secs(15));
    Ok(())
}

#[test]
fn an_instance_is_founded_with_its_seeds_started_last() -> Verdict {
    let mut net = Net::new(Config::new(15, 2));
    for node in net.all().rev() {
        net.start(node);
        net.run_for(millis(700))?;
    }
    net.audit()
}
