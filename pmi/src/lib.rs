//! The services that MPI libraries need from a launcher.
//!
//! A [`PmiSession`] serves one attempt on one node, without I/O. It answers PMI-1 and PMI-2 itself, and
//! leaves PMIx to a [host](pmix) in a process of its own. All three interfaces exchange data with the other
//! nodes through the same [`fence`]. What concerns other jobs, such as a spawn, goes to a [`helper`].

mod client;
pub mod fence;
pub mod helper;
mod job;
mod mapping;
mod peers;
pub mod pmix;
mod retry;
mod server;
mod session;
mod table;
mod variables;
mod wire;

pub use client::Client;
pub use job::{LocalTask, Locality, MpiJob};
pub use peers::PeerMessage;
pub use session::{Output, PmiSession, describe_exit};
pub use variables::{MPIRUN_DAEMONS, PROGRAM_VARIABLE, is_fault_tolerant, is_launcher_variable};
