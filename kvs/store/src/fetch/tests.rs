use super::*;

const PARENT: u8 = 1;
const CHILDREN: [u8; 2] = [2, 3];
const REPLICAS: [u8; 2] = [8, 9];

struct Agent {
    fetcher: Fetcher<u8>,
    sources: FetchSources<u8>,
    now: Instant,
    blob: Blob,
}

impl Agent {
    fn new(loss_decider: LossDecider, has_blob_store: bool) -> Self {
        let mut fetcher = Fetcher::default();
        fetcher.set_has_blob_store(has_blob_store);
        let sources = FetchSources {
            parent: (loss_decider != LossDecider::ThisNode).then_some(PARENT),
            replicas: REPLICAS.into(),
            loss_decider,
        };
        Self {
            fetcher,
            sources,
            now: Instant::now(),
            blob: Blob::new("content"),
        }
    }

    fn outputs(&mut self) -> Vec<Output<u8>> {
        self.fetcher
            .start_fetches(self.now, || self.sources.clone());
        std::iter::from_fn(|| self.fetcher.poll_output()).collect()
    }

    fn receive(&mut self, from: u8, message: Message) -> Vec<Output<u8>> {
        self.fetcher.handle_message(self.now, from, message);
        self.outputs()
    }

    fn wait(&mut self, time: Duration) -> Vec<Output<u8>> {
        self.now += time;
        self.fetcher.handle_tick(self.now);
        self.outputs()
    }

    fn get(&mut self) -> Lookup<Bytes> {
        self.fetcher.get(self.now, self.blob.hash())
    }

    /// A `Fetch`, a `FetchLocal`, a `Blob` and a `NotFound` for the agent's blob.
    fn messages(&self) -> [Message; 4] {
        let (hash, bytes) = (self.blob.hash(), self.blob.bytes().clone());
        [
            Message::Fetch(vec![hash]),
            Message::FetchLocal(vec![hash]),
            Message::Blob(hash, bytes),
            Message::NotFound(hash),
        ]
    }
}

fn sent(to: u8, message: &Message) -> Output<u8> {
    Output::Send(to, message.clone())
}

#[test]
fn children_share_one_copy_from_the_parent() {
    let mut agent = Agent::new(LossDecider::Nobody, false);
    let [fetch, _, blob, _] = agent.messages();
    assert_eq!(agent.receive(2, fetch.clone()), [sent(PARENT, &fetch)]);
    assert_eq!(agent.receive(3, fetch.clone()), []);
    assert_eq!(agent.receive(3, fetch.clone()), []);
    let outputs = agent.receive(PARENT, blob.clone());
    assert_eq!(outputs[..2], CHILDREN.map(|child| sent(child, &blob)));
    assert_eq!(agent.receive(4, fetch), [sent(4, &blob)]);
}

#[test]
fn a_blob_that_arrives_damaged_is_not_served_and_is_asked_for_again() {
    let mut agent = Agent::new(LossDecider::Nobody, false);
    let [fetch, ..] = agent.messages();
    agent.receive(2, fetch.clone());
    let forged = Message::Blob(agent.blob.hash(), "other".into());
    assert_eq!(agent.receive(PARENT, forged), []);
    assert_eq!(agent.get(), Lookup::Pending);
    assert_eq!(agent.wait(REQUEST_TIMEOUT), [sent(PARENT, &fetch)]);
}

#[test]
fn a_parent_that_keeps_sending_is_not_asked_twice() {
    let mut agent = Agent::new(LossDecider::Nobody, false);
    agent.get();
    agent.outputs();
    for _ in 0..5 {
        assert_eq!(agent.wait(REQUEST_TIMEOUT / 2), []);
        agent.receive(PARENT, Message::Blob(Hash::of(b"other"), "other".into()));
    }
}

#[test]
fn the_root_repairs_a_damaged_blob_from_whichever_replica_has_it() {
    let mut root = Agent::new(LossDecider::ThisNode, true);
    let ([fetch, fetch_local, blob, _], hash) = (root.messages(), root.blob.hash());
    assert_eq!(root.receive(2, fetch), [Output::Read(hash)]);
    root.fetcher.handle_read(root.now, hash, BlobRead::Damaged);
    assert_eq!(root.outputs(), [sent(8, &fetch_local)]);
    assert_eq!(root.wait(REQUEST_TIMEOUT), [sent(9, &fetch_local)]);
    let outputs = root.receive(9, blob.clone());
    assert_eq!(outputs[..2], [sent(2, &blob), Output::Store(root.blob)]);
}

/// A root that has looked for a child's blob in its blob store and on both replicas, without success.
fn root_at_its_last_read() -> Agent {
    let mut root = Agent::new(LossDecider::ThisNode, true);
    let ([fetch, _, _, not_found], hash) = (root.messages(), root.blob.hash());
    root.receive(2, fetch);
    root.fetcher.handle_read(root.now, hash, BlobRead::Absent);
    root.outputs();
    root.receive(8, not_found.clone());
    assert_eq!(root.receive(9, not_found), [Output::Read(hash)]);
    root
}

#[test]
fn a_blob_that_the_blob_store_has_made_meanwhile_is_not_lost() {
    let mut root = root_at_its_last_read();
    let found = BlobRead::Found(root.blob.clone());
    (root.fetcher).handle_read(root.now, root.blob.hash(), found);
    assert_eq!(root.outputs()[0], sent(2, &root.messages()[2]));
}

#[test]
fn a_blob_that_no_replica_has_is_lost_but_only_for_now() {
    let mut root = root_at_its_last_read();
    let ([.., not_found], hash) = (root.messages(), root.blob.hash());
    root.fetcher.handle_read(root.now, hash, BlobRead::Absent);
    assert_eq!(root.outputs()[0], sent(2, &not_found));
    assert_eq!(root.get(), Lookup::Lost(hash));
    root.outputs();
    assert_eq!(root.get(), Lookup::Pending);
}

#[test]
fn a_follower_believes_only_the_leader_that_a_blob_is_lost() {
    for does_leader_answer in [false, true] {
        let mut follower = Agent::new(LossDecider::Leader, true);
        let ([.., not_found], hash) = (follower.messages(), follower.blob.hash());
        follower.fetcher.repair(follower.now, hash);
        follower.outputs();
        match does_leader_answer {
            true => follower.receive(8, not_found.clone()),
            false => follower.wait(REQUEST_TIMEOUT),
        };
        let is_resolved = follower.receive(9, not_found) == [Output::Resolved(hash)];
        assert_eq!(is_resolved, does_leader_answer);
    }
}

#[test]
fn a_replica_answers_a_local_fetch_only_with_what_it_has() {
    let mut replica = Agent::new(LossDecider::Leader, true);
    let ([_, fetch_local, _, not_found], hash) = (replica.messages(), replica.blob.hash());
    replica.receive(8, fetch_local);
    replica
        .fetcher
        .handle_read(replica.now, hash, BlobRead::Absent);
    assert_eq!(replica.outputs(), [sent(8, &not_found)]);
}

#[test]
fn the_cache_is_bounded_and_empties_when_idle() {
    let mut replica = Agent::new(LossDecider::Leader, true);
    for byte in 0..20 {
        (replica.fetcher).insert(replica.now, &Blob::new(vec![byte; 1 << 20]));
    }
    let cached = replica.fetcher.traffic().cached_bytes as usize;
    assert!((REPLICA_CACHE_BYTES / 2..=REPLICA_CACHE_BYTES).contains(&cached));
    replica.wait(Duration::from_secs(61));
    assert_eq!(replica.fetcher.traffic().cached_bytes, 0);
}
