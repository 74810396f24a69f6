//! Finds the instance that a command, or a job id on its command line, refers to.
//!
//! An id means the same job inside a `batch` or `alloc` job and outside it. Inside, a process has the sockets
//! of all instances around it. It reaches any other instance through a tunnel.

use std::ffi::{OsStr, OsString};

use banyan_api::Client;
use banyan_api::client::SOCKET_VARIABLE;
use banyan_api::message::JobFilter;
use banyan_api::view::JobDetail;
use banyan_protocol::slurm::has_offset;
use banyan_protocol::subinstance::{ENCLOSING_SOCKETS, JOB_ID};
use banyan_sched::{JobId, JobPath, JobSelector, Role, name_jobs_inside};

use crate::console;
use crate::failure::{Failure, Outcome};
use crate::job::{JobName, MAX_JOBS_PER_CALL, recorded_step};
use crate::slurm::has_foreign_variables;
use crate::subinstance::{self, EnclosingJob};

/// The instances that this process can address.
pub struct Instances {
    /// The sockets of the outermost instance, and then those of the instance inside each job of `enclosing`.
    sockets: Vec<OsString>,
    /// The job that this process runs in, or the root.
    enclosing: JobPath,
    /// See [`EnclosingJob::outermost_id`].
    outermost_id: JobId,
    /// The number of the first step of that job's current attempt.
    first_step: u64,
    /// The instance for a command that names no job.
    default: JobPath,
    /// Whether `--in` has chosen `default`, so that a job outside it must not be named.
    is_confined: bool,
    /// How to read the 19-digit `SLURM_JOB_ID` of this process's job, and those of the jobs beside it.
    id_offset: Option<IdOffset>,
    /// The child that `-M` has chosen. It is then the only instance, and `sockets` are those of its parent.
    child: Option<String>,
}

/// In an instance that runs inside a job, `SLURM_JOB_ID` is the job's id plus an offset.
struct IdOffset {
    instance: JobPath,
    offset: u64,
}

impl IdOffset {
    /// The offset of the instance that this process's job belongs to, if that has one.
    fn current() -> Option<Self> {
        let variable = |name| std::env::var(name).ok();
        let number =
            variable("SLURM_JOB_ID").filter(|id| has_offset(id) && !has_foreign_variables())?;
        let (instance, job) = variable(JOB_ID)?.parse::<JobPath>().ok()?.split_last()?;
        let offset = number.parse::<u64>().ok()?.checked_sub(job.id.0)?;
        Some(Self { instance, offset })
    }

    /// The full id of the job whose `path` begins with a `SLURM_JOB_ID` that has this offset.
    fn remove_from(&self, path: &JobPath) -> Option<JobPath> {
        let (first, inner) = path.jobs().split_first()?;
        let id = JobId(first.id.0.checked_sub(self.offset).filter(|&id| id > 0)?);
        let outer = self.instance.join(JobSelector { id, ..*first });
        Some(inner.iter().fold(outer, |path, &job| path.join(job)))
    }
}

/// A step whose instance is gone, as its job's log describes it.
pub struct RecordedStep {
    /// The job that the step ran in.
    pub instance: JobPath,
    /// What is known of the step. Its ids are those of `instance`.
    pub detail: JobDetail,
}

