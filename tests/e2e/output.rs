//! Output and input of jobs in the foreground, and output files.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;

use banyan_tests::{Cluster, RunCaptured, Terminal, wait_until};
use nix::sys::signal::Signal;

/// Writes half a line, and the rest only once the file `go` exists.
const PRINT_HALF_LINE: &str = "printf half; until [ -e go ]; do sleep 0.02; done; echo ' and half'";

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

#[test]
fn a_partial_line_is_live_on_a_pipe_a_file_and_a_terminal() {
    let cluster = Cluster::up(2);
    cluster.write("task.sh", PRINT_HALF_LINE);
    let piped = cluster.spawn("run sh task.sh");
    let mut filed = cluster
        .banyan("run sh task.sh")
        .stdout(File::create(cluster.path("out")).unwrap())
        .spawn()
        .unwrap();
    let terminal = Terminal::open(&cluster, "banyan run sh task.sh");
    piped.await_stdout("half", 1);
    wait_until("half a line in the file", || cluster.read("out") == "half");
    terminal.await_text("half", 1);
    cluster.write("go", "");
    assert_eq!(piped.finish().ok(), "half and half\n");
    assert!(filed.wait().unwrap().success());
    assert_eq!(cluster.read("out"), "half and half\n");
    assert_eq!(terminal.finish(), (Some(0), "half and half\n".to_owned()));
}

#[test]
fn each_stream_goes_to_its_own() {
    let finished = Cluster::up(2).run("run -N 2 sh -c 'echo out; echo err >&2'");
    assert_eq!(finished.stderr, "err\nerr\n");
    assert_eq!(finished.ok(), "out\nout\n");
}

#[test]
fn whole_lines_of_different_tasks_never_mix() {
    let cluster = Cluster::up(3);
    // The shell's echo makes one write for each line.
    cluster.write("task.sh", "pad=$(printf %0900d 0 | tr 0 $BANYAN_RANK); for i in $(seq 2000); do echo \"$i $pad\"; done");
    let piped = cluster.run("run -n 6 sh task.sh").ok();
    cluster.run("run -n 6 -o out sh task.sh").ok();
    for output in [piped, cluster.read("out")] {
        let mut counts = [0; 6];
        for line in output.lines() {
            let rank = line.as_bytes()[line.len() - 1] - b'0';
            counts[usize::from(rank)] += 1;
            assert_eq!(
                line,
                format!(
                    "{} {}",
                    counts[usize::from(rank)],
                    rank.to_string().repeat(900)
                )
            );
        }
        assert_eq!(counts, [2000; 6]);
    }
}

#[test]
fn labels_name_each_lines_task() {
    let cluster = Cluster::up(2);
    let expected = ["0: a", "0: b", "1: a", "1: b", "2: a", "2: b"];
    assert_eq!(
        cluster.run("run -l -n 3 printf 'a\\nb'").sorted_lines(),
        expected
    );
    let id = cluster.submit("--wait -l -n 3 printf 'a\\nb'");
    assert_eq!(cluster.run(&format!("logs {id}")).sorted_lines(), expected);
}

#[test]
fn a_large_binary_stream_passes_through_unchanged() {
    let cluster = Cluster::up(4);
    let bytes = random_bytes(48 << 20);
    cluster.write("in", &bytes);
    let finished = cluster
        .banyan_at(2, "run -w n3 cat")
        .stdin(File::open(cluster.path("in")).unwrap())
        .run();
    assert!(finished.exits(0).stdout == bytes);
}

#[test]
fn only_rank_zero_gets_input() {
    let lines = Cluster::up(2)
        .shell("printf abc | banyan run -l -n 3 wc -c")
        .sorted_lines();
    assert_eq!(lines, ["0: 3", "1: 0", "2: 0"]);
}

#[test]
fn input_is_live_and_its_end_is_not_awaited() {
    let cluster = Cluster::up(1);
    let mut run = cluster
        .banyan("run sh -c 'read a; echo got $a; read b; echo got $b'")
        .stdin(Stdio::piped())
        .start();
    let mut input = run.take_stdin();
    input.write_all(b"one\n").unwrap();
    run.await_stdout("got one", 1);
    input.write_all(b"two\n").unwrap();
    assert_eq!(run.finish().ok(), "got one\ngot two\n");
    assert_eq!(cluster.shell("yes | banyan run head -n 1").ok(), "y\n");
}

