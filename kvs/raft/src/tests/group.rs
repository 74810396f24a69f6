//! Replicas with a network and disks in virtual time. A member's state is its commands, concatenated.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_base::cbor;
use bytes::Bytes;

use crate::{MemberChange, MemberId, Message, Output, Replica, StoredLog, Write};

pub const STEP: Duration = Duration::from_millis(5);
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Member {
    pub replica: Option<Replica>,
    pub disk: Option<StoredLog>,
    pub is_stalled: bool,
    /// Whether the member leaves a leader's snapshot for the test to accept or decline.
    pub is_slow_to_accept: bool,
    pub is_cut_off: bool,
    pub state: Vec<u8>,
    pub readable: BTreeSet<u64>,
    pub writes_done: usize,
    writes: VecDeque<Write>,
}

pub struct Group {
    pub now: Instant,
    pub rng: fastrand::Rng,
    pub members: BTreeMap<u64, Member>,
    /// The chance that a message is lost, and also the chance that a late copy of it is delivered.
    pub loss: f64,
    pub compaction_bytes: u64,
    pub sent: Vec<Message>,
    /// The longest state that any member has reached. Every state must be a prefix of this one.
    pub history: Vec<u8>,
    leaders: BTreeMap<u64, MemberId>,
    in_flight: Vec<(Instant, Message)>,
}

impl Group {
    pub fn founded(voters: u64, seed: u64) -> Self {
        let mut group = Self {
            now: Instant::now(),
            rng: fastrand::Rng::with_seed(seed),
            members: BTreeMap::new(),
            loss: 0.0,
            compaction_bytes: 8 << 20,
            sent: Vec::new(),
            history: Vec::new(),
            leaders: BTreeMap::new(),
            in_flight: Vec::new(),
        };
        let voters: Vec<_> = (1..=voters).map(MemberId).collect();
        for &id in &voters {
            group.create(StoredLog::founding(id, &voters));
        }
        group
    }

    pub fn create(&mut self, stored: StoredLog) {
        let member = self.members.entry(stored.id.0).or_default();
        member.state.clear();
        member.replica = Some(Replica::create(self.now, stored, self.rng.u64(..)));
    }

    pub fn member(&mut self, id: u64) -> &mut Member {
        self.members.get_mut(&id).unwrap()
    }

    pub fn replica(&mut self, id: u64) -> &mut Replica {
        self.member(id).replica.as_mut().unwrap()
    }

    /// A write that was under way may or may not have reached the disk.
    pub fn crash(&mut self, id: u64) {
        let lands = self.rng.bool();
        let member = self.member(id);
        if lands && !member.is_stalled {
            member.finish_write();
        }
        member.replica = None;
        member.writes.clear();
        member.state.clear();
    }

    pub fn restart(&mut self, id: u64) {
        self.crash(id);
        let (now, seed) = (self.now, self.rng.u64(..));
        let member = self.member(id);
        let stored = member.disk.clone().unwrap();
        member.replica = Some(Replica::open(now, stored, seed));
    }

    /// The leader with the highest term, among the members that are not cut off.
    pub fn current_leader(&self) -> Option<u64> {
        let members = self.members.values().filter(|member| !member.is_cut_off);
        let replicas = members.filter_map(|member| member.replica.as_ref());
        let latest = replicas
            .filter(|replica| replica.is_ready_leader())
            .max_by_key(|replica| replica.term());
        latest.map(|replica| replica.id().0)
    }

    pub fn leader(&mut self) -> u64 {
        self.run_until("a leader", |group| group.current_leader().is_some());
        self.current_leader().unwrap()
    }

    pub fn follower(&mut self) -> u64 {
        let leader = self.leader();
        *self.members.keys().find(|&&id| id != leader).unwrap()
    }

    pub fn commit(&mut self, command: impl Into<Bytes>) {
        let (leader, command) = (self.leader(), command.into());
        let length = self.member(leader).state.len() + command.len();
        assert!(self.replica(leader).propose(command));
        self.run_until("a commit", |group| {
            group.member(leader).state.len() >= length
        });
    }

    pub fn change(&mut self, change: MemberChange) {
        let leader = self.leader();
        assert!(self.replica(leader).propose_change(change, Bytes::new()));
        self.run_until("a change", |group| {
            !group.replica(leader).is_reconfiguring()
        });
    }

