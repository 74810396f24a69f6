//! How a parent's jobs are spread over its children.

use banyan_api::message::Change;
use banyan_sched::{Gres, JobState, JobUpdate, Policy, QueueState};
use banyan_simnet::{Config, Fences, InstanceIndex, Job, Program, Sim, SimResult, millis, secs};

use super::*;

#[test]
fn the_users_of_a_child_and_of_its_parent_share_its_cores() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    let before = sim.switch_to(EAST).submit(on_whole_nodes(3, lasting(20)))?;
    sim.switch_to(PARENT).accept_child(EAST)?;
    sim.accept_child(WEST)?;
    let theirs = sim.submit(array(200, lasting(2)))?;
    sim.run_for(secs(3))?;
    let beside = sim.switch_to(WEST).submit(array(40, lasting(2)))?;
    await_completion(&mut sim, beside)?;
    await_completion(sim.switch_to(EAST), before)?;
    await_completion(sim.switch_to(PARENT), theirs)?;
    audit(&mut sim, 2)
}

#[test]
fn a_new_child_gets_what_waits_in_a_busy_one() -> SimResult {
    let mut sim = unlinked_instances(2)?;
    sim.accept_child(EAST)?;
    let job = sim.submit(array(2 * CHILD_CORES, lasting(100)))?;
    sim.run_for(secs(5))?;
    assert_eq!(sim.federation()?.children[0].pending, CHILD_CORES as u64);
    sim.accept_child(WEST)?;
    await_tasks(&mut sim, 2 * CHILD_CORES)?;
    await_completion(&mut sim, job)?;
    audit(&mut sim, 2)
}

#[test]
fn a_job_waits_for_whichever_child_is_free_first() -> SimResult {
    for (slow, quick) in [(EAST, WEST), (WEST, EAST)] {
        let mut sim = linked_instances(2)?;
        sim.switch_to(slow)
            .submit(on_whole_nodes(4, lasting(100)))?;
        sim.switch_to(quick)
            .submit(on_whole_nodes(4, lasting(10)))?;
        sim.run_for(secs(1))?;
        sim.switch_to(PARENT)
            .submit(on_whole_nodes(4, lasting(1)))?;
        sim.run_until(secs(12), "the job starts", |sim| sim.tasks_started() == 4)?;
    }
    Ok(())
}

/// Draws a job, and returns it with its seconds and its cores. Of 100 jobs, 85 use one core, 10 one node, 4
/// up to one whole child, and one spans children.
fn mixed_job(rng: &mut fastrand::Rng) -> (Job, f64, f64) {
    let (nodes, cores, longest) = match rng.u32(..100) {
        0..85 => (1, 1, 3.0),
        85..95 => (1, CORES, 4.0),
        95..99 => (rng.usize(2..=4), CORES, 6.0),
        _ => (rng.usize(5..=8), CORES, 6.0),
    };
    let seconds: f64 = longest * (1.0 + 2.0 * rng.f64()) / 3.0;
    let mut job = Job::of(Program::lasting(millis((seconds * 1e3) as u64), 0)).across(nodes);
    (job.request.cpus_per_task, job.time_limit) = (cores, Some(secs(seconds.ceil() as u64 + 1)));
    (job, seconds, f64::from(cores) * nodes as f64)
}

#[test]
fn a_mixed_stream_keeps_the_children_busy() -> SimResult {
    let (mut sim, mut rng) = (linked_instances(4)?, fastrand::Rng::with_seed(1));
    let set_queue = |state| Change::Queue {
        partitions: Vec::new(),
        state,
    };
    sim.change(set_queue(QueueState::Stopped))?;
    let mut sizes = Vec::new();
    for _ in 0..700 {
        let (job, seconds, cores) = mixed_job(&mut rng);
        sizes.push((sim.submit(job)?, seconds, cores));
    }
    sim.change(set_queue(QueueState::Started))?;
    sizes
        .iter()
        .try_for_each(|size| await_completion(&mut sim, size.0).map(drop))?;
    let starts = Vec::from_iter(
        sim.jobs(true)?
            .iter()
            .map(|job| job.start_time.unwrap().0 as f64 / 1e6),
    );
    let (first, last) = (
        starts.iter().copied().fold(f64::MAX, f64::min),
        starts.iter().copied().fold(0.0, f64::max),
    );
    let work: f64 = starts
        .iter()
        .zip(&sizes)
        .map(|(start, (_, seconds, cores))| seconds.min(last - start) * cores)
        .sum();
    let share = work / (last - first) / (4 * CHILD_CORES) as f64;
    assert!(share >= 0.9, "{share}");
    Ok(())
}

