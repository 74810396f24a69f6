//! Jobs with the largest environments and commands that a call can carry.

use banyan_api::message::Change;
use banyan_sched::JobState;
use banyan_simnet::{Config, Job, Net, Program, Verdict, millis, secs};

use crate::upgrades::{old_instance, upgrade};

const LARGE: usize = 700_000;

fn array(members: u32) -> Job {
    Job {
        array: Some(members),
        ..Job::of(Program::lasting(millis(1), 0))
    }
}

/// The bytes that all agents send to each other while the job runs.
fn traffic_of(net: &mut Net, job: Job) -> Verdict<u64> {
    let sent = |net: &Net| {
        net.traffic()
            .iter()
            .map(|traffic| traffic.bytes)
            .sum::<u64>()
            / 2
    };
    let before = sent(net);
    let id = net.submit(job)?;
    assert_eq!(net.wait(id)?.state, JobState::Completed);
    Ok(sent(net) - before)
}

#[test]
fn the_environment_and_command_of_an_array_cross_each_link_once() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    let plain = traffic_of(&mut net, array(200))?;
    let large = Job {
        environment_bytes: LARGE / 2,
        argument_bytes: LARGE / 2,
        ..array(200)
    };
    // Two links to the leader, two to the other voters, and two to the nodes without a log.
    let copies = traffic_of(&mut net, large)?.saturating_sub(plain) / LARGE as u64;
    assert!((4..=6).contains(&copies), "{copies} copies");
    net.audit()
}

#[test]
fn older_keepers_get_them_in_each_order_and_a_cancel_still_frees_the_nodes() -> Verdict {
    let mut net = old_instance(Config::new(5, 2))?;
    for voter in net.voters() {
        upgrade(&mut net, voter)?;
    }
    let large = |job| Job {
        environment_bytes: LARGE / 2,
        argument_bytes: LARGE / 2,
        ..job
    };
    traffic_of(&mut net, large(array(40)))?;
    let endless = net.submit(large(Job {
        array: Some(100),
        ..Job::of(Program::lasting(secs(1000), 0))
    }))?;
    net.run_for(millis(20))?;
    net.change(Change::Cancel(vec![endless.into()]))?;
    let began = net.now();
    net.wait(endless)?;
    assert!(net.now() - began < secs(2));
    net.audit()
}
