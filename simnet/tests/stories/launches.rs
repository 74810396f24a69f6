//! Jobs whose nodes fail while they start.

use std::time::Duration;

use banyan_api::message::{Await, Change, Request};
use banyan_api::view::JobInfo;
use banyan_protocol::hooks::HookKind::{Epilog, Prolog, Resize};
use banyan_sched::{FailureCause, JobState, Resilience, Spare, Tolerate, hostlist};
use banyan_simnet::{
    CommandId, Config, Job, Node, NodeFault, Program, Sim, SimResult, millis, node_name, secs,
};

const NODES: usize = 9;
const HOOK_TIME: Duration = millis(20);

fn booted() -> SimResult<Sim> {
    booted_with(1)
}

/// Only the last three vote, so that the first nodes, which jobs get, have no other role.
fn booted_with(cores: u32) -> SimResult<Sim> {
    let mut config = Config::new(NODES, 2);
    (config.hook_time, config.cores) = (Some(HOOK_TIME), cores);
    config.settings.council_nodes = Some("n[6-8]".into());
    let mut sim = Sim::new(config);
    sim.all_nodes().for_each(|node| sim.start(node));
    sim.await_convergence()?;
    Ok(sim)
}

fn job(nodes: usize, resilience: Resilience) -> Job {
    let job = Job::of(Program::lasting(millis(100), 4)).across(nodes);
    Job { resilience, ..job }
}

fn tolerating(tolerate: Tolerate) -> Resilience {
    Resilience {
        tolerate,
        ..Resilience::default()
    }
}

fn with_spares(count: u32) -> Resilience {
    Resilience {
        spare: Spare::Count(count),
        ..Resilience::default()
    }
}

fn begin(sim: &mut Sim, job: Job) -> CommandId {
    sim.begin_job(&[5, 4], job.in_foreground())
}

#[track_caller]
fn assert_ran_once(sim: &Sim, info: &JobInfo, nodelist: &str) {
    let summary = (info.state, info.attempt, &*info.nodelist);
    assert_eq!(summary, (JobState::Completed, 1, nodelist), "{info:?}");
    assert_eq!(sim.tasks_started(), info.tasks as usize);
}

fn drained(sim: &mut Sim) -> SimResult<String> {
    let nodes = sim.nodes()?;
    let mut names = Vec::from_iter(
        nodes
            .iter()
            .filter(|info| info.drained)
            .map(|info| &*info.name),
    );
    names.sort_unstable();
    Ok(hostlist::fold(names))
}

/// Repeats a launch, and injects a fault half a millisecond later each time, until the tasks run first.
///
/// If a node of the job fails after it has reported ready, the running job loses it and is requeued. Nothing
/// can prevent that, but the window must be only a few milliseconds.
fn inject_at_every_step(victim: fn(&Sim) -> Node, inject: fn(&mut Sim, Node)) -> SimResult {
    let mut requeues = 0;
    for step in 0.. {
        assert!(step < 200, "the job is slow to start");
        let mut sim = booted()?;
        let owner = sim
            .voters()
            .into_iter()
            .find(|&voter| voter != sim.expect_leader());
        let (service, node) = ("sched".into(), node_name(owner.unwrap()));
        sim.call(Request::Await(Await::MoveService { service, node }))?;
        sim.run_for(secs(2))?;
        let victim = victim(&sim);
        let submit = sim.begin_job(&[5, 4], job(3, with_spares(step % 2)));
        sim.run_for(millis(1) / 2 * step)?;
        if sim.tasks_started() >= 3 {
            assert!(step > 40 && requeues <= 12, "{requeues} of {step}");
            break;
        }
        inject(&mut sim, victim);
        sim.finish(submit)?;
        let info = sim.wait(sim.command(submit).job_id.unwrap())?;
        assert_eq!((info.state, info.nodes), (JobState::Completed, 3));
        if info.attempt == 1 {
            assert_eq!(sim.tasks_started(), 3, "step {step}");
        } else {
            assert!(victim < 4, "step {step}: n{victim} had no task");
            requeues += 1;
        }
        assert_eq!(drained(&mut sim)?, "", "step {step}");
        sim.set_frozen(victim, false);
        sim.set_keeper_frozen(victim, false);
        if !sim.is_running(victim) {
            sim.start(victim);
        }
        sim.audit()?;
    }
    Ok(())
}

