//! The agent's connection to its keeper, which it starts whenever there is none.
//!
//! The agent binds the keeper's socket and hands it over as standard input, so it can connect at
//! once. A service manager may do so instead. Without a [`KeeperGreeting`] the agent has merely met a
//! keeper on its way out, and tries again.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use banyan_overlay::frame::{self, MAX_FRAME_BYTES};
use banyan_overlay::framed::{self, Outbox};
use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::core::Input;
use crate::driver::Error;
use crate::driver::keeper_id::{self, ID_FILE};
use crate::driver::local::{self, KEEPER_LOG, KEEPER_SOCKET, MAX_KEEPER_QUEUE_BYTES};
use crate::driver::log_file::MAX_LOG_FILE_BYTES;
use crate::driver::process::{self, Inheritance};
use crate::protocol::{KEEPER_PROTOCOLS, KeeperGreeting, ToKeeper};

/// The least time between starting two keepers.
const RESTART_INTERVAL: Duration = Duration::from_millis(500);
const MAX_GREETING_BYTES: u32 = 4096;
/// Past this many unhandled frames, the keeper waits.
const MAX_UNREAD_FRAMES: usize = 64;

/// How to reach or start a keeper.
pub struct Launcher {
    pub state_dir: PathBuf,
    pub command: Vec<OsString>,
    pub inheritance: Inheritance,
}

enum Report {
    Connected(Outbox),
    Frame(Bytes),
    Gone,
    /// The keeper speaks only this protocol.
    Foreign(u32),
}

/// The link, whichever keeper is at its other end.
pub struct KeeperLink {
    outbox: Option<Outbox>,
    failure: Option<Error>,
    reports: mpsc::Receiver<Report>,
}

impl KeeperLink {
    /// Starts a keeper if there is none, and fails if that is impossible.
    pub async fn open(launcher: Launcher) -> Result<Self, Error> {
        let stream = launcher.reach(&mut None).await?;
        let (sender, reports) = mpsc::channel(MAX_UNREAD_FRAMES);
        tokio::spawn(maintain(launcher, stream, sender));
        Ok(Self {
            outbox: None,
            failure: None,
            reports,
        })
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        match self
            .reports
            .recv()
            .await
            .expect("the link is kept up while anyone listens")
        {
            Report::Connected(outbox) => {
                self.outbox = Some(outbox);
                Input::KeeperConnected
            }
            Report::Frame(frame) => Input::Keeper(frame),
            Report::Foreign(protocol) => {
                self.failure = Some(Error::KeeperProtocol(protocol));
                Input::Terminate
            }
            Report::Gone => {
                self.outbox = None;
                Input::KeeperGone
            }
        }
    }

    /// Why it has told the agent to stop, if it has.
    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    pub fn send(&self, frame: Bytes) {
        if let Some(outbox) = &self.outbox {
            let _ = outbox.push(frame, MAX_KEEPER_QUEUE_BYTES);
        }
    }

    /// Waits until what is queued has been written.
    pub async fn finish(mut self) {
        if self.outbox.take().is_some() {
            while let Some(Report::Frame(_)) = self.reports.recv().await {}
        }
    }
}

async fn maintain(launcher: Launcher, mut stream: UnixStream, reports: mpsc::Sender<Report>) {
    let (mut started, mut is_first) = (None, true);
    loop {
        if let Some(greeting) = greeting(&mut stream).await {
            if !KEEPER_PROTOCOLS.contains(&greeting.protocol) {
                let _ = reports.send(Report::Foreign(greeting.protocol)).await;
                return reports.closed().await;
            }
            let (outbox, backlog) = framed::queue();
            // A later keeper is no older than this agent, whatever binary it runs.
            if std::mem::take(&mut is_first) && greeting.binary != process::own_binary() {
                keeper_id::complete(&launcher.state_dir.join(ID_FILE));
                let _ = outbox.push(frame::encode(&ToKeeper::Retire), MAX_KEEPER_QUEUE_BYTES);
            }
            let _ = reports.send(Report::Connected(outbox)).await;
            local::converse(stream, backlog, MAX_FRAME_BYTES, &reports, Report::Frame).await;
            let _ = reports.send(Report::Gone).await;
        }
        // An agent that is leaving stops listening when it hears `Gone`, and wants no new keeper.
        tokio::task::yield_now().await;
        stream = loop {
            let outcome = tokio::select! {
                biased;
                () = reports.closed() => return,
                outcome = launcher.reach(&mut started) => outcome,
            };
            match outcome {
                Ok(stream) => break stream,
                Err(error) => tracing::error!("{error}"),
            }
            tokio::time::sleep(RESTART_INTERVAL).await;
        };
    }
}

async fn greeting(stream: &mut UnixStream) -> Option<KeeperGreeting> {
    let mut bytes = vec![0; stream.read_u32().await.ok()?.min(MAX_GREETING_BYTES) as usize];
    stream.read_exact(&mut bytes).await.ok()?;
    frame::decode(&bytes).ok()
}

impl Launcher {
    /// Connects. `started` is when a keeper was last started.
    async fn reach(&self, started: &mut Option<Instant>) -> Result<UnixStream, Error> {
        let path = self.state_dir.join(KEEPER_SOCKET);
        let absent = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            )
        };
        let mut outcome = UnixStream::connect(&path).await;
        if outcome.as_ref().is_err_and(absent) {
            if let Some(started) = *started {
                tokio::time::sleep_until((started + RESTART_INTERVAL).into()).await;
            }
            *started = Some(Instant::now());
            let listener = local::bind(&path, 0o600)?;
            self.start(listener.into())
                .map_err(Error::system("start the keeper"))?;
            outcome = UnixStream::connect(&path).await;
        }
        outcome.map_err(Error::file("reach the keeper at", &path))
    }

    fn start(&self, listener: OwnedFd) -> io::Result<()> {
        let (program, arguments) = self.command.split_first().ok_or(ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        // Whoever reads the agent's output must see it end with the agent.
        command.stdin(listener).stdout(Stdio::null());
        command.stderr(self.open_log().map_or_else(|_| Stdio::null(), Stdio::from));
        command.args(arguments).arg(&self.state_dir);
        self.inheritance.detach(&mut command);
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
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.state_dir.join(KEEPER_LOG))?;
        if log.metadata()?.len() > MAX_LOG_FILE_BYTES {
            log.set_len(0)?;
        }
        Ok(log)
    }
}
