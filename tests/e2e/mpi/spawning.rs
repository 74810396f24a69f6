//! `MPI_Comm_spawn` and published names: where the new ranks run, and how they end.

use banyan_tests::{Cluster, Library, MPI_SETTINGS, RunCaptured, wait_until};

use super::assert_says;

/// Runs `lines` with `dynamic.c` of Open MPI as `DYNAMIC`.
fn command(cluster: &Cluster, lines: &str) -> std::process::Command {
    static DYNAMIC: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| Library::OpenMpi4.build("dynamic.c"));
    let mut command = cluster.command("sh");
    command
        .args(["-ec", lines])
        .envs(MPI_SETTINGS)
        .env("DYNAMIC", &*DYNAMIC);
    command
}

#[test]
fn a_step_spawns_on_the_idle_cores_of_its_job_and_on_no_others() {
    let cluster = Cluster::up(3);
    cluster.script(
        "job",
        r#"set -e
        banyan run -n 1 "$DYNAMIC" again 3
        banyan run -n 2 "$DYNAMIC" each >/dev/null
        banyan jobs --all --json | jq -r '.[-2:] | map(.nodelist[]) | sort | join(",")'
        banyan run -n 1 "$DYNAMIC" spawn 4"#,
    );
    let run = command(&cluster, "banyan alloc -N 2 -n 4 ./job")
        .run()
        .exits(0);
    assert_eq!(
        run.text(),
        "size=4 apps=0,0,0,0 nodes=n0,n0,n1,n1\n".repeat(3) + "n0,n1\nrefused\n"
    );
    assert_says(
        &run.stderr,
        &["MPI_Comm_spawn fails: it asks for 4 ranks", "room for 3"],
    );
    assert_eq!(cluster.run("kvs ls").ok(), "");
}

#[test]
fn a_job_spawns_a_job_that_starts_at_once_or_never_and_shares_its_failure() {
    let cluster = Cluster::up(1);
    let run = command(&cluster, r#"banyan run "$DYNAMIC" failing"#)
        .run()
        .exits(9);
    assert_eq!(run.text(), "size=2 apps=0,0 nodes=n0,n0\n");
    assert_says(&run.stderr, &["job 2 failed", "status 9"]);
    assert_says(&run.stderr, &["job 1 failed", "spawned"]);

    let run = command(&cluster, r#"banyan run "$DYNAMIC" spawn 2"#)
        .run()
        .exits(0);
    assert_eq!(run.text(), "refused\n");
    assert_says(
        &run.stderr,
        &["MPI_Comm_spawn fails", "waiting for free cores"],
    );

    let run = command(&cluster, r#"banyan run "$DYNAMIC" plain"#)
        .run()
        .exits(1);
    assert_says(
        &run.stderr,
        &["without MPI_Init, for which its parent waits"],
    );
    assert_eq!(cluster.list("jobs").len(), 0);
}

#[test]
fn the_name_of_a_killed_job_is_not_found_and_is_removed() {
    let cluster = Cluster::up(1);
    let server = command(&cluster, r#"banyan run "$DYNAMIC" serve name"#).start();
    wait_until("the name", || !cluster.run("kvs ls").ok().is_empty());
    cluster.run("signal KILL 1").ok();
    server.finish().exits(137);
    let both = r#"banyan run "$DYNAMIC" connect name &
        until [ -z "$(banyan kvs ls)" ]; do banyan run "$DYNAMIC" serve name; done; wait $!"#;
    assert_eq!(
        command(&cluster, both).run().ok(),
        "size=2 apps=0,0 nodes=n0,n0\n"
    );
}

#[test]
fn a_signal_that_the_ranks_ignore_spares_the_helper() {
    let cluster = Cluster::up(1);
    cluster.script("server", r#"trap '' ALRM; exec "$DYNAMIC" serve name"#);
    let server = command(&cluster, "banyan run ./server").start();
    wait_until("the name", || !cluster.run("kvs ls").ok().is_empty());
    cluster.run("signal ALRM 1").ok();
    command(&cluster, r#"banyan run "$DYNAMIC" connect name"#)
        .run()
        .ok();
    assert_eq!(server.finish().ok(), "size=2 apps=0,0 nodes=n0,n0\n");
}
