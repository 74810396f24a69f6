//! Describes a job for a simulated instance, and turns the description into a real submission.

use std::time::Duration;

use banyan_sched::{
    Array, Condition, Deferral, Dependency, Inherited, JobId, JobKind, JobSpec, Milestone, Process,
    Resilience, ResourceRequest, Role, Sparse, StartLimits, Submission,
};
use bstr::BString;

use crate::event_queue::hostlist_of;
use crate::machine::{site_programs, true_wall_time};
use crate::{InstanceIndex, Node, Program, Sim, Time, Uid, private_text, secs};

/// The environment variables that give a simulated task's program, its `SubmissionTag` and the number of
/// cores that it holds.
pub(crate) const PROGRAM_VARIABLE: &str = "SIM_PROGRAM";
pub(crate) const TAG_VARIABLE: &str = "SIM_TAG";
pub(crate) const CORES_VARIABLE: &str = "SIM_CORES";

/// The partitions that [`Config::add_partitions`](crate::Config::add_partitions) adds. The jobs of this one preempt.
pub const URGENT_PARTITION: &str = "urgent";
/// The jobs of this partition share their cores.
pub const SHARED_PARTITION: &str = "shared";
pub(crate) const JOBS_PER_SHARED_CORE: u32 = 2;

/// Identifies a submission independently of the job id that the instance assigns. It is the index of the
/// submitting command, and is also used as the job's name.
pub(crate) type SubmissionTag = usize;

/// A job for a simulated user to submit, with [`Sim::submit`](crate::Sim::submit) or
/// [`Sim::run`](crate::Sim::run). The default is one background task that may be requeued.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// What each task does.
    pub program: Program,
    /// Whether the job is a background job, a foreground job or an exec.
    pub kind: JobKind,
    /// Whether the job counts as one from `batch`. Its one task stands for the whole subinstance.
    pub is_batch: bool,
    /// For a job from `batch`: how many further components it has. Each is like the first.
    pub components: usize,
    /// The resources that the job asks for.
    pub request: ResourceRequest,
    /// How long an attempt may run.
    pub time_limit: Option<Duration>,
    /// When the job must have ended. Such a job accepts any time limit down to a second.
    pub deadline: Option<Time>,
    /// The partition, if it is not the default.
    pub partition: Option<&'static str>,
    /// The account, if it is not the user's default.
    pub account: Option<&'static str>,
    /// The QOS, if it is not the default.
    pub qos: Option<&'static str>,
    /// How much to lower the job's priority.
    pub nice: i32,
    /// How the job handles node failures.
    pub resilience: Resilience,
    /// Whether the output goes to a file, on a file system that all nodes share.
    pub has_output_file: bool,
    /// The number of members, if the job is an array.
    pub array_size: Option<u32>,
    /// How many members of the array may run at once.
    pub throttle: Option<u32>,
    /// The job that must have ended first.
    pub dependency: Option<JobId>,
    /// The job of a child instance that must have ended first.
    pub child_dependency: Option<(InstanceIndex, JobId)>,
    /// Whether the job is submitted with a hold.
    pub is_held: bool,
    /// The value of `--mail-type`.
    pub mail_types: Option<&'static str>,
    /// The MiB of the job's burst buffer.
    pub buffer_size: Option<u64>,
    /// Bytes of filler arguments to add to the command.
    pub argument_bytes: usize,
    /// Bytes of filler variables to add to the few variables that every job has.
    pub environment_bytes: usize,
}

/// Filler strings whose lengths add up to `bytes`. They differ from those of every other submission.
fn padding(tag: SubmissionTag, bytes: usize) -> impl Iterator<Item = BString> {
    /// Linux rejects an argument or variable of more than 128 KiB.
    const PIECE_BYTES: usize = 100_000;
    (0..bytes).step_by(PIECE_BYTES).map(move |start| {
        let (unit, length) = (format!("{tag}+{start},"), PIECE_BYTES.min(bytes - start));
        let mut piece = unit.repeat(length.div_ceil(unit.len()));
        piece.truncate(length);
        piece.into()
    })
}

impl Job {
    /// A job that runs one task of `program`.
    pub fn of(program: Program) -> Self {
        Self {
            program,
            ..Self::default()
        }
    }

