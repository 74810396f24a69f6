//! `run --pty`.

use banyan_tests::{Cluster, Signal, Terminal, send_signal, wait_for};

/// Runs `line` between two looks at the terminal's modes, which must agree.
fn open(cluster: &Cluster, line: &str) -> Terminal {
    let check = r#"[ "$(stty -g)" = "$before" ] && echo restored"#;
    Terminal::open(
        cluster,
        &format!("before=$(stty -g); {line}; echo status $?; {check}"),
    )
}

#[test]
fn rank_0_has_a_terminal_that_gets_every_key_and_the_windows_size() {
    let cluster = Cluster::up(2);
    let task = "
        [ $BANYAN_RANK = 0 ] || exec echo other rank
        trap 'echo size $(stty size)' WINCH
        trap 'echo interrupted; exit 7' INT
        echo size $(stty size </dev/tty)
        read -r line; echo got $line >&2
        while :; do sleep 0.02; done";
    cluster.write("task", task);
    let resize = "(until [ -e go ]; do sleep 0.02; done; stty rows 50 </dev/tty) &";
    let line = format!("stty rows 30 cols 100; {resize} banyan run -w n0,n1 --pty sh task");
    let mut terminal = open(&cluster, &line);
    terminal.await_text("size 30 100", 1);
    terminal.press("helx");
    terminal.await_text("helx", 1);
    terminal.press("\x7flo\r");
    terminal.await_text("got hello", 1);
    cluster.write("go", "");
    terminal.await_text("size 50 100", 1);
    terminal.press("\x03");
    let (_, screen) = terminal.finish();
    assert!(
        screen.ends_with(
            "interrupted\nbanyan: job 1 failed: n0: rank 0 exited with status 7\nstatus 7\nrestored\n"
        ),
        "{screen:?}"
    );
    assert_eq!(screen.matches("helx").count(), 1, "{screen:?}");
    assert!(
        !screen.contains("other rank") && !screen.contains('\r'),
        "{screen:?}"
    );
}

#[test]
fn the_terminal_is_restored_however_the_job_ends() {
    let cluster = Cluster::up(1);
    let run = "banyan run --pty sh -c 'echo ready; exec sleep 1000'";
    let start = || {
        let terminal = open(&cluster, &format!("sh -c \"echo \\$\\$ >pid; exec {run}\""));
        terminal.await_text("ready", 1);
        terminal
    };
    let assert_restored = |terminal: Terminal| {
        let (_, screen) = terminal.finish();
        assert!(screen.ends_with("status 143\nrestored\n"), "{screen:?}");
    };
    let terminal = start();
    let pid = wait_for("the client's pid", || {
        cluster.read("pid").trim().parse().ok()
    });
    send_signal(pid, Signal::SIGTERM);
    assert_restored(terminal);
    let terminal = start();
    cluster.run("cancel 2").ok();
    assert_restored(terminal);
}

#[test]
fn piped_input_ends_on_the_terminal_too() {
    let cluster = Cluster::up(1);
    let run = cluster.shell("printf abc | banyan run --pty sh -c 'test -t 0 && cat >got'");
    assert_eq!(
        (run.ok(), cluster.read("got")),
        ("abc".into(), "abc".into())
    );
    cluster.run("submit --pty true").fails(2, &["--pty", "run"]);
}
