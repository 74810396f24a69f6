//! Looks up and lists jobs, both in the job table and in the history.

use std::ops::Range;
use std::sync::Arc;

use banyan_api::delta::Differing;
use banyan_api::message::{Error, ErrorKind, JobFilter, Page};
use banyan_api::report::{JobReport, Parts};
use banyan_api::view::{JobDetail, JobEvent, JobInfo, OutputPage};
use banyan_sched::{Inherited, Job, JobId, JobSelector, JobSpec, MAX_CONDITIONS, TimeLimit, User};
use banyan_store::{Hash, Lookup};
use bytes::Bytes;

use crate::blobs::load_blob;
use crate::event_text::{describe_event, is_private};
use crate::output::JobOutput;
use crate::pages::PAGE_BYTES;
use crate::report::JobReporter;
use crate::{
    BlobReadError, BlobResult, Fetch, HistorySegment, JobDescriber, JobIdSet, JobRecord, State,
    ViewContext,
};

/// A listing goes through the job table by id, and then through the history, so that it misses no job that
/// is archived meanwhile. In the table, the cursor is a job id. In the history, it is
/// `HISTORY_CURSOR_BASE + segment number × CURSORS_PER_SEGMENT + position of the record`.
const HISTORY_CURSOR_BASE: u64 = 1 << 63;
const CURSORS_PER_SEGMENT: u64 = 1 << 16;
/// The most history segments that are read for one page.
const SEGMENTS_PER_PAGE: usize = 8;

fn wants_ended(filter: &JobFilter) -> bool {
    let is_implied = !filter.named.is_empty() || filter.since.or(filter.until).is_some();
    match filter.states.is_empty() {
        true => filter.all || is_implied,
        false => filter.states.iter().any(|state| state.has_ended()),
    }
}

fn matches_filter(filter: &JobFilter, job: &Job, spec: &JobSpec, user: &User) -> bool {
    fn any<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
        list.is_empty() || list.iter().any(matches)
    }
    let (state, times) = (job.state(), job.events.first().zip(job.events.last()));
    let is_user = |name_or_uid: &String| user.matches_name_or_uid(name_or_uid);
    let is_in = |name: &String| match &job.allocation {
        Some(allocation) => allocation.partition == *name,
        None => spec.partitions.contains(name),
    };
    (!state.has_ended() || wants_ended(filter))
        && any(&filter.states, |&wanted| wanted == state)
        && any(&filter.users, is_user)
        && any(&filter.names, |name| *name == spec.name)
        && any(&filter.partitions, is_in)
        && times.is_some_and(|(&(first, _), &(last, _))| {
            filter.until.is_none_or(|until| first <= until)
                && (!state.has_ended() || filter.since.is_none_or(|since| last >= since))
        })
}

/// Collects the jobs of one page, and estimates its encoded size.
#[derive(Default)]
struct PageBuilder<T> {
    items: Vec<T>,
    bytes: usize,
}

impl<T: Differing> PageBuilder<T> {
    /// Adds the job if it fits or is the first, and returns whether it did.
    fn try_push(&mut self, job: T) -> bool {
        self.bytes += match self.items.last() {
            Some(before) => job.bytes_after(before),
            None => job.bytes_after(&T::default()),
        };
        let fits = self.bytes <= PAGE_BYTES || self.items.is_empty();
        self.items.extend(fits.then_some(job));
        fits
    }

    fn finish(self, next: Option<u64>) -> Page<T> {
        Page {
            items: self.items,
            next,
        }
    }
}

impl State {
    /// The job ids that a selector stands for: one job, or the members of an array.
    pub fn resolve(&self, name: JobSelector) -> Result<Range<u64>, Error> {
        let ids = self.jobs.resolve(&self.history, name);
        ids.ok_or_else(|| no_such_job(name))
    }

    /// All job ids that the selectors stand for.
    pub fn find_ids(&self, names: &[JobSelector]) -> Result<JobIdSet, Error> {
        names.iter().map(|&name| self.resolve(name)).collect()
    }

    /// The selected jobs that are still in the job table, in order of id.
    pub fn find_jobs(&self, names: &[JobSelector]) -> Result<Vec<JobId>, Error> {
        let selected = self.find_ids(names)?;
        let jobs = selected.ranges().flat_map(|ids| self.jobs.range(ids));
        Ok(jobs.map(|(id, _)| id).collect())
    }

    /// Whether `limit` would give more time to any selected job that is starting or running.
    pub(crate) fn would_extend(&self, names: &[JobSelector], limit: TimeLimit) -> bool {
        let ids = self.find_jobs(names).unwrap_or_default();
        let jobs = ids.into_iter().filter_map(|id| Some(self.jobs.get(id)?.0));
        let mut allocations = jobs
            .filter(|job| job.launch().is_some() || job.attempt().is_some())
            .flat_map(|job| &job.allocation);
        allocations.any(|allocation| allocation.is_extended_by(&self.settings.rules, limit))
    }

