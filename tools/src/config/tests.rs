//! Tests of reading the configuration file.
use std::time::Duration;

use banyan_sched::{Gres, NodeRule, NodeSelection, Partition, Policy, Rules, Switch};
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
operators = ["ada", 1001]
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

fn full_rules() -> Rules {
    let hosts = |list: &str| list.to_owned().try_into().unwrap();
    let gres = |name: &str, model: Option<&str>, count| Gres {
        name: name.into(),
        model: model.map(Into::into),
        count,
    };
    let debug = Partition {
        accounting: Default::default(),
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
        priority: Default::default(),
        policy: Policy::Hybrid,
        reservations: 4,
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
