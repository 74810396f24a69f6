//! The Unix socket on which the agent serves its clients, with limits on their connections and queues.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use banyan_agent::{ClientId, Input};
use banyan_api::message::{MAX_FRAME_BYTES, ToClient};
use banyan_base::cbor;
use banyan_quic::framed::{self, FrameSender};
use banyan_sched::User;
use bytes::Bytes;
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::users::ConnectedUsers;
use crate::{Error, credentials, unix_socket};

/// The most clients at once. The limit is lower if the process has too few descriptors.
const MAX_CLIENTS: usize = 8192;
/// The most connections of one user. The agent's own user is exempt, and an eighth of all connections is
/// reserved for that user.
const MAX_CLIENTS_OF_USER: usize = 512;
/// Once this much is queued for all clients of one user, the queue of each of those clients is limited to
/// [`MAX_QUEUED_BYTES_OVER_USER_LIMIT`]. The agent's own user is exempt.
const MAX_QUEUED_BYTES_OF_USER: usize = 128 << 20;
const MAX_QUEUED_BYTES_OVER_USER_LIMIT: usize = 2 * MAX_FRAME_BYTES;
/// Descriptors that are kept for everything other than clients.
const RESERVED_DESCRIPTORS: u64 = 64;
/// A client is disconnected when more than this is queued for it. The frames of `send_if_room` are dropped
/// once half of that is queued.
const MAX_QUEUED_BYTES: usize = 64 << 20;
/// While this many inputs wait for the agent, connections stop reading. They resume in the order in which
/// they stopped.
const MAX_UNREAD_INPUTS: usize = 64;

/// The listening socket and its connections.
pub struct Clients {
    path: PathBuf,
    listener: UnixListener,
    /// The most connections that this agent accepts.
    capacity: usize,
    accepted: u64,
    open: BTreeMap<ClientId, Client>,
    /// Clients that were disconnected for not reading, and have yet to be reported as gone.
    dropped: Vec<ClientId>,
    users: ConnectedUsers,
    inputs: mpsc::Receiver<Input>,
}

struct Client {
    uid: u32,
    outbox: FrameSender,
    task: AbortHandle,
}

