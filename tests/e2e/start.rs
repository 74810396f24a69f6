//! `start`: an instance for the length of one command.

use std::os::unix::process::CommandExt;

use banyan_tests::{RunCaptured, Running, Sandbox, Signal, Terminal, send_signal, wait_until};
use nix::sys::signal::killpg;
use nix::unistd::Pid;

/// Has a task with a daemonised child, a child of its own, and prints `ready` when all exist.
const BUSY: &str = "
banyan run -N 2 sh -c '(setsid sleep 1000 &); echo ready; exec sleep 1000' &
setsid sleep 1000 &
wait
";

fn start_busy(sandbox: &Sandbox) -> Running {
    sandbox.write("busy.sh", BUSY);
    let start = sandbox
        .banyan("start -N 3 -- sh busy.sh")
        .process_group(0)
        .start();
    start.await_stdout("ready", 2);
    start
}

fn scratch_directories(sandbox: &Sandbox) -> usize {
    std::fs::read_dir(sandbox.path("tmp")).unwrap().count()
}

fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert_eq!(sandbox.processes(), []);
    assert_eq!(scratch_directories(sandbox), 0);
}

#[test]
fn sixteen_nodes_run_a_job_and_leave_nothing() {
    let sandbox = Sandbox::default();
    let finished = sandbox.run("start -N 16 -- banyan run -N 16 printenv BANYAN_NODE");
    assert_eq!(finished.stderr, "");
    let mut expected: Vec<_> = (0..16).map(|node| format!("n{node}")).collect();
    expected.sort();
    assert_eq!(finished.sorted_lines(), expected);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sixty_four_nodes_run_a_job() {
    let sandbox = Sandbox::default();
    assert_eq!(
        sandbox.run("start -N 64 -- banyan run -N 64 echo").ok(),
        "\n".repeat(64)
    );
    assert_nothing_is_left(&sandbox);
}

#[test]
fn it_needs_no_options_and_brings_its_own_binary() {
    let sandbox = Sandbox::default();
    let nodes = sandbox
        .banyan("start banyan nodes --json")
        .env("PATH", "/nowhere")
        .run()
        .json();
    assert_eq!(nodes.as_array().unwrap().len(), 1);
    assert_eq!(nodes[0]["name"], "n0");
}

#[test]
fn a_launcher_with_an_impossible_rank_is_refused() {
    let sandbox = Sandbox::default();
    let variables = [("PMI_FD", "0"), ("PMI_RANK", "0"), ("PMI_SIZE", "0")];
    let output = sandbox.banyan("start true").envs(variables).run();
    output.fails(1, &["PMI_RANK=0", "PMI_SIZE=0"]);
}

#[test]
fn options_reach_every_agent() {
    let sandbox = Sandbox::default();
    sandbox.write("b.toml", "council = 1\nfanout = 9\n");
    let script = "banyan nodes --json > nodes; banyan tree --json > tree; echo $BANYAN_SOCKET";
    let sockets = sandbox
        .run(&format!(
            "start -N 7 --cores 5 --fanout 2 --config b.toml -- sh -c '{script}'"
        ))
        .ok();
    assert_eq!(sockets.split(':').count(), 7);
    assert_eq!(sandbox.read("nodes").matches(r#""cores":5"#).count(), 7);
    assert_eq!(
        sandbox.read("nodes").matches(r#""council":true"#).count(),
        1
    );
    assert!(sandbox.read("tree").matches(r#""parent":"n0""#).count() <= 4);
}

#[test]
fn it_exits_with_the_commands_status() {
    let sandbox = Sandbox::default();
    assert_eq!(sandbox.run("start -- sh -c 'exit 42'").exits(42).stderr, "");
    sandbox.run("start -- sh -c 'kill -KILL $$'").exits(137);
    sandbox
        .run("start -- no-such-program")
        .fails(127, &["no-such-program"]);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn the_default_command_is_the_users_shell() {
    let sandbox = Sandbox::default();
    assert_eq!(
        sandbox
            .shell("echo 'banyan run -N 2 echo hi' | SHELL=sh banyan start -N 2")
            .ok(),
        "hi\nhi\n"
    );
}

#[test]
fn a_long_tmpdir_does_not_stop_it() {
    let sandbox = Sandbox::default();
    let long = sandbox.path(&"t".repeat(120));
    std::fs::create_dir(&long).unwrap();
    assert_eq!(
        sandbox
            .banyan("start banyan run echo hi")
            .env("TMPDIR", long)
            .run()
            .ok(),
        "hi\n"
    );
}

#[test]
fn jobs_that_outlast_the_command_are_ended() {
    let sandbox = Sandbox::default();
    let script = "mkfifo up; banyan submit --wrap 'setsid sleep 1000 & echo > up; wait'; cat up";
    sandbox.banyan("start -N 2 -- sh -c").arg(script).run().ok();
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sigkill_leaves_nothing() {
    let sandbox = Sandbox::default();
    let start = start_busy(&sandbox);
    assert_eq!(scratch_directories(&sandbox), 1);
    start.signal(Signal::SIGKILL);
    start.finish().exits(-9);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sigkill_of_the_whole_group_leaves_nothing() {
    let sandbox = Sandbox::default();
    let start = start_busy(&sandbox);
    killpg(Pid::from_raw(start.pid() as i32), Signal::SIGKILL).unwrap();
    start.finish().exits(-9);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sigkill_of_its_supervisor_leaves_nothing() {
    let sandbox = Sandbox::default();
    let start = start_busy(&sandbox);
    let is_helper =
        |(pid, command): &(u32, String)| *pid != start.pid() && command.contains(" start -N");
    let (helper, _) = sandbox.processes().into_iter().find(is_helper).unwrap();
    send_signal(helper, Signal::SIGKILL);
    assert!(start.finish().exits(1).stderr.contains("signal 9"));
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sigkill_while_it_starts_leaves_nothing() {
    let sandbox = Sandbox::default();
    let start = sandbox.spawn("start -N 16 -- sleep 1000");
    wait_until("the first agent", || {
        sandbox
            .processes()
            .iter()
            .any(|(_, command)| command.contains(" agent "))
    });
    start.signal(Signal::SIGKILL);
    start.finish().exits(-9);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sigterm_reaches_the_command() {
    let sandbox = Sandbox::default();
    let start =
        sandbox.spawn("start -- sh -c 'trap \"exit 7\" TERM; echo ready; sleep 1000 & wait'");
    start.await_stdout("ready", 1);
    start.signal(Signal::SIGTERM);
    start.finish().exits(7);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn sigterm_ends_it_even_if_the_command_ignores_it() {
    let sandbox = Sandbox::default();
    let start = sandbox.spawn("start -- sh -c 'trap \"\" TERM; echo ready; sleep 1000'");
    start.await_stdout("ready", 1);
    start.signal(Signal::SIGTERM);
    start.finish().exits(143);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn ctrl_c_reaches_the_command_and_not_the_agents() {
    let sandbox = Sandbox::default();
    sandbox.write("inner.sh", "trap 'caught=1' INT; echo ready; until [ $caught ]; do sleep 0.1; done; echo caught; read -r word; banyan run -N 3 echo $word </dev/null");
    let mut terminal = Terminal::open(&sandbox, "exec banyan start -N 3 -- sh inner.sh");
    terminal.await_text("ready", 1);
    terminal.press("\x03");
    terminal.await_text("caught", 1);
    terminal.press("alive\n");
    assert_eq!(
        terminal.finish(),
        (
            Some(0),
            "ready\n^Ccaught\nalive\nalive\nalive\nalive\n".to_owned()
        )
    );
}

#[test]
fn the_death_of_an_agent_does_not_end_it() {
    let sandbox = Sandbox::default();
    let script = "echo ready; read -r _; banyan run -w 'n[1-2]' echo hi";
    let mut start = sandbox
        .banyan("start -N 3 -- sh -c")
        .arg(script)
        .stdin(std::process::Stdio::piped())
        .start();
    start.await_stdout("ready", 1);
    let (agent, _) = sandbox
        .processes()
        .into_iter()
        .find(|(_, command)| command.contains("--name n0 "))
        .unwrap();
    send_signal(agent, Signal::SIGKILL);
    drop(start.take_stdin());
    assert_eq!(start.finish().ok(), "ready\nhi\nhi\n");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_state_directory_is_resumed() {
    let sandbox = Sandbox::default();
    let first = "banyan kvs put k v && banyan submit --wait echo old && banyan drain 'n[0-3]' && banyan submit echo new";
    assert_eq!(
        sandbox
            .banyan("start -N 4 --state-dir state -- sh -c")
            .arg(first)
            .run()
            .ok(),
        "1\n2\n"
    );
    assert!(sandbox.path("state/n3").is_dir());
    let second =
        "banyan kvs get k && banyan undrain n3 && banyan wait 2 && banyan logs 1 && banyan logs 2";
    assert_eq!(
        sandbox
            .banyan("start -N 4 --state-dir state -- sh -c")
            .arg(second)
            .run()
            .ok(),
        "vold\nnew\n"
    );
    assert_eq!(
        sandbox
            .run("start --state-dir state -- banyan exec echo")
            .sorted_lines()
            .len(),
        4
    );
    sandbox
        .run("start -N 2 --state-dir state -- true")
        .fails(1, &["4 nodes", "-N 4"]);
    assert_eq!(sandbox.processes(), []);
}

#[test]
fn a_job_that_was_running_runs_again_on_resume() {
    let sandbox = Sandbox::default();
    sandbox.write(
        "task.sh",
        "[ $BANYAN_ATTEMPT = 2 ] || { echo > up; sleep 1000; }",
    );
    sandbox
        .run("start -N 2 --state-dir state -- sh -c 'mkfifo up; banyan submit sh task.sh; cat up'")
        .ok();
    let jobs = sandbox
        .run("start -N 2 --state-dir state -- sh -c 'banyan wait 1 && banyan jobs 1 --json'")
        .json();
    assert_eq!(jobs[0]["attempt"], 2);
}

#[test]
fn an_agent_keeps_only_the_end_of_a_long_log() {
    let sandbox = Sandbox::default();
    sandbox.write(
        "grow.sh",
        "yes complaint | head -n 200000 >> state/n0.log
         until [ $(wc -c < state/n0.log) -lt 1000000 ]; do banyan nodes > /dev/null; done
         head -n 1 state/n0.log",
    );
    let first_line = sandbox.run("start --state-dir state -- sh grow.sh").ok();
    assert_eq!(first_line, "complaint\n");
}

#[test]
fn a_state_directory_in_use_is_refused() {
    let sandbox = Sandbox::default();
    let first = sandbox.spawn("start --state-dir state -- sh -c 'echo ready; sleep 1000'");
    first.await_stdout("ready", 1);
    sandbox
        .run("start --state-dir state -- true")
        .fails(1, &["state", "in use"]);
    assert_eq!(
        sandbox.run("--socket state/n0/agent.sock run echo hi").ok(),
        "hi\n"
    );
}

#[test]
fn an_agent_that_cannot_start_is_reported_with_its_cause() {
    let sandbox = Sandbox::default();
    std::fs::create_dir(sandbox.path("state")).unwrap();
    sandbox.write("state/n1", "a file in the directory's place");
    sandbox
        .run("start -N 2 --state-dir state -- true")
        .fails(1, &["agent of n1", "state/n1"]);
    assert_eq!(sandbox.processes(), []);
}

#[test]
fn limits_are_checked_before_anything_starts() {
    let sandbox = Sandbox::default();
    sandbox.run("start -N 0 true").fails(2, &["1..=1024"]);
    sandbox.run("start -N 1025 true").fails(2, &["1..=1024"]);
    sandbox
        .run("start --fanout 1 true")
        .fails(2, &["--fanout", "from 2"]);
    sandbox
        .run("start --state-dir a:b true")
        .fails(1, &["a:b", "':'"]);
    let long = "d".repeat(100);
    sandbox
        .run(&format!("start --state-dir {long} true"))
        .fails(1, &[&long, "too long"]);
    assert!(!sandbox.path(&long).exists());
    assert_nothing_is_left(&sandbox);
}
