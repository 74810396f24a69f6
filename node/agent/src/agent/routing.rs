//! Routes each incoming message to the part of the agent that handles it.

use std::time::Instant;

use banyan_base::{NodeSet, cbor};
use banyan_overlay::Contact;
use banyan_protocol::{
    Direct, FromKeeper, NodeContext, NodeReport, Routed, ToAgent, ToKeeper, ToLeader,
};
use banyan_sched::ClusterVersion;
use bytes::Bytes;
use tracing::warn;

use super::Agent;
use crate::io::{Now, ProbeResult};
use crate::sending::SendRouted;

impl Agent {
    pub(super) fn handle_direct(&mut self, now: Now, from: Contact, message: Direct) {
        match message {
            Direct::Join(request) => self.handle_join_request(now, from, *request),
            Direct::JoinResponse(boot, response) => {
                self.handle_join_response(now.instant, boot, *response)
            }
            Direct::Announce(announcement) => self.handle_announcement(now, from, announcement),
            Direct::Referral {
                founded,
                council,
                log_summary,
                voters,
            } => {
                let summary = log_summary.as_deref();
                self.handle_referral(now.instant, from.peer, founded, council, summary);
                self.handle_known_voters(now.instant, from.peer, voters);
            }
            Direct::Raft(message) => self.handle_raft_message(now.instant, from, message),
            Direct::Recruit => self.handle_recruit(now.instant, from),
            Direct::MemberRemoved(member) => self.handle_member_removed(now.instant, member),
            Direct::NoReplica(_)
            | Direct::Start(..)
            | Direct::FireCron(..)
            | Direct::ProgramsEnded(_)
            | Direct::Disk(_)
            | Direct::DiskSpace(..)
            | Direct::MaintenanceReport(..) => {
                self.with_leader(now, |leader, cx| leader.handle_direct(cx, from, message))
            }
            Direct::Blobs(message) => {
                let fetcher = &mut self.blobs.fetcher;
                fetcher.handle_message(now.instant, from, message)
            }
            Direct::Maintenance(request) => {
                if let Some(log) = &mut self.raft {
                    log.snapshot_sync.handle_maintenance_request(from, request);
                }
            }
            Direct::Scope(scope) => {
                if let Some(log) = &mut self.raft {
                    log.scheduler.set_scope(&scope);
                }
            }
        }
    }

    pub(super) fn handle_packet(&mut self, now: Now, senders: &NodeSet, payload: &Bytes) {
        match cbor::decode(payload) {
            Ok(message) => self.handle_routed(now, senders, message),
            Err(error) => warn!("ignoring a malformed message from {senders:?}: {error}"),
        }
    }

    fn handle_routed(&mut self, now: Now, senders: &NodeSet, message: Routed) {
        let Some(from) = senders.last() else { return };
        let me = self.own_peer();
        match message {
            Routed::From(node, message) => self.handle_routed(now, &node.into(), *message),
            Routed::Root(message) => self.with_leader(now, |leader, cx| {
                leader.handle_message(cx, senders, message)
            }),
            Routed::Keeper(bytes) => self.send_to_keeper(&ToKeeper::Deliver(from, bytes)),
            Routed::Agent(message) => match message {
                ToAgent::Pending(call, progress) => {
                    self.clients.handle_progress(now.instant, call, progress)
                }
                ToAgent::Reply(reply) => {
                    self.reads
                        .handle_reply(now.instant, &mut self.blobs, &reply);
                    self.clients
                        .handle_reply(now.instant, *reply, &mut self.overlay);
                }
                ToAgent::ChildAnswer(name, answer) => {
                    self.clients.handle_child_answer(now.instant, &name, answer)
                }
                ToAgent::Attached(call, job) => self.clients.handle_attached(call, job),
                ToAgent::Fanout(fanout) => self.overlay.set_fanout(fanout),
                ToAgent::Diagnose(call) => self.diagnostics.handle_leader_call(call),
                ToAgent::Reboot { boot, index } if boot == self.overlay.contact().boot => {
                    self.monitor.handle_reboot(index, &mut self.overlay)
                }
                ToAgent::Pong(call) => self.clients.handle_pong(now.instant, call),
                ToAgent::Stream(message) => self.clients.handle_stream(from, message),
                ToAgent::JoinResponse(joiner, response) => {
                    self.relay_join_response(now.instant, joiner, response)
                }
                ToAgent::Challenge(challenge) if challenge.owner == me => self
                    .overlay
                    .send_to_leader(ToLeader::ChallengeResponse(challenge)),
                ToAgent::Rejoin(peer) if peer == me => self.rejoin(now.instant),
                ToAgent::Challenge(_) | ToAgent::Rejoin(_) | ToAgent::Reboot { .. } => {}
                ToAgent::RequestReport => self.send_to_keeper(&ToKeeper::RequestInventory),
                ToAgent::RollCall => self.overlay.send_to_leader(ToLeader::RollCallAck),
                ToAgent::Ping(call) => self.overlay.send_to_agents(from, ToAgent::Pong(call)),
            },
        }
    }

