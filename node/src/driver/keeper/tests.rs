//! [`Attempts`] against real processes.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::Duration;

use banyan_api::stream::Channel;
use banyan_sched::{AttemptId, Exit, JobId, Limit, Usage, User};
use nix::unistd::Pid;

use super::*;
use crate::keeper::io::{FileWrites, Input, Source, Spawn, SpawnError, Task};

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
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs the calling test in a process of its own, because a keeper reaps every child of its process.
fn alone(test: impl AsyncFnOnce(&mut Attempts, &Path)) {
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
        let outcome = tokio::time::timeout(PATIENCE, test).await;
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
        user: user(),
        bounds: Default::default(),
        role: Default::default(),
        files: Vec::new(),
        attempt,
        command: words.iter().map(|&word| word.into()).collect(),
        task_prolog: None,
        task_epilog: None,
        directory: "/".into(),
        umask: None,
        limits: Vec::new(),
        environment: vec![("PATH".into(), "/usr/bin:/bin".into())],
        mpi: banyan_sched::Mpi::None,
        job: banyan_pmi::Job {
            name: "job".into(),
            map: banyan_sched::Layout::default().rank_map(&Default::default()),
            nodelist: "n0".into(),
            position: 0,
        },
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
            input: Source::Null,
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

/// Follows an attempt as a keeper would, until its tasks have ended and it is swept.
async fn finish(attempts: &mut Attempts, id: AttemptId, tasks: usize) -> Outcome {
    let mut outcome = Outcome::default();
    loop {
        match attempts.next().await {
            Input::Read(from, _, channel, bytes) if from == id => {
                let text = std::str::from_utf8(&bytes).unwrap();
                match channel {
                    Channel::Stdout => outcome.stdout += text,
                    Channel::Stderr => outcome.stderr += text,
                }
                continue;
            }
            Input::Exited(from, _, exit) if from == id => outcome.exits.push(exit),
            Input::SpawnFailed(from, _, error) if from == id => outcome.failures.push(error),
            Input::Swept(from, usage) if from == id => return Outcome { usage, ..outcome },
            _ => continue,
        }
        if outcome.exits.len() + outcome.failures.len() == tasks {
            attempts.sweep(id);
        }
    }
}

async fn run(attempts: &mut Attempts, spawn: Spawn) -> Outcome {
    let (id, tasks) = (spawn.attempt, spawn.tasks.len());
    attempts.spawn(spawn);
    let outcome = finish(attempts, id, tasks).await;
    attempts.release(id);
    outcome
}

/// Starts a task that runs on, with a sleeping descendant for each way of getting away from it.
/// Returns their pids. The last has shed its session, its environment and its tag.
async fn start_family(attempts: &mut Attempts, id: AttemptId) -> Vec<Pid> {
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
        if let Input::Read(_, _, channel, bytes) = attempts.next().await {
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

async fn until(condition: impl Fn() -> bool) {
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
    alone(async |attempts, _| {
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
        spawn.limits.push(Limit {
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
    alone(async |attempts, _| {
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
    alone(async |attempts, dir| {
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
fn a_search_for_a_program_ends_as_the_c_librarys_does() {
    alone(async |attempts, dir| {
        for (name, mode) in [("runs", 0o755), ("text", 0o644)] {
            fs::write(dir.join(name), "echo ran").unwrap();
            fs::set_permissions(dir.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        let too_long = format!("{}:/bin", "/x".repeat(4096));
        for (name, path, expected) in [
            ("true", None, "exits: [Code(0)]"),
            ("true", Some(&too_long[..]), "exits: [Code(0)]"),
            ("true", Some("text:/bin"), "exits: [Code(0)]"),
            ("runs", None, "NotFound"),
            ("runs", Some("/bin:"), "ran"),
            ("./runs", Some("/bin"), "ran"),
            ("text", Some(".:/bin"), "Permission denied"),
            ("", Some("/bin"), "NotFound"),
        ] {
            let mut spawn = command(A, &[name]);
            spawn.directory = dir.to_str().unwrap().into();
            spawn.environment = Vec::from_iter(path.map(|it| ("PATH".into(), it.into())));
            let outcome = format!("{:?}", run(attempts, spawn).await);
            assert!(outcome.contains(expected), "{name:?}: {outcome}");
        }
    });
}

#[test]
fn a_task_that_hangs_before_its_program_holds_up_no_other_and_dumps_no_keeper() {
    alone(async |attempts, dir| {
        let fifo = dir.join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut hanging = command(A, &["true"]);
        hanging.tasks[0].input = Source::File(fifo.to_str().unwrap().into());
        attempts.spawn(hanging);
        assert_eq!(run(attempts, shell(B, "echo on")).await.stdout, "on\n");
        attempts.signal(A, libc::SIGQUIT as u8);
        assert_eq!(finish(attempts, A, 1).await.exits, [Exit::Code(131)]);
    });
}

#[test]
fn a_task_is_not_charged_with_the_keepers_past_memory() {
    alone(async |attempts, _| {
        drop(std::hint::black_box(vec![1u8; 128 << 20]));
        let usage = run(attempts, command(A, &["true"])).await.usage;
        assert!(usage.peak_kib < 64 << 10, "{usage:?}");
    });
}

#[test]
fn a_task_that_cannot_start_says_why() {
    alone(async |attempts, _| {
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
    alone(async |attempts, _| {
        let realtime = libc::SIGRTMAX() as u8;
        attempts.spawn(Spawn {
            tasks: tasks(50),
            ..command(A, &["sleep", "600"])
        });
        attempts.signal(A, realtime);
        assert_eq!(
            finish(attempts, A, 50).await.exits,
            [Exit::Signal(realtime); 50]
        );
    });
}

#[test]
fn a_signal_reaches_the_whole_family_and_no_other() {
    alone(async |attempts, _| {
        let ours = start_family(attempts, A).await;
        let theirs = start_family(attempts, B).await;
        attempts.signal(A, libc::SIGSTOP as u8);
        until(|| ours[..6].iter().all(|&pid| state(pid) == Some('T'))).await;
        assert!(
            theirs
                .iter()
                .all(|&pid| is_alive(&pid) && state(pid) != Some('T'))
        );
    });
}

#[test]
fn a_sweep_kills_what_a_task_left_and_nothing_else() {
    alone(async |attempts, _| {
        let first = start_family(attempts, A).await;
        let second = start_family(attempts, B).await;
        syscalls::kill(first[5], SIGTERM);
        assert_eq!(finish(attempts, A, 1).await.exits, [Exit::Signal(SIGTERM)]);
        assert!(!first[..6].iter().any(is_alive) && second.iter().all(is_alive));
        syscalls::kill(second[5], SIGTERM);
        finish(attempts, B, 1).await;
        until(|| !first.iter().chain(&second).any(is_alive)).await;
    });
}

#[test]
fn a_new_keeper_kills_the_marked_processes_of_a_dead_one() {
    alone(async |_, _| {
        let (dead, living) = (getrandom::u64().unwrap(), getrandom::u64().unwrap());
        let marked = |keeper| {
            let mark = format!("{keeper}.1.1");
            let child = Command::new("sleep")
                .arg("600")
                .env(lineage::MARK, mark)
                .spawn();
            Pid::from_raw(child.unwrap().id() as i32)
        };
        let (heir, other) = (marked(dead), marked(living));
        until(|| procfs::variable(heir, lineage::MARK).is_some()).await;
        lineage::kill_heirs_of(KeeperId(dead));
        until(|| !is_alive(&heir)).await;
        assert!(is_alive(&other));
    });
}

#[test]
fn a_paused_attempt_is_not_read_until_it_resumes() {
    alone(async |attempts, _| {
        attempts.spawn(shell(A, "echo held"));
        attempts.pause_reading(A, true);
        assert!(matches!(
            attempts.next().await,
            Input::Exited(A, 0, Exit::Code(0))
        ));
        attempts.sweep(A);
        // Whatever came for A during this would be lost.
        assert_eq!(run(attempts, shell(B, "echo free")).await.stdout, "free\n");
        attempts.pause_reading(A, false);
        assert_eq!(finish(attempts, A, 0).await.stdout, "held\n");
    });
}

#[test]
fn a_flood_of_output_holds_up_no_other_task() {
    alone(async |attempts, _| {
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
    alone(async |attempts, _| {
        let mut spawn = Spawn {
            tasks: tasks(2),
            ..command(A, &["wc", "-c"])
        };
        spawn.tasks[1].input = Source::Keeper;
        attempts.spawn(spawn);
        (0..3).for_each(|_| attempts.write_input(A, vec![0; 100_000].into()));
        attempts.close_input(A);
        let outcome = finish(attempts, A, 2).await;
        assert!(
            ["0\n300000\n", "300000\n0\n"].contains(&&outcome.stdout[..]),
            "{outcome:?}"
        );
    });
}

#[test]
fn input_that_a_task_has_closed_is_reported_broken() {
    alone(async |attempts, _| {
        let mut spawn = shell(A, "exec sleep 600 <&-");
        spawn.tasks[0].input = Source::Keeper;
        attempts.spawn(spawn);
        attempts.write_input(A, vec![0; 2 << 20].into());
        assert!(matches!(attempts.next().await, Input::InputBroken(A)));
    });
}

#[test]
fn two_names_for_a_file_empty_it_once_and_share_its_end() {
    alone(async |attempts, dir| {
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
    alone(async |attempts, dir| {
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
    alone(async |attempts, _| {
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
    alone(async |attempts, _| {
        let mut spawn = shell(A, "stty raw -echo; head -c 1");
        spawn.tasks[0].input = Source::Terminal(banyan_sched::Window {
            rows: 24,
            columns: 80,
        });
        attempts.spawn(spawn);
        attempts.write_input(A, vec![b'\n'; 2 << 20].into());
        loop {
            match attempts.next().await {
                Input::InputBroken(A) => break,
                input => assert!(!matches!(input, Input::InputWritten(_))),
            }
        }
    });
}
