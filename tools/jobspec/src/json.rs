//! Jobs, and their changes of state, as JSON.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::view::{JobChange, JobDetail, JobInfo};
use banyan_sched::{
    Exit, FailureCause, GroupRole, JobId, JobKind, JobState, PriorityFactors, StepRecord, hostlist,
};
use bstr::BString;
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::options::{Job, OPTIONS, Show};
use crate::time_spec::unix_seconds;

/// A job's id: a number, or a string such as `"812.0"` for a job inside another job.
#[derive(Serialize)]
#[serde(untagged)]
pub enum IdJson {
    /// A job of an outermost instance.
    Outermost(JobId),
    /// Any other job.
    Inner(String),
}

impl From<JobId> for IdJson {
    fn from(id: JobId) -> Self {
        match id.is_outermost() {
            true => Self::Outermost(id),
            false => Self::Inner(id.to_string()),
        }
    }
}

/// A job in `jobs --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
pub struct JobJson {
    id: IdJson,
    name: String,
    user: String,
    partition: String,
    state: JobState,
    reason: Option<String>,
    cause: Option<FailureCause>,
    nodes: u32,
    ntasks: u32,
    nodelist: Vec<String>,
    exit_code: Option<u8>,
    signal: Option<u8>,
    attempt: u32,
    array_id: Option<IdJson>,
    array_index: Option<u32>,
    submit_time: f64,
    start_time: Option<f64>,
    end_time: Option<f64>,
    time_limit: Option<f64>,
    estimated_start: Option<f64>,
    priority: Option<i64>,
    held: bool,
    cpu_time: Option<f64>,
    peak_memory: Option<u64>,
    reservation: Option<String>,
    group: Option<GroupJson>,
    preemption: Option<PreemptionJson>,
    suspended_time: f64,
    #[serde(flatten, serialize_with = "as_object")]
    labels: Vec<(&'static str, Value)>,
}

/// A job's place in its group. Only a component of a heterogeneous job has an offset and a count.
#[derive(Serialize)]
struct GroupJson {
    primary: IdJson,
    offset: Option<u16>,
    count: Option<u16>,
}

impl GroupJson {
    fn new(id: JobId, role: GroupRole) -> Self {
        let (offset, count) = match role {
            GroupRole::Component { offset, count } => (Some(offset), Some(count)),
            GroupRole::Extension(_) => (None, None),
        };
        let primary = role.primary(id).into();
        Self {
            primary,
            offset,
            count,
        }
    }
}

#[derive(Serialize)]
struct PreemptionJson {
    by: IdJson,
    time: f64,
    deadline: f64,
}

impl JobJson {
    /// Converts `job`. Fails if its node list cannot be expanded.
    pub fn new(job: JobInfo) -> Result<Self, hostlist::Error> {
        let (exit_code, signal) = code_and_signal(job.exit);
        Ok(Self {
            id: job.id.into(),
            name: job.name,
            user: job.user,
            partition: job.partition,
            state: job.state,
            reason: job.reason,
            cause: job.cause,
            nodes: job.nodes,
            ntasks: job.tasks,
            nodelist: hostlist::expand(&job.nodelist)?,
            exit_code,
            signal,
            attempt: job.attempt,
            array_id: job.array.map(|(id, _)| id.into()),
            array_index: job.array.map(|(_, index)| index),
            submit_time: unix_seconds(job.submit_time),
            start_time: job.start_time.map(unix_seconds),
            end_time: job.end_time.map(unix_seconds),
            time_limit: job.time_limit.as_ref().map(Duration::as_secs_f64),
            estimated_start: job.estimated_start.map(unix_seconds),
            priority: job.priority,
            held: job.is_held,
            cpu_time: job.usage.map(|usage| usage.cpu_time().as_secs_f64()),
            peak_memory: job.usage.map(|usage| usage.peak_kib.saturating_mul(1024)),
            reservation: job.reservation,
            group: job.group.map(|role| GroupJson::new(job.id, role)),
            preemption: job.preemption.map(|preemption| PreemptionJson {
                by: preemption.by.into(),
                time: unix_seconds(preemption.time.wall),
                deadline: unix_seconds(preemption.deadline),
            }),
            suspended_time: job.suspended_time.as_secs_f64(),
            labels: Vec::from_iter(job.labels.entries().map(|(name, text)| (name, text.into()))),
        })
    }
}

/// A job in `show --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
pub struct DetailJson {
    #[serde(flatten)]
    job: JobJson,
    command: Vec<String>,
    chdir: String,
    #[serde(flatten, serialize_with = "as_object")]
    options: Vec<(&'static str, Value)>,
    dependency: Option<String>,
    begin: Option<f64>,
    throttle: Option<u32>,
    time_left: Option<f64>,
    priority_factors: Option<PriorityFactors>,
    requeue: bool,
    output: Option<String>,
    error: Option<String>,
    events: Vec<EventJson>,
    steps: Vec<StepJson>,
    step_totals: StepTotalsJson,
}

/// A step that has a record.
#[derive(Serialize)]
struct StepJson {
    #[serde(flatten)]
    job: JobJson,
    command: String,
}

/// The totals over all steps that have ended, whether or not they have a record.
#[derive(Serialize)]
struct StepTotalsJson {
    ended: u64,
    failed: u64,
    cpu_time: f64,
    peak_memory: u64,
}

impl StepJson {
    fn new(job: &JobInfo, step: StepRecord) -> Result<Self, hostlist::Error> {
        let mut info = job.step(&step);
        // The job's owner could have sent any text, which must not keep the job from being shown.
        let nodelist = hostlist::expand(&std::mem::take(&mut info.nodelist)).unwrap_or_default();
        let job = job.id.path().naming_jobs(|| JobJson::new(info))?;
        Ok(Self {
            job: JobJson { nodelist, ..job },
            command: step.command,
        })
    }
}

#[derive(Serialize)]
struct EventJson {
    time: f64,
    event: String,
    detail: String,
}

impl DetailJson {
    /// Converts `detail`. Fails if its node list cannot be expanded.
    pub fn new(detail: JobDetail) -> Result<Self, hostlist::Error> {
        let events = detail.events.into_iter().map(|event| EventJson {
            time: unix_seconds(event.time),
            event: event.event,
            detail: event.detail,
        });
        let submitted = Job {
            spec: detail.spec,
            ..Job::default()
        };
        let spec = &submitted.spec;
        // The reservation, and labels such as the comment, are left out of `options`: `JobJson` has keys for them.
        let has_key =
            |id| id == "reservation" || spec.labels.entries().iter().any(|&(name, _)| name == id);
        let shown =
            (OPTIONS.iter()).filter(|option| option.show != Show::NoRow && !has_key(option.id));
        let log = Arc::unwrap_or_clone(detail.steps.unwrap_or_default());
        let steps = (log.records.into_iter()).map(|step| StepJson::new(&detail.info, step));
        Ok(Self {
            steps: steps.collect::<Result<_, _>>()?,
            step_totals: StepTotalsJson {
                ended: log.ended,
                failed: log.failed,
                cpu_time: log.usage.cpu_time().as_secs_f64(),
                peak_memory: log.usage.peak_kib.saturating_mul(1024),
            },
            time_left: detail.info.time_left.as_ref().map(Duration::as_secs_f64),
            job: JobJson::new(detail.info)?,
            command: Vec::from_iter(spec.process.command.iter().map(BString::to_string)),
            chdir: spec.process.directory.to_string(),
            options: Vec::from_iter(shown.filter_map(|option| option.key_and_value(&submitted))),
            dependency: detail.dependency,
            begin: detail.begin.map(unix_seconds),
            throttle: detail.throttle,
            priority_factors: detail.priority,
            requeue: spec.kind == JobKind::Background { requeue: true },
            output: spec.process.output.as_ref().map(BString::to_string),
            error: spec.process.error.as_ref().map(BString::to_string),
            events: events.collect(),
        })
    }
}

/// Writes `entries` as an object, in their order.
fn as_object<S: Serializer>(entries: &[(&str, Value)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(key, value)| (key, value)))
}

/// A line of `jobs --follow --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
pub struct ChangeJson {
    cursor: u64,
    time: f64,
    id: IdJson,
    state: JobState,
    name: String,
    user: String,
    cause: Option<FailureCause>,
    exit_code: Option<u8>,
    signal: Option<u8>,
    attempt: u32,
    array_id: Option<IdJson>,
    array_index: Option<u32>,
}

impl From<JobChange> for ChangeJson {
    fn from(change: JobChange) -> Self {
        let (exit_code, signal) = code_and_signal(change.exit);
        Self {
            cursor: change.cursor,
            time: unix_seconds(change.time),
            id: change.id.into(),
            state: change.state,
            name: change.name,
            user: change.user,
            cause: change.cause,
            exit_code,
            signal,
            attempt: change.attempt,
            array_id: change.array.map(|(id, _)| id.into()),
            array_index: change.array.map(|(_, index)| index),
        }
    }
}

fn code_and_signal(exit: Option<Exit>) -> (Option<u8>, Option<u8>) {
    match exit {
        Some(Exit::Code(code)) => (Some(code), None),
        Some(Exit::Signal(signal)) => (None, Some(signal)),
        None => (None, None),
    }
}
