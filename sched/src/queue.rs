//! The queue: the jobs that compete for resources, sorted by priority and grouped into job classes.
//!
//! If one job of a class cannot start, no later job of that class can, so a pass looks at few jobs of a long
//! queue. The queue is only an index. It is not stored, so it does no harm if its hashes differ between
//! releases.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Bound;
use std::time::Duration;

use imbl::OrdMap;

use crate::consistency::check_same;
use crate::ranking::Ranking;
use crate::{
    JobId, JobMembership, JobSpec, PerResource, PriorityKey, ResourceRequest, Sharing, TimeLimit,
};

/// A job's position in the queue. Lower comes first.
pub type QueuePos = (PriorityKey, JobId);

/// What a pass needs to know about a job class in order to skip the class without looking at its jobs. If two
/// hashes ever collide, the only harm is that a job waits behind a job of another class.
#[derive(Clone, Copy, Debug)]
pub(crate) struct JobClass {
    /// A hash that is equal for all jobs of the class.
    pub id: u64,
    /// Equal for jobs that differ only in their time limits, priorities, users and arrays.
    pub request_hash: u64,
    /// Equal for jobs that name the same partitions.
    pub partitions_hash: u64,
    /// A hash of the name of the first partition, which has the highest tier.
    pub first_partition: u64,
    pub uid: u32,
    pub time_limit: TimeLimit,
    /// In seconds: a shorter time limit with which the job may start.
    pub min_time: Option<u32>,
    /// Whether the job names a reservation.
    pub is_reserved: bool,
    pub min_request: MinRequest,
    pub membership: Option<JobMembership>,
    /// A lower bound on what the job will hold, if it has a membership.
    pub min_total: PerResource<u32>,
}

/// Lower bounds on what a job needs, whichever nodes it gets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MinRequest {
    /// The cores over all nodes.
    pub cores: u64,
    pub nodes: u32,
    /// The cores on each node.
    pub cores_per_node: u32,
    /// The GPUs on each node.
    pub gpus: u32,
    /// The MiB of memory on each node.
    pub memory: u32,
    /// How many jobs may be on each of the cores, if more than one.
    pub jobs_per_core: Option<u32>,
}

impl MinRequest {
    pub fn new(request: &ResourceRequest) -> Self {
        if request.sharing == Sharing::Overlap {
            return Self::default();
        }
        let tasks = request.min_tasks_per_node();
        let memory = request.min_memory_for(tasks);
        Self {
            cores: request.min_cores(),
            nodes: request.nodes.unwrap_or(1),
            cores_per_node: request.cores_for(tasks).try_into().unwrap_or(u32::MAX),
            gpus: request.gpus_for(tasks),
            memory: memory.try_into().unwrap_or(u32::MAX),
            jobs_per_core: request.refinements.jobs_per_core,
        }
    }

    /// Whether the job takes any core.
    pub fn takes_cores(&self) -> bool {
        self.cores > 0
    }
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl JobClass {
    /// The user and the array are part of the id, because a user's limit or an array's throttle stops a whole
    /// class. So are the membership and `nice`, so that a new ranking keeps the order within the class.
    pub(crate) fn new(spec: &JobSpec, uid: u32, array: Option<JobId>) -> Self {
        let partitions_hash = hash(&spec.partitions);
        let request_hash = hash((&spec.request, partitions_hash));
        let membership = spec.membership();
        let min_size = spec
            .accounting
            .as_ref()
            .map(|accounting| accounting.min_size);
        let min_time = spec.min_time();
        let min_total = min_size.unwrap_or_default().total;
        Self {
            id: hash((
                request_hash,
                spec.time_limit,
                uid,
                array,
                membership,
                spec.nice,
                (min_time, spec.group),
            )),
            first_partition: spec.partitions.first().map_or(0, hash),
            uid,
            min_time: min_time.map(|time| time.as_secs().try_into().unwrap_or(u32::MAX)),
            is_reserved: spec.request.refinements.reservation.is_some(),
            membership,
            min_total: PerResource::from_fn(|kind| min_total[kind].try_into().unwrap_or(u32::MAX)),
            request_hash,
            partitions_hash,
            time_limit: spec.time_limit,
            min_request: MinRequest::new(&spec.request),
        }
    }
}

/// What the queue knows of one job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QueueEntry {
    /// The job's stored key, and its id. This gives the order within a class.
    pub stored: (PriorityKey, JobId),
    /// The instance's uptime from which the job's age counts.
    pub since: Duration,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Queue {
    ranking: Ranking,
    /// Every queued job, as `(class id, stored) → since`.
    by_class: OrdMap<(u64, (PriorityKey, JobId)), Duration>,
    /// The first job of each class.
    class_heads: OrdMap<QueuePos, (JobClass, QueueEntry)>,
}

impl Queue {
    pub fn new(ranking: Ranking) -> Self {
        Self {
            ranking,
            ..Self::default()
        }
    }

