//! `events`, `top`, summaries, progress and metrics.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use banyan_tests::{Cluster, Terminal, free_address, wait_until};
use serde_json::{Value, json};

use super::await_event;
use crate::GATED;

#[test]
fn events_tell_of_a_failover_and_a_follower_misses_none() {
    let mut cluster = Cluster::plan(7).fanout(2).fresh().start();
    let (leader, follower) = (cluster.leader(), cluster.spawn("events -f --json"));
    assert!(!await_event(&cluster, "join", 6).is_empty());
    cluster.run("drain n6 'bad\x1b[2Jfan'").ok();
    assert!(await_event(&cluster, "drain", 6).contains("fan"));
    cluster.run("service move cron n5").ok();
    assert!(await_event(&cluster, "move", 5).contains("cron"));
    let tree = cluster.await_balanced_tree(2);
    let is_inner = |parent: &usize| *parent != leader;
    let (orphan, parent) = tree
        .iter()
        .find_map(|(&node, parent)| Some((node, parent.filter(is_inner)?)))
        .unwrap();
    cluster.kill(parent);
    assert!(await_event(&cluster, "reparent", orphan).contains(&format!("n{parent}")));
    await_event(&cluster, "suspect", parent);
    await_event(&cluster, "down", parent);
    cluster.start_agent(parent);
    cluster.await_up(7);
    cluster.kill(leader);
    wait_until("another leader", || cluster.leader() != leader);
    assert!(await_event(&cluster, "elect", cluster.leader()).contains(&format!("n{leader}")));

    let events = cluster.list("events");
    let lines = follower.await_stdout("\n", events.len());
    let followed = lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(followed.take(events.len()).eq(events));
    assert!(!cluster.run("events").ok().contains('\x1b'));
}

#[test]
fn top_follows_the_instance_and_gives_the_terminal_back() {
    let cluster = Cluster::plan(3).fresh().start();
    let mut terminal = Terminal::open(
        &cluster,
        "stty rows 50 cols 200; banyan top -d 100ms; stty -a",
    );
    for text in ["3 up", "kvs on n", "PARTITION", "TREE", "EVENT"] {
        terminal.await_text(text, 1);
    }
    cluster.submit("-J 'evil\x1b]0;name' sleep 1000");
    terminal.await_text("evil\\u{1b}]0;name", 1);
    terminal.await_text("1 of 6 busy", 1);
    terminal.press("n");
    terminal.await_text("PARTITION\x1b[0m  \x1b[1mSTATE\x1b[0m  \x1b[1mNODES", 1);
    terminal.press("q");
    let (status, screen) = terminal.finish();
    let (_, after) = screen.rsplit_once("\x1b[?1049l").unwrap();
    assert!(status == Some(0) && after.contains(" icanon"), "{after}");
    let printed = cluster.run("top").ok();
    assert!(
        printed.contains("running") && !printed.contains('\x1b'),
        "{printed}"
    );
}

#[test]
fn summaries_count_by_partition_and_state() {
    let config = "partition = [{ name = 'a', nodes = 'n[0-1]' }, { name = 'b', nodes = 'n[1-2]' }]";
    let cluster = Cluster::plan(3).fresh().config(config).start();
    cluster.await_job_state(cluster.submit("-w n0 -n2 sleep 1000"), "running");
    cluster.submit("-p b --hold --array 1-50 true");
    cluster.run("drain n2").ok();
    let rows = |listing, count: &str| {
        Value::from_iter(
            cluster
                .list(listing)
                .iter()
                .map(|entry| json!([entry["partition"], entry["state"], entry[count]])),
        )
    };
    assert_eq!(
        rows("nodes -s", "nodes"),
        json!([
            ["a", "allocated", 1],
            ["a", "idle", 1],
            ["b", "drained", 1],
            ["b", "idle", 1]
        ])
    );
    assert_eq!(
        rows("jobs -s", "jobs"),
        json!([["a", "running", 1], ["b", "pending", 50]])
    );
    assert_eq!(cluster.run("jobs --summary").ok().lines().count(), 3);
    wait_until("the vital signs", || {
        cluster.node(2)["available_memory_mib"].as_u64() > Some(0)
    });
    assert!(cluster.node(2)["load"].is_f64() && cluster.run("nodes").ok().contains("affinity"));
}

#[test]
fn a_long_wait_shows_progress_only_on_a_terminal() {
    let cluster = Cluster::up(1);
    let id = cluster.submit(GATED);
    let quiet = cluster.spawn(&format!("wait {id}"));
    let terminal = Terminal::open(&cluster, &format!("banyan wait {id}"));
    terminal.await_text("waiting for 1 job to end", 2);
    cluster.write("go", "");
    assert!(terminal.finish().1.ends_with("\r\x1b[K"));
    assert_eq!(quiet.finish().exits(0).stderr, "");
}

fn http_request(address: SocketAddr, request: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn metrics_are_served_where_the_configuration_says() {
    let address = free_address();
    let cluster = Cluster::plan(1)
        .config(&format!("metrics = '{address}'"))
        .start();
    cluster.submit("--hold true");
    let _silent = TcpStream::connect(address).unwrap();
    let page = http_request(address, "GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n");
    for line in [
        "HTTP/1.1 200 OK",
        "banyan_up 1",
        r#"banyan_nodes{state="up"} 1"#,
        r#"banyan_jobs{partition="all",state="pending"} 1"#,
        r#"banyan_node_free_cores{node="n0"} 2"#,
    ] {
        assert!(
            page.lines().any(|page_line| page_line == line),
            "{line}: {page}"
        );
    }
    assert!(http_request(address, "GET /key HTTP/1.0\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(http_request(address, "\0\r\n\r\n").starts_with("HTTP/1.1 400"));
    cluster
        .run("start --config banyan.toml true")
        .fails(1, &["cannot serve metrics", "in use"]);
}
