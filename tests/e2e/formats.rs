//! What a release has stored opens whole in every later one.

use banyan_tests::{Network, RunCaptured, Sandbox};
use serde_json::{Value, json};

const READ_BACK: &str = "
set -e
banyan nodes --json > nodes.json
banyan jobs --all --json > jobs.json
for when in early late; do banyan kvs get $when; done
for when in early late; do
    for size in 1000 10000 260000; do
        banyan kvs get $when/$size > value
        yes $when | head -c $size | cmp - value
    done
done
banyan kvs status --json > resumed.json
banyan kvs check --json > check.json
banyan kvs watch -r '' --since 0 --count 8 > changes
for id in 1 7; do banyan logs $id; done
banyan undrain n2
banyan wait 6 12
for id in 6 12; do banyan logs $id; done
banyan wait 13 2>/dev/null || echo script $?
banyan submit true
";

/// Each was made by `scripts/record-state` with the release that brought in its format. Never record one
/// again.
fn unpack(format: u32) -> Sandbox {
    let (sandbox, tests) = (Sandbox::default(), env!("CARGO_MANIFEST_DIR"));
    let archive = format!("{tests}/fixtures/state-format-{format}.tar.gz");
    sandbox.command("tar").args(["-xzf", &archive]).run().ok();
    sandbox
}

/// The store's root, from a file with the output of `kvs status --json`.
fn merkle_root_in(sandbox: &Sandbox, file: &str) -> String {
    let status: Value = serde_json::from_str(&sandbox.read(file)).unwrap();
    status["root"].as_str().unwrap().into()
}

#[test]
fn a_dump_of_format_1_restores_to_the_root_that_it_had() {
    let sandbox = unpack(1);
    let restore = "banyan kvs restore dump && banyan kvs status --json > restored.json";
    sandbox
        .run(&format!("start -N 1 -- sh -c '{restore}'"))
        .ok();
    assert_eq!(
        merkle_root_in(&sandbox, "restored.json"),
        merkle_root_in(&sandbox, "status.json")
    );
}

#[test]
fn an_instance_of_format_1_resumes_with_its_jobs_output_keys_and_drains() {
    check_resumed(unpack(1));
}

#[test]
fn an_instance_of_format_2_resumes_with_its_jobs_output_keys_and_drains() {
    check_resumed(unpack(2));
}

fn check_resumed(sandbox: Sandbox) {
    sandbox.write("read-back.sh", READ_BACK);
    // The agents dial the ports that they remember, which here may be anyone's.
    let network = Network::default();
    let start = format!(
        "{} banyan start --state-dir state -- sh read-back.sh",
        network.wrapper().join(" ")
    );
    assert_eq!(
        sandbox.shell(&start).ok(),
        "early value\nlate value\nearly output\nlate output\nearly variable\nlate variable\nscript 5\n14\n"
    );

    let listing = |file| serde_json::from_str::<Vec<Value>>(&sandbox.read(file)).unwrap();
    assert_eq!(
        merkle_root_in(&sandbox, "resumed.json"),
        merkle_root_in(&sandbox, "status.json")
    );
    assert!(
        sandbox
            .read("changes")
            .starts_with("1 put early early value")
    );
    let checks = listing("check.json");
    assert!(
        !checks.is_empty()
            && checks
                .iter()
                .all(|report| report["damaged"] == 0 && report["lost"] == 0)
    );
    let nodes = listing("nodes.json");
    assert_eq!(
        (nodes.len(), &nodes[2]["reason"]),
        (4, &json!("late reason"))
    );
    let jobs = listing("jobs.json");
    let ends = jobs
        .iter()
        .map(|job| json!([job["state"], job["exit_code"], job["array_index"]]));
    let round = [
        json!(["completed", 0, null]),
        json!(["failed", 3, 4]),
        json!(["failed", 3, 5]),
        json!(["cancelled", null, null]),
        json!(["pending", null, null]),
    ];
    assert_eq!(
        Vec::from_iter(ends),
        [&round[..], &round, &round[4..]].concat()
    );
}
