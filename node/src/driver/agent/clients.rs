//! The socket on which the agent serves its clients.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use banyan_api::message::{FromAgent, MAX_FRAME_BYTES};
use banyan_overlay::frame;
use banyan_overlay::framed::{self, Outbox};
use bytes::Bytes;
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::core::{ClientId, Input};
use crate::driver::{Error, local};

/// More clients are refused, as are those that would use up the descriptors.
const MAX_CLIENTS: usize = 8192;
/// Descriptors kept for all that is not a client.
const SPARE_DESCRIPTORS: u64 = 64;
/// Past this much waiting for a client, its connection ends.
const MAX_QUEUED_BYTES: usize = 64 << 20;
/// Past this much, frames that may be dropped are.
const ROOM_BYTES: usize = 32 << 20;
/// Past this many unhandled frames, clients take turns.
const MAX_UNREAD_INPUTS: usize = 64;

/// The listening socket and its connections.
pub struct Clients {
    path: PathBuf,
    listener: UnixListener,
    capacity: usize,
    accepted: u64,
    open: BTreeMap<ClientId, Client>,
    /// Clients that were cut off, of which the core has yet to hear.
    cut_off: Vec<ClientId>,
    sender: mpsc::Sender<Input>,
    inputs: mpsc::Receiver<Input>,
}

struct Client {
    outbox: Outbox,
    task: AbortHandle,
}

