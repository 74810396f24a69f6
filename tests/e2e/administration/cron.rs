//! `cron`.

use banyan_api::Client;
use banyan_api::cron::CronChange;
use banyan_api::message::{Change, Request};
use banyan_sched::{CronSchedule, Submission};
use banyan_tests::{Cluster, RunCaptured, wait_until};

#[test]
fn an_entry_fires_once_each_time_across_a_move_and_a_failover() {
    let mut cluster = Cluster::plan(4).fresh().start();
    let id = cluster
        .run("cron add '@every 2s' -J tick -w n3 sh -c 'echo $BANYAN_JOB_ID >>ticks'")
        .ok();
    let await_more = |cluster: &Cluster| {
        let count = || cluster.read("ticks").lines().count();
        let before = count();
        wait_until("two more firings", || count() >= before + 2);
    };
    await_more(&cluster);
    let leader = cluster.leader();
    cluster.run("service move cron n3").ok();
    cluster.kill(leader);
    await_more(&cluster);
    cluster.run(&format!("cron rm {id}")).ok();
    cluster.run("wait --all").ok();
    let jobs = cluster.list("jobs --all");
    let periods = jobs
        .iter()
        .map(|job| job["submit_time"].as_f64().unwrap() as u64 / 2);
    assert!(periods.is_sorted_by(|a, b| a < b), "{jobs:?}");
    assert_eq!(cluster.read("ticks").lines().count(), jobs.len());
    assert!(cluster.list("cron list").is_empty());
}

#[test]
fn an_entry_waits_for_its_last_job_and_keeps_its_users_zone() {
    let cluster = Cluster::up(1);
    cluster.run("cron add '@every 1s' sleep 1000").ok();
    wait_until("a skipped firing", || {
        cluster.list("cron")[0]["skipped"].as_u64() > Some(0)
    });
    assert_eq!(cluster.list("jobs").len(), 1);
    assert!(cluster.run("cron").ok().contains("job 1 had not ended"));
    cluster
        .banyan("cron add '30 9 * * *' true")
        .env("TZ", "Asia/Kolkata")
        .run()
        .ok();
    assert_eq!(
        cluster.list("cron")[1]["next_time"].as_f64().unwrap() % 86_400.0,
        4.0 * 3600.0
    );
    cluster
        .run("cron add '61 * * * *' true")
        .fails(2, &["schedule"]);
    cluster
        .run("cron add @daily --wait true")
        .fails(2, &["--wait"]);
    cluster
        .run("cron add @daily -N9 true")
        .fails(1, &["9 nodes"]);
    cluster.run("cron rm 9").fails(1, &["no entry 9"]);
}

#[test]
fn a_schedule_is_read_as_a_crontab_reads_it() {
    let cluster = Cluster::plan(1).fresh().start();
    let add = |pattern: &str| {
        cluster
            .banyan(&format!("cron add '{pattern}' true"))
            .env("TZ", "UTC0")
            .run()
    };
    add("0 2 * * * *").fails(2, &["5 fields"]);
    for weekday in 0..7 {
        add(&format!("0 0 */2 * {weekday}")).ok();
    }
    for (weekday, entry) in cluster.list("cron").iter().enumerate() {
        let day = entry["next_time"].as_f64().unwrap() as usize / 86_400;
        // 1970 began on a Thursday.
        assert_eq!((day + 4) % 7, weekday, "{entry}");
    }
}

#[tokio::test]
async fn the_instance_too_refuses_a_field_for_seconds() {
    let cluster = Cluster::plan(1).fresh().start();
    let schedule = CronSchedule {
        pattern: "0 2 * * * *".into(),
        zone: "UTC0".into(),
    };
    let mut job = Submission::default();
    (job.spec.process.command, job.spec.process.directory) = (vec!["true".into()], "/".into());
    let add = Request::Change(Change::Cron(CronChange::Add(schedule, Box::new(job))));
    let refusal = Client::new(cluster.socket(0)).call(add).await.unwrap_err();
    assert!(refusal.to_string().contains("5 fields"), "{refusal}");
}
