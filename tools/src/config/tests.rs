//! Tests of reading the configuration file.
use std::time::Duration;

use banyan_sched::{
    AccessList, BillingWeights, Gres, NodeRule, NodeSelection, Partition, PartitionAccounting,
    Policy, PriorityRules, Rules, Switch,
};
use proptest::prelude::*;

use super::*;

const FULL: &str = r#"
key = "key"
join = ["mgmt[1-2]", "login:9"]
listen = "10.0.0.1"
state_dir = "/srv/banyan"
socket = "/run/b.sock"
prolog = "before"
epilog = "/srv/after"
resize = "/srv/resize"
submit_hook = "screen"
hook_timeout = "1m"
health = "check"
health_interval = 5
reboot = "/sbin/reboot"
reboot_timeout = "2m"
operators = ["ada", "@wheel", 1001, "@20"]
metrics = "[::]:9475"
fanout = 4
council = 5
council_nodes = "mgmt[1-5]"
node_grace = 90
output_limit = "1m"

[sched]
policy = "Hybrid"
reservations = 4
selection = "best_fit"
size_priority = -60
age_priority = 1000
max_age = "2d"
fair_share_priority = 5000
qos_priority = 300
partition_priority = 200
nice_priority = 2
half_life = "Unlimited"
fair_share_interval = 10
max_user_jobs = 1_000
max_user_running = 10
kill_grace = 3
retention = "7d"
reserved_memory = "2G"

[[partition]]
name = "debug"
nodes = ["n[0-3]", "gpu1"]
default_time = 30
max_time = "1h"
default_nodes = 2
max_nodes = 4
priority = 100
qos = "Short"
allow_accounts = ["physics", "biology"]
deny_accounts = "guests"
allow_qos = "ALL"
deny_qos = "low"
allow_groups = "domain users"
memory_billing = 0.25
gpu_billing = 8
billing = "max"

[[partition]]
name = "batch"
nodes = "ALL"
default = true
max_time = "unlimited"

[[node]]
names = "gpu[1-2]"
cores = 64
threads_per_core = 2
memory = 4096
reserved_memory = "512M"
gpus = "a100:4"
gres = ["fpga:2", "scratch:1k"]
features = "ib, amd"
weight = 10

[[switch]]
name = "s0"
nodes = "n[0-3]"

[licenses]
matlab = 5
"#;

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("/etc/b.toml")).map_err(|failure| failure.message.unwrap())
}

fn group(name: &str, gid: Option<u32>) -> Group {
    let name = name.into();
    Group { name, gid }
}

fn full_rules() -> Rules {
    let hosts = |list: &str| list.to_owned().try_into().unwrap();
    let gres = |name: &str, model: Option<&str>, count| Gres {
        name: name.into(),
        model: model.map(Into::into),
        count,
    };
    let debug = Partition {
        tier: 0,
        preemption: Default::default(),
        sharing: Default::default(),
        accounting: PartitionAccounting {
            qos: Some("short".into()),
            accounts: AccessList {
                allowed: vec!["physics".into(), "biology".into()],
                denied: vec!["guests".into()],
            },
            job_qos: AccessList {
                allowed: Vec::new(),
                denied: vec!["low".into()],
            },
            groups: vec![group("domain users", None)],
            billing: BillingWeights {
                cpu: 0.0,
                memory: 0.25,
                gpu: 8.0,
                takes_largest: true,
            },
        },
        name: "debug".into(),
        nodes: Some(hosts("n[0-3],gpu1")),
        is_default: false,
        default_time: Some(Duration::from_secs(1800)),
        max_time: Some(Duration::from_secs(3600)),
        default_nodes: Some(2),
        max_nodes: Some(4),
        priority: 100,
    };
    let batch = Partition {
        name: "batch".into(),
        is_default: true,
        ..Partition::default()
    };
    Rules {
        priority: PriorityRules {
            age: Some(1000),
            max_age: Some(Duration::from_secs(2 * 86_400)),
            fair_share: 5000,
            qos: Some(300),
            partition: Some(200),
            nice: 2,
            half_life: None,
            interval: Duration::from_secs(10),
        },
        policy: Policy::Hybrid,
        backfill_slots: 4,
        burst_buffer: None,
        max_switch_wait: Rules::default().max_switch_wait,
        selection: NodeSelection::BestFit,
        size_priority: -60,
        max_user_jobs: 1000,
        max_user_running: Some(10),
        kill_grace: Duration::from_secs(3),
        retention: Duration::from_secs(7 * 86_400),
        reserved_memory: 2048,
        partitions: vec![debug, batch],
        nodes: vec![NodeRule {
            names: hosts("gpu[1-2]"),
            cores: Some(64),
            threads_per_core: Some(2),
            memory: Some(4096),
            reserved_memory: Some(512),
            gres: vec![
                gres("gpu", Some("a100"), 4),
                gres("fpga", None, 2),
                gres("scratch", None, 1024),
            ],
            features: vec!["ib".into(), "amd".into()],
            weight: Some(10),
        }],
        switches: vec![Switch {
            name: "s0".into(),
            parent: None,
            nodes: hosts("n[0-3]"),
        }],
        licenses: [("matlab".into(), 5)].into(),
    }
}

