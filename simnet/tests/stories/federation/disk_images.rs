//! Clones of a voter, which have the secrets of its instance's links.

use super::*;

#[test]
fn a_copy_of_the_parent_that_is_recovered_on_a_test_host_ends_no_link() -> SimResult {
    let mut sim = linked_instances(1)?;
    sim.run_for(secs(1))?;
    let image = sim.switch_to(PARENT).copy_disk(0).recovered()?;
    let delegated = sim.submit(lasting(25))?;
    await_tasks(&mut sim, 1)?;
    sim.start_clone(&image, None);
    await_completion(&mut sim, delegated)?;
    let later = sim.submit(lasting(1))?;
    await_completion(&mut sim, later)?;
    audit(&mut sim, 1)
}

#[test]
fn a_new_leader_that_hears_a_recovered_copy_first_keeps_the_link() -> SimResult {
    let mut sim = linked_instances(1)?;
    sim.run_for(secs(1))?;
    let image = sim.switch_to(PARENT).copy_disk(0).recovered()?;
    let delegated = sim.submit(lasting(25))?;
    await_tasks(&mut sim, 1)?;
    sim.isolate(PARENT);
    let leader = sim.switch_to(EAST).expect_leader();
    sim.kill_agent(leader);
    sim.run_for(secs(2))?;
    sim.start(leader);
    sim.switch_to(PARENT).start_clone(&image, None);
    sim.run_for(secs(5))?;
    sim.heal();
    await_completion(&mut sim, delegated)?;
    audit(&mut sim, 1)
}
