//! `banyan-sim`: runs a scenario of the simulator.

use std::io::{self, Write};
use std::num::NonZero;
use std::ops::Range;
use std::process::ExitCode;

use banyan_overlay::MAX_NODES;
use banyan_simnet::run_seeds;
use banyan_simnet::scenario::{self, ScenarioReport};
use clap::{Parser, ValueEnum, value_parser};
use tracing::Level;

const DEFAULT_NODES: usize = 64;

/// Runs Banyan's agents in virtual time, and exits with 0 if every invariant held.
///
/// The same arguments give the same output, which ends in a digest of the whole trace.
#[derive(Parser)]
#[command(name = "banyan-sim", version)]
struct Arguments {
    scenario: Scenario,
    /// How many nodes [default: 64; for chaos, the seed picks from 5 to 64]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u32>,
    /// The seed of all random choices
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run each seed from A up to but not including B, and report only those that fail
    #[arg(long, value_name = "A..B", value_parser = parse_seeds, conflicts_with = "seed")]
    seeds: Option<Range<u64>>,
    /// How many of those seeds run at once [default: one for each CPU]
    #[arg(long, value_name = "COUNT", requires = "seeds")]
    threads: Option<NonZero<usize>>,
    /// Log to stderr: info for faults and commands, debug for more, trace for every frame
    #[arg(long, value_name = "LEVEL")]
    log: Option<Level>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// A cold start, one job on all nodes, and a shutdown
    Boot,
    /// Random faults under a workload, then calm
    Chaos,
    /// An MPI job with 36 ranks on each node, and its fence
    Fence,
    /// Jobs on nearly all nodes, of which 1% fail during each launch
    Launch,
    /// The job rate of one instance, and of a root with 16 children like it
    Rate,
    /// A line from every core, and streams of jobs in three shapes
    Streams,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, &'static str> {
    text.split_once("..")
        .and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?))
        .filter(|range| !range.is_empty())
        .ok_or("give two rising numbers, as in 0..100")
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(level) = arguments.log {
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(io::stderr)
            .without_time()
            .with_target(false)
            .init();
    }
    let out = &mut io::stdout().lock();
    let passed = match arguments.seeds.clone() {
        Some(seeds) => {
            let cpus = std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
            let threads = arguments.threads.unwrap_or(cpus);
            run_seeds(seeds, threads, |seed| run(&arguments, seed), out)
                .map(|failed| failed.is_empty())
        }
        None => run_one(&arguments, out),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("banyan-sim: cannot write the report: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments, seed: u64) -> ScenarioReport {
    let chosen = arguments.nodes.map(|nodes| nodes as usize);
    let nodes = chosen.unwrap_or(DEFAULT_NODES);
    match arguments.scenario {
        Scenario::Boot => scenario::boot(nodes, seed),
        Scenario::Fence => scenario::fence(nodes, seed),
        Scenario::Launch => scenario::launch(nodes, seed),
        Scenario::Rate => scenario::rate(nodes, seed),
        Scenario::Streams => scenario::streams(nodes, seed),
        Scenario::Chaos => scenario::chaos(chosen, seed),
    }
}

/// Runs one seed and prints its report. Returns whether every invariant held.
fn run_one(arguments: &Arguments, out: &mut impl Write) -> io::Result<bool> {
    let report = run(arguments, arguments.seed);
    writeln!(out, "{}\ndigest {}", report.lines.join("\n"), report.digest)?;
    Ok(report.result.is_ok())
}
