//! The lines that tell a job's output why the job is stopped, or why it starts again.
//!
//! One node writes a line for the whole job. The exception is a lack of memory, which each node reports for
//! itself. A job with Slurm's variables also gets the words that tools look for in the output of a Slurm job.

use banyan_protocol::Notices;
use banyan_protocol::slurm::tasks::SlurmKind;
use banyan_sched::units::format_duration;
use banyan_sched::{EndCause, value_of};

use super::{Outputs, Run, RunPhase};
use crate::io::{Output, Spawn};

/// What a run needs to write its notices. It exists once the tasks have been started.
pub struct NoticeWriter {
    /// The rank whose standard error gets the lines.
    task: u32,
    /// The job's `SLURM_JOB_ID`, if it has one.
    slurm_id: Option<String>,
    /// The stop whose line waits for the time of day.
    pending: Option<(EndCause, String)>,
    has_announced_preemption: bool,
}

impl Run {
    pub(super) fn open_notices(&mut self, spawn: &Spawn) {
        self.notices = spawn.tasks.first().map(|task| NoticeWriter {
            task: task.rank,
            slurm_id: value_of(&spawn.environment, "SLURM_JOB_ID").map(ToString::to_string),
            pending: None,
            has_announced_preemption: false,
        });
        if self.position == 0
            && let Some(loss) = &self.request.notices.restart
        {
            self.write_notice(&format!("starts again: {loss}"), None);
        }
    }

    /// Takes the notices of a repeated run request. Call it before the request's desired state is applied.
    pub fn update_notices(&mut self, mut notices: Notices) {
        // A node stands in for one that has ended. If that one has ended at the time limit, it has written
        // the line already.
        if matches!(notices.stop, Some((EndCause::Timeout, _))) {
            notices.node = self.request.notices.node;
        }
        self.request.notices = notices;
    }

    /// Whether this node writes the lines for the whole job.
    fn is_in_charge(&self) -> bool {
        // A part of a job that spans instances may have stand-ins, but only one part has the first node.
        let has_first_node =
            (self.request.layout.nodes().next()).is_some_and(|node| !node.is_remote());
        match self.request.notices.node {
            Some(node) => node == self.context.node && has_first_node,
            None => self.position == 0,
        }
    }

    /// Writes the line for the start of a grace period. A node that takes charge later does not repeat it.
    pub(super) fn announce_preemption(&mut self) {
        if let Some((by, grace)) = self.request.notices.preemption
            && let Some(writer) = &mut self.notices
            && !std::mem::replace(&mut writer.has_announced_preemption, true)
            && self.is_in_charge()
        {
            let (job, grace) = (
                self.request.identity(&self.context).id,
                format_duration(grace),
            );
            self.write_line(&format!(
                "job {job} is preempted by job {by}, and will be stopped in {grace}"
            ));
        }
    }

    /// Begins to write the line for a stop, if that is this node's task. Call it before the tasks are stopped.
    pub(super) fn announce_stop(&mut self, cause: EndCause, reason: &str, out: &mut Outputs) {
        let what = match cause {
            EndCause::Cancelled
            | EndCause::Requeued
            | EndCause::Timeout
            | EndCause::NodeLost
            | EndCause::Preempted
            | EndCause::PreemptedForRequeue => {
                format!("is being stopped: {reason}")
            }
            // The node that ran out of memory has said so, and output that failed cannot take a line.
            EndCause::Memory | EndCause::Output => return,
            EndCause::Returned | EndCause::Dependency | EndCause::Spawn | EndCause::Mpi => return,
        };
        if self.is_in_charge()
            && !self.is_stopping()
            && let (RunPhase::Running(_), Some(writer)) = (&self.phase, &mut self.notices)
        {
            match writer.slurm_id {
                Some(_) => {
                    writer.pending = Some((cause, what));
                    out.push_back(Output::ReadClock(self.request.attempt));
                }
                None => self.write_notice(&what, None),
            }
        }
    }

    /// Whether a line has yet to be written.
    pub(super) fn awaits_clock(&self) -> bool {
        self.notices
            .as_ref()
            .is_some_and(|writer| writer.pending.is_some())
    }

    pub fn handle_local_time(&mut self, time: &str) {
        let Some((cause, what)) = self
            .notices
            .as_mut()
            .and_then(|writer| writer.pending.take())
        else {
            return;
        };
        let due_to = match cause {
            EndCause::Timeout => " DUE TO TIME LIMIT",
            EndCause::Requeued => " DUE TO JOB REQUEUE",
            EndCause::Preempted | EndCause::PreemptedForRequeue => " DUE TO PREEMPTION",
            EndCause::NodeLost => " DUE TO NODE FAILURE",
            _ => "",
        };
        let node = self.request.origin_node_name(&self.context.name);
        let for_tools = self.slurm_ids().map(|(job, step)| {
            let subject = step.map_or(format!("JOB {job}"), |step| format!("STEP {job}.{step}"));
            format!("*** {subject} ON {node} CANCELLED AT {time}{due_to} ***")
        });
        self.write_notice(&what, for_tools);
    }

    pub(super) fn announce_out_of_memory(&mut self, reason: &str) {
        let for_tools = self.slurm_ids().map(|(job, step)| {
            let step = step.map_or("batch".into(), |step| step.to_string());
            format!("(Detected 1 oom_kill event in StepId={job}.{step}, which exceeded its memory limit)")
        });
        self.write_notice(&format!("was killed: {reason}"), for_tools);
    }

    /// The job's id as Slurm's variables give it, and the number of a step.
    fn slurm_ids(&self) -> Option<(String, Option<u64>)> {
        let job = self.notices.as_ref()?.slurm_id.clone()?;
        let is_step = SlurmKind::of(&self.request, &self.context) == Some(SlurmKind::Step);
        Some((job, is_step.then(|| self.request.origin_attempt.job.step())))
    }

    /// Writes `job ID {what}`. A client says by itself why its job has ended, so it gets only a step's words
    /// for tools, which then land in the output of the step's job.
    fn write_notice(&mut self, what: &str, for_tools: Option<String>) {
        let job = self.request.identity(&self.context);
        let text = match (self.streams.is_stderr_for_client(), for_tools) {
            (true, Some(for_tools)) if job.step.is_some() => for_tools,
            (true, _) => return,
            (false, for_tools) => {
                let step = job.step.map(|step| format!(".{step}")).unwrap_or_default();
                let for_tools = for_tools.map(|text| format!(" {text}")).unwrap_or_default();
                format!("job {}{step} {what}{for_tools}", job.id)
            }
        };
        self.write_line(&text);
    }

    fn write_line(&mut self, text: &str) {
        let Some(&NoticeWriter { task, .. }) = self.notices.as_ref() else {
            return;
        };
        // A reason may come from another instance, and must not control the reader's terminal.
        let text = text.replace(char::is_control, " ");
        self.streams.insert_line(task, format!("banyan: {text}\n"));
    }
}
