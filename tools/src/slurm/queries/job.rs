//! A job in Slurm's terms.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use banyan_api::report::{JobExtras, JobReport, WaitReason};
use banyan_api::view::JobInfo;
use banyan_sched::pattern::{self, Fields, JobIdentity};
use banyan_sched::{
    Exit, FailureCause, Gres, JobId, JobKind, JobPath, JobState, Memory, Per, Role, Sharing,
    Timestamp, hostlist,
};

use super::states::{State, failure_code, wait_code};
use super::values::{self, Tres};
use crate::job::JobName;

/// Slurm's priorities are unsigned, and 0 means held. This is the one that stands for Banyan's priority 0.
const MIDDLE_PRIORITY: i64 = 1 << 31;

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
        // A prefilled job has been sent to a node, but still waits there for free cores.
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
        name.instance == *self.instance
            && match self.info.array {
                Some((array, index)) if array == name.id => name.includes(Some(index)),
                _ => self.info.id == name.id && name.includes(None),
            }
    }

    fn format_id(&self, id: JobId) -> String {
        match self.instance.is_root() {
            true => id.0.to_string(),
            false => self.instance.join(id.into()).to_string(),
        }
    }

    /// The id as `7`, `8_3` or `8_[0-5]`.
    pub fn id(&self) -> String {
        match (self.info.array, &self.folded) {
            (Some(_), Some(indices)) => format!("{}_[{indices}]", self.array_id()),
            (Some((_, index)), None) => format!("{}_{index}", self.array_id()),
            (None, _) => self.raw_id(),
        }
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
            JobState::Running if self.extras.is_stopping => State::COMPLETING,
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

    /// Whether the job runs without a client.
    pub fn is_background(&self) -> bool {
        matches!(self.extras.kind, JobKind::Background { .. })
    }

    /// Whether the job may be requeued.
    pub fn requeues(&self) -> bool {
        self.extras.kind == JobKind::Background { requeue: true }
    }

    /// The priority, on Slurm's scale.
    pub fn priority(&self) -> u32 {
        let priority = MIDDLE_PRIORITY.saturating_add(self.info.priority.unwrap_or(0));
        match self.info.is_held {
            true => 0,
            false => priority.clamp(1, u32::MAX.into()) as u32,
        }
    }

    /// When the job started, or is expected to. For a job that ended unstarted, this is its end.
    pub fn start(&self) -> Option<Timestamp> {
        let info = &self.info;
        info.start_time.or(info.estimated_start).or(info.end_time)
    }

    /// When the job ended, or will reach its time limit.
    pub fn end(&self) -> Option<Timestamp> {
        let at_limit = || Some(self.start()?.after(self.info.time_limit?));
        self.info.end_time.or_else(at_limit)
    }

    /// How long the job has run.
    pub fn elapsed(&self) -> Duration {
        let end = self.info.end_time.unwrap_or(self.now);
        values::between(self.info.start_time.unwrap_or(end), end)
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

    /// How many CPUs the job counts in `cores`.
    pub fn cpus_in(&self, cores: u64) -> u64 {
        cores.saturating_mul(self.extras.request.threads_per_core.unwrap_or(1).into())
    }

    /// The fewest CPUs that the job needs on a node.
    pub fn min_cpus(&self) -> u64 {
        let request = &self.extras.request;
        let for_tasks =
            u64::from(request.cpus_per_task) * u64::from(request.tasks_per_node.unwrap_or(1));
        for_tasks.max(request.refinements.min_cpus.unwrap_or(0).into())
    }

    /// What the job asks for. If its memory depends on the nodes, that is known only once it has them.
    pub fn requested(&self) -> Tres {
        let (request, nodes) = (&self.extras.request, u64::from(self.info.nodes));
        let tasks = u64::from(self.info.tasks);
        let gpus = request.gpus.as_ref().map_or(0, |gpus| {
            u64::from(gpus.count)
                * match gpus.per {
                    Per::Job => 1,
                    Per::Node => nodes,
                    Per::Task => tasks,
                }
        });
        let refinements = &request.refinements;
        let counted_tasks = if refinements.overcommits {
            nodes
        } else {
            tasks
        };
        let cpus = (counted_tasks * u64::from(request.cpus_per_task))
            .max(nodes * u64::from(refinements.min_cpus.unwrap_or(1)))
            .max(gpus.saturating_mul(refinements.cpus_per_gpu.unwrap_or(0).into()));
        let memory_mib = match request.memory {
            Memory::Proportional if gpus > 0 && refinements.memory_per_gpu.is_some() => {
                gpus.saturating_mul(refinements.memory_per_gpu.unwrap_or(0))
            }
            Memory::PerNode(size) => size.saturating_mul(nodes),
            Memory::PerCpu(size) => size.saturating_mul(cpus),
            Memory::Proportional | Memory::All => {
                self.extras.held.map_or(0, |held| held.memory_mib)
            }
        };
        Tres {
            cpus,
            memory_mib,
            nodes,
            billing: cpus,
            gpus,
        }
    }

    /// What the job was given, if it has started.
    pub fn allocated(&self) -> Option<Tres> {
        self.info.start_time?;
        Some(self.extras.held.map_or_else(
            || self.requested(),
            |held| Tres {
                cpus: self.cpus_in(held.cores),
                memory_mib: held.memory_mib,
                nodes: self.info.nodes.into(),
                billing: self.cpus_in(held.cores),
                gpus: held.gpus,
            },
        ))
    }

    /// What the job was given, or else what it asks for.
    pub fn tres(&self) -> Tres {
        self.allocated().unwrap_or_else(|| self.requested())
    }

    /// The MiB that the job asks for, for each CPU or on each node.
    pub fn min_memory(&self) -> u64 {
        match self.extras.request.memory {
            Memory::PerNode(size) | Memory::PerCpu(size) => size,
            Memory::Proportional => self.requested().memory_mib / u64::from(self.info.nodes.max(1)),
            Memory::All => 0,
        }
    }

    /// The generic resources that the job asks for in total, on each node or for each task.
    pub fn gres_per(&self, per: Per) -> Option<String> {
        let request = &self.extras.request;
        let gpus = request
            .gpus
            .iter()
            .filter(|gpus| gpus.per == per)
            .map(|gpus| Gres {
                name: "gpu".into(),
                model: gpus.model.clone(),
                count: gpus.count.into(),
            });
        let others = request.gres.iter().filter(|_| per == Per::Node).cloned();
        let format = |gres| format!("gres/{}", banyan_jobspec::gres::format(&[gres]));
        let items = Vec::from_iter(gpus.chain(others).map(format));
        (!items.is_empty()).then(|| items.join(","))
    }

    /// The licences that the job asks for.
    pub fn licenses(&self) -> Option<String> {
        let licenses = &self.extras.request.licenses;
        (!licenses.is_empty()).then(|| banyan_jobspec::gres::format(licenses))
    }

    /// The value of `Exclusive`.
    pub fn exclusive(&self) -> &'static str {
        match self.extras.request.sharing {
            Sharing::Exclusive => "NODE",
            _ if self.extras.request.refinements.owner.is_some() => "USER",
            _ => "NO",
        }
    }

    /// The value of `OverSubscribe`.
    pub fn oversubscribe(&self) -> &'static str {
        match self.exclusive() {
            "NODE" => "NO",
            "NO" => "OK",
            user => user,
        }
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
        // Slurm's number for an index that is not set.
        const NO_INDEX: u32 = u32::MAX - 1;
        let index = |(_, index)| {
            if self.folded.is_some() {
                NO_INDEX
            } else {
                index
            }
        };
        let job = JobIdentity {
            id: self.raw_id(),
            array: self.info.array.map(|array| (self.array_id(), index(array))),
            name: self.info.name.clone(),
            step: None,
            restarts: self.info.attempt.saturating_sub(1),
        };
        let fields = Fields {
            job: &job,
            user: &self.info.user,
            node: &self.first_node().unwrap_or("%N".into()),
            node_index: 0,
            task: 0,
        };
        pattern::expand(pattern.into(), &fields).to_string()
    }
}

