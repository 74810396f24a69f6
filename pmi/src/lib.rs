//! The services that MPI libraries need from a launcher.
//!
//! A [`PmiSession`] serves one attempt on one node, without I/O. It answers PMI-1 and PMI-2 itself, and
//! leaves PMIx to a [host](pmix) in a process of its own. All three interfaces exchange data with the other
//! nodes through the same [`fence`].

mod client;
pub mod fence;
mod job;
mod mapping;
pub mod pmix;
mod server;
mod session;
mod table;
mod variables;
mod wire;

pub use client::Client;
pub use job::MpiJob;
pub use session::{Output, PmiSession, describe_exit};
pub use variables::is_launcher_variable;
