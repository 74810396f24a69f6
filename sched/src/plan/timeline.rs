//! The future use of one node's resources, assuming that every job runs to its time limit.

use std::borrow::Cow;
use std::ops::Range;

use crate::Resources;

/// The instance's uptime in milliseconds.
pub type UptimeMs = u64;

/// A step function, sorted by time. Each step gives the resources in use from its time until the next step.
/// Nothing is in use before the first step, or from the last step on.
#[derive(Clone, Debug, Default)]
pub struct Timeline(Vec<(UptimeMs, Resources)>);

impl Timeline {
    /// Builds a timeline from what is in use now. Each entry of `ends` gives resources, and the future time
    /// at which they come free.
    pub fn new(now: UptimeMs, mut ends: Vec<(UptimeMs, Cow<Resources>)>) -> Self {
        ends.sort_unstable_by_key(|&(end, _)| end);
        let (mut steps, mut used) = (Vec::with_capacity(ends.len() + 1), Resources::default());
        for together in ends.chunk_by(|a, b| a.0 == b.0).rev() {
            steps.push((together[0].0, used.clone()));
            together.iter().for_each(|(_, resources)| used += resources);
        }
        steps.push((now, used));
        steps.reverse();
        Self(steps)
    }

    /// The times after `from` at which something may come free.
    pub fn change_times(&self, from: UptimeMs) -> impl Iterator<Item = UptimeMs> {
        let steps = self.0[self.0.partition_point(|step| step.0 <= from)..].iter();
        steps.map(|step| step.0)
    }

    /// The part of `capacity` that is free during all of `period`, and the number of steps that were
    /// looked at.
    pub fn free(&self, capacity: &Resources, period: Range<UptimeMs>) -> (Resources, usize) {
        let begun = self.0.partition_point(|step| step.0 <= period.start);
        let from_start = self.0[begun.saturating_sub(1)..].iter();
        let (mut peak, mut steps) = (Resources::default(), 0);
        for (_, used) in from_start.take_while(|step| step.0 < period.end) {
            steps += 1;
            // No job may join both of two kinds of jobs.
            let kind = |jobs: &Resources| (jobs.owner, jobs.shares_cores());
            if peak.cores > 0 && used.cores > 0 && kind(&peak) != kind(used) {
                return (Resources::default(), steps);
            }
            let owner = peak.owner.or(used.owner);
            peak.raise_to(used);
            peak.owner = owner;
            if peak.cores >= capacity.cores && capacity.cores > 0 && !peak.shares_cores() {
                break;
            }
        }
        (capacity.left_by(&peak), steps)
    }

    pub fn book(&mut self, period: Range<UptimeMs>, resources: &Resources) {
        self.steps_in(period).for_each(|used| *used += resources);
    }

    pub fn cancel(&mut self, period: Range<UptimeMs>, resources: &Resources) {
        self.steps_in(period).for_each(|used| *used -= resources);
        self.0.dedup_by(|later, earlier| later.1 == earlier.1);
    }

    fn steps_in(&mut self, period: Range<UptimeMs>) -> impl Iterator<Item = &mut Resources> {
        let (first, last) = (self.split(period.start), self.split(period.end));
        self.0[first..last].iter_mut().map(|(_, used)| used)
    }

    /// Makes sure that a step begins at `time`, and returns its index.
    fn split(&mut self, time: UptimeMs) -> usize {
        let found = self.0.binary_search_by_key(&time, |step| step.0);
        found.unwrap_or_else(|index| {
            let before = self.0[..index].last().map(|step| step.1.clone());
            self.0.insert(index, (time, before.unwrap_or_default()));
            index
        })
    }
}
