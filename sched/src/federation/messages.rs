//! The messages that a parent and a child instance exchange about delegated jobs.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Array, DelegationId, EndCause, EnvironmentId, Event, JobReason, JobSpec, NamedLayout,
    ProbeAnswer, ProbeId, ProbeRequest, ShareEnd, Signal, StepLog, Usage, User,
};

/// A message about jobs between a parent and a child. Messages arrive exactly once, and in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobMessage {
    /// From the parent: queue these jobs.
    #[serde(rename = "Lend")]
    Delegate(Box<DelegationRequest>),
    /// From the parent: do something with jobs that were delegated earlier.
    #[serde(rename = "Down")]
    Command(JobBatch<JobCommand>),
    /// From the child: what has happened to delegated jobs.
    #[serde(rename = "Up")]
    Report(JobBatch<JobReport>),
    /// From the parent: answer once this condition on one of your jobs is decided.
    Probe(ProbeId, ProbeRequest),
    /// From the parent: answer the probe now, as no job waits for it any more.
    WithdrawProbe(ProbeId),
    /// From the child: the one answer to a probe.
    ProbeAnswer(ProbeId, ProbeAnswer),
}

impl JobMessage {
    /// Converts the message's reason, if it has one, to plain text. Instances exchange only text, as their
    /// releases may differ.
    pub fn word_reason(&mut self) {
        let reason = match self {
            Self::Command(JobBatch {
                payload: JobCommand::Stop(_, reason),
                ..
            }) => Some(reason),
            Self::Delegate(_) | Self::Command(_) => None,
            Self::Probe(..) | Self::WithdrawProbe(_) | Self::ProbeAnswer(..) => None,
            Self::Report(batch) => match &mut batch.payload {
                JobReport::Placed(_) => None,
                JobReport::Event(event) => event.reason_mut(),
                JobReport::Stopping(end) | JobReport::Ended(end) => {
                    end.end_cause.as_mut().map(|(_, reason)| reason)
                }
                JobReport::Requeue { reason, .. } => Some(reason),
                JobReport::Returned(refusal) => refusal.as_mut(),
            },
        };
        if let Some(reason) = reason {
            *reason = reason.to_string().into();
        }
    }
}

/// The jobs that a parent asks a child to queue, in a [`JobMessage::Delegate`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DelegationRequest {
    /// The jobs' spec, with the child's names for its nodes. Its [`JobSpec::remote_origin`] is set.
    pub spec: JobSpec,
    /// The jobs' owner.
    pub user: User,
    /// The id of the environment that the tasks inherit. The environment itself is sent along with the
    /// message.
    pub environment: EnvironmentId,
    /// The jobs' indices, if they are members of an array.
    pub array: Option<Array>,
    /// The [version of the child's node list](crate::Target::inventory_version) that the parent planned with.
    #[serde(rename = "census", default, skip_serializing_if = "Option::is_none")]
    pub inventory_version: Option<u64>,
}

/// One command or report that applies to several members of a delegation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobBatch<W> {
    /// The delegation.
    #[serde(rename = "loan")]
    pub delegation: DelegationId,
    /// The members, as half-open ranges of offsets in the delegation.
    pub members: Vec<(u32, u32)>,
    /// The command or report.
    #[serde(rename = "word")]
    pub payload: W,
    /// For [`JobReport::Ended`]: each member's CPU time in microseconds and peak memory in KiB.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub usage: Vec<(u64, u64)>,
    /// For [`JobReport::Ended`]: for how many milliseconds each member has held its nodes, in the mean. A child
    /// of cluster version 1 sends none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_ms: Vec<u64>,
    /// For [`JobReport::Ended`] about a single member: the steps of the attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<Arc<StepLog>>,
}

impl<W: PartialEq> JobBatch<W> {
    /// A batch for the first `count` members of the delegation.
    pub fn all(delegation: DelegationId, count: u32, payload: W) -> Self {
        let (members, usage) = (vec![(0, count)], Vec::new());
        Self {
            delegation,
            members,
            payload,
            usage,
            held_ms: Vec::new(),
            steps: None,
        }
    }

    pub(crate) fn one(delegation: DelegationId, member: u32, payload: W) -> Self {
        let mut batch = Self::all(delegation, 1, payload);
        batch.members[0] = (member, member + 1);
        batch
    }

