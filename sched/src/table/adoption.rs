//! Gives memberships to the jobs that were submitted before their users had accounts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::JobTable;
use crate::definition::ClassifiedSpec;
use crate::{Admission, Holding, JobId, JobSize, JobSpec, Phase, Rules};

impl JobTable {
    /// Gives memberships to the unended jobs that have none. Returns whether any job has got one. The caller
    /// must then rebuild the queue and the loads.
    pub(super) fn adopt_jobs(&mut self, admission: &Admission) -> bool {
        let mut by_spec = BTreeMap::new();
        for id in self
            .pending()
            .chain(self.active())
            .filter(|id| id.is_listed())
        {
            if let Some((job, definition)) = self.get(id)
                && definition.spec.accounting.is_none()
            {
                let running_in = job
                    .allocation
                    .as_ref()
                    .map(|allocation| &allocation.partition);
                let partition = running_in.or(definition.spec.partitions.first());
                let adopt = || {
                    Some((
                        admission.adopt(definition.spec, definition.user, partition?)?,
                        Vec::new(),
                    ))
                };
                if let Some((_, jobs)) = by_spec
                    .entry((job.submission, job.update_id))
                    .or_insert_with(adopt)
                {
                    jobs.push(id);
                }
            }
        }
        let mut has_adopted = false;
        for ((submission, update_id), adopted) in by_spec {
            let Some((spec, jobs)) = adopted else {
                continue;
            };
            self.replace_spec(submission, update_id, &jobs, spec);
            jobs.into_iter()
                .for_each(|id| self.count_uncharged_job(admission.rules(), id));
            has_adopted = true;
        }
        has_adopted
    }

    /// Gives `spec` to some jobs that share a spec. Any others that share it have ended, and keep the old one.
    fn replace_spec(&mut self, submission: JobId, update_id: u64, jobs: &[JobId], spec: JobSpec) {
        let shared = match self.updated_specs.get_mut(&update_id) {
            Some((updated, sharers)) => Some((updated, *sharers)),
            None => (self.submissions.get_mut(&submission).map(Arc::make_mut))
                .map(|record| (&mut record.spec, record.in_table)),
        };
        let (spec, count) = (ClassifiedSpec::new(spec), jobs.len() as u32);
        if let Some((old, _)) = shared.filter(|&(_, sharers)| sharers == count) {
            *old = spec;
            return;
        }
        self.last_update_id += 1;
        let new_id = self.last_update_id;
        self.updated_specs.insert(new_id, (spec, count));
        for &id in jobs {
            if let Some(job) = self.job_mut(id) {
                job.update_id = new_id;
            }
            self.unref_update(update_id);
        }
    }

    /// Makes a job that left the queue under cluster version 1 count for the limits on what is held.
    fn count_uncharged_job(&mut self, rules: &Rules, id: JobId) {
        let held = self.get(id).and_then(|(job, definition)| {
            let allocation = job
                .allocation
                .as_ref()
                .filter(|allocation| allocation.holding.is_none())?;
            let size = match &job.phase {
                Phase::Starting(launch) => {
                    let chosen = launch
                        .candidates
                        .values()
                        .filter(|candidate| !candidate.is_spare);
                    JobSize::of(chosen.map(|candidate| &candidate.resources))
                }
                Phase::Running(attempt) if !attempt.is_delegated() => {
                    let busy = attempt
                        .remaining
                        .iter()
                        .filter(|&(&node, _)| !attempt.has_ended_on(node));
                    JobSize::of(busy.map(|(_, (_, resources))| resources))
                }
                _ => definition.spec.accounting.as_ref()?.min_size,
            };
            let partition = &rules.partitions[rules.partition_index(&allocation.partition)?];
            Some(partition.accounting.billing.bill(size).total)
        });
        if let Some(held) = held
            && let Some(allocation) = self.allocation_mut(id)
        {
            allocation.holding = Some(Box::new(Holding::uncharged(held)));
        }
    }
}
