//! The queue: the jobs that compete for resources, sorted by priority and grouped into job classes.
//!
//! If one job of a class cannot start, no later job of that class can, so a pass looks at few jobs of a long
//! queue. The queue is only an index. It is not stored, so it does no harm if its hashes differ between
//! releases.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Bound;

use imbl::{OrdMap, OrdSet};

use crate::consistency::check_same;
use crate::{JobId, JobSpec, PriorityKey, ResourceRequest, Sharing, TimeLimit};

/// A job's position in the queue. Lower comes first.
pub type QueuePos = (PriorityKey, JobId);

/// What a pass needs to know about a job class in order to skip the class without looking at its jobs. If two
/// hashes ever collide, the only harm is that a job waits behind a job of another class.
#[derive(Clone, Copy, Debug)]
pub(crate) struct JobClass {
    /// A hash that is equal for all jobs of the class.
    pub id: u64,
    /// Equal for jobs that differ only in their time limits, users and arrays.
    pub request_hash: u64,
    /// Equal for jobs that name the same partitions.
    pub partitions_hash: u64,
    pub time_limit: TimeLimit,
    pub min_request: MinRequest,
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
    /// class.
    pub(crate) fn new(spec: &JobSpec, uid: u32, array: Option<JobId>) -> Self {
        let partitions_hash = hash(&spec.partitions);
        let request_hash = hash((&spec.request, partitions_hash));
        Self {
            id: hash((request_hash, spec.time_limit, uid, array)),
            request_hash,
            partitions_hash,
            time_limit: spec.time_limit,
            min_request: MinRequest::new(&spec.request),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Queue {
    /// Every queued job, as `(class id, position)`.
    by_class: OrdSet<(u64, QueuePos)>,
    /// The first job of each class.
    class_heads: OrdMap<QueuePos, JobClass>,
}

impl Queue {
    /// The first job of each class, in queue order.
    pub fn class_heads(&self) -> impl Iterator<Item = (QueuePos, &JobClass)> {
        (self.class_heads.iter()).map(|(&queue_pos, class)| (queue_pos, class))
    }

    /// The first job of the class that comes after the position `after`.
    pub fn next_in_class(&self, class: &JobClass, after: QueuePos) -> Option<QueuePos> {
        let later = (Bound::Excluded((class.id, after)), Bound::Unbounded);
        let &(id, queue_pos) = self.by_class.range(later).next()?;
        (id == class.id).then_some(queue_pos)
    }

    /// Whether the queue has a job at this position, in the class `class_id`.
    pub fn contains(&self, queue_pos: QueuePos, class_id: u64) -> bool {
        self.by_class.contains(&(class_id, queue_pos))
    }

    /// Compares the queue with one that was built afresh.
    pub fn check(&self, expected: &Self) -> Result<(), String> {
        check_same("the queue", &self.by_class, &expected.by_class)?;
        let (heads, expected) = (self.class_heads.keys(), expected.class_heads.keys());
        check_same("the heads of the job classes", heads, expected)
    }

    pub fn insert(&mut self, class: &JobClass, queue_pos: QueuePos) {
        // Job ids count from 1, so every job comes after this position.
        let first = self.next_in_class(class, (PriorityKey::FIRST, JobId(0)));
        self.by_class.insert((class.id, queue_pos));
        if first.is_none_or(|first| queue_pos < first) {
            first.map(|first| self.class_heads.remove(&first));
            self.class_heads.insert(queue_pos, *class);
        }
    }

    pub fn remove(&mut self, class: &JobClass, queue_pos: QueuePos) {
        if self.by_class.remove(&(class.id, queue_pos)).is_some()
            && self.class_heads.remove(&queue_pos).is_some()
            && let Some(next) = self.next_in_class(class, queue_pos)
        {
            self.class_heads.insert(next, *class);
        }
    }
}
