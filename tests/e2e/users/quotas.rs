//! What one user may store.

use banyan_tests::{Cluster, RunCaptured, TestUser, wait_until};

use super::{ADA, BOB, OPERATOR, multi_user_cluster, submit};

fn with_quota(line: &str) -> Option<Cluster> {
    let config = format!("operators = [{}]\n{line}", OPERATOR.uid);
    Cluster::plan(1).fresh().config(&config).start_for_users()
}

/// The use and the limit of a user's quota.
fn quota_usage(cluster: &Cluster, user: TestUser, quota: &str) -> (u64, Option<u64>) {
    let rows = user.run(cluster, "quota --json").json();
    let rows = rows.as_array().unwrap();
    assert!(rows.iter().all(|row| row["uid"] == user.uid));
    let row = rows.iter().find(|row| row["quota"] == quota).unwrap();
    (row["used"].as_u64().unwrap(), row["limit"].as_u64())
}

#[test]
fn all_quotas_are_on_by_default() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    for part in ["key_bytes", "value_bytes", "pins", "output_bytes"] {
        let (used, limit) = quota_usage(&cluster, ADA, &format!("max_user_{part}"));
        assert!(used == 0 && limit > Some(0), "{part}");
    }
}

#[test]
fn keys_stop_at_the_quota_of_their_user_alone_and_a_restart_forgets_nothing() {
    let Some(mut cluster) = with_quota("max_user_key_bytes = 300") else {
        return;
    };
    // Each counts 128 bytes, 11 for the user's prefix, and its own two.
    ADA.run(&cluster, "kvs put a 1").ok();
    ADA.run(&cluster, "kvs put b 1").ok();
    let needles = ["max_user_key_bytes is 300", "you use 282", "141 more"];
    ADA.run(&cluster, "kvs put c 1").fails(1, &needles);
    cluster.run("kvs gc").ok();
    cluster.restart(0);
    ADA.run(&cluster, "kvs put c 1").fails(1, &needles);
    ADA.run(&cluster, "kvs put b 2").ok();
    BOB.run(&cluster, "kvs put c 1").ok();
    cluster.run(&format!("kvs put c {}", "x".repeat(250))).ok();
    ADA.run(&cluster, "kvs rm a").ok();
    ADA.run(&cluster, "kvs put c 1").ok();
}

#[test]
fn an_upload_counts_before_it_is_committed() {
    let Some(cluster) = with_quota("max_user_value_bytes = '1M'\nmax_user_pins = 2") else {
        return;
    };
    let endless = ["-c", "yes | banyan kvs put endless -"];
    let upload = ADA.command(&cluster, "sh").args(endless).run();
    upload.fails(
        1,
        &[
            "max_user_value_bytes is 1048576",
            "you use 0, and this needs at least 1290240 more",
        ],
    );
    // What was refused is given back at once.
    assert_eq!(quota_usage(&cluster, ADA, "max_user_value_bytes").0, 0);

    let stalled =
        "(head -c 300000 /dev/zero; until [ -e go ]; do sleep 0.1; done) | banyan kvs put $0 -";
    let uploads = ["a", "b"].map(|key| {
        ADA.command(&cluster, "sh")
            .args(["-c", stalled, key])
            .start()
    });
    wait_until("two pins", || {
        quota_usage(&cluster, ADA, "max_user_pins").0 == 2
    });
    cluster.write("large", "x".repeat(300_000));
    ADA.run(&cluster, "kvs put c --file large")
        .fails(1, &["max_user_pins is 2", "you use 2"]);
    BOB.run(&cluster, "kvs put c --file large").ok();
    cluster.write("go", "");
    for upload in uploads {
        upload.finish().ok();
    }
    assert_eq!(
        quota_usage(&cluster, ADA, "max_user_value_bytes").0,
        600_000
    );
}

#[test]
fn output_past_the_quota_is_cut_and_says_so_until_some_is_deleted() {
    let Some(cluster) = with_quota("max_user_output_bytes = '300K'") else {
        return;
    };
    let whole = cluster.shell("seq 40000").ok();
    let print = |user| submit(&cluster, user, "--wait seq 40000");
    let (first, second, others) = (print(ADA), print(ADA), print(BOB));
    assert_eq!(ADA.run(&cluster, &format!("logs {first}")).ok(), whole);
    assert_eq!(BOB.run(&cluster, &format!("logs {others}")).ok(), whole);
    let cut = ADA.run(&cluster, &format!("logs {second}")).exits(0);
    let cause = "max_user_output_bytes was 307200, and its owner used";
    assert!(
        cut.stdout.len() < 100_000 && cut.stderr.contains(cause),
        "{}",
        cut.stderr
    );
    let shown = ADA.run(&cluster, &format!("show {second}")).ok();
    assert!(
        shown.contains("output_cut") && shown.contains(cause),
        "{shown}"
    );
    assert!(quota_usage(&cluster, ADA, "max_user_output_bytes").0 <= 300 << 10);

    for user in [BOB, OPERATOR] {
        for selection in [first.to_string(), format!("--user {}", ADA.uid)] {
            user.run(&cluster, &format!("logs --delete {selection}"))
                .fails(1, &["permission denied"]);
        }
    }
    ADA.run(&cluster, &format!("logs --delete {first}")).ok();
    let deleted = ADA.run(&cluster, &format!("logs {first}")).exits(0);
    let notice = format!("{} bytes of the output of job {first}", whole.len());
    assert!(deleted.stdout.is_empty() && deleted.stderr.contains(&notice));
    assert!(deleted.stderr.contains("deleted"));
    // The cut job may have taken all that the first had left, and the same output may weigh a little more.
    let third = submit(&cluster, ADA, "--wait seq 30000");
    assert_eq!(
        ADA.run(&cluster, &format!("logs {third}")).ok(),
        cluster.shell("seq 30000").ok()
    );

    ADA.run(&cluster, "logs --delete --all").ok();
    assert_eq!(quota_usage(&cluster, ADA, "max_user_output_bytes").0, 0);
    assert_eq!(BOB.run(&cluster, &format!("logs {others}")).ok(), whole);
    cluster.run(&format!("logs --delete -u {}", BOB.uid)).ok();
    assert_eq!(quota_usage(&cluster, BOB, "max_user_output_bytes").0, 0);
}