    /// Passes the calls of the parent's users from the leader to the clients' part, and the answers back. If this
    /// agent no longer leads, the answers are dropped, and the parent repeats its calls to the new leader.
    pub(super) fn exchange_parents_calls(&mut self, now: Now) {
        let mut calls = Vec::new();
        self.with_leader(now, |leader, _| calls = leader.take_parents_calls());
        for call in calls {
            (self.clients).handle_parents_call(now.instant, call, &mut self.overlay);
        }
        for (path, answer) in self.clients.take_answers_for_parent() {
            self.with_leader(now, |leader, cx| leader.answer_parent(cx, path, answer));
        }
    }

    pub(super) fn handle_probe_result(&mut self, now: Now, result: ProbeResult) {
        let (monitor, overlay) = (&mut self.monitor, &mut self.overlay);
        match result {
            ProbeResult::Measure(sample) => monitor.handle_sample(now.instant, sample, overlay),
            ProbeResult::Health(result) => {
                monitor.handle_check_result(now.instant, result, overlay)
            }
            ProbeResult::Reboot(reason) => monitor.handle_reboot_failure(reason),
            ProbeResult::Diagnose(diagnosis) => {
                let replica = self.raft.as_ref().map(|log| &log.replica);
                let (health, generation) = (self.disks.worst_health(), self.meta.generation);
                self.diagnostics
                    .handle_diagnosis(now, diagnosis, health, replica, generation, overlay)
            }
        }
    }

    pub(super) fn handle_keeper_message(&mut self, now: Instant, bytes: &Bytes) {
        match cbor::decode(bytes) {
            Ok(FromKeeper::Send { to, bulk, payload }) => {
                self.overlay.send_encoded(to, payload, bulk)
            }
            Ok(FromKeeper::FetchBlob(hash)) => self.fetch_for_keeper(now, hash),
            Ok(FromKeeper::Inventory(mut inventory)) => {
                inventory.version = inventory.version.min(self.version);
                self.reports_sent += 1;
                self.diagnostics.has_old_keeper = inventory.is_retiring;
                let report = Box::new(NodeReport {
                    contact: self.overlay.contact(),
                    serial: self.reports_sent,
                    parent: self.overlay.parent().map(|edge| edge.node),
                    fanout: self.overlay.fanout(),
                    health: self.monitor.next_report(now, inventory.containment),
                    details: (self.hardware.details)
                        .filter(|_| inventory.version >= ClusterVersion::V2),
                    inventory,
                });
                self.overlay.send_to_leader(ToLeader::Report(report));
            }
            Err(error) => warn!("ignoring a malformed message from the keeper: {error}"),
        }
    }

    /// Sends the keeper its context, which it answers with an inventory. The leader needs that inventory
    /// before it gives this node work.
    pub(super) fn attach_keeper(&mut self) {
        if let Some(node) = self.overlay.node_id() {
            let node_context = NodeContext {
                node,
                name: self.name.clone(),
                socket: self.socket.clone(),
                hooks: self.hooks.clone(),
                topology: self.topology.clone(),
                allocation: self.enclosing_job_env.clone(),
            };
            self.send_to_keeper(&ToKeeper::Attached(node_context));
        }
    }
}