    pub fn add_learner(&mut self, id: u64) {
        self.create(StoredLog::joining(MemberId(id)));
        self.change(MemberChange::AddLearner(MemberId(id)));
    }

    pub fn wait_until_caught_up(&mut self, id: u64) {
        self.run_until("a member to catch up", |group| {
            group.members[&id].state.len() == group.history.len()
        });
    }

    #[track_caller]
    pub fn run_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) -> Duration {
        let start = self.now;
        while !done(self) {
            assert!(self.now - start < TIMEOUT, "waited in vain for {what}");
            self.step();
        }
        self.now - start
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.run_until("time to pass", |group| group.now >= end);
    }

    pub fn step(&mut self) {
        self.now += STEP;
        let now = self.now;
        for (_, message) in self.in_flight.extract_if(.., |(due, _)| *due <= now) {
            let member = self.members.get_mut(&message.to().0);
            if let Some(replica) = member.and_then(Member::reachable) {
                replica.handle_message(message);
            }
        }
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            let writes = self.rng.bool();
            let member = self.member(id);
            let written = (writes && !member.is_stalled).then(|| member.finish_write());
            let Some(replica) = &mut member.replica else {
                continue;
            };
            if let Some(written) = written.flatten() {
                replica.handle_written(written);
            }
            replica.handle_timeout(now);
            self.drain_outputs(id);
        }
    }

    fn drain_outputs(&mut self, id: u64) {
        let compaction_bytes = self.compaction_bytes;
        self.replica(id).set_compaction_bytes(compaction_bytes);
        while let Some(output) = self.replica(id).poll_output() {
            let member = self.members.get_mut(&id).unwrap();
            match output {
                Output::Send(_) if member.is_cut_off => {}
                Output::Send(message) => self.transmit(message),
                Output::Write(write) => member.writes.push_back(write),
                Output::Restore { state, .. } => {
                    member.state.clear();
                    member.extend(&state, &mut self.history);
                }
                Output::Apply { command, .. } => member.extend(&command, &mut self.history),
                Output::ReadReady(token) => assert!(member.readable.insert(token)),
                Output::WantCheckpoint(request) => {
                    let image = Bytes::from(member.state.clone());
                    self.replica(id).checkpoint(request, image);
                }
                Output::SnapshotReceived { .. } if member.is_slow_to_accept => {}
                Output::SnapshotReceived { .. } => self.replica(id).accept_snapshot(),
                Output::Checkpointed(_) => {}
            }
        }
        let replica = self.replica(id);
        if let (term, Some(leader)) = (replica.term(), replica.leader()) {
            assert_eq!(*self.leaders.entry(term).or_insert(leader), leader);
        }
    }

    fn transmit(&mut self, message: Message) {
        let frame = cbor::encode(&message);
        assert!(frame.len() < 1 << 20, "{} bytes", frame.len());
        assert!(message.is_well_formed(), "{message:?}");
        let decoded: Message = cbor::decode(&frame[..]).unwrap();
        if self.rng.f64() < self.loss {
            let late = self.now + STEP * self.rng.u32(..400);
            self.in_flight.push((late, decoded.clone()));
        }
        if self.rng.f64() >= self.loss {
            self.in_flight.push((self.now, decoded));
        }
        self.sent.push(message);
    }
}

impl Member {
    fn reachable(&mut self) -> Option<&mut Replica> {
        self.replica.as_mut().filter(|_| !self.is_cut_off)
    }

    fn finish_write(&mut self) -> Option<crate::Written> {
        let write = self.writes.pop_front()?;
        assert!(self.writes.is_empty(), "two writes were outstanding");
        self.writes_done += 1;
        let written = write.apply_to(&mut self.disk);
        assert!(self.disk.as_ref().is_some_and(StoredLog::is_well_formed));
        Some(written)
    }

    fn extend(&mut self, bytes: &[u8], history: &mut Vec<u8>) {
        let known = &history[self.state.len()..];
        let shared = known.len().min(bytes.len());
        assert!(known[..shared] == bytes[..shared], "states have diverged");
        history.extend_from_slice(&bytes[shared..]);
        self.state.extend_from_slice(bytes);
    }
}
