//! Jobs with the largest environments and commands that a call can carry.

use banyan_api::message::Change;
use banyan_sched::JobState;
use banyan_simnet::{Config, Job, Program, Sim, SimResult, millis, secs};

use crate::upgrades::{old_instance, upgrade};

const LARGE: usize = 700_000;

fn array(members: u32) -> Job {
    Job {
        array_size: Some(members),
        ..Job::of(Program::lasting(millis(1), 0))
    }
}

/// The bytes that all agents send to each other while the job runs.
fn traffic_of(sim: &mut Sim, job: Job) -> SimResult<u64> {
    let sent = |sim: &Sim| {
        sim.traffic()
            .iter()
            .map(|traffic| traffic.bytes)
            .sum::<u64>()
            / 2
    };
    let before = sent(sim);
    let id = sim.submit(job)?;
    assert_eq!(sim.wait(id)?.state, JobState::Completed);
    Ok(sent(sim) - before)
}

#[test]
fn the_environment_and_command_of_an_array_cross_each_connection_once() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let plain = traffic_of(&mut sim, array(200))?;
    let large = Job {
        environment_bytes: LARGE / 2,
        argument_bytes: LARGE / 2,
        ..array(200)
    };
    // Up to six hops: two to the leader, two to the other voters, and two to the nodes without a log.
    let copies = traffic_of(&mut sim, large)?.saturating_sub(plain) / LARGE as u64;
    assert!((4..=6).contains(&copies), "{copies} copies");
    sim.audit()
}

#[test]
fn older_keepers_get_the_payload_in_each_run_request_and_a_cancel_still_frees_the_nodes()
-> SimResult {
    let mut sim = old_instance(Config::new(5, 2))?;
    for voter in sim.voters() {
        upgrade(&mut sim, voter)?;
    }
    let large = |job| Job {
        environment_bytes: LARGE / 2,
        argument_bytes: LARGE / 2,
        ..job
    };
    traffic_of(&mut sim, large(array(40)))?;
    let endless = sim.submit(large(Job {
        array_size: Some(100),
        ..Job::of(Program::lasting(secs(1000), 0))
    }))?;
    sim.run_for(millis(20))?;
    sim.change(Change::Cancel(vec![endless.into()]))?;
    let began = sim.now();
    sim.wait(endless)?;
    assert!(sim.now() - began < secs(2));
    sim.audit()
}