fn crash_and_freeze_at_every_step(victim: fn(&Sim) -> Node) -> SimResult {
    inject_at_every_step(victim, Sim::crash)?;
    inject_at_every_step(victim, Sim::freeze)
}

#[test]
fn the_first_node_may_die_or_freeze_at_any_step() -> SimResult {
    crash_and_freeze_at_every_step(|_| 0)
}

#[test]
fn another_node_may_die_or_freeze_at_any_step() -> SimResult {
    crash_and_freeze_at_every_step(|_| 2)
}

#[test]
fn a_spare_may_die_or_freeze_at_any_step() -> SimResult {
    crash_and_freeze_at_every_step(|_| 3)
}

#[test]
fn the_leader_may_die_or_freeze_at_any_step() -> SimResult {
    crash_and_freeze_at_every_step(Sim::expect_leader)
}

#[test]
fn the_owner_of_the_scheduler_may_die_or_freeze_at_any_step() -> SimResult {
    crash_and_freeze_at_every_step(|sim| {
        sim.voters()
            .into_iter()
            .find(|&voter| voter != sim.expect_leader())
            .unwrap()
    })
}

#[test]
fn an_agent_may_restart_at_any_step() -> SimResult {
    inject_at_every_step(
        |_| 0,
        |sim, node| {
            sim.kill_agent(node);
            sim.start(node);
        },
    )
}

#[test]
fn a_node_that_dies_after_it_was_ready_is_replaced() -> SimResult {
    let mut sim = booted()?;
    sim.set_node_fault(1, Some(NodeFault::HangingHook(Prolog)));
    let resilience = Resilience {
        launch_timeout: Some(millis(500)),
        ..Resilience::default()
    };
    let run = begin(&mut sim, job(3, resilience));
    sim.run_for(millis(400))?;
    sim.crash(2);
    let info = sim.finish_job(run)?;
    assert_ran_once(&sim, &info, "n[0,3-4]");
    assert_eq!(
        drained(&mut sim)?,
        "",
        "a timeout of the job's own drains nothing"
    );
    sim.audit()
}

#[test]
fn a_spare_makes_up_for_a_failed_prolog_at_no_cost_and_unused_ones_are_freed() -> SimResult {
    let mut sim = booted()?;
    sim.set_node_fault(1, Some(NodeFault::FailingHook(Prolog)));
    sim.set_node_fault(4, Some(NodeFault::HangingHook(Prolog)));
    let mut job = job(3, with_spares(2));
    job.program.duration = secs(5);
    let run = begin(&mut sim, job);
    sim.run_for(millis(100))?;
    let free = sim.nodes()?.into_iter().filter(|info| info.free_cores == 1);
    assert_eq!((sim.tasks_started(), free.count()), (3, NODES - 3));
    let info = sim.finish_job(run)?;
    assert_ran_once(&sim, &info, "n[0,2-3]");
    assert_eq!(drained(&mut sim)?, "n1");
    let counts = |kind| Vec::from_iter((0..6).map(|node| sim.hooks_started(node, kind)));
    assert_eq!(counts(Epilog), [1, 1, 1, 1, 1, 0]);
    assert_eq!(counts(Resize), [1, 0, 1, 1, 0, 0]);
    sim.audit()
}

#[test]
fn with_no_replacement_node_a_job_keeps_its_place_in_the_queue() -> SimResult {
    let mut sim = booted()?;
    let blocker = sim.submit(Job::of(Program::lasting(secs(3), 0)).on(&[8]))?;
    sim.set_node_fault(0, Some(NodeFault::FailingHook(Prolog)));
    let first = sim.submit(job(NODES - 1, Resilience::default()))?;
    let second = sim.submit(job(1, Resilience::default()))?;
    sim.run_for(secs(2))?;
    assert_eq!(sim.tasks_started(), 1);
    let [blocker, first, second] = [blocker, first, second].map(|id| sim.wait(id).unwrap());
    assert_eq!((first.attempt, &*first.nodelist), (1, "n[1-8]"));
    assert!(blocker.end_time <= first.start_time && first.start_time < second.start_time);
    sim.audit()
}

