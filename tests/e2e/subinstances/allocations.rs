//! The life of an instance inside a job.

use banyan_tests::{Cluster, Terminal, wait_until};

use super::{GATE, await_no_subinstance, await_output, batch, ended, sorted};

#[test]
fn allocations_nest_and_each_has_its_own_settings() {
    let cluster = Cluster::up(3);
    cluster.write("inner.toml", "[[partition]]\nname = 'inner'\n");
    let inner = "banyan alloc -N 2 --config inner.toml banyan alloc -p inner banyan run printenv BANYAN_JOB_PATH";
    assert_eq!(
        cluster.run(&format!("alloc -N 3 {inner}")).ok(),
        "1.0.0.0\n"
    );
    cluster.run("alloc banyan run -p inner true").exits(1);
    cluster.run("alloc -N 2 sh -c 'exit 9'").exits(9);
    await_no_subinstance(&cluster);
}

#[test]
fn an_allocation_gives_out_only_what_it_has() {
    let cluster = Cluster::plan(2).cores(4).start();
    let nodes = cluster
        .run("alloc -n 1 -c 3 --mem 100 banyan nodes --json")
        .json();
    assert_eq!(
        [
            &nodes[0]["cores"],
            &nodes[0]["free_cores"],
            &nodes[0]["memory_mib"]
        ],
        [3, 3, 100]
    );
    let refused = cluster.run("alloc -n 2 banyan run -n 3 true").exits(1);
    assert!(
        refused.stderr.contains("needs 3 cores"),
        "{}",
        refused.stderr
    );
}

#[test]
fn an_allocation_without_a_command_is_a_shell() {
    let cluster = Cluster::up(2);
    let mut terminal = Terminal::open(&cluster, "SHELL=/bin/sh PS1=ready: banyan alloc -N 2");
    terminal.press("banyan run sh -c 'echo on-$BANYAN_NODE; sleep 600'\n");
    terminal.await_text("on-n1", 1);
    terminal.press("\x03");
    terminal.await_text("ready:", 2);
    terminal.press("banyan wait --all; exit 4\n");
    assert_eq!(terminal.finish().0, Some(4));
}

#[test]
fn jobs_that_outlast_the_script_are_cancelled_and_counted() {
    let cluster = Cluster::up(2);
    let id = batch(
        &cluster,
        "-N 2",
        "banyan submit -a 1-5 sleep 600 >/dev/null
until [ $(banyan jobs --state running --json | jq length) = 2 ]; do sleep 0.02; done",
    );
    let output = ended(&cluster, id, 0);
    assert!(
        output.contains("5 unfinished jobs (2 running, 3 pending)"),
        "{output}"
    );
    await_no_subinstance(&cluster);
}

#[test]
fn an_instance_ends_with_its_job() {
    let cluster = Cluster::up(2);
    let script = "banyan run sh -c 'echo ready; exec sleep 600'";
    let (cancelled, timed) = (
        batch(&cluster, "-N 2", script),
        batch(&cluster, "-N 2 -t 3s", script),
    );
    await_output(&cluster, cancelled, "ready", 2);
    cluster.run(&format!("cancel {cancelled}")).ok();
    cluster.await_job_state(cancelled, "cancelled");
    cluster.await_job_state(timed, "timeout");
    await_no_subinstance(&cluster);
}

#[test]
fn its_owner_reaches_it_from_outside() {
    let cluster = Cluster::up(3);
    cluster.write("inner.sh", format!("#!/bin/sh\n{GATE}"));
    let id = batch(
        &cluster,
        "-w n[1-2] --ntasks-per-node 2",
        &format!("banyan batch --here -o inner.out inner.sh; {GATE}"),
    );
    wait_until("the inner job", || cluster.read("inner.out") == "ready\n");
    assert_eq!(
        cluster
            .run(&format!("--in {id} run -n 2 --exact printenv BANYAN_NODE"))
            .sorted_lines(),
        ["n1", "n2"]
    );
    assert_eq!(
        cluster.list(&format!("--in {id} jobs"))[0]["name"],
        "inner.sh"
    );
    assert_eq!(
        cluster
            .run(&format!("--in {id}.0 run printenv BANYAN_JOB_PATH"))
            .ok(),
        "1.0.0\n"
    );
    assert_eq!(
        cluster
            .run(&format!(
                "--in {id} run -n 1 --exact banyan --parent jobs --json"
            ))
            .json()[0]["name"],
        "job.sh"
    );

    let plain = cluster.submit("sleep 600");
    cluster
        .run(&format!("--in {plain} jobs"))
        .fails(1, &["no instance inside"]);
    cluster.run("--parent jobs").fails(1, &["only inside"]);
    cluster.write("go", "");
    ended(&cluster, id, 0);
    cluster
        .run(&format!("--in {id} jobs"))
        .fails(1, &["completed"]);
}

