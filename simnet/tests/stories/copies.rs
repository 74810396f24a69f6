//! State directories that were copied: to a test host, into an image, or back from a backup.

use std::time::Duration;

use banyan_api::kvs::Freshness;
use banyan_api::message::{Change, Request, Response};
use banyan_sched::{JobId, JobState};
use banyan_simnet::{Config, Errand, Image, Job, Net, Node, Program, Verdict, millis, secs};

use crate::council::move_service;
use crate::{follower, followers, lose_power, workers};

pub fn doctor_says(net: &mut Net, node: Node, words: &str) -> Verdict<bool> {
    let examination = net.begin(&[node], Request::Examine);
    let Response::Findings(findings) = net.finish(examination)? else {
        panic!("no findings")
    };
    Ok(findings.iter().any(|found| found.problem.contains(words)))
}

fn recover(net: &mut Net, survivor: Node) -> Verdict {
    let recovery = net.begin(&[survivor], Request::Recover { force: true });
    net.finish(recovery).map(drop)
}

/// Of a voter that has every entry so far.
fn recovered_copy(net: &mut Net) -> Verdict<Image> {
    net.put("k", "old")?;
    net.run_for(secs(1))?;
    net.copy_disk(follower(net)).recovered()
}

/// Two of three voters are away for long, while a recovered copy is in reach.
pub fn a_minority_meets_a_recovered_copy(mut net: Net) -> Verdict {
    let image = recovered_copy(&mut net)?;
    net.put("k", "new")?;
    let away = [net.root(), follower(&net)];
    net.start_copy(&image, None);
    away.iter().for_each(|&voter| net.crash(voter));
    net.run_for(secs(26))?;
    away.iter().for_each(|&voter| net.start(voter));
    net.audit()
}

#[test]
fn a_recovered_copy_and_the_healthy_instance_refuse_each_other() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let (image, original) = (recovered_copy(&mut net)?, follower(&net));
    net.put("k", "new")?;
    let job = net.submit(Job::of(Program::lasting(secs(30), 10)).across(5))?;
    let host = net.start_copy(&image, Some(original));
    net.run_for(secs(25))?;
    let root = net.root();
    assert!(doctor_says(&mut net, root, "was recovered from a copy")?);
    assert!(doctor_says(&mut net, host, "from before the recovery")?);
    net.kill_agent(root);
    net.run_for(secs(3))?;
    net.start(root);
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    lose_power(&mut net);
    net.audit()?;
    net.crash(host);
    net.run_for(secs(20))?;
    assert!(!doctor_says(&mut net, root, "recovered")?);
    Ok(())
}

#[test]
fn an_instance_that_restarts_beside_a_recovered_copy_stays_even_with_nothing_to_lose() -> Verdict {
    let mut net = Net::booted(4, 2)?;
    let image = recovered_copy(&mut net)?;
    net.all().for_each(|node| net.crash(node));
    net.start_copy(&image, None);
    net.run_for(secs(2))?;
    net.all().for_each(|node| net.start(node));
    net.run_for(secs(25))?;
    net.audit()
}

#[test]
fn a_majority_that_was_only_cut_off_joins_a_recovery_when_it_is_abandoned() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let (root, survivor) = (net.root(), follower(&net));
    net.partition(&[survivor]);
    net.run_for(secs(8))?;
    recover(&mut net, survivor)?;
    net.heal();
    net.run_for(secs(25))?;
    let generation = |net: &Net, node| net.inspect(node).unwrap().memory.generation.count;
    assert!((net.all()).all(|node| generation(&net, node) == u32::from(node == survivor)));
    let abandon = net.begin(&[root], Request::Abandon);
    net.finish(abandon)?;
    net.audit()
}

#[test]
fn a_lost_voter_that_returns_with_more_than_was_recovered_keeps_its_log() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let (root, survivor) = (net.root(), follower(&net));
    net.crash(survivor);
    net.put("k", "v")?;
    net.run_for(secs(1))?;
    net.all().for_each(|node| net.crash(node));
    net.start(survivor);
    recover(&mut net, survivor)?;
    net.start(root);
    net.run_for(secs(30))?;
    assert!(doctor_says(&mut net, root, "recover --abandon")?);
    let state = net.inspect(root).unwrap().state.unwrap();
    assert_eq!(state.store.revision(), net.revision());
    Ok(())
}

#[test]
fn all_join_a_recovery_from_a_backup_at_a_new_address() -> Verdict {
    let mut config = Config::new(6, 2);
    config.settings.council_nodes = Some("n[3-5]".into());
    let mut net = Net::booted_with(config)?;
    let job = net.submit(Job::of(Program::lasting(secs(40), 10)).on(&[0, 1, 2]))?;
    net.run_for(secs(2))?;
    let backup = net.copy_disk(3);
    (3..6).for_each(|voter| net.lose_disk(voter));
    net.restore_disk(3, &backup);
    net.change_port(3);
    (3..6).for_each(|voter| net.start(voter));
    recover(&mut net, 3)?;
    net.settle()?;
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    net.audit()
}

