//! Quotas, deleted output and small disks.

use banyan_api::cron::CronChange;
use banyan_api::message::{
    Await, Change, ErrorKind, Freshness, MaintenanceKind, Query, Request, Response,
};
use banyan_sched::{CronSchedule, Inherited, JobId, Submission};
use banyan_simnet::{Config, Job, KvsOp, Program, Sim, SimResult, Uid, millis, secs};

use crate::disk_images::doctor_says;
use crate::{error_of, lose_power, workers};

const OWNER: Uid = 1001;
const STRANGER: Uid = 1002;

fn booted_with_few_recent_jobs() -> SimResult<Sim> {
    let mut config = Config::new(3, 2);
    config.settings.recent_jobs = 4;
    Sim::booted_with(config)
}

fn run_printing_job(sim: &mut Sim, user: Uid, lines: u64) -> SimResult<JobId> {
    let job = Job::of(Program::lasting(millis(10), lines));
    let id = sim.as_user(user, |sim| sim.submit(job))?;
    sim.wait(id).map(|_| id)
}

fn deletion(jobs: &[JobId]) -> Request {
    let jobs = jobs.iter().map(|&job| job.into()).collect();
    Request::Await(Await::DeleteOutput { jobs, uid: None })
}

#[test]
fn output_is_deleted_from_the_history_job_by_job_and_its_space_comes_back() -> SimResult {
    let mut sim = booted_with_few_recent_jobs()?;
    let short = run_printing_job(&mut sim, OWNER, 1000)?;
    let long = run_printing_job(&mut sim, OWNER, 70_000)?;
    let spared = run_printing_job(&mut sim, OWNER, 1000)?;
    let foreign = run_printing_job(&mut sim, STRANGER, 1000)?;
    for _ in 0..6 {
        run_printing_job(&mut sim, OWNER, 10)?;
    }
    let state = sim.inspect(sim.expect_leader()).unwrap().state.unwrap();
    assert!(state.jobs().get(foreign).is_none());

    let denied = sim.as_user(STRANGER, |sim| sim.begin(&[0], deletion(&[short])));
    assert_eq!(error_of(&mut sim, denied)?.kind, ErrorKind::Denied);
    // Both deletions read the same history segment, so one finds that the other has changed it.
    let both = [short, long].map(|job| sim.as_user(OWNER, |sim| sim.begin(&[0], deletion(&[job]))));
    for command in both {
        sim.finish(command)?;
    }
    sim.run_maintenance(MaintenanceKind::Collect)?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    for (job, bytes) in [(short, 0), (long, 0), (spared, 40_000), (foreign, 40_000)] {
        assert_eq!(sim.logs(job)?.len(), bytes);
    }
    assert!((42_400..60_000).contains(&sim.storage_usage(OWNER)?.output_bytes));
    assert!(sim.all_nodes().all(|node| sim.disk_usage(node) < 150_000));

    sim.as_user(OWNER, |sim| sim.call(deletion(&[])))?;
    assert_eq!(sim.storage_usage(OWNER)?.output_bytes, 0);
    assert_eq!(
        (sim.logs(spared)?.len(), sim.logs(foreign)?.len()),
        (0, 40_000)
    );
    sim.await_convergence().map(drop)
}

#[test]
fn many_jobs_that_print_at_once_do_not_overshoot_one_small_disk() -> SimResult {
    const SIZE: u64 = 6 << 20;
    let mut sim = Sim::booted(3, 2)?;
    sim.set_disk_size(1, SIZE);
    sim.run_for(secs(2))?;
    let array = sim.submit(Job {
        array_size: Some(12),
        ..Job::of(Program::lasting(millis(10), 20_000))
    })?;
    while !sim.jobs(false)?.is_empty() {
        assert!(sim.now() < secs(120) && sim.disk_usage(1) < SIZE);
        sim.run_for(millis(200))?;
    }
    sim.run_maintenance(MaintenanceKind::Collect)?;
    assert!((SIZE / 2..SIZE * 9 / 10).contains(&sim.disk_usage(1)));
    for member in sim.jobs(true)? {
        let says_so = (sim.show(member.id)?.events.iter()).any(|event| event.event == "output_cut");
        assert_eq!(says_so, sim.logs(member.id)?.len() < 800_000);
    }
    sim.call(deletion(&[array]))?;
    sim.run_for(secs(10))?;
    let later = run_printing_job(&mut sim, OWNER, 1000)?;
    assert_eq!(sim.logs(later)?.len(), 40_000);
    Ok(())
}

#[test]
fn the_history_keeps_to_its_share_of_a_small_disk() -> SimResult {
    const SIZE: u64 = 200_000;
    let mut sim = booted_with_few_recent_jobs()?;
    sim.set_disk_size(1, SIZE);
    sim.run_for(secs(3))?;
    let first = run_printing_job(&mut sim, OWNER, 0)?;
    for _ in 0..4 {
        let job = Job {
            array_size: Some(40),
            ..Job::of(Program::lasting(millis(10), 0))
        };
        let array = sim.as_user(OWNER, |sim| sim.submit(job))?;
        sim.wait(array)?;
    }
    let forgotten = sim.begin(&[0], Request::Query(Query::Job(first.into())));
    assert_eq!(error_of(&mut sim, forgotten)?.kind, ErrorKind::NotFound);
    assert!(sim.jobs(true)?.len() > 20);
    sim.run_maintenance(MaintenanceKind::Collect)?;
    assert!(sim.disk_usage(1) < SIZE / 6);
    Ok(())
}

