//! A cold start of all nodes at once, one job on all of them, and a shutdown.

use std::time::Duration;

use banyan_api::message::{Await, Request, Response, RunningJobs};
use banyan_node::core::Settings;
use banyan_sched::JobState;

use super::Report;
use crate::{Config, Invariant, Job, Net, Program, Traffic, Verdict, millis, secs};

/// The agents start within this time of each other, in any order.
const START_SPREAD: Duration = millis(500);
const STOP_DEADLINE: Duration = secs(30);
/// How long the instance is watched while it has nothing to do.
const IDLE_TIME: Duration = secs(3);

type Phase = fn(&mut Net) -> Verdict;

/// Runs the scenario `boot`.
pub fn boot(nodes: usize, seed: u64) -> Report {
    let mut net = Net::new(Config {
        seed,
        ..Config::new(nodes, Settings::default().fanout)
    });
    let mut lines = vec![
        format!("boot: {nodes} nodes, seed {seed}"),
        format!(
            "{:8}{:>9}{:>24}{:>24}{:>20}",
            "phase", "seconds", "messages max/median", "KiB max/median", "dials max/median"
        ),
    ];
    let phases: [(&str, Phase); 5] = [
        ("start", start),
        ("settle", |net| net.settle().map(drop)),
        ("job", run_on_all),
        ("idle", |net| net.run_for(IDLE_TIME)),
        ("stop", stop),
    ];
    let verdict = phases.into_iter().try_for_each(|(name, phase)| {
        let (began, before) = (net.now(), net.traffic().to_vec());
        phase(&mut net)?;
        let spread = |of: fn(&Traffic) -> u64| {
            max_and_median(
                net.traffic()
                    .iter()
                    .zip(&before)
                    .map(|(now, was)| of(now) - of(was)),
            )
        };
        let (messages, kibibytes, dials) = (
            spread(|t| t.messages),
            spread(|t| t.bytes >> 10),
            spread(|t| t.dials),
        );
        lines.push(format!(
            "{name:8}{:>9.3}{messages:>24}{kibibytes:>24}{dials:>20}",
            (net.now() - began).as_secs_f64()
        ));
        if name == "idle" {
            let open = max_and_median(net.all().map(|node| net.connection_count(node) as u64));
            let peak = max_and_median(net.traffic().iter().map(|traffic| traffic.peak_connections));
            lines.insert(
                1,
                format!("connections max/median: {peak} at their peak, {open} after the job"),
            );
        }
        Ok(())
    });
    Report::new(&net, lines, verdict)
}

fn max_and_median(values: impl Iterator<Item = u64>) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    format!("{}/{}", values[values.len() - 1], values[values.len() / 2])
}

fn start(net: &mut Net) -> Verdict {
    let mut order: Vec<_> = net.all().collect();
    net.shared.rng.shuffle(&mut order);
    let count = order.len() as u32;
    for node in order {
        net.start(node);
        net.run_for(START_SPREAD / count)?;
    }
    net.call(Request::Await(Await::Nodes { count })).map(drop)
}

fn run_on_all(net: &mut Net) -> Verdict {
    let info = net.run(Job::of(Program::lasting(Duration::ZERO, 1)).across(net.all().len()))?;
    Invariant::Recovery.require(info.state == JobState::Completed, || {
        format!("the job did not complete: {info:?}")
    })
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
