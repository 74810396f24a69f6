//! Measures launches of 12 nodes out of 16 whose nodes fail during a prolog of 1 s.
//!
//! ```text
//! cargo bench -p banyan-tests --bench faults
//! ```
//!
//! It takes about ten minutes. The exit status is 1 if a row misses its target.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, Program, RunCaptured, print_header, print_row};
use fastrand::Rng;

const NODES: usize = 16;
const WIDTH: usize = 12;
const PROLOG: Duration = Duration::from_secs(1);
const LAUNCHES: usize = 100;
const TRIALS: usize = 11;
const FAULT_TARGET: Duration = Duration::from_millis(100);
const THREE_FAULTS_TARGET: Duration = Duration::from_secs(10);

fn start() -> Cluster {
    let cluster = Cluster::plan(NODES).fresh().start_with_hooks();
    cluster.write("all.prolog", format!("sleep {}", PROLOG.as_secs()));
    cluster
}

/// How long a job took while `victim` was killed, if its tasks ran once each. It then restores the cluster.
fn launch(
    cluster: &mut Cluster,
    spares: u32,
    victim: Option<usize>,
    rng: &mut Rng,
) -> Option<Duration> {
    let began = Instant::now();
    let run = cluster.spawn(&format!(
        "run -N {WIDTH} --spare {spares} printenv BANYAN_RANK"
    ));
    if let Some(victim) = victim {
        sleep(PROLOG.mul_f64(rng.f64()).saturating_sub(began.elapsed()));
        cluster.crash(&[victim]);
    }
    let (run, elapsed) = (run.finish(), began.elapsed());
    victim.inspect(|&victim| cluster.start_agent(victim));
    cluster.await_up(NODES);
    cluster.await_idle();
    let mut ranks = Vec::from_iter(
        run.text()
            .lines()
            .filter_map(|line| line.parse::<usize>().ok()),
    );
    ranks.sort_unstable();
    let is_right = run.status == 0 && ranks.into_iter().eq(0..WIDTH);
    if !is_right {
        eprintln!("with {victim:?} killed: {}", run.stderr);
    }
    is_right.then_some(elapsed)
}

/// One node dies, one freezes and one fails its prolog.
fn three_faults(program: &str) -> Duration {
    let mut cluster = start();
    cluster.write("n7.prolog", "sleep 1; exit 1");
    let mut run = cluster.mpi(
        Program::Mpich,
        &format!("run -N {WIDTH} --spare 1 {program}"),
    );
    let (began, run) = (Instant::now(), run.start());
    [5, 6]
        .iter()
        .for_each(|&node| cluster.await_hooks(node, "prolog"));
    cluster.crash(&[5]);
    cluster.freeze(6);
    run.finish().exits(0);
    began.elapsed()
}

fn main() -> ExitCode {
    print_header("succeeded");
    let (mut cluster, mut rng, mut missed) = (start(), Rng::with_seed(0), Vec::new());

    let (mut healthy, mut struck) = (Vec::new(), Vec::new());
    for _ in 0..TRIALS {
        healthy.extend(launch(&mut cluster, 2, None, &mut rng));
        let root = cluster.leader();
        let victim = rng.choice(Vec::from_iter((0..WIDTH).filter(|&node| node != root)));
        struck.extend(launch(&mut cluster, 2, victim, &mut rng));
    }
    let is_whole = healthy.len() + struck.len() == 2 * TRIALS;
    let [healthy, _] = print_row("two spares, no fault", healthy);
    let [struck, _] = print_row("two spares, one of the job's nodes killed", struck);
    if !is_whole || struck >= healthy + FAULT_TARGET {
        missed.push(format!(
            "with spares a fault must add under {FAULT_TARGET:?}"
        ));
    }

    let victims = Vec::from_iter((0..LAUNCHES).map(|_| rng.usize(..NODES)));
    let times = victims
        .into_iter()
        .map(|node| launch(&mut cluster, 0, Some(node), &mut rng));
    let times = Vec::from_iter(times.flatten());
    if times.len() < LAUNCHES {
        missed.push(format!("all {LAUNCHES} launches must succeed"));
    }
    print_row(
        &format!("no spare, any node killed, {LAUNCHES} launches"),
        times,
    );
    drop(cluster);

    for (name, program) in [("true", "true"), ("MPICH", "PROGRAM")] {
        let times = Vec::from_iter((0..3).map(|_| three_faults(program)));
        let [_, worst] = print_row(&format!("one spare, three faults, {name}"), times);
        if worst > THREE_FAULTS_TARGET {
            missed.push(format!(
                "three faults must take under {THREE_FAULTS_TARGET:?}"
            ));
        }
    }
    missed
        .iter()
        .for_each(|target| println!("missed: {target}"));
    ExitCode::from(u8::from(!missed.is_empty()))
}
