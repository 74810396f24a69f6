//! `requeue`, and commands that are given several ids.

use banyan_tests::{Cluster, wait_until};

use super::{await_in_file, batch, show};

#[test]
fn a_job_requeues_itself_many_times_and_keeps_its_file_and_dependant() {
    let cluster = Cluster::up(1);
    let lines = "echo run ${SLURM_RESTART_COUNT:-0}
        [ $BANYAN_ATTEMPT = 11 ] || { banyan requeue $SLURM_JOB_ID; exec sleep 1000; }";
    let id = batch(&cluster, "-H -o out -e err", lines);
    let dependant = cluster.submit(&format!("-d afterok:{id} cp out seen"));
    cluster.run(&format!("release {id}")).ok();
    cluster.await_job_state(dependant, "completed");
    let runs = String::from_iter((0..11).map(|count| format!("run {count}\n")));
    assert_eq!(cluster.read("seen"), runs);
    assert_eq!(
        cluster.read("err").matches("DUE TO JOB REQUEUE").count(),
        10
    );
    let job = show(&cluster, id);
    let events = job["events"].as_array().unwrap();
    let starts = events.iter().filter(|event| event["event"] == "start");
    assert_eq!((starts.count(), &job["attempt"]), (8, &11.into()), "{job}");
}

#[test]
fn a_requeued_job_waits_behind_others_and_for_its_hold() {
    let cluster = Cluster::plan(1).cores(1).start();
    let task = "sh -c 'echo $BANYAN_JOB_ID >>order; exec sleep 1000'";
    let [first, second] = [(); 2].map(|()| cluster.submit(task));
    await_in_file(&cluster, "order", "1\n");
    cluster.run(&format!("requeue {first}")).ok();
    await_in_file(&cluster, "order", "1\n2\n");
    cluster.run(&format!("cancel {first}")).ok();
    cluster.run(&format!("requeue --hold {second}")).ok();
    assert_eq!(cluster.await_job_state(second, "pending")["held"], true);
    cluster.run(&format!("release {second}")).ok();
    await_in_file(&cluster, "order", "1\n2\n2\n");
}

#[test]
fn a_bad_id_does_not_keep_a_command_from_the_others() {
    let cluster = Cluster::plan(1).cores(4).start();
    let foreground = cluster.spawn("run sh -c 'echo ready; exec sleep 1000'");
    foreground.await_stdout("ready", 1);
    let [fixed, held] =
        ["--no-requeue", "-H"].map(|option| cluster.submit(&format!("{option} sleep 1000")));
    let array = cluster.submit("-a 0-1 sleep 1000");
    for id in [fixed, array + 1, array + 2] {
        cluster.await_job_state(id, "running");
    }
    for (id, why) in [
        (1, "foreground"),
        (fixed, "--no-requeue"),
        (held, "pending"),
    ] {
        cluster.run(&format!("requeue {id}")).fails(1, &[why]);
    }
    for command in ["requeue --hold", "release", "cancel"] {
        cluster
            .run(&format!("{command} 99 {array}"))
            .fails(1, &["there is no job 99"]);
        let state = match command {
            "release" => "running",
            "cancel" => "cancelled",
            _ => "pending",
        };
        wait_until(command, || {
            [1, 2].map(|member| cluster.job(array + member)["state"] == state) == [true; 2]
        });
    }
    cluster
        .run(&format!("requeue {array}"))
        .fails(1, &["has ended"]);
    let cancel = cluster
        .run(&format!("cancel 98.0 97_[1-2] {held}"))
        .exits(1);
    assert_eq!(cancel.stderr.lines().count(), 2, "{}", cancel.stderr);
    assert_eq!(cluster.job(held)["state"], "cancelled");
}
