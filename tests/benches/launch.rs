//! Measures starting an instance, alone and inside a job, and how soon an unfinished line of output appears.
//!
//! ```text
//! cargo bench -p banyan-tests --bench launch
//! ```
//!
//! The exit status is 1 if a row misses its target.

use std::io::Read;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant, SystemTime};

use banyan_tests::{Cluster, Sandbox, print_header, print_row};

const TRIALS: usize = 20;
const LINE_TARGET: Duration = Duration::from_millis(100);
const BATCH_TARGET: Duration = Duration::from_millis(500);
/// Digits of `date +%s%N`.
const STAMP_BYTES: usize = 19;

/// From `start` until it has run a job on all nodes and removed them. A failure ends the benchmark.
fn start_and_run(nodes: usize) -> Duration {
    let (sandbox, began) = (Sandbox::default(), Instant::now());
    sandbox
        .run(&format!("start -N {nodes} -- banyan run -N {nodes} true"))
        .ok();
    began.elapsed()
}

/// From `batch` until its job has ended.
fn batch_of_true(cluster: &Cluster) -> Duration {
    let began = Instant::now();
    cluster.run("batch --wait -N 16 --wrap true").ok();
    began.elapsed()
}

/// From a task's write of `lines` whole lines and an unfinished one until `run` has piped them on.
fn unfinished_line(cluster: &Cluster, [task, client]: [usize; 2], lines: usize) -> Duration {
    let text = "\n".repeat(lines);
    cluster.write(
        "task.sh",
        format!("printf %s \"{text}$(date +%s%N)\"; exec cat"),
    );
    let mut run = cluster.banyan_at(client, &format!("run -w n{task} sh task.sh"));
    let mut run = run
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = vec![0; lines + STAMP_BYTES];
    run.stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut output)
        .unwrap();
    let arrived = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    assert!(run.wait().unwrap().success());
    arrived - Duration::from_nanos(str::from_utf8(&output[lines..]).unwrap().parse().unwrap())
}

/// Prints the median and the worst of all trials, and gives the worst.
fn row(name: &str, trial: impl FnMut() -> Duration) -> Duration {
    print_row(name, std::iter::repeat_with(trial).take(TRIALS).collect())[1]
}

fn main() -> ExitCode {
    print_header("trials");
    for nodes in [16, 64] {
        row(
            &format!("start -N {nodes}, a job on all, and teardown"),
            || start_and_run(nodes),
        );
    }
    let cluster = Cluster::up(16);
    let batch = row("batch -N 16 of true, to its end", || {
        batch_of_true(&cluster)
    });
    drop(cluster);
    let cluster = Cluster::plan(15).fanout(2).start();
    let ends = [cluster.await_ancestor_chain()[0], cluster.leader()];
    let short = row("an unfinished line", || unfinished_line(&cluster, ends, 0));
    let long = row("the same, at the end of a large write", || {
        unfinished_line(&cluster, ends, 5000)
    });
    if short.max(long) > LINE_TARGET || batch > BATCH_TARGET {
        println!(
            "missed: an unfinished line must appear within {LINE_TARGET:?}, and a batch end within {BATCH_TARGET:?}"
        );
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