impl Clients {
    /// Listens at `path`, unless another agent does.
    pub async fn listen(path: &Path) -> Result<Self, Error> {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {}
            _ => return Err(Error::SocketInUse(path.into())),
        }
        // Anyone may connect. The agent decides by uid whom it serves.
        let listener = UnixListener::from_std(unix_socket::bind(path, 0o666)?);
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)
            .map_err(Error::system("read the limit on open files"))?;
        let (sender, inputs) = mpsc::channel(MAX_UNREAD_INPUTS);
        Ok(Self {
            path: path.into(),
            listener: listener.map_err(Error::file("listen on", path))?,
            capacity: descriptors
                .saturating_sub(RESERVED_DESCRIPTORS)
                .min(MAX_CLIENTS as u64) as usize,
            accepted: 0,
            open: BTreeMap::new(),
            dropped: Vec::new(),
            users: ConnectedUsers::new(sender),
            inputs,
        })
    }

    /// Creates the directory for the socket at `path`, with a mode that lets every user reach the socket.
    pub fn create_socket_directory(path: &Path) -> Result<(), Error> {
        let directory = path.parent().unwrap_or(path);
        let mut builder = DirBuilder::new();
        let created = builder.recursive(true).mode(0o755).create(directory);
        created.map_err(Error::file("create the socket's directory", directory))
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        loop {
            if let Some(id) = self.dropped.pop() {
                return Input::ClientGone(id);
            }
            tokio::select! {
                (stream, _) = unix_socket::accept(&self.listener) => self.admit(stream),
                Some(input) = self.inputs.recv() => if let Some(input) = self.filter_closed(input) {
                    return input;
                },
            }
        }
    }

    /// The user that the agent runs as.
    pub async fn own_user(&self) -> User {
        let own = &self.users.own;
        User {
            uid: own.uid,
            name: own.name().await,
            gid: nix::unistd::getegid().as_raw(),
            ..User::default()
        }
    }

    fn admit(&mut self, stream: UnixStream) {
        let mut user = match self.check_peer(&stream) {
            Ok(user) => user,
            Err(reason) => return refuse(stream, reason),
        };
        self.accepted += 1;
        let (id, uid) = (ClientId(self.accepted), user.uid);
        let connected_user = self.users.get_or_add(uid);
        let (outbox, writer) = framed::queue();
        let task = tokio::spawn(async move {
            let inbox = &connected_user.inbox;
            user.name = connected_user.name().await;
            let _ = inbox.send(Input::ClientConnected(id, user)).await;
            let wrap = |frame| Input::Client(id, frame);
            unix_socket::exchange_frames(stream, writer, MAX_FRAME_BYTES, inbox, wrap).await;
            let _ = inbox.send(Input::ClientGone(id)).await;
        });
        let task = task.abort_handle();
        self.open.insert(id, Client { uid, outbox, task });
    }

    /// Identifies the user of a new connection and checks the limits. An error is the message for the client.
    fn check_peer(&self, stream: &UnixStream) -> Result<User, String> {
        let user = credentials::of_peer(stream)
            .map_err(|error| format!("the agent cannot tell who you are: {error}"))?;
        let (user_limit, total_limit) = match credentials::is_other_user(&user) {
            true => (
                MAX_CLIENTS_OF_USER.min(self.capacity / 4),
                self.capacity - self.capacity / 8,
            ),
            false => (usize::MAX, self.capacity),
        };
        if self.users.connections_of(user.uid) >= user_limit {
            return Err(format!(
                "you have your limit of {user_limit} connections to this agent; end some, or use `banyan submit`"
            ));
        }
        if self.open.len() >= total_limit {
            return Err(format!(
                "the agent has its limit of {total_limit} clients; try later"
            ));
        }
        Ok(user)
    }

    /// The most bytes that may be queued for this client now.
    fn queue_limit(&self, client: &Client) -> usize {
        let same_user = self.open.values().filter(|other| other.uid == client.uid);
        let is_over_user_limit = client.outbox.bytes() > MAX_QUEUED_BYTES_OVER_USER_LIMIT / 8
            && client.uid != self.users.own.uid
            && same_user.map(|other| other.outbox.bytes()).sum::<usize>()
                > MAX_QUEUED_BYTES_OF_USER;
        if is_over_user_limit {
            MAX_QUEUED_BYTES_OVER_USER_LIMIT
        } else {
            MAX_QUEUED_BYTES
        }
    }

    /// Drops inputs from connections that the agent has already closed.
    fn filter_closed(&mut self, input: Input) -> Option<Input> {
        match input {
            Input::ClientGone(id) => self.open.remove(&id).map(|_| input),
            Input::Client(id, _) if !self.open.contains_key(&id) => None,
            _ => Some(input),
        }
    }

    pub fn send(&mut self, id: ClientId, frame: Bytes) {
        if let Some(client) = self.open.get(&id)
            && client.outbox.push(frame, self.queue_limit(client)).is_err()
        {
            let unread = client.outbox.bytes();
            tracing::warn!("cut off a client that left {unread} bytes unread");
            client.task.abort();
            self.open.remove(&id);
            self.dropped.push(id);
        }
    }

    pub fn send_if_room(&mut self, id: ClientId, frame: Bytes) {
        if let Some(client) = self.open.get(&id) {
            let _ = client.outbox.push(frame, self.queue_limit(client) / 2);
        }
    }

    pub fn close(&mut self, id: ClientId) {
        self.open.remove(&id);
        self.dropped.retain(|other| *other != id);
    }

    /// Removes the socket, and waits until what is queued has been written.
    pub async fn finish(mut self) {
        let _ = fs::remove_file(self.path);
        drop((self.listener, self.open, self.users));
        while self.inputs.recv().await.is_some() {}
    }
}

/// Sends a refusal and closes the connection. A new socket always has room for one frame, so a slow client
/// cannot tie up a descriptor here.
fn refuse(stream: UnixStream, reason: String) {
    let bytes = cbor::encode_frame(&ToClient::Refusal(reason));
    let _ = stream
        .into_std()
        .and_then(|mut socket| socket.write_all(&bytes));
}

#[cfg(test)]
mod tests {
    use banyan_quic::framed::Reader;
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn listening() -> (tempfile::TempDir, Clients) {
        let dir = tempfile::tempdir().unwrap();
        let clients = Clients::listen(&dir.path().join("socket")).await.unwrap();
        (dir, clients)
    }

    async fn connect(clients: &mut Clients) -> (UnixStream, ClientId) {
        let stream = UnixStream::connect(&clients.path).await.unwrap();
        let Input::ClientConnected(id, user) = clients.next().await else {
            panic!("expected a connection");
        };
        assert_eq!(user.uid, nix::unistd::geteuid().as_raw());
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
            input = clients.next() => panic!("the agent heard {input:?}"),
            answer = reader.next() => {
                let answer = cbor::decode(&answer.unwrap().unwrap()).unwrap();
                assert!(matches!(answer, ToClient::Refusal(_)));
            }
        }
    }
}