    /// The single job that a selector names. Fails with [`ErrorKind::IsArray`] if it names a whole array.
    pub fn find_job(&self, name: JobSelector) -> Result<JobId, Error> {
        let id = JobId(self.resolve(name)?.start);
        if name.index.is_none() && id != name.id {
            let message = format!("{name} is an array; name one member, as {name}_INDEX");
            return Err(Error::new(ErrorKind::IsArray, message));
        }
        Ok(id)
    }

    pub(crate) fn list_jobs(
        &self,
        filter: &JobFilter,
        from: u64,
        view_context: ViewContext,
        fetch: Fetch,
    ) -> BlobResult<Page<JobInfo>> {
        self.find_partitions(&filter.partitions)?;
        let named = (!filter.named.is_empty())
            .then(|| self.find_ids(&filter.named))
            .transpose()?;
        let mut describer = JobDescriber::new(self, view_context);
        self.page_of_jobs(
            filter,
            named.as_ref(),
            from,
            fetch,
            |id, job, spec, user| describer.describe_job(id, job, spec, user),
        )
    }

    pub(crate) fn report_jobs(
        &self,
        filter: &JobFilter,
        parts: Parts,
        from: u64,
        view_context: ViewContext,
        fetch: Fetch,
    ) -> BlobResult<Page<JobReport>> {
        let known =
            (filter.named.iter()).filter_map(|&name| self.jobs.resolve(&self.history, name));
        let named = (!filter.named.is_empty()).then(|| JobIdSet::from_iter(known));
        let mut reporter = JobReporter::new(self, view_context, parts);
        self.page_of_jobs(
            filter,
            named.as_ref(),
            from,
            fetch,
            |id, job, spec, user| reporter.report(id, job, spec, user),
        )
    }

    /// The page of a listing that starts at the cursor `from`. `named` are the ids of the filter's jobs.
    fn page_of_jobs<T: Differing>(
        &self,
        filter: &JobFilter,
        named: Option<&JobIdSet>,
        from: u64,
        fetch: Fetch,
        mut describe: impl FnMut(JobId, &Job, &Arc<JobSpec>, &User) -> T,
    ) -> BlobResult<Page<T>> {
        let mut page = PageBuilder::default();
        let uids = (wants_ended(filter) && !filter.users.is_empty())
            .then(|| self.history.uids_of(&filter.users));
        let may_have = |segment: &HistorySegment| {
            wants_ended(filter)
                && filter.since.is_none_or(|since| segment.last_end.0 >= since)
                && filter
                    .until
                    .is_none_or(|until| segment.first_submit <= until)
                && (uids.as_ref()).is_none_or(|uids| segment.may_have_jobs_of(uids))
                && named.is_none_or(|named| segment.ids.count_common(named) > 0)
        };
        let first = from.saturating_sub(HISTORY_CURSOR_BASE) / CURSORS_PER_SEGMENT;
        let segments = self.history.segments_from(first);
        let mut segments = segments
            .filter(|(_, segment)| may_have(segment))
            .map(|(number, segment)| (HISTORY_CURSOR_BASE + number * CURSORS_PER_SEGMENT, segment));
        if from < HISTORY_CURSOR_BASE {
            let jobs_in = |ids: Range<u64>| self.jobs.range(ids.start.max(from)..ids.end);
            let jobs: Box<dyn Iterator<Item = _>> = match named {
                Some(named) => Box::new(named.ranges().flat_map(jobs_in)),
                None => Box::new(self.jobs.listed(from)),
            };
            for (id, job) in jobs {
                if let Some(definition) = self.jobs.definition(job)
                    && matches_filter(filter, job, definition.spec, definition.user)
                    && !page.try_push(describe(id, job, definition.spec, definition.user))
                {
                    return Ok(page.finish(Some(id.0)));
                }
            }
            return Ok(page.finish(segments.next().map(|(cursor, _)| cursor)));
        }
        let to_read = Vec::from_iter(segments.by_ref().take(SEGMENTS_PER_PAGE));
        // Count the missing blobs rather than stop at the first one, so that all the fetches start at once.
        let pending = to_read
            .iter()
            .filter(|(_, segment)| matches!(segment.prefetch(fetch), Lookup::Pending));
        if pending.count() > 0 {
            return Err(BlobReadError::Pending);
        }
        for (start, segment) in to_read {
            for record in segment.read(fetch)? {
                let cursor = start + record.position as u64;
                let (job, spec, user) = (&record.job, &record.spec, &record.user);
                if cursor >= from
                    && named.is_none_or(|named| named.contains(record.id))
                    && matches_filter(filter, job, spec, user)
                    && !page.try_push(describe(record.id, job, spec, user))
                {
                    return Ok(page.finish(Some(cursor)));
                }
            }
        }
        Ok(page.finish(segments.next().map(|(cursor, _)| cursor)))
    }

    /// The uid of a job's submitter.
    pub fn owner_of(&self, id: JobId, fetch: Fetch) -> BlobResult<u32> {
        match self.uid_of(id) {
            Some(uid) => Ok(uid),
            None => Ok(self.load_record(id, fetch)?.user.uid),
        }
    }

