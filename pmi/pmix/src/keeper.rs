//! The host's connection to the keeper, on which any thread can make a request and wait for the answer.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};

use banyan_base::cbor;
use banyan_pmi::helper::{Answer, Call, MAX_CALL_BYTES};
use banyan_pmi::pmix::{FromHost, PIECE_BYTES, Request};
use bytes::Bytes;

/// A panic ends the process, so no lock is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Which of the job's ranks a request waits for. It fails if one of them is lost.
#[derive(Clone)]
pub enum Awaited {
    All,
    /// In ascending order.
    Ranks(Vec<u32>),
}

impl Awaited {
    pub const NONE: Self = Self::Ranks(Vec::new());

    fn has_any(&self, lost: &[u32]) -> bool {
        match self {
            Self::All => !lost.is_empty(),
            Self::Ranks(ranks) => lost.iter().any(|rank| ranks.binary_search(rank).is_ok()),
        }
    }
}

pub struct KeeperLink {
    socket: Mutex<UnixStream>,
    requests: Mutex<Requests>,
}

#[derive(Default)]
struct Requests {
    next_id: u64,
    unanswered: BTreeMap<u64, (Awaited, Sender<Answer>)>,
    lost_ranks: Vec<u32>,
}

impl KeeperLink {
    pub fn new(socket: UnixStream) -> Self {
        Self {
            socket: socket.into(),
            requests: Mutex::default(),
        }
    }

    pub fn send(&self, message: FromHost) {
        self.send_all([message]);
    }

    fn send_all(&self, messages: impl IntoIterator<Item = FromHost>) {
        let mut socket = lock(&self.socket);
        for message in messages {
            // If the keeper has gone, the thread that reads from it ends the process.
            let _ = socket.write_all(&cbor::encode_frame(&message));
        }
    }

    /// Makes a request, and waits for its answer. `data` is this node's data, if the request is for a fence.
    pub fn request(&self, request: Request, data: Bytes, awaited: &Awaited) -> Answer {
        let (sender, answer) = channel();
        let mut requests = lock(&self.requests);
        if awaited.has_any(&requests.lost_ranks) {
            return Answer::Failed;
        }
        let id = requests.next_id;
        requests.next_id += 1;
        requests.unanswered.insert(id, (awaited.clone(), sender));
        drop(requests);
        let pieces = data
            .chunks(PIECE_BYTES)
            .map(|piece| FromHost::Piece(data.slice_ref(piece)));
        self.send_all(pieces.chain([FromHost::Request(id, request)]));
        drop(data);
        answer.recv().unwrap_or(Answer::Failed)
    }

    /// Makes a call to the helper, and waits for its answer.
    pub fn call(&self, call: Call) -> Answer {
        // The keeper refuses a call that is too long, but would not read the frame of a much longer one.
        let mut call = cbor::encode(&call);
        call.truncate(MAX_CALL_BYTES);
        self.request(Request::Call(call), Bytes::new(), &Awaited::NONE)
    }

    pub fn handle_answer(&self, id: u64, answer: Answer) {
        if let Some((_, waiter)) = lock(&self.requests).unanswered.remove(&id) {
            let _ = waiter.send(answer);
        }
    }

    /// Fails the requests that wait for any of these ranks, now and from now on.
    pub fn handle_lost(&self, ranks: &[u32]) {
        let mut requests = lock(&self.requests);
        requests.lost_ranks.extend(ranks);
        requests
            .unanswered
            .retain(|_, (awaited, _)| !awaited.has_any(ranks));
    }
}
