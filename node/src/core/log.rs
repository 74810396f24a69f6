//! Running this agent's copy of the log: applying its entries, and acting when it leads.

use std::fmt::Display;
use std::time::{Duration, Instant};

use banyan_kvs::{self as kvs, MemberId, Replica};
use banyan_overlay::{Contact, InstanceId, frame, net};
use banyan_sched::Stamp;
use tracing::info;

use super::book::AddressBook;
use super::root::{Context, Root};
use super::scheduler::Scheduler;
use super::store::Custody;
use super::timetable::Timetable;
use super::vetting::Vetting;
use super::{Core, Now, Output};
use crate::nest;
use crate::protocol::Direct;
use crate::state::{Entry, State};

/// An election that follows a hand-over within this time is due to it.
const HAND_OVER_TIME: Duration = Duration::from_secs(2);

pub struct LogCopy {
    pub replica: Replica,
    pub state: State,
    pub scheduler: Scheduler,
    timetable: Timetable,
    pub custody: Custody,
    /// Present from a restart until a leader is known.
    pub vetting: Option<Vetting>,
    /// Present while this copy leads.
    pub root: Option<Root>,
    /// The instance's uptime at some moment, from which this agent counts on if it comes to lead.
    uptime: (Duration, Instant),
    /// The leader that was last known, and when a message last came.
    leader: Option<MemberId>,
    pub heard: Instant,
    /// When a leader last asked this copy to take its place.
    pub asked: Option<Instant>,
}

impl LogCopy {
    pub fn new(now: Instant, replica: Replica) -> Self {
        let (state, scheduler, timetable, custody) = Default::default();
        Self {
            replica,
            state,
            scheduler,
            timetable,
            custody,
            vetting: None,
            asked: None,
            root: None,
            uptime: (Duration::ZERO, now),
            leader: None,
            heard: now,
        }
    }

    /// A copy that was found on disk.
    pub fn reopened(now: Instant, replica: Replica) -> Self {
        Self {
            vetting: Some(Vetting::new(now)),
            ..Self::new(now, replica)
        }
    }

