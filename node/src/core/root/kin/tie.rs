//! What the leader knows of one link beyond the log: carrying its letters both ways.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use banyan_api::kin::MAX_ADDRESSES;
use banyan_overlay::Generation;
use banyan_overlay::net::ConnectionId;
use banyan_sched::LinkId;
use banyan_store::Lookup;

use super::lines::send;
use super::wire::{Message, Post, Status};
use crate::core::root::{Context, Gate};
use crate::state::Command;
use crate::state::kin::{Link, LinkStep, MAX_MAIL_BYTES, Mail, Stage};

/// Mail that is not read in this time is sent again on the beat.
const REPEAT_AFTER: Duration = Duration::from_millis(900);
/// What a letter or an environment weighs beyond its bytes.
const ENVELOPE_BYTES: usize = 8;
/// The log hears what the other end has read with its next mail, or on the beat, or after this many.
const CONFIRM_EVERY: u64 = 32;
/// A recovered council at the other end is believed once the one before it has been silent this long.
const SUCCESSION_WAIT: Duration = Duration::from_secs(20);

pub struct Tie {
    id: LinkId,
    created: Instant,
    /// When the other end last spoke, or this leader first knew of the link.
    pub heard: Instant,
    /// The connection that carries all but the posts of beats.
    pub line: Option<ConnectionId>,
    pub theirs: Status,
    /// The generation of the other end, and when it last posted.
    generation: Option<(Option<Generation>, Instant)>,
    told: Option<Status>,
    /// How many letters have gone with the last mail, and when.
    sent: Option<(u64, Instant)>,
    inbox: Option<Mail>,
    moved: Option<Vec<SocketAddr>>,
    is_beat: bool,
    pub gate: Gate,
}

/// An agent that listens on every address knows itself as loopback until another host has reached it.
pub fn as_seen_from(origin: SocketAddr, mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    addresses.truncate(MAX_ADDRESSES);
    for address in addresses
        .iter_mut()
        .filter(|it| it.ip().is_loopback() && !origin.ip().is_loopback())
    {
        address.set_ip(origin.ip());
    }
    addresses
}

fn generation_of(cx: &Context) -> Option<Generation> {
    Some(cx.state.generation).filter(|generation| generation.count > 0)
}

impl Tie {
    pub fn new(now: Instant, id: LinkId) -> Self {
        let (line, theirs, told, sent, inbox, moved, gate) = Default::default();
        Self {
            id,
            created: now,
            heard: now,
            line,
            theirs,
            generation: None,
            told,
            sent,
            inbox,
            moved,
            is_beat: false,
            gate,
        }
    }

    /// Says whether it is another, on which all must be said again.
    pub fn use_line(&mut self, line: Option<ConnectionId>) -> bool {
        let is_new = std::mem::replace(&mut self.line, line) != line;
        if is_new {
            (self.told, self.sent) = (None, None);
        }
        is_new
    }

    /// Whether to take the post. A copy that was recovered on a test host has the link's secret too,
    /// and would end the link.
    pub fn believes(&mut self, now: Instant, post: &Post) -> bool {
        let generation = post.generation;
        // A new leader has no generation to compare with, so it doubts any recovered end that parts.
        let unknown = post.status.ends_after.map(|_| (None, self.created));
        let is_rival = (self.generation.or(unknown))
            .is_some_and(|(known, heard)| generation > known && now < heard + SUCCESSION_WAIT);
        if !is_rival {
            self.generation = Some((generation, now));
        }
        !is_rival
    }

    pub fn handle_post(
        &mut self,
        link: &Link,
        origin: SocketAddr,
        Post {
            status,
            addresses,
            mail,
            ..
        }: Post,
    ) {
        // A deposed leader may still speak.
        let read = status.read.min(link.outbox.written()).max(self.theirs.read);
        self.theirs = Status {
            read,
            ends_after: status.ends_after.or(self.theirs.ends_after),
            ..status
        };
        if !addresses.is_empty() {
            self.moved = Some(as_seen_from(origin, addresses)).filter(|it| *it != link.addresses);
        }
        if let Some(mail) = mail {
            self.told.take_if(|_| mail.end() <= link.read);
            self.inbox = Some(mail);
        }
    }

