//! Which part of the agent takes each message.

use std::time::Instant;

use banyan_overlay::{Contact, RankSet, frame};
use bytes::Bytes;
use tracing::warn;

use super::post::Post;
use super::{Core, Now, Probed};
use crate::protocol::{
    Direct, FromKeeper, Report, Routed, Site, ToAgent, ToKeeper, ToRoot, node_of, rank_of,
};

impl Core {
    pub(super) fn handle_direct(&mut self, now: Now, from: Contact, message: Direct) {
        match message {
            Direct::Join(applicant) => self.handle_applicant(now, from, *applicant),
            Direct::Verdict(boot, verdict) => self.handle_verdict(now.instant, boot, *verdict),
            Direct::Announce(announcement) => self.handle_announcement(now, from, announcement),
            Direct::Referral {
                founded,
                council,
                testimony,
                voters,
            } => {
                let testimony = testimony.as_deref();
                self.handle_referral(now.instant, from.peer, founded, council, testimony);
                self.handle_known_voters(now.instant, from.peer, voters);
            }
            Direct::Log(message) => self.handle_log_message(now.instant, from, message),
            Direct::Invite => self.handle_invite(now.instant, from),
            Direct::Dismiss(member) => self.handle_dismissal(now.instant, member),
            Direct::Vacant(member) => {
                self.with_root(now, |root, cx| root.handle_vacancy(cx, member, from.peer))
            }
            Direct::Start(epoch, placements) => {
                self.with_root(now, |root, cx| root.handle_start(cx, epoch, placements))
            }
            Direct::Fire(epoch, due) => {
                self.with_root(now, |root, cx| root.handle_fire(cx, epoch, due))
            }
            Direct::Blobs(message) => self.blobs.faults.handle_message(now.instant, from, message),
            Direct::Disk(health) => {
                self.with_root(now, |root, cx| root.handle_health(cx, from, health))
            }
            Direct::Room(room, index) => {
                self.with_root(now, |root, cx| root.handle_room(cx, from.peer, room, index))
            }
            Direct::Upkeep(order) => {
                if let Some(log) = &mut self.log {
                    log.custody.handle_order(from, order);
                }
            }
            Direct::Upkept(call, report) => {
                self.with_root(now, |root, _| root.handle_upkept(call, from.peer, *report))
            }
            Direct::Scope(scope) => {
                if let Some(log) = &mut self.log {
                    log.scheduler.set_scope(&scope);
                }
            }
        }
    }

    pub(super) fn handle_packet(&mut self, now: Now, senders: &RankSet, payload: &Bytes) {
        match frame::decode(payload) {
            Ok(message) => self.handle_routed(now, senders, message),
            Err(error) => warn!("ignoring a malformed message from {senders:?}: {error}"),
        }
    }

    fn handle_routed(&mut self, now: Now, senders: &RankSet, message: Routed) {
        let Some(from) = senders.last() else { return };
        let me = self.overlay.contact().peer;
        match message {
            Routed::From(node, message) => self.handle_routed(now, &rank_of(node).into(), *message),
            Routed::Root(message) => {
                self.with_root(now, |root, cx| root.handle_message(cx, senders, message))
            }
            Routed::Keeper(bytes) => self.tell_keeper(&ToKeeper::Deliver(node_of(from), bytes)),
            Routed::Agent(message) => match message {
                ToAgent::Pending(call, progress) => {
                    self.clients.handle_pending(now.instant, call, progress)
                }
                ToAgent::Reply(reply) => {
                    self.reads
                        .handle_reply(now.instant, &mut self.blobs, &reply);
                    self.clients.handle_reply(*reply, &mut self.overlay);
                }
                ToAgent::Attached(call, job) => self.clients.handle_attached(call, job),
                ToAgent::Fanout(fanout) => self.overlay.set_fanout(fanout),
                ToAgent::Examine(call) => self.handle_survey(call),
                ToAgent::Reboot { boot, order } if boot == self.overlay.contact().boot => {
                    self.monitor.handle_reboot(order, &mut self.overlay)
                }
                ToAgent::Pong(call) => self.clients.handle_pong(now.instant, call),
                ToAgent::Stream(message) => self.clients.handle_stream(node_of(from), message),
                ToAgent::Verdict(applicant, verdict) => {
                    self.pass_verdict(now.instant, applicant, verdict)
                }
                ToAgent::Challenge(challenge) if challenge.holder == me => {
                    self.overlay.tell_root(ToRoot::Defend(challenge))
                }
                ToAgent::Rejoin(peer) if peer == me => self.lose_rank(now.instant),
                ToAgent::Challenge(_) | ToAgent::Rejoin(_) | ToAgent::Reboot { .. } => {}
                ToAgent::Recheck => self.tell_keeper(&ToKeeper::Recheck),
                ToAgent::RollCall => self.overlay.tell_root(ToRoot::Present),
                ToAgent::Ping(call) => self.overlay.tell_agents(from, ToAgent::Pong(call)),
            },
        }
    }

    pub(super) fn handle_probed(&mut self, now: Now, probed: Probed) {
        let (monitor, overlay) = (&mut self.monitor, &mut self.overlay);
        match probed {
            Probed::Measure(sample) => monitor.handle_sample(now.instant, sample, overlay),
            Probed::Health(verdict) => monitor.handle_verdict(now.instant, verdict, overlay),
            Probed::Reboot(clause) => monitor.handle_no_reboot(clause),
            Probed::Examine(found) => self.handle_examined(now, found),
        }
    }

    pub(super) fn handle_keeper(&mut self, now: Instant, bytes: &Bytes) {
        match frame::decode(bytes) {
            Ok(FromKeeper::Send { to, bulk, payload }) => self.overlay.post(to, payload, bulk),
            Ok(FromKeeper::Want(hash)) => self.fetch_for_keeper(now, hash),
            Ok(FromKeeper::Inventory(mut inventory)) => {
                inventory.version = inventory.version.min(self.version);
                self.reports_sent += 1;
                self.checkups.has_old_keeper = inventory.is_retiring;
                let (contact, parent) = (
                    self.overlay.contact(),
                    self.overlay.parent().map(|edge| edge.rank),
                );
                self.overlay.tell_root(ToRoot::Report(Box::new(Report {
                    contact,
                    serial: self.reports_sent,
                    parent,
                    fanout: self.overlay.fanout(),
                    vitals: self.monitor.report(now, inventory.containment),
                    inventory,
                })));
            }
            Err(error) => warn!("ignoring a malformed message from the keeper: {error}"),
        }
    }

    /// Makes the keeper say what it holds, which the root needs before it gives this node work.
    pub(super) fn attach_keeper(&mut self) {
        if let Some(rank) = self.overlay.rank() {
            let site = Site {
                node: node_of(rank),
                name: self.name.clone(),
                socket: self.socket.clone(),
                hooks: self.hooks.clone(),
                topology: self.topology.clone(),
                allocation: self.allocation.clone(),
            };
            self.tell_keeper(&ToKeeper::Attached(site));
        }
    }
}
