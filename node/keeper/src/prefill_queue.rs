//! The queue of prefilled runs on this node. It decides which run starts next, and batches the reports of
//! their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_protocol::{FencingToken, PrefillInfo};
use banyan_sched::{AttemptId, QueuePos, Resources};

use crate::run::Run;

/// While other runs wait, the report of an end is delayed by up to this long. Several ends then share one
/// frame and one sync of the log.
const END_REPORT_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct PrefillQueue {
    /// The resources that all prefilled runs may use together, according to the run request with the newest
    /// token.
    capacity: (FencingToken, Resources),
    waiting: BTreeMap<(QueuePos, AttemptId), Resources>,
    /// The runs that use part of the capacity, which they keep until their epilogs have run.
    admitted: Vec<(AttemptId, Resources)>,
    deferred_ends: BTreeSet<AttemptId>,
    /// When the deferred ends are reported.
    report_at: Option<Instant>,
}

impl PrefillQueue {
    pub fn add(&mut self, token: FencingToken, id: AttemptId, info: PrefillInfo) {
        if token >= self.capacity.0 {
            self.capacity = (token, info.capacity);
        }
        self.waiting.insert((info.queue_pos, id), info.resources);
    }

    /// Admits the first waiting run, if it fits in the free capacity. No later run overtakes it.
    pub fn admit(&mut self, runs: &BTreeMap<AttemptId, Run>) -> Option<AttemptId> {
        self.admitted
            .retain(|(id, _)| runs.get(id).is_some_and(Run::uses_cores));
        let mut free = self.capacity.1.clone();
        for (_, resources) in &self.admitted {
            free -= resources;
        }
        loop {
            let first = self.waiting.first_entry()?;
            let (_, id) = *first.key();
            if runs.get(&id).is_some_and(Run::is_waiting) {
                let resources = free.covers(first.get()).then(|| first.remove())?;
                self.admitted.push((id, resources));
                return Some(id);
            }
            first.remove();
        }
    }

    /// The waiting runs that come after the given queue position, or all of them if `after` is `None`.
    pub fn waiting_after(&self, after: Option<QueuePos>) -> Vec<AttemptId> {
        let later = self.waiting.keys().filter(|(pos, _)| Some(*pos) > after);
        later.map(|&(_, id)| id).collect()
    }

    /// Delays the report of a run's end if other runs are waiting. Returns whether it is delayed.
    pub fn defer_end_report(&mut self, now: Instant, id: AttemptId) -> bool {
        if !self.waiting.is_empty() {
            self.report_at.get_or_insert(now + END_REPORT_DELAY);
            self.deferred_ends.insert(id);
        }
        !self.waiting.is_empty()
    }

    /// Takes the runs whose deferred ends must now be reported: the delay is over, or no run waits any more.
    pub fn take_due_ends(&mut self, now: Instant) -> BTreeSet<AttemptId> {
        let is_due = |at: &mut Instant| *at <= now || self.waiting.is_empty();
        match self.report_at.take_if(is_due) {
            Some(_) => std::mem::take(&mut self.deferred_ends),
            None => BTreeSet::new(),
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.report_at
    }
}
