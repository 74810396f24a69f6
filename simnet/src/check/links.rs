//! Records when the leaders of linked instances did not hear each other, and when their links were ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::faults::{OPEN_END, RECOVERY_WINDOW, TimeSpan, overlaps};
use crate::client::CommandId;
use crate::{InstanceIndex, Time, secs};

/// Leaders send a frame every second, so a shorter gap does not count as silence.
const MIN_SILENCE: Duration = secs(2);

#[derive(Default)]
pub(super) struct LinkHistory {
    /// The gaps between frames, by sender and receiver. The last span is the gap since the latest frame.
    silences: BTreeMap<(InstanceIndex, InstanceIndex), Vec<TimeSpan>>,
    /// The commands that end a child's link to its parent, each with the child and the time in which it can
    /// affect jobs.
    unlinks: Vec<(CommandId, InstanceIndex, TimeSpan)>,
}

impl LinkHistory {
    pub fn record_frame(&mut self, now: Time, sender: InstanceIndex, receiver: InstanceIndex) {
        let silences = self.silences.entry((sender, receiver)).or_default();
        let ended = silences.pop().map(|last| last.start..now);
        silences.extend(ended.filter(|span| span.end - span.start >= MIN_SILENCE));
        silences.push(now..OPEN_END);
    }

    pub fn begin_unlink(&mut self, now: Time, command: CommandId, child: InstanceIndex) {
        self.unlinks.push((command, child, now..OPEN_END));
    }

    pub fn end_unlink(&mut self, now: Time, command: CommandId) {
        for (_, _, span) in self.unlinks.iter_mut().filter(|(id, ..)| *id == command) {
            // The parent keeps delegating until it learns that the link has ended, or until the child has
            // been silent for a while.
            span.end = now + RECOVERY_WINDOW;
        }
    }

    pub fn was_unlinked(&self, child: InstanceIndex, span: &TimeSpan) -> bool {
        (self.unlinks.iter())
            .any(|(_, instance, unlink_span)| *instance == child && overlaps(unlink_span, span))
    }

    /// The silences in either direction that overlap `span`, each cut off at `span.end`.
    pub fn silences(
        &self,
        one: InstanceIndex,
        other: InstanceIndex,
        span: &TimeSpan,
    ) -> impl Iterator<Item = TimeSpan> {
        [(one, other), (other, one)]
            .into_iter()
            .flat_map(|direction| self.silences.get(&direction))
            .flatten()
            .filter(|silence| overlaps(silence, span))
            .map(|silence| silence.start..silence.end.min(span.end))
            .filter(|silence| silence.end - silence.start >= MIN_SILENCE)
    }
}
