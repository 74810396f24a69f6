//! Reports of usage, and the machine's time.

use banyan_api::message::{Change, MaintenanceKind};
use banyan_api::usage::{Grouping, UsageSubject};
use banyan_sched::ResourceKind::Cpus;
use banyan_simnet::{Config, Job, Program, Sim, SimResult, Uid, secs};

use crate::{lose_power, workers};

/// The cores of each machine.
const CORES: u128 = 4;

/// Each user's uid, attempts and CPU-milliseconds.
fn by_user(sim: &mut Sim) -> SimResult<Vec<(Uid, u64, u128)>> {
    let grouping = Grouping {
        user: true,
        ..Grouping::default()
    };
    let rows = sim.usage_report(UsageSubject::Jobs(grouping))?.job_usage();
    let rows = (rows.iter()).map(|(key, totals)| (key.uid, totals.attempts, totals.time[Cpus]));
    let mut rows = Vec::from_iter(rows);
    rows.sort_unstable();
    Ok(rows)
}

/// The CPU-milliseconds that are allocated, idle, reserved, in maintenance and down.
fn parts(sim: &mut Sim) -> SimResult<[u128; 5]> {
    let time = sim.usage_report(UsageSubject::Machine)?.machine_time();
    let parts = [
        time.allocated,
        time.idle,
        time.reserved,
        time.maintenance,
        time.down,
    ];
    let parts = parts.map(|part| part[Cpus]);
    assert_eq!(parts.iter().sum::<u128>(), time.capacity[Cpus]);
    Ok(parts)
}

/// How many cores each of the [`parts`] has on average in the next 10 s.
fn cores_of_parts(sim: &mut Sim) -> SimResult<[u128; 5]> {
    let before = parts(sim)?;
    sim.run_for(secs(10))?;
    let after = parts(sim)?;
    Ok(std::array::from_fn(|part| {
        (after[part] - before[part] + 5000) / 10_000
    }))
}

fn lasting(seconds: u64) -> Job {
    Job::of(Program::lasting(secs(seconds), 0))
}

#[test]
fn totals_outlast_a_failover_the_job_records_and_a_power_loss() -> SimResult {
    let mut config = Config::new(3, 2);
    config.settings.rules.retention = secs(120);
    config.compaction_bytes = Some(2000);
    let mut sim = Sim::booted_with(config)?;
    let wide = sim.as_user(1001, |sim| sim.submit(lasting(10).across(3)))?;
    sim.as_user(1002, |sim| sim.submit(lasting(4)))?;
    sim.run_for(secs(3))?;
    let so_far = by_user(&mut sim)?;
    assert!((8000..10_000).contains(&so_far[0].2), "{so_far:?}");

    let leader = sim.expect_leader();
    sim.kill_agent(leader);
    sim.run_for(secs(2))?;
    sim.start(leader);
    sim.wait(wide)?;
    let totals = by_user(&mut sim)?;
    let rounded = (totals.iter()).map(|&(uid, count, millis)| (uid, count, (millis + 500) / 1000));
    assert_eq!(Vec::from_iter(rounded), [(1001, 1, 30), (1002, 1, 4)]);
    sim.audit()?;
    sim.run_for(secs(125))?;
    assert_eq!(sim.jobs(true)?, []);
    sim.run_maintenance(MaintenanceKind::Collect)?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    assert_eq!(by_user(&mut sim)?, totals);
    assert_eq!(parts(&mut sim)?[0], totals[0].2 + totals[1].2);
    Ok(())
}

#[test]
fn the_machines_time_follows_the_nodes_and_the_queue() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let (drained, lost) = (workers(&sim)[0], workers(&sim)[1]);
    let running = sim.submit(lasting(1000).on(&[drained]))?;
    sim.run_for(secs(1))?;
    assert_eq!(cores_of_parts(&mut sim)?, [1, 5 * CORES - 1, 0, 0, 0]);

    let (hosts, reason) = (format!("n{drained}"), None);
    sim.expect_drain(drained, true);
    sim.change(Change::Drain { hosts, reason })?;
    let waiting = sim.submit(lasting(1).across(5))?;
    assert_eq!(cores_of_parts(&mut sim)?, [1, 0, 4 * CORES, CORES - 1, 0]);

    // An operator's `node down` drains the node too, but not for maintenance.
    sim.change(Change::Cancel(vec![waiting.into(), running.into()]))?;
    let (hosts, reason) = (format!("n{lost}"), None);
    sim.expect_drain(lost, true);
    sim.change(Change::NodeDown { hosts, reason })?;
    sim.run_for(secs(5))?;
    assert_eq!(cores_of_parts(&mut sim)?, [0, 3 * CORES, 0, CORES, CORES]);

    let [.., down_before] = parts(&mut sim)?;
    sim.all_nodes().for_each(|node| sim.crash(node));
    sim.run_for(secs(1000))?;
    sim.all_nodes().for_each(|node| sim.start(node));
    sim.await_convergence()?;
    let outage = (parts(&mut sim)?[4] - down_before) / (5 * CORES * 1000);
    assert!((1000..1040).contains(&outage), "{outage} s");
    Ok(())
}
