//! The host's process: starts the server, and passes messages between it and the keeper.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use banyan_sched::{RankMap, hostlist};

use super::fences::Fences;
use super::handover::Handover;
use super::library::{Library, Value};
use super::port::Port;
use super::setup::SERVER_NAME;
use super::upcalls::{self, Upcall};
use super::{FromHost, Setup, Started, ToHost, abi, wire};

/// Their queue needs no limit: each rank has few calls open, and a fence is held whole anyway.
enum Event {
    Server(Upcall),
    Keeper(ToHost),
    KeeperGone,
    PortFailed(io::Error),
}

/// Serves one attempt until its keeper hangs up. Standard input is the socket to the keeper, and
/// standard output the listening socket to which tasks connect.
pub fn run_host() -> io::Result<()> {
    let mut keeper = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let listener = TcpListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdout(io::stderr())?;
    nix::sys::prctl::set_name(c"banyan-pmix")?;

    let setup: Setup = wire::read(&keeper)?;
    let (events, inbox) = channel();
    let local_tasks = setup.job.map.ranks_of(setup.job.position).len();
    let (mut port, handover) = (Port::new(listener, local_tasks)?, Handover::prepare()?);
    let started = start_server(&setup, events.clone());
    if started.is_ok() {
        let events = events.clone();
        thread::Builder::new().spawn(move || hand_over(port, handover, events))?;
    } else {
        if setup.is_on_demand {
            port.await_task(&setup.job.name)?;
        }
        // Tasks are left waiting for the job's end, lest they go on as singletons.
        std::mem::forget((port, handover));
    }
    keeper.write_all(&wire::frame(&started))?;
    let from_keeper = keeper.try_clone()?;
    thread::Builder::new().spawn(move || {
        while let Ok(message) = wire::read(&from_keeper) {
            let _ = events.send(Event::Keeper(message));
        }
        events.send(Event::KeeperGone)
    })?;
    serve(Fences::new(&setup.job), inbox, keeper)
}

fn start_server(setup: &Setup, events: Sender<Event>) -> Started {
    let (job, directory) = (&setup.job, || Value::Text(&setup.directory));
    let library = Library::load()?;
    let module = upcalls::module(move |upcall| _ = events.send(Event::Server(upcall)));
    let server = [
        (abi::SERVER_NSPACE, Value::Text(SERVER_NAME.as_bytes())),
        (abi::SERVER_RANK, Value::Rank(0)),
        (abi::SERVER_TMPDIR, directory()),
        (abi::SYSTEM_TMPDIR, directory()),
        (abi::HOSTNAME, Value::Text(setup.node.as_bytes())),
        (abi::HOSTNAME_KEEP_FQDN, Value::Flag(true)),
    ];
    library.init(module, &server)?;
    if !Handover::is_taken() {
        return Err("libpmix has opened a port that any user could reach".into());
    }

    // The library takes plain lists where it takes its own compressed forms.
    let nodes = hostlist::expand(&job.nodelist).map_err(|error| error.to_string())?;
    let (nodes, ranks) = (nodes.join(","), ranks_by_node(&job.map));
    let size = || Value::Number(job.map.size());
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
    let local = job.map.ranks_of(job.position);
    library.register(&job.name, &local, &attributes)
}

fn hand_over(mut port: Port, mut handover: Handover, events: Sender<Event>) {
    let error = loop {
        if let Err(error) = port.next().and_then(|stream| handover.give(stream)) {
            break error;
        }
    };
    // Tasks are left waiting here too, and libpmix must not find its pipe closed.
    std::mem::forget((port, handover));
    let _ = events.send(Event::PortFailed(error));
}

/// Such as `0,2;1,3`.
fn ranks_by_node(map: &RankMap) -> String {
    let mut lists = vec![Vec::new(); map.tasks.len()];
    for (rank, node) in map.positions().enumerate() {
        lists[node as usize].push(rank.to_string());
    }
    Vec::from_iter(lists.iter().map(|list| list.join(","))).join(";")
}

fn serve(mut fences: Fences, inbox: Receiver<Event>, mut keeper: UnixStream) -> io::Result<()> {
    // A task's child may connect under the same rank.
    let mut finalizing = BTreeMap::<u32, Vec<_>>::new();
    for event in inbox {
        let messages = match event {
            Event::Server(Upcall::Connected(rank)) => vec![FromHost::Connected(rank)],
            Event::Server(Upcall::Finalizing(rank, finish)) => {
                finalizing.entry(rank).or_default().push(finish);
                vec![FromHost::Finalizing(rank)]
            }
            Event::Server(Upcall::Abort {
                rank,
                code,
                message,
            }) => vec![FromHost::Abort {
                rank,
                code,
                message,
            }],
            Event::Server(Upcall::Fence(fence)) => fences.enter(fence),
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
            Event::PortFailed(error) => {
                let reason = format!("the PMIx host cannot take a connection: {error}");
                vec![FromHost::Failed(reason)]
            }
        };
        for message in messages {
            keeper.write_all(&wire::frame(&message))?;
        }
    }
    Ok(())
}
