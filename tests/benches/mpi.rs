//! Measures the start of MPI jobs and large fences, beside MPICH's and Open MPI's own launchers.
//!
//! ```text
//! cargo bench -p banyan-tests --bench mpi
//! ```
//!
//! It needs the packages that `scripts/test` installs, and 4 GB of memory. If `BANYAN_TEST_MPI` is the output of
//! `scripts/install-mpi-libraries`, it measures those libraries too. The exit status is 1 if a row misses its target.

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use banyan_tests::{
    Cluster, Library, MPI_SETTINGS, MpiHosts, Program, RunCaptured, peak_bytes, print_header,
    print_row,
};

const NODES: usize = 16;
const FENCE_NODES: usize = 8;
const HUGE_FENCE_NODES: usize = 4;
/// Of each value that `fence.c` puts.
const VALUE_BYTES: usize = 1000;
const MB: usize = 1_000_000;
/// A keeper's peak memory over the size of a fence. One copy and its index fit, and two do not.
const MAX_COPIES: f64 = 1.5;

/// One way to run a job, and what its output must hold.
struct Contender {
    name: &'static str,
    command: Command,
    proof: String,
}

impl Contender {
    fn new(name: &'static str, mut command: Command, proof: &str) -> Self {
        command.envs(MPI_SETTINGS);
        let proof = proof.into();
        Self {
            name,
            command,
            proof,
        }
    }

    fn time(&mut self) -> Duration {
        let began = Instant::now();
        let output = self.command.output().unwrap();
        let (elapsed, stdout) = (began.elapsed(), String::from_utf8_lossy(&output.stdout));
        let is_right = output.status.success() && stdout.contains(&self.proof);
        assert!(is_right, "{:?} gave {output:?}", self.command);
        elapsed
    }
}

/// Runs both in turn, after one round to warm up, and says whether the first is no slower.
fn race(title: &str, trials: usize, mut pair: [Contender; 2]) -> bool {
    let rounds = std::iter::repeat_with(|| pair.each_mut().map(Contender::time));
    let rounds: Vec<_> = rounds.take(trials + 1).skip(1).collect();
    let [first, second] = [0, 1].map(|side| {
        let times = rounds.iter().map(|round| round[side]).collect();
        print_row(&format!("{title}: {}", pair[side].name), times)[0]
    });
    first <= second
}

/// Hydra with one proxy and one rank for each of `nodes` made-up hosts.
fn hydra(cluster: &Cluster, nodes: usize, program: Program) -> Command {
    let hosts = Vec::from_iter((0..nodes).map(|node| format!("n{node}"))).join(",");
    let mut command = cluster.command("mpiexec.hydra");
    command.args([
        "-launcher",
        "fork",
        "-localhost",
        "127.0.0.1",
        "-hosts",
        &hosts,
    ]);
    command.args(["-n", &nodes.to_string(), program.path()]);
    command
}

/// MPI's hello with one rank on each of the hosts. The library's own launcher reaches them with `nsenter`, which
/// costs far less than ssh.
fn hello(site: &MpiHosts, library: Library) -> bool {
    let (program, hosts) = (
        library.build("world.c"),
        Vec::from_iter((0..NODES).map(|node| format!("n{node}"))).join(","),
    );
    let options = match library {
        Library::Mpich4 | Library::Mpich5 => "-launcher rsh -launcher-exec \"$rsh\" -hosts",
        Library::IntelMpi => "-bootstrap rsh -bootstrap-exec \"$rsh\" -ppn 1 -hosts",
        Library::OpenMpi4 => "--bind-to none --mca plm_rsh_agent rsh --host",
        Library::OpenMpi5 => "--bind-to none --prtemca plm_ssh_agent rsh --host",
    };
    let own_launcher =
        format!("rsh=$(command -v rsh); exec $MPIRUN {options} {hosts} -n {NODES} '{program}'");
    let leaders = Vec::from_iter((0..NODES).map(|rank| rank.to_string())).join(",");
    let contender = |name, line: &str| Contender {
        name,
        command: site.shell(library, line),
        proof: format!("leaders={leaders}\n"),
    };
    let pair = [
        contender("banyan", &format!("exec banyan run -N {NODES} '{program}'")),
        contender("mpirun", &own_launcher),
    ];
    race(&format!("{library:?} hello on {NODES} hosts"), 11, pair)
}

