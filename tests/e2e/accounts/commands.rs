//! Editing and listing accounts and QOS, and what the commands and `doctor` say about them.

use banyan_api::Client;
use banyan_api::message::MAX_CALL_BYTES;
use banyan_base::cbor;
use banyan_sched::{AccountEdit, EditRefusal, IfExists, MemberName, TermsUpdate};
use banyan_tests::Cluster;
use serde_json::json;

use super::{association, run_all, squeezed};

const CONFIG: &str = r#"
[[partition]]
name = "all"
[[partition]]
name = "small"
qos = "short"
allow_accounts = "physics"
"#;

#[test]
fn an_administrator_sets_up_accounts_and_is_told_what_does_not_hold_yet() {
    let mut cluster = Cluster::plan(1).fresh().config(CONFIG).start();
    let problems = |cluster: &Cluster| {
        let mut findings = squeezed(&cluster.run("doctor").text());
        findings.retain(|line| line.starts_with("accounts "));
        findings.join("\n")
    };
    let found = problems(&cluster);
    for needle in [
        "carries the QOS short",
        "allows the account physics",
        "refuses every job",
    ] {
        assert!(found.contains(needle), "{found}");
    }
    let add =
        "qos add short job_wall=1h group_cpus=2 --priority 5 --usage-factor 0.5 --exempt max_time";
    cluster.run(add).fails(0, &["no account yet"]);
    assert!(problems(&cluster).contains("defined, but do not hold"));

    let add = "account add Science --shares 3 user_memory=2G --description '=1+1'";
    cluster.run(add).fails(0, &["every job needs an account"]);
    let add = "account add physics --under science --grant-qos short group_cpu_minutes=90";
    assert_eq!(cluster.run(add).exits(0).stderr, "");
    run_all(
        &cluster,
        &[
            "account add physics -u 61001,61002 user_jobs=3",
            "account add physics -u 61001 -p small --qos short --shares parent",
            "account set physics -u 61002 user_jobs=none --revoke-qos normal",
            "account add science -u 61001",
            "account user 61001 --default-account science --default-wckey key",
        ],
    );
    assert_eq!(problems(&cluster), "");
    (cluster.run("account add physics -u no-such-user")).fails(0, &["knows no user named"]);
    for (command, status, needle) in [
        (
            "account set physics grop_cpus=1",
            2,
            "nearest is group_cpus",
        ),
        ("account set physics", 2, "what to change"),
        ("account set physics account_jobs=1", 1, "only a QOS"),
        ("account add physics -u 7,61001", 1, "nothing was changed"),
        ("account add lonely -u 7", 1, "add it first"),
        ("account remove physics", 1, "not empty"),
        ("account remove physics -u ''", 2, "no name"),
        ("account -u 61001 reset physics", 2, "after the subcommand"),
        ("account show chemistry", 1, "no account \"chemistry\""),
        ("share -u 7", 1, "has no account"),
        ("qos remove short", 1, "carries"),
    ] {
        cluster.run(command).fails(status, &[needle]);
    }
    cluster.run("account remove physics -u no-such-user").ok();

    cluster.restart(0);
    let expected = [
        "ACCOUNT SHARES QOS RUNNING PENDING MEMBERS LIMITS",
        "root - normal 0 0 root -",
        "science 3 normal 0 0 61001 user_memory=2G",
        "physics 1 normal,short 0 0 61001,61002 group_cpu_minutes=90 (90 left)",
    ];
    assert_eq!(squeezed(&cluster.run("account").ok()), expected);
    let expected = json!({
        "account": "physics", "parent": null, "user": "61001", "partition": null, "shares": 1,
        "qos": ["normal", "short"], "default_qos": null, "coordinators": [], "description": "", "organization": "",
        "default_account": "science", "default_wckey": "key", "operator": false, "running": 0, "pending": 0,
        "limits": {"user_jobs": 3}, "inherited_limits": {"user_memory": 2048},
        "used": {"user_jobs": 0, "user_memory": 0}, "balance": {}, "kept": {},
    });
    assert_eq!(association(&cluster, "physics -u 61001"), expected);
    assert_eq!(
        association(&cluster, "physics -u 61001 -p small")["shares"],
        "parent"
    );
    let other = association(&cluster, "physics -u 61002");
    assert_eq!(
        [&other["qos"], &other["limits"]],
        [&json!(["short"]), &json!({})]
    );
    let shown = squeezed(&cluster.run("account show physics -u 61001").ok());
    assert!(
        shown.contains(&"group_cpu_minutes 90 0 90 0 account \"physics\"".into()),
        "{shown:?}"
    );
    assert!(cluster.run("account --csv").ok().contains(",'=1+1,"));
    let qos = "short,,5,0.5,max_time,0,0,\"group_cpus=2,job_wall=3600\",group_cpus=0,,,,,,";
    assert_eq!(cluster.run("qos --csv").ok().lines().last(), Some(qos));
    let [for_qos, for_accounts] = ["qos limits", "account limits"]
        .map(|command| cluster.run(command).ok().contains("account_jobs"));
    assert!(for_qos && !for_accounts);
    assert!(cluster.run("queue").ok().contains("allow_accounts=physics"));
    assert_eq!(
        cluster.run("queue --json").json()["partitions"][1]["qos"],
        "short"
    );

    run_all(
        &cluster,
        &[
            "account remove physics -u 61001 -p small",
            "account remove physics -u 61001,61002",
            "account remove science -u 61001",
        ],
    );
    (cluster.run("account remove physics,science")).fails(0, &["no account is left"]);
}

#[tokio::main(flavor = "current_thread")]
async fn edit(cluster: &Cluster, edits: Vec<AccountEdit>) -> Result<(), EditRefusal> {
    let mut client = Client::new(cluster.sockets());
    client.edit_accounts(edits).await.unwrap()
}

#[test]
fn a_list_of_edits_too_long_for_one_call_takes_effect_whole_or_not_at_all() {
    let mut cluster = Cluster::plan(1).fresh().start();
    let accounts = Vec::from_iter((0..1000).map(|number| format!("a{number}")));
    cluster
        .run(&format!("account add {}", accounts.join(",")))
        .ok();
    let member = |number: usize| {
        let name = MemberName {
            user: format!("user{number}"),
            account: accounts[number % 1000].clone(),
            partition: None,
        };
        let limits = ["user_cpus", "user_jobs", "job_wall", "user_cpu_minutes"];
        let limits = limits.map(|name| (name.parse().unwrap(), Some(number as u64)));
        let terms = TermsUpdate {
            limits: limits.into(),
            ..TermsUpdate::default()
        };
        AccountEdit::Member(name, IfExists::Refuse, terms)
    };
    let edits = Vec::from_iter((0..10_000).map(member));
    assert!(cbor::encoded_size(&edits) > MAX_CALL_BYTES);

    let with_repeat = [&edits[..], &[member(0)]].concat();
    assert_eq!(edit(&cluster, with_repeat).unwrap_err().index, 10_000);
    assert_eq!(cluster.list("account").len(), 1002);
    edit(&cluster, edits).unwrap();
    cluster.restart(0);
    assert_eq!(cluster.list("share").len(), 11_002);
    assert_eq!(cluster.run("account").ok().lines().count(), 1002);
    let last = association(&cluster, "a999 -u user9999");
    assert_eq!(last["limits"]["user_cpus"], 9999);
}
