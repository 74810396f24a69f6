//! What tasks are given, how they are signalled, and what their ends mean.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use banyan_tests::{
    Cluster, RunCaptured, Signal, Terminal, is_alive, send_signal, wait_for, wait_until,
};

/// Names each signal that it gets, and exits with 3 at SIGTERM.
const TRAPPING: &str = "
for signal in INT HUP QUIT USR1 USR2; do trap \"echo got $signal\" $signal; done
trap 'exit 3' TERM
echo ready
while :; do sleep 1000 & wait; done
";

#[test]
fn the_exit_status_is_the_largest_of_the_tasks() {
    let cluster = Cluster::up(2);
    assert_eq!(
        cluster
            .run("run -n 4 sh -c 'exit $((BANYAN_RANK * 5 % 12))'")
            .exits(10)
            .stderr
            .rsplit_once(": ")
            .map(|(_, ending)| ending),
        Some("rank 2 exited with status 10\n")
    );
    assert_eq!(
        (&cluster.job(1)["exit_code"], &cluster.job(1)["cause"]),
        (&10.into(), &"exit".into())
    );
    cluster
        .run("run -N 2 sh -c '[ $BANYAN_RANK = 0 ] || kill -KILL $$'")
        .exits(137);
    assert_eq!(
        (&cluster.job(2)["signal"], &cluster.job(2)["cause"]),
        (&9.into(), &"signal".into())
    );
    cluster
        .run("submit --wait sh -c 'exit 5'")
        .fails(5, &["job 3 failed"]);
    cluster.run("wait 2").fails(137, &["job 2 failed"]);
}

#[test]
fn a_task_that_cannot_start_names_its_node() {
    let cluster = Cluster::up(2);
    cluster
        .run("run -w n1 no-such-program")
        .fails(127, &["no-such-program", "n1"]);
    cluster
        .run("run -w n1 -o out no-such-program")
        .fails(127, &["no-such-program", "n1"]);
    cluster.write("plain", "echo hi");
    cluster
        .run("run -w n1 ./plain")
        .fails(126, &["./plain", "n1"]);
    let finished = cluster.run("run -w n1 -D /no/such/place true");
    assert!(
        finished.status != 0
            && finished.stderr.contains("/no/such/place")
            && finished.stderr.contains("n1")
    );
}

#[test]
fn tasks_know_their_place() {
    let cluster = Cluster::up(2);
    let task = "set -f; echo $BANYAN_RANK/$BANYAN_SIZE $BANYAN_NODE.$BANYAN_LOCAL_RANK $BANYAN_NODELIST $BANYAN_JOB_ID.$BANYAN_ATTEMPT ${BANYAN_ARRAY_ID-none}";
    let lines = cluster
        .banyan("run -n 4 -w n[0-1] sh -c")
        .arg(task)
        .env("BANYAN_ARRAY_ID", "9")
        .run()
        .sorted_lines();
    let expected = ["0/4 n0.0", "1/4 n0.1", "2/4 n1.0", "3/4 n1.1"]
        .map(|place| format!("{place} n[0-1] 1.1 none"));
    assert_eq!(lines, expected);
    assert_eq!(
        cluster
            .run("run -w n1 printenv BANYAN_SOCKET")
            .ok()
            .trim_end(),
        cluster.socket(1).to_str().unwrap()
    );
}

#[test]
fn tasks_inherit_from_their_submitter() {
    let cluster = Cluster::up(1);
    let script = "mkdir -p a/b; cd a; umask 027; ulimit -S -n 321
        X='two words' banyan run sh -c 'pwd; umask; ulimit -S -n; echo $X'; banyan run -D b pwd";
    let directory = cluster.path("a").display().to_string();
    assert_eq!(
        cluster.shell(script).ok(),
        format!("{directory}\n0027\n321\ntwo words\n{directory}/b\n")
    );
}

#[test]
fn everything_from_the_command_on_is_the_commands() {
    let cluster = Cluster::up(1);
    assert_eq!(
        cluster
            .run("run echo -N 5 --help -- --socket '$(x) *'")
            .ok(),
        "-N 5 --help -- --socket $(x) *\n"
    );
    let odd = OsStr::from_bytes(b"\xff\n");
    assert_eq!(
        cluster
            .banyan("run printf %s")
            .arg(odd)
            .run()
            .exits(0)
            .stdout,
        odd.as_bytes()
    );
    assert_eq!(cluster.run("run --wrap 'echo a | tr a b'").ok(), "b\n");
}

#[test]
fn fewer_tasks_than_nodes_lowers_the_nodes() {
    let finished = Cluster::up(2).run("run -N 2 -n 1 echo hi");
    assert!(finished.stderr.contains("lowered to 1"));
    assert_eq!(finished.ok(), "hi\n");
}