#[test]
fn a_frozen_keeper_is_replaced_and_blocks_only_its_own_node() -> SimResult {
    let mut sim = booted()?;
    sim.set_keeper_frozen(0, true);
    let info = sim.run(job(2, Resilience::default()))?;
    assert_ran_once(&sim, &info, "n[1-2]");
    sim.set_keeper_frozen(0, false);
    assert_eq!(drained(&mut sim)?, "");
    sim.audit()
}

#[test]
fn with_no_tolerance_the_first_fault_fails_the_job_and_is_named() -> SimResult {
    let mut sim = booted()?;
    sim.crash(1);
    let job = sim.submit(job(3, tolerating(Tolerate::None)))?;
    let info = sim.wait(job)?;
    assert_eq!(info.cause, Some(FailureCause::Launch));
    assert_eq!(info.reason.unwrap(), "n1: it is down");
    assert_eq!(sim.tasks_started(), 0);
    sim.audit()
}

#[test]
fn a_node_without_the_directory_is_passed_over_even_after_a_wait_in_the_queue() -> SimResult {
    let mut sim = booted()?;
    let others = Vec::from_iter(1..NODES);
    sim.submit(Job::of(Program::lasting(secs(3), 0)).on(&others))?;
    sim.set_node_fault(0, Some(NodeFault::MissingDirectories));
    let info = sim.run(job(1, Resilience::default()))?;
    assert_eq!(info.state, JobState::Completed);
    assert_ne!(info.nodelist, "n0");
    assert_eq!(
        (sim.hooks_started(0, Prolog), &*drained(&mut sim)?),
        (1, "")
    );
    sim.audit()
}

#[test]
fn a_job_that_every_prolog_refuses_does_not_drain_the_whole_instance() -> SimResult {
    let mut sim = booted()?;
    (0..NODES).for_each(|node| sim.set_node_fault(node, Some(NodeFault::FailingHook(Prolog))));
    let info = sim.run(job(1, Resilience::default()))?;
    assert_eq!(
        (info.cause, &*drained(&mut sim)?),
        (Some(FailureCause::Launch), "n[0-7]")
    );
    sim.audit()
}

#[test]
fn a_launch_that_always_stalls_fails_in_the_end_and_drains_nothing() -> SimResult {
    let mut sim = booted()?;
    sim.set_node_fault(3, Some(NodeFault::HangingHook(Prolog)));
    let resilience = Resilience {
        launch_timeout: Some(secs(1)),
        ..Resilience::default()
    };
    let reason = sim.run(job(NODES, resilience))?.reason.unwrap();
    assert!(reason.contains("n3: it was not ready"), "{reason}");
    assert_eq!((sim.tasks_started(), &*drained(&mut sim)?), (0, ""));
    sim.audit()
}

#[test]
fn a_hook_that_hangs_or_does_not_die_drains_its_node_alone() -> SimResult {
    let node_faults = [
        NodeFault::HangingHook(Prolog),
        NodeFault::HangingHook(Epilog),
        NodeFault::HungFileSystem,
    ];
    for node_fault in node_faults {
        let mut sim = booted()?;
        sim.set_node_fault(0, Some(node_fault));
        let info = sim.run(job(2, Resilience::default()))?;
        assert_eq!(
            (info.state, &*drained(&mut sim)?),
            (JobState::Completed, "n0")
        );
    }
    Ok(())
}

#[test]
fn a_task_that_does_not_die_blocks_only_its_own_node_which_is_drained() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    sim.set_node_fault(0, Some(NodeFault::UnkillableTasks));
    let job = sim.submit(Job {
        has_output_file: true,
        ..Job::of(Program::lasting(secs(1000), 0)).across(3)
    })?;
    sim.run_for(secs(1))?;
    sim.change(Change::Cancel(vec![job.into()]))?;
    sim.run_for(secs(1))?;
    let busy = sim
        .nodes()?
        .into_iter()
        .filter(|info| info.free_cores < info.cores);
    assert_eq!(Vec::from_iter(busy.map(|info| info.name)), ["n0"]);
    let began = sim.now();
    assert_eq!(sim.wait(job)?.state, JobState::Cancelled);
    assert!(sim.now() - began < secs(25));
    assert_eq!(drained(&mut sim)?, "n0");
    Ok(())
}