impl Instances {
    /// The instance at `socket`, or else at `$BANYAN_SOCKET`. If that is the subinstance that this process
    /// runs in, the instances around it are included.
    pub fn new(socket: Option<OsString>) -> Self {
        let id_offset = IdOffset::current().filter(|_| socket.is_none());
        let socket = socket.or_else(|| std::env::var_os(SOCKET_VARIABLE));
        let socket = socket.unwrap_or_default();
        let (mut sockets, mut enclosing, mut first_step) = (Vec::new(), JobPath::ROOT, 0);
        let mut outermost_id = JobId::default();
        if let Some(job) = EnclosingJob::current().filter(|_| subinstance::owns_socket(&socket))
            && let Some(list) = std::env::var_os(ENCLOSING_SOCKETS)
        {
            sockets.extend(std::env::split_paths(&list).map(OsString::from));
            (enclosing, outermost_id, first_step) = (job.path, job.outermost_id, job.first_step);
        }
        sockets.push(socket);
        Self {
            sockets,
            default: enclosing.clone(),
            id_offset: id_offset.filter(|own| enclosing.jobs().starts_with(own.instance.jobs())),
            enclosing,
            outermost_id,
            first_step,
            is_confined: false,
            child: None,
        }
    }

    /// Makes the instance around `job` the default. `job` is the one that this process runs in.
    pub fn around(job: EnclosingJob) -> Self {
        let instances = Self::new(None);
        match instances.enclosing.split_last() {
            Some((default, _)) => Self {
                default,
                ..instances
            },
            None => Self::new(Some(job.parent_socket)),
        }
    }

    /// Makes the instance inside `job` the default, and refuses the ids of all jobs outside it.
    pub fn confined_to(self, job: JobPath) -> Self {
        Self {
            default: job,
            is_confined: true,
            ..self
        }
    }

    /// Applies `-M`: if `child` is given, all commands and ids are for that child of the default instance.
    pub fn or_child(mut self, child: Option<String>) -> Self {
        if child.is_none() {
            return self;
        }
        let depth = self.default.jobs().len().min(self.sockets.len() - 1);
        Self {
            sockets: vec![self.sockets.swap_remove(depth)],
            enclosing: JobPath::ROOT,
            outermost_id: JobId::default(),
            first_step: 0,
            default: JobPath::ROOT,
            is_confined: false,
            id_offset: None,
            child,
        }
    }

    /// The job that this process runs in, or the root if there is none.
    pub fn enclosing(&self) -> &JobPath {
        &self.enclosing
    }

    /// The job inside which the default instance runs, or the root.
    pub fn default_job(&self) -> &JobPath {
        &self.default
    }

    /// Runs `command` with a client of the default instance.
    pub async fn in_default<T>(
        &self,
        command: impl AsyncFnOnce(Client) -> Outcome<T>,
    ) -> Outcome<T> {
        self.in_instance(&self.default, command).await
    }

    /// Runs `command` with a client of the instance inside `job`, or of the outermost instance for the root.
    /// Meanwhile ids are read and printed as those of that instance.
    pub async fn in_instance<T>(
        &self,
        job: &JobPath,
        command: impl AsyncFnOnce(Client) -> Outcome<T>,
    ) -> Outcome<T> {
        if let Some(child) = self.child.as_ref().filter(|_| !job.is_root()) {
            return Err(Failure::new(format!(
                "-M does not reach inside job {job} of {child}; run this command in the child itself"
            )));
        }
        let pairs = job.jobs().iter().zip(self.enclosing.jobs());
        let depth = pairs.take_while(|(one, other)| one == other).count();
        let sockets = &self.sockets[depth.min(self.sockets.len() - 1)];
        let earlier = name_jobs_inside(job.clone());
        let outcome = match depth == job.jobs().len() {
            true => command(self.child.iter().fold(client(sockets), Client::in_child)).await,
            false => {
                let run = async |socket: &OsStr| command(client(socket).patient()).await;
                subinstance::run_inside(sockets, job, depth, run).await
            }
        };
        name_jobs_inside(earlier);
        outcome
    }

    /// Replaces the ids that only Slurm's commands and variables have by those of the jobs that they stand for.
    /// Every id on a command line passes through this before it is routed.
    pub async fn resolve(&self, names: &mut [JobName]) {
        for name in names {
            self.remove_offset(name);
            // If the lookup fails, so does the command's own, which then says why.
            if name.is_first_step()
                && ![&self.enclosing, &self.default].contains(&&name.instance)
                && let Some((outer, named)) = name.instance.split_last()
                && let Ok(job) = self.enclosing_job(&outer, named).await
                && job.spec.process.role == Role::Tasks
            {
                *name = JobName::new(outer, named);
            }
        }
    }

