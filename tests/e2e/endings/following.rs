//! The names of a job's files, `logs` for those files, and `attach`.

use banyan_tests::{Cluster, RunCaptured, Signal};

use super::{await_in_file, batch, show};
use crate::GATED;

#[test]
fn show_gives_real_file_names_and_logs_prints_the_files() {
    let cluster = Cluster::up(1);
    let path = |name: &str| cluster.path(name).display().to_string();
    let id = cluster.submit(&format!("-H -n 2 -J fft -o %x-%3j.%t -e %N.err {GATED}"));
    let job = show(&cluster, id);
    assert_eq!(
        [&job["output"], &job["error"]],
        [&path("fft-001.%t"), &path("%N.err")]
    );
    let follower = cluster.spawn(&format!("logs -f {id}"));
    cluster.run(&format!("release {id}")).ok();
    follower.await_stdout("ready", 2);
    assert_eq!(show(&cluster, id)["error"], path("n0.err"));
    cluster.write("go", "");
    assert_eq!(follower.finish().ok(), "ready\nready\ndone\ndone\n");
    assert_eq!(cluster.run("logs 1").ok(), "ready\ndone\nready\ndone\n");
    cluster.shell("rm fft-*").ok();
    cluster
        .run("logs 1")
        .fails(1, &["fft-001.%t", "not visible on this host"]);

    let lines = "banyan run -o %x.%J echo step; banyan submit -W -o %j echo inner; banyan show 2.0";
    let id = batch(&cluster, "-J outer", lines);
    cluster.await_job_state(id, "completed");
    assert_eq!(show(&cluster, id)["output"], path("banyan-2.out"));
    assert!(cluster.run("logs 2").ok().contains(&path("outer.2.0")));
    for (step, name) in [("2.0", "outer.2.0"), ("2.1", "2.1")] {
        assert_eq!(show(&cluster, step)["output"], path(name));
    }
    assert_eq!(cluster.run("logs 2.0 2.1").ok(), "step\ninner\n");
}

#[test]
fn attach_follows_a_foreground_job_and_a_step_from_another_node() {
    let cluster = Cluster::up(2);
    let run = cluster.spawn(&format!("run -N 2 {GATED}"));
    run.await_stdout("ready", 2);
    cluster.write(
        "task",
        "echo ready; until [ -e go ]; do sleep 0.02; done; echo oops >&2; exit 3",
    );
    let id = batch(
        &cluster,
        "-w n0 -o out",
        "banyan run sh task; exec sleep 1000",
    );
    await_in_file(&cluster, "out", "ready");
    let attach = |arguments: &str| cluster.banyan_at(1, &format!("attach {arguments}")).start();
    let [leaving, whole, step] = ["1", "-l 1", &format!("{id}.0")].map(attach);
    leaving.await_stdout("ready", 2);
    leaving.signal(Signal::SIGINT);
    whole.await_stdout("ready", 2);
    step.await_stdout("ready", 1);
    cluster.write("go", "");
    assert_eq!(
        run.finish().sorted_lines(),
        ["done", "done", "ready", "ready"]
    );
    assert_eq!(
        whole.finish().sorted_lines(),
        ["0: done", "0: ready", "1: done", "1: ready"]
    );
    let step = step.finish().exits(3);
    assert!(step.stderr.starts_with("oops\n"), "{}", step.stderr);
    cluster.run("attach 1").fails(1, &["job 1 has ended"]);
}

#[test]
fn a_stalled_attach_does_not_hold_the_job_up() {
    let cluster = Cluster::up(1);
    let task = "echo ready; until [ -e go ]; do sleep 0.02; done; head -c 20000000 /dev/zero";
    let id = cluster.submit(&format!("-o out sh -c '{task}'"));
    let attach = cluster.spawn(&format!("attach {id}"));
    attach.await_stdout("ready", 1);
    attach.signal(Signal::SIGSTOP);
    cluster.write("go", "");
    cluster.await_job_state(id, "completed");
    assert_eq!(cluster.read("out").len(), 20_000_006);
    attach.signal(Signal::SIGCONT);
    assert!(attach.finish().ok().len() < 20_000_000);
}

#[test]
fn attach_says_what_it_waits_for() {
    let cluster = Cluster::up(1);
    let id = cluster.submit("-H true");
    let attach = cluster.spawn(&format!("attach {id}"));
    attach.await_stderr("waiting for job 1 to start: held");
    cluster.run(&format!("release {id}")).ok();
    attach.finish().ok();
}

#[test]
fn a_step_is_followed_to_its_end_although_its_job_ends_with_it() {
    let cluster = Cluster::up(1);
    cluster.script(
        "step",
        "echo first; until [ -e go ]; do sleep 0.02; done; echo last",
    );
    cluster.script("job", "exec banyan run -o step.out ./step");
    cluster.run("batch job").ok();
    banyan_tests::wait_until("the step", || cluster.read("step.out") == "first\n");
    let followers = ["logs -f 1.0", "attach 1.0"].map(|line| cluster.spawn(line));
    followers
        .iter()
        .for_each(|follower| _ = follower.await_stdout("first", 1));
    // So `logs` next looks when the step's instance is gone.
    followers[0].signal(Signal::SIGSTOP);
    cluster.write("go", "");
    cluster.await_job_state(1, "completed");
    followers[0].signal(Signal::SIGCONT);
    let [logs, attach] = followers.map(|follower| follower.finish().ok());
    assert_eq!(logs, "first\nlast\n");
    assert!(attach.starts_with("first\n"), "{attach}");
}
