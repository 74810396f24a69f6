//! The scenario `streams`: stores the output of one job on every core, and then measures the rate of jobs
//! that exit at once. A *stream* here is a series of jobs, and has one of three *shapes*: `single` (one task
//! for each job), `half` (each job fills half the nodes) or `powers` (jobs fill 1, 2, 4, ... nodes, up to
//! half).

use std::time::Duration;

use banyan_api::message::Response;

use super::phases::PhaseTable;
use super::rate::LOCAL_CHANGE_COST;
use super::{ScenarioReport, default_config};
use crate::client::unpack;
use crate::program::LINE_BYTES;
use crate::sim::await_jobs;
use crate::{Config, Fences, Invariant, Job, Program, Sim, SimResult};

const CORES: u32 = 36;
/// The shape `single` has this many one-task jobs for each node.
const TASKS_PER_NODE: u32 = 8;
/// The shapes `half` and `powers` have this many jobs of each node count.
const ROUNDS: u32 = 8;

/// Runs the scenario `streams`, and reports the job rate of each shape without and with a fence.
pub fn streams(nodes: usize, seed: u64) -> ScenarioReport {
    let mut sim = Sim::new(Config {
        cores: CORES,
        job_change_cost: LOCAL_CHANGE_COST,
        ..default_config(nodes, seed)
    });
    let title = format!("streams: {nodes} nodes of {CORES} cores, seed {seed}");
    let mut table = PhaseTable::titled(title);
    let result = table
        .start_and_run(&mut sim, &[("capture", capture)])
        .and_then(|()| run_streams(&mut sim, &mut table.lines));
    ScenarioReport::new(&sim, table.lines, result)
}

/// Stores a line from each rank, and reads them back.
fn capture(sim: &mut Sim) -> SimResult {
    let mut job = Job::of(Program::lasting(Duration::ZERO, 1)).across(sim.all_nodes().len());
    let ranks = sim.all_nodes().len() as u32 * CORES;
    job.request.tasks = Some(ranks);
    let id = sim.submit(job)?;
    sim.wait(id)?;
    let bytes = sim.logs(id)?.len() as u64;
    Invariant::WholeOutput.require(bytes == u64::from(ranks) * LINE_BYTES, || {
        format!("{ranks} ranks have left {bytes} bytes")
    })
}

fn run_streams(sim: &mut Sim, lines: &mut Vec<String>) -> SimResult {
    let nodes = sim.all_nodes().len();
    let half = (nodes / 2).max(1);
    for (mpi, count) in [("plain", 0), ("mpi", 1)] {
        let task = Job::of(Program::fencing(Fences {
            count,
            keys: 1,
            value_bytes: 32,
            ..Fences::default()
        }));
        let wide = |width| {
            let mut job = task.clone().across(width);
            job.array_size = Some(ROUNDS);
            job.request.cpus_per_task = CORES;
            job
        };
        let single = Job {
            array_size: Some(TASKS_PER_NODE * nodes as u32),
            ..task.clone()
        };
        let powers = (0..=half.ilog2()).map(|power| wide(1 << power)).collect();
        for (shape, jobs) in [
            ("single", vec![single]),
            ("half", vec![wide(half)]),
            ("powers", powers),
        ] {
            let (count, rate) = measure(sim, jobs)?;
            lines.push(format!("{shape}-{mpi} {count} jobs at {rate:.0} a second"));
        }
    }
    Ok(())
}

/// Runs the arrays to their end. Returns the number of jobs, and the jobs per second.
fn measure(sim: &mut Sim, arrays: Vec<Job>) -> SimResult<(u64, f64)> {
    let began = sim.now();
    let mut named = Vec::new();
    for job in arrays {
        named.push(sim.submit(job)?.into());
    }
    let ended = unpack!(sim.call(await_jobs(named))?, Ended);
    Invariant::TrueStatus.require(ended.unsuccessful == 0, || {
        format!("the stream ends in {ended:?}")
    })?;
    let seconds = (sim.now() - began).as_secs_f64();
    Ok((ended.count, ended.count as f64 / seconds))
}
