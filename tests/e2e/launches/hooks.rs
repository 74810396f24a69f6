//! What hooks see, when they run, and what their failures do.

use banyan_tests::{Cluster, RunCaptured, Sandbox, is_alive, wait_for, wait_until};

use super::{AWAIT_GO, drained, events};

fn reason(cluster: &Cluster, node: usize) -> String {
    cluster.node(node)["reason"].as_str().unwrap().into()
}

#[test]
fn hooks_run_once_a_node_around_the_tasks_in_a_clean_environment() {
    let cluster = Cluster::plan(2).start_with_hooks();
    cluster.write("n1.prolog", "tr '\\0' '\\n' </proc/$$/environ >variables");
    let mut run = cluster.banyan("run -N 2 -n 4 sh -c 'echo task >>$BANYAN_NODE.hooks'");
    run.env("SECRET", "1").run().ok();
    cluster.run("exec true").ok();
    assert_eq!(
        [0, 1].map(|node| cluster.hooks(node)),
        ["prolog,task,task,epilog"; 2]
    );
    let [user, uid] = ["id -un", "id -u"].map(|command| cluster.shell(command).ok());
    let expected = format!(
        "BANYAN_JOB_ID=1\nBANYAN_JOB_UID={uid}BANYAN_JOB_USER={user}BANYAN_NODE=n1\nPATH=/usr/"
    );
    let variables = cluster.read("variables");
    assert!(
        variables.starts_with(&expected) && variables.lines().count() == 5,
        "{variables}"
    );
    assert_eq!(
        events(&cluster, 1),
        ["submit", "prepare n[0-1]", "start n[0-1]", "end completed"]
    );
}

#[test]
fn a_prolog_may_make_the_directory_and_start_finds_it_beside_the_configuration() {
    let sandbox = Sandbox::default();
    sandbox.write("script", "#!/bin/sh\nmkdir \"${0%/*}/made\"");
    sandbox.shell("mkdir etc; install script etc/prolog").ok();
    sandbox.write("etc/banyan.toml", "prolog = 'prolog'");
    let run = sandbox.run("start --config etc/banyan.toml -- banyan run -D etc/made pwd");
    assert!(run.ok().ends_with("/etc/made\n"));
}

#[test]
fn a_failed_hook_drains_its_node_with_its_last_output() {
    let cluster = Cluster::plan(3).start_with_hooks();
    let flood = "head -c 3000000 /dev/zero | tr '\\0' x; printf '\\nno \\033[31mGPU\\r\\n\\n' >&2";
    cluster.write("n0.prolog", format!("{flood}; exit 3"));
    cluster.write("n1.epilog", "echo dirty; kill $$");
    let run = cluster.run("run -N 2 true").exits(0);
    assert!(
        run.stderr.contains("replaces n0") && !run.stderr.contains('\x1b'),
        "{}",
        run.stderr
    );
    assert_eq!(drained(&cluster), [0, 1]);
    assert_eq!(
        reason(&cluster, 0),
        "the prolog of job 1 failed with status 3: no \x1b[31mGPU"
    );
    assert_eq!(
        reason(&cluster, 1),
        "the epilog of job 1 was killed by signal 15: dirty"
    );
}

#[test]
fn a_script_saved_on_windows_or_not_executable_says_so() {
    let cluster = Cluster::plan(1).start_with_hooks();
    for (spoil, needle) in [
        ("sed -i 's/$/\\r/'", "CRLF"),
        ("chmod -x", "Permission denied"),
    ] {
        cluster.shell(&format!("{spoil} prolog")).ok();
        cluster.run("undrain n0").ok();
        cluster
            .run("run --tolerate none true")
            .fails(125, &["n0", needle]);
        cluster.await_idle();
    }
}

#[test]
fn a_hook_is_killed_with_its_children_at_its_time_limit() {
    let cluster = Cluster::plan(2)
        .config("hook_timeout = '3s'")
        .start_with_hooks();
    cluster.write("n0.prolog", "sleep 600 & echo $! >pid; wait");
    assert_eq!(
        cluster.run("run printenv BANYAN_NODE").exits(0).text(),
        "n1\n"
    );
    assert_eq!(
        reason(&cluster, 0),
        "the prolog of job 1 did not end within 3s"
    );
    let child = cluster.read("pid").trim().parse().unwrap();
    wait_until("the hook's child to die", || !is_alive(child));
}

#[test]
fn a_cancel_during_the_prolog_runs_the_epilog_and_drains_nothing() {
    let cluster = Cluster::plan(2).start_with_hooks();
    cluster.write("all.prolog", AWAIT_GO);
    let job = cluster.submit("-N 2 touch started");
    (0..2).for_each(|node| cluster.await_hooks(node, "prolog"));
    assert_eq!(cluster.job(job)["state"], "starting");
    cluster.run(&format!("cancel {job}")).ok();
    assert_eq!(cluster.job(job)["state"], "cancelled");
    cluster.await_idle();
    assert_eq!([0, 1].map(|node| cluster.hooks(node)), ["prolog,epilog"; 2]);
    assert!(drained(&cluster).is_empty() && !cluster.path("started").exists());
}

#[test]
fn hooks_outlive_their_agent_and_the_cleanup_of_other_jobs() {
    let mut cluster = Cluster::plan(1).start_with_hooks();
    let orphan = "(sh -c 'echo $$ >pid; exec sleep 600' &)";
    cluster.write(
        "all.prolog",
        format!("[ $BANYAN_JOB_ID = 2 ] || {{ {orphan}; {AWAIT_GO}; }}"),
    );
    let job = cluster.submit("true");
    let orphan = wait_for("the orphan", || cluster.read("pid").trim().parse().ok());
    cluster.run("run true").ok();
    cluster.restart(0);
    assert!(is_alive(orphan));
    cluster.write("go", "");
    cluster.run(&format!("wait {job}")).exits(0);
    assert_eq!(cluster.hooks(0), "prolog,prolog,epilog,epilog");
    wait_until("what the hook left to die", || !is_alive(orphan));
}

#[test]
fn a_shutdown_gives_up_on_a_hung_epilog_and_names_its_node() {
    let cluster = Cluster::plan(2).start_with_hooks();
    cluster.write("all.prolog", AWAIT_GO);
    cluster.write("n1.epilog", AWAIT_GO);
    cluster.submit("-N 2 true");
    cluster.await_hooks(1, "prolog");
    cluster.run("shutdown").fails(1, &["1 running job"]);
    let stderr = cluster.run("shutdown --force").stderr;
    assert!(stderr.contains("n1") && !stderr.contains("n0"), "{stderr}");
}
