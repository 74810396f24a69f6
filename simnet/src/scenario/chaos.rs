//! The scenario `chaos`: random faults under a random workload, then a period without faults, then an audit.

use std::time::Duration;

use banyan_api::message::{Change, Request};
use banyan_api::quota::Quotas;
use banyan_sched::{NodeSelection, Policy, QueueState};
use fastrand::Rng;

use super::account_workload::AccountWorkload;
use super::fault_schedule::FaultSchedule;
use super::link_faults::LinkFaults;
use super::policy_workload::PolicyWorkload;
use super::users::OPERATOR;
use super::workload::{LICENSE, Workload};
use super::{ScenarioReport, pick};
use crate::event_queue::{hostlist_of, random_duration};
use crate::{Config, InstanceIndex, Sim, SimResult, millis, secs};

/// The period in which faults are injected lasts from 4 to 16 s. That is shorter than the default grace for a
/// lost node, so that a job which is lost without cause is noticed.
const MIN_FAULT_PERIOD: Duration = secs(4);
const FAULT_PERIOD_SPREAD: Duration = secs(12);
const UNBLOCK_DEADLINE: Duration = secs(120);
const SHORT_GRACE: Duration = secs(2);

/// Runs the scenario `chaos`. If `nodes` is `None`, the seed picks from 5 to 64 nodes, mostly under 10. In a
/// third of the runs, up to three small instances are linked below the first. Half of the instances have
/// accounts, and a third have preemption and reservations.
pub fn chaos(nodes: Option<usize>, seed: u64) -> ScenarioReport {
    let mut rng = Rng::with_seed(seed);
    let mut config = draw_config(nodes, &mut rng);
    let mut features_rng = rng.clone().fork();
    let mut draw_features = |config: &mut Config| {
        let accounts =
            (features_rng.bool()).then(|| AccountWorkload::new(config, features_rng.fork()));
        (
            accounts,
            (features_rng.u8(..3) == 0).then(|| PolicyWorkload::new(config, features_rng.fork())),
        )
    };
    let mut features = vec![draw_features(&mut config)];
    let (nodes, seed_nodes, settings) = (config.nodes, config.seed_nodes, &config.settings);
    let (fanout, council, grace) = (settings.fanout, settings.council, settings.node_grace);
    let mut lines = vec![format!(
        "chaos: {nodes} nodes, seed {seed}: fanout {fanout}, council {council}, {seed_nodes} to join, grace {grace:?}"
    )];
    let cores = config.cores;
    let mut sim = Sim::new(config);
    let others = match rng.u8(..3) {
        0 => rng.usize(1..=3),
        _ => 0,
    };
    for _ in 0..others {
        let mut config = draw_config(Some(rng.usize(1..=6)), &mut rng);
        config.cores = cores;
        features.push(draw_features(&mut config));
        lines.push(format!("and an instance of {} nodes", config.nodes));
        sim.add_instance(config);
    }
    for (index, (accounts, policies)) in features.iter().enumerate() {
        lines.extend(
            accounts
                .as_ref()
                .map(|_| format!("with accounts in instance {index}")),
        );
        lines.extend(
            policies
                .as_ref()
                .map(|_| format!("with preemption and reservations in instance {index}")),
        );
    }
    let result = run(&mut sim, features, rng, &mut lines);
    if result.is_err() {
        (0..=others).for_each(|index| sim.switch_to(InstanceIndex(index)).log_jobs());
    }
    ScenarioReport::new(&sim, lines, result)
}

