//! Runs one garbage collection or scrub on every replica, and gathers the reports for the waiting client.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, MaintenanceKind, Response};
use banyan_api::view::MaintenanceReport;
use banyan_base::NodeSet;
use banyan_overlay::PeerId;
use banyan_protocol::{Direct, MaintenanceRequest};
use banyan_sched::hostlist::natural_order;

use crate::leader::context::Context;

const RESEND_AFTER: Duration = Duration::from_millis(500);

pub struct ClusterMaintenance {
    request: MaintenanceRequest,
    last_sent: Option<Instant>,
    pub reports: BTreeMap<PeerId, MaintenanceReport>,
    pub awaited: NodeSet,
}

impl ClusterMaintenance {
    pub fn new(cx: &Context, call: CallId, kind: MaintenanceKind) -> Self {
        let index = cx.replica.applied();
        Self {
            request: MaintenanceRequest { call, kind, index },
            last_sent: None,
            reports: BTreeMap::new(),
            awaited: NodeSet::default(),
        }
    }

    /// Repeats the request where that is due. Returns the answer once every replica that is up has reported.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Response> {
        let node_table = cx.state.nodes();
        let is_due = self.last_sent.is_none_or(|at| cx.now >= at + RESEND_AFTER);
        if is_due {
            self.last_sent = Some(cx.now);
        }
        self.awaited = NodeSet::default();
        let mut reports = Vec::new();
        for peer in cx.replica_peers() {
            let Some(node) = node_table.node_of_peer(peer) else {
                continue;
            };
            let (member, _) = node_table.get(node)?;
            if member.up && !self.reports.contains_key(&peer) {
                self.awaited.insert(node);
                if is_due && peer == cx.overlay.contact().peer {
                    cx.snapshot_sync
                        .handle_maintenance_request(cx.overlay.contact(), self.request);
                } else if is_due {
                    cx.send_direct(member.contact, Direct::Maintenance(self.request));
                }
            }
            let down = || MaintenanceReport {
                is_down: true,
                ..MaintenanceReport::default()
            };
            reports.push(MaintenanceReport {
                node: member.name.clone(),
                ..self.reports.get(&peer).cloned().unwrap_or_else(down)
            });
        }
        reports.sort_by(|a, b| natural_order(&a.node, &b.node));
        let is_done = self.awaited.is_empty();
        is_done.then_some(Response::Maintenance(reports))
    }
}
