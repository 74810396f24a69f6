//! One test for each guarantee of a replica.

use std::time::Duration;

use bytes::Bytes;

use super::group::Group;
use crate::message::Body;
use crate::{MAX_COMMAND_BYTES, MemberChange, MemberId, Message, Output, Replica, StoredLog};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn chunks_sent(group: &Group) -> usize {
    group.sent.iter().filter(|sent| sent.is_bulk()).count()
}

/// A leader whose state takes eight chunks to send.
fn with_large_state() -> Group {
    let mut group = Group::founded(3, 1);
    for byte in 0..4 {
        group.commit(vec![byte; 500_000]);
    }
    group
}

#[test]
fn a_sole_voter_leads_at_once_and_needs_no_clock() {
    let mut group = Group::founded(1, 1);
    let waited = group.run_until("a leader", |group| group.current_leader().is_some());
    assert!(waited < Duration::from_millis(100), "{waited:?}");
    assert_eq!(group.replica(1).poll_timeout(), None);
}

#[test]
fn nothing_is_sent_before_the_log_exists() {
    let mut group = Group::founded(3, 1);
    group.member(1).is_stalled = true;
    group.replica(1).campaign();
    group.commit("a");
    assert!(!group.replica(1).is_durable());
    assert!(group.sent.iter().all(|sent| sent.from() != MemberId(1)));
}

#[test]
fn a_sole_voter_tells_its_learner_nothing_until_its_term_is_on_disk() {
    let mut group = Group::founded(1, 1);
    group.add_learner(2);
    group.run_for(secs(1));
    group.restart(1);
    group.member(1).is_stalled = true;
    group.sent.clear();
    group.run_for(secs(1));
    assert!(group.sent.iter().all(|sent| sent.from() != MemberId(1)));
}

#[test]
fn nothing_commits_until_a_majority_has_written_it() {
    let mut group = Group::founded(3, 1);
    let leader = group.leader();
    for id in (1..=3).filter(|&id| id != leader) {
        group.member(id).is_stalled = true;
    }
    assert!(group.replica(leader).propose("a".into()));
    group.run_for(secs(3));
    assert_eq!(group.history, b"");
    assert_eq!(group.replica(leader).unapplied().len(), 1);
}

#[test]
fn proposals_share_a_write_and_their_messages_fit_a_frame() {
    let mut group = Group::founded(3, 1);
    let leader = group.leader();
    let before = group.member(leader).writes_done;
    for _ in 0..60_000 {
        assert!(group.replica(leader).propose("a".into()));
    }
    group.commit(vec![0; MAX_COMMAND_BYTES]);
    group.run_until("all", |g| g.history.len() == 60_000 + MAX_COMMAND_BYTES);
    assert!(group.member(leader).writes_done <= before + 2);
    let too_large = vec![0; MAX_COMMAND_BYTES + 1];
    assert!(!group.replica(leader).propose(too_large.into()));
}

#[test]
fn a_dead_leader_is_replaced_within_two_seconds() {
    for seed in 0..20 {
        let mut group = Group::founded(3, seed);
        let leader = group.leader();
        group.crash(leader);
        let waited = group.run_until("a leader", |group| group.current_leader().is_some());
        assert!(waited < secs(2), "seed {seed}: {waited:?}");
    }
}

#[test]
fn a_voter_that_returns_causes_no_election() {
    let mut group = Group::founded(3, 1);
    let follower = group.follower();
    let term = group.replica(follower).term();
    group.member(follower).is_cut_off = true;
    group.run_for(secs(10));
    group.member(follower).is_cut_off = false;
    group.run_for(secs(3));
    assert_eq!(group.replica(follower).term(), term);
    assert!(group.replica(follower).leader().is_some());
}

#[test]
fn a_leader_whose_disk_stalls_steps_down_for_good() {
    let mut group = Group::founded(3, 1);
    let stalled = group.leader();
    group.member(stalled).is_stalled = true;
    assert!(group.replica(stalled).propose("a".into()));
    group.run_for(secs(3));
    let new_leader = group.current_leader().unwrap();
    assert_ne!(new_leader, stalled);
    group.commit("b");
    group.run_for(secs(10));
    assert_eq!(group.current_leader(), Some(new_leader));
}

#[test]
fn a_leader_that_is_cut_off_confirms_no_read() {
    let mut group = Group::founded(3, 1);
    let leader = group.leader();
    group.replica(leader).read_index(1);
    group.run_until("a read", |g| g.member(leader).readable.contains(&1));
    group.member(leader).is_cut_off = true;
    group.replica(leader).read_index(2);
    group.run_for(secs(3));
    group.member(leader).is_cut_off = false;
    group.run_for(secs(3));
    assert!(!group.member(leader).readable.contains(&2));
}

#[test]
fn a_voter_is_replaced_through_a_learner() {
    let mut group = Group::founded(3, 1);
    group.commit("a");
    let (leader, lost) = (group.leader(), group.follower());
    group.crash(lost);
    group.add_learner(9);
    group.run_until("the learner", |group| {
        assert!(group.replica(leader).propose("b".into()));
        group.replica(leader).is_caught_up(MemberId(9))
    });
    group.change(MemberChange::Promote(MemberId(9)));
    group.change(MemberChange::Remove(MemberId(lost)));
    let own_removal = MemberChange::Remove(MemberId(leader));
    assert!(!group.replica(leader).propose_change(own_removal, "".into()));

    group.replica(leader).transfer_leader(MemberId(9));
    group.run_until("the heir", |group| group.current_leader() == Some(9));
    group.change(own_removal);
    group.commit("c");
    assert_eq!(group.replica(9).membership().voters.len(), 2);
}

