//! Finding the stored output that a user wants deleted, one entry's worth at a time.

use banyan_api::message::{Error, ErrorKind};
use banyan_sched::{JobId, JobName};

use super::history::VolumeEdit;
use super::{Command, Fetch, Ids, Stall, State};
use crate::access::Caller;

/// The most jobs of the table in one entry.
const JOBS_PER_ENTRY: usize = 10_000;

/// A walk through the table and then through the history, into which jobs move meanwhile.
pub struct Deletion {
    selection: Selection,
    /// The next job of the table, until the table is done.
    next_job: Option<JobId>,
    next_volume: u64,
}

enum Selection {
    /// These jobs, which must be those of any `tenant`.
    Named {
        ids: Ids,
        tenant: Option<u32>,
    },
    User(u32),
}

impl Selection {
    fn covers(&self, job: JobId, owner: u32) -> Result<bool, Error> {
        match self {
            Self::User(uid) => Ok(owner == *uid),
            Self::Named { ids, .. } if !ids.contains(job) => Ok(false),
            Self::Named { tenant, .. } if tenant.is_none_or(|uid| uid == owner) => Ok(true),
            Self::Named { .. } => {
                let denial = format!("permission denied: job {job} is another user's");
                Err(Error::new(ErrorKind::Denied, denial))
            }
        }
    }
}

fn ids_of(jobs: &[JobId]) -> Ids {
    jobs.iter().map(|job| job.0..job.0 + 1).collect()
}

impl Deletion {
    /// See [`Await::DeleteOutput`](banyan_api::message::Await::DeleteOutput).
    pub fn new(
        state: &State,
        caller: &Caller,
        names: &[JobName],
        uid: Option<u32>,
    ) -> Result<Self, Error> {
        let selection = match names {
            [] => Selection::User(uid.unwrap_or(caller.user.uid)),
            _ => Selection::Named {
                ids: state.find_ids(names)?,
                tenant: caller.tenant(),
            },
        };
        // The members of an array have one owner.
        for &name in names {
            if let Some((id, job)) = state.jobs.range(state.resolve(name)?).next()
                && let Some(of) = state.jobs.submitted(job)
            {
                selection.covers(id, of.user.uid)?;
            }
        }
        Ok(Self {
            selection,
            next_job: Some(JobId(0)),
            next_volume: 0,
        })
    }

    /// The next entry, if any is left. It must have been applied before the next call.
    pub fn advance(&mut self, state: &State, fetch: Fetch) -> Result<Option<Command>, Stall> {
        if let Some(first) = self.next_job.take() {
            let jobs = self.in_table(state, first)?;
            if let Some(last) = jobs.last() {
                self.next_job = Some(JobId(last.0 + 1));
                let (jobs, edit) = (ids_of(&jobs), None);
                return Ok(Some(Command::DeleteOutput { jobs, edit }));
            }
        }
        let numbers = state.history.numbers();
        for number in self.next_volume.max(numbers.start)..numbers.end {
            // A volume is read again after its edit, which another may have overtaken.
            self.next_volume = number;
            if let Some(command) = self.in_volume(state, number, fetch)? {
                return Ok(Some(command));
            }
        }
        Ok(None)
    }

    /// The last entry was not taken.
    pub fn rewind(&mut self) {
        self.next_job = self.next_job.map(|_| JobId(0));
    }

    fn in_table(&self, state: &State, first: JobId) -> Result<Vec<JobId>, Error> {
        let mut jobs = Vec::new();
        for job in state.logs.jobs_from(first) {
            if jobs.len() == JOBS_PER_ENTRY {
                break;
            }
            if let Some((_, of)) = state.jobs.get(job)
                && self.selection.covers(job, of.user.uid)?
            {
                jobs.push(job);
            }
        }
        Ok(jobs)
    }

    fn in_volume(
        &self,
        state: &State,
        number: u64,
        fetch: Fetch,
    ) -> Result<Option<Command>, Stall> {
        let Some(volume) = state.history.volume(number) else {
            return Ok(None);
        };
        let is_concerned = match &self.selection {
            Selection::Named { ids, .. } => volume.ids.count_common(ids) > 0,
            Selection::User(uid) => volume.submitters.iter().any(|(other, _)| other == uid),
        };
        // A long log stays among those of the table.
        let is_long = |job| state.logs.get(job).is_some_and(|log| log.size() > 0);
        let has_long = || volume.ids.ranges().flatten().map(JobId).any(is_long);
        if !is_concerned || !(state.history.has_output(number) || has_long()) {
            return Ok(None);
        }
        let (records, mut jobs) = (volume.read(fetch)?, Vec::new());
        for record in &records {
            let is_short = record.log.as_ref().is_some_and(|log| log.weight() > 0);
            if self.selection.covers(record.id, record.user.uid)?
                && (is_short || is_long(record.id))
            {
                jobs.push(record.id);
            }
        }
        let jobs = ids_of(&jobs);
        let edit = state.history.edit(number, &records, &jobs).map(Box::new);
        Ok((!jobs.is_empty()).then_some(Command::DeleteOutput { jobs, edit }))
    }
}

impl State {
    pub(super) fn delete_output(&mut self, jobs: &Ids, edit: Option<Box<VolumeEdit>>) {
        (jobs.ranges().flatten()).for_each(|job| self.logs.delete(JobId(job)));
        if let Some(edit) = edit {
            (self.history).delete_output(jobs, *edit, &mut self.logs, &mut self.new_blobs);
        }
    }
}
