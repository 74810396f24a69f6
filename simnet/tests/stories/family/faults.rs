//! What becomes of lent jobs when either side fails.

use banyan_api::kin::LinkState;
use banyan_api::message::Change;
use banyan_sched::{Cause, JobState, Tolerate};
use banyan_simnet::{Job, Program, Verdict, millis, name_of, secs};

use super::*;
use crate::lose_power;

#[test]
fn a_failover_on_either_side_loses_no_job_and_repeats_none() -> Verdict {
    for site in [ROOT, EAST] {
        let mut net = family(2)?;
        let wide = Job::of(Program::lasting(secs(20), 2000))
            .across(8)
            .in_foreground();
        let wide = net.begin_job(&[0, 1, 2], wide);
        await_tasks(&mut net, 8)?;
        let jobs = [lasting(1), at_most_once(lasting(1))].map(|job| net.submit(array(200, job)));
        for _ in 0..3 {
            net.run_for(millis(2300))?;
            let leader = net.at(site).root();
            net.kill_agent(leader);
            net.run_for(secs(2))?;
            net.start(leader);
        }
        assert_eq!(net.at(ROOT).finish_job(wide)?.state, JobState::Completed);
        jobs.into_iter()
            .try_for_each(|job| completes(&mut net, job?).map(drop))?;
        assert_eq!(net.tasks_started(), 408);
        audit(&mut net, 2)?;
    }
    Ok(())
}

#[test]
fn children_carry_on_without_their_parent_and_report_when_it_returns() -> Verdict {
    let mut net = family(1)?;
    let lent = net.submit(array(3 * CHILD_CORES, lasting(30)))?;
    await_tasks(&mut net, CHILD_CORES)?;
    net.all().for_each(|node| net.crash(node));

    let own = net.at(EAST).submit(whole(4, lasting(1)))?;
    completes(&mut net, own)?;
    assert_eq!(net.family()?.parent.unwrap().state, LinkState::Unreachable);
    net.run_for(secs(600))?;

    assert_eq!(net.at(ROOT).tasks_started(), CHILD_CORES);
    lose_power(&mut net);
    completes(&mut net, lent)?;
    assert_eq!(net.tasks_started(), 3 * CHILD_CORES);
    audit(&mut net, 1)
}

#[test]
fn the_jobs_of_a_lost_child_are_requeued_or_fail() -> Verdict {
    let mut net = apart(2)?;
    net.adopt(EAST)?;
    let (again, once) = (
        net.submit(whole(2, lasting(100)))?,
        net.submit(at_most_once(whole(2, lasting(100))))?,
    );
    await_tasks(&mut net, 4)?;
    net.adopt(WEST)?;
    net.isolate(EAST);
    net.run_for(secs(25))?;
    assert_eq!(net.family()?.children[0].state, LinkState::Unreachable);
    assert_eq!(net.show(once)?.info.state, JobState::Running);

    let once = net.wait(once)?;
    assert_eq!((once.cause, once.attempt), (Some(Cause::NodeLost), 1));
    net.heal();
    let began = net.now();
    net.at(EAST).audit()?;
    assert!(
        net.now() - began < secs(30),
        "the old attempts were left to run"
    );
    let again = net.at(ROOT).wait(again)?;
    assert_eq!((again.state, again.attempt), (JobState::Completed, 2));
    audit(&mut net, 2)
}

#[test]
fn a_child_that_returns_within_the_grace_keeps_its_jobs() -> Verdict {
    let mut net = family(2)?;
    let wide = net.submit(at_most_once(whole(8, lasting(15))))?;
    await_tasks(&mut net, 8)?;
    net.isolate(EAST);
    net.run_for(secs(25))?;
    net.heal();
    completes(&mut net, wide)?;
    audit(&mut net, 2)
}

