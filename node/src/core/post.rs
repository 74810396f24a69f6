//! Sending the agent's messages through the tree.

use banyan_overlay::{Destination, Overlay, RankSet, frame};

use crate::protocol::{BULK_BYTES, Direct, ForKeeper, Routed, ToAgent, ToRoot};

pub trait Post {
    fn tell_root(&mut self, message: ToRoot);
    fn tell_agents(&mut self, ranks: impl Into<RankSet>, message: ToAgent);
    fn tell_keepers(&mut self, ranks: impl Into<RankSet>, message: &ForKeeper, bulk: bool);
}

impl Post for Overlay<Direct> {
    fn tell_root(&mut self, message: ToRoot) {
        let is_call = matches!(message, ToRoot::Call(..));
        let payload = frame::encode(&Routed::Root(message));
        let bulk = is_call && payload.len() > BULK_BYTES;
        self.send(Destination::Root, payload, bulk);
    }

    fn tell_agents(&mut self, ranks: impl Into<RankSet>, message: ToAgent) {
        let payload = frame::encode(&Routed::Agent(message));
        let bulk = payload.len() > BULK_BYTES;
        self.send(Destination::Ranks(ranks.into()), payload, bulk);
    }

    fn tell_keepers(&mut self, ranks: impl Into<RankSet>, message: &ForKeeper, bulk: bool) {
        let payload = frame::encode(&Routed::Keeper(frame::encode(message)));
        self.send(Destination::Ranks(ranks.into()), payload, bulk);
    }
}
