//! What agents find, and the part of it that each task gets.

use std::collections::BTreeSet;

use banyan_tests::{Cluster, RunCaptured, Sandbox};

/// Prints the hardware threads that it may run on.
const AFFINITY: &str = "python3 -c 'import os; print(*os.sched_getaffinity(0))'";

fn parse_cpu_sets(output: &str) -> Vec<BTreeSet<u32>> {
    let set = |line: &str| line.split(' ').map(|cpu| cpu.parse().unwrap()).collect();
    output.lines().map(set).collect()
}

fn own_affinity(sandbox: &Sandbox) -> BTreeSet<u32> {
    parse_cpu_sets(&sandbox.shell(AFFINITY).ok()).remove(0)
}

#[test]
fn tasks_divide_the_real_cores_unless_told_not_to() {
    let sandbox = Sandbox::default();
    let cores = &sandbox.run("start -- banyan nodes --json").json()[0]["cores"];
    let run = |options: &str| {
        parse_cpu_sets(
            &sandbox
                .run(&format!("start -- banyan run {options} {AFFINITY}"))
                .ok(),
        )
    };
    let mut given = Vec::from_iter(run(&format!("-n {cores}")).into_iter().flatten());
    given.sort_unstable();
    assert_eq!(given, Vec::from_iter(own_affinity(&sandbox)));
    assert_eq!(run("--cpu-bind none"), [own_affinity(&sandbox)]);
    let last = *given.last().unwrap();
    assert_eq!(run(&format!("--cpu-bind map_cpu:{last}")), [[last].into()]);
    let verbose = sandbox.run(&format!(
        "start -- banyan run --cpu-bind v,map_cpu:{last} true"
    ));
    verbose.fails(0, &[&format!("n0: rank 0 is bound to CPU {last}")]);
}

#[test]
fn agents_on_one_host_bind_to_different_cores() {
    let cluster = Cluster::plan(2).cores(1).start();
    let bound = parse_cpu_sets(&cluster.run(&format!("run -N 2 {AFFINITY}")).ok());
    let all = own_affinity(&cluster);
    assert!(
        bound[0].is_disjoint(&bound[1]) || bound[0] == all,
        "{bound:?}"
    );
    let cores = &cluster.run("start -- banyan nodes --json").json()[0]["cores"];
    assert_eq!(bound[0] == all, cores == 1);
    assert_eq!(
        parse_cpu_sets(&cluster.run(&format!("exec -w n0 {AFFINITY}")).ok()[4..]),
        [all]
    );
}

#[test]
fn nothing_is_bound_where_more_cores_are_declared_than_exist() {
    let sandbox = Sandbox::default();
    let all = own_affinity(&sandbox);
    let run = sandbox.run(&format!(
        "start --cores {} -- banyan run {AFFINITY}",
        all.len() + 1
    ));
    assert_eq!(parse_cpu_sets(&run.ok()), [all]);
}

#[test]
fn a_job_without_gpus_sees_none_whatever_it_inherits() {
    let cluster = Cluster::up(1);
    let mut run = cluster.banyan("run printenv CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES");
    run.env("CUDA_VISIBLE_DEVICES", "0")
        .env("ROCR_VISIBLE_DEVICES", "1");
    assert_eq!(run.run().ok(), "\n\n");
}

#[test]
fn jobs_that_share_a_node_see_different_gpus() {
    let cluster = Cluster::plan(1)
        .cores(3)
        .config("[[node]]\nnames = 'n0'\ngpus = 5")
        .start();
    let show = "echo $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES";
    let first = cluster.spawn(&format!("run -G 1 sh -c '{show}; exec sleep 1000'"));
    assert_eq!(first.await_stdout("\n", 1), "0 0\n");
    let run = |options| {
        cluster
            .run(&format!("run {options} sh -c '{show}'"))
            .sorted_lines()
    };
    assert_eq!(run("-n 2 --gpus-per-task 2"), ["1,2 1,2", "3,4 3,4"]);
    assert_eq!(run("-n 2 --gres gpu:2"), ["1,2 1,2"; 2]);
    assert_eq!(run("-n 1"), [""]);
    cluster.run("cancel 1").ok();
    assert_eq!(run("--exclusive"), ["0,1,2,3,4 0,1,2,3,4"]);
}

#[test]
fn gpus_are_numbered_alike_for_all_jobs() {
    let cluster = Cluster::plan(1)
        .config("[[node]]\nnames = 'n0'\ngpus = 1")
        .start();
    let mut run = cluster.banyan("run -G 1 printenv CUDA_DEVICE_ORDER");
    run.env("CUDA_DEVICE_ORDER", "FASTEST_FIRST");
    assert_eq!(run.run().ok(), "PCI_BUS_ID\n");
}

#[cfg(feature = "hwloc")]
#[test]
fn a_topology_file_replaces_the_real_cores() {
    let sandbox = Sandbox::default();
    let machine = "pack:2 [numa(memory=1073741824)] core:2 pu:2(indexes=9000,9001,9002,9003,9004,9005,9006,9007)";
    sandbox
        .shell(&format!("lstopo-no-graphics -i '{machine}' node.xml"))
        .ok();
    let start =
        |command: &str| sandbox.run(&format!("start --topology node.xml -- banyan {command}"));
    let node = &start("nodes --json").json()[0];
    assert_eq!(
        (&node["cores"], &node["threads_per_core"]),
        (&4.into(), &2.into())
    );
    let bound = start("run -n 3 --cpu-bind verbose,sockets true")
        .exits(0)
        .stderr;
    for line in [
        "rank 1 is bound to CPUs 9000-9003",
        "rank 2 is bound to CPUs 9004-9005",
    ] {
        assert!(bound.contains(line), "{bound}");
    }
    start("run --cpu-bind verbose true").fails(0, &["rank 0 is not bound"]);

    for text in ["", "<topology version=\"2.0\"><object"] {
        sandbox.write("node.xml", text);
        start("nodes").fails(1, &["node.xml", "lstopo"]);
    }
    sandbox
        .run("start --topology missing.xml -- true")
        .fails(1, &["missing.xml", "No such file"]);
}

#[cfg(not(feature = "hwloc"))]
#[test]
fn a_build_without_hwloc_says_how_to_get_it() {
    let start = Sandbox::default().run("start --topology node.xml -- true");
    start.fails(1, &["--features hwloc"]);
}

#[test]
fn memory_is_bound_to_the_numa_nodes_that_the_job_names() {
    let cluster = Cluster::up(1);
    // A kernel without NUMA has no policies, and a container may forbid them.
    let probe = format!(
        "python3 -c 'import ctypes; exit(ctypes.CDLL(None).syscall({}, 0, 0, 0))'",
        nix::libc::SYS_set_mempolicy
    );
    let has_policies = cluster.shell(&probe).status == 0;
    for (binding, policy) in [
        ("none", "default"),
        ("map_mem:0", "bind:0"),
        ("prefer,mask_mem:3", "prefer:0"),
    ] {
        let run = format!("run --mem-bind {binding} sh -c 'head -1 /proc/self/numa_maps; true'");
        let first_mapping = cluster.run(&run).exits(0).text();
        assert!(
            !has_policies || first_mapping.contains(policy),
            "{first_mapping}"
        );
    }
    cluster
        .run("run --mem-bind map_mem:63 true")
        .fails(126, &["--mem-bind"]);
}