/// Gives the leader, a voter that is back on an old copy, and one that lacks the last write. All are off.
fn lose_a_write_with_a_backup(net: &mut Net, can_tell: bool) -> Verdict<[Node; 3]> {
    let [restored, lagging] = followers(net)[..] else {
        panic!("there are three voters")
    };
    let (root, backup) = (net.root(), net.copy_disk(restored));
    if can_tell {
        net.put("k", "old")?;
        net.run_for(secs(1))?;
    }
    net.crash(lagging);
    net.put("k", "new")?;
    net.crash(root);
    net.restore_disk(restored, &backup);
    Ok([root, restored, lagging])
}

#[test]
fn a_voter_that_is_put_back_elects_no_leader_while_the_only_other_can_tell() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let [root, restored, lagging] = lose_a_write_with_a_backup(&mut net, true)?;
    net.start(restored);
    net.run_for(secs(3))?;
    net.start(lagging);
    let read = net.begin_errand(&[lagging], Errand::Get("k".into(), Freshness::Latest));
    net.run_for(secs(10))?;
    assert_eq!(net.leader(), None);
    assert!(doctor_says(&mut net, restored, "old copy")?);
    net.start(root);
    net.finish(read)?;
    net.audit()
}

#[test]
fn a_voter_that_is_put_back_leaves_the_election_to_the_longest_log() -> Verdict {
    for seed in 0..6 {
        let mut net = Net::booted_with(Config {
            seed,
            ..Config::new(3, 2)
        })?;
        net.run_for(secs(1))?;
        let [root, restored, lagging] = lose_a_write_with_a_backup(&mut net, false)?;
        net.start(restored);
        net.start(lagging);
        net.run_for(millis(200 * seed))?;
        net.start(root);
        net.audit()?;
    }
    Ok(())
}

#[test]
fn a_voter_that_is_put_back_under_a_leader_gets_a_new_log() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let restored = follower(&net);
    let backup = net.copy_disk(restored);
    net.put("k", "v")?;
    net.restore_disk(restored, &backup);
    net.start(restored);
    net.settle()?;
    move_service(&mut net, "kvs", restored)?;
    net.audit()
}

#[test]
fn all_voters_move_to_new_disks_together_or_one_by_one() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let members = |net: &Net| {
        let replica = net.inspect(net.root()).unwrap().replica.unwrap();
        replica.membership().clone()
    };
    let first = members(&net);
    for group in [&[0, 1, 2][..], &[0], &[1], &[2]] {
        net.put("k", format!("{group:?}"))?;
        group.iter().for_each(|&node| net.crash(node));
        for &node in group {
            let image = net.copy_disk(node);
            net.restore_disk(node, &image);
            net.start(node);
        }
        net.settle()?;
    }
    assert_eq!(members(&net), first);
    net.audit()
}

/// Starts a copy of `original`, under that one's name or its own, and expects it to say why it stops.
fn is_refused(net: &mut Net, image: &Image, original: Node, namesake: Option<Node>) -> Verdict {
    let copy = net.start_copy(image, namesake);
    net.run_until(secs(15), "the copy stops", |net| !net.is_running(copy))?;
    let Some(Err(why)) = net.exit(copy) else {
        panic!("it gives no reason")
    };
    assert!(
        why.contains(&format!("copy of that of n{original}")),
        "{why}"
    );
    Ok(())
}

#[test]
fn an_image_of_a_live_node_displaces_nobody() -> Verdict {
    for nodes in [5, 2, 1] {
        let mut net = Net::booted(nodes, 2)?;
        let images = Vec::from_iter(net.all().map(|node| net.copy_disk(node)));
        let job = net.submit(Job::of(Program::lasting(secs(40), 10)).across(nodes))?;
        net.run_for(secs(1))?;
        for (original, image) in images.iter().enumerate() {
            is_refused(&mut net, image, original, None)?;
            // The original has then started as often as the copy.
            net.kill_agent(original);
            net.start(original);
            net.settle()?;
            is_refused(&mut net, image, original, Some(original))?;
        }
        let info = net.wait(job)?;
        assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
        net.audit()?;
    }
    Ok(())
}

#[test]
fn an_image_under_a_new_name_takes_nothing_from_a_node_whose_agent_is_away() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let original = workers(&net)[0];
    let job = net.submit(Job::of(Program::lasting(secs(20), 10)).on(&[original]))?;
    net.run_for(secs(1))?;
    net.kill_agent(original);
    let image = net.copy_disk(original);
    is_refused(&mut net, &image, original, None)?;
    net.start(original);
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    net.audit()
}

/// Starts a job on `node`, and puts the image back under it.
fn put_back_under_a_job(net: &mut Net, node: Node, image: &Image) -> Verdict<JobId> {
    let job = net.submit(Job::of(Program::lasting(secs(5), 10)).on(&[node]))?;
    net.run_for(secs(1))?;
    net.restore_disk(node, image);
    net.start(node);
    Ok(job)
}

