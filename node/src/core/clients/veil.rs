//! Confines a user to the keys under `user/UID/`, which the user sees without that prefix, and
//! to the blobs of their values.

use banyan_api::message::{Await, Call, Change, Error, ErrorKind, Query, Read, Request, Response};
use banyan_api::ticket::{Ticket, named_blobs};
use banyan_store::{Hash, Hold, Op, Scope, Update, Version, home_of};

/// The order of the rounds of [`Veil::shuffle`].
const ENCRYPT: [u8; 4] = [0, 1, 2, 3];
const DECRYPT: [u8; 4] = [3, 2, 1, 0];
const GONE: &str =
    "no node has a sound copy of a blob that this needs; try again, or tell an administrator";
const NO_TICKET: &str = "permission denied: a user may read only the blobs that this client has looked up; a program built with banyan-api 0.1 must be built again";

/// Holds the secret behind tickets, which also disguises the roots of the store's index. Whoever
/// could choose the root of a listing would get tickets for any blob.
pub struct Veil(pub [u8; 32]);

impl Veil {
    pub fn confine(&self, uid: u32, request: &mut Request) {
        let home = home_of(uid);
        let prefix = |text: &mut String| text.insert_str(0, &home);
        // An empty key stays so, to be refused.
        let key = |text: &mut String| {
            if !text.is_empty() {
                prefix(text)
            }
        };
        match request {
            Request::Change(Change::Store(Update::Commit(txn))) => {
                txn.conditions.iter_mut().for_each(|(text, _)| key(text));
                for op in &mut txn.ops {
                    match op {
                        Op::Put(text, _) | Op::Link { key: text, .. } | Op::Remove(text) => {
                            key(text)
                        }
                        Op::RemovePrefix(text) => prefix(text),
                    }
                }
            }
            Request::Change(Change::Store(Update::Sweep(text)))
            | Request::Await(Await::Events {
                scope: Scope::Prefix(text),
                ..
            }) => prefix(text),
            Request::Change(Change::Store(Update::Open(_, Hold::Value(text))))
            | Request::Query(Query::Get(text))
            | Request::Read(Read::Cached(text))
            | Request::Await(Await::Events {
                scope: Scope::Key(text),
                ..
            }) => key(text),
            Request::Read(Read::List {
                root,
                revision,
                prefix: text,
                after,
            }) => {
                *root = self.shuffle(*root, (uid, *revision), DECRYPT);
                prefix(text);
                key(after);
            }
            _ => {}
        }
    }

    pub fn reveal(&self, uid: u32, result: &mut Result<Response, Error>) {
        let home = home_of(uid);
        let strip = |key: &str| key.strip_prefix(&home).unwrap_or_default().to_owned();
        match result {
            Ok(Response::Version(Version { revision, root })) => {
                *root = root.map(|root| self.shuffle(root, (uid, *revision), ENCRYPT))
            }
            Ok(Response::Listing(listing)) => {
                (listing.entries.iter_mut()).for_each(|(key, _)| *key = strip(key))
            }
            Ok(Response::Events(page)) => {
                (page.events.iter_mut()).for_each(|event| event.key = strip(&event.key).into())
            }
            Err(error) if error.kind == ErrorKind::Gone => error.message = GONE.into(),
            _ => {}
        }
    }

    /// The answer is the same whether or not the blob exists, and nothing is fetched for it.
    pub fn check_ticket(&self, uid: u32, call: &Call) -> Result<(), Error> {
        let Request::Read(Read::Blob(hash)) = call.request else {
            return Ok(());
        };
        match call.ticket {
            Some(shown) if shown == self.ticket(uid, hash, shown.is_for_list()) => Ok(()),
            _ => Err(Error::new(ErrorKind::Denied, NO_TICKET)),
        }
    }

    /// Those for the blobs that `response` names.
    pub fn tickets(&self, uid: u32, call: &Call, response: &Response) -> Vec<Ticket> {
        let is_list = call.ticket.is_some_and(Ticket::is_for_list);
        let named = named_blobs(&call.request, response, is_list).into_iter();
        (named.map(|(hash, is_list)| self.ticket(uid, hash, is_list))).collect()
    }

    fn ticket(&self, uid: u32, hash: Hash, is_list: bool) -> Ticket {
        let code = self.code(&[b"ticket", &uid.to_be_bytes(), &[is_list.into()], &hash.0]);
        Ticket(u64::from_be_bytes(std::array::from_fn(|at| code[at])) << 1 | u64::from(is_list))
    }

    /// A Feistel cipher. A mere mask would let a user who guesses one root name any other.
    fn shuffle(&self, mut root: Hash, (uid, revision): (u32, u64), rounds: [u8; 4]) -> Hash {
        let (left, right) = root.0.split_at_mut(Hash::BYTES / 2);
        let (uid, revision) = (uid.to_be_bytes(), revision.to_be_bytes());
        for round in rounds {
            let (from, to) = match round % 2 {
                0 => (&*left, &mut *right),
                _ => (&*right, &mut *left),
            };
            let code = self.code(&[b"root", &uid, &revision, &[round], from]);
            to.iter_mut()
                .zip(code)
                .for_each(|(byte, code)| *byte ^= code);
        }
        root
    }

    fn code(&self, parts: &[&[u8]]) -> [u8; Hash::BYTES] {
        Hash::of(&[&self.0[..], &parts.concat()].concat()).0
    }
}
