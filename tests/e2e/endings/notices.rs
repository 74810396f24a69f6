//! What `run`, `show` and a job's own output say about its end.

use banyan_tests::{Cluster, RunCaptured, Terminal, wait_until};

use super::{await_in_file, batch, show};

#[test]
fn a_failed_task_is_named_with_its_node_and_signal() {
    let cluster = Cluster::up(2);
    let crash = "sh -c '[ $BANYAN_RANK != 3 ] || kill -SEGV $$; exit $BANYAN_RANK'";
    let reason = "n1: rank 3 was killed by signal 11 (SIGSEGV)";
    let run = cluster.run(&format!("run -w n[0-1] -n 4 {crash}"));
    run.fails(139, &["job 1 failed", reason]);
    assert_eq!(cluster.job(1)["reason"], reason);
    let run = cluster.run("run -w n0 sh -c 'exit 3'");
    run.fails(3, &["job 2 failed: n0: rank 0 exited with status 3"]);
    let run = cluster.run("run -K -w n1 sh -c 'exit 3'").exits(3);
    assert_eq!(run.stderr.matches("n1").count(), 1, "{}", run.stderr);

    let id = batch(&cluster, "-w n[0-1] -n 4", &format!("banyan run {crash}"));
    cluster.await_job_state(id, "failed");
    let job = show(&cluster, id);
    assert_eq!(job["steps"][0]["reason"], reason, "{job}");
}

#[test]
fn a_batch_jobs_file_has_the_words_that_tools_look_for() {
    let cluster = Cluster::plan(1).cores(4).start();
    let lines = "grep -E '^Sig(Blk|Ign)' /proc/self/status; exec sleep 1000";
    let [limited, cancelled, requeued] = [(); 3].map(|()| batch(&cluster, "-o %j.out", lines));
    for (id, command, reason, due_to) in [
        (
            limited,
            "update -t 1s",
            "it reached its time limit",
            " DUE TO TIME LIMIT",
        ),
        (cancelled, "cancel", "cancelled by", ""),
        (
            requeued,
            "requeue --hold",
            "requeued by",
            " DUE TO JOB REQUEUE",
        ),
    ] {
        let file = format!("{id}.out");
        await_in_file(&cluster, &file, "SigIgn");
        cluster.run(&format!("{command} {id}")).ok();
        let text = await_in_file(&cluster, &file, "***\n");
        let [blocked, ignored, line] = Vec::from_iter(text.lines())[..] else {
            panic!("{text}");
        };
        let is_empty = |set: &str| set.ends_with("0000000000000000");
        assert!(is_empty(blocked) && is_empty(ignored), "{text}");
        assert!(
            line.starts_with(&format!("banyan: job {id} is being stopped: {reason}")),
            "{line}"
        );
        let (_, time) = line
            .split_once(&format!("*** JOB {id} ON n0 CANCELLED AT "))
            .expect(line);
        let shape = time.replace(|c: char| c.is_ascii_digit(), "0");
        assert_eq!(shape, format!("0000-00-00T00:00:00{due_to} ***"));
    }
    let id = batch(&cluster, "-o step.out", "banyan run -t 1s sleep 1000");
    let text = await_in_file(&cluster, "step.out", "DUE TO TIME LIMIT ***");
    assert!(
        text.contains(&format!("*** STEP {id}.0 ON n0 CANCELLED AT")),
        "{text}"
    );
}

#[test]
fn stored_output_gets_one_line_even_if_the_first_node_is_done() {
    let cluster = Cluster::up(3);
    for sleeps in ["true", "[ $BANYAN_RANK != 0 ]"] {
        cluster.submit(&format!("-N 3 -t 4s sh -c '! {sleeps} || exec sleep 1000'"));
    }
    for id in [1, 2] {
        cluster.await_job_state(id, "timeout");
        assert_eq!(
            cluster.run(&format!("logs {id}")).stderr,
            format!("banyan: job {id} is being stopped: it reached its time limit of 4s\n")
        );
    }
}

#[test]
fn a_lost_node_is_reported_by_a_survivor_or_by_the_next_attempt() {
    let mut cluster = Cluster::up(2);
    let task = "sh -c 'echo ready; [ $BANYAN_ATTEMPT = 2 ] || exec sleep 1000'";
    let wide = cluster.submit(&format!("-w n[0-1] --no-requeue -o wide {task}"));
    let alone = cluster.submit(&format!("-w n1 -o alone {task}"));
    await_in_file(&cluster, "wide", "ready\nready\n");
    await_in_file(&cluster, "alone", "ready\n");
    cluster.kill_with_keeper(1);
    cluster.start_agent(1);
    cluster.await_job_state(wide, "failed");
    cluster.await_job_state(alone, "completed");
    let loss = "node n1 came back without its tasks";
    assert_eq!(
        [cluster.read("wide"), cluster.read("alone")],
        [
            format!("ready\nready\nbanyan: job {wide} is being stopped: {loss}\n"),
            format!("ready\nbanyan: job {alone} starts again: {loss}\nready\n"),
        ]
    );
}

#[test]
fn a_suspended_task_gets_to_handle_sigterm() {
    let cluster = Cluster::up(1);
    let id = cluster
        .submit("sh -c 'trap \"exit 7\" TERM; echo $$ >pid; kill -STOP $$; sleep 1000 & wait'");
    let pid = await_in_file(&cluster, "pid", "\n");
    wait_until("the task to stop", || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
        stat.unwrap().contains(") T ")
    });
    cluster.run(&format!("cancel {id}")).ok();
    assert_eq!(cluster.await_job_state(id, "cancelled")["exit_code"], 7);
}

#[test]
fn a_task_that_traps_sigterm_does_not_hide_a_failed_write() {
    let cluster = Cluster::up(1);
    let task = "trap 'exit 3' TERM; echo full; sleep 1000 & wait";
    let run = cluster.banyan("run -o /dev/full sh -c").arg(task).run();
    run.fails(125, &["cannot write /dev/full"]);
}

#[test]
fn alloc_says_what_was_granted_and_passes_on_a_terminal() {
    let cluster = Cluster::up(2);
    let piped = cluster.shell(r"printf 'a\r\nb' | banyan alloc -N 2 cat");
    assert_eq!(piped.stderr, "banyan: job 1 was granted n[0-1]\n");
    assert_eq!(piped.ok(), "a\r\nb");

    cluster.write(
        "task",
        "tty; trap 'echo interrupted; exit 7' INT; echo ready; while :; do sleep 0.02; done",
    );
    let redirected = "banyan alloc sh -c 'echo out; echo err >&2' 2>err";
    let line = format!("{redirected}; banyan alloc banyan alloc sh task; echo status $?");
    let mut terminal = Terminal::open(&cluster, &line);
    terminal.await_text("ready", 1);
    terminal.press("\x03");
    let (_, screen) = terminal.finish();
    assert!(
        screen.starts_with("out\n") && screen.contains("/dev/pts/"),
        "{screen:?}"
    );
    assert!(
        screen.contains("interrupted") && screen.ends_with("status 7\n"),
        "{screen:?}"
    );
    assert!(cluster.read("err").ends_with("\nerr\n"));
}
