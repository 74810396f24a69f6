//! A job's events in words.

use banyan_sched::{Event, Job, JobId, JobState, Trouble};

const MAX_NOTICES: usize = 32;

/// The latest faults that a job has outlived, as sentences for whoever runs it.
pub fn notices(id: JobId, job: &Job) -> Vec<String> {
    let notices = job
        .events
        .iter()
        .rev()
        .filter_map(|(_, event)| match event {
            Event::Replace(clause) => Some(format!("job {id} replaces {clause}")),
            Event::PutBack => Some(format!(
                "job {id} goes back to the queue, as no free node can stand in"
            )),
            Event::Survive(clause) => Some(format!("job {id} runs on, but {clause}")),
            _ => None,
        });
    let mut notices = Vec::from_iter(notices.take(MAX_NOTICES));
    notices.reverse();
    notices
}

/// Whether the event's detail may quote what the job runs, where, or what it has said.
pub(super) fn is_private(event: &Event) -> bool {
    match event {
        Event::Trouble(trouble, _) => trouble.is_private(),
        Event::Replace(_) | Event::Return(_) => true,
        Event::Submit
        | Event::Hold
        | Event::Unhold
        | Event::Amend(_)
        | Event::Lend(_)
        | Event::Prepare(_)
        | Event::Spare(_)
        | Event::PutBack
        | Event::Prune(_)
        | Event::Start { .. }
        | Event::Resize { .. }
        | Event::Release(_)
        | Event::Survive(_)
        | Event::Drain(_)
        | Event::Signal(_)
        | Event::NodeDown(_)
        | Event::NodeBack(_)
        | Event::Requeue
        | Event::End => false,
    }
}

/// Its word and its detail.
pub(super) fn explain(event: &Event, state: JobState) -> (&'static str, String) {
    match event {
        Event::Submit => ("submit", String::new()),
        Event::Hold => ("hold", String::new()),
        Event::Unhold => ("unhold", String::new()),
        Event::Amend(parts) => ("update", parts.clone()),
        Event::Lend(children) => ("lend", children.clone()),
        Event::Return(refusal) => ("return", refusal.clone().unwrap_or_default()),
        Event::Prepare(nodes) => ("prepare", nodes.clone()),
        Event::Spare(nodes) => ("spare", nodes.clone()),
        Event::Replace(clause) => ("replace", clause.clone()),
        Event::PutBack => ("put_back", "no free node can stand in".into()),
        Event::Prune(nodes) => ("prune", nodes.clone()),
        Event::Start { nodelist, .. } => ("start", nodelist.clone()),
        Event::Release(nodes) => ("release", nodes.clone()),
        Event::Survive(clause) => ("node_lost", clause.clone()),
        Event::Resize { nodelist, .. } => ("resize", nodelist.clone()),
        Event::Drain(clause) => ("drain", clause.clone()),
        Event::Signal(signal) => ("signal", signal.to_string()),
        Event::NodeDown(name) => ("node_down", name.clone()),
        Event::NodeBack(name) => ("node_back", name.clone()),
        Event::Trouble(trouble, reason) => {
            let word = match trouble {
                Trouble::Returned => "given_back",
                Trouble::Dependency => "dependency_failed",
                Trouble::Spawn => "launch_failed",
                Trouble::Mpi => "mpi_failed",
                Trouble::Memory => "oom",
                Trouble::NodeLost => "node_lost",
                Trouble::Output => "output_failed",
                Trouble::Timeout => "timeout",
                Trouble::Cancelled => "cancel",
            };
            (word, reason.clone())
        }
        Event::Requeue => ("requeue", String::new()),
        Event::End => ("end", format!("{state:?}").to_lowercase()),
    }
}
