//! What MPI libraries ask of a launcher.
//!
//! A [`Wiring`] serves one attempt on one node, without I/O. It answers PMI-1 and PMI-2 itself, and
//! leaves PMIx to a [host](pmix) in a process of its own. All three meet the other nodes in one
//! kind of [`fence`].

mod client;
pub mod fence;
mod job;
mod mapping;
pub mod pmix;
mod server;
mod table;
mod variables;
mod wire;
mod wiring;

pub use client::Client;
pub use job::Job;
pub use variables::is_of_connection;
pub use wiring::{Output, Wiring, describe_exit};
