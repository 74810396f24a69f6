//! The agent's connection to its keeper. The agent starts a keeper whenever none is running.
//!
//! The agent binds the keeper's socket and passes it as the keeper's standard input, so the agent can connect
//! without waiting for the keeper to start. A service manager may start the keeper in the same way. If a
//! connection brings no [`KeeperGreeting`], the keeper was just exiting, and the agent tries again.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::io::ErrorKind::{ConnectionRefused, InvalidInput, NotFound};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use banyan_agent::Input;
use banyan_base::cbor::{self, MAX_FRAME_BYTES};
use banyan_protocol::{KEEPER_PROTOCOLS, KeeperGreeting, MAX_KEEPER_QUEUE_BYTES, ToKeeper};
use banyan_quic::framed::{self, FrameSender};
use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::Error;
use crate::keeper_id::{self, ID_FILE};
use crate::log_file::MAX_LOG_FILE_BYTES;
use crate::process::{self, InheritedSettings};
use crate::unix_socket::{self, KEEPER_LOG, KEEPER_SOCKET};

/// The least time between starting two keepers.
const RESTART_INTERVAL: Duration = Duration::from_millis(500);
const MAX_GREETING_BYTES: u32 = 4096;
/// With this many frames unhandled, the agent stops reading from the keeper.
const MAX_UNREAD_FRAMES: usize = 64;

/// How to reach or start a keeper.
pub struct KeeperStarter {
    pub state_dir: PathBuf,
    pub command: Vec<OsString>,
    pub inherited: InheritedSettings,
}

enum ConnectionEvent {
    Connected(FrameSender),
    Frame(Bytes),
    Gone,
    /// The keeper speaks this protocol version, which the agent does not support.
    UnsupportedProtocol(u32),
}

/// The connection to the current keeper. A background task reconnects, and starts new keepers as needed.
pub struct KeeperConnection {
    outbox: Option<FrameSender>,
    /// The error for which this connection has told the agent to terminate, if it has.
    pub failure: Option<Error>,
    events: mpsc::Receiver<ConnectionEvent>,
}

impl KeeperConnection {
    /// Starts a keeper if there is none, and fails if that is impossible.
    pub async fn open(starter: KeeperStarter) -> Result<Self, Error> {
        let stream = starter.connect_or_start(&mut None).await?;
        let (sender, events) = mpsc::channel(MAX_UNREAD_FRAMES);
        tokio::spawn(keep_connected(starter, stream, sender));
        Ok(Self {
            outbox: None,
            failure: None,
            events,
        })
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        let event = self.events.recv().await;
        match event.expect("the connection task runs while its receiver exists") {
            ConnectionEvent::Connected(outbox) => {
                self.outbox = Some(outbox);
                Input::KeeperConnected
            }
            ConnectionEvent::Frame(frame) => Input::Keeper(frame),
            ConnectionEvent::UnsupportedProtocol(protocol) => {
                self.failure = Some(Error::KeeperProtocol(protocol));
                Input::Terminate
            }
            ConnectionEvent::Gone => {
                self.outbox = None;
                Input::KeeperGone
            }
        }
    }

    pub fn send(&self, frame: Bytes) {
        if let Some(outbox) = &self.outbox {
            let _ = outbox.push(frame, MAX_KEEPER_QUEUE_BYTES);
        }
    }

    /// Waits until what is queued has been written.
    pub async fn finish(mut self) {
        if self.outbox.take().is_some() {
            while let Some(ConnectionEvent::Frame(_)) = self.events.recv().await {}
        }
    }
}

