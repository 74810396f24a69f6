//! When the leaders of joined instances did not hear each other, and when their links were ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::faults::{AFTERMATH, OPEN, Span, overlap};
use crate::client::Id;
use crate::{Site, Time, secs};

/// Leaders speak once a second, so a shorter silence is none.
const LEAST_SILENCE: Duration = secs(2);

#[derive(Default)]
pub(super) struct Links {
    /// By speaker and listener. The last span is the silence since the latest frame.
    silences: BTreeMap<(Site, Site), Vec<Span>>,
    /// The commands that end a child's link to its parent, each until its answer.
    partings: Vec<(Id, Site, Span)>,
}

impl Links {
    pub fn hear(&mut self, now: Time, speaker: Site, listener: Site) {
        let silences = self.silences.entry((speaker, listener)).or_default();
        let ended = silences.pop().map(|last| last.start..now);
        silences.extend(ended.filter(|span| span.end - span.start >= LEAST_SILENCE));
        silences.push(now..OPEN);
    }

    pub fn begin_parting(&mut self, now: Time, command: Id, child: Site) {
        self.partings.push((command, child, now..OPEN));
    }

    pub fn end_parting(&mut self, now: Time, command: Id) {
        for (_, _, span) in self.partings.iter_mut().filter(|(id, ..)| *id == command) {
            // The parent goes on lending until it has heard of that, or of nothing for a while.
            span.end = now + AFTERMATH;
        }
    }

    pub fn has_parted(&self, child: Site, span: &Span) -> bool {
        (self.partings.iter()).any(|(_, site, lasted)| *site == child && overlap(lasted, span))
    }

    /// The silences in either direction that reach into `span`, up to its end.
    pub fn silences(&self, one: Site, other: Site, span: &Span) -> impl Iterator<Item = Span> {
        [(one, other), (other, one)]
            .into_iter()
            .flat_map(|direction| self.silences.get(&direction))
            .flatten()
            .filter(|silence| overlap(silence, span))
            .map(|silence| silence.start..silence.end.min(span.end))
            .filter(|silence| silence.end - silence.start >= LEAST_SILENCE)
    }
}
