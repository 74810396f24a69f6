//! The address book: the address from which each replica was last heard. The book is kept only in memory. It
//! lets replicas find each other after they have moved, when there is no leader to update the member list.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_overlay::{Contact, PeerId};
use banyan_raft::MemberId;
use banyan_state::State;

/// More than the voters and learners of any instance. Beyond this many entries, the entry that was heard
/// longest ago is evicted.
const MAX_ENTRIES: usize = 16;

/// Each Raft member's contact, and when it was recorded.
#[derive(Default)]
pub struct AddressBook(BTreeMap<MemberId, (Contact, Instant)>);

impl AddressBook {
    /// Records a contact that the member itself announced, unless a later boot of that peer is known.
    /// Returns whether the peer or its boot number is new.
    pub fn record(&mut self, now: Instant, member: MemberId, contact: Contact) -> bool {
        let known = self.get(member).filter(|known| known.peer == contact.peer);
        if known.is_some_and(|known| known.boot > contact.boot) {
            return false;
        }
        self.0.insert(member, (contact, now));
        if self.0.len() > MAX_ENTRIES
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, (_, heard))| *heard)
        {
            self.0.remove(&oldest);
        }
        known.is_none_or(|known| known.boot < contact.boot)
    }

    /// Like [`Self::record`], for a less reliable source. It replaces an entry only with a later boot of the
    /// same peer.
    pub fn record_if_newer(&mut self, now: Instant, member: MemberId, contact: Contact) -> bool {
        self.get(member)
            .is_none_or(|known| known.peer == contact.peer && known.boot < contact.boot)
            && self.record(now, member, contact)
    }

    /// Like [`Self::record_if_newer`], for an entry from another agent's book. It never evicts an entry.
    /// Otherwise agents that together know more than `MAX_ENTRIES` members would exchange them for ever.
    pub fn merge_entry(&mut self, now: Instant, member: MemberId, contact: Contact) -> bool {
        (self.0.len() < MAX_ENTRIES || self.0.contains_key(&member))
            && self.record_if_newer(now, member, contact)
    }

    pub fn get(&self, member: MemberId) -> Option<Contact> {
        self.0.get(&member).map(|&(contact, _)| contact)
    }

    /// The member that `peer` last claimed to be.
    pub fn member_of(&self, peer: PeerId) -> Option<MemberId> {
        let claims = self.0.iter().filter(|(_, (known, _))| known.peer == peer);
        let (&member, _) = claims.max_by_key(|(_, (_, heard))| *heard)?;
        Some(member)
    }

    pub fn remove(&mut self, member: MemberId) {
        self.0.remove(&member);
    }

    pub fn entries(&self) -> impl Iterator<Item = (MemberId, Contact)> {
        self.0
            .iter()
            .map(|(&member, &(contact, _))| (member, contact))
    }
}

/// The contact of the agent that holds `member`: from the member list or the address book, whichever has the
/// higher boot number.
pub fn contact_of(member: MemberId, state: &State, addresses: &AddressBook) -> Option<Contact> {
    let raft_member = state.council().members().get(&member);
    let Some(peer) = raft_member.and_then(|known| known.peer) else {
        return addresses.get(member);
    };
    let node = state.nodes().node_of_peer(peer);
    let listed = node.and_then(|node| state.nodes().contact(node));
    let heard = addresses.get(member).filter(|heard| heard.peer == peer);
    let contacts = heard.into_iter().chain(listed);
    contacts.max_by_key(|contact| contact.boot)
}
