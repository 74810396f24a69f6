//! Closes the pins of clients that have gone. A new leader starts the timers afresh.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_api::message::PIN_LIFETIME;
use banyan_state::Command;
use banyan_store::PinId;

use crate::leader::context::Context;

/// When each open pin was last renewed.
#[derive(Default)]
pub struct PinLeases(BTreeMap<PinId, Instant>);

impl PinLeases {
    pub fn renew(&mut self, now: Instant, pins: &[PinId]) {
        for pin in pins {
            self.0.entry(*pin).and_modify(|renewed| *renewed = now);
        }
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        let with_renewal = |pin| (pin, self.0.get(&pin).copied().unwrap_or(cx.now));
        self.0 = cx.state.store().pins().map(with_renewal).collect();
        let if_expired = |(&pin, &renewed)| (cx.now >= renewed + PIN_LIFETIME).then_some(pin);
        let expired = Vec::from_iter(self.0.iter().filter_map(if_expired));
        if !expired.is_empty() {
            cx.propose(Command::Unpin(expired));
        }
    }
}
