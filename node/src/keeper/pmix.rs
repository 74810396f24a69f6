//! An attempt's PMIx support. Its port and directory exist from the start. The PMIx host starts when a task
//! first connects, or before the tasks if the job asks for PMIx.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;

use banyan_base::cbor;
use banyan_keeper::io::{Input, Spawn};
use banyan_pmi::fence::MAX_BYTES;
use banyan_pmi::pmix::{FromHost, HostSetup, StartResult, ToHost};
use banyan_pmix::{HOST_COMMAND, wire};
use banyan_quic::framed::Reader;
use banyan_sched::{AttemptId, Environment, Mpi, hostlist};
use nix::sys::socket::{Backlog, listen};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::attempts::IoEvent;
use super::program::{Confinement, Program};
use super::spawn::Spawner;
use super::syscalls;
use super::temp_dirs::JobTempDir;
use crate::credentials;
use crate::process::OWN_BINARY;

const HOST_ENDED: &str = "the PMIx host has ended; the keeper's log may say why";
/// The most data that may wait for a host to read it: the result of the largest fence, and half as much again.
const MAX_UNREAD_BYTES: usize = (MAX_BYTES + MAX_BYTES / 2) as usize;

/// The PMIx resources of one attempt. Dropping this closes the port, disconnects the host and removes the
/// directory.
pub struct Pmix {
    attempt: AttemptId,
    setup: HostSetup,
    /// The job's environment, kept until the host is started.
    environment: Option<Environment>,
    /// Stays open if the host dies, as a task whose connection is refused would go on as an MPI singleton.
    listener: Arc<TcpListener>,
    to_host: Option<mpsc::UnboundedSender<(ToHost, OwnedSemaphorePermit)>>,
    /// What is left of [`MAX_UNREAD_BYTES`].
    room: Arc<Semaphore>,
    events: mpsc::Sender<IoEvent>,
    io_tasks: JoinSet<()>,
    pub directory: JobTempDir,
}

impl Pmix {
    /// Binds a new port, and adds to `spawn` the variables that lead tasks to it. Except under [`Mpi::Pmix`],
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
            is_on_demand: spawn.mpi != Mpi::Pmix,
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
            room: Arc::new(Semaphore::new(MAX_UNREAD_BYTES)),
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
        self.io_tasks.spawn(serve(
            self.attempt,
            (reader, writer),
            setup,
            messages,
            self.events.clone(),
        ));
        Ok(host)
    }

    /// Stops all I/O with the host. No more events are reported for the host, not even its death.
    pub fn disconnect(&mut self) {
        self.io_tasks.abort_all();
    }

    /// Fails the job if its host leaves too much unread.
    pub fn send(&mut self, message: ToHost) {
        let Some(to_host) = &self.to_host else {
            return;
        };
        let bytes = size_of::<ToHost>() + message.data_len();
        if let Ok(permit) = self.room.clone().try_acquire_many_owned(bytes as u32) {
            // If the host has gone, `serve` reports that.
            return drop(to_host.send((message, permit)));
        }
        self.to_host = None;
        self.disconnect();
        let (id, events) = (self.attempt, self.events.clone());
        let failure =
            FromHost::Failed("the PMIx host does not read the results of its fences".into());
        self.io_tasks.spawn(async move {
            let _ = events
                .send(IoEvent::Input(id, Input::Pmix(id, failure)))
                .await;
        });
    }
}

/// Writes `setup` and then each of the `messages`, and in between reports what the host says.
async fn serve(
    id: AttemptId,
    (reader, mut writer): (OwnedReadHalf, OwnedWriteHalf),
    setup: Vec<u8>,
    mut messages: mpsc::UnboundedReceiver<(ToHost, OwnedSemaphorePermit)>,
    events: mpsc::Sender<IoEvent>,
) {
    // If a write fails, the next read says that the host has ended.
    let _ = writer.write_all(&setup).await;
    let mut reader = Reader::new(reader, wire::MAX_FRAME_BYTES);
    let first = next_message(&mut reader).await;
    let started: StartResult = first.unwrap_or(Err(HOST_ENDED.into()));
    let mut is_alive = started.is_ok();
    let mut event = IoEvent::PmixStarted(id, started);
    while events.send(event).await.is_ok() && is_alive {
        let mut next = pin!(next_message(&mut reader));
        let message = loop {
            tokio::select! {
                biased;
                Some((message, _room)) = messages.recv() => drop(writer.write_all(&cbor::encode_frame(&message)).await),
                message = &mut next => break message,
            }
        };
        is_alive = message.is_some();
        let message = message.unwrap_or(FromHost::Failed(HOST_ENDED.into()));
        event = IoEvent::Input(id, Input::Pmix(id, message));
    }
}

async fn next_message<T: DeserializeOwned>(host: &mut Reader<OwnedReadHalf>) -> Option<T> {
    cbor::decode(&host.next().await.ok()??).ok()
}
