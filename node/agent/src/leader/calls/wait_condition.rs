//! What a waiting call waits for, when it is answered, and what its client is told meanwhile.

use std::collections::BTreeSet;

use banyan_api::message::{
    Await, CallId, Error, ErrorKind, Progress, Query, Response, ShutdownMode,
};
use banyan_base::{NodeId, NodeSet};
use banyan_protocol::Caller;
use banyan_sched::{JobId, LinkId, ResourceRequest, Sharing, count};
use banyan_state::{BlobReadError, JobDescriber, OutputDeletion, Service, State, job_notices};

use super::queries::LeaderView;
use crate::leader::context::{Context, InFlight};
use crate::leader::council::reboots;
use crate::leader::council::services::has_moved;
use crate::leader::jobs::job_wait::JobWait;
use crate::leader::nodes::diagnostics::ClusterDiagnostics;
use crate::leader::storage::key_watch::KeyWatch;
use crate::leader::storage::maintenance::ClusterMaintenance;
use crate::sending::Answer;

pub enum WaitCondition {
    NodesUp(u32),
    NodesIdle(NodeSet),
    PartitionsEmpty(Vec<String>),
    JobsEnded(JobWait),
    JobChanges(Option<u64>),
    /// A query that needs a blob or a job's usage. It is tried again whenever that may have arrived.
    Query(Query, Caller),
    Logs {
        job: JobId,
        from: u64,
        follow: bool,
    },
    DeleteOutput(OutputDeletion, InFlight),
    KeyEvents(KeyWatch),
    EventLog {
        after: u64,
        follow: bool,
    },
    Diagnostics(ClusterDiagnostics),
    Rebooted(NodeSet),
    Maintenance(ClusterMaintenance),
    MoveService(Service, NodeId),
    Link(LinkId),
    Shutdown(ShutdownMode),
}

impl WaitCondition {
    pub fn new(cx: &mut Context, id: CallId, caller: &Caller, wait: Await) -> Result<Self, Error> {
        let state = cx.state;
        Ok(match wait {
            Await::Nodes { count } => Self::NodesUp(count),
            Await::Idle { hosts } => Self::NodesIdle(state.nodes().find_all(&hosts)?),
            Await::Empty { partitions } => {
                Self::PartitionsEmpty(state.find_partitions(&partitions)?)
            }
            Await::Changes { after } => Self::JobChanges(after),
            Await::Attach { job, .. } => {
                let job = state.find_job(job.into())?;
                Self::JobsEnded(JobWait::new(cx, caller, &[job.into()], false, true)?)
            }
            Await::Observe(name) => {
                let job = state.find_job(name)?;
                let mut wait = JobWait::new(cx, caller, &[job.into()], false, false)?;
                wait.is_observing = true;
                Self::JobsEnded(wait)
            }
            Await::Jobs { named, any } => {
                Self::JobsEnded(JobWait::new(cx, caller, &named, any, false)?)
            }
            Await::Logs { job, from, follow } => Self::Logs {
                job: state.find_job(job)?,
                from,
                follow,
            },
            Await::DeleteOutput { jobs, uid } => Self::DeleteOutput(
                OutputDeletion::new(state, caller, &jobs, uid)?,
                InFlight::default(),
            ),
            Await::Events { scope, after } => Self::KeyEvents(KeyWatch::new(cx.now, scope, after)),
            Await::EventLog { after, follow } => Self::EventLog { after, follow },
            Await::DiagnoseAll => Self::Diagnostics(ClusterDiagnostics::new(cx, id)),
            Await::Rebooted { hosts } => Self::Rebooted(state.nodes().find_all(&hosts)?),
            Await::Maintenance(kind) => Self::Maintenance(ClusterMaintenance::new(cx, id, kind)),
            Await::MoveService { service, node } => {
                let mut services = state.services();
                let Some(service) = services.find(|known| known.name() == service) else {
                    let message =
                        format!("there is no service {service:?}; `banyan services` lists them");
                    return Err(Error::new(ErrorKind::NotFound, message));
                };
                Self::MoveService(service, state.nodes().find(&node)?)
            }
            Await::Link(link) => Self::Link(link),
            Await::Shutdown(mode) => Self::Shutdown(mode),
        })
    }

