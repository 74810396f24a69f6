//! Runs the agent's [`Core`](crate::core::Core) and the [`Keeper`](crate::keeper::Keeper)
//! against the real network, disk, clock and processes.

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
mod local;
mod log_file;
mod ports;
mod process;

use std::ffi::OsString;
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;

pub use banyan_overlay::net::Address;

pub use self::agent::{
    Care, Given, Reread, SubmitHook, check_socket_path, check_state_dir, run_agent,
};
pub use self::error::Error;
pub use self::keeper::{ESCORT_COMMAND, run_escort, run_keeper};
pub use self::key_file::{check_key, write_key};
pub use self::local::MAX_KEEPER_QUEUE_BYTES;
pub use self::ports::listen_tcp;
pub use self::process::abort_on_panic;
pub use crate::core::Settings;
pub use crate::hooks::Hooks;

/// How to run an agent.
pub struct AgentOptions {
    /// The node's name.
    pub name: String,
    /// A file written by [`write_key`].
    pub key_file: PathBuf,
    /// The `--join` list. If it is empty, the agent founds an instance alone.
    pub seeds: Vec<Address>,
    /// The UDP port for all traffic between agents.
    pub listen: Listen,
    /// Created if it is missing.
    pub state_dir: PathBuf,
    /// Where clients connect.
    pub socket: PathBuf,
    /// Schedulable cores; `None` is those that this process may run on.
    pub cores: Option<u32>,
    /// An hwloc XML file that describes the cores and the memory.
    pub topology: Option<PathBuf>,
    /// Its part of the node, if a launcher has started it.
    pub given: Option<Given>,
    /// The node's scripts.
    pub hooks: Hooks,
    /// The program that sees each job that is handed in on this node.
    pub submit_hook: Option<SubmitHook>,
    /// The programs that check and reboot the node.
    pub care: Care,
    /// Reads its configuration file again, if it has one.
    pub reread: Option<Reread>,
    /// Called once clients can connect.
    pub on_ready: Box<dyn FnOnce() + Send>,
    /// The settings of the instance, should this agent found it.
    pub settings: Settings,
    /// Whether writes to the state directory are synced.
    pub durable: bool,
    /// The file to which its standard error goes, if the agent is to keep that short.
    pub log_file: Option<PathBuf>,
    /// Whether the instance is known to be new, so that founders need not listen for an older one.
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
        match self {
            Self::Address(address) => address.ip().is_loopback(),
            Self::Socket(socket) => socket.local_addr().is_ok_and(|it| it.ip().is_loopback()),
        }
    }
}
