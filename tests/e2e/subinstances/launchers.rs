//! `start` without `-N`.

use banyan_tests::{Cluster, RunCaptured, Sandbox, Slurm};
use serde_json::{Value, json};

/// Lists the nodes once a job has run on all of them.
const LIST_NODES: &str = "banyan start -- sh -c 'banyan exec true && banyan nodes --json'";

fn fields(nodes: &Value, names: &[&str]) -> Value {
    let node_fields = |node: &Value| Value::from_iter(names.iter().map(|&name| node[name].clone()));
    nodes.as_array().unwrap().iter().map(node_fields).collect()
}

#[test]
fn outside_a_launcher_it_starts_one_agent() {
    assert_eq!(
        fields(&Sandbox::default().shell(LIST_NODES).json(), &["name"]),
        json!([["n0"]])
    );
}

#[test]
fn it_boots_under_hydra_and_passes_on_the_status() {
    let sandbox = Sandbox::default();
    let hydra = "mpiexec.hydra -launcher fork -n 3";
    let nodes = sandbox.shell(&format!("{hydra} {LIST_NODES}")).json();
    assert_eq!(
        fields(&nodes, &["name", "state"]),
        json!([["n0", "up"], ["n1", "up"], ["n2", "up"]])
    );
    sandbox
        .shell(&format!("{hydra} banyan start -- sh -c 'exit 7'"))
        .exits(7);
    assert_eq!(sandbox.shell("ls tmp").ok(), "");
}

#[test]
fn the_key_is_fresh_and_on_no_command_line() {
    let sandbox = Sandbox::default();
    sandbox.write(
        "look",
        r#"key=$(dirname "$BANYAN_SOCKET")/../key; cat "$key"
        ! grep -lsFf "$key" /proc/[0-9]*/cmdline /proc/[0-9]*/environ | grep ."#,
    );
    let keys = [(); 2].map(|()| {
        sandbox
            .shell("mpiexec.hydra -launcher fork -n 2 banyan start sh look")
            .ok()
    });
    assert!(keys[0].len() >= 32 && keys[0] != keys[1], "{keys:?}");
}

#[test]
fn the_launcher_never_sees_the_key() {
    let sandbox = Sandbox::default();
    sandbox.write("look", r#"cp "$(dirname "$BANYAN_SOCKET")/../key" key"#);
    // Hydra then prints all that goes through its PMI.
    let traffic = sandbox
        .shell("mpiexec.hydra -verbose -launcher fork -n 3 banyan start sh look 2>&1")
        .ok();
    assert!(traffic.contains("banyan-key"), "{traffic}");
    let key = sandbox.read("key");
    let in_hex = String::from_iter(key.bytes().map(|byte| format!("{byte:02x}")));
    assert!(!traffic.contains(&key[..32]) && !traffic.contains(&in_hex[..32]));
}

#[test]
fn it_boots_under_srun_with_what_slurm_gave() {
    let slurm = Slurm::default();
    let list_nodes = |options: &str| {
        let nodes = slurm
            .command(&format!("srun --mpi=pmi2 {options} {LIST_NODES}"))
            .run()
            .json();
        fields(&nodes, &["name", "cores", "memory_mib"])
    };
    assert_eq!(
        list_nodes("-N 2 -c 1 --mem-per-cpu 300"),
        json!([["s1", 1, 300], ["s2", 1, 300]])
    );
    assert_eq!(
        list_nodes("-w s2 --exclusive --mem 700"),
        json!([["s2", 2, 700]])
    );
    assert_eq!(
        list_nodes("-w s1 -n 2 --mem 700"),
        json!([["n0", 1, 350], ["n1", 1, 350]])
    );
}

#[test]
fn it_boots_under_banyan_with_what_the_job_has() {
    let cluster = Cluster::plan(3).cores(4).start();
    let nodes = cluster
        .run(&format!("run -w n[1-2] -c 3 --mem 200 {LIST_NODES}"))
        .json();
    assert_eq!(
        fields(&nodes, &["name", "cores", "memory_mib"]),
        json!([["n1", 3, 200], ["n2", 3, 200]])
    );
}
