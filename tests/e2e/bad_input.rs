//! Each mistake gets one message that names it, and harms nothing.

use std::io::{Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;

use banyan_api::message::ToClient;
use banyan_base::cbor;
use banyan_tests::{Cluster, RunCaptured, Sandbox, WAIT_TIMEOUT, free_address};
use serde_json::{Value, json};

fn agent(options: &str) -> String {
    format!(
        "agent --key key --name a --listen {} {options}",
        free_address()
    )
}

fn with_key() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.run("keygen key").ok();
    sandbox
}

#[test]
fn an_agent_with_the_wrong_key_is_told_so_and_never_listed() {
    let cluster = Cluster::up(1);
    cluster.run("keygen other").ok();
    let options = format!(
        "--state-dir stranger --listen {} --join {}",
        free_address(),
        cluster.join_list()
    );
    let stranger = cluster
        .run(&format!("agent --key other --name stranger {options}"))
        .exits(1);
    let last_words = stranger.stderr.lines().next_back().unwrap();
    assert!(
        last_words.starts_with("banyan: ") && last_words.contains("key"),
        "{last_words}"
    );
    assert!(!stranger.stderr.contains("n0"), "{}", stranger.stderr);
    assert_eq!(cluster.list("nodes").len(), 1);
}

#[test]
fn a_missing_or_damaged_key_is_named() {
    let sandbox = Sandbox::default();
    sandbox
        .run(&agent("--state-dir s"))
        .fails(1, &["key", "keygen"]);
    sandbox.write("key", "hunter2\n");
    sandbox
        .run(&agent("--state-dir s"))
        .fails(1, &["does not hold a key"]);
}

#[test]
fn a_port_in_use_is_named() {
    let taken = UdpSocket::bind(free_address()).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    with_key()
        .run(&format!(
            "agent --key key --name a --state-dir s --listen {address}"
        ))
        .fails(1, &[&address, "in use"]);
}

#[test]
fn a_state_directory_in_use_is_named_and_its_agent_unharmed() {
    let cluster = Cluster::up(1);
    cluster
        .run(&agent("--state-dir n0"))
        .fails(1, &["n0", "in use"]);
    assert_eq!(cluster.run("run echo hi").ok(), "hi\n");
}

#[test]
fn a_state_directory_too_long_for_a_socket_is_named() {
    let long = "d".repeat(110);
    with_key()
        .run(&agent(&format!("--state-dir {long}")))
        .fails(1, &[&long, "too long"]);
}

#[test]
fn a_bad_hostlist_is_a_usage_error() {
    let sandbox = Sandbox::default();
    for command in [
        "run -w n[3-1] true",
        "exec -w n[3-1] true",
        "drain n[3-1]",
        "node remove n[3-1]",
        "agent --join n[3-1]",
    ] {
        sandbox.run(command).fails(2, &["n[3-1]", "backwards"]);
    }
    sandbox
        .run("undrain n[0-99999999999]")
        .fails(2, &["more than 100000"]);
    sandbox.run("drain ''").fails(2, &["no node"]);
    sandbox.run("agent --name a/b").fails(2, &["a/b", "'/'"]);
}

#[test]
fn a_bad_line_of_configuration_is_named() {
    let sandbox = with_key();
    sandbox.write("b.toml", "council = 3\n\nfanuot = 4\n");
    for command in [
        &agent("--state-dir s --config b.toml"),
        "start --config b.toml true",
    ] {
        sandbox
            .run(command)
            .fails(1, &["b.toml", "line 3", "fanuot", "fanout"]);
    }
    sandbox
        .run("start --config missing.toml true")
        .fails(1, &["missing.toml", "No such file"]);
}

#[test]
fn the_absence_of_an_agent_is_named() {
    let sandbox = Sandbox::default();
    sandbox.run("nodes").fails(1, &["no agent", "nobody.sock"]);
    sandbox
        .run("jobs --socket a.sock:b.sock")
        .fails(1, &["no agent", "a.sock", "other socket"]);
    sandbox.run("run true").fails(125, &["no agent"]);
}

