//! Making and ending links.

use banyan_api::kin::{Joining, KinChange};
use banyan_api::message::{Change, Request};
use banyan_sched::JobState;
use banyan_simnet::{Failure, Net, Site, Verdict, secs};

use super::*;

fn invitation(net: &mut Net, parent: Site, child: Site) -> Verdict<Joining> {
    Ok(net.at(parent).invite(child)?.expect("the parent invites"))
}

fn join(joining: Joining) -> KinChange {
    KinChange::Join(Box::new(joining))
}

fn refusal(net: &mut Net, child: Site, joining: Joining) -> Verdict<String> {
    match net.at(child).change_link(join(joining))? {
        Err(Failure::Error(error)) => Ok(error.to_string()),
        outcome => panic!("{outcome:?} is no refusal"),
    }
}

#[test]
fn an_invitation_expires_though_the_clock_is_set_back() -> Verdict {
    let mut net = apart(1)?;
    let joining = invitation(&mut net, ROOT, EAST)?;
    net.all()
        .for_each(|node| net.set_clock_offset(node, -36_000));
    net.run_for(secs(3601))?;
    assert!(refusal(&mut net, EAST, joining)?.contains("expired"));
    Ok(())
}

#[test]
fn of_two_that_race_for_an_invitation_one_joins() -> Verdict {
    let mut net = apart(2)?;
    let first = invitation(&mut net, ROOT, EAST)?;
    let second = Joining {
        invitation: first.invitation,
        ..invitation(&mut net, ROOT, WEST)?
    };
    for (site, joining) in [(EAST, first), (WEST, second)] {
        let node = net.at(site).root();
        net.begin(&[node], Request::Change(Change::Kin(join(joining))));
    }
    net.run_for(secs(2))?;
    assert_eq!(net.at(ROOT).family()?.children.len(), 1);
    assert_ne!(
        net.at(EAST).family()?.parent.is_some(),
        net.at(WEST).family()?.parent.is_some()
    );
    Ok(())
}

#[test]
fn joins_that_close_a_cycle_at_the_same_time_leave_none() -> Verdict {
    let mut net = apart(2)?;
    let ring = [(ROOT, EAST), (EAST, WEST), (WEST, ROOT)];
    let joinings = ring.map(|(parent, child)| (child, invitation(&mut net, parent, child)));
    for (child, joining) in joinings {
        let node = net.at(child).root();
        net.begin(&[node], Request::Change(Change::Kin(join(joining?))));
    }
    net.run_for(secs(5))?;
    let mut links = 0;
    for (site, _) in ring {
        links += net.at(site).family()?.children.len();
    }
    assert!(links < 3);
    Ok(())
}

#[test]
fn a_hierarchy_has_six_levels_at_most() -> Verdict {
    let mut net = apart(6)?;
    for (parent, child) in [(0, 1), (1, 2), (3, 4), (4, 5), (2, 3)] {
        net.at(Site(parent)).adopt(Site(child))?;
    }
    net.run_for(secs(1))?;
    let joining = invitation(&mut net, Site(5), Site(6))?;
    assert!(refusal(&mut net, Site(6), joining)?.contains("at most 6 levels"));
    let joining = invitation(&mut net, Site(6), ROOT)?;
    assert!(refusal(&mut net, ROOT, joining)?.contains("at most 6 levels"));
    assert_eq!(net.run(lasting(1).across(20))?.state, JobState::Completed);
    Ok(())
}

#[test]
fn parting_lets_jobs_finish_unless_it_is_forced() -> Verdict {
    for (site, force) in [(EAST, false), (EAST, true), (ROOT, false), (ROOT, true)] {
        let mut net = apart(2)?;
        net.adopt(EAST)?;
        let running = net.submit(whole(4, lasting(20)))?;
        let waiting = net.submit(whole(4, lasting(1)))?;
        await_tasks(&mut net, 4)?;
        let change = match site {
            EAST => KinChange::Leave { force },
            _ => KinChange::Drop {
                name: Net::name_of_site(EAST),
                force,
            },
        };
        net.at(site).change_link(change)?.expect("they part");
        assert_eq!(net.at(EAST).family()?.parent, None);
        assert_eq!(net.at(ROOT).family()?.children, []);
        assert_eq!(net.tasks_started(), 4);

        net.adopt(WEST)?;
        let running = net.wait(running)?;
        assert_eq!(
            (running.state, running.attempt),
            (JobState::Completed, 1 + u32::from(force))
        );
        assert!(net.wait(waiting)?.nodelist.starts_with("s2/"));
        audit(&mut net, 2)?;
    }
    Ok(())
}

#[test]
fn both_logs_come_to_rest_after_a_busy_link_has_ended() -> Verdict {
    let mut net = family(1)?;
    for _ in 0..40 {
        net.run(whole(4, lasting(0)))?;
    }
    let leave = KinChange::Leave { force: false };
    net.at(EAST).change_link(leave)?.expect("they part");
    net.run_for(secs(1))?;
    for site in [ROOT, EAST] {
        let index = |net: &Net| net.inspect(net.root()).unwrap().state.unwrap().index;
        let before = index(net.at(site));
        net.run_for(secs(1))?;
        let entries = index(&net) - before;
        assert!(entries < 5, "{site:?} makes {entries} entries a second");
    }
    Ok(())
}

#[test]
fn a_job_for_a_grandchild_that_has_just_left_waits_for_its_return() -> Verdict {
    let mut net = apart(2)?;
    net.at(EAST).adopt(WEST)?;
    net.at(ROOT).adopt(EAST)?;
    let node = net.at(WEST).all().start;
    let mut named = lasting(1);
    named.shape.hosts = Some(Net::name_below(&[EAST, WEST], node));
    net.run_for(secs(1))?;
    net.isolate(ROOT);
    let jobs = [
        net.at(ROOT).submit(named)?,
        net.submit(lasting(1).across(8))?,
    ];
    let leave = KinChange::Leave { force: false };
    net.at(WEST).change_link(leave)?.expect("it leaves");
    net.heal();
    net.run_for(secs(5))?;
    net.at(EAST).adopt(WEST)?;
    for job in jobs {
        completes(net.at(ROOT), job)?;
    }
    audit(&mut net, 2)
}
