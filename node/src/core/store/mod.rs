//! The agent's part in the store: reads and blobs on every node, and custody on holders of the log.

mod blobs;
mod custody;
mod gauge;
mod loading;
mod mending;
mod reads;
mod upkeep;

use std::time::Instant;

use banyan_kvs::MemberId;
use banyan_overlay::Contact;
use banyan_sched::ClusterVersion;
use banyan_store::archive::{Health, Report, Task};
use banyan_store::faults::{self, Judge, Sources};
use banyan_store::{Hash, Lookup};
use tracing::{error, warn};

pub use self::blobs::Blobs;
pub use self::custody::Custody;
use self::custody::News;
use self::gauge::Gauge;
pub use self::reads::Reads;
use super::book::AddressBook;
use super::log::{LogCopy, contact_of};
use super::{Core, Now};
use crate::protocol::{Direct, ToKeeper};
use crate::state::State;

/// How the two files of a holder are doing.
#[derive(Default)]
pub struct Disks {
    log: Health,
    blobs: Health,
    gauge: Gauge,
}

impl Disks {
    pub fn worst(&self) -> Health {
        self.log.clone().max(self.blobs.clone())
    }
}

fn is_up(state: &State, member: MemberId) -> bool {
    let seat = state.council.seats().get(&member);
    let rank = seat.and_then(|seat| state.nodes.of_peer(seat.peer?));
    rank.is_some_and(|rank| state.nodes.up().contains(rank))
}

fn sources(parent: Option<Contact>, log: Option<&LogCopy>, book: &AddressBook) -> Sources<Contact> {
    let (mut holders, mut judge) = (Vec::new(), Judge::Nobody);
    if let Some(log) = log {
        let (own, leader) = (log.replica.id(), log.replica.leader());
        // A new holder knows of the others only from the snapshot that it is offered.
        let offered = log.custody.offered_state();
        let state = offered.unwrap_or(&log.state);
        let contact = |member| contact_of(member, state, book);
        let seats = state.council.seats();
        // Only a state that is up to date tells who is not worth waiting for.
        let is_current = log.root.is_some() || offered.is_some();
        let may_answer = |it| !is_current || is_up(state, it) || log.replica.is_caught_up(it);
        let others = seats.keys().copied();
        let others = others.filter(|&it| it != own && Some(it) != leader && may_answer(it));
        holders.extend(leader.filter(|&it| it != own).and_then(contact));
        // Any other sole holder is about to lead, and may have entries to apply first that make the blob.
        let is_stuck_alone = seats.keys().eq([&own]) && log.custody.lost_index_nodes() != Some(0);
        if log.root.is_some() || is_stuck_alone {
            judge = Judge::Itself;
        } else if !holders.is_empty() {
            judge = Judge::Leader;
        }
        holders.extend(others.filter_map(contact));
    }
    Sources {
        parent,
        holders,
        judge,
    }
}

impl Core {
    pub(super) fn handle_archived(&mut self, now: Now, report: Report) {
        match report {
            Report::Sealed => self.with_root(now, |root, cx| root.handle_sealed(cx)),
            Report::Read(hash, reading) => {
                self.blobs.faults.handle_reading(now.instant, hash, reading)
            }
            Report::Health(health) => {
                match &health {
                    Health::Sound => warn!("the disk has room for blobs again"),
                    Health::NearlyFull => warn!("the disk is nearly full"),
                    Health::Failing(cause) => {
                        error!("cannot store blobs: {cause}; trying again until it works")
                    }
                }
                self.disks.blobs = health;
                self.report_health(now);
            }
            Report::Room(room) => {
                self.disks.gauge.handle_room(room);
                self.report_room(now);
            }
            Report::Done(ticket, outcome) if self.recovery.awaits(ticket) => {
                self.handle_recovery_saved(now, outcome)
            }
            Report::Done(ticket, outcome) => {
                if let Some(log) = &mut self.log {
                    log.handle_done(ticket, outcome);
                }
            }
        }
    }

    pub(super) fn handle_log_health(&mut self, now: Now, health: Health) {
        self.disks.log = health;
        self.report_health(now);
    }

