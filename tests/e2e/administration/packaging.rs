//! What a package holds beside the binary.

use std::os::unix::net::UnixDatagram;

use banyan_tests::{Cluster, RunCaptured, Sandbox, Signal};

#[test]
fn an_agent_tells_its_service_manager_when_clients_can_connect() {
    let cluster = Cluster::plan(3).prepare();
    let manager = UnixDatagram::bind(cluster.path("notify")).unwrap();
    manager
        .set_read_timeout(Some(banyan_tests::WAIT_TIMEOUT))
        .unwrap();
    let agent = cluster
        .agent_command(0)
        .env("NOTIFY_SOCKET", cluster.path("notify"))
        .start();
    let mut notice = [0; 7];
    manager.recv(&mut notice).unwrap();
    assert!(notice == *b"READY=1" && cluster.socket(0).exists());
    agent.signal(Signal::SIGTERM);
    agent.finish().ok();
}

#[test]
fn man_pages_and_completions_have_the_commands_that_users_run() {
    let sandbox = Sandbox::default();
    sandbox.run("man pages").ok();
    assert!(
        sandbox
            .read("pages/banyan-node-reboot.1")
            .contains(r"\-\-max")
    );
    assert!(!sandbox.path("pages/banyan-keeper.1").exists());
    let complete = r#"eval "$(banyan completions bash)"; COMP_WORDS=(banyan k) COMP_CWORD=1; _banyan banyan k banyan; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        sandbox.command("bash").args(["-c", complete]).run().ok(),
        "kvs keygen\n"
    );
}

#[test]
fn systemd_finds_no_fault_in_the_units() {
    let sandbox = Sandbox::default();
    let script = r#"for unit in "$0"/*.service "$0"/*.socket; do sed "s|/usr/bin|$PWD/bin|" "$unit" >"${unit##*/}"; done
        systemd-analyze verify --man=no ./*.service ./*.socket"#;
    let packaging = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging");
    let finished = sandbox
        .command("sh")
        .args(["-c", script, packaging])
        .run()
        .exits(0);
    assert!(!finished.stderr.contains("banyan"), "{}", finished.stderr);
}

#[test]
fn needrestart_spares_every_service_of_the_package_and_no_other() {
    // needrestart evaluates the file as Perl, and skips a unit if a pattern with a false value matches it.
    let script = r#"our %nrconf; defined(do "./needrestart.conf") or die $@ || $!;
        for my $unit (glob("*.service"), "sshd.service", "banyan-site.service") {
            my $rules = $nrconf{override_rc};
            print "$unit\n" unless grep { $unit =~ /$_/ && !$rules->{$_} } keys %$rules;
        }"#;
    let sandbox = Sandbox::default();
    let mut perl = sandbox.command("perl");
    perl.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging"));
    let restarted = perl.args(["-e", script]).run().ok();
    assert_eq!(restarted, "sshd.service\nbanyan-site.service\n");
}
