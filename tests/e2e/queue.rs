//! Scheduling, arrays, waiting, and the listings of jobs.

use banyan_tests::{Cluster, RunCaptured, Signal};
use serde_json::{Value, json};

use crate::GATED;

#[test]
fn jobs_start_in_order_and_never_share_a_core() {
    let cluster = Cluster::up(2);
    let first = cluster.submit(&format!("-n 3 {GATED}"));
    let second = cluster.submit("-n 4 true");
    let third = cluster.submit("true");
    cluster.await_job_state(first, "running");
    let mut usage: Vec<_> = cluster
        .list("nodes")
        .iter()
        .map(|node| format!("{} {}", node["free_cores"], node["usage"]))
        .collect();
    usage.sort();
    assert_eq!(usage, [r#"0 "allocated""#, r#"1 "mixed""#]);
    // A core is free for the third, but the second is ahead of it.
    for id in [second, third] {
        assert_eq!(cluster.job(id)["state"], "pending");
        assert!(cluster.job(id)["reason"].is_string());
    }
    cluster.write("go", "");
    cluster.run("wait --all").ok();
    let time = |id, key: &str| cluster.job(id)[key].as_f64().unwrap();
    assert!(time(first, "end_time") <= time(second, "start_time"));
    assert!(time(second, "start_time") <= time(third, "start_time"));
}

#[test]
fn no_more_tasks_run_at_once_than_there_are_cores() {
    let cluster = Cluster::plan(2).cores(4).start();
    cluster.write(
        "task.sh",
        "echo 1 >> $BANYAN_NODE.load; sleep 0.02; echo -1 >> $BANYAN_NODE.load",
    );
    cluster.submit("--wait --array 1-60 -c 2 sh task.sh");
    let mut count = 0;
    for node in ["n0", "n1"] {
        let mut running = 0;
        for change in cluster.read(&format!("{node}.load")).lines() {
            running += change.parse::<i32>().unwrap();
            count += 1;
            assert!(running <= 2);
        }
    }
    assert_eq!(count, 120);
}

#[test]
fn a_node_without_cores_takes_no_tasks() {
    let cluster = Cluster::plan(1).cores(0).start();
    cluster.run("submit true").fails(1, &[]);
    assert_eq!(cluster.run("exec echo hi").ok(), "n0: hi\n");
}

#[test]
fn an_array_is_one_id_for_many_jobs() {
    let cluster = Cluster::up(2);
    let id =
        cluster.submit("--wait --array 2-6:2 sh -c 'echo $BANYAN_ARRAY_ID $BANYAN_ARRAY_INDEX'");
    let members = cluster.list(&format!("jobs {id}"));
    let field = |key: &str| {
        members
            .iter()
            .map(|job| job[key].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (field("array_id"), field("array_index")),
        (vec![id; 3], vec![2, 4, 6])
    );
    assert!(field("id").is_sorted_by(|a, b| a < b) && !field("id").contains(&id));
    assert_eq!(
        cluster.run(&format!("logs {id}")).ok(),
        format!("{id} 2\n{id} 4\n{id} 6\n")
    );
    assert_eq!(
        cluster.run(&format!("logs {id}_4")).ok(),
        format!("{id} 4\n")
    );
    assert_eq!(cluster.list(&format!("show {id}")).len(), 3);
    cluster
        .run(&format!("show {id}_3"))
        .fails(1, &[&format!("{id}_3")]);

    let id = cluster.submit("--wait --array 0,1 -o %A_%a.out printenv BANYAN_ARRAY_INDEX");
    assert_eq!(
        cluster.shell(&format!("cat {id}_0.out {id}_1.out")).ok(),
        "0\n1\n"
    );
    cluster
        .run("submit --wait --array 0-3 sh -c 'exit $BANYAN_ARRAY_INDEX'")
        .fails(3, &["3 of 4 jobs"]);
}

#[test]
fn a_long_queue_is_listed_whole_and_cancelled_by_one_id() {
    let cluster = Cluster::up(1);
    cluster.run("drain n0").ok();
    let id = cluster.submit("--array 1-20000 true");
    assert_eq!(cluster.list("jobs").len(), 20_000);
    cluster.run(&format!("cancel {id}_5")).ok();
    assert!(
        cluster
            .run("jobs")
            .ok()
            .contains(&format!("{id}_[1-4,6-20000]"))
    );
    cluster.run(&format!("cancel {id}")).ok();
    assert_eq!(cluster.list("jobs").len(), 0);
    assert_eq!(
        cluster
            .list("jobs --all")
            .iter()
            .filter(|job| job["state"] == "cancelled")
            .count(),
        20_000
    );
}

#[test]
fn wait_takes_any_or_all() {
    let cluster = Cluster::up(1);
    cluster.run("wait --all").ok();
    let (slow, quick) = (cluster.submit(GATED), cluster.submit("true"));
    let mut both = cluster.spawn(&format!("wait {slow} {quick}"));
    cluster.run(&format!("wait {slow} {quick} --any")).ok();
    assert!(!both.has_exited());
    cluster.write("go", "");
    assert_eq!(both.finish().ok(), "");
}

#[test]
fn a_job_has_every_promised_key() {
    let cluster = Cluster::up(3);
    let id = cluster.submit("--wait --parsable -w n[1-2] /bin/true");
    let mut job = cluster.job(id);
    let times =
        ["submit_time", "start_time", "end_time"].map(|key| job[key].take().as_f64().unwrap());
    assert!(times.is_sorted() && times[0] > 1.7e9);
    assert!(job["cpu_time"].take().is_f64() && job["peak_memory"].take().as_u64() > Some(0));
    let user = cluster.shell("id -un").ok();
    let expected = json!({
        "id": 1, "name": "true", "user": user.trim_end(), "partition": "all", "state": "completed",
        "reason": null, "cause": null, "nodes": 2, "ntasks": 2, "nodelist": ["n1", "n2"],
        "exit_code": 0, "signal": null, "attempt": 1, "array_id": null, "array_index": null,
        "submit_time": null, "start_time": null, "end_time": null, "time_limit": null,
        "estimated_start": null, "priority": null, "held": false, "cpu_time": null, "peak_memory": null,
        "comment": null, "account": null, "qos": null, "wckey": null,
        "reservation": null, "group": null, "preemption": null, "suspended_time": 0.0,
    });
    assert_eq!(job, expected);
    assert_eq!(cluster.list("jobs"), [] as [Value; 0]);
}

#[test]
fn show_gives_the_command_and_the_events() {
    let cluster = Cluster::up(1);
    let id = cluster.submit("--wait --no-requeue -k --spare 10% --launch-timeout 90 echo 'a b'");
    let job = cluster.run(&format!("show {id} --json")).json();
    assert_eq!(
        ["tolerate", "spare", "launch_timeout"].map(|key| &job[key]),
        ["all", "10%", "1m30s"]
    );
    assert_eq!(
        (&job["command"], &job["requeue"]),
        (&json!(["echo", "a b"]), &json!(false))
    );
    let events = job["events"].as_array().unwrap();
    assert!(events.len() >= 3 && events[0]["event"] == "submit");
    assert!(events.is_sorted_by(|a, b| a["time"].as_f64() <= b["time"].as_f64()));
    let text = cluster.run(&format!("show {id}")).ok();
    assert!(
        text.contains("echo 'a b'") && text.contains("completed") && text.contains("submit"),
        "{text}"
    );
}

#[test]
fn users_text_cannot_steer_a_terminal() {
    let cluster = Cluster::up(1);
    let name = "a\x1b[2J\nb";
    cluster
        .banyan("submit --wait -J")
        .args([name, "echo", name])
        .run()
        .ok();
    cluster.banyan("drain n0").arg(name).run().ok();
    for listing in ["jobs --all", "show 1", "nodes"] {
        let text = cluster.run(listing).ok();
        assert!(
            text.contains(r"a\u{1b}[2J\nb") && !text.contains('\x1b'),
            "{text}"
        );
    }
    assert_eq!(cluster.job(1)["name"], name);
}

#[test]
fn a_queued_run_whose_client_died_with_the_instance_never_starts() {
    let mut cluster = Cluster::up(1);
    cluster.run("drain n0").ok();
    let run = cluster.spawn("run touch ran");
    run.await_stderr("drained");
    cluster.kill(0);
    run.signal(Signal::SIGKILL);
    run.finish();
    cluster.start_agent(0);
    cluster.await_up(1);
    cluster.run("undrain n0").ok();
    cluster.run("run true").ok();
    assert_eq!(cluster.job(1)["start_time"], Value::Null);
}

#[test]
fn jobs_end_however_long_the_name_of_their_missing_command() {
    let cluster = Cluster::plan(1).cores(16).start();
    let array = cluster.submit(&format!("--array 1-16 -- {}", "\x7f".repeat(100_000)));
    cluster.run(&format!("wait {array}")).exits(126);
    cluster.run(&format!("show {array}_1")).ok();
}

#[test]
fn a_job_says_so_when_it_waits_for_a_node_that_was_removed() {
    let mut cluster = Cluster::up(2);
    cluster.kill(1);
    cluster.run("node down n1").ok();
    let id = cluster.submit("-N 2 true");
    assert!(cluster.job(id)["reason"].as_str().unwrap().contains("down"));
    cluster.run("node remove n1").ok();
    assert!(
        cluster.job(id)["reason"]
            .as_str()
            .unwrap()
            .contains("removed")
    );
}
