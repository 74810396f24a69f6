//! Slurm's options for sockets, threads, GPUs, sharing and deadlines.

use banyan_tests::{Cluster, RunCaptured};

use super::{await_reason, cancel_and_wait, cluster, occupy};

/// The sorted lines that the tasks print with this `echo`, joined by semicolons.
fn echo(cluster: &Cluster, command: &str, words: &str) -> String {
    let finished = cluster.run(&format!("{command} sh -c 'echo {words}'"));
    finished.sorted_lines().join("; ")
}

#[test]
fn cpus_memory_and_tasks_follow_the_gpus() {
    let config = "[[node]]\nnames = 'n[0-1]'\ngpus = 2\nmemory = 1000";
    let cluster = Cluster::plan(2).cores(4).config(config).start();
    let gpus = |command| {
        echo(
            &cluster,
            command,
            "$BANYAN_RANK $BANYAN_NODE $CUDA_VISIBLE_DEVICES",
        )
    };
    let shared = "0 n0 0; 1 n0 0; 2 n0 1; 3 n0 1; 4 n1 0; 5 n1 0";
    assert_eq!(gpus("run -G 3 --ntasks-per-gpu 2"), shared);
    assert_eq!(gpus("alloc -n 6 --ntasks-per-gpu 2 banyan run"), shared);
    assert_eq!(
        gpus("run -N 1 -n 2 -G 2 --gpu-bind map_gpu:1,0"),
        "0 n0 1; 1 n0 0"
    );
    assert_eq!(
        gpus("run -n 2 --gpus-per-task 1 --gpu-bind none"),
        "0 n0 0,1; 1 n0 0,1"
    );
    let verbose = cluster.run("run -G 1 --gpu-bind verbose,closest true");
    verbose.fails(0, &["rank 0 sees GPU 0"]);

    let held = |options: &str| {
        let id = occupy(&cluster, &format!("-w n0 {options}"));
        let node = cluster.node(0);
        cancel_and_wait(&cluster, id);
        let used =
            |all: &str| node[all].as_u64().unwrap() - node[format!("free_{all}")].as_u64().unwrap();
        (used("cores"), used("memory_mib"))
    };
    assert_eq!(held("-G 2 --cpus-per-gpu 2 --mem-per-gpu 30"), (4, 60));
    assert_eq!(held("--mincpus 3 --mem-per-cpu 10"), (3, 30));
    assert_eq!(held("-O -n 9 --mem-per-cpu 10"), (1, 10));
    cluster
        .run("run -G 1 --cpus-per-gpu 5 true")
        .fails(1, &["5 cores"]);
    cluster
        .run("run -G 1 --mem-per-gpu 2G true")
        .fails(1, &["2048 MiB"]);
}

#[test]
fn tasks_are_packed_overcommitted_and_counted_as_asked() {
    let cluster = Cluster::plan(3).cores(3).start();
    let nodes = |command| echo(&cluster, command, "$BANYAN_NODE");
    assert_eq!(nodes("run -N 2 -n 4 -m block,Pack"), "n0; n0; n0; n1");
    assert_eq!(nodes("run -N 1,2,4"), "n0; n1");
    assert_eq!(nodes("alloc -O -n 4 banyan run"), "n0; n0; n0; n0");
    assert_eq!(nodes("run -s -x 'rack[1-2]-n[01-02],n[0-1]'"), "n2");
    let step = "alloc banyan run -O printenv SLURM_OVERCOMMIT";
    assert_eq!(cluster.run(step).ok(), "1\n");
    let names = cluster
        .run("slurm scontrol show hostnames r[1-2]n[01,5]")
        .ok();
    assert_eq!(names, "r1n01\nr1n5\nr2n01\nr2n5\n");
    cluster.write("hosts", "n2\r\nn1\r\nn2\r\n");
    assert_eq!(nodes("run -F hosts"), "n1; n2");
    let tmp = cluster.node(0)["tmp_mib"].as_u64().unwrap();
    cluster.run(&format!("run --tmp {tmp} true")).ok();
    let too_much = cluster.run(&format!("run --tmp {} true", tmp + 1));
    too_much.fails(1, &["for temporary files", &format!("has {tmp} MiB")]);
}

