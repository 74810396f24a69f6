//! State directories that were copied: to a test host, into an image, or back from a backup.

use std::time::Duration;

use banyan_api::message::{Change, Freshness, Request, Response};
use banyan_sched::{JobId, JobState};
use banyan_simnet::{Config, DiskImage, Job, KvsOp, Node, Program, Sim, SimResult, millis, secs};

use crate::council::move_service;
use crate::{follower, followers, lose_power, workers};

pub fn doctor_says(sim: &mut Sim, node: Node, words: &str) -> SimResult<bool> {
    let diagnosis = sim.begin(&[node], Request::Diagnose);
    let Response::Findings(findings) = sim.finish(diagnosis)? else {
        panic!("no findings")
    };
    Ok(findings.iter().any(|found| found.problem.contains(words)))
}

fn recover(sim: &mut Sim, survivor: Node) -> SimResult {
    let recovery = sim.begin(&[survivor], Request::Recover { force: true });
    sim.finish(recovery).map(drop)
}

/// An image of a voter that has every entry so far, after a recovery on a test host.
fn recovered_copy(sim: &mut Sim) -> SimResult<DiskImage> {
    sim.put("k", "old")?;
    sim.run_for(secs(1))?;
    sim.copy_disk(follower(sim)).recovered()
}

/// Two of three voters are down for a long time, while a recovered clone is reachable.
pub fn a_minority_meets_a_recovered_copy(mut sim: Sim) -> SimResult {
    let image = recovered_copy(&mut sim)?;
    sim.put("k", "new")?;
    let away = [sim.expect_leader(), follower(&sim)];
    sim.start_clone(&image, None);
    away.iter().for_each(|&voter| sim.crash(voter));
    sim.run_for(secs(26))?;
    away.iter().for_each(|&voter| sim.start(voter));
    sim.audit()
}

#[test]
fn a_recovered_copy_and_the_healthy_instance_refuse_each_other() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let (image, original) = (recovered_copy(&mut sim)?, follower(&sim));
    sim.put("k", "new")?;
    let job = sim.submit(Job::of(Program::lasting(secs(30), 10)).across(5))?;
    let host = sim.start_clone(&image, Some(original));
    sim.run_for(secs(25))?;
    let leader = sim.expect_leader();
    assert!(doctor_says(&mut sim, leader, "was recovered from a copy")?);
    assert!(doctor_says(&mut sim, host, "from before the recovery")?);
    sim.kill_agent(leader);
    sim.run_for(secs(3))?;
    sim.start(leader);
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    lose_power(&mut sim);
    sim.audit()?;
    sim.crash(host);
    sim.run_for(secs(20))?;
    assert!(!doctor_says(&mut sim, leader, "recovered")?);
    Ok(())
}

#[test]
fn an_instance_that_restarts_beside_a_recovered_copy_stays_even_with_nothing_to_lose() -> SimResult
{
    let mut sim = Sim::booted(4, 2)?;
    let image = recovered_copy(&mut sim)?;
    sim.all_nodes().for_each(|node| sim.crash(node));
    sim.start_clone(&image, None);
    sim.run_for(secs(2))?;
    sim.all_nodes().for_each(|node| sim.start(node));
    sim.run_for(secs(25))?;
    sim.audit()
}

#[test]
fn a_majority_that_was_only_cut_off_joins_a_recovery_when_it_is_abandoned() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let (leader, survivor) = (sim.expect_leader(), follower(&sim));
    sim.partition(&[survivor]);
    sim.run_for(secs(8))?;
    recover(&mut sim, survivor)?;
    sim.heal();
    sim.run_for(secs(25))?;
    let generation = |sim: &Sim, node| sim.inspect(node).unwrap().meta.generation.count;
    assert!((sim.all_nodes()).all(|node| generation(&sim, node) == u32::from(node == survivor)));
    let abandon = sim.begin(&[leader], Request::Abandon);
    sim.finish(abandon)?;
    sim.audit()
}

