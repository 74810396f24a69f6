//! This agent's Raft membership: creating its replica, announcing it to the other replicas, and discarding
//! it.

use std::time::{Duration, Instant};

use banyan_overlay::{Contact, PeerId};
use banyan_protocol::{Direct, ReplicaAnnouncement};
use banyan_raft::{LogPosition, LogSummary, MemberId, Replica, StoredLog, Write, Written};
use banyan_state::State;
use banyan_store::blob_store::BlobRequest;
use tracing::{info, warn};

use super::Agent;
use crate::address_book::contact_of;
use crate::io::{Now, Output};
use crate::leader::Leader;
use crate::local_replica::LocalReplica;
use crate::stale_log_check::nodes_to_ask;

/// A recruit is a node that the leader has asked to create a replica. That replica is discarded if it is
/// still empty and has had no Raft message for this long.
const UNCLAIMED_AFTER: Duration = Duration::from_secs(60);

impl Agent {
    pub(super) fn replica(&self) -> Option<&Replica> {
        self.raft.as_ref().map(|log| &log.replica)
    }

    pub(super) fn state(&self) -> Option<&State> {
        self.raft.as_ref().map(|log| &log.state)
    }

    pub(super) fn create_log(&mut self, now: Instant, stored: StoredLog) {
        let mut replica = Replica::create(now, stored, self.rng.u64(..));
        if let Some(bytes) = self.compaction_bytes {
            replica.set_compaction_bytes(bytes);
        }
        self.raft = Some(LocalReplica::new(now, replica));
    }

    pub(super) fn discard_log(&mut self, now: Instant, reason: &str) {
        if self.raft.take().is_some() {
            info!("setting this node's copy of the log aside: {reason}");
            self.overlay.set_leader_term(now, None);
            self.blobs.enqueue(BlobRequest::Close);
            self.outputs.push_back(Output::WriteLog(Write::set_aside()));
        }
    }

    /// Draws a new member id. It is at least 2^32, so it cannot clash with the founders' ids, which count
    /// from 1.
    pub(super) fn random_member_id(&mut self) -> MemberId {
        MemberId(self.rng.u64(1 << 32..))
    }

    pub(super) fn found_if_due(&mut self, now: Now) {
        if let Some((id, founders)) = self.seeds.poll_founding(now.instant) {
            let (number, count) = (id.0, founders.len());
            info!("founding a new instance, as founder {number} of {count}");
            self.create_log(now.instant, StoredLog::founding(id, &founders));
            self.contact_seeds(now.instant);
        }
    }

    /// Before the first election there is no leader to wait for, so the first founder campaigns at once.
    pub(super) fn campaign_if_first_founder(&mut self) {
        if let Some(LocalReplica { replica, state, .. }) = &mut self.raft
            && replica.id() == MemberId(1)
            && replica.leader().is_none()
            && state.instance().is_none()
            && replica.term() <= StoredLog::FOUNDING_TERM
        {
            replica.campaign();
        }
    }

    pub(super) fn announce_to(&mut self, now: Instant, to: Contact) {
        if let Some(log) = &self.raft {
            let announcement = ReplicaAnnouncement {
                member: log.replica.id(),
                contact: self.overlay.contact(),
                founded: self.meta.instance.is_some(),
                version: self.version,
            };
            self.overlay
                .send_direct(now, to, Direct::Announce(announcement));
        }
    }

    pub(super) fn handle_announcement(
        &mut self,
        now: Now,
        from: Contact,
        announcement: ReplicaAnnouncement,
    ) {
        let (member, contact) = (announcement.member, announcement.contact);
        if contact.peer != from.peer || self.notify_if_removed(now.instant, member, from) {
            return;
        }
        if announcement.founded {
            self.seeds.set_instance_exists();
        }
        // Keep an agent that does not support the cluster version out of the address book, from which the
        // leader recruits.
        if self.state().map(State::version) > Some(announcement.version) {
            return self.send_referral(now.instant, from);
        }
        let is_new = self.addresses.record(now.instant, member, contact);
        self.send_referral(now.instant, from);
        if is_new {
            self.send_join_request(now.instant, contact);
            self.campaign_if_first_founder();
            self.with_leader(now, |leader, _| leader.mark_dirty());
        }
    }

    /// If `member` has been removed from the Raft membership, tells its agent `from` so and returns true.
    fn notify_if_removed(&mut self, now: Instant, member: MemberId, from: Contact) -> bool {
        let is_excluded =
            matches!(self.state(), Some(state) if state.council().excludes(member, from.peer));
        if is_excluded {
            self.overlay
                .send_direct(now, from, Direct::MemberRemoved(member));
        }
        is_excluded
    }

    pub(super) fn handle_raft_message(
        &mut self,
        now: Instant,
        from: Contact,
        message: banyan_raft::Message,
    ) {
        if self.notify_if_removed(now, message.from(), from) {
            return;
        }
        self.addresses.record_if_newer(now, message.from(), from);
        match &mut self.raft {
            Some(log) if log.replica.id() == message.to() => {
                log.last_heard = now;
                if message.is_leader_transfer() {
                    log.hand_over_requested_at = Some(now);
                }
                let is_from_leader = message.is_from_leader();
                log.replica.handle_message(message);
                // A stale log is one that was restored from an old copy. It is kept until there is a leader,
                // as `banyan recover` may have nothing better.
                if is_from_leader && log.replica.has_stale_log() {
                    warn!("this node's log was put back from an old copy");
                    self.discard_log(now, "it lacks entries that this node has acknowledged");
                }
            }
            _ if message.expects_answer() => {
                self.overlay
                    .send_direct(now, from, Direct::NoReplica(message.to()))
            }
            _ => {}
        }
    }

