//! Tests of fences among several nodes, over a network that loses and repeats messages.
use std::collections::BTreeMap;
use std::time::Duration;

use super::*;
use crate::pmix::PIECE_BYTES;

const STEP: Duration = Duration::from_millis(10);

/// Nodes on a network that loses some messages, and repeats others seconds later.
struct Group {
    now: Instant,
    nodes: Vec<Fence>,
    in_flight: Vec<(Instant, u32, u32, Message)>,
    loss: f64,
    rng: fastrand::Rng,
    results: Vec<Vec<Vec<u8>>>,
    end_checks: BTreeMap<u32, Vec<u32>>,
    errors: Vec<FenceError>,
    sent_chunks: usize,
}

impl Group {
    fn new(count: u32, loss: f64, seed: u64) -> Self {
        Self {
            now: Instant::now(),
            nodes: (0..count)
                .map(|position| Fence::new(position, count))
                .collect(),
            in_flight: Vec::new(),
            loss,
            rng: fastrand::Rng::with_seed(seed),
            results: vec![Vec::new(); count as usize],
            end_checks: BTreeMap::new(),
            errors: Vec::new(),
            sent_chunks: 0,
        }
    }

    fn step(&mut self) {
        self.now += STEP;
        for (_, from, to, message) in self
            .in_flight
            .extract_if(.., |delivery| delivery.0 <= self.now)
        {
            self.nodes[to as usize].handle_message(self.now, from, message);
        }
        for (from, node) in (0..).zip(&mut self.nodes) {
            node.handle_timeout(self.now);
            while let Some(output) = node.poll_output(self.now) {
                match output {
                    Output::Done(_, chunks) => self.results[from as usize].push(chunks.concat()),
                    Output::CheckEnded(nodes) => _ = self.end_checks.insert(from, nodes),
                    Output::Failed(cause) => self.errors.push(cause),
                    Output::Send(nodes, message) => {
                        self.sent_chunks += usize::from(matches!(message.body, Body::Chunk { .. }));
                        for to in nodes {
                            let late = self.now + STEP * self.rng.u32(..500);
                            for (at, odds) in [(self.now, 1.0 - self.loss), (late, self.loss)] {
                                let copy = (at, from, to, message.clone());
                                self.in_flight
                                    .extend((self.rng.f64() < odds).then_some(copy));
                            }
                        }
                    }
                }
            }
        }
    }

    fn run_for(&mut self, seconds: u32) {
        (0..seconds * 100).for_each(|_| self.step());
    }

    fn enter(&mut self, node: usize, pieces: Vec<Bytes>) {
        self.nodes[node].enter(self.now, Interface::Pmi, pieces);
    }
}

#[test]
fn every_node_gets_every_fence_once_and_whole_through_loss_and_late_repeats() {
    const FENCES: usize = 3;
    for seed in 0..60 {
        let count = 1 + seed as usize % 6;
        let mut group = Group::new(count as u32, 0.2, seed);
        let mut rng = group.rng.fork();
        let mut pieces = || {
            let (count, longest) = [(0, 0), (1, 9), (5, 9), (12, PIECE_BYTES)][rng.usize(..4)];
            let piece = |_| Bytes::from(vec![rng.u8(..); rng.usize(longest / 2..=longest)]);
            Vec::from_iter((0..count).map(piece))
        };
        let plan = [(); FENCES].map(|()| Vec::from_iter((0..count).map(|_| pieces())));
        let end = group.now + Duration::from_secs(120);
        while group
            .nodes
            .iter()
            .any(|fence| fence.poll_timeout().is_some())
            || group.results.iter().any(|results| results.len() < FENCES)
        {
            assert!(group.now < end, "seed {seed} is stuck");
            let node = group.rng.usize(..count);
            if let Some(fence) = plan.get(group.results[node].len()) {
                group.enter(node, fence[node].clone());
            }
            group.step();
        }
        group.run_for(6);
        let expected = plan.map(|fence| fence.concat().concat());
        assert!(
            group.results.iter().all(|results| *results == expected),
            "seed {seed}"
        );
        assert!(
            group.nodes.iter().all(|fence| !fence.is_open()),
            "seed {seed}"
        );
    }
}

#[test]
fn without_loss_each_chunk_is_sent_once_for_all_nodes() {
    let mut group = Group::new(5, 0.0, 1);
    (0..5).for_each(|node| group.enter(node, vec![vec![0; PIECE_BYTES].into(); 20]));
    group.run_for(2);
    assert!(group.results.iter().all(|results| results.len() == 1));
    assert_eq!(group.sent_chunks, 100);
}

#[test]
fn a_missing_node_is_asked_to_offer_and_then_checked_for_having_ended() {
    let mut group = Group::new(3, 0.0, 1);
    (0..2).for_each(|node| group.enter(node, Vec::new()));
    group.run_for(1);
    assert!(group.nodes[2].is_open() && group.end_checks.is_empty());
    group.run_for(9);
    assert_eq!(group.end_checks[&0], [2]);
    for node in [1, 2] {
        group.nodes[0].handle_ended(group.now, node);
    }
    group.step();
    assert_eq!(group.errors, [FenceError::NodeEnded(2)]);
}

#[test]
fn nodes_of_different_interfaces_break_the_fence() {
    let mut group = Group::new(2, 0.0, 1);
    group.enter(0, Vec::new());
    group.nodes[1].enter(group.now, Interface::Pmix, Vec::new());
    (0..3).for_each(|_| group.step());
    assert_eq!(group.errors, [FenceError::MixedInterfaces(1)]);
}
