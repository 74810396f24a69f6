//! The keeper's socket, and the one agent that is connected to it.

use std::convert::identity;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use banyan_base::cbor::{self, MAX_FRAME_BYTES};
use banyan_keeper::io::Input;
use banyan_protocol::{KEEPER_PROTOCOLS, KeeperGreeting, MAX_KEEPER_QUEUE_BYTES};
use banyan_quic::framed::{self, FrameSender};
use bytes::Bytes;
use nix::sys::socket::{getsockopt, sockopt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use crate::Error;
use crate::process::{own_binary_id, sleep_until};
use crate::unix_socket::{self, KEEPER_SOCKET};

/// With this many frames unhandled, the keeper stops reading from the agent.
const MAX_UNREAD_FRAMES: usize = 64;
/// How often a keeper without an agent checks that an agent could still find its socket.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a keeper that exits waits for its last frames to be sent.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AgentConnection {
    listener: UnixListener,
    path: PathBuf,
    /// The inode of the socket file, which distinguishes this keeper's socket from a later one at the same
    /// path.
    inode: u64,
    state: ConnectionState,
}

enum ConnectionState {
    Disconnected {
        check_at: Instant,
    },
    Connected {
        outbox: FrameSender,
        frames: mpsc::Receiver<Bytes>,
    },
}

impl ConnectionState {
    fn disconnected() -> Self {
        Self::Disconnected {
            check_at: Instant::now() + CHECK_INTERVAL,
        }
    }

    /// The next frame. `None` means that the agent has gone or, if no agent was connected, that it is time to
    /// check the socket file.
    async fn next(&mut self) -> Option<Bytes> {
        match self {
            Self::Connected { frames, .. } => frames.recv().await,
            Self::Disconnected { check_at } => {
                sleep_until(Some(*check_at)).await;
                None
            }
        }
    }
}

impl AgentConnection {
    /// Takes the listening socket that the agent or a service manager has passed as standard input.
    pub fn from_stdin(state_dir: &Path) -> Result<Self, Error> {
        if getsockopt(&io::stdin(), sockopt::AcceptConn) != Ok(true) {
            return Err(Error::KeeperStartedByHand);
        }
        let path = state_dir.join(KEEPER_SOCKET);
        let take = || {
            let socket =
                std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
            socket.set_nonblocking(true)?;
            nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
            Ok((UnixListener::from_std(socket)?, fs::metadata(&path)?.ino()))
        };
        let (listener, inode) = take().map_err(Error::file("listen on", &path))?;
        Ok(Self {
            listener,
            path,
            inode,
            state: ConnectionState::disconnected(),
        })
    }

    /// Waits for an input. `None` means that the socket file is gone, so no agent can ever connect again.
    /// Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<Input> {
        loop {
            tokio::select! {
                (stream, uid) = unix_socket::accept(&self.listener) => {
                    if uid == nix::unistd::geteuid().as_raw() {
                        self.greet(stream);
                        return Some(Input::AgentConnected);
                    }
                }
                frame = self.state.next() => {
                    if let Some(frame) = frame {
                        return Some(Input::Agent(frame));
                    }
                    match std::mem::replace(&mut self.state, ConnectionState::disconnected()) {
                        ConnectionState::Connected { .. } => return Some(Input::AgentGone),
                        ConnectionState::Disconnected { .. } if self.is_reachable() => {}
                        ConnectionState::Disconnected { .. } => return None,
                    }
                }
            }
        }
    }

    fn greet(&mut self, stream: UnixStream) {
        let (outbox, writer) = framed::queue();
        let (inbox, frames) = mpsc::channel(MAX_UNREAD_FRAMES);
        tokio::spawn(async move {
            unix_socket::exchange_frames(stream, writer, MAX_FRAME_BYTES, &inbox, identity).await;
        });
        self.state = ConnectionState::Connected { outbox, frames };
        self.send(cbor::encode(&KeeperGreeting {
            protocol: *KEEPER_PROTOCOLS.end(),
            binary: own_binary_id(),
        }));
    }

    /// Whether the path still leads to this keeper's socket. An error other than "not found", as from a
    /// failing disk, counts as yes.
    pub fn is_reachable(&self) -> bool {
        match fs::metadata(&self.path) {
            Ok(found) => found.ino() == self.inode,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    pub fn send(&self, frame: Bytes) {
        if let ConnectionState::Connected { outbox, .. } = &self.state {
            let _ = outbox.push(frame, MAX_KEEPER_QUEUE_BYTES);
        }
    }

    /// Stops listening, and waits until what is queued has been written.
    pub async fn finish(self) {
        drop(self.listener);
        if let ConnectionState::Connected { outbox, mut frames } = self.state {
            drop(outbox);
            let written = async { while frames.recv().await.is_some() {} };
            let _ = tokio::time::timeout(EXIT_TIMEOUT, written).await;
        }
    }
}
