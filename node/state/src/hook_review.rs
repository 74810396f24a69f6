//! The state's part in [showing an update to the submit hook](banyan_api::hook_review).

use std::collections::BTreeMap;

use banyan_api::hook_review::{HookReview, SpecId, UpdatePreview, UpdatePreviews};
use banyan_api::message::Error;
use banyan_base::cbor;
use banyan_sched::{
    Array, ClusterVersion, Deferral, JobId, JobSelector, JobSpec, JobState, JobUpdate,
    MAX_CONDITIONS, Process, Submission,
};

use crate::{BlobResult, Fetch, State};

/// A page takes no further preview once it has this many bytes. An agent holds one page for each call.
const PAGE_BYTES: usize = 128 << 10;

impl State {
    /// One page of what `update` would do to the named jobs. Fails if it would be refused anyway.
    pub fn preview_update(
        &self,
        names: &[JobSelector],
        update: &JobUpdate,
        from: SpecId,
        fetch: Fetch,
    ) -> BlobResult<UpdatePreviews> {
        let (mut items, mut examples, mut next) = (Vec::new(), Vec::new(), None);
        let (mut bytes, update_bytes) = (0, cbor::encoded_size(update));
        let specs = self.specs_to_update(names, update)?;
        for (&id, &example) in specs.range(from..) {
            let Some(preview) = self.unchanged_preview(id, example, items.last(), fetch)? else {
                continue;
            };
            bytes += cbor::encoded_size(&preview) + update_bytes;
            if bytes > PAGE_BYTES && !items.is_empty() {
                next = Some(id);
                break;
            }
            items.push(preview);
            examples.push(example);
        }
        if !examples.is_empty() {
            let mut trial = self.clone();
            trial.update_jobs(
                &Vec::from_iter(examples.iter().map(|&id| id.into())),
                update,
            )?;
            for (preview, &example) in items.iter_mut().zip(&examples) {
                preview.spec = trial
                    .spec_of(example)
                    .map(without_process)
                    .unwrap_or_default();
            }
        }
        Ok(UpdatePreviews { from, items, next })
    }

    /// Fails unless the submit hook allows the update for the jobs as they are now.
    pub(crate) fn check_review(
        &self,
        names: &[JobSelector],
        update: &JobUpdate,
        review: Option<HookReview>,
    ) -> Result<(), Error> {
        match review.filter(|_| self.version() >= ClusterVersion::V2) {
            // The leader proposes `Wanted` only under cluster version 1.
            None | Some(HookReview::Wanted(_)) => Ok(()),
            Some(HookReview::Refused(reason)) => Err(Error::refused(reason)),
            Some(HookReview::Passed(passed)) => {
                let mut specs = self.specs_to_update(names, update)?.into_keys();
                match specs.find(|spec| passed.binary_search(spec).is_err()) {
                    None => Ok(()),
                    Some(SpecId(id, _)) => Err(Error::refused(format!(
                        "job {id} has changed while the submit hook was checking the update; try again"
                    ))),
                }
            }
        }
    }

    /// The specs of the named jobs that can take the update, each with one of those jobs as an example. The
    /// example is pending if any of them is.
    fn specs_to_update(
        &self,
        names: &[JobSelector],
        update: &JobUpdate,
    ) -> Result<BTreeMap<SpecId, JobId>, Error> {
        let (ids, mut specs) = (self.find_ids(names)?, BTreeMap::new());
        let is_pending_only = update.pending_only_field().is_some();
        for (id, job) in ids.ranges().flat_map(|ids| self.jobs.range(ids)) {
            let spec = SpecId(job.submission, job.update_id);
            if job.state() == JobState::Pending {
                specs.insert(spec, id);
            } else if !is_pending_only && !job.state().has_ended() {
                specs.entry(spec).or_insert(id);
            }
        }
        Ok(specs)
    }

    /// The preview of an update that changes nothing.
    fn unchanged_preview(
        &self,
        id: SpecId,
        example: JobId,
        previous: Option<&UpdatePreview>,
        fetch: Fetch,
    ) -> BlobResult<Option<UpdatePreview>> {
        let Some((job, definition)) = self.jobs.get(example) else {
            return Ok(None);
        };
        let mut spec = self.with_command(example, JobSpec::clone(definition.spec), fetch)?;
        spec.process = Process {
            command: spec.process.command,
            ..Process::default()
        };
        let array = match previous {
            _ if job.index.is_none() => None,
            // Walk an array's members only once, however many specs they have.
            Some(previous) if previous.id.0 == job.submission => previous.before.array.clone(),
            _ => {
                let members = self.jobs.range(self.resolve(job.submission.into())?);
                let unended = members.filter(|(_, member)| !member.state().has_ended());
                let mut array = Array::from_iter(unended.filter_map(|(_, member)| member.index));
                array.throttle = definition.throttle();
                Some(array)
            }
        };
        Ok(Some(UpdatePreview {
            id,
            owner: definition.user.clone(),
            spec: without_process(&spec),
            before: Submission {
                spec,
                array,
                deferral: Deferral {
                    is_held: job.is_held(),
                    begin: job.deferred.as_ref().and_then(|deferred| deferred.begin),
                    dependency: self.jobs.dependency(job, MAX_CONDITIONS),
                },
                ..Submission::default()
            },
        }))
    }
}

fn without_process(spec: &JobSpec) -> JobSpec {
    JobSpec {
        process: Process::default(),
        ..spec.clone()
    }
}