    /// If `name` begins with a 19-digit `SLURM_JOB_ID`, replaces that by the job's full id.
    pub fn remove_offset(&self, name: &mut JobName) {
        let path = name.instance.join(name.id.into());
        let path = (self.id_offset.as_ref()).and_then(|offset| offset.remove_from(&path));
        if let Some((instance, job)) = path.and_then(|path| path.split_last()) {
            (name.instance, name.id) = (instance, job.id);
        }
    }

    /// Runs `command` once for each instance that `names` refer to, with the selectors for that instance.
    /// Without names it runs once, for the default instance. A failure does not keep the command from the
    /// other instances, and the one with the highest status is returned.
    pub async fn for_each(
        &self,
        names: Vec<JobName>,
        mut command: impl AsyncFnMut(Client, Vec<JobSelector>) -> Outcome,
    ) -> Outcome {
        let mut worst = Ok(());
        for (instance, mut names) in self.group(names)? {
            for name in &mut names {
                name.id = self.local_id(&instance, name.id);
            }
            let run = async |mut client: Client| {
                let (mut selectors, mut outcome) = (Vec::new(), Ok(()));
                for name in &names {
                    match expand_range(&mut client, name).await {
                        Ok(named) => selectors.extend(named),
                        Err(failure) => outcome = Failure::worse(outcome, Err(failure)),
                    }
                }
                match selectors.is_empty() && outcome.is_err() {
                    true => outcome,
                    false => Failure::worse(outcome, command(client, selectors).await),
                }
            };
            worst = Failure::worse(worst, self.in_instance(&instance, run).await);
        }
        worst
    }

    /// Like [`Self::for_each`], but runs `command` for at most [`MAX_JOBS_PER_CALL`] selectors at a time. A range
    /// of an array's members can stand for more than fit in a call.
    pub async fn for_each_batch(
        &self,
        names: Vec<JobName>,
        mut command: impl AsyncFnMut(&mut Client, Vec<JobSelector>) -> Outcome,
    ) -> Outcome {
        let run = async |mut client: Client, jobs: Vec<JobSelector>| {
            let (mut worst, none) = (Ok(()), jobs.is_empty().then_some(&jobs[..]));
            for batch in jobs.chunks(MAX_JOBS_PER_CALL).chain(none) {
                worst = Failure::worse(worst, command(&mut client, batch.to_vec()).await);
            }
            worst
        };
        self.for_each(names, run).await
    }

    /// Fails if `names` are those of several instances. `option` cannot work across instances.
    pub fn require_one(&self, names: &[JobName], option: &str) -> Outcome {
        match self.group(names.to_vec())?.len() {
            1 => Ok(()),
            _ => Err(Failure::usage(format!(
                "with {option}, all jobs must run inside the same job, or inside none"
            ))),
        }
    }

    /// Removes from `names` the steps of attempts that have ended, and returns what their jobs have recorded
    /// of them.
    pub async fn take_recorded(&self, names: &mut Vec<JobName>) -> Outcome<Vec<RecordedStep>> {
        let mut recorded = Vec::new();
        for (instance, mut group) in self.group(std::mem::take(names))? {
            let is_current =
                |name: &JobName| instance == self.enclosing && name.id.step() >= self.first_step;
            if let Some((outer, named)) = instance.split_last()
                && !group.iter().all(is_current)
            {
                let job = self.enclosing_job(&outer, named).await?;
                let first_current = job.steps.as_ref().map_or(0, |log| log.first_current);
                for name in group.extract_if(.., |name| name.id.step() < first_current) {
                    let steps = recorded_step(&job, &name)?.into_iter();
                    let instance = &instance;
                    recorded.extend(steps.map(|detail| RecordedStep {
                        instance: instance.clone(),
                        detail,
                    }));
                }
            }
            names.extend(group);
        }
        Ok(recorded)
    }

