//! The names of the files to which a job's output goes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use banyan_api::view::{JobDetail, JobInfo};
use banyan_sched::pattern::{self, Fields, JobIdentity};
use banyan_sched::{JobKind, JobPath, JobSpec, Role, hostlist};
use bstr::{BStr, BString};

use crate::instances::Instances;

/// The most names that [`FileNames::all`] gives for one pattern.
const MAX_FILES: usize = 1 << 16;

/// Expands a job's patterns as its keepers do, as far as a client can know the values.
pub struct FileNames<'a> {
    job: &'a JobDetail,
    /// `None` for a job from a parent instance, and for a step whose job is not known.
    identity: Option<JobIdentity>,
    /// The nodes with which the latest attempt began. Empty until the job starts.
    nodes: Vec<String>,
}

/// The identity of the job that `instance` runs in, which that job's steps share. `None` for the outermost
/// instance, and if the job cannot be found.
pub async fn enclosing_identity(instances: &Instances, instance: &JobPath) -> Option<JobIdentity> {
    let (outer, job) = instance.split_last()?;
    let job = instances.enclosing_job(&outer, job).await.ok()?;
    outer.naming_jobs(|| own_identity(&job))
}

/// Whether a job inside another job shares the identity of that job.
pub fn is_step(spec: &JobSpec) -> bool {
    (spec.kind, spec.process.role) == (JobKind::Foreground, Role::Tasks)
}

fn own_identity(job: &JobDetail) -> Option<JobIdentity> {
    (job.spec.remote_origin.is_none()).then(|| identity(&job.info))
}

/// The values for the patterns of a job that is no step. Call this while ids are printed as those of the job's
/// instance.
pub fn identity(job: &JobInfo) -> JobIdentity {
    JobIdentity {
        id: job.id.to_string(),
        array: job.array.map(|(id, index)| (id.to_string(), index)),
        name: job.name.clone(),
        step: None,
        restarts: job.attempt.saturating_sub(1),
    }
}

impl<'a> FileNames<'a> {
    /// Call this while ids are printed as those of the job's instance. `enclosing` is that instance's
    /// [`enclosing_identity`], which only a step needs.
    pub fn new(job: &'a JobDetail, enclosing: Option<&JobIdentity>) -> Self {
        let identity = match is_step(&job.spec) && !job.info.id.is_outermost() {
            true => enclosing.map(|enclosing| JobIdentity {
                step: Some(job.info.id.step()),
                ..enclosing.clone()
            }),
            false => own_identity(job),
        };
        // A job that has shrunk since keeps the positions of its nodes.
        let start = job.events.iter().rfind(|event| event.event == "start");
        let nodelist = start.map_or(&job.info.nodelist, |event| &event.detail);
        let nodes = hostlist::expand(nodelist).unwrap_or_default();
        Self {
            job,
            identity,
            nodes,
        }
    }

    /// The absolute path for one of the job's patterns. A symbol stays in place if its value is not known yet,
    /// or differs between tasks.
    pub fn name(&self, pattern: &BString) -> PathBuf {
        let (nodes, tasks) = self.size();
        let unknown = [
            (self.nodes.is_empty() || nodes > 1, "N"),
            (nodes > 1, "n"),
            (tasks > 1, "t"),
        ];
        let unknown = unknown
            .into_iter()
            .filter_map(|(is_unknown, letter)| is_unknown.then_some(letter));
        self.expand(pattern.as_ref(), 0, 0, &String::from_iter(unknown))
    }

    /// The paths that the job's tasks may have written, by task or node. A client does not know where each
    /// task ran, so a pattern that names both gives every combination, and few of those files exist.
    pub fn all(&self, pattern: &BString) -> impl Iterator<Item = PathBuf> {
        let (nodes, tasks) = self.distinct(pattern);
        let pairs = (0..tasks).flat_map(move |task| (0..nodes).map(move |node| (node, task)));
        (pairs.take(MAX_FILES)).map(|(node, task)| self.expand(pattern.as_ref(), node, task, ""))
    }

    /// Whether [`Self::all`] leaves out some paths.
    pub fn has_too_many(&self, pattern: &BString) -> bool {
        let (nodes, tasks) = self.distinct(pattern);
        u64::from(nodes) * u64::from(tasks) > MAX_FILES as u64
    }

    /// How many nodes, and how many tasks, a pattern tells apart.
    fn distinct(&self, pattern: &BString) -> (u32, u32) {
        let (nodes, tasks) = self.size();
        let count = |letters, count| match pattern::has_symbol(pattern.as_ref(), letters) {
            true => count,
            false => 1,
        };
        (count("Nn", nodes), count("t", tasks))
    }

    /// How many nodes and tasks have files. The command of `batch` or `alloc` counts as the only task.
    fn size(&self) -> (u32, u32) {
        let info = &self.job.info;
        match self.job.spec.process.role {
            Role::Subinstance => (1, 1),
            _ => (info.nodes.max(self.nodes.len() as u32), info.tasks),
        }
    }

    fn expand(&self, pattern: &BStr, node_index: u32, task: u32, unknown: &str) -> PathBuf {
        let node = self.nodes.get(node_index as usize);
        let fields = Fields {
            job: &self.identity.clone().unwrap_or_default(),
            user: &self.job.info.user,
            node: &node
                .map(|name| hostlist::flattened(name))
                .unwrap_or_default(),
            node_index,
            task,
        };
        let of_job = if self.identity.is_none() {
            "AabJjsx"
        } else {
            ""
        };
        let name = pattern::expand_except(pattern, &fields, &format!("{unknown}{of_job}"));
        Path::new(OsStr::from_bytes(&self.job.spec.process.directory))
            .join(OsStr::from_bytes(&name))
    }
}

/// Replaces the patterns of a job's output and error files by their [names](FileNames::name), for showing
/// them. `enclosing` is as for [`FileNames::new`].
pub fn expand_file_names(job: &mut JobDetail, enclosing: Option<&JobIdentity>) {
    let (names, process) = (FileNames::new(job, enclosing), &job.spec.process);
    let name = |pattern: &BString| names.name(pattern).as_os_str().as_bytes().into();
    let [output, error] =
        [&process.output, &process.error].map(|pattern| pattern.as_ref().map(name));
    (job.spec.process.output, job.spec.process.error) = (output, error);
}
