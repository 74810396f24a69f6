//! Instances that are joined under a parent.

mod copies;
mod faults;
mod links;
mod sharing;

use banyan_api::view::JobInfo;
use banyan_sched::{JobId, JobKind, JobState};
use banyan_simnet::{Config, Job, Net, Program, Site, Verdict, secs};

const ROOT: Site = Site(0);
const EAST: Site = Site(1);
const WEST: Site = Site(2);

/// The cores of a child's node, and of all four.
const CORES: u32 = 4;
const CHILD_CORES: usize = 16;

/// A root without cores, and so many instances of four nodes that have not joined it.
fn apart(others: usize) -> Verdict<Net> {
    let mut net = Net::booted_with(Config {
        cores: 0,
        ..Config::new(3, 2)
    })?;
    for _ in 0..others {
        net.boot_site(Config::new(4, 2))?;
    }
    Ok(net)
}

/// The same, all joined.
fn family(children: usize) -> Verdict<Net> {
    let mut net = apart(children)?;
    (1..=children).try_for_each(|child| net.adopt(Site(child)))?;
    Ok(net)
}

fn lasting(seconds: u64) -> Job {
    Job::of(Program::lasting(secs(seconds), 4))
}

fn array(members: usize, job: Job) -> Job {
    Job {
        array: Some(members as u32),
        ..job
    }
}

/// It takes all cores of so many nodes.
fn whole(nodes: usize, mut job: Job) -> Job {
    job.shape.cpus_per_task = CORES;
    job.across(nodes)
}

fn at_most_once(job: Job) -> Job {
    Job {
        kind: JobKind::Background { requeue: false },
        ..job
    }
}

fn await_tasks(net: &mut Net, count: usize) -> Verdict {
    net.run_until(secs(3), "the tasks start", |net| {
        net.tasks_started() == count
    })
    .map(drop)
}

/// Waits for a job that must complete in its first attempt.
fn completes(net: &mut Net, job: JobId) -> Verdict<JobInfo> {
    let info = net.wait(job)?;
    assert_eq!(
        (info.state, info.attempt),
        (JobState::Completed, 1),
        "{info:?}"
    );
    Ok(info)
}

/// Of the root and so many others.
fn audit(net: &mut Net, others: usize) -> Verdict {
    (0..=others).try_for_each(|site| net.at(Site(site)).audit())
}
