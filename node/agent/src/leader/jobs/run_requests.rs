//! Builds and encodes the run request, which tells keepers all about an attempt.

use std::collections::BTreeMap;
use std::sync::Arc;

use banyan_api::message::MAX_FRAME_BYTES;
use banyan_base::{NodeId, NodeSet, cbor};
use banyan_protocol::{Notices, PrefillInfo, Routed, RoutedToKeeper, RunRequest, slurm};
use banyan_sched::{Attempt, AttemptId, EndCause, Event, Job, JobId, LaunchId, NodeCatalog};
use banyan_state::State;
use banyan_store::{Hash, Lookup};
use bytes::Bytes;

use crate::leader::context::Context;

/// A larger environment is sent as a hash, and each keeper fetches the blob.
const MAX_INLINE_BYTES: usize = 4 << 10;

/// Why there is no run request to send.
pub enum NoRequest {
    /// The job has no attempt any more.
    AttemptOver,
    /// The job's environment is being fetched.
    Fetching,
    /// The request can never be built, for this reason.
    Failed(String),
}

/// Encodes the run request as a [`Routed`] for `nodes`, which must all have a share of the job's attempt.
/// With `has_old_keeper`, the environment and the command are inline whatever their size.
pub fn encode(
    cx: &mut Context,
    id: JobId,
    nodes: &NodeSet,
    has_old_keeper: bool,
) -> Result<Bytes, NoRequest> {
    let (job, submission) = cx.state.jobs().get(id).ok_or(NoRequest::AttemptOver)?;
    let mut run_request =
        request_without_environment(cx.state, id, nodes).ok_or(NoRequest::AttemptOver)?;
    run_request.has_old_keepers = has_old_keeper;
    let hash = Hash(submission.environment.0);
    let lost = || {
        NoRequest::Failed(format!(
            "no node has a sound copy of the job's environment, {hash}"
        ))
    };
    // An attempt that is being stopped starts no task, so it needs no environment. Fetching or sending a
    // large one would only delay the stop.
    if !run_request.desired_state.stop {
        match cx.blob(hash) {
            Lookup::Ready(bytes) if bytes.len() > MAX_INLINE_BYTES && !has_old_keeper => {
                run_request.environment = Some(hash)
            }
            Lookup::Ready(bytes) => {
                run_request.inherited = cbor::decode(&bytes).map_err(|_| lost())?;
                run_request.restore_command();
                Arc::make_mut(&mut run_request.inherited).commands.clear();
            }
            Lookup::Pending => return Err(NoRequest::Fetching),
            Lookup::Lost(_) => return Err(lost()),
        }
        slurm::leader::annotate_run_request(&mut run_request, job, has_old_keeper);
    }
    let message = RoutedToKeeper::Run(cx.state.fencing_token(), Box::new(run_request));
    let payload = cbor::encode(&Routed::Keeper(cbor::encode(&message)));
    match payload.len() {
        ..=MAX_FRAME_BYTES => Ok(payload),
        bytes => Err(NoRequest::Failed(format!(
            "its options and nodes take {bytes} bytes to send, and the limit is {MAX_FRAME_BYTES}"
        ))),
    }
}

fn request_without_environment(state: &State, id: JobId, nodes: &NodeSet) -> Option<RunRequest> {
    let (job, submission) = state.jobs().get(id)?;
    let attempt = job.attempt()?;
    let remote_origin = submission.spec.remote_origin.as_deref();
    let own = || (attempt.layout.clone(), attempt.nodelist.clone());
    let (layout, nodelist) = remote_origin.map_or_else(own, |origin| origin.whole_layout(attempt));
    let (mut memory, mut shared_gpus) = (
        BTreeMap::<u64, NodeSet>::new(),
        BTreeMap::<u32, NodeSet>::new(),
    );
    for node in nodes.iter() {
        let (_, resources) = &attempt.remaining[&node];
        memory.entry(resources.memory).or_default().insert(node);
        for &gpu in resources.fractions.shards.keys() {
            shared_gpus.entry(gpu).or_default().insert(node);
        }
    }
    let first_share = attempt.remaining.first_key_value();
    let prefilled_share = first_share.filter(|_| attempt.is_prefilled);
    let prefill = prefilled_share.and_then(|(&node, (_, resources))| {
        let capacity = &state.nodes().profile(node)?.capacity;
        Some(PrefillInfo {
            queue_pos: state.jobs().queue_pos(id, job, &submission),
            resources: resources.clone(),
            capacity: state.jobs().prefill_capacity(node, capacity),
        })
    });
    let array = remote_origin.map_or(Some(job.submission), |origin| origin.array);
    let known_as = AttemptId {
        job: id,
        number: job.attempts + u32::from(attempt.desired_state.is_queued),
    };
    Some(RunRequest {
        has_old_keepers: false,
        attempt: attempt.id,
        origin_attempt: remote_origin
            .map_or(known_as, |origin| origin.attempt_at(submission.offset(id))),
        launch: LaunchId {
            job: id,
            number: job.launches,
        },
        array: array.zip(job.index),
        user: submission.user.clone(),
        spec: submission.spec.clone(),
        inherited: Default::default(),
        environment: None,
        partition: job.allocation.as_ref()?.partition.clone(),
        kill_grace: state.settings().rules.kill_grace,
        layout,
        memory: memory.into_iter().collect(),
        shared_gpus: shared_gpus.into_iter().collect(),
        nodelist,
        desired_state: attempt.desired_state.clone(),
        prefill,
        submitted: remote_origin.map_or(job.submit_time(), |origin| origin.submitted),
        notices: notices(job, attempt),
        client_address: (attempt.desired_state.client)
            .and_then(|node| Some(state.nodes().contact(node)?.address.ip())),
    })
}

/// The node that writes the attempt's notices in place of its first node: the first that still has tasks.
pub fn stand_in_for_notices(attempt: &Attempt) -> Option<NodeId> {
    let first = attempt.layout.nodes().next();
    let found = attempt.nodes().find(|&node| !attempt.has_ended_on(node));
    found.filter(|_| found != first)
}

fn notices(job: &Job, attempt: &Attempt) -> Notices {
    let stop = (attempt.end_cause.as_ref()).filter(|_| attempt.desired_state.stop);
    let preemption = attempt
        .preemption
        .as_ref()
        .filter(|_| attempt.end_cause.is_some() && stop.is_none());
    let mut attempts = job.events.rsplit(|(_, event)| *event == Event::Requeue);
    let mut previous = attempts.nth(1).unwrap_or_default().iter().rev();
    let previous_end = previous.find_map(|(_, event)| match event {
        Event::EndCause(cause, reason) => Some((*cause, reason)),
        _ => None,
    });
    let loss =
        previous_end.filter(|&(cause, _)| cause == EndCause::NodeLost || cause.is_preemption());
    Notices {
        node: stand_in_for_notices(attempt),
        stop: stop.map(|(cause, reason)| (*cause, reason.to_string())),
        restart: loss.map(|(_, reason)| reason.to_string()),
        preemption: preemption.map(|own| (own.by, own.deadline.since(own.time.wall))),
    }
}
