//! Random faults and membership changes. The group checks agreement at every step.

use super::group::Group;
use crate::{MemberChange, MemberId, StoredLog};

const STEPS: u32 = 3000;

pub fn inject_faults(group: &mut Group, steps: u32) {
    group.run_until("the logs", |g| {
        g.members.values().all(|member| member.disk.is_some())
    });
    (group.loss, group.compaction_bytes) = (0.1, 500);
    for step in 0..steps {
        let id = group.rng.u64(1..=group.members.len() as u64);
        let (roll, coin) = (group.rng.u32(..200), group.rng.u8(..3) == 0);
        match roll {
            0 if group.member(id).disk.is_some() => group.restart(id),
            1 => group.member(id).is_cut_off = coin,
            2 => group.member(id).is_stalled = coin,
            3..6 => group.replica(id).campaign(),
            6..10 => change_membership(group, MemberId(id), coin),
            10..40 => {
                // The token records how long the history was when the read began.
                let token = (group.history.len() as u64) << 32 | u64::from(group.rng.u32(..));
                group.replica(id).read_index(token);
            }
            _ => drop(group.replica(id).propose(format!("{step},").into())),
        }
        group.step();
        for member in group.members.values_mut() {
            while let Some(token) = member.readable.pop_first() {
                assert!(member.state.len() as u64 >= token >> 32, "a stale read");
            }
        }
    }
}

fn change_membership(group: &mut Group, member: MemberId, coin: bool) {
    let Some(leader) = group.current_leader() else {
        return;
    };
    let membership = group.replica(leader).membership().clone();
    let change = if membership.learners.contains(&member) {
        MemberChange::Promote(member)
    } else if coin {
        return group.replica(leader).transfer_leader(member);
    } else if membership.len() > 3 {
        MemberChange::Remove(member)
    } else {
        let new = MemberId(group.members.len() as u64 + 1);
        group.create(StoredLog::joining(new));
        MemberChange::AddLearner(new)
    };
    group.replica(leader).propose_change(change, "+".into());
}

fn clear_faults(group: &mut Group) {
    group.loss = 0.0;
    for member in group.members.values_mut() {
        (member.is_cut_off, member.is_stalled) = (false, false);
    }
    group.run_for(std::time::Duration::from_secs(5));
}

#[test]
fn replicas_agree_under_faults_and_recover() {
    for seed in 0..150 {
        println!("seed {seed}");
        let mut group = Group::founded([1, 3, 5][seed as usize % 3], seed);
        inject_faults(&mut group, STEPS);
        clear_faults(&mut group);
        group.commit("end");
        let leader = group.leader();
        let membership = group.replica(leader).membership().clone();
        for member in membership.voters.union(&membership.learners) {
            group.wait_until_caught_up(member.0);
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = || {
        let mut group = Group::founded(5, 7);
        inject_faults(&mut group, STEPS);
        group.sent
    };
    assert!(run() == run());
}
