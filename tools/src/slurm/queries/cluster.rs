//! Presents the instances around this process as one Slurm cluster.

use std::rc::Rc;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::{Error, SOCKET_VARIABLE};
use banyan_api::message::{Change, ErrorKind, JobFilter, Request};
use banyan_api::report::Parts;
use banyan_jobspec::time_spec;
use banyan_protocol::subinstance::JOB_ID;
use banyan_sched::{GroupRole, JobId, JobPath, JobSelector, JobState, Timestamp};

use super::job::Job;
use super::syntax::complain;
use super::target::{StepName, Target, split_offset};
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::job::{JobName, MAX_JOBS_PER_CALL};
use crate::slurm::launch::refuse_foreign_id;
use crate::subinstance::{self, EnclosingJob};

/// Slurm's `MinJobAge`: for how many seconds after its end `squeue` and `scontrol` still know a job.
pub const MIN_JOB_AGE_SECONDS: i64 = 300;
/// Slurm's text for a job that it does not know.
pub const INVALID_JOB: &str = "Invalid job id specified";
/// Slurm's text for a request that the user may not make.
const DENIED: &str = "Access/permission denied";
/// How often a job is looked at while its nodes prepare.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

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

    /// The child of this name as the cluster, if there is a name.
    pub fn or_child(self, child: Option<&str>) -> Self {
        Self {
            instances: self.instances.or_child(child.map(String::from)),
            home: child.map_or(self.home, |_| JobPath::ROOT),
            own_job: self.own_job,
        }
    }

    /// Runs `command` with a client of the cluster.
    pub async fn call<T>(
        &self,
        command: impl AsyncFnOnce(&mut Client) -> Result<T, Error>,
    ) -> Outcome<T> {
        self.call_in(&self.home, command).await
    }

    /// Runs `command` with a client of the outermost instance, which has the accounts.
    pub async fn call_outermost<T>(
        &self,
        command: impl AsyncFnOnce(&mut Client) -> Result<T, Error>,
    ) -> Outcome<T> {
        self.call_in(&JobPath::ROOT, command).await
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

    /// Parses the ids of jobs or steps. `invalid` gives the failure for text that is no id.
    pub fn targets<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a str>,
        invalid: impl Fn(&str) -> Failure,
    ) -> Outcome<Vec<Target>> {
        let parse = |id| {
            refuse_foreign_id(id)?;
            self.target(id).ok_or_else(|| invalid(id))
        };
        ids.into_iter().map(parse).collect()
    }

    /// Like [`Self::targets`], for a command that takes jobs. An id such as `7.3` is a job, and no step of job 7,
    /// if it runs inside job 7 with an identity of its own.
    pub async fn job_targets<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a str>,
        invalid: impl Fn(&str) -> Failure,
    ) -> Outcome<Vec<Target>> {
        let mut targets = self.targets(ids, invalid)?;
        for target in &mut targets {
            if let Some(StepName::Numbered(name)) = &target.step
                && let Ok(jobs) = self.jobs_named(name).await
                && jobs.iter().any(|job| !job.is_step())
            {
                (target.job, target.step) = (name.clone(), None);
            }
        }
        Ok(targets)
    }

    /// An id such as `7.0` is a step, unless this process runs in a job beside it.
    fn target(&self, text: &str) -> Option<Target> {
        let (plain, offset) = split_offset(text)?;
        let (id, step) = match plain.rsplit_once('.') {
            Some((id, "batch")) => (id, Some(StepName::Batch)),
            Some((id, "extern" | "interactive")) => (id, Some(StepName::Absent)),
            _ => (&*plain, None),
        };
        let mut name: JobName = id.parse().ok()?;
        self.instances.remove_offset(&mut name);
        let is_job = self.home.jobs().starts_with(name.instance.jobs()) || step.is_some();
        let (mut job, step) = match name.instance.split_last().filter(|_| !is_job) {
            Some((outer, job)) => (JobName::new(outer, job), Some(StepName::Numbered(name))),
            None => (name, step),
        };
        job.id = self.instances.local_id(&job.instance, job.id);
        let text = text.to_owned();
        Some(Target {
            text,
            job,
            offset,
            step,
        })
    }

    /// The jobs that `name` stands for, whether or not they have ended.
    pub async fn jobs_named(&self, name: &JobName) -> Outcome<Vec<Job>> {
        self.list(vec![name.clone()], JobFilter::default(), Parts::default())
            .await
    }

    /// Waits while the nodes of `job` prepare, and returns the state that it then has.
    pub async fn state_after_start(&self, job: &Job) -> Outcome<JobState> {
        let name = JobName::new(JobPath::clone(&job.instance), job.info.id.into());
        let mut state = job.info.state;
        while state == JobState::Starting {
            tokio::time::sleep(POLL_INTERVAL).await;
            let job = self.jobs_named(&name).await?.pop();
            state = job.ok_or_else(|| Failure::new(INVALID_JOB))?.info.state;
        }
        Ok(state)
    }

    /// The jobs that `targets` name, or without targets all jobs of the cluster, if they pass `filter`. They
    /// are sorted by instance and id, and unknown ids are left out.
    pub async fn jobs(
        &self,
        targets: &[Target],
        filter: JobFilter,
        parts: Parts,
    ) -> Outcome<Vec<Job>> {
        let names = targets.iter().map(|target| target.job.clone());
        let mut jobs = self.list(names.collect(), filter, parts).await?;
        if targets.iter().any(|target| target.offset.is_some()) {
            jobs.retain(|job| targets.iter().any(|target| target.names(job)));
        }
        Ok(jobs)
    }

    /// Like [`Self::jobs`], but the plain id of a heterogeneous job stands for all of its components.
    pub async fn jobs_with_components(
        &self,
        targets: &[Target],
        filter: JobFilter,
        parts: Parts,
    ) -> Outcome<Vec<Job>> {
        let (mut jobs, mut others) = (self.jobs(targets, filter.clone(), parts).await?, Vec::new());
        for job in &jobs {
            let is_whole = |target: &Target| {
                target.offset.is_none() && target.step.is_none() && target.names(job)
            };
            if let Some(GroupRole::Component { offset: 0, count }) = job.info.group
                && targets.iter().any(is_whole)
            {
                let ids = (1..count).map(|offset| JobId(job.info.id.0 + u64::from(offset)));
                others.extend(ids.map(|id| JobName::new(JobPath::clone(&job.instance), id.into())));
            }
        }
        if !others.is_empty() {
            jobs.extend(self.list(others, filter, parts).await?);
            sort_and_dedup(&mut jobs);
        }
        Ok(jobs)
    }

    async fn list(
        &self,
        names: Vec<JobName>,
        mut filter: JobFilter,
        parts: Parts,
    ) -> Outcome<Vec<Job>> {
        let is_by_name = !names.is_empty();
        let groups = match is_by_name {
            true => self.instances.group(names)?,
            false => vec![(self.home.clone(), names)],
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
                jobs.reserve(reports.len());
                let found = (reports.into_iter()).map(|report| Job::new(report, &instance, now));
                jobs.extend(
                    found.filter(|job| !has_range || names.iter().any(|name| job.has_name(name))),
                );
            }
        }
        if is_by_name {
            sort_and_dedup(&mut jobs);
        }
        Ok(jobs)
    }
}

fn sort_and_dedup(jobs: &mut Vec<Job>) {
    jobs.sort_by_cached_key(|job| (job.instance.to_string(), job.info.id));
    jobs.dedup_by(|a, b| a.info.id == b.info.id && a.instance == b.instance);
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
