//! What becomes of delegated jobs when the parent or the child fails.

use banyan_api::federation::LinkState;
use banyan_api::message::Change;
use banyan_sched::{FailureCause, JobState, Tolerate};
use banyan_simnet::{Job, Program, SimResult, millis, node_name, secs};

use super::*;
use crate::lose_power;

#[test]
fn a_failover_on_either_side_loses_no_job_and_repeats_none() -> SimResult {
    for instance_index in [PARENT, EAST] {
        let mut sim = linked_instances(2)?;
        let wide = Job::of(Program::lasting(secs(20), 2000))
            .across(8)
            .in_foreground();
        let wide = sim.begin_job(&[0, 1, 2], wide);
        await_tasks(&mut sim, 8)?;
        let jobs = [lasting(1), at_most_once(lasting(1))].map(|job| sim.submit(array(200, job)));
        for _ in 0..3 {
            sim.run_for(millis(2300))?;
            let leader = sim.switch_to(instance_index).expect_leader();
            sim.kill_agent(leader);
            sim.run_for(secs(2))?;
            sim.start(leader);
        }
        assert_eq!(
            sim.switch_to(PARENT).finish_job(wide)?.state,
            JobState::Completed
        );
        jobs.into_iter()
            .try_for_each(|job| await_completion(&mut sim, job?).map(drop))?;
        assert_eq!(sim.tasks_started(), 408);
        audit(&mut sim, 2)?;
    }
    Ok(())
}

#[test]
fn children_carry_on_without_their_parent_and_report_when_it_returns() -> SimResult {
    let mut sim = linked_instances(1)?;
    let delegated = sim.submit(array(3 * CHILD_CORES, lasting(30)))?;
    await_tasks(&mut sim, CHILD_CORES)?;
    sim.all_nodes().for_each(|node| sim.crash(node));

    let own = sim.switch_to(EAST).submit(on_whole_nodes(4, lasting(1)))?;
    await_completion(&mut sim, own)?;
    assert_eq!(
        sim.federation()?.parent.unwrap().state,
        LinkState::Unreachable
    );
    sim.run_for(secs(600))?;

    assert_eq!(sim.switch_to(PARENT).tasks_started(), CHILD_CORES);
    lose_power(&mut sim);
    await_completion(&mut sim, delegated)?;
    assert_eq!(sim.tasks_started(), 3 * CHILD_CORES);
    audit(&mut sim, 1)
}

#[test]
fn the_jobs_of_a_lost_child_are_requeued_or_fail() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    sim.accept_child(EAST)?;
    let (again, once) = (
        sim.submit(on_whole_nodes(2, lasting(100)))?,
        sim.submit(at_most_once(on_whole_nodes(2, lasting(100))))?,
    );
    await_tasks(&mut sim, 4)?;
    sim.accept_child(WEST)?;
    sim.isolate(EAST);
    sim.run_for(secs(25))?;
    assert_eq!(sim.federation()?.children[0].state, LinkState::Unreachable);
    assert_eq!(sim.show(once)?.info.state, JobState::Running);

    let once = sim.wait(once)?;
    assert_eq!(
        (once.cause, once.attempt),
        (Some(FailureCause::NodeLost), 1)
    );
    sim.heal();
    let began = sim.now();
    sim.switch_to(EAST).audit()?;
    assert!(
        sim.now() - began < secs(30),
        "the old attempts were left to run"
    );
    let again = sim.switch_to(PARENT).wait(again)?;
    assert_eq!((again.state, again.attempt), (JobState::Completed, 2));
    audit(&mut sim, 2)
}

#[test]
fn a_child_that_returns_within_the_grace_keeps_its_jobs() -> SimResult {
    let mut sim = linked_instances(2)?;
    let wide = sim.submit(at_most_once(on_whole_nodes(8, lasting(15))))?;
    await_tasks(&mut sim, 8)?;
    sim.isolate(EAST);
    sim.run_for(secs(25))?;
    sim.heal();
    await_completion(&mut sim, wide)?;
    audit(&mut sim, 2)
}

#[test]
fn a_node_that_one_part_loses_ends_the_others_too() -> SimResult {
    let mut sim = linked_instances(2)?;
    let wide = sim.submit(at_most_once(on_whole_nodes(8, lasting(1000))))?;
    await_tasks(&mut sim, 8)?;
    let (began, node) = (sim.now(), sim.switch_to(WEST).all_nodes().end - 1);
    sim.kill_keeper(node);
    assert_eq!(
        sim.switch_to(PARENT).wait(wide)?.cause,
        Some(FailureCause::NodeLost)
    );
    audit(&mut sim, 2)?;
    assert!(sim.now() - began < secs(30));
    Ok(())
}

