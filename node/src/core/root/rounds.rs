//! One collection or check on every holder of the log, for an operator who waits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Response, Upkeep};
use banyan_api::view::Upkept;
use banyan_overlay::{PeerId, RankSet};
use banyan_sched::hostlist::natural_order;

use super::Context;
use crate::protocol::{Direct, UpkeepOrder};

const REPEAT_AFTER: Duration = Duration::from_millis(500);

pub struct Round {
    order: UpkeepOrder,
    sent: Option<Instant>,
    reports: BTreeMap<PeerId, Upkept>,
    awaited: RankSet,
}

impl Round {
    pub fn new(cx: &Context, call: CallId, kind: Upkeep) -> Self {
        let index = cx.replica.applied();
        Self {
            order: UpkeepOrder { call, kind, index },
            sent: None,
            reports: BTreeMap::new(),
            awaited: RankSet::default(),
        }
    }

    pub fn awaited(&self) -> &RankSet {
        &self.awaited
    }

    pub fn handle_report(&mut self, from: PeerId, report: Upkept) {
        self.reports.insert(from, report);
    }

    /// Repeats the order where it is due, and gives the answer once no holder that is up owes one.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Response> {
        let nodes = &cx.state.nodes;
        let is_due = self.sent.is_none_or(|sent| cx.now >= sent + REPEAT_AFTER);
        self.sent = if is_due { Some(cx.now) } else { self.sent };
        self.awaited = RankSet::default();
        let mut reports = Vec::new();
        for peer in cx.state.council.seats().values().flat_map(|seat| seat.peer) {
            let Some(rank) = nodes.of_peer(peer) else {
                continue;
            };
            let (member, _) = nodes.get(rank)?;
            if member.up && !self.reports.contains_key(&peer) {
                self.awaited.insert(rank);
                if is_due {
                    cx.tell_holder(member.contact, Direct::Upkeep(self.order));
                }
            }
            let down = || Upkept {
                is_down: true,
                ..Upkept::default()
            };
            reports.push(Upkept {
                node: member.name.clone(),
                ..self.reports.get(&peer).cloned().unwrap_or_else(down)
            });
        }
        reports.sort_by(|a, b| natural_order(&a.node, &b.node));
        self.awaited.is_empty().then_some(Response::Upkept(reports))
    }
}
