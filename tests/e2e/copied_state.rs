//! State directories that were copied: to a test host, into an image, or back from a backup.

use std::path::Path;

use banyan_tests::{Cluster, CounterTasks, Network, RunCaptured, wait_until};

/// The agent must be stopped. Its keeper's socket is left out, as in any backup.
fn copy(cluster: &Cluster, from: &Path, to: &Path) {
    let script = format!(
        "mkdir '{to}' && tar -C '{from}' --exclude '*.sock' -cf - . | tar -C '{to}' -xf -",
        from = from.display(),
        to = to.display()
    );
    cluster.shell(&script).ok();
}

/// Copies a node's directory between two runs of its agent.
fn back_up(cluster: &mut Cluster, node: usize, to: &Path) {
    cluster.kill(node);
    copy(cluster, &cluster.state_dir(node), to);
    cluster.start_agent(node);
    cluster.await_socket(node);
    wait_until("the node to return", || {
        let entry = cluster.node(node);
        entry["pid"] == cluster.pid(node) && entry["state"] == "up"
    });
}

fn doctor_says(cluster: &Cluster, node: usize, words: &str) {
    wait_until(&format!("doctor on n{node} to say {words:?}"), || {
        cluster.run_at(node, "doctor").text().contains(words)
    });
}

#[test]
fn a_copy_that_is_recovered_on_a_test_host_is_refused_until_the_administrator_chooses_it() {
    let network = Network::default();
    let mut cluster = Cluster::plan(4).wrapper(network.wrapper()).start();
    let (voter, worker) = (
        cluster.voters()[1],
        cluster.nodes_except(&cluster.voters())[0],
    );
    cluster.run("kvs put key old").ok();
    wait_until("the voter to lead, and so to have the key", || {
        cluster.run(&format!("service move kvs n{voter}")).status == 0
    });
    let host = cluster.add_node();
    let hosts_dir = cluster.state_dir(host);
    back_up(&mut cluster, voter, &hosts_dir);
    cluster.run("kvs put key new").ok();
    let counter_tasks = CounterTasks::prepare(&cluster, 1);
    let job = cluster.submit(&format!("-w n{worker} {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);

    network.isolate(&cluster, &[host]);
    cluster.start_agent(host);
    cluster.await_socket(host);
    cluster.run_at(host, "recover --force").ok();
    assert_eq!(cluster.run_at(host, "kvs get key").ok(), "old");
    network.heal();
    doctor_says(&cluster, worker, "was recovered from a copy");
    doctor_says(&cluster, host, "from before the recovery");

    (0..4).for_each(|node| cluster.kill(node));
    (0..4).for_each(|node| cluster.start_agent(node));
    for node in 0..4 {
        cluster.await_socket(node);
        assert_eq!(cluster.run_at(node, "kvs get key").ok(), "new");
    }
    counter_tasks.stop(&cluster);
    cluster
        .run(&format!("wait {job}"))
        .exits(CounterTasks::STATUS);
    assert_eq!(cluster.job(job)["attempt"], 1);

    cluster
        .run_at(host, "recover --abandon")
        .fails(1, &["no council that was recovered"]);
    cluster.crash(&[voter]);
    let other = cluster.nodes_except(&[voter, worker, host])[0];
    wait_until("the instance to be given up", || {
        cluster.run_at(other, "recover --abandon").status == 0
    });
    cluster.run_at(host, "nodes --wait 4 --timeout 60").ok();
    assert_eq!(cluster.run_at(worker, "kvs get key").ok(), "old");
}

#[test]
fn a_voter_that_is_put_back_from_a_backup_elects_no_leader_that_lacks_a_write() {
    let mut cluster = Cluster::up(3);
    let leader = cluster.leader();
    let [restored, lagging] = cluster.nodes_except(&[leader])[..] else {
        panic!("there are three voters")
    };
    let backup = cluster.path("backup");
    back_up(&mut cluster, restored, &backup);
    // Each of the two has had a write that the backup lacks.
    for node in [restored, lagging, leader] {
        wait_until("the lead to move", || {
            cluster.run(&format!("service move kvs n{node}")).status == 0
        });
        cluster.run("kvs put key old").ok();
    }
    cluster.crash(&[lagging]);
    cluster.run("kvs put key new").ok();
    cluster.crash(&[leader, restored]);
    cluster.wipe(restored);
    copy(&cluster, &backup, &cluster.state_dir(restored));

    for node in [restored, lagging] {
        cluster.start_agent(node);
        cluster.await_socket(node);
    }
    let mut read = cluster.banyan_at(lagging, "kvs get key").start();
    wait_until("doctor to name the copy", || {
        assert!(!read.has_exited(), "the two have elected a leader");
        cluster
            .run_at(restored, "doctor")
            .text()
            .contains("old copy")
    });
    cluster.start_agent(leader);
    assert_eq!(read.finish().ok(), "new");
    cluster.await_up(3);
    wait_until("the restored node to have a new log", || {
        cluster.run(&format!("service move kvs n{restored}")).status == 0
    });
    assert_eq!(cluster.run_at(restored, "kvs get key").ok(), "new");
}

#[test]
fn all_voters_move_to_new_disks() {
    let mut cluster = Cluster::up(3);
    cluster.run("kvs put key value").ok();
    cluster.crash(&[0, 1, 2]);
    for node in 0..3 {
        let old_disk = cluster.path(&format!("old{node}"));
        std::fs::rename(cluster.state_dir(node), &old_disk).unwrap();
        copy(&cluster, &old_disk, &cluster.state_dir(node));
    }
    (0..3).for_each(|node| cluster.start_agent(node));
    cluster.await_up(3);
    assert_eq!(cluster.run("kvs get key").ok(), "value");
    assert!((0..3).all(|node| !cluster.state_dir(node).join("log.old").exists()));
}

/// `original` runs a job while a new node is started from its image.
fn an_image_is_refused(mut cluster: Cluster, original: usize) {
    let (count, clone) = (cluster.size(), cluster.add_node());
    let image = cluster.state_dir(clone);
    back_up(&mut cluster, original, &image);
    let counter_tasks = CounterTasks::prepare(&cluster, 1);
    let job = cluster.submit(&format!("-w n{original} {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);

    cluster.start_agent(clone);
    wait_until("the clone to say why it stops", || {
        assert_eq!(cluster.node(original)["state"], "up");
        (cluster.log(clone)).contains(&format!("is a copy of that of n{original}"))
    });
    assert!(!cluster.await_exit(clone).success());
    cluster.wipe(clone);
    cluster.start_agent(clone);
    cluster.await_up(count + 1);
    counter_tasks.stop(&cluster);
    cluster
        .run(&format!("wait {job}"))
        .exits(CounterTasks::STATUS);
    assert_eq!(cluster.job(job)["attempt"], 1);
}

#[test]
fn an_image_of_a_worker_displaces_nobody() {
    let cluster = Cluster::up(4);
    let worker = cluster.nodes_except(&cluster.voters())[0];
    an_image_is_refused(cluster, worker);
}

#[test]
fn an_image_of_the_only_node_starts_no_second_instance() {
    an_image_is_refused(Cluster::up(1), 0);
}

#[test]
fn an_image_of_a_node_that_never_joined_joins_as_itself() {
    let mut cluster = Cluster::plan(2).prepare();
    cluster.start_agent(1);
    wait_until("an identity", || cluster.path("n1/identity").exists());
    cluster.kill(1);
    copy(&cluster, &cluster.state_dir(1), &cluster.state_dir(0));
    (0..2).for_each(|node| cluster.start_agent(node));
    cluster.await_up(2);
}
