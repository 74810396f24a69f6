//! Nodes that fail while a job starts.

use banyan_tests::{Cluster, Program, RunCaptured, Running};

use super::{AWAIT_GO, drained, events};

/// Starts a job on 12 nodes of 16, with a spare. In their prolog one dies, one freezes and one fails.
fn run_through_three_faults(start: impl Fn(&Cluster, &str) -> Running) -> (Cluster, String) {
    let mut cluster = Cluster::plan(16).start_with_hooks();
    cluster.write("all.prolog", format!("sleep 1; {AWAIT_GO}"));
    cluster.write("n7.prolog", "sleep 1; echo no GPU; exit 1");
    let run = start(&cluster, "run -N 12 --spare 1");
    [5, 6]
        .iter()
        .for_each(|&node| cluster.await_hooks(node, "prolog"));
    cluster.crash(&[5]);
    cluster.freeze(6);
    cluster.write("go", "");
    let run = run.finish().exits(0);
    for needle in ["n7: the prolog", "no GPU", "it is down"] {
        assert!(run.stderr.contains(needle), "{}", run.stderr);
    }
    assert_eq!(drained(&cluster), [7]);
    (cluster, run.text())
}

#[test]
fn the_tasks_start_once_on_the_final_nodes_although_three_have_failed() {
    let task = "sh -fc 'echo $BANYAN_RANK $BANYAN_SIZE $BANYAN_ATTEMPT $BANYAN_NODELIST'";
    let (cluster, output) =
        run_through_three_faults(|started, run| started.spawn(&format!("{run} {task}")));
    let mut lines = Vec::from_iter(output.lines());
    lines.sort_by_key(|line| (line.len(), *line));
    assert_eq!(
        lines,
        Vec::from_iter((0..12).map(|rank| format!("{rank} 12 1 n[0-4,8-14]")))
    );
    assert_eq!(cluster.hooks(0), "prolog,resize n[0-4,8-14],epilog");
    cluster.thaw(6);
    cluster.await_hooks(6, "prolog,epilog");
}

#[test]
fn an_mpi_program_does_too() {
    for program in [Program::Mpich, Program::OpenMpi] {
        let start =
            |cluster: &Cluster, run: &str| cluster.mpi(program, &format!("{run} PROGRAM")).start();
        let (_cluster, output) = run_through_three_faults(start);
        assert_eq!(output, "size=12 sum=66 leaders=0,1,2,3,4,5,6,7,8,9,10,11\n");
    }
}

#[test]
fn a_job_goes_without_its_slowest_node_which_is_freed_at_once() {
    let cluster = Cluster::plan(4).start_with_hooks();
    cluster.write("n0.prolog", AWAIT_GO);
    let job = cluster.submit("-N 3 --spare 10% sleep 600");
    assert_eq!(cluster.await_job_state(job, "running")["nodelist"][0], "n1");
    cluster.run("drain --wait n0").exits(0);
    assert_eq!(cluster.hooks(0), "prolog,epilog");
    let replaced = "replace n0: enough other nodes were ready first";
    let expected = [
        "submit",
        "prepare n[0-2]",
        "spare n3",
        replaced,
        "start n[1-3]",
    ];
    assert_eq!(events(&cluster, job), expected);
}

#[test]
fn a_node_that_misses_the_launch_timeout_is_replaced_but_not_drained() {
    let cluster = Cluster::plan(2).start_with_hooks();
    cluster.write("n0.prolog", AWAIT_GO);
    let run = cluster.run("run --launch-timeout 2s printenv BANYAN_NODE");
    let notice = "banyan: job 1 replaces n0: it was not ready within the launch timeout\n";
    assert!(run.stderr.ends_with(notice), "{}", run.stderr);
    assert_eq!(run.exits(0).text(), "n1\n");
    cluster.await_idle();
    assert!(drained(&cluster).is_empty());
}

#[test]
fn a_job_that_must_have_the_failed_node_waits_for_it_in_the_queue() {
    let cluster = Cluster::plan(3).start_with_hooks();
    cluster.write("n1.prolog", "rm n1.prolog; exit 1");
    let run = cluster.spawn("run -w n[0-1] printenv BANYAN_ATTEMPT");
    run.await_stderr("back to the queue");
    assert_eq!(
        (cluster.job(1)["state"].as_str(), &*run.stdout()),
        (Some("pending"), "")
    );
    cluster.run("undrain n1").ok();
    assert_eq!(run.finish().exits(0).text(), "1\n1\n");
    assert_eq!(cluster.hooks(2), "");
}

#[test]
fn a_directory_that_exists_nowhere_fails_the_job_and_drains_nothing() {
    let cluster = Cluster::up(4);
    for nodes in [1, 2, 4] {
        let run = cluster
            .run(&format!("run -N {nodes} -D /no/such/place true"))
            .exits(125);
        let last = run.stderr.lines().last().unwrap();
        assert!(
            last.contains("failed") && last.contains("/no/such/place"),
            "{last}"
        );
    }
    cluster.await_idle();
    assert!(drained(&cluster).is_empty());
}

#[test]
fn bad_options_are_refused() {
    let cluster = Cluster::up(1);
    for (options, needle) in [
        ("--spare some", "10%"),
        ("--tolerate most", "none, start or all"),
        ("--launch-timeout 0", "longer than 0"),
        (
            "--tolerate none --spare 1",
            "cannot be combined with --spare",
        ),
    ] {
        cluster
            .run(&format!("run {options} true"))
            .fails(2, &[needle]);
    }
    cluster.run("run --spare 4000000000% true").ok();
}