    /// The answer to the call, once the condition holds.
    pub fn poll_result(&mut self, cx: &mut Context, view: &mut LeaderView) -> Option<Answer> {
        let state = cx.state;
        let done = |is_done: bool| is_done.then_some(Ok(Response::Done));
        match self {
            Self::NodesUp(count) => {
                let are_up = view.presence.usable().len() >= *count as usize;
                done(are_up && is_council_ready(cx, view) && view.presence.are_details_stored(cx))
            }
            Self::NodesIdle(nodes) => done(jobs_on_nodes(state, nodes).is_empty()),
            Self::PartitionsEmpty(partitions) => {
                done(count_jobs_in_partitions(state, partitions) == 0)
            }
            Self::JobsEnded(job_wait) => BlobReadError::if_ready(job_wait.advance(cx)),
            Self::Query(query, caller) => view.answer_query(cx, query, caller),
            &mut Self::JobChanges(after) => {
                let page = state.job_events().read(after, &mut |hash| cx.blob(hash));
                let page = BlobReadError::if_ready(page)?;
                let is_quiet = page.as_ref().is_ok_and(|page| after == Some(page.cursor));
                (!is_quiet).then(|| page.map(Response::Changes))
            }
            Self::DeleteOutput(_, in_flight) if !in_flight.is_idle(cx) => None,
            Self::DeleteOutput(deletion, in_flight) => {
                let next = deletion.next_command(state, &mut |hash| cx.blob(hash));
                let command = match BlobReadError::if_ready(next)? {
                    Ok(Some(command)) => command,
                    end => return Some(end.map(|_| Response::Done)),
                };
                if !in_flight.propose(cx, command) {
                    deletion.rewind();
                }
                None
            }
            Self::KeyEvents(watch) => watch.advance(cx),
            &mut Self::EventLog { after, follow } => {
                let events = state.event_log().read(after);
                (!follow || !events.is_empty()).then_some(Ok(Response::EventLog(events)))
            }
            Self::Diagnostics(diagnostics) => {
                diagnostics.advance(cx, &view.presence.health).map(Ok)
            }
            Self::Rebooted(nodes) => reboots::wait_result(state, nodes),
            Self::Maintenance(maintenance) => maintenance.advance(cx).map(Ok),
            &mut Self::Logs { job, from, follow } => {
                let page = state.read_output(job, from, &mut |hash| cx.blob(hash));
                let page = BlobReadError::if_ready(page)?;
                let is_quiet =
                    matches!(&page, Ok(page) if follow && !page.ended && page.next <= from);
                (!is_quiet).then(|| page.map(Response::Logs))
            }
            &mut Self::MoveService(service, node) => {
                match view.reconfigurer.ownership_refusal(cx, service, node) {
                    Some(refusal) => Some(Err(Error::refused(refusal))),
                    None => done(has_moved(state, service, node)),
                }
            }
            &mut Self::Link(link) => view.federation.wait_result(cx, link),
            Self::Shutdown(_) => None,
        }
    }

    /// What to tell the client while it waits.
    pub fn progress(&self, cx: &Context, view: &LeaderView) -> Vec<Progress> {
        let state = cx.state;
        let jobs_to_end = |jobs| format!("waiting for {} to end", count(jobs, "job"));
        let waiting = match self {
            Self::NodesUp(wanted) => describe_missing_nodes(cx, view, *wanted),
            Self::NodesIdle(nodes) => jobs_to_end(jobs_on_nodes(state, nodes).len() as u64),
            Self::PartitionsEmpty(partitions) => {
                jobs_to_end(count_jobs_in_partitions(state, partitions))
            }
            Self::JobsEnded(wait) => {
                let is_awaited = |job| wait.active.contains(&job);
                let mut progress = view.grace_timers.notices(cx, is_awaited);
                progress.extend(view.federation.notices(cx, is_awaited));
                if !wait.is_attached {
                    progress.push(Progress::Waiting(jobs_to_end(wait.active.len() as u64)));
                } else if let Some(&job) = wait.active.first() {
                    progress.extend(attached_progress(cx, view, job));
                }
                return progress;
            }
            Self::MoveService(_, node) => {
                format!("{} is catching up with the log", state.nodes().name(*node))
            }
            Self::Shutdown(_) => match state.jobs().active().len() {
                0 => return Vec::new(),
                running => jobs_to_end(running as u64),
            },
            &Self::Link(link) => match state.link_load(link) {
                (_, 0) => "waiting for the other instance".into(),
                (_, running) => jobs_to_end(running),
            },
            Self::DeleteOutput(..) => "deleting output".into(),
            Self::Maintenance(maintenance) => {
                format!(
                    "waiting for {}",
                    state.nodes().hostlist(&maintenance.awaited)
                )
            }
            Self::Rebooted(nodes) => reboots::wait_progress(state, nodes),
            Self::Diagnostics(diagnostics) => format!(
                "waiting for {} to answer",
                count(diagnostics.awaited.len() as u64, "node")
            ),
            Self::Logs { .. }
            | Self::EventLog { .. }
            | Self::KeyEvents(_)
            | Self::JobChanges(_)
            | Self::Query(..) => return Vec::new(),
        };
        vec![Progress::Waiting(waiting)]
    }
}

