//! Health scripts, reboots and upgrades.

use std::fs;

use banyan_tests::{
    Cluster, ClusterPlan, CounterTasks, RunCaptured, Running, binary, is_alive, wait_until,
};
use serde_json::json;

use super::await_event;
use crate::GATED;

/// A node is sick while the file `NODE.sick` exists, and its check hangs while `NODE.slow` does. Its
/// reboot only stops its agent.
fn with_health_and_reboot(plan: ClusterPlan) -> Cluster {
    let config = "health = 'health'\nhealth_interval = 1\nreboot = 'reboot'";
    let mut cluster = plan.fresh().config(config).prepare();
    let here = "cd \"${0%/*}\"";
    cluster.script("health", &format!("{here}; while [ -e $BANYAN_NODE.slow ]; do sleep 0.05; done; ! cat $BANYAN_NODE.sick 2>/dev/null"));
    cluster.script(
        "reboot",
        &format!("{here}; [ ! -e stuck ] || exit 3; echo $BANYAN_NODE >>reboots; kill $PPID"),
    );
    (0..cluster.size()).for_each(|node| cluster.start_agent(node));
    cluster.await_up(cluster.size());
    cluster
}

/// Starts each agent again that has gone, until `command` ends. Gives the most that were out at once.
fn restart_rebooted_agents(cluster: &mut Cluster, command: &mut Running) -> usize {
    let mut most = 0;
    wait_until("the reboots", || {
        let gone = Vec::from_iter((0..cluster.size()).filter(|&node| !is_alive(cluster.pid(node))));
        for node in gone {
            cluster.await_exit(node);
            most = most.max(cluster.nodes_where("reason", "rebooting").len());
            cluster.start_agent(node);
            cluster.await_socket(node);
        }
        command.has_exited()
    });
    most
}

#[test]
fn a_health_script_drains_and_undrains_but_leaves_an_operators_drain() {
    let cluster = with_health_and_reboot(Cluster::plan(2));
    cluster.run("drain n0 mine").ok();
    ["n0.sick", "n1.sick"]
        .into_iter()
        .for_each(|file| cluster.write(file, "\nno GPU\r\nmore"));
    assert_eq!(
        await_event(&cluster, "drain", 1),
        "the health script failed: no GPU"
    );
    wait_until("both to fail", || {
        cluster.nodes_where("health", "failed").len() == 2
    });
    let id = cluster.submit("true");
    assert_eq!(cluster.job(id)["state"], "pending");
    cluster.shell("rm n0.sick n1.sick").ok();
    assert_eq!(
        cluster.await_job_state(id, "completed")["nodelist"],
        json!(["n1"])
    );
    wait_until("both to pass", || {
        cluster.nodes_where("health", "passed").len() == 2
    });
    assert_eq!(cluster.node(0)["reason"], "mine");
}

#[test]
fn a_node_that_has_crashed_takes_no_job_until_it_has_passed() {
    let mut cluster = with_health_and_reboot(Cluster::plan(2));
    cluster.crash(&[1]);
    cluster.write("n1.slow", "");
    cluster.start_agent(1);
    wait_until("the new agent", || cluster.node(1)["health"] == "unchecked");
    let id = cluster.submit("-w n1 true");
    cluster.run("run -w n0 true").ok();
    assert_eq!(cluster.job(id)["state"], "pending");
    fs::remove_file(cluster.path("n1.slow")).unwrap();
    cluster.await_job_state(id, "completed");
}

#[test]
fn all_nodes_reboot_a_few_at_a_time_and_none_under_a_job() {
    let mut cluster = with_health_and_reboot(Cluster::plan(5));
    let id = cluster.submit(&format!("-w n0 {GATED}"));
    cluster.await_job_state(id, "running");
    let mut reboot = cluster.spawn("node reboot n[0-4] --max 2");
    await_event(&cluster, "drain", 0);
    wait_until("another node to go first", || {
        !cluster.read("reboots").is_empty()
    });
    assert!(!cluster.read("reboots").contains("n0"));
    cluster.write("go", "");
    assert!((1..=2).contains(&restart_rebooted_agents(&mut cluster, &mut reboot)));
    reboot.finish().ok();
    assert_eq!(
        cluster.shell("cat reboots").sorted_lines(),
        ["n0", "n1", "n2", "n3", "n4"]
    );
    assert_eq!(
        json!([cluster.job(id)["state"], cluster.job(id)["attempt"]]),
        json!(["completed", 1])
    );
    cluster.run("run -N5 true").ok();
    let events = cluster.run("events").ok();
    assert!(!events.contains("lost contact"), "{events}");
}

