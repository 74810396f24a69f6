//! Tells two cases apart: an agent has moved to a new address, or a second agent was started on a copy of its
//! state directory.
//!
//! In both cases a newcomer shows a known peer id at a new address. So this agent refuses the newcomer for
//! now, and dials the address that it knows for that peer id. If another process answers there with that peer
//! id, the newcomer is a duplicate, and is told so when it next connects. If none answers, the agent has
//! moved and is accepted.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::greeting::ProcessId;
use super::{DialPurpose, Event, Greeting, Peers, SeedAnswer, WireMessage};
use crate::net::{Address, Command, ConnectionId};
use crate::{ClusterMember, MAX_NODES, MemberList, PeerId};

/// How long the agent at the known address has to answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// A check is forgotten after this long. If the newcomer connects again later, a new check starts.
const FORGET_AFTER: Duration = Duration::from_secs(20);

/// Tells an agent that a live node has the same peer id, and names that node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DuplicateIdentity {
    /// The live node's name.
    pub name: String,
    /// The address at which the live node listens.
    pub address: SocketAddr,
}

/// What to do with a process that greets this agent.
pub(super) enum GreetingVerdict {
    Accept,
    /// Close the connection, as another process may have the same peer id.
    Refuse,
    /// The process has the peer id of this live node in the member list. Tell it so, and close.
    Duplicate(DuplicateIdentity),
}

/// The check of one process that has shown a known peer id at a new address.
struct IdentityCheck {
    since: Instant,
    /// Only an answer from this address counts. One from any other address may come from the copy.
    known_address: SocketAddr,
    /// The number in the `ConnectionId` of this check's dial to the known address. A connection with a lower
    /// number proves nothing, as its greeting may come from a process that has since ended.
    first_dial: u64,
    /// Whether another process has answered at the known address.
    is_duplicate: bool,
}

#[derive(Default)]
pub(super) struct IdentityChecks(BTreeMap<(PeerId, ProcessId), IdentityCheck>);

impl IdentityChecks {
    pub fn handle_tick(&mut self, now: Instant) {
        self.0.retain(|_, check| now < check.since + FORGET_AFTER);
    }

    /// Records that `process` has answered dial number `dial` at `address`. This shows that any other process
    /// which is being checked against that address is a duplicate.
    fn handle_answer(&mut self, peer: PeerId, process: ProcessId, dial: u64, address: SocketAddr) {
        let peer_range = (peer, ProcessId::MIN)..=(peer, ProcessId::MAX);
        for ((_, checked_process), check) in self.0.range_mut(peer_range) {
            check.is_duplicate |= *checked_process != process
                && dial >= check.first_dial
                && address == check.known_address;
        }
    }

    /// Drops the undecided checks of `peer`. Another process has just been accepted with that peer id, so the
    /// lack of an answer so far no longer shows that the peer id is free.
    fn restart(&mut self, peer: PeerId) {
        self.0
            .retain(|&(checked, _), check| checked != peer || check.is_duplicate);
    }
}

/// The member list's entry for `peer`. Searching the whole list is slow. So an agent that gives its node id
/// is looked up by that id, and an agent in its first boot, which cannot be a copy, is not looked up at all.
fn find_member<'a>(
    member_list: &'a MemberList,
    peer: PeerId,
    theirs: &Greeting,
) -> Option<&'a ClusterMember> {
    let is_theirs = |member: &&ClusterMember| member.contact.peer == peer;
    match theirs.node {
        Some(node) => member_list.get(node).filter(is_theirs),
        None if theirs.boot > 1 => member_list.iter().map(|(_, member)| member).find(is_theirs),
        None => None,
    }
}