    /// Says whether anything happened.
    pub(super) fn settle_store(&mut self, now: Now) -> bool {
        let gauge = &mut self.disks.gauge;
        let news = match &mut self.log {
            Some(log) => {
                if gauge.is_due(&self.blobs) {
                    gauge.measure(&mut self.blobs, log.replica.applied());
                }
                log.advance(now.instant, &mut self.blobs, gauge.is_short())
            }
            None => Vec::new(),
        };
        let mut any = !news.is_empty();
        for news in news {
            match news {
                News::Upkept(to, call, report) => {
                    self.tell_holder(now, to, Direct::Upkept(call, report))
                }
                News::Unreadable => {
                    self.discard_log(now.instant, "no node has the blobs that it names")
                }
            }
        }
        let parent = self.overlay.parent().map(|edge| edge.contact);
        let faults = &mut self.blobs.faults;
        faults.set_has_archive(self.log.is_some());
        faults.settle(now.instant, || {
            sources(parent, self.log.as_ref(), &self.book)
        });
        while let Some(output) = self.blobs.faults.poll_output() {
            any = true;
            self.obey_faults(now, output);
        }
        self.reads.settle(now.instant, &mut self.overlay);
        while let Some((call, result)) = self.reads.poll_answer() {
            self.clients.answer(call, result);
        }
        any
    }

    fn obey_faults(&mut self, now: Now, output: faults::Output<Contact>) {
        match output {
            faults::Output::Send(to, message) => {
                self.overlay
                    .send_direct(now.instant, to, Direct::Blobs(message))
            }
            faults::Output::Read(hash) => self.blobs.ask(Task::Read(hash)),
            faults::Output::Keep(blob) => {
                let mendings = self.log.iter_mut().flat_map(|log| log.custody.mendings());
                mendings.for_each(|mending| mending.handle_kept(&blob));
                self.blobs.keep(blob);
            }
            faults::Output::Resolved(hash) => {
                let mendings = self.log.iter_mut().flat_map(|log| log.custody.mendings());
                mendings.for_each(|mending| mending.handle_resolved(hash));
                self.reads
                    .handle_resolved(now.instant, &mut self.blobs, hash);
                self.with_root(now, |root, _| root.handle_change());
                if self.blobs.for_keeper.remove(&hash) {
                    self.fetch_for_keeper(now.instant, hash);
                }
            }
        }
    }

    /// The leader, too, looks for the blob with each order, and fails the job if it is gone.
    pub(super) fn fetch_for_keeper(&mut self, now: Instant, hash: Hash) {
        match self.blobs.get(now, hash) {
            Lookup::Here(bytes) => self.tell_keeper(&ToKeeper::Blob(hash, bytes)),
            Lookup::Coming => _ = self.blobs.for_keeper.insert(hash),
            Lookup::Gone(_) => {}
        }
    }

    pub(super) fn beat_store(&mut self, now: Now) {
        self.blobs.faults.handle_beat(now.instant);
        (self.blobs.for_keeper).retain(|&hash| self.blobs.faults.is_wanted(hash));
        self.reads.retain(|call| self.clients.is_waiting(call));
        self.reads
            .retry(now.instant, &mut self.blobs, self.overlay.is_attached());
        // The archive is busy, and the leader must not forget what it last heard.
        if self.disks.gauge.is_measuring() {
            self.report_room(now);
        }
        let administrator = self.clients.administrator();
        self.with_root(now, |root, cx| root.review_storage(cx, administrator));
        let health = self.disks.worst();
        if let Some(log) = &mut self.log {
            log.beat_custody(now.instant, &mut self.blobs, &health);
            (self.disks.gauge).measure(&mut self.blobs, log.replica.applied());
        }
        if self.disks.blobs != Health::Sound {
            self.blobs.ask(Task::Retry);
        }
        if health != Health::Sound {
            self.report_health(now);
        }
    }

    pub(super) fn reroute_store(&mut self, now: Now) {
        // A new leader that knew of no other failing disk would give up the lead for its own.
        if self.disks.worst() != Health::Sound {
            self.report_health(now);
        }
        self.report_room(now);
        let parent = self.overlay.parent().map(|edge| edge.contact);
        self.blobs.faults.handle_rerouted(parent);
        self.reads.handle_rerouted();
        self.reads
            .retry(now.instant, &mut self.blobs, self.overlay.is_attached());
    }

    fn report_room(&mut self, now: Now) {
        let version = self.log.as_ref().map(|log| log.state.version());
        if let Some((room, index)) = self.disks.gauge.reading
            && version >= Some(ClusterVersion::V2)
        {
            self.tell_leader(now, Direct::Room(room, index));
        }
    }

    fn report_health(&mut self, now: Now) {
        self.tell_leader(now, Direct::Disk(self.disks.worst()));
    }

    /// The holder may be this very agent.
    fn tell_holder(&mut self, now: Now, to: Contact, message: Direct) {
        if to.peer == self.overlay.contact().peer {
            self.handle_direct(now, to, message);
        } else {
            self.overlay.send_direct(now.instant, to, message);
        }
    }
}
