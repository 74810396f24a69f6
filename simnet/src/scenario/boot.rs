//! The scenario `boot`: a cold start of all nodes at once, one job on all of them, and a shutdown.

use std::time::Duration;

use banyan_api::message::{Await, Request, Response, ShutdownMode};

use super::phases::{PhaseFn, PhaseTable, max_and_median, run_to_completion};
use super::{ScenarioReport, default_config};
use crate::{Invariant, Job, Program, Sim, SimResult, secs};

const STOP_DEADLINE: Duration = secs(30);
/// The length of the phase `idle`.
const IDLE_TIME: Duration = secs(3);

/// Runs the scenario `boot`, and reports the time and traffic of a cold start, a job, idling and a shutdown.
pub fn boot(nodes: usize, seed: u64) -> ScenarioReport {
    let mut sim = Sim::new(default_config(nodes, seed));
    let mut table = PhaseTable::titled(format!("boot: {nodes} nodes, seed {seed}"));
    let phases: [(&str, PhaseFn); 2] =
        [("job", run_on_all), ("idle", |sim| sim.run_for(IDLE_TIME))];
    let result = table.start_and_run(&mut sim, &phases).and_then(|()| {
        table.lines.insert(1, connection_summary(&sim));
        table.run(&mut sim, &[("stop", stop)])
    });
    ScenarioReport::new(&sim, table.lines, result)
}

fn connection_summary(sim: &Sim) -> String {
    let count = |node| sim.connection_count(node) as u64;
    let open = max_and_median(sim.all_nodes().map(count));
    let peak = max_and_median(sim.traffic().iter().map(|traffic| traffic.peak_connections));
    format!("connections max/median: {peak} at their peak, {open} after the job")
}

fn run_on_all(sim: &mut Sim) -> SimResult {
    let job = Job::of(Program::lasting(Duration::ZERO, 1)).across(sim.all_nodes().len());
    run_to_completion(sim, job)
}

fn stop(sim: &mut Sim) -> SimResult {
    let response = sim.call(Request::Await(Await::Shutdown(ShutdownMode::Refuse)))?;
    let is_clean = matches!(&response, Response::Stopping { abandoned } if abandoned.is_empty());
    Invariant::Recovery.require(is_clean, || format!("the shutdown gave {response:?}"))?;
    sim.run_until(STOP_DEADLINE, "every agent exits", |sim| {
        sim.all_nodes()
            .all(|node| sim.agent_exit(node) == Some(&Ok(())))
    })?;
    sim.run_until(STOP_DEADLINE, "every keeper exits", |sim| {
        !sim.all_nodes().any(|node| sim.has_keeper(node))
    })
    .map(drop)
}
