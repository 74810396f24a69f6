//! The drivers that run the [`Agent`](banyan_agent::Agent) and the [`Keeper`](banyan_keeper::Keeper) against
//! the real network, disk, clock and processes. The entry points are [`run_agent`] and [`run_keeper`].

// On 32-bit ARM and x86 the calls that `credentials` makes take ids of 16 bits, so uid 65536 would be root.
#[cfg(not(target_pointer_width = "64"))]
compile_error!("Banyan needs a 64-bit Linux");

mod affinity;
mod agent;
mod credentials;
mod error;
mod keeper;
mod keeper_id;
mod key_file;
mod log_file;
mod ports;
mod process;
mod unix_socket;

use std::ffi::OsString;
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;

pub use banyan_agent::Settings;
pub use banyan_overlay::net::Address;
pub use banyan_protocol::hooks::Hooks;

pub use self::agent::{
    ConfigReader, LauncherShare, NodeScripts, SubmitHook, check_socket_path, check_state_dir,
    run_agent,
};
pub use self::error::Error;
pub use self::keeper::{
    NODE_EXPORTS_VARIABLE, TASK_WRAPPER_COMMAND, descendants_of_other_programs, run_keeper,
    run_task_wrapper,
};
pub use self::key_file::{check_key, write_key};
pub use self::ports::listen_tcp;
pub use self::process::abort_on_panic;

/// The options of [`run_agent`].
pub struct AgentOptions {
    /// The node's name.
    pub name: String,
    /// A file written by [`write_key`].
    pub key_file: PathBuf,
    /// The `--join` list. If it is empty, the agent founds an instance alone.
    pub seeds: Vec<Address>,
    /// The UDP port for all traffic between agents.
    pub listen: Listen,
    /// The state directory. It is created if it is missing.
    pub state_dir: PathBuf,
    /// The path of the Unix socket to which clients connect.
    pub socket: PathBuf,
    /// How many cores to offer to jobs. `None` means all that this process may run on.
    pub cores: Option<u32>,
    /// An hwloc XML file that describes the cores and the memory.
    pub topology: Option<PathBuf>,
    /// The resources that the agent may use, if a launcher such as Slurm has started it inside a job.
    pub launcher_share: Option<LauncherShare>,
    /// The node's prolog, epilog and resize hook.
    pub hooks: Hooks,
    /// The program that may change or refuse each job that is submitted on this node.
    pub submit_hook: Option<SubmitHook>,
    /// The programs that check and reboot the node.
    pub scripts: NodeScripts,
    /// Reads the agent's configuration file again, if it has one.
    pub config_reader: Option<ConfigReader>,
    /// Called once clients can connect.
    pub on_ready: Box<dyn FnOnce() + Send>,
    /// Gives the settings that the instance gets if this agent creates it. It may start a thread, as it is
    /// called only once the agent no longer changes its environment.
    pub settings: Box<dyn FnOnce() -> Settings + Send>,
    /// Whether writes to the state directory are synced.
    pub durable: bool,
    /// The file to which the agent's standard error goes, if the agent is to limit its length.
    pub log_file: Option<PathBuf>,
    /// Whether the instance is known to be new, so that founders need not first look for an existing
    /// instance.
    pub fresh: bool,
    /// A command line that calls [`run_keeper`]. The state directory is appended to it.
    pub keeper_command: Vec<OsString>,
}

/// An agent's UDP port.
#[derive(Debug)]
pub enum Listen {
    /// An address to bind.
    Address(SocketAddr),
    /// A socket that is bound already, so that its port could be named before the agent started.
    Socket(UdpSocket),
}

impl Listen {
    fn is_loopback(&self) -> bool {
        let address = match self {
            Self::Address(address) => Ok(*address),
            Self::Socket(socket) => socket.local_addr(),
        };
        address.is_ok_and(|address| address.ip().is_loopback())
    }
}
