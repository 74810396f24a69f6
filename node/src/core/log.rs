//! This agent's copy of the log: founding it, keeping it, leading it and giving it up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_kvs::{self as kvs, MemberId, Replica, Stored, Write, Written};
use banyan_overlay::{Contact, InstanceId, frame};
use banyan_sched::Stamp;
use tracing::info;

use super::book::AddressBook;
use super::root::{Context, Root};
use super::scheduler::Scheduler;
use super::{Core, Now, Output};
use crate::protocol::{Announcement, Direct};
use crate::state::{Command, Entry, State};

/// A copy that was made for an invitation is dropped if no leader has filled it in this time.
const UNCLAIMED_AFTER: Duration = Duration::from_secs(60);

pub struct LogCopy {
    pub replica: Replica,
    pub state: State,
    pub scheduler: Scheduler,
    /// Present while this copy leads.
    pub root: Option<Root>,
    /// The instance's uptime at some moment, from which this agent counts on if it comes to lead.
    uptime: (Duration, Instant),
    /// The leader that was last known, and when a message last came.
    leader: Option<MemberId>,
    heard: Instant,
}

impl LogCopy {
    pub fn new(now: Instant, replica: Replica) -> Self {
        let (state, scheduler) = Default::default();
        Self {
            replica,
            state,
            scheduler,
            root: None,
            uptime: (Duration::ZERO, now),
            leader: None,
            heard: now,
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.replica
            .poll_timeout()
            .into_iter()
            .chain(self.root.as_ref().and_then(Root::poll_timeout))
            .min()
    }

    fn stamp(&self, now: Now) -> Stamp {
        Stamp {
            wall: now.wall,
            uptime: self.uptime.0 + (now.instant - self.uptime.1),
        }
    }

    fn catch_up_clock(&mut self, now: Now) {
        self.uptime = (
            self.stamp(now).uptime.max(self.state.stamp.uptime),
            now.instant,
        );
    }
}

/// The latest known boot of the agent that holds `member`.
pub fn contact_of(member: MemberId, state: &State, book: &AddressBook) -> Option<Contact> {
    let Some(peer) = state
        .council
        .seats()
        .get(&member)
        .and_then(|seat| seat.peer)
    else {
        return book.get(member);
    };
    let listed = state
        .nodes
        .of_peer(peer)
        .and_then(|rank| state.nodes.get(rank))
        .map(|(member, _)| member.contact);
    book.get(member)
        .filter(|heard| heard.peer == peer)
        .into_iter()
        .chain(listed)
        .max_by_key(|contact| contact.boot)
}

impl Core {
    /// Does nothing unless this agent leads.
    pub(super) fn with_root(&mut self, now: Now, act: impl FnOnce(&mut Root, &mut Context)) {
        let Some(log) = &mut self.log else { return };
        let stamp = log.stamp(now);
        if let LogCopy {
            root: Some(root),
            replica,
            state,
            ..
        } = log
        {
            act(
                root,
                &mut Context {
                    now: now.instant,
                    stamp,
                    state,
                    replica,
                    overlay: &mut self.overlay,
                    book: &self.book,
                },
            );
        }
    }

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
        } = announcement;
        if contact.peer != from.peer || self.dismiss_if_excluded(now.instant, member, from) {
            return;
        }
        if founded {
            self.seeds.hear_of_instance();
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
                log.replica.handle_message(now, message);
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
        self.visit_seeds(now.instant);
    }

    /// Offers the lead to a voter that could take it at once.
    pub(super) fn hand_over(&mut self) {
        let Some(LogCopy {
            replica,
            root: Some(_),
            ..
        }) = &mut self.log
        else {
            return;
        };
        let mut others = replica
            .membership()
            .voters
            .iter()
            .copied()
            .filter(|&voter| voter != replica.id());
        if let Some(successor) = others.find(|&voter| replica.is_caught_up(voter)) {
            replica.hand_over(successor);
        }
    }

    /// The successor needs this agent's vote as much as any, so it lasts until there is a new leader.
    pub(super) fn is_handing_over(&self) -> bool {
        self.log
            .as_ref()
            .is_some_and(|log| match log.replica.leader() {
                Some(leader) => leader == log.replica.id() && log.replica.is_changing(),
                None => log.replica.membership().voters.len() > 1,
            })
    }