#[test]
fn a_reboot_that_goes_wrong_leaves_its_node_drained_and_spares_the_rest() {
    let mut cluster = with_health_and_reboot(Cluster::plan(3).config("council = 1"));
    cluster.write("stuck", "");
    cluster
        .run("node reboot n[1-2]")
        .fails(1, &["n1", "status 3"]);
    assert_eq!(cluster.nodes_where("drained", true), [1]);
    cluster.run("undrain n1").ok();
    cluster.script(
        "reboot",
        "cd \"${0%/*}\"; kill $PPID; echo no disk >$BANYAN_NODE.sick",
    );
    let mut reboot = cluster.spawn("node reboot n[1-2]");
    restart_rebooted_agents(&mut cluster, &mut reboot);
    reboot.finish().fails(1, &["n1", "no disk"]);
    assert_eq!(cluster.nodes_where("drained", true), [1]);
}

#[test]
fn a_rolling_upgrade_leaves_jobs_running_and_replaces_keepers_once_they_are_idle() {
    // Each agent runs `installed` in place of the binary that it is given.
    let wrapper = ["sh", "-c", r#"shift; exec ./installed "$@""#, "sh"];
    let mut cluster = Cluster::plan(3).fresh().wrapper(wrapper).prepare();
    let install = |cluster: &Cluster| {
        cluster
            .command("install")
            .arg(binary())
            .arg("installed")
            .run()
            .ok()
    };
    install(&cluster);
    (0..3).for_each(|node| cluster.start_agent(node));
    cluster.await_up(3);
    let counter_tasks = CounterTasks::prepare(&cluster, 3);
    let run = cluster.spawn(&format!("run -N 3 {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);
    let keepers = [0, 1, 2].map(|node| cluster.keeper_pid(node));

    install(&cluster);
    assert!(
        cluster
            .run("doctor")
            .exits(1)
            .text()
            .contains("restart the agent")
    );
    for node in 0..3 {
        assert!(cluster.terminate(node).success());
        cluster.start_agent(node);
        cluster.await_socket(node);
        cluster.await_up(3);
    }
    assert!(
        cluster
            .run("doctor")
            .exits(1)
            .text()
            .contains("its keeper is from before")
    );
    assert_eq!(
        cluster.run("alloc -N2 banyan run echo old").ok(),
        "old\nold\n"
    );
    assert!(keepers.into_iter().all(is_alive));
    counter_tasks.stop(&cluster);
    counter_tasks
        .check(&cluster, &run.finish().exits(CounterTasks::STATUS).text())
        .unwrap();
    wait_until("the old keepers to go", || {
        !keepers.into_iter().any(is_alive)
    });
    cluster.run("run -N3 true").ok();
    cluster.run("doctor").ok();
}

#[test]
fn state_of_a_newer_format_is_refused_untouched() {
    let mut cluster = Cluster::up(1);
    cluster.run("shutdown").ok();
    cluster.await_exit(0);
    for name in ["identity", "memory"] {
        let path = cluster.state_dir(0).join(name);
        let mut bytes = fs::read(&path).unwrap();
        let at = 6 + bytes
            .windows(7)
            .position(|window| window == b"format\x01")
            .unwrap();
        bytes[at] = 2;
        fs::write(&path, &bytes).unwrap();
        let sums = || {
            cluster
                .shell("find n0 -type f ! -name 'keeper.*' | sort | xargs cksum")
                .ok()
        };
        let before = sums();
        cluster.agent_command(0).run().fails(1, &[name, "format 2"]);
        assert_eq!(sums(), before);
        bytes[at] = 1;
        fs::write(&path, &bytes).unwrap();
    }
}
