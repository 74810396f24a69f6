//! Telling an agent that has moved from one that was started on a copy of a state directory.
//!
//! Both show a known identity at a new address. So the newcomer is refused while the known address
//! is dialled. If another process answers there with that identity, the two are twins, and the
//! newcomer is told so. If none does, the agent has moved.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::greeting::Process;
use super::{Event, Greeting, Links, Purpose, SeedAnswer, Wire};
use crate::net::{Address, Command, ConnectionId};
use crate::{MAX_NODES, Member, PeerId, Roster};

/// How long the agent at the known address has to answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// After this long, a newcomer that comes again is doubted afresh.
const FORGET_AFTER: Duration = Duration::from_secs(20);

/// The live node that has the identity of the agent which is told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Twin {
    /// Its name.
    pub name: String,
    /// Where it listens.
    pub address: SocketAddr,
}

/// What to do with a process that greets this agent.
pub(super) enum Reception {
    Accept,
    /// It is not known to be the only one with its identity.
    Refuse,
    /// It is the twin of a node in the roster.
    Expose(Twin),
}

struct Doubt {
    since: Instant,
    /// An answer from any other address may be that of the copy.
    known: SocketAddr,
    /// The number of the dial to the known address. An earlier connection proves nothing: its
    /// greeting may be the last word of a process that has ended.
    first_dial: u64,
    has_twin: bool,
}

#[derive(Default)]
pub(super) struct Doubts(BTreeMap<(PeerId, Process), Doubt>);

impl Doubts {
    pub fn handle_beat(&mut self, now: Instant) {
        self.0.retain(|_, doubt| now < doubt.since + FORGET_AFTER);
    }

    /// `process` has answered the dial of this number, at this address.
    fn handle_answer(&mut self, peer: PeerId, process: Process, dial: u64, address: SocketAddr) {
        let of_peer = (peer, Process::MIN)..=(peer, Process::MAX);
        for ((_, doubted), doubt) in self.0.range_mut(of_peer) {
            doubt.has_twin |=
                *doubted != process && dial >= doubt.first_dial && address == doubt.known;
        }
    }

    /// Another process has the identity for now, so that no earlier silence counts.
    fn reopen(&mut self, peer: PeerId) {
        self.0
            .retain(|&(doubted, _), doubt| doubted != peer || doubt.has_twin);
    }
}

/// The roster's entry for `peer`. The search is long, so it is spared an agent that has a rank, and
/// one in its first boot, which is no copy.
fn listing<'a>(roster: &'a Roster, peer: PeerId, theirs: &Greeting) -> Option<&'a Member> {
    let is_theirs = |member: &&Member| member.contact.peer == peer;
    match theirs.rank {
        Some(rank) => roster.get(rank).filter(is_theirs),
        None if theirs.boot > 1 => roster.iter().map(|(_, member)| member).find(is_theirs),
        None => None,
    }
}

impl<M: Wire> Links<M> {
    /// The other end is this very agent, or a twin that has run for `age`. Of two twins, the one
    /// that dials gives way if it is the younger.
    pub(super) fn meet_own_identity(
        &mut self,
        now: Instant,
        id: ConnectionId,
        (theirs, address): (Greeting, SocketAddr),
        age: Option<Duration>,
        events: &mut Vec<Event<M>>,
    ) {
        let is_myself = theirs.process() == self.greeting.process();
        // The dialling end closes, once it has seen who answered.
        if let ConnectionId::Outgoing(_) = id {
            self.commands.push_back(Command::Close(id));
            if !is_myself && age.is_some_and(|age| age > now - self.started) {
                let name = theirs.name;
                events.push(Event::Twin(Twin { name, address }));
            }
        }
        let answer = match is_myself {
            true => SeedAnswer::Myself,
            false => SeedAnswer::Nobody,
        };
        self.lose(now, id, answer, events);
    }

    /// Judges a greeting. To accept it closes the connections to any other
    /// process with that identity.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        id: ConnectionId,
        (peer, address): (PeerId, SocketAddr),
        theirs: &Greeting,
        roster: &Roster,
    ) -> Reception {
        let process = theirs.process();
        if let ConnectionId::Outgoing(dial) = id {
            self.doubts.handle_answer(peer, process, dial, address);
        }
        let (mut others, mut incumbent) = (Vec::new(), None);
        for &open in self.links.get(&peer).iter().flat_map(|link| &link.open) {
            let connection = &self.connections[&open];
            let Some(((_, at), greeting)) = connection.remote.zip(connection.greeting.as_ref())
            else {
                continue;
            };
            if greeting.process() == process {
                return Reception::Accept;
            }
            // A greeting that was overtaken by the restart of its sender.
            if at == address && greeting.boot > theirs.boot {
                return Reception::Refuse;
            }
            others.push(open);
            incumbent = Some(at);
        }
        let listed = listing(roster, peer, theirs);
        let known_address = match (listed, incumbent) {
            // Only one process can have a port.
            (_, Some(at)) if at == address => None,
            // It was admitted in this boot, and its host has more than one address.
            (Some(member), None) if theirs.rank.is_some() && member.contact.boot == theirs.boot => {
                None
            }
            (Some(member), _) => Some(member.contact.address),
            (None, at) => at,
        };
        if let Some(known) = known_address.filter(|&known| known != address) {
            let patience = ANSWER_WITHIN + self.slack();
            let doubt = self.doubts.0.get(&(peer, process));
            match doubt.filter(|doubt| doubt.known == known) {
                None if self.doubts.0.len() < MAX_NODES as usize => {
                    self.dial(now, Purpose::Visit, Address::Socket(known));
                    let doubt = Doubt {
                        since: now,
                        known,
                        first_dial: self.dialled,
                        has_twin: false,
                    };
                    self.doubts.0.insert((peer, process), doubt);
                    return Reception::Refuse;
                }
                Some(Doubt { has_twin: true, .. }) => {
                    self.doubts.0.remove(&(peer, process));
                    // Without a roster there is no telling which of the two is the copy.
                    return listed.map_or(Reception::Refuse, |member| {
                        Reception::Expose(Twin {
                            name: member.name.clone(),
                            address: known,
                        })
                    });
                }
                Some(doubt) if now >= doubt.since + patience => {}
                _ => return Reception::Refuse,
            }
        }
        if !others.is_empty() {
            self.doubts.reopen(peer);
            others.into_iter().for_each(|other| self.close(other));
        }
        Reception::Accept
    }
}
