//! Random faults under a workload, then calm, then an audit.

use std::time::Duration;

use banyan_api::message::{Change, Request};
use banyan_api::quota::Quotas;
use banyan_sched::{Policy, QueueState, Selection};
use fastrand::Rng;

use super::Report;
use super::storm::Storm;
use super::ties::Ties;
use super::users::OPERATOR;
use super::workload::{LICENSE, Workload};
use crate::agenda::up_to;
use crate::{Config, Net, Site, Verdict, millis, name_of, secs};

/// A storm is shorter than the least time that a job waits for a lost node by default, so that a
/// job which is lost without cause shows.
const MIN_STORM: Duration = secs(4);
const STORM_SPREAD: Duration = secs(12);
const DRAIN_TIME: Duration = secs(120);
const SHORT_GRACE: Duration = secs(2);

/// Runs the scenario `chaos`. Without `nodes`, the seed picks from 5 to 64, mostly few. In a third of
/// the runs, up to three smaller instances are joined below that one.
pub fn chaos(nodes: Option<usize>, seed: u64) -> Report {
    let mut rng = Rng::with_seed(seed);
    let config = draw_config(nodes, &mut rng);
    let Config {
        nodes,
        seeds,
        ref settings,
        ..
    } = config;
    let (fanout, council, grace) = (settings.fanout, settings.council, settings.node_grace);
    let mut lines = vec![format!(
        "chaos: {nodes} nodes, seed {seed}: fanout {fanout}, council {council}, {seeds} to join, grace {grace:?}"
    )];
    let cores = config.cores;
    let (mut net, others) = (
        Net::new(config),
        if rng.u8(..3) == 0 {
            rng.usize(1..=3)
        } else {
            0
        },
    );
    for _ in 0..others {
        let config = Config {
            cores,
            ..draw_config(Some(rng.usize(1..=6)), &mut rng)
        };
        lines.push(format!("and an instance of {} nodes", config.nodes));
        net.add_site(config);
    }
    let verdict = run(&mut net, others, rng, &mut lines);
    if verdict.is_err() {
        (0..=others).for_each(|site| net.at(Site(site)).log_jobs());
    }
    Report::new(&net, lines, verdict)
}

fn draw_config(nodes: Option<usize>, rng: &mut Rng) -> Config {
    let drawn = match rng.u32(..100) {
        0..75 => rng.usize(5..=9),
        75..95 => rng.usize(10..=20),
        _ => rng.usize(21..=64),
    };
    let nodes = nodes.unwrap_or(drawn);
    let mut pick = |options: &[u32]| options[rng.usize(..options.len())];
    let mut config = Config::new(nodes, pick(&[2, 2, 2, 3, 4, 16]));
    config.settings.council = pick(&[1, 3, 3, 3, 3, 5]);
    config.seeds = nodes.min(pick(&[1, 3, 3, 3, 5]) as usize);
    config.cores = pick(&[1, 2, 4]);
    config.max_drift_ppm = pick(&[100, 10_000]) as u16;
    config.settings.operators = vec![OPERATOR.to_string()];
    config.settings.recent_jobs = pick(&[0, 2, 1024]);
    let rules = &mut config.settings.rules;
    rules.reservations = 2;
    rules.licenses.insert(LICENSE.into(), 2);
    rules.policy = [
        Policy::Fcfs,
        Policy::Easy,
        Policy::Hybrid,
        Policy::Conservative,
    ][rng.usize(..4)];
    rules.selection = [
        Selection::FirstFit,
        Selection::BestFit,
        Selection::LeastLoaded,
    ][rng.usize(..3)];
    if rng.bool() {
        config.settings.node_grace = SHORT_GRACE;
    }
    config.compaction_bytes = rng.bool().then(|| rng.u64(..10_000));
    config.hook_time = rng.bool().then(|| up_to(rng, millis(300)));
    if rng.u8(..4) == 0 {
        config.settings.quotas = Quotas {
            key_bytes: Some(rng.u64(300..1000)),
            value_bytes: Some([3000, 300_000][rng.usize(..2)]),
            pins: Some(rng.u64(1..3)),
            output_bytes: Some(rng.u64(..20_000)),
        };
    }
    config.seed = rng.u64(..);
    config
}