    /// A leader without a rank is not yet the root, and does nothing on a timer.
    pub fn poll_timeout(&self, is_root: bool) -> Option<Instant> {
        self.replica
            .poll_timeout()
            .into_iter()
            .chain(self.scheduler.poll_timeout())
            .chain(
                self.root
                    .as_ref()
                    .filter(|_| is_root)
                    .and_then(Root::poll_timeout),
            )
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
                    is_enclosed: !self.allocation.is_empty(),
                    replica,
                    overlay: &mut self.overlay,
                    book: &self.book,
                    blobs: &mut self.blobs,
                    to_self: &mut self.to_self,
                    outputs: &mut self.outputs,
                },
            );
        }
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
        self.set_election_floor(now.instant);
        while let Some(log) = &mut self.log
            && let Some(output) = log.replica.poll_output(now.instant)
        {
            any = true;
            match output {
                kvs::Output::Write(write) => self.outputs.push_back(Output::Log(write)),
                kvs::Output::WantImage(mark) => log.handle_want_image(&mut self.blobs, mark),
                kvs::Output::Checkpointed(index) => {
                    log.handle_checkpointed(&mut self.blobs, index, self.recovery.is_saving())
                }
                kvs::Output::Offered { index, state } => {
                    if let Err(error) = log.handle_offered(index, &state) {
                        self.fail_on_log(now.instant, &error);
                    }
                }
                kvs::Output::Readable(token) => {
                    self.with_root(now, |root, cx| root.handle_readable(cx, token))
                }
                kvs::Output::Send(message) => {
                    if let Some(to) = contact_of(message.to(), &log.state, &self.book) {
                        self.overlay
                            .send_direct(now.instant, to, Direct::Log(message));
                    }
                }
                kvs::Output::Restore { index, state } => {
                    match log.handle_restore(&mut self.blobs, index, &state) {
                        Ok(()) => {
                            log.scheduler.handle_restored();
                            log.catch_up_clock(now);
                        }
                        Err(error) => self.fail_on_log(now.instant, &error),
                    }
                }
                kvs::Output::Apply { index, command } => match frame::decode::<Entry>(&command) {
                    Ok(entry) => {
                        log.scheduler.handle_applied(&entry.command, &log.state);
                        let effects = log.state.apply(index, entry);
                        for work in log.state.take_work() {
                            self.blobs.handle_work(now.instant, work);
                        }
                        log.catch_up_clock(now);
                        self.with_root(now, |root, cx| root.handle_effects(cx, effects));
                    }
                    Err(error) => self.fail_on_log(now.instant, &error),
                },
            }
            self.check_log_version(now.instant);
            self.set_election_floor(now.instant);
        }
        self.follow_log(now);
        any | self.update_role(now)
    }

    /// A copy that went on by its own, older rules would differ from the others.
    fn check_log_version(&mut self, now: Instant) {
        let version = self.log.as_ref().map(|log| log.state.version());
        if let Some(version) = version.filter(|&version| version > self.version) {
            self.fail_on_log(now, &format_args!("cluster version {version}"));
        }
    }

    /// Skipping an entry would make this copy differ from the others.
    fn fail_on_log(&mut self, now: Instant, error: &dyn Display) {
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
            self.belong_to(now.instant, *instance, *generation, None);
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
            let host = nest::host(&self.allocation);
            let is_heir = log
                .asked
                .is_some_and(|at| now.instant < at + HAND_OVER_TIME);
            log.root = term.map(|term| Root::new(now.instant, (term, is_heir), &log.state, host));
            log.scheduler = Scheduler::default();
            log.replica.set_irreplaceable(false);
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

    /// Only the leader talks to other instances, and a new one starts afresh.
    pub(super) fn handle_kin(&mut self, now: Now, event: net::Event) {
        match self.review_kin() {
            true => self.with_root(now, |root, cx| root.handle_kin(cx, event)),
            false => (self.outputs).push_back(Output::Net(net::Command::Close(event.connection()))),
        }
    }

    /// Drops the connections to other instances that an earlier term has left, and says whether it leads.
    fn review_kin(&mut self) -> bool {
        let term = self
            .log
            .as_ref()
            .and_then(|log| log.root.as_ref())
            .map(Root::term);
        if std::mem::replace(&mut self.kin_term, term).is_some_and(|last| Some(last) != term) {
            self.outputs.push_back(Output::Net(net::Command::DropKin));
        }
        term.is_some()
    }

    /// Lets the leader and the scheduler act on what has changed.
    pub(super) fn steer(&mut self, now: Now) {
        if self.review_kin() {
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
        self.schedule(now);
        self.with_root(now, Root::lend);
    }

    fn schedule(&mut self, now: Now) {
        let (Some(log), Some(rank)) = (&mut self.log, self.overlay.rank()) else {
            return;
        };
        if let Some(root) = &log.root {
            log.scheduler.set_scope(root.scope());
        }
        let times = (now.instant, log.stamp(now).uptime);
        let Some((epoch, placements)) = log.scheduler.plan(times, &log.state, rank) else {
            return;
        };
        self.tell_leader(now, Direct::Start(epoch, placements));
    }

    pub(super) fn fire_cron(&mut self, now: Now) {
        if let (Some(log), Some(rank)) = (&mut self.log, self.overlay.rank())
            && let Some((epoch, due)) = log.timetable.due(now.wall, &log.state, rank)
        {
            self.tell_leader(now, Direct::Fire(epoch, due));
        }
    }

    /// From a holder of the log. The leader may be this very agent.
    pub(super) fn tell_leader(&mut self, now: Now, message: Direct) {
        let Some(log) = &self.log else { return };
        if log.root.is_some() {
            self.handle_direct(now, self.overlay.contact(), message);
        } else if let Some(leader) = log
            .replica
            .leader()
            .and_then(|it| contact_of(it, &log.state, &self.book))
        {
            self.overlay.send_direct(now.instant, leader, message);
        }
    }
}
