//! Deferring, changing, finding and ending jobs.

use serde_json::json;

use super::{await_reason, cancel_and_wait, cluster, ids, occupy};

#[test]
fn a_job_waits_for_the_jobs_that_it_depends_on() {
    let cluster = cluster(1, "");
    let first = cluster.submit("--hold false");
    let after = |kind: &str| cluster.submit(&format!("-d {kind}:{first} true"));
    let kinds = ["after", "afterany", "afternotok", "afterok"];
    let early = kinds.map(after);
    await_reason(&cluster, early[1], &format!("afterany:{first}"));
    cluster.run(&format!("release {first}")).ok();
    cluster.run(&format!("wait {first}")).exits(1);
    for jobs in [early, kinds.map(after)] {
        for id in &jobs[..3] {
            cluster.await_job_state(*id, "completed");
        }
        cluster
            .run(&format!("wait {}", jobs[3]))
            .fails(125, &["afterok"]);
        assert_eq!(cluster.job(jobs[3])["cause"], "dependency");
    }
    cluster.run("submit -d afterok:999 true").fails(1, &["999"]);
}

#[test]
fn a_job_does_not_start_before_its_time() {
    let cluster = cluster(1, "");
    let later = cluster.submit("--begin now+1day true");
    await_reason(&cluster, later, "begin");
    let begin = cluster.run(&format!("show --json {later}")).json()["begin"]
        .as_f64()
        .unwrap();
    let soon = begin - 86_400.0 + 1.0;
    cluster.run(&format!("update {later} --begin {soon}")).ok();
    let job = cluster.await_job_state(later, "completed");
    assert!(job["start_time"].as_f64().unwrap() >= soon - 0.001);
}

#[test]
fn a_pending_job_is_held_changed_and_released() {
    let cluster = cluster(2, "");
    let holder = occupy(&cluster, "-n 4");
    let id = cluster.submit("-w n0 printenv BANYAN_NODE BANYAN_JOB_NAME");
    cluster.run(&format!("hold {id}")).ok();
    cancel_and_wait(&cluster, holder);
    await_reason(&cluster, id, "held");
    assert_eq!(cluster.job(id)["held"], true);
    cluster
        .run(&format!("update {id} -N 3"))
        .fails(1, &["3 nodes", "2"]);
    cluster
        .run(&format!("update {id} -J new -w '' -x n0 -t 5"))
        .ok();
    cluster.run(&format!("release {id}")).ok();
    assert_eq!(cluster.run(&format!("logs -f {id}")).ok(), "n1\nnew\n");
    assert_eq!(cluster.job(id)["time_limit"], 300.0);
}

#[test]
fn a_running_jobs_limit_is_read_and_changed() {
    let cluster = cluster(1, "");
    assert_eq!(cluster.run("run banyan timeleft").ok(), "unlimited\n");
    let seconds = |command: &str| cluster.run(command).ok().trim().parse::<u32>().unwrap();
    assert!((3000..=3600).contains(&seconds("run -t 1h banyan timeleft")));

    let id = occupy(&cluster, "-t 1h");
    cluster.run(&format!("update {id} -t +90")).ok();
    cluster.run(&format!("update {id} -t -30")).ok();
    assert_eq!(cluster.job(id)["time_limit"], 7200.0);
    assert!((6600..=7200).contains(&seconds(&format!("timeleft {id}"))));
    cluster
        .run(&format!("update {id} -t -3h"))
        .fails(1, &["only 2h"]);
    cluster
        .run(&format!("update {id} -n 2"))
        .fails(1, &["pending"]);
    cluster.run(&format!("update {id} -t 1ms")).ok();
    cluster.run(&format!("wait {id}")).exits(124);
    assert_eq!(seconds(&format!("timeleft {id}")), 0);
}

#[test]
fn filters_choose_what_is_listed_and_cancelled() {
    let cluster = cluster(1, "");
    let (good, bad) = (cluster.submit("-W -J a true"), cluster.submit("-J b false"));
    let ended = cluster.await_job_state(bad, "failed")["end_time"]
        .as_f64()
        .unwrap();
    let running = occupy(&cluster, "-J a");
    let held = ["a", "b,c"].map(|name| cluster.submit(&format!("-H -J {name} true")));
    let submitted = cluster.job(bad)["submit_time"].as_f64().unwrap();
    for (filter, expected) in [
        ("--me", &[running, held[0], held[1]][..]),
        ("-u nobody", &[]),
        ("-n a", &[running, held[0]]),
        ("-n b,c --all", &[bad, held[1]]),
        ("-t completed,F", &[good, bad]),
        ("--states all -n a", &[good, running, held[0]]),
        ("--since now-1hour -n b", &[bad]),
        (
            &format!("--since {}", ended + 0.001),
            &[running, held[0], held[1]],
        ),
        (&format!("--until {}", submitted + 0.0001), &[good, bad]),
    ] {
        assert_eq!(
            ids(&cluster, &format!("jobs {filter}")),
            expected,
            "{filter}"
        );
    }
    cluster.run("cancel -u nobody").ok();
    cluster.run("cancel -n a -t pending").ok();
    assert_eq!(ids(&cluster, "jobs"), [running, held[1]]);
    cluster.run("cancel --me").ok();
    cluster.await_job_state(running, "cancelled");
    assert_eq!(
        json!(ids(&cluster, "jobs -t CA")),
        json!([running, held[0], held[1]])
    );
}

#[test]
fn an_id_in_the_wrong_state_is_named_and_the_others_are_changed() {
    let cluster = cluster(1, "");
    let running = cluster.submit("sleep 1000");
    cluster.await_job_state(running, "running");
    let array = cluster.submit("--hold -a 4-5 true");
    let skips = |command: &str, message: String| {
        let output = cluster.run(&format!("{command} {running} {array} {array}_5"));
        output.fails(1, &[&message]);
    };
    skips("hold", format!("not pending: {running}\n"));
    skips("signal CONT", format!("not running: {array} {array}_5\n"));
    skips(
        "update --nice 1 --comment new",
        format!("not pending: {running}\n"),
    );
    let comments = |job: &serde_json::Value| job["comment"] == "new";
    assert_eq!(cluster.list("jobs").into_iter().filter(comments).count(), 2);
    cluster
        .run(&format!("update {running} {array} -J both"))
        .ok();
    let nameless = cluster.run(&format!("update {running} -J '' --comment other"));
    nameless.fails(2, &["a job's name cannot be empty"]);
    assert_eq!(cluster.job(running)["name"], "both");
}
