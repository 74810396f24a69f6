//! Keeps the set of pending jobs and the queue up to date, and reads the queue. The queue has the pending
//! jobs that are not *deferred* by a hold, a begin time or a dependency.

use std::collections::BTreeMap;
use std::time::Duration;

use super::JobTable;
use crate::policy::StartCounts;
use crate::queue::{JobClass, Queue, QueueEntry};
use crate::{GroupRole, Job, JobDefinition, JobId, Phase, QueuePos, Rules};

impl JobTable {
    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Whether any job competes for resources.
    pub fn has_queued_jobs(&self) -> bool {
        self.first_queue_pos().is_some()
    }

    /// Whether a queued job waits only for resources, and not for a limit or a stopped partition. This looks at
    /// a bounded number of job classes, and at only one of any run of classes with the same membership.
    pub fn has_jobs_waiting_for_resources(&self, rules: &Rules, now: Duration) -> bool {
        const MAX_CLASSES: usize = 4096;
        const MAX_CHECKS: usize = 64;
        let (policy, mut previous) = (self.policy(rules, now), None);
        let heads = self
            .queue
            .class_heads()
            .take(MAX_CLASSES)
            .filter(|(_, class)| {
                class.membership.is_none()
                    || std::mem::replace(&mut previous, class.membership) != class.membership
            });
        let mut jobs = heads
            .take(MAX_CHECKS)
            .filter_map(|((_, id), _)| self.get(id));
        jobs.any(|(job, definition)| {
            policy.may_start(job, &definition).is_ok()
                && policy.allows_min_size(&definition, &StartCounts::default())
        })
    }

    /// The position of the first job in the queue.
    pub fn first_queue_pos(&self) -> Option<QueuePos> {
        let first = self.queue.class_heads().next();
        first.map(|(queue_pos, _)| queue_pos)
    }

    /// Among the queued jobs that were submitted after `id`, the first of each class, in queue order.
    pub(crate) fn class_heads_after(&self, id: JobId) -> Vec<(QueuePos, &JobClass)> {
        let mut by_class = BTreeMap::new();
        let new_jobs = self.pending.range(JobId(id.0 + 1)..);
        for (queue_pos, class) in new_jobs.filter_map(|&id| self.queued(id)) {
            let (first, _) = by_class.entry(class.id).or_insert((queue_pos, class));
            *first = queue_pos.min(*first);
        }
        let mut heads = Vec::from_iter(by_class.into_values());
        heads.sort_unstable_by_key(|&(queue_pos, _)| queue_pos);
        heads
    }

    /// Where a job of this table is in the queue, or would be if it were queued.
    pub fn queue_pos(&self, id: JobId, job: &Job, definition: &JobDefinition) -> QueuePos {
        self.queue
            .position(definition.class(), entry_of(id, job, definition))
    }

    /// The position and the class of a job, if it is in the queue.
    pub(crate) fn queued(&self, id: JobId) -> Option<(QueuePos, &JobClass)> {
        let (entry, class) = self
            .queue_entry(id)
            .filter(|_| self.pending.contains(&id))?;
        Some((self.queue.position(class, entry), class))
    }

    /// The position of the job that follows the job `id` in its class.
    pub(crate) fn next_in_class(&self, class: &JobClass, id: JobId) -> Option<QueuePos> {
        let next = self
            .queue
            .next_in_class(class, (self.job(id)?.priority_key, id))?;
        Some(self.queue.position(class, next))
    }

    /// The entry and the class of a pending job, or `None` if the job is deferred. The primary of a
    /// heterogeneous job stands for all its components.
    fn queue_entry(&self, id: JobId) -> Option<(QueueEntry, &JobClass)> {
        let (job, definition) = self.get(id).filter(|(job, _)| job.deferred.is_none())?;
        if let Some(GroupRole::Component { offset: 1.., .. }) = definition.spec.group {
            return None;
        }
        Some((entry_of(id, job, &definition), definition.class()))
    }

    /// Builds the queue from the pending jobs.
    pub(super) fn build_queue(&self) -> Queue {
        let mut queue = Queue::new(self.queue.ranking().clone());
        for (entry, class) in self.pending().filter_map(|id| self.queue_entry(id)) {
            queue.insert(class, entry);
        }
        queue
    }

    /// Makes a job pending, and puts it in the queue unless it is deferred.
    pub(super) fn enter_pending(&mut self, id: JobId) {
        if let Some(job) = self.job_mut(id) {
            job.allocation = None;
        }
        self.set_phase(id, Phase::Pending);
        self.pending.insert(id);
        self.index_start_limits(id);
        self.count_pending(id, 1);
        self.enqueue(id);
    }

    /// Adds `change`, which is 1 or -1, to the pending count of each of the job's partitions.
    pub(super) fn count_pending(&mut self, id: JobId, change: i32) {
        self.update_ledger(id, |ledger, _, definition| {
            ledger.count_pending(definition.spec, change)
        });
    }

    /// Removes a job from the pending jobs and the queue, and clears its deferral. Returns whether it was
    /// pending.
    pub(super) fn leave_pending(&mut self, id: JobId) -> bool {
        let was_pending = self.pending.contains(&id);
        if was_pending {
            self.dequeue(id);
            self.pending.remove(&id);
            self.clear_deferred(id);
            self.count_pending(id, -1);
        }
        was_pending
    }

    pub(super) fn enqueue(&mut self, id: JobId) {
        if let Some((entry, &class)) = self.queue_entry(id) {
            self.queue.insert(&class, entry);
        }
    }

    pub(super) fn dequeue(&mut self, id: JobId) {
        if let Some((entry, &class)) = self.queue_entry(id) {
            self.queue.remove(&class, entry);
        }
    }
}

fn entry_of(id: JobId, job: &Job, definition: &JobDefinition) -> QueueEntry {
    QueueEntry {
        stored: (job.priority_key, id),
        since: definition.waiting_since(job),
    }
}