/// The jobs that `name` stands for, among `jobs` as [`Cluster::jobs`](super::cluster::Cluster::jobs) sorts
/// them. It is quick enough to be called for each of many names.
pub fn named<'a>(jobs: &'a [Job], name: &JobName) -> Vec<&'a Job> {
    let instance = name.instance.to_string();
    let jobs = &jobs[jobs.partition_point(|job| {
        (job.instance.to_string(), job.info.id) < (instance.clone(), name.id)
    })..];
    // The ids of an array's members follow the array's own id, in the order of their indices.
    let belongs = |job: &Job| {
        *job.instance == name.instance
            && (job.info.id == name.id || job.info.array.is_some_and(|(array, _)| array == name.id))
    };
    let mut jobs = &jobs[..jobs.partition_point(belongs)];
    if let Some(index) = name.selector().and_then(|selector| selector.index) {
        let is_before = |job: &Job| job.info.array.is_some_and(|(_, other)| other < index);
        jobs = &jobs[jobs.partition_point(is_before)..];
        jobs = &jobs[..jobs.len().min(1)];
    }
    jobs.iter().filter(|job| job.has_name(name)).collect()
}

/// Joins the members of each array that have never started, and wait alike, into one job. `are_whole` says
/// that the arrays were not selected member by member.
pub fn fold(jobs: Vec<Job>, are_whole: bool) -> Vec<Job> {
    let (mut rows, mut groups) = (Vec::<Job>::with_capacity(jobs.len()), BTreeMap::new());
    for job in jobs {
        let is_new = job.info.state == JobState::Pending && job.info.attempt == 1;
        let Some((array, index)) = job.info.array.filter(|_| is_new) else {
            rows.push(job);
            continue;
        };
        // Only the first member can be at the head of the queue.
        let wait = job.extras.wait.filter(|&wait| wait != WaitReason::Priority);
        let wait = wait_code(wait.unwrap_or(WaitReason::Resources));
        let key = (Rc::as_ptr(&job.instance), array, job.extras.update_id, wait);
        let (_, indices) = groups.entry(key).or_insert_with(|| {
            rows.push(job);
            (rows.len() - 1, Vec::new())
        });
        indices.push(index);
    }
    for (position, indices) in groups.into_values() {
        let job = &mut rows[position];
        if indices.len() > 1 || (are_whole && job.extras.update_id == 0) {
            let throttle = job.extras.throttle.filter(|_| are_whole);
            job.folded = Some(values::indices(&indices, throttle));
        }
    }
    rows
}
