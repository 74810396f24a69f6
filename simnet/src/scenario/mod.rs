//! The scenarios that `banyan-sim` runs.

mod account_workload;
mod backups;
mod boot;
mod chaos;
mod child_calls;
mod fault_schedule;
mod fence;
mod kvs_workload;
mod launch;
mod link_faults;
mod phases;
mod policy_workload;
mod rate;
mod site_programs;
mod step_reports;
mod streams;
mod users;
mod workload;

use banyan_agent::Settings;
use fastrand::Rng;

pub use self::boot::boot;
pub use self::chaos::chaos;
pub use self::fence::fence;
pub use self::launch::launch;
pub use self::rate::rate;
pub use self::streams::streams;
use crate::{Config, Sim, SimResult};

/// An instance with the default settings.
fn default_config(nodes: usize, seed: u64) -> Config {
    Config {
        seed,
        ..Config::new(nodes, Settings::default().fanout)
    }
}

/// One of `options`, each with the same chance.
fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// The result of a scenario. It depends only on the scenario's arguments.
#[derive(Debug, PartialEq)]
pub struct ScenarioReport {
    /// The lines of the report that `banyan-sim` prints.
    pub lines: Vec<String>,
    /// `Ok` if every invariant held, and otherwise the first violation.
    pub result: SimResult,
    /// A hash of every frame of the run and its time.
    pub digest: String,
}

impl ScenarioReport {
    fn new(sim: &Sim, mut lines: Vec<String>, result: SimResult) -> Self {
        if let Err(violation) = &result {
            let seconds = sim.now().as_secs_f64();
            lines.push(format!("FAILED at {seconds:.6} s: {violation}"));
        }
        Self {
            lines,
            result,
            digest: sim.digest(),
        }
    }
}
