//! The wording of a job's events, for users.

use banyan_sched::{EndCause, Event, Job, JobId, JobState};

const MAX_NOTICES: usize = 32;

/// Messages for the job's user about the latest faults that the job has survived, oldest first.
pub fn job_notices(id: JobId, job: &Job) -> Vec<String> {
    let newest_first = job.events.iter().rev();
    let notices = newest_first.filter_map(|(_, event)| match event {
        Event::Replace(reason) => Some(format!("job {id} replaces {reason}")),
        Event::PutBack => Some(format!(
            "job {id} goes back to the queue, as no free node can stand in"
        )),
        Event::Survive(reason) => Some(format!("job {id} runs on, but {reason}")),
        _ => None,
    });
    let mut notices = Vec::from_iter(notices.take(MAX_NOTICES));
    notices.reverse();
    notices
}

/// Whether the event's detail may quote the job's command, paths or messages, which other users must not see.
pub(crate) fn is_private(event: &Event) -> bool {
    match event {
        Event::EndCause(end_cause, _) => end_cause.is_private(),
        Event::Replace(_) | Event::Return(_) => true,
        Event::Submit
        | Event::Hold
        | Event::Unhold
        | Event::Update(_)
        | Event::Delegate(_)
        | Event::Prepare(_)
        | Event::Spare(_)
        | Event::PutBack
        | Event::Prune(_)
        | Event::Start { .. }
        | Event::Resize { .. }
        | Event::ReleaseNodes(_)
        | Event::Survive(_)
        | Event::Drain(_)
        | Event::Signal(_)
        | Event::NodeDown(_)
        | Event::NodeBack(_)
        | Event::Requeue
        | Event::Suspend(_)
        | Event::Resume
        | Event::Grow(..)
        | Event::NoReplacement(_)
        | Event::StageIn
        | Event::StageOut
        | Event::End => false,
    }
}

/// The event's one-word name, and its detail.
pub(crate) fn describe_event(event: &Event, state: JobState) -> (&'static str, String) {
    match event {
        Event::Submit => ("submit", String::new()),
        Event::Hold => ("hold", String::new()),
        Event::Unhold => ("unhold", String::new()),
        Event::Update(parts) => ("update", parts.clone()),
        Event::Delegate(children) => ("lend", children.clone()),
        Event::Return(refusal) => ("return", refusal.iter().map(ToString::to_string).collect()),
        Event::Prepare(nodes) => ("prepare", nodes.clone()),
        Event::Spare(nodes) => ("spare", nodes.clone()),
        Event::Replace(reason) => ("replace", reason.to_string()),
        Event::PutBack => ("put_back", "no free node can stand in".into()),
        Event::Prune(nodes) => ("prune", nodes.clone()),
        Event::Start { nodelist, .. } => ("start", nodelist.clone()),
        Event::ReleaseNodes(nodes) => ("release", nodes.clone()),
        Event::Survive(reason) => ("node_lost", reason.to_string()),
        Event::Resize { nodelist, .. } => ("resize", nodelist.clone()),
        Event::Drain(reason) => ("drain", reason.to_string()),
        Event::Signal(signal) => ("signal", signal.to_string()),
        Event::NodeDown(name) => ("node_down", name.clone()),
        Event::NodeBack(name) => ("node_back", name.clone()),
        Event::EndCause(end_cause, reason) => {
            let word = match end_cause {
                EndCause::Returned => "given_back",
                EndCause::Dependency => "dependency_failed",
                EndCause::Spawn => "launch_failed",
                EndCause::Mpi => "mpi_failed",
                EndCause::Memory => "oom",
                EndCause::NodeLost => "node_lost",
                EndCause::Output => "output_failed",
                EndCause::Timeout => "timeout",
                EndCause::Preempted | EndCause::PreemptedForRequeue => "preempt",
                EndCause::Requeued => "stop",
                EndCause::Cancelled => "cancel",
            };
            (word, reason.to_string())
        }
        Event::Requeue => ("requeue", String::new()),
        Event::Suspend(reason) => ("suspend", reason.to_string()),
        Event::Resume => ("resume", String::new()),
        Event::Grow(extension, nodelist) => ("grow", format!("{nodelist}, as job {extension}")),
        Event::NoReplacement(reason) => ("no_replacement", reason.to_string()),
        Event::StageIn => ("stage_in", String::new()),
        Event::StageOut => ("stage_out", String::new()),
        Event::End => ("end", format!("{state:?}").to_lowercase()),
    }
}