#[test]
fn a_member_that_wins_with_its_own_removal_pending_steps_down() {
    let mut group = Group::founded(3, 1);
    let (leader, doomed) = (group.leader(), group.follower());
    let third = 6 - leader - doomed;
    group.run_for(secs(1));
    group.member(third).is_cut_off = true;
    let removal = MemberChange::Remove(MemberId(doomed));
    assert!(group.replica(leader).propose_change(removal, "".into()));
    group.step();
    group.crash(leader);
    group.member(third).is_cut_off = false;
    group.run_until("the removal", |group| {
        let membership = group.replica(doomed).membership();
        !membership.contains(MemberId(doomed))
    });
    assert!(!group.replica(doomed).is_ready_leader());
    group.restart(leader);
    group.commit("a");
}

#[test]
fn a_snapshot_arrives_through_loss_and_restarts_of_both_sides() {
    let mut group = with_large_state();
    group.add_learner(9);
    group.loss = 0.2;
    group.run_until("a chunk", |group| chunks_sent(group) >= 2);
    group.restart(9);
    group.run_until("more chunks", |group| chunks_sent(group) >= 5);
    let leader = group.leader();
    group.restart(leader);
    group.wait_until_caught_up(9);
}

#[test]
fn a_snapshot_is_freed_once_it_has_been_fetched() {
    let mut group = Group::founded(1, 1);
    group.commit("a");
    group.add_learner(9);
    group.wait_until_caught_up(9);
    group.change(MemberChange::Remove(MemberId(9)));
    assert!(group.replica(1).poll_timeout().is_some());
    group.run_until("rest", |group| group.replica(1).poll_timeout().is_none());
}

#[test]
fn a_member_a_little_behind_a_checkpoint_needs_no_snapshot() {
    let mut group = with_large_state();
    let (leader, behind) = (group.leader(), group.follower());
    group.member(behind).is_cut_off = true;
    group.commit("a");
    group.compaction_bytes = 1000;
    group.run_for(secs(1));
    assert!(
        group
            .member(leader)
            .disk
            .as_ref()
            .unwrap()
            .entries
            .is_empty()
    );
    group.member(behind).is_cut_off = false;
    group.wait_until_caught_up(behind);
    assert_eq!(chunks_sent(&group), 0);
}

#[test]
fn a_learner_of_an_idle_log_is_caught_up_by_its_snapshot() {
    let mut group = Group::founded(1, 1);
    group.add_learner(9);
    assert!(!group.replica(1).is_caught_up(MemberId(9)));
    group.run_until("the learner", |group| {
        group.replica(1).is_caught_up(MemberId(9))
    });
}

#[test]
fn a_removal_that_was_applied_outlasts_a_restart() {
    let mut group = Group::founded(2, 1);
    let (leader, removed) = (group.leader(), group.follower());
    group.change(MemberChange::Remove(MemberId(removed)));
    group.crash(removed);
    group.member(leader).is_stalled = true;
    group.restart(leader);
    group.member(leader).is_stalled = false;
    group.commit("a");
}

#[test]
fn a_recovered_log_starts_from_its_state() {
    let mut group = Group::founded(0, 1);
    group.create(StoredLog::recovered(MemberId(7), 40, "old".into()));
    group.commit("new");
    assert_eq!(group.history, b"oldnew");
    assert!(group.replica(7).applied() > 40);
}

#[test]
fn an_answer_for_an_earlier_replica_is_ignored() {
    let now = Group::founded(0, 1).now;
    let stored = StoredLog::joining(MemberId(1));
    let Some(Output::Write(write)) = Replica::create(now, stored.clone(), 1).poll_output() else {
        panic!("the first output is not a write");
    };
    let mut later = Replica::create(now, stored, 2);
    later.handle_written(write.apply_to(&mut None));
    assert!(!later.is_durable());
}

#[test]
fn the_encoding_of_a_message_is_stable() {
    let message = Message {
        from: MemberId(1),
        to: MemberId(2),
        term: 3,
        body: Body::SnapshotChunk {
            serial: 4,
            offset: 5,
            data: Bytes::from("x"),
        },
        acked: Default::default(),
    };
    let expected = b"\xa4dfrom\x01bto\x02dterm\x03dbody\xa1echunk\xa3fserial\x04foffset\x05ddataAx";
    assert_eq!(banyan_base::cbor::encode(&message)[..], expected[..]);
}

#[test]
fn a_snapshot_counts_only_once_it_is_accepted_and_a_declined_one_is_offered_again() {
    let mut group = with_large_state();
    group.add_learner(9);
    group.member(9).is_slow_to_accept = true;
    let is_offered = |group: &mut Group| group.replica(9).offered_snapshot().is_some();
    group.run_until("an offer", is_offered);
    group.replica(9).decline_snapshot();
    assert!(!is_offered(&mut group));
    group.run_until("another offer", is_offered);
    group.run_for(secs(2));
    assert!(group.member(9).state.is_empty());
    group.replica(9).accept_snapshot();
    group.wait_until_caught_up(9);
}
