//! How long it takes to start an instance, and a job on all of it.

use std::time::Instant;

use banyan_tests::{Cluster, Sandbox, Slurm};

use crate::table::Table;
use crate::{median, time};

const NODES: usize = 16;
const LAUNCHES: usize = 21;
const STARTS: usize = 5;
const LARGE_RUNS: usize = 10;
const LIMIT_SECONDS: &str = "30";

pub fn beside_peers(table: &mut Table) {
    let (cluster, slurm) = (Cluster::plan(NODES).fresh().start(), Slurm::new(NODES, ""));
    let hosts = Vec::from_iter((0..NODES).map(|node| format!("n{node}"))).join(",");
    let mut commands = [
        cluster.banyan(&format!("run -N {NODES} true")),
        slurm.command(&format!("srun -N {NODES} true")),
        slurm.command(&format!(
            "mpiexec.hydra -launcher fork -localhost 127.0.0.1 -hosts {hosts} -n {NODES} true"
        )),
    ];
    // Hydra dies of SIGPIPE if it passes on the end of its input to a task that has ended.
    let (input, _writer) = std::io::pipe().unwrap();
    commands[2].stdin(input);
    let rounds = [(); LAUNCHES].map(|()| commands.each_mut().map(time));
    let [ours, srun, hydra] = [0, 1, 2].map(|side| 1e3 * median(rounds.map(|round| round[side])));
    table.judge(
        &format!("`run -N {NODES} true`"),
        &format!("{ours:.0} ms, {:.1} times as fast as srun", srun / ours),
        &format!("srun {srun:.0} ms, Hydra {hydra:.0} ms"),
        ("8 times", srun >= 8.0 * ours),
    );
    drop((cluster, slurm));

    let start = format!("start -N {NODES} -- true");
    let rounds = [(); STARTS].map(|()| {
        [
            time(&mut Sandbox::default().banyan(&start)),
            Slurm::new(NODES, "").startup.as_secs_f64(),
        ]
    });
    let [ours, slurm] = [0, 1].map(|side| 1e3 * median(rounds.map(|round| round[side])));
    table.judge(
        &format!("`{start}`, with teardown"),
        &format!("{ours:.0} ms"),
        &format!("Slurm is up in {slurm:.0} ms"),
        ("no slower", ours <= slurm),
    );
}

/// The seconds that it takes with a job on all, unless it fails, complains or takes too long.
fn start_and_run(nodes: usize) -> Option<f64> {
    let (sandbox, nodes) = (Sandbox::default(), nodes.to_string());
    let mut command = sandbox.command("timeout");
    command.args([
        "-k",
        "3",
        LIMIT_SECONDS,
        "banyan",
        "start",
        "-N",
        &nodes,
        "--",
        "banyan",
        "run",
        "-N",
        &nodes,
        "true",
    ]);
    let (began, output) = (Instant::now(), command.output().unwrap());
    eprint!("{:.1000}", String::from_utf8_lossy(&output.stderr));
    (output.status.success() && output.stderr.is_empty()).then(|| began.elapsed().as_secs_f64())
}

pub fn large(table: &mut Table) {
    let times = Vec::from_iter((0..LARGE_RUNS).map_while(|_| start_and_run(256)));
    let worst = times.iter().copied().fold(0.0, f64::max);
    table.judge(
        "`start -N 256`, and a job on all",
        &format!("{} clean runs, the worst in {worst:.1} s", times.len()),
        "",
        (
            "10, each under 15 s",
            times.len() == LARGE_RUNS && worst < 15.0,
        ),
    );
    for nodes in [320, 384, 448, 512, 768, 1024] {
        let time = start_and_run(nodes);
        let outcome = time.map_or(format!("not clean within {LIMIT_SECONDS} s"), |elapsed| {
            format!("{elapsed:.1} s")
        });
        table.report(&format!("the same with {nodes}"), &outcome, "");
        if time.is_none() {
            break;
        }
    }
}

pub fn phases(table: &mut Table) {
    let rows = [16, 64, 256].map(|nodes| {
        let (mut cluster, began) = (Cluster::plan(nodes).fresh().prepare(), Instant::now());
        // In waves, as `start` does.
        for wave in Vec::from_iter(0..nodes).chunks(32) {
            wave.iter().for_each(|&node| cluster.start_agent(node));
            cluster.await_up(wave[0] + wave.len());
        }
        let start = began.elapsed().as_secs_f64();
        let job = time(&mut cluster.banyan_at(0, &format!("submit --wait -N {nodes} echo line")));
        let began = Instant::now();
        cluster.run("shutdown").ok();
        (0..nodes).for_each(|node| _ = cluster.await_exit(node));
        let stop = began.elapsed().as_secs_f64();
        table.report(
            &format!("{nodes} durable agents: start, a job on all, and stop"),
            &format!("{start:.2}, {job:.2} and {stop:.2} s"),
            "",
        );
        format!("{nodes} {start} {job} {stop}")
    });
    table.series("real-phases", rows.into_iter());
}
