//! A copied voter has the secrets of its instance's links.

use super::*;

#[test]
fn a_copy_of_the_parent_that_is_recovered_on_a_test_host_ends_no_link() -> Verdict {
    let mut net = family(1)?;
    net.run_for(secs(1))?;
    let image = net.at(ROOT).copy_disk(0).recovered()?;
    let lent = net.submit(lasting(25))?;
    await_tasks(&mut net, 1)?;
    net.start_copy(&image, None);
    completes(&mut net, lent)?;
    let later = net.submit(lasting(1))?;
    completes(&mut net, later)?;
    audit(&mut net, 1)
}

#[test]
fn a_new_leader_that_hears_a_recovered_copy_first_keeps_the_link() -> Verdict {
    let mut net = family(1)?;
    net.run_for(secs(1))?;
    let image = net.at(ROOT).copy_disk(0).recovered()?;
    let lent = net.submit(lasting(25))?;
    await_tasks(&mut net, 1)?;
    net.isolate(ROOT);
    let leader = net.at(EAST).root();
    net.kill_agent(leader);
    net.run_for(secs(2))?;
    net.start(leader);
    net.at(ROOT).start_copy(&image, None);
    net.run_for(secs(5))?;
    net.heal();
    completes(&mut net, lent)?;
    audit(&mut net, 1)
}