    /// Runs one task on each of these nodes.
    pub fn on(mut self, nodes: &[Node]) -> Self {
        self.request.hosts = Some(hostlist_of(nodes));
        self.across(nodes.len())
    }

    /// Runs one task on each of `count` nodes, which the scheduler chooses.
    pub fn across(mut self, count: usize) -> Self {
        self.request.nodes = Some(count as u32);
        self
    }

    /// Sends the output to the client, as `banyan run` does.
    pub fn in_foreground(mut self) -> Self {
        self.kind = JobKind::Foreground;
        self
    }

    /// Whether a client stays attached while the job runs, as for a foreground job or an exec.
    pub(crate) fn has_client(&self) -> bool {
        !matches!(self.kind, JobKind::Background { .. })
    }

    pub(crate) fn to_submission(&self, tag: SubmissionTag, user: Uid) -> Submission {
        let cores = match self.kind {
            JobKind::Exec => 0,
            _ => self.request.cpus_per_task,
        };
        let private = private_text(user);
        let mut command = vec![format!("task-{private}").into()];
        command.extend(padding(tag, self.argument_bytes));
        let process = Process {
            role: if self.is_batch {
                Role::Subinstance
            } else {
                Role::Tasks
            },
            command,
            directory: format!("/{private}").into(),
            output: self.has_output_file.then(|| "/%x-%j".into()),
            ..Process::default()
        };
        let mut environment = vec![
            (PROGRAM_VARIABLE.into(), self.program.to_variable()),
            (TAG_VARIABLE.into(), tag.to_string().into()),
            (CORES_VARIABLE.into(), cores.to_string().into()),
            ("SIM_PRIVATE".into(), private.into()),
        ];
        let is_fault_tolerant = self.program.fences.is_fault_tolerant;
        environment
            .extend(is_fault_tolerant.then(|| ("OMPI_MCA_mpi_ft_enable".into(), "1".into())));
        let names = (0..).map(|number| format!("SIM_FILLER_{number}").into());
        environment.extend(names.zip(padding(tag, self.environment_bytes)));
        let mut start_limits = Sparse::<StartLimits>::default();
        if let Some(deadline) = self.deadline {
            start_limits.deadline = Some(true_wall_time(deadline));
            start_limits.min_time = Some(secs(1));
        }
        let mut spec = JobSpec {
            mail: self
                .mail_types
                .map(|types| site_programs::mail_request(types, user)),
            burst_buffer: self
                .buffer_size
                .map(|size| site_programs::buffer_request(size, user)),
            ..JobSpec::default()
        };
        if self.account.or(self.qos).is_some() {
            spec.labels.account = self.account.map(Into::into);
            spec.labels.qos = self.qos.map(Into::into);
        }
        let in_child = self.child_dependency.map(|(child, job)| {
            let name = Sim::instance_name(child).try_into().expect("a valid name");
            Condition::InChild(name, Some(Milestone::Ended), job.into())
        });
        let local = (self.dependency).map(|job| Condition::Job(Milestone::Ended, job.into()));
        let conditions = Vec::from_iter(local.into_iter().chain(in_child));
        let spec = JobSpec {
            start_limits,
            name: tag.to_string(),
            partitions: self.partition.map(Into::into).into_iter().collect(),
            kind: self.kind,
            request: self.request.clone(),
            time_limit: self.time_limit.into(),
            nice: self.nice,
            resilience: self.resilience.clone(),
            process,
            ..spec
        };
        let component = |_| {
            let mut component = spec.clone();
            component.process.command.truncate(1);
            component
        };
        Submission {
            components: (0..self.components).map(component).collect(),
            spec,
            inherited: Inherited {
                environment,
                ..Inherited::default()
            },
            array: self.array_size.map(|members| {
                let mut array = Array::from_iter(0..members);
                array.throttle = self.throttle;
                array
            }),
            deferral: Deferral {
                dependency: (!conditions.is_empty()).then_some(Dependency {
                    is_any: false,
                    conditions,
                }),
                is_held: self.is_held,
                ..Deferral::default()
            },
            ..Submission::default()
        }
    }
}
