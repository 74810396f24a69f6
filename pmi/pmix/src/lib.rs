//! The PMIx host: a process that runs the system's PMIx server for one attempt on one node.
//!
//! The keeper listens on a loopback port and names it in the tasks' variables, so the host need not exist
//! before a task connects. The host inherits that port, and passes the connections of the job's user to
//! libpmix. The library itself opens no port.
//!
//! Keeper and host exchange [frames](wire), with the messages of [`banyan_pmi::pmix`]. The keeper sends a
//! `HostSetup` and then `ToHost` messages. The host sends a `StartResult` and then `FromHost` messages.

mod abi;
mod collectives;
mod handover;
mod host;
mod keeper;
mod library;
mod owner;
mod port;
mod registration;
mod upcalls;
mod values;
pub mod wire;

pub use host::run_host;

/// The hidden subcommand with which the keeper's binary calls [`run_host`].
pub const HOST_COMMAND: &str = "pmix-host";
