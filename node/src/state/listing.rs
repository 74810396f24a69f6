//! Finding jobs, in the table and in the history.

use std::ops::Range;
use std::sync::Arc;

use banyan_api::delta::Differing;
use banyan_api::message::{Error, ErrorKind, JobFilter, Page};
use banyan_api::view::{JobDetail, JobEvent, JobInfo, LogPage};
use banyan_sched::{Job, JobId, JobName, JobSpec, MAX_CONDITIONS, TimeLimit, User};
use banyan_store::Hash;

use super::events::{explain, is_private};
use super::logs::Log;
use super::reading::load;
use super::views::PAGE_BYTES;
use super::{Describer, Fetch, Ids, Outlook, Record, Stall, State, Volume};

/// A listing goes through the table by id, and then through the history, into which jobs move
/// meanwhile. There its place is this, plus a volume's number times `RECORDS`, plus a record's.
const HISTORY: u64 = 1 << 63;
const RECORDS: u64 = 1 << 16;
/// How many volumes one page reads at most.
const VOLUMES_PER_PAGE: usize = 8;

fn wants_ended(filter: &JobFilter) -> bool {
    let is_implied = !filter.named.is_empty() || filter.since.or(filter.until).is_some();
    match filter.states.is_empty() {
        true => filter.all || is_implied,
        false => filter.states.iter().any(|state| state.has_ended()),
    }
}

fn passes(filter: &JobFilter, job: &Job, spec: &JobSpec, user: &User) -> bool {
    fn any<T>(list: &[T], is_it: impl Fn(&T) -> bool) -> bool {
        list.is_empty() || list.iter().any(is_it)
    }
    let (state, times) = (job.state(), job.events.first().zip(job.events.last()));
    let is_in = |name: &String| match &job.grant {
        Some(grant) => grant.partition == *name,
        None => spec.partitions.contains(name),
    };
    (!state.has_ended() || wants_ended(filter))
        && any(&filter.states, |&it| it == state)
        && any(&filter.users, |it| user.is_called(it))
        && any(&filter.names, |it| *it == spec.name)
        && any(&filter.partitions, is_in)
        && times.is_some_and(|(&(first, _), &(last, _))| {
            filter.until.is_none_or(|until| first <= until)
                && filter
                    .since
                    .is_none_or(|since| !state.has_ended() || last >= since)
        })
}

/// Jobs that are on their way into a page.
#[derive(Default)]
struct Filling {
    items: Vec<JobInfo>,
    bytes: usize,
}

impl Filling {
    fn is_full(&self) -> bool {
        self.bytes >= PAGE_BYTES
    }

    fn push(&mut self, job: JobInfo) {
        self.bytes += job.bytes_after(self.items.last().unwrap_or(&JobInfo::default()));
        self.items.push(job);
    }

    fn until(self, next: Option<u64>) -> Page<JobInfo> {
        Page {
            items: self.items,
            next,
        }
    }
}

impl State {
    /// The ids that the name stands for.
    pub fn resolve(&self, name: JobName) -> Result<Range<u64>, Error> {
        self.jobs
            .resolve(&self.history, name)
            .ok_or_else(|| no_job(name))
    }

    /// The ids that the names stand for.
    pub fn find_ids(&self, names: &[JobName]) -> Result<Ids, Error> {
        names.iter().map(|&name| self.resolve(name)).collect()
    }

    /// Those of them that are in the table, in order.
    pub fn find_jobs(&self, names: &[JobName]) -> Result<Vec<JobId>, Error> {
        let ids = self.find_ids(names)?;
        let jobs = ids.ranges().flat_map(|ids| self.jobs.range(ids));
        Ok(jobs.map(|(id, _)| id).collect())
    }

    /// Whether any of them has left the queue with less time than `limit` would give it.
    pub fn would_extend(&self, names: &[JobName], limit: TimeLimit) -> bool {
        let (rules, ids) = (
            &self.settings.rules,
            self.find_jobs(names).unwrap_or_default(),
        );
        let jobs = ids.into_iter().filter_map(|id| Some(self.jobs.get(id)?.0));
        let mut grants = jobs
            .filter(|job| job.launch().is_some() || job.attempt().is_some())
            .flat_map(|job| &job.grant);
        grants.any(|grant| grant.is_extended_by(rules, limit))
    }

    /// The one job of that name.
    pub fn find_job(&self, name: JobName) -> Result<JobId, Error> {
        let id = JobId(self.resolve(name)?.start);
        if name.index.is_none() && id != name.id {
            return Err(Error::new(
                ErrorKind::IsArray,
                format!("{name} is an array; name one member, as {name}_INDEX"),
            ));
        }
        Ok(id)
    }

