//! Histories of concurrent clients under faults, judged by Porcupine.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::kvs::{Commit, Kvs};
use banyan_store::{CHUNK_BYTES, Condition, Op, Txn, Value};
use banyan_tests::{Cluster, Network, WAIT_TIMEOUT, wait_until};
use bytes::Bytes;
use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use super::{SetOnDrop, block_on, seeded_bytes, start_cluster};

const NODES: usize = 5;
const KEYS: u8 = 3;

/// Keys that hold numbers, each of which is written once.
#[derive(Clone)]
struct Registers;

#[derive(Clone, Copy, Debug)]
enum Step {
    Read(Option<u64>),
    Write(Option<u64>),
    /// `swapped` is `None` if the client never learned.
    Swap {
        old: Option<u64>,
        new: u64,
        swapped: Option<bool>,
    },
}

impl Model for Registers {
    type State = Option<u64>;
    type Op = (u8, Step);
    type Metadata = ();

    fn partition_operations(history: &[Operation<Self>]) -> Vec<Vec<Operation<Self>>> {
        let operations_on = |key| {
            history
                .iter()
                .filter(move |operation| operation.op.0 == key)
                .cloned()
        };
        (0..KEYS).map(|key| operations_on(key).collect()).collect()
    }

    fn init() -> Self::State {
        None
    }

    fn step(&state: &Self::State, &(_, step): &Self::Op) -> (bool, Self::State) {
        match step {
            Step::Read(seen) => (seen == state, state),
            Step::Write(new) => (true, new),
            Step::Swap { old, new, swapped } if old == state => (swapped != Some(false), Some(new)),
            Step::Swap { swapped, .. } => (swapped != Some(true), state),
        }
    }
}

/// Most lie in the index, some in a blob, and a few in several.
fn encode(number: u64) -> Bytes {
    let padding = match number % 64 {
        0 => CHUNK_BYTES,
        1..16 => 1000,
        _ => 0,
    };
    [&number.to_be_bytes()[..], &seeded_bytes(number, padding)]
        .concat()
        .into()
}

fn decode(bytes: Bytes) -> u64 {
    let number = u64::from_be_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == encode(number), "the value {number} is mangled");
    number
}

#[derive(Default)]
struct Recorder {
    /// Orders all calls and returns.
    clock: AtomicI64,
    answers: [AtomicUsize; NODES],
    is_over: AtomicBool,
}

impl Recorder {
    /// One client's part of the history.
    async fn record(&self, mut kvs: Kvs, node: usize) -> Vec<Operation<Registers>> {
        let mut rng = fastrand::Rng::with_seed(node as u64);
        let (mut history, mut seen) = (Vec::new(), [None; KEYS as usize]);
        while !self.is_over.load(SeqCst) {
            let (key, call_time) = (rng.u8(..KEYS), self.clock.fetch_add(1, SeqCst));
            let (old, new) = (seen[usize::from(key)], call_time as u64);
            let mut step = match rng.u8(..10) {
                0..5 => Step::Read(None),
                5..7 => Step::Write(Some(new)),
                7 => Step::Write(None),
                _ => Step::Swap {
                    old,
                    new,
                    swapped: None,
                },
            };
            let return_time = match (perform(&mut kvs, &key.to_string(), &mut step).await, step) {
                (Ok(()), _) => {
                    self.answers[node].fetch_add(1, SeqCst);
                    self.clock.fetch_add(1, SeqCst)
                }
                (Err(_), Step::Read(_)) => continue,
                // It may yet take effect.
                (Err(_), _) => i64::MAX,
            };
            if let Step::Read(value) | Step::Write(value) = step {
                seen[usize::from(key)] = value;
            }
            history.push(Operation {
                client_id: Some(node as u32),
                call_time,
                return_time,
                op: (key, step),
                metadata: None,
            });
        }
        history
    }

    /// Waits until the clients of these nodes have each had some more answers.
    fn await_progress(&self, nodes: &[usize]) {
        let answers = |node: usize| self.answers[node].load(SeqCst);
        let before: [_; NODES] = std::array::from_fn(answers);
        wait_until("the clients to get on", || {
            nodes.iter().all(|&node| answers(node) > before[node] + 40)
        });
    }
}

/// Fills in what came of the step.
async fn perform(kvs: &mut Kvs, key: &str, step: &mut Step) -> Result<(), Error> {
    match step {
        Step::Read(seen) => *seen = kvs.get(key).await?.map(decode),
        Step::Write(Some(new)) => kvs.put(key, encode(*new)).await?,
        Step::Write(None) => _ = kvs.remove(key).await?,
        Step::Swap { old, new, swapped } => {
            let is = |old| Condition::Is(Value::of(encode(old)));
            let txn = Txn {
                conditions: vec![(key.into(), old.map_or(Condition::Absent, is))],
                ops: vec![Op::Put(key.into(), encode(*new))],
            };
            *swapped = Some(matches!(kvs.commit(txn).await?, Commit::Done { .. }));
        }
    }
    Ok(())
}

fn inflict_faults(cluster: &mut Cluster, network: &Network, recorder: &Recorder) {
    let all = cluster.nodes_except(&[]);
    for _ in 0..2 {
        recorder.await_progress(&all);
        let leader = cluster.leader();
        cluster.kill(leader);
        recorder.await_progress(&cluster.nodes_except(&[leader]));
        cluster.start_agent(leader);
        cluster.await_up(NODES);
    }

    recorder.await_progress(&all);
    let replacement = cluster.nodes_except(&cluster.voters())[0];
    cluster
        .run(&format!("service move kvs n{replacement}"))
        .ok();
    recorder.await_progress(&all);
    cluster.run("kvs gc").ok();

    wait_until("a council of three", || cluster.voters().len() == 3);
    let minority = [cluster.leader(), cluster.nodes_except(&cluster.voters())[0]];
    network.isolate(cluster, &minority);
    recorder.await_progress(&cluster.nodes_except(&minority));
    network.heal();
    recorder.await_progress(&all);
}

#[test]
fn histories_are_linearizable_under_kills_moves_and_partitions() {
    let network = Network::default();
    let mut cluster = start_cluster(
        Cluster::plan(NODES)
            .wrapper(network.wrapper())
            .fresh()
            .prepare(),
    );
    let recorder = &Recorder::default();
    let mut history = std::thread::scope(|scope| {
        let _stop = SetOnDrop(&recorder.is_over);
        let clients: [_; NODES] = std::array::from_fn(|node| {
            let socket = cluster.socket(node);
            scope.spawn(move || block_on(recorder.record(Kvs::new(Client::new(socket)), node)))
        });
        inflict_faults(&mut cluster, &network, recorder);
        recorder.is_over.store(true, SeqCst);
        Vec::from_iter(
            clients
                .into_iter()
                .flat_map(|client| client.join().unwrap()),
        )
    });
    assert_eq!(
        check_operations_timeout(&history, WAIT_TIMEOUT),
        CheckResult::Ok
    );

    // The checker does object to one stale read: the first value of a key, in place of its last.
    history.sort_by_key(|operation| operation.call_time);
    let mut reads = history
        .iter_mut()
        .filter_map(|operation| match &mut operation.op {
            (0, Step::Read(Some(number))) => Some(number),
            _ => None,
        });
    let first = *reads.next().unwrap();
    *reads.next_back().unwrap() = first;
    assert_eq!(
        check_operations_timeout(&history, WAIT_TIMEOUT),
        CheckResult::Illegal
    );
}