    /// A job's record: copied from the job table, or else loaded from the history.
    fn load_record(&self, id: JobId, fetch: Fetch) -> BlobResult<JobRecord> {
        let Some((job, definition)) = self.jobs.get(id) else {
            let record = self.history.find(id, fetch)?;
            return Ok(record.ok_or_else(|| no_such_job(id.into()))?);
        };
        Ok(JobRecord {
            id,
            job: job.clone(),
            spec: definition.spec.clone(),
            user: definition.user.clone(),
            output: None,
            position: 0,
        })
    }

    pub(crate) fn show_job(
        &self,
        name: JobSelector,
        view_context: ViewContext,
        fetch: Fetch,
    ) -> BlobResult<JobDetail> {
        let record = self.load_record(self.find_job(name)?, fetch)?;
        let JobRecord { id, job, user, .. } = record;
        let is_hidden = view_context.hides_jobs_of(&user);
        let events = job.events.iter().map(|(time, event)| {
            let (word, detail) = describe_event(event, job.state());
            let is_hidden = is_hidden && is_private(event);
            JobEvent {
                time: *time,
                event: word.into(),
                detail: if is_hidden { String::new() } else { detail },
            }
        });
        let mut events = Vec::from_iter(events);
        let output = self.output.get(id).or(record.output.as_ref());
        if let Some(drop_reason) = output.and_then(JobOutput::drop_reason)
            && let Some(time) = drop_reason.time()
        {
            let detail = drop_reason.to_string();
            let event = JobEvent {
                time,
                event: "output_cut".into(),
                detail: if is_hidden { String::new() } else { detail },
            };
            let position = events.partition_point(|earlier| earlier.time <= time);
            events.insert(position, event);
        }
        let dependency = self.jobs.dependency(&job, MAX_CONDITIONS);
        let in_table = self.jobs.get(id);
        let mut describer = JobDescriber::new(self, view_context);
        let info = describer.describe_job(id, &job, &record.spec, &user);
        let membership = info.priority.and(record.spec.membership());
        let now = view_context.now.uptime;
        let deciding_level =
            membership.and_then(|own| self.jobs.deciding_level(own.association, now));
        Ok(JobDetail {
            deciding_level: deciding_level.map(Box::new),
            priority: describer.priority_factors(&info),
            info,
            uid: user.uid,
            spec: self.with_command(id, Arc::unwrap_or_clone(record.spec), fetch)?,
            dependency: dependency.map(|dependency| dependency.to_string()),
            begin: job.deferred.as_ref().and_then(|deferred| deferred.begin),
            throttle: in_table.and_then(|(_, definition)| definition.throttle()),
            events,
            steps: view_context.steps_of(&job, &user),
            cores: job.records.last().map_or(0, |record| record.cores),
        })
    }

    /// Puts a long command, which is stored in the environment's blob, back into `spec`. That blob is kept
    /// only until the job ends, so an ended job shows just the start of its command.
    pub(crate) fn with_command(
        &self,
        id: JobId,
        mut spec: JobSpec,
        fetch: Fetch,
    ) -> BlobResult<JobSpec> {
        let process = &mut spec.process;
        match self.jobs.get(id) {
            Some((job, definition)) if process.stored.is_some() && !job.state().has_ended() => {
                process.restore_command(&load_blob(Hash(definition.environment.0), fetch)?)
            }
            _ => process.show_command_preview(),
        }
        Ok(spec)
    }

    /// A job's script. It is in the environment's blob, which is kept only until the job ends.
    pub(crate) fn script(&self, name: JobSelector, fetch: Fetch) -> BlobResult<Option<Bytes>> {
        let found = self.jobs.get(self.find_job(name)?);
        let Some((_, definition)) = found.filter(|(job, _)| !job.state().has_ended()) else {
            let message = format!("job {name} has ended, and a script is stored only until then");
            return Err(Error::refused(message).into());
        };
        let inherited: Inherited = load_blob(Hash(definition.environment.0), fetch)?;
        Ok(inherited.script.map(|script| Vec::from(script).into()))
    }

    /// A job's stored output from the offset `from`, up to the next gap or as much as fits in one message.
    pub fn read_output(&self, id: JobId, from: u64, fetch: Fetch) -> BlobResult<OutputPage> {
        let (spec, ended, output) = match self.jobs.get(id) {
            Some((job, definition)) => (definition.spec.clone(), job.state().has_ended(), None),
            None => self
                .load_record(id, fetch)
                .map(|record| (record.spec, true, record.output))?,
        };
        let page = BlobReadError::check_lookup(match output {
            Some(output) if self.output.get(id).is_none() => output.read(from, fetch),
            _ => self.output.read(id, from, fetch),
        })?;
        let files = spec.process.output.iter().chain(&spec.process.error);
        Ok(OutputPage {
            ended,
            label: spec.process.label,
            files: files.map(ToString::to_string).collect(),
            ..page
        })
    }
}

fn no_such_job(name: JobSelector) -> Error {
    let message = format!("there is no job {name}; `banyan jobs --all` lists them");
    Error::new(ErrorKind::NotFound, message)
}
