//! Assigns each service's owner: the leader, unless an operator has moved the service to a node that keeps
//! up with the log.

use std::time::{Duration, Instant};

use banyan_base::NodeId;
use banyan_state::{Command, Service, State};

use super::reconfigurer::{Reconfigurer, ServiceMoves};
use crate::leader::context::{Context, InFlight};

/// An owner that has not kept up with the log for this long loses its service.
const OWNER_TIMEOUT: Duration = Duration::from_secs(3);

pub fn has_moved(state: &State, service: Service, node: NodeId) -> bool {
    state.council().owner(service).is_some_and(|ownership| {
        ownership.owner == node && (ownership.pinned || service == Service::Kvs)
    })
}

#[derive(Default)]
pub struct Services {
    /// When the owner of each movable service was last seen to keep up. `None` counts as the time when
    /// this agent began to lead.
    owners_seen: [Option<Instant>; Service::MOVABLE.len()],
    in_flight: InFlight,
}

impl Services {
    pub fn handle_pause(&mut self, now: Instant) {
        self.owners_seen.fill(Some(now));
    }

    pub fn assign_owners(
        &mut self,
        cx: &mut Context,
        reconfigurer: &Reconfigurer,
        moves: &ServiceMoves,
    ) {
        let Some(me) = cx.overlay.node_id().filter(|_| self.in_flight.is_idle(cx)) else {
            return;
        };
        let is_able = |cx: &Context, service, node| {
            reconfigurer.ownership_refusal(cx, service, node).is_none()
                && reconfigurer.caught_up_member(cx, node).is_some()
        };
        let mut owners = vec![(Service::Kvs, None)];
        for (service, seen) in Service::MOVABLE.into_iter().zip(&mut self.owners_seen) {
            if !cx.state.services().any(|known| known == service) {
                continue;
            }
            let pinned = cx.state.council().pinned_owner(service);
            if pinned.is_none_or(|owner| is_able(cx, service, owner)) {
                *seen = Some(cx.now);
            }
            let requested = moves.get(&service).copied();
            let requested = requested.filter(|&node| is_able(cx, service, node));
            let kept = pinned.filter(|_| cx.now < seen.unwrap_or(cx.leading_since) + OWNER_TIMEOUT);
            owners.push((service, requested.or(kept)));
        }
        for (service, chosen) in owners {
            let (owner, pinned) = (chosen.unwrap_or(me), chosen.is_some());
            let known = cx.state.council().owner(service);
            if known.is_none_or(|known| (known.owner, known.pinned) != (owner, pinned)) {
                let command = Command::AssignService {
                    service,
                    owner,
                    pinned,
                };
                self.in_flight.propose(cx, command);
            }
        }
        // `kvs` belongs to the leader, so moving it transfers the lead, once the new owner is a voter and the
        // council is complete.
        let next_leader = moves.get(&Service::Kvs).filter(|&&node| {
            node != me && is_able(cx, Service::Kvs, node) && reconfigurer.is_complete()
        });
        if let Some(member) = next_leader.and_then(|&node| reconfigurer.caught_up_member(cx, node))
            && cx.replica.membership().voters.contains(&member)
            && !cx.replica.is_reconfiguring()
        {
            cx.replica.transfer_leader(member);
        }
    }
}