    /// Keeps all of the link's lines in use, as the other end may prefer any.
    pub fn handle_beat(
        &mut self,
        cx: &mut Context,
        lines: impl Iterator<Item = ConnectionId>,
        status: Status,
    ) {
        self.sent.take_if(|(_, at)| cx.now >= *at + REPEAT_AFTER);
        self.is_beat = true;
        let post = Message::Post(Box::new(Post {
            status,
            generation: generation_of(cx),
            addresses: cx.state.addresses(),
            mail: None,
        }));
        lines.for_each(|line| send(cx, line, &post));
    }

    /// Whether the other end has read all letters.
    pub fn is_read(&self, link: &Link) -> bool {
        self.read_there(link) == link.outbox.written()
    }

    /// A link that has ended at both ends has a new outbox, which counts from 0 again.
    fn read_there(&self, link: &Link) -> u64 {
        (self.theirs.read).clamp(link.outbox.confirmed(), link.outbox.written())
    }

    pub fn propose(&mut self, cx: &mut Context, step: LinkStep) -> bool {
        self.gate.propose(cx, Command::Link(self.id, step))
    }

    pub fn settle(&mut self, cx: &mut Context, link: &Link, status: Status) {
        if self.gate.is_open(cx) {
            self.feed_log(cx, link);
        }
        let Some(line) = self.line else { return };
        let read = self.read_there(link);
        self.sent.take_if(|(end, _)| *end <= read);
        let mail = self.sent.is_none().then(|| pack(cx, link, read)).flatten();
        if mail.is_some() || self.told != Some(status) {
            self.told = Some(status);
            self.sent = self.sent.or(mail.as_ref().map(|mail| (mail.end(), cx.now)));
            send(
                cx,
                line,
                &Message::Post(Box::new(Post {
                    status,
                    generation: generation_of(cx),
                    addresses: Vec::new(),
                    mail,
                })),
            );
        }
    }

    /// What the log does not take now, the other end repeats.
    fn feed_log(&mut self, cx: &mut Context, link: &Link) {
        let mail = self
            .inbox
            .take()
            .filter(|mail| (mail.first..mail.end()).contains(&link.read));
        let unconfirmed = self.read_there(link) - link.outbox.confirmed();
        let is_due = std::mem::take(&mut self.is_beat)
            || link.outbox.is_full()
            || unconfirmed >= CONFIRM_EVERY;
        if mail.is_some() || (unconfirmed > 0 && is_due) {
            self.propose(
                cx,
                LinkStep::Read(self.theirs.read, mail.unwrap_or_default()),
            );
        } else if let Some(addresses) = self.moved.take() {
            self.propose(cx, LinkStep::Moved(addresses));
        } else if self
            .theirs
            .ends_after
            .is_some_and(|count| link.read >= count)
            && !matches!(
                link.stage,
                Stage::Severed {
                    is_mutual: true,
                    ..
                }
            )
        {
            self.propose(cx, LinkStep::Sever(true));
        }
    }
}

/// The letters after the first so many. One whose environment is lost or too large goes without it, and
/// is refused.
fn pack(cx: &mut Context, link: &Link, first: u64) -> Option<Mail> {
    let (mut mail, mut room, mut packed) = (
        Mail {
            first,
            ..Mail::default()
        },
        MAX_MAIL_BYTES + ENVELOPE_BYTES,
        Vec::new(),
    );
    for (letter, environment) in link.outbox.after(first) {
        let Some(left) = room.checked_sub(letter.len() + ENVELOPE_BYTES) else {
            break;
        };
        room = left;
        let needed = environment.filter(|hash| !packed.contains(hash));
        match needed.map(|hash| cx.blobs.get(cx.now, hash)) {
            Some(Lookup::Here(bytes)) if bytes.len() + ENVELOPE_BYTES <= room => {
                room -= bytes.len() + ENVELOPE_BYTES;
                packed.extend(needed);
                mail.environments.push(bytes);
            }
            Some(Lookup::Here(_)) if !mail.letters.is_empty() => break,
            Some(Lookup::Coming) => break,
            Some(Lookup::Here(_) | Lookup::Gone(_)) | None => {}
        }
        mail.letters.push(letter.clone());
    }
    (!mail.letters.is_empty()).then_some(mail)
}
