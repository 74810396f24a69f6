use super::*;

const PARENT: u8 = 1;
const CHILDREN: [u8; 2] = [2, 3];
const HOLDERS: [u8; 2] = [8, 9];

struct Agent {
    faults: Faults<u8>,
    sources: Sources<u8>,
    now: Instant,
    blob: Blob,
}

impl Agent {
    fn new(judge: Judge, has_archive: bool) -> Self {
        let mut faults = Faults::default();
        faults.set_has_archive(has_archive);
        let sources = Sources {
            parent: (judge != Judge::Itself).then_some(PARENT),
            holders: HOLDERS.into(),
            judge,
        };
        Self {
            faults,
            sources,
            now: Instant::now(),
            blob: Blob::new("content"),
        }
    }

    fn outputs(&mut self) -> Vec<Output<u8>> {
        self.faults.settle(self.now, || self.sources.clone());
        std::iter::from_fn(|| self.faults.poll_output()).collect()
    }

    fn hear(&mut self, from: u8, message: Message) -> Vec<Output<u8>> {
        self.faults.handle_message(self.now, from, message);
        self.outputs()
    }

    fn wait(&mut self, time: Duration) -> Vec<Output<u8>> {
        self.now += time;
        self.faults.handle_beat(self.now);
        self.outputs()
    }

    fn get(&mut self) -> Lookup<Bytes> {
        self.faults.get(self.now, self.blob.hash())
    }

    /// Fetch, lend, blob and lack.
    fn messages(&self) -> [Message; 4] {
        let (hash, bytes) = (self.blob.hash(), self.blob.bytes().clone());
        [
            Message::Fetch(vec![hash]),
            Message::Lend(vec![hash]),
            Message::Blob(hash, bytes),
            Message::Lack(hash),
        ]
    }
}

fn sent(to: u8, message: &Message) -> Output<u8> {
    Output::Send(to, message.clone())
}

#[test]
fn children_share_one_copy_from_the_parent() {
    let mut agent = Agent::new(Judge::Nobody, false);
    let [fetch, _, blob, _] = agent.messages();
    assert_eq!(agent.hear(2, fetch.clone()), [sent(PARENT, &fetch)]);
    assert_eq!(agent.hear(3, fetch.clone()), []);
    assert_eq!(agent.hear(3, fetch.clone()), []);
    let outputs = agent.hear(PARENT, blob.clone());
    assert_eq!(outputs[..2], CHILDREN.map(|child| sent(child, &blob)));
    assert_eq!(agent.hear(4, fetch), [sent(4, &blob)]);
}

#[test]
fn a_blob_that_arrives_damaged_is_not_served_and_is_asked_for_again() {
    let mut agent = Agent::new(Judge::Nobody, false);
    let [fetch, ..] = agent.messages();
    agent.hear(2, fetch.clone());
    let forged = Message::Blob(agent.blob.hash(), "other".into());
    assert_eq!(agent.hear(PARENT, forged), []);
    assert_eq!(agent.get(), Lookup::Coming);
    assert_eq!(agent.wait(PATIENCE), [sent(PARENT, &fetch)]);
}

#[test]
fn a_parent_that_keeps_sending_is_not_asked_twice() {
    let mut agent = Agent::new(Judge::Nobody, false);
    agent.get();
    agent.outputs();
    for _ in 0..5 {
        assert_eq!(agent.wait(PATIENCE / 2), []);
        agent.hear(PARENT, Message::Blob(Hash::of(b"other"), "other".into()));
    }
}

#[test]
fn the_root_mends_a_damaged_blob_from_whichever_holder_has_it() {
    let mut root = Agent::new(Judge::Itself, true);
    let ([fetch, lend, blob, _], hash) = (root.messages(), root.blob.hash());
    assert_eq!(root.hear(2, fetch), [Output::Read(hash)]);
    root.faults.handle_reading(root.now, hash, Reading::Damaged);
    assert_eq!(root.outputs(), [sent(8, &lend)]);
    assert_eq!(root.wait(PATIENCE), [sent(9, &lend)]);
    let outputs = root.hear(9, blob.clone());
    assert_eq!(outputs[..2], [sent(2, &blob), Output::Keep(root.blob)]);
}

/// Its archive and both holders have lacked the blob that a child wants.
fn root_at_its_last_look() -> Agent {
    let mut root = Agent::new(Judge::Itself, true);
    let ([fetch, _, _, lack], hash) = (root.messages(), root.blob.hash());
    root.hear(2, fetch);
    root.faults.handle_reading(root.now, hash, Reading::Absent);
    root.outputs();
    root.hear(8, lack.clone());
    assert_eq!(root.hear(9, lack), [Output::Read(hash)]);
    root
}

#[test]
fn a_blob_that_the_archive_has_made_meanwhile_is_not_gone() {
    let mut root = root_at_its_last_look();
    let found = Reading::Found(root.blob.clone());
    (root.faults).handle_reading(root.now, root.blob.hash(), found);
    assert_eq!(root.outputs()[0], sent(2, &root.messages()[2]));
}

#[test]
fn a_blob_that_no_holder_has_is_gone_but_only_for_now() {
    let mut root = root_at_its_last_look();
    let ([.., lack], hash) = (root.messages(), root.blob.hash());
    root.faults.handle_reading(root.now, hash, Reading::Absent);
    assert_eq!(root.outputs()[0], sent(2, &lack));
    assert_eq!(root.get(), Lookup::Gone(hash));
    root.outputs();
    assert_eq!(root.get(), Lookup::Coming);
}

#[test]
fn a_follower_takes_only_the_leaders_word_that_a_blob_is_gone() {
    for does_leader_answer in [false, true] {
        let mut follower = Agent::new(Judge::Leader, true);
        let ([.., lack], hash) = (follower.messages(), follower.blob.hash());
        follower.faults.mend(follower.now, hash);
        follower.outputs();
        match does_leader_answer {
            true => follower.hear(8, lack.clone()),
            false => follower.wait(PATIENCE),
        };
        let is_resolved = follower.hear(9, lack) == [Output::Resolved(hash)];
        assert_eq!(is_resolved, does_leader_answer);
    }
}

#[test]
fn a_holder_lends_only_what_it_has() {
    let mut holder = Agent::new(Judge::Leader, true);
    let ([_, lend, _, lack], hash) = (holder.messages(), holder.blob.hash());
    holder.hear(8, lend);
    holder
        .faults
        .handle_reading(holder.now, hash, Reading::Absent);
    assert_eq!(holder.outputs(), [sent(8, &lack)]);
}

#[test]
fn the_cache_is_bounded_and_empties_when_idle() {
    let mut holder = Agent::new(Judge::Leader, true);
    for byte in 0..20 {
        (holder.faults).offer(holder.now, &Blob::new(vec![byte; 1 << 20]));
    }
    let cached = holder.faults.traffic().cached_bytes as usize;
    assert!((HOLDER_CACHE_BYTES / 2..=HOLDER_CACHE_BYTES).contains(&cached));
    holder.wait(Duration::from_secs(61));
    assert_eq!(holder.faults.traffic().cached_bytes, 0);
}