#[test]
fn a_lost_voter_that_returns_with_more_than_was_recovered_keeps_its_log() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let (leader, survivor) = (sim.expect_leader(), follower(&sim));
    sim.crash(survivor);
    sim.put("k", "v")?;
    sim.run_for(secs(1))?;
    sim.all_nodes().for_each(|node| sim.crash(node));
    sim.start(survivor);
    recover(&mut sim, survivor)?;
    sim.start(leader);
    sim.run_for(secs(30))?;
    assert!(doctor_says(&mut sim, leader, "recover --abandon")?);
    let state = sim.inspect(leader).unwrap().state.unwrap();
    assert_eq!(state.store().revision(), sim.revision());
    Ok(())
}

#[test]
fn all_join_a_recovery_from_a_backup_at_a_new_address() -> SimResult {
    let mut config = Config::new(6, 2);
    config.settings.council_nodes = Some("n[3-5]".into());
    let mut sim = Sim::booted_with(config)?;
    let job = sim.submit(Job::of(Program::lasting(secs(40), 10)).on(&[0, 1, 2]))?;
    sim.run_for(secs(2))?;
    let backup = sim.copy_disk(3);
    (3..6).for_each(|voter| sim.lose_disk(voter));
    sim.restore_disk(3, &backup);
    sim.change_port(3);
    (3..6).for_each(|voter| sim.start(voter));
    recover(&mut sim, 3)?;
    sim.await_convergence()?;
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    sim.audit()
}

/// Returns the leader, a voter that was restored from an old image, and a voter that lacks the last write.
/// All three are powered off. With `can_tell`, the third has seen the second acknowledge more than the image.
fn lose_a_write_with_a_backup(sim: &mut Sim, can_tell: bool) -> SimResult<[Node; 3]> {
    let [restored, lagging] = followers(sim)[..] else {
        panic!("there are three voters")
    };
    let (leader, backup) = (sim.expect_leader(), sim.copy_disk(restored));
    if can_tell {
        sim.put("k", "old")?;
        sim.run_for(secs(1))?;
    }
    sim.crash(lagging);
    sim.put("k", "new")?;
    sim.crash(leader);
    sim.restore_disk(restored, &backup);
    Ok([leader, restored, lagging])
}

#[test]
fn a_restored_voter_elects_no_leader_while_the_only_other_knows_its_log_is_stale() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let [leader, restored, lagging] = lose_a_write_with_a_backup(&mut sim, true)?;
    sim.start(restored);
    sim.run_for(secs(3))?;
    sim.start(lagging);
    let read = sim.begin_kvs_op(&[lagging], KvsOp::Get("k".into(), Freshness::Latest));
    sim.run_for(secs(10))?;
    assert_eq!(sim.leader(), None);
    assert!(doctor_says(&mut sim, restored, "old copy")?);
    sim.start(leader);
    sim.finish(read)?;
    sim.audit()
}

#[test]
fn a_restored_voter_leaves_the_election_to_the_longest_log() -> SimResult {
    for seed in 0..6 {
        let mut sim = Sim::booted_with(Config {
            seed,
            ..Config::new(3, 2)
        })?;
        sim.run_for(secs(1))?;
        let [leader, restored, lagging] = lose_a_write_with_a_backup(&mut sim, false)?;
        sim.start(restored);
        sim.start(lagging);
        sim.run_for(millis(200 * seed))?;
        sim.start(leader);
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn a_voter_restored_under_a_leader_gets_a_new_log() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let restored = follower(&sim);
    let backup = sim.copy_disk(restored);
    sim.put("k", "v")?;
    sim.restore_disk(restored, &backup);
    sim.start(restored);
    sim.await_convergence()?;
    move_service(&mut sim, "kvs", restored)?;
    sim.audit()
}

#[test]
fn all_voters_move_to_new_disks_together_or_one_by_one() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let members = |sim: &Sim| {
        let replica = sim.inspect(sim.expect_leader()).unwrap().replica.unwrap();
        replica.membership().clone()
    };
    let first = members(&sim);
    for group in [&[0, 1, 2][..], &[0], &[1], &[2]] {
        sim.put("k", format!("{group:?}"))?;
        group.iter().for_each(|&node| sim.crash(node));
        for &node in group {
            let image = sim.copy_disk(node);
            sim.restore_disk(node, &image);
            sim.start(node);
        }
        sim.await_convergence()?;
    }
    assert_eq!(members(&sim), first);
    sim.audit()
}