impl<M: WireMessage> Peers<M> {
    /// Handles a greeting with this agent's own peer id. The other end is this same process, or a duplicate
    /// that has run for `age`. If this agent dialled a duplicate that has run for longer, it reports
    /// `Event::DuplicateIdentity`, so that the younger of the two gives way.
    pub(super) fn handle_own_identity(
        &mut self,
        now: Instant,
        id: ConnectionId,
        theirs: Greeting,
        address: SocketAddr,
        age: Option<Duration>,
    ) {
        let is_myself = theirs.process_id() == self.greeting.process_id();
        // Only the dialling end closes the connection, as it must first see who answered.
        if let ConnectionId::Outgoing(_) = id {
            self.commands.push_back(Command::Close(id));
            if !is_myself && age.is_some_and(|age| age > now - self.started) {
                let name = theirs.name;
                let duplicate = DuplicateIdentity { name, address };
                self.events.push(Event::DuplicateIdentity(duplicate));
            }
        }
        let answer = match is_myself {
            true => SeedAnswer::Myself,
            false => SeedAnswer::Nobody,
        };
        self.forget_connection(now, id, answer);
    }

    /// Decides whether to accept the process that sent the greeting `theirs`, and starts a check if it is at
    /// a new address. Accepting it closes the connections to any other process with the same peer id.
    pub(super) fn check_identity(
        &mut self,
        now: Instant,
        id: ConnectionId,
        peer: PeerId,
        address: SocketAddr,
        theirs: &Greeting,
        member_list: &MemberList,
    ) -> GreetingVerdict {
        let process = theirs.process_id();
        if let ConnectionId::Outgoing(dial) = id {
            self.identity_checks
                .handle_answer(peer, process, dial, address);
        }
        let (mut others, mut connected_address) = (Vec::new(), None);
        for &open in self.by_id.get(&peer).iter().flat_map(|state| &state.open) {
            let connection = &self.connections[&open];
            let (Some((_, open_address)), Some(greeting)) =
                (connection.remote, &connection.greeting)
            else {
                continue;
            };
            if greeting.process_id() == process {
                return GreetingVerdict::Accept;
            }
            // This greeting is stale: its sender has since restarted and connected again.
            if open_address == address && greeting.boot > theirs.boot {
                return GreetingVerdict::Refuse;
            }
            others.push(open);
            connected_address = Some(open_address);
        }
        let listed = find_member(member_list, peer, theirs);
        let known_address = match (listed, connected_address) {
            // Only one process can be bound to this address, so the process of the earlier connection has
            // ended.
            (_, Some(connected)) if connected == address => None,
            // The member list already has this boot of the agent, so a different address is only another
            // address of the same host.
            (Some(member), None) if theirs.node.is_some() && member.contact.boot == theirs.boot => {
                None
            }
            (Some(member), _) => Some(member.contact.address),
            (None, connected) => connected,
        };
        if let Some(known) = known_address.filter(|&known| known != address) {
            let timeout = ANSWER_WITHIN + self.timeout_margin();
            let check = self.identity_checks.0.get(&(peer, process));
            match check.filter(|check| check.known_address == known) {
                None if self.identity_checks.0.len() < MAX_NODES as usize => {
                    self.dial(now, DialPurpose::Identify, Address::Socket(known));
                    let check = IdentityCheck {
                        since: now,
                        known_address: known,
                        first_dial: self.dial_count,
                        is_duplicate: false,
                    };
                    self.identity_checks.0.insert((peer, process), check);
                    return GreetingVerdict::Refuse;
                }
                Some(check) if check.is_duplicate => {
                    self.identity_checks.0.remove(&(peer, process));
                    // Without an entry in the member list, there is no telling which of the two is the copy.
                    return listed.map_or(GreetingVerdict::Refuse, |member| {
                        GreetingVerdict::Duplicate(DuplicateIdentity {
                            name: member.name.clone(),
                            address: known,
                        })
                    });
                }
                Some(check) if now >= check.since + timeout => {}
                _ => return GreetingVerdict::Refuse,
            }
        }
        if !others.is_empty() {
            self.identity_checks.restart(peer);
            others.into_iter().for_each(|other| self.close(other));
        }
        GreetingVerdict::Accept
    }
}
