//! The order that tells some keepers all there is to know of an attempt.

use std::collections::BTreeMap;
use std::sync::Arc;

use banyan_api::message::MAX_FRAME_BYTES;
use banyan_overlay::{RankSet, frame};
use banyan_sched::{AttemptId, Catalog, JobId, LaunchId};
use banyan_store::{Hash, Lookup};
use bytes::Bytes;

use super::Context;
use crate::protocol::{Ahead, ForKeeper, Order, Routed, node_of};
use crate::slurm;
use crate::state::State;

/// A larger environment goes by its hash.
const MAX_INLINE_BYTES: usize = 4 << 10;

/// Why there is no order to send.
pub enum Unsent {
    /// The job has no attempt any more.
    Over,
    /// Its environment is being fetched.
    Coming,
    /// There will be none, as this clause says.
    Never(String),
}

/// An encoded [`Routed`] for `ranks`, which all have a share of the job's attempt. An old keeper gets the
/// environment and the command in the order itself.
pub fn encode(
    cx: &mut Context,
    id: JobId,
    ranks: &RankSet,
    has_old_keeper: bool,
) -> Result<Bytes, Unsent> {
    let (job, batch) = cx.state.jobs.get(id).ok_or(Unsent::Over)?;
    let mut order = without_environment(cx.state, id, ranks).ok_or(Unsent::Over)?;
    let hash = Hash(batch.environment.0);
    let lost = || {
        Unsent::Never(format!(
            "no node has a sound copy of the job's environment, {hash}"
        ))
    };
    // An attempt that is stopped starts no task, and a large environment must not hold up its end.
    if !order.directive.stop {
        match cx.blobs.get(cx.now, hash) {
            Lookup::Here(bytes) if bytes.len() > MAX_INLINE_BYTES && !has_old_keeper => {
                order.environment = Some(hash)
            }
            Lookup::Here(bytes) => {
                order.inherited = frame::decode(&bytes).map_err(|_| lost())?;
                order.restore_command();
                Arc::make_mut(&mut order.inherited).commands.clear();
            }
            Lookup::Coming => return Err(Unsent::Coming),
            Lookup::Gone(_) => return Err(lost()),
        }
        slurm::leader::annotate_order(&mut order, job, has_old_keeper);
    }
    let order = ForKeeper::Run(cx.state.authority(), Box::new(order));
    let payload = frame::encode(&Routed::Keeper(frame::encode(&order)));
    match payload.len() {
        ..=MAX_FRAME_BYTES => Ok(payload),
        bytes => Err(Unsent::Never(format!(
            "its options and nodes take {bytes} bytes to send, and the limit is {MAX_FRAME_BYTES}"
        ))),
    }
}

fn without_environment(state: &State, id: JobId, ranks: &RankSet) -> Option<Order> {
    let (job, batch) = state.jobs.get(id)?;
    let attempt = job.attempt()?;
    let guest = batch.spec.guest.as_deref();
    let own = || (attempt.layout.clone(), attempt.nodelist.clone());
    let (layout, nodelist) = guest.map_or_else(own, |it| it.whole_of(attempt));
    let mut memory = BTreeMap::<u64, RankSet>::new();
    for rank in ranks.iter() {
        let (_, held) = &attempt.remaining[&node_of(rank)];
        memory.entry(held.memory).or_default().insert(rank);
    }
    let ahead = attempt
        .remaining
        .first_key_value()
        .filter(|_| attempt.is_ahead)
        .and_then(|(&node, (_, held))| {
            Some(Ahead {
                turn: (job.seniority, id),
                held: held.clone(),
                room: state
                    .jobs
                    .room_ahead(node, &state.nodes.profile(node)?.capacity),
            })
        });
    let known_as = AttemptId {
        job: id,
        number: job.attempts + u32::from(attempt.directive.is_queued),
    };
    Some(Order {
        attempt: attempt.id,
        known_as: guest.map_or(known_as, |it| it.attempt_at(batch.offset(id))),
        launch: LaunchId {
            job: id,
            number: job.launches,
        },
        array: guest.map_or(Some(job.batch), |it| it.array).zip(job.index),
        user: batch.user.clone(),
        spec: batch.spec.clone(),
        inherited: Default::default(),
        environment: None,
        partition: job.grant.as_ref()?.partition.clone(),
        kill_grace: state.settings.rules.kill_grace,
        layout,
        memory: memory.into_iter().collect(),
        nodelist,
        directive: attempt.directive.clone(),
        ahead,
        submitted: (job.events.first().filter(|_| guest.is_none())).map(|&(at, _)| at),
    })
}