fn draw_config(nodes: Option<usize>, rng: &mut Rng) -> Config {
    use NodeSelection::{BestFit, FirstFit, LeastLoaded};
    use Policy::{Conservative, Easy, Fcfs, Hybrid};
    let drawn = match rng.u32(..100) {
        0..75 => rng.usize(5..=9),
        75..95 => rng.usize(10..=20),
        _ => rng.usize(21..=64),
    };
    let nodes = nodes.unwrap_or(drawn);
    let mut config = Config::new(nodes, pick(rng, &[2, 2, 2, 3, 4, 16]));
    config.settings.council = pick(rng, &[1, 3, 3, 3, 3, 5]);
    config.seed_nodes = nodes.min(pick(rng, &[1, 3, 3, 3, 5]));
    config.cores = pick(rng, &[1, 2, 4]);
    config.max_drift_ppm = pick(rng, &[100, 10_000]);
    config.settings.operators = vec![OPERATOR.to_string()];
    config.settings.recent_jobs = pick(rng, &[0, 2, 1024]);
    let rules = &mut config.settings.rules;
    rules.backfill_slots = 2;
    rules.licenses.insert(LICENSE.into(), 2);
    rules.policy = pick(rng, &[Fcfs, Easy, Hybrid, Conservative]);
    rules.selection = pick(rng, &[FirstFit, BestFit, LeastLoaded]);
    if rng.bool() {
        config.settings.node_grace = SHORT_GRACE;
    }
    config.compaction_bytes = rng.bool().then(|| rng.u64(..10_000));
    config.hook_time = rng.bool().then(|| random_duration(rng, millis(300)));
    if rng.u8(..4) == 0 {
        config.settings.quotas = Quotas {
            key_bytes: Some(rng.u64(300..1000)),
            value_bytes: Some(pick(rng, &[3000, 300_000])),
            pins: Some(rng.u64(1..3)),
            output_bytes: Some(rng.u64(..20_000)),
        };
    }
    super::site_programs::draw_settings(&mut config, rng);
    config.checks_accounting = true;
    config.seed = rng.u64(..);
    config
}

/// `features` has an entry for each instance.
fn run(
    sim: &mut Sim,
    features: Vec<(Option<AccountWorkload>, Option<PolicyWorkload>)>,
    mut rng: Rng,
    lines: &mut Vec<String>,
) -> SimResult {
    let others = features.len() - 1;
    let instances = Vec::from_iter((0..=others).map(InstanceIndex));
    let mut link_faults = LinkFaults::new(others, rng.fork());
    let mut schedules = Vec::new();
    for &instance in &instances {
        schedules.push(FaultSchedule::new(sim.switch_to(instance), rng.fork()));
    }
    let has_payloads = rng.u8(..8) == 0;
    lines.extend(has_payloads.then(|| "with large arguments and environments".into()));
    let mut workloads = Vec::from_iter(instances.iter().map(|&instance| {
        let mut hosts = Vec::new();
        for &other in &instances {
            if let Some(path) = link_faults.path(instance, other) {
                let nodes = schedules[other.0].survivors().into_iter();
                hosts.extend(nodes.map(|node| Sim::node_path(&path, node)));
            }
        }
        let survivors = schedules[instance.0].survivors();
        Workload::new(survivors, hosts, has_payloads, rng.fork())
    }));
    for (&instance, (mut accounts, policies)) in instances.iter().zip(features) {
        // Quotas and tiers apply only once the new instance has raised its cluster version.
        sim.switch_to(instance);
        let has_quotas = !sim.config().settings.quotas.is_default();
        start(
            sim,
            others > 0 || has_quotas || policies.is_some(),
            &mut rng,
        )?;
        if let Some(accounts) = accounts.as_mut().filter(|_| sim.leader().is_some()) {
            accounts.start(sim)?;
        }
        workloads[instance.0].accounts = accounts;
        workloads[instance.0].policies = policies;
    }
    link_faults.join_all(sim)?;
    for (child, parent) in link_faults.links() {
        workloads[child.0].child_calls.parent = Some(parent);
        workloads[parent.0].child_calls.children.push(child);
    }
    let end = sim.now() + MIN_FAULT_PERIOD + random_duration(&mut rng, FAULT_PERIOD_SPREAD);
    let fault_share = pick(&mut rng, &[0.1, 0.25, 0.5]);
    while sim.now() < end {
        link_faults.undo_due(sim);
        for &instance in &instances {
            schedules[instance.0].undo_due(sim.switch_to(instance));
        }
        let is_fault = rng.f64() < fault_share;
        let instance = pick(&mut rng, &instances);
        match is_fault {
            true if others > 0 && rng.u8(..4) == 0 => link_faults.inject(sim),
            true => schedules[instance.0].inject(sim.switch_to(instance)),
            false if rng.bool() => workloads[0].step(sim.switch_to(InstanceIndex(0)))?,
            false => workloads[instance.0].step(sim.switch_to(instance))?,
        }
        sim.check_store_quotas()?;
        // Many races lie within a few milliseconds of a command or of another fault.
        let pause = if rng.bool() { millis(10) } else { millis(500) };
        sim.run_for(random_duration(&mut rng, pause) / instances.len() as u32)?;
    }
    let faults: usize = schedules.iter().map(|schedule| schedule.fault_count).sum();
    let (commands, seconds) = (sim.commands.len(), sim.now().as_secs_f64());
    lines.push(format!(
        "{faults} faults and {commands} commands by {seconds:.3} s"
    ));
    sim.heal();
    for &instance in &instances {
        schedules[instance.0].undo_all(sim.switch_to(instance))?;
    }
    let faults_ended = sim.now();
    for &instance in &instances {
        sim.switch_to(instance).await_convergence()?;
    }
    let seconds = (sim.now() - faults_ended).as_secs_f64();
    lines.push(format!("settled {seconds:.3} s after the last fault"));
    for &instance in &instances {
        workloads[instance.0].finish_changes(sim.switch_to(instance))?;
    }
    link_faults.repair_links(sim)?;
    // A hook that began during the faults may still drain its node, so unblock the jobs repeatedly.
    let mut deadline = sim.now() + UNBLOCK_DEADLINE;
    loop {
        let mut is_done = true;
        for &instance in &instances {
            is_done &= unblock_jobs(sim.switch_to(instance), &schedules[instance.0])?;
            if let Some(policies) = &workloads[instance.0].policies {
                policies.unblock_jobs(sim)?;
            }
        }
        // A link may turn out to be lost only now. Jobs could not use that link until this repair, so they
        // get a new deadline.
        if link_faults.repair_links(sim)? {
            deadline = sim.now() + UNBLOCK_DEADLINE;
        }
        if is_done || sim.now() > deadline {
            break;
        }
        sim.run_for(secs(1))?;
    }
    let mut tasks = 0;
    for &instance in &instances {
        sim.switch_to(instance).audit()?;
        tasks += sim.tasks_started();
    }
    let seconds = sim.now().as_secs_f64();
    lines.push(format!("{tasks} tasks had run by {seconds:.3} s"));
    lines.push(sim.shared.timeline.accounting.summary());
    let timeline = &sim.shared.timeline;
    lines.push(format!(
        "{} preemptions, {} starts beside a reservation",
        timeline.preemptions, timeline.starts_beside_reservations
    ));
    Ok(())
}

