//! One MPI job on every core, whose ranks meet in one fence.

use banyan_node::core::Settings;

use super::Report;
use super::phases::{Phase, Phases, complete, start};
use crate::{Config, Fences, Job, Net, Program, Verdict};

const CORES: u32 = 36;
/// Every simulated node holds its own copy of all values, and one process holds all nodes.
const VALUE_BYTES: usize = 32;

/// Runs the scenario `fence`. The same job runs first without the fence, to show what that adds.
pub fn fence(nodes: usize, seed: u64) -> Report {
    let mut net = Net::new(Config {
        seed,
        cores: CORES,
        ..Config::new(nodes, Settings::default().fanout)
    });
    let ranks = nodes * CORES as usize;
    let mut table = Phases::titled(format!(
        "fence: {ranks} ranks with {VALUE_BYTES} bytes each on {nodes} nodes, seed {seed}"
    ));
    let phases: [(&str, Phase); 4] = [
        ("start", start),
        ("settle", |net| net.settle().map(drop)),
        ("plain", |net| run_on_all_cores(net, 0)),
        ("fenced", |net| run_on_all_cores(net, 1)),
    ];
    let verdict = table.run(&mut net, &phases);
    Report::new(&net, table.lines, verdict)
}

fn run_on_all_cores(net: &mut Net, count: u32) -> Verdict {
    let fences = Fences {
        count,
        keys: 1,
        value_bytes: VALUE_BYTES,
    };
    let nodes = net.all().len();
    let mut job = Job::of(Program::fencing(fences)).across(nodes);
    job.shape.tasks = Some(nodes as u32 * CORES);
    complete(net, job)
}
