//! An instance whose nodes run different releases.

use banyan_api::message::{Await, Request, Response};
use banyan_sched::{ClusterVersion, JobState};
use banyan_simnet::{Config, Job, Net, Node, Program, Verdict, secs};

use crate::{error_of, follower, workers};

/// An instance of release 0.1.
pub fn old_instance(config: Config) -> Verdict<Net> {
    let mut net = Net::new(config);
    for node in net.all() {
        net.condition(node).older_release = Some(ClusterVersion::V1);
        net.start(node);
    }
    net.settle()?;
    Ok(net)
}

pub fn upgrade(net: &mut Net, node: Node) -> Verdict {
    net.condition(node).older_release = None;
    net.kill_agent(node);
    net.start(node);
    net.settle()?;
    net.run_for(secs(1))
}

pub fn version(net: &Net) -> ClusterVersion {
    net.inspect(net.root()).unwrap().state.unwrap().version()
}

#[test]
fn the_version_rises_with_the_last_voter_and_jobs_run_on() -> Verdict {
    let mut net = old_instance(Config::new(5, 2))?;
    let job = net.submit(Job::of(Program::lasting(secs(20), 0)).across(5))?;
    for node in workers(&net).into_iter().take(1).chain(net.voters()) {
        assert_eq!(version(&net), ClusterVersion::V1);
        upgrade(&mut net, node)?;
    }
    assert_eq!(version(&net), ClusterVersion::LATEST);
    let info = net.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    net.audit()
}

#[test]
fn the_doctor_names_the_voter_that_keeps_the_version_down() -> Verdict {
    let mut net = old_instance(Config::new(3, 2))?;
    upgrade(&mut net, 0)?;
    upgrade(&mut net, 1)?;
    let Response::Findings(findings) = net.call(Request::Await(Await::Survey))? else {
        panic!("a survey gives findings");
    };
    let found = findings.iter().find(|it| it.check == "version");
    assert_eq!(found.map(|finding| &*finding.nodes), Some("n2"));
    Ok(())
}

#[test]
fn an_older_agent_gets_no_copy_of_the_log_until_it_is_upgraded() -> Verdict {
    let mut net = old_instance(Config::new(4, 2))?;
    let old = workers(&net)[0];
    for voter in net.voters() {
        upgrade(&mut net, voter)?;
    }
    let request = Request::Await(Await::MoveService {
        service: "sched".into(),
        node: format!("n{old}"),
    });
    let command = net.begin(&[old], request);
    let refusal = error_of(&mut net, command)?.message;
    assert!(refusal.contains("older release"), "{refusal}");

    let lost = follower(&net);
    net.crash(lost);
    net.run_for(secs(30))?;
    assert!(net.inspect(old).unwrap().state.is_none());
    upgrade(&mut net, old)?;
    assert!(net.voters().contains(&old));
    Ok(())
}

#[test]
fn an_older_agent_stops_at_a_log_of_a_later_version() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    let node = follower(&net);
    net.condition(node).older_release = Some(ClusterVersion::V1);
    net.kill_agent(node);
    net.start(node);
    net.run_for(secs(2))?;
    let error = net.exit(node).unwrap().clone().unwrap_err();
    assert!(error.contains("upgrade this node"), "{error}");
    Ok(())
}
