//! `config`.

use banyan_tests::{Cluster, Sandbox};
use serde_json::json;

#[test]
fn applied_settings_hold_at_once_and_after_a_restart_with_the_old_file() {
    let mut cluster = Cluster::plan(7).fresh().start();
    let running = cluster.submit("-N7 sleep 1000");
    cluster.await_job_state(running, "running");
    let partitions =
        "[[partition]]\r\nname = 'all'\r\n[[partition]]\r\nname = 'new'\r\nnodes = 'n6'";
    cluster.write(
        "new.toml",
        format!("\u{feff}fanout = 2\r\ncouncil = 5\r\n{partitions}"),
    );
    let foreseen = cluster.run("config check new.toml").ok();
    assert!(
        foreseen.starts_with("council: 3 -> 5\nfanout: 16 -> 2\n"),
        "{foreseen}"
    );
    cluster.run("run -p new true").exits(1);
    assert_eq!(cluster.run("config apply new.toml").ok(), foreseen);
    assert_eq!(cluster.run("run -p new printenv BANYAN_NODE").ok(), "n6\n");
    cluster.await_balanced_tree(2);
    banyan_tests::wait_until("five voters", || cluster.voters().len() == 5);

    (0..7).for_each(|node| cluster.restart(node));
    cluster.await_up(7);
    cluster.write("shown.toml", cluster.run("config show").ok());
    assert_eq!(cluster.run("config check shown.toml").ok(), "");
    assert_eq!(cluster.run("config check new.toml").ok(), "");
    assert_eq!(
        json!([
            cluster.job(running)["state"],
            cluster.job(running)["attempt"]
        ]),
        json!(["running", 1])
    );
}

#[test]
fn a_bad_file_changes_nothing() {
    let cluster = Cluster::up(1);
    cluster.submit("--hold true");
    let before = cluster.run("config show").ok();
    for (lines, words) in [
        ("fanot = 2", &["line 2", "fanout"][..]),
        (
            "council_nodes = 'elsewhere'",
            &["none of the council_nodes"],
        ),
        ("[[partition]]\nname = 'other'", &["\"all\"", "has jobs"]),
    ] {
        cluster.write("bad.toml", format!("node_grace = 1\n{lines}"));
        cluster.run("config apply bad.toml").fails(1, words);
    }
    assert_eq!(cluster.run("config show").ok(), before);
}

#[test]
fn a_file_is_checked_without_an_instance() {
    let sandbox = Sandbox::default();
    sandbox.write("file", "health = 'missing'");
    assert!(
        sandbox
            .run("config check file")
            .exits(0)
            .stderr
            .contains("missing cannot be run")
    );
    sandbox.write("file", "metrics = 9475");
    sandbox
        .run("config check file")
        .fails(1, &["line 1", "0.0.0.0:9475"]);
}
