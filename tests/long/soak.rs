//! Agents are killed, frozen and restarted at random, under users who note what they were promised.

use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, Signal, binary, send_signal, wait_until};
use fastrand::Rng;

use crate::await_return;
use crate::client::Client;
use crate::faults::{FaultLog, Impact};
use crate::jobs::{self, AuditResult, TestJobSpec};
use crate::workload::Workload;

const NODES: usize = 5;
const USERS: u32 = 3;
/// Long enough for a node to be marked down, and well within the grace period and a client's timeout.
const MAX_OUTAGE_MS: u64 = 8_000;
const MAX_CALM_MS: u64 = 3_000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Terminate,
    Kill,
    FreezeAgent,
    FreezeAgentAndKeeper,
    KillKeeper,
    PowerCut,
}

impl Fault {
    const ALL: [Self; 6] = [
        Self::Terminate,
        Self::Kill,
        Self::FreezeAgent,
        Self::FreezeAgentAndKeeper,
        Self::KillKeeper,
        Self::PowerCut,
    ];

    fn impact(self) -> Impact {
        match self {
            Self::KillKeeper | Self::PowerCut => Impact::TasksLost,
            _ => Impact::Unreachable,
        }
    }

    /// Returns when the nodes are up again.
    fn inflict(self, cluster: &mut Cluster, nodes: &[usize], outage: Duration) {
        let mut frozen = Vec::new();
        for &node in nodes {
            match self {
                Self::Terminate => assert!(cluster.terminate(node).success()),
                Self::Kill => cluster.kill(node),
                Self::FreezeAgent => frozen.push(cluster.pid(node)),
                Self::FreezeAgentAndKeeper => {
                    frozen.extend([cluster.pid(node), cluster.keeper_pid(node)]);
                }
                Self::KillKeeper => send_signal(cluster.keeper_pid(node), Signal::SIGKILL),
                Self::PowerCut => drop(cluster.crash(&[node])),
            }
        }
        frozen
            .iter()
            .for_each(|&pid| send_signal(pid, Signal::SIGSTOP));
        sleep(outage);
        frozen
            .iter()
            .for_each(|&pid| send_signal(pid, Signal::SIGCONT));
        if matches!(self, Self::Terminate | Self::Kill | Self::PowerCut) {
            nodes.iter().for_each(|&node| cluster.start_agent(node));
        }
        nodes.iter().for_each(|&node| await_return(cluster, node));
    }
}

fn setting<T: FromStr>(name: &str) -> Option<T> {
    let parsed = std::env::var(name).ok()?.parse().ok();
    Some(parsed.unwrap_or_else(|| panic!("{name} must be a whole number")))
}

#[test]
#[ignore = "long"]
fn no_job_output_or_key_is_lost_to_kills_freezes_and_restarts() {
    let seed = setting("BANYAN_SOAK_SEED").unwrap_or_else(|| RandomState::new().hash_one(0));
    let duration = Duration::from_secs(setting("BANYAN_SOAK_SECONDS").unwrap_or(600));
    println!("BANYAN_SOAK_SEED={seed}");
    let mut random = Rng::with_seed(seed);
    let mut cluster = Cluster::plan(NODES).cores(4).fanout(2).start();
    let (client, fault_log) = (Client::new(&cluster, binary()), FaultLog::default());
    jobs::prepare(&cluster);
    let start = |user| {
        Workload::start(
            &format!("user{user}"),
            client.clone(),
            &fault_log,
            random.u64(..),
        )
    };
    let workloads = Vec::from_iter((0..USERS).map(start));

    let began = Instant::now();
    for round in 0.. {
        // The users' jobs are short. This one is running when the fault comes, on every node.
        let mut long_job = TestJobSpec {
            name: format!("witness-{round}"),
            nodes: NODES as u32,
            lingers: true,
            options: "--overlap".into(),
            ..TestJobSpec::default()
        }
        .submit(&client);
        long_job.await_start();
        sleep(Duration::from_millis(random.u64(..MAX_CALM_MS)));

        let fault = Fault::ALL[random.usize(..Fault::ALL.len())];
        let outage = Duration::from_millis(random.u64(..MAX_OUTAGE_MS));
        let mut nodes = vec![random.usize(..NODES)];
        match random.u8(..3) {
            0 => nodes[0] = cluster.leader(),
            1 => nodes.push((nodes[0] + random.usize(1..NODES)) % NODES),
            _ => (),
        }
        println!(
            "{:.0?}: {fault:?} of {nodes:?} for {outage:?}",
            began.elapsed()
        );
        fault_log.during(fault.impact(), &nodes, || {
            fault.inflict(&mut cluster, &nodes, outage)
        });

        long_job.let_end();
        let audit_result = long_job.audit(&fault_log);
        assert!(
            audit_result == AuditResult::RanOnce || fault.impact() == Impact::TasksLost,
            "{audit_result:?}"
        );
        workloads.iter().for_each(Workload::check);
        if began.elapsed() > duration {
            break;
        }
    }

    workloads.iter().for_each(Workload::await_progress);
    let all_expected = Vec::from_iter(workloads.into_iter().map(Workload::stop));
    // So the last audit reads only what is on the disks.
    let all = cluster.nodes_except(&[]);
    let cut = || Fault::PowerCut.inflict(&mut cluster, &all, Duration::ZERO);
    fault_log.during(Impact::TasksLost, &all, cut);
    all_expected
        .into_iter()
        .for_each(|expected| drop(expected.audit()));
    cluster.run("kvs check").ok();
    wait_until("the last task and job to end", || {
        let is_task = |(_, command): &(u32, String)| command.starts_with("sh task.sh");
        !cluster.processes().iter().any(is_task) && cluster.list("jobs").is_empty()
    });
}