/// Says whether each library's hello is no slower than under its own launcher.
fn all_hellos() -> bool {
    let site = MpiHosts::start(NODES, "");
    let from_pypi = [Library::Mpich5, Library::OpenMpi5, Library::IntelMpi];
    let from_pypi = from_pypi
        .into_iter()
        .filter(|_| std::env::var_os("BANYAN_TEST_MPI").is_some());
    let libraries = [Library::Mpich4, Library::OpenMpi4]
        .into_iter()
        .chain(from_pypi);
    libraries.filter(|&library| !hello(&site, library)).count() == 0
}

/// A job on `nodes` nodes whose fence has `bytes` of values, and the argument that makes it so.
fn fence(cluster: &Cluster, nodes: usize, bytes: usize) -> (Command, String) {
    let keys = (bytes / VALUE_BYTES / nodes).to_string();
    let arguments = format!("run -N {nodes} -w n[0-{}] PROGRAM {keys}", nodes - 1);
    (cluster.mpi(Program::Fence, &arguments), keys)
}

fn large_fence(cluster: &Cluster) -> bool {
    let (ours, keys) = fence(cluster, FENCE_NODES, 48 * MB);
    let mut peer = hydra(cluster, FENCE_NODES, Program::Fence);
    peer.arg(keys);
    let proof = "fenced\n".repeat(FENCE_NODES);
    let pair = [
        Contender::new("banyan", ours, &proof),
        Contender::new("Hydra", peer, &proof),
    ];
    race(&format!("a 48 MB fence on {FENCE_NODES} nodes"), 3, pair)
}

/// Says whether each keeper held the fence only once.
fn huge_fence(cluster: &Cluster) -> bool {
    let bytes = 512 * MB;
    cluster.run("kvs put probe here").ok();
    let mut get = Contender::new("get", cluster.banyan("kvs get probe"), "here");
    print_row("kvs get, idle", (0..50).map(|_| get.time()).collect());

    let (mut job, _) = fence(cluster, HUGE_FENCE_NODES, bytes);
    let (began, mut job, mut reads) = (Instant::now(), job.start(), Vec::new());
    while !job.has_exited() {
        reads.push(get.time());
        std::thread::sleep(Duration::from_millis(50));
    }
    let title = format!("a 512 MB fence on {HUGE_FENCE_NODES} nodes");
    print_row(&title, vec![began.elapsed()]);
    assert_eq!(job.finish().ok(), "fenced\n".repeat(HUGE_FENCE_NODES));
    print_row("kvs get, meanwhile", reads);

    let peak = |pid: fn(&Cluster, usize) -> u32| {
        let peaks = (0..NODES).map(|node| peak_bytes(pid(cluster, node)));
        peaks.max().unwrap()
    };
    let (keeper, agent) = (peak(Cluster::keeper_pid), peak(Cluster::pid));
    println!(
        "\npeak memory: {} MB in a keeper, {} MB in an agent",
        keeper / MB,
        agent / MB
    );
    keeper as f64 <= MAX_COPIES * bytes as f64
}

fn main() -> ExitCode {
    print_header("trials");
    let are_hellos_fast = all_hellos();
    // Unlike the sandbox's own directory, this is memory, as the peers use.
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let place = format!("BANYAN_SHM_DIR={}", memory.path().display());
    let cluster = Cluster::plan(NODES).wrapper([place]).start();

    let plain = ["auto", "none"].map(|mode| {
        let command = cluster.banyan(&format!("run -N {NODES} --mpi {mode} true"));
        Contender::new(mode, command, "")
    });
    race(&format!("true on {NODES} nodes, by --mpi"), 101, plain);

    let targets = [
        (
            are_hellos_fast,
            "hello must be no slower than under the library's own launcher",
        ),
        (
            large_fence(&cluster),
            "a 48 MB fence must be no slower than under Hydra",
        ),
        (huge_fence(&cluster), "a keeper must hold a fence only once"),
    ];
    let mut status = ExitCode::SUCCESS;
    for (_, target) in targets.iter().filter(|(is_met, _)| !is_met) {
        println!("missed: {target}");
        status = ExitCode::FAILURE;
    }
    status
}
