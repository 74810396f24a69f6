//! Tests of [`Attempts`] with real processes.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::Duration;

use banyan_api::stream::OutputChannel;
use banyan_keeper::io::{FileWrites, Input, Spawn, SpawnError, StdinSource, Task};
use banyan_sched::{AttemptId, Exit, JobId, Rlimit, Usage, User};
use nix::unistd::Pid;

use super::*;

const A: AttemptId = AttemptId {
    job: JobId(1),
    number: 1,
};
const B: AttemptId = AttemptId {
    job: JobId(2),
    number: 1,
};
const KEEPER: KeeperId = KeeperId(0);
const SIGTERM: u8 = libc::SIGTERM as u8;
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs the calling test in a process of its own, because a keeper reaps every child of its process.
fn in_own_process(test: impl AsyncFnOnce(&mut Attempts, &Path)) {
    const INSIDE: &str = "BANYAN_TEST_ALONE";
    if std::env::var_os(INSIDE).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command
            .args(["--exact", &name])
            .env(INSIDE, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{report}");
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    process::block_on(async {
        let mut attempts = Attempts::new(KEEPER, None)?;
        let test = std::panic::AssertUnwindSafe(test(&mut attempts, dir.path())).catch_unwind();
        let outcome = tokio::time::timeout(TEST_TIMEOUT, test).await;
        attempts.kill_all().await;
        assert!(matches!(outcome, Ok(Ok(()))), "the test failed or hung");
        Ok(())
    })
    .unwrap();
}

fn user() -> User {
    User {
        uid: nix::unistd::geteuid().as_raw(),
        ..User::default()
    }
}

fn command(attempt: AttemptId, words: &[&str]) -> Spawn {
    Spawn {
        is_unbuffered: false,
        user: user(),
        cgroup_limits: Default::default(),
        searches_directory: true,
        role: Default::default(),
        subinstance_files: Vec::new(),
        attempt,
        command: words.iter().map(|&word| word.into()).collect(),
        task_prolog: None,
        task_epilog: None,
        directory: "/".into(),
        umask: None,
        limits: Vec::new(),
        environment: vec![("PATH".into(), "/usr/bin:/bin".into())],
        mpi: banyan_sched::Mpi::None,
        is_launcher: false,
        pmi_job: banyan_pmi::MpiJob::new(
            "job".into(),
            banyan_sched::RankMap {
                tasks: vec![1],
                distribution: Default::default(),
            },
            "n0".into(),
            0,
        ),
        tasks: tasks(1),
    }
}

fn shell(attempt: AttemptId, script: &str) -> Spawn {
    command(attempt, &["sh", "-c", script])
}

fn tasks(count: u32) -> Vec<Task> {
    (0..count)
        .map(|rank| Task {
            rank,
            environment: Vec::new(),
            cpus: Vec::new(),
            memory: Default::default(),
            stdin: StdinSource::Null,
        })
        .collect()
}

#[derive(Debug, Default)]
struct Outcome {
    stdout: String,
    stderr: String,
    exits: Vec<Exit>,
    failures: Vec<SpawnError>,
    usage: Usage,
}

/// Follows an attempt as a keeper would, until its tasks have ended and its cleanup is done.
async fn finish(attempts: &mut Attempts, id: AttemptId, tasks: usize) -> Outcome {
    let mut outcome = Outcome::default();
    loop {
        match attempts.next().await {
            Input::TaskOutput(from, _, channel, bytes) if from == id => {
                let text = std::str::from_utf8(&bytes).unwrap();
                match channel {
                    OutputChannel::Stdout => outcome.stdout += text,
                    OutputChannel::Stderr => outcome.stderr += text,
                }
                continue;
            }
            Input::Exited(from, _, exit) if from == id => outcome.exits.push(exit),
            Input::SpawnFailed(from, _, error) if from == id => outcome.failures.push(error),
            Input::CleanedUp(from, usage) if from == id => return Outcome { usage, ..outcome },
            _ => continue,
        }
        if outcome.exits.len() + outcome.failures.len() == tasks {
            attempts.start_cleanup(id);
        }
    }
}

async fn run(attempts: &mut Attempts, spawn: Spawn) -> Outcome {
    let (id, tasks) = (spawn.attempt, spawn.tasks.len());
    attempts.spawn(spawn);
    let outcome = finish(attempts, id, tasks).await;
    attempts.free(id);
    outcome
}

/// Starts a long-running task, with one sleeping descendant for each way of escaping from it. Returns
/// their pids. The last descendant has dropped its session, its environment and its rlimit tag.
async fn start_process_tree(attempts: &mut Attempts, id: AttemptId) -> Vec<Pid> {
    let script = r#"
        nap='echo $$; exec sleep 600'
        setsid sh -c "$nap" | head -1 &
        (sh -c "$nap" &) | head -1
        (setsid sh -c "$nap" &) | head -1
        (env -i sh -c "$nap" &) | head -1
        (env -i setsid sh -c "$nap" &) | head -1
        echo $$ >&2
        (env -i setsid prlimit --locks=unlimited sh -c "$nap" &) | head -1 >&2
        exec sleep 600
    "#;
    attempts.spawn(shell(id, script));
    let mut text = [String::new(), String::new()];
    while text.concat().lines().count() < 7 {
        if let Input::TaskOutput(_, _, channel, bytes) = attempts.next().await {
            text[channel as usize] += std::str::from_utf8(&bytes).unwrap();
        }
    }
    text.concat()
        .lines()
        .map(|line| Pid::from_raw(line.parse().unwrap()))
        .collect()
}

fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn is_alive(pid: &Pid) -> bool {
    state(*pid).is_some_and(|state| !"ZX".contains(state))
}

async fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

fn writes(truncate: bool, writes: &[(&Path, &'static str)]) -> FileWrites {
    let writes = writes
        .iter()
        .map(|(path, text)| (path.to_str().unwrap().into(), (*text).into()));
    FileWrites {
        user: user(),
        truncate,
        umask: Some(0o027),
        writes: writes.collect(),
        ..FileWrites::default()
    }
}

async fn written(attempts: &mut Attempts, id: AttemptId) -> Result<(), String> {
    match attempts.next().await {
        Input::FilesWritten(from, outcome) if from == id => outcome.map(drop),
        input => panic!("expected {id} to be written, got {input:?}"),
    }
}

#[test]
fn a_task_gets_its_directory_variables_mask_and_limits() {
    in_own_process(async |attempts, _| {
        let mut spawn = shell(
            A,
            "pwd; printenv X XY; umask; ulimit -n; echo oops >&2; exit 3",
        );
        spawn.directory = "/usr".into();
        spawn
            .environment
            .extend([("X".into(), "all".into()), ("XY".into(), "a=b".into())]);
        spawn.tasks[0].environment.push(("X".into(), "own".into()));
        spawn.umask = Some(0o027);
        spawn.limits.push(Rlimit {
            resource: "NOFILE".into(),
            soft: Some(99),
        });
        let outcome = run(attempts, spawn).await;
        assert_eq!(outcome.stdout, "/usr\nown\na=b\n0027\n99\n");
        assert_eq!(
            (&outcome.stderr[..], &outcome.exits[..]),
            ("oops\n", &[Exit::Code(3)][..])
        );
    });
}

#[test]
fn a_task_inherits_no_descriptor_signal_or_session() {
    in_own_process(async |attempts, _| {
        let outcome = run(attempts, shell(A, "ls /proc/$$/fd; true")).await;
        assert_eq!(outcome.stdout, "0\n1\n2\n");
        let status = run(attempts, command(B, &["cat", "/proc/self/status"]))
            .await
            .stdout;
        let field = |name| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap()
        };
        assert_eq!(
            [field("SigBlk:\t"), field("SigIgn:\t")],
            ["0000000000000000"; 2]
        );
        assert_eq!(field("NSsid:"), field("NSpid:"));
    });
}

#[test]
fn a_program_is_sought_on_the_jobs_path_from_the_jobs_directory() {
    in_own_process(async |attempts, dir| {
        for (folder, mode) in [("first", 0o644), ("second", 0o755)] {
            let program = dir.join(folder).join("greet");
            fs::create_dir(dir.join(folder)).unwrap();
            fs::write(&program, format!("echo {folder} $1")).unwrap();
            fs::set_permissions(program, fs::Permissions::from_mode(mode)).unwrap();
        }
        let mut spawn = command(A, &["greet", "hello"]);
        spawn.directory = dir.to_str().unwrap().into();
        spawn.environment = vec![("PATH".into(), "missing:first:second".into())];
        assert_eq!(run(attempts, spawn).await.stdout, "second hello\n");
    });
}

#[test]
fn a_program_is_sought_as_by_the_c_library_and_then_in_the_working_directory() {
    in_own_process(async |attempts, dir| {
        for (name, mode) in [("runs", 0o755), ("text", 0o644)] {
            fs::write(dir.join(name), "echo ran").unwrap();
            fs::set_permissions(dir.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        let too_long = format!("{}:/bin", "/x".repeat(4096));
        for (name, path, expected) in [
            ("true", None, "exits: [Code(0)]"),
            ("true", Some(&too_long[..]), "exits: [Code(0)]"),
            ("true", Some("text:/bin"), "exits: [Code(0)]"),
            ("runs", None, "ran"),
            ("absent", None, "NotFound"),
            ("runs", Some("/bin:"), "ran"),
            ("./runs", Some("/bin"), "ran"),
            ("text", Some(".:/bin"), "Permission denied"),
            ("", Some("/bin"), "NotFound"),
        ] {
            let mut spawn = command(A, &[name]);
            spawn.directory = dir.to_str().unwrap().into();
            spawn.environment = Vec::from_iter(path.map(|path| ("PATH".into(), path.into())));
            let outcome = format!("{:?}", run(attempts, spawn).await);
            assert!(outcome.contains(expected), "{name:?}: {outcome}");
        }
    });
}

#[test]
fn a_task_that_hangs_before_its_exec_blocks_no_other_and_cannot_crash_the_keeper() {
    in_own_process(async |attempts, dir| {
        let fifo = dir.join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut hanging = command(A, &["true"]);
        hanging.tasks[0].stdin = StdinSource::File(fifo.to_str().unwrap().into());
        attempts.spawn(hanging);
        assert_eq!(run(attempts, shell(B, "echo on")).await.stdout, "on\n");
        attempts.signal(A, libc::SIGQUIT as u8);
        assert_eq!(finish(attempts, A, 1).await.exits, [Exit::Code(131)]);
    });
}

#[test]
fn a_task_is_not_charged_with_the_keepers_past_memory() {
    in_own_process(async |attempts, _| {
        drop(std::hint::black_box(vec![1u8; 128 << 20]));
        let usage = run(attempts, command(A, &["true"])).await.usage;
        assert!(usage.peak_kib < 64 << 10, "{usage:?}");
    });
}

#[test]
fn a_task_that_cannot_start_says_why() {
    in_own_process(async |attempts, _| {
        for (spawn, expected) in [
            (command(A, &["no-such-program"]), "NotFound"),
            (
                command(A, &["/etc/passwd"]),
                r#"Other("Permission denied")"#,
            ),
            (command(A, &["a\0b"]), "NUL byte"),
            (
                Spawn {
                    directory: "/no/such".into(),
                    ..shell(A, "")
                },
                r#"Directory("No such file"#,
            ),
        ] {
            let outcome = run(attempts, spawn).await;
            assert!(
                format!("{:?}", outcome.failures).contains(expected),
                "{outcome:?}"
            );
        }
        assert_eq!(
            run(attempts, shell(A, "exit 127")).await.exits,
            [Exit::Code(127)]
        );
    });
}

#[test]
fn a_signal_reaches_tasks_that_are_yet_to_start() {
    in_own_process(async |attempts, _| {
        let realtime = libc::SIGRTMAX() as u8;
        for (id, signal) in [
            (A, Attempts::signal as fn(&mut _, _, _)),
            (B, Attempts::signal_tasks),
        ] {
            attempts.spawn(Spawn {
                tasks: tasks(50),
                ..command(id, &["sleep", "600"])
            });
            signal(attempts, id, realtime);
            assert_eq!(
                finish(attempts, id, 50).await.exits,
                [Exit::Signal(realtime); 50]
            );
        }
    });
}

#[test]
fn a_signal_reaches_the_whole_process_tree_and_no_other() {
    in_own_process(async |attempts, _| {
        let ours = start_process_tree(attempts, A).await;
        let theirs = start_process_tree(attempts, B).await;
        attempts.signal(A, libc::SIGSTOP as u8);
        wait_until(|| ours[..6].iter().all(|&pid| state(pid) == Some('T'))).await;
        assert!(
            theirs
                .iter()
                .all(|&pid| is_alive(&pid) && state(pid) != Some('T'))
        );
    });
}

#[test]
fn cleanup_kills_what_a_task_left_and_nothing_else() {
    in_own_process(async |attempts, _| {
        let first = start_process_tree(attempts, A).await;
        let second = start_process_tree(attempts, B).await;
        syscalls::kill(first[5], SIGTERM);
        assert_eq!(finish(attempts, A, 1).await.exits, [Exit::Signal(SIGTERM)]);
        assert!(!first[..6].iter().any(is_alive) && second.iter().all(is_alive));
        syscalls::kill(second[5], SIGTERM);
        finish(attempts, B, 1).await;
        wait_until(|| !first.iter().chain(&second).any(is_alive)).await;
    });
}

#[test]
fn a_new_keeper_kills_the_tracked_processes_of_a_dead_one() {
    in_own_process(async |_, _| {
        let (dead, living) = (getrandom::u64().unwrap(), getrandom::u64().unwrap());
        let start_tracked = |keeper| {
            let tracking_id = format!("{keeper}.1.1");
            let child = Command::new("sleep")
                .arg("600")
                .env(process_tracker::TRACKING_VARIABLE, tracking_id)
                .spawn();
            Pid::from_raw(child.unwrap().id() as i32)
        };
        let (survivor, other) = (start_tracked(dead), start_tracked(living));
        wait_until(|| procfs::variable(survivor, process_tracker::TRACKING_VARIABLE).is_some())
            .await;
        process_tracker::kill_processes_of(KeeperId(dead));
        wait_until(|| !is_alive(&survivor)).await;
        assert!(is_alive(&other));
    });
}

#[test]
fn a_paused_attempt_is_not_read_until_it_resumes() {
    in_own_process(async |attempts, _| {
        attempts.spawn(shell(A, "echo held"));
        attempts.pause_reading(A, true);
        assert!(matches!(
            attempts.next().await,
            Input::Exited(A, 0, Exit::Code(0))
        ));
        attempts.start_cleanup(A);
        // Whatever came for A during this would be lost.
        assert_eq!(run(attempts, shell(B, "echo free")).await.stdout, "free\n");
        attempts.pause_reading(A, false);
        assert_eq!(finish(attempts, A, 0).await.stdout, "held\n");
    });
}

#[test]
fn a_flood_of_output_blocks_no_other_task() {
    in_own_process(async |attempts, _| {
        attempts.spawn(Spawn {
            tasks: tasks(4),
            ..command(A, &["cat", "/dev/zero"])
        });
        attempts.next().await;
        let outcome = run(attempts, command(B, &["seq", "100000"])).await;
        assert!(
            outcome
                .stdout
                .lines()
                .map(|line| line.parse::<u32>().unwrap())
                .eq(1..=100_000)
        );
    });
}

#[test]
fn input_reaches_the_one_task_that_takes_it() {
    in_own_process(async |attempts, _| {
        let mut spawn = Spawn {
            tasks: tasks(2),
            ..command(A, &["wc", "-c"])
        };
        spawn.tasks[1].stdin = StdinSource::Pipe;
        attempts.spawn(spawn);
        (0..3).for_each(|_| attempts.write_stdin(A, vec![0; 100_000].into()));
        attempts.close_stdin(A);
        let outcome = finish(attempts, A, 2).await;
        assert!(
            ["0\n300000\n", "300000\n0\n"].contains(&&outcome.stdout[..]),
            "{outcome:?}"
        );
    });
}

#[test]
fn input_that_a_task_has_closed_is_reported_broken() {
    in_own_process(async |attempts, _| {
        let mut spawn = shell(A, "exec sleep 600 <&-");
        spawn.tasks[0].stdin = StdinSource::Pipe;
        attempts.spawn(spawn);
        attempts.write_stdin(A, vec![0; 2 << 20].into());
        assert!(matches!(attempts.next().await, Input::StdinBroken(A)));
    });
}

#[test]
fn two_names_for_a_file_empty_it_once_and_share_its_end() {
    in_own_process(async |attempts, dir| {
        let (file, alias, new) = (dir.join("out"), dir.join("alias"), dir.join("new"));
        fs::write(&file, "stale").unwrap();
        fs::hard_link(&file, &alias).unwrap();
        attempts.write_files(
            A,
            writes(
                true,
                &[(&file, "a"), (&alias, "b"), (&file, "c"), (&new, "")],
            ),
        );
        written(attempts, A).await.unwrap();
        attempts.write_files(B, writes(false, &[(&file, "d")]));
        written(attempts, B).await.unwrap();
        assert_eq!(fs::read_to_string(file).unwrap(), "abcd");
        assert_eq!(fs::metadata(new).unwrap().mode() & 0o777, 0o640);
    });
}

#[test]
fn a_file_that_hangs_or_fails_harms_no_other() {
    in_own_process(async |attempts, dir| {
        let (fifo, missing, good) = (dir.join("fifo"), dir.join("no/file"), dir.join("good"));
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        attempts.write_files(A, writes(true, &[(&fifo, "late")]));
        attempts.write_files(B, writes(true, &[(&missing, "lost"), (&good, "kept")]));
        assert!(
            written(attempts, B)
                .await
                .unwrap_err()
                .contains(missing.to_str().unwrap())
        );
        assert_eq!(fs::read_to_string(good).unwrap(), "kept");
        let _reader = fs::File::open(fifo).unwrap();
        written(attempts, A).await.unwrap();
    });
}

#[test]
fn usage_counts_children_and_orphans() {
    in_own_process(async |attempts, _| {
        let work = "import time; kept = b'x' * (64 << 20)\nwhile time.process_time() < 0.2: pass";
        // The orphan holds the pipe open, so `cat` ends when it does.
        let script = format!("python3 -c \"{work}\"; (python3 -c \"{work}\" &) | cat");
        let Usage { cpu_us, peak_kib } = run(attempts, shell(A, &script)).await.usage;
        assert!(
            cpu_us >= 400_000 && peak_kib >= 64 << 10,
            "{cpu_us} us, {peak_kib} KiB"
        );
        let idle = run(attempts, shell(B, "true")).await.usage;
        assert!(idle.cpu_us < cpu_us && idle.peak_kib < peak_kib, "{idle:?}");
    });
}

#[test]
fn a_terminal_that_nobody_reads_any_more_breaks_the_input() {
    in_own_process(async |attempts, _| {
        let mut spawn = shell(A, "stty raw -echo; head -c 1");
        spawn.tasks[0].stdin = StdinSource::Terminal(banyan_sched::WindowSize {
            rows: 24,
            columns: 80,
        });
        attempts.spawn(spawn);
        attempts.write_stdin(A, vec![b'\n'; 2 << 20].into());
        loop {
            match attempts.next().await {
                Input::StdinBroken(A) => break,
                input => assert!(!matches!(input, Input::StdinWritten(_))),
            }
        }
    });
}