fn run(net: &mut Net, others: usize, mut rng: Rng, lines: &mut Vec<String>) -> Verdict {
    let (sites, mut ties) = (
        Vec::from_iter((0..=others).map(Site)),
        Ties::new(others, rng.fork()),
    );
    let mut storms = Vec::from_iter(
        sites
            .iter()
            .map(|&site| Storm::new(net.at(site), rng.fork())),
    );
    let has_payloads = rng.u8(..8) == 0;
    lines.extend(has_payloads.then(|| "with large arguments and environments".into()));
    let mut workloads = Vec::from_iter(sites.iter().map(|&site| {
        let below = sites
            .iter()
            .filter_map(|&it| Some((ties.path(site, it)?, storms[it.0].survivors())));
        let hosts = below.flat_map(|(path, nodes)| {
            Vec::from_iter(nodes.into_iter().map(|it| Net::name_below(&path, it)))
        });
        Workload::new(
            storms[site.0].survivors(),
            (hosts.collect(), net.shared.config.cores),
            has_payloads,
            rng.fork(),
        )
    }));
    for &site in &sites {
        // Quotas count only once the new instance has raised its cluster version.
        let has_quotas = !net.at(site).shared.config.settings.quotas.is_default();
        start(net, others > 0 || has_quotas, &mut rng)?;
    }
    ties.join_all(net)?;
    let end = net.now() + MIN_STORM + up_to(&mut rng, STORM_SPREAD);
    let fault_share = [0.1, 0.25, 0.5][rng.usize(..3)];
    while net.now() < end {
        ties.mend_what_is_due(net);
        sites
            .iter()
            .for_each(|&site| storms[site.0].mend_what_is_due(net.at(site)));
        let (is_fault, site) = (rng.f64() < fault_share, sites[rng.usize(..sites.len())]);
        match is_fault {
            true if others > 0 && rng.u8(..4) == 0 => ties.strike(net),
            true => storms[site.0].strike(net.at(site)),
            false if rng.bool() => workloads[0].act(net.at(Site(0)))?,
            false => workloads[site.0].act(net.at(site))?,
        }
        net.check_store_quotas()?;
        // Many races lie within a few milliseconds of a command or of another fault.
        let pause = if rng.bool() { millis(10) } else { millis(500) };
        net.run_for(up_to(&mut rng, pause) / sites.len() as u32)?;
    }
    let faults: usize = storms.iter().map(Storm::faults).sum();
    lines.push(format!(
        "{faults} faults and {} commands by {:.3} s",
        net.commands.len(),
        net.now().as_secs_f64()
    ));
    net.heal();
    sites
        .iter()
        .try_for_each(|&site| storms[site.0].abate(net.at(site)))?;
    let calm = net.now();
    sites
        .iter()
        .try_for_each(|&site| net.at(site).settle().map(drop))?;
    lines.push(format!(
        "settled {:.3} s after the last fault",
        (net.now() - calm).as_secs_f64()
    ));
    sites
        .iter()
        .try_for_each(|&site| workloads[site.0].finish_changes(net.at(site)))?;
    ties.mend(net)?;
    // A hook that began in the storm may yet drain its node.
    let mut deadline = net.now() + DRAIN_TIME;
    loop {
        let mut is_done = true;
        for &site in &sites {
            is_done &= let_jobs_go(net.at(site), &storms[site.0])?;
        }
        // Another link may have shown itself lost meanwhile, and no job could use this one until now.
        if ties.mend(net)? {
            deadline = net.now() + DRAIN_TIME;
        }
        if is_done || net.now() > deadline {
            break;
        }
        net.run_for(secs(1))?;
    }
    let mut tasks = 0;
    for &site in &sites {
        net.at(site).audit()?;
        tasks += net.tasks_started();
    }
    lines.push(format!(
        "{tasks} tasks had run by {:.3} s",
        net.now().as_secs_f64()
    ));
    Ok(())
}

/// Undoes all that operators have done to keep jobs from starting, and says whether none is left.
fn let_jobs_go(net: &mut Net, storm: &Storm) -> Verdict<bool> {
    let hosts = Vec::from_iter(storm.survivors().into_iter().map(name_of)).join(",");
    net.change(Change::Undrain { hosts })?;
    net.change(Change::Queue {
        partitions: Vec::new(),
        state: QueueState::Started,
    })?;
    let jobs = Vec::from_iter(net.jobs(false)?.iter().map(|job| job.id.into()));
    if jobs.is_empty() {
        return Ok(true);
    }
    net.begin(
        &net.any_sockets(),
        Request::Change(Change::Hold {
            jobs,
            is_held: false,
        }),
    );
    Ok(false)
}

/// In a quarter of the runs of one instance, the faults begin while the instance is still being founded.
fn start(net: &mut Net, must_settle: bool, rng: &mut Rng) -> Verdict {
    let mut order: Vec<_> = net.all().collect();
    rng.shuffle(&mut order);
    let pause = secs(2) / order.len() as u32;
    for node in order {
        net.start(node);
        net.run_for(up_to(rng, pause))?;
    }
    if must_settle || rng.u8(..4) > 0 {
        net.settle()?;
    }
    Ok(())
}
