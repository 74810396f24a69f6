//! A job's PMIx port, and another user of its node.

use banyan_tests::{Cluster, MPI_SETTINGS, Program, RunCaptured, Running, TestUser};

use super::{ADA, BOB, multi_user_cluster};

/// Ada's job, which runs `then` once the file `go` exists. It leaves its variables in `variables`.
fn start_blocked_job(cluster: &Cluster, program: Program, then: &str) -> Running {
    let mut copy = cluster.command("cp");
    copy.args([program.path(), "program"]).run().ok();
    let gate = "env | grep ^PMIX_ >variables; echo ready; until [ -e go ]; do sleep 0.02; done";
    let mut run = ADA.command(cluster, "banyan");
    run.args([
        "run",
        "--mpi",
        "pmix",
        "sh",
        "-c",
        &format!("{gate}; {then}"),
    ]);
    let run = run.envs(MPI_SETTINGS).start();
    run.await_stdout("ready", 1);
    run
}

/// The ports on which the cluster's one PMIx host listens.
fn ports(cluster: &Cluster) -> Vec<String> {
    let mut processes = cluster.processes().into_iter();
    let host = processes.find(|(_, command)| command.ends_with(" pmix-host "));
    let filter = format!("/pid={},/", host.unwrap().0);
    let script = format!(r#"ss -Hltnp | awk '{filter} {{ sub(".*:", "", $4); print $4 }}'"#);
    let ports = cluster.shell(&script).sorted_lines();
    assert!(!ports.is_empty());
    ports
}

/// Opens that many connections to each, and says nothing.
fn open_idle_connections(cluster: &Cluster, user: TestUser, count: usize) -> Running {
    let script = r#"for port; do for _ in $(seq $0); do exec {fd}<>/dev/tcp/127.0.0.1/$port || exit; done; done
        echo connected; exec sleep 600"#;
    let mut idle = user.command(cluster, "bash");
    idle.args(["-c", script, &count.to_string()]);
    idle.args(ports(cluster)).start()
}

#[test]
fn idle_connections_hang_no_job() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    let run = start_blocked_job(&cluster, Program::OpenMpi, "./program");
    let idle = [
        open_idle_connections(&cluster, BOB, 400),
        open_idle_connections(&cluster, ADA, 1),
    ];
    idle.iter()
        .for_each(|idle| _ = idle.await_stdout("connected", 1));
    cluster.write("go", "");
    assert_eq!(run.finish().ok(), "ready\nsize=1 sum=0 leaders=0\n");
}

#[test]
fn a_job_that_opens_too_many_connections_itself_fails() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    let run = start_blocked_job(&cluster, Program::Pmix, "true");
    let _idle = open_idle_connections(&cluster, ADA, 400);
    let stderr = run.finish().exits(125).stderr;
    assert!(stderr.contains("opened too many"), "{stderr}");
}

#[test]
fn a_stranger_who_sends_the_owners_ids_is_no_rank() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    let run = start_blocked_job(&cluster, Program::Pmix, "true");
    for port in ports(&cluster) {
        // In a user namespace of one's own, `geteuid` gives any id.
        let script = format!(
            "env $(sed -E 's/:[0-9]+$/:{port}/' variables) \
             unshare --map-user={uid} --map-group={uid} ./program greet",
            uid = ADA.uid
        );
        let greet = |user: TestUser| user.command(&cluster, "sh").args(["-c", &script]).run();
        assert_eq!(greet(BOB).text(), "refused\n");
        assert_eq!(greet(ADA).text(), "done\n");
    }
    cluster.write("go", "");
    run.finish().ok();
}
