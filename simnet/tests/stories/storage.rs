//! Quotas, deleted output and small disks.

use banyan_api::cron::CronChange;
use banyan_api::kvs::Freshness;
use banyan_api::message::{Await, Change, ErrorKind, Query, Request, Response, Upkeep};
use banyan_sched::{Inherited, JobId, Schedule, Submission};
use banyan_simnet::{Config, Errand, Job, Net, Program, Uid, Verdict, millis, secs};

use crate::copies::doctor_says;
use crate::{error_of, lose_power, workers};

const OWNER: Uid = 1001;
const STRANGER: Uid = 1002;

fn with_short_memory() -> Verdict<Net> {
    let mut config = Config::new(3, 2);
    config.settings.recent_jobs = 4;
    Net::booted_with(config)
}

fn print(net: &mut Net, user: Uid, lines: u64) -> Verdict<JobId> {
    let job = Job::of(Program::lasting(millis(10), lines));
    let id = net.as_user(user, |net| net.submit(job))?;
    net.wait(id).map(|_| id)
}

fn deletion(jobs: &[JobId]) -> Request {
    let jobs = jobs.iter().map(|&job| job.into()).collect();
    Request::Await(Await::DeleteOutput { jobs, uid: None })
}

#[test]
fn output_is_deleted_from_the_history_job_by_job_and_its_space_comes_back() -> Verdict {
    let mut net = with_short_memory()?;
    let short = print(&mut net, OWNER, 1000)?;
    let long = print(&mut net, OWNER, 70_000)?;
    let spared = print(&mut net, OWNER, 1000)?;
    let foreign = print(&mut net, STRANGER, 1000)?;
    for _ in 0..6 {
        print(&mut net, OWNER, 10)?;
    }
    let state = net.inspect(net.root()).unwrap().state.unwrap();
    assert!(state.jobs.get(foreign).is_none());

    let denied = net.as_user(STRANGER, |net| net.begin(&[0], deletion(&[short])));
    assert_eq!(error_of(&mut net, denied)?.kind, ErrorKind::Denied);
    // The two read the same volume, and one finds its edit overtaken.
    let both = [short, long].map(|job| net.as_user(OWNER, |net| net.begin(&[0], deletion(&[job]))));
    for command in both {
        net.finish(command)?;
    }
    net.upkeep(Upkeep::Collect)?;
    lose_power(&mut net);
    net.settle()?;
    for (job, bytes) in [(short, 0), (long, 0), (spared, 40_000), (foreign, 40_000)] {
        assert_eq!(net.logs(job)?.len(), bytes);
    }
    assert!((42_400..60_000).contains(&net.footprint(OWNER)?.output_bytes));
    assert!(net.all().all(|node| net.disk_use(node) < 150_000));

    net.as_user(OWNER, |net| net.call(deletion(&[])))?;
    assert_eq!(net.footprint(OWNER)?.output_bytes, 0);
    assert_eq!(
        (net.logs(spared)?.len(), net.logs(foreign)?.len()),
        (0, 40_000)
    );
    net.settle().map(drop)
}

#[test]
fn many_jobs_that_print_at_once_do_not_overshoot_one_small_disk() -> Verdict {
    const SIZE: u64 = 6 << 20;
    let mut net = Net::booted(3, 2)?;
    net.set_disk_size(1, SIZE);
    net.run_for(secs(2))?;
    let array = net.submit(Job {
        array: Some(12),
        ..Job::of(Program::lasting(millis(10), 20_000))
    })?;
    while !net.jobs(false)?.is_empty() {
        assert!(net.now() < secs(120) && net.disk_use(1) < SIZE);
        net.run_for(millis(200))?;
    }
    net.upkeep(Upkeep::Collect)?;
    assert!((SIZE / 2..SIZE * 9 / 10).contains(&net.disk_use(1)));
    for member in net.jobs(true)? {
        let says_so = (net.show(member.id)?.events.iter()).any(|event| event.event == "output_cut");
        assert_eq!(says_so, net.logs(member.id)?.len() < 800_000);
    }
    net.call(deletion(&[array]))?;
    net.run_for(secs(10))?;
    let later = print(&mut net, OWNER, 1000)?;
    assert_eq!(net.logs(later)?.len(), 40_000);
    Ok(())
}

