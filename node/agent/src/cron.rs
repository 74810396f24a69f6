//! The `cron` service, whose owner finds the crontab entries that are due.

use std::collections::BTreeMap;

use banyan_base::NodeId;
use banyan_protocol::Direct;
use banyan_sched::Timestamp;
use banyan_state::{Service, State};

/// The most entries that fire on one tick. The others wait for the next tick.
const MAX_FIRINGS: usize = 256;
/// The search for a schedule's next due time is slow if there is no such time. One tick makes at most this
/// many searches that fail.
const MAX_FUTILE_SEARCHES: usize = 2;

/// Caches `(since, next)` for each entry id, where `next` is the entry's first due time after `since`.
#[derive(Default)]
pub struct CronScheduler(BTreeMap<u64, (Timestamp, Option<Timestamp>)>);

impl CronScheduler {
    /// If `node` owns the service and any entry is due, returns the message that asks the leader to fire
    /// those entries, earliest first.
    pub fn due(&mut self, now: Timestamp, state: &State, node: NodeId) -> Option<Direct> {
        let known = std::mem::take(&mut self.0);
        let epoch = state.council().epoch_if_owner(Service::Cron, node)?;
        let (mut due, mut futile) = (Vec::new(), 0);
        for (id, schedule, since) in state.crontab().schedules() {
            let next = match known.get(&id) {
                Some(&(after, next)) if after == since => next,
                _ if futile == MAX_FUTILE_SEARCHES => continue,
                _ => schedule.next_after(since).inspect_err(|_| futile += 1).ok(),
            };
            self.0.insert(id, (since, next));
            due.extend(next.filter(|&time| time <= now).map(|time| (id, time)));
        }
        due.sort_by_key(|&(id, time)| (time, id));
        due.truncate(MAX_FIRINGS);
        (!due.is_empty()).then_some(Direct::FireCron(epoch, due))
    }
}
