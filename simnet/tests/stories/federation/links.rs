//! Making and ending links.

use banyan_api::federation::{FederationChange, JoinOptions};
use banyan_api::message::{Change, Request};
use banyan_sched::JobState;
use banyan_simnet::{CommandFailure, InstanceIndex, Sim, SimResult, secs};

use super::*;

fn invitation(
    sim: &mut Sim,
    parent: InstanceIndex,
    child: InstanceIndex,
) -> SimResult<JoinOptions> {
    Ok(sim
        .switch_to(parent)
        .invite(child)?
        .expect("the parent invites"))
}

fn join(join_options: JoinOptions) -> FederationChange {
    FederationChange::Join(Box::new(join_options))
}

fn refusal(sim: &mut Sim, child: InstanceIndex, join_options: JoinOptions) -> SimResult<String> {
    match sim.switch_to(child).change_link(join(join_options))? {
        Err(CommandFailure::Error(error)) => Ok(error.to_string()),
        outcome => panic!("{outcome:?} is no refusal"),
    }
}

#[test]
fn an_invitation_expires_though_the_clock_is_set_back() -> SimResult {
    let mut sim = unlinked_instances(1)?;
    let join_options = invitation(&mut sim, PARENT, EAST)?;
    sim.all_nodes()
        .for_each(|node| sim.set_clock_offset(node, -36_000));
    sim.run_for(secs(3601))?;
    assert!(refusal(&mut sim, EAST, join_options)?.contains("expired"));
    Ok(())
}

#[test]
fn a_child_cannot_join_again_with_the_secret_of_its_old_link() -> SimResult {
    let mut sim = unlinked_instances(1)?;
    let join_options = invitation(&mut sim, PARENT, EAST)?;
    sim.switch_to(EAST)
        .change_link(join(join_options.clone()))?
        .unwrap();
    sim.isolate(EAST);
    sim.change_link(FederationChange::Leave { force: true })?
        .unwrap();
    assert!(refusal(&mut sim, EAST, join_options)?.contains("same secret"));
    Ok(())
}

#[test]
fn of_two_that_race_for_an_invitation_one_joins() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    let first = invitation(&mut sim, PARENT, EAST)?;
    let second = JoinOptions {
        invitation: first.invitation,
        ..invitation(&mut sim, PARENT, WEST)?
    };
    for (instance_index, join_options) in [(EAST, first), (WEST, second)] {
        let node = sim.switch_to(instance_index).expect_leader();
        sim.begin(
            &[node],
            Request::Change(Change::Federation(join(join_options))),
        );
    }
    sim.run_for(secs(2))?;
    assert_eq!(sim.switch_to(PARENT).federation()?.children.len(), 1);
    assert_ne!(
        sim.switch_to(EAST).federation()?.parent.is_some(),
        sim.switch_to(WEST).federation()?.parent.is_some()
    );
    Ok(())
}

#[test]
fn joins_that_close_a_cycle_at_the_same_time_leave_none() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    let ring = [(PARENT, EAST), (EAST, WEST), (WEST, PARENT)];
    let invitations = ring.map(|(parent, child)| (child, invitation(&mut sim, parent, child)));
    for (child, join_options) in invitations {
        let node = sim.switch_to(child).expect_leader();
        sim.begin(
            &[node],
            Request::Change(Change::Federation(join(join_options?))),
        );
    }
    sim.run_for(secs(5))?;
    let mut links = 0;
    for (instance_index, _) in ring {
        links += sim.switch_to(instance_index).federation()?.children.len();
    }
    assert!(links < 3);
    Ok(())
}

#[test]
fn a_hierarchy_has_six_levels_at_most() -> SimResult {
    let mut sim = unlinked_instances(6)?;
    for (parent, child) in [(0, 1), (1, 2), (3, 4), (4, 5), (2, 3)] {
        sim.switch_to(InstanceIndex(parent))
            .accept_child(InstanceIndex(child))?;
    }
    sim.run_for(secs(1))?;
    let join_options = invitation(&mut sim, InstanceIndex(5), InstanceIndex(6))?;
    assert!(refusal(&mut sim, InstanceIndex(6), join_options)?.contains("at most 6 levels"));
    let join_options = invitation(&mut sim, InstanceIndex(6), PARENT)?;
    assert!(refusal(&mut sim, PARENT, join_options)?.contains("at most 6 levels"));
    assert_eq!(sim.run(lasting(1).across(20))?.state, JobState::Completed);
    Ok(())
}

#[test]
fn leaving_lets_jobs_finish_unless_it_is_forced() -> SimResult {
    for (instance_index, force) in [(EAST, false), (EAST, true), (PARENT, false), (PARENT, true)] {
        let mut sim = unlinked_instances(2)?;
        sim.accept_child(EAST)?;
        let running = sim.submit(on_whole_nodes(4, lasting(20)))?;
        let waiting = sim.submit(on_whole_nodes(4, lasting(1)))?;
        await_tasks(&mut sim, 4)?;
        let change = match instance_index {
            EAST => FederationChange::Leave { force },
            _ => FederationChange::Drop {
                name: Sim::instance_name(EAST),
                force,
            },
        };
        sim.switch_to(instance_index)
            .change_link(change)?
            .expect("they part");
        assert_eq!(sim.switch_to(EAST).federation()?.parent, None);
        assert_eq!(sim.switch_to(PARENT).federation()?.children, []);
        assert_eq!(sim.tasks_started(), 4);

        sim.accept_child(WEST)?;
        let running = sim.wait(running)?;
        assert_eq!(
            (running.state, running.attempt),
            (JobState::Completed, 1 + u32::from(force))
        );
        assert!(sim.wait(waiting)?.nodelist.starts_with("s2/"));
        audit(&mut sim, 2)?;
    }
    Ok(())
}

#[test]
fn both_logs_come_to_rest_after_a_busy_link_has_ended() -> SimResult {
    let mut sim = linked_instances(1)?;
    for _ in 0..40 {
        sim.run(on_whole_nodes(4, lasting(0)))?;
    }
    let leave = FederationChange::Leave { force: false };
    sim.switch_to(EAST).change_link(leave)?.expect("they part");
    sim.run_for(secs(1))?;
    for instance_index in [PARENT, EAST] {
        let index = |sim: &Sim| {
            sim.inspect(sim.expect_leader())
                .unwrap()
                .state
                .unwrap()
                .index()
        };
        let before = index(sim.switch_to(instance_index));
        sim.run_for(secs(1))?;
        let entries = index(&sim) - before;
        assert!(
            entries < 5,
            "{instance_index:?} makes {entries} entries a second"
        );
    }
    Ok(())
}

#[test]
fn a_job_for_a_grandchild_that_has_just_left_waits_for_its_return() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    sim.switch_to(EAST).accept_child(WEST)?;
    sim.switch_to(PARENT).accept_child(EAST)?;
    let node = sim.switch_to(WEST).all_nodes().start;
    let mut named = lasting(1);
    named.request.hosts = Some(Sim::node_path(&[EAST, WEST], node));
    sim.run_for(secs(1))?;
    sim.isolate(PARENT);
    let jobs = [
        sim.switch_to(PARENT).submit(named)?,
        sim.submit(lasting(1).across(8))?,
    ];
    let leave = FederationChange::Leave { force: false };
    sim.switch_to(WEST).change_link(leave)?.expect("it leaves");
    sim.heal();
    sim.run_for(secs(5))?;
    sim.switch_to(EAST).accept_child(WEST)?;
    for job in jobs {
        await_completion(sim.switch_to(PARENT), job)?;
    }
    audit(&mut sim, 2)
}
