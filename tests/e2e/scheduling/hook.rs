//! The site's submit hook.

use banyan_tests::{Cluster, Signal, is_alive, wait_for, wait_until};

use super::{cluster, ids};
use crate::example;

fn set_hook(cluster: &Cluster, script: &str) {
    // Through a child, as no process can run a file that a fork of this one has open.
    cluster.write("script", format!("#!/bin/sh\n{script}\n"));
    cluster.shell("install script hook").ok();
}

#[test]
fn the_example_hook_alters_or_refuses_each_job() {
    let path = example("submit-hook");
    let cluster = cluster(1, &format!("submit_hook = '{}'", path.display()));
    cluster.run("run true").ok();
    assert_eq!(cluster.job(1)["time_limit"], 1800.0);
    for command in ["run", "submit", "submit --test-only"] {
        let refused = cluster.run(&format!("{command} -N 1-9 true"));
        refused.fails(1, &["a job of 9 nodes needs a time limit"]);
    }
    cluster.write("jobs", "{\"time\": 1}\n{\"nodes\": \"1-9\"}\n{}\n");
    let stream = cluster.run("submit --from jobs --wrap true").exits(1);
    assert!(stream.stderr.contains("line 2: the submit hook refuses"));
    let limit = |id: &str| cluster.job(id.parse().unwrap())["time_limit"].take();
    assert!(stream.text().lines().map(limit).eq([60.0, 1800.0]));
}

#[test]
fn a_comment_passes_the_hook_is_listed_and_can_change_until_the_job_ends() {
    let cluster = cluster(1, "submit_hook = 'hook'");
    set_hook(&cluster, r#"jq '{comment: (.comment + " seen")}'"#);
    let id = cluster.submit("--comment 'run 7' sleep 1000");
    cluster.await_job_state(id, "running");
    assert_eq!(cluster.list("jobs")[0]["comment"], "run 7 seen");
    let show = || cluster.run(&format!("show {id}")).ok();
    assert!(show().contains("run 7 seen"));
    let json = cluster.run(&format!("show --json {id}")).ok();
    assert_eq!(json.matches("\"comment\"").count(), 1);

    let update = |text: &str| cluster.run(&format!("update {id} --comment '{text}'"));
    update("").ok();
    assert!(cluster.job(id)["comment"].is_null() && !show().contains("Comment"));
    update(&"x".repeat(1025)).fails(2, &["--comment", "at most 1024 bytes"]);
    update("a\u{1b}[2J").ok();
    assert!(!show().contains('\u{1b}'));
    cluster.run(&format!("update {id} -J other")).ok();
    cluster.run(&format!("cancel {id}")).ok();
    assert_eq!(
        cluster.await_job_state(id, "cancelled")["comment"],
        "a\u{1b}[2J"
    );
    update("late").fails(1, &["has ended"]);
}

#[test]
fn a_broken_hook_refuses_jobs_and_says_so() {
    let cluster = cluster(1, "submit_hook = 'hook'");
    cluster.run("submit true").fails(1, &["hook", "missing"]);
    assert_eq!(cluster.run("exec echo hi").ok(), "n0: hi\n");
    for (script, fault) in [
        ("exit 3", "status 3"),
        ("kill -9 $$", "signal 9"),
        ("echo hello", "not one JSON object"),
        ("echo '{\"nodes\": 0}'", "--nodes"),
        ("head -c 5000000 /dev/zero", "printed more than"),
        (
            "printf 'a\\033\\nb' >&2; head -c 500000 /dev/zero >&2; exit 1",
            r"a\u{1b} b",
        ),
    ] {
        set_hook(&cluster, script);
        cluster.run("submit true").fails(1, &["submit hook", fault]);
    }
    assert_eq!(cluster.list("jobs --all").len(), 0);
    set_hook(&cluster, "sleep 1000 & cat");
    assert_eq!(cluster.run("run echo hi").ok(), "hi\n");
}

#[test]
fn a_hook_that_hangs_is_killed_and_holds_up_nothing_else() {
    let cluster = cluster(1, "submit_hook = 'hook'\nhook_timeout = '5s'");
    set_hook(
        &cluster,
        "grep -q slow || exit 0\nsleep 1000 & echo $! >>pids; wait",
    );
    let patient = cluster.spawn("submit -J slow true");
    let sleeper = wait_for("the hook", || cluster.read("pids").trim().parse().ok());
    let impatient = cluster.spawn("submit -J slow true");
    wait_until("a second hook", || {
        cluster.read("pids").lines().count() == 2
    });
    impatient.signal(Signal::SIGKILL);
    let quick = cluster.submit("true");
    // The error is one line: the client waited longer than a leader may be silent, yet printed no warning.
    patient.finish().fails(1, &["has not ended in 5s"]);
    wait_until("the hook's child to end", || !is_alive(sleeper));
    assert_eq!(ids(&cluster, "jobs --all"), [quick]);
}