    /// Adds the single member of `next` to this batch, and returns whether it did. The delegation and the
    /// payload must be equal, the member must be new, and this batch must not be full.
    pub(crate) fn try_merge(&mut self, next: &Self) -> bool {
        /// `MAX_RUNS` and `MAX_USAGES` bound the size of a message.
        const MAX_RUNS: usize = 512;
        const MAX_USAGES: usize = 8192;
        let contains_next = |&(start, end): &(u32, u32)| (start..end).contains(&next.members[0].0);
        let can_merge = (self.delegation, &self.payload) == (next.delegation, &next.payload)
            && self.steps.is_none()
            && next.steps.is_none()
            && self.held_ms.is_empty() == next.held_ms.is_empty()
            && self.members.len() < MAX_RUNS
            && self.usage.len() < MAX_USAGES
            && !self.members.iter().any(contains_next);
        if can_merge {
            match (self.members.last_mut(), next.members[0]) {
                (Some((_, end)), (start, new_end)) if *end == start => *end = new_end,
                (_, run) => self.members.push(run),
            }
            self.usage.extend(&next.usage);
            self.held_ms.extend(&next.held_ms);
        }
        can_merge
    }

    /// The members' offsets that are below `size`, the size of the delegation. Yields at most `size` of them,
    /// as a well-formed batch names each member once.
    pub(crate) fn offsets(&self, size: u64) -> impl Iterator<Item = u64> + '_ {
        let run = move |&(start, end): &(u32, u32)| u64::from(start)..size.min(end.into());
        self.members.iter().flat_map(run).take(size as usize)
    }
}

impl JobBatch<JobReport> {
    /// A report about one member. An end's usage and time go beside the payload, so that ends which differ
    /// only in those can be merged.
    pub(crate) fn report(delegation: DelegationId, member: u32, report: JobReport) -> Self {
        let mut batch = Self::one(delegation, member, report);
        if let JobReport::Ended(end) = &mut batch.payload {
            let Usage { cpu_us, peak_kib } = std::mem::take(&mut end.usage);
            batch.usage.push((cpu_us, peak_kib));
            (batch.held_ms).extend(end.held_for.take().map(|time| time.as_millis() as u64));
        }
        batch
    }
}

/// What a parent tells a child to do with a remote job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobCommand {
    /// Return the job to the parent, unless it has started.
    Recall,
    /// The start approval: start the tasks on the nodes that are ready.
    #[serde(rename = "Go")]
    Start,
    /// Send this signal to the tasks.
    Signal(Signal),
    /// Change the time limit. `None` is unlimited.
    #[serde(rename = "Limit")]
    SetTimeLimit(Option<Duration>),
    /// Stop the tasks, with this cause and reason.
    Stop(EndCause, JobReason),
    /// The job's client has gone.
    Detach,
    /// The command of the job's subinstance has ended in another part.
    #[serde(rename = "EndNest")]
    EndSubinstance,
    /// The parent has finished with the job. The child keeps a part until this command arrives, because the
    /// part may be writing the output files for other parts.
    Close,
}

/// What a child tells its parent about a remote job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobReport {
    /// The job has started on these nodes. If it needs a start approval, the nodes are only ready.
    Placed(NamedLayout),
    /// An event that the job's user should see.
    #[serde(rename = "Noted")]
    Event(Event),
    /// This part is being stopped, so the other parts must be stopped too.
    #[serde(rename = "Troubled")]
    Stopping(ShareEnd),
    /// A user of the child has asked to requeue the job, which only the origin can do. Sent only for a job
    /// that [takes a requeue](crate::RemoteOrigin::takes_requeue).
    Requeue {
        /// Who has asked.
        reason: JobReason,
        /// Whether the job is then to be held.
        is_held: bool,
    },
    /// The job's tasks have all ended, or will never start.
    Ended(ShareEnd),
    /// The job has not started, and goes back to the parent. If there is a reason, the child has refused the
    /// job, and the parent should not send the job to that child again.
    Returned(Option<JobReason>),
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `offsets` yields no more members than the delegation has, so a repeated member would hide the last.
    #[test]
    fn a_merged_batch_names_each_member_once() {
        let close = |member| JobBatch::one(DelegationId(1), member, JobCommand::Close);
        let mut batch = close(0);
        assert!(
            batch.try_merge(&close(1)) && !batch.try_merge(&close(0)) && batch.try_merge(&close(2))
        );
        assert_eq!(Vec::from_iter(batch.offsets(3)), [0, 1, 2]);
    }

    #[test]
    fn ends_are_merged_only_while_each_member_keeps_its_own_time() {
        let ended = |member, millis: Option<u64>| {
            let end = ShareEnd {
                held_for: millis.map(Duration::from_millis),
                ..ShareEnd::default()
            };
            JobBatch::report(DelegationId(1), member, JobReport::Ended(end))
        };
        let mut batch = ended(0, Some(5));
        assert!(!batch.try_merge(&ended(1, None)) && batch.try_merge(&ended(2, Some(7))));
        assert_eq!(batch.held_ms, [5, 7]);
    }
}
