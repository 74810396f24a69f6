//! Presents the instances around this process as one Slurm cluster.

use std::rc::Rc;

use banyan_api::Client;
use banyan_api::client::{Error, SOCKET_VARIABLE};
use banyan_api::message::{Change, ErrorKind, JobFilter, Request};
use banyan_api::report::Parts;
use banyan_jobspec::time_spec;
use banyan_protocol::subinstance::JOB_ID;
use banyan_sched::{JobId, JobPath, JobSelector, Timestamp};

use super::job::Job;
use super::syntax::complain;
use super::target::{StepName, Target};
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::job::{JobName, MAX_JOBS_PER_CALL};
use crate::subinstance::{self, EnclosingJob};

/// Slurm's `MinJobAge`: for how many seconds after its end `squeue` and `scontrol` still know a job.
pub const MIN_JOB_AGE_SECONDS: i64 = 300;
/// Slurm's text for a job that it does not know.
pub const INVALID_JOB: &str = "Invalid job id specified";
/// Slurm's text for a request that the user may not make.
const DENIED: &str = "Access/permission denied";

/// The instances that a command can address.
pub struct Cluster {
    /// All of them.
    pub instances: Instances,
    /// The one that stands for the cluster. Inside a job, it is the one in which `$SLURM_JOB_ID` is a job.
    home: JobPath,
    /// The job that this process runs in, unless it is a step. For a step, it is the step's job.
    own_job: Option<JobPath>,
}

impl Cluster {
    /// Reads this process's environment.
    pub fn current() -> Self {
        let own_job: Option<JobPath> = std::env::var(JOB_ID).ok().and_then(|id| id.parse().ok());
        let socket = std::env::var_os(SOCKET_VARIABLE).unwrap_or_default();
        let inner = Instances::new(None);
        let is_inner_job = |path: &JobPath| path.jobs().len() > inner.enclosing().jobs().len();
        let (home, instances) = match EnclosingJob::current() {
            Some(_)
                if !inner.enclosing().is_root() && own_job.as_ref().is_some_and(is_inner_job) =>
            {
                (inner.enclosing().clone(), inner)
            }
            Some(job) if subinstance::owns_socket(&socket) => {
                let around = inner
                    .enclosing()
                    .split_last()
                    .unwrap_or((JobPath::ROOT, job.id.into()));
                (around.0, Instances::around(job))
            }
            _ => (JobPath::ROOT, inner),
        };
        Self {
            instances,
            home,
            own_job,
        }
    }

    /// Runs `command` with a client of the cluster.
    pub async fn call<T>(
        &self,
        command: impl AsyncFnOnce(&mut Client) -> Result<T, Error>,
    ) -> Outcome<T> {
        self.call_in(&self.home, command).await
    }

    /// Runs `command` with a client of the instance inside `job`. The client says nothing while it waits for
    /// a leader, because tools take any line on standard error for a failure.
    pub async fn call_in<T>(
        &self,
        job: &JobPath,
        command: impl AsyncFnOnce(&mut Client) -> Result<T, Error>,
    ) -> Outcome<T> {
        let run = async |client: Client| {
            let mut client = client.on_notice(|_| {});
            // A job outlives the agent of its node, so its commands wait for that agent to return.
            if self.own_job.is_some() {
                client = client.patient();
            }
            command(&mut client).await.map_err(slurm_failure)
        };
        self.instances.in_instance(job, run).await
    }

    /// Asks the cluster to make `change`.
    pub async fn change(&self, change: Change) -> Outcome {
        let call = async |client: &mut Client| client.call(Request::Change(change)).await.map(drop);
        self.call(call).await
    }

    /// Makes a change to any number of jobs, in their order. `change` builds it for some of them.
    pub async fn change_jobs(
        &self,
        jobs: &[&Job],
        change: impl Fn(Vec<JobSelector>) -> Outcome<Change>,
    ) -> Outcome {
        for group in jobs.chunk_by(|one, other| one.instance == other.instance) {
            let send = async |client: &mut Client| {
                for chunk in group.chunks(MAX_JOBS_PER_CALL) {
                    // This runs while ids are read as those of the jobs' instance, as a dependency needs.
                    match change(chunk.iter().map(|job| job.info.id.into()).collect()) {
                        Ok(change) => client.call(Request::Change(change)).await?,
                        Err(failure) => return Ok(Err(failure)),
                    };
                }
                Ok(Ok(()))
            };
            self.call_in(&group[0].instance, send).await??;
        }
        Ok(())
    }

