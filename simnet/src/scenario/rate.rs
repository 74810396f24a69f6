//! The scenario `rate`: compares the job rate of one instance with that of a parent with 16 such children.

use std::time::Duration;

use banyan_api::message::Response;

use super::{ScenarioReport, default_config};
use crate::client::unpack;
use crate::sim::await_jobs;
use crate::{Config, Invariant, Job, Sim, SimResult};

const CHILDREN: u32 = 16;
/// The scenario fails unless the parent with its children is this many times as fast as one instance.
const TARGET: f64 = 8.0;
const CORES: u32 = 16;
/// The array has this many members for each instance that runs it.
const JOBS_PER_INSTANCE: u32 = 6000;
/// A leader's CPU time for each of the four state changes of a job that it runs itself. Together with the
/// cost of frames, this matches what the `federation` benchmark measures on real agents.
pub(super) const LOCAL_CHANGE_COST: Duration = Duration::from_micros(34);
/// A leader's CPU time for each state change of a job that it delegates.
const DELEGATED_CHANGE_COST: Duration = Duration::from_micros(12);

/// Runs the scenario `rate`. Each instance that runs jobs has `nodes` nodes.
pub fn rate(nodes: usize, seed: u64) -> ScenarioReport {
    let config = Config {
        cores: CORES,
        job_change_cost: LOCAL_CHANGE_COST,
        ..default_config(nodes, seed)
    };
    let mut sim = Sim::new(Config {
        cores: 0,
        job_change_cost: DELEGATED_CHANGE_COST,
        seed,
        ..Config::new(3, 16)
    });
    let mut lines = vec![format!(
        "rate: instances of {nodes} nodes of {CORES} cores, seed {seed}"
    )];
    let result = compare(&mut sim, &config, &mut lines);
    ScenarioReport::new(&sim, lines, result)
}

fn compare(sim: &mut Sim, config: &Config, lines: &mut Vec<String>) -> SimResult {
    sim.boot()?;
    let (parent, first) = (sim.current_instance(), sim.boot_instance(config.clone())?);
    sim.switch_to(first);
    let alone = measure(sim, JOBS_PER_INSTANCE, "one instance", lines)?;
    sim.switch_to(parent).accept_child(first)?;
    for _ in 1..CHILDREN {
        let child = sim.boot_instance(config.clone())?;
        sim.accept_child(child)?;
    }
    let what = format!("a root of {CHILDREN}");
    let joined = measure(sim, JOBS_PER_INSTANCE * CHILDREN, &what, lines)?;
    lines.push(format!("{:.1} times as fast", joined / alone));
    Invariant::Recovery.require(joined >= TARGET * alone, || {
        format!("the target is {TARGET} times")
    })
}

fn measure(sim: &mut Sim, jobs: u32, what: &str, lines: &mut Vec<String>) -> SimResult<f64> {
    let (began, leader) = (sim.now(), sim.expect_leader());
    let before = sim.traffic()[leader];
    let array = sim.submit(Job {
        array_size: Some(jobs),
        ..Job::default()
    })?;
    let ended = unpack!(sim.call(await_jobs(vec![array.into()]))?, Ended);
    let is_complete =
        (ended.count, ended.unsuccessful, sim.tasks_started()) == (jobs.into(), 0, jobs as usize);
    Invariant::TrueStatus.require(is_complete, || {
        format!("{} tasks ran for {ended:?}", sim.tasks_started())
    })?;
    let rate = f64::from(jobs) / (sim.now() - began).as_secs_f64();
    let after = sim.traffic()[leader];
    let per_job = |total: u64| total as f64 / f64::from(jobs);
    lines.push(format!(
        "{what}: {jobs} jobs at {rate:.0} a second; for each, the leader had {:.2} messages of {:.0} bytes in all",
        per_job(after.messages - before.messages),
        per_job(after.bytes - before.bytes)
    ));
    Ok(rate)
}
