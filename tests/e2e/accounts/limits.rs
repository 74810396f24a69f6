//! Limits hold however a job comes into the queue, or back into it.

use banyan_tests::{Cluster, wait_for, wait_until};

use super::{ADA, BOB, EVE, association, await_reason, run_all, submit, with_accounts};

#[test]
fn a_job_beyond_a_limit_is_refused_on_every_path() {
    let Some(cluster) = with_accounts("") else {
        return;
    };
    run_all(
        &cluster,
        &[
            "account set physics job_cpus=2 job_wall=1h user_submitted=3",
            "account add biology -u 61001",
            "qos add high",
        ],
    );
    let held = submit(&cluster, ADA, "--hold true");
    assert_eq!(cluster.job(held)["time_limit"], 3600.0);
    let large = submit(&cluster, ADA, "--hold -A biology -n 3 -t 5 true");
    let too_large = "job_cpus=2 of account \"physics\"";
    for (user, command, needle) in [
        (EVE, "submit true", "has no account"),
        (BOB, "submit -A physics true", "no member"),
        (ADA, "submit -q high true", "may not use QOS"),
        (ADA, "submit -n 3 true", too_large),
        (ADA, "run -n 3 true", too_large),
        (ADA, "submit --array 1-3 true", "user_submitted=3"),
        (ADA, "cron add @daily -n 3 true", too_large),
        (ADA, &format!("update {held} -n 3"), too_large),
        (ADA, &format!("update {held} -t 2h"), "job_wall=1h"),
        (ADA, &format!("update {large} -A physics"), too_large),
    ] {
        let refused = user.run(&cluster, command);
        assert!(
            refused.status != 0 && refused.stderr.contains(needle),
            "{command}: {}",
            refused.stderr
        );
    }
    assert_eq!(cluster.list("jobs --all").len(), 2);

    // An entry that was within the limits when it was added meets them again each time that it fires.
    ADA.run(&cluster, "cron add '@every 1s' -n 2 true").ok();
    cluster.run("account set physics job_cpus=1").ok();
    wait_until("the entry to be refused", || {
        let reason = &cluster.list("cron")[0]["reason"];
        reason
            .as_str()
            .is_some_and(|text| text.contains("job_cpus=1"))
    });
}

#[test]
fn a_job_waits_for_a_limit_after_a_requeue_and_a_restart_too() {
    let Some(mut cluster) = with_accounts("") else {
        return;
    };
    cluster.run("account set physics group_cpus=2").ok();
    let first = submit(&cluster, ADA, "-n 2 sleep 600");
    cluster.await_job_state(first, "running");
    let second = submit(&cluster, ADA, "true");
    let reason = "group_cpus=2 of account \"physics\": 2 in use, and the job needs 1";
    await_reason(&cluster, second, reason);
    BOB.run(&cluster, "run -n 2 true").ok();
    cluster.restart(0);
    await_reason(&cluster, second, reason);
    assert_eq!(association(&cluster, "physics")["used"]["group_cpus"], 2);

    cluster.run("account set physics group_cpus=1").ok();
    ADA.run(&cluster, &format!("requeue {first}")).ok();
    cluster.await_job_state(second, "completed");
    await_reason(&cluster, first, "group_cpus=1");
    cluster.run("account set physics group_cpus=none").ok();
    cluster.await_job_state(first, "running");
}

#[test]
fn short_jobs_on_a_node_that_is_prefilled_run_one_at_a_time() {
    let Some(cluster) = with_accounts("") else {
        return;
    };
    cluster.run("account set physics group_jobs=1").ok();
    cluster.script("alone", "mkdir lock && sleep 0.01 && rmdir lock");
    cluster.run("queue stop").ok();
    // Bob's jobs end so quickly that the node is prefilled, and Ada's wait among them.
    for _ in 0..4 {
        submit(&cluster, BOB, "--array 1-60 true");
        submit(&cluster, ADA, "--array 1-10 ./alone");
    }
    cluster.run("queue start --wait").ok();
    let jobs = cluster.list("jobs --all -A physics");
    assert_eq!(jobs.len(), 40);
    assert!(
        jobs.iter().all(|job| job["state"] == "completed"),
        "{jobs:?}"
    );
}

#[test]
fn a_spent_budget_stops_a_job_and_stays_spent_until_it_is_reset() {
    let Some(mut cluster) = with_accounts("[sched]\nfair_share_interval = '1s'") else {
        return;
    };
    cluster
        .run("account set physics group_cpu_minutes=0.05")
        .ok();
    let endless = submit(&cluster, ADA, "-n 4 sleep 600");
    cluster.await_job_state(endless, "timeout");
    cluster.await_idle();
    let spent = association(&cluster, "physics");
    assert!(spent["used"]["group_cpu_minutes"].as_f64() >= Some(0.05));
    assert_eq!(spent["balance"]["group_cpu_minutes"], 0);

    cluster.restart(0);
    assert!(cluster.list("account").contains(&spent));
    let next = submit(&cluster, ADA, "true");
    await_reason(&cluster, next, "nothing is left");
    ADA.run(&cluster, "account reset physics")
        .fails(1, &["only an operator"]);
    cluster.run("account reset physics").ok();
    cluster.await_job_state(next, "completed");
}

#[test]
fn a_job_from_a_parent_meets_the_limits_of_the_child() {
    let start = |cores| Cluster::plan(1).cores(cores).fresh().start();
    let (parent, child) = (start(0), start(2));
    child.run("account add guests").ok();
    child.run("account set root group_jobs=0").ok();
    if !nix::unistd::geteuid().is_root() {
        let add = format!("account add guests -u {}", nix::unistd::geteuid());
        child.run(&add).ok();
    }
    parent.accept_child("east", &child);
    let id = parent.submit("true");
    let lent = wait_for("the job to reach the child", || {
        child.list("jobs").first()?["id"].as_u64()
    });
    await_reason(&child, lent, "group_jobs=0");
    child.run("account set root group_jobs=none").ok();
    parent.await_job_state(id, "completed");
}