    /// Parses the id of a job or a step. An id such as `7.0` is a step, unless this process runs in a job
    /// beside it.
    pub fn target(&self, text: &str) -> Option<Target> {
        let (id, step) = match text.rsplit_once('.') {
            Some((id, "batch")) => (id, Some(StepName::Batch)),
            Some((id, "extern" | "interactive")) => (id, Some(StepName::Absent)),
            _ => (text, None),
        };
        let id = self.without_offset(id).unwrap_or(id.to_owned());
        let parse = |id: &str| {
            let mut groups = self.instances.group(vec![id.parse().ok()?]).ok()?;
            groups.pop()?.1.pop()
        };
        let name: JobName = parse(&id)?;
        let (mut job, step) =
            match self.home.jobs().starts_with(name.instance.jobs()) || step.is_some() {
                true => (name, step),
                false => (
                    parse(id.rsplit_once('.')?.0)?,
                    Some(StepName::Numbered(name)),
                ),
            };
        job.id = self.instances.local_id(&job.instance, job.id);
        let text = text.to_owned();
        Some(Target { text, job, step })
    }

    /// In an instance that runs inside a job, `SLURM_JOB_ID` is the job's id plus an offset. This replaces
    /// such a number at the start of `id` by the job's full id.
    fn without_offset(&self, id: &str) -> Option<String> {
        let own_id = self.own_job.as_ref()?.jobs().last()?.id;
        let own_number: u64 = std::env::var("SLURM_JOB_ID").ok()?.parse().ok()?;
        let offset = own_number.checked_sub(own_id.0)?;
        let (number, rest) = id.split_at(id.find(['_', '.']).unwrap_or(id.len()));
        let job = number.parse::<u64>().ok()?.checked_sub(offset)?;
        let is_offset = offset > u32::MAX.into() && job > 0;
        is_offset.then(|| format!("{}{rest}", self.home.join(JobId(job).into())))
    }

    /// The jobs that `targets` name, or without targets all jobs of the cluster, if they pass `filter`. They
    /// are sorted by instance and id, and unknown ids are left out.
    pub async fn jobs(
        &self,
        targets: &[Target],
        mut filter: JobFilter,
        parts: Parts,
    ) -> Outcome<Vec<Job>> {
        let names = Vec::from_iter(targets.iter().map(|target| target.job.clone()));
        let groups = match names.is_empty() {
            true => vec![(self.home.clone(), names)],
            false => self.instances.group(names)?,
        };
        let mut jobs = Vec::new();
        for (instance, names) in groups {
            let instance = Rc::new(instance);
            let all = names.is_empty().then_some(&names[..]);
            for names in names.chunks(MAX_JOBS_PER_CALL).chain(all) {
                let selector = |name: &JobName| name.selector().unwrap_or(name.id.into());
                filter.named = names.iter().map(selector).collect();
                let list = async |client: &mut Client| client.reports(&filter, parts).await;
                let (reports, now) = (self.call_in(&instance, list).await?, time_spec::now());
                let has_range = names.iter().any(|name| name.selector().is_none());
                let found = (reports.into_iter()).map(|report| Job::new(report, &instance, now));
                jobs.extend(
                    found.filter(|job| !has_range || names.iter().any(|name| job.has_name(name))),
                );
            }
        }
        if !targets.is_empty() {
            jobs.sort_by_cached_key(|job| (job.instance.to_string(), job.info.id));
            jobs.dedup_by(|a, b| a.info.id == b.info.id && a.instance == b.instance);
        }
        Ok(jobs)
    }
}

/// A filter for the jobs that Slurm's controller would still know.
pub fn recent_jobs() -> JobFilter {
    JobFilter {
        since: Some(Timestamp(
            time_spec::now().0 - MIN_JOB_AGE_SECONDS * 1_000_000,
        )),
        ..JobFilter::default()
    }
}

/// Begins an error's message with the words that tools look for.
fn slurm_failure(error: Error) -> Failure {
    let is_unreachable = matches!(
        error,
        Error::NoAgent { .. } | Error::Silence { .. } | Error::HungUp
    ) || error.kind() == Some(ErrorKind::Unavailable);
    Failure::new(match error.kind() {
        _ if is_unreachable => {
            format!("Unable to contact slurm controller (connect failure): {error}")
        }
        Some(ErrorKind::Denied) => {
            let reason = error.to_string();
            format!(
                "{DENIED}: {}",
                reason.trim_start_matches("permission denied: ")
            )
        }
        _ => error.to_string(),
    })
}

/// Whether a call has failed because the user may not make it.
pub fn is_denial(failure: &Failure) -> bool {
    (failure.message.as_ref()).is_some_and(|message| message.starts_with(DENIED))
}

/// Returns a function that reports a failure as Slurm does when its library's `function` fails.
pub fn failure_of(function: &str) -> impl Fn(Failure) -> Failure {
    move |failure| match &failure.message {
        Some(message) => complain(&format!("{function} error: {message}")),
        None => failure,
    }
}
