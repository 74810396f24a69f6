//! What an agent costs its node while it has nothing to do.

use std::thread::sleep;
use std::time::{Duration, Instant};

use banyan_tests::{
    Cluster, Network, RunCaptured, Sandbox, cpu_time, proc_number, wait_until, wakeups,
};

use crate::table::Table;
use crate::{median, time};

const NODES: usize = 64;
const SETTLE: Duration = Duration::from_secs(10);
const WATCH: Duration = Duration::from_secs(15);
/// Wake-ups count as simultaneous if they fall within a window of this length in each second.
const TOGETHER_MS: usize = 25;
const QUANTUM_STEPS: u64 = 100_000;
const LOOP_TIME: Duration = Duration::from_secs(3);

/// Of one node's processes. Each is the median of several nodes.
struct Cost {
    pss_mib: f64,
    cpu_percent: f64,
    wakeups: f64,
    bytes_written: f64,
}

fn watch(nodes: &[Vec<u32>]) -> Cost {
    let sum = |measure: fn(u32) -> f64| {
        Vec::from_iter(
            nodes
                .iter()
                .map(|pids| pids.iter().copied().map(measure).sum::<f64>()),
        )
    };
    let counters: [fn(u32) -> f64; 3] = [
        |pid| cpu_time(pid).as_secs_f64(),
        |pid| wakeups(pid) as f64,
        |pid| proc_number(pid, "io", "write_bytes:") as f64,
    ];
    sleep(SETTLE);
    let before = counters.map(sum);
    sleep(WATCH);
    let after = counters.map(sum);
    let growth = |counter: usize| {
        median(
            after[counter]
                .iter()
                .zip(&before[counter])
                .map(|(after, before)| after - before),
        )
    };
    Cost {
        pss_mib: median(sum(|pid| proc_number(pid, "smaps_rollup", "Pss:") as f64)) / 1024.0,
        cpu_percent: 100.0 * growth(0) / WATCH.as_secs_f64(),
        wakeups: growth(1) / WATCH.as_secs_f64(),
        bytes_written: growth(2),
    }
}

fn serf() -> Cost {
    let (sandbox, network) = (Sandbox::default(), Network::default());
    let wrapper = network.wrapper();
    let agents = Vec::from_iter((0..NODES).map(|node| {
        let mut serf = sandbox.command(&wrapper[0]);
        serf.args(&wrapper[1..]).args([
            "serf",
            "agent",
            "-profile=lan",
            "-retry-join=127.0.0.1:18000",
            "-retry-interval=1s",
        ]);
        serf.args([
            format!("-node=s{node}"),
            format!("-bind=127.0.0.1:{}", 18000 + node),
            format!("-rpc-addr=127.0.0.1:{}", 19000 + node),
        ]);
        serf.start()
    }));
    wait_until("Serf's agents", || {
        agents[0].stdout().matches("EventMemberJoin").count() >= NODES
    });
    watch(&Vec::from_iter(
        agents.iter().map(|agent| vec![agent.pid()]),
    ))
}

/// The agent and the keeper of each node that has no vote and no children.
fn leaves(cluster: &Cluster) -> Vec<Vec<u32>> {
    let (tree, voters) = (cluster.await_balanced_tree(16), cluster.voters());
    let is_leaf = |node: &usize| {
        !voters.contains(node) && !tree.values().any(|parent| *parent == Some(*node))
    };
    let leaves = (0..cluster.size()).filter(is_leaf);
    leaves
        .map(|node| vec![cluster.pid(node), cluster.keeper_pid(node)])
        .collect()
}

/// The most of the agents' wake-ups that fall within one such part of a second.
fn share_together(nodes: &[Vec<u32>]) -> f64 {
    let (began, mut wakeups_by_ms) = (Instant::now(), [0; 1000]);
    let mut known = Vec::from_iter(nodes.iter().map(|pids| (pids[0], wakeups(pids[0]))));
    while began.elapsed() < SETTLE / 2 {
        sleep(Duration::from_millis(1));
        for (pid, count) in &mut known {
            let before = std::mem::replace(count, wakeups(*pid));
            wakeups_by_ms[began.elapsed().subsec_millis() as usize] += count.saturating_sub(before);
        }
    }
    let most = wakeups_by_ms
        .repeat(2)
        .windows(TOGETHER_MS)
        .map(|window| window.iter().sum::<u64>())
        .max();
    most.unwrap() as f64 / wakeups_by_ms.iter().sum::<u64>() as f64
}

pub fn beside_serf(table: &mut Table) {
    let (serf, cluster) = (serf(), Cluster::plan(NODES).fresh().start());
    cluster.run(&format!("run -N {NODES} true")).ok();
    let leaves = leaves(&cluster);
    let ours = watch(&leaves);
    let describe = |sample: &Cost| {
        format!(
            "{:.1} MiB, {:.3}% of a core, {} bytes written",
            sample.pss_mib, sample.cpu_percent, sample.bytes_written
        )
    };
    table.judge(
        &format!("an idle leaf of {NODES}, with its keeper"),
        &describe(&ours),
        &format!("Serf {}", describe(&serf)),
        (
            "8 MiB, 0.1%, none",
            ours.pss_mib <= 8.0 && ours.cpu_percent <= 0.1 && ours.bytes_written == 0.0,
        ),
    );
    table.report(
        "its wake-ups",
        &format!("{:.1}/s", ours.wakeups),
        &format!("Serf {:.1}/s", serf.wakeups),
    );
    table.report(
        &format!("those of 8 leaves within the same {TOGETHER_MS} ms of each second"),
        &format!("{:.0}%", 100.0 * share_together(&leaves[..8])),
        &format!("{}% if spread evenly", TOGETHER_MS as f64 / 10.0),
    );
}

/// Repeats a fixed quantum of work, and gives the percentage of the time that is lost in quanta of over
/// twice the median.
fn lost_percent() -> f64 {
    let (began, mut times) = (Instant::now(), Vec::new());
    while began.elapsed() < LOOP_TIME {
        let start = Instant::now();
        (0..QUANTUM_STEPS).for_each(|step| _ = std::hint::black_box(step));
        times.push(start.elapsed().as_secs_f64());
    }
    let usual = median(times.iter().copied());
    let lost: f64 = times
        .iter()
        .filter(|&&time| time > 2.0 * usual)
        .map(|time| time - usual)
        .sum();
    100.0 * lost / LOOP_TIME.as_secs_f64()
}

pub fn noise(table: &mut Table) {
    let cluster = Cluster::plan(8)
        .wrapper(["taskset", "-c", "0"])
        .fresh()
        .start();
    let pin = |pid: u32, cpus: &str| {
        time(
            cluster
                .command("taskset")
                .args(["-apc", cpus, &pid.to_string()]),
        )
    };
    let (leaf, all) = (
        leaves(&cluster).remove(0),
        std::thread::available_parallelism().unwrap(),
    );
    pin(std::process::id(), "1");
    let rounds = [(); 3].map(|()| {
        ["1", "0"].map(|cpu| {
            leaf.iter().for_each(|&pid| _ = pin(pid, cpu));
            lost_percent()
        })
    });
    pin(std::process::id(), &format!("0-{}", all.get() - 1));
    let [with, without] = [0, 1].map(|side| median(rounds.map(|round| round[side])));
    table.report(
        "a loop of fixed quanta on an idle leaf's core",
        &format!("loses {with:.3}%"),
        &format!("without the leaf {without:.3}%"),
    );
}
