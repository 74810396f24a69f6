//! Confines a user to the keys under `user/UID/`, which the user sees without that prefix, and
//! to the blobs of their values.

use banyan_api::message::{Call, Error, ErrorKind, Read, Request, Response};
use banyan_api::ticket::{Ticket, named_blobs};
use banyan_store::{Hash, Op, user_prefix};

use super::contents::{Contents, contents_of};
use crate::sending::Answer;

/// The order of the rounds of [`KeyNamespace::feistel`].
const ENCRYPT_ROUNDS: [u8; 4] = [0, 1, 2, 3];
const DECRYPT_ROUNDS: [u8; 4] = [3, 2, 1, 0];
const BLOB_GONE_MESSAGE: &str =
    "no node has a sound copy of a blob that this needs; try again, or tell an administrator";
const NO_TICKET_MESSAGE: &str = "permission denied: a user may read only the blobs that this client has looked up; a program built with banyan-api 0.1 must be built again";

/// Translates the requests and responses of any user but the administrator. It holds the secret from which
/// tickets are derived.
///
/// The same secret encrypts the Merkle roots that a user sees. Otherwise a user could name any hash as the
/// root of a listing, and so get tickets for any blob.
pub struct KeyNamespace(pub [u8; 32]);

impl KeyNamespace {
    /// Puts the user's prefix before each key, and decrypts the root of a listing.
    pub fn translate_request(&self, uid: u32, request: &mut Request) {
        let key_prefix = user_prefix(uid);
        let prefix = |text: &mut String| text.insert_str(0, &key_prefix);
        // An empty key stays empty, so that the store refuses it.
        let key = |text: &mut String| {
            if !text.is_empty() {
                prefix(text)
            }
        };
        match contents_of(request) {
            Contents::Txn(txn) => {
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
            Contents::Prefix(text) => prefix(text),
            Contents::Key(text) => key(text),
            Contents::Listing {
                root,
                revision,
                prefix: text,
                after,
            } => {
                *root = self.feistel(*root, uid, revision, DECRYPT_ROUNDS);
                prefix(text);
                key(after);
            }
            Contents::Job(_) | Contents::BareJobs(_) | Contents::Nothing => {}
        }
    }

    /// Strips the user's prefix from each key, encrypts the root, and hides the hash of a lost blob.
    pub fn translate_response(&self, uid: u32, result: &mut Answer) {
        use Response::*;
        let key_prefix = user_prefix(uid);
        let strip = |key: &str| key.strip_prefix(&key_prefix).unwrap_or_default().to_owned();
        match result {
            Ok(Version(banyan_store::Version { revision, root })) => {
                *root = root.map(|root| self.feistel(root, uid, *revision, ENCRYPT_ROUNDS))
            }
            Ok(Listing(listing)) => {
                for (key, _) in &mut listing.entries {
                    *key = strip(key);
                }
            }
            Ok(Events(page)) => {
                for event in &mut page.events {
                    event.key = strip(&event.key).into();
                }
            }
            Err(error) if error.kind == ErrorKind::Gone => error.message = BLOB_GONE_MESSAGE.into(),
            Err(_)
            | Ok(
                Done
                | Submitted { .. }
                | SubmittedAll(_)
                | Trial(_)
                | UpdatePreviews(_)
                | Allocation(_)
                | Queue(_)
                | Quotas(_)
                | Federation(_)
                | Settings(_)
                | Crontab(_)
                | CronEntry(_)
                | EventLog(_)
                | Findings(_)
                | Addresses(_)
                | Link { .. }
                | Changes(_)
                | Nodes(_)
                | Tree(_)
                | Services(_)
                | Jobs(_)
                | Reports(_)
                | Script(_)
                | Associations(_)
                | Qos(_)
                | Reservations(_)
                | Usage(_)
                | AccountsEdited(_)
                | Job(_)
                | Ended(_)
                | Logs(_)
                | Applied(_)
                | Value { .. }
                | Blob(_)
                | Maintenance(_)
                | Traffic(_)
                | Pong(_)
                | Stopping { .. }
                | Recovery(_),
            ) => {}
        }
    }

    /// Refuses to read a blob without its ticket. The refusal does not reveal whether the blob exists, and
    /// nothing is fetched for it.
    pub fn check_ticket(&self, uid: u32, call: &Call) -> Result<(), Error> {
        let Request::Read(Read::Blob(hash)) = call.request else {
            return Ok(());
        };
        match call.ticket {
            Some(shown) if shown == self.ticket(uid, hash, shown.is_for_list()) => Ok(()),
            _ => Err(Error::new(ErrorKind::Denied, NO_TICKET_MESSAGE)),
        }
    }

    /// The user's tickets for the blobs that `response` names.
    pub fn tickets(&self, uid: u32, call: &Call, response: &Response) -> Vec<Ticket> {
        let is_list = call.ticket.is_some_and(Ticket::is_for_list);
        let named = named_blobs(&call.request, response, is_list).into_iter();
        Vec::from_iter(named.map(|(hash, is_list)| self.ticket(uid, hash, is_list)))
    }

    fn ticket(&self, uid: u32, hash: Hash, is_list: bool) -> Ticket {
        let code = self.keyed_hash(&[b"ticket", &uid.to_be_bytes(), &[is_list.into()], &hash.0]);
        let code = u64::from_be_bytes(std::array::from_fn(|index| code[index]));
        Ticket(code << 1 | u64::from(is_list))
    }

    /// Encrypts or decrypts a root with a Feistel cipher. With a plain XOR mask, a user who guessed one root
    /// could forge any other.
    fn feistel(&self, mut root: Hash, uid: u32, revision: u64, rounds: [u8; 4]) -> Hash {
        let (left, right) = root.0.split_at_mut(Hash::BYTES / 2);
        let (uid, revision) = (uid.to_be_bytes(), revision.to_be_bytes());
        for round in rounds {
            let (from, to) = match round % 2 {
                0 => (&*left, &mut *right),
                _ => (&*right, &mut *left),
            };
            let code = self.keyed_hash(&[b"root", &uid, &revision, &[round], from]);
            to.iter_mut()
                .zip(code)
                .for_each(|(byte, code)| *byte ^= code);
        }
        root
    }

    fn keyed_hash(&self, parts: &[&[u8]]) -> [u8; Hash::BYTES] {
        Hash::of(&[&self.0[..], &parts.concat()].concat()).0
    }
}
