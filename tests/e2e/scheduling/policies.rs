//! Which job starts next.

use banyan_tests::{Cluster, wait_until};

use super::{await_reason, cancel_and_wait, cluster, ids, occupy};

/// Takes one of two cores for an hour, and queues a job that needs both.
fn with_blocked_job(policy: &str) -> (Cluster, u64, u64) {
    let cluster = cluster(1, &format!("[sched]\npolicy = '{policy}'"));
    let holder = occupy(&cluster, "-t 1h");
    let wide = cluster.submit("-n 2 -t 1h true");
    (cluster, holder, wide)
}

#[test]
fn easy_lets_a_job_pass_only_if_it_delays_nothing() {
    let (cluster, holder, wide) = with_blocked_job("easy");
    let long = cluster.submit("-t 2h true");
    cluster.submit("--wait -t 10 true");
    assert_eq!(ids(&cluster, "jobs --start"), [wide, long]);
    let time = |id, key: &str| cluster.job(id)[key].as_f64().unwrap();
    let delay = time(wide, "estimated_start") - time(holder, "start_time");
    assert!((3500.0..3700.0).contains(&delay), "{delay}");
    assert!(cluster.run("jobs --start").ok().contains("START"));

    let before = ids(&cluster, "jobs --all");
    for command in ["run", "submit"] {
        let trial = cluster.run(&format!("{command} --test-only -t 10 true"));
        assert_eq!(trial.stdout, b"");
        trial.fails(0, &["would start at", "1 task"]);
    }
    assert_eq!(ids(&cluster, "jobs --all"), before);

    cancel_and_wait(&cluster, holder);
    cluster.run(&format!("wait {wide} {long}")).ok();
    assert!(time(wide, "start_time") < time(long, "start_time"));
}

#[test]
fn fcfs_lets_no_job_pass() {
    let (cluster, holder, wide) = with_blocked_job("fcfs");
    let short = cluster.submit("-t 10 true");
    await_reason(&cluster, short, "behind");
    cancel_and_wait(&cluster, holder);
    cluster.run(&format!("wait {wide} {short}")).ok();
    let time = |id, key: &str| cluster.job(id)[key].as_f64().unwrap();
    assert!(time(wide, "end_time") <= time(short, "start_time"));
}

#[test]
fn a_stopped_queue_starts_again_in_order_of_priority() {
    let cluster = cluster(1, "");
    cluster.run("queue stop --wait").ok();
    let jobs = ["--nice", "--nice=10", "", "--nice=-10"];
    let jobs = jobs
        .map(|nice| cluster.submit(&format!("-c 2 {nice} --wrap 'echo $BANYAN_JOB_ID >>order'")));
    await_reason(&cluster, jobs[0], "stopped");
    cluster.run(&format!("update {} --nice -20", jobs[1])).ok();
    cluster.run("queue start --wait").ok();
    let order = [1, 3, 2, 0].map(|at| format!("{}\n", jobs[at]));
    assert_eq!(cluster.read("order"), order.concat());
}

#[test]
fn a_user_has_only_so_many_jobs() {
    let cluster = cluster(1, "[sched]\nmax_user_jobs = 2\nmax_user_running = 1");
    let first = occupy(&cluster, "");
    cluster
        .run("submit -a 1-2 true")
        .fails(1, &["at most 2 jobs"]);
    let second = cluster.submit("true");
    await_reason(&cluster, second, "limit of 1");
    cluster.run("submit true").fails(1, &["at most 2 jobs"]);
    cancel_and_wait(&cluster, first);
    cluster.run(&format!("wait {second}")).ok();
}

#[test]
fn an_array_runs_only_as_many_as_its_throttle_allows() {
    let cluster = cluster(1, "");
    let array = cluster.submit("-a 1-3%1 sleep 1000");
    let members = ids(&cluster, "jobs");
    cluster.await_job_state(members[0], "running");
    await_reason(&cluster, members[1], "1 member at a time");
    cluster.run(&format!("update {array} --throttle 2")).ok();
    cluster.await_job_state(members[1], "running");
    assert_eq!(ids(&cluster, "jobs -t PD"), members[2..]);
}

#[test]
fn ended_jobs_are_forgotten_after_the_retention() {
    let cluster = cluster(1, "[sched]\nretention = '200ms'");
    let held = cluster.submit("--hold true");
    let id = cluster.submit("true");
    wait_until("the job to be forgotten", || {
        ids(&cluster, "jobs --all") == [held]
    });
    cluster.run(&format!("show {id}")).fails(1, &["no job"]);
}
