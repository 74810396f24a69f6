//! A parent's jobs in its children.

use banyan_tests::{Program, RunCaptured, Signal, wait_until};

use super::{await_idle, await_logs, instance, parent_with_two_children, three_levels};
use crate::example;

const LEVELS: [&str; 4] = ["mid/low/n0", "mid/low/n1", "mid/n0", "n0"];

#[test]
fn an_mpi_job_spans_children() {
    let [parent, _east, _west] = &parent_with_two_children();
    for program in [Program::Mpich, Program::OpenMpi] {
        assert_eq!(
            parent.mpi(program, "run -N 4 -n 6 PROGRAM").run().ok(),
            "size=6 sum=15 leaders=0,0,2,2,4,5\n"
        );
        parent
            .mpi(program, "run -N 4 PROGRAM abort 42")
            .run()
            .exits(42);
    }
}

#[test]
fn an_mpi_job_spans_three_levels() {
    let [top, _mid, _low] = &three_levels();
    assert_eq!(
        top.mpi(Program::Mpich, "run -N 4 PROGRAM").run().ok(),
        "size=4 sum=6 leaders=0,1,2,3\n"
    );
}

#[test]
fn input_output_and_status_pass_three_levels() {
    let [top, _mid, _low] = &three_levels();
    let lines = String::from_iter((0..200_000).map(|number| format!("{number}\n")));
    top.write("in", &lines);
    assert!(top.shell("banyan run -w mid/low/n1 cat < in").ok() == lines);
    top.run("run -N 4 sh -c 'exit $((BANYAN_RANK + 3))'")
        .exits(6);

    let stored = top.submit("-w mid/low/n1 sh -c 'cat in; echo $BANYAN_JOB_ID >&2; exit 9'");
    top.run(&format!("wait {stored}")).exits(9);
    let logs = top.run(&format!("logs {stored}"));
    assert_eq!(logs.stderr, format!("{stored}\n"));
    assert!(logs.ok() == lines);

    top.run(
        "submit --wait -N 4 -o all.txt -e %N.err sh -c 'echo $BANYAN_NODE; echo $BANYAN_SIZE >&2'",
    )
    .ok();
    assert_eq!(top.shell("cat all.txt").sorted_lines(), LEVELS);
    assert_eq!(top.read("mid-low-n1.err"), "4\n");
}

#[test]
fn signals_cancellation_and_time_limits_pass_three_levels() {
    let [top, mid, low] = &three_levels();
    top.write(
        "task",
        "trap 'echo told' USR1; echo ready; while :; do sleep 0.02; done",
    );
    for (place, tasks) in [("-w mid/low/n0", 1), ("-N 4", 4)] {
        let id = top.submit(&format!("{place} sh task"));
        await_logs(top, id, "ready", tasks);
        top.run(&format!("signal USR1 {id}")).ok();
        await_logs(top, id, "told", tasks);
        top.run(&format!("cancel {id}")).ok();
        top.await_job_state(id, "cancelled");

        let run = top.spawn(&format!("run {place} sh task"));
        run.await_stdout("ready", tasks);
        run.signal(Signal::SIGTERM);
        run.finish().exits(143);
        top.run(&format!("run -t 1s {place} sleep 600")).exits(124);

        let orphan = top.spawn(&format!("run {place} sh task"));
        orphan.await_stdout("ready", tasks);
        orphan.signal(Signal::SIGKILL);
        [top, mid, low].into_iter().for_each(await_idle);
    }
}

#[test]
fn a_requeue_passes_three_levels_and_a_failed_task_is_named_through_them() {
    let [top, _mid, _low] = &three_levels();
    top.write(
        "task",
        "echo ready; [ $BANYAN_ATTEMPT = 2 ] || exec sleep 600; [ $BANYAN_NODE != mid/low/n1 ]",
    );
    for (place, tasks) in [("-w mid/low/n1", 1), ("-N 4", 4)] {
        let id = top.submit(&format!("{place} sh task"));
        await_logs(top, id, "ready", tasks);
        top.await_job_state(id, "running");
        top.run(&format!("requeue {id}")).ok();
        let job = top.await_job_state(id, "failed");
        let reason = job["reason"].as_str().unwrap();
        assert!(reason.starts_with("mid/low/n1: rank "), "{job}");
        assert_eq!(job["attempt"], 2);
        let notices = top.run(&format!("logs {id}")).stderr;
        assert_eq!(notices.matches("requeued by").count(), 1, "{notices}");
    }
}

#[test]
fn a_lent_script_requeues_itself() {
    let [top, _mid, _low] = &three_levels();
    let lines = "echo $BANYAN_ATTEMPT; [ $BANYAN_ATTEMPT = 3 ] || banyan requeue $SLURM_JOB_ID";
    top.script("job.sh", lines);
    for place in ["-w mid/low/n1", "-N 4"] {
        top.run(&format!("batch -W {place} -o out -e err job.sh"))
            .ok();
        assert_eq!(top.read("out"), "1\n2\n3\n", "{}", top.read("err"));
    }
}

#[test]
fn an_array_is_spread_and_each_member_runs_once() {
    let [parent, _east, _west] = &parent_with_two_children();
    parent
        .run("submit --wait -a 1-300 sh -c 'echo $BANYAN_ARRAY_INDEX ${BANYAN_NODE%/*} >> ran'")
        .ok();
    assert_eq!(
        parent.shell("cut -d' ' -f1 ran | sort -n").ok(),
        parent.shell("seq 300").ok()
    );
    assert_eq!(
        parent.shell("cut -d' ' -f2 ran | sort -u").ok(),
        "east\nwest\n"
    );
}

#[test]
fn an_allocation_spans_children() {
    let [parent, _east, _west] = &parent_with_two_children();
    assert_eq!(
        parent
            .run("alloc -N 4 banyan run printenv BANYAN_NODE")
            .sorted_lines(),
        ["east-n0", "east-n1", "west-n0", "west-n1"]
    );
}

#[test]
fn a_job_is_refused_by_the_size_of_the_whole_federation() {
    let [parent, _east, _west] = &parent_with_two_children();
    parent.run("submit -N 5 true").fails(1, &["5 nodes", "4"]);
    parent
        .run("submit -w north/n0 true")
        .fails(1, &["north/n0"]);
    assert_eq!(
        parent
            .run("run -x east/n[0-1],west/n0 printenv BANYAN_NODE")
            .ok(),
        "west/n1\n"
    );
}

#[test]
fn the_example_builds_a_hierarchy_with_batch_and_submits_at_its_top() {
    let cluster = instance(4, 1);
    let line = |at| format!("{{\"wrap\": \"echo {at} $BANYAN_NODE >> ran\"}}\n");
    cluster.write(
        "jobs",
        String::from_iter((0..40).map(line)) + "{\"wrap\": \"echo wide >> ran\", \"nodes\": 4}\n",
    );
    cluster
        .command(example("hierarchy"))
        .args(["2", "2", "jobs"])
        .run()
        .ok();
    let ran = cluster.read("ran");
    assert_eq!(ran.lines().count(), 44, "{ran}");
    assert!(ran.contains(" part1/") && ran.contains(" part2/"), "{ran}");
    wait_until("the hierarchy to go", || cluster.list("jobs").is_empty());
}
