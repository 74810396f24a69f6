//! Runs the production agent and keeper in virtual time.
//!
//! Only the network, disks, clocks, tasks and clients are models. A run depends on nothing but its
//! seed, so whatever it finds can be replayed. Start with [`Net`].
//!
//! ```
//! use banyan_simnet::Net;
//!
//! let mut net = Net::booted(15, 2)?;
//! net.put("greeting", "hello")?;
//! net.crash(net.root());
//! net.audit()?;
//! # Ok::<(), banyan_simnet::Violation>(())
//! ```

mod agenda;
mod check;
mod client;
mod job;
mod machine;
mod net;
mod network;
mod program;
mod sabotage;
pub mod scenario;
mod sweep;
mod trace;
mod user;

pub use agenda::{Node, Time, millis, name_of, secs};
pub use check::{Invariant, Verdict, Violation};
pub use client::{Command, Errand, Failure, Findings, Id, noise};
pub use job::Job;
pub use machine::{Ailment, Condition, DiskHealth, SharedFiles};
pub use net::{Config, Image, Net, Site};
pub use network::{Traffic, Weather};
pub use program::{Fences, Program};
pub use sabotage::Sabotage;
pub use sweep::sweep;
pub use user::{ADMINISTRATOR, Uid, private_text};
