//! Links whose ends fail.

use banyan_tests::{Cluster, CounterTasks, wait_until};

use super::{await_logs, instance, parent_with_two_children};
use crate::GATED;

#[test]
fn a_link_outlives_the_leader_of_either_side() {
    let mut sides = [instance(3, 1), instance(3, 2)];
    sides[0].accept_child("c", &sides[1]);
    let counter_tasks = CounterTasks::prepare(&sides[0], 6);
    let run = sides[0].spawn(&format!("run -N 6 {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&sides[0]);
    let array = sides[0].submit("-a 1-150 sh -c 'sleep 0.1; echo $BANYAN_ARRAY_INDEX >> ran'");
    for (side, done) in [(0, 10), (1, 40)] {
        wait_until("some jobs", || sides[0].read("ran").lines().count() >= done);
        let leader = sides[side].leader();
        sides[side].kill(leader);
        sides[side].leader();
        sides[side].start_agent(leader);
    }
    let parent = &sides[0];
    parent.run(&format!("wait {array}")).ok();
    assert_eq!(
        parent.shell("sort -n ran").ok(),
        parent.shell("seq 150").ok()
    );
    counter_tasks.stop(parent);
    assert_eq!(
        counter_tasks.check(parent, &run.finish().exits(CounterTasks::STATUS).text()),
        Ok(())
    );
}

#[test]
fn children_carry_on_while_their_parent_is_gone() {
    let [mut parent, east, _west] = parent_with_two_children();
    let id = parent.submit(&format!("-w east/n0 {GATED}"));
    await_logs(&parent, id, "ready", 1);
    parent.kill(0);
    parent.write("go", "");
    east.run("run -n 4 true").ok();
    wait_until("the child to notice", || {
        east.list("instance list --up")[0]["state"] == "unreachable"
    });

    parent.start_agent(0);
    parent.await_socket(0);
    assert_eq!(parent.await_job_state(id, "completed")["attempt"], 1);
    assert_eq!(parent.run(&format!("logs {id}")).ok(), "ready\ndone\n");
}

#[test]
fn the_jobs_of_a_child_that_stays_lost_are_requeued_or_fail() {
    let parent = Cluster::plan(1)
        .cores(0)
        .config("node_grace = '2s'")
        .fresh()
        .start();
    let (mut east, west) = (instance(1, 2), instance(1, 2));
    parent.accept_child("east", &east);
    let [again, once] =
        ["--requeue", "--no-requeue"].map(|option| parent.submit(&format!("{option} {GATED}")));
    [again, once]
        .into_iter()
        .for_each(|id| await_logs(&parent, id, "ready", 1));
    parent.accept_child("west", &west);
    east.kill_with_keeper(0);
    parent.write("go", "");

    assert_eq!(parent.await_job_state(once, "failed")["cause"], "node_lost");
    let again = parent.await_job_state(again, "completed");
    assert_eq!(
        (&again["attempt"], &again["nodelist"][0]),
        (&2.into(), &"west/n0".into())
    );
    assert_eq!(parent.list("instance list")[0]["state"], "unreachable");
    parent.run("instance drop east").ok();
    assert_eq!(parent.list("nodes").len(), 2);
}
