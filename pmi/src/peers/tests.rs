//! Tests among several nodes, over a network that loses and repeats messages.
use std::time::Duration;

use super::*;
use crate::pmix::PIECE_BYTES;

const STEP: Duration = Duration::from_millis(20);
const NODES: u32 = 5;

/// Nodes with one rank each, on a network that loses a quarter of the messages and repeats others seconds later.
struct Group {
    now: Instant,
    nodes: Vec<Peers>,
    in_flight: Vec<(Instant, u32, u32, PeerMessage)>,
    rng: fastrand::Rng,
    ended: Vec<u32>,
    /// What each node has given its caller.
    results: Vec<Vec<Output>>,
}

impl Group {
    fn new(seed: u64) -> Self {
        Self {
            now: Instant::now(),
            nodes: (0..NODES).map(|node| Peers::new(node, NODES, 1)).collect(),
            in_flight: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
            ended: Vec::new(),
            results: (0..NODES).map(|_| Vec::new()).collect(),
        }
    }

    fn run_for(&mut self, steps: u32) {
        for _ in 0..steps {
            self.now += STEP;
            for (_, from, to, message) in self.in_flight.extract_if(.., |due| due.0 <= self.now) {
                if !self.ended.contains(&to) {
                    self.nodes[to as usize].handle_message(self.now, from, message);
                }
            }
            (0..NODES).for_each(|node| self.flush(node));
        }
    }

    fn flush(&mut self, from: u32) {
        let peers = &mut self.nodes[from as usize];
        peers.handle_timeout(self.now);
        while let Some(output) = peers.out.pop_front() {
            match output {
                Output::Send(nodes, message) => {
                    for to in nodes {
                        let late = self.now + STEP * self.rng.u32(..300);
                        for (at, odds) in [(self.now, 0.75), (late, 0.25)] {
                            let copy = (at, from, to, message.clone());
                            self.in_flight
                                .extend((self.rng.f64() < odds).then_some(copy));
                        }
                    }
                }
                Output::CheckEnded(silent) => {
                    let ended = silent.into_iter().filter(|node| self.ended.contains(node));
                    ended.for_each(|node| peers.handle_ended(self.now, node));
                }
                Output::Supply(id, rank) => {
                    peers
                        .fetches
                        .supply(id, Some(vec![rank as u8].into()), &mut peers.out)
                }
                result => self.results[from as usize].push(result),
            }
        }
    }

    fn enter(&mut self, node: u32, id: u64, nodes: &[u32], pieces: Vec<Bytes>) {
        let Peers { fences, out, .. } = &mut self.nodes[node as usize];
        assert!(fences.is_valid(id, nodes, NODES));
        fences.enter(self.now, id, id, nodes.into(), pieces, out);
    }

    fn lose(&mut self, node: u32) {
        let Peers { losses, out, .. } = &mut self.nodes[node as usize];
        losses.announce(self.now, node, out);
    }

    /// Runs until every repeat has arrived, and checks that no node keeps anything.
    fn settle(&mut self) {
        self.run_for(4000);
        for peers in &self.nodes {
            assert_eq!((peers.poll_timeout(), peers.fences.open_count()), (None, 0));
        }
    }
}

#[test]
fn overlapping_fences_that_are_entered_in_any_order_each_give_their_own_data() {
    for seed in 0..30 {
        let mut group = Group::new(seed);
        let subsets: [&[u32]; 4] = [&[0, 1, 2, 3, 4], &[1, 3], &[1, 3], &[2]];
        let pieces = |id: u64, node: u32| {
            let size = if id == 1 { PIECE_BYTES } else { 3 };
            vec![Bytes::from(vec![10 * id as u8 + node as u8; size]); 2]
        };
        let entries = (0..)
            .zip(subsets)
            .flat_map(|(id, nodes)| nodes.iter().map(move |&node| (id, node)));
        let mut entries = Vec::from_iter(entries);
        group.rng.shuffle(&mut entries);
        for &(id, node) in &entries {
            group.enter(node, id, subsets[id as usize], pieces(id, node));
            let pause = group.rng.u32(..40);
            group.run_for(pause);
        }
        group.settle();
        for (id, node) in entries {
            let found = group.results[node as usize]
                .iter()
                .filter_map(|result| match result {
                    Output::Fenced(request, Ok(chunks)) if *request == id => Some(chunks.concat()),
                    _ => None,
                });
            let all = subsets[id as usize]
                .iter()
                .flat_map(|&node| pieces(id, node));
            assert!(found.eq([Vec::from_iter(all).concat()]), "seed {seed}");
        }
    }
}

#[test]
fn a_fence_or_a_fetch_that_waits_for_an_ended_node_gives_up() {
    let mut group = Group::new(1);
    group.ended = vec![0, 4];
    group.enter(1, 7, &[0, 1], Vec::new());
    group.enter(2, 8, &[2, 4], Vec::new());
    let Peers { fetches, out, .. } = &mut group.nodes[3];
    fetches.fetch(group.now, 9, 4, 4, out);
    group.settle();
    assert_eq!(
        group.results[1],
        [Output::Fenced(7, Err(FenceError::NodeEnded(0)))]
    );
    assert_eq!(
        group.results[2],
        [Output::Fenced(8, Err(FenceError::NodeEnded(4)))]
    );
    assert_eq!(group.results[3], [Output::Fetched(9, None)]);
}

#[test]
fn a_fetch_is_answered_once() {
    for seed in 0..30 {
        let mut group = Group::new(seed);
        let Peers { fetches, out, .. } = &mut group.nodes[0];
        fetches.fetch(group.now, 1, 3, 3, out);
        group.settle();
        assert_eq!(group.results[0], [Output::Fetched(1, Some(vec![3].into()))]);
    }
}

#[test]
fn every_node_hears_of_each_loss_once_and_only_the_loss_of_all_ranks_is_fatal() {
    for seed in 0..40 {
        let (mut group, lost) = (Group::new(seed), NODES - seed as u32 % 2);
        for node in 0..lost {
            group.lose(node);
            let pause = group.rng.u32(..30);
            group.run_for(pause);
        }
        group.settle();
        for results in &group.results {
            let mut heard = Vec::from_iter(results.iter().flat_map(|result| match result {
                Output::Lost(ranks) => ranks.clone(),
                _ => Vec::new(),
            }));
            heard.sort_unstable();
            assert!(heard.into_iter().eq(0..lost), "seed {seed}");
        }
        let is_fatal = group
            .results
            .iter()
            .flatten()
            .any(|result| *result == Output::NoSurvivor);
        assert_eq!(is_fatal, lost == NODES, "seed {seed}");
    }
}
