//! Entries that were allowed when the leader proposed them, and are not when they are applied.

use banyan_api::message::{CallId, Change, ErrorKind, LogPosition, Request};
use banyan_base::NodeId;
use banyan_protocol::Privilege;
use banyan_sched::{
    Choice, JobId, JobState, JobUpdate, Memory, NodeShare, Partition, Placement, Runner, TimeLimit,
};
use banyan_simnet::{Config, Job, Program, Sim, SimResult, secs};
use banyan_state::{Command, Entry, Service, State};

use crate::error_of;
use crate::upgrades::old_instance;

pub fn copy_of_state(sim: &Sim) -> State {
    sim.inspect(sim.expect_leader())
        .unwrap()
        .state
        .unwrap()
        .clone()
}

pub fn apply(state: &mut State, command: Command) {
    let stamp = state.stamp();
    state.apply(state.index() + 1, Entry { stamp, command });
}

/// Applies an owner's update from ten minutes to an hour, after the job's start in the log. Returns the job's
/// time limit in seconds, and the update's error if it has one.
fn limit_after_late_update(mut sim: Sim) -> SimResult<(u64, Option<ErrorKind>)> {
    let job = sim.submit(Job {
        time_limit: Some(secs(600)),
        ..Job::of(Program::lasting(secs(60), 0))
    })?;
    sim.run_for(secs(1))?;
    let (mut state, id) = (copy_of_state(&sim), CallId(1, 1));
    let job_update = Box::new(JobUpdate {
        time_limit: Some(TimeLimit::Of(secs(3600))),
        ..JobUpdate::default()
    });
    let update = Command::Change {
        id,
        since: LogPosition(state.index()),
        user: state.jobs().get(job).unwrap().1.user.clone(),
        privilege: Privilege::User,
        origin: NodeId(0),
        change: Change::Update {
            jobs: vec![job.into()],
            review: None,
            update: job_update,
        },
    };
    apply(&mut state, update);
    let attempt = state.jobs().get(job).unwrap().0.attempt().unwrap();
    let refusal = state.answer(id).unwrap().err();
    Ok((
        attempt.desired_state.time_limit.unwrap().as_secs(),
        refusal.map(|error| error.kind),
    ))
}

#[test]
fn an_update_that_crosses_a_start_gives_no_more_time() -> SimResult {
    let outcome = limit_after_late_update(Sim::booted(1, 2)?)?;
    assert_eq!(outcome, (600, Some(ErrorKind::Denied)));
    Ok(())
}

#[test]
fn at_version_1_a_late_update_is_applied_as_in_release_0_1() -> SimResult {
    let outcome = limit_after_late_update(old_instance(Config::new(1, 2))?)?;
    assert_eq!(outcome, (3600, None));
    Ok(())
}

#[test]
fn only_an_operator_may_run_a_job_without_memory() -> SimResult {
    const USER: u32 = 1001;
    let mut sim = Sim::booted(1, 2)?;
    let held = sim.as_user(USER, |sim| {
        sim.submit(Job {
            is_held: true,
            ..Job::default()
        })
    })?;
    for memory in [Memory::PerNode(0), Memory::PerCpu(0)] {
        let mut job = Job::default();
        job.request.memory = memory;
        let update = Box::new(JobUpdate {
            memory: Some(memory),
            ..JobUpdate::default()
        });
        let update = Request::Change(Change::Update {
            jobs: vec![held.into()],
            review: None,
            update,
        });
        for command in sim.as_user(USER, |sim| {
            [sim.begin_job(&[0], job.clone()), sim.begin(&[0], update)]
        }) {
            assert_eq!(error_of(&mut sim, command)?.kind, ErrorKind::Denied);
        }
        assert_eq!(sim.run(job)?.state, JobState::Completed);
    }
    Ok(())
}

fn place(state: &mut State, job: JobId, node: &str) {
    let node = state.nodes().find(node).unwrap();
    let share = NodeShare {
        node,
        runner: Runner::Keeper(state.nodes().get(node).unwrap().1.keeper.unwrap()),
        tasks: 1,
        gpus: 0,
    };
    let placement = Placement {
        job,
        update_id: 0,
        choice: Choice::default(),
        layout: [share].into_iter().collect(),
        ..Placement::default()
    };
    let start = Command::Start {
        epoch: state.council().owner(Service::Sched).unwrap().epoch,
        placements: vec![placement],
    };
    apply(state, start);
}

#[test]
fn a_placement_outside_its_partition_starts_nothing() -> SimResult {
    let mut config = Config::new(2, 2);
    config.settings.rules.partitions = vec![Partition {
        nodes: Some("n0".to_owned().try_into().unwrap()),
        ..config.settings.rules.partitions[0].clone()
    }];
    let mut sim = Sim::booted_with(config)?;
    let hosts = || "n0".to_owned();
    sim.change(Change::Drain {
        hosts: hosts(),
        reason: None,
    })?;
    let job = sim.submit(Job::default())?;
    let mut state = copy_of_state(&sim);
    let undrain = Command::Change {
        id: CallId(1, 1),
        since: LogPosition(state.index()),
        user: Default::default(),
        privilege: Privilege::Administrator,
        origin: NodeId(0),
        change: Change::Undrain { hosts: hosts() },
    };
    apply(&mut state, undrain);
    for (node, expected) in [("n1", JobState::Pending), ("n0", JobState::Starting)] {
        place(&mut state, job, node);
        assert_eq!(state.jobs().get(job).unwrap().0.state(), expected);
    }
    Ok(())
}
