//! The PMIx host's state and main loop: starts the libpmix server, and passes the keeper's messages to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock};
use std::thread;

use banyan_base::cbor;
use banyan_pmi::MpiJob;
use banyan_pmi::helper::Answer;
use banyan_pmi::pmix::{FromHost, HostSetup, SERVER_NAME, ToHost};
use bstr::BString;
use bytes::Bytes;

use crate::abi::Proc;
use crate::handover::Handover;
use crate::keeper::KeeperLink;
use crate::library::Library;
use crate::port::TaskListener;
use crate::{registration, upcalls, wire};

/// It is global, because libpmix passes most upcalls no pointer to the host's state. A process has only one server.
pub static HOST: OnceLock<Host> = OnceLock::new();

/// What the upcalls share.
pub struct Host {
    pub job: MpiJob,
    pub library: Library,
    pub keeper: KeeperLink,
    /// The node of each rank.
    nodes: Vec<u32>,
    /// Held during a fence of the whole job, as the keeper takes one at a time.
    pub job_fence: Mutex<()>,
    /// How many collectives there have been, by the hash of their kind and participants.
    pub collective_counts: Mutex<BTreeMap<u64, u64>>,
    /// The other jobs that the server has been told of.
    pub other_jobs: Mutex<BTreeSet<BString>>,
    /// The data of the ranks of other jobs that local ranks have connected to.
    pub other_ranks: Mutex<BTreeMap<(BString, u32), Bytes>>,
}

impl Host {
    /// The position of the rank's node, if the job has the rank.
    pub fn node_of(&self, rank: u32) -> Option<u32> {
        self.nodes.get(rank as usize).copied()
    }

    /// Tells the user that a rank has asked for something that Banyan lacks.
    pub fn refuse(&self, what: &str) {
        self.keeper
            .send(FromHost::Warning(format!("{what} is not offered")));
    }
}

/// Serves one attempt until its keeper hangs up. Standard input is the socket to the keeper, and
/// standard output the listening socket to which tasks connect.
pub fn run_host() -> io::Result<()> {
    let mut keeper = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let listener = TcpListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdout(io::stderr())?;
    nix::sys::prctl::set_name(c"banyan-pmix")?;

    let setup: HostSetup = wire::read(&keeper)?;
    let mut listener = TaskListener::new(listener, setup.job.tasks.len())?;
    let handover = Handover::prepare()?;
    let started = start_server(&setup, KeeperLink::new(keeper.try_clone()?));
    if started.is_err() && setup.is_on_demand {
        listener.wait_for_task(&setup.job.name)?;
    }
    keeper.write_all(&cbor::encode_frame(&started.clone().map(drop)))?;
    match started {
        Ok(host) => {
            thread::Builder::new().spawn(move || pass_connections(listener, handover, host))?;
            serve(host, keeper);
        }
        // Keep the sockets open, so that tasks wait until the job is ended. A task whose connection closed
        // would carry on as an MPI singleton, which is a job of one rank.
        Err(_) => _ = io::copy(&mut keeper, &mut io::sink()),
    }
    Ok(())
}

fn start_server(setup: &HostSetup, keeper: KeeperLink) -> Result<&'static Host, String> {
    let library = Library::load(&setup.job.name)?;
    let host = HOST.get_or_init(|| Host {
        job: setup.job.clone(),
        library,
        keeper,
        nodes: setup.job.rank_map.positions().collect(),
        job_fence: Mutex::default(),
        collective_counts: Mutex::default(),
        other_jobs: Mutex::default(),
        other_ranks: Mutex::default(),
    });
    host.library.init(
        upcalls::server_module(),
        registration::server_attributes(setup),
    )?;
    if !Handover::is_installed() {
        return Err("libpmix has opened a port that any user could reach".into());
    }
    registration::register_own_job(&host.library, setup).map(|()| host)
}

fn pass_connections(mut listener: TaskListener, mut handover: Handover, host: &Host) {
    let error = loop {
        let stream = listener.next();
        if let Err(error) = stream.and_then(|stream| handover.pass_connection(stream)) {
            break error;
        }
    };
    // Keep the listener and the pipe open: tasks must wait for the job to be ended, and libpmix must not find
    // its pipe closed.
    std::mem::forget((listener, handover));
    let reason = format!("the PMIx host cannot take a connection: {error}");
    host.keeper.send(FromHost::Failed(reason));
}

/// Handles the keeper's messages until it hangs up. This must never wait for another thread, which may itself be
/// waiting for the keeper to read, while the keeper waits for this to read.
fn serve(host: &'static Host, keeper: UnixStream) {
    let (mut pieces, task) = (Vec::new(), |rank| Proc::new(&host.job.name, rank));
    while let Ok(message) = wire::read(&keeper) {
        match message {
            ToHost::Piece(piece) => pieces.extend_from_slice(&piece),
            ToHost::Answer(id, answer) if pieces.is_empty() => {
                host.keeper.handle_answer(id, answer)
            }
            ToHost::Answer(id, _) => host
                .keeper
                .handle_answer(id, Answer::Done(std::mem::take(&mut pieces).into())),
            ToHost::Supply(id, rank) => host.library.read_data(&task(rank), move |data| {
                host.keeper.send(FromHost::Supplied(id, data))
            }),
            ToHost::Lost(ranks) => {
                host.keeper.handle_lost(&ranks);
                thread::spawn(move || {
                    let tasks = ranks.into_iter().map(task);
                    if let Err(reason) = host
                        .library
                        .announce_losses(&Proc::new(SERVER_NAME, 0), tasks)
                    {
                        host.keeper.send(FromHost::Failed(reason));
                    }
                });
            }
        }
    }
}
