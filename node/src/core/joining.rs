//! Getting a rank, and helping others to get theirs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_kvs::{MemberId, Testimony};
use banyan_overlay::{Contact, Generation, InstanceId, Origin, PeerId, SeedAnswer, Twin};
use tracing::{info, warn};

use super::book::AddressBook;
use super::post::Post;
use super::{Core, Life, Memory, Now, Output};
use crate::protocol::{Applicant, Direct, ToRoot, Verdict};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A member that has found no parent for this long asks the seeds, as the others may have moved.
const ORPHAN_WAIT: Duration = Duration::from_secs(3);
/// How often an agent that gets no rank says so.
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);
/// How many applicants wait for this agent to find the root. Others must ask again.
const MAX_WAITING: usize = 4096;
/// With this many connections an agent closes that of an applicant as soon as it has answered.
const CROWDED: usize = 256;

enum Target {
    Seed(usize),
    Peer(Contact),
}

struct Seeking {
    targets: Vec<Target>,
    next_ask: Instant,
    pause: Duration,
    next_complaint: Instant,
    /// Whether the first pause is over, so that every chance to ask is taken.
    is_eager: bool,
}

#[derive(Default)]
pub struct Joining {
    seeking: Option<Seeking>,
    /// Applicants that asked while this agent had no path to the root.
    waiting: BTreeMap<PeerId, Applicant>,
    /// A version of the roster that lists this agent.
    admitted_in: u64,
    /// The version of the roster whose voters are in the agent's memory.
    remembered: u64,
}

impl Joining {
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.seeking.as_ref().map(|seeking| seeking.next_ask)
    }
}

/// Those that have been heard from, and the remembered voters that have not.
fn holders(book: &AddressBook, memory: &Memory, own: PeerId) -> Vec<Contact> {
    let heard: Vec<_> = book.entries().map(|(_, contact)| contact).collect();
    let remembered = (memory.council.iter())
        .filter(|voter| heard.iter().all(|contact| contact.peer != voter.peer));
    let all = heard.iter().chain(remembered).copied();
    all.filter(|contact| contact.peer != own).collect()
}

impl Core {
    /// The other agents that hold the log, as far as this one knows.
    pub(super) fn known_holders(&self) -> Vec<Contact> {
        holders(&self.book, &self.memory, self.overlay.contact().peer)
    }

    /// Asks one seed or remembered voter at a time, for as long as this agent has no place.
    pub(super) fn seek_rank(&mut self, now: Now) {
        let (now, has_rank) = (now.instant, self.overlay.rank().is_some());
        if !self.overlay.is_orphaned() || self.life != Life::Running {
            return self.joining.seeking = None;
        }
        let seeking = self.joining.seeking.get_or_insert_with(|| Seeking {
            targets: Vec::new(),
            next_ask: if has_rank { now + ORPHAN_WAIT } else { now },
            pause: FIRST_PAUSE,
            next_complaint: now + COMPLAIN_EVERY,
            is_eager: false,
        });
        if now < seeking.next_ask {
            return;
        }
        seeking.is_eager = true;
        seeking.next_ask = now + seeking.pause.mul_f32(0.75 + self.rng.f32() / 2.0);
        seeking.pause = (seeking.pause * 2).min(LONGEST_PAUSE);
        if now >= seeking.next_complaint {
            seeking.next_complaint = now + COMPLAIN_EVERY;
            warn!(
                "still looking for a leader; a majority of the council, or of the first three --join addresses, must be running"
            );
        }
        if seeking.targets.is_empty() {
            let mut peers = holders(&self.book, &self.memory, self.overlay.contact().peer);
            self.rng.shuffle(&mut peers);
            let seeds = self
                .seeds
                .round(&mut self.rng)
                .into_iter()
                .map(Target::Seed);
            seeking.targets = seeds
                .chain(peers.into_iter().map(Target::Peer))
                .rev()
                .collect();
        }
        match seeking.targets.pop() {
            Some(Target::Seed(index)) => self.visit_seed(now, index),
            Some(Target::Peer(contact)) => self.apply_to(now, contact),
            None => {}
        }
    }

    /// Asks `contact` for a rank, if this agent is looking for one.
    pub(super) fn apply_to(&mut self, now: Instant, contact: Contact) {
        if self
            .joining
            .seeking
            .as_ref()
            .is_some_and(|seeking| seeking.is_eager)
        {
            self.overlay
                .send_direct(now, contact, Direct::Join(Box::new(self.applicant())));
        }
    }

