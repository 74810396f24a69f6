//! `banyan usage` and `sreport`, which report the same totals.

use banyan_tests::{Cluster, wait_until};
use serde_json::Value;

use super::{assert_error, output, start};

/// A period that has the whole test, even at the end of a day or a month.
const PERIOD: &str = "start=now-2hours end=now+2hours";

#[test]
fn reports_agree_with_each_other_and_follow_the_tree() {
    let cluster = start(Cluster::plan(1).cores(4));
    let usage = |options: &str| cluster.list(&format!("usage --since now-1h {options}"));
    let cpu_seconds = |row: &Value| row["cpu_seconds"].as_f64().unwrap();
    // Usage is recorded from the first entry of the log after the instance has reached cluster version 2.
    wait_until("usage to be recorded", || {
        cluster.run("queue start").ok();
        usage("--machine").iter().any(|row| cpu_seconds(row) > 0.0)
    });
    cluster.run("run -J =name --wckey =1+1 sleep 0.1").ok();
    for edit in ["add science", "add physics --under science", "add art"] {
        cluster.run(&format!("account {edit}")).ok();
    }
    let me = output(&cluster, "id -un").trim().to_owned();
    for account in ["physics", "art"] {
        cluster.run(&format!("account add {account} -u {me}")).ok();
    }
    cluster.run("run -A art true").ok();
    // However long the other jobs have taken, physics gets more CPU time than all of them.
    let others = cpu_seconds(&usage("")[0]);
    (cluster.run(&format!(
        "run -A physics -n 3 sleep {:.3}",
        others / 3.0 + 0.1
    )))
    .ok();

    let column = |options: &str, key: &str| -> Value {
        Value::from_iter(usage(options).iter().map(|row| row[key].clone()))
    };
    let text = |options, key| column(options, key).to_string().replace('"', "");
    assert_eq!(text("--me", "user"), format!("[{me}]"));
    assert_eq!(
        text("--by account", "account"),
        "[root,null,art,science,physics]"
    );
    assert_eq!(
        text("--by account", "parent"),
        "[null,root,root,root,science]"
    );
    assert_eq!(text("--by account", "attempts"), "[0,1,1,0,1]");
    assert_eq!(text("--by account --cumulative", "attempts"), "[3,1,1,1,1]");
    let tree = cluster.run("usage --since now-1h --by account").ok();
    let names = Vec::from_iter(tree.lines().skip(2).map(|line| line[..11].trim_end()));
    assert_eq!(names, ["root", "  -", "  art", "  science", "    physics"]);
    let csv = cluster.run("usage --since now-1h --by account --csv").ok();
    assert!(csv.starts_with("account,parent,attempts,") && csv.contains("\nphysics,science,1,"));
    for (option, noun) in [
        ("-A", "account"),
        ("-u", "user"),
        ("-q", "QOS"),
        ("-p", "partition"),
    ] {
        let message = format!("there is no {noun} \"nosuch\"");
        (cluster.run(&format!("usage {option} nosuch"))).fails(1, &[&message]);
    }
    assert!(
        cluster
            .list("usage --until 2020-02-01 -A Art -q normal -p all --me")
            .is_empty()
    );
    assert_eq!(text("--by size,qos -A Science", "size"), "[3]");
    assert_eq!(text("--by size -u nobody", "size"), "[]");
    assert_eq!(text("--by size --wckey =1+1", "size"), "[1]");
    let top = &usage("--by account --top 1")[..];
    assert!(matches!(top, [row] if row["account"] == "physics"));
    assert!(cpu_seconds(&top[0]) > others);
    let machine = column("--machine", "cpu_seconds");
    assert_eq!(machine[0], usage("")[0]["cpu_seconds"]);
    let seconds = |part: usize| machine[part].as_f64().unwrap();
    assert!(((0..5).map(seconds).sum::<f64>() - seconds(5)).abs() < 1e-6);

    let csv = cluster.run("usage --since now-1h --by wckey --csv").ok();
    assert!(csv.starts_with("wckey,attempts,job_seconds,") && csv.contains("\n'=1+1,1,"));
    assert!(cluster.run("jobs -a --csv").ok().contains("\n1,'=name,"));
    let table = cluster.run("usage --until 2020-02-01 --machine").ok();
    assert!(table.starts_with("From 2020-01-01T00:00:00 until 2020-02-01T00:00:00\nSTATE"));
    (cluster.run("usage --since now --until now-1h")).fails(2, &["--until is earlier"]);
    (cluster.run("usage --since 2999-01-01")).fails(2, &["--since is in the future"]);
    (cluster.run("usage --by user,size,user")).fails(2, &["names a field twice"]);
    (cluster.run("usage --machine -A art")).fails(2, &["cannot be used with"]);

    let sreport = |words: &str| output(&cluster, &format!("sreport {words} {PERIOD}"));
    #[rustfmt::skip]
    let cases = [
        ("cluster accountutilizationbyuser tree format=account,login", "root|\n root|ME\n art|\n  art|ME\n science|\n  physics|\n   physics|ME\n"),
        ("cluster account accounts=science users=ME format=account", "physics\n"),
        ("cluster wckey format=wckey,login", "*|\n*|ME\n=1+1|\n=1+1|ME\n"),
        ("cluster userutilizationbywckey wckeys==1+1 format=login,wckey", "ME|=1+1\n"),
        ("cluster userutilizationbyaccount accounts=art -T cpu,mem format=account,tresname", "art|cpu\nart|mem\n"),
        ("user top topcount=1 format=login,account", "ME|physics\n"),
        ("user top group format=account", "art, physics, root\n"),
        ("cluster utilization -t percent format=cluster,planneddown,reported", "banyan|0.00%|100.00%\n"),
        ("job sizesbyaccount printjobcount grouping=2,4", "banyan|root|2|1|0|100.00%\n"),
        ("job sizesbyaccount printjobcount grouping=individual acctasparent", "banyan|art|1|0|33.33%\nbanyan|root|1|0|33.33%\nbanyan|science|0|1|33.33%\n"),
        ("job sizesbyaccountandwckey printjobcount grouping=2 flatview accounts=science", "banyan|physics:*|0|1|100.00%\n"),
        ("job sizesbywckey printjobcount grouping=2 format=wckey", "*|1|1|66.67%\n=1+1|1|0|33.33%\n"),
    ];
    for (words, expected) in cases {
        let printed = sreport(&format!("-nP {}", words.replace("ME", &me)));
        assert_eq!(printed, expected.replace("ME", &me), "{words}");
    }
    let used = sreport("-nP -t seconds cluster utilization format=allocated");
    assert_eq!(used, format!("{:.0}\n", seconds(0)));

    // This is what Slurm 22.05 prints.
    let rule = "-".repeat(80);
    assert_eq!(
        output(
            &cluster,
            "TZ=UTC sreport cluster util start=2020-01-01T01:20 end=2020-01-01T03:40"
        ),
        format!(
            "{rule}\nCluster Utilization 2020-01-01T01:00:00 - 2020-01-01T03:59:59\n\
             Usage reported in CPU Minutes\n{rule}\n  \
             Cluster Allocate     Down PLND Dow     Idle  Planned Reported \n\
             --------- -------- -------- -------- -------- -------- -------- \n"
        )
    );
    for (words, message) in [
        ("cluster bad", "Not valid report bad"),
        ("cluster util bad=1", " Unknown condition: bad=1"),
        ("user top format=bad", " Unknown field 'bad'"),
        ("job sizes nodes=n0", "sreport: error: nodes= is not"),
        (
            "user top -t percent -T node",
            "sreport: error: there is no percentage of the TRES node",
        ),
        (
            "cluster account -t minper -T cpu,billing",
            "sreport: error: there is no percentage of the TRES billing",
        ),
        ("reservation util", "sreport: error: there are no"),
    ] {
        assert_error(&cluster, &format!("sreport {words}"), message);
    }

    // Where local hours begin at half past, both ends move back.
    let shifted = "TZ=IST-5:30 banyan usage --since 2020-01-01T11:00 --until 2020-01-01T12:00";
    assert!(
        output(&cluster, shifted)
            .starts_with("From 2020-01-01T10:30:00 until 2020-01-01T11:30:00\n")
    );
    // An allocation's own instance has had none of these jobs.
    let inside = cluster.run("alloc -A art banyan usage --since now-1h --by wckey --csv");
    assert!(inside.ok().contains("\n'=1+1,1,"));
    // A removed account can be named for the periods in which it had jobs.
    cluster.run(&format!("account remove physics -u {me}")).ok();
    cluster.run("account remove physics").ok();
    assert_eq!(text("--by size -A physics", "size"), "[3]");
    (cluster.run("usage --until 2020-02-01 -A physics")).fails(1, &["there is no account"]);
}
