//! A job on nearly all nodes, of which one in a hundred fails during its launch.

use banyan_api::view::{NodeInfo, NodeState};
use banyan_node::core::Settings;
use banyan_node::hooks::HookKind;
use banyan_sched::{JobState, Spare};

use super::Report;
use super::phases::{Phase, Phases, complete, start};
use crate::agenda::up_to;
use crate::{Ailment, Config, Invariant, Job, Net, Node, Program, Verdict, secs};

/// Runs the scenario `launch`. Each phase is one job, from its submission to its end.
pub fn launch(nodes: usize, seed: u64) -> Report {
    let mut net = Net::new(Config {
        seed,
        hook_time: Some(secs(1)),
        ..Config::new(nodes, Settings::default().fanout)
    });
    let (width, failing) = (width(&net), failing(&net));
    let mut table = Phases::titled(format!(
        "launch: jobs on {width} of {nodes} nodes, of which {failing} fail, seed {seed}"
    ));
    let phases: [(&str, Phase); 6] = [
        ("start", start),
        ("settle", |net| net.settle().map(drop)),
        ("healthy", |net| complete(net, job(net, 0))),
        ("spares", |net| run_with_faults(net, 2 * self::failing(net))),
        ("settle", |net| net.run_for(secs(10))),
        ("replaced", |net| run_with_faults(net, 0)),
    ];
    let verdict = table.run(&mut net, &phases);
    Report::new(&net, table.lines, verdict)
}

/// Only nodes outside the council fail, and enough must be left.
fn failing(net: &Net) -> usize {
    let nodes = net.all().len();
    nodes.div_ceil(100).min(nodes.saturating_sub(3) / 3)
}

fn width(net: &Net) -> usize {
    net.all().len() - 2 * failing(net)
}

fn job(net: &Net, spares: usize) -> Job {
    let mut job = Job::of(Program::default()).across(width(net));
    job.resilience.spare = Spare::Count(spares as u32);
    job
}

fn run_with_faults(net: &mut Net, spares: usize) -> Verdict {
    let is_sound = |it: &NodeInfo| it.state == NodeState::Up && !it.drained && !it.council;
    let sound = net.nodes()?.into_iter().filter(is_sound);
    let mut victims: Vec<Node> = sound.filter_map(|it| it.name[1..].parse().ok()).collect();
    net.shared.rng.shuffle(&mut victims);
    victims.truncate(failing(net));
    let (before, root) = (net.tasks_started(), net.root());
    let (struck, ailing) = victims.split_at(victims.len() - victims.len() / 3);
    for &node in ailing {
        net.set_ailment(node, Some(Ailment::Failing(HookKind::Prolog)));
    }
    let run = net.begin_job(&[root], job(net, spares).in_foreground());
    for (&node, fault) in struck.iter().zip([Net::crash, Net::freeze].iter().cycle()) {
        let pause = up_to(&mut net.shared.rng, secs(1) / struck.len() as u32);
        net.run_for(pause)?;
        fault(net, node);
    }
    let (info, started) = (net.finish_job(run)?, net.tasks_started() - before);
    let is_right = info.state == JobState::Completed && started == width(net);
    Invariant::Recovery.require(is_right, || format!("{started} tasks ran for {info:?}"))
}
