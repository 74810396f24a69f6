//! Messages that no correct member would send.

use fastrand::Rng;

use super::group::{Group, STEP};
use crate::entry::Entry;
use crate::message::{Body, LogPosition, VoteKind};
use crate::stored::Checkpoint;
use crate::{MemberChange, MemberId, Membership, Message, Output};

/// Makes random messages. Their terms and indexes are close to the replica's own, as only such numbers get
/// past its first checks.
struct Forger {
    rng: Rng,
    term: u64,
    index: u64,
}

impl Forger {
    fn near(&mut self, value: u64) -> u64 {
        match self.rng.u8(..24) {
            0 => 0,
            1 => u64::MAX,
            2..12 => value,
            _ => (value + self.rng.u64(..5)).saturating_sub(2),
        }
    }

    fn member(&mut self) -> MemberId {
        MemberId(self.rng.u64(..5))
    }

    fn position(&mut self) -> LogPosition {
        LogPosition {
            index: self.near(self.index),
            term: self.near(self.term),
        }
    }

    fn entry(&mut self) -> Entry {
        let member = self.member();
        let changes = [
            MemberChange::AddLearner(member),
            MemberChange::Promote(member),
            MemberChange::Remove(member),
        ];
        Entry {
            term: self.near(self.term),
            change: changes.get(self.rng.usize(..6)).copied(),
            command: "x".into(),
        }
    }

    fn checkpoint(&mut self) -> Checkpoint {
        let LogPosition { index, term } = self.position();
        let membership = Membership {
            voters: (0..self.rng.u8(..4)).map(|_| self.member()).collect(),
            learners: (0..self.rng.u8(..2)).map(|_| self.member()).collect(),
        };
        Checkpoint {
            index,
            term,
            membership,
        }
    }

    #[rustfmt::skip]
    fn body(&mut self) -> Body {
        let (position, commit, index) = (self.position(), self.position(), self.near(self.index));
        let (flag, small, serial) = (self.rng.bool(), self.near(0), self.rng.u64(..2));
        let kind = if self.rng.bool() { VoteKind::PreVote } else { VoteKind::Vote };
        match self.rng.u8(..12) {
            0 | 1 => {
                let entries = (0..self.rng.u8(..3)).map(|_| self.entry()).collect();
                Body::Append { after: position, entries, commit: index }
            }
            2 => Body::AppendAccepted { index },
            3 => Body::AppendRejected { index, hint: position },
            4 => Body::Heartbeat { commit: index, read: Some(small) },
            5 => Body::HeartbeatResponse { read: Some(small) },
            6 => Body::RequestVote { kind, is_transfer: flag, last: position, commit },
            7 => Body::Vote { kind, granted: flag, commit },
            8 => Body::TimeoutNow,
            9 => Body::SnapshotOffer { serial, checkpoint: self.checkpoint(), size_bytes: small },
            10 => Body::SnapshotFetch { serial, offset: small },
            _ => Body::SnapshotChunk { serial, offset: small, data: "x".into() },
        }
    }
}

#[test]
fn no_message_makes_a_replica_panic_or_spoil_its_log() {
    for seed in 0..2000 {
        println!("seed {seed}");
        let mut group = Group::founded(3, seed);
        let id = group.leader();
        let (mut now, mut rng) = (group.now, group.rng.fork());
        let member = group.member(id);
        let (replica, mut write) = (member.replica.as_mut().unwrap(), None);
        replica.set_compaction_bytes(100);
        for _ in 0..300 {
            let (term, index) = (replica.term(), replica.last_index());
            let rng = &mut rng;
            let mut forger = Forger {
                rng: rng.fork(),
                term,
                index,
            };
            let message = Message {
                from: forger.member(),
                to: replica.id(),
                term: forger.near(term),
                body: forger.body(),
                acked: Default::default(),
            };
            replica.handle_message(message);
            now += STEP * rng.u32(..20);
            replica.handle_timeout(now);
            replica.propose("y".into());
            // Stopping at random leaves outputs unpolled when the next message comes.
            while let Some(output) = (rng.u8(..5) > 0).then(|| replica.poll_output()).flatten() {
                match output {
                    Output::Write(next) => write = Some(next),
                    Output::WantCheckpoint(request) => replica.checkpoint(request, "z".into()),
                    Output::SnapshotReceived { .. } => replica.accept_snapshot(),
                    _ => {}
                }
            }
            if let Some(write) = write.take_if(|_| rng.bool()) {
                replica.handle_written(write.apply_to(&mut member.disk));
                assert!(member.disk.as_ref().unwrap().is_well_formed());
            }
        }
    }
}