    pub(super) fn visit_seed(&mut self, now: Instant, index: usize) {
        match self.seeds.get(index) {
            &(_, SeedAnswer::Peer(contact)) if self.overlay.is_connected(now, contact.peer) => {
                self.greet_seed(now, contact)
            }
            (address, _) => self.overlay.dial_seed(now, index, address.clone()),
        }
    }

    pub(super) fn handle_seed(&mut self, now: Instant, index: usize, answer: SeedAnswer) {
        self.seeds.handle_answer(now, index, answer);
        match answer {
            SeedAnswer::Peer(contact) => self.greet_seed(now, contact),
            SeedAnswer::Myself if self.seeds.is_listening() => self.visit_seeds(now),
            SeedAnswer::WrongKey if self.memory.instance.is_none() => {
                match self.seeds.key_error() {
                    Some(error) => self.exit(now, Err(error)),
                    None => self.joining.seeking.iter_mut().for_each(|seeking| {
                        seeking.next_ask = seeking.next_ask.min(now + FIRST_PAUSE)
                    }),
                }
            }
            _ => {}
        }
    }

    pub(super) fn visit_seeds(&mut self, now: Instant) {
        for index in self.seeds.round(&mut self.rng) {
            self.visit_seed(now, index);
        }
    }

    fn greet_seed(&mut self, now: Instant, seed: Contact) {
        self.announce_to(now, seed);
        self.apply_to(now, seed);
    }

    pub(super) fn refer(&mut self, now: Instant, asker: Contact) {
        let own = self
            .log
            .as_ref()
            .map(|log| (log.replica.id(), self.overlay.contact()));
        let founded = self.memory.instance.is_some() || self.seeds.heard_of_instance();
        // A founder's id says nothing until there is an instance.
        let witness = self.log.as_ref().filter(|_| self.memory.instance.is_some());
        let testimony = witness.map(|log| Box::new(log.replica.testimony()));
        self.overlay.send_direct(
            now,
            asker,
            Direct::Referral {
                founded,
                council: self.book.entries().chain(own).collect(),
                testimony,
                voters: self.memory.council.clone(),
            },
        );
    }

    pub(super) fn handle_referral(
        &mut self,
        now: Instant,
        from: PeerId,
        founded: bool,
        council: Vec<(MemberId, Contact)>,
        testimony: Option<&Testimony>,
    ) {
        if let Some(&(member, _)) = council.last().filter(|(_, holder)| holder.peer == from) {
            self.handle_witness(now, member, testimony);
        }
        if let Some(testimony) = testimony {
            self.handle_holder(testimony.member, testimony.end);
        }
        if founded {
            self.seeds.hear_of_instance();
        }
        // The one who answered holds this agent's request, so asking others only adds handshakes.
        // A holder of the log also gets referrals for its announcements, which say no such thing.
        if let Some(seeking) = &mut self.joining.seeking
            && self.log.is_none()
            && !self.seeds.may_be_founder()
        {
            seeking.next_ask = seeking
                .next_ask
                .max(now + seeking.pause.max(LONGEST_PAUSE / 2));
        }
        let me = self.overlay.contact().peer;
        for (member, contact) in council
            .into_iter()
            .filter(|(_, contact)| contact.peer != me)
        {
            if self.book.copy(now, member, contact) && self.log.is_some() {
                self.announce_to(now, contact);
                self.hurry_founding();
            }
        }
    }

    pub(super) fn handle_applicant(&mut self, now: Now, from: Contact, applicant: Applicant) {
        if (applicant.contact.peer, applicant.contact.boot) != (from.peer, from.boot) {
            return;
        }
        self.refer(now.instant, from);
        if self.overlay.is_attached() {
            self.overlay.tell_root(ToRoot::Join(Box::new(applicant)));
        } else if self.joining.waiting.len() < MAX_WAITING {
            self.joining.waiting.insert(from.peer, applicant);
        } else {
            self.overlay.hang_up(from.peer);
        }
    }

    pub(super) fn relay_applicants(&mut self) {
        for applicant in std::mem::take(&mut self.joining.waiting).into_values() {
            self.overlay.tell_root(ToRoot::Join(Box::new(applicant)));
        }
    }

