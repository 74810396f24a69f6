//! Replicas with a network and disks in virtual time. Their state is the commands, end to end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tempfile::TempDir;

use crate::entry::to_cbor;
use crate::{LogFile, MemberChange, MemberId, Message, Output, Replica, Stored, Write};

pub const STEP: Duration = Duration::from_millis(5);
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Member {
    pub replica: Option<Replica>,
    pub disk: Option<Stored>,
    pub is_stalled: bool,
    /// Whether it leaves a leader's snapshot for the test to accept or decline.
    pub is_slow_to_accept: bool,
    pub is_cut_off: bool,
    pub state: Vec<u8>,
    pub readable: BTreeSet<u64>,
    pub writes_done: usize,
    /// A real file that takes every write too.
    pub file: Option<(TempDir, LogFile)>,
    writes: VecDeque<Write>,
}

pub struct Group {
    pub now: Instant,
    pub rng: fastrand::Rng,
    pub members: BTreeMap<u64, Member>,
    /// The chance that a message is lost, and again that it is repeated late.
    pub loss: f64,
    pub compaction_bytes: u64,
    pub sent: Vec<Message>,
    /// The longest state that anyone has reached. Every state must be a prefix of it.
    pub history: Vec<u8>,
    leaders: BTreeMap<u64, MemberId>,
    flying: Vec<(Instant, Message)>,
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
            flying: Vec::new(),
        };
        let voters: Vec<_> = (1..=voters).map(MemberId).collect();
        for &id in &voters {
            group.create(Stored::founding(id, &voters));
        }
        group
    }

    pub fn create(&mut self, stored: Stored) {
        let member = self.members.entry(stored.id().0).or_default();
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

    /// Who leads in the highest term, of those in touch.
    pub fn leading(&self) -> Option<u64> {
        let members = self.members.values().filter(|member| !member.is_cut_off);
        let replicas = members.filter_map(|member| member.replica.as_ref());
        let latest = replicas.filter(|r| r.is_leading()).max_by_key(|r| r.term());
        latest.map(|replica| replica.id().0)
    }

    pub fn leader(&mut self) -> u64 {
        self.run_until("a leader", |group| group.leading().is_some());
        self.leading().unwrap()
    }

    pub fn follower(&mut self) -> u64 {
        let leader = self.leader();
        *self.members.keys().find(|&&id| id != leader).unwrap()
    }

    pub fn commit(&mut self, command: impl Into<Bytes>) {
        let (leader, command) = (self.leader(), command.into());
        let length = self.member(leader).state.len() + command.len();
        assert!(self.replica(leader).propose(command));
        self.run_until("a commit", |g| g.member(leader).state.len() >= length);
    }

    pub fn change(&mut self, change: MemberChange) {
        let leader = self.leader();
        assert!(self.replica(leader).propose_change(change, Bytes::new()));
        self.run_until("a change", |group| !group.replica(leader).is_changing());
    }

    pub fn add_learner(&mut self, id: u64) {
        self.create(Stored::joining(MemberId(id)));
        self.change(MemberChange::AddLearner(MemberId(id)));
    }

    pub fn await_history(&mut self, id: u64) {
        self.run_until("a member to catch up", |group| {
            group.members[&id].state.len() == group.history.len()
        });
    }

    #[track_caller]
    pub fn run_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) -> Duration {
        let start = self.now;
        while !done(self) {
            assert!(self.now - start < PATIENCE, "waited in vain for {what}");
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
        for (_, message) in self.flying.extract_if(.., |(due, _)| *due <= now) {
            let member = self.members.get_mut(&message.to().0);
            if let Some(replica) = member.and_then(Member::reachable) {
                replica.handle_message(now, message);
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
                replica.handle_written(now, written);
            }
            replica.handle_timeout(now);
            self.drain(id);
        }
    }

    fn drain(&mut self, id: u64) {
        let (now, compaction_bytes) = (self.now, self.compaction_bytes);
        self.replica(id).set_compaction_bytes(compaction_bytes);
        while let Some(output) = self.replica(id).poll_output(now) {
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
                Output::Readable(token) => assert!(member.readable.insert(token)),
                Output::WantImage(mark) => {
                    let image = Bytes::from(member.state.clone());
                    self.replica(id).checkpoint(mark, image);
                }
                Output::Offered { .. } if member.is_slow_to_accept => {}
                Output::Offered { .. } => self.replica(id).accept_offer(),
                Output::Checkpointed(_) => {}
            }
        }
        let replica = self.replica(id);
        if let (term, Some(leader)) = (replica.term(), replica.leader()) {
            assert_eq!(*self.leaders.entry(term).or_insert(leader), leader);
        }
    }

    fn transmit(&mut self, message: Message) {
        let frame = to_cbor(&message);
        assert!(frame.len() < 1 << 20, "{} bytes", frame.len());
        assert!(message.is_well_formed(), "{message:?}");
        let decoded: Message = ciborium::from_reader(&frame[..]).unwrap();
        if self.rng.f64() < self.loss {
            let late = self.now + STEP * self.rng.u32(..400);
            self.flying.push((late, decoded.clone()));
        }
        if self.rng.f64() >= self.loss {
            self.flying.push((self.now, decoded));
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
        assert!(self.disk.as_ref().is_some_and(Stored::is_well_formed));
        match &mut self.file {
            Some((_, file)) => Some(file.write(&write).unwrap()),
            None => Some(written),
        }
    }

    fn extend(&mut self, bytes: &[u8], history: &mut Vec<u8>) {
        let known = &history[self.state.len()..];
        let shared = known.len().min(bytes.len());
        assert!(known[..shared] == bytes[..shared], "states have diverged");
        history.extend_from_slice(&bytes[shared..]);
        self.state.extend_from_slice(bytes);
    }
}