#[test]
fn a_job_gives_up_at_its_deadline_or_if_it_cannot_start_at_once() {
    let cluster = cluster(1, "[[partition]]\nname = 'p'\nmax_time = '2h'");
    cluster.run("run --immediate=60 true").ok();
    cluster
        .run("submit -t 1h --deadline now+30minutes true")
        .fails(1, &["deadline"]);
    let limit = |options| {
        let id = occupy(&cluster, options);
        let limit = cluster.job(id)["time_limit"].as_f64().unwrap();
        cancel_and_wait(&cluster, id);
        limit
    };
    assert!((1700.0..1800.0).contains(&limit("-t 1h --time-min 5 --deadline now+30minutes")));
    assert_eq!(limit("-t 9h --time-min 5"), 7200.0);

    let other = occupy(&cluster, "--exclusive=user");
    cluster.run("run --exclusive=user true").ok();
    let waiting = cluster.submit("true");
    await_reason(&cluster, waiting, "waiting for free");
    let late = cluster.submit("-H -t 1h --deadline now+2hours true");
    cluster.run(&format!("update {late} -t 119:59")).ok();
    let given_up = cluster.run("run -I true").exits(1).stderr;
    assert!(given_up.contains("--immediate"), "{given_up}");
    let job = cluster.await_job_state(late, "timeout");
    assert!(job["reason"].as_str().unwrap().contains("deadline") && job["start_time"].is_null());
    cancel_and_wait(&cluster, other);
    cluster.await_job_state(waiting, "completed");
}

#[test]
fn accounts_and_mail_are_recorded() {
    let cluster = Cluster::up(1);
    let mut submit =
        cluster.banyan("submit -H -A lab --wckey k --mail-type BEGIN --mail-type END true");
    submit.env("SBATCH_QOS", "long").run().ok();
    assert_eq!(
        cluster.run("show --json 1").json()["mail_type"],
        "BEGIN,END"
    );
    cluster.submit("-H -A dev -q short true");
    for (options, jobs) in [
        ("-A LAB", 1),
        ("-A lab,dev", 2),
        ("--qos long", 1),
        ("-A lab -q short", 0),
    ] {
        assert_eq!(cluster.list(&format!("jobs {options}")).len(), jobs);
    }
    cluster.run("update 1 -A other --wckey ''").ok();
    let job = cluster.job(1);
    let labels = ["account", "qos", "wckey"].map(|key| job[key].as_str());
    assert_eq!(labels, [Some("other"), Some("long"), None]);
}

#[cfg(feature = "hwloc")]
#[test]
fn sockets_and_threads_are_counted_and_bound() {
    let sandbox = banyan_tests::Sandbox::default();
    let machine = "pack:2 [numa(memory=1073741824)] core:2 pu:2(indexes=9000,9001,9002,9003,9004,9005,9006,9007)";
    sandbox
        .shell(&format!("lstopo-no-graphics -i '{machine}' node.xml"))
        .ok();
    let cases = [
        (
            "-n 2 --ntasks-per-socket 1 --cpu-bind v,cores",
            "9000-9001 9004-9005",
        ),
        (
            "-n 3 -m block:cyclic --cpu-bind v,threads",
            "9000 9004 9002",
        ),
        ("-n 2 --hint memory_bound --cpu-bind v,threads", "9000 9004"),
        (
            "-n 5 --hint multithread --cpu-bind v,threads",
            "9000 9001 9002 9003 9004",
        ),
        ("-n 2 --ntasks-per-core 2 --cpu-bind v,threads", "9000 9001"),
        (
            "-n 3 -B 2:2 --cpu-bind v,ldoms",
            "9000-9003 9000-9003 9004-9005",
        ),
        ("-n 3 --cpu-bind cores --mem-bind v,local", "0 0 1"),
        (
            "--sockets-per-node 3",
            "the job needs 3 sockets on one node, but the largest of the instance has 2; ask for less",
        ),
        (
            "--cores-per-socket 3",
            "the job needs sockets of 3 cores on one node, but the largest of the instance has 2; ask for less",
        ),
    ];
    let last_words = r"2>&1 | sort | sed 's/.*rank.* //; s/^banyan: //' | xargs";
    let lines = cases.map(|(options, _)| format!("banyan run {options} true {last_words}"));
    // This job holds three cores, but its steps get only the two that keep the limit.
    let inner_cores = r#"banyan alloc -n 2 --ntasks-per-socket 1 -- banyan nodes --json | tr -d ' ' | grep -o '"cores":[0-9]*'"#;
    sandbox.script("cases", &format!("{}\n{inner_cores}", lines.join("\n")));
    let printed = sandbox.run("start --topology node.xml -- ./cases").ok();
    let expected = cases.map(|(_, expected)| expected);
    assert_eq!(
        Vec::from_iter(printed.lines()),
        [&expected[..], &[r#""cores":2"#]].concat()
    );
}
