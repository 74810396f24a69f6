//! Instances that are joined under a parent.

mod calls;
mod dependencies;
mod disk_images;
mod faults;
mod links;
mod sharing;
mod upgrades;

use banyan_api::view::JobInfo;
use banyan_sched::{JobId, JobKind, JobState};
use banyan_simnet::{Config, InstanceIndex, Job, Program, Sim, SimResult, secs};

const PARENT: InstanceIndex = InstanceIndex(0);
const EAST: InstanceIndex = InstanceIndex(1);
const WEST: InstanceIndex = InstanceIndex(2);

/// The cores of one node of a child, and of all its four nodes.
const CORES: u32 = 4;
const CHILD_CORES: usize = 16;

/// A parent without cores, and `others` instances of four nodes that have not joined it.
fn unlinked_instances(others: usize) -> SimResult<Sim> {
    let mut sim = Sim::booted_with(Config {
        cores: 0,
        ..Config::new(3, 2)
    })?;
    for _ in 0..others {
        sim.boot_instance(Config::new(4, 2))?;
    }
    Ok(sim)
}

/// A parent without cores, and `children` instances of four nodes that have joined it.
fn linked_instances(children: usize) -> SimResult<Sim> {
    let mut sim = unlinked_instances(children)?;
    (1..=children).try_for_each(|child| sim.accept_child(InstanceIndex(child)))?;
    Ok(sim)
}

fn lasting(seconds: u64) -> Job {
    Job::of(Program::lasting(secs(seconds), 4))
}

fn array(members: usize, job: Job) -> Job {
    Job {
        array_size: Some(members as u32),
        ..job
    }
}

/// Makes the job take all cores of `nodes` nodes.
fn on_whole_nodes(nodes: usize, mut job: Job) -> Job {
    job.request.cpus_per_task = CORES;
    job.across(nodes)
}

fn at_most_once(job: Job) -> Job {
    Job {
        kind: JobKind::Background { requeue: false },
        ..job
    }
}

fn await_tasks(sim: &mut Sim, count: usize) -> SimResult {
    sim.run_until(secs(3), "the tasks start", |sim| {
        sim.tasks_started() == count
    })
    .map(drop)
}

/// Waits for a job that must complete in its first attempt.
fn await_completion(sim: &mut Sim, job: JobId) -> SimResult<JobInfo> {
    let info = sim.wait(job)?;
    assert_eq!(
        (info.state, info.attempt),
        (JobState::Completed, 1),
        "{info:?}"
    );
    Ok(info)
}

/// Audits the parent and the `others` instances that follow it.
fn audit(sim: &mut Sim, others: usize) -> SimResult {
    (0..=others).try_for_each(|index| sim.switch_to(InstanceIndex(index)).audit())
}