    pub(super) fn pass_verdict(&mut self, now: Instant, applicant: Contact, verdict: Box<Verdict>) {
        self.overlay
            .send_direct(now, applicant, Direct::Verdict(applicant.boot, verdict));
        let holds_log = self.book.member_of(applicant.peer).is_some();
        if self.overlay.connection_count() > CROWDED && !holds_log {
            self.overlay.hang_up(applicant.peer);
        }
    }

    pub(super) fn handle_verdict(&mut self, now: Instant, boot: u64, verdict: Verdict) {
        if boot != self.overlay.contact().boot || !self.overlay.is_orphaned() {
            return;
        }
        match verdict {
            Verdict::Refused(error) => self.exit(now, Err(error)),
            Verdict::Welcome {
                instance,
                generation,
                origin,
                admission,
                roster,
                council,
            } => {
                let own = self
                    .memory
                    .instance
                    .map(|own| (own, self.memory.generation));
                if own.is_some_and(|own| own != (instance, generation)) {
                    return;
                }
                self.belong_to(now, instance, generation, None);
                if origin.is_some() && origin != self.memory.origin {
                    self.set_origin(origin);
                    self.outputs
                        .push_back(Output::Remember(self.memory.clone()));
                }
                self.handle_leader_answer();
                if self.overlay.rank() != Some(admission.rank) {
                    info!("joined instance {instance} as {}", admission.rank);
                    self.joining.seeking = None;
                    (self.joining.admitted_in, self.joining.remembered) = (roster, 0);
                }
                self.overlay.admit(now, admission);
                self.remember(council);
            }
        }
    }

    /// From now on this agent is part of this instance and generation, and of no other. `abandoned` is
    /// one that an administrator has given up for it.
    pub(super) fn belong_to(
        &mut self,
        now: Instant,
        instance: InstanceId,
        generation: Generation,
        abandoned: Option<Generation>,
    ) {
        if (self.memory.instance, self.memory.generation) == (Some(instance), generation) {
            return;
        }
        let is_foreign = self.log.as_ref().is_some_and(|log| {
            log.state.generation != generation
                || log.state.instance.is_some_and(|own| own != instance)
        });
        if is_foreign {
            self.discard_log(now, "the council has been recovered without it");
        }
        self.seeds.hear_of_instance();
        self.overlay.depart(now);
        self.overlay.belong_to(instance, generation, abandoned);
        self.succession = Default::default();
        (self.memory.instance, self.memory.generation) = (Some(instance), generation);
        self.outputs
            .push_back(Output::Remember(self.memory.clone()));
    }

    /// The caller has the memory written.
    pub(super) fn set_origin(&mut self, origin: Option<Origin>) {
        self.memory.origin = origin;
        self.overlay.set_origin(origin);
    }

    /// An agent with a parent or a child has been taken for the node by others, and stays.
    pub(super) fn handle_twin(&mut self, now: Instant, Twin { name, address }: &Twin) {
        if self.overlay.parent().is_none() && self.overlay.children().next().is_none() {
            let error = format!(
                "the state directory is a copy of that of {}, which is running at {address}; empty it, and this node joins as itself",
                name.escape_debug()
            );
            self.exit(now, Err(error));
        }
    }

    pub(super) fn handle_roster(&mut self, now: Instant) {
        let roster = self.overlay.roster();
        let holder = self
            .overlay
            .rank()
            .and_then(|rank| roster.get(rank))
            .filter(|_| roster.version() >= self.joining.admitted_in);
        if holder.is_some_and(|holder| holder.contact.peer != self.overlay.contact().peer) {
            self.lose_rank(now);
        }
    }

    pub(super) fn lose_rank(&mut self, now: Instant) {
        warn!("this node was removed or replaced while it was away; joining again");
        self.overlay.depart(now);
        self.joining.seeking = None;
    }

    /// Keeps the voters' addresses for a restart at which no seed knows them.
    pub(super) fn remember_council(&mut self) {
        let roster = self.overlay.roster();
        if std::mem::replace(&mut self.joining.remembered, roster.version()) != roster.version() {
            self.remember(
                roster
                    .iter()
                    .filter(|(_, member)| member.voter)
                    .map(|(_, member)| member.contact)
                    .collect(),
            );
        }
    }

    fn remember(&mut self, council: Vec<Contact>) {
        if !council.is_empty() && council != self.memory.council {
            self.memory.council = council;
            self.outputs
                .push_back(Output::Remember(self.memory.clone()));
        }
    }
}
