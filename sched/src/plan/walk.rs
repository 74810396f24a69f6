//! Walks the queue in order, looking at only one job of each class at a time.

use std::collections::BTreeMap;
use std::iter::Peekable;

use crate::JobTable;
use crate::queue::{JobClass, QueuePos};

/// Yields jobs in queue order, beginning with the first job of each class. The next job of a class is yielded
/// only if the caller asks for it with [`Self::continue_class`].
pub struct QueueWalk<'a, I: Iterator> {
    table: &'a JobTable,
    class_heads: Peekable<I>,
    /// The jobs that [`Self::continue_class`] has added, and that have not been yielded yet.
    successors: BTreeMap<QueuePos, &'a JobClass>,
}

impl<'a, I: Iterator<Item = (QueuePos, &'a JobClass)>> QueueWalk<'a, I> {
    pub fn new(table: &'a JobTable, heads: I) -> Self {
        Self {
            table,
            class_heads: heads.peekable(),
            successors: BTreeMap::new(),
        }
    }

    pub fn next(&mut self) -> Option<(QueuePos, &'a JobClass)> {
        let first = self.class_heads.peek().map(|&(queue_pos, _)| queue_pos);
        match self.successors.first_key_value().map(|(&next, _)| next) {
            Some(next) if first == Some(next) => {
                self.class_heads.next().and(self.successors.pop_first())
            }
            Some(next) if first.is_none_or(|first| next < first) => self.successors.pop_first(),
            _ => self.class_heads.next(),
        }
    }

    /// Adds the job that follows `queue_pos` in its class to the walk.
    pub fn continue_class(&mut self, queue_pos: QueuePos, class: &'a JobClass) {
        if let Some(next) = self.table.next_in_class(class, queue_pos.1) {
            self.successors.insert(next, class);
        }
    }
}
