//! Reads that wait for a majority to confirm the leader, and then for the state to catch up.

use std::collections::VecDeque;

/// Past this many waiting reads, new ones are dropped.
const MAX_READS: usize = 1 << 16;

/// The waiting reads, each identified by the token that was passed to `Replica::read_index`. Reads that
/// arrive together share one round of heartbeats.
#[derive(Default)]
pub(super) struct PendingReads {
    /// The number of the latest round.
    round: u64,
    /// The tokens of the reads that wait for the next round.
    queued: Vec<u64>,
    /// `(round, token)` of each read whose round a majority has not yet confirmed.
    in_flight: VecDeque<(u64, u64)>,
    /// `(index, token)` of each confirmed read. The read is ready once that index is applied.
    confirmed: VecDeque<(u64, u64)>,
}

impl PendingReads {
    pub fn add(&mut self, token: u64) {
        if self.queued.len() + self.in_flight.len() + self.confirmed.len() < MAX_READS {
            self.queued.push(token);
        }
    }

    /// Puts all queued reads into a new round and returns the round's number. Returns `None` if no read is
    /// queued.
    pub fn start_round(&mut self) -> Option<u64> {
        if self.queued.is_empty() {
            return None;
        }
        self.round += 1;
        for token in self.queued.drain(..) {
            self.in_flight.push_back((self.round, token));
        }
        Some(self.round)
    }

    /// Confirms `round` at the read index `index`. Earlier rounds are confirmed too, as a read may always see
    /// a later state.
    pub fn confirm(&mut self, round: u64, index: u64) {
        while let Some((_, token)) = self.in_flight.pop_front_if(|(sent, _)| *sent <= round) {
            self.confirmed.push_back((index, token));
        }
    }

    pub fn drop_unconfirmed(&mut self) {
        self.queued.clear();
        self.in_flight.clear();
    }

    /// Returns the token of the next read that is ready.
    pub fn poll(&mut self, applied: u64) -> Option<u64> {
        let ready = self.confirmed.pop_front_if(|(index, _)| *index <= applied);
        ready.map(|(_, token)| token)
    }
}