/// A cron entry whose job is held, and has an environment of 400 KB that differs for each `number`.
fn cron_entry(pattern: &str, number: u8) -> Request {
    let mut job = Submission::default();
    job.spec.process.command = vec!["true".into()];
    job.spec.process.directory = "/".into();
    job.deferral.is_held = true;
    let variable = |name: char| (name.to_string().into(), vec![b'a' + number; 100_000].into());
    job.inherited = Inherited {
        environment: ('A'..='D').map(variable).collect(),
        ..Inherited::default()
    };
    let schedule = CronSchedule {
        pattern: pattern.into(),
        zone: "UTC0".into(),
    };
    Request::Change(Change::Cron(CronChange::Add(schedule, Box::new(job))))
}

#[test]
fn one_users_cron_entries_and_queued_jobs_share_an_eighth_of_a_small_disk() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    sim.set_disk_size(1, 16 << 20);
    sim.run_for(secs(3))?;
    for number in 0..5 {
        sim.as_user(OWNER, |sim| sim.call(cron_entry("@yearly", number)))?;
    }
    let job = Job {
        environment_bytes: 400_000,
        ..Job::default()
    };
    let refused = sim.as_user(OWNER, |sim| sim.begin(&[0], cron_entry("@yearly", 5)));
    let message = error_of(&mut sim, refused)?.message;
    assert!(
        message.contains("at most 2048 KiB of environments"),
        "{message}"
    );
    sim.as_user(STRANGER, |sim| sim.submit(job.clone()))?;
    lose_power(&mut sim);
    sim.await_convergence()?;
    sim.change(Change::Cron(CronChange::Remove(vec![1, 1])))?;
    sim.as_user(OWNER, |sim| {
        sim.submit(Job {
            is_held: true,
            ..job
        })
    })?;
    let refused = sim.as_user(OWNER, |sim| sim.begin(&[0], cron_entry("@yearly", 5)));
    assert_eq!(error_of(&mut sim, refused)?.kind, ErrorKind::Refused);
    Ok(())
}

#[test]
fn a_job_that_cron_has_queued_still_counts_once_its_entry_is_removed() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    sim.set_disk_size(1, 16 << 20);
    sim.run_for(secs(3))?;
    for number in 0..5 {
        sim.as_user(OWNER, |sim| sim.call(cron_entry("@every 20s", number)))?;
    }
    sim.run_for(secs(25))?;
    sim.change(Change::Cron(CronChange::Remove(Vec::from_iter(1..=5))))?;
    let refused = sim.as_user(OWNER, |sim| sim.begin(&[0], cron_entry("@yearly", 5)));
    assert_eq!(error_of(&mut sim, refused)?.kind, ErrorKind::Refused);
    Ok(())
}

#[test]
fn cron_adds_no_job_to_nearly_full_disks_and_fires_once_they_have_room() -> SimResult {
    let mut sim = Sim::booted(3, 2)?;
    sim.call(cron_entry("@every 20s", 0))?;
    let submitted = |sim: &mut Sim| match sim.call(Request::Query(Query::Crontab { from: 0 }))? {
        Response::Crontab(page) => SimResult::Ok(page.items[0].status.submitted),
        other => panic!("{other:?} is no crontab"),
    };
    (sim.all_nodes()).for_each(|node| sim.set_disk_size(node, 420_000));
    sim.run_for(secs(45) - sim.now())?;
    assert_eq!(submitted(&mut sim)?, 0);
    assert!(doctor_says(&mut sim, 0, "too full")?);
    (sim.all_nodes()).for_each(|node| sim.set_disk_size(node, 1 << 30));
    sim.run_for(secs(5))?;
    assert_eq!(submitted(&mut sim)?, 1);
    Ok(())
}

#[test]
fn a_cached_read_outlasts_any_number_of_collections() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    sim.put("k", "first")?;
    let drops_fetches = |frame: &[u8]| frame.windows(5).any(|name| name == b"Fetch");
    let drops_versions = |frame: &[u8]| frame.windows(7).any(|name| name == b"Version");
    sim.sabotage_network(drops_fetches);
    let reader = workers(&sim)[0];
    let read = sim.begin_kvs_op(&[reader], KvsOp::Get("k".into(), Freshness::Cached));
    for value in ["second", "third"] {
        // The read gets a version, whose index is collected before it can be fetched.
        sim.sabotage_network(drops_fetches);
        sim.run_for(secs(3))?;
        sim.put("k", value)?;
        sim.run_maintenance(MaintenanceKind::Collect)?;
        sim.sabotage_network(drops_versions);
        sim.run_for(secs(5))?;
    }
    sim.sabotage_network(|_| false);
    sim.finish(read)?;
    sim.audit()
}
