//! The leader's connections to other instances.
//!
//! While a leader hears nothing over a link, it dials all voters of the other instance, and only the leader
//! there answers. So a link survives any change after which one end still knows the address of the other's
//! leader.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use banyan_api::federation::Secret;
use banyan_base::cbor;
use banyan_overlay::net::{Channel, Command, ConnectionId, LinkKey};
use banyan_sched::LinkId;

use super::wire::{KeyPurpose, WireMessage};
use crate::leader::context::Context;

/// A connection that is silent for this long is closed. Both ends send on every tick.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The most connections for one key. One more closes the oldest.
const MAX_PER_KEY: usize = 3;

/// What a connection may be used for, which follows from its key.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Link(LinkId),
    /// This instance dialled, to apply to the parent of this link.
    Application(LinkId),
    /// Another instance dialled, to apply with this invitation.
    Invitation(Secret),
}

pub struct PeerConnection {
    pub purpose: Purpose,
    pub address: SocketAddr,
    key: LinkKey,
    last_heard: Instant,
}

#[derive(Default)]
pub struct PeerConnections {
    open: BTreeMap<ConnectionId, PeerConnection>,
    /// The ids of the open connections, oldest first.
    by_age: Vec<ConnectionId>,
    dialling: BTreeMap<ConnectionId, Purpose>,
    accepted_keys: BTreeMap<LinkKey, Purpose>,
    /// The version of the federation state from which `accepted_keys` was built.
    keys_version: u64,
    last_id: u64,
}

impl PeerConnections {
    pub fn new(term: u64) -> Self {
        Self {
            last_id: term << 32,
            ..Self::default()
        }
    }

    /// Tells the network to accept the connection keys of all links and invitations, if those have changed.
    pub fn update_accepted_keys(&mut self, cx: &mut Context) {
        let federation = cx.state.federation();
        if std::mem::replace(&mut self.keys_version, federation.version()) == federation.version() {
            return;
        }
        let links = federation.links().iter().map(|(&id, link)| {
            let theirs = match link.is_parent() {
                true => KeyPurpose::ToChild,
                false => KeyPurpose::ToParent,
            };
            (theirs.key(link.secret()), Purpose::Link(id))
        });
        let invitations = federation.invitations().iter().map(|invitation| {
            let purpose = Purpose::Invitation(invitation.secret);
            (KeyPurpose::Applying.key(invitation.secret), purpose)
        });
        self.accepted_keys = links.chain(invitations).collect();
        let keys = self.accepted_keys.keys().copied().collect();
        cx.push_net_command(Command::ExpectLinks(keys));
    }

    pub fn dial(
        &mut self,
        cx: &mut Context,
        purpose: Purpose,
        key: LinkKey,
        addresses: &[SocketAddr],
    ) {
        for &address in addresses {
            self.last_id += 1;
            let id = ConnectionId::ToLink(self.last_id);
            self.dialling.insert(id, purpose);
            cx.push_net_command(Command::DialLink(id, address, key));
        }
    }

    pub fn handle_connected(
        &mut self,
        cx: &mut Context,
        id: ConnectionId,
        address: SocketAddr,
        key: LinkKey,
    ) -> Option<Purpose> {
        let accepted = self.accepted_keys.get(&key).copied();
        let Some(purpose) = self.dialling.remove(&id).or(accepted) else {
            cx.push_net_command(Command::Close(id));
            return None;
        };
        let has_key = |other: &ConnectionId| self.open[other].key == key;
        let with_same_key = Vec::from_iter(self.by_age.iter().copied().filter(has_key));
        if with_same_key.len() >= MAX_PER_KEY {
            self.close(cx, with_same_key[0]);
        }
        let connection = PeerConnection {
            purpose,
            address,
            key,
            last_heard: cx.now,
        };
        self.open.insert(id, connection);
        self.by_age.push(id);
        Some(purpose)
    }

    pub fn mark_heard(&mut self, now: Instant, id: ConnectionId) -> Option<&PeerConnection> {
        let connection = self.open.get_mut(&id)?;
        connection.last_heard = now;
        Some(connection)
    }

    /// Forgets the connection, and returns its purpose.
    pub fn handle_closed(&mut self, id: ConnectionId) -> Option<Purpose> {
        self.by_age.retain(|&other| other != id);
        let purpose = self.open.remove(&id).map(|connection| connection.purpose);
        purpose.or(self.dialling.remove(&id))
    }

    pub fn close(&mut self, cx: &mut Context, id: ConnectionId) {
        self.handle_closed(id);
        cx.push_net_command(Command::Close(id));
    }

    /// Closes the connections that have been silent for too long, and returns their purposes.
    pub fn close_idle(&mut self, cx: &mut Context) -> Vec<Purpose> {
        let (ids, purposes): (Vec<_>, _) = self
            .open
            .iter()
            .filter(|(_, connection)| cx.now >= connection.last_heard + IDLE_TIMEOUT)
            .map(|(&id, connection)| (id, connection.purpose))
            .unzip();
        ids.into_iter().for_each(|id| self.close(cx, id));
        purposes
    }

    /// The open connections with this purpose, newest first.
    pub fn with_purpose(&self, purpose: Purpose) -> impl Iterator<Item = ConnectionId> {
        let newest_first = self.by_age.iter().rev().copied();
        newest_first.filter(move |id| self.open[id].purpose == purpose)
    }
}

pub fn send(cx: &mut Context, id: ConnectionId, message: &WireMessage) {
    let channel = match message {
        WireMessage::Relay(.., packet) if packet.content.is_bulk() => Channel::Bulk,
        _ => Channel::Control,
    };
    cx.push_net_command(Command::Send(id, channel, cbor::encode(message)));
}
