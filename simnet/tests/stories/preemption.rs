//! Preemption, suspension and reservations, across failovers and power losses.

use std::ops::Range;
use std::time::Duration;

use banyan_api::message::{Change, Query, Request, Response};
use banyan_api::reservation::{ReservationChange, ReservationInfo};
use banyan_sched::{
    JobState, Memory, PreemptionMode, PreemptionTerms, ReservationSpec, ReservationTimes,
    ReservedNodes, Sharing,
};
use banyan_simnet::{
    Config, Job, Program, Sim, SimResult, URGENT_PARTITION, Uid, millis, node_name, secs,
    true_wall_time,
};

use crate::lose_power;

const GRACE: Duration = secs(5);
const GUEST: Uid = 1001;

pub fn config(nodes: usize, mode: PreemptionMode) -> Config {
    let mut config = Config::new(nodes, 2);
    config.checks_accounting = true;
    config.add_partitions(PreemptionTerms {
        mode: Some(mode),
        grace: Some(GRACE),
        exempt_time: None,
    });
    config
}

/// A job that takes all cores of `nodes` nodes, and little memory.
fn wide(nodes: usize, program: Program) -> Job {
    let mut job = Job::of(program).across(nodes);
    (job.request.cpus_per_task, job.request.memory) = (4, Memory::PerNode(1));
    job
}

/// A job of 20 seconds, which only SIGKILL ends.
pub fn stubborn(nodes: usize) -> Job {
    let program = Program {
        ignores_signals: true,
        ..Program::lasting(secs(20), 8)
    };
    wide(nodes, program)
}

pub fn urgent(nodes: usize) -> Job {
    Job {
        partition: Some(URGENT_PARTITION),
        ..wide(nodes, Program::lasting(secs(30), 1))
    }
}

/// Reserves `count` nodes for [`GUEST`], for a span that is counted from now.
pub fn reserve(sim: &mut Sim, count: u32, span: Range<Duration>) -> SimResult {
    let spec = ReservationSpec {
        name: "course".into(),
        times: ReservationTimes {
            start: true_wall_time(sim.now() + span.start),
            duration: Some(span.end - span.start),
            recurrence: None,
        },
        nodes: ReservedNodes::Count(count),
        users: vec![GUEST.to_string()],
        ..ReservationSpec::default()
    };
    sim.change(Change::Reservation(ReservationChange::Create(Box::new(
        spec,
    ))))
}

fn reservation(sim: &mut Sim) -> SimResult<ReservationInfo> {
    match sim.call(Request::Query(Query::Reservations { from: 0 }))? {
        Response::Reservations(mut page) => Ok(page.items.remove(0)),
        other => panic!("{other:?}"),
    }
}

fn restart_leader(sim: &mut Sim) -> SimResult {
    let leader = sim.expect_leader();
    sim.kill_agent(leader);
    sim.run_for(secs(3))?;
    sim.start(leader);
    sim.await_convergence().map(drop)
}

#[test]
fn a_failover_during_the_grace_period_keeps_the_nodes_for_the_urgent_job() -> SimResult {
    let mut sim = Sim::booted_with(config(5, PreemptionMode::Requeue))?;
    let nodes = Vec::from_iter(sim.all_nodes().filter(|&node| node != sim.expect_leader()));
    let victim = sim.submit(stubborn(4).on(&nodes))?;
    sim.run_for(secs(1))?;
    let waiting = sim.submit(Job::default().on(&nodes[..1]))?;
    let urgent = sim.submit(urgent(4).on(&nodes))?;
    sim.run_for(secs(1))?;
    restart_leader(&mut sim)?;
    let [urgent, victim, waiting] = [sim.wait(urgent)?, sim.wait(victim)?, sim.wait(waiting)?];
    assert_eq!((victim.state, victim.attempt), (JobState::Completed, 2));
    let nearly_over = urgent.start_time.map(|start| start.after(secs(29)));
    assert!(nearly_over <= victim.start_time && nearly_over <= waiting.start_time);
    sim.audit()
}

#[test]
fn a_suspended_job_resumes_after_a_failover_with_its_time_left() -> SimResult {
    let mut sim = Sim::booted_with(config(5, PreemptionMode::Suspend))?;
    let time_limit = Some(secs(22));
    let victim = sim.submit(Job {
        time_limit,
        ..stubborn(5)
    })?;
    sim.run_for(secs(1))?;
    let urgent = sim.submit(urgent(3))?;
    sim.run_for(millis(500))?;
    assert_eq!(sim.show(victim)?.info.state, JobState::Suspended);
    assert_eq!(sim.show(urgent)?.info.state, JobState::Running);
    restart_leader(&mut sim)?;
    let victim = sim.wait(victim)?;
    assert_eq!((victim.state, victim.attempt), (JobState::Completed, 1));
    sim.audit()
}

#[test]
fn a_victim_is_preempted_in_vain_only_by_a_cancel_and_then_runs_again() -> SimResult {
    let mut sim = Sim::booted_with(config(1, PreemptionMode::Checkpoint))?;
    let victim = sim.submit(stubborn(1))?;
    sim.run_for(secs(1))?;
    let mut job = urgent(1);
    job.request.sharing = Sharing::Exclusive;
    let urgent = sim.submit(job)?;
    sim.run_for(secs(1))?;
    sim.change(Change::Cancel(vec![urgent.into()]))?;
    assert_eq!(sim.wait(urgent)?.start_time, None);
    assert_eq!(sim.wait(victim)?.state, JobState::Completed);
    sim.audit()
}

#[test]
fn a_reservation_outlives_a_power_loss_and_replaces_a_dead_node() -> SimResult {
    let mut sim = Sim::booted_with(config(7, PreemptionMode::Off))?;
    reserve(&mut sim, 4, secs(0)..secs(3600))?;
    let made = reservation(&mut sim)?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    assert_eq!(reservation(&mut sim)?.spec, made.spec);
    let reserved = banyan_sched::hostlist::expand(&reservation(&mut sim)?.nodelist).unwrap();
    let is_dispensable =
        |node: &usize| reserved.contains(&node_name(*node)) && !sim.voters().contains(node);
    let dead = sim.all_nodes().find(is_dispensable).unwrap();
    sim.crash(dead);
    sim.run_for(secs(30))?;
    let mut job = Job::default().across(4);
    job.request.refinements.reservation = Some("course".into());
    let id = sim.as_user(GUEST, |sim| sim.submit(job))?;
    let (job, replaced) = (sim.wait(id)?, reservation(&mut sim)?);
    assert_eq!((job.state, replaced.nodes), (JobState::Completed, 4));
    assert!(
        !banyan_sched::hostlist::expand(&replaced.nodelist)
            .unwrap()
            .contains(&node_name(dead))
    );
    Ok(())
}
