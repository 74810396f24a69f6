//! `submit --from` and `jobs --follow`.

use std::io::Write;
use std::process::Stdio;

use banyan_tests::{RunCaptured, wait_until};
use serde_json::{Value, json};

use super::{cluster, ids};
use crate::example;

fn objects(lines: &str) -> Vec<Value> {
    let object = |line| serde_json::from_str(line).unwrap();
    lines.lines().map(object).collect()
}

#[test]
fn each_line_is_answered_before_the_next_is_written() {
    let cluster = cluster(1, "");
    let mut command = cluster.banyan("submit --from - --json -t 5 --wait");
    let mut submit = command.stdin(Stdio::piped()).start();
    let mut input = submit.take_stdin();
    let first = json!({
        "wrap": "echo $SEED $PWD", "env": {"SEED": 7}, "chdir": "/usr", "key": "k", "name": "a\x1b\n",
    });
    let lines = [
        first.clone(),
        json!({"command": ["true"], "nodes": 2}),
        json!({"command": ["true"], "test_only": true}),
        json!({"command": ["sh", "-c", "exit 3"], "ntasks": 2, "time": "1h"}),
        first,
    ];
    for (count, line) in (1..).zip(lines) {
        writeln!(input, "{line}").unwrap();
        submit.await_stdout("\n", count);
    }
    drop(input);
    let finished = submit.finish().exits(1);
    assert!(
        finished
            .stderr
            .contains("1 line refused, and 3 jobs queued")
    );
    let answers = objects(&finished.text());
    assert!(answers[1]["error"].as_str().unwrap().contains("2 nodes"));
    assert!(answers[2].get("estimated_start").is_some());
    assert_eq!(
        json!([answers[0], answers[3], answers[4]]),
        json!([{"line": 1, "id": 1}, {"line": 4, "id": 2}, {"line": 5, "id": 1}])
    );
    assert_eq!(cluster.run("logs 1").ok(), "7 /usr\n");
    let limits = [1, 2].map(|id| cluster.job(id)["time_limit"].take());
    assert_eq!(limits, [300.0, 3600.0]);
    assert_eq!(cluster.submit("--key k true"), 1);

    let changes = cluster.run("jobs --follow --since 0 1 2").ok();
    assert!(changes.contains(r"(a\u{1b}\n) completed"), "{changes}");
    assert!(changes.contains("job 2 (sh) failed: status 3"), "{changes}");
    let failed = objects(
        &cluster
            .run("jobs -f --json --since 0 -t failed --me 1 2")
            .ok(),
    );
    assert!(
        failed.len() == 1 && failed[0]["exit_code"] == 3,
        "{failed:?}"
    );
    cluster
        .run("jobs --follow --since 999")
        .fails(1, &["cursor 999"]);
}

#[test]
fn a_long_file_keeps_its_order_and_names_its_bad_lines() {
    let cluster = cluster(1, "");
    let line = |number: usize| match number {
        2 => String::new(),
        700 => "{\"name\": 700".to_owned(),
        // Several of these do not fit in one call, and the last not in any.
        800..810 => json!({"name": number, "wrap": "x".repeat(100_000)}).to_string(),
        900 => json!({"name": number, "wrap": "x".repeat(786_400)}).to_string(),
        _ => json!({"name": number}).to_string(),
    };
    let lines = Vec::from_iter((1..=2000).map(line));
    cluster.write("jobs", format!("\u{feff}{}", lines.join("\r\n")));
    let finished = cluster
        .run("submit --from jobs --hold --wrap true")
        .exits(1);
    let complaints = Vec::from_iter(finished.stderr.lines());
    assert!(complaints[0].starts_with("banyan: line 700: this is not valid JSON"));
    assert!(complaints[1].starts_with("banyan: line 900: the request takes"));
    assert_eq!(
        complaints[2..],
        ["banyan: 2 lines refused, and 1997 jobs queued"]
    );

    let jobs = cluster.list("jobs");
    let printed = finished.text();
    assert!(
        printed
            .lines()
            .eq(jobs.iter().map(|job| job["id"].to_string()))
    );
    let names = jobs
        .iter()
        .map(|job| job["name"].as_str().unwrap().parse::<usize>().unwrap());
    assert!(names.eq((1..=2000).filter(|number| ![2, 700, 900].contains(number))));

    cluster
        .run("submit --from missing")
        .fails(1, &["missing", "No such file"]);
    cluster
        .run("submit --from jobs --socket nobody --wrap true")
        .fails(1, &["nothing from line 1"]);
    assert_eq!(cluster.run("submit --from /dev/null --wait").ok(), "");
}

#[test]
fn the_example_follows_its_sweep_across_a_killed_leader() {
    let mut cluster = cluster(3, "");
    let task = "echo $POINT >>ran; [ $POINT -le 4 ] || until [ -e go ]; do sleep 0.02; done; [ $POINT != 9 ]";
    let mut sweep = cluster.command(example("sweep"));
    sweep.args(["s", "20", task]);
    let leader = cluster.leader();
    let sockets = [leader].into_iter().chain(cluster.nodes_except(&[leader]));
    let sockets = std::env::join_paths(sockets.map(|node| cluster.socket(node))).unwrap();
    let running = sweep.env("BANYAN_SOCKET", sockets).start();
    wait_until("some jobs to complete", || {
        cluster.read("s.changes").contains("completed")
    });
    cluster.kill(leader);
    cluster.write("go", "");
    wait_until("another leader", || cluster.leader() != leader);
    cluster.start_agent(leader);
    assert_eq!(running.finish().ok(), "19 completed\n1 failed\n");

    let whole = cluster.read("s.changes");
    let changes = objects(&whole);
    assert!(changes.is_sorted_by(|a, b| a["cursor"].as_u64() < b["cursor"].as_u64()));
    for id in ids(&cluster, "jobs --all") {
        let own = changes.iter().filter(|change| change["id"] == id);
        let states = Vec::from_iter(own.map(|change| change["state"].as_str().unwrap()));
        assert!(
            matches!(
                states[..],
                ["pending", .., "running", "completed" | "failed"]
            ),
            "{states:?}"
        );
    }

    cluster.write(
        "s.changes",
        String::from_iter(whole.split_inclusive('\n').take(30)),
    );
    assert_eq!(sweep.run().ok(), "19 completed\n1 failed\n");
    assert_eq!(cluster.read("s.changes"), whole);
    assert_eq!(cluster.read("ran").lines().count(), 20);
}