#[test]
fn in_the_background_it_leaves_the_terminal_alone_until_it_is_brought_back() {
    let cluster = Cluster::up(1);
    let script = "set -m; banyan run sh -c 'echo started; read a; echo task got $a' & read b; echo shell got $b; fg >/dev/null";
    let mut terminal = Terminal::open(&cluster, script);
    terminal.await_text("started", 1);
    terminal.press("one\n");
    terminal.await_text("shell got one", 1);
    terminal.press("two\n");
    terminal.await_text("task got two", 1);
    assert_eq!(terminal.finish().0, Some(0));
}

#[test]
fn a_closed_output_ends_the_job() {
    let cluster = Cluster::up(2);
    let finished = cluster.shell("{ banyan run -N 2 yes; echo $? > status; } | head -n 1");
    assert_eq!(finished.stderr, "");
    assert_eq!(
        (finished.ok(), cluster.read("status")),
        ("y\n".to_owned(), "141\n".to_owned())
    );
    assert_eq!(cluster.job(1)["state"], "cancelled");
}

#[test]
fn a_full_disk_under_the_output_is_an_error() {
    Cluster::up(1)
        .shell("banyan run echo hi > /dev/full")
        .fails(125, &["No space left"]);
}

#[test]
fn a_job_that_is_stopped_for_its_output_file_does_not_exit_as_if_cancelled() {
    Cluster::up(1)
        .run("run -o /dev/full sh -c 'echo hi; exec sleep 1000'")
        .fails(125, &["No space left"]);
}

#[test]
fn a_stream_that_is_sent_to_itself_is_not_lost() {
    let cluster = Cluster::up(1);
    let options = "-o /dev/stdout -e /dev/stderr";
    let finished = cluster.shell(&format!(
        "echo out | banyan run -i /dev/stdin {options} sh -c 'cat; echo err >&2'"
    ));
    assert_eq!(finished.stderr, "err\n");
    assert_eq!(finished.ok(), "out\n");
    let id = cluster.submit(&format!("--wait {options} echo stored"));
    assert_eq!(cluster.run(&format!("logs {id}")).ok(), "stored\n");
    for options in ["-o /dev/fd/3", "-o /dev/stderr", "-i /dev/stdin"] {
        let refused = cluster.run(&format!("submit {options} true"));
        refused.fails(2, &["is a descriptor of this command"]);
    }
    let task = "sh -c 'echo out; echo err >&2'";
    for error in ["/dev/stderr", "all", "0"] {
        let run = cluster
            .run(&format!("run -o file -e {error} {task}"))
            .exits(0);
        assert_eq!([cluster.read("file"), run.stderr], ["out\n", "err\n"]);
    }
    let id = cluster.submit(&format!("--wait -o queued -e /dev/stderr {task}"));
    let logs = cluster.run(&format!("logs {id}")).exits(0);
    assert_eq!([logs.text(), logs.stderr], ["out\n", "err\n"]);
}

#[test]
fn a_reader_that_stalls_holds_up_its_job_and_nothing_else() {
    let cluster = Cluster::up(2);
    let mut run = cluster
        .banyan("run sh -c 'head -c 100000000 /dev/zero; touch done'")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = run.stdout.take().unwrap();
    output.read_exact(&mut [0]).unwrap();
    assert_eq!(cluster.run("run -N 2 echo").ok(), "\n\n");
    assert!(!cluster.path("done").exists());
    assert_eq!(
        std::io::copy(&mut output, &mut std::io::sink()).unwrap(),
        100_000_000 - 1
    );
    assert!(run.wait().unwrap().success());
}

