//! The main loop of the PMIx host: starts the libpmix server, and passes messages between that server and the
//! keeper.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use banyan_base::cbor;
use banyan_pmi::pmix::{FromHost, HostSetup, SERVER_NAME, StartResult, ToHost};
use banyan_sched::{RankMap, hostlist};

use crate::fences::FenceQueue;
use crate::handover::Handover;
use crate::library::{Library, Value};
use crate::port::TaskListener;
use crate::upcalls::{self, FenceCall};
use crate::{abi, wire};

/// An input to the host's loop. The queue of events needs no limit: each rank has few unanswered calls, and
/// all of a fence's data is held in memory anyway.
pub enum Event {
    /// A message that only needs passing on to the keeper.
    Report(FromHost),
    /// This rank is finalizing, and waits until the function is called.
    Finalizing(u32, Box<dyn FnOnce() + Send>),
    Fence(FenceCall),
    Keeper(ToHost),
    KeeperGone,
}

/// Serves one attempt until its keeper hangs up. Standard input is the socket to the keeper, and
/// standard output the listening socket to which tasks connect.
pub fn run_host() -> io::Result<()> {
    let mut keeper = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let listener = TcpListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdout(io::stderr())?;
    nix::sys::prctl::set_name(c"banyan-pmix")?;

    let setup: HostSetup = wire::read(&keeper)?;
    let (events, inbox) = channel();
    let local_tasks = setup.job.rank_map.ranks_of(setup.job.position).len();
    let mut listener = TaskListener::new(listener, local_tasks)?;
    let handover = Handover::prepare()?;
    let started = start_server(&setup, events.clone());
    if started.is_ok() {
        let events = events.clone();
        thread::Builder::new().spawn(move || pass_connections(listener, handover, events))?;
    } else {
        if setup.is_on_demand {
            listener.wait_for_task(&setup.job.name)?;
        }
        // Keep the sockets open, so that tasks wait until the job is ended. A task whose connection closed
        // would carry on as an MPI singleton, which is a job of one rank.
        std::mem::forget((listener, handover));
    }
    keeper.write_all(&cbor::encode_frame(&started))?;
    let from_keeper = keeper.try_clone()?;
    thread::Builder::new().spawn(move || {
        while let Ok(message) = wire::read(&from_keeper) {
            let _ = events.send(Event::Keeper(message));
        }
        events.send(Event::KeeperGone)
    })?;
    serve(FenceQueue::new(&setup.job), inbox, keeper)
}

fn start_server(setup: &HostSetup, events: Sender<Event>) -> StartResult {
    let (job, directory) = (&setup.job, || Value::Text(&setup.directory));
    let library = Library::load()?;
    let module = upcalls::server_module(events);
    let server = [
        (abi::SERVER_NSPACE, Value::Text(SERVER_NAME.as_bytes())),
        (abi::SERVER_RANK, Value::Rank(0)),
        (abi::SERVER_TMPDIR, directory()),
        (abi::SYSTEM_TMPDIR, directory()),
        (abi::HOSTNAME, Value::Text(setup.node.as_bytes())),
        (abi::HOSTNAME_KEEP_FQDN, Value::Flag(true)),
    ];
    library.init(module, &server)?;
    if !Handover::is_installed() {
        return Err("libpmix has opened a port that any user could reach".into());
    }

    // The library also accepts plain lists in place of its own compressed node and rank maps.
    let nodes = hostlist::expand(&job.nodelist).map_err(|error| error.to_string())?;
    let (nodes, ranks) = (nodes.join(","), ranks_by_node(&job.rank_map));
    let size = || Value::Number(job.rank_map.size());
    let attributes = [
        (abi::JOBID, Value::Text(job.name.as_bytes())),
        (abi::JOB_SIZE, size()),
        (abi::UNIV_SIZE, size()),
        (abi::MAX_PROCS, size()),
        (abi::JOB_NUM_APPS, Value::Number(1)),
        (abi::APPNUM, Value::Number(0)),
        (abi::NODE_MAP, Value::Text(nodes.as_bytes())),
        (abi::PROC_MAP, Value::Text(ranks.as_bytes())),
        (abi::TMPDIR, directory()),
        (abi::NSDIR, directory()),
        (abi::TDIR_RMCLEAN, Value::Flag(true)),
    ];
    let local = job.rank_map.ranks_of(job.position);
    library.register(&job.name, &local, &attributes)
}

fn pass_connections(mut listener: TaskListener, mut handover: Handover, events: Sender<Event>) {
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
    let _ = events.send(Event::Report(FromHost::Failed(reason)));
}

/// The ranks of each node, with `;` between nodes, such as `0,2;1,3`.
fn ranks_by_node(map: &RankMap) -> String {
    let mut lists = vec![Vec::new(); map.tasks.len()];
    for (rank, node) in map.positions().enumerate() {
        lists[node as usize].push(rank.to_string());
    }
    Vec::from_iter(lists.iter().map(|list| list.join(","))).join(";")
}

fn serve(mut fences: FenceQueue, inbox: Receiver<Event>, mut keeper: UnixStream) -> io::Result<()> {
    // A rank can have several unanswered finalize calls, as a task's child process may connect under the same
    // rank.
    let mut finalizing = BTreeMap::<u32, Vec<_>>::new();
    for event in inbox {
        let messages = match event {
            Event::Report(message) => vec![message],
            Event::Finalizing(rank, finish) => {
                finalizing.entry(rank).or_default().push(finish);
                vec![FromHost::Finalizing(rank)]
            }
            Event::Fence(fence) => fences.enter(fence),
            Event::Keeper(ToHost::Piece(piece)) => {
                fences.gather(&piece);
                continue;
            }
            Event::Keeper(ToHost::Fenced) => fences.complete(),
            Event::Keeper(ToHost::Finalized(rank)) => {
                let waiting = finalizing.remove(&rank).unwrap_or_default();
                waiting.into_iter().for_each(|finish| finish());
                continue;
            }
            Event::KeeperGone => break,
        };
        for message in messages {
            keeper.write_all(&cbor::encode_frame(&message))?;
        }
    }
    Ok(())
}
