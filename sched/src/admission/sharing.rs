//! Applies a partition's sharing level to the jobs that it admits.

use super::accounting::Candidate;
use crate::{JobSpec, Rules, Sharing, SharingLevel};

impl SharingLevel {
    /// How the job would share its nodes, and how many jobs might be on each of its cores.
    fn outcome(self, spec: &JobSpec) -> (Sharing, Option<u32>) {
        let request = &spec.request;
        match (self, request.sharing) {
            (_, Sharing::Overlap) => (Sharing::Overlap, None),
            // The parent has promised the job whole nodes, and charges for them.
            (_, Sharing::Exclusive) if spec.remote_origin.is_some() => (Sharing::Exclusive, None),
            (Self::Always(jobs), _) => (Sharing::Shared, Some(jobs)),
            (Self::Exclusive, _) | (_, Sharing::Exclusive) => (Sharing::Exclusive, None),
            (level, Sharing::Shared) => (
                Sharing::Shared,
                level.jobs_per_core(request.refinements.oversubscribes),
            ),
        }
    }

    pub(super) fn apply_to(self, spec: &mut JobSpec) {
        let ((sharing, jobs_per_core), request) = (self.outcome(spec), &mut spec.request);
        if std::mem::replace(&mut request.sharing, sharing) != sharing
            && sharing == Sharing::Exclusive
        {
            request.refinements.is_exclusive_by_partition = true;
        }
        if request.refinements.jobs_per_core != jobs_per_core {
            request.refinements.jobs_per_core = jobs_per_core;
        }
    }
}

/// Divides a candidate's partitions by how the job would share in them. A job has one request, and so waits
/// only in partitions that agree on this.
pub(super) fn split_by_sharing(
    rules: &Rules,
    spec: &JobSpec,
    (membership, mut indices): Candidate,
) -> Vec<Candidate> {
    let outcome = |index: usize| rules.partitions[index].sharing.outcome(spec);
    let mut candidates = Vec::new();
    while let Some(first) = indices.first().copied().map(outcome) {
        let alike = indices
            .extract_if(.., |index| outcome(*index) == first)
            .collect();
        candidates.push((membership, alike));
    }
    candidates
}