    /// Takes the `outcome` of a command for `names`, which were not recorded when it began. A job may end right
    /// after its step, and its tunnel then fails. In that case this returns the steps as they are recorded now.
    pub async fn or_recorded(
        &self,
        outcome: Outcome,
        mut names: Vec<JobName>,
    ) -> Outcome<Vec<RecordedStep>> {
        let Err(failure) = outcome else {
            return Ok(Vec::new());
        };
        match self.take_recorded(&mut names).await {
            Ok(recorded) if !recorded.is_empty() && names.is_empty() => Ok(recorded),
            _ => Err(failure),
        }
    }

    /// Looks up `job`, a job of `instance` as the path of an inner job names it.
    pub async fn enclosing_job(
        &self,
        instance: &JobPath,
        mut job: JobSelector,
    ) -> Outcome<JobDetail> {
        job.id = self.local_id(instance, job.id);
        let read = async |mut client: Client| Ok(client.job(job).await?);
        self.in_instance(instance, read).await
    }

    /// Sorts `names` by instance, in the order in which the instances first occur. Without names there is
    /// one empty group, for the default instance.
    pub fn group(&self, names: Vec<JobName>) -> Outcome<Vec<(JobPath, Vec<JobName>)>> {
        let mut groups: Vec<(JobPath, Vec<JobName>)> = Vec::new();
        for name in names {
            let path = name.instance.join(name.id.into());
            let default = &self.default;
            if self.is_confined && !name.instance.jobs().starts_with(default.jobs()) {
                return Err(Failure::usage(format!(
                    "{path} does not run inside job {default}, whose jobs are {default}.0, {default}.1 and so on"
                )));
            }
            match groups
                .iter_mut()
                .find(|(instance, _)| *instance == name.instance)
            {
                Some((_, group)) => group.push(name),
                None => groups.push((name.instance.clone(), vec![name])),
            }
        }
        if groups.is_empty() {
            groups.push((self.default.clone(), Vec::new()));
        }
        Ok(groups)
    }

    /// The id by which `instance` knows the job that the user calls `id`. The two differ only for the
    /// outermost job around this process, and only if a parent instance has delegated that job.
    pub fn local_id(&self, instance: &JobPath, id: JobId) -> JobId {
        match self.enclosing.jobs().first() {
            Some(outermost) if instance.is_root() && outermost.id == id => self.outermost_id,
            _ => id,
        }
    }
}

impl RecordedStep {
    /// Calls `describe`, while ids are printed as those of the step's instance.
    pub fn describe<T>(self, describe: impl FnOnce(JobDetail) -> T) -> T {
        self.instance.naming_jobs(|| describe(self.detail))
    }
}

/// A client of the agents at `sockets` that shows notices and progress on standard error.
fn client(sockets: &OsStr) -> Client {
    Client::new(sockets)
        .on_notice(console::warn)
        .on_waiting(console::show_progress)
}

/// The selectors for `name`. A range of an array's members stands for those that the array has.
async fn expand_range(client: &mut Client, name: &JobName) -> Outcome<Vec<JobSelector>> {
    if let Some(selector) = name.selector() {
        return Ok(vec![selector]);
    }
    let id = name.id;
    let members = client.jobs(&JobFilter::named([id.into()])).await?;
    let indices = members.iter().filter_map(|job| Some(job.array?.1));
    let named = indices.map(Some).filter(|&index| name.includes(index));
    let selectors = Vec::from_iter(named.map(|index| JobSelector { id, index }));
    match selectors.is_empty() {
        true => Err(Failure::new(format!(
            "job {id} has no member in that range"
        ))),
        false => Ok(selectors),
    }
}
