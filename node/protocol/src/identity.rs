//! Which job an attempt's tasks belong to, in the terms of their variables and file names.

use banyan_sched::pattern::JobIdentity;
use banyan_sched::{JobId, JobKind, JobPath, Role, value_of};

use crate::subinstance::{self, JOB_ID, JOB_NAME};
use crate::{NodeContext, RunRequest};

impl RunRequest {
    /// Whether the attempt is a `run` or an `exec` inside a `batch` or `alloc` job. It then counts as a part
    /// of that job.
    pub fn is_step(&self, context: &NodeContext) -> bool {
        self.spec.process.role == Role::Tasks
            && matches!(self.spec.kind, JobKind::Foreground | JobKind::Exec)
            && !self.id_prefix(context).is_root()
    }

    /// The job as its user knows it.
    pub fn identity(&self, context: &NodeContext) -> JobIdentity {
        let job = self.origin_attempt.job;
        if self.is_step(context) {
            let text = |name| value_of(&context.allocation, name).map(ToString::to_string);
            let index = text("BANYAN_ARRAY_INDEX").and_then(|index| index.parse().ok());
            let attempt = text(subinstance::ATTEMPT).and_then(|number| number.parse().ok());
            return JobIdentity {
                id: text(JOB_ID).unwrap_or_default(),
                array: text("BANYAN_ARRAY_ID").zip(index),
                name: text(JOB_NAME).unwrap_or_default(),
                step: job.is_listed().then(|| job.step()),
                restarts: attempt.map_or(0, |number: u32| number.saturating_sub(1)),
            };
        }
        let prefix = self.id_prefix(context);
        let full_id = |id: JobId| prefix.join(id.into()).to_string();
        JobIdentity {
            id: full_id(job),
            array: self.array.map(|(id, index)| (full_id(id), index)),
            name: self.spec.name.replace('\0', ""),
            step: None,
            restarts: self.origin_attempt.number.saturating_sub(1),
        }
    }

    /// What begins the job's id at its origin. A job from a parent instance is no part of the enclosing job.
    fn id_prefix(&self, context: &NodeContext) -> JobPath {
        match self.spec.remote_origin.is_none() || self.spec.is_local_part() {
            true => subinstance::id_prefix(&context.allocation),
            false => JobPath::ROOT,
        }
    }
}
