//! What an attempt has of PMIx: a port and a directory at once, and a host when a task connects.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use banyan_overlay::framed::Reader;
use banyan_pmi::pmix::{FromHost, HOST_COMMAND, Setup, Started, ToHost, wire};
use banyan_sched::{AttemptId, Environment, Mpi, hostlist};
use nix::sys::socket::{Backlog, listen};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::attempts::Report;
use super::directory::Directory;
use super::program::{Confinement, Program};
use super::spawn::Spawner;
use super::syscalls;
use crate::driver::credentials;
use crate::driver::process::OWN_BINARY;
use crate::keeper::io::{Input, Spawn};

const HOST_ENDED: &str = "the PMIx host has ended; the keeper's log may say why";

/// Dropping this closes the port, hangs up on the host and removes the directory.
pub struct Pmix {
    attempt: AttemptId,
    setup: Setup,
    /// The job's, until the host is started.
    environment: Option<Environment>,
    /// Stays open if the host dies, as a task that is refused would go on as a singleton.
    listener: Arc<TcpListener>,
    /// Bounded by the fence, whose bytes it shares.
    to_host: Option<mpsc::UnboundedSender<ToHost>>,
    reports: mpsc::Sender<Report>,
    chores: JoinSet<Option<()>>,
    directory: Directory,
}

impl Pmix {
    /// Adds to `spawn` the variables that lead to a new port. Under [`Mpi::Auto`],
    /// [`Report::PmixWanted`] follows the first connection. `mark` is the attempt's lineage.
    pub fn offer(spawn: &mut Spawn, mark: &str, reports: mpsc::Sender<Report>) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .map_err(|error| io::Error::other(format!("cannot listen on loopback: {error}")))?;
        // All tasks may connect before the host accepts one.
        listen(&listener, Backlog::MAXCONN)?;
        let (listener, directory) = (Arc::new(listener), Directory::in_memory(mark, &spawn.user)?);
        let nodes = hostlist::expand(&spawn.job.nodelist).map_err(io::Error::other)?;
        let node = nodes.into_iter().nth(spawn.job.position as usize);
        let setup = Setup {
            job: spawn.job.clone(),
            node: node.ok_or_else(|| io::Error::other("this node is not among the job's"))?,
            directory: directory.path().as_os_str().as_bytes().into(),
            is_on_demand: spawn.mpi == Mpi::Auto,
        };
        let (attempt, mut chores) = (spawn.attempt, JoinSet::new());
        if setup.is_on_demand {
            let port = syscalls::watch(listener.clone())?;
            let reports = reports.clone();
            chores.spawn(async move {
                port.readable().await.ok()?.retain_ready();
                reports.send(Report::PmixWanted(attempt)).await.ok()
            });
        }
        let environment = spawn.environment.clone();
        let variables = setup.variables(&environment, listener.local_addr()?);
        spawn.environment.extend(variables);
        for task in &mut spawn.tasks {
            let rank = task.rank.to_string();
            task.environment
                .push((Setup::RANK_VARIABLE.into(), rank.into()));
        }
        Ok(Self {
            attempt,
            setup,
            environment: Some(environment),
            listener,
            to_host: None,
            reports,
            chores,
            directory,
        })
    }

    /// Starts the host, confined like a task, as the job's variables choose the code that it loads.
    /// [`Report::PmixStarted`] follows, and then the host's inputs.
    pub fn start_host(
        &mut self,
        spawner: &mut Spawner,
        confinement: &Confinement,
    ) -> io::Result<Pid> {
        let environment = Setup::host_environment(&self.environment.take().unwrap_or_default());
        let program =
            Program::helper(&[OWN_BINARY, HOST_COMMAND], &environment)?.confined(confinement);
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let (reader, writer) = tokio::net::UnixStream::from_std(near)?.into_split();
        let log = io::stderr();
        let log = (!credentials::is_other(&confinement.user)).then(|| log.as_fd());
        let streams = [Some(far.as_fd()), Some(self.listener.as_fd()), log];
        let host = spawner.start(&Arc::new(program), None, streams, None)?;
        let (to_host, messages) = mpsc::unbounded_channel();
        self.to_host = Some(to_host);
        self.chores
            .spawn(tell(writer, wire::frame(&self.setup), messages));
        self.chores
            .spawn(hear(self.attempt, reader, self.reports.clone()));
        Ok(host)
    }

    pub fn into_directory(self) -> Directory {
        self.directory
    }

    /// Nothing more is heard of the host, not even of its death.
    pub fn hang_up(&mut self) {
        self.chores.abort_all();
    }

    pub fn send(&self, message: ToHost) {
        if let Some(to_host) = &self.to_host {
            // If the host has gone, `hear` says so.
            let _ = to_host.send(message);
        }
    }
}

async fn tell(
    mut host: OwnedWriteHalf,
    setup: Vec<u8>,
    mut messages: mpsc::UnboundedReceiver<ToHost>,
) -> Option<()> {
    let mut frame = setup;
    loop {
        host.write_all(&frame).await.ok()?;
        frame = wire::frame(&messages.recv().await?);
    }
}

async fn hear(id: AttemptId, host: OwnedReadHalf, reports: mpsc::Sender<Report>) -> Option<()> {
    let mut host = Reader::new(host, wire::MAX_FRAME_BYTES);
    let started: Started = next(&mut host).await.unwrap_or(Err(HOST_ENDED.into()));
    let mut is_alive = started.is_ok();
    reports.send(Report::PmixStarted(id, started)).await.ok()?;
    while is_alive {
        let message = next(&mut host).await;
        is_alive = message.is_some();
        let input = Input::Pmix(id, message.unwrap_or(FromHost::Failed(HOST_ENDED.into())));
        reports.send(Report::Input(id, input)).await.ok()?;
    }
    Some(())
}

async fn next<T: DeserializeOwned>(host: &mut Reader<OwnedReadHalf>) -> Option<T> {
    wire::decode(&host.next().await.ok()??).ok()
}
