//! A cold start of all nodes at once, one job on all of them, and a shutdown.

use std::time::Duration;

use banyan_api::message::{Await, Request, Response, RunningJobs};
use banyan_node::core::Settings;

use super::Report;
use super::phases::{Phase, Phases, complete, max_and_median, start};
use crate::{Config, Invariant, Job, Net, Program, Verdict, secs};

const STOP_DEADLINE: Duration = secs(30);
/// How long the instance is watched while it has nothing to do.
const IDLE_TIME: Duration = secs(3);

/// Runs the scenario `boot`.
pub fn boot(nodes: usize, seed: u64) -> Report {
    let mut net = Net::new(Config {
        seed,
        ..Config::new(nodes, Settings::default().fanout)
    });
    let mut table = Phases::titled(format!("boot: {nodes} nodes, seed {seed}"));
    let phases: [(&str, Phase); 4] = [
        ("start", start),
        ("settle", |net| net.settle().map(drop)),
        ("job", run_on_all),
        ("idle", |net| net.run_for(IDLE_TIME)),
    ];
    let verdict = table.run(&mut net, &phases).and_then(|()| {
        table.lines.insert(1, connections(&net));
        table.run(&mut net, &[("stop", stop)])
    });
    Report::new(&net, table.lines, verdict)
}

fn connections(net: &Net) -> String {
    let open = max_and_median(net.all().map(|node| net.connection_count(node) as u64));
    let peak = max_and_median(net.traffic().iter().map(|traffic| traffic.peak_connections));
    format!("connections max/median: {peak} at their peak, {open} after the job")
}

fn run_on_all(net: &mut Net) -> Verdict {
    let job = Job::of(Program::lasting(Duration::ZERO, 1)).across(net.all().len());
    complete(net, job)
}

fn stop(net: &mut Net) -> Verdict {
    let response = net.call(Request::Await(Await::Shutdown(RunningJobs::Refuse)))?;
    let is_clean = response
        == Response::Stopping {
            abandoned: String::new(),
        };
    Invariant::Recovery.require(is_clean, || format!("the shutdown gave {response:?}"))?;
    net.run_until(STOP_DEADLINE, "every agent exits", |net| {
        net.all().all(|node| net.exit(node) == Some(&Ok(())))
    })?;
    net.run_until(STOP_DEADLINE, "every keeper exits", |net| {
        !net.all().any(|node| net.has_keeper(node))
    })
    .map(drop)
}
