//! An instance whose nodes run different releases.

use banyan_api::message::{Await, Change, Query, Request, Response};
use banyan_sched::{ClusterVersion, JobState, Submission};
use banyan_simnet::{Config, Job, Node, Program, Sim, SimResult, secs};

use crate::{error_of, follower, workers};

/// An instance of release 0.1.
pub fn old_instance(config: Config) -> SimResult<Sim> {
    let mut sim = Sim::new(config);
    for node in sim.all_nodes() {
        sim.machine_config(node).older_release = Some(ClusterVersion::V1);
        sim.start(node);
    }
    sim.await_convergence()?;
    Ok(sim)
}

pub fn upgrade(sim: &mut Sim, node: Node) -> SimResult {
    sim.machine_config(node).older_release = None;
    sim.kill_agent(node);
    sim.start(node);
    sim.await_convergence()?;
    sim.run_for(secs(1))
}

pub fn version(sim: &Sim) -> ClusterVersion {
    sim.inspect(sim.expect_leader())
        .unwrap()
        .state
        .unwrap()
        .version()
}

#[test]
fn the_version_rises_with_the_last_voter_and_jobs_run_on() -> SimResult {
    let mut sim = old_instance(Config::new(5, 2))?;
    let job = sim.submit(Job::of(Program::lasting(secs(20), 0)).across(5))?;
    for node in workers(&sim).into_iter().take(1).chain(sim.voters()) {
        assert_eq!(version(&sim), ClusterVersion::V1);
        upgrade(&mut sim, node)?;
    }
    assert_eq!(version(&sim), ClusterVersion::LATEST);
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    sim.audit()
}

#[test]
fn the_doctor_names_the_voter_that_keeps_the_version_down() -> SimResult {
    let mut sim = old_instance(Config::new(3, 2))?;
    upgrade(&mut sim, 0)?;
    upgrade(&mut sim, 1)?;
    let Response::Findings(findings) = sim.call(Request::Await(Await::DiagnoseAll))? else {
        panic!("a survey gives findings");
    };
    let found = findings.iter().find(|finding| finding.check == "version");
    assert_eq!(found.map(|finding| &*finding.nodes), Some("n2"));
    Ok(())
}

#[test]
fn an_older_agent_gets_no_copy_of_the_log_until_it_is_upgraded() -> SimResult {
    let mut sim = old_instance(Config::new(4, 2))?;
    let old = workers(&sim)[0];
    for voter in sim.voters() {
        upgrade(&mut sim, voter)?;
    }
    let request = Request::Await(Await::MoveService {
        service: "sched".into(),
        node: format!("n{old}"),
    });
    let command = sim.begin(&[old], request);
    let refusal = error_of(&mut sim, command)?.message;
    assert!(refusal.contains("older release"), "{refusal}");

    let lost = follower(&sim);
    sim.crash(lost);
    sim.run_for(secs(30))?;
    assert!(sim.inspect(old).unwrap().state.is_none());
    upgrade(&mut sim, old)?;
    assert!(sim.voters().contains(&old));
    Ok(())
}

#[test]
fn an_older_agent_stops_at_a_log_of_a_later_version() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    let node = follower(&sim);
    sim.machine_config(node).older_release = Some(ClusterVersion::V1);
    sim.kill_agent(node);
    sim.start(node);
    sim.run_for(secs(2))?;
    let error = sim.agent_exit(node).unwrap().clone().unwrap_err();
    assert!(error.contains("upgrade this node"), "{error}");
    Ok(())
}

#[test]
fn labels_are_stored_only_once_no_replica_would_drop_them() -> SimResult {
    let mut sim = old_instance(Config::new(3, 2))?;
    let stored_comment = |sim: &mut Sim, comment: &str| {
        let mut job = Submission::default();
        job.spec.process.command = vec!["true".into()];
        job.spec.process.directory = "/".into();
        job.spec.labels.comment = Some(comment.into());
        job.deferral.is_held = true;
        let Response::Submitted { id, .. } =
            sim.call(Request::Change(Change::Submit(job.into())))?
        else {
            panic!("the job was not submitted");
        };
        let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
        SimResult::Ok(state.jobs().get(id).unwrap().1.spec.labels.comment.clone())
    };
    // Release 0.1 does not know labels, and so cannot refuse one that is too long.
    for comment in ["note", &"x".repeat(100_000)] {
        assert_eq!(stored_comment(&mut sim, comment)?, None);
    }
    for node in sim.voters() {
        upgrade(&mut sim, node)?;
    }
    assert_eq!(stored_comment(&mut sim, "note")?.as_deref(), Some("note"));
    Ok(())
}

#[test]
fn a_job_with_new_options_runs_only_on_upgraded_nodes_of_an_upgraded_instance() -> SimResult {
    let mut sim = old_instance(Config::new(4, 2))?;
    let old = workers(&sim)[0];
    let refined = |nodes| {
        let mut job = Job::of(Program::lasting(secs(1), 0)).across(nodes);
        job.request.refinements.min_sockets = Some(1);
        job
    };
    let refusal = |sim: &mut Sim, nodes| {
        let command = sim.begin_job(&[sim.expect_leader()], refined(nodes));
        SimResult::Ok(error_of(sim, command)?.message)
    };
    // The first voters restart under version 1, and must give their details again under version 2.
    for voter in sim.voters() {
        assert!(refusal(&mut sim, 1)?.contains("cluster version 2"));
        upgrade(&mut sim, voter)?;
    }
    assert!(refusal(&mut sim, 4)?.contains("Banyan 0.2"));
    let command = sim.begin_job(&[sim.expect_leader()], refined(3).in_foreground());
    assert_eq!(sim.finish_job(command)?.state, JobState::Completed);
    upgrade(&mut sim, old)?;
    assert_eq!(sim.run(refined(4))?.state, JobState::Completed);
    Ok(())
}

#[test]
fn an_older_agent_is_told_only_of_states_that_it_knows() -> SimResult {
    let mut sim = old_instance(Config::new(5, 2))?;
    let old = workers(&sim)[0];
    for node in sim.all_nodes().filter(|&node| node != old) {
        upgrade(&mut sim, node)?;
    }
    let mut job = Job::of(Program::lasting(secs(100), 0));
    job.request.hosts = Some(format!("n{}", sim.expect_leader()));
    sim.kill_keeper(sim.expect_leader());
    sim.run_for(secs(5))?;
    let id = sim.submit(job)?;
    sim.run_for(secs(1))?;
    sim.change(Change::Suspend {
        jobs: vec![id.into()],
        is_suspended: true,
    })?;
    for (node, state) in [
        (old, JobState::Running),
        (sim.expect_leader(), JobState::Suspended),
    ] {
        let command = sim.begin(&[node], Request::Query(Query::Job(id.into())));
        assert!(matches!(sim.finish(command)?, Response::Job(job) if job.info.state == state));
    }
    Ok(())
}