async fn keep_connected(
    starter: KeeperStarter,
    mut stream: UnixStream,
    events: mpsc::Sender<ConnectionEvent>,
) {
    let (mut started, mut is_first) = (None, true);
    loop {
        if let Some(greeting) = read_greeting(&mut stream).await {
            if !KEEPER_PROTOCOLS.contains(&greeting.protocol) {
                let event = ConnectionEvent::UnsupportedProtocol(greeting.protocol);
                let _ = events.send(event).await;
                return events.closed().await;
            }
            let (outbox, writer) = framed::queue();
            // If the keeper runs another binary than this agent, ask it to exit when it is idle, so that a
            // new keeper can take its place. Do so only on the first connection. A keeper that started later
            // is no older than this agent, whatever binary it runs.
            if std::mem::take(&mut is_first) && greeting.binary != process::own_binary_id() {
                keeper_id::upgrade_file(&starter.state_dir.join(ID_FILE));
                let _ = outbox.push(cbor::encode(&ToKeeper::Retire), MAX_KEEPER_QUEUE_BYTES);
            }
            let _ = events.send(ConnectionEvent::Connected(outbox)).await;
            let wrap = ConnectionEvent::Frame;
            unix_socket::exchange_frames(stream, writer, MAX_FRAME_BYTES, &events, wrap).await;
            let _ = events.send(ConnectionEvent::Gone).await;
        }
        // An agent that is exiting closes the channel when it receives `Gone`. Give it time to do so, so
        // that no new keeper is started.
        tokio::task::yield_now().await;
        stream = loop {
            let outcome = tokio::select! {
                biased;
                () = events.closed() => return,
                outcome = starter.connect_or_start(&mut started) => outcome,
            };
            match outcome {
                Ok(stream) => break stream,
                Err(error) => tracing::error!("{error}"),
            }
            tokio::time::sleep(RESTART_INTERVAL).await;
        };
    }
}

async fn read_greeting(stream: &mut UnixStream) -> Option<KeeperGreeting> {
    let mut bytes = vec![0; stream.read_u32().await.ok()?.min(MAX_GREETING_BYTES) as usize];
    stream.read_exact(&mut bytes).await.ok()?;
    cbor::decode(&bytes).ok()
}

impl KeeperStarter {
    /// Connects to the keeper, and first starts one if none is listening. `started` is when a keeper was last
    /// started.
    async fn connect_or_start(&self, started: &mut Option<Instant>) -> Result<UnixStream, Error> {
        let path = self.state_dir.join(KEEPER_SOCKET);
        let is_absent = |error: &io::Error| matches!(error.kind(), NotFound | ConnectionRefused);
        let mut outcome = UnixStream::connect(&path).await;
        if outcome.as_ref().is_err_and(is_absent) {
            if let Some(started) = *started {
                tokio::time::sleep_until((started + RESTART_INTERVAL).into()).await;
            }
            *started = Some(Instant::now());
            let listener = unix_socket::bind(&path, 0o600)?;
            self.start(listener.into())
                .map_err(Error::system("start the keeper"))?;
            outcome = UnixStream::connect(&path).await;
        }
        outcome.map_err(Error::file("reach the keeper at", &path))
    }

    fn start(&self, listener: OwnedFd) -> io::Result<()> {
        let (program, arguments) = self.command.split_first().ok_or(InvalidInput)?;
        let mut command = Command::new(program);
        // The keeper must not inherit the agent's output, whose reader expects it to end with the agent.
        command.stdin(listener).stdout(Stdio::null());
        command.stderr(self.open_log().map_or_else(|_| Stdio::null(), Stdio::from));
        command.args(arguments).arg(&self.state_dir);
        self.inherited.detach(&mut command);
        let mut child = tokio::process::Command::from(command).spawn()?;
        let log = self.state_dir.join(KEEPER_LOG);
        tokio::spawn(async move {
            if let Ok(status) = child.wait().await
                && !status.success()
            {
                tracing::warn!("the keeper ended with {status}; see {}", log.display());
            }
        });
        Ok(())
    }

    fn open_log(&self) -> io::Result<File> {
        let path = self.state_dir.join(KEEPER_LOG);
        let log = File::options().create(true).append(true).open(path)?;
        if log.metadata()?.len() > MAX_LOG_FILE_BYTES {
            log.set_len(0)?;
        }
        Ok(log)
    }
}