#[test]
#[ignore = "long"]
fn a_stopped_client_holds_its_cores_only_until_the_time_limit_and_pays_for_them() {
    let plan = Cluster::plan(1).fresh();
    let cluster = plan.config("[sched]\nkill_grace = '1s'").start();
    let task = "echo ready; until [ -e go ]; do sleep 0.02; done; seq 50000";
    let run = cluster.spawn(&format!("run -t 20s sh -c '{task}'"));
    run.await_stdout("ready", 1);
    run.signal(Signal::SIGSTOP);
    cluster.write("go", "");
    let job = cluster.await_job_state(1, "timeout");
    assert!(
        job["reason"].as_str().unwrap().contains("still unread"),
        "{job}"
    );
    let usage = cluster.list("usage --since now-1h");
    assert!(usage[0]["job_seconds"].as_f64().unwrap() > 60.0);
    run.signal(Signal::SIGCONT);
    assert_eq!(
        run.finish().exits(124).stderr,
        "banyan: the job ended before all of its output was read, and the rest is lost\n\
         banyan: job 1 reached its time limit\n"
    );
}

#[test]
fn files_take_the_output() {
    let cluster = Cluster::up(2);
    let task = "sh -c 'echo out; echo err >&2'";
    cluster.write("both", "an older and longer content\n");
    let finished = cluster.run(&format!("run -o both {task}")).exits(0);
    assert_eq!(
        (finished.text(), finished.stderr),
        (String::new(), String::new())
    );
    assert_eq!(cluster.shell("sort both").ok(), "err\nout\n");

    let id = cluster.submit(&format!(
        "--wait -N 2 -J a/b -o %x-%j.out -e %3j.err {task}"
    ));
    assert_eq!(cluster.read(&format!("a_b-{id}.out")), "out\nout\n");
    assert_eq!(cluster.read(&format!("{id:03}.err")), "err\nerr\n");
    let logs = cluster.run(&format!("logs {id}")).exits(0);
    assert_eq!([logs.text(), logs.stderr], ["out\nout\n", "err\nerr\n"]);

    assert_eq!(cluster.run(&format!("run -e only {task}")).ok(), "out\n");
    assert_eq!(cluster.read("only"), "err\n");

    fs::create_dir(cluster.path("sub")).unwrap();
    cluster
        .run("run -n 3 -N 2 -D sub -o task%t printenv BANYAN_RANK")
        .ok();
    assert_eq!(
        cluster.shell("cat sub/task0 sub/task1 sub/task2").ok(),
        "0\n1\n2\n"
    );
}

#[test]
fn a_file_that_cannot_be_written_fails_the_job_by_name() {
    let finished = Cluster::up(1).run("run -o missing/out echo hi");
    assert_ne!(finished.status, 0);
    assert!(
        finished.stderr.contains("missing/out") && finished.stderr.contains("n0"),
        "{}",
        finished.stderr
    );
}

#[test]
fn stored_output_is_exact_and_can_be_followed() {
    let cluster = Cluster::up(2);
    let bytes = random_bytes(3 << 20);
    cluster.write("in", &bytes);
    let id = cluster.submit("--wait sh -c 'cat in; echo err >&2'");
    let logs = cluster.run_at(1, &format!("logs {id}")).exits(0);
    assert!(logs.stdout == bytes);
    assert_eq!(logs.stderr, "err\n");

    cluster.write("task.sh", PRINT_HALF_LINE);
    let follower = cluster.spawn(&format!("logs -f {}", cluster.submit("sh task.sh")));
    follower.await_stdout("half", 1);
    cluster.write("go", "");
    assert_eq!(follower.finish().ok(), "half and half\n");
}

#[test]
fn past_the_limit_stored_output_keeps_its_head_and_tail() {
    let cluster = Cluster::plan(1).config("output_limit = '100K'").start();
    let id = cluster.submit("--wait seq 500000");
    let logs = cluster.run(&format!("logs {id}")).exits(0);
    assert!(logs.stdout.starts_with(b"1\n2\n") && logs.stdout.ends_with(b"499999\n500000\n"));
    assert!(logs.stdout.len() <= 100 << 10);
    let total = cluster.shell("seq 500000").stdout.len();
    assert!(
        logs.stderr
            .contains(&format!("{} bytes", total - logs.stdout.len())),
        "{}",
        logs.stderr
    );
}

#[test]
fn the_file_of_a_silent_task_is_emptied_on_any_node() {
    let cluster = Cluster::up(2);
    cluster.write("out-1", "stale");
    cluster.run("run -N 2 -o out-%t true").ok();
    assert_eq!(cluster.read("out-1"), "");
}