#[test]
fn small_jobs_starve_no_wide_one() -> SimResult {
    for width in [4, 8] {
        let mut sim = linked_instances(2)?;
        let mut wide = None;
        for second in 0..30 {
            for instance_index in [EAST, WEST, PARENT] {
                sim.switch_to(instance_index)
                    .submit(array(2, lasting(2 + second % 5)))?;
                sim.run_for(millis(330))?;
            }
            if second == 5 {
                wide = Some(sim.submit(on_whole_nodes(width, lasting(1)))?);
            }
        }
        let wide = sim.show(wide.unwrap())?.info;
        assert_eq!(wide.state, JobState::Completed, "{wide:?}");
        audit(&mut sim, 2)?;
    }
    Ok(())
}

#[test]
fn jobs_that_span_children_do_not_hold_each_other_up() -> SimResult {
    let mut sim = linked_instances(2)?;
    sim.switch_to(EAST).submit(on_whole_nodes(2, lasting(7)))?;
    sim.switch_to(WEST).submit(on_whole_nodes(3, lasting(13)))?;
    let (began, mut jobs) = (sim.switch_to(PARENT).now(), Vec::new());
    for width in [8, 5, 7, 6, 8] {
        jobs.push(sim.submit(on_whole_nodes(width, lasting(2)))?);
    }
    jobs.into_iter()
        .try_for_each(|job| await_completion(&mut sim, job).map(drop))?;
    assert!(
        sim.now() - began < secs(13 + 5 * 2 + 5),
        "{:?}",
        sim.now() - began
    );
    audit(&mut sim, 2)
}

#[test]
fn a_job_in_parts_does_not_wait_behind_one_that_wants_its_licence() -> SimResult {
    let mut config = Config::new(2, 2);
    config.settings.rules.policy = Policy::Fcfs;
    config.settings.rules.licenses.insert("l".into(), 1);
    let mut sim = Sim::booted_with(config)?;
    let child = sim.boot_instance(Config::new(2, 2))?;
    sim.accept_child(child)?;
    let licensed = |mut job: Job| {
        job.request.licenses.push(Gres {
            name: "l".into(),
            model: None,
            count: 1,
        });
        job
    };
    sim.submit(on_whole_nodes(2, lasting(10)).on(&[0, 1]))?;
    let wide = sim.submit(licensed(on_whole_nodes(4, lasting(1))))?;
    let urgent = sim.submit(licensed(lasting(1)).on(&[0]))?;
    let update = Box::new(JobUpdate {
        nice: Some(-100),
        ..JobUpdate::default()
    });
    sim.change(Change::Update {
        jobs: vec![urgent.into()],
        review: None,
        update,
    })?;
    await_completion(&mut sim, wide)?;
    await_completion(&mut sim, urgent).map(drop)
}

#[test]
fn a_parent_and_its_child_may_each_have_a_job_in_parts() -> SimResult {
    let mut sim = unlinked_instances(4)?;
    sim.switch_to(EAST).accept_child(InstanceIndex(3))?;
    sim.accept_child(InstanceIndex(4))?;
    sim.switch_to(PARENT).accept_child(EAST)?;
    sim.accept_child(WEST)?;
    sim.switch_to(InstanceIndex(3))
        .submit(on_whole_nodes(1, lasting(5)))?;
    sim.switch_to(InstanceIndex(4))
        .submit(on_whole_nodes(1, lasting(9)))?;
    let mut jobs = Vec::new();
    for (instance_index, width) in [(EAST, 12), (PARENT, 16), (EAST, 9), (PARENT, 13)] {
        jobs.push((
            instance_index,
            sim.switch_to(instance_index)
                .submit(on_whole_nodes(width, lasting(2)))?,
        ));
    }
    for (instance_index, job) in jobs {
        await_completion(sim.switch_to(instance_index), job)?;
    }
    audit(&mut sim, 4)
}

#[test]
fn ranks_meet_across_three_levels_and_the_parents_own_nodes() -> SimResult {
    let mut sim = Sim::booted(2, 2)?;
    for _ in 0..2 {
        sim.boot_instance(Config::new(3, 2))?;
    }
    sim.switch_to(EAST).accept_child(WEST)?;
    sim.switch_to(PARENT).accept_child(EAST)?;
    let fences = Fences {
        count: 2,
        keys: 100,
        value_bytes: 900,
        ..Fences::default()
    };
    let program = Program {
        fences,
        ..Program::lasting(secs(1), 500)
    };
    let info = sim.run(Job::of(program).across(8))?;
    assert_eq!(
        (info.state, &*info.nodelist),
        (JobState::Completed, "n[0-1],s1/n[2-4],s1/s2/n[5-7]")
    );
    audit(&mut sim, 2)
}