    /// Carries out what the log asks, and says whether anything happened.
    pub(super) fn drain_log(&mut self, now: Now) -> bool {
        let mut any = false;
        while let Some(log) = &mut self.log
            && let Some(output) = log.replica.poll_output(now.instant)
        {
            any = true;
            match output {
                kvs::Output::Write(write) => self.outputs.push_back(Output::Log(write)),
                kvs::Output::WantImage => log.replica.checkpoint(Arc::new(log.state.clone())),
                kvs::Output::Readable(token) => {
                    self.with_root(now, |root, cx| root.handle_readable(cx, token))
                }
                kvs::Output::Send(message) => {
                    if let Some(to) = contact_of(message.to(), &log.state, &self.book) {
                        self.overlay
                            .send_direct(now.instant, to, Direct::Log(message));
                    }
                }
                kvs::Output::Restore { state, .. } => match frame::decode(&state) {
                    Ok(state) => {
                        log.state = state;
                        log.scheduler.handle_applied(true);
                        log.catch_up_clock(now);
                    }
                    Err(error) => self.fail_on_log(now.instant, &error),
                },
                kvs::Output::Apply { index, command } => match frame::decode::<Entry>(&command) {
                    Ok(entry) => {
                        log.scheduler
                            .handle_applied(matches!(entry.command, Command::Start { .. }));
                        let effects = log.state.apply(index, entry);
                        log.catch_up_clock(now);
                        self.with_root(now, |root, cx| root.handle_effects(cx, effects));
                    }
                    Err(error) => self.fail_on_log(now.instant, &error),
                },
            }
        }
        self.follow_log(now);
        any | self.update_role(now)
    }

    /// Skipping an entry would make this copy differ from the others.
    fn fail_on_log(&mut self, now: Instant, error: &frame::Malformed) {
        self.log = None;
        self.exit(
            now,
            Err(format!(
                "the log holds something that this release cannot read ({error}); upgrade this node"
            )),
        );
    }

    /// The log says which instance and generation this agent is in, unless it has heard of a later one.
    fn follow_log(&mut self, now: Now) {
        let Some(LogCopy {
            replica,
            state:
                State {
                    instance: Some(instance),
                    generation,
                    ..
                },
            ..
        }) = &self.log
        else {
            return;
        };
        if self.memory.instance.is_some_and(|own| own != *instance)
            || *generation < self.memory.generation
        {
            self.discard_log(now.instant, "it belongs to an earlier council");
        } else if replica.is_durable() {
            self.belong_to(now.instant, *instance, *generation);
        }
    }

    fn update_role(&mut self, now: Now) -> bool {
        let Some(log) = &mut self.log else {
            return false;
        };
        let term = log.replica.is_leading().then(|| log.replica.term());
        let has_changed = log.root.as_ref().map(Root::term) != term;
        if has_changed {
            match term {
                Some(term) => info!("leading the council in term {term}"),
                None => info!("no longer leading the council"),
            }
            log.root = term.map(|term| Root::new(now.instant, term, &log.state));
            log.scheduler = Scheduler::default();
            self.overlay.lead(now.instant, None);
        }
        let leader = log.replica.leader();
        if std::mem::replace(&mut log.leader, leader) != leader
            && let Some(contact) =
                leader.and_then(|leader| contact_of(leader, &log.state, &self.book))
        {
            self.apply_to(now.instant, contact);
        }
        has_changed
    }

    /// Lets the leader and the scheduler act on what has changed.
    pub(super) fn steer(&mut self, now: Now) {
        if self.log.as_ref().is_some_and(|log| log.root.is_some()) {
            let (applicant, mut own_verdict) = (self.applicant(), None);
            let founding = self
                .log
                .as_ref()
                .is_some_and(|log| log.state.instance.is_none());
            let founding = founding.then(|| (InstanceId(self.rng.u64(..)), self.settings.clone()));
            self.with_root(now, |root, cx| {
                own_verdict = root.take_seat(cx, founding, applicant)
            });
            own_verdict.into_iter().for_each(|verdict| {
                self.handle_verdict(now.instant, self.overlay.contact().boot, verdict)
            });
            self.with_root(now, Root::settle);
        }
        let (Some(log), Some(rank)) = (&mut self.log, self.overlay.rank()) else {
            return;
        };
        if let Some(root) = &log.root {
            log.scheduler.set_usable(root.schedulable());
        }
        let Some((epoch, placements)) = log.scheduler.plan(now.instant, &log.state, rank) else {
            return;
        };
        if log.root.is_some() {
            self.with_root(now, |root, cx| root.handle_start(cx, epoch, placements));
        } else if let Some(leader) = log
            .replica
            .leader()
            .and_then(|leader| contact_of(leader, &log.state, &self.book))
        {
            self.overlay
                .send_direct(now.instant, leader, Direct::Start(epoch, placements));
        }
    }
}
