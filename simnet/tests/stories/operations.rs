//! Schedules, reboots and health scripts, while nodes fail.

use banyan_api::cron::CronChange;
use banyan_api::message::{Await, Change, Query, Request, Response};
use banyan_sched::{CronSchedule, Submission};
use banyan_simnet::{Config, Sim, SimResult, millis, secs};

use crate::{error_of, workers};

fn booted_with_health_checks(nodes: usize) -> SimResult<Sim> {
    let mut sim = Sim::new(Config::new(nodes, 2));
    for node in sim.all_nodes() {
        let capabilities = &mut sim.machine_config(node).capabilities;
        (capabilities.can_reboot, capabilities.health_interval) = (true, Some(secs(5)));
        sim.start(node);
    }
    sim.await_convergence().map(|_| sim)
}

fn reboot(sim: &mut Sim, hosts: &str, max_parallel: u32) -> SimResult {
    sim.change(Change::Reboot {
        hosts: hosts.into(),
        max_parallel,
    })
}

#[test]
fn no_crash_at_any_moment_repeats_a_firing() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    // The job is held and never ends, so each firing after the first is counted as skipped.
    let mut job = Submission::default();
    (job.spec.process.command, job.spec.process.directory) = (vec!["task".into()], "/".into());
    job.deferral.is_held = true;
    let schedule = CronSchedule {
        pattern: "@every 20s".into(),
        zone: "UTC0".into(),
    };
    sim.change(Change::Cron(CronChange::Add(schedule, Box::new(job))))?;
    let firings = |sim: &Sim| {
        let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
        let (_, schedule, since) = state.crontab().schedules().next().unwrap();
        schedule.next_after(since).unwrap().0 / 20_000_000
    };
    let first = firings(&sim);
    sim.run_until(secs(25), "it fires", |sim| firings(sim) > first)?;
    let began = sim.now();
    for round in 1..=30 {
        // From a little before the firing to a little after.
        sim.run_for(began + secs(20 * round) + millis(round) - millis(20) - sim.now())?;
        let leader = sim.expect_leader();
        sim.crash(leader);
        sim.run_for(secs(5))?;
        sim.start(leader);
        sim.run_for(secs(10))?;
        let Response::Crontab(page) = sim.call(Request::Query(Query::Crontab { from: 0 }))? else {
            panic!("no crontab")
        };
        assert_eq!(
            (page.items[0].status.submitted, page.items[0].status.skipped),
            (1, round)
        );
    }
    Ok(())
}

#[test]
fn a_reboot_of_all_nodes_never_costs_the_council_its_majority() -> SimResult {
    for nodes in [3, 9] {
        let mut sim = booted_with_health_checks(nodes)?;
        reboot(&mut sim, &format!("n[0-{}]", nodes - 1), 3)?;
        let mut rebooted = vec![false; nodes];
        while rebooted.contains(&false) || sim.running_nodes().count() < nodes {
            sim.run_for(secs(1))?;
            let off = Vec::from_iter(sim.all_nodes().filter(|&node| !sim.is_running(node)));
            off.iter().for_each(|&node| rebooted[node] = true);
            let voters_off = sim
                .voters()
                .iter()
                .filter(|voter| off.contains(voter))
                .count();
            assert!(
                off.len() <= 3 && voters_off <= usize::from(nodes == 3),
                "{off:?}"
            );
            assert!(sim.now() < secs(400), "{rebooted:?}");
        }
        sim.call(Request::Await(Await::Rebooted {
            hosts: format!("n[0-{}]", nodes - 1),
        }))?;
        assert!(sim.nodes()?.iter().all(|node| !node.drained));
    }
    Ok(())
}

#[test]
fn a_reboot_goes_on_under_a_new_leader_and_stops_at_a_node_that_fails() -> SimResult {
    let mut sim = booted_with_health_checks(7)?;
    let [first, second, last, ..] = workers(&sim)[..] else {
        panic!("there are four workers")
    };
    let hosts = format!("n{first},n{second},n{last}");
    reboot(&mut sim, &hosts, 1)?;
    sim.run_until(secs(5), "one is off", |sim| {
        sim.running_nodes().count() == 6
    })?;
    let leader = sim.expect_leader();
    sim.crash(leader);
    sim.run_for(secs(3))?;
    sim.start(leader);
    sim.all_nodes()
        .for_each(|node| sim.machine_config(node).reboot_fails = true);
    let wait = sim.begin(&[leader], Request::Await(Await::Rebooted { hosts }));
    assert!(
        error_of(&mut sim, wait)?
            .message
            .contains("the reboot command failed")
    );
    assert_eq!(sim.nodes()?.iter().filter(|node| node.drained).count(), 1);
    Ok(())
}

#[test]
fn an_unhealthy_node_is_drained_until_its_health_check_passes() -> SimResult {
    let mut sim = booted_with_health_checks(4)?;
    sim.expect_drain(3, true);
    sim.machine_config(3).health_error = Some("no GPU".into());
    sim.run_for(secs(8))?;
    assert_eq!(sim.nodes()?[3].reason.as_deref(), Some("no GPU"));
    let leader = sim.expect_leader();
    sim.crash(leader);
    sim.expect_drain(3, false);
    sim.machine_config(3).health_error = None;
    sim.run_for(secs(10))?;
    assert!(!sim.nodes()?[3].drained);
    Ok(())
}
