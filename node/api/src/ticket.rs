//! Tickets, which give a user the right to read a blob.
//!
//! A blob is named by the hash of its content. A user who could read any blob by name could therefore test
//! guesses at what others have stored. So when a reply names a user's own blobs, the agent adds a ticket for
//! each, and agents serve a blob only to a caller who presents the ticket. The administrator needs no
//! tickets. [`Client`](crate::Client) caches and presents tickets automatically.

use std::collections::BTreeMap;

use banyan_store::{Applied, Hash, Value};
use serde::{Deserialize, Serialize};

use crate::message::{Read, Request, Response};

/// A client remembers at least this many of its latest tickets, and at most twice as many.
const MIN_CACHED_TICKETS: usize = 1 << 19;

/// Lets one user read one blob, through any agent of the instance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket(pub u64);

impl Ticket {
    /// Whether the blob is a list of chunks. Reading such a blob also returns the tickets for its chunks.
    pub fn is_for_list(self) -> bool {
        self.0 & 1 == 1
    }
}

/// The blobs that the response to `request` names, in the order of their tickets. Each hash comes with a flag
/// that says whether the blob is a list of chunks. If the response is itself a blob, `is_list` says whether
/// that blob is such a list.
pub fn named_blobs(request: &Request, response: &Response, is_list: bool) -> Vec<(Hash, bool)> {
    let named = |value: &Value| Some((value.blob()?, matches!(value, Value::Chunks { .. })));
    match response {
        Response::Value { value, .. } | Response::Applied(Applied::Pinned(value)) => {
            value.iter().filter_map(named).collect()
        }
        Response::Listing(page) => {
            let values = page.entries.iter().map(|(_, value)| value);
            values.filter_map(named).collect()
        }
        Response::Events(page) => {
            let values = page.events.iter().flat_map(|event| &event.value);
            values.filter_map(named).collect()
        }
        Response::Blob(bytes) if is_list && let Request::Read(Read::Blob(list)) = request => {
            list.chunks(bytes).map(|chunk| (chunk, false)).collect()
        }
        Response::Applied(Applied::Done | Applied::Committed { .. } | Applied::Unmet(_))
        | Response::Done
        | Response::Submitted { .. }
        | Response::SubmittedAll(_)
        | Response::Trial(_)
        | Response::UpdatePreviews(_)
        | Response::Allocation(_)
        | Response::Queue(_)
        | Response::Quotas(_)
        | Response::Federation(_)
        | Response::Settings(_)
        | Response::Crontab(_)
        | Response::CronEntry(_)
        | Response::EventLog(_)
        | Response::Findings(_)
        | Response::Addresses(_)
        | Response::Link { .. }
        | Response::Changes(_)
        | Response::Nodes(_)
        | Response::Tree(_)
        | Response::Services(_)
        | Response::Jobs(_)
        | Response::Reports(_)
        | Response::Script(_)
        | Response::Associations(_)
        | Response::Reservations(_)
        | Response::Qos(_)
        | Response::Usage(_)
        | Response::AccountsEdited(_)
        | Response::Job(_)
        | Response::Ended(_)
        | Response::Logs(_)
        | Response::Version(_)
        | Response::Blob(_)
        | Response::Maintenance(_)
        | Response::Traffic(_)
        | Response::Pong(_)
        | Response::Stopping { .. }
        | Response::Recovery(_) => Vec::new(),
    }
}

/// The latest tickets that a client has received. To bound the size, a full `newer` replaces `older` and
/// starts again empty.
#[derive(Debug, Default)]
pub struct TicketCache {
    newer: BTreeMap<Hash, Ticket>,
    older: BTreeMap<Hash, Ticket>,
}

impl TicketCache {
    /// The ticket that `request` needs, if it is cached.
    pub fn for_request(&self, request: &Request) -> Option<Ticket> {
        let Request::Read(Read::Blob(hash)) = request else {
            return None;
        };
        self.get(hash)
    }

    /// Keeps the `tickets` that came with a response.
    pub fn insert(&mut self, request: &Request, response: &Response, tickets: &[Ticket]) {
        if tickets.is_empty() {
            return;
        }
        // A blob comes with tickets only if it is a list.
        let named = named_blobs(request, response, true);
        for ((hash, _), &ticket) in named.into_iter().zip(tickets) {
            if self.newer.len() == MIN_CACHED_TICKETS {
                self.older = std::mem::take(&mut self.newer);
            }
            // One blob can be both a list and a chunk, and the list's ticket serves for both.
            let known = self.get(&hash).filter(|known| known.is_for_list());
            self.newer.insert(hash, known.unwrap_or(ticket));
        }
    }

    fn get(&self, hash: &Hash) -> Option<Ticket> {
        self.newer.get(hash).or(self.older.get(hash)).copied()
    }
}
