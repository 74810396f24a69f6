//! The scenario `fence`: one MPI job on every core, whose ranks meet in one fence.

use super::phases::{PhaseFn, PhaseTable, run_to_completion};
use super::{ScenarioReport, default_config};
use crate::{Config, Fences, Job, Program, Sim, SimResult};

const CORES: u32 = 36;
/// Kept small, because every simulated node has its own copy of all values, and one process holds all nodes.
const VALUE_BYTES: usize = 32;

/// Runs the scenario `fence`. The same job runs first without the fence, to show what the fence costs.
pub fn fence(nodes: usize, seed: u64) -> ScenarioReport {
    let mut sim = Sim::new(Config {
        cores: CORES,
        ..default_config(nodes, seed)
    });
    let ranks = nodes * CORES as usize;
    let mut table = PhaseTable::titled(format!(
        "fence: {ranks} ranks with {VALUE_BYTES} bytes each on {nodes} nodes, seed {seed}"
    ));
    let phases: [(&str, PhaseFn); 2] = [
        ("plain", |sim| run_on_all_cores(sim, 0)),
        ("fenced", |sim| run_on_all_cores(sim, 1)),
    ];
    let result = table.start_and_run(&mut sim, &phases);
    ScenarioReport::new(&sim, table.lines, result)
}

fn run_on_all_cores(sim: &mut Sim, count: u32) -> SimResult {
    let fences = Fences {
        count,
        keys: 1,
        value_bytes: VALUE_BYTES,
        ..Fences::default()
    };
    let nodes = sim.all_nodes().len();
    let mut job = Job::of(Program::fencing(fences)).across(nodes);
    job.request.tasks = Some(nodes as u32 * CORES);
    run_to_completion(sim, job)
}
