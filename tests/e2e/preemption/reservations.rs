//! `reservation`, and its spelling in `scontrol`.

use banyan_tests::Cluster;
use serde_json::json;

use super::{UNTIL_GO, await_reason, output, start};

#[test]
fn a_reservation_keeps_its_node_for_its_jobs_across_a_restart() {
    let mut cluster = start("");
    let uid = output(&cluster, "id -u");
    cluster
        .run(&format!(
            "reservation create course --start now+1hour -t 2h -N 1 -u {uid}"
        ))
        .ok();
    let long = cluster.submit("-t 2h true");
    await_reason(
        &cluster,
        long,
        "reservation \"course\" to end; with a time limit of",
    );
    let inside = cluster.submit(&format!("--reservation course {UNTIL_GO}"));
    await_reason(&cluster, inside, "for its reservation \"course\" to begin");
    cluster.run("run -t 30 true").ok();
    cluster
        .run(&format!(
            "reservation create late --start now+2hours -t 5 -w n0 -u {uid}"
        ))
        .fails(1, &["overlap the reservation \"course\" on n0"]);

    let listed = cluster.list("reservation");
    cluster.restart(0);
    cluster.await_up(1);
    assert_eq!(cluster.list("reservation"), listed);
    cluster.run("reservation update course --start now").ok();
    let job = cluster.await_job_state(inside, "running");
    assert_eq!(job["reservation"], "course");
    assert!(
        (7000.0..=7200.0).contains(&job["time_limit"].as_f64().unwrap()),
        "{job}"
    );
    assert_eq!(cluster.node(0)["reservations"], json!(["course"]));
    assert_eq!(
        output(&cluster, "squeue -hR course -o '%i %v'; sinfo -ho %i"),
        "2 course\ncourse"
    );
    cluster
        .run("reservation delete course")
        .fails(1, &["job 2 runs in"]);
    cluster.shell("scancel -R course").ok();
    cluster.await_job_state(inside, "cancelled");
    assert_eq!(
        output(&cluster, "sacct -nPX -j2 -o reservation; sinfo -ho %t"),
        "course\nresv"
    );
    assert_eq!(cluster.job(long)["state"], "pending");
    cluster.run("reservation delete course").ok();
    cluster.await_job_state(long, "completed");
}

#[test]
fn maintenance_keeps_jobs_waiting_until_it_ends() {
    let cluster = start("");
    cluster
        .run("reservation create work -t unlimited -N all --maintenance")
        .ok();
    let id = cluster.submit("true");
    assert_eq!(
        output(&cluster, "squeue -ho %r; sinfo -ho %t"),
        "ReqNodeNotAvail,_Reserved_for_maintenance\nmaint"
    );
    assert_eq!(cluster.list("nodes -s")[0]["state"], "maintenance");
    cluster.run("reservation update work --end now+3").ok();
    cluster.await_job_state(id, "completed");
    assert!(cluster.list("reservation").is_empty());
}

#[test]
fn both_spellings_change_only_what_they_are_given() {
    let cluster = Cluster::plan(2)
        .cores(4)
        .fresh()
        .config("licenses.matlab = 5")
        .start();
    cluster.run("slurm link bin").ok();
    let create = "export TZ=UTC; scontrol create reservation StartTime=2040-01-07T08:00 Duration=60 Users=7,8 \
        TRES=cpu=6,license/matlab=2 Flags=WEEKDAY,MAGNETIC";
    assert_eq!(output(&cluster, create), "Reservation created: 7_1");
    cluster.shell("scontrol update ReservationName=7_1 Users-=7 Users+=9 Flags=STATIC_ALLOC Flags-=MAGNETIC").ok();
    // 7 January 2040 is a Saturday, so the first span is on the Monday after.
    let monday = 2_209_708_800.0;
    let mut expected = json!([{
        "name": "7_1", "active": false, "start_time": monday, "end_time": monday + 3600.0, "duration": 3600.0,
        "repeat": "weekdays", "nodes": 2, "nodelist": ["n0", "n1"], "cores": 6, "cores_per_node": 3,
        "partition": null, "constraint": null, "licenses": {"matlab": 2}, "users": ["8", "9"], "accounts": [],
        "maintenance": false, "automatic": false, "ignore_jobs": false, "static": true,
    }]);
    assert_eq!(cluster.run("reservation --json").json(), expected);
    expected[0]["static"] = false.into();
    assert_eq!(
        cluster
            .run("reservation update 7_1 --static=false --json")
            .json(),
        expected
    );

    for (arguments, status, needle) in [
        ("create x -N 1 -u 7", 2, "give --duration or --end"),
        ("create x -t 0 -N 1 -u 7", 2, "at least a second"),
        (
            "create x --start now+1hour --end now+5 -N 1 -u 7",
            2,
            "end before it begins",
        ),
        ("create x -t 5 -N 1 -w n0 -u 7", 2, "cannot be used with"),
        ("create x -t 5 -N 1 --users=-7", 2, "who may not"),
        ("create x -t 5 -N 1", 1, "needs users or accounts"),
        ("create x -t 5 -u 7", 1, "needs nodes, cores or licences"),
        ("create x -t 5 -w n9 -u 7", 1, "no node \"n9\""),
        ("create x -t 5 -N 3 -u 7", 1, "needs 3 nodes"),
        ("create x -t 5 -L matlab:6 -u 7", 1, "only 5 of the licence"),
        ("create x -t 5 -N 1 -A nobody", 1, "no account"),
        (
            "create x -t 2h --repeat hourly -N 1 -u 7",
            1,
            "before it begins again",
        ),
        ("create 'a b' -t 5 -N 1 -u 7", 1, "name has 1 to 64"),
        ("create 7_1 -t 5 -N 1 -u 7", 1, "already"),
        ("update x -t 5", 1, "no reservation \"x\""),
        ("delete x", 1, "no reservation \"x\""),
    ] {
        cluster
            .run(&format!("reservation {arguments}"))
            .fails(status, &[needle]);
    }
    for (words, needle) in [
        ("Flags=FLEX", "the reservation flag FLEX is not supported"),
        ("Flags=OVERLAP", "OVERLAP without MAINT"),
        ("Flags=DAILY,WEEKLY", "only one way"),
        ("Groups=wheel", "not supported: Groups=wheel"),
        ("NodeCnt=2 CoreCnt=3", "divide evenly"),
        ("TRES=gres/gpu=1", "only cpu, node and license"),
    ] {
        let stderr = cluster
            .shell(&format!("scontrol update reservation=7_1 {words}"))
            .exits(1)
            .stderr;
        assert!(stderr.contains(needle), "{words}: {stderr}");
    }
    assert_eq!(cluster.run("reservation --json").json(), expected);
}
