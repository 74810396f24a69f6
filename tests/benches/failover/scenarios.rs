//! One trial of each row. The argument counts the trials, and varies whom or when a fault hits.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::thread::{available_parallelism, sleep};
use std::time::{Duration, Instant};

use banyan_tests::{
    Cluster, ClusterPlan, CounterTasks, Network, RunCaptured, node_number, wait_until,
};

const NODES: usize = 16;
const PARTITION: Duration = Duration::from_secs(20);
const LOSS_PERCENT: u32 = 5;
const SPINNERS_PER_CORE: usize = 2;
/// How often the saturation row lists the nodes.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// What the leader logs of a node that it gives up.
const DOWN_IN_LOG: &str = "marking ";

/// Starts an instance, lets it fall idle, and returns at a different point of its tick in each trial.
fn start(plan: ClusterPlan, trial: usize) -> (Network, Cluster) {
    let network = Network::default();
    let cluster = plan.wrapper(network.wrapper()).start();
    sleep(Duration::from_millis(2000 + trial as u64 * 382 % 1000));
    (network, cluster)
}

/// The nodes that `nodes` shows in `state`, when `asker`'s agent is asked.
fn seen(cluster: &Cluster, asker: usize, state: &str) -> Vec<usize> {
    let nodes = cluster.run_at(asker, "nodes --json").json();
    let matching = nodes
        .as_array()
        .unwrap()
        .iter()
        .filter(|node| node["state"] == state);
    matching.map(|node| node_number(&node["name"])).collect()
}

pub fn ancestors_die(trial: usize) -> Result<Duration, String> {
    let (_network, mut cluster) = start(Cluster::plan(NODES).fanout(2), trial);
    let [node, parent, grandparent] = cluster.await_ancestor_chain();
    let fault = cluster.crash(&[parent, grandparent]);
    cluster.run_at(node, "kvs put key value").ok();
    Ok(fault.elapsed())
}

pub fn root_dies(trial: usize) -> Result<Duration, String> {
    let (_network, mut cluster) = start(Cluster::plan(NODES), trial);
    let writer = cluster.nodes_except(&cluster.voters())[trial % 3];
    let fault = cluster.crash(&[cluster.leader()]);
    cluster.run_at(writer, "kvs put key value").ok();
    Ok(fault.elapsed())
}

/// The victim is in turn a leaf, the root, and the node with the most children after it.
pub fn node_dies<const COUNT: usize>(trial: usize) -> Result<Duration, String> {
    let (_network, mut cluster) = start(Cluster::plan(COUNT), trial);
    let (tree, root) = (cluster.tree(), cluster.leader());
    let mut others = cluster.nodes_except(&[root]);
    others.sort_by_key(|&node| {
        (
            tree.values()
                .filter(|&&parent| parent == Some(node))
                .count(),
            COUNT - node,
        )
    });
    let victim = [others[0], root, others[COUNT - 2]][trial % 3];
    let fault = cluster.crash(&[victim]);
    for asker in cluster.nodes_except(&[victim]) {
        wait_until("the victim to be down", || {
            seen(&cluster, asker, "down").contains(&victim)
        });
    }
    Ok(fault.elapsed())
}

/// The minority has the old root and four nodes that do not vote. All nodes stream output.
pub fn partition_heals(trial: usize) -> Result<Duration, String> {
    let (network, cluster) = start(Cluster::plan(NODES), trial);
    let plain = cluster.nodes_except(&cluster.voters());
    let (minority, outside) = ([&[cluster.leader()], &plain[..4]].concat(), plain[4]);
    let mut traffic = cluster.banyan_at(
        outside,
        &format!("run -N {NODES} sh -c 'touch flowing-$BANYAN_RANK; exec cat /dev/zero'"),
    );
    let mut traffic = traffic
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the traffic", || {
        (0..NODES).all(|rank| cluster.path(&format!("flowing-{rank}")).exists())
    });

    network.isolate(&cluster, &minority);
    let write = |&node| cluster.banyan_at(node, "kvs put key minority").start();
    let writes: Vec<_> = minority.iter().map(write).collect();
    sleep(PARTITION);
    let finished = writes
        .into_iter()
        .filter_map(|mut write| write.has_exited().then(|| write.finish()));
    let acknowledged = finished.filter(|write| write.status == 0).count();
    assert_eq!(seen(&cluster, outside, "down").len(), minority.len());

    let healed = Instant::now();
    network.heal();
    for asker in [outside].into_iter().chain(minority) {
        wait_until("all to be up", || {
            seen(&cluster, asker, "up").len() == NODES
        });
    }
    let time = healed.elapsed();
    assert!(
        traffic.try_wait().unwrap().is_none(),
        "the traffic ended early"
    );
    traffic.kill().and_then(|()| traffic.wait()).unwrap();
    match acknowledged {
        0 => Ok(time),
        count => Err(format!("the minority acknowledged {count} writes")),
    }
}