#[test]
fn every_key_is_read() {
    let expected = Config {
        key: Some("/etc/key".into()),
        join: Some(seeds::parse_join("mgmt1,mgmt2,login:9").unwrap()),
        listen: Some("10.0.0.1:7475".parse().unwrap()),
        state_dir: Some("/srv/banyan".into()),
        socket: Some("/run/b.sock".into()),
        hooks: Hooks {
            prolog: Some("/etc/before".into()),
            epilog: Some("/srv/after".into()),
            resize: Some("/srv/resize".into()),
            timeout: Duration::from_secs(60),
        },
        submit_hook: Some("/etc/screen".into()),
        scripts: NodeScripts {
            health: Some("/etc/check".into()),
            health_interval: Duration::from_secs(5),
            reboot: Some("/sbin/reboot".into()),
        },
        metrics: Some("[::]:9475".parse().unwrap()),
        fanout: Some(4),
        settings: Settings {
            operators: vec!["ada".into(), "1001".into()],
            operator_groups: vec![group("wheel", None), group("20", Some(20))],
            reboot_timeout: Duration::from_secs(120),
            fanout: 4,
            council: 5,
            council_nodes: Some("mgmt[1-5]".into()),
            node_grace: Duration::from_secs(90),
            output_limit: 1 << 20,
            rules: full_rules(),
            ..Settings::default()
        },
    };
    assert_eq!(parse(FULL), Ok(expected));
    assert_eq!(parse(""), Ok(Config::default()));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    assert_eq!(
        parse(&format!("\u{feff}{}", FULL.replace('\n', "\r\n"))).unwrap(),
        parse(FULL).unwrap()
    );
}

