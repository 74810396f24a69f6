//! A job's output files, when the node that writes them is given up and then wakes.

use banyan_tests::{Cluster, Signal, send_signal, wait_until};

fn cluster(nodes: usize) -> Cluster {
    Cluster::plan(nodes).fresh().start()
}

fn freeze_and_mark_down(cluster: &Cluster, node: usize) {
    cluster.freeze(node);
    cluster.run(&format!("node down n{node}")).ok();
}

fn hidden_files(cluster: &Cluster) -> String {
    cluster.shell("find . -maxdepth 1 -name '.banyan*'").ok()
}

#[test]
fn a_first_attempt_that_opens_its_files_late_empties_none() {
    let cluster = cluster(2);
    // The first attempt opens its files in the order of their names, and waits at the second.
    cluster.shell("mkfifo a-n1-1; echo stale >out").ok();
    cluster.run("drain n0").ok();
    let job = cluster.submit("-N 1 -n 2 -e a-%N-%t -o out printenv BANYAN_ATTEMPT");
    wait_until("the first file", || cluster.path("a-n1-0").exists());
    cluster.run("undrain n0").ok();
    freeze_and_mark_down(&cluster, 1);
    assert_eq!(cluster.await_job_state(job, "completed")["attempt"], 2);
    cluster.shell("cat a-n1-1 >/dev/null 2>&1 &").ok();
    wait_until("the first attempt", || {
        cluster.read("out").ends_with("1\n1\n")
    });
    assert_eq!(cluster.read("out"), "stale\n2\n2\n1\n1\n");
}

#[test]
fn a_writer_that_wakes_after_another_took_over_repeats_no_line() {
    let cluster = cluster(3);
    cluster.script(
        "task",
        "[ $BANYAN_NODE = n1 ] && exec sleep 600
        echo one; until [ -e go ]; do sleep 0.02; done; echo two; touch said",
    );
    let job = cluster.submit("-N 2 -w n[1-2] --tolerate all -o out ./task");
    wait_until("the first line", || cluster.read("out") == "one\n");
    let keeper = cluster.keeper_pid(1);
    send_signal(keeper, Signal::SIGSTOP);
    cluster.write("go", "");
    wait_until("the second line", || cluster.path("said").exists());
    // By the end of this, the line has been passed on to the frozen keeper.
    cluster.run("exec -w n2 true").ok();
    freeze_and_mark_down(&cluster, 1);
    cluster.await_job_state(job, "completed");
    send_signal(keeper, Signal::SIGCONT);
    cluster.thaw(1);
    wait_until("the lost node to stop its task", || {
        let processes = cluster.processes();
        cluster.read("out") != "one\ntwo\n"
            || !processes.iter().any(|(_, command)| command == "sleep 600 ")
    });
    assert_eq!(cluster.read("out"), "one\ntwo\n");
}

#[test]
fn a_job_that_loses_no_node_leaves_only_its_file() {
    let cluster = cluster(2);
    cluster.write("out", "stale\n");
    cluster.run("run -N 2 -o out echo hi").ok();
    assert_eq!(cluster.read("out"), "hi\nhi\n");
    wait_until("the claims to go", || hidden_files(&cluster).is_empty());
}