#[test]
fn a_node_that_boots_from_one_image_again_and_again_joins_as_itself() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let node = workers(&net)[0];
    let image = net.copy_disk(node);
    for _ in 0..3 {
        let job = put_back_under_a_job(&mut net, node, &image)?;
        let info = net.wait(job)?;
        assert_eq!((info.state, info.attempt), (JobState::Completed, 2));
        // Each new keeper makes a report, so the leader has later ones than the next agent's first.
        for _ in 0..3 {
            net.kill_keeper(node);
            net.run_for(secs(2))?;
        }
    }
    net.audit()
}

#[test]
fn an_image_that_is_put_back_again_under_a_clock_that_is_behind_says_why_it_stops() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let node = workers(&net)[0];
    let image = net.copy_disk(node);
    let job = put_back_under_a_job(&mut net, node, &image)?;
    net.wait(job)?;
    net.set_clock_offset(node, -3600);
    net.restore_disk(node, &image);
    net.start(node);
    net.run_until(secs(15), "the agent stops", |net| !net.is_running(node))?;
    assert!(matches!(net.exit(node), Some(Err(why)) if why.contains("has started again since")));
    net.lose_disk(node);
    net.start(node);
    net.audit()
}

/// Five nodes, of which one votes.
fn with_one_voter(seeds: usize) -> Verdict<Net> {
    let mut config = Config::new(5, 2);
    (config.settings.council, config.seeds) = (1, seeds);
    let mut net = Net::booted_with(config)?;
    net.run_until(secs(15), "one voter is left", |net| net.voters().len() == 1)?;
    net.run_for(secs(1))?;
    Ok(net)
}

#[test]
fn an_old_copy_of_a_sole_voter_does_not_lead_beside_the_present_one() -> Verdict {
    for (seeds, successor) in [(1, 1), (1, 4), (3, 4)] {
        let mut net = with_one_voter(seeds)?;
        let former = net.root();
        let backup = net.copy_disk(former);
        move_service(&mut net, "kvs", successor)?;
        net.settle()?;
        net.put("k", "v")?;
        net.restore_disk(former, &backup);
        net.start(former);
        net.run_until(secs(2), "the old log is set aside", |net| {
            let agent = net.inspect(former).unwrap();
            assert_eq!(agent.leads_in, None);
            agent.replica.is_none()
        })?;
        net.audit()?;
    }
    Ok(())
}

#[test]
fn a_sole_voter_that_restarts_waits_only_for_nodes_that_do_not_answer() -> Verdict {
    let mut net = with_one_voter(1)?;
    let voter = net.root();
    for (silent, patience) in [(None, millis(100)), (Some(1), secs(3))] {
        silent.into_iter().for_each(|node| net.crash(node));
        net.kill_agent(voter);
        net.start(voter);
        net.run_until(patience, "it leads", |net| net.leader() == Some(voter))?;
        silent.into_iter().for_each(|node| net.start(node));
        net.settle()?;
    }
    net.audit()
}

#[test]
fn a_node_that_moves_while_a_copy_of_it_runs_is_not_taken_for_the_copy() -> Verdict {
    for delay in [0, 500, 1500, 2500].map(millis) {
        let mut net = Net::booted(5, 2)?;
        let (original, voter) = (workers(&net)[0], follower(&net));
        let image = net.copy_disk(original);
        net.change_port(original);
        net.start_copy(&image, None);
        net.run_for(delay)?;
        // Without a roster, it knows only the address of whichever of the two it meets first.
        net.kill_agent(voter);
        net.start(voter);
        net.start(original);
        net.audit()?;
    }
    Ok(())
}

#[test]
fn a_node_that_is_emptied_and_dies_as_it_joins_keeps_no_cores_for_an_epilog() -> Verdict {
    let mut net = Net::booted_with(Config {
        hook_time: Some(secs(1)),
        ..Config::new(5, 2)
    })?;
    let node = workers(&net)[0];
    let job = net.submit(Job::default().on(&[node]))?;
    net.run_for(millis(100))?;
    net.lose_disk(node);
    net.change(Change::Cancel(vec![job.into()]))?;
    net.start(node);
    let has_rank = |net: &Net| net.inspect(node).unwrap().overlay.rank().is_some();
    let deadline = net.now() + secs(2);
    while !has_rank(&net) {
        assert!(net.now() < deadline);
        net.run_for(Duration::from_micros(20))?;
    }
    net.crash(node);
    net.audit()
}

#[test]
fn a_read_waits_for_a_sole_voter_that_has_restarted_and_does_not_lead_yet() -> Verdict {
    let mut net = with_one_voter(1)?;
    let voter = net.root();
    net.crash(1);
    net.put("k", "v")?;
    let dump = net.begin_errand(&[voter], Errand::Dump { pause: millis(500) });
    net.run_for(millis(20))?;
    net.kill_agent(voter);
    net.start(voter);
    net.finish(dump)?;
    net.start(1);
    net.audit()
}