/// Starts a clone of `original`, under the name of `namesake` or a new name, and expects it to exit with the
/// reason.
fn is_refused(
    sim: &mut Sim,
    image: &DiskImage,
    original: Node,
    namesake: Option<Node>,
) -> SimResult {
    let clone = sim.start_clone(image, namesake);
    sim.run_until(secs(15), "the copy stops", |sim| !sim.is_running(clone))?;
    let Some(Err(why)) = sim.agent_exit(clone) else {
        panic!("it gives no reason")
    };
    assert!(
        why.contains(&format!("copy of that of n{original}")),
        "{why}"
    );
    Ok(())
}

#[test]
fn an_image_of_a_live_node_displaces_nobody() -> SimResult {
    for nodes in [5, 2, 1] {
        let mut sim = Sim::booted(nodes, 2)?;
        let images = Vec::from_iter(sim.all_nodes().map(|node| sim.copy_disk(node)));
        let job = sim.submit(Job::of(Program::lasting(secs(40), 10)).across(nodes))?;
        sim.run_for(secs(1))?;
        for (original, image) in images.iter().enumerate() {
            is_refused(&mut sim, image, original, None)?;
            // After this restart, the original has started as often as the clone.
            sim.kill_agent(original);
            sim.start(original);
            sim.await_convergence()?;
            is_refused(&mut sim, image, original, Some(original))?;
        }
        let info = sim.wait(job)?;
        assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn an_image_under_a_new_name_takes_nothing_from_a_node_whose_agent_is_away() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let original = workers(&sim)[0];
    let job = sim.submit(Job::of(Program::lasting(secs(20), 10)).on(&[original]))?;
    sim.run_for(secs(1))?;
    sim.kill_agent(original);
    let image = sim.copy_disk(original);
    is_refused(&mut sim, &image, original, None)?;
    sim.start(original);
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    sim.audit()
}

/// Starts a job on `node`, and restores the image there while the job runs.
fn restore_under_a_job(sim: &mut Sim, node: Node, image: &DiskImage) -> SimResult<JobId> {
    let job = sim.submit(Job::of(Program::lasting(secs(5), 10)).on(&[node]))?;
    sim.run_for(secs(1))?;
    sim.restore_disk(node, image);
    sim.start(node);
    Ok(job)
}

#[test]
fn a_node_that_boots_from_one_image_again_and_again_joins_as_itself() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let node = workers(&sim)[0];
    let image = sim.copy_disk(node);
    for _ in 0..3 {
        let job = restore_under_a_job(&mut sim, node, &image)?;
        let info = sim.wait(job)?;
        assert_eq!((info.state, info.attempt), (JobState::Completed, 2));
        // Each new keeper causes a report, so the leader has later reports than the next agent's first one.
        for _ in 0..3 {
            sim.kill_keeper(node);
            sim.run_for(secs(2))?;
        }
    }
    sim.audit()
}

#[test]
fn an_image_restored_again_under_a_clock_that_is_behind_says_why_it_stops() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let node = workers(&sim)[0];
    let image = sim.copy_disk(node);
    let job = restore_under_a_job(&mut sim, node, &image)?;
    sim.wait(job)?;
    sim.set_clock_offset(node, -3600);
    sim.restore_disk(node, &image);
    sim.start(node);
    sim.run_until(secs(15), "the agent stops", |sim| !sim.is_running(node))?;
    assert!(
        matches!(sim.agent_exit(node), Some(Err(why)) if why.contains("has started again since"))
    );
    sim.lose_disk(node);
    sim.start(node);
    sim.audit()
}

