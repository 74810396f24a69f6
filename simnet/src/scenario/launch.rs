//! The scenario `launch`: jobs that use nearly all nodes, while one node in a hundred fails during each
//! launch.

use banyan_api::view::{NodeInfo, NodeState};
use banyan_protocol::hooks::HookKind;
use banyan_sched::{JobState, Spare};

use super::phases::{PhaseFn, PhaseTable, run_to_completion};
use super::{ScenarioReport, default_config};
use crate::check::parse_node_name;
use crate::event_queue::random_duration;
use crate::{Config, Invariant, Job, NodeFault, Sim, SimResult, secs};

/// Runs the scenario `launch`. Each phase is one job, from its submission to its end.
pub fn launch(nodes: usize, seed: u64) -> ScenarioReport {
    let mut sim = Sim::new(Config {
        hook_time: Some(secs(1)),
        ..default_config(nodes, seed)
    });
    let (width, failing) = (job_width(&sim), failing_count(&sim));
    let mut table = PhaseTable::titled(format!(
        "launch: jobs on {width} of {nodes} nodes, of which {failing} fail, seed {seed}"
    ));
    let phases: [(&str, PhaseFn); 4] = [
        ("healthy", |sim| run_to_completion(sim, job(sim, 0))),
        ("spares", |sim| run_with_faults(sim, 2 * failing_count(sim))),
        ("settle", |sim| sim.run_for(secs(10))),
        ("replaced", |sim| run_with_faults(sim, 0)),
    ];
    let result = table.start_and_run(&mut sim, &phases);
    ScenarioReport::new(&sim, table.lines, result)
}

/// How many nodes fail in each launch: 1%, rounded up. Only nodes outside the council fail, and at most a
/// third of them, so that enough are left for the jobs.
fn failing_count(sim: &Sim) -> usize {
    let nodes = sim.all_nodes().len();
    nodes.div_ceil(100).min(nodes.saturating_sub(3) / 3)
}

fn job_width(sim: &Sim) -> usize {
    sim.all_nodes().len() - 2 * failing_count(sim)
}

fn job(sim: &Sim, spares: usize) -> Job {
    let mut job = Job::default().across(job_width(sim));
    job.resilience.spare = Spare::Count(spares as u32);
    job
}

fn run_with_faults(sim: &mut Sim, spares: usize) -> SimResult {
    let is_usable_worker =
        |info: &NodeInfo| info.state == NodeState::Up && !info.drained && !info.council;
    let workers = sim.nodes()?.into_iter().filter(is_usable_worker);
    let mut victims = Vec::from_iter(workers.filter_map(|info| parse_node_name(&info.name)));
    sim.shared.rng.shuffle(&mut victims);
    victims.truncate(failing_count(sim));
    let (before, leader) = (sim.tasks_started(), sim.expect_leader());
    let (stopped, with_bad_prolog) = victims.split_at(victims.len() - victims.len() / 3);
    for &node in with_bad_prolog {
        sim.set_node_fault(node, Some(NodeFault::FailingHook(HookKind::Prolog)));
    }
    let run = sim.begin_job(&[leader], job(sim, spares).in_foreground());
    for (&node, fault) in stopped.iter().zip([Sim::crash, Sim::freeze].iter().cycle()) {
        let pause = random_duration(&mut sim.shared.rng, secs(1) / stopped.len() as u32);
        sim.run_for(pause)?;
        fault(sim, node);
    }
    let (info, started) = (sim.finish_job(run)?, sim.tasks_started() - before);
    let is_right = info.state == JobState::Completed && started == job_width(sim);
    Invariant::Recovery.require(is_right, || format!("{started} tasks ran for {info:?}"))
}
