//! Who reads input, whose output is kept, and how files are opened.

use banyan_tests::{Cluster, RunCaptured};

#[test]
fn input_goes_to_one_rank_to_all_or_to_none() {
    let cluster = Cluster::up(2);
    let read = |who: &str| {
        let run = format!("banyan run -N 2 -n 4 -m cyclic -l -i {who} wc -c");
        cluster
            .shell(&format!("head -c 3000000 /dev/zero | {run}"))
            .sorted_lines()
    };
    assert_eq!(read("3"), ["0: 0", "1: 0", "2: 0", "3: 3000000"]);
    assert_eq!(
        read("all"),
        [0, 1, 2, 3].map(|rank| format!("{rank}: 3000000"))
    );
    assert_eq!(
        cluster
            .shell("echo left | { banyan run -i none wc -c; cat; }")
            .ok(),
        "0\nleft\n"
    );
    cluster.run("run -n 2 -i 2 true").fails(2, &["no rank 2"]);
}

#[test]
fn tasks_that_leave_do_not_hold_up_the_input_of_the_rest() {
    let cluster = Cluster::up(2);
    let run = "banyan run -N 2 -n 4 -i all sh -c '[ $BANYAN_RANK != 3 ] || wc -c'";
    assert_eq!(
        cluster
            .shell(&format!("head -c 3000000 /dev/zero | {run}"))
            .ok(),
        "3000000\n"
    );
}

#[test]
fn each_task_opens_its_input_file() {
    let cluster = Cluster::up(2);
    cluster.write("in0", "a\n");
    cluster.write("in1", "b\n");
    assert_eq!(
        cluster.run("run -N 2 -l -i in%t cat").sorted_lines(),
        ["0: a", "1: b"]
    );
    cluster.run("submit --wait -n 2 -i in1 -o out cat").ok();
    assert_eq!(cluster.read("out"), "b\nb\n");
    let missing = cluster.run("run -w n1 -i missing cat").exits(125).stderr;
    assert!(
        missing.contains("n1: cannot read the input file \"missing\""),
        "{missing}"
    );
}

#[test]
fn output_may_be_dropped_or_kept_of_one_rank() {
    let cluster = Cluster::up(2);
    for (options, stdout, stderr) in [
        ("-N 2 -o none", "", ""),
        ("-N 2 -o 1", "o1\n", "e1\n"),
        ("-N 2 -o 1 -e 0", "o1\n", "e0\n"),
        ("-o all -e none", "o0\n", ""),
    ] {
        let task = "sh -c 'echo o$BANYAN_RANK; echo e$BANYAN_RANK >&2'";
        let run = cluster.run(&format!("run {options} {task}")).exits(0);
        assert_eq!((&*run.text(), &*run.stderr), (stdout, stderr), "{options}");
    }
    assert!(!cluster.path("none").exists());
}

#[test]
fn the_open_mode_says_whether_a_file_is_emptied() {
    let cluster = Cluster::up(1);
    cluster.write("out", "old\n");
    cluster.run("run -o out --open-mode append echo more").ok();
    assert_eq!(cluster.read("out"), "old\nmore\n");
    cluster.run("run -o out --open-mode truncate echo new").ok();
    assert_eq!(cluster.read("out"), "new\n");
}

#[test]
fn a_wild_job_name_stays_one_file_name_and_out_of_the_logs() {
    let cluster = Cluster::up(1);
    let name = "../a\n\x1b[2J";
    let run = |file: &str| {
        cluster
            .banyan("run -J")
            .args([name, "-o", file, "echo", "hi"])
            .run()
    };
    run("%x.out").ok();
    assert_eq!(cluster.read(".._a__[2J.out"), "hi\n");
    run("missing/%x").fails(125, &["missing/.._a__[2J"]);
    assert!(!cluster.log(0).contains('\x1b'));
}

#[test]
fn a_lost_node_does_not_hold_up_the_input_of_the_rest() {
    let mut cluster = Cluster::up(4);
    let input = "{ until [ -e go ]; do sleep 0.02; done; head -c 3000000 /dev/zero; }";
    let run = "banyan run -k -w n0,n3 -i all sh -c 'echo ready; wc -c'";
    let run = cluster
        .command("sh")
        .args(["-c", &format!("{input} | {run}")])
        .start();
    run.await_stdout("ready", 2);
    cluster.kill_with_keeper(3);
    cluster.run("node down n3").ok();
    cluster.write("go", "");
    assert_eq!(run.finish().text(), "ready\nready\n3000000\n");
}
