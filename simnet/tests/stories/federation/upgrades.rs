//! A parent and a child that have different cluster versions.

use banyan_base::cbor;
use banyan_sched::{
    AttemptId, ClusterVersion, DelegationId, DelegationRequest, EnvironmentId, Inherited, JobId,
    JobKind, JobMessage, JobSpec, JobState, RemoteOrigin,
};
use banyan_simnet::{Config, Job, Sim, SimResult, secs};
use banyan_state::Command;
use banyan_state::federation::LinkStep;
use banyan_state::links::MessageBatch;
use banyan_store::Hash;

use super::{EAST, PARENT, audit, lasting};
use crate::error_of;
use crate::rights::{apply, copy_of_state};
use crate::upgrades::{old_instance, upgrade};

/// A parent of one node without cores, and a child of one node. The parent is the current instance.
pub(super) fn with_old_parent() -> SimResult<Sim> {
    let mut sim = old_instance(Config {
        cores: 0,
        ..Config::new(1, 2)
    })?;
    sim.boot_instance(Config::new(1, 2))?;
    sim.accept_child(EAST)?;
    sim.run_for(secs(1))?;
    Ok(sim)
}

/// Like [`with_old_parent`], but it is the child that has release 0.1.
pub(super) fn with_old_child() -> SimResult<Sim> {
    let mut sim = Sim::booted_with(Config {
        cores: 0,
        ..Config::new(1, 2)
    })?;
    sim.add_instance(Config::new(1, 2));
    sim.machine_config(1).older_release = Some(ClusterVersion::V1);
    sim.start(1);
    sim.await_convergence()?;
    sim.switch_to(PARENT).accept_child(EAST)?;
    sim.run_for(secs(1))?;
    Ok(sim)
}

#[test]
fn a_child_that_was_upgraded_first_gets_jobs_with_new_options() -> SimResult {
    let mut sim = with_old_parent()?;
    upgrade(&mut sim, 0)?;
    sim.run_for(secs(3))?;
    let mut job = lasting(1);
    job.request.refinements.min_sockets = Some(1);
    assert_eq!(sim.run(job)?.state, JobState::Completed);
    audit(&mut sim, 1)
}

#[test]
fn a_job_with_a_deadline_runs_in_a_child_only_once_that_is_upgraded() -> SimResult {
    let mut sim = with_old_child()?;
    let job = |sim: &Sim| Job {
        deadline: Some(sim.now() + secs(10)),
        ..lasting(20)
    };
    let command = sim.begin_job(&[0], job(&sim));
    assert!(error_of(&mut sim, command)?.message.contains("Banyan 0.2"));
    upgrade(sim.switch_to(EAST), 1)?;
    sim.switch_to(PARENT).run_for(secs(3))?;
    let info = sim.run(job(&sim))?;
    assert_eq!((info.state, info.attempt), (JobState::Timeout, 1));
    audit(&mut sim, 1)
}

/// Replicas would diverge if this release took a job that release 0.1 refuses, or the other way round.
#[test]
fn a_child_of_version_1_takes_the_same_jobs_as_release_0_1() -> SimResult {
    #[derive(serde::Serialize)]
    enum PeerMessage {
        Jobs(JobMessage),
    }
    let mut sim = with_old_child()?;
    let is_taken = |sim: &Sim, change: fn(&mut JobSpec)| {
        let mut state = copy_of_state(sim);
        let (link, parent) = state.federation().parent().unwrap();
        let origin = RemoteOrigin {
            link,
            delegation: DelegationId(1),
            first: AttemptId {
                job: JobId(1),
                number: 1,
            },
            array: None,
            submitted: None,
            first_step: 0,
            prefix: "s1/".into(),
            needs_approval: false,
            takes_requeue: false,
            span: None,
        };
        let mut spec = JobSpec {
            kind: JobKind::Background { requeue: false },
            remote_origin: Some(origin.into()),
            ..JobSpec::default()
        };
        (spec.process.command, spec.process.directory) = (vec!["true".into()], "/".into());
        change(&mut spec);
        let environment = cbor::encode(&Inherited::default());
        let request = DelegationRequest {
            spec,
            user: Default::default(),
            environment: EnvironmentId(Hash::of(&environment).0),
            array: None,
            inventory_version: None,
        };
        let batch = MessageBatch {
            first: parent.received(),
            messages: vec![cbor::encode(&PeerMessage::Jobs(JobMessage::Delegate(
                request.into(),
            )))],
            environments: vec![environment],
        };
        apply(&mut state, Command::Link(link, LinkStep::Receive(0, batch)));
        state.jobs().remote_jobs(link).next().is_some()
    };
    sim.switch_to(EAST);
    assert!(is_taken(&sim, |spec| spec.labels.comment = Some("x".repeat(100_000))));
    assert!(!is_taken(&sim, |spec| spec.process.output = Some("out.%r".into())));
    Ok(())
}