#[test]
fn signals_reach_all_tasks() {
    let cluster = Cluster::up(2);
    cluster.write("task.sh", TRAPPING);
    let run = cluster.spawn("run -n 3 sh task.sh");
    run.await_stdout("ready", 3);
    for signal in [
        Signal::SIGINT,
        Signal::SIGHUP,
        Signal::SIGQUIT,
        Signal::SIGUSR1,
    ] {
        run.signal(signal);
        run.await_stdout(&signal.as_str().replace("SIG", "got "), 3);
    }
    cluster.run("signal usr2 1").ok();
    run.await_stdout("got USR2", 3);
    run.signal(Signal::SIGTERM);
    run.finish().exits(3);
}

#[test]
fn ctrl_c_at_a_terminal_interrupts_the_tasks() {
    let cluster = Cluster::up(2);
    let mut terminal = Terminal::open(
        &cluster,
        "exec banyan run -N 2 sh -c 'echo ready; exec sleep 1000'",
    );
    terminal.await_text("ready", 2);
    terminal.press("\x03");
    assert_eq!(terminal.finish().0, Some(130));
    assert_eq!(cluster.job(1)["signal"], 2);
}

#[test]
fn repeated_ctrl_c_cancels_tasks_that_carry_on() {
    let cluster = Cluster::up(1);
    let mut run = cluster.spawn("run sh -c 'trap \"\" INT; echo ready; sleep 1000'");
    run.await_stdout("ready", 1);
    wait_until("run to give in", || {
        run.signal(Signal::SIGINT);
        run.has_exited()
    });
    cluster.await_job_state(1, "cancelled");
}

#[test]
fn ctrl_c_cancels_a_job_that_is_still_queued() {
    let cluster = Cluster::plan(1).cores(1).start();
    cluster.submit("sleep 1000");
    let run = cluster.spawn("run touch ran");
    run.await_stderr("job 2 is waiting");
    run.signal(Signal::SIGINT);
    run.finish().exits(130);
    assert_eq!(
        (&cluster.job(2)["state"], &cluster.job(2)["start_time"]),
        (&"cancelled".into(), &().into())
    );
}

#[test]
fn signals_get_through_while_output_is_blocked() {
    let cluster = Cluster::up(1);
    let mut run = cluster
        .banyan("run sh -c 'trap \"touch got; exit\" USR1; yes & wait'")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    run.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    send_signal(run.id(), Signal::SIGUSR1);
    wait_until("the task to get the signal", || {
        cluster.path("got").exists()
    });
    run.stdout = None;
    wait_for("run to exit", || run.try_wait().unwrap());
}

#[test]
fn a_job_ends_with_its_client() {
    let cluster = Cluster::up(2);
    let run = cluster.spawn("run -w n1 sh -c 'echo $$; exec sleep 1000'");
    let task = run.await_stdout("\n", 1).trim().parse().unwrap();
    run.signal(Signal::SIGKILL);
    cluster.await_job_state(1, "cancelled");
    assert!(!is_alive(task));
}

#[test]
fn the_time_limit_ends_a_job() {
    let cluster = Cluster::up(2);
    cluster
        .run("run -N 2 -t 500ms sleep 1000")
        .fails(124, &["job 1", "time limit"]);
    assert_eq!(
        (&cluster.job(1)["state"], &cluster.job(1)["time_limit"]),
        (&"timeout".into(), &0.5.into())
    );
    cluster.run("run -t 2 true").ok();
    assert_eq!(cluster.job(2)["time_limit"], 120.0);
}

#[test]
fn cancel_reaches_every_process_even_daemons_that_ignore_sigterm() {
    let cluster = Cluster::up(2);
    cluster.write("daemon.sh", "trap '' TERM; echo $$; exec sleep 1000");
    let id =
        cluster.submit("-N 2 sh -c '(setsid sh daemon.sh &); sleep 1000 & echo $!; echo $$; wait'");
    let logs = cluster.spawn(&format!("logs -f {id}"));
    let pids: Vec<u32> = logs
        .await_stdout("\n", 6)
        .lines()
        .map(|pid| pid.parse().unwrap())
        .collect();
    assert!(pids.iter().all(|&pid| is_alive(pid)));
    cluster.run(&format!("cancel {id}")).ok();
    cluster
        .run(&format!("wait {id}"))
        .fails(143, &["cancelled"]);
    assert!(!pids.iter().any(|&pid| is_alive(pid)));
    assert!(
        cluster
            .list("nodes")
            .iter()
            .all(|node| node["usage"] == "idle")
    );
    cluster.run(&format!("cancel {id}")).ok();
}