#[test]
fn with_full_tolerance_the_survivors_run_on_and_another_writes_the_files() -> SimResult {
    let mut sim = booted()?;
    let mut job = job(3, tolerating(Tolerate::All));
    (
        job.has_output_file,
        job.program.duration,
        job.program.status,
    ) = (true, secs(60), 9);
    let job = sim.submit(job)?;
    sim.run_for(secs(1))?;
    sim.crash(0);
    let info = sim.wait(job)?;
    assert_eq!(
        (info.state, &*info.nodelist),
        (JobState::Completed, "n[1-2]")
    );
    assert!(
        sim.show(job)?
            .events
            .iter()
            .any(|entry| entry.event == "node_lost")
    );
    assert_eq!((sim.tasks_started(), sim.hooks_started(1, Resize)), (3, 1));
    sim.audit()
}

#[test]
fn only_the_nodes_that_remain_hear_of_each_released_node() -> SimResult {
    let mut sim = booted()?;
    let job = sim.submit(Job::of(Program::lasting(secs(9), 0)).across(3))?;
    for node in [2, 1] {
        sim.run_for(secs(1))?;
        let (job, hosts) = (job.into(), node_name(node));
        sim.change(Change::ReleaseNodes { job, hosts })?;
    }
    assert_eq!(sim.wait(job)?.state, JobState::Completed);
    assert_eq!(
        [0, 1, 2].map(|node| sim.hooks_started(node, Resize)),
        [2, 1, 0]
    );
    sim.audit()
}

#[test]
fn a_node_that_returns_with_tasks_that_do_not_die_is_drained() -> SimResult {
    let mut sim = booted()?;
    sim.set_node_fault(0, Some(NodeFault::UnkillableTasks));
    let job = sim.submit(Job::of(Program::lasting(secs(1000), 0)))?;
    sim.run_for(secs(1))?;
    sim.partition(&[0]);
    sim.run_for(secs(40))?;
    assert_eq!(sim.show(job)?.info.attempt, 2);
    sim.heal();
    sim.run_for(secs(20))?;
    assert_eq!(drained(&mut sim)?, "n0");
    Ok(())
}

#[test]
fn a_long_epilog_does_not_keep_a_returning_node_down_for_its_other_job() -> SimResult {
    let mut sim = booted_with(2)?;
    let running = sim.submit(Job::of(Program::lasting(secs(60), 4)))?;
    sim.run_for(secs(1))?;
    sim.set_node_fault(0, Some(NodeFault::HangingHook(Prolog)));
    sim.submit(job(1, Resilience::default()))?;
    sim.run_for(secs(1))?;
    sim.set_node_fault(0, Some(NodeFault::HangingHook(Epilog)));
    sim.partition(&[0]);
    sim.run_for(secs(10))?;
    sim.heal();
    sim.run_for(secs(5))?;
    sim.set_node_fault(0, None);
    let info = sim.wait(running)?;
    assert_eq!((info.attempt, &*info.nodelist), (1, "n0"));
    assert_eq!(sim.hooks_started(0, Epilog), 2);
    Ok(())
}

#[test]
fn undrain_lets_a_job_try_a_node_again_that_lacked_its_directory() -> SimResult {
    let mut sim = booted()?;
    sim.crash(1);
    sim.set_node_fault(0, Some(NodeFault::MissingDirectories));
    let job = sim.submit(job(NODES - 1, Resilience::default()))?;
    sim.run_for(secs(20))?;
    sim.set_node_fault(0, None);
    let reason = sim.show(job)?.info.reason.unwrap();
    assert!(reason.ends_with("not found on n0"), "{reason}");
    sim.change(Change::Undrain {
        hosts: node_name(0),
    })?;
    let info = sim.wait(job)?;
    assert_ran_once(&sim, &info, "n[0,2-8]");
    Ok(())
}