#[test]
fn a_node_that_one_part_loses_ends_the_others_too() -> Verdict {
    let mut net = family(2)?;
    let wide = net.submit(at_most_once(whole(8, lasting(1000))))?;
    await_tasks(&mut net, 8)?;
    let (began, node) = (net.now(), net.at(WEST).all().end - 1);
    net.kill_keeper(node);
    assert_eq!(net.at(ROOT).wait(wide)?.cause, Some(Cause::NodeLost));
    audit(&mut net, 2)?;
    assert!(net.now() - began < secs(30));
    Ok(())
}

#[test]
fn a_part_that_fails_while_the_go_is_on_its_way_ends_the_others_too() -> Verdict {
    for (failing, other) in [(EAST, WEST), (WEST, EAST)] {
        let mut net = family(2)?;
        let blocker = net.at(other).submit(whole(4, lasting(2)))?;
        let mut wide = at_most_once(whole(8, lasting(1)));
        (wide.to_file, wide.resilience.tolerate) = (true, Tolerate::None);
        let wide = net.at(ROOT).submit(wide)?;
        net.run_for(millis(1500))?;
        net.isolate(failing);
        let node = net.at(failing).all().end - 1;
        net.kill_keeper(node);
        completes(net.at(other), blocker)?;
        net.run_for(secs(1))?;
        assert_eq!(net.at(ROOT).show(wide)?.info.state, JobState::Running);
        net.heal();
        let healed = net.now();
        assert_eq!(net.wait(wide)?.cause, Some(Cause::NodeLost));
        assert!(net.now() - healed < secs(15));
        audit(&mut net, 2)?;
    }
    Ok(())
}

#[test]
fn a_child_whose_disks_are_nearly_full_is_lent_nothing_until_they_have_room() -> Verdict {
    let mut net = family(1)?;
    net.at(EAST).put("k", vec![7; 200_000])?;
    let voters = net.voters();
    (voters.iter()).for_each(|&voter| net.set_disk_size(voter, 210_000));
    net.run_for(secs(3))?;
    let job = net.at(ROOT).submit(lasting(1))?;
    net.run_for(secs(5))?;
    assert_eq!(net.tasks_started(), 0);
    (voters.iter()).for_each(|&voter| net.set_disk_size(voter, 1 << 30));
    completes(&mut net, job)?;
    audit(&mut net, 1)
}

#[test]
fn a_parent_that_misses_news_of_its_childs_nodes_hears_it_again() -> Verdict {
    let mut net = family(1)?;
    let hosts = name_of(net.at(EAST).all().start);
    net.change(Change::Drain {
        hosts: hosts.clone(),
        reason: None,
    })?;
    let job = net.at(ROOT).submit(lasting(1).across(4))?;
    net.run_for(secs(2))?;
    net.sabotage_network(|frame| frame.windows(7).any(|name| name == b"Vacancy"));
    net.at(EAST).change(Change::Undrain { hosts })?;
    net.run_for(secs(2))?;
    assert_eq!(net.at(ROOT).tasks_started(), 0);
    net.sabotage_network(|_| false);
    await_tasks(&mut net, 4)?;
    completes(net.at(ROOT), job)?;
    audit(&mut net, 1)
}

#[test]
fn a_child_does_not_take_a_job_back_from_its_own_child_while_the_go_is_on_its_way() -> Verdict {
    let mut net = apart(2)?;
    net.at(EAST).adopt(WEST)?;
    net.at(ROOT).adopt(EAST)?;
    let blocker = net.at(WEST).submit(whole(4, lasting(3)))?;
    let node = net.all().start;
    let mut job = at_most_once(lasting(1));
    job.shape.hosts = Some(Net::name_below(&[EAST, WEST], node));
    net.run_for(secs(1))?;
    let job = net.at(ROOT).submit(job)?;
    net.run_for(secs(1))?;
    net.isolate(ROOT);
    completes(net.at(WEST), blocker)?;
    net.run_for(millis(200))?;
    // The job is ready there, but its node now looks closed from above.
    let hosts = name_of(node);
    net.change(Change::Drain {
        hosts,
        reason: None,
    })?;
    net.run_for(millis(500))?;
    net.heal();
    completes(net.at(ROOT), job)?;
    audit(&mut net, 2)
}
