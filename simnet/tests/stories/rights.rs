//! Entries that were allowed when the leader proposed them, and are not when they are applied.

use banyan_api::message::{CallId, Change, ErrorKind, Position};
use banyan_node::access::Clearance;
use banyan_node::protocol::{node_of, rank_of};
use banyan_node::state::{Command, Entry, Service, State};
use banyan_overlay::Rank;
use banyan_sched::{
    Amendment, JobId, JobState, Layout, Partition, Placement, Share, TimeLimit, Way,
};
use banyan_simnet::{Config, Job, Net, Program, Verdict, secs};

use crate::upgrades::old_instance;

fn copy_of_state(net: &Net) -> State {
    net.inspect(net.root()).unwrap().state.unwrap().clone()
}

fn apply(state: &mut State, command: Command) {
    let stamp = state.stamp;
    state.apply(state.index + 1, Entry { stamp, command });
}

/// The limit of a job of ten minutes, once its owner's wish for an hour has followed its start in the log.
fn limit_after_late_update(mut net: Net) -> Verdict<(u64, Option<ErrorKind>)> {
    let job = net.submit(Job {
        time_limit: Some(secs(600)),
        ..Job::of(Program::lasting(secs(60), 0))
    })?;
    net.run_for(secs(1))?;
    let (mut state, id) = (copy_of_state(&net), CallId(1, 1));
    let amendment = Box::new(Amendment {
        time_limit: Some(TimeLimit::Of(secs(3600))),
        ..Amendment::default()
    });
    let update = Command::Change {
        id,
        since: Position(state.index),
        user: state.jobs.get(job).unwrap().1.user.clone(),
        clearance: Clearance::User,
        origin: Rank(0),
        change: Change::Amend {
            jobs: vec![job.into()],
            amendment,
        },
    };
    apply(&mut state, update);
    let attempt = state.jobs.get(job).unwrap().0.attempt().unwrap();
    let refusal = state.answer(id).unwrap().as_ref().err();
    Ok((
        attempt.directive.time_limit.unwrap().as_secs(),
        refusal.map(|error| error.kind),
    ))
}

#[test]
fn an_update_that_crosses_a_start_gives_no_more_time() -> Verdict {
    let outcome = limit_after_late_update(Net::booted(1, 2)?)?;
    assert_eq!(outcome, (600, Some(ErrorKind::Denied)));
    Ok(())
}

#[test]
fn at_version_1_it_is_applied_as_release_0_1_applies_it() -> Verdict {
    let outcome = limit_after_late_update(old_instance(Config::new(1, 2))?)?;
    assert_eq!(outcome, (3600, None));
    Ok(())
}

fn place(state: &mut State, job: JobId, node: &str) {
    let node = node_of(state.nodes.find(node).unwrap());
    let share = Share {
        node,
        keeper: state.nodes.get(rank_of(node)).unwrap().1.keeper.unwrap(),
        tasks: 1,
        gpus: 0,
    };
    let placement = Placement {
        job,
        amendment: 0,
        way: Way::default(),
        layout: [share].into_iter().collect(),
        spares: Layout::default(),
        is_ahead: false,
    };
    let start = Command::Start {
        epoch: state.council.owner(Service::Sched).unwrap().epoch,
        placements: vec![placement],
    };
    apply(state, start);
}

#[test]
fn a_placement_outside_its_partition_starts_nothing() -> Verdict {
    let mut config = Config::new(2, 2);
    config.settings.rules.partitions = vec![Partition {
        nodes: Some("n0".to_owned().try_into().unwrap()),
        ..config.settings.rules.partitions[0].clone()
    }];
    let mut net = Net::booted_with(config)?;
    let hosts = || "n0".to_owned();
    net.change(Change::Drain {
        hosts: hosts(),
        reason: None,
    })?;
    let job = net.submit(Job::default())?;
    let mut state = copy_of_state(&net);
    let undrain = Command::Change {
        id: CallId(1, 1),
        since: Position(state.index),
        user: Default::default(),
        clearance: Clearance::Administrator,
        origin: Rank(0),
        change: Change::Undrain { hosts: hosts() },
    };
    apply(&mut state, undrain);
    for (node, expected) in [("n1", JobState::Pending), ("n0", JobState::Starting)] {
        place(&mut state, job, node);
        assert_eq!(state.jobs.get(job).unwrap().0.state(), expected);
    }
    Ok(())
}
