//! A job in Slurm's terms.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use banyan_api::report::{JobExtras, JobReport};
use banyan_api::view::JobInfo;
use banyan_sched::pattern::{self, Fields};
use banyan_sched::{
    Exit, FailureCause, GroupRole, JobId, JobKind, JobPath, JobState, Role, Timestamp, hostlist,
};

use super::states::{State, failure_code, wait_code};
use super::values::{self, Value};
use crate::job::{JobName, files};

/// One job, or the pending members of an array that share a row.
#[derive(Clone)]
pub struct Job {
    /// The job, or the first of the members.
    pub info: JobInfo,
    /// More about that job.
    pub extras: JobExtras,
    /// The job's instance.
    pub instance: Rc<JobPath>,
    /// When the job was listed.
    pub now: Timestamp,
    /// If this stands for several members: their indices, as in `0-5,9%2`.
    pub folded: Option<String>,
}

/// A job's place in a heterogeneous job.
pub struct HeterogeneousPlace {
    /// The id of the first component.
    pub primary: String,
    /// The job's position, from 0.
    pub offset: u16,
    /// The ids of all components, as in `7-9`.
    pub ids: String,
}

/// One of a job's standard streams.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Stream {
    Input,
    Output,
    Error,
}

impl Job {
    /// A job of `instance`, which was listed at `now`.
    pub fn new(report: JobReport, instance: &Rc<JobPath>, now: Timestamp) -> Self {
        let JobReport { mut info, extras } = report;
        // A prefilled job has been sent to a node, but still waits there for free cores. So does a job whose
        // victims have not left yet.
        if info.state == JobState::Starting && extras.wait.is_some() {
            (info.state, info.start_time, info.nodelist) = (JobState::Pending, None, String::new());
        }
        // Tools that read only the exit code must see that a job has failed. Slurm gives this signal to a job
        // whose files cannot be opened.
        const SIGNAL_OF_FAILED_LAUNCH: u8 = 53;
        if info.cause == Some(FailureCause::Launch)
            && info.exit.is_none_or(|exit| exit.status() == 0)
        {
            info.exit = Some(Exit::Signal(SIGNAL_OF_FAILED_LAUNCH));
        }
        Self {
            info,
            extras,
            instance: instance.clone(),
            now,
            folded: None,
        }
    }

    /// Whether `name` stands for this job, or for its array.
    pub fn has_name(&self, name: &JobName) -> bool {
        name.instance == *self.instance && name.names_job(self.info.id, self.info.array)
    }

    fn format_id(&self, id: JobId) -> String {
        match self.instance.is_root() {
            true => id.0.to_string(),
            false => self.instance.join(id.into()).to_string(),
        }
    }

    /// The id as `7`, `7+1`, `8_3` or `8_[0-5]`.
    pub fn id(&self) -> String {
        match (self.info.array, &self.folded) {
            (Some(_), Some(indices)) => format!("{}_[{indices}]", self.array_id()),
            (Some((_, index)), None) => format!("{}_{index}", self.array_id()),
            (None, _) => match self.component() {
                Some(own) => format!("{}+{}", own.primary, own.offset),
                None => self.raw_id(),
            },
        }
    }

    /// The job's place, if it is a component of a heterogeneous job.
    pub fn component(&self) -> Option<HeterogeneousPlace> {
        let role @ GroupRole::Component { offset, count } = self.info.group? else {
            return None;
        };
        let first = role.primary(self.info.id);
        let [primary, last] = [first, JobId(first.0 + u64::from(count.saturating_sub(1)))]
            .map(|id| self.format_id(id));
        let ids = format!("{primary}-{last}");
        Some(HeterogeneousPlace {
            primary,
            offset,
            ids,
        })
    }

    /// The job's own id, which a member of an array has too. For several members it is the array's.
    pub fn raw_id(&self) -> String {
        match self.folded {
            Some(_) => self.array_id(),
            None => self.format_id(self.info.id),
        }
    }

    /// The id of the job's array, or else the job's own.
    pub fn array_id(&self) -> String {
        self.format_id(self.info.array.map_or(self.info.id, |(array, _)| array))
    }

    /// The job's index or indices in its array.
    pub fn indices(&self) -> Option<String> {
        let index = || Some(self.info.array?.1.to_string());
        self.folded.clone().or_else(index)
    }

    /// The state, as `squeue` and `scontrol` give it.
    pub fn state(&self) -> State {
        match self.info.state {
            JobState::Starting => State::CONFIGURING,
            JobState::Running if self.extras.is_staging_out => State::STAGE_OUT,
            JobState::Running | JobState::Suspended if self.extras.is_stopping => State::COMPLETING,
            _ => self.recorded_state(),
        }
    }

    /// The state, as `sacct` gives it.
    pub fn recorded_state(&self) -> State {
        match self.info.state {
            JobState::Timeout if self.info.start_time.is_none() => State::DEADLINE,
            state => State::recorded(state, self.info.cause),
        }
    }

