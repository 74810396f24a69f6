//! The steps of a job in Slurm's terms: its script, and the jobs in its log.

use std::rc::Rc;
use std::time::Duration;

use banyan_sched::{JobState, Role, StepRecord, Usage};

use super::job::Job;
use super::sizes::Tres;
use super::states::State;
use super::target::{StepName, Target};
use super::values;

/// One step.
#[derive(Clone)]
pub struct Step {
    /// The step's job.
    pub job: Rc<Job>,
    /// Whether this is the job's script. Its record then has no number.
    pub is_batch: bool,
    /// What is known of the step.
    pub record: StepRecord,
}

impl Step {
    /// The steps of `job`, with the script first. A job that runs its tasks directly has one step, as a job of
    /// `srun` has in Slurm.
    pub fn all_of(job: &Rc<Job>) -> Vec<Self> {
        let step = |is_batch, record| Self {
            job: job.clone(),
            is_batch,
            record,
        };
        let (info, log) = (&job.info, job.extras.steps.as_deref());
        let Some(began) = info.start_time else {
            return Vec::new();
        };
        let whole = StepRecord {
            name: info.name.clone(),
            nodes: info.nodes,
            nodelist: info.nodelist.clone(),
            tasks: info.tasks,
            cores: job.tres().cpus / job.cpus_in(1).max(1),
            submitted: began,
            began: Some(began),
            ended: info.end_time,
            suspended_seconds: info.suspended_time.as_secs() as u32,
            // The limit and the preemption are the job's. Its steps are cancelled.
            state: match info.state {
                JobState::Timeout | JobState::Preempted => JobState::Cancelled,
                state => state,
            },
            cause: info.cause,
            exit: info.exit,
            usage: info.usage.unwrap_or_default(),
            ..StepRecord::default()
        };
        if job.extras.role != Role::Subinstance {
            return vec![step(false, whole)];
        }
        // The log also has the steps of the job's other attempts.
        let requeued = job
            .extras
            .earlier_attempts
            .last()
            .and_then(|attempt| attempt.ended);
        let records = log.iter().flat_map(|log| &log.records);
        let records = records.filter(|record| Some(record.submitted) > requeued);
        let mut steps = Vec::from_iter(records.map(|record| step(false, record.clone())));
        let cpu_in_steps = match requeued {
            None => log.map_or(0, |log| log.usage.cpu_us),
            Some(_) => {
                (steps.iter()).fold(0, |sum, step| step.record.usage.cpu_us.saturating_add(sum))
            }
        };
        for step in steps
            .iter_mut()
            .filter(|step| step.record.state == JobState::Running)
        {
            if info.state == JobState::Suspended {
                step.record.state = JobState::Suspended;
            }
        }
        // A secondary runs no script.
        if job.is_batch()
            && info
                .group
                .is_none_or(|role| role.primary(info.id) == info.id)
        {
            let script = StepRecord {
                name: "batch".into(),
                nodes: 1,
                nodelist: job.first_node().unwrap_or_default(),
                tasks: 1,
                cores: whole.cores.div_ceil(info.nodes.max(1).into()),
                usage: Usage {
                    cpu_us: whole.usage.cpu_us.saturating_sub(cpu_in_steps),
                    ..whole.usage
                },
                ..whole
            };
            steps.insert(0, step(true, script));
        }
        steps
    }

    /// The steps of `job` that have not ended.
    pub fn active_in(job: Job) -> Vec<Self> {
        let mut steps = Self::all_of(&Rc::new(job));
        steps.retain(|step| !step.record.state.has_ended());
        steps
    }

    /// Whether `target` stands for this step, or for all steps of its job.
    pub fn is_in(&self, target: &Target) -> bool {
        self.job.has_name(&target.job)
            && match &target.step {
                None => true,
                Some(StepName::Batch) => self.is_batch,
                Some(StepName::Absent) => false,
                Some(StepName::Numbered(name)) => !self.is_batch && name.names_step(&self.record),
            }
    }

    /// The id as `7.0`, `7.batch` or `8_3.0`.
    pub fn id(&self) -> String {
        match self.record.array {
            Some((array, index)) => format!("{}.{array}_{index}", self.job.id()),
            None => format!("{}.{}", self.job.id(), self.number()),
        }
    }

    /// The part of the id after the dot, without any index.
    pub fn number(&self) -> String {
        match self.is_batch {
            true => "batch".into(),
            false => self.record.number.to_string(),
        }
    }

    /// The step's state.
    pub fn state(&self) -> State {
        State::recorded(self.record.state, self.record.cause)
    }

    /// How long the step has run.
    pub fn elapsed(&self) -> Duration {
        if self.is_batch || self.job.extras.role != Role::Subinstance {
            return self.job.elapsed();
        }
        let end = self.record.ended.unwrap_or(self.job.now);
        values::between(
            self.record.began.unwrap_or(end).after(self.suspended()),
            end,
        )
    }

    /// How long the step has been suspended with its job.
    pub fn suspended(&self) -> Duration {
        Duration::from_secs(self.record.suspended_seconds.into())
    }

    /// What the step holds. Only the script's memory and GPUs are known: it has the job's on one node.
    pub fn tres(&self) -> Tres {
        let job = self.job.tres();
        let divisor = match self.job.extras.role {
            Role::Subinstance => Some(job.nodes.max(1)).filter(|_| self.is_batch),
            _ => Some(1),
        };
        let part = |total: u64| divisor.map_or(0, |divisor| total.div_ceil(divisor));
        Tres {
            cpus: self.job.cpus_in(self.record.cores),
            memory_mib: part(job.memory_mib),
            nodes: self.record.nodes.into(),
            billing: 0,
            gpus: part(job.gpus),
        }
    }
}