pub fn rolling_restart(trial: usize) -> Result<String, String> {
    let (_network, mut cluster) = start(Cluster::plan(NODES), trial);
    let counter_tasks = CounterTasks::prepare(&cluster, NODES);
    let run = cluster.spawn(&format!("run -N {NODES} {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);
    for node in 0..NODES {
        cluster.restart(node);
        wait_until("the agent to return", || {
            let entry = cluster.node(node);
            entry["pid"] == cluster.pid(node) && entry["state"] == "up"
        });
    }
    counter_tasks.stop(&cluster);
    let run = run.finish();
    if run.status != CounterTasks::STATUS {
        return Err(format!("run exited with {}", run.status));
    }
    counter_tasks.check(&cluster, &run.text())?;
    Ok(format!(
        "{NODES} pids kept, {} lines whole",
        run.text().lines().count()
    ))
}

/// Prints `ROUND JOB` once a write, a drain and a job of that round are all acknowledged.
const WRITER: &str = r#"
for round in $(seq 100000); do
    banyan kvs put key$round $round && banyan drain n15 $round &&
        job=$(banyan submit -w n15 true) && echo $round $job || exit
done
"#;

pub fn power_cut(trial: usize) -> Result<String, String> {
    let (_network, mut cluster) = start(
        Cluster::plan(NODES).config("council_nodes = 'n[3-5]'"),
        trial,
    );
    cluster.await_voters(&[3, 4, 5]);
    let writer = cluster.command("sh").args(["-c", WRITER]).start();
    writer.await_stdout("\n", 50);
    cluster.crash(&cluster.nodes_except(&[]));
    let acknowledged = writer.finish().text();

    (3..NODES).for_each(|node| cluster.move_to_new_port(node));
    (0..NODES).for_each(|node| cluster.start_agent(node));
    cluster.await_up(NODES);
    let jobs: BTreeSet<_> = cluster
        .list("jobs")
        .iter()
        .map(|job| job["id"].to_string())
        .collect();
    let rounds: Vec<_> = acknowledged
        .lines()
        .filter_map(|line| line.split_once(' '))
        .collect();
    for &(round, job) in &rounds {
        if cluster.run(&format!("kvs get key{round}")).text() != round || !jobs.contains(job) {
            return Err(format!("the write or job of round {round} is lost"));
        }
    }
    let drain = cluster.node(15)["reason"]
        .as_str()
        .and_then(|reason| reason.parse().ok());
    if drain < Some(rounds.len()) {
        return Err("the last drain is lost".into());
    }
    Ok(format!("{} acknowledged, none lost", 3 * rounds.len()))
}

/// The root is among the dead in every other trial. The job is asked for at once, before anyone can
/// know who has died.
pub fn half_die<const NAMES_NODES: bool>(trial: usize) -> Result<Duration, String> {
    let (_network, mut cluster) = start(Cluster::plan(NODES), trial);
    let plain = cluster.nodes_except(&cluster.voters());
    let mut doomed = plain[..NODES / 2].to_vec();
    if trial.is_multiple_of(2) {
        doomed[0] = cluster.leader();
    }
    let rest: Vec<_> = cluster
        .nodes_except(&doomed)
        .iter()
        .map(|node| format!("n{node}"))
        .collect();
    let place = if NAMES_NODES {
        format!("-w {}", rest.join(","))
    } else {
        String::new()
    };
    let fault = cluster.crash(&doomed);
    match cluster
        .run(&format!("run -N {} {place} true", rest.len()))
        .status
    {
        0 => Ok(fault.elapsed()),
        status => Err(format!(
            "run exited with {status} after {:.1?}",
            fault.elapsed()
        )),
    }
}

pub fn saturate(length: Duration) -> Result<String, String> {
    let (network, cluster) = start(Cluster::plan(NODES), 0);
    network.drop_packets(LOSS_PERCENT);
    let spin = |_| {
        cluster
            .command("sh")
            .args(["-c", "while :; do :; done"])
            .start()
    };
    let spinners = 0..SPINNERS_PER_CORE * available_parallelism().unwrap().get();
    let _spinners: Vec<_> = spinners.map(spin).collect();
    let (began, mut down) = (Instant::now(), BTreeSet::new());
    while began.elapsed() < length {
        down.extend(cluster.nodes_where("state", "down"));
        sleep(SURVEY_INTERVAL);
    }
    // A node may be down for less than the time between two listings, but the log has it.
    let logged: usize = (0..NODES)
        .map(|node| cluster.log(node).matches(DOWN_IN_LOG).count())
        .sum();
    let times_marked_down = logged.max(down.len());
    let text = format!("{times_marked_down} marked down in {} s", length.as_secs());
    if times_marked_down == 0 {
        Ok(text)
    } else {
        Err(text)
    }
}
