//! Finds the stored output that a user wants deleted, and turns it into log entries of bounded size.

use banyan_api::message::Error;
use banyan_protocol::Caller;
use banyan_sched::{JobId, JobSelector};

use crate::access::denied;
use crate::output::JobOutput;
use crate::{BlobResult, Command, Fetch, HistorySegment, JobIdSet, State};

/// One log entry deletes the output of at most this many jobs from the job table.
const JOBS_PER_ENTRY: usize = 10_000;

/// A deletion of stored output in progress. The leader calls [`Self::next_command`] and proposes the result,
/// until that method returns `None`.
///
/// It scans the job table first and the history second, so that it misses no job that is archived meanwhile.
pub struct OutputDeletion {
    selection: Selection,
    /// Where the scan of the job table continues, or `None` once the table is done.
    next_job: Option<JobId>,
    /// Where the scan of the history continues.
    next_segment: u64,
}

enum Selection {
    /// These jobs. If there is a `restricted_uid`, they must all belong to that user.
    Named {
        ids: JobIdSet,
        restricted_uid: Option<u32>,
    },
    /// All jobs of this uid.
    User(u32),
}

impl Selection {
    /// Whether the job is selected. Fails if the caller has named a job of another user.
    fn covers(&self, job: JobId, owner: u32) -> Result<bool, Error> {
        match self {
            Self::User(uid) => Ok(owner == *uid),
            Self::Named { ids, .. } if !ids.contains(job) => Ok(false),
            Self::Named { restricted_uid, .. } if restricted_uid.is_none_or(|uid| uid == owner) => {
                Ok(true)
            }
            Self::Named { .. } => Err(denied(format_args!("job {job} is another user's"))),
        }
    }
}

impl OutputDeletion {
    /// Begins to delete the output of the named jobs. With no names it covers all jobs of `uid`, or without
    /// a `uid` all jobs of the caller.
    pub fn new(
        state: &State,
        caller: &Caller,
        names: &[JobSelector],
        uid: Option<u32>,
    ) -> Result<Self, Error> {
        let selection = match names {
            [] => Selection::User(uid.unwrap_or(caller.user.uid)),
            _ => Selection::Named {
                ids: state.find_ids(names)?,
                restricted_uid: caller.restricted_uid(),
            },
        };
        // All members of an array have the same owner, so it is enough to check the first.
        for &name in names {
            if let Some((id, job)) = state.jobs.range(state.resolve(name)?).next()
                && let Some(definition) = state.jobs.definition(job)
            {
                selection.covers(id, definition.user.uid)?;
            }
        }
        Ok(Self {
            selection,
            next_job: Some(JobId(0)),
            next_segment: 0,
        })
    }

    /// The next command to propose, or `None` when the deletion is complete. The command must have been
    /// applied before the next call.
    pub fn next_command(&mut self, state: &State, fetch: Fetch) -> BlobResult<Option<Command>> {
        if let Some(first) = self.next_job.take() {
            let jobs = self.scan_table(state, first)?;
            if let Some(last) = jobs.last() {
                self.next_job = Some(JobId(last.0 + 1));
                let (jobs, edit) = (JobIdSet::from_iter(jobs), None);
                return Ok(Some(Command::DeleteOutput { jobs, edit }));
            }
        }
        for (number, segment) in state.history.segments_from(self.next_segment) {
            // Stay on this segment, and scan it again after the edit: another edit may be applied first, and
            // this one is then ignored.
            self.next_segment = number;
            if let Some(command) = self.scan_segment(state, number, segment, fetch)? {
                return Ok(Some(command));
            }
        }
        Ok(None)
    }

    /// Call this if the last command could not be proposed, so that its jobs are found again.
    pub fn rewind(&mut self) {
        self.next_job = self.next_job.map(|_| JobId(0));
    }

    fn scan_table(&self, state: &State, first: JobId) -> Result<Vec<JobId>, Error> {
        let mut jobs = Vec::new();
        for job in state.output.jobs_from(first) {
            if jobs.len() == JOBS_PER_ENTRY {
                break;
            }
            if let Some(owner) = state.uid_of(job)
                && self.selection.covers(job, owner)?
            {
                jobs.push(job);
            }
        }
        Ok(jobs)
    }

    fn scan_segment(
        &self,
        state: &State,
        number: u64,
        segment: &HistorySegment,
        fetch: Fetch,
    ) -> BlobResult<Option<Command>> {
        let may_have_selected = match &self.selection {
            Selection::Named { ids, .. } => segment.ids.count_common(ids) > 0,
            Selection::User(uid) => segment.has_jobs_of(*uid),
        };
        // Long output is not moved into the job's record, but stays in `State::output`.
        let is_long = |job| state.output.get(job).map_or(0, JobOutput::quota_bytes) > 0;
        let has_long = || segment.ids.iter().any(is_long);
        if !may_have_selected || !(segment.output.is_some() || has_long()) {
            return Ok(None);
        }
        let (records, mut jobs) = (segment.read(fetch)?, Vec::new());
        for record in &records {
            let is_short = record.output.as_ref().map_or(0, JobOutput::weight) > 0;
            if self.selection.covers(record.id, record.user.uid)?
                && (is_short || is_long(record.id))
            {
                jobs.push(record.id);
            }
        }
        let jobs = JobIdSet::from_iter(jobs);
        let edit = state.history.plan_edit(number, &records, &jobs);
        let edit = edit.map(Box::new);
        Ok((!jobs.is_empty()).then_some(Command::DeleteOutput { jobs, edit }))
    }
}