    pub fn ranking(&self) -> &Ranking {
        &self.ranking
    }

    /// Sorts the queue by another ranking. Only the first job of each class has to move.
    pub fn rank(&mut self, ranking: Ranking) {
        if std::mem::replace(&mut self.ranking, ranking) != self.ranking {
            let heads = self.class_heads.values();
            let mut heads =
                Vec::from_iter(heads.map(|head| (self.position(&head.0, head.1), head)));
            heads.sort_unstable_by_key(|&(queue_pos, _)| queue_pos);
            self.class_heads = heads
                .into_iter()
                .map(|(queue_pos, &head)| (queue_pos, head))
                .collect();
        }
    }

    /// Where a job is in the queue, or would be.
    pub fn position(&self, class: &JobClass, entry: QueueEntry) -> QueuePos {
        let (key, id) = entry.stored;
        (
            self.ranking
                .key(key, entry.since, class.membership, class.first_partition),
            id,
        )
    }

    /// The first job of each class, in queue order.
    pub fn class_heads(&self) -> impl Iterator<Item = (QueuePos, &JobClass)> {
        (self.class_heads.iter()).map(|(&queue_pos, (class, _))| (queue_pos, class))
    }

    /// The first job of the class that comes after the one with this stored key and id.
    pub fn next_in_class(
        &self,
        class: &JobClass,
        after: (PriorityKey, JobId),
    ) -> Option<QueueEntry> {
        let later = (Bound::Excluded((class.id, after)), Bound::Unbounded);
        let (&(id, stored), &since) = self.by_class.range(later).next()?;
        (id == class.id).then_some(QueueEntry { stored, since })
    }

    fn first_in_class(&self, class: &JobClass) -> Option<QueueEntry> {
        // Job ids count from 1, so every job comes after this.
        self.next_in_class(class, (PriorityKey::FIRST, JobId(0)))
    }

    /// Compares the queue with one that was built afresh.
    pub fn check(&self, expected: &Self) -> Result<(), String> {
        check_same("the queue", &self.by_class, &expected.by_class)?;
        let (heads, expected) = (self.class_heads.keys(), expected.class_heads.keys());
        check_same("the heads of the job classes", heads, expected)
    }

    pub fn insert(&mut self, class: &JobClass, entry: QueueEntry) {
        let first = self.first_in_class(class);
        self.by_class.insert((class.id, entry.stored), entry.since);
        if first.is_none_or(|first| entry.stored < first.stored) {
            first.map(|first| self.class_heads.remove(&self.position(class, first)));
            self.class_heads
                .insert(self.position(class, entry), (*class, entry));
        }
    }

    pub fn remove(&mut self, class: &JobClass, entry: QueueEntry) {
        if self.by_class.remove(&(class.id, entry.stored)).is_some()
            && self
                .class_heads
                .remove(&self.position(class, entry))
                .is_some()
            && let Some(next) = self.next_in_class(class, entry.stored)
        {
            self.class_heads
                .insert(self.position(class, next), (*class, next));
        }
    }
}