#[test]
fn a_part_that_fails_while_the_start_approval_is_in_flight_ends_the_others_too() -> SimResult {
    for (failing, other) in [(EAST, WEST), (WEST, EAST)] {
        let mut sim = linked_instances(2)?;
        let blocker = sim.switch_to(other).submit(on_whole_nodes(4, lasting(2)))?;
        let mut wide = at_most_once(on_whole_nodes(8, lasting(1)));
        (wide.has_output_file, wide.resilience.tolerate) = (true, Tolerate::None);
        let wide = sim.switch_to(PARENT).submit(wide)?;
        sim.run_for(millis(1500))?;
        sim.isolate(failing);
        let node = sim.switch_to(failing).all_nodes().end - 1;
        sim.kill_keeper(node);
        await_completion(sim.switch_to(other), blocker)?;
        sim.run_for(secs(1))?;
        assert_eq!(
            sim.switch_to(PARENT).show(wide)?.info.state,
            JobState::Running
        );
        sim.heal();
        let healed = sim.now();
        assert_eq!(sim.wait(wide)?.cause, Some(FailureCause::NodeLost));
        assert!(sim.now() - healed < secs(15));
        audit(&mut sim, 2)?;
    }
    Ok(())
}

#[test]
fn a_child_whose_disks_are_nearly_full_is_delegated_nothing_until_they_have_room() -> SimResult {
    let mut sim = linked_instances(1)?;
    sim.switch_to(EAST).put("k", vec![7; 200_000])?;
    let voters = sim.voters();
    (voters.iter()).for_each(|&voter| sim.set_disk_size(voter, 210_000));
    sim.run_for(secs(3))?;
    let job = sim.switch_to(PARENT).submit(lasting(1))?;
    sim.run_for(secs(5))?;
    assert_eq!(sim.tasks_started(), 0);
    (voters.iter()).for_each(|&voter| sim.set_disk_size(voter, 1 << 30));
    await_completion(&mut sim, job)?;
    audit(&mut sim, 1)
}

#[test]
fn a_parent_that_misses_an_update_of_its_childs_nodes_gets_it_again() -> SimResult {
    let mut sim = linked_instances(1)?;
    let hosts = node_name(sim.switch_to(EAST).all_nodes().start);
    sim.change(Change::Drain {
        hosts: hosts.clone(),
        reason: None,
    })?;
    let job = sim.switch_to(PARENT).submit(lasting(1).across(4))?;
    sim.run_for(secs(2))?;
    sim.sabotage_network(|frame| frame.windows(7).any(|name| name == b"Vacancy"));
    sim.switch_to(EAST).change(Change::Undrain { hosts })?;
    sim.run_for(secs(2))?;
    assert_eq!(sim.switch_to(PARENT).tasks_started(), 0);
    sim.sabotage_network(|_| false);
    await_tasks(&mut sim, 4)?;
    await_completion(sim.switch_to(PARENT), job)?;
    audit(&mut sim, 1)
}

#[test]
fn a_child_does_not_take_a_job_back_from_its_own_child_while_the_start_approval_is_in_flight()
-> SimResult {
    let mut sim = unlinked_instances(2)?;
    sim.switch_to(EAST).accept_child(WEST)?;
    sim.switch_to(PARENT).accept_child(EAST)?;
    let blocker = sim.switch_to(WEST).submit(on_whole_nodes(4, lasting(3)))?;
    let node = sim.all_nodes().start;
    let mut job = at_most_once(lasting(1));
    job.request.hosts = Some(Sim::node_path(&[EAST, WEST], node));
    sim.run_for(secs(1))?;
    let job = sim.switch_to(PARENT).submit(job)?;
    sim.run_for(secs(1))?;
    sim.isolate(PARENT);
    await_completion(sim.switch_to(WEST), blocker)?;
    sim.run_for(millis(200))?;
    // The job is prepared in the child, but the instance above now sees its node as unavailable.
    let hosts = node_name(node);
    sim.change(Change::Drain {
        hosts,
        reason: None,
    })?;
    sim.run_for(millis(500))?;
    sim.heal();
    await_completion(sim.switch_to(PARENT), job)?;
    audit(&mut sim, 2)
}

#[test]
fn a_delegated_job_ignores_the_claims_of_another_instances_job_with_its_id() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    sim.accept_child(EAST)?;
    let mut job = on_whole_nodes(3, Job::of(Program::lasting(secs(3), 40)));
    job.has_output_file = true;
    job.resilience.tolerate = Tolerate::All;

    // A writer that has taken over from another leaves its claim for good.
    let earlier = sim.switch_to(WEST).submit(job.clone())?;
    sim.run_for(millis(500))?;
    let writer = sim.all_nodes().start;
    sim.crash(writer);
    sim.start(writer);
    await_completion(&mut sim, earlier)?;
    assert!(sim.files().paths().count() > 1);

    let delegated = sim.switch_to(PARENT).submit(job)?;
    assert_eq!(delegated, earlier);
    await_completion(&mut sim, delegated)?;
    audit(&mut sim, 2)
}
