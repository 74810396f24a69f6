//! Runs a scenario as a series of phases, and builds a table of each phase's time and traffic.

use std::time::Duration;

use banyan_api::message::{Await, Request};
use banyan_sched::JobState;

use crate::{Invariant, Job, Sim, SimResult, Traffic, millis};

/// The agents start within this time of each other, in any order.
const START_SPREAD: Duration = millis(500);

pub(super) type PhaseFn = fn(&mut Sim) -> SimResult;

pub(super) struct PhaseTable {
    pub lines: Vec<String>,
}

impl PhaseTable {
    pub fn titled(title: String) -> Self {
        let header = format!(
            "{:8}{:>9}{:>24}{:>24}{:>20}",
            "phase", "seconds", "messages max/median", "KiB max/median", "dials max/median"
        );
        Self {
            lines: vec![title, header],
        }
    }

    /// Runs the phases `start` and `settle`, and then `phases`.
    pub fn start_and_run(&mut self, sim: &mut Sim, phases: &[(&str, PhaseFn)]) -> SimResult {
        let settle: PhaseFn = |sim| sim.await_convergence().map(drop);
        self.run(sim, &[("start", cold_start), ("settle", settle)])?;
        self.run(sim, phases)
    }

    pub fn run(&mut self, sim: &mut Sim, phases: &[(&str, PhaseFn)]) -> SimResult {
        for (name, phase) in phases {
            let (began, before) = (sim.now(), sim.traffic().to_vec());
            phase(sim)?;
            let spread = |counter: fn(&Traffic) -> u64| {
                let pairs = sim.traffic().iter().zip(&before);
                max_and_median(pairs.map(|(now, was)| counter(now) - counter(was)))
            };
            self.lines.push(format!(
                "{name:8}{:>9.3}{:>24}{:>24}{:>20}",
                (sim.now() - began).as_secs_f64(),
                spread(|traffic| traffic.messages),
                spread(|traffic| traffic.bytes >> 10),
                spread(|traffic| traffic.dials),
            ));
        }
        Ok(())
    }
}

pub(super) fn max_and_median(values: impl Iterator<Item = u64>) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    format!("{}/{}", values[values.len() - 1], values[values.len() / 2])
}

/// Starts all agents, and returns when `nodes --wait` would.
fn cold_start(sim: &mut Sim) -> SimResult {
    let mut order: Vec<_> = sim.all_nodes().collect();
    sim.shared.rng.shuffle(&mut order);
    let count = order.len() as u32;
    for node in order {
        sim.start(node);
        sim.run_for(START_SPREAD / count)?;
    }
    sim.call(Request::Await(Await::Nodes { count })).map(drop)
}

/// Runs a job that must succeed.
pub(super) fn run_to_completion(sim: &mut Sim, job: Job) -> SimResult {
    let info = sim.run(job)?;
    Invariant::Recovery.require(info.state == JobState::Completed, || {
        format!("the job did not complete: {info:?}")
    })
}
