//! The site's submit hook.

use banyan_tests::{Cluster, Signal, is_alive, wait_for, wait_until};
use serde_json::{Value, json};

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
    set_hook(
        &cluster,
        r#"jq 'if .update then {} else {comment: (.comment + " seen")} end'"#,
    );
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

/// A policy that knows nothing of updates. It prints its whole input back.
const POLICY: &str = r#"tee -a inputs | jq '
    if .cpus_per_task > 1 and .name != "wide" then "name it wide" | halt_error(1) else . end
    | .time = ([.time // 10, 60] | min) | .nice += 1 | .command = ["env"] + .command
    | if .time > 30 then .comment = "long \(.name)" else . end
    | if .name == "alone" then .exclusive = true else . end'"#;

#[test]
fn a_hook_that_knows_nothing_of_updates_refuses_and_alters_them() {
    let cluster = cluster(1, "submit_hook = 'hook'");
    set_hook(&cluster, POLICY);
    let long_word = "x".repeat(70_000);
    let job = cluster.submit(&format!("-H -J one true {long_word} {long_word}"));
    let array = cluster.submit("-H -J many --array 1-500 true");
    let update = |options: &str| cluster.run(&format!("update {options}"));
    let inputs = || {
        let inputs = cluster.read("inputs");
        cluster.write("inputs", "");
        Vec::from_iter(inputs.lines().map(|line| line.parse::<Value>().unwrap()))
    };

    inputs();
    let refusal = format!("refuses the update of job {job}: name it wide");
    update(&format!("{job} -c 2")).fails(1, &[&refusal]);
    let input = inputs().remove(0);
    assert_eq!(input["update"]["changed"], json!(["cpus_per_task"]));
    assert_eq!(input["update"]["uid"], input["uid"]);
    assert_eq!(
        input["command"],
        json!(["env", "true", long_word, long_word])
    );
    let scontrol = cluster.run(&format!("slurm scontrol update job={job} CPUsPerTask=2"));
    assert!(scontrol.exits(1).stderr.contains("name it wide"));
    update(&format!("{job} -J alone")).fails(1, &["\"exclusive\", which no update can set"]);
    // The long command fills a page, so the array is on the next.
    update(&format!("{job} {array} -t 45")).fails(1, &["one at a time"]);
    assert_eq!(cluster.job(job)["time_limit"], 600.0);
    update(&format!("{job} {array} -t 20")).ok();
    assert_eq!(cluster.job(array + 500)["time_limit"], 1200.0);

    update(&format!("{job} -t 500")).ok();
    let shown = cluster.job(job);
    assert_eq!(shown["time_limit"], 3600.0);
    assert_eq!(shown["comment"], "long one");

    inputs();
    update(&format!("{array} -J wide -c 2 --throttle 7")).ok();
    let [after, before] = &inputs()[..] else {
        panic!("the hook runs twice for an array whose command it changes");
    };
    assert_eq!([&after["array"], &before["array"]], ["1-500%7", "1-500"]);
    assert_eq!([&after["nice"], &before["nice"]], [1, 1]);
    update(&format!("{array}_3 -J other")).fails(1, &["name it wide"]);
}

#[test]
fn two_updates_at_once_cannot_do_what_the_hook_refuses_in_one() {
    let cluster = cluster(1, "submit_hook = 'hook'");
    let script = r#"job=$(cat)
        case $job in *'"name":"slow"'*'"changed":["name"]'* | *'"changed":["name"]'*'"name":"slow"'*)
            echo yes >waiting; until [ -e go ]; do sleep 0.05; done
        esac
        echo "$job" | jq 'if .name == "slow" and .comment then halt_error(1) else {} end'"#;
    set_hook(&cluster, script);
    let id = cluster.submit("sleep 1000");
    cluster.await_job_state(id, "running");
    let slow = cluster.spawn(&format!("update {id} -J slow"));
    wait_until("the hook", || !cluster.read("waiting").is_empty());
    cluster.run(&format!("update {id} --comment quick")).ok();
    cluster.write("go", "");
    slow.finish()
        .fails(1, &["has changed while the submit hook"]);
    let again = cluster.run(&format!("update {id} -J slow"));
    again.fails(1, &["the submit hook refuses the update"]);
    assert_eq!(cluster.job(id)["name"], "sleep");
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
