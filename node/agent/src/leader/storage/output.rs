//! Receives the job output that goes to the store. Each piece is proposed to the log, and acknowledged to
//! its keeper once it is applied.

use std::collections::BTreeMap;

use banyan_api::stream::{OutputCollector, Sink, StreamBody, StreamMessage};
use banyan_base::NodeId;
use banyan_protocol::RoutedToKeeper;
use banyan_sched::AttemptId;
use banyan_state::Command;

use super::disk_space::{DiskSpaceTracker, SpaceCheck, WriteKind};
use crate::leader::context::Context;

#[derive(Default)]
pub struct OutputStore(BTreeMap<AttemptId, OutputCollector>);

impl OutputStore {
    pub fn handle_stream(
        &mut self,
        cx: &mut Context,
        tracker: &DiskSpaceTracker,
        from: NodeId,
        message: StreamMessage,
    ) {
        let attempt = message.attempt;
        let StreamBody::Output(Sink::Store, segment) = message.body else {
            return;
        };
        if cx.state.jobs().attempt(attempt).is_none() {
            return cx.send_forget(from.into(), attempt);
        }
        // While the disks are full, output is counted but not stored. A remote job's output is the exception,
        // as it must still reach the parent.
        let is_full = cx.state.storage().is_full;
        let is_skipped = is_full && cx.state.jobs().remote_origin(attempt.job).is_none();
        let kind = match is_full {
            true => WriteKind::Jobs,
            false => WriteKind::Data,
        };
        if !is_skipped && tracker.check(cx, kind, 0) != SpaceCheck::Fits {
            // Dropped for now. The keeper sends the output again.
            return;
        }
        let collector = self.0.entry(attempt).or_default();
        collector.resume(from, cx.state.output().offset(attempt.job, from));
        if let Some(delivery) = collector.receive(cx.now, from, segment)
            && !cx.propose(match is_skipped {
                true => Command::SkipOutput {
                    attempt,
                    node: delivery.node,
                    start: delivery.offset,
                    end: delivery.end,
                },
                false => Command::Output {
                    attempt,
                    node: delivery.node,
                    offset: delivery.offset,
                    chunks: delivery.chunks,
                },
            })
        {
            // The collector has counted bytes that the log refused. Drop it, so that a new one resumes from
            // the offset in the state.
            self.0.remove(&attempt);
        }
        self.send_receipts(cx, attempt);
    }

    pub fn handle_stored(&mut self, cx: &mut Context, attempt: AttemptId, node: NodeId) {
        let stored = cx.state.output().offset(attempt.job, node);
        let collector = self.0.entry(attempt).or_default();
        collector.written(cx.now, node, stored);
        self.send_receipts(cx, attempt);
    }

    pub fn handle_attempt_over(&mut self, attempt: AttemptId) {
        self.0.remove(&attempt);
    }

    fn send_receipts(&mut self, cx: &mut Context, attempt: AttemptId) {
        while let Some(collector) = self.0.get_mut(&attempt)
            && let Some((node, receipt)) = collector.poll_receipt()
        {
            let body = StreamBody::Receipt(Sink::Store, receipt);
            let message = StreamMessage { attempt, body };
            cx.send_to_keepers(node, RoutedToKeeper::Stream(message));
        }
    }
}