#[test]
fn it_outlives_a_lost_node_if_its_job_does() {
    let mut cluster = Cluster::up(5);
    let script = format!(
        "{GATE}\nuntil banyan nodes | grep -q down; do sleep 0.1; done\nbanyan run printenv BANYAN_NODE"
    );
    let tolerant = batch(&cluster, "-w n[0,3,4] --tolerate all", &script);
    let strict = batch(
        &cluster,
        "-w n[0,3,4] --no-requeue",
        "echo ready; sleep 600",
    );
    for id in [tolerant, strict] {
        await_output(&cluster, id, "ready", 1);
    }
    cluster.kill_with_keeper(4);
    assert_eq!(
        cluster.await_job_state(strict, "failed")["cause"],
        "node_lost"
    );
    cluster.write("go", "");
    assert_eq!(sorted(&ended(&cluster, tolerant, 0)), "n0,n3,ready");
}

#[test]
fn it_releases_idle_nodes() {
    let cluster = Cluster::plan(3).cores(1).start();
    let script = format!(
        "banyan node release n0\nbanyan node release n2\ngrep n2 $BANYAN_HOSTFILE\n{GATE}\nbanyan run printenv BANYAN_NODE"
    );
    let id = batch(&cluster, "-N 3", &script);
    assert_eq!(cluster.run("run printenv BANYAN_NODE").ok(), "n2\n");
    assert_eq!(cluster.job(id)["state"], "running");
    cluster.write("go", "");
    let output = sorted(&ended(&cluster, id, 0));
    assert!(
        output.ends_with("that node must stay,n0,n1,ready"),
        "{output}"
    );
}

#[test]
fn the_sites_own_file_gives_it_no_more_than_its_job_has() {
    let cluster = Cluster::plan(1)
        .config("[[node]]\nnames = 'n0'\ngpus = 4\nmemory = '1T'")
        .start();
    cluster.await_job_state(cluster.submit("-G 2 sleep 600"), "running");
    let alloc = "alloc -G 1 --mem 100 --config banyan.toml banyan run";
    assert_eq!(
        cluster
            .run(&format!("{alloc} -n 1 printenv CUDA_VISIBLE_DEVICES"))
            .ok(),
        "2\n"
    );
    for greedy in ["-G 2", "--mem 101"] {
        let refused = cluster.run(&format!("{alloc} {greedy} true")).exits(1);
        assert!(
            refused.stderr.ends_with("ask for less\n"),
            "{}",
            refused.stderr
        );
    }
}

#[test]
fn signals_do_no_harm_while_it_boots() {
    let cluster = Cluster::up(3);
    let script = "banyan batch -N 3 --wrap 'until [ -e go ]; do sleep 0.02; done' &&
        for _ in $(seq 30); do banyan signal USR1 1; done; touch go";
    cluster.shell(script).ok();
    ended(&cluster, 1, 0);
}

#[test]
fn a_cancel_tells_each_process_once_and_leaves_it_time() {
    let cluster = Cluster::up(1);
    cluster.write(
        "save",
        "trap 'echo told; told=1' TERM; echo ready
        until [ $told ] && [ -e go ]; do sleep 0.02; done; echo saved",
    );
    let id = batch(
        &cluster,
        "",
        "exec 2>/dev/null; sh save & banyan run sh save",
    );
    await_output(&cluster, id, "ready", 2);
    cluster.run(&format!("cancel {id}")).ok();
    await_output(&cluster, id, "told", 2);
    cluster.write("go", "");
    let lines = sorted(&ended(&cluster, id, 143));
    let (notice, of_tasks) = lines.split_once(',').unwrap();
    assert!(notice.contains("is being stopped: cancelled by"), "{lines}");
    assert_eq!(of_tasks, "ready,ready,saved,saved,told,told");
}

#[test]
fn a_node_that_goes_while_it_boots_does_not_fail_it() {
    let cluster = Cluster::up(3);
    let script = "banyan batch -N 3 -k --wrap 'until [ -e go ]; do sleep 0.02; done; echo ran'
        until banyan update 1 --release-nodes n2; do :; done; touch go";
    cluster.shell(script).ok();
    assert!(ended(&cluster, 1, 0).ends_with("ran\n"));
}

#[test]
fn an_instance_that_is_started_in_an_allocation_without_a_path_has_the_default_path() {
    let cluster = Cluster::up(1);
    cluster.write(
        "job.sh",
        "banyan=$(command -v banyan); unset PATH; exec $banyan start -N 1 -- printenv PATH",
    );
    let path = cluster.run("alloc sh job.sh").ok();
    assert!(
        path.contains("/bin:/usr/local/bin:/usr/bin:/bin:"),
        "{path}"
    );
}

#[test]
fn a_script_that_a_signal_kills_gives_its_job_that_signal() {
    let cluster = Cluster::up(2);
    let id = batch(&cluster, "-N 2", "banyan run true; kill -SEGV $$");
    ended(&cluster, id, 139);
    assert_eq!(cluster.job(id)["signal"], 11);
}

#[test]
fn a_cancel_reaches_the_children_of_a_command_on_a_terminal() {
    let cluster = Cluster::up(1);
    cluster.write(
        "child",
        "trap 'echo told; exit' TERM; echo ready; while :; do sleep 0.02; done",
    );
    cluster.write("parent", "trap : TERM; sh child; exit 0");
    let terminal = Terminal::open(&cluster, "banyan alloc sh parent");
    terminal.await_text("ready", 1);
    cluster.run("cancel 1").ok();
    terminal.await_text("told", 1);
}
