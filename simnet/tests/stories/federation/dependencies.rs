//! A parent's jobs that depend on a child's jobs.

use banyan_api::federation::FederationChange;
use banyan_api::message::{Change, Request};
use banyan_sched::{FailureCause, JobId, JobState, JobUpdate};
use banyan_simnet::{Job, Sim, SimResult, secs};

use super::upgrades::with_old_child;
use super::{EAST, PARENT, array, audit, await_completion, lasting, linked_instances};
use crate::error_of;

fn held() -> Job {
    Job {
        is_held: true,
        ..lasting(1)
    }
}

fn after(job: JobId) -> Job {
    Job {
        child_dependency: Some((EAST, job)),
        ..lasting(1)
    }
}

fn release(sim: &mut Sim, job: JobId) -> SimResult {
    sim.change(Change::Hold {
        jobs: vec![job.into()],
        is_held: false,
    })
}

fn set_dependency(job: JobId, text: &str) -> Change {
    let dependency = Some(text.parse().unwrap());
    Change::Update {
        jobs: vec![job.into()],
        update: Box::new(JobUpdate {
            dependency,
            ..JobUpdate::default()
        }),
        review: None,
    }
}

#[test]
fn a_dependency_outlasts_failovers_and_a_broken_link() -> SimResult {
    let mut sim = linked_instances(1)?;
    let first = sim.switch_to(EAST).submit(array(3, held()))?;
    let second = sim.switch_to(PARENT).submit(after(first))?;
    let reason = sim.show(second)?.info.reason.unwrap();
    assert!(reason.contains(&format!("afterany:s1/{first}")), "{reason}");
    sim.isolate(EAST);
    release(sim.switch_to(EAST), first)?;
    sim.wait(first)?;
    for instance in [PARENT, EAST] {
        let leader = sim.switch_to(instance).expect_leader();
        sim.crash(leader);
        sim.run_for(secs(10))?;
        sim.start(leader);
    }
    assert_eq!(
        sim.switch_to(PARENT).show(second)?.info.state,
        JobState::Pending
    );
    sim.heal();
    await_completion(&mut sim, second)?;
    let late = sim.submit(after(first))?;
    await_completion(&mut sim, late)?;
    audit(&mut sim, 1)
}

#[test]
fn a_dependant_fails_when_its_child_leaves() -> SimResult {
    let (name, force) = (Sim::instance_name(EAST), false);
    for (instance, change) in [
        (EAST, FederationChange::Leave { force: true }),
        (PARENT, FederationChange::Drop { name, force }),
    ] {
        let mut sim = linked_instances(1)?;
        let first = sim.switch_to(EAST).submit(held())?;
        let second = sim.switch_to(PARENT).submit(after(first))?;
        let third = sim.submit(held())?;
        sim.switch_to(instance).change_link(change)?.unwrap();
        let ended = sim.switch_to(PARENT).wait(second)?;
        assert_eq!(ended.cause, Some(FailureCause::Dependency));
        assert!(ended.reason.unwrap().contains("the child has left"));
        let refused = sim.begin(&[0], Request::Change(set_dependency(third, "s1/1")));
        assert!(error_of(&mut sim, refused)?.message.contains("no child s1"));
        sim.change(Change::Cancel(vec![third.into()]))?;
        release(sim.switch_to(EAST), first)?;
        audit(&mut sim, 1)?;
    }
    Ok(())
}

#[test]
fn a_delay_counts_from_the_start_whatever_the_childs_clock_says() -> SimResult {
    let mut sim = linked_instances(1)?;
    for node in sim.nodes_of(EAST) {
        sim.set_clock_offset(node, 3600);
    }
    let first = sim.switch_to(EAST).submit(lasting(100))?;
    let (began, second) = (sim.now(), sim.switch_to(PARENT).submit(held())?);
    sim.change(set_dependency(second, &format!("after:s1/{first}+1")))?;
    release(&mut sim, second)?;
    await_completion(&mut sim, second)?;
    let waited = sim.now() - began;
    assert!((secs(60)..secs(65)).contains(&waited), "{waited:?}");
    Ok(())
}

#[test]
fn a_users_conditions_count_until_the_child_has_let_go_of_them() -> SimResult {
    let mut sim = linked_instances(1)?;
    let first = sim.switch_to(EAST).submit(held())?;
    let many = format!("afterok{}", format!(":s1/{first}").repeat(6000));
    let [one, other] = [sim.switch_to(PARENT).submit(held())?, sim.submit(held())?];
    sim.change(set_dependency(one, &many))?;
    sim.isolate(EAST);
    sim.change(Change::Cancel(vec![one.into()]))?;
    let refused = sim.begin(&[0], Request::Change(set_dependency(other, &many)));
    assert!(
        error_of(&mut sim, refused)?
            .message
            .contains("at most 10000")
    );
    let stranger = sim.as_user(1001, |sim| sim.submit(after(first)))?;
    assert_eq!(sim.show(stranger)?.info.state, JobState::Pending);
    sim.heal();
    sim.run_for(secs(5))?;
    sim.change(set_dependency(other, &many))
}

#[test]
fn a_child_of_the_old_release_is_never_asked() -> SimResult {
    let mut sim = with_old_child()?;
    let refused = sim.begin_job(&[0], after(JobId(1)));
    assert!(error_of(&mut sim, refused)?.message.contains("version 2"));
    assert_eq!(sim.run(lasting(1))?.state, JobState::Completed);
    audit(&mut sim, 1)
}
