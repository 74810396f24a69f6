//! `suspend` and `resume`.

use std::time::Duration;

use banyan_tests::{Cluster, is_alive, wait_until};

use super::{UNTIL_GO, await_pid, await_reason, await_stopped, output, start};

#[test]
fn a_batch_job_and_its_step_stand_still_and_so_does_the_time_limit() {
    let cluster = start("");
    let script = "echo $$ >script; banyan run sh -c 'echo $$ >step; until [ -e leave ]; do sleep 0.02; done'";
    cluster.script("job.sh", script);
    cluster.run("batch --mem 100 -t 10 -o out job.sh").ok();
    let pids = ["script", "step"].map(|file| await_pid(&cluster, file));
    cluster
        .run("resume 1")
        .fails(1, &["job 1 is not suspended"]);
    cluster
        .run("suspend 99 1")
        .fails(1, &["there is no job 99"]);
    pids.iter().for_each(|&pid| await_stopped(pid, true));
    let left = output(&cluster, "banyan timeleft 1");
    // With a limit that is at most 3 s away, a clock that ran on would end the job.
    let limit = 600 - left.parse::<u64>().unwrap() + 2;
    cluster.run(&format!("update 1 -t {limit}s")).ok();
    let left = output(&cluster, "banyan timeleft 1");

    let other = cluster.submit(&format!("--mem 100 {UNTIL_GO}"));
    cluster.await_job_state(other, "running");
    assert_eq!(
        output(
            &cluster,
            "squeue -hSi -o %i%t; sacct -nP -j1 -o state | uniq"
        ),
        "1S\n2R\nSUSPENDED"
    );
    let partition = &cluster.run("queue --json").json()["partitions"][0];
    assert_eq!([&partition["running"], &partition["suspended"]], [1, 1]);
    cluster.shell("scontrol resume 1").ok();
    await_reason(&cluster, 1, "waiting for job 2 to free its cores");
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(output(&cluster, "banyan timeleft 1"), left);
    pids.iter().for_each(|&pid| await_stopped(pid, true));

    cluster.run("update 1 -t 10").ok();
    cluster.write("leave", "");
    cluster.write("go", "");
    cluster.run("wait 1").ok();
    let job = cluster.job(1);
    let [start, end, suspended] =
        ["start_time", "end_time", "suspended_time"].map(|key| job[key].as_f64().unwrap());
    let elapsed: f64 = output(&cluster, "sacct -nPX -j1 -o elapsedraw")
        .parse()
        .unwrap();
    assert!(
        suspended >= 4.0 && (end - start - suspended - elapsed).abs() < 1.5,
        "{job}"
    );
    let of_step = output(&cluster, "sacct -nP -j1.0 -o elapsedraw | tail -n 1");
    assert!(
        of_step.parse::<f64>().unwrap() <= elapsed + 1.0,
        "{of_step}"
    );
}

#[test]
fn a_suspended_job_takes_no_signal_but_can_be_cancelled() {
    let cluster = start("");
    let id = cluster.submit("sh -c 'echo $$ >pid; exec sleep 1000'");
    let waiting = cluster.submit("-H true");
    let pid = await_pid(&cluster, "pid");
    cluster
        .run(&format!("suspend {waiting}"))
        .fails(1, &["is not running"]);
    cluster.shell(&format!("scontrol suspend {id}")).ok();
    await_stopped(pid, true);
    cluster
        .run(&format!("signal USR1 {id}"))
        .fails(1, &["running"]);
    assert!(
        cluster
            .shell("scancel -s USR1 1")
            .exits(1)
            .stderr
            .contains("Job is suspended")
    );
    cluster.run("cancel -t suspended").ok();
    assert_eq!(cluster.await_job_state(id, "cancelled")["signal"], 15);
    wait_until("the process to end", || !is_alive(pid));
    assert_eq!(cluster.job(waiting)["state"], "pending");
}

#[test]
#[ignore = "long"]
fn a_step_on_two_nodes_outlives_a_suspension_past_its_time_limit() {
    let cluster = Cluster::plan(2).cores(1).fresh().start();
    let step = "echo $$ >pid$BANYAN_RANK; until [ -e leave ]; do sleep 0.02; done";
    cluster.script(
        "job.sh",
        &format!("banyan run -t 30s sh -c '{step}' && banyan run true"),
    );
    cluster.run("batch -N 2 -o out job.sh").ok();
    let pids = ["pid0", "pid1"].map(|file| await_pid(&cluster, file));
    cluster.run("suspend 1").ok();
    pids.iter().for_each(|&pid| await_stopped(pid, true));
    // This is also longer than the agents inside the job wait for one another.
    std::thread::sleep(Duration::from_secs(70));
    cluster.run("resume 1").ok();
    std::thread::sleep(Duration::from_secs(5));
    cluster.write("leave", "");
    cluster.run("wait 1").ok();
    assert_eq!(cluster.read("out"), "");
}
