//! Closing the pins of clients that have gone. A new leader starts the clocks afresh.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_api::message::PIN_LIFETIME;
use banyan_store::PinId;

use super::Context;
use crate::state::Command;

/// When each open pin was last held.
#[derive(Default)]
pub struct Pins(BTreeMap<PinId, Instant>);

impl Pins {
    pub fn handle_held(&mut self, now: Instant, pins: &[PinId]) {
        for pin in pins {
            self.0.entry(*pin).and_modify(|held| *held = now);
        }
    }

    pub fn handle_beat(&mut self, cx: &mut Context) {
        let held = |pin| (pin, self.0.get(&pin).copied().unwrap_or(cx.now));
        self.0 = cx.state.store.pins().map(held).collect();
        let expired = self
            .0
            .iter()
            .filter(|&(_, &at)| cx.now >= at + PIN_LIFETIME);
        let expired = Vec::from_iter(expired.map(|(&pin, _)| pin));
        if !expired.is_empty() {
            cx.propose(Command::Unpin(expired));
        }
    }
}