#[test]
fn errors_name_the_line_and_the_cause() {
    for (text, expected) in [
        (
            "\n\nfanuot = 4\ncouncl = 1",
            "line 3: unknown key \"fanuot\"; the nearest known key is \"fanout\"",
        ),
        ("State-Dir = 'x'", "the nearest known key is \"state_dir\""),
        (
            "# note\nfanout = 1",
            "line 2: bad value for fanout: \"1\" is not a number from 2",
        ),
        ("council = 2", "not 1, 3 or 5"),
        ("fanout = 4.0", "its type is float"),
        ("join = 'n[1-'", "never closed"),
        ("node_grace = 'soon'", "\"soon\" is not a duration"),
        ("key = 7", "a path in quotes"),
        ("fanout = 4\nfanout 4", "line 2: this is not valid TOML"),
        ("prolog = ''", "a path in quotes"),
        ("hook_timeout = 0", "must be longer than 0"),
        (
            "[sched]\npolicy = 'fair'",
            "line 2: bad value for policy: \"fair\" is not one of fcfs, easy",
        ),
        ("policy = 'easy'", "belongs under a line [sched]"),
        ("[[sched]]", "it must be a table, [sched]"),
        ("[sched]\nreservations = 0", "not a whole number from 1"),
        (
            "[sched]\nmax_user_jobs = 5\nmax_user_running = 6",
            "line 3: max_user_running is more than",
        ),
        ("[[partitions]]", "the nearest known key is \"partition\""),
        ("[partition]\nname = 'a'", "write [[partition]]"),
        (
            "\n[[partition]]\nnodes = 'a'",
            "line 2: this [[partition]] needs name",
        ),
        ("[[partition]]\nname = 'a,b'", "is not a name"),
        (
            "[[partition]]\nMaxTime = 5",
            "the nearest known key is \"max_time\"",
        ),
        (
            "[[partition]]\nname = 'a'\n[[partition]]\nname = 'a'",
            "line 4: there is a partition \"a\" already",
        ),
        (
            "partition = [{name = 'a', default = true},\n{name = 'b', default = true}]",
            "line 2: \"a\" is the default partition already",
        ),
        (
            "[[partition]]\nname = 'a'\ndefault_time = 61\nmax_time = '1h'",
            "line 3: default_time is longer than max_time",
        ),
        (
            "[[partition]]\nname = 'a'\nmax_time = 1\ndefault_time = 'unlimited'",
            "line 4: default_time is longer",
        ),
        (
            "[[partition]]\nname = 'a'\nmax_nodes = 1\ndefault_nodes = 2",
            "line 4: default_nodes is more than max_nodes",
        ),
        (
            "[[partition]]\nname = 'a'\nnodes = 'n[0-999999999999]'",
            "more than 100000",
        ),
        ("[[node]]\ncores = 2", "line 1: this [[node]] needs names"),
        (
            "[[node]]\nnames = 'a'\nmemory = '1G'\nreserved_memory = 1024",
            "line 4: reserved_memory leaves",
        ),
        (
            "[[node]]\nnames = 'a'\ngpus = 1\ngres = 'gpu:2'",
            "line 4: bad value for gres: \"gpu\" comes twice",
        ),
        ("[[node]]\nnames = 'a'\ngpus = 70000", "at most 65535 GPUs"),
        (
            "[[node]]\nnames = 'a'\nfeatures = ['a|b']",
            "is not a feature",
        ),
        ("[[switch]]\nname = 's'", "needs nodes"),
        (
            "[[switch]]\nname = 's'\nswitches = 't'",
            "line 3: bad value for switches: there is no switch \"t\"",
        ),
        (
            "switch = [{name = 's', switches = 't'}, {name = 't', switches = 's'}]",
            "is below itself",
        ),
        (
            "switch = [{name = 'a', switches = 'c'},\n{name = 'b', switches = 'c'}, {name = 'c', nodes = 'n'}]",
            "line 2: bad value for switches: switch \"c\" is below \"a\" already",
        ),
        (
            "[sched]\nreservations = 2\nbackfill_slots = 2",
            "line 2: reservations is the old name",
        ),
        (
            "[[partition]]\nname = 'a'\npreempt = 'gang'",
            "line 3: bad value for preempt: \"gang\" is not off",
        ),
        (
            "[[partition]]\nname = 'a'\npreempt_grace = '2d'",
            "line 3: bad value for preempt_grace",
        ),
        (
            "[[partition]]\nname = 'a'\nsharing = 'always:1'",
            "from 2 to 16 jobs",
        ),
        (
            "[[partition]]\nname = 'a'\nsharing = 'nodes:2'",
            "is not exclusive, nodes",
        ),
        (
            "switch = [{name = 's', nodes = 'a'},\n{name = 's', nodes = 'b'}]",
            "line 2: there is a switch",
        ),
        (
            &"[[node]]\nnames = 'n[1-100000]'\n".repeat(11),
            "line 22: the file names more than",
        ),
        ("[licenses]\nmatlab = -1", "line 2: bad value for matlab"),
        ("[licenses]\nfanout = 4", "move it above"),
        (
            "[sched]\npolcy = 'fcfs'",
            "the nearest known key is \"policy\"",
        ),
        ("[sched]\nfanout = 4", "move it above"),
        ("operators = ['@']", "is not a group's name"),
        ("half_life = '1d'", "belongs under a line [sched]"),
        ("[sched]\nhalflife = 1", "known key is \"half_life\""),
        (
            "[sched]\nmax_age = 1\nnice_priority = 101",
            "line 3: nice_priority is at most 100",
        ),
        (
            "[sched]\nfair_share_interval = '2m'",
            "line 2: fair_share_interval is from 1s to 1m",
        ),
        (
            "[sched]\nage_priority = 100000\nmax_age = 1",
            "line 2: age_priority gives a job at most",
        ),
        ("[[partition]]\ngpu_billing = nan", "not a number from 0"),
        ("[[partition]]\ncpu_billing = -0.5", "not a number from 0"),
        ("[[partition]]\nallow_accounts = []", "the list is empty"),
        ("[[partition]]\ndeny_qos = 'a b'", "is not a name"),
        ("[[partition]]\nqos = '+a'", "is not a name"),
        ("[[partition]]\nallow_accounts = 'köln'", "is not a name"),
        (
            &format!("[[partition]]\ndeny_accounts = '{}'", "a,".repeat(1025)),
            "at most 1024 names",
        ),
    ] {
        let error = parse(text).unwrap_err();
        assert!(
            error.starts_with("/etc/b.toml, line ") && error.contains(expected),
            "{error}"
        );
    }
}

proptest! {
    #[test]
    fn a_damaged_file_is_read_or_refused_by_line(
        offset in 0..FULL.len(),
        junk in "[\\[\\]\"=\\n.é0-9x-]{1,3}",
    ) {
        match parse(&[&FULL[..offset], &junk, &FULL[offset..]].concat()) {
            Ok(config) => {
                prop_assert!((2..=Settings::MAX_FANOUT).contains(&config.settings.fanout))
            }
            Err(error) => prop_assert!(error.starts_with("/etc/b.toml, line ")),
        }
    }
}
