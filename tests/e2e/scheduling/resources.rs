//! What the configuration gives nodes, and what jobs get of it.

use banyan_tests::{Cluster, RunCaptured};
use serde_json::json;

use super::{await_reason, cancel_and_wait, cluster, occupy};

const SITE: &str = "
[sched]
reserved_memory = 100

[[node]]
names = 'n[0-2]'
memory = 1100
features = 'ib'

[[node]]
names = 'n0'
features = 'intel'
gpus = 'a100:4'
weight = 10

[[node]]
names = 'n[1-2]'
features = 'amd'
gres = 'fpga:1'

[licenses]
matlab = 2
";

/// The node of each task of a job with these options.
#[track_caller]
fn task_nodes(cluster: &Cluster, options: &str) -> String {
    let run = cluster.run(&format!("run {options} printenv BANYAN_NODE"));
    run.sorted_lines().join(" ")
}

#[test]
fn jobs_go_to_the_lightest_nodes_that_have_what_they_need() {
    let cluster = cluster(3, SITE);
    cluster.write("hosts", "\u{feff}# spare\r\nn1\r\n");
    for (options, nodes) in [
        ("", "n1"),
        ("-C intel", "n0"),
        ("-N 2 -C 'ib&amd'", "n1 n2"),
        ("-x ./hosts", "n2"),
        ("-w ./hosts --ntasks-per-node 2", "n1 n1"),
        ("-N 2-9", "n0 n1 n2"),
        ("-N 1-3 -n 2", "n1 n2"),
        ("-n 3 --ntasks-per-node 1", "n0 n1 n2"),
        ("-G a100:2 --gpus-per-task 1", "n0 n0"),
        ("--gres fpga -N 1-3", "n1 n2"),
    ] {
        assert_eq!(task_nodes(&cluster, options), nodes, "{options}");
    }
    let node = cluster.node(0);
    assert_eq!(
        json!(["memory_mib", "gpus", "features", "weight"].map(|key| &node[key])),
        json!([1000, 4, ["ib", "intel"], 10])
    );
    let table = cluster.run("nodes").ok();
    assert!(table.contains("4/4") && table.contains("amd"), "{table}");

    for (options, numbers) in [
        ("-N 4", &["4 nodes", "3"][..]),
        ("--mem 1001", &["1001", "1000"]),
        ("-c 2 --mem-per-cpu 501", &["1002", "1000"]),
        ("--gpus-per-node 5", &["5", "4"]),
        ("-G h100:1", &["h100"]),
        ("--gres fpga:2", &["fpga", "2", "1"]),
        ("-L matlab:3", &["matlab", "3", "2"]),
        ("-L ansys", &["ansys"]),
        ("-C 'intel&amd'", &["intel&amd"]),
        ("--threads-per-core 2", &["2 threads"]),
        ("--test-only -N 4", &["4 nodes", "3"]),
    ] {
        cluster
            .run(&format!("submit {options} true"))
            .fails(1, numbers);
    }
}

#[test]
fn nothing_is_given_to_two_jobs() {
    let cluster = cluster(3, SITE);
    for (holder, waiter, reason) in [
        ("-w n1 --mem 600", "-w n1 --mem 600", "memory"),
        ("-w n1 --mem 0", "-w n1 --mem 1", "memory"),
        ("-G 3", "--gres gpu:2", "GPU"),
        ("-w n1 --gres fpga", "-w n1 --gres fpga", "fpga"),
        ("-L matlab:2", "-L matlab", "matlab"),
        ("-w n1 --exclusive", "-w n1", "waiting"),
    ] {
        let first = occupy(&cluster, holder);
        let second = cluster.submit(&format!("{waiter} true"));
        await_reason(&cluster, second, reason);
        assert_eq!(task_nodes(&cluster, "--overlap -n 2 -w n1"), "n1 n1");
        cancel_and_wait(&cluster, first);
        cluster.run(&format!("wait {second}")).ok();
    }
    let id = occupy(&cluster, "-G 3 -L matlab --mem 300");
    let job = cluster.run(&format!("show --json {id}")).json();
    assert_eq!(
        json!(["gpus", "licenses", "mem"].map(|key| &job[key])),
        json!([3, "matlab:1", 300])
    );
    assert_eq!(cluster.run("queue --json").json()["licenses"][0]["free"], 1);
    assert_eq!(
        cluster.run("run -G 1 printenv CUDA_VISIBLE_DEVICES").ok(),
        "3\n"
    );
}

#[test]
fn partitions_set_a_jobs_nodes_and_limits() {
    let cluster = cluster(
        3,
        "[[partition]]\nname = 'debug'\nnodes = 'n0'\ndefault_time = 5\nmax_time = '1h'\n\
         [[partition]]\nname = 'batch'\nnodes = 'n[1-2]'\ndefault = true\nmax_nodes = 1",
    );
    let terms =
        |id| json!(["partition", "time_limit", "nodelist"].map(|key| cluster.job(id)[key].take()));
    assert_eq!(
        terms(cluster.submit("-W true")),
        json!(["batch", null, ["n1"]])
    );
    let first = occupy(&cluster, "-p debug -c 2");
    assert_eq!(terms(first), json!(["debug", 300.0, ["n0"]]));
    assert_eq!(
        terms(cluster.submit("-W -p debug,batch -t 1 true")),
        json!(["batch", 60.0, ["n1"]])
    );

    let with = |variable, value| {
        cluster
            .banyan("submit -t 2h true")
            .env(variable, value)
            .run()
    };
    with("BANYAN_DEFAULT_PARTITION", "debug").fails(1, &["2h", "debug", "1h"]);
    with("SBATCH_PARTITION", "gpu").fails(1, &["gpu", "debug"]);
    with("BANYAN_DEFAULT_NODES", "2").fails(1, &["2 nodes", "batch", "1"]);
    with("BANYAN_DEFAULT_MEM", "lots").fails(2, &["BANYAN_DEFAULT_MEM", "lots"]);

    cluster.run("queue drain -p batch --wait").ok();
    cluster.run("submit true").fails(1, &["batch", "draining"]);
    cluster.run("queue stop -p gpu").fails(1, &["gpu"]);
    let queue = cluster.run("queue status --json").json();
    let partition =
        |at: usize| ["name", "state", "running"].map(|key| &queue["partitions"][at][key]);
    assert_eq!(
        json!([partition(0), partition(1)]),
        json!([["debug", "started", 1], ["batch", "draining", 0]])
    );
    assert!(cluster.run("queue").ok().contains("batch*"));
    assert_eq!(super::ids(&cluster, "jobs --all -p debug"), [first]);
}