    /// The leader is recruiting this node. The member id is drawn here and stored only in the log's file, so
    /// a node that has lost its disk never comes back as the same member.
    pub(super) fn handle_recruit(&mut self, now: Instant, leader: Contact) {
        if self.meta.instance.is_none() {
            return;
        }
        if self.raft.is_none() {
            let id = self.random_member_id();
            self.create_log(now, StoredLog::joining(id));
        }
        self.announce_to(now, leader);
    }

    pub(super) fn handle_member_removed(&mut self, now: Instant, member: MemberId) {
        self.addresses.remove(member);
        if self.replica().is_some_and(|own| own.id() == member) {
            self.seeds.set_instance_exists();
            self.discard_log(now, "it has left the council");
        }
    }

    pub(super) fn handle_log_written(&mut self, written: Written) {
        let Some(log) = &mut self.raft else { return };
        let was_durable = log.replica.is_durable();
        log.replica.handle_written(written);
        if !was_durable {
            self.campaign_if_first_founder();
        }
    }

    pub(super) fn tick_replica(&mut self, now: Now) {
        self.with_leader(now, Leader::handle_tick);
        let Some(log) = &mut self.raft else {
            if self.seeds.is_listening() {
                self.contact_seeds(now.instant);
            }
            return;
        };
        log.scheduler.handle_tick(now.instant);
        if log.replica.membership().voters.is_empty()
            && now.instant >= log.last_heard + UNCLAIMED_AFTER
        {
            return self.discard_log(now.instant, "no leader has claimed it");
        }
        // A replica that hears from no leader may have been removed. If so, the leader answers the
        // announcement with `MemberRemoved`.
        if log.leader.is_none()
            && now.instant >= log.last_heard + banyan_overlay::TICK
            && let Some(leader) = self.overlay.leader()
        {
            self.announce_to(now.instant, leader.contact);
        }
        self.request_log_summaries(now.instant);
        self.contact_seeds(now.instant);
    }

    /// Takes the voters that the node `from` remembers, for the check for a stale log.
    pub(super) fn handle_known_voters(
        &mut self,
        now: Instant,
        from: PeerId,
        mut voters: Vec<Contact>,
    ) {
        if let Some(log) = &mut self.raft
            && let Some(check) = &mut log.stale_log_check
        {
            let own = self.overlay.contact().peer;
            voters.retain(|voter| voter.peer != own);
            let nodes = nodes_to_ask(&log.replica, &log.state, own);
            for voter in check.handle_known_voters(from, voters, &nodes) {
                self.announce_to(now, voter);
            }
        }
    }

    pub(super) fn handle_log_summary(
        &mut self,
        now: Instant,
        member: MemberId,
        log_summary: Option<&LogSummary>,
    ) {
        let Some(log) = &mut self.raft else { return };
        if let Some(summary) = log_summary {
            log.replica.handle_log_summary(summary);
        }
        if let Some(check) = &mut log.stale_log_check {
            check.handle_answer(now, &log.replica, member, log_summary);
        }
    }

    /// Holds back elections as the check for a stale log requires. Must be called before each poll of the
    /// replica, because a sole voter may elect itself in any poll.
    pub(super) fn update_min_electable(&mut self, now: Instant) {
        let Some(log) = &mut self.raft else { return };
        let Some(check) = &log.stale_log_check else {
            return;
        };
        let (switch, generation) = (&self.generation_switch, self.meta.generation);
        let min_electable = if log.replica.leader().is_some() {
            log.stale_log_check = None;
            None
        } else if switch.is_expected(generation, &log.replica) {
            Some(LogPosition::MAX)
        } else {
            let nodes = nodes_to_ask(&log.replica, &log.state, self.overlay.contact().peer);
            check.min_electable(now, &log.replica, &nodes)
        };
        log.replica.set_min_electable(min_electable);
    }

    /// Sends the first requests for log summaries, as soon as the log has been replayed after a start.
    pub(super) fn start_stale_log_check(&mut self, now: Instant) {
        if let Some(log) = &mut self.raft
            && let Some(check) = &mut log.stale_log_check
            && !std::mem::replace(&mut check.has_asked, true)
        {
            self.request_log_summaries(now);
        }
    }

    /// Announces this replica to the other replicas and to [`nodes_to_ask`]. Each answers with a referral,
    /// which carries its log summary if it has a log.
    fn request_log_summaries(&mut self, now: Instant) {
        let is_checking = |log: &&LocalReplica| log.stale_log_check.is_some();
        let Some(log) = self.raft.as_ref().filter(is_checking) else {
            return;
        };
        let voters = log.replica.membership().voters.iter();
        let contact = |&voter| contact_of(voter, &log.state, &self.addresses);
        let mut contacts = Vec::from_iter(voters.filter_map(contact));
        let nodes = nodes_to_ask(&log.replica, &log.state, self.own_peer());
        for contact in self.known_replicas().into_iter().chain(nodes) {
            if contacts.iter().all(|known| known.peer != contact.peer) {
                contacts.push(contact);
            }
        }
        for contact in contacts {
            self.announce_to(now, contact);
        }
    }
}