/// Undrains the nodes, starts the queue and releases all holds. Returns whether every job has ended.
fn unblock_jobs(sim: &mut Sim, fault_schedule: &FaultSchedule) -> SimResult<bool> {
    let hosts = hostlist_of(&fault_schedule.survivors());
    sim.change(Change::Undrain { hosts })?;
    sim.change(Change::Queue {
        partitions: Vec::new(),
        state: QueueState::Started,
    })?;
    let unended = sim.jobs(false)?;
    // The workload's jobs fit on the nodes that survive, but perhaps not without a child that has refused them.
    let lacks_nodes =
        |reason: &String| reason.contains("down or drained") && reason.contains("refused by");
    let stranded = unended
        .iter()
        .filter(|job| job.reason.as_ref().is_some_and(lacks_nodes));
    for id in Vec::from_iter(stranded.map(|job| job.id)) {
        sim.change(Change::Cancel(vec![id.into()]))?;
    }
    let jobs = Vec::from_iter(unended.iter().map(|job| job.id.into()));
    if jobs.is_empty() {
        return Ok(true);
    }
    let is_held = false;
    let release = Request::Change(Change::Hold { jobs, is_held });
    sim.begin(&sim.any_sockets(), release);
    Ok(false)
}

/// Starts the agents in random order. Unless `must_converge` is set, a quarter of the runs do not wait for
/// convergence, so that the faults begin while the instance is still being founded.
fn start(sim: &mut Sim, must_converge: bool, rng: &mut Rng) -> SimResult {
    let mut order: Vec<_> = sim.all_nodes().collect();
    rng.shuffle(&mut order);
    let pause = secs(2) / order.len() as u32;
    for node in order {
        sim.start(node);
        sim.run_for(random_duration(rng, pause))?;
    }
    if must_converge || rng.u8(..4) > 0 {
        sim.await_convergence()?;
    }
    Ok(())
}