#[test]
fn the_history_keeps_to_its_share_of_a_small_disk() -> Verdict {
    const SIZE: u64 = 200_000;
    let mut net = with_short_memory()?;
    net.set_disk_size(1, SIZE);
    net.run_for(secs(3))?;
    let first = print(&mut net, OWNER, 0)?;
    for _ in 0..4 {
        let array = net.submit(Job {
            array: Some(40),
            ..Job::of(Program::lasting(millis(10), 0))
        })?;
        net.wait(array)?;
    }
    let forgotten = net.begin(&[0], Request::Query(Query::Job(first.into())));
    assert_eq!(error_of(&mut net, forgotten)?.kind, ErrorKind::NotFound);
    assert!(net.jobs(true)?.len() > 20);
    net.upkeep(Upkeep::Collect)?;
    assert!(net.disk_use(1) < SIZE / 6);
    Ok(())
}

/// Its job is held. Its environment is of 400 KB, and like no other.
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
    let schedule = Schedule {
        pattern: pattern.into(),
        zone: "UTC0".into(),
    };
    Request::Change(Change::Cron(CronChange::Add(schedule, Box::new(job))))
}

#[test]
fn one_users_cron_entries_and_queued_jobs_share_an_eighth_of_a_small_disk() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    net.set_disk_size(1, 16 << 20);
    net.run_for(secs(3))?;
    for number in 0..5 {
        net.as_user(OWNER, |net| net.call(cron_entry("@yearly", number)))?;
    }
    let job = Job {
        environment_bytes: 400_000,
        ..Job::default()
    };
    let refused = net.as_user(OWNER, |net| net.begin(&[0], cron_entry("@yearly", 5)));
    let message = error_of(&mut net, refused)?.message;
    assert!(
        message.contains("at most 2048 KiB of environments"),
        "{message}"
    );
    net.as_user(STRANGER, |net| net.submit(job.clone()))?;
    lose_power(&mut net);
    net.settle()?;
    net.change(Change::Cron(CronChange::Remove(vec![1, 1])))?;
    net.as_user(OWNER, |net| {
        net.submit(Job {
            is_held: true,
            ..job
        })
    })?;
    let refused = net.as_user(OWNER, |net| net.begin(&[0], cron_entry("@yearly", 5)));
    assert_eq!(error_of(&mut net, refused)?.kind, ErrorKind::Refused);
    Ok(())
}

#[test]
fn cron_adds_no_job_to_nearly_full_disks_and_fires_once_they_have_room() -> Verdict {
    let mut net = Net::booted(3, 2)?;
    net.call(cron_entry("@every 20s", 0))?;
    let submitted = |net: &mut Net| match net.call(Request::Query(Query::Crontab { from: 0 }))? {
        Response::Crontab(page) => Verdict::Ok(page.items[0].firings.submitted),
        other => panic!("{other:?} is no crontab"),
    };
    (net.all()).for_each(|node| net.set_disk_size(node, 420_000));
    net.run_for(secs(45) - net.now())?;
    assert_eq!(submitted(&mut net)?, 0);
    assert!(doctor_says(&mut net, 0, "too full")?);
    (net.all()).for_each(|node| net.set_disk_size(node, 1 << 30));
    net.run_for(secs(5))?;
    assert_eq!(submitted(&mut net)?, 1);
    Ok(())
}

#[test]
fn a_cached_read_outlasts_any_number_of_collections() -> Verdict {
    let mut net = Net::booted(5, 2)?;
    net.put("k", "first")?;
    let drops_fetches = |frame: &[u8]| frame.windows(5).any(|name| name == b"Fetch");
    let drops_versions = |frame: &[u8]| frame.windows(7).any(|name| name == b"Version");
    net.sabotage_network(drops_fetches);
    let reader = workers(&net)[0];
    let read = net.begin_errand(&[reader], Errand::Get("k".into(), Freshness::Cached));
    for value in ["second", "third"] {
        // The read gets a version, whose index is collected before it can be fetched.
        net.sabotage_network(drops_fetches);
        net.run_for(secs(3))?;
        net.put("k", value)?;
        net.upkeep(Upkeep::Collect)?;
        net.sabotage_network(drops_versions);
        net.run_for(secs(5))?;
    }
    net.sabotage_network(|_| false);
    net.finish(read)?;
    net.audit()
}