#[test]
fn bad_options_are_usage_errors() {
    let sandbox = Sandbox::default();
    for (command, needle) in [
        ("run", "COMMAND"),
        ("run -N 0 true", "--nodes"),
        ("run -t soon true", "not a duration"),
        ("run --network r true", "--network"),
        ("run --switches 1@soon true", "not a duration"),
        ("run --mail-type SOON true", "INVALID_DEPEND"),
        ("run --mail-user |mailer true", "neither a mail address"),
        ("run --mem lots true", "not a size"),
        ("submit --begin soon true", "now+1hour"),
        ("submit -x n[0-999999999999] true", "more than 100000"),
        ("submit -a 1-999999999%5 true", "at most 100000"),
        ("submit -d afterok true", "needs the id"),
        ("submit -C a& true", "name of a feature"),
        ("submit --from jobs.jsonl --key k", "--key"),
        ("submit --json true", "--json"),
        ("jobs -t sleeping", "pending"),
        ("jobs --since 7", "--since"),
        ("jobs --follow --since noon", "cursor"),
        ("cancel", "ID"),
        ("update 1", "what to change"),
        ("run -o out-%q true", "%q"),
        ("submit --array 0-100000 true", "100000"),
        ("submit --wrap true true", "--wrap"),
        ("cancel seven", "its id"),
        ("signal NOPE 1", "USR1"),
        ("wait", "ID"),
        ("nodes --timeout 5", "--wait"),
        ("shutdown --wait --force", "--force"),
        ("kvs put k", "VALUE"),
        ("nodez", "nodes"),
    ] {
        sandbox.run(command).fails(2, &[needle]);
    }
}

#[test]
fn what_the_instance_cannot_do_is_refused() {
    let cluster = Cluster::up(2);
    cluster.run("run -N 3 true").fails(1, &["3 nodes", "2"]);
    cluster.run("submit -n 5 true").fails(1, &["5", "4"]);
    cluster.run("submit -c 3 true").fails(1, &["3", "2"]);
    for command in [
        "run -w n7 true",
        "exec -w n7 true",
        "drain n7",
        "ping n7",
        "service move kvs n7",
    ] {
        cluster.run(command).fails(1, &["n7"]);
    }
    for command in ["show", "logs", "wait", "cancel", "jobs", "signal TERM"] {
        cluster.run(&format!("{command} 999")).fails(1, &["999"]);
    }
    let huge = (0..8).map(|index| (format!("HUGE{index}"), "x".repeat(120_000)));
    cluster
        .banyan("submit true")
        .envs(huge)
        .run()
        .fails(1, &["limit", "environment"]);
    assert_eq!(cluster.list("jobs --all").len(), 0);
}

#[test]
fn an_unknown_request_or_job_field_gets_an_error_and_the_connection_stays() {
    let cluster = Cluster::up(1);
    let mut connection = UnixStream::connect(cluster.socket(0)).unwrap();
    connection.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let mut ask = |request: Value| {
        let call = json!({"Call": {"id": [1, 1], "since": 1, "request": request}});
        let bytes = cbor::encode(&call);
        let length = (bytes.len() as u32).to_be_bytes();
        connection
            .write_all(&[&length[..], &bytes].concat())
            .unwrap();
        loop {
            let mut length = [0; 4];
            connection.read_exact(&mut length).unwrap();
            let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
            connection.read_exact(&mut bytes).unwrap();
            if let ToClient::Reply(reply) = cbor::decode(&bytes).unwrap() {
                return reply.result;
            }
        }
    };
    let submit = |request| {
        let spec = json!({"shape": request, "process": {"command": [b"true"], "directory": b"/"}});
        let inherited = json!({"environment": [], "limits": []});
        json!({"Change": {"Submit": {"spec": spec, "inherited": inherited}}})
    };
    let refusal = ask(json!({"Change": {"Teleport": 1}})).unwrap_err();
    assert!(refusal.message.contains("Teleport"), "{refusal}");
    let refusal = ask(submit(json!({"qubits": 2}))).unwrap_err();
    assert!(refusal.message.contains("spec.shape.qubits"), "{refusal}");
    assert_eq!(cluster.run("jobs --all --json").json(), json!([]));
    ask(submit(json!({"cpus_per_task": 1}))).unwrap();
}

#[test]
fn a_malformed_or_oversized_frame_closes_only_its_connection() {
    let cluster = Cluster::up(2);
    let run = cluster.spawn(&format!("run -N 2 {}", crate::GATED));
    run.await_stdout("ready", 2);
    for frame in [&b"\0\0\0\x04junk"[..], b"\0\0\0\0", b"\xff\xff\xff\xff"] {
        let mut connection = UnixStream::connect(cluster.socket(0)).unwrap();
        connection.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        connection.write_all(frame).unwrap();
        connection
            .read_to_end(&mut Vec::new())
            .expect("the agent closes the connection");
    }
    let noise = UdpSocket::bind(free_address()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for length in (0..1400).step_by(7) {
        let packet: Vec<_> = (0..length).map(|_| random.u8(..)).collect();
        noise.send_to(&packet, cluster.address(0)).unwrap();
    }
    cluster.write("go", "");
    assert_eq!(
        run.finish().sorted_lines(),
        ["done", "done", "ready", "ready"]
    );
    assert_eq!(cluster.run_at(0, "run -N 2 echo").ok(), "\n\n");
}
