//! Starts an agent: takes its port, state directory and socket, gathers its [`Setup`], and runs its event
//! loop. The submodules are the agent's drivers: they do its I/O.

mod blob_worker;
mod clients;
mod disk;
mod event_loop;
mod hardware;
mod keeper_connection;
mod prober;
mod script;
mod site_programs;
mod state_dir;
mod submit_hook;
mod users;
mod worker;

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use banyan_agent::Setup;
use banyan_disk::BlobFiles;
use banyan_overlay::PageCache;
use banyan_protocol::slurm::with_enclosing_job;
use banyan_protocol::topology::Topology;
use banyan_quic::{ClusterKey, Transport};
use banyan_sched::Hardware;
use banyan_store::Hash;
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};

use self::clients::Clients;
use self::event_loop::Drivers;
pub use self::hardware::LauncherShare;
use self::keeper_connection::{KeeperConnection, KeeperStarter};
use self::prober::Prober;
pub use self::prober::{ConfigReader, NodeScripts};
use self::state_dir::{Boot, StateDir};
pub use self::submit_hook::SubmitHook;
use crate::log_file::LogTrimmer;
use crate::process::{self, InheritedSettings};
use crate::unix_socket::{KEEPER_SOCKET, MAX_SOCKET_PATH_BYTES};
use crate::{AgentOptions, Error, Listen, key_file, ports};

/// Runs an agent on this thread until it is told to stop. Its keeper and tasks live on.
///
/// This function changes the process's umask, its limit on open files, and its handling of SIGTERM and
/// SIGINT.
pub fn run_agent(options: AgentOptions) -> Result<(), Error> {
    let (hardware, topology) = hardware::detect(&options)?;
    process::block_on(async {
        let (setup, drivers) = start(options, hardware, topology).await?;
        // As a spawned tokio task, the loop runs straight after the other tokio tasks that wake it. As the
        // runtime's main future, it would cost one more system call for each message.
        let ended = tokio::spawn(event_loop::run(setup, drivers)).await;
        ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    })
}

/// Checks that this path is short enough for a Unix socket.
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
) -> Result<(Setup, Drivers), Error> {
    let settings = (options.settings)();
    let sigterm = signal(SignalKind::terminate()).map_err(Error::system("handle signals"))?;
    let sigint = signal(SignalKind::interrupt()).map_err(Error::system("handle signals"))?;
    check_state_dir(&options.state_dir)?;
    check_socket_path(&options.socket)?;
    let (state_dir, socket) = (absolute(&options.state_dir)?, absolute(&options.socket)?);
    let key = key_file::read_key(&options.key_file)?;

    // Other users must be able to traverse the directories, but must not read any of the files. So the
    // directories are created without a umask, and all else under a strict one.
    let inherited = InheritedSettings::save_and_override(Mode::empty())?;
    let state = StateDir::open(&state_dir, options.durable)?;
    Clients::create_socket_directory(&socket)?;
    umask(Mode::S_IRWXG | Mode::S_IRWXO);

    let port = bind(options.listen)?;
    let clients = Clients::listen(&socket).await?;
    // Read everything before writing anything, so that a directory of a newer format is refused unchanged.
    let (meta, boot) = (state.load_meta()?, state.next_boot()?);
    let (log_file, log) = disk::open_log(&state)?;
    // Replace an identity that never joined an instance. It is of no use, and may have been copied to many
    // nodes in a disk image.
    let is_blank = meta.instance.is_none() && log.is_none();
    let (identity, boot) = state.record_boot(if is_blank { Boot::first()? } else { boot })?;
    let blobs = blob_worker::new(BlobFiles::new(&state.blobs_path(), state.durable));
    let disk = disk::worker(state, log_file);
    let prober = Prober {
        name: options.name.clone(),
        scripts: options.scripts,
        health_timeout: options.hooks.timeout,
        config_reader: options.config_reader,
        key: (options.key_file, ClusterKey(key.0)),
        state_dir: state_dir.clone(),
        binary: std::env::current_exe().ok().filter(|path| path.exists()),
        inherited,
    };
    let secret = Hash::of(&[&b"banyan: the secret of users' keys"[..], &key.0].concat()).0;
    let keeper_starter = KeeperStarter {
        state_dir,
        command: options.keeper_command,
        inherited,
    };
    let keeper = KeeperConnection::open(keeper_starter).await?;
    let network = Transport::new(port, &identity, key).map_err(Error::system("set up QUIC"))?;
    let environment =
        std::env::vars_os().map(|(name, value)| (name.into_vec().into(), value.into_vec().into()));
    let allocation = options.launcher_share.unwrap_or_default().allocation;
    let setup = Setup {
        name: options.name,
        peer: identity.peer(),
        version: banyan_sched::ClusterVersion::LATEST,
        boot,
        listen: network.address(),
        seeds: options.seeds,
        is_new_instance: options.fresh,
        hardware,
        topology,
        enclosing_job_env: with_enclosing_job(environment.collect(), allocation),
        pid: std::process::id(),
        user: clients.own_user().await,
        secret,
        capabilities: prober.capabilities(options.durable),
        socket: socket.into_os_string().into_vec().into(),
        hooks: options.hooks,
        has_submit_hook: options.submit_hook.is_some(),
        settings,
        meta,
        log,
        rng_seed: getrandom::u64().map_err(Error::system("draw random numbers"))?,
        page_cache: PageCache::default(),
    };
    (options.on_ready)();
    let (result_sender, results) = tokio::sync::mpsc::unbounded_channel();
    let drivers = Drivers {
        network,
        clients,
        keeper,
        disk,
        blobs,
        submit_hook: options.submit_hook,
        prober: Arc::new(prober),
        programs: Default::default(),
        result_sender,
        results,
        sigterm,
        sigint,
        log_file: LogTrimmer::open(options.log_file.as_deref()),
    };
    Ok((setup, drivers))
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