    pub(super) fn list_jobs(
        &self,
        filter: &JobFilter,
        from: u64,
        outlook: Outlook,
        fetch: Fetch,
    ) -> Result<Page<JobInfo>, Stall> {
        self.find_partitions(&filter.partitions)?;
        let named = (!filter.named.is_empty())
            .then(|| self.find_ids(&filter.named))
            .transpose()?;
        let (mut describer, mut page) = (Describer::new(self, outlook), Filling::default());
        let may_have = |volume: &Volume| {
            wants_ended(filter)
                && named
                    .as_ref()
                    .is_none_or(|named| volume.ids.count_common(named) > 0)
                && filter.since.is_none_or(|since| volume.last_end.0 >= since)
        };
        let first = from.saturating_sub(HISTORY) / RECORDS;
        let numbers = self.history.numbers().skip_while(|&number| number < first);
        let volumes =
            numbers.filter_map(|it| Some((HISTORY + it * RECORDS, self.history.volume(it)?)));
        let mut volumes = volumes.filter(|(_, volume)| may_have(volume));
        if from < HISTORY {
            let jobs: Box<dyn Iterator<Item = _>> = match &named {
                Some(named) => Box::new(
                    named
                        .ranges()
                        .flat_map(|it| self.jobs.range(it.start.max(from)..it.end)),
                ),
                None => Box::new(self.jobs.listed(from)),
            };
            for (id, job) in jobs {
                if page.is_full() {
                    return Ok(page.until(Some(id.0)));
                } else if let Some(of) = self.jobs.submitted(job)
                    && passes(filter, job, of.spec, of.user)
                {
                    page.push(describer.describe_as(id, job, of.spec, of.user));
                }
            }
            return Ok(page.until(volumes.next().map(|(place, _)| place)));
        }
        let due = Vec::from_iter(volumes.by_ref().take(VOLUMES_PER_PAGE));
        if due
            .iter()
            .filter(|(_, volume)| !volume.prefetch(fetch))
            .count()
            > 0
        {
            return Err(Stall::Coming);
        }
        for (start, volume) in due {
            for (
                place,
                Record {
                    id,
                    job,
                    spec,
                    user,
                    ..
                },
            ) in (start..).zip(volume.read(fetch)?)
            {
                if page.is_full() {
                    return Ok(page.until(Some(place)));
                } else if place >= from
                    && named.as_ref().is_none_or(|named| named.contains(id))
                    && passes(filter, &job, &spec, &user)
                {
                    page.push(describer.describe_as(id, &job, &spec, &user));
                }
            }
        }
        Ok(page.until(volumes.next().map(|(place, _)| place)))
    }

    /// The uid of a job's submitter.
    pub fn owner_of(&self, id: JobId, fetch: Fetch) -> Result<u32, Stall> {
        match self.jobs.get(id) {
            Some((_, of)) => Ok(of.user.uid),
            None => Ok(self.recall(id, fetch)?.user.uid),
        }
    }

    /// A copy of a job of the table, or its record from the history.
    fn recall(&self, id: JobId, fetch: Fetch) -> Result<Record, Stall> {
        let Some((job, of)) = self.jobs.get(id) else {
            return Ok(self
                .history
                .find(id, fetch)?
                .ok_or_else(|| no_job(id.into()))?);
        };
        let (job, spec, user) = (job.clone(), of.spec.clone(), of.user.clone());
        Ok(Record {
            id,
            job,
            spec,
            user,
            log: None,
        })
    }

    pub(super) fn show_job(
        &self,
        name: JobName,
        outlook: Outlook,
        fetch: Fetch,
    ) -> Result<JobDetail, Stall> {
        let Record {
            id,
            job,
            spec,
            user,
            log,
        } = self.recall(self.find_job(name)?, fetch)?;
        let events = job.events.iter().map(|(time, event)| {
            let (word, detail) = explain(event, job.state());
            let is_hidden = outlook.hides(&user) && is_private(event);
            JobEvent {
                time: *time,
                event: word.into(),
                detail: if is_hidden { String::new() } else { detail },
            }
        });
        let mut events = Vec::from_iter(events);
        if let Some(cut) = log.as_ref().or(self.logs.get(id)).and_then(Log::cut)
            && let Some(time) = cut.time()
        {
            let event = JobEvent {
                time,
                event: "output_cut".into(),
                detail: if outlook.hides(&user) {
                    String::new()
                } else {
                    cut.to_string()
                },
            };
            events.insert(
                events.partition_point(|earlier| earlier.time <= time),
                event,
            );
        }
        Ok(JobDetail {
            info: Describer::new(self, outlook).describe_as(id, &job, &spec, &user),
            uid: user.uid,
            spec: self.with_command(id, Arc::unwrap_or_clone(spec), fetch)?,
            dependency: self
                .jobs
                .dependency(&job, MAX_CONDITIONS)
                .map(|it| it.to_string()),
            begin: job.deferred.as_ref().and_then(|it| it.begin),
            throttle: self.jobs.get(id).and_then(|(_, of)| of.throttle()),
            events,
        })
    }

    /// A long command is stored only until its job ends. After that, its start stands for it.
    fn with_command(&self, id: JobId, mut spec: JobSpec, fetch: Fetch) -> Result<JobSpec, Stall> {
        match self.jobs.get(id) {
            Some((job, of)) if spec.process.stored.is_some() && !job.state().has_ended() => {
                (spec.process).restore_command(&load(Hash(of.environment.0), fetch)?)
            }
            _ => spec.process.show_start_of_command(),
        }
        Ok(spec)
    }

    /// A job's stored output from the byte `from` on, as far as suits one message and has no gap.
    pub fn read_output(&self, id: JobId, from: u64, fetch: Fetch) -> Result<LogPage, Stall> {
        let (spec, ended, log) = match self.jobs.get(id) {
            Some((job, of)) => (of.spec.clone(), job.state().has_ended(), None),
            None => self.recall(id, fetch).map(|it| (it.spec, true, it.log))?,
        };
        let page = Stall::unless_here(match log {
            Some(log) => log.read(from, fetch),
            None => self.logs.read(id, from, fetch),
        })?;
        let files = spec.process.output.iter().chain(&spec.process.error);
        Ok(LogPage {
            ended,
            label: spec.process.label,
            files: files.map(ToString::to_string).collect(),
            ..page
        })
    }
}

fn no_job(name: JobName) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no job {name}; `banyan jobs --all` lists them"),
    )
}
