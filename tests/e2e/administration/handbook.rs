//! The steps of `docs/admin.md`, on hosts that know each other only by name.

use banyan_tests::{Hosts, RunCaptured};

const HANDBOOK: &str = include_str!("../../../docs/admin.md");
const UNIT: &str = include_str!("../../../packaging/banyan.service");
const NAMES: [&str; 5] = ["mgmt1", "mgmt2", "mgmt3", "n1", "n2"];

/// The first block of code under a heading.
fn step(heading: &str) -> &'static str {
    let (_, section) = HANDBOOK.split_once(&format!("### {heading}\n")).unwrap();
    section
        .split("```")
        .nth(1)
        .unwrap()
        .split_once('\n')
        .unwrap()
        .1
}

fn follow(network: &str, more_config: &str) {
    let hosts = Hosts::new(&NAMES, network);
    let sandbox = &hosts.sandbox;
    // What the handbook needs of these two, where there is neither sshd nor systemd.
    sandbox.script("bin/scp", r#"cp -rp "$2" "${3%%:*}${3#*:}""#);
    let agent = UNIT
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=/usr/bin/"))
        .unwrap();
    sandbox.script(
        "bin/systemctl",
        &format!(
            r#"[ "$*" = "enable --now banyan" ] && {{ setsid {agent} >>"$(hostname).log" 2>&1 & }}"#
        ),
    );

    for name in NAMES {
        // As some sites have it. It must not keep `[::]` from serving IPv4.
        hosts
            .shell(name, "echo 1 >/proc/sys/net/ipv6/bindv6only")
            .run()
            .ok();
    }
    hosts.shell("mgmt1", step("2. Make a key")).run().ok();
    sandbox.write(
        "mgmt1/etc/banyan/banyan.toml",
        format!("{more_config}\n{}", step("3. Write the configuration")),
    );
    hosts
        .shell("mgmt1", step("4. Check and copy both"))
        .run()
        .ok();
    for name in NAMES.iter().rev() {
        hosts.shell(name, step("5. Start the agents")).run().ok();
    }
    let output = hosts.shell("mgmt2", step("6. Try it")).run().ok();
    for words in ["Nothing is wrong", "n1.example.org", "n2.example.org"] {
        assert!(output.contains(words), "{output}");
    }
    let nodes = hosts.shell("n2", "banyan nodes --json").run().json();
    for (number, node) in (1..).zip(nodes.as_array().unwrap()) {
        let address: std::net::SocketAddr = node["address"].as_str().unwrap().parse().unwrap();
        assert_eq!(address.ip().to_string(), format!("{network}{number}"));
        assert_eq!(node["council"], number <= 3);
    }
}

#[test]
fn it_takes_bare_hosts_to_a_running_cluster() {
    follow("10.7.0.", "");
}

#[test]
fn it_does_so_with_only_ipv6() {
    follow("fd00::", "listen = '[::]:7475'");
}

#[test]
fn agents_that_listen_for_both_families_meet_over_ipv4() {
    follow("10.7.0.", "listen = '[::]:7475'");
}
