//! How much longer than usual to wait for peers, because they have recently been slow.
//!
//! On an overloaded machine, a timeout makes an agent open new connections. Their handshakes add load, which
//! causes more timeouts. The margin breaks this cycle.

use std::time::Duration;

use crate::PeerId;

/// The margin is this multiple of a slow answer's delay, as a request may have to wait for a whole handshake.
const FACTOR: u32 = 8;
const MAX_MARGIN: Duration = Duration::from_secs(4);
/// The fraction of the margin that is left after each tick.
const DECAY: f32 = 0.8;
/// An answer that took `margin + OUTAGE_THRESHOLD` or longer is ignored: it indicates an outage, not load.
const OUTAGE_THRESHOLD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct TimeoutMargin {
    margin: Duration,
    last_answer: Option<(PeerId, Duration)>,
}

impl TimeoutMargin {
    pub fn get(&self) -> Duration {
        self.margin
    }

    /// Records that `peer` answered after `took`. One slow peer is no reason to wait longer for all. So the
    /// margin rises only when two consecutive answers come from different peers. It then becomes at least
    /// `FACTOR` × the shorter of their two delays, up to `MAX_MARGIN`.
    pub fn handle_answer(&mut self, peer: PeerId, took: Duration) {
        if took < OUTAGE_THRESHOLD + self.margin
            && let Some((other, before)) = self.last_answer.replace((peer, took))
            && other != peer
        {
            self.margin = (took.min(before) * FACTOR).clamp(self.margin, MAX_MARGIN);
        }
    }

    pub fn handle_tick(&mut self) {
        self.margin = self.margin.mul_f32(DECAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn margin_after(answers: &[(u8, u64)]) -> TimeoutMargin {
        let mut timeout_margin = TimeoutMargin::default();
        for &(peer, millis) in answers {
            timeout_margin.handle_answer(PeerId([peer; 32]), Duration::from_millis(millis));
        }
        timeout_margin
    }

    #[test]
    fn the_margin_grows_only_when_two_peers_are_slow() {
        for (answers, millis) in [
            (&[(1, 200), (2, 100), (3, 1)][..], 800),
            (&[(1, 900), (2, 900), (3, 3000), (4, 3000)], 4000),
            (&[(1, 200), (1, 200), (2, 1), (1, 200)], 8),
            (&[(1, 1500), (2, 1500)], 0),
        ] {
            assert_eq!(
                margin_after(answers).get().as_millis(),
                millis,
                "{answers:?}"
            );
        }
    }

    #[test]
    fn the_margin_decays() {
        let mut timeout_margin = margin_after(&[(1, 900), (2, 900)]);
        (0..20).for_each(|_| timeout_margin.handle_tick());
        assert!(timeout_margin.get() < Duration::from_millis(50));
    }
}
