//! How this agent comes to hold a copy of the log, finds the other holders, and gives it up.

use std::time::{Duration, Instant};

use banyan_kvs::{self as kvs, MemberId, Replica, Stored, Write, Written};
use banyan_overlay::Contact;
use banyan_store::archive::Task;
use tracing::{info, warn};

use super::log::LogCopy;
use super::root::Root;
use super::{Core, Now, Output};
use crate::protocol::{Announcement, Direct};

/// A copy that was made for an invitation is dropped if no leader has filled it in this time.
const UNCLAIMED_AFTER: Duration = Duration::from_secs(60);

impl Core {
    pub(super) fn create_log(&mut self, now: Instant, stored: Stored) {
        let mut replica = Replica::create(now, stored, self.rng.u64(..));
        self.compaction_bytes
            .into_iter()
            .for_each(|bytes| replica.set_compaction_bytes(bytes));
        self.log = Some(LogCopy::new(now, replica));
    }

    pub(super) fn discard_log(&mut self, now: Instant, why: &str) {
        if self.log.take().is_some() {
            info!("setting this node's copy of the log aside: {why}");
            self.overlay.lead(now, None);
            self.blobs.ask(Task::Close);
            self.outputs.push_back(Output::Log(Write::set_aside()));
        }
    }

    /// A new id, which no founder has and no earlier copy had.
    pub(super) fn draw_member_id(&mut self) -> MemberId {
        MemberId(self.rng.u64(1 << 32..))
    }

    pub(super) fn found_if_due(&mut self, now: Now) {
        if let Some((id, founders)) = self.seeds.poll_founding(now.instant) {
            info!(
                "founding a new instance, as founder {} of {}",
                id.0,
                founders.len()
            );
            self.create_log(now.instant, Stored::founding(id, &founders));
            self.visit_seeds(now.instant);
        }
    }

    /// Before the first election there is no leader to wait for, so the first founder stands at once.
    pub(super) fn hurry_founding(&mut self) {
        if let Some(LogCopy { replica, state, .. }) = &mut self.log
            && replica.id() == MemberId(1)
            && replica.leader().is_none()
            && state.instance.is_none()
            && replica.term() <= Stored::FOUNDING_TERM
        {
            replica.campaign();
        }
    }

    pub(super) fn announce_to(&mut self, now: Instant, to: Contact) {
        if let Some(log) = &self.log {
            let (member, contact) = (log.replica.id(), self.overlay.contact());
            let announcement = Announcement {
                member,
                contact,
                founded: self.memory.instance.is_some(),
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
        announcement: Announcement,
    ) {
        let Announcement {
            member,
            contact,
            founded,
            version,
        } = announcement;
        if contact.peer != from.peer || self.dismiss_if_excluded(now.instant, member, from) {
            return;
        }
        if founded {
            self.seeds.hear_of_instance();
        }
        // The leader recruits only copies that are in the book.
        if (self.log.as_ref()).is_some_and(|log| version < log.state.version()) {
            return self.refer(now.instant, from);
        }
        let is_new = self.book.hear(now.instant, member, contact);
        self.refer(now.instant, from);
        if is_new {
            self.apply_to(now.instant, contact);
            self.hurry_founding();
            self.with_root(now, |root, _| root.handle_change());
        }
    }

    fn dismiss_if_excluded(&mut self, now: Instant, member: MemberId, from: Contact) -> bool {
        let is_excluded = self
            .log
            .as_ref()
            .is_some_and(|log| log.state.council.excludes(member, from.peer));
        if is_excluded {
            self.overlay.send_direct(now, from, Direct::Dismiss(member));
        }
        is_excluded
    }

    pub(super) fn handle_log_message(
        &mut self,
        now: Instant,
        from: Contact,
        message: kvs::Message,
    ) {
        if self.dismiss_if_excluded(now, message.from(), from) {
            return;
        }
        self.book.overhear(now, message.from(), from);
        match self
            .log
            .as_mut()
            .filter(|log| log.replica.id() == message.to())
        {
            Some(log) => {
                log.heard = now;
                log.asked = message.is_hand_over().then_some(now).or(log.asked);
                let is_from_leader = message.is_from_leader();
                log.replica.handle_message(now, message);
                // Without a leader it is kept, as `recover` may have nothing better.
                if is_from_leader && log.replica.is_old_copy() {
                    warn!("this node's log was put back from an old copy");
                    self.discard_log(now, "it lacks entries that this node has acknowledged");
                }
            }
            None if message.expects_answer() => {
                self.overlay
                    .send_direct(now, from, Direct::Vacant(message.to()))
            }
            None => {}
        }
    }

    /// The id is drawn here and lives only in the log's file, so a lost disk is never the same member.
    pub(super) fn handle_invite(&mut self, now: Instant, leader: Contact) {
        if self.memory.instance.is_none() {
            return;
        }
        if self.log.is_none() {
            let id = self.draw_member_id();
            self.create_log(now, Stored::joining(id));
        }
        self.announce_to(now, leader);
    }

    pub(super) fn handle_dismissal(&mut self, now: Instant, member: MemberId) {
        self.book.forget(member);
        if self
            .log
            .as_ref()
            .is_some_and(|log| log.replica.id() == member)
        {
            self.seeds.hear_of_instance();
            self.discard_log(now, "it has left the council");
        }
    }

    pub(super) fn handle_logged(&mut self, now: Now, written: Written) {
        let Some(log) = &mut self.log else { return };
        let was_durable = log.replica.is_durable();
        log.replica.handle_written(now.instant, written);
        if !was_durable {
            self.hurry_founding();
        }
    }

    pub(super) fn beat_log(&mut self, now: Now) {
        self.with_root(now, Root::handle_beat);
        let Some(log) = &mut self.log else {
            if self.seeds.is_listening() {
                self.visit_seeds(now.instant);
            }
            return;
        };
        log.scheduler.handle_beat(now.instant);
        if log.replica.membership().voters.is_empty() && now.instant >= log.heard + UNCLAIMED_AFTER
        {
            return self.discard_log(now.instant, "no leader has claimed it");
        }
        // A copy that hears from no leader may have been dismissed, which the leader will say.
        let leader = self
            .overlay
            .leader()
            .filter(|_| log.root.is_none() && now.instant >= log.heard + banyan_overlay::BEAT);
        leader
            .into_iter()
            .for_each(|leader| self.announce_to(now.instant, leader.contact));
        self.ask_witnesses(now.instant);
        self.visit_seeds(now.instant);
    }
}
