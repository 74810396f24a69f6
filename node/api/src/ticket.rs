//! The right to read a blob.
//!
//! A blob is named by its content, so whoever could read any blob by name could test guesses at
//! what others have stored. With each reply that names a user's own blobs the agent therefore gives
//! a ticket for each, and it reads a blob only for whoever shows its ticket. The administrator
//! needs none. [`Client`](crate::Client) keeps and shows tickets by itself.

use std::collections::BTreeMap;

use banyan_store::{Applied, Hash, Value};
use serde::{Deserialize, Serialize};

use crate::message::{Read, Request, Response};

/// A client remembers at least this many of its latest tickets, and at most twice as many.
const REMEMBERED: usize = 1 << 19;

/// Lets one user read one blob, through any agent of the instance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket(pub u64);

impl Ticket {
    /// Whether the blob is a list of chunks, so that their tickets come with it.
    pub fn is_for_list(self) -> bool {
        self.0 & 1 == 1
    }
}

/// The blobs that the response to `request` names, in the order of their tickets, and whether each
/// is a list. A blob in the response names others only if it `is_list`.
pub fn named_blobs(request: &Request, response: &Response, is_list: bool) -> Vec<(Hash, bool)> {
    let named = |value: &Value| Some((value.blob()?, matches!(value, Value::Chunks { .. })));
    match (request, response) {
        (_, Response::Value { value, .. } | Response::Applied(Applied::Pinned(value))) => {
            value.iter().filter_map(named).collect()
        }
        (_, Response::Listing(page)) => {
            let values = page.entries.iter().map(|(_, value)| value);
            values.filter_map(named).collect()
        }
        (_, Response::Events(page)) => {
            let values = page.events.iter().flat_map(|event| &event.value);
            values.filter_map(named).collect()
        }
        (Request::Read(Read::Blob(list)), Response::Blob(bytes)) if is_list => {
            list.chunks(bytes).map(|chunk| (chunk, false)).collect()
        }
        _ => Vec::new(),
    }
}

/// Those that a client has been given.
#[derive(Debug, Default)]
pub struct Tickets {
    newer: BTreeMap<Hash, Ticket>,
    older: BTreeMap<Hash, Ticket>,
}

impl Tickets {
    /// The one that `request` needs, if it is here.
    pub fn for_request(&self, request: &Request) -> Option<Ticket> {
        match request {
            Request::Read(Read::Blob(hash)) => self.get(hash),
            _ => None,
        }
    }

    /// Keeps the `tickets` that came with a response.
    pub fn keep(&mut self, request: &Request, response: &Response, tickets: &[Ticket]) {
        if tickets.is_empty() {
            return;
        }
        // A blob comes with tickets only if it is a list.
        let named = named_blobs(request, response, true);
        for ((hash, _), &ticket) in named.into_iter().zip(tickets) {
            if self.newer.len() == REMEMBERED {
                self.older = std::mem::take(&mut self.newer);
            }
            // One blob can be both a list and a chunk, and the list's ticket does for both.
            let known = self.get(&hash).filter(|known| known.is_for_list());
            self.newer.insert(hash, known.unwrap_or(ticket));
        }
    }

    fn get(&self, hash: &Hash) -> Option<Ticket> {
        self.newer.get(hash).or(self.older.get(hash)).copied()
    }
}
