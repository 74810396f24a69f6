//! The sink of output that is stored: through the log, and acknowledged once it is applied.

use std::collections::BTreeMap;

use banyan_api::stream::{Body, Collector, Delivery, Sink, StreamMessage};
use banyan_overlay::Rank;
use banyan_sched::{AttemptId, NodeId};

use super::Context;
use super::room::{Addition, Fit, Rooms};
use crate::core::post::Post;
use crate::protocol::{ForKeeper, node_of, rank_of};
use crate::state::Command;

#[derive(Default)]
pub struct OutputStore(BTreeMap<AttemptId, Collector>);

impl OutputStore {
    pub fn handle_stream(
        &mut self,
        cx: &mut Context,
        rooms: &Rooms,
        from: Rank,
        message: StreamMessage,
    ) {
        let StreamMessage {
            attempt,
            body: Body::Output(Sink::Store, segment),
        } = message
        else {
            return;
        };
        if cx.state.jobs.attempt(attempt).is_none() {
            return cx.order_forget(from.into(), attempt);
        }
        // A guest's output must reach its parent, whether or not it is stored here.
        let is_full = cx.state.storage.is_full;
        let is_skipped = is_full && cx.state.jobs.guest(attempt.job).is_none();
        let addition = if is_full {
            Addition::Jobs
        } else {
            Addition::Data
        };
        if !is_skipped && rooms.fit(cx, addition, 0) != Fit::Yes {
            // Its keeper repeats it.
            return;
        }
        let collector = self.0.entry(attempt).or_default();
        collector.resume(
            node_of(from),
            cx.state.logs.offset(attempt.job, node_of(from)),
        );
        if let Some(Delivery {
            node,
            offset,
            end,
            chunks,
        }) = collector.receive(cx.now, node_of(from), segment)
            && !cx.propose(match is_skipped {
                true => Command::SkipOutput {
                    attempt,
                    node,
                    start: offset,
                    end,
                },
                false => Command::Output {
                    attempt,
                    node,
                    offset,
                    chunks,
                },
            })
        {
            // The collector counts as received what the log did not take. The next starts from the log.
            self.0.remove(&attempt);
        }
        self.send_receipts(cx, attempt);
    }

    pub fn handle_stored(&mut self, cx: &mut Context, attempt: AttemptId, node: NodeId) {
        let stored = cx.state.logs.offset(attempt.job, node);
        self.0
            .entry(attempt)
            .or_default()
            .written(cx.now, node, stored);
        self.send_receipts(cx, attempt);
    }

    pub fn handle_over(&mut self, attempt: AttemptId) {
        self.0.remove(&attempt);
    }

    fn send_receipts(&mut self, cx: &mut Context, attempt: AttemptId) {
        while let Some((node, receipt)) = self.0.get_mut(&attempt).and_then(Collector::poll_receipt)
        {
            let message = StreamMessage {
                attempt,
                body: Body::Receipt(Sink::Store, receipt),
            };
            cx.overlay
                .tell_keepers(rank_of(node), &ForKeeper::Stream(message), false);
        }
    }
}