impl Clients {
    /// Listens at `path`, unless another agent does.
    pub async fn listen(path: &Path) -> Result<Self, Error> {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {}
            _ => return Err(Error::SocketInUse(path.into())),
        }
        // The core decides by uid whom it serves.
        let listener = UnixListener::from_std(local::bind(path, 0o666)?);
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)
            .map_err(Error::system("read the limit on open files"))?;
        let (sender, inputs) = mpsc::channel(MAX_UNREAD_INPUTS);
        Ok(Self {
            path: path.into(),
            listener: listener.map_err(Error::file("listen on", path))?,
            capacity: descriptors
                .saturating_sub(SPARE_DESCRIPTORS)
                .min(MAX_CLIENTS as u64) as usize,
            accepted: 0,
            open: BTreeMap::new(),
            cut_off: Vec::new(),
            sender,
            inputs,
        })
    }

    /// Creates the directory of the socket at `path`, for anyone to pass through.
    pub fn make_room(path: &Path) -> Result<(), Error> {
        let directory = path.parent().unwrap_or(path);
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(directory);
        created.map_err(Error::file("create the socket's directory", directory))
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        loop {
            if let Some(id) = self.cut_off.pop() {
                return Input::ClientGone(id);
            }
            let input = tokio::select! {
                (stream, uid) = local::accept(&self.listener) => self.admit(stream, uid),
                Some(input) = self.inputs.recv() => self.digest(input),
            };
            if let Some(input) = input {
                return input;
            }
        }
    }

    fn admit(&mut self, stream: UnixStream, uid: u32) -> Option<Input> {
        self.accepted += 1;
        let id = ClientId(self.accepted);
        let (outbox, backlog) = framed::queue();
        let inbox = self.sender.clone();
        let task = tokio::spawn(async move {
            let wrap = |frame| Input::Client(id, frame);
            local::converse(stream, backlog, MAX_FRAME_BYTES, &inbox, wrap).await;
            let _ = inbox.send(Input::ClientGone(id)).await;
        });
        if self.open.len() >= self.capacity {
            let why = format!(
                "the agent has its limit of {} clients; try later",
                self.capacity
            );
            let _ = outbox.push(frame::encode(&FromAgent::Refusal(why)), MAX_QUEUED_BYTES);
            return None;
        }
        self.open.insert(
            id,
            Client {
                outbox,
                task: task.abort_handle(),
            },
        );
        Some(Input::ClientConnected(id, uid))
    }

    /// Hides news of connections that the core has closed.
    fn digest(&mut self, input: Input) -> Option<Input> {
        match input {
            Input::ClientGone(id) => self.open.remove(&id).map(|_| input),
            Input::Client(id, _) if !self.open.contains_key(&id) => None,
            _ => Some(input),
        }
    }

    pub fn send(&mut self, id: ClientId, frame: Bytes) {
        if let Some(client) = self.open.get(&id)
            && client.outbox.push(frame, MAX_QUEUED_BYTES).is_err()
        {
            tracing::warn!("cut off a client that left {MAX_QUEUED_BYTES} bytes unread");
            client.task.abort();
            self.open.remove(&id);
            self.cut_off.push(id);
        }
    }

    pub fn send_if_room(&mut self, id: ClientId, frame: Bytes) {
        if let Some(client) = self.open.get(&id) {
            let _ = client.outbox.push(frame, ROOM_BYTES);
        }
    }

    pub fn close(&mut self, id: ClientId) {
        self.open.remove(&id);
        self.cut_off.retain(|other| *other != id);
    }

    /// Removes the socket, and waits until what is queued has been written.
    pub async fn finish(self) {
        let Self {
            path,
            listener,
            open,
            sender,
            mut inputs,
            ..
        } = self;
        let _ = fs::remove_file(path);
        drop((listener, open, sender));
        while inputs.recv().await.is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use banyan_overlay::framed::Reader;
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn listening() -> (tempfile::TempDir, Clients) {
        let dir = tempfile::tempdir().unwrap();
        let clients = Clients::listen(&dir.path().join("socket")).await.unwrap();
        (dir, clients)
    }

    async fn connect(clients: &mut Clients) -> (UnixStream, ClientId) {
        let stream = UnixStream::connect(&clients.path).await.unwrap();
        let Input::ClientConnected(id, uid) = clients.next().await else {
            panic!("expected a connection");
        };
        assert_eq!(uid, nix::unistd::geteuid().as_raw());
        (stream, id)
    }

    #[tokio::test]
    async fn only_a_dead_socket_is_replaced() {
        let (dir, clients) = listening().await;
        let path = clients.path.clone();
        assert!(matches!(
            Clients::listen(&path).await,
            Err(Error::SocketInUse(_))
        ));
        let file = dir.path().join("notes");
        fs::write(&file, "precious").unwrap();
        assert!(matches!(
            Clients::listen(&file).await,
            Err(Error::NotASocket(_))
        ));
        let dead = dir.path().join("dead");
        drop(std::os::unix::net::UnixDatagram::bind(&dead).unwrap());
        Clients::listen(&dead).await.unwrap();
    }

    #[tokio::test]
    async fn a_flood_starves_nobody() {
        let (_dir, mut clients) = listening().await;
        let (mut flood, _) = connect(&mut clients).await;
        let (mut modest, id) = connect(&mut clients).await;
        flood.write_all(&[0; 40_000]).await.unwrap();
        clients.next().await;
        modest.write_all(&[0; 4]).await.unwrap();
        let mut before = 0;
        while !matches!(clients.next().await, Input::Client(from, _) if from == id) {
            before += 1;
        }
        assert!(
            before < 5000,
            "{before} of the flood's 10000 frames came first"
        );
    }

    #[tokio::test]
    async fn an_oversized_frame_ends_its_connection() {
        let (_dir, mut clients) = listening().await;
        let (mut stream, id) = connect(&mut clients).await;
        stream.write_u32(MAX_FRAME_BYTES as u32 + 1).await.unwrap();
        assert!(matches!(clients.next().await, Input::ClientGone(gone) if gone == id));
    }

    #[tokio::test]
    async fn a_client_that_does_not_read_loses_frames_and_then_its_connection() {
        let (_dir, mut clients) = listening().await;
        let (_stream, id) = connect(&mut clients).await;
        let frame = Bytes::from(vec![0; MAX_FRAME_BYTES]);
        let too_many = 0..=MAX_QUEUED_BYTES / MAX_FRAME_BYTES;
        too_many
            .clone()
            .for_each(|_| clients.send_if_room(id, frame.clone()));
        assert!(clients.open.contains_key(&id));
        too_many.for_each(|_| clients.send(id, frame.clone()));
        assert!(matches!(clients.next().await, Input::ClientGone(gone) if gone == id));
    }

    #[tokio::test]
    async fn a_client_past_the_limit_is_told_so() {
        let (_dir, mut clients) = listening().await;
        clients.capacity = 1;
        let _first = connect(&mut clients).await;
        let second = UnixStream::connect(&clients.path).await.unwrap();
        let mut reader = Reader::new(second, MAX_FRAME_BYTES);
        tokio::select! {
            input = clients.next() => panic!("the core heard {input:?}"),
            answer = reader.next() => {
                let answer = frame::decode(&answer.unwrap().unwrap()).unwrap();
                assert!(matches!(answer, FromAgent::Refusal(_)));
            }
        }
    }
}
