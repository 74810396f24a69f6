//! The agent's logic, as one state machine without I/O.
//!
//! Handling an input only changes state. [`Agent::poll_output`] then runs the agent's parts until none has
//! more to do, so inputs that arrive together share their outgoing messages and their write to disk.
//!
//! The modules form layers, and each imports only from lower layers. From the top, the layers are `agent`,
//! `local_replica`, `leader`, then the parts that know nothing of each other's state, and at the bottom `io`,
//! `sending` and `address_book`.

mod address_book;
mod agent;
mod boot;
mod clients;
mod cron;
mod diagnostics;
mod generation_switch;
pub mod io;
mod join_retry;
mod leader;
mod local_replica;
mod monitor;
mod recovery;
mod scheduler;
mod seeds;
mod sending;
mod site_programs;
mod stale_log_check;
mod store;

pub use agent::{Agent, AppliedEntry, Inspection};
pub use boot::next_boot;
pub use io::{ClientId, Input, NodeMeta, Now, Output, Probe, ProbeResult, Settings, Setup};
