//! Starts an agent: claims its port, directory and socket, and gathers its [`Setup`].

mod archive;
mod clients;
mod disk;
mod event_loop;
mod hardware;
mod keeper_link;
mod prober;
mod script;
mod state_dir;
mod submit_hook;
mod tenants;

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use banyan_kvs::BlobFiles;
use banyan_overlay::PageCache;
use banyan_overlay::quic::{ClusterKey, Transport};
use banyan_sched::Hardware;
use banyan_store::Hash;
use nix::sys::stat::{Mode, umask};

use self::archive::Archivist;
use self::clients::Clients;
use self::disk::Disk;
use self::event_loop::{Sources, Termination};
pub use self::hardware::Given;
use self::keeper_link::{KeeperLink, Launcher};
pub use self::prober::{Care, Reread};
use self::prober::{Patient, Prober};
use self::state_dir::{Boot, StateDir};
use self::submit_hook::Screener;
pub use self::submit_hook::SubmitHook;
use super::local::{KEEPER_SOCKET, MAX_SOCKET_PATH_BYTES};
use super::log_file::LogFile;
use super::process::{self, Inheritance};
use super::{AgentOptions, Error, Listen, key_file, ports};
use crate::core::Setup;
use crate::topology::Topology;

/// Runs an agent on this thread until it is told to stop. Its keeper and tasks live on.
///
/// It takes the process over: the umask, the limit on open files, SIGTERM and SIGINT.
pub fn run_agent(options: AgentOptions) -> Result<(), Error> {
    let (hardware, topology) = hardware::survey(&options)?;
    process::block_on(async {
        let (setup, sources) = start(options, hardware, topology).await?;
        // As a task it runs straight after those that wake it. The runtime's main future would
        // cost one more system call for each message.
        let ended = tokio::spawn(event_loop::run(setup, sources)).await;
        ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    })
}

/// Checks that a socket can have this path.
pub fn check_socket_path(path: &Path) -> Result<(), Error> {
    let path = absolute(path)?;
    if path.as_os_str().len() > MAX_SOCKET_PATH_BYTES {
        return Err(Error::SocketPathTooLong(path));
    }
    Ok(())
}

/// Checks that the path of a state directory leaves room for the sockets in it.
pub fn check_state_dir(path: &Path) -> Result<(), Error> {
    let path = absolute(path)?;
    check_socket_path(&path.join(KEEPER_SOCKET)).map_err(|_| Error::StateDirTooLong(path))
}

async fn start(
    options: AgentOptions,
    hardware: Hardware,
    topology: Topology,
) -> Result<(Setup, Sources), Error> {
    let termination = Termination::listen()?;
    check_state_dir(&options.state_dir)?;
    check_socket_path(&options.socket)?;
    let (state_dir, socket) = (absolute(&options.state_dir)?, absolute(&options.socket)?);
    let key = key_file::read_key(&options.key_file)?;

    // Others must be able to pass through the directories, and to read none of the files.
    let inheritance = Inheritance::set_aside(Mode::empty())?;
    let state = StateDir::open(&state_dir, options.durable)?;
    Clients::make_room(&socket)?;
    umask(Mode::S_IRWXG | Mode::S_IRWXO);

    let port = bind(options.listen)?;
    let clients = Clients::listen(&socket).await?;
    // Nothing is written until all has been read, so that a newer format is refused untouched.
    let (memory, boot) = (state.recall()?, state.next_boot()?);
    let (log_file, log) = disk::open_log(&state)?;
    // An identity that never joined is of no use, and may have been copied to many nodes in an image.
    let is_blank = memory.instance.is_none() && log.is_none();
    let (identity, boot) = state.begin(if is_blank { Boot::first()? } else { boot })?;
    let archive = Archivist::new(BlobFiles::new(&state.blobs_path(), state.is_durable()));
    let disk = Disk::new(state, log_file);
    let patient = Patient {
        name: options.name.clone(),
        care: options.care,
        timeout: options.hooks.timeout,
        reread: options.reread,
        key: (options.key_file, ClusterKey(key.0)),
        state_dir: state_dir.clone(),
        binary: std::env::current_exe().ok().filter(|path| path.exists()),
        inheritance,
    };
    let secret = Hash::of(&[&b"banyan: the secret of users' keys"[..], &key.0].concat()).0;
    let launcher = Launcher {
        state_dir,
        command: options.keeper_command,
        inheritance,
    };
    let keeper = KeeperLink::open(launcher).await?;
    let network = Transport::new(port, &identity, key).map_err(Error::system("set up QUIC"))?;
    let setup = Setup {
        name: options.name,
        peer: identity.peer(),
        version: banyan_sched::ClusterVersion::LATEST,
        boot,
        listen: network.address(),
        seeds: options.seeds,
        fresh: options.fresh,
        hardware,
        topology,
        allocation: crate::slurm::with_enclosing_job(
            options
                .given
                .map(|given| given.allocation)
                .unwrap_or_default(),
        ),
        pid: std::process::id(),
        user: clients.own_user().await,
        secret,
        outfit: patient.outfit(options.durable),
        socket: socket.into_os_string().into_vec().into(),
        hooks: options.hooks,
        has_submit_hook: options.submit_hook.is_some(),
        settings: options.settings,
        memory,
        log,
        entropy: getrandom::u64().map_err(Error::system("draw random numbers"))?,
        pages: PageCache::default(),
    };
    (options.on_ready)();
    Ok((
        setup,
        Sources {
            network,
            clients,
            keeper,
            disk,
            archive,
            screener: Screener::new(options.submit_hook),
            prober: Prober::new(patient),
            termination,
            log_file: LogFile::open(options.log_file.as_deref()),
        },
    ))
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    std::path::absolute(path).map_err(Error::file("use the path", path))
}

fn bind(listen: Listen) -> Result<UdpSocket, Error> {
    match listen {
        Listen::Socket(socket) => Ok(socket),
        Listen::Address(address) => ports::bind_udp(address).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Error::PortInUse(address),
            _ => Error::Listen(address, error),
        }),
    }
}
