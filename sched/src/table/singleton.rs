//! An index of the jobs that have not ended, by user and name, for `singleton` dependencies. It is not
//! stored, and is rebuilt when the table is read.

use imbl::OrdSet;

use super::JobTable;
use crate::JobId;
use crate::queue::hash;

impl JobTable {
    /// A hash of the job's user and name.
    pub(super) fn singleton_key(&self, id: JobId) -> Option<u64> {
        self.user_and_name(id).map(hash)
    }

    fn user_and_name(&self, id: JobId) -> Option<(u32, &String)> {
        let (_, definition) = self.get(id)?;
        Some((definition.user.uid, &definition.spec.name))
    }

    /// Builds the index from the jobs that have not ended.
    pub(super) fn build_singleton_index(&self) -> OrdSet<(u64, JobId)> {
        let unended = self.pending().chain(self.active());
        unended
            .filter_map(|id| Some((self.singleton_key(id)?, id)))
            .collect()
    }

    pub(super) fn index_name(&mut self, id: JobId) {
        self.singleton_index
            .extend(self.singleton_key(id).map(|key| (key, id)));
    }

    pub(super) fn unindex_name(&mut self, id: JobId) {
        self.singleton_key(id)
            .map(|key| self.singleton_index.remove(&(key, id)));
    }

    /// The jobs from earlier submissions that have this job's user and name, and have not ended. The latest
    /// comes first.
    pub(super) fn singleton_predecessors(&self, id: JobId) -> impl Iterator<Item = JobId> {
        let own = self.singleton_key(id).zip(self.get(id));
        own.into_iter().flat_map(move |(key, (_, own))| {
            let is_alike = move |&other: &JobId| {
                self.user_and_name(other) == Some((own.user.uid, &own.spec.name))
            };
            let earlier = self.singleton_index.range((key, JobId(0))..(key, own.id));
            earlier.rev().map(|&(_, other)| other).filter(is_alike)
        })
    }
}