/// What to tell the client of a foreground job: the faults that the job has survived, and whether the job has
/// started.
fn attached_progress(cx: &Context, view: &LeaderView, id: JobId) -> Vec<Progress> {
    let Some((job, submission)) = cx.state.jobs().get(id) else {
        return Vec::new();
    };
    let faults = job_notices(id, job).into_iter();
    let mut progress = Vec::from_iter(faults.map(Progress::SurvivedFault));
    if let Some(attempt) = job.attempt() {
        let readers = attempt.stdin_nodes(&submission.spec.process);
        let nodelist = match cx.state.jobs().is_subinstance(id) {
            true => attempt.nodelist.clone(),
            false => String::new(),
        };
        progress.push(Progress::Started { readers, nodelist });
    } else {
        let context = view.view_context(cx, Some(submission.user.uid), None);
        let info = JobDescriber::new(cx.state, context).describe(id);
        if let Some(reason) = info.and_then(|info| info.reason) {
            let is_step_in_line = cx.is_inside_job && reason.starts_with("waiting for free");
            let obstacle =
                is_step_in_line.then(|| step_in_the_way(cx.state, &submission.spec.request));
            let obstacle = obstacle.flatten().unwrap_or_default();
            progress.push(Progress::Waiting(format!("job {id} is {reason}{obstacle}")));
        }
    }
    progress
}

/// Names the oldest job that holds resources on the nodes that a waiting step asks for, as the end of a
/// sentence. Inside a job this is often a step that has all the job's cores, and never ends.
fn step_in_the_way(state: &State, request: &ResourceRequest) -> Option<String> {
    let named = (request.hosts.as_ref()).and_then(|hosts| state.nodes().find_all(hosts).ok());
    let is_wanted = |node| named.as_ref().is_none_or(|named| named.contains(node));
    let advice = match request.sharing {
        Sharing::Exclusive => "--exact or --overlap",
        _ => "--overlap, or a smaller -n, --mem or --gres,",
    };
    state.jobs().running().find_map(|attempt| {
        let (id, (_, other)) = (attempt.id.job, state.jobs().get(attempt.id.job)?);
        let holds_resources = id.is_listed() && other.spec.request.sharing != Sharing::Overlap;
        (holds_resources && attempt.remaining.keys().any(|&node| is_wanted(node)))
            .then(|| format!(", as {id} is running; {advice} lets steps run side by side"))
    })
}

/// The jobs that are running, preparing or cleaning up on these nodes.
fn jobs_on_nodes(state: &State, nodes: &NodeSet) -> BTreeSet<JobId> {
    let running = state.shares_on(nodes).into_iter().map(|(id, _)| id.job);
    let allocated = state
        .node_allocations()
        .filter_map(|(launch, node, _)| nodes.contains(node).then_some(launch.job));
    running.chain(allocated).collect()
}

/// Counts the pending and active jobs in these partitions. A job that names several counts in each.
fn count_jobs_in_partitions(state: &State, partitions: &[String]) -> u64 {
    let count_jobs = |name: &String| {
        let load = state.jobs().partition_load(name);
        u64::from(load.pending + load.active)
    };
    partitions.iter().map(count_jobs).sum()
}

/// Whether the council has as many working voters as the nodes allow, and every service has an owner whose
/// node can take jobs.
fn is_council_ready(cx: &Context, view: &LeaderView) -> bool {
    let is_owned = |service| {
        let owner = cx.state.council().owner(service);
        owner.is_some_and(|ownership| view.presence.usable().contains(ownership.owner))
    };
    view.reconfigurer.is_complete() && cx.state.services().all(is_owned)
}

fn describe_missing_nodes(cx: &Context, view: &LeaderView, wanted: u32) -> String {
    let (node_table, usable) = (cx.state.nodes(), view.presence.usable());
    if usable.len() >= wanted as usize {
        let up = count(usable.len() as u64, "node");
        return format!("{up} up, but the council does not have its size yet");
    }
    let mut parts = vec![format!("{} of {wanted} nodes are up", usable.len())];
    for (nodes, label) in [
        (node_table.down(), "down"),
        (node_table.up() - usable, "not answering"),
    ] {
        if !nodes.is_empty() {
            parts.push(format!("{label}: {}", node_table.hostlist(&nodes)));
        }
    }
    let unknown = (wanted as usize).saturating_sub(node_table.all().len());
    parts.extend((unknown > 0).then(|| format!("never joined: {}", count(unknown as u64, "node"))));
    parts.join("; ")
}
