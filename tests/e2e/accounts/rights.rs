//! Coordinators, operators, and groups in the configuration.

use banyan_tests::{Cluster, RunCaptured};

use super::{ADA, BOB, EVE, association, run_all, with_accounts};

#[test]
fn a_coordinator_manages_what_is_below_the_account_and_an_operator_everything() {
    let Some(cluster) = with_accounts("") else {
        return;
    };
    let appoint = "account set physics --add-coordinator 61001 job_cpus=2";
    run_all(&cluster, &[appoint, "qos add high"]);
    for command in [
        "account add theory --under physics",
        "account add theory -u 61003,61001 job_cpus=1",
        "account user --default-account theory",
    ] {
        ADA.run(&cluster, command).ok();
    }
    assert_eq!(
        ADA.run(&cluster, "account user --json").json()["default_account"],
        "theory"
    );
    EVE.run(&cluster, "run true").ok();
    for (user, command) in [
        (ADA, "account set physics job_cpus=4"),
        (ADA, "account set theory job_cpus=4"),
        (ADA, "account set theory --grant-qos high"),
        (ADA, "account add biology -u 61003"),
        (ADA, "qos set high --priority 1"),
        (BOB, "account remove theory -u 61003"),
        (BOB, "account user --operator yes"),
    ] {
        user.run(&cluster, command).fails(1, &["only "]);
    }
    cluster.run("account user 61002 --operator yes").ok();
    BOB.run(&cluster, "account set theory job_cpus=4").ok();
    assert_eq!(association(&cluster, "theory")["limits"]["job_cpus"], 4);
    cluster
        .run("account set physics --remove-coordinator 61001")
        .ok();
    ADA.run(&cluster, "account remove theory -u 61003")
        .fails(1, &["only "]);
}

#[test]
fn groups_make_operators_and_open_partitions_and_an_unknown_one_stops_no_agent() {
    let config = |groups: &str| {
        format!("operators = [{groups}]\n[[partition]]\nname = 'all'\nallow_groups = '61102'")
    };
    let plan = Cluster::plan(1).fresh();
    let plan = plan.config(&config("'@61101', '@root', '@no-such-group'"));
    let Some(mut cluster) = plan.start_for_users() else {
        return;
    };
    let operate_in_group_root = |cluster: &Cluster| {
        let words = "--reuid=61003 --regid=61003 --groups=0 banyan queue start".split(' ');
        cluster.command("setpriv").args(words).run().ok();
    };
    operate_in_group_root(&cluster);
    assert!(
        cluster
            .run("doctor")
            .exits(1)
            .text()
            .contains("did not find the group no-such-group")
    );
    cluster.write("shown.toml", cluster.run("config show").ok());
    for command in ["config check shown.toml", "config apply shown.toml"] {
        cluster
            .run(command)
            .fails(1, &["no group \"no-such-group\""]);
    }
    cluster.write("mended.toml", config("'@61101', '@root'"));
    cluster.run("config apply mended.toml").ok();
    cluster.restart(0);
    assert!(!cluster.run("doctor").text().contains("no-such-group"));
    operate_in_group_root(&cluster);

    BOB.run(&cluster, "run true").ok();
    ADA.run(&cluster, "submit true")
        .fails(1, &["only for the groups"]);
    BOB.run(&cluster, "account add physics")
        .fails(1, &["only an operator"]);
    let hint = "`banyan account add physics -u 61001`";
    ADA.run(&cluster, "account add physics").fails(0, &[hint]);
}
