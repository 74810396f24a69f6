//! The PMIx host: a process that runs the system's PMIx server for one attempt on one node.
//!
//! The keeper listens on a loopback port and names it in the tasks' [variables](Setup::variables),
//! so the host need not exist before a task connects. It then inherits that port, and hands the
//! connections of the job's user to libpmix, which has no port of its own.
//!
//! Keeper and host exchange [frames](wire). The keeper sends a [`Setup`] and then [`ToHost`]s. The
//! host sends a [`Started`] and then [`FromHost`]s.

mod abi;
mod fences;
mod handover;
mod host;
mod library;
mod message;
mod owner;
mod port;
mod setup;
mod upcalls;
pub mod wire;

pub use host::run_host;
pub use message::{FromHost, PIECE_BYTES, Started, ToHost};
pub use setup::Setup;

/// The hidden subcommand with which the keeper's binary calls [`run_host`].
pub const HOST_COMMAND: &str = "pmix-host";