/// Five nodes, of which one votes.
fn with_one_voter(seeds: usize) -> SimResult<Sim> {
    let mut config = Config::new(5, 2);
    (config.settings.council, config.seed_nodes) = (1, seeds);
    let mut sim = Sim::booted_with(config)?;
    sim.run_until(secs(15), "one voter is left", |sim| sim.voters().len() == 1)?;
    sim.run_for(secs(1))?;
    Ok(sim)
}

#[test]
fn an_old_copy_of_a_sole_voter_does_not_lead_beside_the_present_one() -> SimResult {
    for (seeds, successor) in [(1, 1), (1, 4), (3, 4)] {
        let mut sim = with_one_voter(seeds)?;
        let former = sim.expect_leader();
        let backup = sim.copy_disk(former);
        move_service(&mut sim, "kvs", successor)?;
        sim.await_convergence()?;
        sim.put("k", "v")?;
        sim.restore_disk(former, &backup);
        sim.start(former);
        sim.run_until(secs(2), "the old log is set aside", |sim| {
            let agent = sim.inspect(former).unwrap();
            assert_eq!(agent.leader_term, None);
            agent.replica.is_none()
        })?;
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn a_sole_voter_that_restarts_waits_only_for_nodes_that_do_not_answer() -> SimResult {
    let mut sim = with_one_voter(1)?;
    let voter = sim.expect_leader();
    for (silent, patience) in [(None, millis(100)), (Some(1), secs(3))] {
        silent.into_iter().for_each(|node| sim.crash(node));
        sim.kill_agent(voter);
        sim.start(voter);
        sim.run_until(patience, "it leads", |sim| sim.leader() == Some(voter))?;
        silent.into_iter().for_each(|node| sim.start(node));
        sim.await_convergence()?;
    }
    sim.audit()
}

#[test]
fn a_node_that_moves_while_a_copy_of_it_runs_is_not_taken_for_the_copy() -> SimResult {
    for delay in [0, 500, 1500, 2500].map(millis) {
        let mut sim = Sim::booted(5, 2)?;
        let (original, voter) = (workers(&sim)[0], follower(&sim));
        let image = sim.copy_disk(original);
        sim.change_port(original);
        sim.start_clone(&image, None);
        sim.run_for(delay)?;
        // The restarted voter has no member list, so it knows only the address of whichever it meets first:
        // the original or the clone.
        sim.kill_agent(voter);
        sim.start(voter);
        sim.start(original);
        sim.audit()?;
    }
    Ok(())
}

#[test]
fn a_node_that_is_emptied_and_dies_as_it_joins_keeps_no_cores_for_an_epilog() -> SimResult {
    let mut sim = Sim::booted_with(Config {
        hook_time: Some(secs(1)),
        ..Config::new(5, 2)
    })?;
    let node = workers(&sim)[0];
    let job = sim.submit(Job::default().on(&[node]))?;
    sim.run_for(millis(100))?;
    sim.lose_disk(node);
    sim.change(Change::Cancel(vec![job.into()]))?;
    sim.start(node);
    let has_node_id = |sim: &Sim| sim.inspect(node).unwrap().overlay.node_id().is_some();
    let deadline = sim.now() + secs(2);
    while !has_node_id(&sim) {
        assert!(sim.now() < deadline);
        sim.run_for(Duration::from_micros(20))?;
    }
    sim.crash(node);
    sim.audit()
}

#[test]
fn a_read_waits_for_a_sole_voter_that_has_restarted_and_does_not_lead_yet() -> SimResult {
    let mut sim = with_one_voter(1)?;
    let voter = sim.expect_leader();
    sim.crash(1);
    sim.put("k", "v")?;
    let dump = sim.begin_kvs_op(&[voter], KvsOp::Dump { pause: millis(500) });
    sim.run_for(millis(20))?;
    sim.kill_agent(voter);
    sim.start(voter);
    sim.finish(dump)?;
    sim.start(1);
    sim.audit()
}
