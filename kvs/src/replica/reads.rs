//! Reads that wait for a majority to confirm the leader, and then for the state to catch up.

use std::collections::VecDeque;

/// Past this many waiting reads, new ones are dropped.
const MAX_READS: usize = 1 << 16;

/// Reads that arrive together share one round of heartbeats.
#[derive(Default)]
pub(super) struct Reads {
    round: u64,
    unasked: Vec<u64>,
    /// Round and token.
    asked: VecDeque<(u64, u64)>,
    /// The index to be applied first, and token.
    confirmed: VecDeque<(u64, u64)>,
}

impl Reads {
    pub fn add(&mut self, token: u64) {
        if self.unasked.len() + self.asked.len() + self.confirmed.len() < MAX_READS {
            self.unasked.push(token);
        }
    }

    pub fn start_round(&mut self) -> Option<u64> {
        if self.unasked.is_empty() {
            return None;
        }
        self.round += 1;
        let tokens = self.unasked.drain(..);
        self.asked.extend(tokens.map(|token| (self.round, token)));
        Some(self.round)
    }

    /// Earlier rounds are confirmed with it: a read may always see a later state.
    pub fn confirm(&mut self, round: u64, index: u64) {
        while let Some((_, token)) = self.asked.pop_front_if(|(asked, _)| *asked <= round) {
            self.confirmed.push_back((index, token));
        }
    }

    pub fn drop_unconfirmed(&mut self) {
        self.unasked.clear();
        self.asked.clear();
    }

    pub fn poll(&mut self, applied: u64) -> Option<u64> {
        let (_, token) = self
            .confirmed
            .pop_front_if(|(index, _)| *index <= applied)?;
        Some(token)
    }
}