    /// The code for why the job is in its state.
    pub fn reason(&self) -> &'static str {
        let other = match self.recorded_state() {
            State::TIMEOUT => "TimeLimit",
            State::DEADLINE => "DeadLine",
            _ => "None",
        };
        let failure = self.info.cause.map(failure_code);
        self.extras.wait.map(wait_code).or(failure).unwrap_or(other)
    }

    /// Whether the job has a script, and so a step named `batch`.
    pub fn is_batch(&self) -> bool {
        self.extras.role == Role::Subinstance && self.is_background()
    }

    /// Whether the job is a step, which shares the identity of the job that it runs in.
    pub fn is_step(&self) -> bool {
        !self.instance.is_root() && !self.is_background() && self.extras.role == Role::Tasks
    }

    /// Whether the job runs without a client.
    pub fn is_background(&self) -> bool {
        matches!(self.extras.kind, JobKind::Background { .. })
    }

    /// Whether the job may be requeued.
    pub fn requeues(&self) -> bool {
        self.extras.kind == JobKind::Background { requeue: true }
    }

    /// The priority, within Slurm's range. There 0 means held, and any other job has at least 1.
    pub fn priority(&self) -> u32 {
        self.exact_priority()
            .map_or(0, |priority| priority.clamp(1, u32::MAX.into()) as u32)
    }

    /// The priority for a listing, which sorts as the queue does even beyond Slurm's range.
    pub fn priority_value(&self) -> Value<'static> {
        Value::ranked(
            self.exact_priority().unwrap_or(i64::MIN),
            self.priority().to_string(),
        )
    }

    /// Like [`Self::priority_value`], as a fraction of Slurm's highest priority.
    pub fn priority_fraction(&self) -> Value<'static> {
        let mut value = self.priority_value();
        value.text = format!("{:.14}", f64::from(self.priority()) / f64::from(u32::MAX)).into();
        value
    }

    fn exact_priority(&self) -> Option<i64> {
        (!self.info.is_held).then_some(self.info.priority.unwrap_or(0))
    }

    /// When the job started, or is expected to. For a job that ended unstarted, this is its end.
    pub fn start(&self) -> Option<Timestamp> {
        let info = &self.info;
        info.start_time.or(info.estimated_start).or(info.end_time)
    }

    /// When the job ended, or will reach its time limit or the end of its grace period.
    pub fn end(&self) -> Option<Timestamp> {
        let info = &self.info;
        let at_limit = || {
            Some(
                self.start()?
                    .after(info.time_limit?)
                    .after(info.suspended_time),
            )
        };
        let deadline = info.preemption.map(|preemption| preemption.deadline);
        info.end_time
            .or_else(|| at_limit().into_iter().chain(deadline).min())
    }

    /// How much longer the job may run. `None` is without end.
    pub fn time_left(&self) -> Option<Duration> {
        match self.info.preemption {
            Some(_) => self.info.time_left,
            None => Some(self.info.time_limit?.saturating_sub(self.elapsed())),
        }
    }

    /// How long the job had run when it was last suspended.
    pub fn elapsed_before_suspension(&self) -> Duration {
        let end = self.info.end_time.unwrap_or(self.now);
        match self.extras.suspend_time {
            Some(_) if self.info.state == JobState::Suspended => self.elapsed(),
            Some(resumed) => self.elapsed().saturating_sub(values::between(resumed, end)),
            None => Duration::ZERO,
        }
    }

    /// How long the job has run, without the time for which it was suspended.
    pub fn elapsed(&self) -> Duration {
        let end = self.info.end_time.unwrap_or(self.now);
        let start = self.info.start_time.unwrap_or(end);
        values::between(start.after(self.info.suspended_time), end)
    }

    /// How long the job has waited since `time`, until it started or ended.
    pub fn waited_since(&self, time: Timestamp) -> Duration {
        let info = &self.info;
        values::between(time, info.start_time.or(info.end_time).unwrap_or(self.now))
    }

    /// The node that runs the script or the first task.
    pub fn first_node(&self) -> Option<String> {
        hostlist::expand(&self.info.nodelist)
            .ok()?
            .into_iter()
            .next()
    }

    /// The conditions that the job still waits for, each marked as Slurm marks it.
    pub fn dependency(&self) -> Option<String> {
        let dependency = self.extras.dependency.as_ref()?;
        let marked = dependency
            .replace(',', "(unfulfilled),")
            .replace('?', "(unfulfilled)?");
        Some(marked + "(unfulfilled)")
    }

    /// The working directory. Like the other paths, it is `None` for another user's job.
    pub fn directory(&self) -> Option<&str> {
        Some(&self.extras.paths.as_ref()?.directory)
    }

    /// The job's program, or the path of its script unless that came from standard input or `--wrap`.
    pub fn command(&self) -> Option<String> {
        let paths = self.extras.paths.as_ref()?;
        match (&paths.submit_directory, &*paths.program) {
            (Some(_), "wrap" | "sbatch") => None,
            (Some(directory), script) => {
                Some(Path::new(directory).join(script).display().to_string())
            }
            (None, program) => Some(program.into()),
        }
    }

    /// The absolute name pattern of a stream's file. With `expands`, it is the name for the first task.
    pub fn file(&self, stream: Stream, expands: bool) -> Option<String> {
        let paths = self.extras.paths.as_ref()?;
        let pattern = match stream {
            Stream::Input => paths.input.as_deref().unwrap_or("/dev/null"),
            Stream::Output => paths.output.as_ref()?,
            Stream::Error => paths.error.as_ref().or(paths.output.as_ref())?,
        };
        let name = match expands {
            true => self.expanded(pattern),
            false => pattern.to_owned(),
        };
        Some(Path::new(&paths.directory).join(name).display().to_string())
    }

    fn expanded(&self, pattern: &str) -> String {
        let mut job = JobPath::clone(&self.instance).naming_jobs(|| files::identity(&self.info));
        if let Some((array, index)) = job.array.as_mut().filter(|_| self.folded.is_some()) {
            (job.id, *index) = (array.clone(), pattern::NO_INDEX);
        }
        let node = self.first_node().map(|node| hostlist::flattened(&node));
        let fields = Fields {
            job: &job,
            user: &self.info.user,
            node: node.as_deref().unwrap_or("%N"),
            node_index: 0,
            task: 0,
        };
        pattern::expand(pattern.into(), &fields).to_string()
    }
}
