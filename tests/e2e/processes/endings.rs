//! Time limits, a failure that ends the job, and what it has used.

use banyan_tests::{Cluster, RunCaptured};

#[test]
fn a_warning_reaches_all_processes_or_with_b_only_the_tasks() {
    let cluster = Cluster::up(1);
    // The child ends with 138 if it is warned, and with 143 if its parent has to end it.
    cluster.write(
        "job",
        "trap 'kill $!' USR1; sleep 1000 & wait; wait $!; echo child $?",
    );
    super::write_script(&cluster, "epilog", "echo epilog");
    for (options, expected) in [
        ("--signal USR1@3598", "child 138\n"),
        ("--signal B:USR1@3598", "child 143\n"),
        (
            "--signal B:USR1@3598 --task-epilog epilog",
            "child 143\nepilog\n",
        ),
    ] {
        let run = cluster.run(&format!("run -t 1h {options} sh job"));
        assert_eq!(run.ok(), expected, "{options}");
    }
}

#[test]
fn with_k_one_failure_ends_all_tasks_and_gives_the_status() {
    let cluster = Cluster::up(2);
    let task = "sh -c '[ $BANYAN_RANK = 1 ] && exit 3; exec sleep 1000'";
    for option in ["-K", "-K1", "--kill-on-bad-exit=1 --mpi none"] {
        let run = cluster.run(&format!("run -w n[0-1] {option} {task}"));
        run.fails(3, &["n1: rank 1 exited with status 3, which"]);
    }
    let task = "sh -c '[ $BANYAN_RANK = 1 ] && exit 3; sleep 0.5; echo alive'";
    assert_eq!(
        cluster.run(&format!("run -N 2 -K0 {task}")).exits(3).text(),
        "alive\n"
    );
    cluster.run("run -N 2 -K true").ok();
}

#[test]
fn a_running_job_follows_a_new_limit_and_the_instances_grace() {
    let cluster = Cluster::plan(1)
        .config("[sched]\nkill_grace = '200ms'")
        .start();
    let task =
        "trap 'echo warned' USR1; trap '' TERM; echo ready; while :; do sleep 1000 & wait; done";
    let run = cluster
        .banyan("run -t 1h --signal USR1@10m sh -c")
        .arg(task)
        .start();
    run.await_stdout("ready", 1);
    cluster.run("update 1 -t 10m").ok();
    run.await_stdout("warned", 1);
    cluster.run("update 1 -t 1s").ok();
    assert_eq!(run.finish().exits(124).text(), "ready\nwarned\n");
    assert_eq!(cluster.job(1)["signal"], 9);
}

#[test]
fn an_ended_job_has_the_cpu_time_of_all_its_nodes_and_its_peak_memory() {
    let cluster = Cluster::up(2);
    let work = "import time; kept = b'x' * (64 << 20)\nwhile time.process_time() < 0.2: pass";
    cluster.banyan("run -N 2 python3 -c").arg(work).run().ok();
    let job = cluster.job(1);
    assert!(job["cpu_time"].as_f64() >= Some(0.4), "{job}");
    assert!(
        (64 << 20..128 << 20).contains(&job["peak_memory"].as_u64().unwrap()),
        "{job}"
    );
}

#[test]
fn a_harmless_signal_does_not_end_a_job_that_is_opening_its_file() {
    let cluster = Cluster::up(1);
    cluster.shell("mkfifo pipe").ok();
    let id = cluster
        .run("submit -o pipe echo done")
        .ok()
        .trim()
        .to_owned();
    banyan_tests::wait_until("the job to take a signal", || {
        cluster.run(&format!("signal CONT {id}")).status == 0
    });
    cluster.run(&format!("signal WINCH {id}")).ok();
    assert_eq!(cluster.shell("timeout 20 cat pipe").ok(), "done\n");
    cluster.run(&format!("wait {id}")).ok();
}
