//! An attempt's PMIx support. Its port and directory exist from the start. The PMIx host starts when a task
//! first connects, or before the tasks if the job asks for PMIx.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use banyan_base::cbor;
use banyan_keeper::io::{Input, Spawn};
use banyan_pmi::pmix::{FromHost, HostSetup, StartResult, ToHost};
use banyan_pmix::{HOST_COMMAND, wire};
use banyan_quic::framed::Reader;
use banyan_sched::{AttemptId, Environment, Mpi, hostlist};
use nix::sys::socket::{Backlog, listen};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::attempts::IoEvent;
use super::program::{Confinement, Program};
use super::spawn::Spawner;
use super::syscalls;
use super::temp_dirs::JobTempDir;
use crate::credentials;
use crate::process::OWN_BINARY;

const HOST_ENDED: &str = "the PMIx host has ended; the keeper's log may say why";

/// The PMIx resources of one attempt. Dropping this closes the port, disconnects the host and removes the
/// directory.
pub struct Pmix {
    attempt: AttemptId,
    setup: HostSetup,
    /// The job's environment, kept until the host is started.
    environment: Option<Environment>,
    /// Stays open if the host dies, as a task whose connection is refused would go on as an MPI singleton.
    listener: Arc<TcpListener>,
    /// This channel needs no bound: its messages point into the data of a fence without copying it, and the
    /// size of that data is limited.
    to_host: Option<mpsc::UnboundedSender<ToHost>>,
    events: mpsc::Sender<IoEvent>,
    io_tasks: JoinSet<()>,
    pub directory: JobTempDir,
}

impl Pmix {
    /// Binds a new port, and adds to `spawn` the variables that lead tasks to it. Under [`Mpi::Auto`],
    /// [`IoEvent::PmixWanted`] follows the first connection.
    pub fn offer(
        spawn: &mut Spawn,
        tracking_id: &str,
        events: mpsc::Sender<IoEvent>,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .map_err(|error| io::Error::other(format!("cannot listen on loopback: {error}")))?;
        // All tasks may connect before the host accepts one.
        listen(&listener, Backlog::MAXCONN)?;
        let listener = Arc::new(listener);
        let directory = JobTempDir::in_shm(tracking_id, &spawn.user)?;
        let nodes = hostlist::expand(&spawn.pmi_job.nodelist).map_err(io::Error::other)?;
        let node = nodes.into_iter().nth(spawn.pmi_job.position as usize);
        let setup = HostSetup {
            job: spawn.pmi_job.clone(),
            node: node.ok_or_else(|| io::Error::other("this node is not among the job's"))?,
            directory: directory.path().as_os_str().as_bytes().into(),
            is_on_demand: spawn.mpi == Mpi::Auto,
        };
        let (attempt, mut io_tasks) = (spawn.attempt, JoinSet::new());
        if setup.is_on_demand {
            let port = syscalls::watch_listener(listener.clone())?;
            let sender = events.clone();
            io_tasks.spawn(async move {
                if let Ok(mut guard) = port.readable().await {
                    guard.retain_ready();
                    let _ = sender.send(IoEvent::PmixWanted(attempt)).await;
                }
            });
        }
        let environment = spawn.environment.clone();
        let variables = setup.variables(&environment, listener.local_addr()?);
        spawn.environment.extend(variables);
        for task in &mut spawn.tasks {
            let rank = task.rank.to_string();
            task.environment
                .push((HostSetup::RANK_VARIABLE.into(), rank.into()));
        }
        Ok(Self {
            attempt,
            setup,
            environment: Some(environment),
            listener,
            to_host: None,
            events,
            io_tasks,
            directory,
        })
    }

    /// Starts the host. It is confined like a task, as the job's variables choose the code that it loads.
    /// [`IoEvent::PmixStarted`] follows, and then the host's messages.
    pub fn start_host(
        &mut self,
        spawner: &mut Spawner,
        confinement: &Confinement,
    ) -> io::Result<Pid> {
        let environment = HostSetup::host_environment(&self.environment.take().unwrap_or_default());
        let program =
            Program::helper(&[OWN_BINARY, HOST_COMMAND], &environment)?.confined(confinement);
        let (keeper_end, host_end) = UnixStream::pair()?;
        keeper_end.set_nonblocking(true)?;
        let (reader, writer) = tokio::net::UnixStream::from_std(keeper_end)?.into_split();
        let log = io::stderr();
        let log = (!credentials::is_other_user(&confinement.user)).then(|| log.as_fd());
        let streams = [Some(host_end.as_fd()), Some(self.listener.as_fd()), log];
        let host = spawner.start(&Arc::new(program), None, streams, None)?;
        let (to_host, messages) = mpsc::unbounded_channel();
        self.to_host = Some(to_host);
        let setup = cbor::encode_frame(&self.setup);
        self.io_tasks.spawn(write_to_host(writer, setup, messages));
        self.io_tasks
            .spawn(read_from_host(self.attempt, reader, self.events.clone()));
        Ok(host)
    }

    /// Stops all I/O with the host. No more events are reported for the host, not even its death.
    pub fn disconnect(&mut self) {
        self.io_tasks.abort_all();
    }

    pub fn send(&self, message: ToHost) {
        if let Some(to_host) = &self.to_host {
            // If the host has gone, `read_from_host` reports that.
            let _ = to_host.send(message);
        }
    }
}

/// Writes `frame`, and then each of the `messages`.
async fn write_to_host(
    mut host: OwnedWriteHalf,
    mut frame: Vec<u8>,
    mut messages: mpsc::UnboundedReceiver<ToHost>,
) {
    while host.write_all(&frame).await.is_ok()
        && let Some(message) = messages.recv().await
    {
        frame = cbor::encode_frame(&message);
    }
}

async fn read_from_host(id: AttemptId, host: OwnedReadHalf, events: mpsc::Sender<IoEvent>) {
    let mut host = Reader::new(host, wire::MAX_FRAME_BYTES);
    let first = next_message(&mut host).await;
    let started: StartResult = first.unwrap_or(Err(HOST_ENDED.into()));
    let mut is_alive = started.is_ok();
    let mut event = IoEvent::PmixStarted(id, started);
    while events.send(event).await.is_ok() && is_alive {
        let message = next_message(&mut host).await;
        is_alive = message.is_some();
        let message = message.unwrap_or(FromHost::Failed(HOST_ENDED.into()));
        event = IoEvent::Input(id, Input::Pmix(id, message));
    }
}

async fn next_message<T: DeserializeOwned>(host: &mut Reader<OwnedReadHalf>) -> Option<T> {
    cbor::decode(&host.next().await.ok()??).ok()
}
